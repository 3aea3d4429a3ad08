"""The facts that stand in for values.

Code that runs for every expression tests their kinds with `type(value) is Data`. On these classes an `isinstance` that
fails takes six times as long.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from enum import Enum, IntEnum, auto
from pathlib import Path
from typing import final

from msgspec import Struct, field

from torchmemlint.flow.state.graph import Node
from torchmemlint.flow.state.places import NO_LOOPS, Hook, Iteration, Loop, Place
from torchmemlint.flow.state.places import Value as Value
from torchmemlint.index.classes import ClassInfo
from torchmemlint.syntax import ir
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition, steps_of

ITEM = "[]"
"""`fields[ITEM, key]` is the item at a known key or position."""
LOOSE = "*"
"""`fields[LOOSE, token]` is an item whose key or position is not known."""


class Simple(Value):
    """It holds no tensor."""


@final
class Plain(Simple):
    """A number, a string or a NumPy array whose value is not known."""

    key_of: Holder | None = None
    """The container whose keys or positions it goes through."""
    is_position: bool = False
    """`i` in `for i in range(len(items))`."""
    is_range: bool = False
    count: int | None = None
    """The length of a range or a list, or the value of a number, where the code says it."""
    is_short: bool = False
    """A range of one or two, or the number of a model's layers."""
    is_remainder: bool = False
    """`step % n`, which as a key comes round again."""
    is_text: bool = False
    is_array: bool = False
    """It is from a NumPy function that gives several numbers."""
    is_about_device: bool = False
    """It tells which device there is, as `torch.cuda.is_available()` does."""


@final
class Const(Simple):
    value: object
    is_setting: bool = False
    """A module-level constant, which people edit: no branch is ruled out by it."""


class Holder(Value, kw_only=True):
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
    last: Value | None = None
    """What was appended last, where that is certain."""
    is_module: bool = False
    frozen: bool = False
    is_partly_frozen: bool = False

    def lineage(self) -> Iterator[Holder]:
        """Itself, its owner, and so on outwards."""
        seen: list[Holder] = []
        holder: Holder | None = self
        while holder is not None and holder not in seen:
            yield holder
            seen.append(holder)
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
    METRIC = auto()
    """One of torchmetrics' own."""
    WEIGHTS = auto()
    """What `state_dict()` returns, or a copy of it."""
    ARRAY = auto()
    """A NumPy array of a tensor's values."""


@final
class Data(Holder, kw_only=True):
    """A tensor, or something unknown that may turn out to be one."""

    made: Place
    node: Node | None = None
    is_tensor: bool = False
    is_integer: bool = False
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
    origin: str = ""
    """The dotted name of the library's class or function that made it, such as "torch.nn.Conv2d"."""
    acts_as: Instance | None = None
    """For an unknown, an object of the one class in the project that fits all that is asked of it."""
    is_guessed: bool = False
    """Nothing shows that it is a model, or a model's output, but the code around the call."""
    takes_tokens: bool = False
    """It is called as a model of transformers is, so it is likely pretrained."""
    is_from_the_project: bool = False
    """One of the project's functions gave it, in a call that was not followed."""
    is_flattened: bool = False
    """Its axes were merged or swapped, as is done to the scores of whole sequences before their loss."""
    is_parameter_sized: bool = False
    """It has a number for each of a model's weights."""


@final
class Box(Holder, kw_only=True):
    """A list, tuple, set, dict or future."""

    kind: str
    capacity: Value | None = None
    factory: Value | None = None
    is_open: bool = False
    """It may hold more than `fields` shows."""
    is_fixed: bool = False
    """It has as many items as something that does not grow with the data."""
    count: int | None = None
    """How many, where the code says so."""
    is_grown: bool = False
    """Of a dict: a long loop gave it a new key on each iteration."""
    has_items_as_attributes: bool = False
    """Of a dict: it is an `EasyDict` or one of its relatives."""
    is_counter: bool = False
    """Of a dict: `update` adds to its values."""
    listed_in: tuple[Holder, ir.Expr | None] | None = None
    """The longer-lived container that it was added to while it held no tensor, and how that is written."""
    keys: dict[Hashable, Value] | None = None
    """Of a dict written out in the code: the keys that are not constants, by their places in `fields`."""
    consumer: Waiter | None = None
    """Of a queue: the loop that takes from it."""


@final
class Instance(Holder, kw_only=True):
    cls: ClassInfo
    initialised: bool = False
    """Its `__init__` was run; otherwise attributes are looked up in it as they are needed."""
    is_guessed: bool = False
    """Nothing shows its class but that no other has the methods that are asked of it."""


@final
class Frame(Holder, kw_only=True):
    module: Module
    function: Definition | None = None
    enclosing: Frame | None = None
    receiver: Value | None = None
    declared: dict[str, Frame] = field(default_factory=dict)
    results: list[Value] = field(default_factory=list)
    yields: list[tuple[Value, tuple[Iteration, ...]]] = field(default_factory=list)
    """Each with the loops that it was yielded in."""
    delegates: bool = False
    """It has a `yield from` of something whose length is not known."""
    yields_without_grad: bool = False
    sent: Value | None = None
    """What its `yield` gives, while it is resumed by `send`."""


class Waiter(Struct, eq=False):
    """A loop that goes round once for each value that it is handed."""

    frame: Frame
    loop: ir.While
    grad: bool | None
    """The mode that it waits in, which in a thread is not that of whoever hands the value over."""


@final
class Func(Value):
    module: Module
    source: Definition | ir.Function
    closure: Frame | None = None
    receiver: Value | None = None
    without_grad: bool = False
    is_bare: bool = False
    """It is what its decorators were given, and not what they made of it."""

    def captured(self) -> list[Value]:
        """What it refers to among the variables of the functions around it."""
        if self.closure is None or self.closure.function is None:
            return []
        if isinstance(self.source, Definition):
            names = {steps_of(path)[0] for scope in self.source.with_inner() for path in scope.usage.paths()}
        else:
            defaults = [parameter.default for parameter in self.source.parameters]
            names = {node.id for node in ir.walk([*defaults, *self.source.body]) if type(node) is ir.Name}
        return [value for name, value in self.closure.fields.items() if name in names]


@final
class Partial(Value):
    callee: Value
    positional: list[Value]
    keywords: dict[str, Value]
    is_method: bool = False
    """From `partialmethod`."""


@final
class ClassRef(Value):
    cls: ClassInfo


@final
class Super(Value):
    receiver: Instance
    after: Definition


@final
class Package(Value):
    """A module or package of the project, by its path without `.py`."""

    stem: Path


@final
class External(Value):
    """Something from outside the project, by its dotted name."""

    name: str


@final
class GradMode(Value):
    enabled: bool | None


@final
class Zipped(Value):
    """What `zip`, `enumerate`, `chain` or `.items()` returns."""

    parts: list[Value]
    kind: str


@final
class Generator(Value):
    """A generator's body runs where it is consumed, in that place's loops and grad mode."""

    produce: Callable[[ir.Node, Loop | None], Value]
    """Makes one element, for the loop that consumes it."""
    over: Value | None = None
    """What it has one element for each element of, as `map` does."""
    send: Callable[[Value, ir.Node], Value] | None = None


@final
class Either(Value):
    options: tuple[Value, ...]


PLAIN = Plain()
NONE = Const(None)
TRUE = Const(True)
FALSE = Const(False)
NOTHING = Either(())
"""The result of a call that never returns, or of a recursive one: it adds nothing to a join."""


def options_of(value: Value) -> tuple[Value, ...]:
    return value.options if type(value) is Either else (value,)


def varying(values: Iterable[Value]) -> frozenset[Loop]:
    loops = NO_LOOPS
    for value in values:
        if value.varies:
            loops = loops | value.varies
    return loops


def items_of(holder: Holder) -> list[Value]:
    return [value for key, value in holder.fields.items() if isinstance(key, tuple)]


def parts_of(value: Value) -> Iterable[Value]:
    """What a container or a plain object holds. A model is not looked into."""
    if type(value) is Box or (type(value) is Instance and not value.is_module and not value.is_foreign):
        return value.fields.values()
    if type(value) is Either:
        return value.options
    if type(value) is Partial:
        return [*value.positional, *value.keywords.values()]
    return value.parts if type(value) is Zipped else ()


_COMPOUND = frozenset({Box, Instance, Either, Zipped, Partial})


def contents(value: Value) -> list[Data]:
    """The tensors and unknowns in a value, at any depth."""
    if type(value) is Data:
        return [value]
    if type(value) not in _COMPOUND:
        return []
    found: list[Data] = []
    reached, seen = [value], {value}
    for current in reached:
        for item in parts_of(current):
            if type(item) is Data:
                found.append(item)
            elif type(item) in _COMPOUND and item not in seen:
                seen.add(item)
                reached.append(item)
    return found


def is_computed(value: Value | None) -> bool:
    """Whether it is a tensor, or whatever a model returned."""
    return type(value) is Data and (value.is_tensor or value.forward is not None)


def is_none(value: Value) -> bool:
    return type(value) is Const and value.value is None


def is_exact(box: Holder) -> bool:
    """Whether each item is known, with its key or position."""
    is_open = type(box) is not Box or box.is_open
    return not is_open and not any(isinstance(key, tuple) and key[0] == LOOSE for key in box.fields)


def slot_for(key: Value, token: Hashable) -> tuple[str, Hashable]:
    return (ITEM, key.value) if type(key) is Const else (LOOSE, token)


def named_attribute(holder: Holder) -> tuple[Instance, str] | None:
    """The object and the attribute through which a container is reached."""
    for found in holder.lineage():
        if found.attribute and type(found.owner) is Instance:
            return found.owner, found.attribute
    return None


def outlives(value: Holder, user: Holder) -> bool:
    """A list from outside a loop is only lent to an object that each iteration makes, and does not go with it."""
    return len(value.born) < len(user.born) and not value.is_module and type(value) is not Data


def lineage_of(value: Value) -> list[Holder]:
    return list(value.lineage()) if isinstance(value, Holder) else []


def nodes_in(values: Iterable[Value]) -> list[Node]:
    found: dict[Node, None] = {}
    for value in values:
        for data in (value,) if type(value) is Data else contents(value):
            if data.node is not None:
                found[data.node] = None
    return list(found)


def truth(value: Value) -> bool | None:
    if type(value) is Const and not value.is_setting:
        return bool(value.value)
    return True if type(value) is GradMode else None


class Arguments(Struct, eq=False):
    """The evaluated arguments of a call."""

    call: ir.Node
    positional: list[Value] = []
    keywords: dict[str, Value] = {}
    spread: list[Value] = []
    """What `*` and `**` were applied to, where the items could not be told apart."""
    sources: list[tuple[ir.Expr | None, Value]] = []

    @property
    def values(self) -> list[Value]:
        """Do not change the list."""
        return (
            [*self.positional, *self.keywords.values(), *self.spread]
            if self.keywords or self.spread
            else self.positional
        )

    def get(self, position: int, keyword: str = "") -> Value | None:
        return self.positional[position] if 0 <= position < len(self.positional) else self.keywords.get(keyword)

    def without_first(self, count: int = 1) -> Arguments:
        return Arguments(self.call, self.positional[count:], self.keywords, self.spread, self.sources)

    def source_of(self, value: Value | None) -> ir.Expr | None:
        return next((source for source, given in self.sources if given is value), None)

    def written(self, keyword: str, position: int = -1) -> ir.Argument | None:
        arguments = self.call.arguments if type(self.call) is ir.Call else []
        named = (argument for argument in arguments if argument.keyword == keyword)
        return next(named, arguments[position] if 0 <= position < len(self.positional) <= len(arguments) else None)

    @property
    def receiver(self) -> ir.Expr | None:
        """What a method is called on, as written."""
        func = self.call.func if type(self.call) is ir.Call else None
        return func.value if type(func) is ir.Attribute else None
