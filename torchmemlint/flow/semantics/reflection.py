"""The built-ins that reach attributes, types and variables by name."""

from __future__ import annotations

from functools import lru_cache

from torchmemlint.flow.semantics import containers, items, records
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    ITEM,
    NONE,
    PLAIN,
    Arguments,
    ClassRef,
    Const,
    Data,
    Holder,
    Package,
    Value,
)
from torchmemlint.index import symbols
from torchmemlint.syntax import ir
from torchmemlint.syntax.outline import ImportedName


def local_variables(run: Run, name: str, arguments: Arguments) -> Value | None:
    """In a loop, as for a callback. Elsewhere it mostly gathers a constructor's settings."""
    variables = run.stack.frame.fields.items()
    return run.box("dict", fields={(ITEM, key): value for key, value in variables}) if run.stack.iterations else None


def get_attribute(run: Run, name: str, first: Value, arguments: Arguments) -> Value:
    attribute, at = arguments.get(1), arguments.call
    if isinstance(attribute, Const) and isinstance(attribute.value, str):
        return run.join([run.read_attribute(first, attribute.value, at), *arguments.positional[2:]])
    run.escape([first])
    if isinstance(first, Data) and first.is_module:
        return items.read_item(run, first, PLAIN, at)
    fields = first.fields.items() if isinstance(first, Holder) else ()
    set_by_name = [value for key, value in fields if isinstance(key, tuple) and _may_name_the_same(at, key[1])]
    return run.join([*set_by_name, run.unknown(at)])


def _may_name_the_same(reading: ir.Node, writing: object) -> bool:
    """`getattr(self, f"scale_{i}")` does not read what `setattr(self, f"bias_{i}", x)` wrote."""
    one, other = _start_of_name(reading), _start_of_name(writing)
    return one.startswith(other) or other.startswith(one)


def _start_of_name(call: object) -> str:
    name = call.arguments[1].value if isinstance(call, ir.Call) and call.arguments[1:] else None
    first = name.parts[0] if isinstance(name, ir.Formatted) and name.parts else None
    return str(first.value) if isinstance(first, ir.Literal) else ""


def set_attribute(run: Run, name: str, first: Value, arguments: Arguments) -> Value | None:
    attribute, value = arguments.get(1), arguments.get(2)
    if attribute is None or value is None:
        return None
    subject, source = arguments.source_of(first), arguments.source_of(value)
    if isinstance(attribute, Const) and subject is not None:
        run.write_attribute(first, _as_attribute(arguments.call, subject, str(attribute.value)), value, source)
    elif isinstance(first, ClassRef) and subject is not None and isinstance(value, Const):
        for field in first.cls.fields:  # Any of them may be the one that is reset.
            run.write_attribute(first, _as_attribute(arguments.call, subject, field), value, source)
    elif isinstance(first, Holder):
        containers.write_keyed(run, first, attribute, value, arguments.call, subject, source)
    else:
        return None
    return NONE


@lru_cache(maxsize=1024)
def _as_attribute(call: ir.Node, subject: ir.Expr, name: str) -> ir.Attribute:
    """The same node on every pass, since that is how a statement is told to take in its own past."""
    return ir.Attribute(call.start, call.end, subject, name)


def type_of(run: Run, name: str, first: Value, arguments: Arguments) -> Value:
    return records.type_of(first) or run.unknown(arguments.call)


def import_module(run: Run, name: str, first: Value, arguments: Arguments) -> Value | None:
    dotted = first.value if isinstance(first, Const) and not first.is_setting else None
    if not isinstance(dotted, str) or not all(map(str.isidentifier, dotted.split("."))):
        return None
    found = run.index.symbols.imported(run.stack.frame.module, ImportedName(dotted, dotted))
    return Package(found.stem) if isinstance(found, symbols.Package) else None
