"""TML103: recurrent state is carried across steps with its graph."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from torchmemlint.checks import wishes
from torchmemlint.checks.candidates import (
    Candidate,
    Dismissed,
    Verdict,
    assumes_grad,
    by_route,
    finding,
    is_here,
    quoted,
    span_of,
)
from torchmemlint.checks.carries import attribute_of, carry_groups, is_reset
from torchmemlint.checks.retention import (
    Excuse,
    Retention,
    blame,
    flow_of,
    judge,
)
from torchmemlint.checks.scale import acts_on_one_observation, file_calls, looks_large, program_looks_large
from torchmemlint.checks.wishes import wish
from torchmemlint.edits.wish import Wish
from torchmemlint.flow.state.events import (
    Carry,
)
from torchmemlint.flow.state.graph import Certainty, Cost, ancestors, origin_of
from torchmemlint.flow.state.places import LoopKind, Place
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    Box,
    Data,
    Plain,
    nodes_in,
    options_of,
)
from torchmemlint.model.findings import Level


def _lasts_one_episode(run: Run, carry: Carry) -> bool:
    resets = run.events.resets.get((carry.holder, carry.key), [])
    around = carry.place.loops[: carry.place.loops.index(carry.loop)]
    is_small = acts_on_one_observation(run, carry.loop) and not file_calls(run, ("Conv2d", "Conv3d"))
    return is_small and any(each.within(loop) for each in resets for loop in around)


def _lasts_one_sample(run: Run, carry: Carry) -> bool:
    """`for visit in patient:` inside `for patient in patients:`, which starts the state afresh, with no large model."""
    sequence, resets = carry.loop.over, run.events.resets.get((carry.holder, carry.key), [])
    if carry.loop.kind is not LoopKind.UNKNOWN or sequence is None:
        return False
    samples = (loop for loop in sequence.varies if loop.kind in (LoopKind.UNKNOWN, LoopKind.LOADER))
    is_afresh = any(each.within(loop) for loop in samples for each in resets)
    return is_afresh and not (looks_large(run) or program_looks_large(run))


def _retention(run: Run, carry: Carry) -> Retention | Excuse:
    if is_reset(run, carry):
        return Excuse("it is detached or reset while the loop runs")
    later = [backward for backward in carry.earlier.backwards if backward.place.time > carry.began]
    if not later and not carry.node.backwards:
        if _lasts_one_episode(run, carry):
            return Excuse("it is the state for one observation, and each episode starts it afresh")
        return judge(run, carry.place, carry.node, [carry.loop], carry.holder, attribute_of(carry))
    each_step = [backward for backward in later if backward.place.within(carry.loop)]
    origin = origin_of(carry.node, carry.began)
    if not each_step or origin is None or not carry.loop.is_long or carry.node.certainty < Certainty.LIKELY:
        return Excuse("one backward pass goes through the whole sequence")
    # Without retain_graph the second step would raise, so code that runs must cut the graph somewhere unseen.
    level: Level = "error" if any(backward.retains for backward in each_step) else "note"
    cuts = (call for call in run.events.outside_calls if call.name in ("detach", "detach_"))
    if level == "note" and any(call.place.within(carry.loop) for call in cuts):
        return Excuse("a second step would raise, so one of the loop's `detach` calls must reach it")
    return Retention(level, Cost.ACTIVATIONS, carry.loop, origin, carry.node, ask_callers=False)


def check(run: Run) -> Iterator[Verdict]:
    for group in carry_groups(run, through_model=True):
        for carry in reversed(group):
            retention = _retention(run, carry)
            if isinstance(retention, Excuse):
                yield Dismissed("TML103", carry.place, retention.reason, retention.ask_callers)
            elif (place := blame(run, carry.place, retention)) is not None:
                if _lasts_one_sample(run, carry):
                    retention = replace(retention, level="note", is_unbounded=False)
                yield _report(run, place, carry, retention)
                break
    yield from _through_a_parameter(run)


def _through_a_parameter(run: Run) -> Iterator[Verdict]:
    """`x = step(net, x)`, where only a caller can show that `net` is a model."""
    given = [value for value in run.events.parameters.values() if isinstance(value, Data) and not value.is_module]
    calls = [call for call in run.events.outside_calls if call.name == "__call__" and call.receiver in given]
    unknown = (carry for carry in run.events.carries if carry.through_unknown and carry.loop.is_long) if calls else ()
    for *_, carry in by_route(run, unknown, lambda carry: carry.place):
        results = nodes_in(call.result for call in calls if call.place.within(carry.loop))
        if is_here(run, carry.place) and not set(results).isdisjoint(ancestors([carry.node], carry.began)):
            yield Dismissed(
                "TML103", carry.place, "nothing shows that what it goes through is a model", assumes_grad(run)
            )


def _report(run: Run, place: Place, carry: Carry, retention: Retention) -> Candidate:
    state = quoted(carry.place, carry.target)
    trains = bool(carry.earlier.backwards) or carry.loop.trains
    found = finding(
        "TML103",
        retention.level,
        place.module,
        span_of(place),
        f"{state} goes back into the model with its graph, so one graph spans all iterations.",
        "The activations of every iteration so far stay, so memory "
        f"grows{' until it runs out' * retention.is_unbounded}.",
        f"Detach {state} between steps." if trains else "Run the loop under `torch.no_grad()`.",
        flow_of(carry.place, retention, f"{state} carries it to the next iteration"),
    )
    edits = [None if trains else wishes.no_grad(place, carry.loop), _cut(carry) if place is carry.place else None]
    return Candidate(carry.place.node, found, edits, retention.ask_callers)


def _cut(carry: Carry) -> Wish | None:
    """The state may be one tensor or a tuple of them."""
    values = options_of(carry.holder.fields.get(carry.key) or Plain())
    is_tuple = any(
        isinstance(each, Box) or (isinstance(each, Data) and each.origin.endswith("LSTM")) for each in values
    )
    is_tensor = any(
        isinstance(each, Data) and (each.is_tensor or each.origin.endswith(("GRU", "RNN"))) for each in values
    )
    return wish("cut_state", carry.target, name="tuple" if is_tuple else "tensor" if is_tensor else "")
