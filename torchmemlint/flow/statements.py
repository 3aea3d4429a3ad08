"""Executes statements. Each tells whether control can reach the next one."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torchmemlint.flow import assignments, calls, conditions, expressions, functions, loops, models, names, operations
from torchmemlint.flow.events import Attempt
from torchmemlint.flow.frameworks import EVERY_BATCH
from torchmemlint.flow.places import Guard, GuardKind, Loop
from torchmemlint.flow.run import Run
from torchmemlint.flow.values import NONE, Arguments, Func, GradMode, Holder, Instance, Role, options_of
from torchmemlint.syntax import ir
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition


def execute(run: Run, block: list[ir.Stmt]) -> bool:
    outer_statement, outer_guards = run.statement, run.guards
    carries_on = True
    deletions: list[assignments.Deleted] = []
    for statement in block:
        run.statement = statement
        run.executed[statement] = run.frame.module
        if isinstance(statement, ir.Delete):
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
    run.statement, run.guards = outer_statement, outer_guards
    return carries_on


def _assigns_none(statement: ir.Stmt) -> bool:
    return isinstance(statement, ir.Assign) and isinstance(statement.value, ir.Literal)


def _evaluate(run: Run, statement: ir.Evaluate) -> bool:
    expressions.evaluate(run, statement.value)
    return True


def _end_loops(run: Run, ended: list[Loop]) -> None:
    """What was stored on the way out of a loop is stored once."""
    for store in reversed(run.events.stores):
        if store.place.guards is not run.guards or store.place.iterations is not run.iterations or not run.guards:
            break
        store.loops = [loop for loop in store.loops if loop not in ended]


def _return(run: Run, statement: ir.Return) -> bool:
    _end_loops(
        run, [found.loop for found in run.iterations if found.loop.start and found.loop.call_depth == len(run.calls)]
    )
    run.frame.results.append(expressions.evaluate(run, statement.value) if statement.value else NONE)
    junction = run.junctions.get("return")
    if junction is not None and junction.fork_depth == run.fork_depth and not junction.paths:
        junction.only_path = True
    else:
        run.leave_for("return")
    run.last_jump = "return"
    return False


def _jump(run: Run, statement: ir.Jump) -> bool:
    ended = {"break": run.iterations[-1:], "raise": run.iterations}.get(statement.kind, ())
    _end_loops(run, [iteration.loop for iteration in ended])
    run.leave_for(statement.kind)
    run.last_jump = statement.kind
    return False


def _declare(run: Run, statement: ir.Declare) -> bool:
    for name in statement.names:
        scope = run.globals_of(run.frame.module) if statement.is_global else names.scope_holding(run, name)
        run.frame.declared[name] = scope or run.globals_of(run.frame.module)
    return True


def _import(run: Run, statement: ir.Import) -> bool:
    for name in statement.names:
        found = run.project.imported(run.frame.module, name) if name.alias != "*" else None
        if isinstance(found, Module):
            found = names.top_level(run, found, name.member or name.alias, statement)
        if found is not None:
            run.write(run.frame, name.alias, found)
    return True


def _register_by_decorator(run: Run, function: Func, definition: Definition) -> None:
    if not any(name.endswith((".on", *operations.HOOK_KINDS)) for name in definition.decorators):
        return
    for decorator in run.frame.module.function(definition).decorators:
        if isinstance(decorator, ir.Attribute) and decorator.name in operations.HOOK_KINDS:
            target = expressions.evaluate(run, decorator.value)
            if isinstance(target, Holder):
                models.register_hook(
                    run, target, operations.HOOK_KINDS[decorator.name], Arguments(decorator, [function])
                )
        elif isinstance(decorator, ir.Call) and decorator.arguments:
            event = ir.dotted(decorator.arguments[0].value) or ""
            if event.endswith(("Events.ITERATION_STARTED", "Events.ITERATION_COMPLETED")):
                run.callbacks.append((function, EVERY_BATCH))


def _define(run: Run, statement: ir.Define) -> bool:
    defined = run.project.defined(run.frame.module, statement.definition)
    if isinstance(defined, Func):
        defined.closure = run.frame
        _register_by_decorator(run, defined, statement.definition)
    run.write(run.frame, statement.definition.name, defined)
    return True


def _if(run: Run, statement: ir.If) -> bool:
    if_true, if_false = partial(execute, run, statement.body), partial(execute, run, statement.orelse)
    return conditions.branch(run, statement.test, if_true, if_false, conditions.settles_itself(statement))


def _match(run: Run, statement: ir.Match) -> bool:
    run.escape([expressions.evaluate(run, statement.subject)])  # The patterns are not followed.
    outer = run.guards
    run.guards = (*outer, Guard(GuardKind.OTHER, len(run.iterations), len(run.calls)))
    outcomes = run.fork([partial(execute, run, case) for case in [*statement.cases, []]])
    run.guards = outer
    return any(outcomes)


def _with(run: Run, statement: ir.With) -> bool:
    outer_grad, changed = run.grad, False
    closing: list[tuple[Instance, ir.Expr]] = []
    for manager, target in statement.items:
        value = expressions.evaluate(run, manager)
        modes = {functions.grad_mode_of(run, option, manager) for option in options_of(value)}
        if any(mode is not None for mode in modes):
            enabled = {outer_grad if mode is None else mode.enabled for mode in modes}
            run.set_grad(enabled.pop() if len(enabled) == 1 else None)
            changed = True
        changed |= "ExitStack" in run.frame.module.code_of(manager)
        if isinstance(value, Instance) and modes == {None} and value.cls.method("__exit__"):
            closing.append((value, manager))
        if target is not None:
            assignments.assign(run, target, value, None)
    paths = [(junction, len(junction.paths)) for junction in run.junctions.values()]
    carries_on = execute(run, statement.body)
    for instance, manager in reversed(closing):
        calls.call_method(run, instance, "__exit__", Arguments(manager, [NONE, NONE, NONE]))
    if changed:
        run.set_grad(outer_grad)
        for junction, known in paths:
            for path in junction.paths[known:]:
                path[run.modes, "grad"] = GradMode(outer_grad)
    return carries_on


def _try(run: Run, statement: ir.Try) -> bool:
    began = run.tick()
    ended = began

    def attempt() -> bool:
        nonlocal ended
        carries_on = execute(run, statement.body)
        ended = run.tick()
        return carries_on and execute(run, statement.orelse)

    def handle(handler: ir.Handler) -> bool:
        place = run.place(handler)
        if handler.type is not None:
            expressions.evaluate(run, handler.type)
        exception = run.data(place, role=Role.EXCEPTION)
        if handler.name:
            run.write(run.frame, handler.name, exception)
        outer = run.guards
        run.guards = (*outer, Guard(GuardKind.HANDLER, len(run.iterations), len(run.calls)))
        carries_on = execute(run, handler.body)
        run.guards = outer
        if handler.name:
            run.write(run.frame, handler.name, None)
        run.events.attempts.append(
            Attempt(handler, place, exception, range(began, ended), range(place.time, run.tick()))
        )
        return carries_on

    run.try_depth += 1
    outcomes = run.fork([attempt, *(partial(handle, handler) for handler in statement.handlers)])
    run.try_depth -= 1
    return execute(run, statement.final) and any(outcomes)


_EXECUTORS: dict[type, Callable[[Run, Any], bool]] = {
    ir.Evaluate: _evaluate,
    ir.Assign: lambda run, statement: assignments.execute_assign(run, statement),
    ir.AugmentedAssign: lambda run, statement: assignments.execute_augmented(run, statement),
    ir.Return: _return,
    ir.Jump: _jump,
    ir.Declare: _declare,
    ir.Import: _import,
    ir.Define: _define,
    ir.If: _if,
    ir.Match: _match,
    ir.For: lambda run, statement: loops.execute_for(run, statement),
    ir.While: lambda run, statement: loops.execute_while(run, statement),
    ir.With: _with,
    ir.Try: _try,
}
