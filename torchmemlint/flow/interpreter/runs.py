"""One whole run: a root, then what a framework or an unseen caller would go on to do."""

from __future__ import annotations

from functools import partial

from torchmemlint.flow.interpreter import functions, loops
from torchmemlint.flow.interpreter.interpreter import Interpreter
from torchmemlint.flow.semantics import backward, evidence, items, keeping, kinds, models
from torchmemlint.flow.semantics.frameworks import framework_of
from torchmemlint.flow.semantics.reach import Reach
from torchmemlint.flow.state import graph
from torchmemlint.flow.state.budget import WORKING_CALL, Budget
from torchmemlint.flow.state.graph import Certainty, Link
from torchmemlint.flow.state.places import Loop, LoopKind
from torchmemlint.flow.state.run import Run, Start, Step
from torchmemlint.flow.state.values import (
    FALSE,
    ITEM,
    Arguments,
    Box,
    Const,
    Data,
    Device,
    Func,
    Holder,
    Instance,
    Size,
    Value,
    named_attribute,
    nodes_in,
    options_of,
)
from torchmemlint.model.options import AnalysisOptions
from torchmemlint.syntax import ir
from torchmemlint.syntax.outline import Definition, last_name

_FORWARD_METHODS = ("forward", "__call__")
_EPOCH_ENDS = {f"{stage}_step": f"{stage}_epoch_end" for stage in ("training", "validation", "test")}


def interpret(reach: Reach, options: AnalysisOptions, start: Start, budget: Budget) -> Run:
    """Raises UnanalysableSource if libcst cannot parse the root."""
    run = Interpreter(reach, options, start, budget)
    if start.root is None:
        run.execute(start.module.body(None))
    else:
        _run_function(run, start.root)
    for callback, step in list(run.callbacks):
        _run_step(run, callback, step, WORKING_CALL)
    _fire_remaining_hooks(run)
    run.events.finished = run.heap.tick()
    _run_other_users(run)
    for carry in run.events.carries:
        # Only the next pass shows that a model's second result is a tensor, by giving it back to the model.
        if carry.loop.trains and carry.node.link is carry.earlier.link is Link.PART:
            carry.node.cap = carry.earlier.cap
    graph.settle(run.heap.nodes)
    for carry in run.events.carries:
        # The last pass has no next one, through which its state would reach the outputs.
        carry.node.escapes |= carry.earlier.escapes
        carry.node.returned |= carry.earlier.returned
    return run


def _run_function(run: Run, root: Definition) -> None:
    module, step = run.start.module, run.start.step
    cls = run.start.cls or run.index.class_of(module, root)
    function = kinds.without_caller(module, root, cls)
    receiver = function.receiver
    if type(receiver) is Instance:
        receiver.initialised = root.name == "__init__"
        _adopt_grad_mode(run, receiver, root)
    if step is not None:
        if step.backpropagates_result and type(receiver) is Instance and receiver.is_module:
            receiver.fields[models.EVALUATING] = FALSE
        _run_step(run, function, step, None)
    elif type(receiver) is Instance and receiver.is_module and root.name in _FORWARD_METHODS:
        _run_forward(run, function, receiver)
    else:
        given, body = _parameters(run, function), module.function(root)
        rest: dict[str, Value] = {
            each.name: run.unknown(body, is_foreign=True) for each in body.parameters if each.star == "*"
        }
        run.events.parameters = given | rest
        if cls is not None and kinds.is_autograd_function(cls):
            run.stack.models = (Holder(time=-1, born=()),)
        run.events.result = functions.run_body(run, function, Arguments(body, keywords=given, spread=[*rest.values()]))
        _hand_back(run, run.events.result)


def _adopt_grad_mode(run: Run, receiver: Instance, root: Definition) -> None:
    """Another method, or the module, may have turned grad off for good with `torch.set_grad_enabled(False)`."""
    usages = [method.usage for _, method in receiver.cls.methods() if method is not root]
    for usage in (*usages, run.start.module.outline.usage):
        if usage.switched_off and "set_grad_enabled" in map(last_name, usage.switched_off & usage.commands):
            run.heap.set_grad(None)


def _parameters(run: Run, function: Func) -> dict[str, Value]:
    """Unknown arguments: without a caller, a default is only one of the possibilities."""
    definition = function.source if isinstance(function.source, Definition) else None
    body = functions.body_of(function)
    named = [parameter.name for parameter in body.parameters if not parameter.star][bool(function.receiver) :]
    return {name: evidence.unknown_parameter(run, function.module, definition, name, body) for name in named}


def _hand_back(run: Run, result: Value) -> None:
    for node in nodes_in([result]):
        node.returned = True


def _live(run: Run, data: Data, own: Certainty) -> None:
    data.made = run.place(data.made.node)
    data.node, data.forward = run.heap.recorded(Link.FORWARD, (), data.made, own), data.made


def _run_step(run: Run, function: Func, step: Step, share: float | None) -> None:
    lasting, outer_grad = _parameters(run, function), run.heap.grad
    loop = Loop(LoopKind.STEP, 0, inside_model=False, moves_batches=step.moves_batch)
    at = functions.body_of(function)
    outputs = run.box("list")
    for position, (name, given) in enumerate(lasting.items()):
        if type(given) is Data and step.model_argument in (position, name):
            given.is_module = True

    def one_batch(number: int) -> bool:
        run.heap.set_grad(step.grad and outer_grad)
        for position, value in enumerate(lasting.values()):
            if type(value) is Data and not value.is_module:
                value.varies = frozenset([loop])
                value.device = Device.ACCELERATOR if step.moves_batch and position == 0 else value.device
                if position in step.live_arguments:
                    _live(run, value, Certainty.SURE)
                elif position == step.outputs_argument:
                    _live(run, value, Certainty.SURE)  # With grad off, this records no graph.
                    value.size = Size.BATCH
        result = functions.run_body(run, function, Arguments(at, keywords=dict(lasting)), share)
        _keep_for_the_epoch(run, function, result, outputs)
        if step.backpropagates_result:
            losses = [_loss_in(run, option) for option in options_of(result)]
            backward.backward(run, [run.join(losses)] if losses else [], Arguments(at))
            loop.steps_optimizer = True
        elif not step.serves:
            _hand_back(run, result)
        return True

    if step.per_batch:
        loops.repeat(run, loop, one_batch)
    else:
        one_batch(0)
    run.heap.set_grad(outer_grad)


def _keep_for_the_epoch(run: Run, step: Func, result: Value, outputs: Box) -> None:
    """Lightning 1 keeps what each `test_step` returns for `test_epoch_end`, and so on. It detaches only the loss."""
    receiver, body = step.receiver, functions.body_of(step)
    name = getattr(step.source, "name", "")
    reader = _EPOCH_ENDS.get(name)
    if type(receiver) is not Instance or reader is None or not receiver.cls.method(reader):
        return
    if receiver.cls.method(f"{name}_end"):
        return  # What that method returns is kept instead.
    returns = [each for each in ir.statements_in(body.body) if isinstance(each, ir.Return) and each.value]
    for returned in options_of(result) if returns else ():
        if type(returned) is Box:
            rest = run.sequence([item for key, item in returned.fields.items() if key != (ITEM, "loss")])
        else:
            rest = run.sequence([] if name == "training_step" else [returned])  # In training, that is the loss.
        place = run.place(returns[-1])
        place.module, place.statement = step.module, returns[-1]
        place.function = step.source if isinstance(step.source, Definition) else None
        outputs.attribute = reader
        keeping.keep(run, outputs, rest, place, place.loops, None, returns[-1].value)


def _loss_in(run: Run, result: Value) -> Value:
    if type(result) is not Box:
        return result
    key = "loss" if result.kind == "dict" else 0
    return result.fields.get((ITEM, key)) or items.read_item(run, result, Const(key), run.stack.statement)


def _run_forward(run: Run, function: Func, model: Instance) -> None:
    def one_call(number: int) -> bool:
        given = _parameters(run, function)
        first = next(iter(given.values()), None)
        if type(first) is Data and not first.is_module:
            # Inside a network, a layer's input has a graph.
            _live(run, first, Certainty.LIKELY)
            first.size = Size.BATCH
        run.stack.models = (model,)
        run.events.activity += 1
        run.events.result = functions.run_body(run, function, Arguments(functions.body_of(function), keywords=given))
        run.stack.models = ()
        _hand_back(run, run.events.result)
        return True

    loops.repeat(run, Loop(LoopKind.CALLS, 0, inside_model=False, runs_model=True), one_call)


def _fire_remaining_hooks(run: Run) -> None:
    """A hook that is still registered will be called by code that is not in sight."""
    waiting = {hook.place.node: hook for hook in run.events.hooks}
    fired = {hook.place.node for hook in run.events.hooks if hook.fired or hook.removals}
    for hook in [hook for node, hook in waiting.items() if node not in fired]:
        is_for_one_step = hook.kind == "tensor" and type(hook.target) is Data and hook.target.forward
        if hook.place.module is run.index.checked and not is_for_one_step:
            loops.fire_unseen(run, hook)


def _attributes_that_keep(run: Run) -> list[tuple[Instance, str]]:
    events = run.events
    found = [
        named_attribute(store.container)
        for store in events.stores
        if (store.loops or store.place.hook)
        and any(kept.data.forward or (kept.tap and kept.tap.from_call and kept.data.is_tensor) for kept in store.kept)
    ]
    found += [
        (carry.holder, str(carry.key)) if type(carry.holder) is Instance else named_attribute(carry.holder)
        for carry in events.carries
        if not carry.through_unknown
    ]
    found += [
        (write.holder, write.target.name)
        for write in events.attribute_writes
        if write.tap and write.place.hook and type(write.holder) is Instance
    ]
    return [each for each in dict.fromkeys(found) if each is not None]


def _run_other_users(run: Run) -> None:
    """Runs the methods that use what was stored on an object, since they may clear it or backpropagate it."""
    known = dict(run.events.visited)
    for instance, name in _attributes_that_keep(run):
        # A script's own statements call all that will ever be called, unless a framework has the object.
        if run.start.root is None and not framework_of(instance.cls):
            continue
        for method in instance.cls.users(name):
            if method.definition not in run.events.visited and method.definition.name != "__init__":
                # Each starts from the state that the root left, whatever the others do to it.
                run.heap.fork([partial(_run_and_forget, run, kinds.bound(method, instance)), lambda: True])
    run.events.visited = known


def _run_and_forget(run: Run, function: Func) -> bool:
    if functions.can_parse(function):
        arguments = Arguments(run.stack.statement, keywords=_parameters(run, function))
        _hand_back(run, functions.run_body(run, function, arguments, WORKING_CALL))
    return False
