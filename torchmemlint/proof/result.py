"""The whole search, writing its proved edits, and its report. docs/reference.md has the keys of `trace.fix`."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from dataclasses import asdict

import msgspec

from torchmemlint.config.selection import relative_path
from torchmemlint.edits.apply import FixError, replace_file
from torchmemlint.edits.diff import unified_diff
from torchmemlint.evidence.fit import with_further_runs
from torchmemlint.evidence.report import build_report, sources_for
from torchmemlint.model.findings import FileError, Report
from torchmemlint.model.fit import Fit, Remedy
from torchmemlint.proof.fit.fitting import Fitting, calls_for_fitting, may_fail_later
from torchmemlint.proof.lab import Unprovable
from torchmemlint.proof.search import Search
from torchmemlint.proof.trial import Request, Trial

_LEAKED = "Unedited, the job needs more with each step. The batch sizes are those of the job without its leak."


class Result:
    def __init__(self, search: Search) -> None:
        self.search = search
        self.fitting: Fitting | None = None
        self._unedited: Fitting | None = None
        self._fitted: Trial | None = None

    def find(self) -> None:
        """Cures the findings, and then makes what is left fit. Raises Interrupted."""
        search, lab = self.search, self.search.lab
        if not search.run() or not (calls_for_fitting(search.best) or may_fail_later(search.best)):
            return
        try:
            if search.best.edited and calls_for_fitting(lab.first):
                self._unedited = Fitting(lab, lab.first)
                self._unedited.run(tries_edits=False)
            self.fitting = Fitting(lab, search.best)
            self.fitting.run(tries_edits=True, finds_batch=self._unedited is None)
            if self.fitting.best is not None:
                self._fitted = lab.run("with the edits, for the report", Request(self.fitting.best.edited))
        except Unprovable as error:
            lab.notes.append(str(error))

    def fit(self, written: bool) -> Fit | None:
        """What is needed, and the largest batch, are those of the program as it was."""
        if self.fitting is None:
            return None
        now, before = self.fitting.fit, (self._unedited or self.fitting).fit
        needed = max(before.needed, self.search.lab.first.peak) if self.search.best.edited else before.needed
        lowest = next((remedy.peak for remedy in now.remedies if remedy.chosen), now.needed)
        cures = [attempt for attempt in self.search.attempts if attempt.kept]
        remedies = now.remedies
        leaked = bool(cures) and self._unedited is None and self.search.lab.first.capture.run.budget is not None
        if cures and not remedies and (leaked or needed > (now.budget or needed)):
            description = "; ".join(f"{cure.description} ({cure.path}:{cure.line})" for cure in cures)
            remedies = [Remedy("findings", description, lowest, True, True, True, chosen=True, proof=cures[-1].summary)]
        figures = {"needed": needed, "peak": lowest if written else needed}
        notes = [_LEAKED] * leaked + now.notes
        at_least = before.at_least or leaked
        return msgspec.structs.replace(before, **figures, at_least=at_least, remedies=remedies, notes=notes)

    @property
    def best(self) -> Trial:
        """A short run with every proved edit."""
        return self._fitted or self.search.best


def patch(found: Result) -> bytes:
    return b"".join(
        unified_diff(relative_path(path, os.getcwd()), found.search.lab.originals[path], data)
        for path, data in sorted(found.best.edited.items())
    )


def write(found: Result) -> list[FileError]:
    """All of the files or none, since the edits were proved together."""
    written: list[str] = []
    with _uninterrupted():
        for path, data in found.best.edited.items():
            try:
                replace_file(path, found.search.lab.originals[path], data)
            except FixError as error:
                return [FileError(path, f"the proved edits were not written: {error}"), *_undo(found, written)]
            written.append(path)
    return []


def _undo(found: Result, paths: list[str]) -> Iterator[FileError]:
    for path in paths:
        try:
            replace_file(path, found.best.edited[path], found.search.lab.originals[path])
        except FixError as error:
            yield FileError(path, f"its edit could not be taken back: {error}")


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    on_main = threading.current_thread() is threading.main_thread()
    names = [name for name in ("SIGINT", "SIGTERM", "SIGHUP") if on_main and hasattr(signal, name)]
    previous = {getattr(signal, name): signal.signal(getattr(signal, name), signal.SIG_IGN) for name in names}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def conclusion(found: Result, written: bool) -> tuple[Report, dict[str, bytes]]:
    """The report and its sources. It describes the files as they now are on disk."""
    search, lab, best = found.search, found.search.lab, found.best
    fix = {
        "runs": lab.runs,
        "written": written and bool(best.edited),
        "files": sorted(relative_path(path, os.getcwd()) for path in best.edited),
        "diff": patch(found).decode(errors="backslashreplace"),
        "edits": [{**asdict(attempt), "kept": attempt.kept} for attempt in search.attempts],
        "edits_to_fit": len(found.fitting.choice) if found.fitting else 0,
        "spread": search.baseline.noise and search.baseline.noise.widest,
        "before": lab.first.overview(),
        "after": best.overview() if best.edited else None,
        "allocator": search.allocator,
        "notes": lab.notes,
    }
    capture = (best if written else lab.first).capture
    if (fit := found.fit(written)) is not None:
        capture = with_further_runs(capture, fit)
    report = build_report(capture)
    cured = sum(attempt.status == "cured" for attempt in search.attempts) + (best is not search.best)
    report.summary["fixed"] = cured if written else 0
    report.trace = {**(report.trace or {}), "fix": fix}
    return report, sources_for(capture)
