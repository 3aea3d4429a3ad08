"""Judges a graph that is kept across iterations: whether it is needed, what it costs, and how sure that is."""

from __future__ import annotations

import re
from dataclasses import dataclass

from torchmemlint.checks.candidates import assumes_grad, at_most, calls_towards, frames_of, step
from torchmemlint.checks.detaching import passed_in
from torchmemlint.flow.events import Store
from torchmemlint.flow.graph import Certainty, Cost, Link, Node, ancestors, cost_of, origin_of
from torchmemlint.flow.interpret import named_attribute
from torchmemlint.flow.places import GuardKind, Loop, LoopKind, Place
from torchmemlint.flow.run import Run
from torchmemlint.flow.values import Box, Const, Data, Holder
from torchmemlint.model.findings import FlowStep, Level
from torchmemlint.syntax import ir

SMALL_CAPACITY = 32

COSTS = {
    Cost.ACTIVATIONS: "No backward pass frees that graph, so each iteration's activations stay until memory runs out.",
    Cost.BRANCH: (
        "The backward pass does not go through this value, so the tensors that were saved to compute it stay, "
        "iteration after iteration."
    ),
    Cost.NODES: (
        "The backward pass has freed the activations, but the graph's nodes stay, so host memory grows on "
        "every iteration."
    ),
}


@dataclass(frozen=True)
class Retention:
    level: Level | None
    """None where only the callers could show that something is wrong."""
    cost: Cost
    loop: Loop
    origin: Node
    node: Node
    ask_callers: bool


def _began(place: Place, loop: Loop) -> int:
    return next(iteration.began for iteration in place.iterations if iteration.loop is loop)


def is_evaluation(run: Run, origin: Node) -> bool:
    return any(
        forward.evaluating
        and forward.place.route[: len(forward.place.route)] == origin.place.route[: len(forward.place.route)]
        for forward in run.events.forwards
    )


def judge(
    run: Run,
    place: Place,
    node: Node,
    loops: list[Loop],
    holder: Holder,
    attribute: str | None = None,
    is_endless: bool = False,
) -> Retention | None:
    """`node` is kept by `holder` on each iteration of `loops`, and no backward pass is known to need it."""
    # What is set on a model whose code is unseen may be read by its next forward pass.
    if node.certainty is Certainty.NONE or (isinstance(holder, Data) and holder.is_module):
        return None
    for loop in reversed(loops):
        if (
            not loop.is_long
            or loop.ignores_its_elements
            or place.guards_within(loop) & {GuardKind.ABSENT, GuardKind.HANDLER}
        ):
            continue
        since = _began(place, loop)
        origin = origin_of(node, since)
        if origin is not None and (origin.link is not Link.SOURCE or loop.trains):
            return _weigh(
                run, place, node, loop, origin, cost_of(node, since), None if is_endless else holder, attribute
            )
    return None


def _weigh(
    run: Run,
    place: Place,
    node: Node,
    loop: Loop,
    origin: Node,
    cost: Cost,
    holder: Holder | None,
    attribute: str | None,
) -> Retention | None:
    ask = assumes_grad(run) and not node.proven and not loop.is_unwritten
    level: Level = "warning" if cost is Cost.NODES else "error"

    def verdict(level: Level | None) -> Retention:
        return Retention(level, cost, loop, origin, node, ask)

    if node.certainty is Certainty.MAYBE:
        from_model = any(forward.place.route == origin.place.route for forward in run.events.forwards)
        callee = ir.dotted(origin.place.node.func) if isinstance(origin.place.node, ir.Call) else None
        if from_model and loop.over_data and not node.escapes and not node.returned and origin.cap is Certainty.SURE:
            return verdict("note")
        return verdict(None) if ask and callee in run.parameters else None
    if node.certainty is Certainty.LIKELY:
        level = at_most(level, "warning")
    guards = place.guards_within(loop)
    if GuardKind.LIMIT in guards or (cost is Cost.NODES and (GuardKind.PERIODIC in guards or _is_epoch(loop))):
        level = "note"
    if (
        origin.freed
        or (loop.trains and not loop.has_inner_work and not node.escapes)
        or (loop.steps_optimizer and not place.hook)
    ):
        return verdict(level)
    if holder is None:
        return verdict(at_most(level, "warning"))
    # The graph is whole, so whoever gets hold of it may yet backpropagate it.
    named = named_attribute(holder)
    name = attribute or (named[1] if named else holder.attribute)
    is_shared = any(found.is_foreign for found in holder.lineage()) and (name is None or has_unseen_users(run, name))
    if node.returned or node.escapes or is_shared:
        if is_evaluation(run, origin):
            return verdict(level if not node.returned else at_most(level, "warning"))
        if node.returned or is_shared:
            return verdict(None) if ask and loop.over_data else None
        return verdict("note") if loop.over_data else None
    return verdict(at_most(level, "warning") if loop.kind is LoopKind.CALLS and not place.hook else level)


def _is_epoch(loop: Loop) -> bool:
    return loop.has_inner_work and not loop.steps_optimizer and loop.kind is not LoopKind.LOADER


def has_unseen_users(run: Run, attribute: str) -> bool:
    """Whether code that was not run reads an attribute of this name from another object."""
    from_outside = re.compile(rf"(?<!\bself)\.{re.escape(attribute)}\b")
    if from_outside.search(run.project.checked.code):
        executed = {
            home.logical_line(statement.start)
            for statement, home in run.executed.items()
            if home is run.project.checked
        }
        if any(
            run.project.checked.logical_line(match.start()) not in executed
            for match in from_outside.finditer(run.project.checked.code)
        ):
            return True
    paths = run.project.files_mentioning(attribute)
    return len(paths) > 30 or any(
        (other := run.project.load(path)) and from_outside.search(other.code) for path in paths
    )


def releases_of(container: Holder) -> list[Place]:
    return [
        release
        for holder in container.lineage()
        if isinstance(holder, Box) or holder is container or holder.attribute is None or not holder.is_module
        for release in holder.releases
    ]


def growing_loops(store: Store) -> list[Loop]:
    """The loops over which a container gains items and nothing takes any out."""
    container = store.container
    capacity = container.capacity if isinstance(container, Box) else None
    if isinstance(capacity, Const) and isinstance(capacity.value, int) and capacity.value <= SMALL_CAPACITY:
        return []
    releases = releases_of(container)
    return [
        loop
        for loop in store.loops
        if not any(
            release.within(loop) or (loop.kind is LoopKind.CALLS and release.time > store.place.time)
            for release in releases
        )
    ]


def is_bounded(store: Store) -> bool:
    return isinstance(store.container, Box) and store.container.capacity is not None


def blame(run: Run, place: Place, retention: Retention) -> Place | None:
    """The storing line, unless that is in another file or in a helper that serves other values too."""
    frames = frames_of(place, retention.loop.call_depth)
    for index, frame in enumerate(frames):
        call = frame.calls[-1] if frame.calls and index + 1 < len(frames) else None
        serves_others = call and call.callee and len(run.visited.get(call.callee, ())) > 1
        if call and serves_others and call.caller.module is run.project.checked and passed_in(call, retention.node):
            continue
        if frame.module is run.project.checked:
            return frame
    return None


def flow_of(place: Place, retention: Retention, last: str) -> list[FlowStep]:
    origin = retention.origin
    steps = [step(origin.place, "the graph starts here")]
    # Where another file computes the value, the flow passes through it.
    elsewhere = {
        node.place.module: node.place
        for node in reversed(list(ancestors([retention.node], origin.place.time + 1)))
        if node.certainty and node.place.module not in (origin.place.module, place.module)
    }
    steps += [step(found, "the value is computed here") for found in list(elsewhere.values())[:3]]
    if retention.cost is not Cost.ACTIVATIONS:
        freeing = [backward for backward in origin.backwards if isinstance(backward.place.node, ir.Call)]
        steps += [step(backward.place, "this backward pass frees the model's activations") for backward in freeing[:1]]
    else:
        steps += [
            step(backward.place, "this backward pass retains the graph")
            for backward in origin.backwards[:1]
            if backward.retains
        ]
    return [*steps, *calls_towards(place, retention.loop.call_depth), step(place, last)]
