"""Assignment and deletion, and noticing when a variable's graph includes its own past."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from torchmemlint.flow import attributes, calls, containers, expressions, loops, names, tensors
from torchmemlint.flow.events import Carry, Concatenation, Deletion
from torchmemlint.flow.graph import Link, Node
from torchmemlint.flow.places import Place
from torchmemlint.flow.run import Run
from torchmemlint.flow.values import (
    ITEM,
    Arguments,
    Box,
    Const,
    Data,
    Frame,
    Holder,
    Instance,
    Plain,
    Role,
    Value,
    contents,
    items_of,
    nodes_in,
    options_of,
)
from torchmemlint.syntax import ir

Deleted = tuple[Place, ir.Expr, Holder]


def execute_assign(run: Run, statement: ir.Assign) -> bool:
    target, source = statement.targets[0], statement.value
    if isinstance(source, ir.Binary) and source.operator == "Add" and not isinstance(target, ir.Display):
        code_of = run.frame.module.code_of
        for own, added in ((source.left, source.right), (source.right, source.left)):
            if code_of(own) == code_of(target) and isinstance(added, ir.Display):
                old, new = expressions.evaluate(run, own), expressions.evaluate(run, added)
                if _grow(run, old, new, target, added):
                    return True
    value = expressions.evaluate(run, source)
    if isinstance(value, Const) and run.frame.function is None and not run.iterations and value.value is not None:
        value = Const(value.value, is_setting=True)
    for target in statement.targets:
        assign(run, target, value, source)
    return True


def _grow(run: Run, old: Value, added: Value, target: ir.Expr, source: ir.Expr) -> bool:
    """`items += [new]` and `items = items + [new]` are stores, like `append`."""
    is_list = isinstance(added, Box) and added.kind != "dict"
    holders = [
        option
        for option in options_of(old)
        if (isinstance(option, Box) and option.kind != "dict")
        or (is_list and isinstance(option, Data) and not option.is_tensor)
    ]
    for holder in holders:
        containers.extend(run, holder, added, run.statement, target, source)
    return bool(holders)


def execute_augmented(run: Run, statement: ir.AugmentedAssign) -> bool:
    old = expressions.evaluate(run, statement.target)
    operand = expressions.evaluate(run, statement.value)
    if statement.operator == "Add" and _grow(run, old, operand, statement.target, statement.value):
        return True
    if isinstance(old, Instance) and statement.operator == "Add" and old.cls.method("__iadd__"):
        calls.call_method(run, old, "__iadd__", Arguments(statement, [operand], sources=[(statement.value, operand)]))
        return True
    new = expressions.combine(run, statement.operator, old, operand, statement)
    if isinstance(new, Plain) and run.iterations:
        new = Plain(varies=new.varies | {iteration.loop for iteration in run.iterations if iteration.loop.is_long})
    assign(run, statement.target, new, statement.value)
    return True


def assign(run: Run, target: ir.Expr, value: Value, source: ir.Expr | None) -> None:
    if isinstance(target, ir.Name):
        write_slot(run, names.scope_for_writing(run, target.id), target.id, value, target, source)
    elif isinstance(target, ir.Attribute):
        attributes.write(run, expressions.evaluate(run, target.value), target, value, source)
    elif isinstance(target, ir.Subscript):
        container, key = expressions.evaluate(run, target.value), expressions.evaluate_key(run, target)
        containers.write_item(run, container, key, value, target, target.value, source)
    elif isinstance(target, ir.Display):
        is_parallel = isinstance(source, ir.Display) and len(source.items) == len(target.items)
        for position, (item, part) in enumerate(zip(target.items, unpack(run, value, target), strict=True)):
            assign(run, item, part, source.items[position] if is_parallel and isinstance(source, ir.Display) else None)
    elif isinstance(target, ir.Starred):
        rest = run.box("list", is_open=True)
        rest.fields["*", target] = value
        assign(run, target.value, rest, None)


def unpack(run: Run, value: Value, target: ir.Display) -> list[Value]:
    count = len(target.items)
    has_star = any(isinstance(item, ir.Starred) for item in target.items)
    columns: list[list[Value]] = [[] for _ in range(count)]
    for option in options_of(value):
        items = items_of(option) if isinstance(option, (Box, Instance)) else []
        if items and (
            isinstance(option, Instance)
            or (isinstance(option, Box) and option.kind != "dict" and containers.is_exact(option))
        ):
            if has_star:
                star = next(index for index, item in enumerate(target.items) if isinstance(item, ir.Starred))
                tail = len(items) - (count - star - 1)
                items = [*items[:star], run.join(items[star:tail] or [Plain()]), *items[tail:]]
            parts = items if len(items) == count else []
        elif isinstance(option, Data) and option.role is not Role.LOADER:
            parts = [
                tensors.part(run, option, (ITEM, index), item, unpacked=True) for index, item in enumerate(target.items)
            ]
        elif isinstance(option, Const) and option.value is None:
            parts = []
        else:
            parts = [loops.any_element(run, option, item) for item in target.items]
        for column, part in zip(columns, parts, strict=False):
            column.append(part)
    return [run.join(column) if column else run.unknown(target) for column in columns]


def write_slot(
    run: Run, holder: Holder, key: Hashable, value: Value, target: ir.Expr | None, source: ir.Expr | None
) -> None:
    old = holder.fields.get(key)
    run.write(holder, key, value)
    if isinstance(value, Data) and value.hook is not None and not isinstance(holder, Frame):
        value.hook.handle_is_stored |= isinstance(key, tuple)
    run.effects += holder.time < run.frame.time
    if target is None:
        return
    if old is not None and not run.is_initialising:
        _note_replacement(run, holder, key, old, value, target)
    if run.iterations and run.iterations[-1] not in holder.born and not isinstance(value, (Const, Plain)):
        is_computed = isinstance(value, Data) and value.made.statement is run.statement and old is not None
        if is_computed and any(
            not isinstance(option, Data) or option.may_be_other for option in options_of(old or value)
        ):
            # The loop may run no time at all, and leave the number that the variable started as.
            run.write(holder, key, replace(value, may_be_other=True) if isinstance(value, Data) else value)
        olds = (old, *options_of(old)) if old is not None else ()
        for option in options_of(value):
            if isinstance(option, Data) and any(part in olds for part in option.joins):
                run.events.concatenations.append(Concatenation(run.place(target), holder, target, option))
        is_rebuilt = not isinstance(value, Box) or (value.time > run.iterations[-1].began and source is not None)
        if is_rebuilt and not isinstance(value, Instance):
            note_carry(run, holder, key, nodes_in([value])[:8], target, source)


def _note_replacement(run: Run, holder: Holder, key: Hashable, old: Value, new: Value, target: ir.Expr) -> None:
    olds = [option for option in options_of(old) if isinstance(option, Holder) and option not in options_of(new)]
    if not olds:
        return
    place = run.place(target)
    for option in olds:
        if all(
            isinstance(fresh, Const)
            or (isinstance(fresh, (Box, Instance)) and fresh.time > option.time)
            or (isinstance(fresh, Data) and fresh.role is Role.CHECKPOINT and fresh.owner is None)
            for fresh in options_of(new)
        ):
            option.releases.append(place)
    if not any(node.from_call for node in nodes_in([new])):
        run.events.resets.setdefault(
            (holder, key if not isinstance(key, tuple) or key[0] == ITEM else None), []
        ).append(place)


def note_carry(
    run: Run, holder: Holder, key: Hashable, nodes: list[Node], target: ir.Expr, source: ir.Expr | None
) -> None:
    if not nodes or not any(node.from_call or node.proof or node.parents for node in nodes):
        return
    place = run.place(target)
    earlier_nodes, earlier_place = run.last_writes.get((holder, key, target), ([], place))
    run.last_writes[holder, key, target] = nodes, place
    run.carrying_sites.add(target)
    pairs = zip(place.iterations, earlier_place.iterations, strict=False)
    iteration = next((now for now, then in pairs if now is not then and now.loop is then.loop), None)
    if iteration is None:
        return
    for earlier in earlier_nodes:
        if earlier.last_use > iteration.began:
            for node in nodes:
                if (links := {step.link for step in _route(node, earlier)}) - {Link.SAME, Link.PART, Link.FIELD}:
                    through_model = bool(links & {Link.FORWARD, Link.OUTPUT})
                    run.events.carries.append(
                        Carry(
                            place,
                            holder,
                            key,
                            target,
                            source,
                            earlier,
                            node,
                            iteration.loop,
                            iteration.began,
                            through_model,
                            Link.UNKNOWN in links,
                        )
                    )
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


def delete(run: Run, statement: ir.Delete) -> list[Deleted]:
    deleted: list[Deleted] = []
    for target in statement.targets:
        if isinstance(target, ir.Subscript):
            key = expressions.evaluate_key(run, target)
            for holder in options_of(expressions.evaluate(run, target.value)):
                if isinstance(holder, Holder):
                    containers.release(run, holder, target, everything=run.frame.module.code_of(target).endswith("[:]"))
                    run.write(holder, containers.slot_for(key, None), None)
            continue
        value = expressions.evaluate(run, target)
        owner = expressions.evaluate(run, target.value) if isinstance(target, ir.Attribute) else None
        if isinstance(target, ir.Name):
            run.write(names.scope_for_writing(run, target.id), target.id, None)
        elif isinstance(target, ir.Attribute) and isinstance(owner, Holder):
            run.write(owner, target.name, None)
        if isinstance(value, Holder):
            containers.release(run, value, target)
            if isinstance(target, ir.Name):
                deleted.append((run.place(target), target, value))
    return deleted


def record_survivors(run: Run, deleted: list[Deleted]) -> None:
    """Once a run of `del` statements is over, finds what still holds each value."""
    for place, target, value in deleted:
        if value.is_module or (isinstance(value, Data) and (value.is_tensor or value.forward)):
            holder = next(
                (
                    name
                    for name, held in run.frame.fields.items()
                    if _reaches(held, value) and not _is_lasting_base(run, held, value)
                ),
                None,
            )
            if isinstance(holder, str):
                run.events.deletions.append(Deletion(place, target, value, holder))


def _is_lasting_base(run: Run, held: Value, value: Holder) -> bool:
    """A buffer from outside the loop is meant to outlive the views that are taken of it."""
    is_view = isinstance(value, Data) and value.shares is not None and value.shares in options_of(held)
    return is_view and isinstance(held, Holder) and held.born != run.iterations


def _reaches(held: Value, value: Holder) -> bool:
    if held is value or (isinstance(held, Data) and held.role is Role.OPTIMIZER and held.owner is value):
        return True
    if isinstance(held, Frame) or not isinstance(value, Data):
        return False
    if isinstance(held, Data) and held.owner is value:
        return False  # One entry of something unknown is not the whole of it.
    storage = value.shares or value
    return any(data.made is value.made or data.shares is storage or data is storage for data in contents(held))
