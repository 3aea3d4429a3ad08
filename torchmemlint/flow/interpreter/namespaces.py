"""The attributes of classes, modules and functions. They are kept among their file's globals."""

from __future__ import annotations

from collections.abc import Hashable

from torchmemlint.flow.interpreter import names
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import NOTHING, Box, ClassRef, Frame, Func, Holder, Package, Value
from torchmemlint.index import symbols
from torchmemlint.index.classes import ClassInfo


def of_function(run: Run, function: Func) -> Holder:
    """What is set on a function, as in `log.rows = []`."""
    top = run.heap.globals_of(function.module)
    found = top.fields.setdefault(function.source, Holder(time=top.time, born=top.born))
    assert isinstance(found, Holder)
    return found


def _class_slot(run: Run, cls: ClassInfo, name: str) -> tuple[Frame, str]:
    return run.heap.globals_of(cls.module), f"{cls.definition.name}.{name}"


def of_class(run: Run, cls: ClassInfo, name: str) -> Value | None:
    """What a class body assigns, or later code sets on the class, is one object for it and all its instances."""
    for ancestor in cls.lineage:
        top, key = _class_slot(run, ancestor, name)
        if key not in top.fields and name in ancestor.definition.usage.writes:
            top.fields[key] = NOTHING  # Ends a definition in terms of itself.
            frame = Frame(time=-1, born=(), module=ancestor.module, function=ancestor.definition)
            frame.fields.update(
                (member.name, Func(ancestor.module, member))
                for member in ancestor.definition.members.values()
                if not member.is_class and member.name in ancestor.definition.usage.reads
            )
            top.fields[key] = names.defined_elsewhere(run, frame, name, top)
            if isinstance(shared := top.fields[key], Box):
                shared.attribute = name
        if key in top.fields:
            return None if top.fields[key] is NOTHING else top.fields[key]
    return None


def slot_for_writing(run: Run, owner: Value, name: str) -> tuple[Holder, Hashable] | None:
    """Where `Stats.total = ...` or `state.total = ...` goes, for a class or a module of the project."""
    if type(owner) is ClassRef:
        return _class_slot(run, owner.cls, name)
    module = run.index.symbols.module_of(symbols.Package(owner.stem)) if type(owner) is Package else None
    return (run.heap.globals_of(module), name) if module else None
