"""Following a call into a function or a class of the project, with the caller's facts."""

from __future__ import annotations

import re
from functools import lru_cache, partial

from torchmemlint.flow import attributes, calls, containers, expressions, hints, statements, usage
from torchmemlint.flow.classes import ClassInfo
from torchmemlint.flow.places import Invocation
from torchmemlint.flow.run import Junction, Run
from torchmemlint.flow.summaries import is_of_interest
from torchmemlint.flow.values import (
    ITEM,
    LOOSE,
    NONE,
    NOTHING,
    Arguments,
    Box,
    ClassRef,
    Const,
    Data,
    Frame,
    Func,
    Generator,
    GradMode,
    Holder,
    Instance,
    Plain,
    Role,
    Value,
    contents,
    options_of,
    varying,
)
from torchmemlint.model.options import UnanalysableSource
from torchmemlint.syntax import ir
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition

_DEEPEST_CALL = 10
_SETUP_WORK = 1200
_LONGEST_SETUP = 70
"""In lines."""
_TURNS_GRAD_OFF = re.compile(r"no_grad|inference_mode|set_grad_enabled\(\s*False")
_YIELDS = re.compile(r"\byield\b")


def grad_mode_of(run: Run, value: Value, written: ir.Expr) -> GradMode | None:
    """What a context manager or a decorator does to grad mode."""
    if isinstance(value, GradMode):
        return value
    name = ir.dotted(written.func if isinstance(written, ir.Call) else written) or ""
    if _TURNS_GRAD_OFF.search(name) or calls.is_declared(run, run.options.declarations.no_grad_contexts, name):
        return GradMode(False)
    if isinstance(value, Instance) and value.cls.mentions(_TURNS_GRAD_OFF.pattern) and value.cls.method("__enter__"):
        return GradMode(False)
    return None


def _decorated_mode(run: Run, module: Module, function: ir.Function) -> GradMode | None:
    for decorator in function.decorators:
        name = ir.dotted(decorator.func if isinstance(decorator, ir.Call) else decorator) or ""
        resolved = run.project.resolve(module, name)
        if isinstance(resolved, Func) and isinstance(resolved.source, Definition):
            if _TURNS_GRAD_OFF.search(resolved.module.code_of(resolved.source)):
                return GradMode(False)
        elif "grad" in getattr(resolved, "name", "") or "inference" in getattr(resolved, "name", ""):
            value = expressions.evaluate(run, decorator)
            if isinstance(value, GradMode):
                return value
            name = getattr(resolved, "name", name)
        if mode := grad_mode_of(run, NONE, ir.Name(0, 0, name)):
            return mode
    return None


@lru_cache(maxsize=1024)
def _is_generator(module: Module, definition: Definition) -> bool:
    if module.code.find("yield", definition.body, definition.end) < 0:
        return False
    found = _YIELDS.finditer(module.code, definition.body, definition.end)
    return any(module.definition_at(match.start()) is definition for match in found)


def _is_idle(run: Run, function: Func, arguments: Arguments) -> bool:
    if function.closure is not None and function.closure.function is not None:
        return False
    if not isinstance(function.source, Definition) or any(is_of_interest(value) for value in arguments.values):
        return False
    if not function.receiver or not is_of_interest(function.receiver):
        return True
    return not run.models and not run.summaries.reach.of_function(function.module, function.source)


def _is_costly_detour(run: Run, module: Module, function: Definition) -> bool:
    """Outside loops, other files only tell what objects are; the loops that they run are for their own checks."""
    if (
        module is run.root_module
        or module is run.project.checked
        or any(found.loop.is_long for found in run.iterations)
    ):
        return False
    return run.setup_work > _SETUP_WORK or module.code.count("\n", function.body, function.end) > _LONGEST_SETUP


def can_follow(run: Run, function: Func, is_idle: bool = False) -> bool:
    if len(run.calls) >= _DEEPEST_CALL or (run.is_exhausted and run.calls):
        return False
    module, source = function.module, function.source
    if not isinstance(source, Definition):
        return True
    is_sought = run.sought is not None and run.sought[1] is source
    if not is_sought and not run.summaries.is_worth_following(module, source, is_idle, module is run.root_module):
        return False
    if not is_sought and _is_costly_detour(run, module, source):
        return False
    try:
        module.function(source)
    except UnanalysableSource:
        if module is run.project.checked:
            raise
        return False
    return True


def _let_handles_escape(method: Func) -> None:
    """A method that is not followed may be the one that removes its object's hooks."""
    receiver = method.receiver
    if isinstance(receiver, Instance) and receiver.cls.removes_something:
        for value in receiver.fields.values():
            for data in contents(value):
                if data.hook is not None:
                    data.hook.handle_escapes = True


def invoke(run: Run, function: Func, arguments: Arguments) -> Value:
    source, summaries = function.source, run.summaries
    is_idle = _is_idle(run, function, arguments)
    if not can_follow(run, function, is_idle):
        _let_handles_escape(function)
        summary = summaries.inert.get(source) if is_idle and isinstance(source, Definition) else None
        if isinstance(summary, Plain):
            return Plain(varies=varying(arguments.values))
        return summary or calls.call_unknown(run, arguments, function.receiver)
    if not isinstance(source, Definition):
        return run_body(run, function, arguments)
    depth = [call.callee for call in run.calls].count(source) + (run.root is source and run.entered)
    # Recursion is followed for as long as it takes a known container apart.
    if depth > (2 if any(isinstance(value, Box) for value in arguments.positional) else 0):
        return NOTHING
    if _is_generator(function.module, source):
        if not any(decorator.endswith("contextmanager") for decorator in source.decorators):
            return Generator(partial(_produce, function, arguments))
        run_body(run, function, arguments)
        return (
            GradMode(False) if _TURNS_GRAD_OFF.search(function.module.code_of(source)) else run.unknown(arguments.call)
        )
    before = run.effects, run.activity, run.events.count(), run.grad
    summaries.idle_depth += is_idle
    result = run_body(run, function, arguments)
    summaries.idle_depth -= is_idle
    if (
        is_idle
        and before == (run.effects, run.activity, run.events.count(), run.grad)
        and not any(isinstance(value, Const) for value in arguments.values)
    ):
        summaries.learn(source, result)
    return result


def _produce(generator: Func, arguments: Arguments, run: Run) -> Value:
    return run_body(run, generator, arguments) if can_follow(run, generator) else run.unknown(arguments.call)


def run_body(run: Run, function: Func, arguments: Arguments, is_root: bool = False) -> Value:
    definition = function.source if isinstance(function.source, Definition) else None
    body = function.module.function(function.source) if isinstance(function.source, Definition) else function.source
    closure = function.closure
    frame = Frame(
        time=run.tick(),
        born=run.iterations,
        module=function.module,
        function=definition or (closure.function if closure else None),
        enclosing=closure,
        receiver=function.receiver or (closure.receiver if closure else None),
    )
    invocation = Invocation(run.place(arguments.call), definition, arguments.sources)
    saved = run.frame, run.calls, run.junctions, run.guards
    run.frames.append(run.frame)
    run.frame = frame
    run.entered = True
    if not is_root:
        run.calls = (*run.calls, invocation)
    if definition is not None:
        run.visited.setdefault(definition, set()).add(arguments.call)
        if run.grad:
            run.called_with_grad.add(definition)
        run.summaries.runs[definition] = run.summaries.runs.get(definition, 0) + 1
    _bind(run, function, body, arguments)
    outer_grad = run.grad
    receiver = function.receiver
    framework = receiver.cls.framework if isinstance(receiver, Instance) and definition else None
    is_wrapped = (
        framework is not None and definition is not None and definition.name == "update" and "update" in framework.steps
    )
    mode = GradMode(False) if function.without_grad or is_wrapped else _decorated_mode(run, function.module, body)
    if mode is not None:
        run.set_grad(mode.enabled)
    mark, outer_trail = run.begin_trail()
    returning = Junction(mark, run.fork_depth)
    run.junctions = {"return": returning}
    falls_through = statements.execute(run, body.body)
    run.meet(returning, falls_through)
    run.end_trail(outer_trail)
    if mode is not None:
        run.set_grad(outer_grad)
    run.frames.pop()
    run.frame, run.calls, run.junctions, run.guards = saved
    invocation.ended = run.tick()
    if definition is not None and not run.is_exhausted and not run.finished:
        run.completed.add(definition)
    if frame.yields:
        produced = run.box("list", is_open=True)
        produced.fields[LOOSE, body] = run.join(frame.yields)
        return produced
    results = [*frame.results, NONE] if falls_through else frame.results
    if not frame.results and not _does_something(body):
        # An abstract method: whatever overrides it is unseen.
        run.met_abstract_method = True
        return calls.call_unknown(run, arguments, function.receiver)
    return run.join(results) if results else NOTHING


def _does_something(body: ir.Function) -> bool:
    return any(not isinstance(statement, ir.Jump) for statement in body.body)


def _bind(run: Run, function: Func, body: ir.Function, arguments: Arguments) -> None:
    frame = run.frame
    positional = [function.receiver, *arguments.positional] if function.receiver else list(arguments.positional)
    keywords = dict(arguments.keywords)
    definition = function.source if isinstance(function.source, Definition) else None
    for parameter in body.parameters:
        value: Value
        if parameter.star:
            value = containers.sequence(run, positional) if parameter.star == "*" else run.box("dict")
            if parameter.star == "*":
                positional = []
            else:
                value.fields = {(ITEM, name): given for name, given in keywords.items()}
            for index, spread in enumerate(arguments.spread):
                value.is_open = True
                containers.copy_items(run, value, spread, index)
        elif positional and not parameter.keyword_only:
            value = positional.pop(0)
        elif parameter.name in keywords:
            value = keywords.pop(parameter.name)
        elif parameter.default is not None and not arguments.spread and isinstance(parameter.default, ir.Literal):
            value = Const(parameter.default.value)
        else:
            value = hints.unknown_parameter(run, function.module, definition, parameter.name, body)
            if isinstance(value, Data):
                value.varies = frozenset().union(*(spread.varies for spread in arguments.spread))
                value.born = () if not run.calls and not value.is_tensor else value.born
        if isinstance(value, Data) and definition and not (value.is_tensor or value.is_module or value.forward):
            usage.learn_from_use(value, parameter.name, function.module, definition, freezing=False)
            if parameter.annotation is not None and value.role is Role.NONE:
                types = hints.annotated_types(run.project, function.module, definition, parameter.name)
                value.is_module |= len(types) == 1 and hints.is_model_type(types[0])
        frame.fields[parameter.name] = value


def construct(run: Run, cls: ClassInfo, arguments: Arguments) -> Value:
    instance = Instance(time=run.tick(), born=run.iterations, cls=cls, is_module=cls.is_module)
    initialiser = cls.method("__init__")
    if initialiser is None:
        _fill_record(run, instance, arguments)
        return instance
    function = attributes.bound(run, initialiser, instance)
    # Layers of layers are many, and their attributes can be looked up when they are needed.
    is_sublayer = cls.is_module and isinstance(run.frame.receiver, Instance) and run.frame.receiver.is_module
    is_wanted = not is_sublayer or any(is_of_interest(value) for value in arguments.values)
    if (
        isinstance(function, Func)
        and is_wanted
        and can_follow(run, function, not cls.is_module and _is_idle(run, function, arguments))
    ):
        instance.initialised = True
        invoke(run, function, arguments)
    else:
        run.escape(arguments.values)
    return instance


def _fill_record(run: Run, instance: Instance, arguments: Arguments) -> None:
    """A dataclass or a named tuple, or a class whose constructor is outside the project."""
    cls = instance.cls
    names = [name for ancestor in reversed(cls.lineage) for name in ancestor.definition.fields]
    given = {**dict(zip(names, arguments.positional, strict=False)), **arguments.keywords}
    for name, value in given.items():
        instance.fields[name] = value
        for option in options_of(value):
            if isinstance(option, Holder) and option.owner is None:
                option.owner, option.attribute = instance, name
    if any(base.endswith("NamedTuple") for base in cls.outside_bases) and set(names) == set(given):
        instance.fields.update({(ITEM, position): given[name] for position, name in enumerate(names)})
    if len(arguments.positional) > len(names):
        run.escape(arguments.positional)
    if method := cls.method("__post_init__"):
        calls.call(run, attributes.bound(run, method, instance), Arguments(arguments.call))


def foreign_receiver(run: Run, module: Module, method: Definition) -> Value | None:
    """The `self` or `cls` of a method that is analysed without a caller."""
    if method.parent is None or not method.parent.is_class or "staticmethod" in method.decorators:
        return None
    cls = run.project.class_info(module, method.parent)
    if "classmethod" in method.decorators:
        return ClassRef(cls)
    return Instance(time=-1, born=(), cls=cls, is_module=cls.is_module, is_foreign=True)
