"""Follows storages where there is no allocator history to ask: on the host, above all."""

from __future__ import annotations

import sys
import threading
import time
import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode, _pop_mode

from .ledger import Block, Ledger
from .objects import is_a
from .places import Stack, user_stack
from .tensors import graph_nodes, never_compile, storages_of

COMPILES_UNDER_MODES = hasattr(TorchDispatchMode, "ignore_compile_internals")
"""While any mode is on, an older torch runs `torch.compile` eagerly, or compiles anew for each call."""
_FORMULAS_THAT_NOTICE = ("Prod", "Cumprod", "Logcumsumexp", "Linalg", "CtcLoss")
_FRAMES: Any = torch._C._dynamo.eval_frame
_MAX_NODES = 100_000
_is_freed: Any = torch.UntypedStorage._expired


class _Threads(threading.local):
    mode: _EveryResult | None = None
    """torch keeps a stack of modes for each thread."""


class HostMemory:
    def __init__(self) -> None:
        self.ledger = Ledger("cpu")
        self.elsewhere = {"meta"}
        """The kinds of device that have no memory, or a history of their own."""
        self._references: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        self._threads = _Threads()

    @property
    def following(self) -> bool:
        return self._threads.mode is not None

    def follow(self) -> None:
        """Sees every operation's result from now on. Without this, only walks find host storages."""
        if self._threads.mode is None and _get_current_dispatch_mode() is None:
            self._threads.mode = _EveryResult(self)
            self._threads.mode.__enter__()  # type: ignore[no-untyped-call]

    def unfollow(self) -> None:
        if self._threads.mode is not None and _get_current_dispatch_mode() is self._threads.mode:
            self._threads.mode.__exit__(None, None, None)  # type: ignore[no-untyped-call]
            self._threads.mode = None

    def covers(self, storage: torch.UntypedStorage) -> bool:
        return storage.device.type not in self.elsewhere

    def spare(self, roots: list[Any]) -> None:
        """A few backward formulas round differently while any dispatch mode is on, so they run without this one."""
        for node in graph_nodes(roots, set(), _MAX_NODES) if self.following else ():
            if type(node).__name__.startswith(_FORMULAS_THAT_NOTICE):
                node.register_prehook(_leave_mode)

    def block_of(self, storage: torch.UntypedStorage, stack: Stack | None = ()) -> Block:
        """The storage's block, entered if it is new. A `stack` of None stands for the current one."""
        key, size = storage._cdata, storage.nbytes()
        block = self.ledger.live.get(key)
        if block is None:
            self._references[key] = weakref.ref(storage, lambda _: self._freed(key))
            block = self.ledger.add(key, size, time.time_ns(), user_stack(sys._getframe()) if stack is None else stack)
            if storage.device.type != "cpu":
                block.device = self.ledger.device = str(storage.device)
        if block.size + block.slack != size:
            block.slack = 0
            self.ledger.resize(block, size, time.time_ns())
        return block

    def note_result(self, result: torch.Tensor, is_view: bool) -> None:
        for storage in storages_of(result):
            if not self.covers(storage):
                continue
            is_new = storage._cdata not in self.ledger.live
            block = self.block_of(storage, None)
            if is_new and not is_view and result.dim() == 0 and block.size > result.element_size():
                block.slack = block.size - result.element_size()
                self.ledger.resize(block, result.element_size(), block.born)

    def refresh(self) -> None:
        """Notices `resize_` on a storage, which is no operation that a mode sees."""
        for key, reference in list(self._references.items()):
            storage = reference()
            if storage is not None and _is_freed(key):
                self._freed(key)  # In an old torch, the object outlives the shared memory that a worker sent.
            elif storage is not None:
                self.block_of(storage)

    def predate(self) -> None:
        """Dates the storages that only a walk has found before any loop, since they were made before `follow`."""
        for block in list(self.ledger.live.values()):
            if not block.stack:
                block.born = block.owner_born = 0

    def _freed(self, key: int, now: Any = time.time_ns) -> None:
        self._references.pop(key, None)
        self.ledger.remove(key, now())


def _leave_mode(_: object) -> None:
    if type(_get_current_dispatch_mode()) is _EveryResult:
        _pop_mode()  # Autograd restores the thread's modes after each node.


def _run_and_record(self: _EveryResult, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    result = func(*args, **(kwargs or {}))
    with torch._C.DisableTorchFunction():
        for value in result if type(result) in (tuple, list) else (result,):
            if is_a(value, torch.Tensor):
                self.memory.note_result(value, getattr(func, "is_view", True))
    return result


def _with_the_compiler_off(self: _EveryResult, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    compiler = _FRAMES.set_eval_frame(None)
    try:
        return _run_and_record(self, func, types, args, kwargs)
    finally:
        _FRAMES.set_eval_frame(compiler)


def _hidden_from_the_compiler() -> Any:
    """Does what torch's own wrapper for modes does, without its import of the whole compiler."""
    if never_compile(_run_and_record):
        return _run_and_record
    _FRAMES.skip_code(_with_the_compiler_off.__code__)  # An older torch cannot skip a function with all that it calls.
    return _with_the_compiler_off


class _EveryResult(TorchDispatchMode):
    supports_higher_order_operators = True
    __torch_dispatch__ = _hidden_from_the_compiler()

    def __init__(self, memory: HostMemory) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.memory = memory

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True
