"""Variables: finding the scope that has a name, and evaluating a definition that the run did not pass through."""

from __future__ import annotations

import builtins

from torchmemlint.flow.interpreter import decorators
from torchmemlint.flow.semantics import evidence, kinds
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    NOTHING,
    Box,
    ClassRef,
    Const,
    Data,
    External,
    Frame,
    Func,
    GradMode,
    Holder,
    Instance,
    Package,
    Value,
    options_of,
)
from torchmemlint.index import symbols
from torchmemlint.syntax import ir
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition

_BUILTINS = frozenset(dir(builtins))


def scope_for_writing(run: Run, name: str) -> Frame:
    return run.stack.frame.declared.get(name, run.stack.frame)


def scope_holding(run: Run, name: str) -> Frame | None:
    own = run.stack.frame
    frame: Frame | None = own.declared.get(name, own)
    while frame is not None:
        if name in frame.fields:
            return frame
        frame = frame.enclosing
    top = run.heap.globals_of(run.stack.frame.module)
    return top if name in top.fields else None


def read(run: Run, expr: ir.Name) -> Value:
    scope, frame = scope_holding(run, expr.id), run.stack.frame
    if scope is not None:
        return scope.fields[expr.id]
    # The function's own statements, or those of one around it, were not run.
    function = frame.function
    while function is not None:
        if not function.is_class and expr.id not in function.usage.declared:
            is_assigned = expr.id in function.usage.writes and expr.id not in function.usage.comprehended
            if is_assigned or expr.id in function.parameters:
                return _unbound_local(run, frame, function, expr)
            may_be_local = expr.id in function.members or function.usage.imports
            if may_be_local and (local := run.index.symbols.resolve(frame.module, expr.id, function)) is not None:
                return value_of(run, local, expr)
        function = function.parent
    return top_level(run, frame.module, expr.id, expr)


def _unbound_local(run: Run, frame: Frame, function: Definition, expr: ir.Name) -> Value:
    if function is frame.function:
        value = _assigned_once(run, frame, function, expr.id) or evidence.unknown_parameter(
            run, frame.module, function, expr.id, expr
        )
        if frame.is_foreign and isinstance(value, Holder):
            value.frozen |= expr.id in evidence.frozen_in(frame.module, function)
        return value
    # A variable of the function around the root lasts through all of the root's calls.
    top, key = run.heap.globals_of(frame.module), f"{function.line}:{expr.id}"
    cls = run.index.class_of(frame.module, function)
    if key not in top.fields and cls and expr.id == function.receiver and "classmethod" not in function.decorators:
        top.fields[key] = kinds.foreign_instance(cls)
    if key not in top.fields:
        value = top.fields[key] = evidence.unknown_parameter(run, frame.module, function, expr.id, expr)
        if isinstance(value, Holder):
            value.time, value.born = top.time, ()
            evidence.learn_from_use(value, expr.id, frame.module, function, freezing=True)
    return top.fields[key]


def _assigned_once(run: Run, frame: Frame, function: Definition, name: str) -> Value | None:
    """For `self.net = net` in a constructor that was not run, what `net = ...` gave before."""
    is_plain_local = name not in function.parameters and len(function.usage.writes.get(name, ())) == 1
    if not (is_plain_local and frame.is_foreign and isinstance(frame.receiver, Holder) and run.stack.definitions):
        return None
    value = defined_elsewhere(run, frame, name, frame.receiver)
    # Statements in between may have filled a container, or changed a number.
    return value if all(isinstance(option, (Data, Instance)) for option in options_of(value) or [None]) else None


def value_of(run: Run, symbol: symbols.Symbol, at: ir.Node) -> Value:
    if isinstance(symbol, symbols.Defined):
        return ClassRef(run.index.class_info(*symbol)) if symbol.definition.is_class else Func(*symbol)
    if isinstance(symbol, symbols.Variable):
        return top_level(run, symbol.module, symbol.name, at)
    return Package(symbol.stem) if isinstance(symbol, symbols.Package) else External(symbol.name)


def top_level(run: Run, module: Module, name: str, at: ir.Node) -> Value:
    top = run.heap.globals_of(module)
    if name not in top.fields:
        symbol = run.index.symbols.lookup(module, name)
        found: Value = External(f"builtins.{name}") if name in _BUILTINS else NOTHING
        if symbol == symbols.Variable(module, name):
            top.fields[name] = NOTHING  # Ends a definition in terms of itself.
            found = defined_elsewhere(run, Frame(time=-1, born=(), module=module), name, top)
            if isinstance(found, Holder):
                evidence.learn_from_use(found, name, module, None, freezing=True)
            if type(found) is Instance:
                top.fields[name] = found
                decorators.subscribe(run, module, name, found)
        elif symbol is not None:
            found = top.fields[name] = value_of(run, symbol, at)
            found = decorators.decorated(run, found) if type(found) is Func else found
        top.fields[name] = found if found is not NOTHING else outside_value(run, top, at)
    return top.fields[name]


def outside_value(run: Run, owner: Holder, at: ir.Node) -> Data:
    """An unknown that has been there for as long as its owner."""
    data = run.unknown(at, is_foreign=True)
    data.time, data.born = owner.time, owner.born
    return data


def defined_elsewhere(run: Run, frame: Frame, path: str, owner: Holder) -> Value:
    """Evaluates what the frame's scope assigns to a path, each on its own, as if when the owner was made."""
    stack, modes = run.stack, run.heap.modes.fields
    if (frame.function, frame.module, path) in stack.definitions:
        return NOTHING  # A class that holds others of its own kind.
    stack.definitions.append((frame.function, frame.module, path))
    saved = stack.frame, stack.iterations, stack.guards, stack.models, stack.statement, modes["grad"]
    stack.frame, stack.iterations, stack.guards, stack.models, modes["grad"] = frame, owner.born, (), (), GradMode(True)
    values: list[Value] = []
    for statement, source in frame.module.assigned_to(frame.function, path):
        stack.statement = statement
        values += options_of(assigned := run.evaluate(source))
        if statement.annotation:
            evidence.learn_from_annotation(run, assigned, statement.annotation)
    stack.frame, stack.iterations, stack.guards, stack.models, stack.statement, modes["grad"] = saved
    stack.definitions.pop()
    for value in values:
        if isinstance(value, Holder) and value.time > owner.time:
            value.time = owner.time
            value.is_foreign |= owner.is_foreign or type(owner) is Frame
            if type(value) is Box and value.kind != "tuple":
                value.is_open = True
    values = [Const(value.value, is_setting=True) if type(value) is Const else value for value in values]
    return run.join(values) if values else NOTHING
