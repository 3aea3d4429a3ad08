"""What the program has done so far: the facts that the parts of the tracer share."""

from __future__ import annotations

import weakref

import torch

from .landmarks import Coverage
from .outline import outline_of
from .peak import BACKWARD, FORWARD, OPTIMIZER_STEP
from .places import Stack
from .runs import Run


class Activity:
    def __init__(self) -> None:
        self.counts = {FORWARD: 0, BACKWARD: 0, OPTIMIZER_STEP: 0}
        self.ran: Coverage = {}
        self.live: list[Run] = []
        """The loops that are running, on any thread."""
        self.names: set[str] = set()
        """Of the variables that hold a model, and of the functions that have called one."""
        self.models: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()
        self.optimizers: weakref.WeakValueDictionary[int, torch.optim.Optimizer] = weakref.WeakValueDictionary()
        self.loaders: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        """DataLoader iterators. A `for` loop keeps its own where no variable leads to it."""
        self.unstepped: set[int] = set()
        self.profiled_at: Stack = ()

    @property
    def has_idle_optimizer(self) -> bool:
        return any(key in self.optimizers for key in self.unstepped)

    @property
    def may_train(self) -> bool:
        return bool(self.optimizers) or any(outline_of(path).trains for path in list(self.ran))
