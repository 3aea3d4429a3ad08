"""Which models a change of `requires_grad` freezes: all of one, a part of it, or each of a group."""

from __future__ import annotations

from functools import lru_cache

from torchmemlint.flow.state.graph import Certainty, Link
from torchmemlint.flow.state.places import GuardKind, Loop
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import LOOSE, Data, Holder, Role
from torchmemlint.syntax import ir

_TRUE_OF_ALL = ("requires_grad", "hasattr", "is_floating_point", "Parameter", "Conv2d")
"""A test with one of these words lets all of the weights through, or nearly all."""


def ensemble_of(run: Run, model: Holder) -> Data | None:
    """In `for model in models:` over something unknown, that."""
    groups = (iteration.loop.over for iteration in run.stack.iterations if iteration.element is model)
    return next((group for group in groups if isinstance(group, Data)), None)


def group_of(run: Run, model: Holder) -> Data | None:
    """The unknown list or dict for each of whose items the model stands, as `nets[name]` does in a loop."""
    group = model.owner or ensemble_of(run, model)
    if not isinstance(group, Data) or group.is_module:
        return None
    is_any_item = model.owner is None or group.fields.get((LOOSE, None)) is model
    return group if is_any_item else None


def freeze(run: Run, model: Holder, frozen: bool, loops: int = 1) -> None:
    """What so many `loops` do to each layer, with no test in them, they do to the model."""
    model.frozen = frozen
    if frozen and (group := group_of(run, model)) is not None:
        group.frozen = True
    if type(model) is Data and model.origin == "layers" and model.owner is not None:
        if _is_for_some_only(run, loops):
            _change_a_part(model.owner, frozen)
        else:
            model.owner.frozen = frozen


def set_requires_grad(run: Run, data: Data, enabled: bool | None, at: ir.Node) -> None:
    if data.role is Role.PARAMETER and data.owner is not None:
        if _is_for_some_only(run):
            _change_a_part(data.owner, not enabled)
        else:
            freeze(run, data.owner, not enabled, loops=2)
    elif enabled and not (data.node and data.node.from_call):
        data.node, data.is_tensor = run.heap.node(Link.SOURCE, (), run.place(at), own=Certainty.SURE), True


def _change_a_part(model: Holder, frozen: bool) -> None:
    model.is_partly_frozen |= frozen or model.frozen
    model.frozen &= frozen


def _is_for_some_only(run: Run, loops: int = 1) -> bool:
    """Whether a test picks the iterations that get here, as when only some of a model's parameters are frozen."""
    depth = max(len(run.stack.iterations) + 1 - loops, min(len(run.stack.iterations), 1))
    if any(guard.loop_depth >= depth > 0 and guard.kind is not GuardKind.HANDLER for guard in run.stack.guards):
        return True
    return any(_picks_elements(run, each.loop) for each in run.stack.iterations[-loops:])


def _picks_elements(run: Run, loop: Loop) -> bool:
    header, calls = loop.start and loop.start.statement, run.stack.calls[loop.call_depth :]
    here = calls[0].caller.statement if calls else run.stack.statement
    return isinstance(header, ir.For) and _comes_after_a_test(header, here)


@lru_cache(maxsize=1024)
def _comes_after_a_test(loop: ir.For, statement: ir.Node) -> bool:
    """It is in an arm of `if "backbone" in name:`, or such a test may skip it with `continue`."""
    variables = {node.id for node in ir.walk(loop.target) if type(node) is ir.Name}
    for branch in (each for each in ir.statements_in(loop.body) if type(each) is ir.If):
        words = {getattr(node, "id", getattr(node, "name", "")) for node in ir.walk(branch.test)}
        asks_for_none = type(branch.test) is ir.Compare and branch.test.operator in ("Is", "IsNot")
        if asks_for_none or words.isdisjoint(variables) or not words.isdisjoint(_TRUE_OF_ALL):
            continue
        skips = any(getattr(arm[-1], "kind", "") == "continue" for arm in (branch.body, branch.orelse) if arm)
        if ir.is_inside(statement, branch) or (skips and branch.end <= statement.start):
            return True
    return False
