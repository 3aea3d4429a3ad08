"""What a call of the project's function or class gives: decorators, caches and singletons come before its body."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial

from torchmemlint.flow.interpreter import dispatch, screening
from torchmemlint.flow.interpreter.following import Following, is_of_interest
from torchmemlint.flow.interpreter.functions import follow
from torchmemlint.flow.semantics import guessing, kinds
from torchmemlint.flow.semantics.unseen import call_unknown
from torchmemlint.flow.state.graph import Certainty
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    ITEM,
    Arguments,
    Box,
    Func,
    Holder,
    Instance,
    Plain,
    Value,
    options_of,
    outlives,
    varying,
)
from torchmemlint.index.classes import ClassInfo
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition, last_name

_CACHES = ("cache", "lru_cache")


def invoke(run: Run, following: Following, function: Func, arguments: Arguments) -> Value:
    source = function.source
    if isinstance(source, Definition) and source.decorators:
        decorators = set(map(last_name, source.decorators))
        if not decorators.isdisjoint(_CACHES) and not varying(arguments.values):
            key = source, function.receiver, *(getattr(value, "value", None) for value in arguments.values)
            return _made_once(run, function.module, key, partial(_invoke, run, following, function, arguments))
        if screening.has_a_cutting_decorator(run.index, function.module, source):
            result = call_unknown(run, arguments, function.receiver)
            if result.node is not None:
                result.node.own = Certainty.NONE
            return result
        if not decorators.isdisjoint(dispatch.DECORATORS):
            overload = dispatch.overload_for(function, source, arguments)
            return _invoke(run, following, overload, arguments) if overload else call_unknown(run, arguments)
    return _invoke(run, following, function, arguments)


def _made_once(run: Run, home: Module, key: Hashable, make: Callable[[], Value]) -> Value:
    """A cached function or a singleton gives the same object every time."""
    made = run.heap.globals_of(home).fields
    value = made.get(key) or make()
    if isinstance(value, (Box, Instance)):
        made[key] = value
    return value


def _invoke(run: Run, following: Following, function: Func, arguments: Arguments) -> Value:
    result = follow(run, following, function, arguments) or _unfollowed(run, following, function, arguments)
    if run.stack.iterations and not run.stack.models:
        guessing.learn_from_a_move(following.reach, function, arguments, result)
    return result


def _unfollowed(run: Run, following: Following, function: Func, arguments: Arguments) -> Value:
    run.escape(following.kept_for(run, function))
    summary = following.inert.get(function.source) if isinstance(function.source, Definition) else None
    summary = summary if summary and following.is_idle(run, function, arguments) else None
    if type(summary) is Plain:
        return Plain(varies=varying(arguments.values))
    return summary or call_unknown(run, arguments, function.receiver)


def construct(run: Run, following: Following, cls: ClassInfo, arguments: Arguments) -> Value:
    if run.index.is_singleton(cls):
        return _made_once(run, cls.module, cls, partial(_construct, run, following, cls, arguments))
    return _construct(run, following, cls, arguments)


def _construct(run: Run, following: Following, cls: ClassInfo, arguments: Arguments) -> Value:
    instance = Instance(time=run.heap.tick(), born=run.stack.iterations, cls=cls, is_module=kinds.is_model_class(cls))
    initialiser = cls.method("__init__")
    if initialiser is None:
        _fill_record(run, instance, arguments)
        return instance
    # Layers of layers are many, and their attributes can be looked up when they are needed.
    outer = run.stack.frame.receiver
    is_sublayer = instance.is_module and type(outer) is Instance and outer.is_module
    instance.initialised = not is_sublayer or any(map(is_of_interest, arguments.values))
    if not instance.initialised or follow(run, following, kinds.bound(initialiser, instance), arguments) is None:
        instance.initialised = False
        run.escape(arguments.values)
    return instance


def _fill_record(run: Run, instance: Instance, arguments: Arguments) -> None:
    """A dataclass or a named tuple, or a class whose constructor is outside the project."""
    cls, order = instance.cls, instance.cls.fields
    if any(base.startswith("pydantic.") for base in cls.outside_bases):
        run.escape(arguments.values, is_likely_pure=True)  # It converts a tensor that is given for a number.
        return
    given = {**dict(zip(order, arguments.positional, strict=False)), **arguments.keywords}
    for name, value in given.items():
        instance.fields[name] = value
        if isinstance(value, Holder) and any(base.endswith(("Dict", "dict")) for base in cls.outside_bases):
            instance.fields[ITEM, name] = value
        for option in options_of(value):
            if isinstance(option, Holder) and option.owner is None and not outlives(option, instance):
                option.owner, option.attribute = instance, name
    if any(base.endswith("NamedTuple") for base in cls.outside_bases) and set(order) == set(given):
        instance.fields.update({(ITEM, position): given[name] for position, name in enumerate(order)})
    run.escape([*arguments.positional[len(order) :], *arguments.spread])
    if cls.method("__post_init__"):
        run.call_method(instance, "__post_init__", Arguments(arguments.call))
