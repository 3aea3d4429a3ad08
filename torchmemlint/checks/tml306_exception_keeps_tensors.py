"""TML306: a retry inside the out-of-memory handler, or a stored exception."""

from __future__ import annotations

import builtins
from collections.abc import Iterator

from msgspec.structs import replace

from torchmemlint.checks.candidates import (
    Candidate,
    Dismissed,
    Verdict,
    finding,
    is_here,
    quoted,
    span_of,
    step,
)
from torchmemlint.flow.semantics import kinds, operations
from torchmemlint.flow.semantics.reach import Reach
from torchmemlint.flow.state.events import (
    Attempt,
)
from torchmemlint.flow.state.places import Place
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    Device,
    Plain,
    contents,
)
from torchmemlint.index.project import Site
from torchmemlint.syntax import ir


def _is_about_memory(run: Run, handler: ir.Handler) -> bool:
    """It catches the out-of-memory error, looks for its message, or asks a function such as `is_oom(error)`."""
    if handler.type and "OutOfMemoryError" in kinds.type_names(run.events.last_value(handler.type) or Plain()):
        return True
    for node in ir.walk(handler):
        name = (
            node.name
            if isinstance(node, ir.Attribute)
            else node.value
            if isinstance(node, ir.Literal)
            else ir.called_name(node)
        )
        words = name.lower().replace("_", " ") if isinstance(name, str) else ""
        if "out of memory" in words or "outofmemory" in words or "oom" in words.split():
            return True
    return False


def _drops_the_frames(handler: ir.Handler) -> bool:
    """`traceback.clear_frames(...)` or `error.__traceback__ = None`."""
    targets = (target for each in handler.body if isinstance(each, ir.Assign) for target in each.targets)
    is_unlinked = any(getattr(target, "name", "") == "__traceback__" for target in targets)
    return is_unlinked or "clear_frames" in map(ir.called_name, ir.walk(handler))


def _calls(run: Run, attempt: Attempt, during: range) -> list[Place]:
    depth = len(attempt.place.calls)
    return [call for call in run.events.guarded_calls if call.time in during and len(call.calls) == depth]


def _callee(place: Place) -> str:
    return ir.path_of(place.node.func) if isinstance(place.node, ir.Call) else ""


def _may_hold_tensors(run: Run, call: Place) -> bool:
    """Whether the frames of a failed call could. A single operation, such as `len` or `tensor.to`, leaves none."""
    path, reach = _callee(call), Reach(run.index)
    if (callee := reach.callee(Site(call.module, call.function), path)) is not None:
        return reach.runs_model(*callee) or reach.touches_torch(Site(*callee)) or reach.has_bearing(*callee)
    receiver, _, name = path.rpartition(".")
    if run.index.symbols.outside_name(call.module, path, call.function).startswith(("torch.cuda.", "time.")):
        return False
    if not receiver:
        return not hasattr(builtins, name) or name == "next"
    return receiver == "self" or not (name in (*operations.KNOWN, "Parameter") or name.endswith("_"))


def _assigned_by(call: Place) -> str | None:
    """`out` for any call in `out = ...` and `out[rows] = ...`."""
    targets = call.statement.targets if isinstance(call.statement, ir.Assign) else []
    return next((ir.path_of(target).removesuffix("[]") for target in targets), "") or None


def _is_a_fallback(run: Run, call: Place) -> bool:
    """It is one of the project's functions, and runs a model, as decoding tile by tile does."""
    reach = Reach(run.index)
    callee = reach.callee(Site(call.module, call.function), _callee(call))
    return callee is not None and reach.runs_model(*callee)


def _goes_on_on_the_host(run: Run, attempt: Attempt, retry: Place) -> bool:
    """The handler makes copies with `.cpu()`, and the retry's first argument is one."""
    given = retry.node.arguments[:1] if isinstance(retry.node, ir.Call) else []
    tensors = (data for each in given for data in contents(run.events.last_value(each.value) or Plain()))
    return any(data.device is Device.HOST and data.time in attempt.handling for data in tensors)


def check(run: Run) -> Iterator[Verdict]:
    work = [forward.place for forward in run.events.forwards] + [backward.place for backward in run.events.backwards]
    for attempt in {attempt.handler: attempt for attempt in run.events.attempts}.values():
        if not is_here(run, attempt.place):
            continue
        if _drops_the_frames(attempt.handler):
            yield Dismissed("TML306", attempt.place, "the handler clears the traceback")
            continue
        is_oom = _is_about_memory(run, attempt.handler)
        if is_oom:
            yield from _retries(run, attempt)
        if is_oom or any(place.time in attempt.body for place in work):
            yield from _stored(run, attempt)


def _retries(run: Run, attempt: Attempt) -> Iterator[Verdict]:
    function = attempt.place.function
    attempted = _calls(run, attempt, attempt.body)
    depth = len(attempt.place.calls)
    passes = [
        forward.place for forward in run.events.forwards if forward.is_direct and forward.inputs and forward.nodes
    ]
    passes += [backward.place for backward in run.events.backwards]
    heavy = {place.route[depth] for place in passes if place.time in attempt.handling}
    outermost = {
        _callee(call)
        for call in attempted
        if (call.node is getattr(call.statement, "value", None) and not isinstance(call.statement, ir.Evaluate))
        or len(attempted) == 1
    }
    results = {_assigned_by(call) for call in attempted} - {None}
    for call in _calls(run, attempt, attempt.handling):
        name = _callee(call)
        is_heavy = call.node in heavy or (_assigned_by(call) in results and _is_a_fallback(run, call))
        is_recursive = function is not None and name.rpartition(".")[2] == function.name and name.count(".") <= 1
        if is_recursive or is_heavy or (name in outermost and _may_hold_tensors(run, call)):
            if _goes_on_on_the_host(run, attempt, call):
                yield Dismissed("TML306", attempt.place, "it tries again on the host, and needs no room on the device")
                return
            yield Candidate(
                call.node,
                finding(
                    "TML306",
                    "warning",
                    call.module,
                    call.node,
                    f"`{name}` retries the work inside the out-of-memory handler.",
                    "Until the handler ends, the exception's traceback holds the failed attempt's tensors, so "
                    "the retry has less room.",
                    "Set a flag in the handler, and retry after it.",
                    [
                        step(attempt.place, "the exception is alive from here"),
                        step(call, "the work is tried again here"),
                    ],
                ),
            )
            return
    yield Dismissed("TML306", attempt.place, "the handler does not try the work again")


def _kept_for_the_next_try(run: Run, attempt: Attempt) -> list[tuple[Place, ir.Expr]]:
    """`last_error = error`, in a loop that goes on to try again."""
    handler, place = attempt.handler, attempt.place
    leaves = any(
        isinstance(each, ir.Return) or getattr(each, "kind", "") in ("raise", "break") for each in handler.body
    )
    if leaves or not place.iterations or not _is_about_memory(run, handler):
        return []
    return [
        (replace(place, node=each, statement=each), each.targets[0])
        for each in ir.statements_in(handler.body)
        if isinstance(each, ir.Assign)
        and isinstance(each.targets[0], ir.Name)
        and run.events.last_value(each.value) is attempt.exception
    ]


def _stored(run: Run, attempt: Attempt) -> Iterator[Verdict]:
    exception = attempt.exception
    kept = [
        (store.place, store.target)
        for store in run.events.stores
        if store.loops and any(item.data is exception for item in store.kept)
    ]
    kept += [(write.place, write.target) for write in run.events.attribute_writes if write.value is exception]
    kept += _kept_for_the_next_try(run, attempt)
    for place, target in kept:
        if is_here(run, place) and target is not None:
            yield Candidate(
                place.node,
                finding(
                    "TML306",
                    "warning",
                    place.module,
                    span_of(place),
                    f"{quoted(place, target)} keeps the exception, and with it every frame that it passed through.",
                    "The local tensors of the failed call, graphs included, stay for as long as the exception does.",
                    "Keep `str(error)` or `traceback.format_exc()` instead.",
                    [step(attempt.place, "the exception is caught here"), step(place, "it is kept here")],
                ),
            )
