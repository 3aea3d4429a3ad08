"""TML401: gradients are zeroed rather than set to None."""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.checks.candidates import (
    Candidate,
    Dismissed,
    Verdict,
    finding,
    is_here,
    quoted,
)
from torchmemlint.checks.scale import file_calls, has_few_weights, looks_small, runs_nothing_large
from torchmemlint.checks.wishes import wish
from torchmemlint.flow.state.events import (
    GradientReset,
)
from torchmemlint.flow.state.graph import Link, ancestors
from torchmemlint.flow.state.places import GuardKind, Loop, Place
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    Box,
    Data,
    Holder,
    Instance,
    Role,
    contents,
    is_exact,
    items_of,
    options_of,
)
from torchmemlint.model.findings import Level
from torchmemlint.model.options import OLD_FLOOR_MESSAGE
from torchmemlint.syntax import ir

_NONE_BY_DEFAULT = (2, 0)
_HAS_SET_TO_NONE = (1, 7)
_MOVE_IT = "It saves most before the forward pass, so move it there too."


def check(run: Run) -> Iterator[Verdict]:
    first_bare: dict[object, ir.Node] = {}
    for reset in run.events.gradient_resets:
        place, call = reset.place, reset.place.node
        if reset.to_none or not is_here(run, place) or not isinstance(call, ir.Call):
            continue
        verdict = _by_hand(reset) if reset.by_hand else _of_zero_grad(run, reset, call)
        if isinstance(verdict, str):
            yield Dismissed("TML401", place, verdict)
        elif verdict is not None:
            level, message, advice = verdict
            is_bare = level == "warning" and reset.to_none is None
            if is_bare and place.iterations and first_bare.setdefault(place.loops[-1], call) is not call:
                yield Dismissed("TML401", place, "an earlier call in this loop is reported")
                continue
            if _follows_the_forward_pass(run, reset):
                advice = f"{advice} {_MOVE_IT}"
            can_edit = reset.by_hand or (run.options.torch_version or _HAS_SET_TO_NONE) >= _HAS_SET_TO_NONE
            cost = "A full set of gradients stays through the forward pass, where the activations peak."
            found = finding("TML401", level, place.module, call, message, cost, advice)
            yield Candidate(call, found, [wish("set_to_none", call) if can_edit else None])


def _by_hand(reset: GradientReset) -> tuple[Level, str, str] | str:
    if not reset.place.iterations:
        return "it runs once"
    if _is_the_choice_of_a_caller(reset):
        return "the caller chooses, through `set_to_none`"
    if not _clears_a_whole_set(reset):
        return "it zeroes the gradient of one input, or of a chosen few"
    message = f"{quoted(reset.place, reset.place.node)} zeroes a gradient and keeps its memory."
    return "note", message, "Set `.grad = None`, or call `zero_grad(set_to_none=True)`."


def _of_zero_grad(run: Run, reset: GradientReset, call: ir.Call) -> tuple[Level, str, str] | str | None:
    version, advice = run.options.torch_version or _NONE_BY_DEFAULT, "Pass `set_to_none=True`."
    if reset.to_none is None and version >= _NONE_BY_DEFAULT:
        return None
    if _has_nothing_to_keep(run, reset):
        return "the gradients are sparse, or there are none yet"
    if _must_stay_in_place(run):
        return "a CUDA graph or a flat buffer needs the gradients to stay where they are"
    if reset.to_none is False:
        is_written_out = bool(call.arguments) and isinstance(call.arguments[0].value, ir.Literal)
        message = "`set_to_none=False` zeroes the gradients and keeps their memory."
        return ("warning", message, advice) if is_written_out else "the caller chooses, through `set_to_none`"
    if run.options.is_only_a_floor:
        or_pass = ", or pass `set_to_none=True`" if version >= _HAS_SET_TO_NONE else ""
        return "note", OLD_FLOOR_MESSAGE, f"Require torch 2.0 or later{or_pass}."
    if version < _HAS_SET_TO_NONE:
        return "the torch that this project asks for has no `set_to_none`"
    if _is_slight(run, reset):
        return "the gradients are small, or freeing them here would not lower the peak"
    if _follows_the_forward_pass(run, reset) or runs_nothing_large(run):
        return "note", OLD_FLOOR_MESSAGE, "Require torch 2.0 or later, or pass `set_to_none=True`."
    release = f"{version[0]}.{version[1]}"
    message = f"On torch {release}, which this project asks for, a bare `zero_grad()` keeps the gradients' memory."
    return "warning", message, advice


def _must_stay_in_place(run: Run) -> bool:
    assigned = (write.value for write in run.events.attribute_writes if write.target.name == "grad")
    are_views = any(
        isinstance(value, Data) and value.shares and value.role is not Role.GRADIENT and not value.is_detached
        for value in assigned
    )
    return are_views or file_calls(run, ("CUDAGraph", "make_graphed_callables"))


def _is_slight(run: Run, reset: GradientReset) -> bool:
    """The gradients are small, or freeing them here would not lower the peak."""
    are_small = looks_small(run) or has_few_weights(run) or _fits_a_few_tensors(run, reset)
    return are_small or _saves_little(run, reset)


def _saves_little(run: Run, reset: GradientReset) -> bool:
    """Nothing is trained, or gradients are accumulated and so are mostly there anyway."""
    place, events = reset.place, run.events
    loop = next((loop for loop in reversed(place.loops) if loop.is_long), None)
    is_seldom = loop is not None and (
        GuardKind.PERIODIC in place.guards_within(loop) or (loop.has_inner_work and not loop.steps_optimizer)
    )
    if loop is None and (place.in_constructor or events.backward_after(place) is not None):
        return True  # It comes before the training loop.
    if loop is not None and any(_accumulates(each.place, loop) for each in events.backwards):
        return True
    is_of_a_model = getattr(reset.target, "is_module", False)
    return is_seldom or (is_of_a_model and bool(events.backwards or events.forwards) and not events.optimizer_steps)


def _accumulates(backward: Place, step: Loop) -> bool:
    """It is in an inner loop over a step's micro-batches."""
    inner = backward.loops[backward.loops.index(step) + 1 :] if backward.within(step) else []
    return step.steps_optimizer and any(loop.is_long and not loop.steps_optimizer for loop in inner)


def _fits_a_few_tensors(run: Run, reset: GradientReset) -> bool:
    """`Adam([pose, shift])`, as opposed to an optimizer of a model's parameters."""
    made = next((call for call in run.events.outside_calls if call.result is reset.target), None)
    listed = made.arguments.get(0, "params") if made else None
    if not isinstance(listed, Box) or not is_exact(listed) or not listed.fields:
        return False
    return all(isinstance(each, Data) and each.role is Role.NONE for each in items_of(listed))


def _has_nothing_to_keep(run: Run, reset: GradientReset) -> bool:
    """The gradients are sparse, or what owns them was only just built."""
    target, place = reset.target, reset.place
    if isinstance(target, Data) and target.origin.endswith("SparseAdam"):
        return True
    if not isinstance(target, Holder) or target.is_foreign or target.escaped or place.loops_outlived_by(target.born):
        return False
    is_built_here = (isinstance(target, Instance) and target.is_module and target.initialised) or (
        isinstance(target, Data) and target.role in (Role.LAYER, Role.OPTIMIZER)
    )
    return is_built_here and not any(target.time < other.place.time < place.time for other in run.events.backwards)


def _follows_the_forward_pass(run: Run, reset: GradientReset) -> bool:
    """No model, and nothing that could be one, runs between it and the next backward pass."""
    following, time = run.events.backward_after(reset.place), reset.place.time
    if following is None:
        return False
    later = (node for node in ancestors(following.roots, since=time) if node.place.time > time)
    return not any(node.link in (Link.FORWARD, Link.UNKNOWN) for node in later) and not any(
        time < forward.place.time < following.place.time for forward in run.events.forwards
    )


def _clears_a_whole_set(reset: GradientReset) -> bool:
    """As opposed to the gradient of one input, or a chosen few that are masked before the step."""
    iteration, target = reset.place.iterations[-1], reset.target
    is_element = iteration.element is not None and target in (
        *options_of(iteration.element),
        *contents(iteration.element),
    )
    is_parameter = isinstance(target, Data) and target.role is Role.PARAMETER
    return (is_element or is_parameter) and not reset.place.guards_within(iteration.loop) - {GuardKind.ABSENT}


def _is_the_choice_of_a_caller(reset: GradientReset) -> bool:
    """An implementation of `zero_grad(set_to_none)` has to have a branch that zeroes."""
    function = reset.place.function
    return function is not None and any("to_none" in name.lower() for name in function.parameters)
