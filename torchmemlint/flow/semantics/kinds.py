"""What kind of thing a class, a library's name or a value is."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

from torchmemlint.flow.semantics.frameworks import framework_of
from torchmemlint.flow.semantics.operations import HOOK_KINDS, TRANSFORMS
from torchmemlint.flow.state.values import (
    PLAIN,
    Box,
    ClassRef,
    Const,
    Data,
    External,
    Func,
    Instance,
    Plain,
    Role,
    Value,
    items_of,
    options_of,
)
from torchmemlint.index.classes import ADDING, ClassInfo, own_path
from torchmemlint.index.symbols import Defined
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition, last_name, steps_of

_MODEL_LIBRARIES = ("transformers.", "diffusers.", "peft.", "timm.", "torchvision.", "torch_geometric.")
_NOT_MODELS = ("Output", "Pipeline", "Collator", "Config", "Tokenizer", "Processor", "Arguments", "Card")
_CONTAINER_TYPES = {
    "list": {"list", "List", "Sequence", "Iterable", "MutableSequence"},
    "tuple": {"tuple", "Tuple", "Sequence", "Iterable"},
    "set": {"set", "Iterable"},
    "dict": {"dict", "Dict", "Mapping", "MutableMapping", "OrderedDict", "Iterable"},
}
_CONTAINERS = frozenset().union(*_CONTAINER_TYPES.values())
TENSOR_TYPES = frozenset({"Tensor", "Variable", "FloatTensor"})
PLAIN_TYPES = frozenset({"int", "float", "str", "bool", "Number", "Real", "ndarray", "bytes"})


@cache
def is_model_name(dotted: str) -> bool:
    """Of a library's class: `torch.nn.Linear`, `transformers.BertForMaskedLM`."""
    name = last_name(dotted)
    if dotted.startswith(("torch.nn.", "torch.jit.")):
        return name[:1].isupper() and not name.endswith(("Parameter", "Buffer"))
    if not dotted.startswith(_MODEL_LIBRARIES) or any(word in name for word in _NOT_MODELS):
        return name == "LightningModule"
    has_head = name.partition("For")[2][:1].isupper()
    return has_head or any(word in name for word in ("Model", "Net", "Passing", "Autoencoder"))


def is_model_class(cls: ClassInfo) -> bool:
    framework = framework_of(cls)
    return framework.is_module if framework else any(map(is_model_name, cls.outside_bases))


def is_functional(layer: Value) -> bool:
    """Of a library's layer or transform: it has no parameters."""
    return isinstance(layer, Data) and (layer.role is Role.FUNCTIONAL or layer.origin.startswith(TRANSFORMS))


def is_autograd_function(cls: ClassInfo) -> bool:
    return any(base.startswith("torch.autograd.") and base.endswith("Function") for base in cls.outside_bases)


def is_dataset_class(cls: ClassInfo) -> bool:
    return any(base.startswith("torch") and base.endswith("Dataset") for base in cls.outside_bases)


def methods_of_a_pass(cls: ClassInfo) -> Iterator[Definition]:
    """A model's `forward`, and the methods of its own that this calls at any depth."""
    reached = [found.definition for found in [cls.method("forward")] if found]
    for method in reached:
        yield method
        called = (cls.method(own_path(method, path) or "") for path in sorted(method.usage.calls))
        reached += [found.definition for found in called if found and found.definition not in reached]


def has_effects(cls: ClassInfo) -> bool:
    """Whether a model's forward pass changes the model or an argument, or registers a hook."""
    for method in methods_of_a_pass(cls):
        usage = method.usage
        in_place = (path for path in usage.commands if path.endswith("_") or last_name(path) in ADDING)
        changed = (path for path in (*usage.writes, *usage.updates, *in_place) if not path.isidentifier())
        if any(steps_of(path)[0] in method.parameters for path in changed) or not HOOK_KINDS.keys().isdisjoint(
            map(last_name, usage.calls)
        ):
            return True
    return False


def bound(member: Defined, through: Instance | ClassRef) -> Func:
    """A method as it is read from an object or a class."""
    module, definition = member
    if "classmethod" in definition.decorators:
        return Func(module, definition, receiver=ClassRef(through.cls))
    takes_self = isinstance(through, Instance) and "staticmethod" not in definition.decorators
    return Func(module, definition, receiver=through if takes_self else None)


def foreign_instance(cls: ClassInfo) -> Instance:
    """An object that was made by code that was not run."""
    return Instance(time=-1, born=(), cls=cls, is_module=is_model_class(cls), is_foreign=True)


def without_caller(module: Module, function: Definition, cls: ClassInfo | None) -> Func:
    return Func(module, function) if cls is None else bound(Defined(module, function), foreign_instance(cls))


def type_names(types: Value) -> set[str]:
    options = [
        item for option in options_of(types) for item in (items_of(option) if isinstance(option, Box) else [option])
    ]
    return {last_name(option.name) if isinstance(option, External) else "?" for option in options}


def is_instance(value: Value, types: set[str]) -> bool | None:
    if isinstance(value, Box):
        if types & _CONTAINER_TYPES.get(value.kind, set()):
            return True
        return False if types <= _CONTAINERS | TENSOR_TYPES | PLAIN_TYPES else None
    if isinstance(value, Data) and value.is_tensor:
        if types & TENSOR_TYPES:
            return True
        return False if types <= _CONTAINERS | PLAIN_TYPES else None
    if isinstance(value, (Const, Plain, Instance)) and types <= TENSOR_TYPES:
        return False
    return None


def instance_test(value: Value, types: set[str]) -> Value:
    outcomes = {is_instance(option, types) for option in options_of(value)}
    return Const(outcomes.pop()) if len(outcomes) == 1 and None not in outcomes else PLAIN
