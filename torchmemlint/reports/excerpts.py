"""The source that a report quotes. A file that is gone, as when a capture is read elsewhere, has no lines."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import NamedTuple

from torchmemlint.model.errors import UnreadableSource
from torchmemlint.model.findings import Edit, Finding
from torchmemlint.sources.document import Document
from torchmemlint.sources.reading import read_bytes


class Change(NamedTuple):
    """Neighbouring lines before and after a fix."""

    cell: int | None
    line: int
    removed: list[str]
    added: list[str]


class Excerpts:
    def __init__(self, sources: Mapping[str, bytes] | None = None) -> None:
        self._sources = {os.path.abspath(path): data for path, data in (sources or {}).items()}
        self._documents: dict[str, Document | None] = {}

    def data(self, path: str) -> bytes:
        """Raises UnreadableSource."""
        path = os.path.abspath(path)
        return self._sources[path] if path in self._sources else read_bytes(path)

    def document(self, path: str) -> Document | None:
        if path not in self._documents:
            try:
                self._documents[path] = Document(path, self.data(path))
            except UnreadableSource:
                self._documents[path] = None
        return self._documents[path]

    def lines(self, path: str, cell: int | None = None) -> list[str]:
        document = self.document(path)
        return [] if document is None else document.lines(cell)

    def preview(self, finding: Finding) -> list[Change]:
        groups: list[list[Edit]] = []
        edits = finding.fix.edits if finding.fix else ()
        for edit in sorted(edits, key=lambda edit: (edit.cell or 0, edit.line, edit.column, edit.end_column)):
            if groups and groups[-1][-1].cell == edit.cell and edit.line <= groups[-1][-1].end_line + 1:
                groups[-1].append(edit)
            else:
                groups.append([edit])
        lines = {group[0].cell: self.lines(finding.path, group[0].cell) for group in groups}
        if any(edit.line > len(lines[edit.cell]) for edit in edits):
            return []
        return [_change(lines[group[0].cell], group) for group in groups]


def _change(lines: list[str], edits: list[Edit]) -> Change:
    first = edits[0].line
    removed = lines[first - 1 : edits[-1].end_line]
    text = "\n".join(removed)

    def index(line: int, column: int) -> int:
        return sum(len(above) + 1 for above in removed[: line - first]) + column - 1

    for edit in reversed(edits):
        text = text[: index(edit.line, edit.column)] + edit.text + text[index(edit.end_line, edit.end_column) :]
    added = text.split("\n")
    while removed and added and removed[-1] == added[-1]:
        del removed[-1], added[-1]
    while removed and added and removed[0] == added[0]:
        del removed[0], added[0]
        first += 1
    return Change(edits[0].cell, first, removed, added)
