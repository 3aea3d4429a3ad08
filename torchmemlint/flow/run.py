"""The state of one abstract run: variables and objects, the position in the program, and what was recorded."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torchmemlint.flow.events import Events, Hook
from torchmemlint.flow.frameworks import Step
from torchmemlint.flow.graph import Certainty, Link, Node
from torchmemlint.flow.places import Guard, GuardKind, Invocation, Iteration, Place
from torchmemlint.flow.project import Project
from torchmemlint.flow.summaries import Summaries
from torchmemlint.flow.values import (
    NOTHING,
    PLAIN,
    Box,
    Const,
    Data,
    Device,
    Either,
    External,
    Frame,
    Func,
    GradMode,
    Holder,
    Plain,
    Size,
    Value,
    contents,
    nodes_in,
    options_of,
    varying,
)
from torchmemlint.model.options import AnalysisOptions
from torchmemlint.syntax import ir
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition

Slot = tuple[Holder, Hashable]
Changes = dict[Slot, Value | None]
_MOST_OPTIONS = 6
_ALIKE = frozenset({Const, Plain, External, GradMode})
"""The kinds that `_identity` gives a key. `join` is hot, and spares the others the call."""
_NOWHERE = ir.Node(0, 0)


@dataclass(slots=True)
class Junction:
    """A point that several paths lead to: the end of a function, of a loop, or of an iteration."""

    mark: int
    fork_depth: int
    paths: list[Changes] = field(default_factory=list)
    only_path: bool = False
    """The present state is the one path that leads there, so there is nothing to join."""


class Run:
    def __init__(
        self,
        project: Project,
        options: AnalysisOptions,
        module: Module,
        root: Definition | None,
        summaries: Summaries,
        work_limit: int,
    ) -> None:
        self.project = project
        self.work_limit = work_limit
        """Expressions evaluated in nested calls and unrolled loops, past which neither is gone into any more."""
        self.options = options
        self.root = root
        """The function that the run starts in; None for the module's own statements."""
        self.root_module = module
        self.step: Step | None = None
        """What a framework does around the root."""
        self.sought: tuple[Module, Definition] | None = None
        """A method whose callers are being looked for: a call by its name on an unknown object is taken for it."""
        self.guessed = False
        """What is sought was reached by its name alone."""
        self.met_abstract_method = False
        self.parameters: dict[str, Value] = {}
        self.result: Value = NOTHING
        self.events = Events()
        self.callbacks: list[tuple[Func, Step]] = []
        """Functions handed to a framework that calls them on every batch."""
        self.nodes: list[Node] = []
        self.visited: dict[Definition, set[ir.Node]] = {}
        """The functions that were run, each with the calls that led to it."""
        self.called_with_grad: set[Definition] = set()
        self.executed: dict[ir.Node, Module] = {}
        self.finished = 0
        """When the root ended. What ran later only serves to show who else uses its objects."""
        self.seen: defaultdict[ir.Expr, list[Value]] = defaultdict(list)
        """The values that each name, attribute, subscript and call had."""
        self.time = 0
        self.entered = False
        self.summaries = summaries
        self.completed: set[Definition] = set()
        """The functions that were run before the work ran out, and so need no run of their own."""
        self.work = 0
        self.setup_work = 0
        """Expressions evaluated in other files, outside every loop."""
        self.effects = 0
        """Counts changes to objects and containers that a summary would lose."""
        self.activity = 0
        """Counts what makes a second pass over a loop worth while: forward and backward passes, stores of tensors."""

        self.globals: dict[Module, Frame] = {}
        self.frame = self.globals_of(module)
        self.frames: list[Frame] = []
        """Those of the callers."""
        self.statement: ir.Node = _NOWHERE
        self.calls: tuple[Invocation, ...] = ()
        self.iterations: tuple[Iteration, ...] = ()
        self.guards: tuple[Guard, ...] = ()
        self.hook: Hook | None = None
        self.models: tuple[Holder, ...] = ()
        """Those whose forward pass is under way."""
        self.try_depth = 0
        self.last_jump = ""
        self.modes = Holder(time=-1, born=())
        self.modes.fields["grad"] = GradMode(True)
        self.junctions: dict[str, Junction] = {}
        self.carrying_sites: set[ir.Node] = set()
        self.last_writes: dict[tuple[Holder, Hashable, ir.Node], tuple[list[Node], Place]] = {}

        self.fork_depth = 0
        self._trail: list[tuple[Holder, Hashable, Value | None]] = []
        self._trailed_before = 0

    @property
    def is_exhausted(self) -> bool:
        return self.work > self.work_limit

    @property
    def is_initialising(self) -> bool:
        """Whether the innermost branch is taken only while something is not there yet."""
        return bool(self.guards) and self.guards[-1].kind is GuardKind.ABSENT

    def tick(self) -> int:
        self.time += 1
        return self.time

    def place(self, node: ir.Node) -> Place:
        frame = self.frame
        self.time += 1
        return Place(
            frame.module,
            node,
            self.statement,
            frame.function,
            self.time,
            self.calls,
            self.iterations,
            self.guards,
            self.hook,
            bool(self.models),
        )

    def globals_of(self, module: Module) -> Frame:
        if module not in self.globals:
            self.globals[module] = Frame(time=-1, born=(), module=module)
        return self.globals[module]

    @property
    def grad(self) -> bool | None:
        mode = self.modes.fields["grad"]
        return mode.enabled if isinstance(mode, GradMode) else None

    def set_grad(self, enabled: bool | None) -> None:
        self.write(self.modes, "grad", GradMode(enabled))

    def node(
        self,
        link: Link,
        parents: Sequence[Node],
        place: Place,
        own: Certainty = Certainty.NONE,
        cap: Certainty = Certainty.SURE,
    ) -> Node:
        node = Node(link, tuple(parents), place, own, cap, bool(own))
        for parent in parents:
            parent.last_use = place.time
            node.from_call |= parent.from_call
        self.nodes.append(node)
        return node

    def recorded(
        self,
        link: Link,
        parents: Sequence[Node],
        place: Place,
        own: Certainty = Certainty.NONE,
        cap: Certainty = Certainty.SURE,
    ) -> Node | None:
        """The node that autograd would record in the current grad mode."""
        grad = self.grad
        if grad is False or not (parents or own):
            return None
        return self.node(link, parents, place, own, cap if grad else Certainty.MAYBE)

    def data(self, place: Place, **facts: Any) -> Data:
        return Data(time=place.time, born=self.iterations, made=place, **facts)

    def unknown(self, node: ir.Node, **facts: Any) -> Data:
        """A value from outside."""
        place = self.place(node)
        return self.data(place, node=self.node(Link.SOURCE, (), place), **facts)

    def box(self, kind: str, **facts: Any) -> Box:
        return Box(time=self.tick(), born=self.iterations, kind=kind, **facts)

    def escape(self, values: Iterable[Value], is_likely_pure: bool = False) -> None:
        for value in values:
            for option in options_of(value):
                if isinstance(option, Holder):
                    option.escaped = True
                elif isinstance(option, Func) and option.closure is not None and option.closure.function is not None:
                    code = option.module.code_of(option.source)
                    for name, captured in option.closure.fields.items():
                        if isinstance(captured, Box) and str(name) in code:
                            captured.is_foreign = True
            for data in contents(value):
                if data.node is not None:
                    data.node.exposed = True
                    data.node.escapes |= not is_likely_pure
                if data.hook is not None:
                    data.hook.handle_escapes = True

    def write(self, holder: Holder, key: Hashable, value: Value | None) -> None:
        """Sets a field, or deletes it given None, in a way that a branch can take back."""
        if holder.time <= self._trailed_before:
            self._trail.append((holder, key, holder.fields.get(key)))
        if value is None:
            holder.fields.pop(key, None)
        else:
            holder.fields[key] = value

    def begin_trail(self) -> tuple[int, int]:
        """From here on, writes to what exists now are recorded. Returns a mark, and a token for `end_trail`."""
        outer, self._trailed_before = self._trailed_before, self.time
        return len(self._trail), outer

    def end_trail(self, outer: int) -> None:
        self._trailed_before = outer

    def changes(self, mark: int) -> Changes:
        if mark == len(self._trail):
            return {}
        return {(holder, key): holder.fields.get(key) for holder, key, _ in self._trail[mark:]}

    def earlier_values(self, mark: int) -> Changes:
        return {(holder, key): old for holder, key, old in reversed(self._trail[mark:])}

    def rewind(self, mark: int) -> None:
        while len(self._trail) > mark:
            holder, key, old = self._trail.pop()
            if old is None:
                holder.fields.pop(key, None)
            else:
                holder.fields[key] = old

    def merge(self, paths: Sequence[Changes]) -> None:
        if len(paths) == 1:
            for (holder, key), value in paths[0].items():
                self.write(holder, key, value)
            return
        slots: Changes = {}
        for path in paths:
            slots.update(path)
        for slot in slots:
            holder, key = slot
            unchanged = holder.fields.get(key)
            values = [path.get(slot, unchanged) for path in paths]
            present = list(filter(None, values))
            if len(present) < len(values) and any(isinstance(value, Const) for value in present):
                present.append(PLAIN)
            self.write(holder, key, self.join(present) if present else None)

    def fork(self, branches: Sequence[Callable[[], bool]]) -> list[bool]:
        """Runs each branch from the same state and joins those that carry on, which they tell by returning True."""
        mark, outer = self.begin_trail()
        self.fork_depth += 1
        paths, outcomes = [], []
        for branch in branches:
            outcomes.append(branch())
            if outcomes[-1]:
                paths.append(self.changes(mark))
            self.rewind(mark)
        self.fork_depth -= 1
        self.end_trail(outer)
        if any(paths):
            self.merge(paths)
        return outcomes

    def leave_for(self, kind: str) -> None:
        """Notes that the present path goes on at a junction."""
        junction = self.junctions.get(kind)
        if junction is not None:
            junction.paths.append(self.changes(junction.mark))

    def meet(self, junction: Junction, falls_through: bool) -> bool:
        """Joins the paths that left for a junction. Tells whether any path gets there."""
        if junction.paths:
            paths = [*junction.paths, self.changes(junction.mark)] if falls_through else junction.paths
            self.rewind(junction.mark)
            self.merge(paths)
        return falls_through or junction.only_path or bool(junction.paths)

    def join(self, values: Sequence[Value]) -> Value:
        if len(values) == 1:
            return values[0]
        if len(values) == 2 and values[0] is values[1]:
            return values[0]
        options: dict[Hashable, Value] = {}
        for value in values:
            for option in value.options if type(value) is Either else (value,):
                options.setdefault(_identity(option) if type(option) in _ALIKE else option, option)
        found = list(options.values())
        if len(found) > _MOST_OPTIONS:
            found = self._narrowed(found)
        return found[0] if len(found) == 1 else Either(tuple(found), varies=varying(found))

    def _narrowed(self, options: list[Value]) -> list[Value]:
        plain = [option for option in options if isinstance(option, (Const, Plain))]
        data = [option for option in options if isinstance(option, Data) and not option.is_module and not option.hook]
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
        place = self.place(self.statement)
        nodes = nodes_in(options)
        return self.data(
            place,
            node=self.node(Link.SAME, nodes, place) if nodes else None,
            is_tensor=all(option.is_tensor for option in options),
            may_be_other=any(option.may_be_other for option in options),
            size=min(Size.UNKNOWN, max(option.size for option in options)),
            device=options[0].device if len({option.device for option in options}) == 1 else Device.UNKNOWN,
            forward=next((option.forward for option in options if option.forward), None),
            varies=varying(options),
        )


def _identity(value: Value) -> Hashable:
    if isinstance(value, Const):
        return type(value.value), value.value
    if isinstance(value, Plain):
        return "plain", value.varies
    if isinstance(value, External):
        return "external", value.name
    if isinstance(value, GradMode):
        return "grad", value.enabled
    return value
