"""Calls: evaluates the arguments and finds out who handles the callee."""

from __future__ import annotations

from torchmemlint.flow.interpreter import attributes, grad_modes, invoking
from torchmemlint.flow.interpreter.following import Following
from torchmemlint.flow.semantics import (
    backward,
    containers,
    evidence,
    guessing,
    kinds,
    library,
    library_models,
    methods,
    metrics,
    models,
    operations,
    pipelines,
    records,
    tensors,
    threads,
)
from torchmemlint.flow.semantics.unseen import call_unknown
from torchmemlint.flow.state.events import OutsideCall
from torchmemlint.flow.state.graph import Link
from torchmemlint.flow.state.places import LoopKind
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    ITEM,
    NONE,
    NOTHING,
    Arguments,
    Box,
    ClassRef,
    Const,
    Data,
    Device,
    Either,
    External,
    Func,
    Generator,
    GradMode,
    Holder,
    Instance,
    Partial,
    Plain,
    Role,
    Simple,
    Super,
    Value,
    contents,
    is_computed,
    is_exact,
    is_none,
    items_of,
    options_of,
    parts_of,
    varying,
)
from torchmemlint.syntax import ir
from torchmemlint.syntax.outline import last_name


def evaluate_call(run: Run, expr: ir.Call) -> Value:
    func = expr.func
    target = run.evaluate(func.value if type(func) is ir.Attribute else func)
    arguments = _evaluate_arguments(run, expr)
    if run.stack.try_depth:
        run.events.guarded_calls.append(run.place(expr))
    declared = run.options.declarations
    if declared.backward_calls or declared.detaching_calls:
        name = ir.dotted(func) or getattr(func, "name", "")
        if grad_modes.is_declared(run, declared.backward_calls, name):
            backward.backward(run, arguments.positional[:1], arguments)
            return NONE
        if grad_modes.is_declared(run, declared.detaching_calls, name):
            return Plain()
    if type(target) is not Either and not is_none(target):
        return (
            call_method(run, target, func.name, arguments)
            if type(func) is ir.Attribute
            else run.call(target, arguments)
        )
    results = [
        run.call_method(option, func.name, arguments) if type(func) is ir.Attribute else run.call(option, arguments)
        for option in options_of(target)
        if not is_none(option)
    ]
    return run.join(results) if results else call_unknown(run, arguments)


def _evaluate_arguments(run: Run, expr: ir.Call) -> Arguments:
    arguments = Arguments(expr)
    for argument in expr.arguments:
        value = run.evaluate(argument.value)
        arguments.sources.append((argument.value, value))
        if argument.keyword:
            arguments.keywords[argument.keyword] = value
        elif not argument.star:
            arguments.positional.append(value)
        elif type(value) is Generator:
            arguments.spread.append(containers.collect(run, value, argument.value))
        elif type(value) is not Box or not is_exact(value):
            arguments.spread.append(value)
        elif argument.star == "*":
            arguments.positional += items_of(value)
        else:
            arguments.keywords |= {str(key[1]): item for key, item in value.fields.items() if isinstance(key, tuple)}
    return arguments


def _recorded(run: Run, name: str, receiver: Value | None, arguments: Arguments, result: Value) -> Value:
    run.events.effects += name.startswith(operations.PROCESS_WIDE) or (
        type(receiver) is Data and receiver.role is Role.METRIC
    )
    if last_name(getattr(receiver, "origin", "") if name == "__call__" else name) in operations.LOSSES_OF_SCORES:
        guessing.learn_from_loss(run, arguments.get(0, "input"))
    if run.stack.iterations and type(receiver) is Data and run.heap.grad is False and not run.stack.models:
        guessing.learn_from_grad_mode(arguments, result)
    run.events.outside_calls.append(OutsideCall(run.place(arguments.call), name, receiver, arguments, result))
    return result


def call(run: Run, following: Following, callee: Value, arguments: Arguments) -> Value:
    if type(callee) is External:
        return _recorded(run, callee.name, None, arguments, library.call(run, callee.name, arguments))
    if type(callee) is Func:
        return invoking.invoke(run, following, callee, arguments)
    if type(callee) is Either:
        return run.join([run.call(option, arguments) for option in callee.options] or [NOTHING])
    if type(callee) is ClassRef:
        return invoking.construct(run, following, callee.cls, arguments)
    if type(callee) is Partial:
        positional, keywords = [*callee.positional, *arguments.positional], {**callee.keywords, **arguments.keywords}
        return run.call(
            callee.callee, Arguments(arguments.call, positional, keywords, arguments.spread, arguments.sources)
        )
    if type(callee) is GradMode and isinstance(wrapped := arguments.get(0), Func):
        return Func(wrapped.module, wrapped.source, wrapped.closure, wrapped.receiver, callee.enabled is False)
    if type(callee) is Instance and (method := callee.cls.method("__call__")):
        return run.call(kinds.bound(method, callee), arguments)
    if type(callee) is Plain:
        return Plain(varies=varying(arguments.values))
    if isinstance(callee, Holder):
        return _recorded(run, "__call__", callee, arguments, _call_object(run, callee, arguments))
    return call_unknown(run, arguments, callee, is_function=True)


def _call_object(run: Run, callee: Holder, arguments: Arguments) -> Value:
    if type(callee) is Data:
        owner = callee.owner
        if callee.role is Role.METRIC:
            return metrics.call_method(run, callee, "__call__", arguments)
        if callee.origin and pipelines.is_pipeline(callee):
            return Plain(varies=varying(arguments.values))
        if not operations.TOKENIZER_OPTIONS.isdisjoint(arguments.keywords) and not callee.origin:
            return call_unknown(run, arguments, callee, is_function=True)
        if callee.origin in operations.INFERERS and (
            output := library_models.run_model(run, arguments, (1, "network"), (0, "inputs"))
        ):
            return output
        if type(owner) is Data and callee.attribute and owner.forward:
            # A tensor's method that was looked up first and is called now.
            return methods.of_data(run, owner, callee.attribute, arguments)
        if not callee.is_module and type(arguments.call) is ir.Call:
            _learn_from_the_call(run, callee, arguments, ir.path_of(arguments.call.func))
    for iteration in run.stack.iterations:
        is_chosen = iteration.loop in callee.varies and callee.is_module and callee.owner is not None
        if (is_chosen and not iteration.loop.is_unwritten) or (
            iteration.element is not None and _is_among(callee, iteration.element)
        ):
            iteration.loop.kind = LoopKind.FIXED  # What it yields is called, so these are layers.
    is_layer = type(callee) is Data and bool(
        run.stack.models and callee.attribute and callee.owner and callee.owner.is_module
    )
    if not arguments.values and ir.called_name(getattr(arguments.call, "func", None)) == "getattr":
        return call_unknown(run, arguments, callee)  # A method that is picked by its name, and no layer.
    if _builds_a_layer(run, callee, arguments):
        return run.data(run.place(arguments.call), is_module=True)
    if callee.is_module or is_layer or kinds.is_functional(callee):
        _note_picked_layer(run, arguments.call.func if type(arguments.call) is ir.Call else None)
        return models.forward(run, callee, arguments)
    if methods.call_scaler(run, arguments):
        return run.unknown(arguments.call)
    if run.stack.iterations and callee in run.events.parameters.values():
        run.events.activity += 1  # A caller may show it to be a model, and a second pass shows what is carried.
    return call_unknown(run, arguments, callee, is_function=True)


def _learn_from_the_call(run: Run, callee: Data, arguments: Arguments, path: str) -> None:
    frame = run.stack.frame
    # What `torch.load` gave can be called only if a whole model was saved.
    was_saved = callee.role is Role.CHECKPOINT and callee.attribute is None
    scope = evidence.scope_of(run.index, frame.module, frame.function, path)
    evidence.learn_from_use(callee, path, frame.module, scope, was_saved)
    is_likely = was_saved or models.is_in_a_group_of_models(callee) or _is_a_part_run_in_a_loop(run, callee)
    callee.is_guessed = is_likely and not callee.is_module
    callee.is_module |= is_likely
    if not callee.is_module:
        guessing.learn_from_tokens(run, callee, arguments)


def _is_a_part_run_in_a_loop(run: Run, callee: Data) -> bool:
    """A model's method other than `forward`, such as `generate`, goes on calling what `forward` calls too."""
    owner = callee.owner
    if run.stack.models or type(owner) is not Instance or not (owner.is_module and callee.is_foreign):
        return False
    is_repeated = any(each.loop.is_long and not each.loop.runs_model for each in run.stack.iterations[-1:])
    return is_repeated and evidence.is_called_by_forward(owner.cls, callee.attribute or "")


def _builds_a_layer(run: Run, callee: Holder, arguments: Arguments) -> bool:
    """`norm_layer(width)` in a model's constructor. People annotate such a class as `nn.Module`."""
    function, owner = run.stack.frame.function, run.stack.frame.receiver
    if not (callee.is_module and callee.is_foreign and function is not None and function.name == "__init__"):
        return False
    if not getattr(owner, "is_module", False) or models.is_evaluating(callee):
        return False
    is_given_a_batch = any(loop.kind is LoopKind.LOADER for loop in varying(arguments.values))
    given = (data for value in arguments.values for data in contents(value))
    return not (is_given_a_batch or any(is_computed(data) or data.device is not Device.UNKNOWN for data in given))


def _note_picked_layer(run: Run, layer: ir.Expr | None) -> None:
    """In `blocks[i](x)` the loop over `i` is over layers."""
    key = run.events.last_value(layer.indices[0]) if type(layer) is ir.Subscript and layer.indices else None
    element = run.stack.iterations[-1].element if run.stack.iterations else None
    if key is not None and element is not None and (key is element or key in list(parts_of(element))[:1]):
        run.stack.iterations[-1].loop.kind = LoopKind.FIXED


def _is_among(callee: Value, element: Value) -> bool:
    parts = [*options_of(element), *(items_of(element) if isinstance(element, Holder) else ())]
    return callee in parts or any(callee in options_of(part) for part in parts)


def call_method(run: Run, receiver: Value, name: str, arguments: Arguments) -> Value:
    at = arguments.call
    entered = arguments.get(0) if name == "enter_context" else receiver if name == "__enter__" else None
    if entered is not None and any(type(option) is GradMode for option in options_of(entered)):
        run.heap.set_grad(entered.enabled if type(entered) is GradMode else None)
    if name == "forward":
        _note_picked_layer(run, arguments.receiver)
    if type(receiver) is Data and name not in receiver.fields:
        return _recorded(run, name, receiver, arguments, methods.of_data(run, receiver, name, arguments))
    if isinstance(receiver, Simple):
        return threads.of_a_table(run, receiver, name, arguments) or _of_plain(receiver, name, arguments)
    if type(receiver) is Box and name not in receiver.fields and not _is_an_item(receiver, name):
        as_a_record = records.call_method(run, receiver, name, arguments)
        return as_a_record or containers.call_method(run, receiver, name, arguments)
    if type(receiver) is Generator and receiver.send and name == "send":
        return receiver.send(arguments.get(0) or NONE, at)
    if isinstance(receiver, (ClassRef, Super, Instance)) and (result := _inherited(run, receiver, name, arguments)):
        return result
    return run.call(attributes.read(run, receiver, name, at), arguments)


def _is_an_item(box: Box, name: str) -> bool:
    return box.has_items_as_attributes and (ITEM, name) in box.fields


def _of_plain(receiver: Simple, name: str, arguments: Arguments) -> Value:
    text = receiver.value if type(receiver) is Const else None
    separators = [each.value for each in arguments.positional if type(each) is Const and isinstance(each.value, str)]
    if name == "split" and isinstance(text, str) and len(separators) == len(arguments.values) <= 1 and all(separators):
        return Plain(count=len(text.split(separators[0] if separators else None)))
    return Plain(is_text=name in ("format", "join"), varies=varying([receiver, *arguments.values]))


def _inherited(run: Run, receiver: ClassRef | Super | Instance, name: str, arguments: Arguments) -> Value | None:
    """None where the project's own classes have the method."""
    at = arguments.call
    if type(receiver) is ClassRef:
        if name == "apply" and kinds.is_autograd_function(receiver.cls):
            return tensors.derive(run, arguments.values, Link.SAVING, at)
        if kinds.is_model_class(receiver.cls) and not receiver.cls.has(name):
            return Instance(time=run.heap.tick(), born=run.stack.iterations, cls=receiver.cls, is_module=True)
        if name in pipelines.LOADING and pipelines.is_pipeline_class(receiver.cls) and not receiver.cls.has(name):
            return pipelines.with_parts(
                Instance(time=run.heap.tick(), born=run.stack.iterations, cls=receiver.cls), arguments
            )
        return None
    instance = receiver.receiver if type(receiver) is Super else receiver
    if type(receiver) is Super:
        if instance.cls.method(name, after=receiver.after):
            return None
        if name == "forward":
            return models.forward(run, run.data(run.place(at), is_module=True, owner=instance), arguments)
        if name == "__init__" and not instance.is_module:
            # A base class such as `OrderedDict` keeps what it is given.
            instance.fields.update({("*", position): each for position, each in enumerate(arguments.values)})
    elif name == "forward" and instance.is_module:
        return _recorded(run, "__call__", instance, arguments, models.forward(run, instance, arguments))
    elif attributes.is_provided(run, instance, name):
        return None
    return _recorded(run, name, instance, arguments, methods.of_base_class(run, instance, name, arguments))
