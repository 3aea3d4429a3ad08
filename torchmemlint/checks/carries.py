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
    Instance,
    lineage_of,
)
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
    return any(reset.within(carry.loop) for reset in resets) or _is_handed_to_a_reset(run, carry)


def _is_handed_to_a_reset(run: Run, carry: Carry) -> bool:
    """The layer has a `reset` that assigns it, and the loop gives the model to a library's `reset_net`."""
    layer = carry.holder
    if not isinstance(layer, Instance) or not layer.cls.writers(str(carry.key), in_setup=False)[1:]:
        return False
    calls = (call for call in run.events.outside_calls if "reset" in call.name and call.place.within(carry.loop))
    return any(call.arguments.get(0) in lineage_of(layer) for call in calls)


def _is_dropped_from_outside(run: Run, attribute: str) -> bool:
    """`for layer in self.modules(): layer.cache = None`."""
    users = run.index.attribute_users(attribute, run.index.checked)
    return any(last_name(path) == attribute for module, scope in users for path in module.outline.usage_of(scope).drops)


def attribute_of(carry: Carry) -> str | None:
    return carry.key if isinstance(carry.holder, Instance) and isinstance(carry.key, str) else None
