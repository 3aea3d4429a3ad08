"""One run of the program, edited or not."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torchmemlint.edits.program import Program
from torchmemlint.evidence.report import build_report
from torchmemlint.evidence.retention import Retention, retentions_of
from torchmemlint.evidence.source import Source
from torchmemlint.model.capture import Capture, Process
from torchmemlint.model.findings import Report
from torchmemlint.model.observed import Observed, observed_in

Sources = Mapping[str, bytes]
"""The files that differ from those on disk, by absolute path."""

_KILLED = -9


@dataclass(frozen=True)
class Request:
    """How to run the seeded program."""

    edited: Sources = field(default_factory=dict)
    whole: bool = False
    """To its end or a time limit, with nothing shortened. Otherwise as far as the first run went."""
    observe: Mapping[str, Any] = field(default_factory=dict)
    """For the tracer's observer."""
    environment: Mapping[str, str] = field(default_factory=dict)
    arguments: Mapping[int, str] = field(default_factory=dict)
    """Words of the command line to replace, by position."""


Runner = Callable[[str, Request], Capture]
"""Gets a phrase that says what the run is for."""


class Trial:
    def __init__(self, capture: Capture, request: Request | None = None, seconds: float = 0) -> None:
        self.capture = capture
        self.request = request or Request()
        self.seconds = seconds
        self.edited = self.request.edited
        self.directory = capture.run.directory or os.getcwd()
        self.records: list[Process] = capture.processes

    @cached_property
    def report(self) -> Report:
        return build_report(self.capture)

    @property
    def trace(self) -> dict[str, Any]:
        return self.report.trace or {}

    @cached_property
    def observed(self) -> list[Observed]:
        return [observed_in(record) for record in self.records]

    @cached_property
    def program(self) -> Program:
        sources = self.capture.sources
        ran = {name: {line for record in self.records for line in record.ran.get(name, ())} for name in sources}
        return Program(sources, self.directory, ran)

    @cached_property
    def retentions(self) -> list[Retention]:
        """All growth, whatever the configuration or a comment keeps out of the report."""
        source, available = Source(self.capture.sources), self.capture.run.host_available
        return [found for record in self.records for found in retentions_of(record, source, available)]

    @property
    def out_of_memory(self) -> bool:
        """A system that has no memory left kills the process."""
        fatal = any(record.failure and record.failure.fatal for record in self.records)
        return fatal or self.capture.run.exit_code == _KILLED

    @property
    def crash(self) -> str | None:
        """How the program failed, if it did."""
        if self.out_of_memory:
            return "it ran out of memory"
        error = next((record.error for record in self.records if record.error), None)
        if error is not None:
            return f"it failed with {error.message.splitlines()[0].split('. ')[0]}"
        if self.capture.run.exit_code:
            return f"it exited with {self.capture.run.exit_code}"
        return None if self.records or self.timed_out else "it never imported torch"

    @property
    def timed_out(self) -> bool:
        return self.capture.run.outcome == "timeout"

    @property
    def failure(self) -> str | None:
        """Why the program did not get as far as it was asked to."""
        return self.crash or ("it timed out" if self.timed_out else None)

    @property
    def ended(self) -> bool:
        """Whether all of the program ran."""
        run = self.capture.run
        shortened = run.max_batches is not None or any(record.was_steered for record in self.records)
        return run.outcome == "finished" and not shortened and not self.crash

    @property
    def steps(self) -> int:
        """Of the longest loop."""
        return max((loop.steps for record in self.records for loop in record.loops), default=0)

    @property
    def work(self) -> int:
        """The steps of all loops together."""
        counts = (record.counts for record in self.records)
        return max((count.optimizer or count.backward or count.forward for count in counts), default=0)

    @property
    def on_gpu(self) -> bool:
        return any(record.allocator for record in self.records)

    @property
    def peak(self) -> int:
        return max((record.peak.bytes for record in self.records if record.peak), default=0)

    def overview(self) -> dict[str, Any]:
        """What a report needs to show this run beside another."""
        figures = {name: self.trace[name] for name in ("steps", "warmup", "memory", "loop")}
        grows = any(retention.level for retention in self.retentions)
        return {**figures, "grows": grows, "peak": self.peak, "out_of_memory": self.out_of_memory}
