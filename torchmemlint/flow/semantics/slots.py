"""Writing a variable, an attribute or an item, and noticing when its graph includes its own past."""

from __future__ import annotations

from collections.abc import Hashable

from msgspec.structs import replace

from torchmemlint.flow.state.events import Carry, Concatenation, Replacement
from torchmemlint.flow.state.graph import Link, Node
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    ITEM,
    Box,
    Const,
    Data,
    Frame,
    Holder,
    Instance,
    Plain,
    Role,
    Simple,
    Value,
    nodes_in,
    options_of,
)
from torchmemlint.syntax import ir

STORAGE = "<storage>"
"""The key under which a tensor's in-place updates are followed."""


def write_slot(
    run: Run, holder: Holder, key: Hashable, value: Value, target: ir.Expr | None, source: ir.Expr | None
) -> None:
    old, iterations = holder.fields.get(key), run.stack.iterations
    run.heap.write(holder, key, value)
    if type(value) is Data and value.hook is not None and isinstance(key, tuple):
        value.hook.handle_home = holder
    if holder.time < run.stack.frame.time:
        run.events.effects += not (type(old) is Plain and type(value) is Plain)
    if isinstance(key, str) and type(value) is Data and value.forward and type(holder) is not Frame:
        run.events.keepers.setdefault(key, []).append(value)
    if target is None:
        return
    if old is not None and not run.stack.is_initialising:
        _note_replacement(run, holder, key, old, value, target)
    elif old is not None and len(iterations) > 1:
        # `if t == 0: x = first` starts afresh on each iteration of the outer loop.
        run.events.resets.setdefault((holder, key), []).append(replace(run.place(target), iterations=iterations[:-1]))
    if iterations and iterations[-1] not in holder.born and not isinstance(value, Simple):
        olds = (old, *options_of(old)) if old is not None else ()
        for option in options_of(value):
            if type(option) is Data and any(part in olds for part in option.joins):
                run.events.concatenations.append(Concatenation(run.place(target), holder, target, option))
        is_record = isinstance(value, (Box, Instance))
        if not is_record or (getattr(value, "time", 0) > iterations[-1].began and source is not None):
            note_carry(run, holder, key, nodes_in([value]), target, source)


def has_weights(value: Value) -> bool:
    if type(value) is Data:
        return value.role is Role.WEIGHTS or (value.is_module and value.role not in (Role.FUNCTIONAL, Role.CRITERION))
    return type(value) is Instance and value.is_module


def _note_replacement(run: Run, holder: Holder, key: Hashable, old: Value, new: Value, target: ir.Expr) -> None:
    if isinstance(old, Simple):
        return
    news = options_of(new)
    olds = [option for option in options_of(old) if isinstance(option, Holder) and option not in news]
    if not olds:
        return
    place = run.place(target)
    for option in olds:
        if all(
            type(fresh) is Const
            or (isinstance(fresh, (Box, Instance)) and fresh.time > option.time)
            or (type(fresh) is Data and fresh.role is Role.CHECKPOINT and fresh.owner is None)
            for fresh in news
        ):
            option.releases.append(place)
        if isinstance(new, Holder) and has_weights(new) and has_weights(option):
            run.events.replacements.append(Replacement(place, holder, target, option, new))
    if not any(node.from_call for node in nodes_in([new])):
        slot = key if not isinstance(key, tuple) or key[0] == ITEM else None
        run.events.resets.setdefault((holder, slot), []).append(place)


def note_carry(
    run: Run, holder: Holder, key: Hashable, nodes: list[Node], target: ir.Expr, source: ir.Expr | None
) -> None:
    if not any(node.from_call or node.proof or node.parents for node in nodes):
        return
    place = run.place(target)
    earlier_nodes, earlier_place = run.heap.last_writes.get((holder, key, target), ([], place))
    run.heap.last_writes[holder, key, target] = nodes, place
    run.heap.carrying_sites.add(target)
    pairs = zip(place.iterations, earlier_place.iterations, strict=False)
    now = next((now for now, then in pairs if now is not then and now.loop is then.loop), None)
    if now is None:
        return
    for earlier in earlier_nodes:
        for node in nodes if earlier.last_use > now.began else ():
            if (links := {step.link for step in _route(node, earlier)}) - {Link.SAME, Link.PART, Link.FIELD}:
                through = bool(links & {Link.FORWARD, Link.OUTPUT}), Link.UNKNOWN in links
                carry = Carry(place, holder, key, target, source, earlier, node, now.loop, now.began, *through)
                run.events.carries.append(carry)
                return


def _route(node: Node, ancestor: Node) -> list[Node]:
    """The nodes from one back to just before an ancestor, by a way that avoids unseen code if there is one."""
    children: dict[Node, Node | None] = {node: None}
    pending = [node]
    deferred: list[Node] = []
    while pending or deferred:
        current = pending.pop(0) if pending else deferred.pop()
        for parent in current.parents:
            if parent is ancestor:
                route = [current]
                while (child := children[route[-1]]) is not None:
                    route.append(child)
                return route
            if parent not in children and parent.place.time > ancestor.place.time:
                children[parent] = current
                (deferred if parent.link is Link.UNKNOWN else pending).append(parent)
    return []
