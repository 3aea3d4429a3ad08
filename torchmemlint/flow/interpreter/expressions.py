"""Evaluates expressions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torchmemlint.flow.interpreter import assignments, attributes, calls, conditions, loops, names, operators, screening
from torchmemlint.flow.semantics import containers, hooks, items, tensors
from torchmemlint.flow.state.places import LoopKind
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    ITEM,
    LOOSE,
    NONE,
    Box,
    Const,
    Func,
    Generator,
    Partial,
    Plain,
    Simple,
    Value,
    contents,
    options_of,
    slot_for,
    truth,
    varying,
)
from torchmemlint.syntax import ir

_FREE_LOOP_DEPTH = 3


def evaluate(run: Run, expr: ir.Expr) -> Value:
    stack = run.stack
    # The root's own statements are free, however many; a nest of loops is not, as each level multiplies the passes.
    if len(stack.calls) > stack.own_calls or len(stack.iterations) > _FREE_LOOP_DEPTH:
        run.budget.spent += 1
    # Four in five expressions are of these kinds, and this is the interpreter's hottest function.
    if type(expr) is ir.Name:
        value = stack.frame.fields.get(expr.id) if not stack.frame.declared else None
        value = value or names.read(run, expr)
    elif type(expr) is ir.Attribute:
        value = attributes.read(run, evaluate(run, expr.value), expr.name, expr)
    elif type(expr) is ir.Call:
        value = calls.evaluate_call(run, expr)
    else:
        value = _EVALUATORS[type(expr)](run, expr)
    run.events.seen[expr].append(value)
    return value


def _formatted(run: Run, expr: ir.Formatted) -> Value:
    parts = [evaluate(run, part) for part in expr.parts]
    texts = [str(part.value) for part in parts if type(part) is Const]
    return Const("".join(texts)) if len(texts) == len(parts) else Plain(is_text=True, varies=varying(parts))


def _slice(run: Run, expr: ir.Slice) -> Value:
    return Plain(varies=varying([evaluate(run, bound) for bound in (expr.lower, expr.upper) if bound]))


def _subscript(run: Run, expr: ir.Subscript) -> Value:
    return items.read_item(run, evaluate(run, expr.value), operators.evaluate_key(run, expr), expr)


def _binary(run: Run, expr: ir.Binary) -> Value:
    return operators.combine(run, expr.operator, evaluate(run, expr.left), evaluate(run, expr.right), expr)


def _logical(run: Run, expr: ir.Logical) -> Value:
    left = evaluate(run, expr.left)
    decided = truth(left)
    stops_on = expr.operator == "Or"
    if decided is stops_on:
        return left
    right = evaluate(run, expr.right)
    if decided is not None or truth(right) is stops_on:
        return right if decided is not None or not stops_on or right is not NONE else left
    return run.join([left, right])


def _unary(run: Run, expr: ir.Unary) -> Value:
    value = evaluate(run, expr.value)
    if expr.operator == "Not":
        decided = truth(value)
        return (
            Plain(varies=value.varies, is_about_device=getattr(value, "is_about_device", False))
            if decided is None
            else Const(not decided)
        )
    return value if expr.operator == "Await" else tensors.arithmetic(run, expr.operator, [value], expr)


def _conditional(run: Run, expr: ir.Conditional) -> Value:
    results: list[Value] = []

    def arm(chosen: ir.Expr, other: ir.Expr) -> bool:
        value = evaluate(run, chosen)
        # In `x.item() if c else x`, the test tells whether x is a tensor, however it is spelled.
        is_cut = ir.is_same(screening.cut_from(other), chosen)
        plain = [option for option in options_of(value) if isinstance(option, Simple)] if is_cut else []
        is_screened = is_cut and screening.may_ask_its_type(expr.test, chosen)
        if is_screened and ir.called_name(other) in ("item", "float"):
            # A number is expected, so the lists and dicts that it could also be do not come this way.
            value = run.join([option for option in options_of(value) if type(option) is not Box] or [value])
        results.append(run.join(plain) if plain else screening.in_doubt(run, value, chosen) if is_screened else value)
        return True

    conditions.branch(run, expr.test, lambda: arm(expr.body, expr.orelse), lambda: arm(expr.orelse, expr.body))
    return run.join(results)


def _display(run: Run, expr: ir.Display) -> Value:
    values = [evaluate(run, item) for item in expr.items]
    box = run.box(expr.kind, varies=varying(values), is_fixed=bool(values))
    for position, (item, value) in enumerate(zip(expr.items, values, strict=True)):
        if type(item) is ir.Starred:
            box.is_open = True
            value = containers.collect(run, value, item) if type(value) is Generator else value
            box.is_fixed &= items.length_of(value)[0] is LoopKind.FIXED
            value = items.any_element(run, value, item)
        box.fields[(LOOSE, item) if box.is_open else (ITEM, position)] = value
    return box


def _dict(run: Run, expr: ir.DictDisplay) -> Value:
    box = run.box("dict")
    for key_expr, value_expr in expr.items:
        key = evaluate(run, key_expr) if key_expr else None
        value = evaluate(run, value_expr)
        if key is None:
            items.copy_items(run, box, value, value_expr)
        else:
            slot = slot_for(key, value_expr)
            box.fields[slot] = value
            if type(key) is not Const:
                box.keys = {**(box.keys or {}), slot: key}
        box.varies |= value.varies
    return box


def _lambda(run: Run, expr: ir.Function) -> Value:
    """`lambda value=loss: ...` holds the loss from now on, as a partial would."""
    function = Func(run.stack.frame.module, expr, run.stack.frame)
    defaults = {each.name: evaluate(run, each.default) for each in expr.parameters if each.default is not None}
    results = {name: value for name, value in defaults.items() if any(data.forward for data in contents(value))}
    return Partial(function, [], results) if results else function


def _walrus(run: Run, expr: ir.Walrus) -> Value:
    value = evaluate(run, expr.value)
    assignments.assign(run, expr.target, value, expr.value)
    return value


def _yield(run: Run, expr: ir.Yield) -> Value:
    value, frame = evaluate(run, expr.value) if expr.value else NONE, run.stack.frame

    def hand_on(element: Value) -> bool:
        frame.yields.append((element, run.stack.iterations))
        frame.yields_without_grad |= run.heap.grad is False
        return True

    if expr.delegates and containers.is_lazy(value):
        run.iterate(value, expr, hand_on)
    else:
        frame.delegates |= expr.delegates
        hand_on(items.any_element(run, value, expr) if expr.delegates else value)
    if not run.stack.calls:
        # The block under a context manager runs here, and with it the hooks that were registered for it.
        for hook in hooks.registering_others(run):
            loops.fire_unseen(run, hook)
    return frame.sent or run.unknown(expr)


_EVALUATORS: dict[type, Callable[[Run, Any], Value]] = {
    ir.Literal: lambda run, expr: Const(expr.value),
    ir.Formatted: _formatted,
    ir.Subscript: _subscript,
    ir.Slice: _slice,
    ir.Binary: _binary,
    ir.Logical: _logical,
    ir.Compare: conditions.compare,
    ir.Unary: _unary,
    ir.Conditional: _conditional,
    ir.Display: _display,
    ir.DictDisplay: _dict,
    ir.Starred: lambda run, expr: evaluate(run, expr.value),
    ir.Comprehension: loops.comprehension,
    ir.Function: _lambda,
    ir.Walrus: _walrus,
    ir.Yield: _yield,
}
