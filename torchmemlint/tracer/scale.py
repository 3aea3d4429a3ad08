"""Weighs a program exactly, also one that does not fit.

Every operation passes through here. Its scratch memory is measured with its result. When the live tensors outgrow the
room, the least recently used are moved out (from a GPU to the host, from the host to a file) and brought back when an
operation needs them. The program computes what it would on a larger device, and the peak counts what was moved out.
"""

from __future__ import annotations

import ctypes
import itertools
import os
import shutil
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.autograd import profiler_legacy
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .frames import stack_of
from .places import torch_folder, user_stack
from .tensors import storages_of

Storage = torch.UntypedStorage
_WORTH_MOVING = 1 << 18
_WORTH_PROFILING = 1 << 14


class _Weight:
    __slots__ = ("copy", "reference", "size")

    def __init__(self, reference: weakref.ref[Storage]) -> None:
        self.reference = reference
        self.size = 0
        self.copy: Any = None
        """Where its bytes are while it is moved out."""


class Scale:
    def __init__(self, device: str, room: int) -> None:
        """`device` is "cpu" or "cuda"."""
        self._device, self._room = device, room
        self._weights: dict[int, _Weight] = {}
        self._movable: dict[int, _Weight] = {}
        """Those that are here and large, the least recently used first."""
        self._borrowed: set[int] = set()
        self._total = self._away = 0
        self._scratch: dict[object, int] = {}
        self._peak: dict[str, Any] = {"bytes": 0, "tensors": 0, "phase": None, "stack": (), "moved_out": False}
        self._pid = os.getpid()

    def start(self) -> None:
        _Weighing(self).__enter__()  # type: ignore[no-untyped-call]
        threads: Any = threading.Thread
        bootstrap = threads._bootstrap_inner

        def weighed_thread(thread: threading.Thread) -> None:
            torch._C._push_on_torch_dispatch_stack(_Weighing(self))
            bootstrap(thread)

        threads._bootstrap_inner = weighed_thread
        for name in ("untyped_storage", "data_ptr"):  # Through these, memory is read without an operation.
            setattr(torch.Tensor, name, self._fetching(getattr(torch.Tensor, name)))

    def record(self) -> dict[str, Any]:
        return self._peak

    @property
    def fills_the_disk(self) -> bool:
        return bool(self._away) and self._device == "cpu" and self._away > shutil.disk_usage(tempfile.gettempdir()).free

    def sizes(self, tensors: Iterable[object]) -> dict[int, int]:
        return {s._cdata: s.nbytes() or self._size_of(s._cdata) for s in _storages(tensors)}

    def fetch(self, tensor: torch.Tensor) -> None:
        if self._away:
            with torch._C._DisableTorchDispatch():
                self._bring(self._own([tensor]))

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        if os.getpid() != self._pid:
            return func(*args, **kwargs)  # A loader's worker.
        leaves = tree_leaves((args, kwargs))
        inputs = self._own(leaves)
        if func is torch.ops.aten.lift_fresh.default:  # What `from_numpy` shares is NumPy's memory.
            self._borrowed.update(key for key, storage in inputs.items() if not storage.resizable())
        self._note(inputs)
        size = sum(map(self._size_of, inputs))
        if size > self._room and func.__name__.startswith("_foreach_") and len(args[0]) > 1:
            return self._run_one_by_one(func, args, kwargs)
        self._bring(inputs)
        before = self._here() + self._away
        try:
            result, rise = self._measured(func, args, kwargs, leaves, size)
        except RuntimeError as error:
            if not isinstance(error, torch.cuda.OutOfMemoryError) and "DefaultCPUAllocator" not in str(error):
                raise
            if func is torch.ops.aten.cat.default and self._device == "cuda":
                result = self._concatenated_on_the_host(*args, **kwargs)
                rise = result.numel() * result.element_size()
            else:
                self._make_room(inputs, 0)
                result, rise = self._measured(func, args, kwargs, leaves, size)
        self._note({**inputs, **self._own(tree_leaves(result))})
        self._note_peak(before + rise, leaves)
        return result

    def _concatenated_on_the_host(self, tensors: list[torch.Tensor], dim: int = 0) -> torch.Tensor:
        """Gathering results by `cat` needs twice their size at once, though it computes nothing."""
        device = next(tensor.device for tensor in tensors if tensor.is_cuda)
        whole = torch.cat([tensor.cpu() for tensor in tensors], dim)
        self._make_room({}, 0)
        return whole.to(device)

    def _run_one_by_one(self, func: Any, args: Any, kwargs: Any) -> Any:
        """An optimizer passes all of its state to one operation."""
        slices = ([a[i : i + 1] if isinstance(a, list) else a for a in args] for i in range(len(args[0])))
        results = [self.run(func, one, kwargs) for one in slices]
        return None if results[0] is None else [tensor for result in results for tensor in result]

    def _own(self, values: Iterable[object]) -> dict[int, Storage]:
        return {storage._cdata: storage for storage in _storages(values) if storage.device.type == self._device}

    def _size_of(self, key: int) -> int:
        weight = self._weights.get(key)
        return weight.size if weight else 0

    def _note(self, storages: dict[int, Storage]) -> None:
        for key, storage in storages.items():
            weight = self._weights.get(key)
            if weight is None:
                weight = self._weights[key] = _Weight(weakref.ref(storage, lambda _, key=key: self._freed(key)))  # type: ignore[misc]
            if weight.copy is None and key not in self._borrowed:
                self._total += storage.nbytes() - weight.size
                weight.size = storage.nbytes()
                self._movable.pop(key, None)
                if weight.size >= _WORTH_MOVING:
                    self._movable[key] = weight

    def _freed(self, key: int) -> None:
        weight = self._weights.pop(key)
        self._movable.pop(key, None)
        self._borrowed.discard(key)
        self._total -= weight.size
        self._away -= 0 if weight.copy is None else weight.size

    def _here(self) -> int:
        """A GPU's allocator also knows the libraries' workspaces."""
        return _allocated("current") if self._device == "cuda" else self._total - self._away

    def _measured(self, func: Any, args: Any, kwargs: Any, leaves: list[Any], size: int) -> tuple[Any, int]:
        """The operation's result, and how far memory rose while it ran."""
        if self._device == "cuda":
            if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
                return func(*args, **kwargs), 0
            torch.cuda.reset_peak_memory_stats()
            before = _allocated("current")
            return func(*args, **kwargs), _allocated("peak") - before
        if size < _WORTH_PROFILING or getattr(func, "is_view", True) or torch._C._autograd._profiler_enabled():
            return func(*args, **kwargs), 0
        call = func, *(_shape_of(leaf) for leaf in leaves)
        if call in self._scratch:
            return func(*args, **kwargs), self._scratch[call]
        torch._C._autograd._enable_profiler_legacy(profiler_legacy.profile(profile_memory=True).config())  # type: ignore[no-untyped-call]
        try:
            result = func(*args, **kwargs)
        finally:
            threads = torch._C._autograd._disable_profiler_legacy()
        changes = (event.cpu_memory_usage() for events in threads for event in events)
        self._scratch[call] = max(itertools.accumulate(changes, initial=0))
        return result, self._scratch[call]

    def _note_peak(self, during: int, inputs: list[Any]) -> None:
        after = self._here() + self._away
        self._peak["tensors"] = max(self._peak["tensors"], after)
        if max(during, after) > self._peak["bytes"]:
            self._peak.update(bytes=max(during, after), phase=_phase(inputs), stack=user_stack(sys._getframe()))

    def _bring(self, storages: dict[int, Storage]) -> None:
        weights = ((storage, self._weights.get(key)) for key, storage in storages.items())
        away = [(storage, weight) for storage, weight in weights if weight and weight.copy is not None]
        self._make_room(storages, self._room - sum(weight.size for _, weight in away))
        for storage, weight in away:
            try:
                storage.resize_(weight.size)
            except RuntimeError:
                self._make_room(storages, 0)
                storage.resize_(weight.size)
            _move_in(storage, weight.copy)
            weight.copy = None
            self._away -= weight.size
            self._movable[storage._cdata] = weight

    def _make_room(self, needed: dict[int, Storage], down_to: int) -> None:
        for key, weight in list(self._movable.items()) if self._total - self._away > down_to else ():
            storage = weight.reference()
            if key not in needed and storage is not None and storage.resizable() and storage.nbytes() == weight.size:
                weight.copy = _move_out(storage)
                del self._movable[key]
                self._away += weight.size
                self._peak["moved_out"] = True
                if self._total - self._away <= down_to:
                    break

    def _fetching(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def fetched(tensor: torch.Tensor) -> Any:
            self.fetch(tensor)
            return method(tensor)

        return fetched


class _Weighing(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, scale: Scale) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._scale = scale

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._scale.run(func, args, kwargs or {})


def _storages(values: Iterable[object]) -> list[Storage]:
    with torch._C.DisableTorchFunction():
        return [storage for value in values if isinstance(value, torch.Tensor) for storage in storages_of(value)]


def _shape_of(value: object) -> object:
    if isinstance(value, torch.Tensor):
        is_dense = value.layout is torch.strided and not value.is_nested
        return (tuple(value.shape), value.stride(), value.dtype) if is_dense else value.numel()
    return value if isinstance(value, int | torch.dtype) else None


def _allocated(figure: str) -> int:
    statistics = torch.cuda.memory_stats_as_nested_dict()
    return int(statistics["allocated_bytes"]["all"][figure]) if statistics else 0


def _phase(inputs: list[Any]) -> str:
    if torch._C._current_graph_task_id() != -1:
        return "backward"
    codes = [frame.f_code for frame in stack_of(sys._getframe())]
    is_stepping = any(code.co_filename.startswith(os.path.join(torch_folder(), "optim")) for code in codes)
    # An optimizer may call a closure that runs the model, as Lightning's do.
    is_tracked = any(isinstance(value, torch.Tensor) and value.requires_grad for value in inputs)
    is_in_closure = (is_tracked and torch.is_grad_enabled()) or any(code.co_name == "_call_impl" for code in codes)
    if is_stepping and not is_in_closure:
        return "optimizer"
    return "forward" if torch.is_grad_enabled() else "evaluation"


def _memory_of(storage: Storage) -> Any:
    return (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())


def _move_out(storage: Storage) -> Any:
    copy: Any
    if storage.device.type == "cuda":
        # Pinned memory is ten times as fast to copy to, and torch reuses it.
        (copy,) = storages_of(torch.empty(storage.nbytes(), dtype=torch.uint8, device="cpu", pin_memory=True))
        copy.copy_(storage)
    else:
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        copy.write(_memory_of(storage))
    storage.resize_(0)
    return copy


def _move_in(storage: Storage, copy: Any) -> None:
    if storage.device.type == "cuda":
        storage.copy_(copy)
    else:
        with copy:
            copy.seek(0)
            copy.readinto(_memory_of(storage))
