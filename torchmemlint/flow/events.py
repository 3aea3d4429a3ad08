"""What a run records. The checks read these once the run is over, when all the evidence is in."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

from torchmemlint.flow.graph import Node
from torchmemlint.flow.places import Loop, Place
from torchmemlint.flow.values import Data, Holder, Value
from torchmemlint.syntax import ir


@dataclass(eq=False, slots=True)
class Kept:
    """One tensor of a store."""

    data: Data
    tap: Node | None
    """Stands for it inside the container, so a backward pass that reaches this came through the container."""


@dataclass(eq=False, slots=True)
class Store:
    place: Place
    container: Holder
    target: ir.Expr | None
    """The container as written; None in a comprehension."""
    source: ir.Expr | None
    kept: list[Kept]
    loops: list[Loop]
    """Those in which each iteration adds an item to the same container."""
    is_keyed: bool = False


@dataclass(eq=False, slots=True)
class Carry:
    """A variable whose graph includes what the same statement gave it on an earlier iteration."""

    place: Place
    holder: Holder
    key: Hashable
    target: ir.Expr
    source: ir.Expr | None
    earlier: Node
    node: Node
    loop: Loop
    began: int
    """When the iteration began."""
    through_model: bool
    through_unknown: bool


@dataclass(eq=False, slots=True)
class AttributeWrite:
    place: Place
    holder: Holder
    target: ir.Attribute
    value: Value
    source: ir.Expr | None
    tap: Node | None


@dataclass(eq=False, slots=True)
class Concatenation:
    """`x = torch.cat([x, new])`."""

    place: Place
    holder: Holder
    target: ir.Expr
    result: Data


@dataclass(eq=False, slots=True)
class Forward:
    """An outermost call of a model, or of one of its methods."""

    place: Place
    model: Holder
    inputs: list[Value]
    nodes: list[Node]
    """Of its results or, where those have no graph, of the layers that computed them."""
    grad: bool | None
    evaluating: bool
    is_direct: bool
    """A call of the model itself, not of a method that may or may not run it."""


@dataclass(eq=False, slots=True)
class Backward:
    place: Place
    roots: list[Node]
    retains: bool
    retain_argument: ir.Argument | None = None
    create_argument: ir.Argument | None = None
    accumulates: bool = True
    """False for `autograd.grad`, which leaves `.grad` alone."""
    graph_reused: bool = False


@dataclass(eq=False, slots=True)
class GradientReset:
    place: Place
    target: Value
    to_none: bool | None
    """None for a bare `zero_grad()`."""
    by_hand: bool = False


@dataclass(eq=False, slots=True)
class Hook:
    place: Place
    kind: str
    """forward, pre-forward, backward or tensor."""
    target: Holder
    callback: Value
    removals: list[Place] = field(default_factory=list)
    fired: bool = False
    handle_escapes: bool = False
    handle_is_stored: bool = False
    """In a container, so that one `.remove()` in a loop stands for all the hooks of its line."""


@dataclass(eq=False, slots=True)
class Load:
    place: Place
    checkpoint: Data
    explicit_device: bool
    restored: list[Value] = field(default_factory=list)
    """What is made from it and goes to `load_state_dict`."""
    bound_as: str | None = None
    """A variable that still holds it during training."""
    training: Place | None = None


@dataclass(eq=False, slots=True)
class Deletion:
    place: Place
    target: ir.Expr
    value: Holder
    holder: str
    """A variable that still reaches the value."""


@dataclass(eq=False, slots=True)
class Attempt:
    """A `try` statement's body and one of its handlers."""

    handler: ir.Handler
    place: Place
    exception: Data
    body: range
    handling: range
    """The times at which each ran."""


@dataclass(slots=True)
class Events:
    stores: list[Store] = field(default_factory=list)
    carries: list[Carry] = field(default_factory=list)
    resets: dict[tuple[Holder, Hashable], list[Place]] = field(default_factory=dict)
    """Where a variable that had a graph is given a value without one."""
    attribute_writes: list[AttributeWrite] = field(default_factory=list)
    concatenations: list[Concatenation] = field(default_factory=list)
    forwards: list[Forward] = field(default_factory=list)
    backwards: list[Backward] = field(default_factory=list)
    gradient_resets: list[GradientReset] = field(default_factory=list)
    optimizer_steps: list[tuple[Place, Value]] = field(default_factory=list)
    evaluations: list[tuple[Place, Holder]] = field(default_factory=list)
    """Calls of `.eval()`, each with its model."""
    cache_releases: list[tuple[Place, str]] = field(default_factory=list)
    hooks: list[Hook] = field(default_factory=list)
    loads: list[Load] = field(default_factory=list)
    deletions: list[Deletion] = field(default_factory=list)
    attempts: list[Attempt] = field(default_factory=list)
    guarded_calls: list[Place] = field(default_factory=list)
    """Every call made inside a `try` statement."""

    def backward_after(self, place: Place) -> Backward | None:
        return next((backward for backward in self.backwards if backward.place.time > place.time), None)

    def count(self) -> int:
        """Of those that neither a forward nor a backward pass goes with."""
        optimizing = len(self.gradient_resets) + len(self.optimizer_steps)
        return optimizing + len(self.evaluations) + len(self.cache_releases) + len(self.loads)
