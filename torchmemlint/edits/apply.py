"""Applying fixes to one file: choosing those that fit together, checking the result, and writing it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from torchmemlint.edits.splice import FixError, splice_module, splice_notebook
from torchmemlint.model.errors import UnreadableSource, cause
from torchmemlint.model.findings import Edit, Fix
from torchmemlint.model.options import UnanalysableSource
from torchmemlint.sources.notebook import Notebook
from torchmemlint.sources.reading import decode_module, is_notebook, read_bytes
from torchmemlint.sources.writing import write_atomically
from torchmemlint.syntax.module import validate
from torchmemlint.syntax.notebook_program import NotebookProgram

__all__ = ["FixError", "apply_fixes", "replace_file"]


def apply_fixes(path: str | Path, data: bytes, fixes: Iterable[Fix]) -> tuple[bytes, list[Fix]]:
    """The new bytes and the fixes that are in them.

    A fix that touches an earlier one is left for another round, and one that would break the syntax is left out.
    Raises FixError only if that leaves none.
    """
    chosen: list[Fix] = []
    for fix in fixes:
        if fix.edits and (fix in chosen or not any(_collide(fix, other) for other in chosen)):
            chosen.append(fix)
    try:
        return (_fixed(path, data, chosen) if chosen else data), chosen
    except FixError:
        sound = [fix for fix in chosen if _is_sound(path, data, fix)]
        if not sound:
            raise
    try:
        return _fixed(path, data, sound), sound
    except FixError:  # Such as two that each remove one of a block's two statements.
        return _fixed(path, data, sound[:1]), sound[:1]


def replace_file(path: str | Path, expected: bytes, new: bytes) -> None:
    try:
        if read_bytes(path) != expected:
            raise FixError("the file changed during the run")
        write_atomically(path, new)
    except UnreadableSource as error:
        raise FixError(str(error)) from None
    except OSError as error:
        raise FixError(cause(error)) from None


def _collide(one: Fix, other: Fix) -> bool:
    """Edits that merely meet collide too, since their order would be a guess."""

    def start(edit: Edit) -> tuple[int, int]:
        return edit.line, edit.column

    def end(edit: Edit) -> tuple[int, int]:
        return edit.end_line, edit.end_column

    return any(a.cell == b.cell and start(a) <= end(b) and start(b) <= end(a) for a in one.edits for b in other.edits)


def _is_sound(path: str | Path, data: bytes, fix: Fix) -> bool:
    try:
        _fixed(path, data, [fix])
    except FixError:
        return False
    return True


def _fixed(path: str | Path, data: bytes, fixes: Sequence[Fix]) -> bytes:
    edits = [edit for fix in dict.fromkeys(fixes) for edit in fix.edits]
    try:
        if not is_notebook(os.fspath(path)):
            fixed = splice_module(data, edits)
            validate(decode_module(fixed))
            return fixed
        fixed = splice_notebook(data, edits)
        broken = NotebookProgram(Notebook(fixed)).broken
        for edit in edits:
            if edit.cell in broken:
                raise broken[edit.cell]
        return fixed
    except (UnanalysableSource, UnreadableSource) as error:
        raise FixError(f"the fixed file would not parse ({error})") from None
