"""TML201: a hook piles up activations or gradients, or keeps a graph."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from torchmemlint.checks.callers import grad_on_the_ways_to
from torchmemlint.checks.candidates import (
    Candidate,
    Dismissed,
    Verdict,
    as_note,
    by_route,
    finding,
    quoted,
    span_of,
    step,
    where,
)
from torchmemlint.checks.retention import (
    growing_loops,
    is_bounded,
    releases_of,
    why_bounded,
)
from torchmemlint.checks.stores import store_groups, taps_of
from torchmemlint.checks.wishes import tensor_parts, wish
from torchmemlint.flow.state.events import (
    Store,
)
from torchmemlint.flow.state.graph import Certainty, Node
from torchmemlint.flow.state.places import GuardKind, Loop, LoopKind, Place
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    Data,
    Device,
    Holder,
    Instance,
    Role,
    Size,
    named_attribute,
)
from torchmemlint.model.findings import SEVERITY, Level
from torchmemlint.syntax import ir

_ADVICE = "Reduce it inside the hook, or keep `.detach().cpu()` of it and clear the store; remove the hook when done."


def check(run: Run) -> Iterator[Verdict]:
    noted: set[Holder] = set()
    for group in store_groups(run, in_hooks=True):
        taps = taps_of(group)
        backward = next((backward for tap in taps for backward in tap.backwards), None)
        worst = max((verdict for store in group for verdict in _judge(run, store)), key=_severity, default=None)
        if backward is not None:
            yield Dismissed("TML201", group[0].place, f"it is backpropagated at {where(backward.place)}")
        elif worst is None:
            reason = "it keeps nothing large" if growing_loops(group[0]) else why_bounded(group[0]).reason
            yield Dismissed("TML201", group[0].place, reason)
        elif _severity(worst) or group[0].container not in noted:
            # Many hooks that feed one store need only one note between them.
            noted.add(group[0].container)
            yield worst
    yield from _left_until_the_next_call(run)


class _Left(NamedTuple):
    """A tensor that a hook puts in the place of the last one."""

    place: Place
    target: ir.Expr | None
    source: ir.Expr | None
    tap: Node


def _left_by_hooks(run: Run) -> Iterator[_Left]:
    """`self.output = output` and `outputs[name] = output`."""
    events = run.events
    yield from (
        _Left(it.place, it.target, it.source, it.tap) for it in events.attribute_writes if it.place.hook and it.tap
    )
    entries = [store for store in events.stores if store.place.hook and store.is_keyed and not store.loops]
    if not entries or any(call.name == "retain_grad" for call in events.outside_calls):
        return
    summed = {carry.place.node for carry in events.carries}
    for store in entries:
        if store.place.node not in summed and not releases_of(store.container):
            yield from (_Left(store.place, store.target, store.source, tap) for tap in taps_of([store]))


def _left_until_the_next_call(run: Run) -> Iterator[Verdict]:
    for same in by_route(run, _left_by_hooks(run), lambda left: left.place):
        place, target, source, _ = same[-1]
        taps = [left.tap for left in same]
        is_unused = not any(tap.backwards or tap.escapes or tap.returned for tap in taps)
        has_graph = all(tap.certainty >= Certainty.LIKELY for tap in taps)
        if target and place.iterations and is_unused and has_graph and not _is_set_up_without_grad(run, place):
            message = f"A hook leaves a tensor with its autograd graph in {quoted(place, target)}."
            cost = (
                "Where no backward pass follows, as in evaluation, the activations behind it stay until the next call."
            )
            yield from _report(run, place, "note", message, cost, source, has_graph=True)


def _is_set_up_without_grad(run: Run, place: Place) -> bool:
    """No loop is in sight, and a way to the function that registers the hook turns grad off, as decoding does."""
    root = run.start.root
    if root is None or not all(loop.is_unwritten for loop in place.loops):
        return False
    while root.parent is not None and not root.parent.is_class:
        root = root.parent
    return False in grad_on_the_ways_to(run.index, run.start.module, root)


def _severity(candidate: Candidate) -> int:
    return SEVERITY[candidate.finding.level]


def _lasts_one_forward_pass(run: Run, store: Store, loops: list[Loop]) -> bool:
    """It is made anew for each input, which gets several backward passes, as for the maps of its likeliest classes."""
    is_renewed = bool(store.container.born or releases_of(store.container)) and all(loop.start for loop in loops)
    return is_renewed and not any(forward.place.within(loop) for forward in run.events.forwards for loop in loops)


def _judge(run: Run, store: Store) -> Iterator[Candidate]:
    place = store.place
    skipped = {GuardKind.ABSENT, GuardKind.LIMIT}
    loops = [loop for loop in growing_loops(store) if loop.is_long and not place.guards_within(loop) & skipped]
    loops = [loop for loop in loops if loop.start is None or loop.start.hook is None]
    if _lasts_one_forward_pass(run, store, loops):
        loops = []
    holder = quoted(place, store.target) if store.target else "a container"
    for kept in store.kept:
        if kept.data.forward is None:
            continue
        has_graph = kept.tap is not None and kept.tap.certainty >= Certainty.LIKELY
        is_whole = kept.data.forward is not None and (kept.data.size is Size.BATCH or kept.data.shares is not None)
        what = (
            "gradient"
            if kept.data.role is Role.GRADIENT or (place.hook and place.hook.kind in ("backward", "tensor"))
            else "activation"
        )
        if loops and (has_graph or is_whole):
            graph = " with its autograd graph" if has_graph else ""
            message = (
                f"A hook adds {'a' if what == 'gradient' else 'an'} {what}{graph} to {holder} on every call, and "
                "nothing clears it."
            )
            cost = "Memory grows on every forward or backward pass for as long as the hook is registered."
            reports = _report(
                run, place, _level(store, kept.data, loops, has_graph), message, cost, store.source, has_graph
            )
            yield from map(_left_to_callers, reports) if _is_the_callers(run, store, loops) else reports
        elif (
            has_graph and store.loops and store.loops[-1].kind is LoopKind.CALLS and kept.tap and not kept.tap.returned
        ):
            message = f"A hook keeps an activation with its autograd graph in {holder}."
            cost = "The graph and the activations behind it stay until the store is cleared."
            yield from _report(run, place, "note", message, cost, store.source, has_graph)


def _is_the_callers(run: Run, store: Store, loops: list[Loop]) -> bool:
    """The function only registers the hook, and is given the store by a caller that may well empty it."""
    given = run.events.parameters.values()
    return all(loop.is_unwritten for loop in loops) and any(
        holder in given and not holder.is_module for holder in store.container.lineage()
    )


def _left_to_callers(candidate: Candidate) -> Candidate:
    return replace(as_note(candidate), ask_callers=True)


def _is_replaced(store: Store, owner: Instance, name: str) -> bool:
    """Another method empties the attribute, or puts something made from it in its place, as `torch.cat` of it."""
    writers = (method for _, method in owner.cls.writers(name, in_setup=False) if method is not store.place.function)
    return bool(owner.cls.clearers(name)) or any(f"{each.receiver}.{name}" in each.usage.reads for each in writers)


def _level(store: Store, data: Data, loops: list[Loop], has_graph: bool) -> Level:
    trains = any(loop.trains for loop in loops)
    is_seen = any(not loop.is_unwritten for loop in loops)
    named = named_attribute(store.container)
    may_be_cleared = releases_of(store.container) or store.container.escaped or (named and _is_replaced(store, *named))
    if is_bounded(store) or (not is_seen and may_be_cleared):
        return "note"
    hook = store.place.hook
    if not is_seen and hook is not None:
        is_lasting = hook.kind != "tensor" or (isinstance(hook.target, Data) and hook.target.role is Role.PARAMETER)
        is_direct = sum(call.caller.hook is hook for call in store.place.calls) <= 2
        return "warning" if is_lasting and is_direct and (has_graph or data.device is not Device.HOST) else "note"
    if has_graph:
        return "error" if data.size is Size.BATCH or data.shares or not trains else "warning"
    if data.device is Device.HOST:
        return "warning" if trains else "note"
    return "error" if trains else "warning"


def _report(
    run: Run, place: Place, level: Level, message: str, cost: str, source: ir.Expr | None, has_graph: bool
) -> Iterator[Candidate]:
    hook = place.hook
    if hook is None:
        return
    at = place if place.module is run.index.checked and place.node is not hook.place.node else hook.place
    if at.module is not run.index.checked:
        return
    parts = tensor_parts(run, source) if at is place else []
    is_on_host = any(ir.called_name(node) == "cpu" for node in ir.walk(place.statement))
    edits = [
        wish("detach_unsure", *parts) if has_graph else None,
        None if is_on_host else wish("detach_cpu" if has_graph else "cpu", *parts),
    ]
    if hook.place.module is at.module and isinstance(hook.place.statement, ir.Evaluate):
        edits.append(wish("remove_hook", hook.place.statement))
    flow = [step(hook.place, "the hook is registered here")]
    flow += [step(place, "it keeps the tensor here")] if place.node is not hook.place.node else []
    found = finding("TML201", level, at.module, span_of(at), message, cost, _ADVICE, flow)
    # Only a caller shows whether a tensor that was handed in is a weight, whose hook fires on every step.
    is_on_given = hook.kind == "tensor" and any(hook.target is given for given in run.events.parameters.values())
    yield Candidate(place.node, found, edits, ask_callers=is_on_given and level == "note")
