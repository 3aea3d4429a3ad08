"""TML304: `x = torch.cat([x, new])` over a data set."""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.checks.candidates import (
    Candidate,
    Dismissed,
    Verdict,
    by_route,
    finding,
    in_checked_file,
    quoted,
    span_of,
    tests_around,
)
from torchmemlint.flow.semantics import items, operations
from torchmemlint.flow.state.events import (
    Concatenation,
    OutsideCall,
)
from torchmemlint.flow.state.graph import Link, ancestors
from torchmemlint.flow.state.places import GuardKind, Loop, LoopKind
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    Data,
    Device,
    Role,
    Size,
    contents,
)
from torchmemlint.syntax import ir
from torchmemlint.syntax.outline import last_name

_FEW = 16


def _is_cut_back(event: Concatenation) -> bool:
    """`window = window[-n:]` or `best = best.topk(n).values` in the same function."""
    statements = ir.statements_in(event.place.module.body(event.place.function))
    assignments = (each for each in statements if isinstance(each, ir.Assign) and each is not event.place.statement)
    sources = [each.value for each in assignments if ir.contains(each.targets[0], event.target)]
    return any(_takes_a_part(node, event.target) for node in ir.walk(sources))


def _takes_a_part(node: ir.Node, whole: ir.Expr) -> bool:
    if isinstance(node, ir.Subscript):
        return items.slices(node) and ir.is_same(node.value, whole)
    return ir.called_name(node) == "topk" and ir.contains(node, whole)


def _starts_afresh(event: Concatenation, loop: Loop) -> bool:
    """Each iteration first assigns it something that does not come from its old value."""
    place = event.place
    if loop.start is not None and loop.call_depth == len(place.calls):
        body = getattr(loop.start.statement, "body", [])
    else:
        body = place.module.body(place.function)
    first = next((each for each in _run_before(body, place.statement) if ir.contains(each, event.target)), None)
    return first is not None and _replaces(first, event.target)


def _run_before(body: list[ir.Stmt], statement: ir.Node) -> Iterator[ir.Stmt]:
    for each in body:
        if isinstance(each, ir.With):
            yield from _run_before(each.body, statement)
        elif each.end <= statement.start:
            yield each


def _replaces(statement: ir.Stmt, variable: ir.Expr) -> bool:
    if isinstance(statement, ir.If):
        arms = (statement.body, statement.orelse)
        return all(any(_replaces(each, variable) for each in arm) for arm in arms)
    return (
        isinstance(statement, ir.Assign)
        and not ir.contains(statement.value, variable)
        and any(ir.is_same(each, variable) for it in statement.targets for each in getattr(it, "items", [it]))
    )


def _is_slight(piece: Data) -> bool:
    return piece.size is Size.SCALAR or (piece.device is Device.HOST and piece.is_flattened and piece.size < Size.BATCH)


def _stops_at_a_length(event: Concatenation) -> bool:
    """`if kept.size(0) < 10:` around it."""
    return any(
        isinstance(test, ir.Compare) and test.operator.startswith("Less") and ir.contains(test.left, event.target)
        for test in tests_around(event.place)
    )


def _excuse(run: Run, group: list[Concatenation], loop: Loop) -> str | None:
    event = group[-1]
    inputs = {data.made.node for forward in run.events.forwards for value in forward.inputs for data in contents(value)}
    nodes = [other.result.node for other in group if other.result.node]
    is_limited = GuardKind.LIMIT in event.place.guards_within(loop) or _stops_at_a_length(event)
    if is_limited or (loop.count is not None and loop.count <= _FEW):
        return "it runs a few times only"
    if _starts_afresh(event, loop):
        return "each iteration starts it afresh"
    added = [data for part in event.result.joins[1:] for data in contents(part)]
    if len(set(event.result.joins)) == 1:
        return "it is doubled, as for classifier-free guidance, and gathers nothing"
    if added and all(map(_is_slight, added)):
        return "it adds a few numbers at a time"
    if event.result.made.node in inputs:
        return "it is fed back into the model, as a context that has to grow"
    if any(node.backwards for node in nodes):
        return "it is backpropagated whole"
    if (
        any(parent.backwards for node in nodes for parent in ancestors([node]) if parent.link is not Link.SOURCE)
        and not loop.trains
    ):
        return "its pieces are those of one step, whose graph holds them anyway"
    return "it is a window that is cut back to its length" if _is_cut_back(event) else None


def _holds_outputs(event: Concatenation) -> bool:
    return any(data.size is Size.BATCH for part in event.result.joins for data in contents(part))


def _gathers_predictions(run: Run, event: Concatenation, loop: Loop) -> bool:
    """The loop also takes their `argmax` or their loss, so they are a few numbers for each sample."""
    pieces = {data for part in event.result.joins[1:] for data in contents(part)}
    calls = (call for call in run.events.outside_calls if call.place.within(loop) and _scores_a_prediction(call))
    scored = (call.arguments.get(0) if call.name != "argmax" else call.receiver for call in calls)
    return any(not pieces.isdisjoint(contents(each)) for each in scored if each is not None)


def _scores_a_prediction(call: OutsideCall) -> bool:
    name = last_name(call.name)
    return name in ("argmax", *operations.LOSSES_OF_SCORES) or getattr(call.receiver, "role", None) is Role.CRITERION


def check(run: Run) -> Iterator[Verdict]:
    reported: set[Loop] = set()
    groups = by_route(run, run.events.concatenations, lambda event: event.place)
    for group in sorted(groups, key=lambda group: not _holds_outputs(group[-1])):
        event = group[-1]
        growing = reversed(event.place.loops_outlived_by(event.holder.born))
        loop = next((loop for loop in growing if loop.is_long and loop.runs_model), None)
        reason = _excuse(run, group, loop) if loop else "the loop runs no model"
        if loop is None or reason is not None:
            yield Dismissed("TML304", event.place, reason or "")
        elif (place := in_checked_file(run, event.place, loop.call_depth)) is not None:
            # A loop inside the batch loop is over the few items of one batch.
            around = event.place.loops[: event.place.loops.index(loop)]
            is_whole_pass = loop.kind is LoopKind.LOADER or not any(
                outer.feeds_model and not outer.trains for outer in around
            )
            # The host has room for a second copy, and no allocator's cache to fragment.
            is_costly = _holds_outputs(event) and is_whole_pass and event.result.device is not Device.HOST
            is_costly = is_costly and not _gathers_predictions(run, event, loop)
            if loop in reported and not is_costly:
                yield Dismissed("TML304", event.place, "another concatenation in this loop is reported")
                continue
            reported.add(loop)
            found = finding(
                "TML304",
                "warning" if is_costly else "note",
                place.module,
                span_of(place),
                f"{quoted(event.place, event.target)} is copied whole on every batch to add one more piece.",
                "Each copy needs the old and the new tensor at once, and its ever larger sizes fragment the "
                "allocator's cache.",
                "Append the pieces to a list and concatenate once after the loop, or fill a preallocated tensor.",
            )
            yield Candidate(event.place.node, found)
