"""An edited file, with the tracer's stand-ins for the `detach`, `clone` and `no_grad` that the edits added."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from torchmemlint.edits.file import File
from torchmemlint.edits.splice import splice_module
from torchmemlint.model.findings import Edit
from torchmemlint.sources.reading import decode_module

_PREFIX = "_tripwire_"
_STAND_INS = {"detach": "detach", "clone": "clone", "no_grad": "no_grad", "inference_mode": "no_grad"}

Position = tuple[int, int]


class Wire(NamedTuple):
    """An added name, by where it begins in the edited file."""

    path: str
    start: Position
    name: str


def wires_added(path: str, edited: bytes, edits: Iterable[Edit], by: Collection[Edit]) -> list[Wire]:
    """`edited` is the file after all the `edits`, of which those in `by` are asked about."""
    edits = _in_order(edits)
    spans = []
    for index, edit in enumerate(edits):
        start = _moved((edit.line, edit.column), edits[:index])
        spans += [(start, _after(start, edit.text))] if edit in by else []
    found = _stand_in_names(File(path, path, decode_module(edited), ()))
    return [wire for wire in found if any(start <= wire.start < end for start, end in spans)]


def wires_moved(wires: Iterable[Wire], path: str, edits: Iterable[Edit]) -> list[Wire]:
    """Where earlier wires are after further edits to one file."""
    edits = _in_order(edits)
    return [wire._replace(start=_moved(wire.start, edits)) if wire.path == path else wire for wire in wires]


def wired(path: str, edited: bytes, wires: Iterable[Wire]) -> bytes:
    own = ((wire.start, wire.name) for wire in wires if wire.path == path)
    edits = [Edit(line, column, line, column + len(name), _PREFIX + _STAND_INS[name]) for (line, column), name in own]
    return splice_module(edited, edits)


def _stand_in_names(file: File) -> Iterator[Wire]:
    for node in ast.walk(file.tree):
        if isinstance(node, ast.Attribute) and node.attr in _STAND_INS:
            line, column = file.end(node)
            yield Wire(file.path, (line, column - len(node.attr)), node.attr)


def _in_order(edits: Iterable[Edit]) -> list[Edit]:
    return sorted(edits, key=lambda edit: (edit.line, edit.column, edit.end_line, edit.end_column))


def _after(start: Position, text: str) -> Position:
    *above, last = text.split("\n")
    return start[0] + len(above), len(last) + (1 if above else start[1])


def _moved(position: Position, edits: list[Edit]) -> Position:
    line, column = position
    for edit in reversed([edit for edit in edits if (edit.end_line, edit.end_column) <= position]):
        end_line, end_column = _after((edit.line, edit.column), edit.text)
        column += end_column - edit.end_column if line == edit.end_line else 0
        line += end_line - edit.end_line
    return line, column
