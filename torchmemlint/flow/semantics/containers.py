"""Changing lists, sets and dicts: their methods, and the stores that make them grow."""

from __future__ import annotations

from torchmemlint.flow.semantics import items, meters, slots, tensors, waiting
from torchmemlint.flow.semantics.keeping import forget_stores_of, keep, keep_in_an_element
from torchmemlint.flow.state.graph import Link
from torchmemlint.flow.state.places import Loop, LoopKind, Place
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    ITEM,
    LOOSE,
    NONE,
    PLAIN,
    Arguments,
    Box,
    Const,
    Data,
    Generator,
    Holder,
    Instance,
    Plain,
    Simple,
    Value,
    Zipped,
    contents,
    is_exact,
    is_none,
    items_of,
    options_of,
    slot_for,
)
from torchmemlint.index.classes import ADDING, REMOVING
from torchmemlint.syntax import ir

READING = frozenset({"items", "values", "keys", "get", "setdefault"})
METHODS = ADDING | REMOVING | READING


def is_a_state_dict(value: Value) -> bool:
    return type(value) is Data and ir.called_name(value.made.node) == "state_dict"


def _keep_with_record(run: Run, record: Holder, value: Value, place: Place, source: ir.Expr | None) -> Value | None:
    """After `rows.append(row)`, what goes into `row` is added to `rows`. None for any other container."""
    if type(record) is not Box or record.listed_in is None or record.born != place.iterations:
        return None
    container, target = record.listed_in
    return keep(run, container, value, place, place.loops_outlived_by(container.born), target, source)


def append(
    run: Run,
    container: Holder,
    value: Value,
    at: ir.Node,
    target: ir.Expr | None,
    source: ir.Expr | None,
    loose: bool = False,
) -> None:
    place, stack = run.place(at), run.stack
    outlived = place.loops_outlived_by(container.born)
    stored = _keep_with_record(run, container, value, place, source) or keep(
        run, container, value, place, outlived, target, source
    )
    if type(value) is Box and stored is value and outlived and value.born == place.iterations:
        value.listed_in = container, target
    if isinstance(stored, Holder) and stored.owner is None:
        stored.owner = container
    is_positional = type(at) is ir.Comprehension and not loose and is_exact(container)
    if is_positional and all(loop.is_unrolled for loop in outlived):
        run.heap.write(container, (ITEM, len(items_of(container))), stored)
        return
    is_certain = not stack.guards or stack.guards[-1].loop_depth < len(stack.iterations)
    container.last = stored if is_certain and ir.called_name(at) == "append" else None
    if type(container) is Box:
        container.varies |= frozenset(outlived) & value.varies
        is_few = all(loop.kind is LoopKind.FIXED for loop in outlived)
        container.is_fixed = is_few and (container.is_fixed or not container.fields)
        container.count = outlived[0].count if len(outlived) == 1 and container.born == place.iterations[:-1] else None
    earlier = container.fields.get((LOOSE, at))
    run.heap.write(container, (LOOSE, at), stored if earlier is None else run.join([earlier, stored]))


def extend(
    run: Run, container: Holder, value: Value, at: ir.Node, target: ir.Expr | None, source: ir.Expr | None
) -> None:
    def add(element: Value) -> bool:
        append(run, container, element, at, target, source)
        return True

    if type(source) is ir.Display and len(source.items) == 1:
        source = source.items[0]
    if is_lazy(value):
        run.iterate(value, at, add)
    else:
        is_batch = type(value) is Data and value.forward is not None
        add(tensors.view(run, value, at) if is_batch and type(value) is Data else items.any_element(run, value, at))


def is_lazy(value: Value | None) -> bool:
    """Whether its elements are made as they are asked for: an iterator, also inside `zip` or `enumerate`."""
    if type(value) is Instance:
        return not value.is_module and any(value.cls.method(name) for name in ("__iter__", "__next__"))
    return type(value) is Generator or (type(value) is Zipped and any(map(is_lazy, value.parts)))


def collect(run: Run, iterable: Value, at: ir.Node, kind: str = "list") -> Box:
    """What `list()` does to a generator: each element is made in turn, and kept."""
    box = run.box(kind, is_open=True)
    extend(run, box, iterable, at, None, None)
    return box


def write_item(
    run: Run, container: Value, key: Value, value: Value, at: ir.Node, target: ir.Expr | None, source: ir.Expr | None
) -> None:
    for holder in options_of(container):
        if type(holder) is Instance and holder.cls.method("__setitem__"):
            run.call_method(holder, "__setitem__", Arguments(at, [key, value], sources=[(source, value)]))
        elif type(holder) is Data and (items.indexes_tensor(holder, at) or items.slices(at)):
            tensors.update_in_place(run, holder, [value], Link.SUM, at, target, source)
        elif type(holder) is Box and items.slices(at):
            _write_slice(run, holder, value, at, target, source)
        elif isinstance(holder, Holder) and holder.last is not None and getattr(key, "value", None) == -1:
            _replace_last(run, holder, value, at, target, source)
        elif isinstance(holder, Holder):
            write_keyed(run, holder, key, value, at, target, source)
        elif not isinstance(holder, Simple):
            run.escape([value])


def _replace_last(
    run: Run, holder: Holder, value: Value, at: ir.Node, target: ir.Expr | None, source: ir.Expr | None
) -> None:
    """`outputs[-1] = f(outputs[-1])` takes back what was just appended."""
    stores = run.events.stores
    if stores and stores[-1].container is holder and stores[-1].place.iterations == run.stack.iterations:
        stores.pop()
    append(run, holder, value, at, target, source)


def _write_slice(run: Run, box: Box, value: Value, at: ir.Node, target: ir.Expr | None, source: ir.Expr | None) -> None:
    bounds = at.indices[0] if type(at) is ir.Subscript else None
    if type(bounds) is ir.Slice and bounds.upper is None and ir.called_name(bounds.lower) == "len":
        extend(run, box, value, at, target, source)
    else:
        release(run, box, at)
        items.copy_items(run, box, value, at)


def write_keyed(
    run: Run, holder: Holder, key: Value, value: Value, at: ir.Node, target: ir.Expr | None, source: ir.Expr | None
) -> None:
    place = run.place(at)
    if type(key) is Plain and key.key_of is holder and _replaces_every_item(key, place, source):
        for old in [old for old in holder.fields if isinstance(old, tuple)]:
            run.heap.write(holder, old, None)
    _forget_the_same_entry(run, holder, place)
    if key.varies and is_none(value) and _has_gained_on_this_iteration(run, holder, place):
        release(run, holder, at)  # `slots[number] = None`, unlike a placeholder that is filled afterwards.
    is_ring = type(key) is Plain and key.is_remainder
    is_an_object = type(key) is Instance and not key.is_module
    varies = {each.loop for each in place.iterations if each.element is key} if is_an_object else key.varies
    growing = [loop for loop in place.loops_outlived_by(holder.born) if loop in varies and not is_ring]
    # Something unknown that is indexed by something unknown is as likely a preallocated tensor as a dict.
    if growing and not (type(holder) is Data and type(key) is Data):
        value = keep(run, holder, value, place, growing, target, source, is_keyed=True)
        if type(holder) is Box:
            holder.is_grown |= any(loop.is_long and _is_over_batches(loop) for loop in growing)
        if type(key) is Box and key.kind == "future":
            keep(run, holder, key, place, growing, target, None)
    elif place.hook is not None and place.loops_outlived_by(holder.born):
        value = keep(run, holder, value, place, [], target, source, is_keyed=True)
    elif type(holder) is Box and holder.listed_in is not None:
        forget_stores_of(run, holder.fields.get(slot_for(key, at)))
        value = _keep_with_record(run, holder, value, place, source) or value
    elif type(at) is ir.Subscript and type(holder) is Box and holder.kind == "dict" and run.stack.iterations:
        forget_stores_of(run, holder.fields.get(slot_for(key, at)))
        value = keep_in_an_element(run, holder, target, value, at, source)
    if isinstance(value, Holder) and value.owner is None and type(value) is not Data:
        value.owner = holder
    if type(value) is Box and run.stack.is_initialising and not value.fields:
        value.born = holder.born
    if type(holder) is Box and type(at) is ir.Comprehension and type(key) is Data:
        holder.keys = {slot_for(key, at): key}  # Made from the data, as a sample's id is.
    slots.write_slot(run, holder, slot_for(key, at), value, at if isinstance(at, ir.Expr) else None, source)


def _has_gained_on_this_iteration(run: Run, holder: Holder, place: Place) -> bool:
    last = next((store for store in reversed(run.events.stores) if store.container is holder), None)
    return last is not None and any(
        it in place.iterations for it in last.place.iterations if it.loop in last.loops[-1:]
    )


def _replaces_every_item(key: Plain, place: Place, source: ir.Expr | None) -> bool:
    """In a loop over a dict's own keys, or with `items[i] = f(items[i])` at each position."""
    if key.is_position:
        return source is not None and ir.contains(source, place.node)
    return any(loop.kind is LoopKind.FIXED for loop in place.loops)


def _forget_the_same_entry(run: Run, holder: Holder, place: Place) -> None:
    """`rows[step] = rows[step].item()`, right after `rows[step] = loss`."""
    last = run.events.stores[-1] if run.events.stores else None
    if last is None or last.container is not holder or last.place.iterations != place.iterations:
        return
    if (
        last.place.node is not place.node
        and last.place.guards == place.guards
        and ir.is_same(last.place.node, place.node)
    ):
        run.events.stores.pop()


def _is_over_batches(loop: Loop) -> bool:
    """As opposed to names, of which there may be few."""
    return loop.kind is not LoopKind.UNKNOWN or loop.count is not None


def release(run: Run, container: Holder, at: ir.Node, everything: bool = False) -> None:
    container.releases.append(run.place(at))
    run.events.effects += 1
    container.last = None
    if everything:
        for key in [key for key in container.fields if isinstance(key, tuple)]:
            run.heap.write(container, key, None)


def call_method(run: Run, container: Holder, name: str, arguments: Arguments) -> Value:
    at, target = arguments.call, arguments.receiver
    if name in ADDING or name == "add":
        value = arguments.get(1 if name == "insert" else 0, "item") or NONE
        add = extend if name.startswith("extend") else append
        add(run, container, value, at, target, arguments.source_of(value))
        if type(container) is Box and container.consumer is not None:
            waiting.resume(run, container.consumer, at)
        return NONE
    if name in ("items", "values", "keys"):
        return Zipped([container], name)
    if name == "update":
        _update_from(run, container, arguments)
        return NONE
    if name == "add_done_callback" and (callback := arguments.get(0)) is not None:
        return run.call(callback, Arguments(at, [container]))
    if name == "setdefault":
        return _set_default(run, container, arguments)
    if name in ("get", "pop", "popleft", "get_nowait", "result"):
        return _take(run, container, name, arguments)
    if name in REMOVING:
        release(run, container, at, everything=name == "clear")
    elif name == "copy" and type(container) is Box:
        return items.copy_of(run, container)
    elif name not in ("index", "count", "sort", "reverse", "qsize", "empty", "full", "task_done", "join", "done"):
        run.escape([container, *arguments.values])
        return run.unknown(at, varies=container.varies)
    return Plain(varies=container.varies)


def _update_from(run: Run, container: Holder, arguments: Arguments) -> None:
    at, target = arguments.call, arguments.receiver
    named = run.box("dict", fields={(ITEM, keyword): value for keyword, value in arguments.keywords.items()})
    for other in (*arguments.positional, *arguments.spread, *([named] if named.fields else [])):
        if type(container) is Box and container.is_counter:
            meters.count(run, container, other, target, None)
        elif type(container) is Instance and _updates_item_by_item(container):
            pairs = Zipped([other], "items")
            for pair in items.exact_elements(run, pairs) or [items.any_element(run, pairs, at)]:
                key, value = (items.read_item(run, pair, Const(half), at) for half in (0, 1))
                write_item(run, container, key, value, at, target, None)
        else:
            update(run, container, other, at, target)


def _updates_item_by_item(mapping: Instance) -> bool:
    """Unlike a plain dict's `update`, these go through `__setitem__`."""
    return any(base.endswith(("UserDict", "MutableMapping", "OrderedDict")) for base in mapping.cls.outside_bases)


def _set_default(run: Run, container: Holder, arguments: Arguments) -> Value:
    key, default = arguments.get(0) or NONE, arguments.get(1) or NONE
    if key.varies and contents(default):
        write_keyed(run, container, key, default, arguments.call, arguments.receiver, arguments.source_of(default))
        return default
    slot = slot_for(key, None)
    return container.fields.get(slot) or items.adopt(container, slot, default)


def _take(run: Run, container: Holder, name: str, arguments: Arguments) -> Value:
    key, default = arguments.get(0), arguments.get(1)
    item = items.read_item(run, container, key or PLAIN, arguments.call)
    if type(container) is Box and container.kind == "list" and name in ("get", "get_nowait"):
        container.consumer = container.consumer or waiting.waiter_in(
            run.stack.frame, run.stack.iterations, run.heap.grad
        )
    if name != "result" and (name != "get" or key is None):
        release(run, container, arguments.call)
        if type(key) is Const and isinstance(key.value, str):
            run.heap.write(container, (ITEM, key.value), None)
    is_sure = type(key) is Const and item is container.fields.get((ITEM, key.value))
    return item if default is None or is_sure else run.join([item, default])


def update(run: Run, container: Holder, other: Value, at: ir.Node, target: ir.Expr | None) -> None:
    """`container.update(other)` and `container |= other`."""
    if type(container) is Box and container.kind == "set":
        extend(run, container, other, at, target, None)
    elif type(other) is Box and other.kind == "dict":
        for slot, value in list(other.fields.items()):
            if other.keys and slot in other.keys:
                source = slot[1] if isinstance(slot, tuple) and isinstance(slot[1], ir.Expr) else None
                write_keyed(run, container, other.keys[slot], value, at, target, source)
            else:
                run.heap.write(container, slot, value)
    elif isinstance(other, (Zipped, Generator, Box)):
        for pair in items.exact_elements(run, other) or [items.any_element(run, other, at)]:
            key, value = (items.read_item(run, pair, Const(half), at) for half in (0, 1))
            write_keyed(run, container, key, value, at, target, None)
    elif type(container) is Box:
        items.copy_items(run, container, other, at)
    elif is_a_state_dict(container):
        run.heap.write(container, (LOOSE, at), other)
    else:
        run.escape([other])
