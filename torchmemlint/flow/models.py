"""Models: forward and backward passes, hooks, and the methods that every model has."""

from __future__ import annotations

from dataclasses import replace

from torchmemlint.flow import attributes, calls, containers, entries, functions, graph, operations, tensors
from torchmemlint.flow.events import Backward, Forward, Hook
from torchmemlint.flow.graph import Certainty, Link, Node
from torchmemlint.flow.places import Place
from torchmemlint.flow.run import Run
from torchmemlint.flow.values import (
    FALSE,
    NONE,
    PLAIN,
    TRUE,
    Arguments,
    Box,
    Const,
    Data,
    Either,
    Frame,
    Func,
    Holder,
    Instance,
    Role,
    Size,
    Value,
    contents,
    nodes_in,
    options_of,
    truth,
    varying,
)
from torchmemlint.syntax import ir

EVALUATING = "<evaluating>"
_DEEPEST_MODEL = 3


def is_evaluating(model: Holder) -> bool | None:
    flags = (holder.fields[EVALUATING] for holder in model.lineage() if EVALUATING in holder.fields)
    return truth(next(flags, PLAIN))


def note_work(run: Run, trains: bool, is_sure: bool = True) -> None:
    run.activity += 1
    if run.work_limit == entries.TRIAL_EFFORT and not run.is_exhausted:
        run.work_limit = entries.FULL_EFFORT
    for iteration in run.iterations:
        iteration.loop.runs_model = True
        iteration.loop.surely_runs_model |= is_sure
        iteration.loop.trains |= trains
    if not run.models:
        for iteration in run.iterations[:-1]:
            iteration.loop.has_inner_work = True


def forward(run: Run, model: Holder, arguments: Arguments, is_direct: bool = True) -> Value:
    if isinstance(model, Data) and model.role in (Role.FUNCTIONAL, Role.CRITERION):
        return tensors.derive(
            run,
            arguments.values,
            Link.SAVING,
            arguments.call,
            model.size if model.role is Role.CRITERION else None,
            True,
        )
    place = run.place(arguments.call)
    is_outermost = not run.models
    tensors.note_use_as_tensor(arguments.values)
    frozen = any(holder.frozen for outer in (*run.models, model) for holder in outer.lineage())
    hooked: list[Node] = []
    known_nodes = len(run.nodes)
    if is_outermost:
        note_work(run, trains=False, is_sure=is_direct)
        for iteration in set(list(model.lineage())[-1].born) & set(run.iterations):
            iteration.loop.builds_model = True
        for loop in varying(arguments.values):
            loop.feeds_model = True
    method = model.cls.method("forward") if isinstance(model, Instance) and is_direct else None
    result = None
    run.models = (*run.models, model)
    # The outermost model shows the shape of the result. Inner ones in other files are for those files' checks.
    is_wanted = method is not None and (
        is_outermost
        or (
            method[0] is run.project.checked
            and isinstance(model, Instance)
            and (model.cls.keeps_state or run.root is None)
        )
    )
    if method and isinstance(model, Instance) and len(run.models) <= _DEEPEST_MODEL and is_wanted:
        function = attributes.bound(run, method, model)
        if isinstance(function, Func) and functions.can_follow(run, function):
            result = functions.invoke(run, function, arguments)
    run.models = run.models[:-1]
    if is_outermost and is_direct:
        hooked = _fire_forward_hooks(run, model, place, Certainty.NONE if frozen else Certainty.SURE)
    if result is not None:
        result = _as_output(run, result, place, hooked, is_outermost)
    else:
        result = _opaque_output(run, model, arguments, place, hooked, frozen, is_direct)
    if is_outermost and not frozen:
        nodes = [node for node in nodes_in([result]) if node.from_call]
        nodes = nodes or [node for node in run.nodes[known_nodes:] if node.link is Link.FORWARD and node.own]
        run.events.forwards.append(
            Forward(place, model, arguments.values, nodes, run.grad, is_evaluating(model) is True, is_direct)
        )
    return result


def _opaque_output(
    run: Run, model: Holder, arguments: Arguments, place: Place, hooked: list[Node], frozen: bool, is_direct: bool
) -> Data:
    role = model.role if isinstance(model, Data) else Role.NONE
    own = Certainty.NONE if frozen else Certainty.SURE if model.is_module else Certainty.LIKELY
    link = Link.FORWARD
    if not is_direct:
        link, own = Link.UNKNOWN, min(own, Certainty.MAYBE)
    later = run.place(arguments.call)
    return run.data(
        later,
        node=run.recorded(link, [*nodes_in(arguments.values), *hooked], later, own),
        is_tensor=role is Role.LAYER,
        role=Role.RECURRENT if role is Role.RECURRENT else Role.NONE,
        size=Size.BATCH if is_direct else Size.UNKNOWN,
        forward=place,
        varies=varying(arguments.values),
    )


def _as_output(run: Run, value: Value, place: Place, hooked: list[Node], is_outermost: bool, depth: int = 3) -> Value:
    """Marks what a followed `forward` returned as the model's output."""
    if isinstance(value, Data) and not value.is_module:
        if value.forward is None and not (value.node and value.node.from_call):
            return value
        later = run.place(place.node)
        node = run.node(Link.OUTPUT, [value.node, *hooked], later) if value.node else None
        size = Size.BATCH if value.size is Size.UNKNOWN or (value.size is Size.SMALL and value.node) else value.size
        return replace(
            value,
            node=node,
            forward=place,
            size=size,
            fields={},
            made=later,
            shares=value.shares if value.sliced else None,
        )
    if isinstance(value, Either):
        return run.join(
            [_as_output(run, option, place, hooked, is_outermost, depth) for option in value.options] or [value]
        )
    if depth and isinstance(value, (Box, Instance)) and value.time > place.time and not value.is_module:
        value.fields = {
            key: _as_output(run, item, place, hooked, is_outermost, depth - 1) for key, item in value.fields.items()
        }
    return value


def _top(holder: Holder) -> Holder:
    """The outermost model that something is part of."""
    return next((found for found in reversed(list(holder.lineage())) if found.is_module), holder)


def _fire_forward_hooks(run: Run, model: Holder, place: Place, own: Certainty) -> list[Node]:
    nodes = []
    for hook in _active_hooks(run, ("forward", "pre-forward")):
        top = _top(hook.target)
        if top is _top(model) or (not top.is_module) or (top.is_foreign and model.is_foreign):
            nodes += fire(run, hook, place, own)
    return nodes


def _active_hooks(run: Run, kinds: tuple[str, ...]) -> list[Hook]:
    if run.hook is not None:
        return []
    latest = {hook.place.node: hook for hook in run.events.hooks if hook.kind in kinds}
    return [hook for hook in latest.values() if not any(_is_final(hook, removal) for removal in hook.removals)]


def _is_final(hook: Hook, removal: Place) -> bool:
    return len(removal.guards) <= len(hook.place.guards)


def fire(run: Run, hook: Hook, forward_place: Place, own: Certainty) -> list[Node]:
    """Calls a hook as torch would. Returns the nodes of the activations that it was given."""
    hook.fired = True
    place = run.place(hook.place.node)
    place.module = hook.place.module

    def tensor(role: Role) -> Data:
        node = run.recorded(Link.FORWARD, [], place, own) if role is Role.NONE else None
        return run.data(place, node=node, is_tensor=True, role=role, size=Size.BATCH, forward=forward_place)

    role = Role.NONE if hook.kind.endswith("forward") else Role.GRADIENT
    first, second = tensor(role), tensor(role)
    given: list[Value] = [first]
    if hook.kind != "tensor":
        given = [hook.target, containers.sequence(run, [first])]
    if hook.kind in ("forward", "backward"):
        given.append(second if hook.kind == "forward" else containers.sequence(run, [second]))
    outer, run.hook = run.hook, hook
    calls.call(run, hook.callback, Arguments(forward_place.node, given))
    run.hook = outer
    return nodes_in([first, second])


def register_hook(run: Run, target: Holder, kind: str, arguments: Arguments) -> Value:
    place = run.place(arguments.call)
    hook = Hook(place, kind, target, arguments.get(0, "hook") or NONE)
    run.events.hooks.append(hook)
    run.activity += 1
    return run.data(place, hook=hook)


def remove_hook(run: Run, hook: Hook, at: ir.Node) -> None:
    place = run.place(at)
    for other in run.events.hooks:
        if other is hook or (hook.handle_is_stored and other.place.node is hook.place.node):
            other.removals.append(place)


def backward(run: Run, roots: list[Value], arguments: Arguments, accumulates: bool = True) -> None:
    place = run.place(arguments.call)
    for root in roots:
        for option in options_of(root):
            if isinstance(option, Data) and accumulates and len(roots) == 1:
                option.is_tensor, option.may_be_other = True, False
                option.size = (
                    option.size if arguments.positional and root is not arguments.positional[0] else Size.SCALAR
                )
    is_method = (
        accumulates
        and bool(roots)
        and not any(root in options_of(arguments.get(0) or NONE) or isinstance(arguments.get(0), Box) for root in roots)
    )
    retain = truth(arguments.get(1 if is_method else -1, "retain_graph") or FALSE)
    create = truth(arguments.keywords.get("create_graph", FALSE))
    event = Backward(
        place,
        nodes_in(roots),
        retains=bool(retain or (create and "retain_graph" not in arguments.keywords)),
        retain_argument=arguments.written("retain_graph", 1) if retain and not create else None,
        create_argument=arguments.written("create_graph") if create else None,
        accumulates=accumulates,
    )
    run.events.backwards.append(event)
    graph.backpropagate(event.roots, event)
    note_work(run, trains=accumulates)
    for hook in _active_hooks(run, ("backward", "tensor")):
        if hook.kind == "backward" or not hook.fired or _lasts(hook):
            fire(run, hook, place, Certainty.NONE)
    if accumulates and run.iterations:
        _note_bound_checkpoints(run, place)


def _lasts(hook: Hook) -> bool:
    return isinstance(hook.target, Data) and hook.target.forward is None


def _note_bound_checkpoints(run: Run, place: Place) -> None:
    for load in run.events.loads:
        if load.training is not None or load.place.iterations == run.iterations:
            continue
        frames: list[Frame] = [run.frame, *run.frames, *run.globals.values()]
        holders: list[Holder] = [*frames, *(frame.receiver for frame in frames if isinstance(frame.receiver, Instance))]
        for holder in holders:
            for name, value in holder.fields.items():
                if isinstance(name, str) and any(
                    option is load.checkpoint or option in load.restored for option in options_of(value)
                ):
                    load.bound_as, load.training = load.bound_as or name, place


def call_method(run: Run, model: Holder, name: str, arguments: Arguments) -> Value | None:
    """One of `nn.Module`'s own methods, on something that is or turns out to be a model. None for any other."""
    at = arguments.call
    if name in operations.MODULE_EVIDENCE and not (
        name in ("train", "eval") and not model.is_module and arguments.values
    ):
        model.is_module = True
    if not model.is_module:
        return None
    if name == "forward":
        return forward(run, model, arguments)
    if name in ("train", "eval"):
        training = FALSE if name == "eval" else arguments.get(0, "mode") or TRUE
        decided = truth(training)
        run.write(model, EVALUATING, PLAIN if decided is None else Const(not decided))
        if decided is False:
            run.events.evaluations.append((run.place(at), model))
    elif name in ("requires_grad_", "freeze", "unfreeze"):
        model.frozen = name == "freeze" or (
            name != "unfreeze" and truth(arguments.get(0, "requires_grad") or TRUE) is not True
        )
    elif name.removeprefix("named_") in ("parameters", "modules", "children"):
        role = Role.PARAMETERS if name.endswith("parameters") else Role.LAYERS
        return run.data(run.place(at), role=role, owner=model, attribute=name)
    elif name == "get_submodule":
        return run.data(run.place(at), is_module=True, owner=model)
    elif name == "register_buffer":
        key, value = arguments.get(0, "name"), arguments.get(1, "tensor")
        if isinstance(key, Const) and isinstance(value, Data):
            value.owner, value.attribute = model, str(key.value)
            run.write(model, key.value, value)
    elif name in ("state_dict", "buffers", "named_buffers"):
        return run.data(run.place(at))
    elif name not in operations.MODULE_HOUSEKEEPING:
        return None
    return model


def restore(run: Run, arguments: Arguments) -> None:
    """`load_state_dict` shows that what `torch.load` gave is a checkpoint, not a data set."""
    sources = {holder for value in arguments.values for data in contents(value) for holder in data.lineage()}
    made_from = (
        set(graph.ancestors(nodes_in(arguments.values), since=run.events.loads[0].place.time))
        if run.events.loads
        else set()
    )
    for load in run.events.loads:
        # With assign=True the model takes the tensors over, so there is no second copy.
        if (load.checkpoint in sources or load.checkpoint.node in made_from) and "assign" not in arguments.keywords:
            load.restored += arguments.positional[:1]
