"""What a call of the project's function or class gives: decorators, caches and singletons come before its body."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial

from torchmemlint.flow.interpreter import decorators, dispatch
from torchmemlint.flow.interpreter.following import Following, is_of_interest
from torchmemlint.flow.interpreter.functions import body_of, follow
from torchmemlint.flow.semantics import guessing, keeping, kinds
from torchmemlint.flow.semantics.unseen import call_unknown
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    ITEM,
    PLAIN,
    Arguments,
    Box,
    Const,
    Frame,
    Func,
    Holder,
    Instance,
    Partial,
    Plain,
    Value,
    contents,
    options_of,
    outlives,
    varying,
)
from torchmemlint.index.classes import ClassInfo
from torchmemlint.syntax import ir
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition, last_name

_CACHES = ("cache", "lru_cache")
_COSTLY_CONSTRUCTOR = 150
"""Expressions. Further objects of such a class have their attributes looked up as they are needed."""


def invoke(run: Run, following: Following, function: Func, arguments: Arguments) -> Value:
    source = function.source
    if isinstance(source, Definition) and source.decorators:
        applied = set(map(last_name, source.decorators))
        if not applied.isdisjoint(_CACHES) and not varying(arguments.values):
            key = source, function.receiver, *(getattr(value, "value", None) for value in arguments.values)
            return _made_once(run, function.module, key, partial(_invoke, run, following, function, arguments))
        if not applied.isdisjoint(_CACHES):
            return _cached(run, function, arguments, _invoke(run, following, function, arguments))
        if function.receiver and not function.is_bare and (wrapper := _wrapper_of_a_method(run, function)):
            return run.call(Partial(wrapper, [function.receiver], {}), arguments)
        if not applied.isdisjoint(dispatch.DECORATORS):
            overload = dispatch.overload_for(function, source, arguments)
            return _invoke(run, following, overload, arguments) if overload else call_unknown(run, arguments)
    return _invoke(run, following, function, arguments)


def _wrapper_of_a_method(run: Run, method: Func) -> Func | None:
    """A function's decorators are applied where it is defined. A method's are applied as it is first called."""
    wrappers, key = run.heap.globals_of(method.module).fields, (method.source, "decorated")
    if key not in wrappers:
        wrappers[key] = decorators.decorated(run, Func(method.module, method.source))
    wrapper = wrappers[key]
    return wrapper if type(wrapper) is Func and wrapper.source is not method.source else None


def _cached(run: Run, function: Func, arguments: Arguments, result: Value) -> Value:
    """A cache that each iteration gives a new key keeps what the function computes."""
    if not any(data.forward for data in contents(result)) or run.index.is_called_anywhere(["cache_clear"]):
        return result
    written = next(
        each for each in body_of(function).decorators if last_name(ir.path_of(each).removesuffix("()")) in _CACHES
    )
    size = written.arguments[0].value if type(written) is ir.Call and written.arguments else None
    is_endless = last_name(ir.path_of(written)) == "cache" or (type(size) is ir.Literal and size.value is None)
    capacity = None if is_endless else Const(size.value) if type(size) is ir.Literal else PLAIN
    cache = Box(time=-1, born=(), kind="dict", capacity=capacity)
    place, keys = run.place(arguments.call), varying(arguments.values)
    loops = [loop for loop in place.loops if loop in keys]
    name = getattr(arguments.call, "func", None)
    return keeping.keep(run, cache, result, place, loops, name, None, is_keyed=True) if loops else result


def _made_once(run: Run, home: Module, key: Hashable, make: Callable[[], Value]) -> Value:
    """A cached function or a singleton gives the same object every time."""
    made = run.heap.globals_of(home).fields
    value = made.get(key) or make()
    if isinstance(value, (Box, Instance)) and not run.index.is_called_anywhere(["cache_clear"]):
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
    if summary is not None:
        return summary
    result = call_unknown(run, arguments, function.receiver)
    result.is_from_the_project = True
    return result


def construct(run: Run, following: Following, cls: ClassInfo, arguments: Arguments) -> Value:
    if run.index.is_singleton(cls):
        is_made = cls in run.heap.globals_of(cls.module).fields
        only = _made_once(run, cls.module, cls, partial(_construct, run, following, cls, arguments))
        if is_made and cls.method("__new__") and cls.method("__init__"):
            run.call_method(only, "__init__", arguments)  # Python runs it on whatever `__new__` gives.
        return only
    return _construct(run, following, cls, arguments)


def _construct(run: Run, following: Following, cls: ClassInfo, arguments: Arguments) -> Value:
    instance = Instance(time=run.heap.tick(), born=run.stack.iterations, cls=cls, is_module=kinds.is_model_class(cls))
    initialiser = cls.method("__init__")
    if initialiser is None:
        _fill_record(run, instance, arguments)
        return instance
    # Layers of layers are many, and their attributes can be looked up when they are needed.
    owners = (frame.receiver for frame in (run.stack.frame, *run.stack.frames) if _sets_up(frame))
    is_sublayer = instance.is_module and any(
        type(owner) is Instance and owner.is_module for owner in (run.stack.frame.receiver, *owners)
    )
    is_lazy = is_sublayer or (cls in following.costly and not instance.is_module)
    instance.initialised = not is_lazy or any(map(is_of_interest, arguments.values))
    activity, spent = run.events.activity, run.budget.spent
    if not instance.initialised or follow(run, following, kinds.bound(initialiser, instance), arguments) is None:
        instance.initialised = False
        run.escape(arguments.values)
    elif run.events.activity == activity and run.budget.spent - spent > _COSTLY_CONSTRUCTOR:
        following.costly.add(cls)
    return instance


def _sets_up(frame: Frame) -> bool:
    return frame.function is not None and frame.function.name == "__init__"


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
