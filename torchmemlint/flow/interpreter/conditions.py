"""Branches: deciding a test where the facts allow, narrowing types, and what kind of guard it is."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache

from torchmemlint.flow.interpreter import names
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
    Plain,
    Role,
    Value,
    is_none,
    items_of,
    options_of,
    truth,
    varying,
)
from torchmemlint.syntax import ir
from torchmemlint.syntax.outline import Definition, Outline, is_under

_TENSOR_METHODS = ("item", "detach", "cpu", "grad_fn", "requires_grad")
_TYPE_TESTS = ("type", "isinstance", "is_tensor", "hasattr")
_DEVICE_WORDS = frozenset({"cuda", "gpu", "device"})


def compare(run: Run, expr: ir.Compare) -> Value:
    left, right = run.evaluate(expr.left), run.evaluate(expr.right)
    negated = expr.operator in ("IsNot", "NotEqual", "NotIn")
    outcomes: set[bool | None] = {None}
    if expr.operator in ("Is", "IsNot", "Equal", "NotEqual"):
        outcomes = {_same(first, second) for first in options_of(left) for second in options_of(right)}
    elif expr.operator in ("In", "NotIn") and type(right) is Box and right.kind == "tuple" and not right.is_open:
        found = {_same(left, item) for item in items_of(right)}
        outcomes = {True} if True in found else found
    if len(outcomes) == 1 and None not in outcomes:
        return Const(outcomes.pop() != negated)
    if expr.operator in ("Is", "IsNot", "In", "NotIn"):
        return PLAIN
    return tensors.compared(run, [left, right], expr)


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


def _last_value(run: Run, expr: ir.Expr) -> Value:
    values = run.events.seen.get(expr)
    return values[-1] if values else PLAIN


def _type_test(run: Run, test: ir.Expr) -> tuple[ir.Expr, set[str]] | None:
    """The subject and the types of a test such as `isinstance(x, Tensor)`."""
    if type(test) is ir.Attribute and test.name == "requires_grad":
        return test.value, {"Tensor"}
    if type(test) is ir.Compare and test.operator in ("Is", "Equal") and type(test.left) is ir.Call:
        is_type = ir.dotted(test.left.func) == "type" and test.left.arguments
        return (test.left.arguments[0].value, kinds.type_names(_last_value(run, test.right))) if is_type else None
    if type(test) is ir.Logical and test.operator == "Or":
        left, right = _type_test(run, test.left), _type_test(run, test.right)
        return (left[0], left[1] | right[1]) if left and right and ir.is_same(left[0], right[0]) else None
    if type(test) is not ir.Call or not test.arguments:
        return None
    name = (ir.dotted(test.func) or "").rpartition(".")[2]
    subject, last = test.arguments[0].value, test.arguments[-1].value
    if name == "isinstance":
        return subject, kinds.type_names(_last_value(run, last))
    if name == "is_tensor" or (name == "hasattr" and type(last) is ir.Literal and last.value in _TENSOR_METHODS):
        return subject, {"Tensor"}
    return None


def _narrow(run: Run, test: ir.Expr, holds: bool) -> None:
    if type(test) is ir.Unary and test.operator == "Not":
        _narrow(run, test.value, not holds)
    elif type(test) is ir.Logical and not _type_test(run, test):
        # A failed `is_tensor(x) and x.numel() == 1` is taken to mean no tensor: when unsure, say less.
        if (test.operator == "And") == holds or not holds:
            _narrow(run, test.left, holds)
            _narrow(run, test.right, holds)
    elif (found := _type_test(run, test)) and isinstance(found[0], ir.Name):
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
    if type(test) is ir.Compare and test.operator in ("Is", "IsNot") and is_none(_last_value(run, test.right)):
        holds, test = holds == (test.operator == "IsNot"), test.left
    if holds or not isinstance(test, (ir.Name, ir.Attribute)):
        return
    value = _last_value(run, test)
    if type(value) is not Either or not any(map(is_none, value.options)) or not any(map(has_weights, value.options)):
        return
    if type(test) is ir.Name:
        holder: Value | None = names.scope_holding(run, test.id)
        key = test.id
    else:
        holder, key = _last_value(run, test.value), test.name
    if isinstance(holder, Holder):
        run.heap.write(holder, key, NONE)


def assume(run: Run, statement: ir.Assert) -> bool:
    """`assert not value.requires_grad` is the one assertion that tells anything."""
    test = statement.test
    negated = test.value if type(test) is ir.Unary and test.operator == "Not" else None
    if type(negated) is ir.Attribute and negated.name == "requires_grad":
        _narrow(run, test, True)
    return True


def _tests_absence(run: Run, test: ir.Expr) -> bool | None:
    """True if the test holds while something is missing or has yet to begin, False if it fails then."""
    if type(test) is ir.Unary and test.operator == "Not":
        inner = _tests_absence(run, test.value)
        return None if inner is None else not inner
    if type(test) is ir.Compare:
        if test.operator in ("In", "NotIn"):
            return test.operator == "NotIn" if _is_filled_here(run, test.right) else None
        right = test.right.value if type(test.right) is ir.Literal else ...
        is_counter = _last_value(run, test.left).varies or type(test.left) is ir.Call
        if right is None or (right == 0 and is_counter):
            return {"Is": True, "Equal": True, "IsNot": False, "NotEqual": False, "GreaterThan": False}.get(
                test.operator
            )
    if type(test) is ir.Call and ir.dotted(test.func) == "hasattr":
        return False
    return None


def _tests_emptiness(run: Run, test: ir.Expr) -> bool:
    """`not results`, of a container."""
    subject = _last_value(run, test.value) if type(test) is ir.Unary and test.operator == "Not" else PLAIN
    return all(type(option) is Box or is_none(option) for option in options_of(subject))


def _is_listed(run: Run, test: ir.Compare) -> bool:
    """`step in (10, 100)`."""
    among = _last_value(run, test.right)
    return type(test.right) is ir.Display or (type(among) is Box and among.is_fixed and among.kind != "dict")


def _is_filled_here(run: Run, among: ir.Expr) -> bool:
    """`key in cache`, as opposed to `name in excluded`."""
    frame = run.stack.frame
    return _is_changed(frame.module.outline, frame.function, ir.path_of(among).removesuffix(".keys()"))


@lru_cache(maxsize=4096)
def _is_changed(outline: Outline, scope: Definition | None, path: str) -> bool:
    usage = outline.usage_of(scope)
    changes = (*usage.writes, *usage.updates, *usage.commands)
    return path.endswith("__dict__") or any(each != path and is_under(each, path) for each in changes)


@lru_cache(maxsize=8192)
def _features(test: ir.Expr) -> frozenset[str]:
    """What kinds of thing a test looks at."""
    found = set()
    for node in ir.walk(test):
        if type(node) is ir.Name:
            continue
        name = node.name if type(node) is ir.Attribute else node.value if type(node) is ir.Literal else None
        called = ir.called_name(node)
        if name == "requires_grad" or called in _TYPE_TESTS:
            found.add("type")
        if isinstance(node, ir.Binary) and node.operator == "Modulo":
            found.add("remainder")
        elif type(node) is ir.Compare and node.operator.startswith(("Less", "Greater")):
            found.add("threshold")
        elif called == "len":
            found.add("length")
        elif name == "requires_grad":
            found.add("grad")
        elif isinstance(name, str) and "mem" not in name and not _DEVICE_WORDS.isdisjoint(name.lower().split("_")):
            found.add("device")
    return frozenset(found)


def _is_about_device(value: Value) -> bool:
    return type(value) is Plain and value.is_about_device


def _guard_kind(run: Run, test: ir.Expr, holds: bool) -> GuardKind | None:
    """None for a test that says nothing of how often its branch runs."""
    absent = _tests_absence(run, test)
    if not run.stack.iterations:
        # Outside every loop, only absence tells anything.
        return GuardKind.ABSENT if absent == holds else GuardKind.OTHER
    features, value = _features(test), _last_value(run, test)
    if "remainder" in features:
        return GuardKind.PERIODIC
    if holds and "length" in features and _flushes(run.stack.statement, test):
        return None
    if type(test) is ir.Logical:
        left, right = _guard_kind(run, test.left, holds), _guard_kind(run, test.right, holds)
        return min(left, right) if left and right else left or right
    is_filter = type(test) is ir.Compare and test.operator in ("In", "NotIn") and not _is_listed(run, test)
    if absent is not None or is_filter or "grad" in features:
        return GuardKind.ABSENT if absent == holds else None
    if isinstance(test, (ir.Name, ir.Attribute, ir.Unary)) and value.varies:
        return GuardKind.OTHER
    if type(test) is ir.Compare:
        sides = [_last_value(run, test.left), _last_value(run, test.right)]
        counts = any(type(option) is Plain and option.varies for side in sides for option in options_of(side))
        if counts and holds and test.operator == "In":
            return GuardKind.ABSENT  # On a few listed iterations only.
        if counts or "length" in features or varying(sides):
            return GuardKind.LIMIT if counts or "length" in features else GuardKind.OTHER
    is_about_device = "device" in features or any(map(_is_about_device, options_of(value)))
    is_about_type = "type" in features and _type_test(run, test)
    return None if (is_about_device and "threshold" not in features) or is_about_type else GuardKind.OTHER


def _flushes(statement: ir.Node, test: ir.Expr) -> bool:
    """`if len(batch) == size: ...; batch = []` runs once for each batch."""
    if not isinstance(statement, ir.If) or statement.test is not test:
        return False
    lengths = (node for node in ir.walk(test) if type(node) is ir.Call and ir.dotted(node.func) == "len")
    measured = {ir.dotted(argument.value) for call in lengths for argument in call.arguments} - {None}
    emptied: list[ir.Expr] = []
    for each in statement.body:
        if type(each) is ir.Assign and type(each.value) is ir.Display:
            emptied += [item for target in each.targets for item in getattr(target, "items", [target])]
        elif type(each) is ir.Evaluate and ir.called_name(each.value) == "clear":
            emptied += [node for node in ir.walk(each.value) if isinstance(node, ir.Expr)]
    return any(ir.dotted(each) in measured for each in emptied)


@lru_cache(maxsize=4096)
def settles_itself(statement: ir.If) -> bool:
    """The branch sets what its own test reads, as in `if scale < 0: scale = ...`, and so is seldom taken."""
    test = statement.test
    subject = test.left if type(test) is ir.Compare else test.value if type(test) is ir.Unary else test
    name = ir.dotted(subject)
    assignments = (each for each in statement.body if type(each) is ir.Assign)
    # `if average: average = 0.9 * average + ...` goes on being taken.
    settling = (each for each in assignments if subject is not test or not ir.contains(each.value, subject))
    targets = (target for each in settling for target in each.targets)
    is_flag_or_sentinel = type(test) is not ir.Compare or isinstance(test.right, (ir.Literal, ir.Unary))
    return name is not None and is_flag_or_sentinel and any(ir.dotted(target) == name for target in targets)


def branch(
    run: Run, test: ir.Expr, if_true: Callable[[], bool], if_false: Callable[[], bool], is_seldom: bool = False
) -> bool:
    """Runs the arms that may be taken. Each tells whether it carries on, and so does this."""
    decided = truth(run.evaluate(test))
    outer = run.stack.guards
    after: dict[bool, tuple[Guard, ...]] = {}

    def arm(holds: bool) -> bool:
        kind = _guard_kind(run, test, holds)
        if holds and is_seldom and kind is GuardKind.OTHER:
            kind = GuardKind.ABSENT if _tests_emptiness(run, test) else GuardKind.LIMIT
        if kind is not None and (decided is None or kind is not GuardKind.OTHER):
            run.stack.guards = run.stack.guarded(kind)
        after[holds] = run.stack.guards
        if decided is None and "type" in _features(test):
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
        ):
            run.stack.guards = rest
    return true_goes_on or false_goes_on
