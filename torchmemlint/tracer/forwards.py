"""For each line that calls a model: what the call keeps, and whether anything backpropagates it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from .memory import Memory
from .objects import attributes_of, is_a
from .places import Stack
from .runs import Run
from .tensors import gradient_of, graph_nodes, native, saved_by, storages_of, tensors_in

_CALLS_FOLLOWED = 16
_CALLS_WEIGHED = 3
_GRADIENT_COUNTS = 2
_MAX_SITES = 256
_MAX_NODES = 10_000


def parameters_of(module: object) -> list[torch.Tensor]:
    """`Module.parameters()`, which a subclass may have replaced."""
    modules, seen = [module], {id(module)}
    parameters: list[Any] = []
    for current in modules:
        for child in attributes_of(current).values():
            if id(child) not in seen and is_a(child, (torch.nn.Module, torch.nn.Parameter)):
                seen.add(id(child))
                (modules if is_a(child, torch.nn.Module) else parameters).append(child)
    return parameters


def is_model(module: object) -> bool:
    """False for a loss or an image transform, whose calls are not steps."""
    attributes = object.__getattribute__(module, "__dict__")
    parameters = attributes.get("_parameters", {})
    if not is_a(parameters, dict) or parameters or "_packed_params" in attributes:  # Scripted, plain, quantised.
        return True
    return any(child is not None and is_model(child) for child in attributes.get("_modules", {}).values())


def gradient_bytes(parameters: Iterable[torch.Tensor]) -> int:
    gradients = (gradient for gradient in map(gradient_of, parameters) if gradient is not None)
    return sum({storage._cdata: storage.nbytes() for g in gradients for storage in storages_of(g)}.values())


class _Backpropagated:
    """A hook on an output's node. It refers to no tensor, and leaves the gradients as they are."""

    def __init__(self, site: dict[str, Any], runs: list[Run]) -> None:
        self.site: dict[str, Any] | None = site
        self.iterations = [(run, run.iteration) for run in runs]

    def __call__(self, gradients: object) -> None:
        if self.site is not None:
            self.site["backpropagated"] += 1
            self.site = None
            for run, iteration in self.iterations:
                run.backpropagated_later |= run.iteration != iteration


class Begun(NamedTuple):
    stack: Stack
    site: dict[str, Any] | None
    allocated: int | None


class Forwards:
    def __init__(self, memory: Memory) -> None:
        self.sites: dict[Stack, dict[str, Any]] = {}
        self._memory = memory
        self._counted: dict[Stack, tuple[int, int]] = {}

    def begin(self, stack: Stack) -> Begun:
        site = self.sites.get(stack)
        if site is None and len(self.sites) < _MAX_SITES:
            counts = dict.fromkeys(("calls", "graphs", "backpropagated", "bytes", "gradient_bytes"), 0)
            site = self.sites[stack] = {"stack": stack, **counts}
        if site is None or site["calls"] >= _CALLS_FOLLOWED:
            return Begun(stack, None, None)
        site["calls"] += 1
        return Begun(stack, site, self._memory.allocated() if site["calls"] <= _CALLS_WEIGHED else None)

    def count_gradients(self, stack: Stack, backwards: int, gradients: Callable[[], int]) -> None:
        """At the first call after each of the first backward passes, which is when stale gradients would show."""
        site, (times, counted_at) = self.sites.get(stack), self._counted.get(stack, (0, 0))
        if site is not None and backwards != counted_at and times < _GRADIENT_COUNTS:
            self._counted[stack] = (times + 1, backwards)
            site["gradient_bytes"] = max(site["gradient_bytes"], gradients())

    def end(self, call: Begun, output: object, runs: list[Run], compiled: bool) -> None:
        site = call.site
        adopting = compiled and self._memory.host.following
        if site is None and not adopting:
            return
        outputs = tensors_in(output)
        nodes = [node for node in (native(tensor, "grad_fn") for tensor in outputs) if node is not None]
        if adopting:
            self._adopt(outputs, nodes, call.stack)
        if site is not None:
            if call.allocated is not None:  # The last of these counts, since the first also makes the workspaces.
                site["bytes"] = max(self._memory.allocated() - call.allocated, 0)
            site["graphs"] += bool(nodes)
            hook = _Backpropagated(site, runs)
            for node in nodes:
                node.register_prehook(hook)

    def _adopt(self, outputs: list[torch.Tensor], nodes: list[Any], stack: Stack) -> None:
        """Compiled code allocates on the host without running an operation that a mode could see."""
        saved = [
            value for node in graph_nodes(nodes, set(), _MAX_NODES) for value in saved_by(node, self._memory.hooks_used)
        ]
        for tensor in (*outputs, *saved):
            if is_a(tensor, torch.Tensor):
                self._memory.blocks_of(tensor, stack)
