"""TML201: a hook piles up activations or gradients, or keeps a graph."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from torchmemlint.checks import edits
from torchmemlint.checks.candidates import Candidate, by_route, finding, quoted, span_of, step
from torchmemlint.checks.detaching import tensor_parts
from torchmemlint.checks.retention import growing_loops, is_bounded, releases_of
from torchmemlint.checks.stores import store_groups, taps_of
from torchmemlint.flow.events import Store
from torchmemlint.flow.graph import Certainty
from torchmemlint.flow.places import GuardKind, Loop, LoopKind, Place
from torchmemlint.flow.run import Run
from torchmemlint.flow.values import Data, Device, Holder, Role, Size
from torchmemlint.model.findings import SEVERITY, Fix, Level
from torchmemlint.syntax import ir

_ADVICE = "Reduce it inside the hook, or keep `.detach().cpu()` of it and clear the store; remove the hook when done."


def check(run: Run) -> Iterator[Candidate]:
    noted: set[Holder] = set()
    for group in store_groups(run, in_hooks=True):
        taps = taps_of(group)
        if not any(tap.backwards for tap in taps):
            found = [verdict for store in group for verdict in _judge(run, store)]
            worst = max(found, key=_severity, default=None)
            # Many hooks that feed one store need only one note between them.
            if worst is not None and (_severity(worst) or group[0].container not in noted):
                noted.add(group[0].container)
                yield worst
    writes = (write for write in run.events.attribute_writes if write.place.hook and write.tap)
    for same in by_route(run, writes, lambda write: write.place):
        write = same[-1]
        taps = [other.tap for other in same if other.tap]
        if write.place.iterations and all(
            tap.certainty >= Certainty.LIKELY and not (tap.backwards or tap.escapes or tap.returned) for tap in taps
        ):
            message = f"A hook leaves a tensor with its autograd graph in {quoted(write.place, write.target)}."
            cost = (
                "Where no backward pass follows, as in evaluation, the activations behind it stay until the next call."
            )
            yield from _report(run, write.place, "note", message, cost, write.source, has_graph=True)


def _severity(candidate: Candidate) -> int:
    return SEVERITY[candidate.finding.level] if candidate.finding else 0


def _judge(run: Run, store: Store) -> Iterator[Candidate]:
    place = store.place
    skipped = {GuardKind.ABSENT, GuardKind.LIMIT}
    loops = [loop for loop in growing_loops(store) if loop.is_long and not place.guards_within(loop) & skipped]
    loops = [loop for loop in loops if loop.start is None or loop.start.hook is None]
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
            yield from _report(
                run, place, _level(store, kept.data, loops, has_graph), message, cost, store.source, has_graph
            )
        elif (
            has_graph and store.loops and store.loops[-1].kind is LoopKind.CALLS and kept.tap and not kept.tap.returned
        ):
            message = f"A hook keeps an activation with its autograd graph in {holder}."
            cost = "The graph and the activations behind it stay until the store is cleared."
            yield from _report(run, place, "note", message, cost, store.source, has_graph)


def _level(store: Store, data: Data, loops: list[Loop], has_graph: bool) -> Level:
    trains = any(loop.trains for loop in loops)
    is_seen = any(not loop.is_unwritten for loop in loops)
    if is_bounded(store) or (not is_seen and (releases_of(store.container) or store.container.escaped)):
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
    at = place if place.module is run.project.checked and place.node is not hook.place.node else hook.place
    if at.module is not run.project.checked:
        return
    parts = tensor_parts(run, source) if at is place else []
    fixes: list[Fix | None] = [edits.method_fix(at.module, parts, "detach()") if has_graph else None]
    fixes.append(
        edits.method_fix(at.module, parts, "detach().cpu()" if has_graph else "cpu()")
        if "cpu()" not in at.module.code_of(place.statement)
        else None
    )
    flow = [step(hook.place, "the hook is registered here")]
    flow += [step(place, "it keeps the tensor here")] if place.node is not hook.place.node else []
    found = finding("TML201", level, at.module, span_of(at), message, cost, _ADVICE, flow, fixes)
    if hook.place.module is at.module and isinstance(hook.place.statement, ir.Evaluate):
        # Only a run can show that nothing needs the hook, so this is never the finding's own fix.
        removal = Fix(False, "Do not register the hook", (edits.remove_statement(at.module, hook.place.statement),))
        found = replace(found, alternatives=(*found.alternatives, removal))
    yield Candidate(place.node, found)
