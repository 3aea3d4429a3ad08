"""Reading and writing attributes."""

from __future__ import annotations

from functools import lru_cache

from msgspec.structs import replace

from torchmemlint.flow.interpreter import names, namespaces, screening
from torchmemlint.flow.semantics import (
    containers,
    evidence,
    freezing,
    guessing,
    items,
    keeping,
    kinds,
    models,
    operations,
    pipelines,
    records,
    slots,
    tensors,
)
from torchmemlint.flow.state.events import AttributeWrite, GradientReset
from torchmemlint.flow.state.graph import Link
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    NOTHING,
    PLAIN,
    TRUE,
    Arguments,
    Box,
    ClassRef,
    Const,
    Data,
    Device,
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
    Simple,
    Super,
    Value,
    contents,
    is_computed,
    is_none,
    options_of,
    outlives,
    parts_of,
    truth,
)
from torchmemlint.index import symbols
from torchmemlint.index.classes import ADDING, ClassInfo, keeps_something
from torchmemlint.syntax import ir
from torchmemlint.syntax.outline import Definition


def read(run: Run, value: Value, name: str, at: ir.Node) -> Value:
    if type(value) is External:
        return External(f"{value.name}.{name}")
    if name == "components" and isinstance(value, Holder) and pipelines.is_pipeline(value):
        value.frozen = True  # A loop over them, which is not followed, may do just that.
    if isinstance(value, Holder) and name in value.fields and not (type(value) is Data and name == "data"):
        return value.fields[name]
    if type(value) is Data:
        return _of_data(run, value, name, at)
    if type(value) is Instance:
        return _of_instance(run, value, name, at)
    if type(value) is Either:
        present = [option for option in value.options if not is_none(option)]
        return run.join([read(run, option, name, at) for option in present] or [NOTHING])
    if isinstance(value, Simple):
        return Plain(varies=value.varies, is_about_device=type(value) is Plain and value.is_about_device)
    if (found := _of_namespace(run, value, name, at)) is not None:
        return found
    run.escape([value], is_likely_pure=True)
    return run.unknown(at, varies=value.varies)


def _of_namespace(run: Run, value: Value, name: str, at: ir.Node) -> Value | None:
    if type(value) is Box and value.has_items_as_attributes and name not in containers.METHODS:
        return items.read_item(run, value, Const(name), at)
    if type(value) is Box and name in ADDING:
        return Partial(External(f"builtins.list.{name}"), [value], {})
    if type(value) is Box and name in ("__class__", "__dict__"):
        return records.type_of(value) if name == "__class__" else records.as_dict(run, value)
    if type(value) is Func and name == "__name__" and isinstance(value.source, Definition):
        return Const(value.source.name)
    if type(value) is Func and value.receiver is None:
        return namespaces.of_function(run, value).fields.get(name)
    if type(value) is Package:
        member = run.index.symbols.member(symbols.Package(value.stem), name)
        return member and names.value_of(run, member, at)
    if type(value) is ClassRef:
        method = value.cls.method(name)
        return _member(run, method, value) if method else namespaces.of_class(run, value.cls, name)
    if type(value) is Super and (method := value.receiver.cls.method(name, after=value.after)):
        return _member(run, method, value.receiver)
    return None


def _member(run: Run, member: symbols.Defined, through: Instance | ClassRef) -> Value:
    return ClassRef(run.index.class_info(*member)) if member.definition.is_class else kinds.bound(member, through)


def _of_data(run: Run, data: Data, name: str, at: ir.Node) -> Value:
    if data.hook is not None and name == "remove":
        data.hook.handle_escapes = True  # As in `stack.callback(handle.remove)`.
    if data.acts_as is not None and not data.is_module and data.acts_as.cls.has(name):
        return read(run, data.acts_as, name, at)
    if data.origin and pipelines.has_model(data, name):
        return pipelines.model_of(run, data, name, at)
    if name in operations.TENSOR_ATTRIBUTES and not data.is_module and name != "grad_fn":
        data.is_tensor |= name != "requires_grad" or data.role is Role.PARAMETER
    if name == "training" and data.is_module and (evaluating := models.is_evaluating(data)) is not None:
        return Const(not evaluating)
    if name == "device" and data.origin.startswith("torch.") and data.is_tensor and data.device is Device.UNKNOWN:
        return Const("cpu", is_setting=True)  # Of a tensor that was just made, with no device named.
    if name in operations.PLAIN_ATTRIBUTES:
        return Plain(is_about_device=True) if name in ("device", "is_cuda") else PLAIN
    if (result := _of_tensor(run, data, name, at)) is not None:
        return result
    if not data.is_module:
        guessing.learn_from_output(run, data, name)
        member = tensors.part(run, data, name, at)
        if name in ("weight", "bias") and data.forward is None:
            member.role = Role.PARAMETER
        return member
    if name == "module":
        return data
    member = tensors.parameter(run, at) if name in ("weight", "bias") else run.data(run.place(at))
    member.owner, member.attribute, member.time, member.born = data, name, data.time, data.born
    member.is_foreign = data.is_foreign
    data.fields[name] = member
    return member


def _of_tensor(run: Run, data: Data, name: str, at: ir.Node) -> Value | None:
    if name == "data" and (data.is_tensor or data.forward or (data.node and (data.node.from_call or data.node.proof))):
        return tensors.detached(run, data, at)
    if name == "grad":
        return run.data(
            run.place(at), is_tensor=True, role=Role.GRADIENT, owner=data, is_parameter_sized=data.is_parameter_sized
        )
    if name in ("T", "mT", "real") or (name == "values" and data.is_tensor):
        return tensors.view(run, data, at)
    return tensors.integer(run, [data], at) if name == "indices" and data.is_tensor else None


def _of_method(run: Run, instance: Instance, method: symbols.Defined, at: ir.Node) -> Value:
    member, decorators = _member(run, method, instance), method.definition.decorators
    if type(member) is not Func or not any(name.endswith("property") for name in decorators):
        return member
    value = run.call(member, Arguments(at))
    if isinstance(value, Holder) and any(name.endswith("cached_property") for name in decorators):
        _attach(value, instance, method.definition.name)
        instance.fields[method.definition.name] = value
    return value


def _shared(run: Run, instance: Instance, name: str) -> Value | None:
    """What the class has under a name that no method assigns. A dataclass's fields are each object's own."""
    cls = instance.cls
    return None if cls.is_dataclass or cls.writers(name) else namespaces.of_class(run, cls, name)


def _computed(run: Run, instance: Instance, name: str, at: ir.Node) -> Value | None:
    """What Python works out on each reading: a function that was set on the class, a descriptor, `__getattr__`."""
    cls, shared = instance.cls, _shared(run, instance, name)
    if type(shared) is Func and shared.receiver is None:
        return replace(shared, receiver=instance)
    if type(shared) is Partial and type(shared.callee) is Func and shared.callee.receiver is None:
        return replace(shared, callee=replace(shared.callee, receiver=instance)) if shared.is_method else shared
    if type(shared) is Instance and shared.cls.method("__get__"):
        return run.call_method(shared, "__get__", Arguments(at, [instance, ClassRef(cls)]))
    if name == "__class__":
        return ClassRef(cls)
    if shared is None and is_forwarded(instance, name):
        found = run.call_method(instance, "__getattr__", Arguments(at, [Const(name)]))
        return None if found is NOTHING else found
    return None


def is_forwarded(instance: Instance, name: str) -> bool:
    """Only `__getattr__` can give it. A library's base class, a model's above all, may have any attribute itself."""
    cls = instance.cls
    return not (cls.outside_bases or name.startswith("_") or cls.has(name)) and cls.method("__getattr__") is not None


def is_provided(run: Run, instance: Instance, name: str) -> bool:
    """By the project's own code, as opposed to a base class outside it."""
    if name in instance.fields or instance.cls.has(name) or is_forwarded(instance, name):
        return True
    return namespaces.of_class(run, instance.cls, name) is not None


def _of_instance(run: Run, instance: Instance, name: str, at: ir.Node) -> Value:
    cls = instance.cls
    if method := cls.method(name):
        return _of_method(run, instance, method, at)
    if (computed := _computed(run, instance, name, at)) is not None:
        return computed
    if name == "training" and instance.is_module:
        evaluating = models.is_evaluating(instance)
        return PLAIN if evaluating is None else Const(not evaluating)
    if name == "module" and instance.is_module and not (cls.writers(name, in_setup=True) or name in cls.fields):
        return instance
    instance.fields[name] = NOTHING  # Ends a definition in terms of itself.
    value = _defined_value(run, instance, name)
    if value is NOTHING or all(map(is_none, options_of(value))):
        is_registered = pipelines.has_model(instance, name)
        value = pipelines.model_of(run, instance, name, at) if is_registered else names.outside_value(run, instance, at)
        value.is_tensor = instance.is_module and _is_buffer(cls, name)
    for option in options_of(value):
        if isinstance(option, Holder):
            _attach(option, instance, name)
            if option.is_module and not instance.initialised and evidence.is_only_evaluated(cls, name):
                option.fields.setdefault(models.EVALUATING, TRUE)
    instance.fields[name] = value
    return value


def _is_buffer(cls: ClassInfo, name: str) -> bool:
    registering = [found for found in cls.methods() if "self.register_buffer" in found.definition.usage.calls]
    return any(name in _buffers_of(method) for method in registering)


@lru_cache(maxsize=1024)
def _buffers_of(method: symbols.Defined) -> set[object]:
    nodes = ir.walk(method.module.body(method.definition))
    calls = (node for node in nodes if ir.called_name(node) == "register_buffer")
    keys = (call.arguments[0].value for call in calls if type(call) is ir.Call and call.arguments)
    return {key.value for key in keys if type(key) is ir.Literal}


def _defined_value(run: Run, instance: Instance, name: str) -> Value:
    """What the class's methods assign, set-up first. `self.net = None` there says nothing, so the others then count."""
    cls = instance.cls
    in_setup = [] if instance.initialised else cls.writers(name, in_setup=True)[:1]
    later = cls.writers(name, in_setup=False) if instance.is_foreign or not instance.initialised else []
    for module, method in (*in_setup, *later):
        frame = Frame(time=-1, born=(), module=module, function=method, receiver=instance, is_foreign=True)
        frame.fields[method.receiver] = instance
        value = names.defined_elsewhere(run, frame, f"{method.receiver}.{name}", instance)
        is_running = any(each.function is method for each in (*run.stack.frames, run.stack.frame))
        if not all(map(is_none, options_of(value))) and (
            not in_setup or method is in_setup[0].definition or (not is_running and _is_model(value))
        ):
            return value
    declaring = next((ancestor for ancestor in cls.lineage if name in ancestor.definition.usage.writes), None)
    if declaring is None or not declaring.is_dataclass:
        return namespaces.of_class(run, cls, name) or NOTHING
    frame = Frame(time=-1, born=(), module=declaring.module, function=declaring.definition)
    return names.defined_elsewhere(run, frame, name, instance)


def _is_model(value: Value) -> bool:
    return any(isinstance(option, Holder) and option.is_module for option in options_of(value))


def _attach(value: Holder, owner: Holder, name: str) -> None:
    if value.owner is None and value is not owner and not outlives(value, owner):
        value.owner, value.attribute = owner, name
    elif value.attribute is None and type(value) is Box:
        value.attribute = name
    if type(owner) is Instance and (
        (type(value) is Data and not value.is_tensor and value.role is not Role.METRIC) or value.is_module
    ):
        evidence.learn_from_class(value, owner, name)


def write(run: Run, receiver: Value, target: ir.Attribute, value: Value, source: ir.Expr | None) -> None:
    for holder in options_of(receiver):
        if type(holder) is Data and holder.acts_as is not None and not holder.is_module:
            _write(run, holder.acts_as, target, value, source)
        elif type(holder) is Box and holder.has_items_as_attributes:
            containers.write_item(run, holder, Const(target.name), value, target, target.value, source)
        elif isinstance(holder, Holder):
            if not (type(holder) is Instance and _is_intercepted(run, holder, target, value, source)):
                _write(run, holder, target, value, source)
        elif type(holder) is Func and holder.receiver is None and type(value) is Box:
            _write(run, namespaces.of_function(run, holder), target, value, source)
        elif slot := namespaces.slot_for_writing(run, holder, target.name):
            if isinstance(value, Holder):
                value.is_foreign |= not value.is_module and run.start.root is not None
            slots.write_slot(run, *slot, value, target, source)
        elif not isinstance(holder, Simple):
            run.escape([value])


def _is_intercepted(run: Run, instance: Instance, target: ir.Attribute, value: Value, source: ir.Expr | None) -> bool:
    """Calls a property's setter or a descriptor's `__set__`, if there is one."""
    cls, sources = instance.cls, [(source, value)]
    if setter := cls.setter(target.name):
        run.call(kinds.bound(setter, instance), Arguments(target, [value], sources=sources))
        return True
    if (hook := cls.method("__setattr__")) and screening.cuts_graphs(hook.definition):
        _write(run, instance, target, screening.in_doubt(run, value, target), source)
        return True
    if hook and keeps_something(hook.definition) and run.stack.frame.function is not hook.definition:
        run.call(kinds.bound(hook, instance), Arguments(target, [Const(target.name), value], sources=sources))
    is_declared = any(map(is_computed, contents(value))) and target.name in cls.fields and not cls.is_dataclass
    descriptor = namespaces.of_class(run, cls, target.name) if is_declared else None
    if type(descriptor) is Instance and descriptor.cls.method("__set__"):
        run.call_method(descriptor, "__set__", Arguments(target, [instance, value], sources=sources))
        return True
    return False


def _depends_on_the_element(run: Run, flag: ir.Expr | None) -> bool:
    """`weight.requires_grad = name in chosen`, in a loop over the weights, leaves some of them to train."""
    element = run.stack.iterations[-1].element if run.stack.iterations else None
    read = (run.events.last_value(node) for node in ir.walk([flag]) if type(node) is ir.Name)
    return element is not None and any(value in (element, *parts_of(element)) for value in read)


def _write(run: Run, holder: Holder, target: ir.Attribute, value: Value, source: ir.Expr | None) -> None:
    name, place = target.name, run.place(target)
    if (
        type(holder) is Instance
        and run.stack.iterations
        and not holder.is_module
        and holder is not run.stack.frame.receiver
    ):
        keeping.forget_stores_of(run, holder.fields.get(name))
        value = keeping.keep_in_an_element(run, holder, target.value, value, target, source)
    stored, tap = value, None
    if type(value) is Data and value.node and value.forward and not value.is_module:
        tap = run.heap.node(Link.SAME, [value.node], place)
        stored = replace(value, node=tap, shares=value.shares or value, fields={})
    run.events.attribute_writes.append(AttributeWrite(place, holder, target, value, source, tap))
    if type(holder) is Data and name == "requires_grad":
        enabled = True if truth(value) is None and _depends_on_the_element(run, source) else truth(value)
        freezing.set_requires_grad(run, holder, enabled, target)
    elif type(holder) is Data and name == "grad":
        if is_none(value):
            run.events.gradient_resets.append(GradientReset(place, holder, to_none=True, by_hand=True))
    elif not (type(holder) is Data and name == "data"):
        if name == "weight" and type(holder) is Data and type(value) is Data and value.role is Role.PARAMETER:
            holder.frozen = value.node is None  # A fixed kernel, as for a blur.
        for option in options_of(stored):
            if isinstance(option, Holder):
                _attach(option, holder, name)
            if type(option) is Box and not option.fields and run.stack.is_initialising:
                option.born = holder.born
        slots.write_slot(run, holder, name, stored, target, source)
