"""Whether the code that is still to run can read a variable."""

from __future__ import annotations

from collections.abc import Sequence
from types import FrameType

from .outline import outline_of
from .places import path_of


def is_read_later(name: str, frame: FrameType, cells: Sequence[str], before_it_is_set: bool = False) -> bool:
    """`cells` share the frame's globals. With `before_it_is_set`, a value that the next iteration replaces is dead."""
    code, path, line = frame.f_code, path_of(frame.f_code.co_filename), frame.f_lineno
    outline, scope = outline_of(path), code.co_name
    is_dynamic = any(use.is_variable for word in ("locals", "globals", "eval") for use in outline.reads.get(word, ()))
    if name in code.co_cellvars or name in code.co_freevars or is_dynamic:
        return True
    if scope == "<module>" and _is_read_elsewhere(name, path, cells):
        return True
    reads = [use for use in outline.reads.get(name, ()) if use.scope == scope and use.is_variable]
    if any(use.statement_end >= line for use in reads):
        return True
    for loop in (loop for loop in outline.loops if loop.scope == scope and loop.line <= line <= loop.end):
        first_read = min((use.line for use in reads if use.line >= loop.line), default=None)
        sets = (s for s in outline.stores if s.name == name and s.scope == scope and not s.accumulates)
        if first_read is not None and not (before_it_is_set and any(loop.line <= s.line < first_read for s in sets)):
            return True
    return False


def _is_read_elsewhere(name: str, path: str, cells: Sequence[str]) -> bool:
    later = cells[cells.index(path) + 1 :] if path in cells else ()
    for other in cells or [path]:
        outline = outline_of(other)
        for use in outline.reads.get(name, ()):
            is_global = use.is_variable and (use.scope, name) not in outline.own_variables
            if is_global and (use.scope != "<module>" or other in later):
                return True
    return False
