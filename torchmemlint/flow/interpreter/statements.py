"""Executes statements. Each tells whether control can reach the next one."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torchmemlint.flow.interpreter import (
    assignments,
    conditions,
    decorators,
    grad_modes,
    guards,
    loops,
    names,
    screening,
)
from torchmemlint.flow.semantics import hooks, operations
from torchmemlint.flow.semantics.frameworks import EVERY_BATCH
from torchmemlint.flow.state.events import Attempt
from torchmemlint.flow.state.places import GuardKind, Loop
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    NONE,
    Arguments,
    Box,
    Func,
    GradMode,
    Holder,
    Instance,
    Role,
    Value,
    options_of,
)
from torchmemlint.index.symbols import Defined
from torchmemlint.syntax import ir
from torchmemlint.syntax.outline import Definition

_EXITS = ("sys.exit", "builtins.exit", "builtins.quit", "os._exit")


def execute(run: Run, block: list[ir.Stmt]) -> bool:
    outer_statement, outer_guards = run.stack.statement, run.stack.guards
    carries_on = True
    deletions: list[assignments.Deleted] = []
    for statement in block:
        run.stack.statement = statement
        if type(statement) is ir.Delete:
            deletions += assignments.delete(run, statement)
            continue
        if deletions and not _assigns_none(statement):
            assignments.record_survivors(run, deletions)
            deletions = []
        if not _EXECUTORS[type(statement)](run, statement):
            carries_on = False
            break
    if deletions:
        assignments.record_survivors(run, deletions)
    run.stack.statement, run.stack.guards = outer_statement, outer_guards
    return carries_on


def _assigns_none(statement: ir.Stmt) -> bool:
    return type(statement) is ir.Assign and type(statement.value) is ir.Literal


def _evaluate(run: Run, statement: ir.Evaluate) -> bool:
    run.evaluate(statement.value)
    calls = run.events.outside_calls
    is_an_exit = bool(calls) and calls[-1].name in _EXITS and calls[-1].place.node is statement.value
    return _jump(run, ir.Jump(statement.start, statement.end, "raise", None)) if is_an_exit else True


def _end_loops(run: Run, ended: list[Loop]) -> None:
    """What was stored on the way out of a loop is stored once."""
    for store in reversed(run.events.stores):
        if (
            store.place.guards is not run.stack.guards
            or store.place.iterations is not run.stack.iterations
            or not run.stack.guards
        ):
            break
        store.loops = [loop for loop in store.loops if loop not in ended]


def _return(run: Run, statement: ir.Return) -> bool:
    _end_loops(
        run,
        [
            found.loop
            for found in run.stack.iterations
            if found.loop.start and found.loop.call_depth == len(run.stack.calls)
        ],
    )
    frame, source = run.stack.frame, statement.value
    if (
        type(source) is ir.Name
        and frame.function
        and source.id in frame.function.parameters
        and source.id in screening.screened_parameters(frame.module, frame.function)
    ):
        _doubt(run, source)
    frame.results.append(run.evaluate(source) if source else NONE)
    junction = run.stack.junctions.get("return")
    if junction is not None and junction.fork_depth == run.heap.fork_depth and not junction.paths:
        junction.only_path = True
    else:
        run.heap.leave_for(junction)
    run.stack.last_jump = "return"
    return False


def _jump(run: Run, statement: ir.Jump) -> bool:
    ended = {"break": run.stack.iterations[-1:], "raise": run.stack.iterations}.get(statement.kind, ())
    _end_loops(run, [iteration.loop for iteration in ended])
    run.heap.leave_for(run.stack.junctions.get(statement.kind))
    run.stack.last_jump = statement.kind
    return False


def _declare(run: Run, statement: ir.Declare) -> bool:
    for name in statement.names:
        scope = run.heap.globals_of(run.stack.frame.module) if statement.is_global else names.scope_holding(run, name)
        run.stack.frame.declared[name] = scope or run.heap.globals_of(run.stack.frame.module)
    return True


def _import(run: Run, statement: ir.Import) -> bool:
    frame = run.stack.frame
    for name in statement.names:
        if (found := run.index.symbols.imported(frame.module, name)) is not None:
            run.heap.write(frame, name.alias, names.value_of(run, found, statement))
    return True


def _register_by_decorator(run: Run, function: Func, definition: Definition) -> None:
    if not any(name.endswith((".on", *operations.HOOK_KINDS)) for name in definition.decorators):
        return
    for decorator in run.stack.frame.module.function(definition).decorators:
        if type(decorator) is ir.Attribute and decorator.name in operations.HOOK_KINDS:
            target = run.evaluate(decorator.value)
            if isinstance(target, Holder):
                hooks.register(run, target, operations.HOOK_KINDS[decorator.name], Arguments(decorator, [function]))
        elif type(decorator) is ir.Call and decorator.arguments:
            event = ir.dotted(decorator.arguments[0].value) or ""
            if event.endswith(("Events.ITERATION_STARTED", "Events.ITERATION_COMPLETED")):
                run.callbacks.append((function, EVERY_BATCH))


def _define(run: Run, statement: ir.Define) -> bool:
    defined = names.value_of(run, Defined(run.stack.frame.module, statement.definition), statement)
    if type(defined) is Func:
        defined.closure = run.stack.frame
        _register_by_decorator(run, defined, statement.definition)
        defined = decorators.decorated(run, defined)
    run.heap.write(run.stack.frame, statement.definition.name, defined)
    return True


def _if(run: Run, statement: ir.If) -> bool:
    if_true, if_false = partial(execute, run, statement.body), partial(execute, run, statement.orelse)
    if (name := screening.rebound_by(statement)) is not None:
        if_false = partial(_doubt, run, name)
    return conditions.branch(run, statement.test, if_true, if_false, guards.settles_itself(statement))


def _match(run: Run, statement: ir.Match) -> bool:
    subject, outer = run.evaluate(statement.subject), run.stack.guards

    def take(case: ir.Case) -> bool:
        assignments.match(run, case.pattern, subject)
        if case.guard is None:
            return execute(run, case.body)
        return conditions.branch(run, case.guard, partial(execute, run, case.body), lambda: True)

    run.stack.guards = run.stack.guarded(GuardKind.OTHER)
    outcomes = run.heap.fork([*(partial(take, case) for case in statement.cases), lambda: True])
    run.stack.guards = outer
    return any(outcomes)


def _entered(run: Run, manager: Value, at: ir.Expr) -> Value:
    is_own = type(manager) is Instance and manager.cls.method("__enter__")
    entered = run.call_method(manager, "__enter__", Arguments(at)) if is_own else manager
    # Most give themselves, which is also the best guess where the call was not followed.
    return entered if isinstance(entered, (Box, Instance)) else manager


def _with(run: Run, statement: ir.With) -> bool:
    outer_grad, changed = run.heap.grad, False
    closing: list[tuple[Instance, ir.Expr]] = []
    for manager, target in statement.items:
        value = run.evaluate(manager)
        modes = {grad_modes.of_manager(run, option, manager) for option in options_of(value)}
        if any(mode is not None for mode in modes):
            enabled = {outer_grad if mode is None else mode.enabled for mode in modes}
            run.heap.set_grad(enabled.pop() if len(enabled) == 1 else None)
            changed = True
        changed |= (ir.called_name(manager) or "").endswith("ExitStack")
        if type(value) is Instance and modes == {None} and value.cls.method("__exit__"):
            closing.append((value, manager))
        if target is not None:
            assignments.assign(run, target, _entered(run, value, manager), None)
    paths = [(junction, len(junction.paths)) for junction in run.stack.junctions.values()]
    carries_on = execute(run, statement.body)
    for instance, manager in reversed(closing):
        run.call_method(instance, "__exit__", Arguments(manager, [NONE, NONE, NONE]))
    if changed:
        run.heap.set_grad(outer_grad)
        for junction, known in paths:
            for path in junction.paths[known:]:
                path[run.heap.modes, "grad"] = GradMode(outer_grad)
    return carries_on


def _doubt(run: Run, name: ir.Expr | None) -> bool:
    scope = names.scope_holding(run, name.id) if type(name) is ir.Name else None
    if scope is not None and type(name) is ir.Name:
        run.heap.write(scope, name.id, screening.in_doubt(run, scope.fields[name.id], name))
    return True


def _try(run: Run, statement: ir.Try) -> bool:
    began = run.heap.tick()
    ended = began

    def attempt() -> bool:
        nonlocal ended
        carries_on = execute(run, statement.body)
        ended = run.heap.tick()
        return carries_on and execute(run, statement.orelse)

    def handle(handler: ir.Handler) -> bool:
        place = run.place(handler)
        if handler.type is not None:
            run.evaluate(handler.type)
        exception = run.data(place, role=Role.EXCEPTION)
        if handler.name:
            run.heap.write(run.stack.frame, handler.name, exception)
        if len(statement.body) == 1:
            _doubt(run, screening.cut_from(getattr(statement.body[0], "value", None)))  # `try: return x.item()`
        outer = run.stack.guards
        run.stack.guards = run.stack.guarded(GuardKind.HANDLER)
        carries_on = execute(run, handler.body)
        run.stack.guards = outer
        if handler.name:
            run.heap.write(run.stack.frame, handler.name, None)
        run.events.attempts.append(
            Attempt(handler, place, exception, range(began, ended), range(place.time, run.heap.tick()))
        )
        return carries_on

    run.stack.try_depth += 1
    outcomes = run.heap.fork([attempt, *(partial(handle, handler) for handler in statement.handlers)])
    run.stack.try_depth -= 1
    return execute(run, statement.final) and any(outcomes)


_EXECUTORS: dict[type, Callable[[Run, Any], bool]] = {
    ir.Evaluate: _evaluate,
    ir.Assign: assignments.execute_assign,
    ir.AugmentedAssign: assignments.execute_augmented,
    ir.Assert: conditions.assume,
    ir.Return: _return,
    ir.Jump: _jump,
    ir.Declare: _declare,
    ir.Import: _import,
    ir.Define: _define,
    ir.If: _if,
    ir.Match: _match,
    ir.For: loops.execute_for,
    ir.While: loops.execute_while,
    ir.With: _with,
    ir.Try: _try,
}
