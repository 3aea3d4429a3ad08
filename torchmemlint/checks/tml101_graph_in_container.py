"""TML101: a value with a graph goes into something that outlives the step."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from torchmemlint.checks import wishes
from torchmemlint.checks.candidates import (
    Candidate,
    Dismissed,
    Verdict,
    at_most,
    by_route,
    finding,
    is_here,
    quoted,
    span_of,
    step,
    where,
)
from torchmemlint.checks.retention import (
    Excuse,
    Retention,
    blame,
    cost_sentence,
    flow_of,
    is_bounded,
)
from torchmemlint.checks.stores import (
    belongs_to_a_library,
    holder_name,
    is_from_a_model,
    store_groups,
    taps_of,
    worst_graph,
)
from torchmemlint.checks.wishes import tensor_parts, wish
from torchmemlint.flow.state.events import (
    Store,
)
from torchmemlint.flow.state.graph import Certainty, Cost, Node, ancestors, cost_of, origin_of
from torchmemlint.flow.state.places import LoopKind, Place
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    Box,
    Const,
    Data,
    Instance,
    Size,
)
from torchmemlint.index.classes import SETUP_METHODS
from torchmemlint.model.findings import Level
from torchmemlint.syntax import ir

ADVICE = "Keep `.detach()` of it, or `.item()` of a single number."


def _outlasts_its_iteration(tap: Node) -> bool:
    """Whether a backward pass needs the container, as opposed to just reading this step's value back from it."""
    long = [iteration for iteration in tap.place.iterations if iteration.loop.is_long]
    return any(not long or long[-1] not in backward.place.iterations for backward in tap.backwards)


def check(run: Run) -> Iterator[Verdict]:
    for group in filter(is_from_a_model, store_groups(run, in_hooks=False)):
        taps = taps_of(group)
        backward = next((backward for tap in taps for backward in tap.backwards), None)
        if backward is not None:
            reason = f"it is backpropagated at {where(backward.place)}"
            yield Dismissed("TML101", group[0].place, reason, graph_is_needed=True)
            if any(map(_outlasts_its_iteration, taps)):
                continue
        found = worst_graph(run, group)
        if isinstance(found, Excuse):
            yield Dismissed("TML101", group[0].place, found.reason, found.ask_callers)
        elif (place := blame(run, found[0].place, found[1])) is not None:
            yield _report(run, place, *found, [] if backward else taps)
    yield from _kept_on_attributes(run)
    yield from _kept_by_a_layer(run)


def _level(run: Run, store: Store, retention: Retention) -> Level:
    site, level = store.place.node, retention.level
    sums = {
        carry.node
        for carry in run.events.carries
        if not (carry.through_model or carry.through_unknown or carry.node.backwards)
        if carry.loop.is_long and carry.loop.runs_model
    }
    if sums and not sums.isdisjoint(ancestors([retention.node], retention.origin.place.time)):
        return "note"  # The sum that it stores is the cause, and is reported itself.
    if belongs_to_a_library(store):
        return "note"  # Its `append` may copy the number, as that of Lightning's running loss does.
    if isinstance(site, ir.Comprehension) and site.key and retention.loop.kind is LoopKind.UNKNOWN:
        return "note"  # One entry for each name: more likely parameters or tasks than batches.
    if is_bounded(store) and isinstance(store.container, Box):
        is_known = isinstance(store.container.capacity, Const) and retention.cost is not Cost.NODES
        return at_most(level, "warning" if is_known else "note")
    is_guessed = any(isinstance(holder, Instance) and holder.is_guessed for holder in store.container.lineage())
    return at_most(level, "warning") if is_guessed else level


def _is_summed(store: Place) -> bool:
    """`sum(loss(x) for x in loader)`."""
    is_lazy = getattr(store.node, "kind", "") == "generator"
    calls = (node for node in ir.walk(store.statement) if is_lazy and ir.is_inside(store.node, node))
    return "sum" in map(ir.called_name, (store.node, *calls))


def _report(run: Run, place: Place, store: Store, retention: Retention, taps: list[Node]) -> Candidate:
    """No edit is offered without `taps`."""
    site = store.place.node
    holder = holder_name(store)
    value = quoted(store.place, store.source) if store.source else "a value"
    has = "its" if retention.node.certainty >= Certainty.LIKELY else "what may be its"
    is_inference = retention.cost is Cost.ACTIVATIONS and not retention.loop.trains
    retention = replace(retention, is_unbounded=False) if is_bounded(store) else retention
    found = finding(
        "TML102" if _is_summed(store.place) else "TML101",
        _level(run, store, retention),
        place.module,
        span_of(place),
        f"{holder} keeps {value} with {has} autograd graph on every iteration.",
        cost_sentence(retention),
        ADVICE if retention.loop.trains else f"Run the loop under `torch.no_grad()`, or k{ADVICE[1:]}",
        flow_of(store.place, retention, f"{holder} keeps it here"),
    )
    edits = (
        [
            wishes.detach(run, store.place, store.source, taps),
            wishes.no_grad(place, retention.loop) if is_inference else None,
        ]
        if taps
        else []
    )
    return Candidate(site, found, edits, retention.ask_callers)


def _kept_on_attributes(run: Run) -> Iterator[Verdict]:
    """One graph at a time is no growth, but it is there while the next one is built."""
    carried = {carry.place.node for carry in run.events.carries}
    writes = (
        write
        for write in run.events.attribute_writes
        if write.tap and isinstance(write.holder, Instance) and not write.place.hook and write.place.node not in carried
    )
    for group in by_route(run, writes, lambda write: write.place):
        write = group[-1]
        place, tap = write.place, write.tap
        steps = [each for each in place.iterations if each.loop.steps_optimizer and each not in write.holder.born]
        if tap is None or not steps or not is_here(run, place) or tap.certainty < Certainty.SURE:
            continue
        origin = origin_of(tap, steps[-1].began)
        if any(other.tap and (other.tap.backwards or other.tap.escapes) for other in group):
            yield Dismissed("TML101", place, "a backward pass, or unseen code, uses it")
        elif origin and cost_of(tap, steps[-1].began) is Cost.ACTIVATIONS:
            found = finding(
                "TML101",
                "note",
                place.module,
                place.statement,
                f"{quoted(place, write.target)} keeps a graph that nothing backpropagates until it is next assigned.",
                "One extra set of activations is there during the next step.",
                ADVICE,
                [step(origin.place, "the graph starts here"), step(place, "it is kept here")],
            )
            yield Candidate(place.node, found, [wish("detach_unsure", *tensor_parts(run, write.source))])


def _kept_by_a_layer(run: Run) -> Iterator[Verdict]:
    """`self.weights = scores.softmax(-1)` in a forward pass, where a local variable would do."""
    for write in run.events.attribute_writes:
        place, layer, value = write.place, write.holder, write.value
        if not place.inside_model or place.hook or not is_here(run, place):
            continue
        if not (isinstance(layer, Instance) and layer.is_module and isinstance(value, Data)):
            continue
        is_activation = value.node and value.node.certainty and value.size is Size.BATCH
        if is_activation and _could_be_a_local(run, layer, write.target.name, place):
            found = finding(
                "TML101",
                "note",
                place.module,
                place.statement,
                f"{quoted(place, write.target)} keeps an activation past the forward pass, and no other code reads it.",
                "Every such layer holds its own until its next call, also with grad off, where it would go at once.",
                "Use a local variable.",
            )
            yield Candidate(place.node, found)
            return


def _could_be_a_local(run: Run, layer: Instance, name: str, place: Place) -> bool:
    """Only the method that sets the attribute reads it, and never what an earlier call left there."""
    method = place.function
    if method is None or any(
        user is not method and user.name not in SETUP_METHODS for _, user in layer.cls.users(name)
    ):
        return False
    path = f"{method.receiver}.{name}"
    attributes = (node for node in ir.walk(place.module.body(method)) if isinstance(node, ir.Attribute))
    mentions = (node for node in attributes if ir.dotted(node) == path)
    value = getattr(place.statement, "value", None) or place.statement
    is_set_first = not any(node.start < place.statement.start or ir.is_inside(node, value) for node in mentions)
    return is_set_first and not any(run.index.attribute_users(name, place.module))
