"""Assignment, unpacking and deletion."""

from __future__ import annotations

from functools import lru_cache

from msgspec.structs import replace

from torchmemlint.flow.interpreter import attributes, names, operators
from torchmemlint.flow.semantics import containers, evidence, items, keeping, meters, slots, tensors
from torchmemlint.flow.state.events import Deletion
from torchmemlint.flow.state.places import Place
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    ITEM,
    LOOSE,
    Arguments,
    Box,
    Const,
    Data,
    Frame,
    Generator,
    Holder,
    Instance,
    Plain,
    Role,
    Value,
    contents,
    is_computed,
    is_exact,
    is_none,
    items_of,
    options_of,
    slot_for,
)
from torchmemlint.syntax import ir

Deleted = tuple[Place, ir.Expr, Holder]


def execute_assign(run: Run, statement: ir.Assign) -> bool:
    source = statement.value
    found = _additions(statement.targets[0], source) if len(statement.targets) == 1 else None
    if found is not None and _is_rebuilt_longer(run, statement.targets[0], *found):
        return True
    value = run.evaluate(source)
    if statement.annotation:
        evidence.learn_from_annotation(run, value, statement.annotation)
    if type(value) is Const and run.stack.frame.function is None and not run.stack.iterations and not is_none(value):
        value = Const(value.value, is_setting=True)
    for target in statement.targets:
        if run.stack.iterations and (type(value) is Box or type(value) is Instance) and value.fields:
            _note_chain(run, target, value, source)
        assign(run, target, value, source)
    return True


@lru_cache(maxsize=8192)
def _additions(target: ir.Expr, source: ir.Expr) -> tuple[ir.Expr, ir.Expr] | None:
    """`kept` and `[new]` in `kept = kept + [new]` or `kept = [*kept, new]`; likewise for dicts."""
    if type(source) is ir.Call and source.arguments and ir.dotted(source.func) in ("sorted", "list", "tuple"):
        return _additions(target, source.arguments[0].value)
    if ir.called_name(source) == "union" and type(source) is ir.Call and type(source.func) is ir.Attribute:
        parts = [source.func.value, *(each.value for each in source.arguments)]
        source = ir.Binary(source.start, source.end, "BitOr", parts[0], parts[-1])
    if isinstance(source, ir.Binary) and source.operator in ("Add", "BitOr"):
        for own, added in ((source.left, source.right), (source.right, source.left)):
            if ir.is_same(own, target) and isinstance(added, ir.Display | ir.DictDisplay):
                return own, added
    if type(source) is ir.Display:
        for item in source.items:
            if type(item) is ir.Starred and ir.is_same(item.value, target):
                return item.value, replace(source, items=[other for other in source.items if other is not item])
    if type(source) is ir.DictDisplay:
        for key, item in source.items:
            if key is None and ir.is_same(item, target):
                return item, replace(source, items=[pair for pair in source.items if pair[1] is not item])
    return None


def _is_rebuilt_longer(run: Run, target: ir.Expr, own: ir.Expr, added: ir.Expr) -> bool:
    """Building a container again with one more item is a store, like `append`."""
    old = run.evaluate(own)
    is_growable = any(type(each) is Box or (type(each) is Data and not is_computed(each)) for each in options_of(old))
    return is_growable and _grow(run, old, run.evaluate(added), target, added)


def _grow(run: Run, old: Value, added: Value, target: ir.Expr, source: ir.Expr) -> bool:
    """Tells whether `old` is a container."""
    holders = [
        option
        for option in options_of(old)
        if type(option) is Box or (type(added) is Box and type(option) is Data and not is_computed(option))
    ]
    for holder in holders:
        if "dict" in (getattr(holder, "kind", ""), getattr(added, "kind", "")):
            containers.update(run, holder, added, run.stack.statement, target)
        else:
            containers.extend(run, holder, added, run.stack.statement, target, source)
    return bool(holders)


def _note_chain(run: Run, target: ir.Expr, value: Box | Instance, source: ir.Expr) -> None:
    """`last = Record(loss, last)` keeps every record, as a list would."""
    if not isinstance(source, ir.Call | ir.Display | ir.DictDisplay):
        return
    inside = [each.value for each in source.arguments] if type(source) is ir.Call else list(ir.walk(source))
    earlier = next(
        (run.events.last_value(each) for each in inside if isinstance(each, ir.Expr) and ir.is_same(each, target)), None
    )
    if earlier is not None and any(earlier is item for item in value.fields.values()):
        scope, place = run.stack.frame, run.place(target)
        added = run.sequence([item for item in value.fields.values() if item is not earlier])
        chain = Holder(time=scope.time, born=scope.born)
        stored = keeping.keep(run, chain, added, place, place.loops_outlived_by(scope.born), target, source)
        value.fields.update({(LOOSE, target): stored} if type(value) is Instance else {})


def execute_augmented(run: Run, statement: ir.AugmentedAssign) -> bool:
    old, operand = run.evaluate(statement.target), run.evaluate(statement.value)
    if statement.operator == "Add" and type(old) is Box and old.is_counter:
        meters.count(run, old, operand, statement.target, statement.value)
        return True
    if statement.operator in ("Add", "BitOr") and _grow(run, old, operand, statement.target, statement.value):
        return True
    if type(old) is Instance and statement.operator == "Add" and old.cls.method("__iadd__"):
        run.call_method(old, "__iadd__", Arguments(statement, [operand], sources=[(statement.value, operand)]))
        return True
    if type(old) is Data and old.is_tensor and old.node and not old.forward and run.heap.grad is False:
        return True  # `weights -= step` under `no_grad` is in place, so they still require grad.
    new = operators.combine(run, statement.operator, old, operand, statement)
    if type(new) is Plain and run.stack.iterations:
        new = replace(new, varies=new.varies | {loop for loop in run.stack.loops if loop.is_long}, count=None)
    assign(run, statement.target, new, statement.value)
    return True


def assign(run: Run, target: ir.Expr, value: Value, source: ir.Expr | None) -> None:
    if type(target) is ir.Name:
        slots.write_slot(run, names.scope_for_writing(run, target.id), target.id, value, target, source)
    elif type(target) is ir.Attribute:
        attributes.write(run, run.evaluate(target.value), target, value, source)
    elif type(target) is ir.Subscript:
        container, key = run.evaluate(target.value), operators.evaluate_key(run, target)
        containers.write_item(run, container, key, value, target, target.value, source)
    elif type(target) is ir.Display:
        is_parallel = type(source) is ir.Display and len(source.items) == len(target.items)
        for position, (item, part) in enumerate(zip(target.items, unpack(run, value, target), strict=True)):
            assign(run, item, part, source.items[position] if is_parallel and type(source) is ir.Display else None)
    elif type(target) is ir.Starred:
        assign(run, target.value, run.box("list", is_open=True, is_fixed=True, fields={(LOOSE, target): value}), None)


def match(run: Run, pattern: ir.Expr, subject: Value) -> None:
    """Binds what a pattern captures."""
    parts: list[tuple[ir.Expr, Value]] = []
    if isinstance(pattern, ir.Name | ir.Starred):
        assign(run, pattern, subject, None)
    elif isinstance(pattern, ir.Walrus):
        parts = [(pattern.value, subject), (pattern.target, subject)]
    elif type(pattern) is ir.Logical:
        parts = [(pattern.left, subject), (pattern.right, subject)]
    elif type(pattern) is ir.Display:
        parts = list(zip(pattern.items, unpack(run, subject, pattern), strict=True))
    elif type(pattern) is ir.DictDisplay:
        parts = [
            (item, items.read_item(run, subject, run.evaluate(key), item) if key else subject)
            for key, item in pattern.items
        ]
    elif type(pattern) is ir.Call:
        parts = [
            (each.value, _class_part(run, subject, each, position)) for position, each in enumerate(pattern.arguments)
        ]
    for inner, value in parts:
        match(run, inner, value)


def _class_part(run: Run, subject: Value, argument: ir.Argument, position: int) -> Value:
    fields = subject.cls.fields if type(subject) is Instance else []
    name = argument.keyword or (fields[position] if position < len(fields) else None)
    if name is None:
        run.escape([subject])
    return run.read_attribute(subject, name, argument) if name else run.unknown(argument)


def unpack(run: Run, value: Value, target: ir.Display) -> list[Value]:
    count = len(target.items)
    has_star = any(type(item) is ir.Starred for item in target.items)
    columns: list[list[Value]] = [[] for _ in range(count)]
    options = options_of(value)
    if any(type(option) is Box and option.kind == "tuple" and len(option.fields) == count for option in options):
        # A model that returns a tuple in training and a tensor otherwise is unpacked only in training.
        options = tuple(option for option in options if not (type(option) is Data and option.is_tensor))
    for option in options:
        known = items_of(option) if isinstance(option, (Box, Instance)) else []
        if known and (type(option) is Instance or (type(option) is Box and option.kind != "dict" and is_exact(option))):
            if has_star:
                star = next(index for index, item in enumerate(target.items) if type(item) is ir.Starred)
                tail = len(known) - (count - star - 1)
                known = [*known[:star], run.join(known[star:tail] or [Plain()]), *known[tail:]]
            parts = known if len(known) == count else []
        elif type(option) is Data and option.role is not Role.LOADER:
            parts = [
                tensors.part(run, option, (ITEM, index), item, unpacked=True) for index, item in enumerate(target.items)
            ]
        elif type(option) is Const and option.value is None:
            parts = []
        elif type(option) is Generator:
            parts = [items.any_element(run, option, target)] * count
        else:
            leading = option.fields if type(option) is Box and option.kind == "tuple" else {}
            parts = [
                leading.get((ITEM, index)) or items.any_element(run, option, item)
                for index, item in enumerate(target.items)
            ]
        for column, part in zip(columns, parts, strict=False):
            column.append(part)
    return [run.join(column) if column else run.unknown(target) for column in columns]


def delete(run: Run, statement: ir.Delete) -> list[Deleted]:
    deleted: list[Deleted] = []
    for target in statement.targets:
        if type(target) is ir.Subscript:
            key = operators.evaluate_key(run, target)
            for holder in options_of(run.evaluate(target.value)):
                if isinstance(holder, Holder):
                    containers.release(run, holder, target, everything=_is_whole(target))
                    run.heap.write(holder, slot_for(key, None), None)
            continue
        value = run.evaluate(target)
        owner = run.evaluate(target.value) if type(target) is ir.Attribute else None
        if type(target) is ir.Name:
            run.heap.write(names.scope_for_writing(run, target.id), target.id, None)
        elif type(target) is ir.Attribute and isinstance(owner, Holder):
            run.heap.write(owner, target.name, None)
        for option in options_of(value):
            if isinstance(option, Holder):
                containers.release(run, option, target)
        if isinstance(value, Holder) and type(target) is ir.Name:
            deleted.append((run.place(target), target, value))
    return deleted


def _is_whole(target: ir.Subscript) -> bool:
    return all(type(each) is ir.Slice and each.lower is None and each.upper is None for each in target.indices)


def record_survivors(run: Run, deleted: list[Deleted]) -> None:
    """Once a run of `del` statements is over, finds what still holds each value."""
    for place, target, value in deleted:
        if value.is_module or (type(value) is Data and (value.is_tensor or value.forward)):
            holder = next(
                (
                    name
                    for name, held in run.stack.frame.fields.items()
                    if _reaches(held, value) and not _is_lasting_base(run, held, value)
                ),
                None,
            )
            if isinstance(holder, str):
                run.events.deletions.append(Deletion(place, target, value, holder))


def _is_lasting_base(run: Run, held: Value, value: Holder) -> bool:
    """A buffer from outside the loop is meant to outlive the views that are taken of it."""
    is_view = type(value) is Data and value.shares is not None and value.shares in options_of(held)
    return is_view and isinstance(held, Holder) and held.born != run.stack.iterations


def _reaches(held: Value, value: Holder) -> bool:
    if held is value or (type(held) is Data and held.role is Role.OPTIMIZER and held.owner is value):
        return True
    if type(held) is Frame or type(value) is not Data:
        return False
    if type(held) is Data and held.owner is value:
        return False  # One entry of something unknown is not the whole of it.
    storage = value.shares or value
    return any(data.made is value.made or data.shares is storage or data is storage for data in contents(held))
