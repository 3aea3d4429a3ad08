"""A run knows a notebook's cell as a file, `train.ipynb:cell 3`. A finding knows it as a path and a cell."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeVar

from torchmemlint.model.errors import UnreadableSource
from torchmemlint.model.findings import Finding, FlowStep
from torchmemlint.sources.document import Document
from torchmemlint.tracer.settings import CELL_MARK

_Located = TypeVar("_Located", Finding, FlowStep)


def split_cell(path: str) -> tuple[str, int | None]:
    notebook, _, number = path.rpartition(CELL_MARK)
    return (notebook, int(number)) if notebook.endswith(".ipynb") and number.isdecimal() else (path, None)


def _as_run(item: _Located) -> _Located:
    return item if item.cell is None else replace(item, path=f"{item.path}{CELL_MARK}{item.cell}", cell=None)


def _as_reported(item: _Located) -> _Located:
    path, cell = split_cell(item.path)
    return item if cell is None else replace(item, path=path, cell=cell)


def as_run(finding: Finding) -> Finding:
    return replace(_as_run(finding), flow=tuple(map(_as_run, finding.flow)))


def as_reported(finding: Finding) -> Finding:
    return replace(_as_reported(finding), flow=tuple(map(_as_reported, finding.flow)))


def cell_texts(path: str, text: str) -> dict[str, str]:
    try:
        cells = Document(path, text.encode(errors="replace")).cells
    except UnreadableSource:
        return {}
    return {f"{path}{CELL_MARK}{number}": "\n".join(lines) for number, lines in cells.items()}
