"""What a check yields, and the choice of where in the checked file to point."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from torchmemlint.edits.wish import Wish
from torchmemlint.flow.state.places import Place
from torchmemlint.flow.state.run import Run
from torchmemlint.model.findings import SEVERITY, Finding, FlowStep, Level
from torchmemlint.syntax import ir
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition

Event = TypeVar("Event")


@dataclass(frozen=True)
class Candidate:
    site: ir.Node
    """The code that it is about, which is the same whichever root it was reached from."""
    finding: Finding
    wishes: Sequence[Wish | None] = ()
    """The edits that would cure it, best first."""
    ask_callers: bool = False
    """It rests on an assumption about the root's callers: that grad is on, or what becomes of the result."""
    asks_only_for_grad: bool = False
    """All that it needs to know of a caller is that grad is on."""


@dataclass(frozen=True)
class Dismissed:
    """Code that looks like a case of a rule, and why it is not reported."""

    code: str
    place: Place
    reason: str
    ask_callers: bool = False
    """A caller could yet show that something is wrong."""
    graph_is_needed: bool = False
    """On this route the site is correct code, and detaching there would change training."""
    otherwise: Sequence[Verdict] = ()
    """It gives way to a rule about growth. These stand if none of those has a finding in the run."""

    @property
    def site(self) -> ir.Node:
        return self.place.node


Verdict = Candidate | Dismissed


def as_note(candidate: Candidate) -> Candidate:
    return replace(candidate, finding=replace(candidate.finding, level="note"))


def where(place: Place) -> str:
    return f"{place.module.path.name}:{place.line}"


def at_most(level: Level, ceiling: Level) -> Level:
    return level if SEVERITY[level] <= SEVERITY[ceiling] else ceiling


def by_route(run: Run, events: Iterable[Event], place_of: Callable[[Event], Place]) -> list[list[Event]]:
    """Groups the root's events that are the same code, reached through the same calls, on different passes."""
    groups: dict[tuple[ir.Node, ...], list[Event]] = {}
    for event in events:
        if place_of(event).time < run.events.finished:
            groups.setdefault(place_of(event).route, []).append(event)
    return list(groups.values())


def frames_of(place: Place, floor: int = 0) -> list[Place]:
    """The place and the calls that led to it, innermost first, as far out as the call depth `floor`."""
    return [place, *(call.caller for call in reversed(place.calls[floor:]))]


def in_checked_file(run: Run, place: Place, floor: int = 0) -> Place | None:
    return next((frame for frame in frames_of(place, floor) if frame.module is run.index.checked), None)


def is_here(run: Run, place: Place) -> bool:
    return place.module is run.index.checked and place.time < run.events.finished


def assumes_grad(run: Run) -> bool:
    return run.start.root is not None and run.start.step is None


def step(place: Place, message: str) -> FlowStep:
    return FlowStep(str(place.module.path), place.line, message)


def calls_towards(place: Place, floor: int) -> list[FlowStep]:
    return [
        step(call.caller, f"`{call.callee.name}` is called here")
        for call in place.calls[floor:]
        if call.callee is not None and not (place.hook and call.caller.hook is place.hook and call is _hook_call(place))
    ]


def _hook_call(place: Place) -> object:
    return next((call for call in place.calls if call.caller.hook is place.hook), None)


def quoted(place: Place, node: ir.Node) -> str:
    return f"`{place.module.source_of(node)}`"


def finding(
    code: str,
    level: Level,
    module: Module,
    node: ir.Node,
    message: str,
    cost: str,
    advice: str,
    flow: Sequence[FlowStep] = (),
) -> Finding:
    return Finding(
        code,
        level,
        message[0].upper() + message[1:],
        str(module.path),
        *module.position(node.start),
        *module.position(node.end),
        cost=cost,
        advice=advice,
        flow=tuple(dict.fromkeys(flow)),
    )


def span_of(place: Place) -> ir.Node:
    """The call, or for an assignment's target the whole assignment."""
    is_simple = isinstance(place.statement, ir.Assign | ir.AugmentedAssign)
    is_target = is_simple and not isinstance(place.node, ir.Call | ir.Comprehension)
    return place.statement if is_target else place.node


def discarded_calls(module: Module, scope: Definition | None, paths: Collection[str]) -> Iterator[ir.Call]:
    """The statements of a scope that are nothing but a call of one of the paths. With none, it is not parsed."""
    for statement in ir.statements_in(module.body(scope)) if paths else ():
        call = statement.value if isinstance(statement, ir.Evaluate) else None
        if isinstance(call, ir.Call) and ir.path_of(call.func) in paths:
            yield call


def tests_around(place: Place) -> list[ir.Expr]:
    statements = ir.statements_in(place.module.body(place.function))
    return [
        each.test
        for each in statements
        if isinstance(each, ir.If) and any(ir.is_inside(place.node, inner) for inner in each.body)
    ]
