"""TML101: a value with a graph goes into something that outlives the step."""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.checks import edits
from torchmemlint.checks.candidates import Candidate, at_most, by_route, finding, is_here, quoted, span_of, step
from torchmemlint.checks.detaching import detach_fix, tensor_parts
from torchmemlint.checks.retention import COSTS, blame, flow_of, is_bounded
from torchmemlint.checks.stores import store_groups, taps_of, worst_graph
from torchmemlint.flow.graph import Certainty, Cost, Node, ancestors, cost_of, origin_of
from torchmemlint.flow.places import LoopKind
from torchmemlint.flow.run import Run
from torchmemlint.flow.values import Box, Const, Instance
from torchmemlint.syntax import ir

ADVICE = "Keep `.detach()` of it, or `.item()` of a single number."


def _outlasts_its_iteration(tap: Node) -> bool:
    """Whether a backward pass needs the container, as opposed to just reading this step's value back from it."""
    long = [iteration for iteration in tap.place.iterations if iteration.loop.is_long]
    return any(not long or long[-1] not in backward.place.iterations for backward in tap.backwards)


def check(run: Run) -> Iterator[Candidate]:
    sums = {
        carry.node
        for carry in run.events.carries
        if not carry.through_model and not carry.through_unknown and carry.loop.is_long and not carry.node.backwards
    }
    for group in store_groups(run, in_hooks=False):
        site, taps = group[0].place.node, taps_of(group)
        is_backpropagated = any(tap.backwards for tap in taps)
        if is_backpropagated:
            yield Candidate(site, graph_is_needed=True)
            if any(_outlasts_its_iteration(tap) for tap in taps):
                continue
        found = worst_graph(run, group)
        if found is None:
            continue
        store, retention = found
        place, level = blame(run, store.place, retention), retention.level
        if place is None or level is None:
            yield Candidate(site, ask_callers=retention.ask_callers and place is not None)
            continue
        if is_bounded(store) and isinstance(store.container, Box):
            is_known = isinstance(store.container.capacity, Const) and retention.cost is not Cost.NODES
            level = at_most(level, "warning" if is_known else "note")
        if sums and not sums.isdisjoint(ancestors([retention.node], retention.origin.place.time)):
            level = "note"  # The sum that it stores is the cause, and is reported itself.
        if isinstance(site, ir.Comprehension) and site.key and retention.loop.kind is LoopKind.UNKNOWN:
            level = "note"  # One entry for each name: more likely parameters or tasks than batches.
        holder = quoted(store.place, store.target) if store.target else "this comprehension"
        value = quoted(store.place, store.source) if store.source else "a value"
        is_sum = isinstance(site, ir.Comprehension) and site.kind == "generator"
        has = "its" if retention.node.certainty >= Certainty.LIKELY else "what may be its"
        fixes = [detach_fix(run, store.place, store.source, taps, store.container, store.target)]
        if is_backpropagated:
            fixes = []
        elif retention.cost is Cost.ACTIVATIONS and not retention.loop.trains:
            fixes.append(edits.under_no_grad(place, retention.loop))
        yield Candidate(
            site,
            finding(
                "TML102" if is_sum else "TML101",
                level,
                place.module,
                span_of(place),
                f"{holder} keeps {value} with {has} autograd graph on every iteration.",
                COSTS[retention.cost],
                ADVICE
                if retention.loop.trains
                else f"Run the loop under `torch.no_grad()`, or {ADVICE[0].lower()}{ADVICE[1:]}",
                flow_of(store.place, retention, f"{holder} keeps it here"),
                fixes,
            ),
            retention.ask_callers,
        )
    yield from _kept_on_attributes(run)


def _kept_on_attributes(run: Run) -> Iterator[Candidate]:
    """One graph at a time is no growth, but it is there while the next one is built."""
    carried = {carry.place.node for carry in run.events.carries}
    writes = (
        write
        for write in run.events.attribute_writes
        if write.tap and isinstance(write.holder, Instance) and not write.place.hook
    )
    for group in by_route(run, writes, lambda write: write.place):
        write = group[-1]
        place, tap = write.place, write.tap
        iteration = next(
            (
                found
                for found in reversed(place.iterations)
                if found.loop.steps_optimizer and found not in write.holder.born
            ),
            None,
        )
        if (
            tap is None
            or iteration is None
            or not is_here(run, place)
            or place.node in carried
            or tap.certainty < Certainty.SURE
        ):
            continue
        is_used = any(other.tap and (other.tap.backwards or other.tap.escapes) for other in group)
        origin = origin_of(tap, iteration.began)
        if origin and not is_used and cost_of(tap, iteration.began) is Cost.ACTIVATIONS:
            yield Candidate(
                place.node,
                finding(
                    "TML101",
                    "note",
                    place.module,
                    place.statement,
                    f"{quoted(place, write.target)} keeps a graph that nothing backpropagates until it is next "
                    "assigned.",
                    "One extra set of activations is there during the next step.",
                    ADVICE,
                    [step(origin.place, "the graph starts here"), step(place, "it is kept here")],
                    [edits.method_fix(place.module, tensor_parts(run, write.source), "detach()")],
                ),
            )
