"""Making edits in a file's own bytes, so that every byte outside them stays as it was."""

from __future__ import annotations

import codecs
from collections.abc import Sequence
from itertools import accumulate
from typing import AnyStr

from torchmemlint.model.findings import Edit
from torchmemlint.sources.notebook import Notebook
from torchmemlint.sources.reading import declared_encoding, decode_module


class FixError(Exception):
    """A fix cannot be made, and the file is as it was. The message names the cause."""


def splice_module(data: bytes, edits: Sequence[Edit]) -> bytes:
    encoding = declared_encoding(data)
    body = data.removeprefix(codecs.BOM_UTF8)
    lines = [*body.splitlines(keepends=True), b""]
    starts = [0, *accumulate(map(len, lines))]

    def offset(line: int, column: int) -> int:
        return (
            starts[line - 1] + _byte_length(lines[line - 1], column - 1, encoding) if line <= len(lines) else len(body)
        )

    try:
        replacements = [
            (
                offset(edit.line, edit.column),
                offset(edit.end_line, edit.end_column),
                _line_end(lines, edit.line).join(part.encode(encoding) for part in edit.text.split("\n")),
            )
            for edit in edits
        ]
    except UnicodeError:
        raise FixError(f"the fix cannot be written in {encoding}") from None
    fixed = data[: len(data) - len(body)] + _replace(body, replacements)
    if decode_module(fixed) != _edit_text(decode_module(data), edits):
        raise FixError(f"the file's encoding ({encoding}) or line ends would change the fix's meaning")
    return fixed


def splice_notebook(data: bytes, edits: Sequence[Edit]) -> bytes:
    notebook = Notebook(data)
    replacements = []
    for edit in edits:
        if edit.cell not in notebook.cells:
            raise FixError(f"the notebook has no code cell {edit.cell}")
        cell = notebook.cells[edit.cell]
        start, end = cell.offset(edit.line, edit.column), cell.offset(edit.end_line, edit.end_column)
        replacements.append((start, end, cell.spell(edit.text)))
    mark = codecs.BOM_UTF8 if data.startswith(codecs.BOM_UTF8) else b""
    return mark + _replace(notebook.document, replacements).encode()


def _byte_length(line: bytes, characters: int, encoding: str) -> int:
    """Decodes rather than encodes, because in some codecs a character has two spellings."""
    code = line.rstrip(b"\r\n")
    decoder = codecs.getincrementaldecoder(encoding)()
    for length in range(len(code)):
        if characters <= 0:
            return length
        characters -= len(decoder.decode(code[length : length + 1]))
    return len(code)


def _line_end(lines: list[bytes], number: int) -> bytes:
    """That of the edited line, or of the nearest above that has one."""
    endings = (line[len(line.rstrip(b"\r\n")) :] for line in reversed(lines[:number]))
    return next(filter(None, endings), b"\n")


def _edit_text(text: str, edits: Sequence[Edit]) -> str:
    starts = [0, *accumulate(len(line) + 1 for line in text.split("\n"))]

    def offset(line: int, column: int) -> int:
        return starts[min(line, len(starts)) - 1] + column - 1

    return _replace(text, [(offset(e.line, e.column), offset(e.end_line, e.end_column), e.text) for e in edits])


def _replace(content: AnyStr, replacements: list[tuple[int, int, AnyStr]]) -> AnyStr:
    """Insertions at one point keep their order."""
    pieces: list[AnyStr] = []
    position = 0
    for start, end, text in sorted(replacements, key=lambda replacement: replacement[:2]):
        if not position <= start <= end:
            raise FixError("the fix's edits overlap")
        pieces.append(content[position:start] + text)
        position = end
    return content[:0].join(pieces) + content[position:]
