"""One run of the program, edited or not."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from torchmemlint.evidence.report import build_report
from torchmemlint.evidence.retention import Retention, retentions_of
from torchmemlint.evidence.source import Source
from torchmemlint.model.capture import Capture, Process
from torchmemlint.model.findings import Report

Runner = Callable[[str, Mapping[str, str], Mapping[str, str]], Capture]
"""Runs the seeded program, given what the run is for, the sources to lay over and more environment variables."""


class Interrupted(Exception):
    """The user ended a run, so the search ends too."""


class Trial:
    def __init__(self, capture: Capture, edited: Mapping[str, bytes] | None = None) -> None:
        self.capture = capture
        self.directory = capture.run.directory or os.getcwd()
        self.edited = dict(edited or {})
        """The files that differ from those on disk, by absolute path."""
        self.report: Report = build_report(capture)
        self.trace: dict[str, Any] = self.report.trace or {}
        self.records: list[Process] = capture.processes

    @cached_property
    def retentions(self) -> list[Retention]:
        """All growth, whatever the configuration or a comment keeps out of the report."""
        source, available = Source(self.capture.sources), self.capture.run.host_available
        return [found for record in self.records for found in retentions_of(record, source, available)]

    @property
    def out_of_memory(self) -> bool:
        return any(record.failure and record.failure.fatal for record in self.records)

    @property
    def failure(self) -> str | None:
        """Why the program did not get as far as it was asked to."""
        run = self.capture.run
        if self.out_of_memory:
            return "it ran out of memory"
        error = next((record.error for record in self.records if record.error), None)
        if error is not None:
            return f"it failed with {error.message.splitlines()[0].split('. ')[0]}"
        if run.exit_code:
            return f"it exited with {run.exit_code}"
        if run.outcome == "timeout":
            return "it timed out"
        return None if self.records else "it never imported torch"

    @property
    def steps(self) -> int:
        return max((loop.steps for record in self.records for loop in record.loops), default=0)

    @property
    def peak(self) -> int:
        return max((record.peak.bytes for record in self.records if record.peak), default=0)

    def overview(self) -> dict[str, Any]:
        """What a report needs to show this run beside another."""
        figures = {name: self.trace[name] for name in ("steps", "warmup", "memory", "loop")}
        grows = any(retention.level for retention in self.retentions)
        return {**figures, "grows": grows, "peak": self.peak, "out_of_memory": self.out_of_memory}
