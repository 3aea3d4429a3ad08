"""Reads a frame's variables without leaving a copy behind."""

from __future__ import annotations

import ctypes
import functools
import inspect
import sys
import threading
from types import FrameType
from typing import Any


def variables_of(frame: FrameType) -> dict[str, Any]:
    code = frame.f_code
    if sys.version_info >= (3, 13) or not code.co_flags & inspect.CO_OPTIMIZED:
        return dict(frame.f_locals)
    # Before 3.13 `f_locals` is a copy that stays on the frame, and would keep every tensor in it alive.
    stored = _spent_copy(frame) if sys.version_info >= (3, 11) else frame.f_locals
    variables = dict(stored)
    if sys.getrefcount(stored) > 3:  # The program holds it too, through `locals()`.
        return variables
    if sys.version_info < (3, 11) and _may_be_at_a_trace_event(frame):
        return variables  # 3.10 writes the copy back after the event, and refreshes it at the next.
    for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
        stored.pop(name, None)
    return variables


def _spent_copy(frame: FrameType) -> Any:
    """Writing the copy back marks it as spent. Otherwise emptying it would unbind the variables after a trace event.

    No bytecode runs between the two calls, so the frame's own thread cannot move on and have old values put back.
    """
    write_back = functools.partial(ctypes.pythonapi.PyFrame_LocalsToFast, ctypes.py_object(frame), ctypes.c_int(0))
    stored, _ = map(functools.partial.__call__, (functools.partial(getattr, frame, "f_locals"), write_back))
    return stored


def set_variable(frame: FrameType, name: str, value: object) -> None:
    """For a frame that is at a trace event."""
    code = frame.f_code
    if name not in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
        frame.f_globals[name] = value
        return
    frame.f_locals[name] = value
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
    if sys.version_info >= (3, 11):
        variables_of(frame)  # Empties the copy again.


def _may_be_at_a_trace_event(frame: FrameType) -> bool:
    caller: FrameType | None = sys._getframe()
    while caller is not None and caller.f_globals.get("__package__") == __package__:
        caller = caller.f_back
    return caller is frame or any(frame in stack_of(top) for top in other_threads())


def other_threads() -> list[FrameType]:
    """The frame that each is running."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return list(frames.values())


def stack_of(frame: FrameType | None) -> list[FrameType]:
    """The frame and its callers, outermost first."""
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]
