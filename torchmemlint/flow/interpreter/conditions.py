"""Branches: deciding a test where the facts allow, and narrowing types."""

from __future__ import annotations

from collections.abc import Callable

from torchmemlint.flow.interpreter import guards, names
from torchmemlint.flow.interpreter.guards import last_value, type_test
from torchmemlint.flow.semantics import kinds, tensors
from torchmemlint.flow.semantics.slots import has_weights
from torchmemlint.flow.state.places import Guard, GuardKind
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    NONE,
    PLAIN,
    Box,
    ClassRef,
    Const,
    Data,
    Either,
    Func,
    Holder,
    Instance,
    Role,
    Value,
    is_none,
    items_of,
    options_of,
    truth,
)
from torchmemlint.syntax import ir


def compare(run: Run, expr: ir.Compare) -> Value:
    left, right = run.evaluate(expr.left), run.evaluate(expr.right)
    negated = expr.operator in ("IsNot", "NotEqual", "NotIn")
    outcomes: set[bool | None] = {None}
    if expr.operator in ("Is", "IsNot", "Equal", "NotEqual"):
        outcomes = {_same(first, second) for first in options_of(left) for second in options_of(right)}
    elif expr.operator in ("In", "NotIn") and type(right) is Box and _cannot_have_changed(right, expr.right):
        found = {_same(left, item) for item in items_of(right)}
        outcomes = {True} if True in found else found
    if len(outcomes) == 1 and None not in outcomes:
        return Const(outcomes.pop() != negated)
    if expr.operator in ("Is", "IsNot", "In", "NotIn"):
        return PLAIN
    return tensors.compared(run, [left, right], expr)


def _cannot_have_changed(box: Box, written: ir.Expr) -> bool:
    """A tuple, or a list or a set that is written out in the test."""
    return not box.is_open and (box.kind == "tuple" or type(written) is ir.Display)


def _same(left: Value, right: Value) -> bool | None:
    if type(right) is not Const or right.is_setting:
        return None
    if type(left) is Const:
        return None if left.is_setting else bool(left.value == right.value)
    if right.value is not None or (isinstance(left, Holder) and left.is_foreign):
        return None
    if type(left) is Data:
        is_known = left.is_tensor or left.is_module or left.role is Role.OPTIMIZER
        return False if is_known and left.role is not Role.GRADIENT else None
    return False if isinstance(left, (Box, Instance, Func, ClassRef)) else None


def _narrow(run: Run, test: ir.Expr, holds: bool) -> None:
    if type(test) is ir.Unary and test.operator == "Not":
        _narrow(run, test.value, not holds)
    elif type(test) is ir.Logical and not type_test(run, test):
        # A failed `is_tensor(x) and x.numel() == 1` is taken to mean no tensor: when unsure, say less.
        if (test.operator == "And") == holds or not holds:
            _narrow(run, test.left, holds)
            _narrow(run, test.right, holds)
    elif (found := type_test(run, test)) and isinstance(found[0], ir.Name):
        name, types = found[0].id, found[1]
        scope = names.scope_holding(run, name)
        if scope is None:
            return
        no_tensor = types <= kinds.PLAIN_TYPES if holds else bool(types & kinds.TENSOR_TYPES)
        kept: list[Value] = []
        for option in options_of(scope.fields[name]):
            if type(option) is Data and no_tensor and not option.is_module:
                kept.append(run.data(run.place(test), varies=option.varies))
            elif kinds.is_instance(option, types) is not (not holds):
                kept.append(option)
        if kept:
            run.heap.write(scope, name, run.join(kept))


def _forget_absent_model(run: Run, test: ir.Expr, holds: bool) -> None:
    """Where `if model is not None:` is not taken, there is no model in the variable."""
    if type(test) is ir.Unary and test.operator == "Not":
        test, holds = test.value, not holds
    if type(test) is ir.Compare and test.operator in ("Is", "IsNot") and is_none(last_value(run, test.right)):
        holds, test = holds == (test.operator == "IsNot"), test.left
    if holds or not isinstance(test, (ir.Name, ir.Attribute)):
        return
    value = last_value(run, test)
    if type(value) is not Either or not any(map(is_none, value.options)) or not any(map(has_weights, value.options)):
        return
    if type(test) is ir.Name:
        holder: Value | None = names.scope_holding(run, test.id)
        key = test.id
    else:
        holder, key = last_value(run, test.value), test.name
    if isinstance(holder, Holder):
        run.heap.write(holder, key, NONE)


def assume(run: Run, statement: ir.Assert) -> bool:
    """`assert not value.requires_grad` is the one assertion that tells anything."""
    test = statement.test
    negated = test.value if type(test) is ir.Unary and test.operator == "Not" else None
    if type(negated) is ir.Attribute and negated.name == "requires_grad":
        _narrow(run, test, True)
    return True


def branch(
    run: Run, test: ir.Expr, if_true: Callable[[], bool], if_false: Callable[[], bool], is_seldom: bool = False
) -> bool:
    """Runs the arms that may be taken. Each tells whether it carries on, and so does this."""
    decided = truth(run.evaluate(test))
    outer, statement = run.stack.guards, run.stack.statement
    after: dict[bool, tuple[Guard, ...]] = {}

    def arm(holds: bool) -> bool:
        kind = guards.kind_of(run, test, holds)
        if holds and is_seldom and kind is GuardKind.OTHER:
            kind = GuardKind.ABSENT if guards.tests_emptiness(run, test) else GuardKind.LIMIT
        if kind is not None and (decided is None or kind is not GuardKind.OTHER):
            run.stack.guards = run.stack.guarded(kind)
        after[holds] = run.stack.guards
        if decided is None and "type" in guards.features_of(test):
            _narrow(run, test, holds)
        elif decided is None and run.stack.iterations:
            _forget_absent_model(run, test, holds)
        carries_on = if_true() if holds else if_false()
        run.stack.guards = outer
        return carries_on

    if decided is not None:
        return arm(decided)
    true_goes_on, false_goes_on = run.heap.fork([lambda: arm(True), lambda: arm(False)])
    if true_goes_on != false_goes_on:
        # After `if step % n: continue`, the rest of the block is as rare as a guarded one.
        rest = after[true_goes_on]
        if (
            rest is not outer
            and rest[-1].kind in (GuardKind.PERIODIC, GuardKind.ABSENT)
            and run.stack.last_jump != "break"
            and not guards.counts_down(statement, test)
        ):
            run.stack.guards = rest
    return true_goes_on or false_goes_on
