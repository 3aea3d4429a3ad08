"""TML202: a hook is registered again and again, and never removed."""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.checks.candidates import (
    Candidate,
    Dismissed,
    Verdict,
    by_route,
    calls_towards,
    finding,
    frames_of,
    in_checked_file,
    is_here,
    quoted,
    step,
    where,
)
from torchmemlint.flow.state.places import GuardKind, Hook, Loop
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    Data,
    Func,
    Instance,
    Role,
    lineage_of,
)
from torchmemlint.syntax import ir

_COST = "Each hook keeps what its function refers to, and all of them run on every pass."
_TABLES_OF_HOOKS = ("._forward_hooks", "._forward_pre_hooks", "._backward_hooks")
_ADVICE = "Register it once, or keep the handle and call its `.remove()`."


def _repeating_loop(hook: Hook) -> Loop | None:
    target = hook.target
    is_lasting = hook.kind != "tensor" or (isinstance(target, Data) and target.role is Role.PARAMETER)
    owners = lineage_of(target)
    for loop in hook.place.loops_outlived_by(owners[-1].born) if is_lasting and owners else []:
        varies = any(loop in holder.varies for holder in owners)
        if (
            loop.is_long
            and loop.runs_model
            and not varies
            and not hook.place.guards_within(loop) - {GuardKind.PERIODIC}
        ):
            return loop
    return None


def _is_undone(run: Run, hook: Hook) -> bool:
    cls = run.index.class_of(hook.place.module, hook.place.function)
    return bool(hook.removals) or (cls is not None and any(path.endswith(".remove") for path in cls.calls))


def _clears_hooks_by_hand(hook: Hook) -> bool:
    """`layer._forward_hooks.clear()`."""
    usage = hook.place.module.outline.usage_of(hook.place.function)
    return any(path.removesuffix(".clear").endswith(_TABLES_OF_HOOKS) for path in (*usage.commands, *usage.writes))


def check(run: Run) -> Iterator[Verdict]:
    for group in by_route(run, run.events.hooks, lambda hook: hook.place):
        hook = group[-1]
        call = hook.place.node
        if group[0].removals or any(other.handle_escapes for other in group):
            removals = group[0].removals
            yield Dismissed(
                "TML202",
                hook.place,
                f"removed at {where(removals[0])}" if removals else "its handle goes to code that may remove it",
            )
            continue
        if any(isinstance(frame.statement, ir.With) for frame in frames_of(hook.place)) and _is_undone(run, hook):
            yield Dismissed("TML202", hook.place, "the context manager that registers these hooks also removes them")
            continue
        if _clears_hooks_by_hand(hook):
            yield Dismissed("TML202", hook.place, "the function empties torch's own table of hooks")
            continue
        if not isinstance(call, ir.Call):
            continue
        is_discarded = ir.is_discarded(call, hook.place.statement)
        target = quoted(hook.place, call.func.value) if isinstance(call.func, ir.Attribute) else "every module"
        loop = _repeating_loop(hook) if len(group) > 1 else None
        place = in_checked_file(run, hook.place, loop.call_depth) if loop else None
        if loop is not None and place is not None and (is_discarded or hook.removals or not loop.is_unwritten):
            yield Candidate(
                call,
                finding(
                    "TML202",
                    "warning" if is_discarded or run.start.root is None or hook.removals else "note",
                    place.module,
                    place.node,
                    f"Every iteration registers another hook on {target}, and "
                    f"{'only the last' if hook.removals else 'none'} is removed.",
                    _COST,
                    _ADVICE,
                    [*calls_towards(hook.place, loop.call_depth), step(hook.place, "the hook is registered here")],
                ),
            )
        elif (
            is_discarded
            and is_here(run, hook.place)
            and run.start.root is not None
            and _is_added_by_each_call(run, hook)
            and _may_keep_tensors(run, hook)
        ):
            message = (
                f"Each call of `{run.start.root.name}` registers another hook on {target}, and discards the handle."
            )
            flow = [*calls_towards(hook.place, 0), step(hook.place, "the hook is registered here")]
            yield Candidate(call, finding("TML202", "note", hook.place.module, call, message, _COST, _ADVICE, flow))
        elif is_discarded and is_here(run, hook.place) and _pins_its_wrapper(run, hook):
            yield Candidate(
                call,
                finding(
                    "TML202",
                    "note",
                    hook.place.module,
                    call,
                    f"Each new object hooks {target} with one of its own methods and discards the handle.",
                    "The model keeps every such object alive, and the old ones go on recording.",
                    _ADVICE,
                ),
            )


def _is_added_by_each_call(run: Run, hook: Hook) -> bool:
    """The root hooks a model that outlives it in order to run it, which is not a one-off set-up."""
    is_own_set_up = run.start.root is not None and run.start.root.name == "__init__"
    is_lasting = (
        hook.kind != "tensor" and any(holder.is_foreign for holder in lineage_of(hook.target)) and not is_own_set_up
    )
    later = [forward for forward in run.events.forwards if forward.place.time > hook.place.time]
    is_guarded = any(guard.kind is GuardKind.ABSENT for guard in hook.place.guards)
    return (
        is_lasting
        and bool(later)
        and not is_guarded
        and not any(loop.trains for found in later for loop in found.place.loops)
    )


def _may_keep_tensors(run: Run, hook: Hook) -> bool:
    """Unlike one that counts operations or prints shapes."""
    stores = (store.place for store in run.events.stores if any(kept.data.forward for kept in store.kept))
    writes = (write.place for write in run.events.attribute_writes if write.tap)
    is_unseen = not isinstance(hook.callback, Func) or hook.callback.source not in run.events.visited
    return is_unseen or any(place.hook and place.hook.callback is hook.callback for place in (*stores, *writes))


def _pins_its_wrapper(run: Run, hook: Hook) -> bool:
    receiver = hook.callback.receiver if isinstance(hook.callback, Func) else None
    is_constructor = run.start.root is not None and run.start.root.name == "__init__"
    is_given = any(holder in run.events.parameters.values() for holder in lineage_of(hook.target)) or (
        len(lineage_of(hook.target)) == 1 and hook.place.iterations
    )
    return is_constructor and isinstance(receiver, Instance) and not receiver.is_module and bool(is_given)
