"""TML401: gradients are zeroed rather than set to None."""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.checks import edits
from torchmemlint.checks.candidates import Candidate, finding, is_here, quoted
from torchmemlint.flow.events import GradientReset
from torchmemlint.flow.places import GuardKind
from torchmemlint.flow.run import Run
from torchmemlint.flow.values import Data, Holder, Instance, Role, contents, options_of
from torchmemlint.model.findings import Edit, Fix, Level
from torchmemlint.syntax import ir

_NONE_BY_DEFAULT = (2, 0)
_HAS_SET_TO_NONE = (1, 7)


def check(run: Run) -> Iterator[Candidate]:
    version = run.options.torch_version
    for reset in run.events.gradient_resets:
        place, call = reset.place, reset.place.node
        if reset.to_none or not is_here(run, place) or not isinstance(call, ir.Call):
            continue
        level: Level = "warning"
        advice = "Pass `set_to_none=True`."
        if reset.by_hand:
            if not place.iterations or _is_the_choice_of_a_caller(reset):
                continue
            level = "warning" if _clears_a_whole_set(reset) else "note"
            message, advice = (
                f"{quoted(place, call)} zeroes a gradient and keeps its memory.",
                "Set `.grad = None`, or call `zero_grad(set_to_none=True)`.",
            )
        elif reset.to_none is False:
            if not call.arguments or not isinstance(call.arguments[0].value, ir.Literal):
                continue
            message = "`set_to_none=False` zeroes the gradients and keeps their memory."
        elif version is not None and version < _NONE_BY_DEFAULT:
            message = (
                f"On torch {version[0]}.{version[1]}, which this project admits, a bare `zero_grad()` keeps the "
                "gradients' memory."
            )
            advice = (
                advice if version >= _HAS_SET_TO_NONE else "Require torch 1.7 or later, and pass `set_to_none=True`."
            )
        else:
            continue
        if not reset.by_hand and _has_nothing_to_keep(run, reset):
            continue
        if _follows_the_forward_pass(run, reset):
            advice += " It saves most before the forward pass, so move it there too."
        edit = _edit(reset, call) if reset.by_hand or version is None or version >= _HAS_SET_TO_NONE else None
        cost = "A full set of gradients stays through the forward pass, where the activations peak."
        fixes = [Fix(False, "Set the gradients to None", (edit,)) if edit else None]
        yield Candidate(call, finding("TML401", level, place.module, call, message, cost, advice, fixes=fixes))


def _has_nothing_to_keep(run: Run, reset: GradientReset) -> bool:
    """The gradients are sparse, or what owns them was only just built."""
    target, place = reset.target, reset.place
    if isinstance(target, Data) and target.has_sparse_gradients:
        return True
    if not isinstance(target, Holder) or target.is_foreign or target.escaped or place.loops_outlived_by(target.born):
        return False
    is_built_here = (isinstance(target, Instance) and target.is_module and target.initialised) or (
        isinstance(target, Data) and target.role in (Role.LAYER, Role.OPTIMIZER)
    )
    return is_built_here and not any(target.time < other.place.time < place.time for other in run.events.backwards)


def _follows_the_forward_pass(run: Run, reset: GradientReset) -> bool:
    following = run.events.backward_after(reset.place)
    return following is not None and any(
        root.from_call and root.place.time < reset.place.time for root in following.roots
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
    return function is not None and "to_none" in reset.place.module.code[function.header : function.body].lower()


def _edit(reset: GradientReset, call: ir.Call) -> Edit | None:
    module, statement = reset.place.module, reset.place.statement
    if not reset.by_hand:
        if not call.arguments:
            return edits.add_argument(module, call, "set_to_none=True")
        return edits.replace(module, call.arguments[0].value.start, call.arguments[0].end, "True")
    gradient = call.func
    while isinstance(gradient, ir.Attribute) and gradient.name != "grad":
        gradient = gradient.value
    if isinstance(gradient, ir.Attribute) and ir.is_discarded(call, statement):
        return edits.replace(module, gradient.end, call.end, " = None")
    return None
