"""One whole run: a root, then what a framework or an unseen caller would go on to do."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import partial

from torchmemlint.flow import attributes, containers, entries, functions, graph, hints, loops, models, statements
from torchmemlint.flow.classes import ClassInfo
from torchmemlint.flow.events import Hook
from torchmemlint.flow.frameworks import Step
from torchmemlint.flow.graph import Certainty, Link
from torchmemlint.flow.places import Loop, LoopKind
from torchmemlint.flow.reach import Reach, class_of
from torchmemlint.flow.run import Run
from torchmemlint.flow.summaries import Summaries
from torchmemlint.flow.values import (
    ITEM,
    Arguments,
    Box,
    Const,
    Data,
    Func,
    Holder,
    Instance,
    Size,
    Value,
    nodes_in,
    options_of,
)
from torchmemlint.model.options import AnalysisOptions
from torchmemlint.syntax import ir
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition

_BACKWARD = re.compile(r"backward\(")
_STEP = re.compile(r"\.step\(")


@dataclass(frozen=True)
class Start:
    module: Module
    root: Definition | None
    """None for the module's own statements."""
    effort: int = entries.FULL_EFFORT
    cls: ClassInfo | None = None
    """The class of `self`, where it is not the one that defines the root."""
    sought: tuple[Module, Definition] | None = None
    only_if_guessed: bool = False
    """The run counts only if it reaches what is sought by its name alone."""


def interpret(reach: Reach, options: AnalysisOptions, start: Start) -> Run:
    module, root = start.module, start.root
    run = Run(reach.project, options, module, root, Summaries(reach), start.effort)
    run.sought = start.sought
    if root is None:
        for extent in module.outline.statements:
            statements.execute(run, module.statements(*extent))
    else:
        _run_function(run, module, root, start.cls)
    # A trial that gave out before its first pass has left calls unfollowed, so it starts again.
    if run.work_limit == entries.TRIAL_EFFORT and (run.events.forwards or run.events.backwards):
        return interpret(reach, options, replace(start, effort=entries.FULL_EFFORT))
    for callback, step in list(run.callbacks):
        _run_step(run, callback, step, is_root=False)
    _fire_remaining_hooks(run)
    run.finished = run.tick()
    _run_other_users(run)
    graph.settle(run.nodes)
    for carry in run.events.carries:
        # The last pass has no next one, through which its state would reach the outputs.
        carry.node.escapes |= carry.earlier.escapes
        carry.node.returned |= carry.earlier.returned
    return run


def _run_function(run: Run, module: Module, root: Definition, subclass: ClassInfo | None) -> None:
    receiver = functions.foreign_receiver(run, module, root)
    if subclass is not None and isinstance(receiver, Instance):
        receiver.cls, receiver.is_module = subclass, subclass.is_module
    function = Func(module, root, receiver=receiver)
    body = module.function(root)
    run.step = entries.step_of(run.project, module, root, run.options.declarations)
    if run.step is not None:
        _run_step(run, function, run.step, is_root=True)
    elif isinstance(receiver, Instance) and receiver.is_module and root.name in entries.FORWARD_METHODS:
        _run_forward(run, function, receiver, body)
    elif body.parameters and _STEP.search(module.code_of(root)) and _backpropagates_once(module, body.body):
        _run_step(run, function, Step(grad=True, backpropagates_result=False), is_root=True)
    else:
        if isinstance(receiver, Instance) and root.name == "__init__":
            receiver.initialised = True
        given = _parameters(run, function)
        run.parameters = given
        cls = class_of(run.project, module, root)
        if cls is not None and cls.is_autograd_function:
            run.models = (Holder(time=-1, born=()),)
        run.result = functions.run_body(run, function, Arguments(body, keywords=given), is_root=True)
        _hand_back(run, run.result)


def _parameters(run: Run, function: Func) -> dict[str, Value]:
    """Unknown arguments: without a caller, a default is only one of the possibilities."""
    source = function.source
    definition = source if isinstance(source, Definition) else None
    body = function.module.function(source) if isinstance(source, Definition) else source
    named = [parameter for parameter in body.parameters if not parameter.star][bool(function.receiver) :]
    return {
        parameter.name: hints.unknown_parameter(run, function.module, definition, parameter.name, body)
        for parameter in named
    }


def _hand_back(run: Run, result: Value) -> None:
    produced = loops.any_element(run, result, run.statement) if isinstance(result, Box) and result.is_open else result
    for node in nodes_in([result, produced]):
        node.returned = True


def _backpropagates_once(module: Module, block: list[ir.Stmt]) -> bool:
    """Whether there is a backward pass outside every loop, which makes the function a training step."""
    for statement in block:
        if isinstance(statement, (ir.If, ir.With, ir.Try)):
            if _backpropagates_once(module, [*statement.body, *getattr(statement, "orelse", [])]):
                return True
        elif isinstance(statement, (ir.Evaluate, ir.Assign)) and _BACKWARD.search(module.code_of(statement)):
            return True
    return False


def _live(run: Run, data: Data, own: Certainty) -> None:
    data.made = run.place(data.made.node)
    data.node, data.forward = run.recorded(Link.FORWARD, (), data.made, own), data.made


def _run_step(run: Run, function: Func, step: Step, is_root: bool) -> None:
    lasting = _parameters(run, function)
    loop = Loop(LoopKind.STEP, 0, inside_model=False)
    at = next((value.made.node for value in lasting.values() if isinstance(value, Data)), run.statement)

    def one_batch(number: int) -> bool:
        run.set_grad(step.grad)
        for position, value in enumerate(lasting.values()):
            if isinstance(value, Data) and not value.is_module:
                value.varies = frozenset([loop])
                if position in step.live_arguments:
                    _live(run, value, Certainty.SURE)
        run.entered = not is_root
        result = functions.run_body(run, function, Arguments(at, keywords=dict(lasting)), is_root)
        if step.backpropagates_result:
            losses = [_loss_in(run, option) for option in options_of(result)]
            models.backward(run, [run.join(losses)] if losses else [], Arguments(at))
            loop.steps_optimizer = True
        else:
            _hand_back(run, result)
        return True

    if step.per_batch:
        loops.repeat(run, loop, one_batch)
    else:
        one_batch(0)
    run.set_grad(True)


def _loss_in(run: Run, result: Value) -> Value:
    if not isinstance(result, Box):
        return result
    key = "loss" if result.kind == "dict" else 0
    return result.fields.get((ITEM, key)) or containers.read_item(run, result, Const(key), run.statement)


def _run_forward(run: Run, function: Func, model: Instance, body: ir.Function) -> None:
    loop = Loop(LoopKind.CALLS, 0, inside_model=False, runs_model=True)

    def one_call(number: int) -> bool:
        given = _parameters(run, function)
        first = next(iter(given.values()), None)
        if isinstance(first, Data) and not first.is_module:
            # Inside a network, a layer's input has a graph.
            _live(run, first, Certainty.LIKELY)
            first.size = Size.BATCH
        run.models, run.entered = (model,), False
        run.activity += 1
        run.result = functions.run_body(run, function, Arguments(body, keywords=given), is_root=True)
        run.models = ()
        _hand_back(run, run.result)
        return True

    loops.repeat(run, loop, one_call)


def _fire_remaining_hooks(run: Run) -> None:
    """A hook that is still registered will be called by code that is not in sight."""
    waiting = {hook.place.node: hook for hook in run.events.hooks}
    fired = {hook.place.node for hook in run.events.hooks if hook.fired or hook.removals}
    for hook in [hook for node, hook in waiting.items() if node not in fired]:
        if hook.place.module is not run.project.checked:
            continue
        if hook.kind == "tensor" and isinstance(hook.target, Data) and hook.target.forward:
            continue

        def one_call(number: int, hook: Hook = hook) -> bool:
            run.activity += 1
            models.fire(run, hook, hook.place, Certainty.LIKELY)
            return True

        loops.repeat(run, Loop(LoopKind.CALLS, 0, inside_model=False, runs_model=True), one_call)


def named_attribute(holder: Holder) -> tuple[Instance, str] | None:
    """The object and the attribute through which a container is reached."""
    for found in holder.lineage():
        if found.attribute and isinstance(found.owner, Instance):
            return found.owner, found.attribute
    return None


def _run_other_users(run: Run) -> None:
    """Runs the methods that use what was stored on an object, since they may clear it or backpropagate it."""
    events = run.events
    attributes_used = [
        named_attribute(store.container)
        for store in events.stores
        if store.loops
        and any(kept.data.forward or (kept.tap and kept.tap.from_call and kept.data.is_tensor) for kept in store.kept)
    ]
    attributes_used += [
        (carry.holder, str(carry.key)) if isinstance(carry.holder, Instance) else named_attribute(carry.holder)
        for carry in events.carries
        if not carry.through_unknown
    ]
    attributes_used += [
        (write.holder, write.target.name)
        for write in events.attribute_writes
        if write.tap and write.place.hook and isinstance(write.holder, Instance)
    ]
    known = dict(run.visited)
    for used in dict.fromkeys(attributes_used):
        if used is None or (run.root is None and not used[0].cls.framework):
            continue
        instance, name = used
        mention = re.compile(rf"\.{name}\b")
        users = [
            found for found in instance.cls.methods() if found[1] not in run.visited and found[1].name != "__init__"
        ]
        users = [(module, method) for module, method in users if mention.search(module.code, method.body, method.end)]
        for module, method in users[:6]:
            function = attributes.bound(run, (module, method), instance)
            if isinstance(function, Func) and functions.can_follow(run, function):
                # Each starts from the state that the root left, whatever the others do to it.
                run.fork([partial(_run_and_forget, run, function), lambda: True])
    run.visited = known


def _run_and_forget(run: Run, function: Func) -> bool:
    arguments = Arguments(run.statement, keywords=_parameters(run, function))
    _hand_back(run, functions.run_body(run, function, arguments))
    return False
