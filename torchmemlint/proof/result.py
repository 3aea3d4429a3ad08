"""Writing the proved edits, and the report of a search. docs/fixing.md lists the keys of `trace.fix`."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from dataclasses import asdict, replace

from torchmemlint.config.selection import relative_path
from torchmemlint.edits.apply import FixError, replace_file
from torchmemlint.edits.diff import unified_diff
from torchmemlint.evidence.report import sources_for
from torchmemlint.model.findings import FileError, Report
from torchmemlint.proof.search import Search


def patch(search: Search) -> bytes:
    return b"".join(
        unified_diff(relative_path(path, os.getcwd()), search.lab.originals[path], data)
        for path, data in sorted(search.best.edited.items())
    )


def write(search: Search) -> list[FileError]:
    """All of the files or none, since the edits were proved together."""
    written: list[str] = []
    with _uninterrupted():
        for path, data in search.best.edited.items():
            try:
                replace_file(path, search.lab.originals[path], data)
            except FixError as error:
                return [FileError(path, f"the proved edits were not written: {error}"), *_undo(search, written)]
            written.append(path)
    return []


def _undo(search: Search, paths: list[str]) -> Iterator[FileError]:
    for path in paths:
        try:
            replace_file(path, search.best.edited[path], search.lab.originals[path])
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


def conclusion(search: Search, written: bool) -> tuple[Report, dict[str, bytes]]:
    """The report and its sources. It describes the files as they now are on disk."""
    shown = search.best if written else search.lab.first
    fix = {
        "runs": search.lab.runs,
        "written": written and bool(search.best.edited),
        "files": sorted(relative_path(path, os.getcwd()) for path in search.best.edited),
        "diff": patch(search).decode(errors="backslashreplace"),
        "edits": [{**asdict(attempt), "kept": attempt.kept} for attempt in search.attempts],
        "spread": search.baseline.noise and search.baseline.noise.widest,
        "before": search.lab.first.overview(),
        "after": search.best.overview() if search.best.edited else None,
        "allocator": search.allocator,
        "notes": search.lab.notes,
    }
    fixed = sum(attempt.status == "cured" for attempt in search.attempts) if written else 0
    report = replace(
        shown.report,
        errors=list(shown.report.errors),
        summary={**shown.report.summary, "fixed": fixed},
        trace={**shown.trace, "fix": fix},
    )
    return report, sources_for(shown.capture)
