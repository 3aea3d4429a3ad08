"""The facts that stand in for values."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import TYPE_CHECKING

from torchmemlint.flow.graph import Node
from torchmemlint.flow.places import Iteration, Loop, Place
from torchmemlint.syntax import ir
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition

if TYPE_CHECKING:
    from pathlib import Path

    from torchmemlint.flow.classes import ClassInfo
    from torchmemlint.flow.events import Hook
    from torchmemlint.flow.run import Run

_MOST_CONTAINERS = 24
NO_LOOPS: frozenset[Loop] = frozenset()
ITEM = "[]"
"""`fields[ITEM, key]` is the item at a known key or position."""
LOOSE = "*"
"""`fields[LOOSE, token]` is an item whose key or position is not known."""


@dataclass(eq=False, slots=True, repr=False)
class Value:
    varies: frozenset[Loop] = field(default=NO_LOOPS, kw_only=True)
    """The loops that give it a new value on each iteration."""


@dataclass(eq=False, slots=True, repr=False)
class Plain(Value):
    """Known to hold no tensor: a number, a string, a NumPy array."""

    key_of: Holder | None = None
    is_range: bool = False
    is_short: bool = False
    """A range of one or two."""
    is_text: bool = False


@dataclass(eq=False, slots=True, repr=False)
class Const(Value):
    value: object
    is_setting: bool = False
    """A module-level constant, which people edit: no branch is ruled out by it."""


@dataclass(eq=False, slots=True, repr=False, kw_only=True)
class Holder(Value):
    """Anything with attributes, items or variables."""

    time: int
    born: tuple[Iteration, ...]
    fields: dict[Hashable, Value] = field(default_factory=dict)
    owner: Holder | None = None
    """What it is an attribute, item, layer or parameter of."""
    attribute: str | None = None
    """Its name on the owner."""
    releases: list[Place] = field(default_factory=list)
    """Where it is emptied, trimmed or replaced."""
    is_foreign: bool = False
    """Made by code that was not run, which can still reach it."""
    escaped: bool = False
    """Handed to unseen code."""
    is_module: bool = False
    frozen: bool = False

    def lineage(self) -> Iterator[Holder]:
        holder: Holder | None = self
        for _ in range(12):
            if holder is None:
                return
            yield holder
            holder = holder.owner


class Size(IntEnum):
    SCALAR = 0
    SMALL = 1
    """Reduced along a dimension."""
    UNKNOWN = 2
    BATCH = 3


class Device(Enum):
    UNKNOWN = auto()
    HOST = auto()
    ACCELERATOR = auto()


class Role(Enum):
    NONE = auto()
    PARAMETER = auto()
    GRADIENT = auto()
    PLACEHOLDER = auto()
    """An empty or one-element tensor."""
    CHECKPOINT = auto()
    LOADER = auto()
    OPTIMIZER = auto()
    LAYER = auto()
    """One of torch's own modules, with parameters, that returns a tensor."""
    RECURRENT = auto()
    """One that returns a tuple."""
    FUNCTIONAL = auto()
    """One without parameters."""
    CRITERION = auto()
    LAYERS = auto()
    PARAMETERS = auto()
    EXCEPTION = auto()


@dataclass(eq=False, slots=True, repr=False, kw_only=True)
class Data(Holder):
    """A tensor, or something unknown that may turn out to be one."""

    made: Place
    node: Node | None = None
    is_tensor: bool = False
    may_be_other: bool = False
    """It acts as a tensor but may have no `.detach()`: a sum of nothing is a plain 0, and `chunk` gives a tuple."""
    role: Role = Role.NONE
    size: Size = Size.UNKNOWN
    device: Device = Device.UNKNOWN
    forward: Place | None = None
    """The forward pass that it was computed from, with or without a graph."""
    shares: Data | None = None
    """The tensor whose storage it uses."""
    is_detached: bool = False
    """What is written to it does not reach the graph of the tensor that it shares with."""
    sliced: ir.Expr | None = None
    """The expression that made it a small part of that storage."""
    joins: tuple[Value, ...] = ()
    """What it is the concatenation of."""
    hook: Hook | None = None
    """The hook that it is the handle of."""
    has_sparse_gradients: bool = False
    """Of an optimizer. Zeroing a sparse gradient drops its values."""


@dataclass(eq=False, slots=True, repr=False, kw_only=True)
class Box(Holder):
    """A list, tuple, set or dict."""

    kind: str
    capacity: Value | None = None
    factory: Value | None = None
    last: Value | None = None
    """What was appended last, where that is certain."""
    is_open: bool = False
    """It may hold more than `fields` shows."""
    is_fixed: bool = False
    """It has as many items as something that does not grow with the data."""


@dataclass(eq=False, slots=True, repr=False, kw_only=True)
class Instance(Holder):
    cls: ClassInfo
    initialised: bool = False
    """Its `__init__` was run; otherwise attributes are looked up in it as they are needed."""


@dataclass(eq=False, slots=True, repr=False, kw_only=True)
class Frame(Holder):
    module: Module
    function: Definition | None = None
    enclosing: Frame | None = None
    receiver: Value | None = None
    declared: dict[str, Frame] = field(default_factory=dict)
    results: list[Value] = field(default_factory=list)
    yields: list[Value] = field(default_factory=list)


@dataclass(eq=False, slots=True, repr=False)
class Func(Value):
    module: Module
    source: Definition | ir.Function
    closure: Frame | None = None
    receiver: Value | None = None
    without_grad: bool = False


@dataclass(eq=False, slots=True, repr=False)
class Partial(Value):
    callee: Value
    positional: list[Value]
    keywords: dict[str, Value]


@dataclass(eq=False, slots=True, repr=False)
class ClassRef(Value):
    cls: ClassInfo


@dataclass(eq=False, slots=True, repr=False)
class Super(Value):
    receiver: Instance
    after: Definition


@dataclass(eq=False, slots=True, repr=False)
class Package(Value):
    """A module or package of the project, by its path without `.py`."""

    stem: Path


@dataclass(eq=False, slots=True, repr=False)
class External(Value):
    """Something from outside the project, by its dotted name."""

    name: str


@dataclass(eq=False, slots=True, repr=False)
class GradMode(Value):
    enabled: bool | None


@dataclass(eq=False, slots=True, repr=False)
class Zipped(Value):
    """What `zip`, `enumerate` or `.items()` returns."""

    parts: list[Value]
    kind: str


@dataclass(eq=False, slots=True, repr=False)
class Generator(Value):
    """A generator's body runs where it is consumed, in that place's loops and grad mode."""

    produce: Callable[[Run], Value]


@dataclass(eq=False, slots=True, repr=False)
class Either(Value):
    options: tuple[Value, ...]


PLAIN = Plain()
NONE = Const(None)
TRUE = Const(True)
FALSE = Const(False)
NOTHING = Either(())
"""The result of a call that never returns, or of a recursive one: it adds nothing to a join."""


def options_of(value: Value) -> tuple[Value, ...]:
    return value.options if isinstance(value, Either) else (value,)


def varying(values: Iterable[Value]) -> frozenset[Loop]:
    loops = NO_LOOPS
    for value in values:
        if value.varies:
            loops = loops | value.varies
    return loops


def items_of(holder: Holder) -> list[Value]:
    return [value for key, value in holder.fields.items() if isinstance(key, tuple)]


def contents(value: Value) -> list[Data]:
    """The tensors and unknowns in a value, through containers and plain objects but not through models."""
    if isinstance(value, Data):
        return [value]
    if not isinstance(value, (Box, Instance, Either, Zipped)):
        return []
    found: list[Data] = []
    reached, seen = [value], {value}
    for current in reached:
        inner: Iterable[Value]
        if isinstance(current, Box) or (
            isinstance(current, Instance) and not current.is_module and not current.is_foreign
        ):
            inner = current.fields.values()
        else:
            inner = (
                current.options if isinstance(current, Either) else current.parts if isinstance(current, Zipped) else ()
            )
        for item in inner:
            if isinstance(item, Data):
                found.append(item)
            elif (
                len(reached) < _MOST_CONTAINERS
                and isinstance(item, (Box, Instance, Either, Zipped))
                and item not in seen
            ):
                seen.add(item)
                reached.append(item)
    return found


def nodes_in(values: Iterable[Value]) -> list[Node]:
    found: dict[Node, None] = {}
    for value in values:
        for data in contents(value):
            if data.node is not None:
                found[data.node] = None
    return list(found)


def truth(value: Value) -> bool | None:
    if isinstance(value, Const) and not value.is_setting:
        return bool(value.value)
    return True if isinstance(value, GradMode) else None


@dataclass(slots=True)
class Arguments:
    """The evaluated arguments of a call."""

    call: ir.Node
    positional: list[Value] = field(default_factory=list)
    keywords: dict[str, Value] = field(default_factory=dict)
    spread: list[Value] = field(default_factory=list)
    """What `*` and `**` were applied to, where the items could not be told apart."""
    sources: list[tuple[ir.Expr | None, Value]] = field(default_factory=list)

    @property
    def values(self) -> list[Value]:
        return [*self.positional, *self.keywords.values(), *self.spread]

    def get(self, position: int, keyword: str = "") -> Value | None:
        return self.positional[position] if 0 <= position < len(self.positional) else self.keywords.get(keyword)

    def source_of(self, value: Value | None) -> ir.Expr | None:
        return next((source for source, given in self.sources if given is value), None)

    def written(self, keyword: str, position: int = -1) -> ir.Argument | None:
        arguments = self.call.arguments if isinstance(self.call, ir.Call) else []
        named = (argument for argument in arguments if argument.keyword == keyword)
        return next(named, arguments[position] if 0 <= position < len(self.positional) <= len(arguments) else None)

    @property
    def receiver(self) -> ir.Expr | None:
        """What a method is called on, as written."""
        func = self.call.func if isinstance(self.call, ir.Call) else None
        return func.value if isinstance(func, ir.Attribute) else None
