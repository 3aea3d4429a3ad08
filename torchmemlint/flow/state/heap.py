"""The variables and objects of a run, kept so that branches can start from one state and be joined again."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from msgspec import Struct

from torchmemlint.flow.state.graph import Certainty, Link, Node
from torchmemlint.flow.state.places import Place
from torchmemlint.flow.state.values import PLAIN, Const, Frame, GradMode, Holder, Value
from torchmemlint.syntax import ir
from torchmemlint.syntax.module import Module

Slot = tuple[Holder, Hashable]
Changes = dict[Slot, Value | None]


class Junction(Struct, eq=False):
    """A point that several paths lead to: the end of a function, of a loop, or of an iteration."""

    mark: int
    fork_depth: int
    paths: list[Changes] = []
    only_path: bool = False
    """The present state is the one path that leads there, so there is nothing to join."""


class Heap:
    def __init__(self, join: Callable[[Sequence[Value]], Value]) -> None:
        self.time = 0
        self.globals: dict[Module, Frame] = {}
        self.modes = Holder(time=-1, born=(), fields={"grad": GradMode(True)})
        self.nodes: list[Node] = []
        """The autograd graph, parents before their children."""
        self.last_writes: dict[tuple[Holder, Hashable, ir.Node], tuple[list[Node], Place]] = {}
        """The graph that each assignment last gave each variable."""
        self.carrying_sites: set[ir.Node] = set()
        """Those assignments."""
        self.fork_depth = 0
        self._join = join
        self._trail: list[tuple[Holder, Hashable, Value | None]] = []
        self._trailed_before = 0

    def tick(self) -> int:
        self.time += 1
        return self.time

    def globals_of(self, module: Module) -> Frame:
        if module not in self.globals:
            self.globals[module] = Frame(time=-1, born=(), module=module)
        return self.globals[module]

    @property
    def grad(self) -> bool | None:
        mode = self.modes.fields["grad"]
        return mode.enabled if type(mode) is GradMode else None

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
            if len(present) < len(values) and Const in map(type, present):
                present.append(PLAIN)
            self.write(holder, key, self._join(present) if present else None)

    def fork(self, branches: Sequence[Callable[[], bool]]) -> list[bool]:
        """Runs each branch from the same state and joins those that carry on, which they tell by returning True."""
        mark, outer = self.begin_trail()
        self.fork_depth += 1
        paths, outcomes = [], []
        for branch in branches:
            outcomes.append(branch())
            has_written = len(self._trail) > mark
            if outcomes[-1]:
                paths.append(self.changes(mark) if has_written else {})
            if has_written:
                self.rewind(mark)
        self.fork_depth -= 1
        self.end_trail(outer)
        if any(paths):
            self.merge(paths)
        return outcomes

    def leave_for(self, junction: Junction | None) -> None:
        """Notes that the present path goes on at a junction."""
        if junction is not None:
            junction.paths.append(self.changes(junction.mark))

    def meet(self, junction: Junction, falls_through: bool) -> bool:
        """Joins the paths that left for a junction. Tells whether any path gets there."""
        if junction.paths:
            paths = [*junction.paths, self.changes(junction.mark)] if falls_through else junction.paths
            self.rewind(junction.mark)
            self.merge(paths)
        return falls_through or junction.only_path or bool(junction.paths)
