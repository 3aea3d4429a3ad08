"""Host memory outside tensors: how much the process has, which containers gain it, and which lines."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import gc
import itertools
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from .census import LIBRARY_SCOPE, Link
from .objects import OTHER, attributes_of, is_a, items_of, length_of, lineage_of, type_name
from .places import Stack

_BYTES_A_SMALL_OBJECT = 48
_WORTH_FOLLOWING = 1024
_ENTRIES_WEIGHED = 8
_OBJECTS_WEIGHED = 30_000
_MAX_GROWING = 256
_MOST = 0.8
_SHARED = (type, types.ModuleType, types.FunctionType, types.CodeType, types.FrameType, torch.Tensor, torch.nn.Module)
_BUFFERS: dict[str, Callable[[Any], int]] = {
    "RendererAgg": lambda canvas: memoryview(canvas).nbytes if type(canvas).__module__.endswith("._backend_agg") else 0,
    "ImagingCore": lambda image: image.size[0] * image.size[1] * (1 if image.mode in ("1", "L", "P") else 4),
}


class _MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in ("a", "b", "c", "d", "mapped", "e", "f", "in_use", "g", "h")]


_mallinfo: Any = getattr(ctypes.CDLL(None), "mallinfo2", None) if sys.platform == "linux" else None
if _mallinfo is not None:
    _mallinfo.restype = _MallocInfo


def heap_in_use() -> int | None:
    """What `malloc` and Python have handed out. Unlike resident memory, it does not count freed blocks."""
    if _mallinfo is None:
        return None
    info = _mallinfo()
    return int(info.in_use + info.mapped) + sys.getallocatedblocks() * _BYTES_A_SMALL_OBJECT


def proportional_set_size() -> int | None:
    """Resident memory, with each shared page split among the processes that share it."""
    with contextlib.suppress(OSError), open("/proc/self/smaps_rollup") as file:
        return next(int(line.split()[1]) * 1024 for line in file if line.startswith("Pss:"))
    return None


def _size(value: object) -> int:
    methods = (table.get("__sizeof__") for table in lineage_of(value))
    size = next(method for method in methods if type(method) is types.MethodDescriptorType)(value)
    return int(size) + (_BUFFERS[type_name(value)](value) if type_name(value) in _BUFFERS else 0)


def deep_size(roots: Iterable[object], seen: set[int]) -> int:
    pending, total, limit = list(roots), 0, len(seen) + _OBJECTS_WEIGHED
    while pending and len(seen) < limit:
        value = pending.pop()
        if id(value) in seen or is_a(value, _SHARED):
            continue
        seen.add(id(value))
        with contextlib.suppress(TypeError, ValueError, AttributeError):
            total += _size(value)
        children = [value.base] if type_name(value) == "ndarray" else gc.get_referents(value)  # type: ignore[attr-defined]
        if len(children) > _OBJECTS_WEIGHED // 8:  # Such as a list of a million floats.
            some = children[:: len(children) // 64]
            total += deep_size(some, seen) * len(children) // len(some)
        else:
            pending += children
    return total


def size_of_last(container: Any, count: int) -> int:
    """Leaves out what they share with the first entry, such as a configuration that each refers to."""
    length, seen = length_of(container) or 0, {id(container)}
    deep_size((entry for _, entry in itertools.islice(items_of(container), 1)), seen)
    stride = max(count // _ENTRIES_WEIGHED, 1)
    entries = [entry for _, entry in itertools.islice(items_of(container), length - count, None, stride)]
    return deep_size(entries, seen) * count // max(len(entries), 1)


class Containers:
    """Follows, from one walk to the next, what each container has gained since the first."""

    def __init__(self) -> None:
        self._before: dict[int, tuple[int, int, int]] = {}

    def weigh(self, containers: list[tuple[Link, int]]) -> list[tuple[Link, int]]:
        now = {}
        gained: list[tuple[Link, int]] = []
        for link, length in containers:
            with contextlib.suppress(RuntimeError, StopIteration):  # Another thread may be changing it.
                first = id(next(iter(items_of(link.value)))[1])
                old_length, old_first, size = self._before.get(id(link.value), (length, first, 0))
                if length < old_length or first != old_first:
                    size = 0
                elif length > old_length and len(gained) < _MAX_GROWING:
                    more = size_of_last(link.value, length - old_length)
                    size += more if more >= _WORTH_FOLLOWING else 0
                now[id(link.value)] = length, first, size
                gained += [(link, size)] * bool(size)
        self._before = now
        return gained


def open_figures() -> list[Link]:
    registry = getattr(sys.modules.get("matplotlib._pylab_helpers"), "Gcf", None)
    return [Link(None, OTHER, (LIBRARY_SCOPE, "pyplot's open figures"), registry.figs)] if registry else []


def library_containers() -> Iterator[Link]:
    """Those that are a module's global, or an attribute of one."""
    for module_name, module in list(sys.modules.items()):
        if type(module) is not types.ModuleType or module_name.startswith(f"{__package__}."):
            continue
        for name, value in list(vars(module).items()):
            is_passed_over = is_a(value, (types.ModuleType, types.FunctionType)) or name.startswith("__")
            members = {} if is_passed_over or length_of(value) is not None else attributes_of(value)
            for label, member in (("", value), *((f".{key}", member) for key, member in members.items())):
                if not is_passed_over and not label.startswith(".__") and length_of(member):
                    yield Link(None, OTHER, (LIBRARY_SCOPE, f"{module_name}.{name}{label}"), member)


class LineScale:
    """Books each change of the heap to the user's line that was running."""

    def __init__(self, read: Callable[[], int | None]) -> None:
        self._read = read
        self._last = read() or 0
        self._gained: collections.Counter[Stack] = collections.Counter()

    def book(self, stack: Stack) -> None:
        """With no stack, the change is nobody's."""
        now = self._read() or 0
        for depth in range(len(stack)):
            self._gained[stack[depth:]] += now - self._last
        self._last = now

    def heaviest(self) -> tuple[Stack, int]:
        """The innermost line that gains most of what its callers gain."""
        stack: Stack = ()
        while True:
            inner = max((s for s in self._gained if s[1:] == stack), key=self._gained.__getitem__, default=None)
            if inner is None or (stack and self._gained[inner] < self._gained[stack] * _MOST):
                return stack, self._gained[stack]
            stack = inner
