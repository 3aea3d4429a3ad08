"""One long-lived checker, which keeps the project's index between edits and notices what changes on disk."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from torchmemlint.config.settings import Overrides, Settings
from torchmemlint.engine.checker import Checker
from torchmemlint.engine.discovery import is_excluded_anywhere
from torchmemlint.engine.drafts import Drafts
from torchmemlint.engine.tasks import Task
from torchmemlint.model.errors import ConfigurationError
from torchmemlint.model.findings import Finding
from torchmemlint.model.options import SET_UP_NOT_FOLLOWED
from torchmemlint.server.buffers import Buffer
from torchmemlint.sources.roots import search_root
from torchmemlint.sources.walk import walk

_MAX_ENTRIES = 100_000
"""Of a walk for changes, since an editor may be opened on a home folder."""


class Effort(IntEnum):
    DRAFT = 1
    """Only the buffer's own text has changed, and no fix is asked for yet."""
    WHOLE_IN_A_PAUSE = 2
    """Another buffer is being typed in, and comes first."""
    WHOLE = 3
    WHOLE_FROM_DISK = 4
    """Other files may have changed too."""


class Checked(NamedTuple):
    buffer: Buffer
    findings: tuple[Finding, ...] = ()
    unchecked: tuple[str, ...] = ()
    """Why the buffer or a part of it was not analysed, after the place if there is one: "cell 2, line 1: ..."."""
    read: frozenset[str] = frozenset()
    """The other files that the findings depend on."""
    wrong_configuration: str | None = None
    is_draft: bool = False


class Linter(Checker):
    """For one thread at a time."""

    def __init__(self, overrides: Overrides) -> None:
        super().__init__(overrides._replace(verbose=True))
        self._stamps: dict[Path, set[tuple[str, int, int]]] = {}
        self._drafts: dict[str, Drafts] = {}

    def task(self, path: str) -> Task:
        return super().task(path)._replace(drafts=self._drafts[path])

    def lint(self, buffer: Buffer, all_open: Iterable[Buffer], effort: Effort) -> Checked:
        self._take_in(all_open)
        self._drafts[buffer.path].is_draft = effort is Effort.DRAFT
        try:
            # Settings and baselines are small, and reading them every time needs no help from the editor.
            self.settings = Settings(self.settings.overrides)
            self._baselines.clear()
            if is_excluded_anywhere(buffer.path, self.settings):
                return Checked(buffer)
            if effort is Effort.WHOLE_FROM_DISK:
                self._notice_changes(search_root(Path(buffer.path)))
            return self._check(buffer)._replace(is_draft=effort is Effort.DRAFT)
        except ConfigurationError as error:
            return Checked(buffer, unchecked=(str(error),), wrong_configuration=str(error))

    def _check(self, buffer: Buffer) -> Checked:
        outcomes = self.examine([buffer.path], self.settings.for_run([buffer.path]))
        report, outcome = self.report(outcomes), outcomes[buffer.path]
        unchecked = [error.message for error in report.errors] + list(outcome.skipped_cells)
        # Most programs have set-up code that is not followed, and a mark on it would only be in the way.
        for remark in (each for each in report.gave_up if each.reason != SET_UP_NOT_FOLLOWED):
            cell = "" if remark.cell is None else f"cell {remark.cell}, "
            unchecked += [f"{cell}line {remark.line}: {remark.reason}"] if remark.path == buffer.path else []
        findings = tuple(finding for finding in report.findings if finding.path == buffer.path)
        return Checked(buffer, findings, tuple(unchecked), frozenset(outcome.files))

    def _take_in(self, all_open: Iterable[Buffer]) -> None:
        contents = {buffer.path: buffer.data for buffer in all_open}
        closed = self.contents.keys() - contents.keys()
        self.contents.clear()
        self.contents.update(contents)
        self._drafts = {path: self._drafts.get(path) or Drafts() for path in contents}
        self.forget(closed)

    def _notice_changes(self, root: Path) -> None:
        """Not every editor reports the files that git or another program changes."""
        stamps = set()
        for path in walk(os.fspath(root), (".py",), max_entries=_MAX_ENTRIES):
            with contextlib.suppress(OSError):
                status = os.stat(path)
                stamps.add((path, status.st_mtime_ns, status.st_size))
        self.forget({path for path, *_ in stamps ^ self._stamps.get(root, stamps)})
        self._stamps[root] = stamps
