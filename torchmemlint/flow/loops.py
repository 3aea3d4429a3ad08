"""Loops and comprehensions: what they iterate over, and running their bodies to a fixed point."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial

from torchmemlint.flow import assignments, conditions, containers, expressions, statements, tensors
from torchmemlint.flow.places import Iteration, Loop, LoopKind
from torchmemlint.flow.run import Junction, Run
from torchmemlint.flow.values import (
    LOOSE,
    NOTHING,
    Box,
    Const,
    Data,
    Frame,
    Generator,
    Holder,
    Instance,
    Plain,
    Role,
    Value,
    Zipped,
    contents,
    items_of,
    options_of,
    truth,
    varying,
)
from torchmemlint.syntax import ir

_MOST_PASSES = 4
_MOST_UNROLLED = {"dict": 32, "other": 4}
_SHORT_RANGE = 4


def exact_elements(run: Run, iterable: Value) -> list[Value] | None:
    """Every element, where they are few and known one by one."""
    if isinstance(iterable, Zipped) and iterable.kind in ("items", "values", "enumerate"):
        source = iterable.parts[0]
        elements = exact_elements(run, source)
        if elements is None or not isinstance(source, Box):
            return None
        if iterable.kind == "enumerate":
            return [containers.sequence(run, [Const(index), element]) for index, element in enumerate(elements)]
        values = items_of(source)
        return (
            values
            if iterable.kind == "values"
            else [containers.sequence(run, pair) for pair in zip(elements, values, strict=True)]
        )
    if not isinstance(iterable, Box) or not containers.is_exact(iterable):
        return None
    keys = [key[1] for key in iterable.fields if isinstance(key, tuple)]
    if not 0 < len(keys) <= _MOST_UNROLLED.get(iterable.kind, _MOST_UNROLLED["other"]):
        return None
    return [Const(key) for key in keys] if iterable.kind == "dict" else items_of(iterable)


def any_element(run: Run, iterable: Value, at: ir.Node, loop: Loop | None = None) -> Value:
    varies = frozenset([loop]) if loop and loop.kind is not LoopKind.FIXED else frozenset()
    return run.join([_element(run, option, at, loop, varies) for option in options_of(iterable)] or [NOTHING])


def _element(run: Run, iterable: Value, at: ir.Node, loop: Loop | None, varies: frozenset[Loop]) -> Value:
    if isinstance(iterable, Generator):
        return _varied(any_element(run, iterable.produce(run), at, loop), varies)
    if isinstance(iterable, Zipped):
        source = iterable.parts[0] if iterable.parts else NOTHING
        if iterable.kind in ("items", "values", "keys"):
            key = Plain(
                key_of=source if isinstance(source, Holder) else None,
                varies=source.varies if isinstance(source, Data) and source.role is Role.CHECKPOINT else frozenset(),
            )
            value = containers.read_item(run, source, key, at)
            return (
                containers.sequence(run, [key, value])
                if iterable.kind == "items"
                else value
                if iterable.kind == "values"
                else key
            )
        parts = [any_element(run, part, at, loop) for part in iterable.parts]
        return containers.sequence(run, [Plain(varies=varies), *parts] if iterable.kind == "enumerate" else parts)
    if isinstance(iterable, Box):
        if iterable.kind == "dict":
            return Plain(key_of=iterable)
        items = [_as_element(item, varies) for stored in items_of(iterable) for item in options_of(stored)]
        if any(contents(item) or isinstance(item, Holder) for item in items) or (items and not iterable.is_open):
            return run.join(items)
    elif isinstance(iterable, (Const, Plain)):
        return Plain(varies=varies)
    elif isinstance(iterable, Data):
        if iterable.role in (Role.PARAMETERS, Role.LAYERS) or iterable.is_module:
            return _member(run, iterable, at)
        if iterable.role is not Role.LOADER and (
            iterable.is_tensor
            or iterable.forward
            or (iterable.node and iterable.node.from_call and not _is_old(iterable, loop))
        ):
            return tensors.part(run, iterable, (LOOSE, None), at)
    return run.unknown(at, varies=varies | iterable.varies)


def _as_element(item: Value, varies: frozenset[Loop]) -> Value:
    """One stored value stands for all the items that its line stored, so it differs from iteration to iteration."""
    if isinstance(item, Data) and varies and not (item.forward or item.is_module or item.hook or item.fields):
        return replace(item, varies=item.varies | varies, fields={})
    return Plain(varies=varies) if isinstance(item, (Const, Plain)) else item


def _varied(value: Value, varies: frozenset[Loop]) -> Value:
    """The numbers that a generator yields are new on each of its consumer's iterations."""
    if isinstance(value, Box) and value.kind == "tuple":
        value.fields = {key: _varied(item, varies) for key, item in value.fields.items()}
    return Plain(varies=value.varies | varies) if isinstance(value, Plain) else value


def _is_old(iterable: Data, loop: Loop | None) -> bool:
    """An unknown made outside every loop is a source of batches, not the result of a step."""
    return loop is not None and not iterable.born and not (iterable.node and iterable.node.proof)


def _member(run: Run, collection: Data, at: ir.Node) -> Value:
    """One of a model's parameters or layers."""
    owner = collection.owner if collection.role in (Role.PARAMETERS, Role.LAYERS) and collection.owner else collection
    if collection.role is Role.PARAMETERS:
        member = tensors.parameter(run, at)
    else:
        member = run.data(run.place(at), is_module=True)
    member.owner, member.born, member.is_foreign = owner, owner.born, owner.is_foreign
    is_named = collection.attribute is not None and collection.attribute.startswith("named_")
    return containers.sequence(run, [Plain(), member]) if is_named else member


def _kind_of(iterable: Value) -> LoopKind:
    kinds = set()
    for option in options_of(iterable):
        if isinstance(option, Zipped):
            inner = (
                {_kind_of(part) for part in option.parts} if option.kind in ("zip", "enumerate") else {LoopKind.FIXED}
            )
            kinds.add(next((kind for kind in LoopKind if kind in inner), LoopKind.UNKNOWN))
        elif isinstance(option, Box):
            is_short = (
                (option.is_fixed and containers.is_exact(option))
                or option.kind == "dict"
                or (option.is_fixed and option.is_open)
            )
            kinds.add(LoopKind.FIXED if is_short else LoopKind.UNKNOWN)
        elif isinstance(option, Plain) and option.is_range:
            kinds.add(LoopKind.FIXED if option.is_short else LoopKind.COUNT)
        elif isinstance(option, Data) and option.role is Role.LOADER:
            kinds.add(LoopKind.LOADER)
        elif isinstance(option, Holder) and (
            option.is_module or (isinstance(option, Data) and option.role in (Role.PARAMETERS, Role.LAYERS))
        ):
            kinds.add(LoopKind.FIXED)
        elif isinstance(option, Instance) and any(base.endswith("DataLoader") for base in option.cls.outside_bases):
            kinds.add(LoopKind.LOADER)
        else:
            kinds.add(LoopKind.UNKNOWN)
    return kinds.pop() if len(kinds) == 1 else LoopKind.UNKNOWN


def is_short_range(bounds: list[Value]) -> bool:
    stop = bounds[0] if len(bounds) == 1 else None
    return (
        isinstance(stop, Const)
        and not stop.is_setting
        and isinstance(stop.value, int)
        and stop.value < _SHORT_RANGE - 1
    )


def _signature(value: Value | None) -> Hashable:
    """What a later iteration could tell about a value."""
    if value is None:
        return None
    return frozenset(
        ("const", option.value)
        if isinstance(option, Const)
        else (type(option), isinstance(option, Data) and bool(option.node and option.node.from_call))
        for option in options_of(value)
    )


def repeat(run: Run, loop: Loop, body: Callable[[int], bool], exactly: int | None = None) -> bool:
    """Runs a body until another pass would show nothing new. Tells whether control can get past the loop."""
    outer_iterations, outer_junctions, outer_guards = run.iterations, run.junctions, run.guards
    mark, outer_trail = run.begin_trail()
    leaving = Junction(mark, -1)
    run.fork_depth += 1
    goes_on = True
    # An inner loop has reached its fixed point on the outer one's first pass; doing so again would be exponential.
    most_passes = 1 if any(iteration.is_repeat for iteration in outer_iterations) else _MOST_PASSES
    for number in range(exactly or most_passes):
        run.iterations = (*outer_iterations, Iteration(loop, run.tick(), is_repeat=number > 0 and not exactly))
        pass_mark, _ = run.begin_trail()
        continuing = Junction(pass_mark, -1)
        run.junctions = {**outer_junctions, "break": leaving, "continue": continuing}
        activity, known_writes = run.activity, len(run.carrying_sites)
        goes_on = run.meet(continuing, body(number))
        run.guards = outer_guards
        if not goes_on:
            loop.kind = LoopKind.FIXED if number == 0 and not loop.is_unwritten else loop.kind
            if leaving.paths or exactly:
                break
            # The loop may also run no time at all.
            run.rewind(mark)
            goes_on = True
            break
        if len(run.carrying_sites) > known_writes and run.activity > activity:
            continue  # A statement that ran for the first time needs a second run to show what it carries.
        if not exactly and (not _is_worth_repeating(run, pass_mark, number, run.activity > activity)):
            break
    run.fork_depth -= 1
    run.iterations, run.junctions = outer_iterations, outer_junctions
    goes_on = run.meet(leaving, goes_on)
    run.end_trail(outer_trail)
    return goes_on


def _is_worth_repeating(run: Run, mark: int, number: int, was_active: bool) -> bool:
    if number == 0 and was_active:
        return True
    changed = [
        (old, holder.fields.get(key)) for (holder, key), old in run.earlier_values(mark).items() if old is not None
    ]
    return any(_signature(old) != _signature(new) for old, new in changed if was_active or isinstance(old, Const))


def _iterate(run: Run, iterable: Value, target: ir.Expr, body: Callable[[], bool]) -> bool:
    elements = None if run.is_exhausted else exact_elements(run, iterable)
    loop = Loop(LoopKind.FIXED if elements else _kind_of(iterable), len(run.calls), bool(run.models), bool(elements))
    loop.start = run.place(target)

    def one_pass(number: int) -> bool:
        element = elements[number] if elements else any_element(run, iterable, target, loop)
        loop.over_parameters = any(data.role is Role.PARAMETER for data in contents(element))
        run.iterations[-1].element = element
        loop.elements_are_traced = loop in element.varies
        assignments.assign(run, target, element, None)
        return body()

    return repeat(run, loop, one_pass, len(elements) if elements else None)


def execute_for(run: Run, statement: ir.For) -> bool:
    iterable = expressions.evaluate(run, statement.iterable)
    goes_on = _iterate(run, iterable, statement.target, lambda: statements.execute(run, statement.body))
    if goes_on and statement.orelse:
        run.fork([lambda: statements.execute(run, statement.orelse), lambda: True])
    return goes_on


def execute_while(run: Run, statement: ir.While) -> bool:
    def one_pass(number: int) -> bool:
        if truth(expressions.evaluate(run, statement.test)) is False and number:
            return True
        return statements.execute(run, statement.body)

    loop = Loop(LoopKind.COUNT, len(run.calls), bool(run.models), start=run.place(statement.test))
    return repeat(run, loop, one_pass)


def comprehension(run: Run, expr: ir.Comprehension) -> Value:
    outer = run.frame
    result = run.box(expr.kind if expr.kind != "generator" else "list", is_fixed=True)
    run.frame = Frame(
        time=run.tick(),
        born=run.iterations,
        module=outer.module,
        function=outer.function,
        enclosing=outer,
        receiver=outer.receiver,
        yields=outer.yields,
        is_foreign=outer.is_foreign,
    )
    depth, guards = len(run.iterations), len(run.guards)

    def collect() -> bool:
        key = expressions.evaluate(run, expr.key) if expr.key else None
        element = expressions.evaluate(run, expr.element)
        own_loops = [iteration.loop for iteration in run.iterations[depth:]]
        result.is_fixed &= all(loop.kind is LoopKind.FIXED for loop in own_loops)
        result.varies |= varying([element]) - frozenset(own_loops)
        if key is not None:
            containers.write_item(run, result, key, element, expr, None, expr.element)
        else:
            containers.append(run, result, element, expr, None, expr.element, loose=len(run.guards) > guards)
        return True

    _run_clauses(run, expr.clauses, collect)
    run.frame = outer
    return result


def _run_clauses(run: Run, clauses: list[ir.Clause], innermost: Callable[[], bool]) -> bool:
    if not clauses:
        return innermost()
    first, rest = clauses[0], partial(_run_clauses, run, clauses[1:], innermost)
    _iterate(run, expressions.evaluate(run, first.iterable), first.target, partial(_run_tests, run, first.tests, rest))
    return True


def _run_tests(run: Run, tests: list[ir.Expr], if_passed: Callable[[], bool]) -> bool:
    if not tests:
        return if_passed()
    conditions.branch(run, tests[0], partial(_run_tests, run, tests[1:], if_passed), lambda: True)
    return True
