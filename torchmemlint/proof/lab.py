"""Runs the trials of one search: each at most once, and only so many in all."""

from __future__ import annotations

import difflib
import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from torchmemlint.config.selection import relative_path
from torchmemlint.edits.apply import FixError, apply_fixes
from torchmemlint.model.capture import Capture, Place
from torchmemlint.model.errors import UnreadableSource
from torchmemlint.model.findings import Fix
from torchmemlint.proof import allocator
from torchmemlint.proof.trial import Request, Runner, Trial
from torchmemlint.sources.reading import decode_module, is_notebook, read_bytes

MAX_RUNS = 40
IN_A_NOTEBOOK = "`trace --fix` does not edit notebooks; make the edit yourself, or use `check --fix`"
_INSTALLED = {"site-packages", "dist-packages"}
_ROOM = 0.6
"""The share of a device that a weighed run keeps filled. The rest is for the operation that is running."""


class Interrupted(Exception):
    """The user ended a run, so the search ends too."""


class Unprovable(Exception):
    """No further edit to this program can be proved. The message says why."""


class Rejected(Exception):
    """An edit is wrong, or does not help. The message says how."""


class Lab:
    def __init__(self, capture: Capture, runner: Runner, command: Sequence[str] = ()) -> None:
        """`capture` is that of a run of the files as they are."""
        self.first = Trial(capture)
        self.command = command
        self.originals: dict[str, bytes] = {}
        self.notes: list[str] = []
        self.runs = 1
        self._runner = runner
        self._trials: list[Trial] = []

    def run(self, purpose: str, request: Request) -> Trial:
        return next((trial for trial in self._trials if trial.request == request), None) or self.rerun(purpose, request)

    def rerun(self, purpose: str, request: Request) -> Trial:
        if self.runs >= MAX_RUNS:
            raise Unprovable(f"The search ended after {self.runs} runs; run it again to go on.")
        started = time.monotonic()
        capture = self._runner(purpose, request)
        self.runs += 1
        if capture.run.outcome == "interrupted":
            raise Interrupted
        self._trials.append(Trial(capture, request, time.monotonic() - started))
        return self._trials[-1]

    def source(self, base: Trial, path: str) -> bytes:
        """The file as it was in that run. Raises Rejected."""
        if _INSTALLED.intersection(Path(path).parts):
            raise Rejected("the file belongs to an installed package")
        if not os.path.exists(path) and is_notebook(path.rpartition(":")[0]):
            raise Rejected(IN_A_NOTEBOOK)
        try:
            if path not in self.originals:
                self.originals[path] = read_bytes(path)
            data = base.edited.get(path, self.originals[path])
            if decode_module(data) != base.capture.sources.get(self.shown(path)):
                raise Rejected("the file changed during the run")
        except UnreadableSource as error:
            raise Rejected(str(error)) from None
        return data

    def edit(self, base: Trial, fixes: Iterable[tuple[str, Fix]]) -> dict[str, bytes]:
        """That run's sources, with these fixes to the files at these paths. Raises Rejected."""
        fixes, edited = list(fixes), dict(base.edited)
        for path in dict.fromkeys(path for path, _ in fixes):
            edits = dict.fromkeys(edit for home, fix in fixes if home == path for edit in fix.edits)
            try:
                edited[path] = apply_fixes(path, self.source(base, path), [Fix(False, "", tuple(edits))])[0]
            except FixError as error:
                raise Rejected(str(error)) from None
        return edited

    def weighed(self, request: Request) -> Request:
        """The same run on the tracer's scale, which also takes it past where earlier runs ran out of memory."""
        records = [record for trial in (self.first, *self._trials) for record in trial.records]
        limits = [record.allocator.usable for record in records if record.allocator]
        if not limits:
            limits = [record.failure.split.bytes for record in records if record.failure and record.failure.fatal]
            limits.append(self.first.capture.run.host_available or 1 << 62)
        observe = {"scale": ["cuda" if self.first.on_gpu else "cpu", int(min(limits) * _ROOM)]}
        # Moving tensors in and out would otherwise leave a GPU's memory in pieces.
        return replace(request, observe=observe, environment=dict([allocator.setting()]))

    def on_disk(self, trial: Trial, place: Place) -> Place:
        """Where a line of an edited run is in the files as they are."""
        name, line = place
        old, new = (run.capture.sources.get(name, "").split("\n") for run in (self.first, trial))
        blocks = difflib.SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks()
        shift = next((block.a - block.b for block in blocks if line <= block.b + block.size), 0)
        return name, line + shift

    def shown(self, path: str) -> str:
        return relative_path(path, self.first.directory) if os.path.isabs(path) else path
