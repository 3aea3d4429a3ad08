"""TML105: a needless `retain_graph=True`, or `backward(create_graph=True)`."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

from torchmemlint.checks.candidates import (
    Candidate,
    Dismissed,
    Verdict,
    by_route,
    finding,
    is_here,
)
from torchmemlint.checks.wishes import wish
from torchmemlint.flow.state.graph import Backward, Certainty, Link, Node, ancestors
from torchmemlint.flow.state.places import Place
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import nodes_in
from torchmemlint.syntax import ir

_OPTIONS = ("parse_args", "parse_known_args")


def check(run: Run) -> Iterator[Verdict]:
    reused = _reused(run)
    for group in by_route(run, run.events.backwards, lambda backward: backward.place):
        backward = next((each for each in reversed(group) if each.roots), group[-1])
        place = backward.place
        if not is_here(run, place) or not isinstance(place.node, ir.Call):
            continue
        if not backward.accumulates:
            yield from _needless_second_order(run, group)
        elif backward.create_argument is not None:
            yield Candidate(
                place.node,
                finding(
                    "TML105",
                    "note" if _is_cleared_for_the_real_pass(run, backward) else "warning",
                    place.module,
                    place.node,
                    "`backward(create_graph=True)` ties each parameter to a gradient whose graph holds that parameter.",
                    "The cycle keeps the step's activations until `.grad` is set to None; the garbage "
                    "collector cannot break it.",
                    "Take the gradients with `torch.autograd.grad(..., create_graph=True)`.",
                ),
            )
        elif backward.retain_argument is not None and reused.get(place.node, Certainty.NONE) >= Certainty.LIKELY:
            yield Dismissed("TML105", place, "a later backward pass uses the graph")
        elif backward.retain_argument is not None and backward.roots:
            yield from _needless_retain(run, backward, place.node, is_in_doubt=place.node in reused)


def _needless_second_order(run: Run, group: list[Backward]) -> Iterator[Verdict]:
    """`autograd.grad(..., create_graph=True)`, as for forces or saliency, whose result is only read."""
    backward = group[-1]
    place, flag = backward.place, backward.create_argument
    if flag is None or not isinstance(flag.value, ir.Literal) or place.inside_model:
        return
    gradients = {node for node in run.heap.nodes if node.place.node is place.node}
    written = [write.value for write in run.events.attribute_writes] + [run.events.result]
    statements = ir.statements_in(place.module.body(place.function))
    entries = (each for each in statements if isinstance(each, ir.Assign) and isinstance(each.targets[0], ir.Subscript))
    written += [value for each in entries for value in run.events.seen.get(each.value, ())]
    kept = ancestors([*nodes_in(written), *(it.tap for store in run.events.stores for it in store.kept if it.tap)])
    if not gradients or any(node.backwards or node.returned or node.escapes for node in gradients):
        return
    # The flag also retains the graph, for any other backward pass.
    past = (node for node in ancestors(backward.roots) if node.link in (Link.FORWARD, Link.OUTPUT, Link.UNKNOWN))
    is_retained = any(node.returned or node.escapes or len(node.backwards) > 1 for node in past)
    if is_retained or _is_in_a_shared_helper(run, place) or not gradients.isdisjoint(kept):
        return
    found = finding(
        "TML105",
        "note",
        place.module,
        place.node,
        "`create_graph=True` records a graph for gradients that nothing differentiates again.",
        "The activations stay for as long as the gradients do, and the backward pass saves more of its own.",
        "Drop `create_graph=True`.",
    )
    yield Candidate(place.node, found)


def _is_in_a_shared_helper(run: Run, place: Place) -> bool:
    """It may hand the gradients to another caller, which trains on them."""
    body = place.module.body(place.function) if place.calls else []
    return any(isinstance(each, ir.Return) and each.value for each in ir.statements_in(body))


def _reused(run: Run) -> dict[ir.Node, Certainty]:
    """For each call that retains its graph, how sure it is that a later pass goes through a part of that graph.

    Settings, labels and constant tensors go into every step too, but they have no graph.
    """
    found: dict[ir.Node, Certainty] = {}
    if all(backward.retain_argument is None for backward in run.events.backwards):
        return found
    for node in (each for each in run.heap.nodes if len(each.backwards) > 1):
        certainty = _has_saved_tensors(node)
        for earlier, later in pairwise(node.backwards) if certainty else ():
            if not _are_alternatives(earlier, later):
                found[earlier.place.node] = max(certainty, found.get(earlier.place.node, Certainty.NONE))
    return found


def _has_saved_tensors(node: Node) -> Certainty:
    """What comes from a caller or from unseen code may have them, unless it is the command line."""
    if node.link in (Link.SAME, Link.PART, Link.FIELD, Link.SUM) or (node.link is Link.SOURCE and node.own):
        return Certainty.NONE
    if node.link is Link.SOURCE:
        return Certainty.MAYBE
    if node.certainty is Certainty.MAYBE:
        is_computed = node.link in (Link.UNKNOWN, Link.FORWARD) and ir.called_name(node.place.node) not in _OPTIONS
        return Certainty.MAYBE if is_computed else Certainty.NONE
    return node.certainty


def _are_alternatives(one: Backward, other: Backward) -> bool:
    """One call, on a loss that comes from either of two branches."""
    return one.place.route == other.place.route and one.place.iterations == other.place.iterations


def _is_cleared_for_the_real_pass(run: Run, backward: Backward) -> bool:
    """The gradients only feed a penalty, and are dropped before the step's own backward pass."""
    place = backward.place
    following = run.events.backward_after(place)
    if following is None or following.place.node is place.node or following.place.iterations != place.iterations:
        return False
    return any(
        reset.to_none is not False and place.time < reset.place.time < following.place.time
        for reset in run.events.gradient_resets
    )


def _is_the_steps_only_pass(run: Run, backward: Backward) -> bool:
    """Its loss is from out of sight, and an optimizer steps next, which spoils the graph for a second pass."""
    place = backward.place
    is_unknown = all(node.certainty <= Certainty.MAYBE or node.proof for node in ancestors(backward.roots))
    is_new = all(loop.is_unwritten for loop in place.loops) or any(
        root.place.time > place.iterations[-1].began for root in backward.roots
    )
    is_stepped = any(
        step.time > place.time and step.function is place.function for step, _ in run.events.optimizer_steps
    )
    return is_unknown and is_new and is_stepped and all(each.place.node is place.node for each in run.events.backwards)


def _needless_retain(run: Run, backward: Backward, call: ir.Call, is_in_doubt: bool) -> Iterator[Verdict]:
    place = backward.place
    iteration = next((found for found in reversed(place.iterations) if found.loop.is_long), None)
    if iteration is None and run.start.root is None:
        yield Dismissed("TML105", place, "it runs once")
        return
    # A function on its own may be called on every step, or be one of several passes; only its callers can tell.
    began = iteration.began if iteration else 0
    past = list(ancestors(backward.roots))
    graph = [node for node in past if node.link is not Link.SOURCE and node.certainty]
    if not any(node.place.time > began and node.link in (Link.FORWARD, Link.UNKNOWN) for node in graph):
        is_given = not set(nodes_in(run.events.parameters.values())).isdisjoint(past) or run.start.step is not None
        if not _is_the_steps_only_pass(run, backward):
            yield Dismissed("TML105", place, "the graph was not made in this step", ask_callers=is_given)
            return
        is_in_doubt = True
    has_company = any(
        other.place.node is not call
        and (iteration is None or other.place.within(iteration.loop))
        and other.place.time > place.time
        for other in run.events.backwards
    )
    if has_company:
        yield Dismissed("TML105", place, "a later backward pass in the step may share a part of the graph")
        return
    is_visible = any(node.link is Link.FORWARD for node in graph) and not any(root.returned for root in backward.roots)
    yield Candidate(
        call,
        finding(
            "TML105",
            "warning" if iteration and is_visible and not is_in_doubt else "note",
            place.module,
            call,
            "`retain_graph=True` keeps a graph that no later backward pass is seen to use.",
            "The step's activations stay while the next step makes its own, which can double the peak.",
            "Drop `retain_graph=True`. If backward then raises, some state crosses steps and needs `.detach()`.",
        ),
        [] if is_in_doubt else [wish("drop_retain_graph", call)],
        ask_callers=iteration is None or (is_in_doubt and run.start.root is not None),
    )
