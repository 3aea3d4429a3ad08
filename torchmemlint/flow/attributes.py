"""Reading and writing attributes."""

from __future__ import annotations

from dataclasses import replace

from torchmemlint.flow import assignments, containers, functions, hints, models, names, operations, tensors
from torchmemlint.flow.classes import receiver_name
from torchmemlint.flow.events import AttributeWrite, GradientReset
from torchmemlint.flow.graph import Link
from torchmemlint.flow.run import Run
from torchmemlint.flow.values import (
    NOTHING,
    PLAIN,
    Arguments,
    Box,
    ClassRef,
    Const,
    Data,
    Either,
    External,
    Frame,
    Func,
    Holder,
    Instance,
    Package,
    Partial,
    Plain,
    Role,
    Super,
    Value,
    options_of,
    truth,
)
from torchmemlint.syntax import ir
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition


def read(run: Run, value: Value, name: str, at: ir.Node) -> Value:
    if isinstance(value, External):
        return External(f"{value.name}.{name}")
    if isinstance(value, Either):
        present = [option for option in value.options if not (isinstance(option, Const) and option.value is None)]
        return run.join([read(run, option, name, at) for option in present] or [NOTHING])
    if isinstance(value, (Const, Plain)):
        return Plain(varies=value.varies)
    if isinstance(value, Holder) and name in value.fields and not (isinstance(value, Data) and name == "data"):
        return value.fields[name]
    if isinstance(value, Data):
        return _of_data(run, value, name, at)
    if isinstance(value, Instance):
        return _of_instance(run, value, name, at)
    if isinstance(value, Box) and name in containers.ADDING:
        return Partial(External(f"builtins.list.{name}"), [value], {})
    if isinstance(value, Package):
        member = run.project.member(value, name)
        if isinstance(member, Module):
            return names.top_level(run, member, name, at)
        if member is not None:
            return member
    if isinstance(value, ClassRef) and (method := value.cls.method(name)):
        return bound(run, method, value)
    if isinstance(value, Super) and (method := value.receiver.cls.method(name, after=value.after)):
        return bound(run, method, value.receiver)
    run.escape([value], is_likely_pure=True)
    return run.unknown(at)


def bound(run: Run, member: tuple[Module, Definition], through: Instance | ClassRef) -> Value:
    module, definition = member
    if definition.is_class:
        return run.project.defined(module, definition)
    if "classmethod" in definition.decorators:
        return Func(module, definition, receiver=ClassRef(through.cls))
    takes_self = isinstance(through, Instance) and "staticmethod" not in definition.decorators
    return Func(module, definition, receiver=through if takes_self else None)


def _of_data(run: Run, data: Data, name: str, at: ir.Node) -> Value:
    if name in operations.TENSOR_ATTRIBUTES and not data.is_module and name != "grad_fn":
        data.is_tensor |= name != "requires_grad" or data.role is Role.PARAMETER
    if (name in operations.TENSOR_ATTRIBUTES or name == "backward") and data.node is not None:
        data.node.exposed = True  # Detaching it would change what this reads.
    if name in operations.PLAIN_ATTRIBUTES:
        return PLAIN
    if name == "data" and (data.is_tensor or data.forward or (data.node and (data.node.from_call or data.node.proof))):
        return tensors.detached(run, data, at)
    if name == "grad":
        return run.data(run.place(at), is_tensor=True, role=Role.GRADIENT, owner=data)
    if name in ("T", "mT", "real") or (name == "values" and data.is_tensor):
        return tensors.view(run, data, at)
    if name == "indices" and data.is_tensor:
        return tensors.integer(run, [data], at)
    if data.is_module:
        if name == "module":
            return data
        member = tensors.parameter(run, at) if name in ("weight", "bias") else run.data(run.place(at))
        member.owner, member.attribute, member.time, member.born = data, name, data.time, data.born
        member.is_foreign = data.is_foreign
        data.fields[name] = member
        return member
    member = tensors.part(run, data, name, at)
    if name in ("weight", "bias") and data.forward is None:
        member.role = Role.PARAMETER
    return member


def _of_instance(run: Run, instance: Instance, name: str, at: ir.Node) -> Value:
    cls = instance.cls
    if method := cls.method(name):
        function = bound(run, method, instance)
        if isinstance(function, Func) and any(decorator.endswith("property") for decorator in method[1].decorators):
            return functions.invoke(run, function, Arguments(at))
        return function
    if name == "training" and instance.is_module:
        evaluating = models.is_evaluating(instance)
        return PLAIN if evaluating is None else Const(not evaluating)
    if name == "module" and instance.is_module and not cls.assignments(name, in_setup=True):
        return instance
    instance.fields[name] = NOTHING  # Ends a definition in terms of itself.
    value = _defined_value(run, instance, name)
    if value is NOTHING or all(isinstance(option, Const) and option.value is None for option in options_of(value)):
        value = names.outside_value(run, instance, at)
        value.is_tensor = instance.is_module and cls.mentions(r"register_buffer\(") and _is_buffer(instance, name)
    for option in options_of(value):
        if isinstance(option, Holder):
            _attach(option, instance, name)
    instance.fields[name] = value
    return value


def _is_buffer(instance: Instance, name: str) -> bool:
    texts = (
        ancestor.module.text[ancestor.definition.start : ancestor.definition.end] for ancestor in instance.cls.lineage
    )
    return any(f"register_buffer({quote}{name}{quote}" in "".join(text.split()) for text in texts for quote in "'\"")


def _defined_value(run: Run, instance: Instance, name: str) -> Value:
    cls = instance.cls
    in_setup = [] if instance.initialised else cls.assignments(name, in_setup=True)
    found = in_setup or cls.assignments(name, in_setup=False)
    if found and (in_setup or instance.is_foreign or not instance.initialised):
        module, method, _ = found[0]
        frame = Frame(time=-1, born=(), module=module, function=method, receiver=instance, is_foreign=True)
        frame.fields[receiver_name(module, method)] = instance
        return names.defined_elsewhere(
            run, frame, [offset for _, other, offset in found if other is method], instance, name
        )
    for ancestor in cls.lineage:
        if name in ancestor.definition.fields:
            frame = Frame(time=-1, born=(), module=ancestor.module, function=ancestor.definition)
            return names.defined_elsewhere(run, frame, [ancestor.definition.fields[name]], instance, name)
    return NOTHING


def _attach(value: Holder, owner: Holder, name: str) -> None:
    if value.owner is None and value is not owner:
        value.owner, value.attribute = owner, name
    elif value.attribute is None and isinstance(value, Box):
        value.attribute = name
    if isinstance(owner, Instance) and ((isinstance(value, Data) and not value.is_tensor) or value.is_module):
        hints.learn_from_class(value, owner, name)


def write(run: Run, receiver: Value, target: ir.Attribute, value: Value, source: ir.Expr | None) -> None:
    name = target.name
    for holder in options_of(receiver):
        if not isinstance(holder, Holder):
            continue
        place = run.place(target)
        stored, tap = value, None
        if isinstance(value, Data) and value.node and value.forward and not value.is_module:
            tap = run.node(Link.SAME, [value.node], place)
            stored = replace(value, node=tap, shares=value.shares or value, fields={})
        run.events.attribute_writes.append(AttributeWrite(place, holder, target, value, source, tap))
        if isinstance(holder, Data) and name == "requires_grad":
            tensors.set_requires_grad(run, holder, truth(value), target)
        elif isinstance(holder, Data) and name == "grad":
            if isinstance(value, Const) and value.value is None:
                run.events.gradient_resets.append(GradientReset(place, holder, to_none=True, by_hand=True))
        elif not (isinstance(holder, Data) and name == "data"):
            for option in options_of(stored):
                if isinstance(option, Holder):
                    _attach(option, holder, name)
                if isinstance(option, Box) and not option.fields and run.is_initialising:
                    option.born = holder.born
            assignments.write_slot(run, holder, name, stored, target, source)
