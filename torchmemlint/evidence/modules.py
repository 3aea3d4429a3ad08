"""A step's modules as a tree, with the sizes of all that is below each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from torchmemlint.model.fit import Share
from torchmemlint.model.observed import Anatomy, Module

OUTSIDE = "(outside the modules)"
_OPEN_ABOVE = 0.4
"""A module that holds this share of the whole is shown by its parts."""


class Modules:
    def __init__(self, anatomy: Anatomy) -> None:
        self.anatomy = anatomy
        self.all = anatomy.modules
        self._children: dict[int | None, list[Module]] = defaultdict(list)
        for module in self.all:
            self._children[module.parent].append(module)
        self.roots = self._children[None]

    def children(self, module: Module) -> list[Module]:
        return self._children[module.number]

    def parent(self, module: Module) -> Module | None:
        return None if module.parent is None else self.all[module.parent]

    def within(self, module: Module) -> Iterator[Module]:
        """The module, and all that are below it."""
        yield module
        for child in self.children(module):
            yield from self.within(child)

    def activations(self, module: Module) -> int:
        return sum(inner.activations for inner in self.within(module))

    def parameters(self, module: Module) -> int:
        return sum(inner.parameters for inner in self.within(module))

    @property
    def trained(self) -> int:
        """The bytes of the parameters that get gradients, and so of the gradients."""
        return sum(module.trained for module in self.all) if any(module.activations for module in self.all) else 0

    @property
    def state(self) -> int:
        """What a step needs at any batch size: parameters, gradients and the optimizer's state."""
        return sum(module.parameters for module in self.all) + self.trained + self.anatomy.optimizer_state

    def shares(self) -> list[Share]:
        """The largest first."""
        total = sum(module.parameters + module.activations for module in self.all)
        found = [share for root in self.roots for share in self._shares(root, root, total)]
        found.append(Share(OUTSIDE, "", 0, self.anatomy.outside))
        found = [share for share in found if share.parameters or share.activations]
        return sorted(found, key=lambda share: -share.parameters - share.activations)

    def _shares(self, module: Module, root: Module, total: int) -> Iterator[Share]:
        model = root.handle.name if root.handle else root.type
        name = ".".join(filter(None, (model if len(self.roots) > 1 or module is root else "", module.name)))
        parameters, activations, children = self.parameters(module), self.activations(module), self.children(module)
        is_stack = module.is_list and len({child.type for child in children}) == 1
        if not children or (module is not root and (is_stack or parameters + activations < total * _OPEN_ABOVE)):
            kind = f"{len(children)} x {children[0].type}" if is_stack else module.type
            yield Share(name, kind, parameters, activations)
            return
        yield Share(name, f"{module.type} itself", module.parameters, module.activations)
        for child in children:
            yield from self._shares(child, root, total)
