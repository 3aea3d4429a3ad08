"""Calls: evaluates the arguments and finds out who handles the callee."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from torchmemlint.flow import (
    attributes,
    containers,
    expressions,
    functions,
    library,
    models,
    operations,
    tensors,
    usage,
)
from torchmemlint.flow.events import GradientReset
from torchmemlint.flow.frameworks import BACKWARD_METHODS, DETACHING_CALLS
from torchmemlint.flow.graph import Certainty, Link
from torchmemlint.flow.places import LoopKind
from torchmemlint.flow.run import Run
from torchmemlint.flow.values import (
    NONE,
    NOTHING,
    Arguments,
    Box,
    ClassRef,
    Const,
    Data,
    Either,
    External,
    Func,
    GradMode,
    Holder,
    Instance,
    Partial,
    Plain,
    Role,
    Super,
    Value,
    contents,
    items_of,
    nodes_in,
    options_of,
    truth,
    varying,
)
from torchmemlint.syntax import ir

_LOGGING = frozenset(
    {"info", "debug", "warning", "error", "write", "format", "set_postfix", "set_description", "print"}
)
_PASSING_THROUGH = frozenset({"prepare", "setup", "prepare_model", "unwrap_model", "setup_module", "setup_dataloaders"})


def evaluate_call(run: Run, expr: ir.Call) -> Value:
    func = expr.func
    target = expressions.evaluate(run, func.value if isinstance(func, ir.Attribute) else func)
    arguments = _evaluate_arguments(run, expr)
    if run.try_depth:
        run.events.guarded_calls.append(run.place(expr))
    declared = run.options.declarations
    if declared.backward_calls or declared.detaching_calls:
        name = ir.dotted(func) or getattr(func, "name", "")
        if is_declared(run, declared.backward_calls, name):
            models.backward(run, arguments.positional[:1], arguments)
            return NONE
        if is_declared(run, declared.detaching_calls, name):
            return Plain()
    if not isinstance(target, (Either, Const)):
        return (
            call_method(run, target, func.name, arguments)
            if isinstance(func, ir.Attribute)
            else call(run, target, arguments)
        )
    options = [option for option in options_of(target) if not (isinstance(option, Const) and option.value is None)]
    if isinstance(func, ir.Attribute):
        return _each(run, [partial(call_method, run, option, func.name, arguments) for option in options], arguments)
    return _each(run, [partial(call, run, option, arguments) for option in options], arguments)


def _each(run: Run, alternatives: list[Callable[[], Value]], arguments: Arguments) -> Value:
    if not alternatives:
        return call_unknown(run, arguments)
    return run.join([alternative() for alternative in alternatives])


def is_declared(run: Run, declared: tuple[str, ...], written: str) -> bool:
    if not declared or not written:
        return False
    first, dot, rest = written.partition(".")
    imported = run.frame.module.outline.imports.get(first)
    full = f"{imported.module}{'.' + imported.member if imported.member else ''}{dot}{rest}" if imported else written
    return any(name == entry or name.endswith(f".{entry}") for entry in declared for name in (written, full))


def _evaluate_arguments(run: Run, expr: ir.Call) -> Arguments:
    arguments = Arguments(expr)
    for argument in expr.arguments:
        value = expressions.evaluate(run, argument.value)
        arguments.sources.append((argument.value, value))
        if not argument.star:
            if argument.keyword:
                arguments.keywords[argument.keyword] = value
            else:
                arguments.positional.append(value)
        elif not isinstance(value, Box) or not containers.is_exact(value):
            arguments.spread.append(value)
        elif argument.star == "*":
            arguments.positional += items_of(value)
        else:
            arguments.keywords.update(
                {str(key[1]): item for key, item in value.fields.items() if isinstance(key, tuple)}
            )
    return arguments


def call(run: Run, callee: Value, arguments: Arguments) -> Value:
    if len(options_of(callee)) != 1:
        return run.join([call(run, option, arguments) for option in options_of(callee)] or [NOTHING])
    if isinstance(callee, Func):
        return functions.invoke(run, callee, arguments)
    if isinstance(callee, External):
        return library.call(run, callee.name, arguments)
    if isinstance(callee, ClassRef):
        return functions.construct(run, callee.cls, arguments)
    if isinstance(callee, Partial):
        positional, keywords = [*callee.positional, *arguments.positional], {**callee.keywords, **arguments.keywords}
        return call(
            run, callee.callee, Arguments(arguments.call, positional, keywords, arguments.spread, arguments.sources)
        )
    if isinstance(callee, GradMode) and isinstance(wrapped := arguments.get(0), Func):
        return Func(wrapped.module, wrapped.source, wrapped.closure, wrapped.receiver, callee.enabled is False)
    if isinstance(callee, Instance) and (method := callee.cls.method("__call__")):
        return call(run, attributes.bound(run, method, callee), arguments)
    if isinstance(callee, Data) and isinstance(owner := callee.owner, Data) and callee.attribute and owner.forward:
        # A tensor's method that was looked up first and is called now.
        return _method_of_data(run, owner, callee.attribute, arguments)
    if isinstance(callee, Data) and not callee.is_module and isinstance(arguments.call, ir.Call):
        name = ir.dotted(arguments.call.func)
        if name:
            usage.learn_from_use(callee, name, run.frame.module, run.frame.function, freezing=False)
    for iteration in run.iterations:
        is_chosen = (
            iteration.loop in callee.varies
            and isinstance(callee, Holder)
            and callee.is_module
            and callee.owner is not None
        )
        if is_chosen or (iteration.element is not None and _is_among(callee, iteration.element)):
            iteration.loop.kind = LoopKind.FIXED  # What it yields is called, so these are layers.
    if isinstance(callee, Holder) and callee.is_module:
        return models.forward(run, callee, arguments)
    if (
        isinstance(callee, Data)
        and run.models
        and callee.owner is not None
        and callee.owner.is_module
        and callee.attribute
    ):
        return models.forward(run, callee, arguments)
    return call_unknown(run, arguments, callee, is_function=True)


def _is_among(callee: Value, element: Value) -> bool:
    parts = [*options_of(element), *(items_of(element) if isinstance(element, Holder) else ())]
    return callee in parts or any(callee in options_of(part) for part in parts)


def call_unknown(run: Run, arguments: Arguments, receiver: Value | None = None, is_function: bool = False) -> Data:
    """Unseen code may keep or backpropagate its arguments, and what it returns may or may not have a graph."""
    # A layer, a criterion or a library's function is called for its result.
    is_for_effect = ir.is_discarded(arguments.call, run.statement)
    run.escape(arguments.values, is_likely_pure=(is_function or bool(run.models)) and not is_for_effect)
    if isinstance(receiver, Data) and receiver.node is not None:
        receiver.node.exposed = True
    place = run.place(arguments.call)
    parents = nodes_in([*arguments.values, *([receiver] if isinstance(receiver, Data) and receiver.forward else [])])
    varies = varying([*arguments.values, receiver or NONE])
    return run.data(place, node=run.recorded(Link.UNKNOWN, parents, place, Certainty.MAYBE), varies=varies)


def call_method(run: Run, receiver: Value, name: str, arguments: Arguments) -> Value:
    at = arguments.call
    entered = arguments.get(0) if name == "enter_context" else receiver if name == "__enter__" else None
    if entered is not None and any(isinstance(option, GradMode) for option in options_of(entered)):
        run.set_grad(entered.enabled if isinstance(entered, GradMode) else None)
    if isinstance(receiver, (Const, Plain)):
        return Plain(is_text=name in ("format", "join"), varies=varying([receiver, *arguments.values]))
    if isinstance(receiver, Box) and name not in receiver.fields:
        return containers.call_method(run, receiver, name, arguments)
    if isinstance(receiver, ClassRef) and name == "apply" and receiver.cls.is_autograd_function:
        return tensors.derive(run, arguments.values, Link.SAVING, at)
    if isinstance(receiver, ClassRef) and receiver.cls.is_module and not receiver.cls.method(name):
        return Instance(time=run.tick(), born=run.iterations, cls=receiver.cls, is_module=True)
    if isinstance(receiver, Super) and not receiver.receiver.cls.method(name, after=receiver.after):
        if name == "forward":
            return models.forward(run, run.data(run.place(at), is_module=True, owner=receiver.receiver), arguments)
        return _inherited_method(run, receiver.receiver, name, arguments)
    if isinstance(receiver, Instance):
        cls = receiver.cls
        if name == "forward" and receiver.is_module:
            return models.forward(run, receiver, arguments)
        is_own = (
            name in receiver.fields or cls.method(name) or cls.assignments(name, True) or cls.assignments(name, False)
        )
        if not is_own:
            return _inherited_method(run, receiver, name, arguments)
    elif isinstance(receiver, Data) and name not in receiver.fields:
        return _method_of_data(run, receiver, name, arguments)
    return call(run, attributes.read(run, receiver, name, at), arguments)


def _inherited_method(run: Run, receiver: Instance, name: str, arguments: Arguments) -> Value:
    result = _well_known_method(run, receiver, name, arguments)
    if result is not None:
        return result
    run.met_abstract_method |= receiver is run.frame.receiver and receiver.is_foreign
    if name in containers.METHODS and not receiver.is_module:
        return containers.call_method(run, receiver, name, arguments)
    if (
        receiver.is_module
        and run.models
        and any(data.is_tensor or data.forward for value in arguments.values for data in contents(value))
    ):
        return models.forward(run, run.data(run.place(arguments.call), owner=receiver), arguments, is_direct=False)
    return call_unknown(run, arguments)


def _well_known_method(run: Run, receiver: Holder, name: str, arguments: Arguments) -> Value | None:
    """Methods that mean the same on any object: those of models, optimizers, engines and loggers."""
    first = arguments.get(0, "loss")
    if name in BACKWARD_METHODS:
        is_own = (
            isinstance(receiver, Data)
            and not receiver.is_module
            and (
                first is None
                or receiver.is_tensor
                or receiver.forward
                or (bool(receiver.born) and receiver.born == run.iterations)
            )
        )
        models.backward(run, [receiver] if is_own else [first] if first else [], arguments)
        return NONE
    if name == "zero_grad":
        flag = arguments.get(0, "set_to_none")
        to_none = None if flag is None and not arguments.spread else flag is None or truth(flag) is not False
        run.events.gradient_resets.append(GradientReset(run.place(arguments.call), receiver, to_none))
        return NONE
    if name in operations.HOOK_KINDS:
        return models.register_hook(run, receiver, operations.HOOK_KINDS[name], arguments)
    if name == "load_state_dict":
        models.restore(run, arguments)
        return NONE
    if (name in DETACHING_CALLS and arguments.values) or name in _LOGGING:
        return Plain()
    if name == "step" and _is_optimizer(run, receiver, first):
        run.events.optimizer_steps.append((run.place(arguments.call), first if isinstance(first, Data) else receiver))
        if run.iterations:
            run.iterations[-1].loop.steps_optimizer = True
        return call(run, first, Arguments(arguments.call)) if isinstance(first, Func) else NONE
    return (
        None
        if isinstance(receiver, Data) and (receiver.is_tensor or receiver.forward)
        else models.call_method(run, receiver, name, arguments)
    )


def _is_optimizer(run: Run, receiver: Holder, argument: Value | None) -> bool:
    zeroed = [reset.target for reset in run.events.gradient_resets[-8:]]
    if any(
        isinstance(value, Data) and (value.role is Role.OPTIMIZER or value in zeroed) for value in (receiver, argument)
    ):
        return True
    if argument is not None or not run.events.backwards:
        return False
    backward = run.events.backwards[-1].place
    # Once an inner loop has stepped the optimizer, what steps after that loop is a scheduler.
    if any(iteration.loop.steps_optimizer for iteration in backward.iterations[len(run.iterations) :]):
        return False
    return backward.iterations[:1] == run.iterations[:1]


def _method_of_data(run: Run, data: Data, name: str, arguments: Arguments) -> Value:
    if data.hook is not None and name == "remove":
        models.remove_hook(run, data.hook, arguments.call)
        return NONE
    result = _well_known_method(run, data, name, arguments)
    if result is not None:
        return result
    if run.sought is not None and name == run.sought[1].name and not data.is_tensor:
        module, method = run.sought
        run.guessed = True
        return functions.invoke(
            run, Func(module, method, receiver=functions.foreign_receiver(run, module, method)), arguments
        )
    if data.is_module and name not in containers.ADDING and name not in containers.READING:
        if name == "generate":
            models.note_work(run, trains=False)
        if not arguments.values or name in ("generate", "save_pretrained", "save", "load"):
            return run.unknown(arguments.call) if not arguments.values else run.data(run.place(arguments.call))
        if ir.is_discarded(arguments.call, run.statement):
            # A model that is given a loss and gives nothing back learns from it.
            losses = (item for value in arguments.values for item in contents(value) if item.forward)
            for node in nodes_in(losses):
                node.returned = True
        return models.forward(run, data, arguments, is_direct=False)
    data.is_tensor |= name in operations.ONLY_ON_TENSORS
    if not data.is_tensor and not data.is_module:
        if name in containers.METHODS and len(arguments.positional) <= 1 + (
            name in ("insert", "get", "pop", "setdefault")
        ):
            return containers.call_method(run, data, name, arguments)
        if name == "scale" and len(arguments.values) == 1:
            return tensors.derive(run, arguments.values, Link.LIGHT, arguments.call)
        if name in _PASSING_THROUGH and arguments.positional:
            return (
                arguments.positional[0]
                if len(arguments.positional) == 1
                else containers.sequence(run, arguments.positional)
            )
    is_computed = data.is_tensor or data.forward is not None
    takes_tensors = name in operations.SUMS or name in ("max", "min", "to", "view", "log", "sort", "split")
    if is_computed or not (
        takes_tensors
        and any(
            item.forward or (item.node and item.node.proof) for value in arguments.values for item in contents(value)
        )
    ):
        result = tensors.apply(run, name, data, arguments)
    if result is not None:
        return result
    if data.role is Role.RECURRENT or (data.is_tensor and data.forward):
        return tensors.derive(run, [data, *arguments.values], Link.SAVING, arguments.call)
    if name in ("log_prob", "rsample", "entropy") and data.forward:
        return tensors.derive(run, [data, *arguments.values], Link.SAVING, arguments.call, is_tensor=True)
    if name == "sample" and data.forward:
        return tensors.integer(run, [data], arguments.call)
    if run.models and data.owner is not None and data.owner.is_module and arguments.values:
        return models.forward(run, data, arguments, is_direct=False)
    return call_unknown(run, arguments, data)
