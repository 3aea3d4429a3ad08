"""Stand-ins for the `detach()`, `no_grad()` and `clone()` that an edit adds, which notice when the edit matters.

The stand-in for a cut leaves a graph that holds no tensors, so the job fits. A backward pass that reaches this graph
needed the real one. The stand-in for a copy notices a write that the original view would have shared.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._contextlib import _DecoratorContextManager

from .places import Stack, user_stack
from .tensors import graph_nodes, tensors_in

PREFIX = "_tripwire_"
"""The launcher renames the added `detach` to `_tripwire_detach`, and so on."""
_MARK = "torchmemlint tripwire"
_ENOUGH_TO_TELL = 3


class _Wire:
    """Lives as long as one stored value's graph does."""

    def __init__(self, trip: Callable[..., None]) -> None:
        self._trip = trip

    def attach(self, node: Any) -> None:
        node.metadata[_MARK] = self
        node.register_prehook(self._trip)


class _Site:
    def __init__(self) -> None:
        self.made = 0
        self.alive: weakref.WeakSet[Any] = weakref.WeakSet()
        self.newest: Callable[[], object] = lambda: None
        self.emptied = False

    def add(self, token: object) -> None:
        self.look()
        self.made += 1
        self.alive.add(token)
        self.newest = weakref.ref(token)

    def look(self) -> None:
        """A variable may still hold the newest value after its holder was emptied."""
        self.emptied |= self.made >= _ENOUGH_TO_TELL and len(self.alive) <= (self.newest() is not None)


class Tripwires:
    def __init__(self) -> None:
        self.tripped: Stack | None = None
        """Where the backward pass was that needed a graph."""
        self._backward: Stack = ()
        self._sites: dict[object, _Site] = {}
        self._versions: list[tuple[torch.Tensor, int]] = []
        self._unwatched = False

    def start(self) -> None:
        def detach(value: torch.Tensor) -> torch.Tensor:
            return self._detach(value, self._site(sys._getframe(1)))

        def clone(value: torch.Tensor) -> torch.Tensor:
            return self._clone(value, self._site(sys._getframe(1)))

        def no_grad() -> _Region:
            return _Region(self._trip, self._site(sys._getframe(1)))

        for owner, function in ((torch.Tensor, detach), (torch.Tensor, clone), (torch, no_grad)):
            setattr(owner, PREFIX + function.__name__, function)

    def before_backward(self, nodes: list[Any], frame: FrameType) -> None:
        """Hooks alone would miss `torch.autograd.grad`, which runs only the nodes that lead to its inputs."""
        self._backward = user_stack(frame)
        for site in self._sites.values():
            site.look()
        if any(site.alive for site in self._sites.values()):
            reached = graph_nodes(nodes, set(), sys.maxsize)
            if any(_MARK in node.metadata for node in reached):
                self._trip()

    def record(self) -> dict[str, Any]:
        return {
            "tripped": self.tripped,
            "written": any(watch._version != version for watch, version in self._versions),
            "unwatched": self._unwatched,
            "emptied": sum(site.emptied for site in list(self._sites.values())),
        }

    def _trip(self, _: object = None) -> None:
        if self.tripped is None:
            self.tripped = self._backward

    def _site(self, frame: FrameType) -> _Site:
        return self._sites.setdefault((frame.f_code, frame.f_lasti), _Site())

    def _detach(self, value: torch.Tensor, site: _Site) -> torch.Tensor:
        wire = _Wire(self._trip)
        site.add(wire)
        if not value.requires_grad:
            return value.detach()
        # A sum rather than a leaf, so that the program may still change it in place.
        with torch.inference_mode(False), torch.enable_grad():
            cut = value.detach() + torch.zeros((), dtype=value.dtype, device=value.device, requires_grad=True)
        wire.attach(cut.grad_fn)
        return cut

    def _clone(self, value: torch.Tensor, site: _Site) -> torch.Tensor:
        copy = value.clone()
        site.add(value.untyped_storage())
        self._unwatched |= value.is_inference() or copy.is_inference()  # These do not count their writes.
        for tensor in () if self._unwatched else (value, copy):
            watch = tensor.detach()
            watch.data = tensor.new_empty(0)  # It shares the count of writes, and no longer the memory.
            self._versions.append((watch, watch._version))
        return copy


class _Marking(TorchFunctionMode):
    def __init__(self, wire: _Wire) -> None:
        self._wire = wire
        self._first = torch._C._autograd._get_sequence_nr()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in tensors_in(args[0] if result is None and args else result, 1):  # `x[i] = y` returns nothing.
            node: Any = tensor.grad_fn
            if node is not None and node._sequence_nr() >= self._first and _MARK not in node.metadata:
                self._wire.attach(node)
        return result


class _Region(_DecoratorContextManager):
    def __init__(self, trip: Callable[..., None], site: _Site) -> None:
        self._trip, self._site = trip, site
        self._entered: list[contextlib.ExitStack] = []

    def clone(self) -> _Region:
        return _Region(self._trip, self._site)

    def __enter__(self) -> None:
        wire, stack = _Wire(self._trip), contextlib.ExitStack()
        self._site.add(wire)
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda _: None, self._unpack))
        stack.enter_context(_Marking(wire))
        self._entered.append(stack)

    def __exit__(self, *_: object) -> None:
        self._entered.pop().close()

    def _unpack(self, _: object) -> torch.Tensor:
        self._trip()
        raise RuntimeError("a backward pass needs the graph that the edit would cut")
