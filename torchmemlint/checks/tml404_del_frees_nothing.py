"""TML404: `del x` while an alias or a container still holds the tensor."""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.checks.candidates import (
    Candidate,
    Dismissed,
    Verdict,
    finding,
    frames_of,
    is_here,
    quoted,
)
from torchmemlint.checks.liveness import is_read_after
from torchmemlint.checks.wishes import wish
from torchmemlint.flow.semantics import operations
from torchmemlint.flow.state.events import (
    Deletion,
)
from torchmemlint.flow.state.graph import Link
from torchmemlint.flow.state.places import Place
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    Data,
    Size,
)
from torchmemlint.syntax import ir


def _is_known_well(deletion: Deletion) -> bool:
    """Whether the run saw the memory being made. What came from outside has other holders anyway."""
    value = deletion.value
    if not isinstance(value, Data) or value.is_module:
        return not value.is_foreign
    storage = value.shares or value
    is_derived = storage.node is not None and storage.node.link in (Link.SOURCE, Link.PART, Link.UNKNOWN, Link.SAME)
    return storage.forward is not None or (storage.is_tensor and not is_derived and storage.owner is None)


def _is_held_by_caller(deletion: Deletion) -> bool:
    """The holder is a parameter, so dropping it too may free nothing."""
    return deletion.place.function is not None and deletion.holder in deletion.place.function.parameters


def _is_saved_by_graph(run: Run, deletion: Deletion) -> bool:
    """An operation has saved it for a backward pass that is yet to come."""
    node, time = getattr(deletion.value, "node", None), deletion.place.time
    saving = (other for other in run.heap.nodes if other.link in (Link.SAVING, Link.FORWARD) and node in other.parents)
    return any(other.place.time < time and any(each.place.time > time for each in other.backwards) for other in saving)


def _is_followed_by_release(run: Run, place: Place) -> bool:
    """By `empty_cache()` or `gc.collect()` in the next statements, which shows that memory was hoped for."""
    following = [
        each for each in ir.statements_in(place.module.body(place.function)) if each.start >= place.statement.end
    ]
    releases = (call.place for call in run.events.outside_calls if call.name in operations.CACHE_RELEASES)
    return any(frame.statement in following[:3] for release in releases for frame in frames_of(release))


def _is_at_the_end(run: Run, deletion: Deletion) -> bool:
    """Of the function whose variable the holder is. At most a `print` follows."""
    place, function = deletion.place, deletion.place.function
    if function is None or deletion.holder not in function.usage.writes.keys() - function.usage.declared:
        return False
    rest = [each for each in place.module.body(function) if each.end > place.statement.start]
    calls = (ir.called_name(node) for node in ir.walk(rest) if isinstance(node, ir.Call))
    results = (each.value for each in rest if isinstance(each, ir.Return) and each.value)
    return (
        rest[0] is place.statement
        and all(name == "print" for name in calls)
        and all(isinstance(result, ir.Literal) for result in results)
    )


def _is_a_passing_term(run: Run, deletion: Deletion) -> bool:
    """An intermediate result in a function that runs no model afterwards, so that its holder soon goes too."""
    place, value = deletion.place, deletion.value
    if place.function is None:
        return False
    if _is_at_the_end(run, deletion):
        return True
    if not isinstance(value, Data) or value.is_module or value.forward is not None:
        return False
    passes = [each.place for each in run.events.forwards] + [each.place for each in run.events.backwards]
    later = (each for each in passes if each.time > place.time)
    works_on = any(frame.function is place.function for each in later for frame in frames_of(each))
    return not works_on and not (value.shares or value).origin and not _is_followed_by_release(run, place)


def _was_moved_to_the_host(run: Run, deletion: Deletion) -> bool:
    """By the statement before: `layers[i] = layer.cpu()`."""
    place = deletion.place
    earlier = [
        each for each in ir.statements_in(place.module.body(place.function)) if each.end <= place.statement.start
    ]
    moves = (node for node in ir.walk(earlier[-1:]) if isinstance(node, ir.Call) and _goes_to_the_host(node))
    return any(isinstance(it.func, ir.Attribute) and ir.is_same(it.func.value, deletion.target) for it in moves)


def _may_be_unbound(deletion: Deletion) -> bool:
    """The holder is assigned in one place, under a test that the `del` is not under."""
    place = deletion.place
    assignments = [statement for statement, _ in place.module.assigned_to(place.function, deletion.holder)]
    if len(assignments) != 1:
        return False
    branches = (each for each in ir.statements_in(place.module.body(place.function)) if isinstance(each, ir.If))
    return any(ir.is_inside(assignments[0], each) and not ir.is_inside(place.statement, each) for each in branches)


def _goes_to_the_host(call: ir.Call) -> bool:
    names_it = any(isinstance(node, ir.Literal) and node.value == "cpu" for node in ir.walk(call.arguments))
    return ir.called_name(call) == "cpu" or (ir.called_name(call) == "to" and names_it)


def check(run: Run) -> Iterator[Verdict]:
    for deletion in run.events.deletions:
        place, value = deletion.place, deletion.value
        if not is_here(run, place) or (isinstance(value, Data) and not value.is_module and value.size <= Size.SMALL):
            continue
        is_wanted = (
            is_read_after(place, deletion.holder) or not _is_known_well(deletion) or _is_held_by_caller(deletion)
        )
        is_loop_variable = any(loop.start and ir.is_same(loop.start.node, deletion.target) for loop in place.loops)
        if _is_saved_by_graph(run, deletion):
            yield Dismissed("TML404", place, "a graph holds it until the backward pass, whatever is deleted")
            continue
        if value.is_module and _was_moved_to_the_host(run, deletion):
            yield Dismissed("TML404", place, "it has been moved to the host, which is what frees the device")
            continue
        if _is_a_passing_term(run, deletion):
            yield Dismissed(
                "TML404", place, f"`{deletion.holder}` goes when the function returns, before any model runs"
            )
            continue
        if is_wanted and not is_loop_variable and not _is_followed_by_release(run, place):
            yield Dismissed("TML404", place, f"`{deletion.holder}` is still wanted, or has other holders")
            continue
        is_unsure = is_wanted or _may_be_unbound(deletion)
        yield Candidate(
            deletion.target,
            finding(
                "TML404",
                "note" if is_unsure else "warning",
                place.module,
                place.statement,
                f"Deleting {quoted(place, deletion.target)} frees nothing, because `{deletion.holder}` still "
                "holds its memory.",
                "`del` removes one name; the memory goes only with the last reference to it.",
                f"Drop `{deletion.holder}` as well, or let it hold a copy of just the part that is needed.",
            ),
            [None if is_unsure else wish("delete_too", place.statement, name=deletion.holder)],
        )
