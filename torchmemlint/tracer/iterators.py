"""Reaches the iterator of a running `for` loop, to see how long it is or to end it early.

Python has no interface for this: the iterator is only on the frame's value stack. Rewriting the program's source
instead would show to `torch.compile` and Numba, and could not reach a loop that a framework runs. So the stack is
read in place, on the versions whose layout is known, and only at the moment when the loop is about to take an item.
"""

from __future__ import annotations

import ctypes
import dis
import gc
import itertools
import operator
import sys
import sysconfig
from types import FrameType
from typing import Any

_WORD = ctypes.sizeof(ctypes.c_void_p)
_KNOWN_LAYOUT = (
    sys.implementation.name == "cpython"
    and sys.version_info < (3, 14)
    and object.__basicsize__ == 2 * _WORD == 16
    and not sysconfig.get_config_var("Py_GIL_DISABLED")
)
_COUNTED = tuple(type(iter(value)) for value in (range(0), [0], (0,), {0: 0}, {0: 0}.values(), {0: 0}.items()))


def _is_about_to_take_an_item(frame: FrameType) -> bool:
    code, offset = frame.f_code.co_code, frame.f_lasti
    while code[offset] == dis.EXTENDED_ARG:
        offset += 2
    if dis.opname[code[offset]] in ("JUMP_BACKWARD", "JUMP_ABSOLUTE"):
        offset = next(step.argval for step in dis.get_instructions(frame.f_code) if step.offset == offset)
        while code[offset] == dis.EXTENDED_ARG:
            offset += 2
    return dis.opname[code[offset]] == "FOR_ITER"


def _top_of_stack(frame: FrameType) -> int | None:
    """The address of the iterator's slot. The interpreter stores its stack's depth only for a line event."""
    if not _KNOWN_LAYOUT or not _is_about_to_take_an_item(frame):
        return None
    code = frame.f_code
    if sys.version_info >= (3, 11):  # PyFrameObject.f_frame, then its stacktop and localsplus.
        data = ctypes.c_size_t.from_address(id(frame) + 3 * _WORD).value
        slots, used = data + 9 * _WORD, ctypes.c_int.from_address(data + 8 * _WORD).value
        depth = used - len({*code.co_varnames, *code.co_cellvars}) - len(code.co_freevars)
    else:  # PyFrameObject.f_valuestack and f_stackdepth.
        slots = ctypes.c_size_t.from_address(id(frame) + 8 * _WORD).value
        depth = used = ctypes.c_int.from_address(id(frame) + 10 * _WORD).value
    return slots + (used - 1) * _WORD if 0 < depth <= code.co_stacksize else None


def iterator_of(frame: FrameType) -> Any:
    """None unless `frame` is at a line event, and at the head of a `for` loop."""
    slot = _top_of_stack(frame)
    return None if slot is None else ctypes.py_object.from_address(slot).value


def end_loop(frame: FrameType) -> bool:
    """Makes the loop end as if its items had run out. The iterator itself is left as `break` would leave it."""
    slot = _top_of_stack(frame)
    if slot is None:
        return False
    iterator: Any = ctypes.py_object.from_address(slot).value
    empty = itertools.islice(iterator, 0)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(empty))
    ctypes.c_size_t.from_address(slot).value = id(empty)
    ctypes.pythonapi.Py_DecRef(ctypes.py_object(iterator))
    return True


def _sources(iterator: object) -> list[object]:
    if type(iterator) not in (enumerate, zip):
        return [iterator]
    parts = (part for value in gc.get_referents(iterator) for part in (value if type(value) is tuple else [value]))
    return [source for part in parts for source in _sources(part)]


def items_left(iterator: object) -> int | None:
    """None where only the program's own code could tell."""
    return min(
        (operator.length_hint(source) for source in _sources(iterator) if type(source) in _COUNTED), default=None
    )


def hides_its_length(iterator: object) -> bool:
    """Whether it may give more or fewer items than what it draws on."""
    return any(type(source) in (itertools.cycle, itertools.islice, itertools.chain) for source in _sources(iterator))
