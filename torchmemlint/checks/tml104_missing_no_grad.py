"""TML104: evaluation or generation records a graph that nothing backpropagates."""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.checks import edits
from torchmemlint.checks.candidates import (
    Candidate,
    assumes_grad,
    by_route,
    calls_towards,
    finding,
    frames_of,
    quoted,
    step,
)
from torchmemlint.flow.entries import is_named_for_inference
from torchmemlint.flow.events import Forward
from torchmemlint.flow.graph import Certainty, Node, ancestors
from torchmemlint.flow.places import Loop, LoopKind, Place
from torchmemlint.flow.reach import class_of
from torchmemlint.flow.run import Run
from torchmemlint.model.findings import Level


def _is_kept(run: Run, group: list[Forward], nodes: list[Node]) -> bool:
    """Then TML101, TML102 or TML103 has the more telling report."""
    around = {loop for forward in group for loop in forward.place.loops}
    kept = [
        kept.tap
        for store in run.events.stores
        if any(loop.is_long and loop in around for loop in store.loops)
        for kept in store.kept
        if kept.tap
    ]
    kept += [carry.node for carry in run.events.carries if not carry.through_unknown and carry.loop in around]
    past = ancestors((node for node in kept if node.certainty >= Certainty.LIKELY), since=nodes[0].place.time)
    return not set(nodes).isdisjoint(past)


def _level(run: Run, forward: Forward, nodes: list[Node], loop: Loop | None) -> Level | None:
    returned, escapes = any(node.returned for node in nodes), any(node.escapes for node in nodes)
    is_sure = forward.is_direct and any(node.certainty >= Certainty.LIKELY for node in nodes)
    if (
        not forward.evaluating
        and run.root is not None
        and is_named_for_inference(run.root)
        and not run.events.backwards
    ):
        is_plain_loop = loop is not None and loop.kind is LoopKind.LOADER and is_sure and not (returned or escapes)
        return "warning" if is_plain_loop else "note" if is_sure else None
    if not forward.is_direct and (loop is None or not loop.over_data):
        return None
    if loop is None:
        return "note" if forward.evaluating and is_sure and not returned and not escapes else None
    if forward.evaluating:
        return "warning" if is_sure and not returned else "note"
    if returned or escapes or not is_sure or (run.events.backwards and not loop.over_data):
        return None
    return "warning" if loop.kind is LoopKind.LOADER or (loop.over_data and run.root is None) else "note"


def _is_method_of_model(run: Run, place: Place) -> bool:
    cls = class_of(run.project, place.module, place.function)
    return cls is not None and cls.is_module


def _is_backpropagated(run: Run, forward: Forward, nodes: list[Node]) -> bool:
    """By a later backward pass, or by one inside the call itself."""
    route = forward.place.route
    return any(node.backwards for node in nodes) or any(
        backward.place.route[: len(route)] == route for backward in run.events.backwards
    )


def check(run: Run) -> Iterator[Candidate]:
    reported: set[object] = set()
    recording = (forward for forward in run.events.forwards if forward.grad and not forward.place.hook)
    for group in by_route(run, recording, lambda forward: forward.place):
        forward = group[-1]
        nodes = [node for other in group for node in other.nodes]
        if not nodes or not nodes[-1].certainty or _is_backpropagated(run, forward, nodes):
            continue
        repeating = (loop for loop in reversed(forward.place.loops) if loop.is_long and not loop.builds_model)
        loop = next((loop for loop in repeating if loop.kind is not LoopKind.CALLS), None)
        if loop is not None and any(backward.place.within(loop) for backward in run.events.backwards):
            loop = None  # Grad cannot be turned off for all of it, so the forward pass stands alone.
        level = _level(run, forward, nodes, loop)
        if level is None or _is_kept(run, group, nodes):
            continue
        # The place to turn grad off is the function that has the loop, so that has to be in this file.
        depth = loop.call_depth if loop is not None else len(forward.place.calls)
        frames = frames_of(forward.place, depth)
        outside_model = (frame for frame in frames if not _is_method_of_model(run, frame))
        place = next((frame for frame in outside_model if frame.module is run.project.checked), frames[-1])
        group_key: object = loop.start.node if loop is not None and loop.start else forward.place.function
        group_key = run.root if level == "note" and run.root and is_named_for_inference(run.root) else group_key
        if frames[-1].module is not run.project.checked or (group_key, level) in reported:
            continue
        reported.add((group_key, level))
        verb = "records" if forward.is_direct else "may record"
        evaluations = [
            found
            for found, model in run.events.evaluations
            if forward.evaluating and found.time < forward.place.time and model in forward.model.lineage()
        ][-1:]
        yield Candidate(
            forward.place.node,
            finding(
                "TML104",
                level,
                place.module,
                place.node,
                f"{quoted(place, place.node)} {verb} an autograd graph that nothing backpropagates.",
                "Every layer's activations are saved for as long as the result lives, which multiplies the peak.",
                "Run it under `torch.no_grad()` or `torch.inference_mode()`; `.eval()` does not turn grad off.",
                [
                    *(step(found, "the model is put in evaluation mode here") for found in evaluations),
                    *calls_towards(forward.place, depth),
                    step(forward.place, "the graph starts here"),
                ],
                [edits.under_no_grad(place, loop)],
            ),
            ask_callers=assumes_grad(run),
            asks_only_for_grad=level == "warning",
        )
