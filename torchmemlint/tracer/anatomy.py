"""What a step is made of: each module's parameters and saved activations, and the large values that stay bound."""

from __future__ import annotations

import bisect
import collections
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import torch

from .frames import stack_of, variables_of
from .objects import attributes_of, is_a, type_name
from .places import USER, owner_of, path_of, user_stack
from .tensors import graph_nodes, saved_by, storages_of, tensors_in

_STEPS = 2
"""Modules are followed only in the warm-up, since that slows a step."""
_BACKWARD_PASSES = 4
_FORWARD_PASSES = 16
_LOOKS_AT_A_LINE = 3
_MAX_NODES = 100_000
_MAX_CALLS = 20_000
_WORTH_NAMING = 1 << 16
_SWITCHES = ("gradient_checkpointing_enable", "set_grad_checkpointing")

Entry = dict[str, Any]


def _sizes(tensors: Iterable[object]) -> dict[int, int]:
    found = (storage for tensor in tensors if isinstance(tensor, torch.Tensor) for storage in storages_of(tensor))
    return {storage._cdata: storage.nbytes() for storage in found}


def _user_frames(frame: FrameType) -> list[FrameType]:
    return [caller for caller in stack_of(frame) if owner_of(caller.f_code.co_filename) is USER]


class Anatomy:
    def __init__(self, sizes: Callable[[Iterable[object]], dict[int, int]] | None = None) -> None:
        self._sizes = sizes or _sizes
        self._modules: list[Entry] = []
        self._known: dict[int, tuple[weakref.ref[torch.nn.Module], Entry]] = {}
        self._buffers: dict[int, list[tuple[int, int]]] = {}
        self._parameters: set[int] = set()
        self._starts: list[int] = []
        self._owners: list[Entry | None] = []
        """Autograd numbers its nodes as it makes them. From each of `_starts` on, they are this module's."""
        self._calling: list[Entry | None] = []
        self._forwards = self._backwards = self._steps = 0
        self._looks: collections.Counter[object] = collections.Counter()
        self._bound: dict[tuple[str, int, str], int] = {}
        self._facts: dict[str, Any] = {"input_shape": [], "outside": 0, "full_precision": 0, "optimizer_state": 0}
        self._most_saved = 0
        self._has_training_input = False
        self._stepped_at: dict[tuple[str, int], None] = {}
        self.wants_modules = False

    def before_forward(self, module: torch.nn.Module | None, frame: FrameType) -> None:
        trains = torch.is_grad_enabled() and self._backwards < _BACKWARD_PASSES and self._steps < _STEPS
        self._forwards += trains
        self.wants_modules = trains and self._forwards <= _FORWARD_PASSES and len(self._starts) < _MAX_CALLS
        if module is not None and self._entry(module) is None and len(self._modules) < _MAX_CALLS:
            self._add_model(module, frame)
        is_training = trains and module is not None and bool(vars(module).get("training"))
        if not self._facts["input_shape"] or (is_training and not self._has_training_input):
            self._facts["input_shape"] = next((list(tensor.shape) for tensor in _arguments(frame) if tensor.dim()), [])
            self._has_training_input = is_training
        self._note_bound(frame, set())
        if self.wants_modules:
            self.enter_module(frame)

    def enter_module(self, frame: FrameType) -> None:
        entry = self._entry(variables_of(frame).get("self"))
        if entry is not None and entry["called_at"] is None:
            entry["inputs"] = sum(tensor.numel() * tensor.element_size() for tensor in _arguments(frame)[:1])
            entry["site"] = _call_site(frame)
            entry["called_at"] = next(iter(user_stack(frame)), None)
            entry["is_outermost"] = not self._calling
        if entry is not None and not self._backwards:
            entry["calls"] += 1
        self._calling.append(entry or next(reversed(self._calling), None))
        self._mark()

    def leave_module(self) -> None:
        if self._calling:
            self._calling.pop()
            self._mark()

    def _mark(self) -> None:
        self._starts.append(torch._C._autograd._get_sequence_nr())
        self._owners.append(self._calling[-1] if self._calling else None)

    def before_backward(self, nodes: list[Any], frame: FrameType, hooks_used: bool) -> None:
        self._backwards += 1
        self.wants_modules = False
        if self._backwards > _BACKWARD_PASSES or self._steps >= _STEPS:
            return
        saved: dict[int, int] = {}
        by_owner: collections.Counter[int | None] = collections.Counter()
        full_precision = 0
        for node in sorted(graph_nodes(nodes, set(), _MAX_NODES), key=lambda node: node._sequence_nr()):
            index = bisect.bisect_right(self._starts, node._sequence_nr()) - 1
            owner = self._owners[index] if index >= 0 else None
            for tensor in saved_by(node, hooks_used) if type(node).__name__ != "AccumulateGrad" else ():
                sizes = self._sizes([tensor])
                new = sum(size for key, size in sizes.items() if key not in saved and key not in self._parameters)
                saved.update(sizes)
                by_owner[owner["number"] if owner else None] += new
                full_precision += new if new and owner and tensor.dtype is torch.float32 else 0
        for entry in self._modules:
            entry["activations"] = max(entry["activations"], by_owner[entry["number"]])
        self._note_changed_buffers()
        if by_owner.total() > self._most_saved:
            self._most_saved = by_owner.total()
            self._facts.update(outside=by_owner[None], full_precision=full_precision)
        self._note_bound(frame, set(saved))

    def _note_changed_buffers(self) -> None:
        for key, (reference, entry) in self._known.items():
            module = reference()
            entry["has_statistics"] |= module is not None and _buffer_versions(module) != self._buffers[key]

    def after_optimizer_step(self, optimizer: torch.optim.Optimizer, frame: FrameType) -> None:
        self._steps += 1
        if self._steps <= _BACKWARD_PASSES:
            state = (value for entry in optimizer.state.values() for value in tensors_in(entry, 1))
            self._facts["optimizer_state"] = max(self._facts["optimizer_state"], sum(self._sizes(state).values()))
            for caller in _user_frames(frame)[-1:]:
                self._stepped_at[path_of(caller.f_code.co_filename), caller.f_lineno] = None

    def record(self) -> dict[str, Any]:
        bound = [
            {"path": path, "line": line, "name": name, "bytes": n} for (path, line, name), n in self._bound.items()
        ]
        return {**self._facts, "modules": self._modules, "bound": bound, "stepped_at": list(self._stepped_at)}

    def _entry(self, module: object) -> Entry | None:
        reference, entry = self._known.get(id(module), (None, None))
        return entry if reference is not None and reference() is module else None

    def _add_model(self, model: torch.nn.Module, frame: FrameType) -> None:
        """A model that is called piece by piece is entered whole, from the variable that leads to it."""
        handles = [(handle, dict(_named(module))) for handle, module in _handles(frame)]
        around = (modules[""] for _, modules in handles if any(inner is model for inner in modules.values()))
        root = max(around, key=lambda module: len(_named(module)), default=model)
        if self._backwards >= _BACKWARD_PASSES and any(entry["type"] == type_name(root) for entry in self._modules):
            return  # The next fold's model is like the last one.
        spelled: dict[int, Entry] = {}
        for handle, modules in handles:
            for name, module in modules.items():
                spelled.setdefault(id(module), {**handle, "inside": name})
        numbers: dict[str, int] = {}
        for name, module in _named(root):
            known = self._entry(module)
            numbers[name] = known["number"] if known else len(self._modules)
            if known is None:
                parent = numbers[name.rpartition(".")[0]] if name else None
                self._add_module(module, name, parent, spelled.get(id(module)))

    def _add_module(self, module: torch.nn.Module, name: str, parent: int | None, handle: Entry | None) -> None:
        parameters = [p for _, p in module._parameters.items() if p is not None and not torch.nn.parameter.is_lazy(p)]
        sizes = {key: size for key, size in self._sizes(parameters).items() if key not in self._parameters}
        self._parameters.update(sizes)
        trained = self._sizes(p for p in parameters if p.requires_grad)
        entry = {
            "number": len(self._modules),
            "parent": parent,
            "name": name,
            "type": type_name(module),
            "parameters": sum(sizes.values()),
            "trained": sum(size for key, size in sizes.items() if key in trained),
            "activations": 0,
            "inputs": 0,
            "calls": 0,
            "in_place": vars(module).get("inplace") is True,
            "site": None,
            "called_at": None,
            "is_outermost": False,
            "handle": handle,
            "is_list": is_a(module, (torch.nn.ModuleList, torch.nn.Sequential)),
            "is_chain": type(module).forward is torch.nn.Sequential.forward,
            "has_statistics": bool(vars(module).get("track_running_stats") and vars(module).get("training")),
            "switch": next((switch for switch in _SWITCHES if hasattr(type(module), switch)), None),
        }
        self._modules.append(entry)
        self._known[id(module)] = weakref.ref(module), entry
        self._buffers[id(module)] = _buffer_versions(module)

    def _note_bound(self, frame: FrameType, saved: set[int]) -> None:
        """`saved` are the storages that the graph would keep without any variable."""
        callers = _user_frames(frame)
        stack = tuple((caller.f_code, caller.f_lineno) for caller in callers), frame.f_code
        self._looks[stack] += 1
        for caller in callers if self._looks[stack] <= _LOOKS_AT_A_LINE else ():
            for name, value in variables_of(caller).items():
                sizes = {} if name.startswith("__") else self._sizes(tensors_in(value, 2))
                size = sum(n for key, n in sizes.items() if key not in saved and key not in self._parameters)
                place = path_of(caller.f_code.co_filename), caller.f_lineno, name
                if size >= max(_WORTH_NAMING, self._bound.get(place, 0)):
                    self._bound[place] = size


def _named(model: torch.nn.Module) -> list[tuple[str, torch.nn.Module]]:
    return list(torch.nn.Module.named_modules(model))


def _buffer_versions(module: torch.nn.Module) -> list[tuple[int, int]]:
    buffers = (buffer for _, buffer in module._buffers.items() if buffer is not None)
    return [(id(buffer), buffer._version) for buffer in buffers if not buffer.is_inference()]


def _arguments(frame: FrameType) -> list[torch.Tensor]:
    variables = variables_of(frame)
    return tensors_in(variables.get("args")) + tensors_in(variables.get("kwargs"))


def _handles(frame: FrameType) -> Iterator[tuple[Entry, torch.nn.Module]]:
    """The user's names for models, such as `model` or `self.net`, outermost first."""
    for caller in _user_frames(frame):
        place = {"path": path_of(caller.f_code.co_filename), "line": caller.f_lineno}
        variables = variables_of(caller)
        if "self" in variables:
            owner = variables.pop("self")  # It goes last, since no statement binds it.
            variables.update({f"self.{name}": value for name, value in attributes_of(owner).items()}, self=owner)
        yield from (({**place, "name": name}, v) for name, v in variables.items() if is_a(v, torch.nn.Module))


def _call_site(frame: FrameType) -> list[Any] | None:
    """[path, line, column in bytes] of the end of the user's call. Python 3.10 knows no columns."""
    caller = frame.f_back
    caller = caller.f_back if caller and caller.f_code.co_name == "_wrapped_call_impl" else caller
    if caller is None or owner_of(caller.f_code.co_filename) is not USER or not hasattr(caller.f_code, "co_positions"):
        return None
    _, line, _, column = next(itertools.islice(caller.f_code.co_positions(), caller.f_lasti // 2, None))
    return None if column is None else [path_of(caller.f_code.co_filename), line, column]
