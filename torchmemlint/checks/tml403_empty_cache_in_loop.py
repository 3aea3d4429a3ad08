"""TML403: `empty_cache()` or `gc.collect()` on every batch."""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.checks.candidates import (
    Candidate,
    Dismissed,
    Verdict,
    calls_towards,
    finding,
    in_checked_file,
    quoted,
    step,
    tests_around,
)
from torchmemlint.checks.wishes import wish
from torchmemlint.flow.semantics import operations
from torchmemlint.flow.state.places import Loop, LoopKind, Place
from torchmemlint.flow.state.run import Run
from torchmemlint.syntax import ir

_TEXTS = {
    "empty_cache": (
        "It frees no tensor: it hands cached blocks back to the driver, and the next batch waits to get them again.",
        "Remove it. If it is holding off a fragmentation failure, set "
        "`PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`.",
    ),
    "gc.collect": (
        "A full collection walks every Python object, and can take longer than the step itself.",
        "Remove it. If memory then grows, break the reference cycle that holds the tensors; `torchmemlint "
        "trace` names it.",
    ),
}


def _goes_with_the_step(run: Run, place: Place) -> bool:
    """Under gradient accumulation, the test that picks every Nth batch picks every optimizer step."""
    return bool(place.guards) and any(stepped.guards == place.guards for stepped, _ in run.events.optimizer_steps)


def _follows_a_threshold(place: Place, loop: Loop) -> bool:
    """`if waited < patience: continue`, or the same with `return` in a helper."""
    is_in_the_loop = loop.start is not None and loop.call_depth == len(place.calls)
    block = (
        getattr(loop.start.statement, "body", [])
        if loop.start and is_in_the_loop
        else place.module.body(place.function)
    )
    earlier = (each for each in block if isinstance(each, ir.If) and each.end <= place.node.start)
    exits = (each.test for each in earlier if len(each.body) == 1 and _only_skips(each.body[0]))
    return any(getattr(test, "operator", "").startswith(("Less", "Greater")) for test in exits)


def _only_skips(statement: ir.Stmt) -> bool:
    return statement.value is None if isinstance(statement, ir.Return) else getattr(statement, "kind", "") == "continue"


def _measures_memory(run: Run, loop: Loop) -> bool:
    """A benchmark, whose every iteration has to start from an empty cache."""
    calls = [call for call in run.events.outside_calls if call.place.within(loop)]
    resets = any(call.name.endswith(("reset_peak_memory_stats", "reset_max_memory_allocated")) for call in calls)
    return resets and loop.kind is LoopKind.COUNT


def _batch_loop(run: Run, place: Place) -> Loop | None:
    """The loop whose every batch or every step gets here."""
    loop = next((loop for loop in reversed(place.loops) if loop.is_long), None)
    if loop is None or (place.guards_within(loop) and not _goes_with_the_step(run, place)):
        return None
    if any(isinstance(test, ir.Compare) and test.operator == "In" for test in tests_around(place)):
        return None  # As under `if step in milestones:`.
    if _follows_a_threshold(place, loop) or _measures_memory(run, loop):
        return None
    if loop.kind is LoopKind.STEP and run.start.step is not None and run.start.step.serves:
        return None  # A request takes far longer, and other processes may want the memory between two.
    is_batch = loop.kind in (LoopKind.LOADER, LoopKind.STEP, LoopKind.CALLS) or loop.steps_optimizer
    return loop if is_batch or (loop.surely_runs_model and not loop.has_inner_work and not loop.builds_model) else None


def check(run: Run) -> Iterator[Verdict]:
    reported: set[tuple[ir.Node, object]] = set()
    for call in run.events.outside_calls:
        if call.name not in operations.CACHE_RELEASES:
            continue
        if getattr(call.arguments.get(0, "generation"), "value", None) in (0, 1):
            continue  # Collecting only the young objects is quick.
        released, name = call.place, operations.CACHE_RELEASES[call.name]
        loop = _batch_loop(run, released) if released.time < run.events.finished else None
        place = in_checked_file(run, released, loop.call_depth) if loop else None
        if loop is None:
            yield Dismissed("TML403", released, "it does not run on every batch")
        if loop is None or place is None:
            continue
        if (
            place.calls[loop.call_depth :]
            and not place.inside_model
            and place.function is not None
            and len(run.events.visited.get(place.function, ())) > 1
        ):
            caller = place.calls[-1].caller  # The helper's other callers may be fine.
            place = caller if caller.module is place.module else place
        if (place.node, name) in reported:
            continue
        reported.add((place.node, name))
        statement = place.statement
        is_alone = ir.is_discarded(place.node, statement)
        is_guarded = bool(released.guards_within(loop))
        may_train = loop.trains or (loop.is_unwritten and (run.start.step is None or run.start.step.grad))
        through = "" if place is released else f", through {quoted(place, place.node)}"
        yield Candidate(
            released.node,
            finding(
                "TML403",
                "warning" if may_train and not is_guarded else "note",
                place.module,
                place.node,
                f"`{name}()` runs on every {'optimizer step' if is_guarded else 'batch'}{through}.",
                *_TEXTS[name],
                [*calls_towards(released, loop.call_depth), step(released, f"`{name}()` is called here")]
                if released.calls[loop.call_depth :]
                else [],
            ),
            [wish("remove_call", statement) if is_alone and place is released else None],
        )
