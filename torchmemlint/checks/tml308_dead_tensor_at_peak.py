"""TML308: a large value that nothing reads again stays bound while memory peaks."""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.checks.candidates import (
    Candidate,
    Dismissed,
    Verdict,
    by_route,
    finding,
    is_here,
    quoted,
    step,
)
from torchmemlint.checks.liveness import is_read_after
from torchmemlint.checks.wishes import wish
from torchmemlint.flow.state.events import (
    Binding,
    OutsideCall,
    Replacement,
)
from torchmemlint.flow.state.graph import Link, Node
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    PLAIN,
    Data,
    Instance,
    options_of,
)
from torchmemlint.syntax import ir


def check(run: Run) -> Iterator[Verdict]:
    reported: set[tuple[ir.Node, ir.Node]] = set()
    losses = _sequence_losses(run) if run.events.bindings else {}
    for group in by_route(run, run.events.bindings, lambda binding: binding.place):
        for binding in {binding.name: binding for binding in group}.values():
            loss = _last_before(binding, losses.get(binding.data.node, [])) if is_here(run, binding.place) else None
            if loss is None:
                continue
            if (binding.place.node, loss.place.node) in reported:
                continue
            if binding.frame.function is not None and binding.name in binding.frame.function.parameters:
                yield Dismissed("TML308", binding.place, f"the caller holds `{binding.name}` too")
            elif is_read_after(binding.place, binding.name):
                yield Dismissed("TML308", binding.place, f"`{binding.name}` is read again")
            else:
                reported.add((binding.place.node, loss.place.node))
                yield _bound_through_backward(binding, loss)
    for *_, event in by_route(run, run.events.replacements, lambda event: event.place):
        if is_here(run, event.place) and _is_second_model(run, event):
            yield _old_model(event)


def _sequence_losses(run: Run) -> dict[Node | None, list[OutsideCall]]:
    """The losses over scores for each position of each sequence, a vocabulary's worth, by what holds those scores.

    Cross-entropy saves their logarithm and not the scores themselves, so dropping them frees them.
    """
    losses: dict[Node | None, list[OutsideCall]] = {}
    for call in filter(_takes_scores, run.events.outside_calls):
        for scores in options_of(call.arguments.get(0, "input") or PLAIN):
            # What a model returns as `.view(-1, classes)` is a classifier's; a sequence is flattened beside its loss.
            if isinstance(scores, Data) and scores.is_flattened and scores.made.function is call.place.function:
                for node in _views_behind(scores):
                    losses.setdefault(node, []).append(call)
    return losses


def _last_before(binding: Binding, losses: list[OutsideCall]) -> OutsideCall | None:
    since = binding.data.made.time
    return next((call for call in reversed(losses) if since <= call.place.time < binding.place.time), None)


def _views_behind(scores: Data) -> list[Node]:
    """Its node, and those of what it was rearranged from, back to the model's output."""
    found = [scores.node] if scores.node else []
    for node in found:
        if node.link in (Link.LIGHT, Link.SAME, Link.PART, Link.FIELD):
            found += node.parents
    return found


def _takes_scores(call: OutsideCall) -> bool:
    """It is cross-entropy, or a criterion of unknown kind that is given scores and targets and gives the loss."""
    criterion = call.receiver
    if call.name != "__call__" or not isinstance(criterion, Data):
        return call.name.endswith("functional.cross_entropy")
    is_loss = isinstance(call.result, Data) and call.result.node is not None and bool(call.result.node.backwards)
    return criterion.origin.endswith(".CrossEntropyLoss") or (
        not criterion.origin and is_loss and len(call.arguments.positional) == 2
    )


def _bound_through_backward(binding: Binding, loss: OutsideCall) -> Candidate:
    place = binding.place
    is_sure = loss.name != "__call__" or bool(getattr(loss.receiver, "origin", ""))
    found = finding(
        "TML308",
        "warning" if is_sure else "note",
        place.module,
        place.statement,
        f"`{binding.name}` is not read after the loss, but stays bound through this backward pass.",
        "The scores of every position stay while their gradient is made, which is where a language model's "
        "memory peaks.",
        f"Add `del {binding.name}` before the backward pass.",
        [
            step(binding.data.forward or loss.place, "it is made here"),
            step(loss.place, "it is last read here"),
            step(place, "it is still held here"),
        ],
    )
    return Candidate(place.node, found, [wish("delete_before", binding.place.statement, name=binding.name)])


def _is_second_model(run: Run, event: Replacement) -> bool:
    """Weights are loaded or copied afresh, and not from the old ones, into a variable that still has the old."""
    new, statement = event.new, event.place.statement
    is_fresh = (
        isinstance(statement, ir.Assign)
        and new.time > event.old.time
        and not ir.contains(statement.value, event.target)
    )
    is_loaded = isinstance(new, Data) and (not new.origin.startswith("torch.nn.") and bool(new.origin))
    is_restored = any(call.name == "load_state_dict" and call.receiver is new for call in run.events.outside_calls)
    is_repeated = any(loop.is_long for loop in event.place.loops) or event.holder.is_foreign or event.old.is_foreign
    is_swapped_in = (
        isinstance(event.holder, Instance)
        and not event.holder.is_module
        and any(loop.is_long for loop in event.place.loops)
    )
    return is_fresh and is_repeated and (is_loaded or is_restored or is_swapped_in) and not new.is_foreign


def _old_model(event: Replacement) -> Candidate:
    place, name = event.place, quoted(event.place, event.target)
    is_from_hub = isinstance(event.new, Data) and event.new.origin.startswith(("transformers.", "diffusers."))
    found = finding(
        "TML308",
        "warning" if is_from_hub else "note",
        place.module,
        place.statement,
        f"{name} still holds the old weights while the new ones are made.",
        "For that moment both sets are in memory.",
        f"Set {name} to None first.",
    )
    return Candidate(event.target, found)
