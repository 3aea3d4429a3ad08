"""Reading from containers: an item by its key, and the elements that iterating gives."""

from __future__ import annotations

from collections.abc import Hashable

from msgspec.structs import replace

from torchmemlint.flow.semantics import tensors
from torchmemlint.flow.state.places import NO_LOOPS, Loop, LoopKind
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    ITEM,
    LOOSE,
    NOTHING,
    PLAIN,
    Arguments,
    Box,
    Const,
    Data,
    Either,
    External,
    Generator,
    Holder,
    Instance,
    Plain,
    Role,
    Simple,
    Value,
    Zipped,
    contents,
    is_exact,
    items_of,
    options_of,
    slot_for,
    varying,
)
from torchmemlint.syntax import ir

_MOST_UNROLLED = {"dict": 32, "other": 4}
"""A loop over no more known items than this is run once for each, so that a dict of losses keeps its keys apart."""


def copy_items(run: Run, box: Box, source: Value, token: Hashable) -> None:
    for position, option in enumerate(options_of(source)):
        if type(option) is Box and box.kind == option.kind == "dict":
            box.is_open |= option.is_open
            box.is_grown |= option.is_grown
            for key, value in list(option.fields.items()):
                run.heap.write(box, key, value)
        elif box.kind == "dict":
            box.is_open = True
            run.heap.write(box, (LOOSE, (token, position)), read_item(run, option, PLAIN, run.stack.statement))
        elif not isinstance(option, Simple) and (type(option) is not Box or option.fields):
            run.heap.write(box, (LOOSE, (token, position)), any_element(run, option, run.stack.statement))


def copy_of(run: Run, box: Box, kind: str | None = None) -> Box:
    copy = replace(box, kind=kind or box.kind, fields=dict(box.fields), releases=[], owner=None, attribute=None)
    copy.time, copy.born = run.heap.tick(), run.stack.iterations
    return copy


def slices(at: ir.Node) -> bool:
    return type(at) is ir.Subscript and any(type(index) is ir.Slice for index in at.indices)


def indexes_tensor(data: Data, at: ir.Node) -> bool:
    has_axes = type(at) is ir.Subscript and len(at.indices) > 1
    return data.is_tensor or data.role is Role.ARRAY or has_axes or (slices(at) and bool(data.forward))


def read_item(run: Run, container: Value, key: Value, at: ir.Node) -> Value:
    if type(container) is Either:
        present = [option for option in container.options if type(option) is not Const]
        return run.join([read_item(run, option, key, at) for option in present] or [NOTHING])
    if isinstance(container, Simple):
        return Plain(varies=varying([container, key]))
    if type(container) is Instance and container.cls.method("__getitem__") and not container.is_module:
        return run.call_method(container, "__getitem__", Arguments(at, [key]))
    if type(container) is Data and (container.is_module or container.role is Role.LAYERS):
        return run.data(
            run.place(at), is_module=True, owner=container, is_foreign=container.is_foreign, varies=key.varies
        )
    if type(container) is Data and indexes_tensor(container, at):
        return tensors.index(run, container, key, at)
    if type(container) is Box and slices(at):
        return _slice_of(run, container, key, at)
    if isinstance(container, Holder):
        return _stored_item(run, container, key, at)
    is_of_a_request = type(container) is External and container.name.startswith("flask.request.")
    return Plain(varies=run.stack.loops) if is_of_a_request else run.unknown(at, varies=key.varies)


def _slice_of(run: Run, box: Box, key: Value, at: ir.Node) -> Box:
    bounds = _literal_bounds(at) if box.kind != "dict" else None
    if bounds is not None and is_exact(box):
        return run.sequence(items_of(box)[bounds], box.kind)
    if bounds is not None and box.kind == "tuple" and bounds.start and bounds.stop is None:
        # `(loss, *rest)[1:]` has no loss.
        dropped = {(ITEM, position) for position in range(min(bounds.start, len(box.fields)))}
        box = replace(box, fields={slot: item for slot, item in box.fields.items() if slot not in dropped})
    part = run.box(box.kind, is_open=True, is_fixed=box.is_fixed, varies=key.varies)
    copy_items(run, part, box, at)
    return part


def _literal_bounds(at: ir.Node) -> slice | None:
    index = at.indices[0] if type(at) is ir.Subscript else None
    if type(index) is not ir.Slice or index.step is not None:
        return None
    bounds = [bound.value if type(bound) is ir.Literal else bound for bound in (index.lower, index.upper)]
    return slice(*bounds) if all(bound is None or isinstance(bound, int) for bound in bounds) else None


def _stored_item(run: Run, container: Holder, key: Value, at: ir.Node) -> Value:
    if type(key) is Const and key.value == -1 and container.last is not None:
        return container.last
    if type(key) is Const and isinstance(key.value, int) and key.value < 0 and is_exact(container):
        key = Const(len(items_of(container)) + key.value)
    slot = slot_for(key, None)
    if type(key) is Const and slot in container.fields:
        return container.fields[slot]
    is_keyed = type(key) is Const and (type(container) is Data or getattr(container, "kind", "") == "dict")
    stored = container.fields.items()
    found = [value for place, value in stored if isinstance(place, tuple) and (place[0] == LOOSE or not is_keyed)]
    if type(at) is ir.Subscript and type(spelled := at.indices[0]) is ir.Formatted:
        found = [value for place, value in stored if isinstance(place, tuple) and _may_spell(spelled, place)] or found
    if type(container) is Box and container.factory is not None and (is_keyed or not found):
        return adopt(container, slot, run.call(container.factory, Arguments(at)))
    if type(container) is Instance and not found and container.cls.method("__missing__"):
        return run.call_method(container, "__missing__", Arguments(at, [key]))
    if type(container) is Data and (is_keyed or not found):
        item = tensors.part(run, container, slot, at)
        item.varies |= key.varies
        return item
    if found:
        return run.join(found)
    unknown = run.unknown(at, varies=key.varies)
    return adopt(container, slot, unknown) if container.is_foreign else unknown


def _may_spell(key: ir.Formatted, slot: tuple[Hashable, ...]) -> bool:
    """`f"{name}_size"` is not "loss"."""
    texts = (part.value for part in key.parts if type(part) is ir.Literal and isinstance(part.value, str))
    return slot[0] == LOOSE or all(text in str(slot[1]) for text in texts)


def adopt(container: Holder, slot: Hashable, item: Value) -> Value:
    """An item that is made on first use lives as long as its container."""
    if isinstance(item, Holder) and item.time > container.time:
        item.time, item.born, item.owner = container.time, container.born, container
        item.is_foreign |= container.is_foreign
    container.fields[slot] = item
    return item


def exact_elements(run: Run, iterable: Value) -> list[Value] | None:
    """Every element, where they are few and known one by one."""
    if type(iterable) is Zipped and iterable.kind in ("items", "values", "enumerate") and iterable.parts:
        source = iterable.parts[0]
        elements = exact_elements(run, source)
        if elements is None or type(source) is not Box:
            return None
        if iterable.kind == "enumerate":
            return [run.sequence([Const(index), element]) for index, element in enumerate(elements)]
        values = items_of(source)
        return (
            values if iterable.kind == "values" else [run.sequence(pair) for pair in zip(elements, values, strict=True)]
        )
    if type(iterable) is not Box or not is_exact(iterable):
        return None
    keys = [key[1] for key in iterable.fields if isinstance(key, tuple)]
    if not 0 < len(keys) <= _MOST_UNROLLED.get(iterable.kind, _MOST_UNROLLED["other"]):
        return None
    return [Const(key) for key in keys] if iterable.kind == "dict" else items_of(iterable)


def any_element(run: Run, iterable: Value, at: ir.Node, loop: Loop | None = None) -> Value:
    return run.join([_element(run, option, at, loop) for option in options_of(iterable)] or [NOTHING])


def _new_in(loop: Loop | None) -> frozenset[Loop]:
    return frozenset([loop]) if loop and loop.kind is not LoopKind.FIXED else NO_LOOPS


def _element(run: Run, iterable: Value, at: ir.Node, loop: Loop | None) -> Value:
    if type(iterable) is Instance and not iterable.is_module and iterable.cls.method("__iter__"):
        iterator = run.call_method(iterable, "__iter__", Arguments(at))
        iterable = iterator if isinstance(iterator, (Generator, Instance, Box)) else iterable
    if type(iterable) is Instance and iterable.cls.method("__next__"):
        return _next_of(run, iterable, at, loop)
    if type(iterable) is Generator:
        return _varied(iterable.produce(at, loop), _new_in(loop))
    if type(iterable) is Zipped:
        return _zipped_element(run, iterable, at, loop)
    if isinstance(iterable, Simple):
        is_position = type(iterable) is Plain and iterable.is_range and iterable.key_of is not None
        return Plain(
            varies=_new_in(loop),
            key_of=getattr(iterable, "key_of", None) if is_position else None,
            is_position=is_position,
        )
    if type(iterable) is Box:
        if iterable.kind == "dict":
            return Plain(key_of=iterable, varies=_new_in(loop))
        found = [_as_element(item, _new_in(loop)) for stored in items_of(iterable) for item in options_of(stored)]
        if any(contents(item) or isinstance(item, Holder) for item in found) or (found and not iterable.is_open):
            return run.join(found)
    elif type(iterable) is Data:
        if iterable.role in (Role.PARAMETERS, Role.LAYERS) or iterable.is_module:
            return _member(run, iterable, at)
        if _is_result_of_a_step(iterable, loop):
            return tensors.part(run, iterable, (LOOSE, None), at)
    return run.unknown(at, varies=_new_in(loop) | iterable.varies)


def _next_of(run: Run, iterator: Instance, at: ir.Node, loop: Loop | None) -> Value:
    """Unless it computes something with a model, it is taken for any other source of batches."""
    element = run.call_method(iterator, "__next__", Arguments(at))
    is_result = any(data.forward for data in contents(element))
    return element if is_result else run.unknown(at, varies=_new_in(loop) | iterator.varies)


def _zipped_element(run: Run, zipped: Zipped, at: ir.Node, loop: Loop | None) -> Value:
    if zipped.kind in ("zip", "enumerate"):
        parts = [any_element(run, part, at, loop) for part in zipped.parts]
        return run.sequence([Plain(varies=_new_in(loop)), *parts] if zipped.kind == "enumerate" else parts)
    if zipped.kind == "chain":
        return run.join([any_element(run, part, at, loop) for part in zipped.parts] or [NOTHING])
    source = zipped.parts[0]
    is_checkpoint = type(source) is Data and source.role is Role.CHECKPOINT
    key = Plain(
        key_of=source if isinstance(source, Holder) else None, varies=source.varies if is_checkpoint else _new_in(loop)
    )
    value = read_item(run, source, key, at)
    if _new_in(loop):
        value = run.join([_as_element(option, _new_in(loop)) for option in options_of(value)] or [value])
    return {"values": value, "keys": key}.get(zipped.kind) or run.sequence([key, value])


def _as_element(item: Value, varies: frozenset[Loop]) -> Value:
    """One stored value stands for all the items that its line stored, so it differs from iteration to iteration."""
    if type(item) is Data and varies and not (item.forward or item.is_module or item.hook or item.fields):
        return replace(item, varies=item.varies | varies, fields={})
    if type(item) is Box and varies and item.kind == "tuple":
        fields = {key: _as_element(part, varies) for key, part in item.fields.items() if part is not item}
        return replace(item, fields=fields, varies=item.varies | varies)
    return Plain(varies=varies) if isinstance(item, Simple) else item


def _varied(value: Value, varies: frozenset[Loop]) -> Value:
    """The numbers that a generator yields are new on each of its consumer's iterations."""
    if type(value) is Box and value.kind == "tuple":
        value.fields = {key: _varied(item, varies) for key, item in value.fields.items()}
    return Plain(varies=value.varies | varies) if type(value) is Plain else value


def _is_result_of_a_step(iterable: Data, loop: Loop | None) -> bool:
    """An unknown that was made outside every loop is a source of batches instead."""
    if iterable.role is Role.LOADER:
        return False
    is_old = loop is not None and not iterable.born and not (iterable.node and iterable.node.proof)
    return bool(iterable.is_tensor or iterable.forward or (iterable.node and iterable.node.from_call and not is_old))


def _member(run: Run, collection: Data, at: ir.Node) -> Value:
    """One of a model's parameters or layers."""
    owner = collection.owner if collection.role in (Role.PARAMETERS, Role.LAYERS) and collection.owner else collection
    if collection.role is Role.PARAMETERS:
        member = tensors.parameter(run, at)
        member.is_parameter_sized = True
    else:
        member = run.data(run.place(at), is_module=True, origin="layers")
    if collection.is_module and (known := [item for item in items_of(collection) if type(item) is Instance]):
        return run.join(known)
    member.owner, member.born, member.is_foreign = owner, owner.born, owner.is_foreign
    is_named = collection.attribute is not None and collection.attribute.startswith("named_")
    return run.sequence([Plain(), member]) if is_named else member


def length_of(iterable: Value) -> tuple[LoopKind, int | None]:
    """What kind of loop iterates over it, and how often where the code says so."""
    if type(iterable) is not Either:
        return _length(iterable)
    found = {_length(option) for option in iterable.options}
    kinds = {kind for kind, _ in found}
    return found.pop() if len(found) == 1 else (kinds.pop() if len(kinds) == 1 else LoopKind.UNKNOWN, None)


def _length(iterable: Value) -> tuple[LoopKind, int | None]:
    if type(iterable) is Generator and iterable.over is not None:
        return length_of(iterable.over)
    if type(iterable) is Zipped:
        parts = [length_of(part) for part in iterable.parts]
        if iterable.kind in ("zip", "enumerate", "chain"):
            order = [*LoopKind][:: -1 if iterable.kind == "chain" else 1]
            kind, count = min(parts, key=lambda part: order.index(part[0]), default=(LoopKind.UNKNOWN, None))
            return kind, None if iterable.kind == "chain" else count
        return parts[0] if isinstance(iterable.parts[0], Box) else (LoopKind.FIXED, None)
    if type(iterable) is Box:
        is_short = not iterable.is_grown if iterable.kind == "dict" else iterable.is_fixed
        return LoopKind.FIXED if is_short else LoopKind.UNKNOWN, iterable.count
    if type(iterable) is Plain and iterable.is_range:
        return LoopKind.FIXED if iterable.is_short else LoopKind.COUNT, iterable.count
    if is_loader(iterable):
        return LoopKind.LOADER, None
    is_layers = type(iterable) is Data and iterable.role in (Role.PARAMETERS, Role.LAYERS)
    is_short = is_layers or (isinstance(iterable, Holder) and iterable.is_module)
    return LoopKind.FIXED if is_short else LoopKind.UNKNOWN, iterable.count if type(iterable) is Plain else None


def is_loader(value: Value) -> bool:
    if type(value) is Instance:
        return any(base.endswith("DataLoader") for base in value.cls.outside_bases)
    return type(value) is Data and value.role is Role.LOADER
