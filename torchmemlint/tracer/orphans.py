"""Tensors that no variable leads to: held by a library's global, by C++, or by a reference cycle."""

from __future__ import annotations

import gc
import itertools
import sys
import types
import weakref
from typing import Any

import torch

from .census import ORPHAN_SCOPE, Census, Link
from .ledger import Block
from .objects import ATTRIBUTE, OTHER, edges_of, is_a, label_of, type_name
from .outline import outline_of
from .places import Stack
from .tensors import gradient_of, native

_WORTH_A_SEARCH = 1024
_SEARCH_DEPTH = 6
_SEARCH_WIDTH = 200
_MAX_SEARCHES = 8
_MAX_WATCHED = 256
_CONTAINERS = (dict, list, tuple, set, types.CellType, types.MethodType, types.FunctionType, torch.Tensor)
UNSEEN = "<no Python object>"
UNNAMED = "<an object that no variable leads to>"


class Orphans:
    def __init__(self) -> None:
        self.collected: dict[str, int] = {}
        """For each name, how many of its tensors the cycle collector freed."""
        self._names: dict[Stack, str] = {}
        self._watched: dict[int, weakref.ref[torch.Tensor]] = {}
        self._collecting = False

    def start(self) -> None:
        gc.callbacks.append(self._on_collection)

    def stop(self) -> None:
        gc.callbacks.remove(self._on_collection)

    def _on_collection(self, phase: str, _: Any) -> None:
        self._collecting = phase == "start"

    def settle(self) -> None:
        """Finds out whether the orphans are garbage. Done once a loop's steps are measured, never between them."""
        if self._watched:
            gc.collect()

    def adopt(self, census: Census, since: int) -> None:
        """Adds to the census the unclaimed blocks made after `since`."""
        lost = {
            block
            for ledger in census.memory.ledgers
            for block in list(ledger.live.values())
            if since <= block.born < census.settled_until
            and block not in census.claims
            and block.role is None
            and not block.searched
        }
        if sum(block.size for block in lost) < _WORTH_A_SEARCH or not census.complete:
            return
        tensors = [value for value in _all_tensors() if id(value) not in census.seen]
        roots = []
        for index in range(len(tensors)):
            blocks = [block for block in census.memory.blocks_of(tensors[index]) if block in lost]
            if blocks:
                name = self._name(max(blocks, key=_size), tensors, index)
                roots.append((name, index))
                self._watch(tensors[index], name)
        for named in (True, False):
            chosen = [root for root in roots if (root[0] != UNNAMED) == named]
            census.walk([Link(None, OTHER, (ORPHAN_SCOPE, name), tensors[index]) for name, index in chosen])
        for block in lost:
            block.searched = block not in census.claims

    def _name(self, block: Block, tensors: list[torch.Tensor], index: int) -> str:
        if block.stack not in self._names:
            if len(self._names) >= _MAX_SEARCHES:
                return UNNAMED
            self._names[block.stack] = _name_at_birth(block, tensors[index])
            if self._names[block.stack] == UNNAMED:
                self._names[block.stack] = _search_upwards(tensors[index], tensors) or UNNAMED
        return self._names[block.stack]

    def _watch(self, tensor: torch.Tensor, name: str) -> None:
        # The storage, because `torch.utils.swap_tensors` refuses a tensor that has a weak reference.
        key = id(tensor)

        def freed(_: object) -> None:
            self._watched.pop(key, None)
            if self._collecting:
                self.collected[name] = self.collected.get(name, 0) + 1

        if key not in self._watched and len(self._watched) < _MAX_WATCHED and not native(tensor, "is_sparse"):
            self._watched[key] = weakref.ref(tensor.untyped_storage(), freed)  # type: ignore[arg-type]


def _size(block: Block) -> int:
    return block.size


def _all_tensors() -> list[torch.Tensor]:
    """Without a line of Python for each object, of which there may be millions."""
    objects = gc.get_objects()
    is_tensor = map(vars(type)["__subclasscheck__"].__get__(torch.Tensor), map(type, objects))
    return list(itertools.compress(objects, is_tensor))


def _search_upwards(tensor: torch.Tensor, ours: object) -> str | None:
    """Names the nearest module global or object that refers to the tensor."""
    modules = {id(vars(m)): name for name, m in list(sys.modules.items()) if type(m) is types.ModuleType}
    below: dict[int, Any] = {id(tensor): None}
    level = [tensor]
    levels = [level]
    nearest = None
    for _ in range(_SEARCH_DEPTH):
        arguments = tuple(level)
        ours_too = {id(ours), id(below), id(arguments), *map(id, levels)}
        referrers = gc.get_referrers(*arguments)
        wanted = {id(value) for value in level}
        level = []
        for referrer in referrers:
            if id(referrer) in below or id(referrer) in ours_too or _is_tracers(referrer):
                continue
            child = next((child for child in gc.get_referents(referrer) if id(child) in wanted), None)
            below[id(referrer)] = child
            if id(referrer) in modules:
                name = next((name for name, value in referrer.items() if value is child), "")
                return f"{modules[id(referrer)]}.{name}"
            if nearest is None and not is_a(referrer, _CONTAINERS):
                nearest = _name_in(referrer, child, below.get(id(child)))
            level.append(referrer)
        if not level or len(level) > _SEARCH_WIDTH or (nearest or "").startswith("ctx"):
            break
        levels.append(level)
        del referrers
    return nearest


def _name_at_birth(block: Block, tensor: torch.Tensor) -> str:
    """A leaf whose gradient has a graph is kept by that graph, so it goes by the name that it was given."""
    gradient = gradient_of(tensor)
    if gradient is None or native(gradient, "grad_fn") is None or not block.stack:
        return UNNAMED
    path, line = block.stack[0]
    return next((store.name for store in outline_of(path).stores if store.line == line), "<tensor>") + ".grad"


def _is_tracers(value: object) -> bool:
    frame = value.gi_frame if type(value) is types.GeneratorType else value
    return type(frame) is types.FrameType and frame.f_globals.get("__package__") == __package__


def _name_in(owner: object, child: object, grandchild: object) -> str:
    """`child` is the attribute's value, or the owner's `__dict__`, in which case `grandchild` is."""
    is_context = is_a(owner, torch.autograd.function.BackwardCFunction)
    name = "ctx" if is_context else type_name(owner)
    for kind, key, value in edges_of(owner, 0):
        if (value is child or (value is grandchild and value is not None)) and (kind is ATTRIBUTE or key):
            return name + label_of(kind, key)
    return name
