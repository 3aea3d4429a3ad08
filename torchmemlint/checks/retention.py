"""Judges a graph that is kept across iterations: whether it is needed, what it costs, and how sure that is."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import prod

from torchmemlint.checks.callers import callers_turn_grad_off, fills_in_for_an_evaluator
from torchmemlint.checks.candidates import (
    assumes_grad,
    at_most,
    calls_towards,
    frames_of,
    step,
    tests_around,
    where,
)
from torchmemlint.checks.owners import runs_without_grad
from torchmemlint.checks.wishes import passed_in
from torchmemlint.flow.semantics.evidence import builds_nothing_to_train
from torchmemlint.flow.semantics.frameworks import SIGNS_OF_BACKWARD, has_backward
from torchmemlint.flow.semantics.kinds import is_model_class
from torchmemlint.flow.semantics.operations import ONLY_ON_TENSORS
from torchmemlint.flow.semantics.sampling import is_over_timesteps
from torchmemlint.flow.state.events import (
    Carry,
    Store,
)
from torchmemlint.flow.state.graph import (
    Certainty,
    Cost,
    Link,
    Node,
    ancestors,
    cost_of,
    origin_of,
    shown_to_have_no_graph,
)
from torchmemlint.flow.state.places import GuardKind, Loop, LoopKind, Place
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    NONE,
    Box,
    Const,
    Data,
    Frame,
    Holder,
    Instance,
    named_attribute,
    nodes_in,
)
from torchmemlint.index.project import Site
from torchmemlint.model.findings import FlowStep, Level
from torchmemlint.syntax import ir
from torchmemlint.syntax.outline import last_name, steps_of

SMALL_CAPACITY = 32
_ON_TENSORS = ONLY_ON_TENSORS | {"cpu", "to", "float"}
_ABOUT_A_PASS = ("training", "is_grad_enabled", "requires_grad", "dim", "ndim")
_HANDFUL = 4
_FEW = 16
"""Iterations, where the code says how many. A few graphs are a cost, but no growth."""

_COSTS = {
    Cost.ACTIVATIONS: "No backward pass frees that graph, so each iteration's activations stay {}.",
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
    level: Level
    cost: Cost
    loop: Loop
    origin: Node
    node: Node
    ask_callers: bool
    is_unbounded: bool = True


@dataclass(frozen=True)
class Excuse:
    """Why a graph that is kept is not reported."""

    reason: str
    ask_callers: bool = False


def cost_sentence(retention: Retention) -> str:
    if retention.cost is Cost.NODES and not retention.origin.freed:
        return "The graph's nodes stay, with whatever they saved, so memory grows on every iteration."
    return _COSTS[retention.cost].format(
        "until memory runs out" if retention.is_unbounded else "for as long as it is kept"
    )


def _began(place: Place, loop: Loop) -> int:
    return next(iteration.began for iteration in place.iterations if iteration.loop is loop)


def is_evaluation(run: Run, origin: Node) -> bool:
    return any(
        forward.evaluating and forward.place.route == origin.place.route[: len(forward.place.route)]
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
    is_a_cache: bool = False,
) -> Retention | Excuse:
    """`node` is kept by `holder` on each iteration of `loops`, and no backward pass is known to need it."""
    if node.certainty is Certainty.NONE:
        return Excuse("the value has no graph")
    if isinstance(holder, Data) and holder.is_module:
        return Excuse("it is set on a model whose code is unseen, and whose next forward pass may read it")
    excuse = Excuse("no loop adds to it")
    for loop in reversed(loops):
        since = _began(place, loop)
        origin = origin_of(node, since)
        if not loop.is_long:
            excuse = Excuse("the loop is over a few things, such as layers or the entries of a dict")
        elif _is_part_of_a_pass(run, loop):
            excuse = Excuse("the model's `forward` runs this loop too, and training needs its whole graph")
        elif is_unrolled_for_training(run, loop):
            excuse = Excuse("training runs this loop too, and backpropagates all of its passes together")
        elif loop.ignores_its_elements and not denoises(run, loop):
            excuse = Excuse("the loop's elements never reach the model, so they are no batches", is_given(run, origin))
        elif place.guards_within(loop) & ({GuardKind.HANDLER} if is_a_cache else {GuardKind.ABSENT, GuardKind.HANDLER}):
            excuse = Excuse("it runs only on a first iteration, on listed ones or on a failure")
        elif origin is None or (origin.link is Link.SOURCE and (not loop.trains or _is_a_leaf(node, origin))):
            excuse = Excuse("no iteration makes a graph of its own")
        elif not loop.trains and not shown_to_have_no_graph(run.events.read_as_arrays).isdisjoint((origin, node)):
            excuse = Excuse("the model's result goes to `.numpy()`, which would raise on a graph")
        elif not loop.trains and not loop.is_unwritten and _only_looks_up(run, loop):
            excuse = Excuse("the loop only looks up embeddings, whose graphs keep nothing but the indices")
        elif loop.kind is LoopKind.CALLS and _is_for_inference(run):
            excuse = Excuse("the code that has this layer or hook runs it with grad off")
        else:
            ask = assumes_grad(run) and not node.proven and not loop.is_unwritten
            found = _sized(run, place, Retention("error", cost_of(node, since), loop, origin, node, ask), loops)
            if isinstance(found, Excuse) or node.certainty is Certainty.MAYBE:
                return found if isinstance(found, Excuse) else _if_it_has_a_graph(run, found)
            return _unless_needed(run, place, found, None if is_endless else holder, attribute)
    return excuse


def _is_part_of_a_pass(run: Run, loop: Loop) -> bool:
    """As a decoder's steps are, which `forward` and `inference` share. Only `no_grad` is missing there."""
    start = loop.start
    cls = run.index.class_of(start.module, start.function) if start and not loop.trains else None
    forward = cls.method("forward") if cls and is_model_class(cls) else None
    if start is None or start.function is None or forward is None:
        return False
    return f"{forward.definition.receiver}.{start.function.name}" in forward.definition.usage.calls


def is_unrolled_for_training(run: Run, loop: Loop) -> bool:
    """As a helper's loop over one batch's time steps is. An evaluation that shares it lacks only `no_grad`."""
    may_be_shared = loop.call_depth and loop.runs_model and run.events.backwards
    if loop.start is None or not may_be_shared or loop.trains:
        return False
    if loop.kind is LoopKind.LOADER or not any(outer.over_data and not outer.trains for outer in loop.start.loops):
        return False  # It is no part of one batch's pass, and may be far longer than in training.
    if _builds_the_graph_of_a_step(run, loop):
        return False
    twins = {each for forward in run.events.forwards for each in forward.place.loops}
    return any(_builds_the_graph_of_a_step(run, it) for it in twins if it.start and it.start.node is loop.start.node)


def _is_a_leaf(node: Node, origin: Node) -> bool:
    """It is the tensor that was made with `requires_grad=True`, and nothing computed from that."""
    past = ancestors([node], origin.place.time)
    return origin.own is Certainty.SURE and all(each.link in (Link.SAME, Link.SOURCE) for each in past)


def _only_looks_up(run: Run, loop: Loop) -> bool:
    models = [forward.model for forward in run.events.forwards if forward.place.within(loop)]
    return bool(models) and all(getattr(model, "origin", "").endswith("nn.Embedding") for model in models)


def _is_for_inference(run: Run) -> bool:
    if run.index.is_a_pack_of_nodes:
        return True
    module, root = run.start.module, run.start.root
    cls = run.index.class_of(module, root)
    if cls is None:
        return root is not None and all(callers_turn_grad_off(run.index, module, root))
    return runs_without_grad(run.index, cls)


def most_iterations(loops: list[Loop]) -> int | None:
    """How often something runs in all, where the code says so for each long loop."""
    counts = [loop.count for loop in loops if loop.is_long]
    return None if None in counts else prod(count or 0 for count in counts)


def _sized(run: Run, place: Place, retention: Retention, loops: list[Loop]) -> Retention | Excuse:
    """The level follows how sure the graph is, and how much is likely to pile up."""
    loop, cost = retention.loop, retention.cost
    level: Level = "warning" if cost is Cost.NODES or retention.node.certainty is Certainty.LIKELY else "error"
    around = [outer for outer in place.loops if outer.is_long and outer not in loops]
    is_inside_a_step = any(outer.steps_optimizer or (outer.trains and not loop.trains) for outer in around)
    if cost is Cost.NODES and is_inside_a_step and not loop.steps_optimizer:
        return Excuse("it lasts for one step, and the backward pass has freed the activations")
    if loop.kind is LoopKind.COUNT and any(map(_trains_in_another_mode, around)):
        return Excuse("it lasts for one batch, of a loop that backpropagates when it trains")
    guards, count = place.guards_within(loop), most_iterations(loops)
    is_limited = GuardKind.LIMIT in guards or GuardKind.ABSENT in guards  # A cache may have few keys.
    if is_limited or (cost is Cost.NODES and (GuardKind.PERIODIC in guards or _is_epoch(run, loop))):
        level = "note"
    if loop.kind is LoopKind.CALLS and not place.hook and _is_behind_a_switch(place, loop):
        level = "note"
    is_for_one_step = any(outer.steps_optimizer for outer in around) and _builds_the_graph_of_a_step(run, loop)
    is_for_one_step |= any(outer.trains and outer.feeds_model for outer in around) and _counts_items(loop)
    if is_for_one_step or loop.may_lack_a_model or _only_runs_frozen_models(run, loop):
        level = "note"
    elif count is not None and count <= _FEW and not loop.steps_optimizer:
        level = "note" if count <= _HANDFUL or around or cost is Cost.NODES else at_most(level, "warning")
    is_endless = any(each.is_unwritten or each.trains or each.over is None for each in loops if each.is_long)
    return replace(retention, level=level, is_unbounded=is_endless and level != "note")


def _is_behind_a_switch(place: Place, loop: Loop) -> bool:
    """A layer does it only under a setting, as with a cache for decoding, and its callers are out of sight."""
    tested = [node for frame in frames_of(place) for node in ir.walk(tests_around(frame))]
    is_about_the_pass = any(getattr(node, "name", "") in _ABOUT_A_PASS for node in tested)
    return GuardKind.OTHER in place.guards_within(loop) and not is_about_the_pass


def _trains_in_another_mode(loop: Loop) -> bool:
    """It goes over batches, and this run has skipped its `if training: loss.backward()`."""
    calls = map(ir.called_name, ir.walk(loop.start.statement)) if loop.start and not loop.trains else ()
    return loop.over_data and has_backward(filter(None, calls))


def _builds_the_graph_of_a_step(run: Run, loop: Loop) -> bool:
    """Its passes are backpropagated after it, as in a rollout, so it has to keep a graph for each iteration anyway."""
    passes = (forward for forward in run.events.forwards if forward.place.within(loop))
    return not loop.trains and any(node.backwards for forward in passes for node in forward.nodes)


def _counts_items(loop: Loop) -> bool:
    """`for i in range(len(batch)):`."""
    measures = {getattr(node, "name", ir.called_name(node)) for node in ir.walk([loop.header])}
    return ir.called_name(loop.header) == "range" and not measures.isdisjoint(("len", "size", "shape"))


def _only_runs_frozen_models(run: Run, loop: Loop) -> bool:
    """As a perceptual metric is. A part that comes from elsewhere may still record a graph."""
    models = [forward.model for forward in run.events.forwards if forward.place.within(loop)]
    is_frozen = (isinstance(each, Instance) and builds_nothing_to_train(run.index, each.cls) for each in models)
    return bool(models) and not loop.trains and all(is_frozen)


def _if_it_has_a_graph(run: Run, retention: Retention) -> Retention | Excuse:
    origin, node = retention.origin, retention.node
    is_kept = retention.loop.over_data and not node.escapes and not node.returned and origin.cap is Certainty.SURE
    routes = (forward.place.route for forward in run.events.forwards if forward.place.node is origin.place.node)
    if is_kept and origin.place.route in routes and not _may_be_plain_results(run, origin):
        return replace(retention, level="note")
    return Excuse("nothing shows that the value has a graph", retention.ask_callers and is_given(run, origin))


def _may_be_plain_results(run: Run, origin: Node) -> bool:
    """Many methods give numbers, text or arrays. Nothing treats what this one gives as a tensor."""
    if origin.link is not Link.UNKNOWN:
        return False
    calls = (call for call in run.events.outside_calls if call.name.startswith("torch.") or call.name in _ON_TENSORS)
    used = nodes_in(value for call in calls for value in (call.receiver or NONE, *call.arguments.values))
    return origin not in ancestors(used, origin.place.time)


def is_given(run: Run, origin: Node | None) -> bool:
    """Whether the graph starts at a call of one of the root's parameters, which a caller could show to be a model."""
    call = origin.place.node if origin else None
    if not isinstance(call, ir.Call) or not assumes_grad(run):
        return False
    given = run.events.parameters
    return ir.path_of(call.func) in given or run.events.last_value(call.func) in given.values()


def _unless_needed(
    run: Run, place: Place, retention: Retention, holder: Holder | None, attribute: str | None
) -> Retention | Excuse:
    loop, node, origin = retention.loop, retention.node, retention.origin
    is_after_its_step = (loop.trains and not loop.has_inner_work and not node.escapes) or (
        loop.steps_optimizer and not place.hook
    )
    if origin.freed or is_after_its_step:
        return retention
    lowered = replace(retention, level=at_most(retention.level, "warning"))
    if holder is None:
        return lowered
    # The graph is whole, so whoever gets hold of it may yet backpropagate it.
    if isinstance(holder, Frame) and attribute and _has_a_backward_pass_waiting(run, holder, attribute):
        return Excuse("a function that no run reaches backpropagates it")
    named = named_attribute(holder)
    name = attribute or (named[1] if named else holder.attribute)
    is_shared = any(found.is_foreign for found in holder.lineage()) and (name is None or has_unseen_users(run, name))
    if not (node.returned or node.escapes or is_shared):
        is_a_rollout = loop.kind is LoopKind.COUNT and not loop.trains and not is_evaluation(run, origin)
        if is_a_rollout and holder.born and origin.escapes and not run.events.backwards:
            return replace(retention, level="note")  # Unseen code may train on another result of the same pass.
        return lowered if loop.kind is LoopKind.CALLS and not place.hook else retention
    if is_evaluation(run, origin) or (run.start.step is not None and run.start.step.serves):
        return lowered if node.returned else retention
    if node.returned and not is_shared and is_too_long_to_backpropagate(run, loop, not isinstance(holder, (Box, Data))):
        if denoises(run, loop) and fills_in_for_an_evaluator(
            run.index, run.start.module, run.start.root, here_too=True
        ):
            return Excuse("it fills in a base class's method, which is called in a file that turns grad off")
        return replace(retention, level="note")
    if is_shared and run.start.root is None and not run.index.is_called_anywhere(SIGNS_OF_BACKWARD):
        return lowered
    if node.returned or is_shared:
        who = "the caller" if node.returned else "other code that can reach it"
        return Excuse(f"{who} may backpropagate it", retention.ask_callers and loop.over_data)
    if loop.over_data and not run.index.is_called_anywhere(SIGNS_OF_BACKWARD):
        return lowered
    return replace(retention, level="note") if loop.over_data else Excuse("it goes to code that may backpropagate it")


def _has_a_backward_pass_waiting(run: Run, scope: Frame, variable: str) -> bool:
    """For a module's variable, or a class's, which goes by "Class.name"."""
    functions = scope.module.outline.definitions if scope.function is None else []
    unreached = (each.usage for each in functions if each not in run.events.visited and has_backward(each.usage.calls))
    return any(last_name(variable) in steps_of(path) for usage in unreached for path in usage.paths())


def is_too_long_to_backpropagate(run: Run, loop: Loop, may_be_a_loss: bool) -> bool:
    """It does not train, and goes over a data set or a diffusion's timesteps.

    A loop that only moves its elements to the device may be summing a loss over a few crops.
    """
    is_whole_pass = loop.kind is LoopKind.LOADER or denoises(run, loop) or (loop.moves_batches and not may_be_a_loss)
    clears_gradients = any(reset.place.within(loop) for reset in run.events.gradient_resets)
    return is_whole_pass and not (loop.trains or run.events.optimizer_steps or clears_gradients)


def denoises(run: Run, loop: Loop) -> bool:
    """With a library's scheduler, or by hand: over timesteps, it takes one state through the model again and again."""
    carries = (carry for carry in run.events.carries if carry.loop is loop)
    return loop.denoises or (loop.is_long and any(map(_feeds_the_model, carries)) and is_over_timesteps(run, loop))


def _feeds_the_model(carry: Carry) -> bool:
    """In `x = x - step * model(x)` too, where the shortest way from one `x` to the next leaves the model out."""
    passes = (node for node in ancestors([carry.node], carry.began) if node.link in (Link.FORWARD, Link.OUTPUT))
    return carry.through_model or carry.earlier in ancestors(passes, carry.earlier.place.time)


def _is_epoch(run: Run, loop: Loop) -> bool:
    """A loop that backpropagates is over batches, though it evaluates now and then and its step is out of sight."""
    if not loop.has_inner_work or loop.steps_optimizer or loop.kind is LoopKind.LOADER:
        return False
    return not any(backward.place.loops[-1:] == [loop] for backward in run.events.backwards)


def has_unseen_users(run: Run, attribute: str) -> bool:
    """Whether code that was not run uses an attribute of this name on another object."""
    return any(
        scope not in run.events.visited and Site(module, scope) != Site(run.start.module, run.start.root)
        for module, scope in run.index.attribute_users(attribute, run.index.checked)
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


def why_bounded(store: Store) -> Excuse:
    """For a store with no growing loops."""
    release = next((found for found in releases_of(store.container) if found.time > 0), None)
    return Excuse(f"cleared at {where(release)}" if release else "the container has a small fixed length")


def is_bounded(store: Store) -> bool:
    return isinstance(store.container, Box) and store.container.capacity is not None


def blame(run: Run, place: Place, retention: Retention) -> Place | None:
    """The storing line, unless that is in another file or in a helper that serves other values too."""
    frames = frames_of(place, retention.loop.call_depth)
    for index, frame in enumerate(frames):
        call = frame.calls[-1] if frame.calls and index + 1 < len(frames) else None
        serves_others = call and call.callee and len(run.events.visited.get(call.callee, ())) > 1
        if call and serves_others and call.caller.module is run.index.checked and passed_in(call, retention.node):
            continue
        if frame.module is run.index.checked:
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
