"""Variables: finding the scope that has a name, and evaluating a definition that the run did not pass through."""

from __future__ import annotations

import builtins

from torchmemlint.flow import expressions, hints, usage
from torchmemlint.flow.run import Run
from torchmemlint.flow.values import NOTHING, Box, Const, Data, External, Frame, GradMode, Holder, Value, options_of
from torchmemlint.model.options import UnanalysableSource
from torchmemlint.syntax import ir
from torchmemlint.syntax.module import Module

_BUILTINS = frozenset(dir(builtins))
_LONGEST_DEFINITION = 1500


def scope_for_writing(run: Run, name: str) -> Frame:
    return run.frame.declared.get(name, run.frame)


def scope_holding(run: Run, name: str) -> Frame | None:
    frame: Frame | None = scope_for_writing(run, name)
    while frame is not None:
        if name in frame.fields:
            return frame
        frame = frame.enclosing
    top = run.globals_of(run.frame.module)
    return top if name in top.fields else None


def read(run: Run, expr: ir.Name) -> Value:
    scope = scope_holding(run, expr.id)
    if scope is not None:
        return scope.fields[expr.id]
    frame = run.frame
    if frame.is_foreign and frame.function and not frame.function.is_class:
        # One statement of a function is being evaluated on its own, so its other variables are not known.
        header = frame.module.code[frame.function.header : frame.function.body]
        if (
            expr.id
            in header.replace(",", " ").replace("(", " ").replace(":", " ").replace("=", " ").replace(")", " ").split()
        ):
            return hints.unknown_parameter(run, frame.module, frame.function, expr.id, expr)
    return top_level(run, frame.module, expr.id, expr)


def top_level(run: Run, module: Module, name: str, at: ir.Node) -> Value:
    top = run.globals_of(module)
    if name not in top.fields:
        found = run.project.lookup(module, name)
        if found is None and name in _BUILTINS:
            found = External(f"builtins.{name}")
        elif found is module:
            top.fields[name] = NOTHING  # Ends a definition in terms of itself.
            found = defined_elsewhere(
                run, Frame(time=-1, born=(), module=module), module.outline.assignments[name], top, name
            )
            if isinstance(found, Holder):
                usage.learn_from_use(found, name, module, None, freezing=True)
        elif isinstance(found, Module):
            imported = module.outline.imports.get(name)
            found = top_level(run, found, (imported and imported.member) or name, at)
        top.fields[name] = found if found is not None and found is not NOTHING else outside_value(run, top, at)
    return top.fields[name]


def outside_value(run: Run, owner: Holder, at: ir.Node) -> Data:
    """An unknown that has been there for as long as its owner."""
    data = run.unknown(at, is_foreign=True)
    data.time, data.born = owner.time, owner.born
    return data


def defined_elsewhere(run: Run, frame: Frame, offsets: list[int], owner: Holder, name: str) -> Value:
    """Evaluates the right-hand sides of assignments on their own, as if when the owner was made."""
    module = frame.module
    saved = run.frame, run.iterations, run.guards, run.models, run.modes.fields["grad"]
    run.frame, run.iterations, run.guards, run.models = frame, owner.born, (), ()
    run.modes.fields["grad"] = GradMode(True)
    values: list[Value] = []
    for offset in offsets[:3]:
        start, end = module.logical_line(offset)
        try:
            statements = module.statements(start, end) if end - start < _LONGEST_DEFINITION else []
        except UnanalysableSource:
            statements = []  # The line is only a part of a compound statement.
        assignment = statements[0] if len(statements) == 1 else None
        if isinstance(assignment, ir.Assign) and (source := _source_for(assignment, name)):
            values += options_of(expressions.evaluate(run, source))
    run.frame, run.iterations, run.guards, run.models, run.modes.fields["grad"] = saved
    for value in values:
        if isinstance(value, Holder) and value.time > owner.time:
            value.time = owner.time
            value.is_foreign |= owner.is_foreign or isinstance(owner, Frame)
            if isinstance(value, Box) and value.kind != "tuple":
                value.is_open = True
    values = [Const(value.value, is_setting=True) if isinstance(value, Const) else value for value in values]
    return run.join(values) if values else NOTHING


def _source_for(assignment: ir.Assign, name: str) -> ir.Expr | None:
    target, source = assignment.targets[0], assignment.value
    pairs = [(target, source)]
    if isinstance(target, ir.Display):
        pairs = list(zip(target.items, source.items, strict=False)) if isinstance(source, ir.Display) else []
    elif len(assignment.targets) > 1:
        return source
    return next((value for item, value in pairs if (ir.dotted(item) or "").rpartition(".")[2] == name), None)
