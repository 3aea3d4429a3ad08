"""TML307: a cache or a reference to itself keeps a module after its last use."""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.checks.candidates import (
    Candidate,
    Dismissed,
    Verdict,
    finding,
    in_checked_file,
    is_here,
    quoted,
    span_of,
    where,
)
from torchmemlint.checks.scale import is_an_application
from torchmemlint.flow.semantics import evidence, kinds, operations
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    Either,
    Func,
    Holder,
    Instance,
    Partial,
    Value,
    contents,
    options_of,
)
from torchmemlint.index.classes import ClassInfo, own_path
from torchmemlint.index.project import Index
from torchmemlint.syntax import ir
from torchmemlint.syntax.outline import Definition, last_name, steps_of

_CACHES = ("functools.lru_cache", "functools.cache")
_EXIT_REGISTERS = {"atexit.register": 0, "weakref.finalize": 1}
"""Each with the position of its callback."""
_TENSOR_METHODS = operations.ONLY_ON_TENSORS | {
    "parameters",
    "eval",
    "cuda",
    "pow",
    "matmul",
    "softmax",
    "register_forward_hook",
}


def check_outline(index: Index) -> Iterator[Verdict]:
    module = index.checked
    for function in module.outline.definitions:
        cached = [index.symbols.outside_name(module, name) in _CACHES for name in function.decorators]
        if any(cached) and not function.is_class and (kept := _cached_object(index, function)):
            decorator = module.function(function).decorators[cached.index(True)]
            line = ir.Node(module.text.rindex("@", 0, decorator.start), decorator.end)
            cls = index.class_of(module, function)
            found = finding(
                "TML307",
                # Most programs keep their data sets to the end anyway.
                "note" if cls and kinds.is_dataset_class(cls) else "warning",
                module,
                line,
                f"The cache on `{function.name}` keeps {kept} that it is called with.",
                "Their tensors stay after every other reference is gone.",
                "Keep the result on the object, as `cached_property` does, or key the cache on plain values.",
            )
            yield Candidate(decorator, found)


def _cached_object(index: Index, function: Definition) -> str | None:
    module = index.checked
    cls = index.class_of(module, function)
    is_method = function.receiver and "classmethod" not in function.decorators
    if cls and is_method and (_is_or_is_mixed_into_a_holder(index, cls) or _is_data_set_of_tensors(index, cls)):
        return f"the `{cls.definition.name}` objects"
    for name in function.parameters:
        types = evidence.annotated_types(index, module, function, name)
        is_tensor = any(getattr(found, "name", "") == "torch.Tensor" for found in types)
        if is_tensor or evidence.is_model_parameter(index, module, function, name):
            return f"the `{name}` arguments"
    return None


def _is_or_is_mixed_into_a_holder(index: Index, cls: ClassInfo) -> bool:
    return holds_tensors(index, cls) or any(map(kinds.is_model_class, index.subclasses(cls)))


def _is_data_set_of_tensors(index: Index, cls: ClassInfo) -> bool:
    """Something other than its fetching of a sample makes tensors."""
    made = (
        index.symbols.outside_name(module, path, method)
        for module, method in cls.methods()
        if method.name != "__getitem__"
        for path in method.usage.calls
    )
    return kinds.is_dataset_class(cls) and any(
        name.startswith("torch.") and last_name(name) in operations.FACTORIES for name in made
    )


def holds_tensors(index: Index, cls: ClassInfo) -> bool:
    """It is a model or a distribution, or its attributes are used as tensors or models."""
    if kinds.is_model_class(cls) or any(base.startswith("torch.distributions.") for base in cls.outside_bases):
        return True
    if kinds.is_dataset_class(cls):
        return False  # One of those lives as long as the program anyway.
    own = [steps_of(path) for path in cls.calls if path.startswith("self.")]
    if any(len(steps) > 2 and not _TENSOR_METHODS.isdisjoint(steps[2:]) for steps in own):
        return True
    for module, method in cls.methods():
        computes = (index.symbols.outside_name(module, path, method) for path in method.usage.calls)
        if any(own_path(method, path) for path in method.usage.writes) and any(
            name.startswith("torch.") and last_name(name) in operations.KNOWN for name in computes
        ):
            return True
    constructor = cls.method("__init__")
    if constructor is None:
        return False
    module, method = constructor
    if any(last_name(path) in ("cuda", "eval") and "." in path for path in method.usage.bare_calls):
        return True  # `self.net = net.cuda()`
    made = (index.symbols.outside_name(module, path, method) for path in method.usage.calls)
    annotated = (
        getattr(found, "name", "")
        for name in method.parameters
        for found in evidence.annotated_types(index, module, method, name)
    )
    return any(
        kinds.is_model_name(name.removesuffix(".from_pretrained"))
        or name.startswith((*operations.MODEL_SOURCES, "torch.optim."))
        or (name.startswith("torch.") and last_name(name) in operations.FACTORIES)
        for name in (*made, *annotated)
    )


def _refers_to(value: Value, instance: Value) -> bool:
    if isinstance(value, Either):
        return any(_refers_to(option, instance) for option in value.options)
    if isinstance(value, Partial):
        return _refers_to(value.callee, instance) or instance in value.positional
    if isinstance(value, Instance) and value is not instance:
        return value.time > getattr(instance, "time", 0) and instance in value.fields.values()
    return isinstance(value, Func) and (value.receiver is instance or instance in value.captured())


def check(run: Run) -> Iterator[Verdict]:
    yield from _hooks_on_graph_nodes(run)
    yield from _kept_until_exit(run)
    # A helper such as `default(value, lambda: ...)` gives what the function returns, and may only seem to give it.
    writes = (
        each
        for each in run.events.attribute_writes
        if not (isinstance(each.value, Either) and ir.called_name(each.source))
    )
    written = [(write.place, write.target, write.holder, write.value) for write in writes]
    hooked = [
        (hook.place, hook.place.node, hook.target.owner, hook.callback)
        for hook in run.events.hooks
        if isinstance(hook.target, Holder) and hook.kind != "tensor" and hook.place.in_constructor
    ]
    reported = set()
    for at, target, owner, value in (*written, *hooked):
        if not isinstance(owner, Instance) or owner.cls in reported or not _refers_to(value, owner):
            continue
        # A base class in another file may store a method that this one hands it.
        is_ours = at.module is run.index.checked or getattr(value, "module", None) is run.index.checked
        place = in_checked_file(run, at) if is_ours else None
        is_closure = all(isinstance(each, Func) and each.receiver is None for each in options_of(value))
        if place is None or at.time > run.events.finished or not (place.in_constructor or is_closure):
            continue
        if not holds_tensors(run.index, owner.cls):
            yield Dismissed("TML307", at, "nothing shows that the object holds tensors")
            continue
        if place.in_constructor and is_an_application(run) and not _is_built_in_a_loop(run.index, owner.cls):
            yield Dismissed("TML307", at, "a script keeps its models and its trainer to the end anyway")
            continue
        reported.add(owner.cls)
        found = finding(
            "TML307",
            "note",
            place.module,
            span_of(place),
            f"{quoted(at, target)} refers back to the object that holds it.",
            "The object and its tensors are freed only when the cycle collector next runs, not when it is dropped.",
            "Give it a `weakref.proxy` of the object."
            if isinstance(value, Instance)
            else "Look the method up when it is called, or hold it through `weakref.WeakMethod`.",
        )
        yield Candidate(target, found)


def _kept_until_exit(run: Run) -> Iterator[Verdict]:
    """`atexit.register(self.close)`, or a finalizer that refers to the object whose end it waits for."""
    for call in run.events.outside_calls:
        if call.name not in _EXIT_REGISTERS or not is_here(run, call.place):
            continue
        callback = call.arguments.get(_EXIT_REGISTERS[call.name], "func")
        owner = callback.receiver if isinstance(callback, Func) else None
        if not isinstance(owner, Instance) or not holds_tensors(run.index, owner.cls):
            continue
        is_one_of_a_kind = is_an_application(run) and not _is_built_in_a_loop(run.index, owner.cls)
        if is_one_of_a_kind or "atexit.unregister" in owner.cls.calls:
            yield Dismissed("TML307", call.place, "it is unregistered, or the script keeps it to the end anyway")
            continue
        found = finding(
            "TML307",
            "note",
            call.place.module,
            call.place.node,
            f"`{call.name}` holds a method of the `{owner.cls.definition.name}`, and with it the object.",
            "The object and its tensors stay until the program exits, whoever drops it.",
            "Register a function that does not refer to the object, or hold it through `weakref.WeakMethod`.",
        )
        yield Candidate(call.place.node, found)


def _is_built_in_a_loop(index: Index, cls: ClassInfo) -> bool:
    """As for each fold or each trial, itself or through the function that builds it."""
    builders = {cls.definition.name} | {scope.name for _, scope in index.sites_calling(cls.definition.name) if scope}
    sites = ((name, site) for name in sorted(builders - {"__init__"}) for site in index.sites_calling(name))
    return any(name in map(last_name, site.module.outline.usage_of(site.scope).loop_calls) for name, site in sites)


def _hooks_on_graph_nodes(run: Run) -> Iterator[Verdict]:
    """The object holds a tensor, the tensor its node, the node the hook and the hook the object."""
    for hook in run.events.hooks:
        place, owner = hook.place, hook.callback
        owners = [
            each
            for each in (
                getattr(owner, "receiver", None),
                *getattr(owner, "positional", ()),
                *(owner.captured() if isinstance(owner, Func) else ()),
            )
            if isinstance(each, Instance)
        ]
        if getattr(hook.target, "attribute", None) != "grad_fn" or not owners or not is_here(run, place):
            continue
        if hook.removals:
            yield Dismissed("TML307", place, f"removed at {where(hook.removals[0])}")
            continue
        tensor = hook.target.owner if isinstance(hook.target, Holder) else None
        is_memoised = place.function is not None and any("cache" in name for name in place.function.decorators)
        is_held = any(
            getattr(tensor, "made", None) is data.made for each in owners[0].fields.values() for data in contents(each)
        )
        if is_held or is_memoised:
            found = finding(
                "TML307",
                "warning",
                place.module,
                place.node,
                f"This hook on a graph node refers to the `{owners[0].cls.definition.name}` that keeps the node's "
                "tensor.",
                "The cycle runs through the graph, where the collector cannot see it, so the object and the "
                "graph are never freed.",
                "Give the hook a `weakref.proxy` of the object.",
            )
            yield Candidate(place.node, found)
