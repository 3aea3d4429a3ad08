"""One abstract run: its state, its stack and what it has recorded, and the making of values."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

from torchmemlint.flow.state.budget import Budget
from torchmemlint.flow.state.events import Events
from torchmemlint.flow.state.graph import Link
from torchmemlint.flow.state.heap import Heap
from torchmemlint.flow.state.places import Place
from torchmemlint.flow.state.stack import Stack
from torchmemlint.flow.state.values import (
    ITEM,
    Arguments,
    Box,
    Const,
    Data,
    Device,
    Either,
    External,
    Func,
    GradMode,
    Holder,
    Instance,
    Plain,
    Simple,
    Size,
    Value,
    contents,
    nodes_in,
    options_of,
    varying,
)
from torchmemlint.index.classes import ClassInfo
from torchmemlint.index.project import Index
from torchmemlint.index.symbols import Defined
from torchmemlint.model.options import AnalysisOptions
from torchmemlint.syntax import ir
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition

_MOST_OPTIONS = 6
"""Of what one variable may be. Past that, tensors are blended into one and other objects escape."""


@dataclass(frozen=True)
class Step:
    """How a framework calls one of the user's functions."""

    grad: bool
    backpropagates_result: bool
    """The result, or its "loss" entry if it is a mapping, gets a backward pass."""
    per_batch: bool = True
    live_arguments: tuple[int, ...] = ()
    """Positions, not counting self, of the arguments that always arrive with a graph."""
    outputs_argument: int | None = None
    """The position of the model's outputs for the batch, where they arrive without one."""
    moves_batch: bool = False
    """Its first argument is a batch that the framework has put on the device."""
    model_argument: int | str | None = None
    """The position or the keyword under which it is given the model."""
    serves: bool = False
    """The result is sent to a client, so nothing can backpropagate it."""


@dataclass(frozen=True)
class Start:
    module: Module
    root: Definition | None
    """The function that the run starts in; None for the module's own statements."""
    cls: ClassInfo | None = None
    """The class of `self`, where it is not the one that defines the root."""
    sought: tuple[Defined, ...] = ()
    """The functions whose callers are being looked for. A call by such a name on an unknown object is taken for it."""
    step: Step | None = None
    """What a framework does around the root."""

    def seeks(self, function: object) -> bool:
        return bool(self.sought) and any(each.definition is function for each in self.sought)


class Run(ABC):
    """The abstract methods are the interpreter's. Through them the semantics can call back into the user's code."""

    def __init__(self, index: Index, options: AnalysisOptions, start: Start, budget: Budget) -> None:
        self.index = index
        self.options = options
        self.start = start
        self.budget = budget
        # With no cycle through the run, most of what it made is freed as it ends, and not by the collector.
        self.heap = Heap(partial(Run.join, weakref.proxy(self)))
        self.stack = Stack(self.heap.globals_of(start.module))
        self.events = Events()
        self.callbacks: list[tuple[Func, Step]] = []
        """Functions handed to a framework that calls them on every batch."""

    @abstractmethod
    def evaluate(self, expr: ir.Expr) -> Value: ...

    @abstractmethod
    def execute(self, block: list[ir.Stmt]) -> bool:
        """Tells whether control can reach the end of the block."""

    @abstractmethod
    def call(self, callee: Value, arguments: Arguments) -> Value: ...

    @abstractmethod
    def call_method(self, receiver: Value, name: str, arguments: Arguments) -> Value: ...

    @abstractmethod
    def follow(self, function: Func, arguments: Arguments) -> Value | None:
        """Runs one of the project's functions; None if it was not run."""

    @abstractmethod
    def read_attribute(self, value: Value, name: str, at: ir.Node) -> Value: ...

    @abstractmethod
    def write_attribute(self, receiver: Value, target: ir.Attribute, value: Value, source: ir.Expr | None) -> None: ...

    @abstractmethod
    def iterate(self, iterable: Value, at: ir.Node, body: Callable[[Value], bool]) -> bool:
        """Runs the body as a loop over the elements."""

    def close(self) -> None:
        """Breaks the usual cycles, since the collector takes far longer to free what they hold. Places stay usable."""
        for node in self.heap.nodes:
            node.backwards.clear()
        for iteration in self.events.iterations:
            iteration.element = iteration.loop.over = None
        for values in self.events.seen.values():
            for value in values:
                if type(value) is Data or type(value) is Instance or type(value) is Box:
                    value.fields.clear()
        vars(self).clear()

    def place(self, node: ir.Node) -> Place:
        stack, heap = self.stack, self.heap
        heap.time += 1
        frame = stack.frame
        return Place(
            frame.module,
            node,
            stack.statement,
            frame.function,
            heap.time,
            stack.calls,
            stack.iterations,
            stack.guards,
            stack.hook,
            bool(stack.models),
        )

    def data(self, place: Place, **facts: Any) -> Data:
        return Data(time=place.time, born=self.stack.iterations, made=place, **facts)

    def unknown(self, node: ir.Node, **facts: Any) -> Data:
        """A value from outside."""
        place = self.place(node)
        source = self.heap.node(Link.SOURCE, (), place)
        return Data(time=place.time, born=place.iterations, made=place, node=source, **facts)

    def box(self, kind: str, **facts: Any) -> Box:
        return Box(time=self.heap.tick(), born=self.stack.iterations, kind=kind, **facts)

    def sequence(self, values: Iterable[Value], kind: str = "tuple") -> Box:
        fields: dict[Hashable, Value] = {(ITEM, position): value for position, value in enumerate(values)}
        return self.box(kind, is_fixed=True, fields=fields, varies=varying(fields.values()))

    def escape(self, values: Iterable[Value], is_likely_pure: bool = False) -> None:
        """Hands values to code that is not seen, which may keep, empty or backpropagate them."""
        for value in values:
            if isinstance(value, Simple):
                continue
            for option in options_of(value):
                if isinstance(option, Holder):
                    option.escaped = True
                elif type(option) is Func:
                    for captured in option.captured():
                        if type(captured) is Box:
                            captured.is_foreign = True
            for data in contents(value):
                if data.node is not None:
                    data.node.escapes |= not is_likely_pure
                if data.hook is not None:
                    data.hook.handle_escapes = True

    def join(self, values: Sequence[Value]) -> Value:
        if len(values) == 1 or (len(values) == 2 and values[0] is values[1]):
            return values[0]
        options: dict[Hashable, Value] = {}
        for value in values:
            for option in value.options if type(value) is Either else (value,):
                identity = _IDENTITIES.get(type(option))
                options.setdefault(identity(option) if identity else option, option)
        found = list(options.values())
        if len(found) > _MOST_OPTIONS:
            found = self._narrowed(found)
        return found[0] if len(found) == 1 else Either(tuple(found), varies=varying(found))

    def _narrowed(self, options: list[Value]) -> list[Value]:
        plain = [option for option in options if isinstance(option, Simple)]
        data = [option for option in options if type(option) is Data and not option.is_module and not option.hook]
        others = [option for option in options if option not in plain and option not in data]
        # What is dropped can no longer be followed.
        self.escape(others[:-_MOST_OPTIONS])
        return [
            *([Plain(varies=varying(plain))] if plain else []),
            *([self.blend(data)] if data else []),
            *others[-_MOST_OPTIONS:],
        ]

    def blend(self, options: Sequence[Data]) -> Data:
        """One value that stands for any of several."""
        if len(options) == 1:
            return options[0]
        place = self.place(self.stack.statement)
        nodes, device = nodes_in(options), options[0].device
        return self.data(
            place,
            node=self.heap.node(Link.SAME, nodes, place) if nodes else None,
            is_tensor=all(option.is_tensor for option in options),
            size=min(Size.UNKNOWN, max(option.size for option in options)),
            device=device if all(option.device is device for option in options) else Device.UNKNOWN,
            forward=next((option.forward for option in options if option.forward), None),
            varies=varying(options),
        )


_IDENTITIES: dict[type, Callable[[Any], Hashable]] = {
    Const: attrgetter("value.__class__", "value"),
    Plain: attrgetter("varies"),
    External: attrgetter("name"),
    GradMode: attrgetter("enabled"),
}
"""For the kinds of value of which two can stand for the same thing."""
