"""Groups the variables that carry a graph from one iteration to the next."""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.checks.candidates import (
    by_route,
    frames_of,
)
from torchmemlint.flow.state.events import (
    Carry,
)
from torchmemlint.flow.state.places import LoopKind
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    ITEM,
    Data,
    Frame,
    Instance,
    lineage_of,
)
from torchmemlint.syntax import ir
from torchmemlint.syntax.outline import last_name


def carry_groups(run: Run, through_model: bool) -> Iterator[list[Carry]]:
    """Of the variables on one cycle, only the first is given."""
    covered: set[object] = set()
    certain = (
        carry for carry in run.events.carries if not carry.through_unknown and carry.through_model == through_model
    )
    for group in by_route(run, certain, lambda carry: carry.place):
        keys: set[object] = {(carry.node, carry.loop) for carry in group} | {
            (carry.place.statement, carry.place.route[:-1], carry.loop) for carry in group
        }
        if through_model:
            keys |= {(carry.place.function, carry.loop) for carry in group}
        if not keys & covered:
            yield group
        covered |= keys


def is_reset(run: Run, carry: Carry) -> bool:
    """Whether the chain is cut now and then while its loop runs."""
    key = None if isinstance(carry.key, tuple) and carry.key[0] != ITEM else carry.key
    resets = [
        *run.events.resets.get((carry.holder, key), []),
        *(release for holder in carry.holder.lineage() for release in holder.releases),
    ]
    if carry.loop.kind is LoopKind.CALLS:
        owner, name = (
            (carry.holder, carry.key)
            if isinstance(carry.holder, Instance)
            else (carry.holder.owner, carry.holder.attribute)
        )
        writers = (
            owner.cls.writers(name, in_setup=False) if isinstance(owner, Instance) and isinstance(name, str) else []
        )
        under_way = {frame.function for frame in frames_of(carry.place)}
        is_written = any(method not in under_way for _, method in writers)
        return bool(resets) or is_written or (isinstance(name, str) and _is_dropped_from_outside(run, name))
    return any(reset.within(carry.loop) for reset in resets) or _may_be_reset_out_of_sight(run, carry)


def is_begun_by_an_inner_loop(carry: Carry) -> bool:
    """`if t == 0: joined = out` beside it, so it does not outlast the loop over `t`."""
    inner = carry.place.loops[-1]
    if inner is carry.loop or inner.start is None or inner.start.function is not carry.place.function:
        return False
    counters = list(ir.walk([inner.start.node]))
    branches = (each for each in ir.statements_in([inner.start.statement]) if isinstance(each, ir.If))
    for branch in (each for each in branches if carry.place.statement in each.orelse):
        test = branch.test
        is_first = isinstance(test, ir.Compare) and test.operator == "Equal" and getattr(test.right, "value", 1) == 0
        if is_first and any(ir.is_same(getattr(test, "left", None), counter) for counter in counters):
            starts = (each for each in branch.body if isinstance(each, ir.Assign))
            return any(
                ir.is_same(it.targets[0], carry.target) and not ir.contains(it.value, carry.target) for it in starts
            )
    return False


def _may_be_reset_out_of_sight(run: Run, carry: Carry) -> bool:
    """The loop walks the model's layers to reset them, itself, with `apply` or through a library's `reset_net`."""
    layer = carry.holder
    if not isinstance(layer, Instance) or not layer.is_module:
        return False
    resetting = {method.name for _, method in layer.cls.writers(str(carry.key), in_setup=False)} - {"forward"}
    models = lineage_of(layer)
    others = (
        each for each in run.events.attribute_writes if each.holder is not layer and each.target.name == carry.key
    )
    if any(isinstance(write.holder, Data) and write.place.within(carry.loop) for write in others):
        return True
    return any(
        call.name in resetting
        or (call.name == "apply" and call.receiver in models)
        or (resetting and "reset" in call.name and call.arguments.get(0) in models)
        for call in run.events.outside_calls
        if call.place.within(carry.loop)
    )


def _is_dropped_from_outside(run: Run, attribute: str) -> bool:
    """`for layer in self.modules(): layer.cache = None`."""
    users = run.index.attribute_users(attribute, run.index.checked)
    return any(last_name(path) == attribute for module, scope in users for path in module.outline.usage_of(scope).drops)


def attribute_of(carry: Carry) -> str | None:
    is_set_from_outside = isinstance(carry.holder, Frame) and not isinstance(carry.target, ir.Name)
    return (
        carry.key
        if (is_set_from_outside or isinstance(carry.holder, Instance)) and isinstance(carry.key, str)
        else None
    )
