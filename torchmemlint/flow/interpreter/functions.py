"""Following a call into a function of the project, with the caller's facts."""

from __future__ import annotations

from functools import partial

from torchmemlint.flow.interpreter import grad_modes, names, unfollowed
from torchmemlint.flow.interpreter.following import Following, has_results, is_work
from torchmemlint.flow.semantics import evidence, items, waiting
from torchmemlint.flow.semantics.frameworks import framework_of
from torchmemlint.flow.semantics.unseen import call_unknown
from torchmemlint.flow.state.budget import SETUP_CALL, USUAL
from torchmemlint.flow.state.heap import Junction
from torchmemlint.flow.state.places import Invocation, Loop, LoopKind
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    ITEM,
    NONE,
    NOTHING,
    Arguments,
    Box,
    Const,
    Data,
    Frame,
    Func,
    Generator,
    GradMode,
    Holder,
    Instance,
    Partial,
    Plain,
    Role,
    Simple,
    Value,
    contents,
    is_computed,
    varying,
)
from torchmemlint.index.symbols import Defined, Outside
from torchmemlint.model.options import UnanalysableSource
from torchmemlint.syntax import ir
from torchmemlint.syntax.outline import Definition

_DEEPEST_NEST = 3
"""Of the containers that a recursive function is seen to take apart."""


def follow(run: Run, following: Following, function: Func, arguments: Arguments) -> Value | None:
    """None if the call was not followed."""
    source = function.source
    known = following.quiet.get((arguments.call, source))
    if known is not None and not any(map(has_results, arguments.values)) and not following.kept_for(run, function):
        return (
            known
            if isinstance(known, Simple)
            else run.unknown(arguments.call, varies=known.varies | varying(arguments.values))
        )
    is_idle = following.is_idle(run, function, arguments)
    share = following.share(run, function, arguments, is_idle)
    if not share or not _is_covered(run, function, arguments, share) or not can_parse(function):
        unfollowed.assume_its_effects(run, function, arguments)
        return None
    if _recurses_in_vain(run, function, arguments):
        return NOTHING
    if isinstance(source, Definition) and source.usage.is_generator:
        return _generator(run, function, source, arguments, share)
    if isinstance(source, Definition) and _recurses_over_batches(source):
        return _as_a_loop(run, function, arguments, share)
    if isinstance(source, Definition) and following.is_main(run, function):
        run.events.completed.add(source)
        run.stack.own_calls = 1
        result = run_body(run, function, arguments, share)
        run.stack.own_calls = 0
        return result
    before = run.events.count(), run.heap.grad, len(run.budget.unfollowed)
    result = run_body(run, function, arguments, share)
    if before == (run.events.count(), run.heap.grad, len(run.budget.unfollowed)) and isinstance(source, Definition):
        following.learn(run, source, arguments, result, is_idle)
    return result


def _recurses_in_vain(run: Run, function: Func, arguments: Arguments) -> bool:
    """Recursion is followed for as long as it takes a known container apart, down to the tensors in it."""
    source = function.source
    if source not in run.events.visited and isinstance(source, Definition):
        return False
    outer = [call for call in run.stack.calls if call.callee is source]
    depth = len(outer) + (run.start.root is source and not run.events.finished)
    if depth == 0 or depth > _DEEPEST_NEST:
        return depth > 0
    if any(type(value) is Box for value in arguments.positional):
        return depth == _DEEPEST_NEST
    is_from_a_container = any(type(value) is Box for call in outer[-1:] for _, value in call.arguments)
    return not (is_from_a_container and any(map(has_results, arguments.values)))


def _recurses_over_batches(function: Definition) -> bool:
    """It takes the next item and calls itself, unlike one that walks a tree or tries again."""
    calls = function.usage.calls - function.usage.loop_calls
    return "next" in calls and not calls.isdisjoint([function.name, f"{function.receiver}.{function.name}"])


def _as_a_loop(run: Run, function: Func, arguments: Arguments, share: float) -> Value:
    results: list[Value] = []

    def one_level(element: Value) -> bool:
        results.append(run_body(run, function, arguments, share))
        return True

    run.iterate(Plain(is_range=True), arguments.call, one_level)
    return run.join(results)


def _is_covered(run: Run, function: Func, arguments: Arguments, share: float) -> bool:
    """By the budget. Beyond a first look, the root's own work always is, so a long script is seen to its end."""
    budget, source = run.budget, function.source
    size = source.usage.size if isinstance(source, Definition) else 1
    if budget.covers(share, size) or run.start.seeks(source):
        return True
    if share != SETUP_CALL and is_work(run, arguments):
        if budget.share >= USUAL and len(run.stack.calls) == run.stack.own_calls:
            return True
        takes_results = not run.stack.models and any(map(has_results, arguments.values))
        has_passes = bool(run.events.forwards or run.events.backwards)
        while takes_results and has_passes and budget.borrow():
            if budget.covers(share, size):
                return True
        budget.missed_work.append(run.place(arguments.call))
        budget.lost_results |= takes_results
    budget.unfollowed.append(run.place(arguments.call))
    return False


def can_parse(function: Func) -> bool:
    try:
        body_of(function)
    except UnanalysableSource:
        return False
    return True


def body_of(function: Func) -> ir.Function:
    return function.module.function(function.source) if isinstance(function.source, Definition) else function.source


def _generator(run: Run, function: Func, source: Definition, arguments: Arguments, share: float) -> Value:
    if any(decorator.endswith("contextmanager") for decorator in source.decorators):
        frame = _new_frame(run, function)
        run_body(run, function, arguments, share, frame)
        if grad_modes.turns_grad_off(source):
            return GradMode(False)
        # All of its body has run before the `with` block does, so only a function or a listed record can be handed on.
        yielded = (value for value, _ in frame.yields)
        records = [each for each in yielded if isinstance(each, (Func, Partial)) or getattr(each, "listed_in", None)]
        return records[0] if records else run.unknown(arguments.call)
    send = partial(_send, run, function, arguments, share, _new_frame(run, function))
    return Generator(partial(_produce, run, function, arguments, share), send=send)


def _send(
    run: Run, generator: Func, arguments: Arguments, share: float, frame: Frame, sent: Value, at: ir.Node
) -> Value:
    if not frame.yields:
        # It was started where it was made, with `next`.
        loops, run.stack.iterations = run.stack.iterations, frame.born
        run_body(run, generator, arguments, share, frame)
        run.stack.iterations = loops
    waiter = waiting.waiter_in(frame, frame.yields[-1][1], run.heap.grad) if frame.yields else None
    if waiter is None:
        return call_unknown(run, Arguments(at, [sent]))
    known, frame.sent = len(frame.yields), sent
    waiting.resume(run, waiter, at)
    results, frame.yields[known:] = [value for value, _ in frame.yields[known:]], []
    return run.join(results) if results else run.unknown(at)


def _produce(run: Run, generator: Func, arguments: Arguments, share: float, at: ir.Node, loop: Loop | None) -> Value:
    """The loop that consumes a generator is as long as the one that yields, and does what that does."""
    if not _is_covered(run, generator, arguments, share):
        return call_unknown(run, arguments)
    frame, depth = _new_frame(run, generator), len(run.stack.iterations)
    had_inner_work = loop is not None and loop.has_inner_work
    run_body(run, generator, arguments, share, frame)
    if loop is not None and frame.yields_without_grad and run.heap.grad and not body_of(generator).decorators:
        loop.suspends_grad = True
    inner = [iteration.loop for _, iterations in frame.yields for iteration in iterations[depth:]]
    long = [each for each in inner if each.is_long]
    if loop is not None and loop.kind is LoopKind.UNKNOWN and frame.yields and not frame.delegates:
        loop.kind, loop.count = (
            (long[-1].kind, long[-1].count if len(set(long)) == 1 else None) if long else (LoopKind.FIXED, None)
        )
        loop.feeds_model |= any(each.feeds_model for each in long)
        loop.has_inner_work = had_inner_work or (bool(long) and long[-1].has_inner_work)
    box = run.box(
        "list", is_open=True, fields={("*", position): value for position, (value, _) in enumerate(frame.yields)}
    )
    return items.any_element(run, box, at, loop)


def _new_frame(run: Run, function: Func) -> Frame:
    closure, source = function.closure, function.source
    return Frame(
        time=run.heap.tick(),
        born=run.stack.iterations,
        module=function.module,
        function=source if isinstance(source, Definition) else closure.function if closure else None,
        enclosing=closure,
        receiver=function.receiver or (closure.receiver if closure else None),
    )


def run_body(
    run: Run, function: Func, arguments: Arguments, share: float | None = None, frame: Frame | None = None
) -> Value:
    """Without a share of the budget it is the run's root, and no call leads to it."""
    definition = function.source if isinstance(function.source, Definition) else None
    body, stack, events = body_of(function), run.stack, run.events
    frame = frame or _new_frame(run, function)
    invocation = Invocation(run.place(arguments.call), definition, arguments.sources)
    saved, missed = (stack.frame, stack.calls, stack.junctions, stack.guards), len(run.budget.missed_work)
    stack.frames.append(stack.frame)
    stack.frame = frame
    stack.calls = stack.calls if share is None else (*stack.calls, invocation)
    if definition is not None:
        events.visited.setdefault(definition, set()).add(arguments.call)
        if run.heap.grad:
            events.called_with_grad.add(definition)
    limits = run.budget.begin_call(share or 1, run.start.seeks(definition))
    has_room = share != SETUP_CALL
    _bind(run, function, body, arguments)
    falls_through = _execute_in_mode(run, function, body)
    run.budget.end_call(*limits, run.start.seeks(definition))
    stack.frames.pop()
    stack.frame, stack.calls, stack.junctions, stack.guards = saved
    invocation.ended = run.heap.tick()
    if definition is not None and len(run.budget.missed_work) == missed and not events.finished and has_room:
        events.completed.add(definition)
    if frame.yields:
        return run.sequence([value for value, _ in frame.yields], "list")
    if not frame.results and all(isinstance(statement, ir.Jump) for statement in body.body):
        # An abstract method: whatever overrides it is unseen.
        events.met_abstract_method = True
        return call_unknown(run, arguments, function.receiver)
    results = [*frame.results, NONE] if falls_through else frame.results
    return run.join(results) if results else NOTHING


def _execute_in_mode(run: Run, function: Func, body: ir.Function) -> bool:
    heap, outer_grad = run.heap, run.heap.grad
    is_off = function.without_grad or _is_wrapped_by_framework(function)
    mode = GradMode(False) if is_off else grad_modes.of_decorators(run, function.module, body)
    if mode is not None:
        heap.set_grad(mode.enabled)
    mark, outer_trail = heap.begin_trail()
    returning = Junction(mark, heap.fork_depth)
    run.stack.junctions = {"return": returning}
    falls_through = run.execute(body.body)
    heap.meet(returning, falls_through)
    heap.end_trail(outer_trail)
    if mode is not None:
        heap.set_grad(outer_grad)
    return falls_through


def _is_wrapped_by_framework(function: Func) -> bool:
    """A metric's `update` runs without grad however it is called."""
    receiver, source = function.receiver, function.source
    if type(receiver) is not Instance or not isinstance(source, Definition) or source.name != "update":
        return False
    framework = framework_of(receiver.cls)
    return framework is not None and "update" in framework.steps


def _bind(run: Run, function: Func, body: ir.Function, arguments: Arguments) -> None:
    positional = [function.receiver, *arguments.positional] if function.receiver else list(arguments.positional)
    keywords = dict(arguments.keywords)
    definition = function.source if isinstance(function.source, Definition) else None
    for parameter in body.parameters:
        value: Value
        if parameter.star == "*":
            value, positional = _with_spread(run, run.sequence(positional), arguments), []
        elif parameter.star:
            value = _with_spread(
                run, run.box("dict", fields={(ITEM, key): each for key, each in keywords.items()}), arguments
            )
        elif positional and not parameter.keyword_only:
            value = positional.pop(0)
        elif parameter.name in keywords:
            value = keywords.pop(parameter.name)
        else:
            value = _not_given(run, function, parameter, arguments)
        if (
            type(value) is Data
            and definition
            and not (value.is_module or is_computed(value))
            and value.role is Role.NONE
        ):
            value.is_module = evidence.is_model_parameter(run.index, function.module, definition, parameter.name)
        run.stack.frame.fields[parameter.name] = value


def _with_spread(run: Run, box: Box, arguments: Arguments) -> Box:
    for index, spread in enumerate(arguments.spread):
        box.is_open = True
        items.copy_items(run, box, spread, index)
    return box


def _not_given(run: Run, function: Func, parameter: ir.Parameter, arguments: Arguments) -> Value:
    if type(parameter.default) is ir.Literal and not arguments.spread:
        # Under `@gin.configurable` or `@click.command`, a call with no arguments gets them from elsewhere.
        is_configured = bool(body_of(function).decorators) and not arguments.values and not function.receiver
        return Const(parameter.default.value, is_setting=is_configured)
    definition = function.source if isinstance(function.source, Definition) else None
    if definition and parameter.default and not arguments.spread and (name := ir.dotted(parameter.default)):
        default = run.index.symbols.resolve(function.module, name, definition.parent)
        if isinstance(default, Defined) or (isinstance(default, Outside) and default.name == "torch.is_tensor"):
            return names.value_of(run, default, parameter.default)
    value = evidence.unknown_parameter(run, function.module, definition, parameter.name, body_of(function))
    if isinstance(parameter.default, ir.Display | ir.DictDisplay) and isinstance(value, Holder):
        if not parameter.default.items and not arguments.spread:
            value = run.box("dict" if type(parameter.default) is ir.DictDisplay else "list", is_open=True)
        value.time, value.born = -1, ()  # One default list serves every call.
        return run.heap.globals_of(function.module).fields.setdefault(parameter.default, value)
    if type(value) is Data:
        value.varies = varying(arguments.spread)
        value.born = () if not run.stack.calls and not value.is_tensor else value.born
    if any(data.forward for spread in arguments.spread for data in contents(spread)):
        # It may be any of the items that could not be told apart.
        spread = [data for each in arguments.spread for data in contents(each)]
        return call_unknown(run, Arguments(arguments.call, list(spread)))
    return value
