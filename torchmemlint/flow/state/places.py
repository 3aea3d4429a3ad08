"""Where and when something happens: its source, the calls that led there, and the loops that repeat it."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from operator import attrgetter

from msgspec import Struct

from torchmemlint.syntax import ir
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition


class LoopKind(Enum):
    FIXED = auto()
    """Over a literal, a model's layers or parameters, or the keys of a dict."""
    COUNT = auto()
    """Over a range, or a `while`."""
    LOADER = auto()
    UNKNOWN = auto()
    STEP = auto()
    """Unwritten: a framework or an unseen caller runs the function once a batch."""
    CALLS = auto()
    """Unwritten: a `forward` or a hook, whose callers are unseen."""


@dataclass(eq=False, slots=True)
class Loop:
    kind: LoopKind
    call_depth: int
    inside_model: bool
    is_unrolled: bool = False
    start: Place | None = None
    """None for an unwritten loop."""
    count: int | None = None
    """How often it runs, where the code says so."""
    over: Value | None = None
    over_parameters: bool = False
    runs_model: bool = False
    """A forward or backward pass happens in it, at any depth."""
    surely_runs_model: bool = False
    """Not just some method of one."""
    trains: bool = False
    builds_model: bool = False
    """Then an iteration is an experiment, not a batch."""
    has_inner_work: bool = False
    """A loop inside it runs the model, so it is more like an epoch than a batch."""
    steps_optimizer: bool = False
    """Directly, not in an inner loop."""
    elements_are_traced: bool = False
    """What is computed from its elements is known to vary with it."""
    feeds_model: bool = False
    """Its elements go to the device or into a model."""
    moves_batches: bool = False
    """Its elements go to the device, so they are no pieces of a tensor that is there already."""
    denoises: bool = False
    """It steps a diffusion scheduler."""
    suspends_grad: bool = False
    """It consumes a generator that yields inside `with torch.no_grad():`, which then holds for its body too."""
    may_lack_a_model: bool = False
    """What it is taken to run may be a plain function: nothing shows otherwise but that it is given the batches."""

    @property
    def is_unwritten(self) -> bool:
        return self.kind in (LoopKind.STEP, LoopKind.CALLS)

    @property
    def header(self) -> ir.Expr | None:
        """What follows `in`, where it is a `for` statement."""
        return getattr(self.start.statement, "iterable", None) if self.start else None

    @property
    def is_long(self) -> bool:
        """It may run for as many iterations as there are batches."""
        return self.kind is not LoopKind.FIXED and not self.inside_model

    @property
    def ignores_its_elements(self) -> bool:
        """It is over something unknown that never reaches the model: names or options, then, and not batches."""
        return self.kind is LoopKind.UNKNOWN and self.elements_are_traced and not (self.feeds_model or self.trains)

    @property
    def over_data(self) -> bool:
        return self.is_long and (
            self.kind in (LoopKind.LOADER, LoopKind.STEP) or self.trains or (self.feeds_model and self.runs_model)
        )


NO_LOOPS: frozenset[Loop] = frozenset()


class Value(Struct, eq=False, kw_only=True):
    """What stands in for an object of the program. The kinds are in `values`."""

    varies: frozenset[Loop] = NO_LOOPS
    """The loops that give it a new value on each iteration."""

    __repr__ = object.__repr__  # Its fields lead to the whole run.


class Iteration(Struct, eq=False):
    loop: Loop
    began: int
    is_repeat: bool = False
    element: Value | None = None


class GuardKind(IntEnum):
    """The most telling first."""

    ABSENT = auto()
    """Only while something is not there yet, or on a first iteration."""
    PERIODIC = auto()
    LIMIT = auto()
    """A comparison of a counter or a length."""
    HANDLER = auto()
    OTHER = auto()


class Guard(Struct, eq=False, gc=False):
    kind: GuardKind
    loop_depth: int
    call_depth: int


class Invocation(Struct, eq=False):
    """A call that the analysis followed."""

    caller: Place
    callee: Definition | None
    arguments: list[tuple[ir.Expr | None, Value]] = []
    ended: int = 0


@dataclass(eq=False, slots=True)
class Hook:
    place: Place
    kind: str
    """forward, pre-forward, backward or tensor."""
    target: Value
    callback: Value
    takes_keywords: bool = False
    """Registered with `with_kwargs=True`."""
    removals: list[Place] = field(default_factory=list)
    fired: bool = False
    handle_escapes: bool = False
    handle_home: Value | None = None
    """The container that its handle is in. One `.remove()` in a loop stands for all of this line's hooks there."""


_CALLING_NODE, _LOOP = attrgetter("caller.node"), attrgetter("loop")


class Place(Struct, eq=False):
    module: Module
    node: ir.Node
    statement: ir.Node
    function: Definition | None
    time: int
    calls: tuple[Invocation, ...]
    iterations: tuple[Iteration, ...]
    guards: tuple[Guard, ...]
    hook: Hook | None
    inside_model: bool

    @property
    def loops(self) -> list[Loop]:
        return [iteration.loop for iteration in self.iterations]

    @property
    def route(self) -> tuple[ir.Node, ...]:
        """The same for every time that this place is reached through the same calls."""
        return (*map(_CALLING_NODE, self.calls), self.node)

    @property
    def line(self) -> int:
        return self.module.line_of(self.node)

    @property
    def in_constructor(self) -> bool:
        return self.function is not None and self.function.name == "__init__"

    def within(self, loop: Loop) -> bool:
        return loop in map(_LOOP, self.iterations)

    def loops_outlived_by(self, born: tuple[Iteration, ...]) -> list[Loop]:
        return [iteration.loop for iteration in self.iterations if iteration not in born]

    def guards_within(self, loop: Loop) -> set[GuardKind]:
        depth = self.loops.index(loop)
        return {guard.kind for guard in self.guards if guard.loop_depth > depth}
