"""Evaluates expressions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torchmemlint.flow import assignments, attributes, calls, conditions, containers, loops, names, tensors
from torchmemlint.flow.run import Run
from torchmemlint.flow.values import (
    ITEM,
    LOOSE,
    NONE,
    PLAIN,
    Box,
    Const,
    Func,
    Plain,
    Value,
    options_of,
    truth,
    varying,
)
from torchmemlint.syntax import ir


def evaluate(run: Run, expr: ir.Expr) -> Value:
    if len(run.calls) > 1 or len(run.iterations) > 3:
        run.work += 1
    if not run.iterations and run.frame.module is not run.root_module:
        run.setup_work += 1
    # Four in five expressions are of these kinds, and this is the interpreter's hottest function.
    if type(expr) is ir.Name:
        value = run.frame.fields.get(expr.id) if not run.frame.declared else None
        value = value or names.read(run, expr)
    elif type(expr) is ir.Attribute:
        value = attributes.read(run, evaluate(run, expr.value), expr.name, expr)
    elif type(expr) is ir.Call:
        value = calls.evaluate_call(run, expr)
    else:
        value = _EVALUATORS[type(expr)](run, expr)
    run.seen[expr].append(value)
    return value


def _formatted(run: Run, expr: ir.Formatted) -> Value:
    parts = [evaluate(run, part) for part in expr.parts]
    texts = [str(part.value) for part in parts if isinstance(part, Const)]
    return Const("".join(texts)) if len(texts) == len(parts) else Plain(is_text=True, varies=varying(parts))


def _slice(run: Run, expr: ir.Slice) -> Value:
    return Plain(varies=varying([evaluate(run, bound) for bound in (expr.lower, expr.upper) if bound]))


def _subscript(run: Run, expr: ir.Subscript) -> Value:
    return containers.read_item(run, evaluate(run, expr.value), evaluate_key(run, expr), expr)


def evaluate_key(run: Run, expr: ir.Subscript) -> Value:
    keys = [evaluate(run, index) for index in expr.indices]
    return keys[0] if len(keys) == 1 else Plain(varies=varying(keys))


def _binary(run: Run, expr: ir.Binary) -> Value:
    return combine(run, expr.operator, evaluate(run, expr.left), evaluate(run, expr.right), expr)


def combine(run: Run, operator: str, left: Value, right: Value, at: ir.Node) -> Value:
    boxes = [option for side in (left, right) for option in options_of(side) if isinstance(option, Box)]
    if boxes and operator in ("Add", "BitOr", "Multiply"):
        joined = run.box(boxes[0].kind, is_open=True)
        for position, side in enumerate((left, right) if operator != "Multiply" else boxes):
            containers.copy_items(run, joined, side, (at, position))
        return joined
    if isinstance(left, Const) and isinstance(left.value, str):
        if operator == "Add" and isinstance(right, Const):
            return Const(left.value + str(right.value))
        return Plain(is_text=True, varies=varying([right]))
    return tensors.arithmetic(run, operator, [left, right], at)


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
        return Plain(varies=value.varies) if decided is None else Const(not decided)
    return value if expr.operator == "Await" else tensors.arithmetic(run, expr.operator, [value], expr)


def _conditional(run: Run, expr: ir.Conditional) -> Value:
    results: list[Value] = []

    def arm(chosen: ir.Expr, other: ir.Expr) -> bool:
        value = evaluate(run, chosen)
        # In `x.item() if c else x`, the test tells whether x is a tensor, however it is spelled.
        code_of = run.frame.module.code_of
        plain = [option for option in options_of(value) if isinstance(option, (Const, Plain))]
        is_converted = code_of(other).startswith((f"{code_of(chosen)}.item(", f"{code_of(chosen)}.detach("))
        results.append(run.join(plain) if plain and is_converted else value)
        return True

    conditions.branch(run, expr.test, lambda: arm(expr.body, expr.orelse), lambda: arm(expr.orelse, expr.body))
    return run.join(results)


def _display(run: Run, expr: ir.Display) -> Value:
    values = [evaluate(run, item) for item in expr.items]
    box = run.box(expr.kind, varies=varying(values), is_fixed=bool(values))
    for position, (item, value) in enumerate(zip(expr.items, values, strict=True)):
        if isinstance(item, ir.Starred):
            box.is_open = True
            value = loops.any_element(run, value, item)
        box.fields[(LOOSE, item) if box.is_open else (ITEM, position)] = value
    return box


def _dict(run: Run, expr: ir.DictDisplay) -> Value:
    box = run.box("dict")
    for key_expr, value_expr in expr.items:
        key = evaluate(run, key_expr) if key_expr else None
        value = evaluate(run, value_expr)
        if key is None:
            containers.copy_items(run, box, value, value_expr)
        else:
            box.fields[containers.slot_for(key, value_expr)] = value
    return box


def _walrus(run: Run, expr: ir.Walrus) -> Value:
    value = evaluate(run, expr.value)
    assignments.assign(run, expr.target, value, expr.value)
    return value


def _yield(run: Run, expr: ir.Yield) -> Value:
    value = evaluate(run, expr.value) if expr.value else NONE
    run.frame.yields.append(loops.any_element(run, value, expr) if expr.delegates else value)
    return PLAIN


_EVALUATORS: dict[type, Callable[[Run, Any], Value]] = {
    ir.Literal: lambda run, expr: Const(expr.value),
    ir.Formatted: _formatted,
    ir.Subscript: _subscript,
    ir.Slice: _slice,
    ir.Binary: _binary,
    ir.Logical: _logical,
    ir.Compare: lambda run, expr: conditions.compare(run, expr),
    ir.Unary: _unary,
    ir.Conditional: _conditional,
    ir.Display: _display,
    ir.DictDisplay: _dict,
    ir.Starred: lambda run, expr: evaluate(run, expr.value),
    ir.Comprehension: lambda run, expr: loops.comprehension(run, expr),
    ir.Function: lambda run, expr: Func(run.frame.module, expr, run.frame),
    ir.Walrus: _walrus,
    ir.Yield: _yield,
}
