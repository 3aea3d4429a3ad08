"""Loops and comprehensions: running their bodies to a fixed point."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial

from torchmemlint.flow.interpreter import assignments, conditions
from torchmemlint.flow.interpreter.guards import retries
from torchmemlint.flow.semantics import containers, guessing, hooks, items, sampling
from torchmemlint.flow.state.graph import Certainty
from torchmemlint.flow.state.heap import Junction
from torchmemlint.flow.state.places import Hook, Iteration, Loop, LoopKind
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    Const,
    Data,
    Frame,
    Role,
    Value,
    contents,
    options_of,
    truth,
    varying,
)
from torchmemlint.syntax import ir

_MOST_PASSES = 4
"""Over one loop's body. Two show what is carried; more serve only values that change their kind late."""


def _signature(value: Value | None) -> Hashable:
    """What a later iteration could tell about a value."""
    if value is None:
        return None
    return frozenset(
        ("const", option.value)
        if type(option) is Const
        else (type(option), type(option) is Data and bool(option.node and option.node.from_call))
        for option in options_of(value)
    )


def repeat(run: Run, loop: Loop, body: Callable[[int], bool], exactly: int | None = None) -> bool:
    """Runs a body until another pass would show nothing new. Tells whether control can get past the loop."""
    outer_iterations, outer_junctions, outer_guards = run.stack.iterations, run.stack.junctions, run.stack.guards
    mark, outer_trail = run.heap.begin_trail()
    leaving = Junction(mark, -1)
    run.heap.fork_depth += 1
    goes_on = True
    # An inner loop has reached its fixed point on the outer one's first pass; doing so again would be exponential.
    most_passes = 1 if any(iteration.is_repeat for iteration in outer_iterations) else _MOST_PASSES
    for number in range(exactly or most_passes):
        run.stack.iterations = (
            *outer_iterations,
            Iteration(loop, run.heap.tick(), is_repeat=number > 0 and not exactly),
        )
        run.events.iterations.append(run.stack.iterations[-1])
        pass_mark, _ = run.heap.begin_trail()
        continuing = Junction(pass_mark, -1)
        run.stack.junctions = {**outer_junctions, "break": leaving, "continue": continuing}
        activity, known_writes = run.events.activity, len(run.heap.carrying_sites)
        goes_on = run.heap.meet(continuing, body(number))
        run.stack.guards = outer_guards
        guessing.learn_from_batches(run, loop, run.stack.iterations[-1].began)
        guessing.learn_from_backward(run, loop, run.stack.iterations[-1].began)
        sampling.learn_from_sampling(run, loop, run.stack.iterations[-1].began, pass_mark)
        if not goes_on:
            loop.kind = LoopKind.FIXED if number == 0 and not loop.is_unwritten else loop.kind
            if leaving.paths or exactly:
                break
            # The loop may also run no time at all.
            run.heap.rewind(mark)
            goes_on = True
            break
        if len(run.heap.carrying_sites) > known_writes and run.events.activity > activity:
            continue  # A statement that ran for the first time needs a second run to show what it carries.
        if not exactly and (not _is_worth_repeating(run, pass_mark, number, run.events.activity > activity)):
            break
    run.heap.fork_depth -= 1
    run.stack.iterations, run.stack.junctions = outer_iterations, outer_junctions
    goes_on = run.heap.meet(leaving, goes_on)
    run.heap.end_trail(outer_trail)
    return goes_on


def _is_worth_repeating(run: Run, mark: int, number: int, was_active: bool) -> bool:
    if number == 0 and was_active:
        return True
    changed = [
        (old, holder.fields.get(key)) for (holder, key), old in run.heap.earlier_values(mark).items() if old is not None
    ]
    return any(_signature(old) != _signature(new) for old, new in changed if was_active or type(old) is Const)


def fire_unseen(run: Run, hook: Hook) -> None:
    """Code that is out of sight runs the hook's model again and again."""

    def one_call(number: int) -> bool:
        run.events.activity += 1
        hooks.fire(run, hook, hook.place, Certainty.LIKELY)
        return True

    repeat(run, Loop(LoopKind.CALLS, 0, inside_model=False, runs_model=True), one_call)


def iterate(run: Run, iterable: Value, at: ir.Node, body: Callable[[Value], bool]) -> bool:
    elements = None if run.budget.is_spent else items.exact_elements(run, iterable)
    kind, count = (LoopKind.FIXED, len(elements)) if elements else items.length_of(iterable)
    loop = Loop(kind, len(run.stack.calls), bool(run.stack.models), bool(elements), run.place(at), count)
    loop.over = iterable

    def one_pass(number: int) -> bool:
        element = elements[number] if elements else items.any_element(run, iterable, at, loop)
        loop.over_parameters = any(data.role is Role.PARAMETER for data in contents(element))
        run.stack.iterations[-1].element = element
        loop.elements_are_traced = loop in element.varies
        if loop.suspends_grad:
            run.heap.set_grad(None)
        return body(element)

    grad = run.heap.grad
    goes_on = repeat(run, loop, one_pass, len(elements) if elements else None)
    if loop.suspends_grad:
        run.heap.set_grad(grad)
    return goes_on


def _iterate(run: Run, iterable: Value, target: ir.Expr, body: Callable[[], bool]) -> bool:
    def with_target(element: Value) -> bool:
        assignments.assign(run, target, element, None)
        return body()

    return iterate(run, iterable, target, with_target)


def execute_for(run: Run, statement: ir.For) -> bool:
    iterable = run.evaluate(statement.iterable)
    goes_on = _iterate(run, iterable, statement.target, lambda: run.execute(statement.body))
    if goes_on and statement.orelse:
        run.heap.fork([lambda: run.execute(statement.orelse), lambda: True])
    return goes_on


def execute_while(run: Run, statement: ir.While) -> bool:
    def one_pass(number: int) -> bool:
        if truth(run.evaluate(statement.test)) is False and number:
            return True
        return run.execute(statement.body)

    kind = LoopKind.FIXED if retries(statement) else LoopKind.COUNT
    loop = Loop(kind, len(run.stack.calls), bool(run.stack.models), start=run.place(statement.test))
    return repeat(run, loop, one_pass)


def comprehension(run: Run, expr: ir.Comprehension) -> Value:
    outer = run.stack.frame
    result = run.box(expr.kind if expr.kind != "generator" else "list", is_fixed=True)
    run.stack.frame = Frame(
        time=run.heap.tick(),
        born=run.stack.iterations,
        module=outer.module,
        function=outer.function,
        enclosing=outer,
        receiver=outer.receiver,
        yields=outer.yields,
        is_foreign=outer.is_foreign,
    )
    depth, guards = len(run.stack.iterations), len(run.stack.guards)

    def collect() -> bool:
        key = run.evaluate(expr.key) if expr.key else None
        element = run.evaluate(expr.element)
        own_loops = [iteration.loop for iteration in run.stack.iterations[depth:]]
        result.is_fixed &= all(loop.kind is LoopKind.FIXED for loop in own_loops)
        result.count = own_loops[0].count if len(own_loops) == 1 else None
        result.varies |= varying([element]) - frozenset(own_loops)
        if key is not None:
            containers.write_item(run, result, key, element, expr, None, expr.element)
        else:
            containers.append(run, result, element, expr, None, expr.element, loose=len(run.stack.guards) > guards)
        return True

    _run_clauses(run, expr.clauses, collect)
    run.stack.frame = outer
    return result


def _run_clauses(run: Run, clauses: list[ir.Clause], innermost: Callable[[], bool]) -> bool:
    if not clauses:
        return innermost()
    first, rest = clauses[0], partial(_run_clauses, run, clauses[1:], innermost)
    _iterate(run, run.evaluate(first.iterable), first.target, partial(_run_tests, run, first.tests, rest))
    return True


def _run_tests(run: Run, tests: list[ir.Expr], if_passed: Callable[[], bool]) -> bool:
    if not tests:
        return if_passed()
    conditions.branch(run, tests[0], partial(_run_tests, run, tests[1:], if_passed), lambda: True)
    return True
