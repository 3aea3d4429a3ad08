"""`functools.singledispatch`: the overload that a call's first argument selects."""

from __future__ import annotations

from torchmemlint.flow.semantics import kinds
from torchmemlint.flow.state.values import Arguments, Func
from torchmemlint.model.options import UnanalysableSource
from torchmemlint.syntax import ir
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition, last_name

DECORATORS = ("singledispatch", "singledispatchmethod")


def overload_for(function: Func, general: Definition, arguments: Arguments) -> Func | None:
    """None where the argument's type is not known well enough."""
    module, first = function.module, arguments.get(0)
    if first is None:
        return None
    siblings = (each for each in module.outline.definitions if each.parent is general.parent)
    overloads = [each for each in siblings if f"{general.name}.register" in each.decorators]
    fits = [kinds.is_instance(first, _registered_types(module, each)) for each in overloads]
    if True in fits:
        return Func(module, overloads[fits.index(True)], function.closure, function.receiver)
    return None if None in fits else function


def _registered_types(module: Module, overload: Definition) -> set[str]:
    """From `@show.register(dict)`, or else from the annotation."""
    try:
        calls = [each for each in module.function(overload).decorators if type(each) is ir.Call]
    except UnanalysableSource:
        calls = []
    named = [ir.path_of(argument.value) for call in calls for argument in call.arguments]
    annotated = list(overload.parameters.values())[bool(overload.receiver) :][:1]
    return set(map(last_name, named or [name for types in annotated for name in types])) or {"?"}
