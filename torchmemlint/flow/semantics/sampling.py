"""Loops that sample: a diffusion's steps from noise, and a decoder's choice of one token after another."""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.flow.semantics.guessing import calls_since, is_named_like_a_pass, may_run_a_model, take_for_a_model
from torchmemlint.flow.state.events import OutsideCall
from torchmemlint.flow.state.graph import ancestors
from torchmemlint.flow.state.heap import Changes
from torchmemlint.flow.state.places import Loop, LoopKind
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import Box, Value, contents, nodes_in, parts_of
from torchmemlint.syntax import ir
from torchmemlint.syntax.outline import last_name

_CHOICES = ("multinomial", "Categorical")
_BEST = ("argmax", "topk")


def is_over_timesteps(run: Run, loop: Loop) -> bool:
    """It counts down; or its model is given a time, which `torch.full` makes or which comes with noise."""
    calls = [node for node in ir.walk([loop.header]) if isinstance(node, ir.Call)]
    steps = (call.arguments[2].value for call in calls if ir.called_name(call) == "range" and call.arguments[2:])
    if "reversed" in map(ir.called_name, calls) or any(map(_is_negative, steps)):
        return True
    passes = [each for each in run.events.forwards if each.place.within(loop)]
    if passes and not any(is_given_a_time(each.inputs, around) for each in passes for around in each.place.loops):
        return False
    filled = (call.arguments.get(1, "fill_value") for call in run.events.outside_calls if call.name == "torch.full")
    if any(value is not None and loop in value.varies for value in filled):
        return True
    home = loop.start and loop.start.function
    draws = (call.place for call in run.events.outside_calls if call.name.startswith("torch.randn"))
    return any(place.within(loop) or (home is not None and place.function is home) for place in draws)


def _is_negative(number: ir.Expr) -> bool:
    is_literal = isinstance(number, ir.Literal) and isinstance(number.value, int) and number.value < 0
    return is_literal or isinstance(number, ir.Unary)


def learn_from_sampling(run: Run, loop: Loop, began: int, mark: int) -> None:
    """With no model in sight, it is what gives the scores to draw from, or the next state of a diffusion."""
    if not loop.is_long or loop.runs_model or loop.is_unwritten:
        return
    calls = calls_since(run, began)[::-1]
    possible = [
        call for call in calls if may_run_a_model(call) and call.arguments.values and is_named_like_a_pass(run, call)
    ]
    if not possible or any(getattr(call.receiver, "is_module", False) for call in possible):
        return
    possible.sort(key=lambda call: call.name != "__call__")  # A method may only add the noise.
    choices = (*_CHOICES, *_BEST) if loop.kind is LoopKind.COUNT else _CHOICES
    scores = [call.receiver or call.arguments.get(0) for call in calls if last_name(call.name) in choices]
    model = next(_leading_to(list(filter(None, scores)), possible, began), None)
    if model is None:
        states = _carried(run.heap.earlier_values(mark))
        denoisers = [call for call in possible if is_given_a_time(call.arguments.values, loop)]
        model = next(_leading_to(states, denoisers, began), None)
        model = model if model and is_over_timesteps(run, loop) else None
    if model is not None:
        loop.may_lack_a_model = True
        take_for_a_model(run, model)


def _carried(earlier: Changes) -> list[Value]:
    """The new values of what had one before this pass."""
    return [new for (holder, key), old in earlier.items() if old is not None and (new := holder.fields.get(key))]


def is_given_a_time(given: list[Value], loop: Loop) -> bool:
    """Beside the state, a value that follows the loop's variable, and that no model has computed."""
    others = [*given[1:], *(part for first in given[:1] if type(first) is Box for part in parts_of(first))]
    return any(loop in each.varies and not any(data.forward for data in contents(each)) for each in others)


def _leading_to(values: list[Value], calls: list[OutsideCall], began: int) -> Iterator[OutsideCall]:
    past = set(ancestors(nodes_in(values), since=began))
    return (call for call in calls if not past.isdisjoint(nodes_in([call.result])))
