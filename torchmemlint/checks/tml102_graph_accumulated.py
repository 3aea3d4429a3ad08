"""TML102: a sum or a moving average chains the graphs of many steps. A tensor used as a list is TML101."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from torchmemlint.checks import wishes
from torchmemlint.checks.candidates import (
    Candidate,
    Dismissed,
    Verdict,
    at_most,
    finding,
    is_here,
    quoted,
    span_of,
    where,
)
from torchmemlint.checks.carries import attribute_of, carry_groups, is_begun_by_an_inner_loop, is_reset
from torchmemlint.checks.retention import (
    Excuse,
    Retention,
    blame,
    cost_sentence,
    denoises,
    flow_of,
    judge,
)
from torchmemlint.checks.running_state import averages_of_weights, sums_of_arguments
from torchmemlint.checks.scale import looks_small
from torchmemlint.flow.semantics.operations import GRAD_OFF
from torchmemlint.flow.semantics.slots import STORAGE
from torchmemlint.flow.state.events import (
    Carry,
)
from torchmemlint.flow.state.graph import Certainty, Cost, Node
from torchmemlint.flow.state.places import LoopKind, Place
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    FALSE,
    Data,
    Instance,
    contents,
    nodes_in,
    truth,
)
from torchmemlint.model.findings import SEVERITY
from torchmemlint.syntax import ir

_ADVICE = "Update it from `.detach()` of the value, or from `.item()` of a single number."


def _is_used_by_backward(carry: Carry) -> bool:
    """One that feeds each step's own loss through a retained graph still chains every step to the last."""
    return any(not (backward.retains and backward.place.within(carry.loop)) for backward in carry.node.backwards)


def check(run: Run) -> Iterator[Verdict]:
    noted: set[object] = {each.loop for each in run.events.carries if each.through_model and not each.through_unknown}
    for group in carry_groups(run, through_model=False):
        first = group[0].place
        backward = next((backward for carry in group for backward in carry.node.backwards), None)
        if backward is not None:
            yield Dismissed("TML102", first, f"it is backpropagated at {where(backward.place)}", graph_is_needed=True)
            yield from _summed_over_batches(run, group[-1], noted)
            if any(_is_used_by_backward(carry) or is_reset(run, carry) for carry in group):
                continue
        judged = [(carry, _judge(run, carry)) for carry in group]
        kept = [(carry, found) for carry, found in judged if isinstance(found, Retention)]
        if not kept:
            excuse = max(
                (found for _, found in judged if isinstance(found, Excuse)), key=lambda found: found.ask_callers
            )
            yield Dismissed("TML102", first, excuse.reason, excuse.ask_callers)
            continue
        carry, retention = max(kept, key=lambda pair: (SEVERITY[pair[1].level], pair[1].cost))
        # One `no_grad` cures all that a sampler carries.
        chain = carry.loop if denoises(run, carry.loop) else (carry.holder, carry.key)
        if retention.level == "note" and chain in noted:
            yield Dismissed("TML102", first, "another update in this chain is reported")
        elif (place := blame(run, carry.place, retention)) is not None:
            noted.add(chain)
            yield _report(run, place, carry, retention, [other.node for other in group])
    yield from sums_of_arguments(run)
    yield from averages_of_weights(run)


def _summed_over_batches(run: Run, carry: Carry, noted: set[object]) -> Iterator[Verdict]:
    """A backward pass for each batch would give the same gradients, with one graph at a time."""
    loop, place = carry.loop, carry.place
    is_added = getattr(place.statement, "operator", getattr(carry.source, "operator", "")) == "Add"
    is_a_sum = (
        is_added
        and carry.node.certainty >= Certainty.LIKELY
        and place.loops[-1:] == [loop]
        and not carry.through_unknown
    )
    if not (is_a_sum and loop.kind is LoopKind.LOADER and is_here(run, place)) or loop in noted:
        return
    passes = [node for each in run.events.forwards if each.place.within(loop) for node in each.nodes]
    backwards = [each for node in passes for each in node.backwards]
    is_each_time = any(each.place.within(loop) and not each.place.guards_within(loop) for each in backwards)
    is_the_loss = any(each.accumulates for each in carry.node.backwards) and any(
        node.certainty >= Certainty.LIKELY for node in passes
    )
    if is_the_loss and not is_each_time and not looks_small(run):
        noted.add(loop)
        found = finding(
            "TML102",
            "note",
            place.module,
            span_of(place),
            f"{quoted(place, carry.target)} adds up several batches before one backward pass.",
            "The activations of all those batches are there at once.",
            "If the loss is a plain sum of them, call `backward()` on each batch's part. The gradients add up.",
        )
        yield Candidate(place.node, found)


def _judge(run: Run, carry: Carry) -> Retention | Excuse:
    if is_begun_by_an_inner_loop(carry):
        return Excuse("an inner loop's first iteration starts it afresh")
    loop, is_cut = carry.loop, is_reset(run, carry)
    if is_cut and loop.is_unwritten and not loop.trains:
        return Excuse("another method resets it")
    # State that nothing ever resets cannot be meant for a backward pass, whoever reads it.
    is_endless = loop.kind is LoopKind.CALLS and not is_cut
    found = judge(run, carry.place, carry.node, [loop], carry.holder, attribute_of(carry), is_endless)
    if isinstance(found, Retention) and _is_a_cache_for_decoding(run, carry):
        if run.index.is_called_anywhere(GRAD_OFF):
            return Excuse("it is a cache for decoding, in a project that turns grad off")
        return replace(found, level="note")
    is_guessed = any(isinstance(holder, Instance) and holder.is_guessed for holder in carry.holder.lineage())
    if isinstance(found, Retention) and (is_cut or is_guessed):
        is_slight = is_cut and found.cost is Cost.NODES
        return replace(
            found,
            level="note" if is_slight else at_most(found.level, "warning"),
            is_unbounded=found.is_unbounded and not is_cut,
        )
    return found


def _is_a_cache_for_decoding(run: Run, carry: Carry) -> bool:
    """A layer adds its input to a sequence and hands on all of that. A second backward pass would raise."""
    if carry.loop.kind is not LoopKind.CALLS:
        return False
    if any(carry.holder in (data, data.shares) for data in contents(run.events.result)) and _writes_a_part(carry):
        return True
    joins = (call for call in run.events.outside_calls if call.name.startswith(("torch.cat", "torch.concat")))
    along_time = (call.result for call in joins if truth(call.arguments.get(1, "dim") or FALSE) is not False)
    used = (node for node in nodes_in(along_time) if node.returned)
    return any(carry.earlier in node.parents for node in used)


def _writes_a_part(carry: Carry) -> bool:
    """Of a buffer, which then serves as a list."""
    site = carry.place.node
    is_item = isinstance(site, ir.Subscript) and isinstance(carry.place.statement, ir.Assign)
    return carry.key == STORAGE and (is_item or ir.called_name(site) in ("copy_", "index_copy_"))


def _report(run: Run, place: Place, carry: Carry, retention: Retention, nodes: list[Node]) -> Candidate:
    site = carry.place.node
    holder = quoted(carry.place, _written_name(carry))
    helper = carry.place.function if place is not carry.place else None
    subject = f"In `{helper.name}`, {holder}" if helper else holder
    is_inference = retention.cost is Cost.ACTIVATIONS and not retention.loop.trains and retention.loop.start
    found = finding(
        "TML101" if _writes_a_part(carry) else "TML102",
        retention.level,
        place.module,
        span_of(place),
        f"{subject} is updated from a value with an autograd graph, so it chains the graphs of all iterations.",
        cost_sentence(retention),
        f"Run the loop under `torch.no_grad()`, or u{_ADVICE[1:]}" if is_inference else _ADVICE,
        flow_of(carry.place, retention, f"{holder} takes in the graph here"),
    )
    edits = [
        wishes.detach(run, carry.place, carry.source, nodes),
        wishes.no_grad(place, retention.loop) if is_inference else None,
    ]
    return Candidate(site, found, edits, retention.ask_callers)


def _written_name(carry: Carry) -> ir.Expr:
    """`self.mean` for `self.mean.mul_(a).add_(b)`."""
    target = carry.target
    while isinstance(target, ir.Call) and isinstance(target.func, ir.Attribute):
        target = target.func.value
    return (
        target.value
        if isinstance(carry.holder, Data) and carry.key == STORAGE and isinstance(target, ir.Subscript)
        else target
    )
