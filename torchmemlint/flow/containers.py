"""Lists, tuples, sets and dicts: their items, their methods, and the stores that make them grow."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import replace

from torchmemlint.flow import assignments, calls, loops, tensors
from torchmemlint.flow.events import Kept, Store
from torchmemlint.flow.graph import Link
from torchmemlint.flow.places import LoopKind, Place
from torchmemlint.flow.run import Run
from torchmemlint.flow.values import (
    ITEM,
    LOOSE,
    NONE,
    NOTHING,
    Arguments,
    Box,
    Const,
    Data,
    Either,
    Holder,
    Instance,
    Plain,
    Role,
    Value,
    Zipped,
    contents,
    items_of,
    options_of,
    varying,
)
from torchmemlint.syntax import ir

_MOST_KEPT = 64
ADDING = frozenset({"append", "appendleft", "extend", "extendleft", "insert", "put", "put_nowait"})
REMOVING = frozenset({"pop", "popleft", "popitem", "clear", "remove", "discard"})
READING = frozenset({"items", "values", "keys", "get", "setdefault"})
METHODS = ADDING | REMOVING | READING


def sequence(run: Run, values: Iterable[Value], kind: str = "tuple") -> Box:
    box = run.box(kind, is_fixed=True)
    box.fields = {(ITEM, position): value for position, value in enumerate(values)}
    box.varies = varying(box.fields.values())
    return box


def is_exact(box: Holder) -> bool:
    is_open = not isinstance(box, Box) or box.is_open
    return not is_open and not any(isinstance(key, tuple) and key[0] == LOOSE for key in box.fields)


def slot_for(key: Value, token: Hashable) -> tuple[str, Hashable]:
    return (ITEM, key.value) if isinstance(key, Const) else (LOOSE, token)


def copy_items(run: Run, box: Box, source: Value, token: Hashable) -> None:
    for position, option in enumerate(options_of(source)):
        if isinstance(option, Box) and box.kind == option.kind == "dict":
            box.is_open |= option.is_open
            for key, value in option.fields.items():
                run.write(box, key, value)
        elif box.kind == "dict":
            box.is_open = True
            run.write(box, (LOOSE, (token, position)), read_item(run, option, Plain(), run.statement))
        elif not isinstance(option, (Const, Plain)) and (not isinstance(option, Box) or option.fields):
            run.write(box, (LOOSE, (token, position)), loops.any_element(run, option, run.statement))


def _slices(at: ir.Node) -> bool:
    return isinstance(at, ir.Subscript) and any(isinstance(index, ir.Slice) for index in at.indices)


def _indexes_tensor(data: Data, at: ir.Node) -> bool:
    return (
        data.is_tensor or (isinstance(at, ir.Subscript) and len(at.indices) > 1) or (_slices(at) and bool(data.forward))
    )


def read_item(run: Run, container: Value, key: Value, at: ir.Node) -> Value:
    if isinstance(container, Either):
        present = [option for option in container.options if not isinstance(option, Const)]
        return run.join([read_item(run, option, key, at) for option in present] or [NOTHING])
    if isinstance(container, (Const, Plain)):
        return Plain(varies=varying([container, key]))
    if isinstance(container, Instance) and container.cls.method("__getitem__") and not container.is_module:
        return calls.call_method(run, container, "__getitem__", Arguments(at, [key]))
    if isinstance(container, Data):
        if container.is_module or container.role is Role.LAYERS:
            return run.data(
                run.place(at), is_module=True, owner=container, is_foreign=container.is_foreign, varies=key.varies
            )
        if _indexes_tensor(container, at):
            return tensors.index(run, container, key, at)
    if not isinstance(container, Holder):
        return run.unknown(at, varies=key.varies)
    if _slices(at) and isinstance(container, Box):
        part = run.box(container.kind, is_open=True, is_fixed=container.is_fixed, varies=key.varies)
        copy_items(run, part, container, at)
        return part
    if isinstance(key, Const) and key.value == -1 and isinstance(container, Box) and container.last is not None:
        return container.last
    if isinstance(key, Const) and isinstance(key.value, int) and key.value < 0 and is_exact(container):
        key = Const(len(items_of(container)) + key.value)
    if isinstance(key, Const) and (ITEM, key.value) in container.fields:
        return container.fields[ITEM, key.value]
    is_keyed = isinstance(key, Const) and (isinstance(container, Data) or getattr(container, "kind", "") == "dict")
    found = [
        value
        for slot, value in container.fields.items()
        if isinstance(slot, tuple) and (slot[0] == LOOSE or not is_keyed)
    ]
    if isinstance(container, Box) and container.factory is not None and (is_keyed or not found):
        return _default_item(run, container, slot_for(key, None), at)
    if isinstance(container, Data) and (is_keyed or not found):
        item = tensors.part(run, container, slot_for(key, None), at)
        item.varies |= key.varies
        return item
    if found:
        return run.join(found)
    return (
        _adopt(container, slot_for(key, None), run.unknown(at, varies=key.varies))
        if container.is_foreign
        else run.unknown(at, varies=key.varies)
    )


def _default_item(run: Run, box: Box, slot: Hashable, at: ir.Node) -> Value:
    return _adopt(box, slot, calls.call(run, box.factory or NOTHING, Arguments(at)))


def _adopt(container: Holder, slot: Hashable, item: Value) -> Value:
    """An item that is made on first use lives as long as its container."""
    if isinstance(item, Holder) and item.time > container.time:
        item.time, item.born, item.owner = container.time, container.born, container
        item.is_foreign |= container.is_foreign
    container.fields[slot] = item
    return item


def _tapped(run: Run, value: Value, place: Place, kept: list[Kept], depth: int = 4) -> Value:
    """The value as it will be read back: each graph behind a node of its own, to tell if backward comes this way."""
    if isinstance(value, Data):
        if value.hook is not None:
            value.hook.handle_is_stored = True
        if (
            value.is_module
            or value.hook
            or not (value.node or value.is_tensor or value.forward or value.role is Role.EXCEPTION)
        ):
            return value
        tap = run.node(Link.SAME, [value.node], place) if value.node else None
        overwritten = any(
            isinstance(key, tuple) and isinstance(item, Data) and item.owner is not value
            for key, item in value.fields.items()
        )
        if overwritten and not value.is_tensor:
            # Some entries of this unknown were replaced, so only they are known.
            for item in items_of(value):
                _tapped(run, item, place, kept, depth - 1)
            return value
        kept.append(Kept(value, tap))
        if tap is None or not (tap.from_call or value.is_tensor or tap.parents[0].proof):
            return value
        return replace(value, node=tap, shares=value.shares or value, fields={})
    if isinstance(value, Either):
        return Either(tuple(_tapped(run, option, place, kept, depth) for option in value.options), varies=value.varies)
    if depth and isinstance(value, (Box, Instance)) and len(kept) < _MOST_KEPT and not value.is_module:
        inside = contents(value)
        if any(
            data.forward
            or data.is_tensor
            or data.role is Role.EXCEPTION
            or (data.node and (data.node.proof or (data.node.from_call and data.born)))
            for data in inside
        ):
            fields = {key: _tapped(run, item, place, kept, depth - 1) for key, item in value.fields.items()}
            if any(data.forward or (data.node and data.node.from_call) for data in inside):
                return replace(value, fields=fields)
    return value


def append(
    run: Run,
    container: Holder,
    value: Value,
    at: ir.Node,
    target: ir.Expr | None,
    source: ir.Expr | None,
    loose: bool = False,
) -> None:
    place = run.place(at)
    outlived = place.loops_outlived_by(container.born)
    kept: list[Kept] = []
    stored = _tapped(run, value, place, kept)
    _record(run, Store(place, container, target, source, kept, outlived))
    if isinstance(stored, Holder) and stored.owner is None:
        stored.owner = container
    is_positional = isinstance(at, ir.Comprehension) and not loose and is_exact(container)
    if is_positional and all(loop.is_unrolled for loop in outlived):
        run.write(container, (ITEM, len(items_of(container))), stored)
        return
    if isinstance(container, Box) and not isinstance(at, ir.Comprehension):
        container.is_fixed = all(loop.kind is LoopKind.FIXED for loop in outlived) and (
            container.is_fixed or not container.fields
        )
    if isinstance(container, Box):
        is_certain = not run.guards or run.guards[-1].loop_depth < len(run.iterations)
        container.last = stored if is_certain and getattr(getattr(at, "func", None), "name", "") == "append" else None
    earlier = container.fields.get((LOOSE, at))
    run.write(container, (LOOSE, at), stored if earlier is None else run.join([earlier, stored]))


def _record(run: Run, store: Store) -> None:
    if store.kept:
        run.events.stores.append(store)
        run.activity += any(kept.data.forward or (kept.tap and kept.tap.from_call) for kept in store.kept)


def write_item(
    run: Run, container: Value, key: Value, value: Value, at: ir.Node, target: ir.Expr | None, source: ir.Expr | None
) -> None:
    for holder in options_of(container):
        if isinstance(holder, Instance) and holder.cls.method("__setitem__"):
            calls.call_method(run, holder, "__setitem__", Arguments(at, [key, value], sources=[(source, value)]))
        elif isinstance(holder, Data) and (_indexes_tensor(holder, at) or _slices(at)):
            tensors.update_in_place(run, holder, [value], Link.SUM, at, target, source)
        elif isinstance(holder, Box) and _slices(at):
            release(run, holder, at)
            copy_items(run, holder, value, at)
        elif isinstance(holder, Holder):
            _write_keyed(run, holder, key, value, at, target, source)


def _write_keyed(
    run: Run, holder: Holder, key: Value, value: Value, at: ir.Node, target: ir.Expr | None, source: ir.Expr | None
) -> None:
    place = run.place(at)
    slot = slot_for(key, at)
    if isinstance(key, Plain) and key.key_of is holder and any(loop.kind is LoopKind.FIXED for loop in place.loops):
        # A loop over its own keys replaces every item.
        for old in [old for old in holder.fields if isinstance(old, tuple)]:
            run.write(holder, old, None)
    is_ring = isinstance(at, ir.Subscript) and any("%" in run.frame.module.code_of(index) for index in at.indices)
    growing = [loop for loop in place.loops_outlived_by(holder.born) if loop in key.varies and not is_ring]
    # Something unknown that is indexed by something unknown is as likely a preallocated tensor as a dict.
    if growing and not (isinstance(holder, Data) and isinstance(key, Data)):
        kept: list[Kept] = []
        value = _tapped(run, value, place, kept)
        _record(run, Store(place, holder, target, source, kept, growing, is_keyed=True))
    if isinstance(value, Holder) and value.owner is None and not isinstance(value, Data):
        value.owner = holder
    if isinstance(value, Box) and run.is_initialising and not value.fields:
        value.born = holder.born
    assignments.write_slot(run, holder, slot, value, at if isinstance(at, ir.Expr) else None, source)


def release(run: Run, container: Holder, at: ir.Node, everything: bool = False) -> None:
    container.releases.append(run.place(at))
    run.effects += 1
    if isinstance(container, Box):
        container.last = None
    if everything:
        for key in [key for key in container.fields if isinstance(key, tuple)]:
            run.write(container, key, None)


def call_method(run: Run, container: Holder, name: str, arguments: Arguments) -> Value:
    at, target = arguments.call, arguments.receiver
    first = arguments.get(0) or NONE
    if name in ADDING or name == "add":
        value = arguments.positional[-1] if arguments.positional else NONE
        source = arguments.source_of(value)
        if name.startswith("extend"):
            extend(run, container, value, at, target, source)
        else:
            append(run, container, value, at, target, source)
        return NONE
    if name in ("items", "values", "keys"):
        return Zipped([container], name)
    if name == "update":
        return _update(run, container, arguments)
    if name == "setdefault":
        slot = slot_for(first, None)
        known = container.fields.get(slot)
        return known if known is not None else _adopt(container, slot, arguments.get(1) or NONE)
    if name in ("get", "pop", "popleft", "get_nowait"):
        default = arguments.get(1)
        is_keyed = bool(arguments.positional)
        item = read_item(run, container, first if is_keyed else Plain(), at)
        if name != "get" or not is_keyed:
            release(run, container, at)
            if isinstance(first, Const) and isinstance(first.value, str):
                run.write(container, (ITEM, first.value), None)
        is_sure = isinstance(first, Const) and item is container.fields.get((ITEM, first.value))
        return item if default is None or is_sure else run.join([item, default])
    if name in REMOVING:
        release(run, container, at, everything=name == "clear")
    if name == "copy" and isinstance(container, Box):
        return replace(
            container, time=run.tick(), born=run.iterations, fields=dict(container.fields), releases=[], owner=None
        )
    return Plain(varies=container.varies)


def extend(
    run: Run, container: Holder, value: Value, at: ir.Node, target: ir.Expr | None, source: ir.Expr | None
) -> None:
    if isinstance(source, ir.Display) and len(source.items) == 1:
        source = source.items[0]
    element = (
        tensors.view(run, value, at) if isinstance(value, Data) and value.forward else loops.any_element(run, value, at)
    )
    append(run, container, element, at, target, source)


def _update(run: Run, container: Holder, arguments: Arguments) -> Value:
    for other in arguments.positional:
        if isinstance(other, Box) and other.kind == "dict":
            for key, value in list(other.fields.items()):
                run.write(container, key, value)
        elif isinstance(container, Box):
            copy_items(run, container, other, arguments.call)
    for keyword, value in arguments.keywords.items():
        run.write(container, (ITEM, keyword), value)
    return NONE
