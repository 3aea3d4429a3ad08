"""What a test looks at, and what that says of how often its branch runs."""

from __future__ import annotations

from functools import lru_cache

from torchmemlint.flow.semantics import kinds
from torchmemlint.flow.state.places import GuardKind
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    PLAIN,
    Box,
    Instance,
    Plain,
    Value,
    is_none,
    options_of,
    varying,
)
from torchmemlint.index.classes import own_path
from torchmemlint.syntax import ir
from torchmemlint.syntax.outline import Definition, Outline, is_under, last_name, steps_of

_TENSOR_METHODS = ("item", "detach", "cpu", "grad_fn", "requires_grad")
_TYPE_TESTS = ("type", "isinstance", "is_tensor", "hasattr")
_DEVICE_WORDS = frozenset({"cuda", "gpu", "device"})


def last_value(run: Run, expr: ir.Expr) -> Value:
    values = run.events.seen.get(expr)
    return values[-1] if values else PLAIN


def type_test(run: Run, test: ir.Expr) -> tuple[ir.Expr, set[str]] | None:
    """The subject and the types of a test such as `isinstance(x, Tensor)`."""
    if type(test) is ir.Attribute and test.name == "requires_grad":
        return test.value, {"Tensor"}
    if type(test) is ir.Compare and test.operator in ("Is", "Equal") and type(test.left) is ir.Call:
        is_type = ir.dotted(test.left.func) == "type" and test.left.arguments
        return (test.left.arguments[0].value, kinds.type_names(last_value(run, test.right))) if is_type else None
    if type(test) is ir.Logical and test.operator == "Or":
        left, right = type_test(run, test.left), type_test(run, test.right)
        return (left[0], left[1] | right[1]) if left and right and ir.is_same(left[0], right[0]) else None
    if type(test) is not ir.Call or not test.arguments:
        return None
    name = (ir.dotted(test.func) or "").rpartition(".")[2]
    subject, last = test.arguments[0].value, test.arguments[-1].value
    if name == "isinstance":
        return subject, kinds.type_names(last_value(run, last))
    if name == "is_tensor" or (name == "hasattr" and type(last) is ir.Literal and last.value in _TENSOR_METHODS):
        return subject, {"Tensor"}
    return None


def _tests_absence(run: Run, test: ir.Expr) -> bool | None:
    """True if the test holds while something is missing or has yet to begin, False if it fails then."""
    if type(test) is ir.Unary and test.operator == "Not":
        inner = _tests_absence(run, test.value)
        return None if inner is None else not inner
    if type(test) is ir.Compare:
        if test.operator in ("In", "NotIn"):
            return test.operator == "NotIn" if _is_filled_here(run, test.right) else None
        right = test.right.value if type(test.right) is ir.Literal else ...
        is_counter = last_value(run, test.left).varies or type(test.left) is ir.Call
        if right is None or (right == 0 and is_counter):
            return {"Is": True, "Equal": True, "IsNot": False, "NotEqual": False, "GreaterThan": False}.get(
                test.operator
            )
    if type(test) is ir.Call and ir.dotted(test.func) == "hasattr":
        return False
    is_a_container = isinstance(test, ir.Name | ir.Attribute) and type(last_value(run, test)) is Box
    return False if is_a_container and _is_filled_here(run, test) else None


def _tests_a_setting(run: Run, test: ir.Expr) -> bool:
    """`scaler is None`, where nothing in the loop gives it a value."""
    frame, start = run.stack.frame, run.stack.iterations[-1].loop.start
    path = ir.dotted(test.left) if type(test) is ir.Compare and is_none(last_value(run, test.right)) else None
    if path is None or last_name(path) == "grad" or start is None or start.function is not frame.function:
        return False
    usage, receiver = frame.module.outline.usage_of(frame.function), frame.receiver
    if type(receiver) is Instance and frame.function and (attribute := own_path(frame.function, path)):
        return not receiver.cls.writers(steps_of(attribute)[0], in_setup=False)
    starts = (each.loop.start for each in run.stack.iterations)
    outermost = next(each for each in starts if each and each.function is frame.function)
    written = (line for name, lines in usage.writes.items() if is_under(path, name) for line in lines)
    is_shared = any(path in each.usage.declared for each in frame.module.outline.definitions)
    return not is_shared and all(line < outermost.line for line in written)


@lru_cache(maxsize=4096)
def _holds_now_and_then(test: ir.Expr) -> bool | None:
    """True of `step % n == 0`, and False of `step % n`, which fails now and then. None where that cannot be told."""
    if type(test) is ir.Unary and test.operator == "Not":
        inner = _holds_now_and_then(test.value)
        return None if inner is None else not inner
    if type(test) is ir.Logical:
        return _holds_now_and_then(test.left if "remainder" in features_of(test.left) else test.right)
    if type(test) is ir.Compare:
        return {"Equal": True, "NotEqual": False}.get(test.operator)
    return False if type(test) is ir.Binary and test.operator == "Modulo" else None


def counts_down(statement: ir.Node, test: ir.Expr) -> bool:
    """`if to_skip > 0: to_skip -= 1; continue`, which a resumed job passes only at its start."""
    if type(statement) is not ir.If or statement.test is not test:
        return False
    steps = (each for each in statement.body if type(each) is ir.AugmentedAssign and each.operator == "Subtract")
    return any(ir.contains(test, each.target) for each in steps)


def tests_emptiness(run: Run, test: ir.Expr) -> bool:
    """`not results`, of a container."""
    subject = last_value(run, test.value) if type(test) is ir.Unary and test.operator == "Not" else PLAIN
    return all(type(option) is Box or is_none(option) for option in options_of(subject))


def _is_listed(run: Run, test: ir.Compare) -> bool:
    """`step in (10, 100)`."""
    among = last_value(run, test.right)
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
def features_of(test: ir.Expr) -> frozenset[str]:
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


def kind_of(run: Run, test: ir.Expr, holds: bool) -> GuardKind | None:
    """None for a test that says nothing of how often its branch runs."""
    absent = _tests_absence(run, test)
    if not run.stack.iterations:
        # Outside every loop, only absence tells anything.
        return GuardKind.ABSENT if absent == holds else GuardKind.OTHER
    features, value = features_of(test), last_value(run, test)
    if "remainder" in features:
        return GuardKind.PERIODIC if _holds_now_and_then(test) in (holds, None) else None
    if holds and "length" in features and _flushes(run.stack.statement, test):
        return None
    if type(test) is ir.Logical:
        left, right = kind_of(run, test.left, holds), kind_of(run, test.right, holds)
        return min(left, right) if left and right else left or right
    is_filter = type(test) is ir.Compare and test.operator in ("In", "NotIn") and not _is_listed(run, test)
    if absent is not None or is_filter or "grad" in features:
        kind = GuardKind.OTHER if absent is not None and _tests_a_setting(run, test) else GuardKind.ABSENT
        return kind if absent == holds else None
    if isinstance(test, (ir.Name, ir.Attribute, ir.Unary)) and value.varies:
        return GuardKind.OTHER
    if type(test) is ir.Compare:
        sides = [last_value(run, test.left), last_value(run, test.right)]
        counts = any(type(option) is Plain and option.varies for side in sides for option in options_of(side))
        if counts and holds and test.operator == "In":
            return GuardKind.ABSENT  # On a few listed iterations only.
        if counts or "length" in features or varying(sides):
            return GuardKind.LIMIT if counts or "length" in features else GuardKind.OTHER
    is_about_device = "device" in features or any(map(_is_about_device, options_of(value)))
    is_about_type = "type" in features and type_test(run, test)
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


@lru_cache(maxsize=4096)
def retries(loop: ir.While) -> bool:
    """`while not done: try: ...; done = True`, which goes round again only after a failure."""
    attempts = (each for each in loop.body if type(each) is ir.Try)
    steps = (step for each in attempts for step in (*each.body, *each.orelse) if type(step) is ir.Assign)
    return any(_ends(loop.test, step) and not _is_set_again(loop, step) for step in steps)


def _is_set_again(loop: ir.While, assignment: ir.Assign) -> bool:
    """Later in the loop, other than by a handler."""
    statements = list(ir.statements_in(loop.body))
    handlers = [handler for each in statements if type(each) is ir.Try for handler in each.handlers]
    later = (each for each in statements if type(each) is ir.Assign and each.start > assignment.start)
    again = (each for each in later if ir.is_same(each.targets, assignment.targets))
    return not all(any(ir.is_inside(each, handler) for handler in handlers) for each in again)


def _ends(test: ir.Expr, assignment: ir.Assign, fails_on: bool = False) -> bool:
    """Whether a loop's test fails after the assignment."""
    if type(test) is ir.Logical:
        return test.operator == "And" and not fails_on and any(_ends(it, assignment) for it in (test.left, test.right))
    if type(test) is ir.Unary and test.operator == "Not":
        return _ends(test.value, assignment, not fails_on)
    if type(test) is ir.Compare and test.operator in ("Is", "Equal") and type(test.right) is ir.Literal:
        return isinstance(test.right.value, bool) and _ends(test.left, assignment, fails_on == test.right.value)
    value = assignment.value
    return type(value) is ir.Literal and value.value is fails_on and ir.is_same(assignment.targets[0], test)
