"""Taking dataclasses, named tuples and namespaces apart, and copying them with changes."""

from __future__ import annotations

from collections.abc import Hashable

from msgspec.structs import replace

from torchmemlint.flow.semantics import items
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    ITEM,
    Arguments,
    Box,
    ClassRef,
    Const,
    External,
    Holder,
    Instance,
    Value,
    varying,
)


def _attributes(record: Value) -> dict[str, Value] | None:
    """None unless all of them are known."""
    is_known = isinstance(record, Box) or (isinstance(record, Instance) and not record.is_module)
    if not is_known or not isinstance(record, Holder) or record.is_foreign:
        return None
    return {name: value for name, value in record.fields.items() if isinstance(name, str)}


def as_dict(run: Run, record: Value) -> Box | None:
    """`vars(record)` and `record._asdict()`."""
    if not (attributes := _attributes(record)):
        return None
    fields: dict[Hashable, Value] = {(ITEM, name): value for name, value in attributes.items()}
    return run.box("dict", fields=fields, varies=varying(fields.values()))


def replaced(run: Run, record: Value, changes: dict[str, Value]) -> Value | None:
    """`dataclasses.replace(record, ...)` and `record._replace(...)`."""
    if not isinstance(record, (Box, Instance)) or (attributes := _attributes(record)) is None:
        return None
    order = record.cls.fields if isinstance(record, Instance) else list(attributes)
    fields = dict(record.fields)
    for name, value in changes.items():
        fields[name] = value
        if name in order and (ITEM, order.index(name)) in fields:
            fields[ITEM, order.index(name)] = value
    return replace(record, fields=fields, releases=[], time=run.heap.tick(), born=run.stack.iterations)


def fields_of(run: Run, record: Value) -> Value | None:
    """`dataclasses.fields(record)`."""
    if not isinstance(record, (Instance, ClassRef)):
        return None
    return run.sequence(run.box("tuple", fields={"name": Const(name)}) for name in record.cls.fields)


def type_of(value: Value) -> Value | None:
    """So that `type(old)(items)` builds a container, and `type(self).shared` is the class's."""
    if isinstance(value, Instance):
        return ClassRef(value.cls)
    is_plain_container = isinstance(value, Box) and value.kind != "future" and not _attributes(value)
    return External(f"builtins.{value.kind}") if is_plain_container and isinstance(value, Box) else None


def call_method(run: Run, record: Value, name: str, arguments: Arguments) -> Value | None:
    """Of a named tuple."""
    if name == "_replace" and not arguments.spread:
        return replaced(run, record, arguments.keywords)
    return as_dict(run, record) if name == "_asdict" else None


def pick(run: Run, getter: str, arguments: Arguments) -> Value:
    """What `itemgetter` or `attrgetter` gave is called. The keys come first, and the subject last."""
    *keys, subject = arguments.positional
    parts = [
        run.read_attribute(subject, key.value, arguments.call)
        if getter == "attrgetter" and isinstance(key, Const) and isinstance(key.value, str)
        else items.read_item(run, subject, key, arguments.call)
        for key in keys
    ]
    return parts[0] if len(parts) == 1 else run.sequence(parts)
