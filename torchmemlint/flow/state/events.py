"""What a run records. The checks read these once the run is over, when all the evidence is in."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

from msgspec import Struct

from torchmemlint.flow.state.graph import Backward, Node
from torchmemlint.flow.state.places import Hook, Iteration, Loop, Place, Value
from torchmemlint.flow.state.values import NOTHING, Arguments, Data, Frame, Holder
from torchmemlint.syntax import ir
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition


class Kept(Struct, eq=False):
    """One tensor of a store."""

    data: Data
    tap: Node | None
    """Stands for it inside the container, so a backward pass that reaches this came through the container."""


class Store(Struct, eq=False):
    place: Place
    container: Holder
    target: ir.Expr | None
    """The container as written; None in a comprehension."""
    source: ir.Expr | None
    kept: list[Kept]
    loops: list[Loop]
    """Those in which each iteration adds an item to the same container."""
    is_keyed: bool = False


class Carry(Struct, eq=False):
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


class AttributeWrite(Struct, eq=False):
    place: Place
    holder: Holder
    target: ir.Attribute
    value: Value
    source: ir.Expr | None
    tap: Node | None


class Concatenation(Struct, eq=False):
    """`x = torch.cat([x, new])`."""

    place: Place
    holder: Holder
    target: ir.Expr
    result: Data


class Forward(Struct, eq=False):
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


class GradientReset(Struct, eq=False):
    place: Place
    target: Value
    to_none: bool | None
    """None for a bare `zero_grad()`."""
    by_hand: bool = False


class Load(Struct, eq=False):
    place: Place
    checkpoint: Data
    location: Value | None
    """Its `map_location`."""
    restored: list[Value] = []
    """What is made from it and goes to `load_state_dict`."""
    bound_as: str | None = None
    """A variable that still holds it during training."""
    bound_in: Module | None = None
    training: Place | None = None


class Deletion(Struct, eq=False):
    place: Place
    target: ir.Expr
    value: Holder
    holder: str
    """A variable that still reaches the value."""


class Attempt(Struct, eq=False):
    """A `try` statement's body and one of its handlers."""

    handler: ir.Handler
    place: Place
    exception: Data
    body: range
    handling: range
    """The times at which each ran."""


class OutsideCall(Struct, eq=False):
    """A call of a library's function, or of a method whose code is not in the project."""

    place: Place
    name: str
    """The function's dotted name, or the method's bare one."""
    receiver: Value | None
    arguments: Arguments
    result: Value


class Binding(Struct, eq=False):
    """A variable that holds a model's whole output as a backward pass begins."""

    place: Place
    frame: Frame
    name: str
    data: Data


class Replacement(Struct, eq=False):
    """A variable that held a model or its weights is given others, which were made while it still held the old."""

    place: Place
    holder: Holder
    target: ir.Expr
    old: Holder
    new: Holder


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
    outside_calls: list[OutsideCall] = field(default_factory=list)
    bindings: list[Binding] = field(default_factory=list)
    replacements: list[Replacement] = field(default_factory=list)
    hooks: list[Hook] = field(default_factory=list)
    loads: list[Load] = field(default_factory=list)
    read_as_arrays: list[Node] = field(default_factory=list)
    """What `.numpy()` or `np.array` is called on, which would raise if it had a graph."""
    detached: list[Node] = field(default_factory=list)
    """What `.detach()` or `.data` is taken of."""
    deletions: list[Deletion] = field(default_factory=list)
    attempts: list[Attempt] = field(default_factory=list)
    iterations: list[Iteration] = field(default_factory=list)
    """Every pass over a loop."""
    guarded_calls: list[Place] = field(default_factory=list)
    """Every call made inside a `try` statement."""

    seen: defaultdict[ir.Expr, list[Value]] = field(default_factory=lambda: defaultdict(list))
    """The values that each expression had."""
    visited: dict[Definition, set[ir.Node]] = field(default_factory=dict)
    """The functions that were run, each with the calls that led to it."""
    completed: set[Definition] = field(default_factory=set)
    """Those that were run with all their calls, and so need no run of their own."""
    called_with_grad: set[Definition] = field(default_factory=set)
    keepers: dict[str, list[Value]] = field(default_factory=dict)
    """What a step computed, by the names of the variables and attributes that it was put in."""
    parameters: dict[str, Value] = field(default_factory=dict)
    result: Value = NOTHING
    """What the root was given and what it returned."""
    finished: int = 0
    """When the root ended. What ran later only serves to show who else uses its objects."""
    guessed: bool = False
    """The method whose callers are sought was reached by its name alone."""
    met_abstract_method: bool = False
    effects: int = 0
    """Counts changes to objects that were there before the present call."""
    activity: int = 0
    """Counts what makes a second pass over a loop worth while: forward and backward passes, stores of tensors."""

    def last_value(self, expr: ir.Expr) -> Value | None:
        return self.seen[expr][-1] if expr in self.seen else None

    def backward_after(self, place: Place) -> Backward | None:
        return next((backward for backward in self.backwards if backward.place.time > place.time), None)

    def count(self) -> int:
        """It stays the same over a call that does nothing worth recording."""
        optimizing = len(self.gradient_resets) + len(self.optimizer_steps)
        return self.effects + self.activity + optimizing + len(self.evaluations) + len(self.loads)
