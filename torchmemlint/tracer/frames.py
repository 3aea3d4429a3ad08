"""Reads a frame's variables without leaving a copy behind."""

from __future__ import annotations

import ctypes
import inspect
import sys
from types import FrameType
from typing import Any


def variables_of(frame: FrameType) -> dict[str, Any]:
    code = frame.f_code
    stored = frame.f_locals
    variables = dict(stored)
    if sys.version_info >= (3, 13) or not code.co_flags & inspect.CO_OPTIMIZED:
        return variables
    # Before 3.13 `f_locals` is a copy that stays on the frame, and would keep every tensor in it alive.
    if sys.getrefcount(stored) > 3:  # The program holds it too, through `locals()`.
        return variables
    if sys.version_info >= (3, 11):
        # Marks the copy as spent. Otherwise emptying it would unbind the variables after a trace event.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
    elif _is_being_traced(frame):
        return variables  # 3.10 writes the copy back after this event, and refreshes it at the next.
    for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
        stored.pop(name, None)
    return variables


def set_variable(frame: FrameType, name: str, value: object) -> None:
    """For a frame that is at a trace event."""
    code = frame.f_code
    if name not in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
        frame.f_globals[name] = value
        return
    frame.f_locals[name] = value
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        variables_of(frame)  # Empties the copy again.


def _is_being_traced(frame: FrameType) -> bool:
    caller: FrameType | None = sys._getframe()
    while caller is not None and caller.f_globals.get("__package__") == __package__:
        caller = caller.f_back
    return caller is frame


def stack_of(frame: FrameType | None) -> list[FrameType]:
    """The frame and its callers, outermost first."""
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]
