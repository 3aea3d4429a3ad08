"""Registering, firing and removing hooks."""

from __future__ import annotations

from torchmemlint.flow.semantics import operations
from torchmemlint.flow.state.graph import Certainty, Link, Node
from torchmemlint.flow.state.places import Hook, Place
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    FALSE,
    NONE,
    Arguments,
    Data,
    Func,
    Holder,
    Role,
    Size,
    Value,
    lineage_of,
    nodes_in,
    truth,
)
from torchmemlint.syntax import ir
from torchmemlint.syntax.outline import Definition, last_name


def register(run: Run, target: Holder, kind: str, arguments: Arguments) -> Value:
    place = run.place(arguments.call)
    takes_keywords = bool(truth(arguments.keywords.get("with_kwargs", FALSE)))
    hook = Hook(place, kind, target, arguments.get(0, "hook") or NONE, takes_keywords)
    run.events.hooks.append(hook)
    run.events.activity += 1
    return run.data(place, hook=hook)


def remove(run: Run, hook: Hook, at: ir.Node) -> None:
    place = run.place(at)
    run.events.activity += 1
    for other in run.events.hooks:
        is_beside = hook.handle_home is not None and other.handle_home is hook.handle_home
        if other is hook or (is_beside and other.place.node is hook.place.node):
            other.removals.append(place)


def fire_forward(run: Run, model: Holder, place: Place, own: Certainty) -> list[Node]:
    nodes = []
    for hook in _active(run, ("forward", "pre-forward")):
        top = _top(hook.target)
        if top is _top(model) or top is None or (top.is_foreign and model.is_foreign):
            nodes += fire(run, hook, place, own)
    return nodes


def fire_backward(run: Run, place: Place) -> None:
    for hook in _active(run, ("backward", "tensor")):
        is_lasting = isinstance(hook.target, Data) and hook.target.forward is None
        if hook.kind == "backward" or not hook.fired or is_lasting:
            fire(run, hook, place, Certainty.NONE)


def fire(run: Run, hook: Hook, forward_place: Place, own: Certainty) -> list[Node]:
    """Calls a hook as torch would. Returns the nodes of the activations that it was given."""
    hook.fired = True
    place = run.place(hook.place.node)
    place.module = hook.place.module

    def tensor(role: Role) -> Data:
        node = run.heap.recorded(Link.FORWARD, [], place, own) if role is Role.NONE else None
        return run.data(place, node=node, is_tensor=True, role=role, size=Size.BATCH, forward=forward_place)

    role = Role.NONE if hook.kind.endswith("forward") else Role.GRADIENT
    first, second = tensor(role), tensor(role)
    given: list[Value] = [first] if hook.kind == "tensor" else [hook.target, run.sequence([first])]
    if ir.called_name(hook.place.node) == "register_post_accumulate_grad_hook":
        given = [hook.target]
    if hook.takes_keywords:
        given.append(run.box("dict", is_open=True))
    if hook.kind in ("forward", "backward"):
        given.append(second if hook.kind == "forward" else run.sequence([second]))
    outer, run.stack.hook = run.stack.hook, hook
    grad = run.heap.grad
    if role is Role.GRADIENT and not any(each.create_argument for each in run.events.backwards[-1:]):
        run.heap.set_grad(False)  # As it is during any backward pass that creates no graph.
    run.call(hook.callback, Arguments(forward_place.node, given))
    run.heap.set_grad(grad)
    run.stack.hook = outer
    return nodes_in([first, second])


def registering_others(run: Run) -> list[Hook]:
    """The forward hooks in place whose functions register hooks themselves."""
    return [
        hook
        for hook in _active(run, ("forward", "pre-forward"))
        if isinstance(hook.callback, Func) and isinstance(function := hook.callback.source, Definition)
        if any(last_name(path) in operations.HOOK_KINDS for path in function.usage.calls)
    ]


def _top(part: Value) -> Holder | None:
    """The outermost model that something is part of."""
    return next((found for found in reversed(lineage_of(part)) if found.is_module), None)


def _active(run: Run, kinds: tuple[str, ...]) -> list[Hook]:
    if run.stack.hook is not None:
        return []
    latest = {hook.place.node: hook for hook in run.events.hooks if hook.kind in kinds}
    return [
        hook
        for hook in latest.values()
        if not any(len(removal.guards) <= len(hook.place.guards) for removal in hook.removals)
    ]
