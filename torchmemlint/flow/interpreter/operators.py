"""Binary operators and subscripts' keys, which expressions and assignments share."""

from __future__ import annotations

from torchmemlint.flow.semantics import items, tensors
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    Arguments,
    Box,
    Const,
    Instance,
    Plain,
    Value,
    is_computed,
    options_of,
    varying,
)
from torchmemlint.syntax import ir


def evaluate_key(run: Run, expr: ir.Subscript) -> Value:
    keys = [run.evaluate(index) for index in expr.indices]
    return keys[0] if len(keys) == 1 else Plain(varies=varying(keys))


def combine(run: Run, operator: str, left: Value, right: Value, at: ir.Node) -> Value:
    boxes = [option for side in (left, right) for option in options_of(side) if type(option) is Box]
    if type(left) is Const and isinstance(left.value, str):
        if operator == "Add" and type(right) is Const:
            return Const(left.value + str(right.value))
        return Plain(is_text=True, varies=varying([right]))
    # In `loss * settings.get("weight")` the setting is a number, though other settings are lists.
    is_scaling = operator == "Multiply" and (is_computed(left) or is_computed(right))
    if boxes and operator in ("Add", "BitOr", "Multiply") and not is_scaling:
        joined = run.box(boxes[0].kind, is_open=True, varies=varying(boxes if operator == "Multiply" else ()))
        for position, side in enumerate((left, right) if operator != "Multiply" else boxes):
            items.copy_items(run, joined, side, (at, position))
        return joined
    method, owners = _METHODS.get(operator), options_of(left)
    if method and owners and all(type(each) is Instance and each.cls.method(method) for each in owners):
        return run.join([run.call_method(each, method, Arguments(at, [right])) for each in owners[-2:]])
    result = tensors.arithmetic(run, operator, [left, right], at)
    if operator == "Modulo" and not is_computed(result) and not getattr(left, "is_text", False):
        return Plain(varies=result.varies, is_remainder=True)
    return result


_METHODS = {"Add": "__add__", "Subtract": "__sub__", "Multiply": "__mul__", "Divide": "__truediv__"}
