"""The project's own decorators. Only one that keeps or detaches something can make a difference to a run."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec.structs import replace

from torchmemlint.flow.interpreter.screening import cuts_graphs
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import Arguments, Func, Instance, Value
from torchmemlint.index import symbols
from torchmemlint.index.classes import ADDING
from torchmemlint.model.options import UnanalysableSource
from torchmemlint.syntax import ir
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition, last_name


def decorated(run: Run, function: Func) -> Value:
    """The function as they leave it."""
    module, source = function.module, function.source
    if not isinstance(source, Definition) or not any(_keeps(run, function, name) for name in source.decorators):
        return function
    try:
        decorators = module.function(source).decorators
    except UnanalysableSource:
        return function
    result: Value = replace(function, is_bare=True)
    outer, run.stack.frame = run.stack.frame, function.closure or run.heap.globals_of(module)
    for decorator in reversed(decorators):
        if _keeps(run, function, ir.dotted(decorator.func if type(decorator) is ir.Call else decorator) or ""):
            wrapper = run.call(run.evaluate(decorator), Arguments(decorator, [result]))
            result = wrapper if isinstance(wrapper, (Func, Instance)) else result
    run.stack.frame = outer
    return result


def _keeps(run: Run, function: Func, decorator: str) -> bool:
    """Its wrapper adds to a container or detaches, or it lists the function for a loop to call."""
    module, source = function.module, function.source
    scope = source.parent if isinstance(source, Definition) else None
    found = run.index.symbols.resolve(module, decorator, scope)
    if isinstance(found, symbols.Defined):
        is_a_registry_elsewhere = found.module is not module and not found.definition.is_class
        return _adds(list(found.definition.with_inner())[is_a_registry_elsewhere:]) or cuts_graphs(found.definition)
    variable, _, method = decorator.partition(".")
    owner = run.index.symbols.resolve(module, variable, scope)
    frame = run.heap.globals_of(owner.module) if isinstance(owner, symbols.Variable) else function.closure
    subject = frame.fields.get(getattr(owner, "name", variable)) if frame else None
    return type(subject) is Instance and _lists_functions(subject, method)


def _adds(scopes: Iterable[Definition]) -> bool:
    return any(last_name(path) in (*ADDING, "setattr") for scope in scopes for path in scope.usage.commands)


def _lists_functions(subject: Instance, name: str) -> bool:
    method = subject.cls.method(name)
    return method is not None and _adds(method.definition.with_inner())


def subscribe(run: Run, home: Module, name: str, subject: Instance) -> None:
    """For a module's object, applies each `@bus.on(...)` that was run as the start's imports were loaded."""
    if not _adds(subject.cls.definition.with_inner()):
        return
    for module in dict.fromkeys([home, run.start.module, *run.index.imported_modules(run.start.module)]):
        is_being_run = module is run.start.module and run.start.root is None
        for function in () if is_being_run else module.outline.members.values():
            owners = (run.index.symbols.resolve(module, each.partition(".")[0]) for each in function.decorators)
            if not function.is_class and symbols.Variable(home, name) in owners:
                run.heap.globals_of(module).fields[function.name] = decorated(run, Func(module, function))
