"""Evidence about an unknown value, from how the code around it declares and uses it. Never from its name."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import lru_cache
from itertools import islice

from torchmemlint.flow.semantics import kinds, operations, pipelines
from torchmemlint.flow.semantics.frameworks import framework_of
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import Data, Holder, Instance, Plain, Role, Value, is_computed
from torchmemlint.index.classes import SETUP_METHODS, ClassInfo, own_path
from torchmemlint.index.project import Index, names_asked_of
from torchmemlint.index.symbols import Defined, Outside, Symbol
from torchmemlint.model.options import UnanalysableSource
from torchmemlint.syntax import ir
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition, Usage, last_name

_OF_TENSORS = operations.KNOWN | {"type"}
_MOST_CLASSES = 8
_LEAVING_GRAPHS = frozenset(
    {*operations.GRAD_OFF, "set_grad_enabled", "backward", "grad", "detach", "data", "item", "tolist", "numpy"}
    | {"argmax", "argmin", "argsort", "topk", "max", "long", "float", "int", "multinomial", "sample", "generate"}
)
_FREEZES = tuple(
    f"{part}.{flag}"
    for part in (".parameters()[]", ".named_parameters()[]", ".children()[]", ".modules()[]", ".eval()", "")
    for flag in ("requires_grad", "requires_grad_")
)


def usages(module: Module, scope: Definition | None) -> Iterator[Usage]:
    """Of a definition with those inside it, or of a whole module."""
    if scope is None:
        return (usage for _, usage in module.outline.scopes())
    return (inner.usage for inner in scope.with_inner())


def _chained(path: str) -> str:
    """ "net" for "net.to().eval()", since those methods return the model."""
    while path.endswith("()") and last_name(path[:-2]) in operations.MODULE_HOUSEKEEPING and "." in path:
        path = path.rpartition(".")[0]
    return path


@lru_cache(maxsize=4096)
def models_in(module: Module, scope: Definition | None) -> frozenset[str]:
    """The paths that a scope uses as models: `net.parameters()`, or `net.eval()` for its effect."""
    found = set()
    for usage in usages(module, scope):
        for path in usage.calls:
            receiver, _, name = path.rpartition(".")
            if name in operations.MODULE_EVIDENCE and (name not in ("train", "eval") or path in usage.bare_calls):
                found.add(_chained(receiver))
    return frozenset(found)


@lru_cache(maxsize=4096)
def frozen_in(module: Module, scope: Definition | None) -> frozenset[str]:
    """The paths that a scope freezes, by their own flags or by handing them to a function such as `freeze(net)`."""
    found: set[str] = set()
    for inner in module.outline.definitions if scope is None else scope.with_inner():
        if any("freeze" in name or "_requires_grad" in name for name in map(last_name, inner.usage.calls)):
            found.update(path for node in ir.walk(module.body(inner)) for path in _frozen_by(node))
    for usage in usages(module, scope):
        found |= {path.removesuffix(end) for path in usage.switched_off for end in _FREEZES if path.endswith(end)}
        found |= {path.removesuffix(".freeze") for path in usage.calls if path.endswith(".freeze")}
    return frozenset(found)


def _frozen_by(call: ir.Node) -> list[str]:
    """`freeze(net)`, or `set_requires_grad(net, False)` with its arguments in any order."""
    if not isinstance(call, ir.Call):
        return []
    name, values = ir.called_name(call) or "", [argument.value for argument in call.arguments]
    turns_off = "_requires_grad" in name and any(isinstance(it, ir.Literal) and it.value is False for it in values)
    return [ir.path_of(value) for value in (values if turns_off else values[:1] if "freeze" in name else ())]


def scope_of(index: Index, module: Module, function: Definition | None, path: str) -> Definition | None:
    """Where a path means the same thing: the whole class for `self.net`, and else the function."""
    cls = index.class_of(module, function)
    return cls.definition if cls and function and own_path(function, path) else function


def learn_from_use(holder: Holder, path: str, module: Module, scope: Definition | None, freezing: bool) -> None:
    """`freezing` is for a value whose set-up was not run, so that only the index can tell if it was frozen."""
    holder.is_module |= path in models_in(module, scope) and _may_be_model(holder)
    holder.frozen |= freezing and path in frozen_in(module, scope)


def _may_be_model(holder: Holder) -> bool:
    """An object of a class that is known in full, and derives from nothing of torch's, is none."""
    if not isinstance(holder, Instance):
        return True
    return any(base.partition(".")[0] not in operations.TENSOR_FREE_PACKAGES for base in holder.cls.outside_bases)


def learn_from_class(holder: Holder, instance: Instance, attribute: str) -> None:
    for ancestor in instance.cls.lineage:
        learn_from_use(holder, f"self.{attribute}", ancestor.module, ancestor.definition, not instance.initialised)


def is_only_evaluated(cls: ClassInfo, attribute: str) -> bool:
    """Whether a class puts one of its models in evaluation mode as it sets up, and never in training mode."""
    if framework_of(cls) is not None or kinds.is_model_class(cls):
        return False
    writers = [each.definition for each in cls.writers(attribute)]
    setting_up = (method for _, method in cls.methods() if method.name in SETUP_METHODS or method in writers)
    evaluated = {
        _chained(path.removesuffix(".eval"))
        for method in setting_up
        for path in method.usage.bare_calls
        if path.endswith(".eval")
    }
    training = {"train", "backward", "manual_backward"}
    return f"self.{attribute}" in evaluated and training.isdisjoint(map(last_name, cls.calls))


def freezes_itself(cls: ClassInfo) -> bool:
    constructor = cls.method("__init__")
    return constructor is not None and constructor.definition.receiver in frozen_in(*constructor)


def freezes_a_part(index: Index, cls: ClassInfo, outer: tuple[ClassInfo, ...] = ()) -> bool:
    """It freezes itself as it is built, or builds a model that does."""
    constructor = cls.method("__init__")
    if constructor is None or cls in outer:
        return False
    module, method = constructor
    built = (index.symbols.resolve(module, path, method) for path in sorted(method.usage.calls))
    classes = (index.class_info(*each) for each in built if isinstance(each, Defined) and each.definition.is_class)
    return freezes_itself(cls) or any(freezes_a_part(index, each, (*outer, cls)) for each in classes)


def builds_nothing_to_train(index: Index, cls: ClassInfo) -> bool:
    """It freezes itself, or the models that its constructor names are all of classes that do."""
    constructor = cls.method("__init__")
    if constructor is None or freezes_itself(cls):
        return constructor is not None
    module, method = constructor
    built = [index.symbols.resolve(module, path, method) for path in sorted(method.usage.calls)]
    names = [each.name for each in built if isinstance(each, Outside)]
    own = (index.class_info(*each) for each in built if isinstance(each, Defined) and each.definition.is_class)
    parts = list(filter(kinds.is_model_class, own))
    has_other_parts = any(kinds.is_model_name(name) or name.endswith("from_pretrained") for name in names)
    return bool(parts) and all(map(freezes_itself, parts)) and not has_other_parts


def is_weightless(model: Value, depth: int = 3) -> bool:
    """As a pooling layer is, or a criterion that is made of other criteria."""
    if not isinstance(model, Instance) or not depth:
        return False
    parts = {name: part for name, part in model.fields.items() if is_weightless(part, depth - 1)}
    classes = (part.cls.definition.name for part in parts.values() if isinstance(part, Instance))
    transforms = {
        name: part.origin for name, part in model.fields.items() if isinstance(part, Data) and kinds.is_functional(part)
    }
    return has_no_parameters(
        model.cls, {*map(str, [*parts, *transforms]), *classes, *map(last_name, transforms.values())}
    )


def has_no_parameters(cls: ClassInfo, weightless: Collection[str] = ()) -> bool:
    """Nothing that it builds or is given could be one. `weightless` names attributes and classes that have none."""
    if not all(base.endswith("nn.Module") for base in cls.outside_bases) or not cls.method("forward"):
        return False
    calls = [path for path in cls.calls if last_name(path) not in weightless]
    own = (path.removeprefix("self.") for path in calls if path.startswith("self."))
    on_no_tensor = (name for name in own if "." not in name or last_name(name) not in _OF_TENSORS)
    calls_a_layer = any(not cls.method(name) and name != "register_buffer" for name in on_no_tensor)
    made = (name for name in map(last_name, calls) if name[:1].isupper())
    constructor = cls.method("__init__")
    makes_weights = any(not name.endswith(("Error", "Tensor", "Variable")) for name in made) or (
        constructor is not None and "Variable" in map(last_name, constructor.definition.usage.calls)
    )
    calls_a_variable = any(
        path in method.usage.writes or path in method.parameters
        for _, method in cls.methods()
        for path in method.usage.calls
    )
    return not calls_a_layer and not makes_weights and not calls_a_variable


@lru_cache(maxsize=4096)
def returns_without_grad(module: Module, function: Definition) -> bool:
    """It has `@torch.no_grad()`, or all that it calls is in such a block."""
    if any(last_name(each) in operations.GRAD_OFF for each in function.decorators):
        return True
    if not any(last_name(path) in operations.GRAD_OFF for path in function.usage.calls):
        return False
    try:
        body = module.body(function)
    except UnanalysableSource:
        return False
    recorded = (each for each in body if not is_no_grad_block(each))
    return not any(isinstance(node, ir.Call) for node in ir.walk(recorded))


def only_runs_layers(index: Index, method: str) -> bool:
    """The project's classes that have this method are all models, and in each it gives what their layers compute."""
    classes = list(islice(index.classes_fitting(method, ()), _MOST_CLASSES + 1))
    return 0 < len(classes) <= _MOST_CLASSES and all(_only_runs_layers(cls, method) for cls in classes)


def _only_runs_layers(cls: ClassInfo, name: str) -> bool:
    method = cls.method(name)
    if method is None or not kinds.is_model_class(cls) or method.definition.decorators:
        return False
    usage, own = method.definition.usage, method.definition.receiver
    if usage.is_generator or not _LEAVING_GRAPHS.isdisjoint(map(last_name, (*usage.calls, *usage.reads))):
        return False
    forward = cls.method("forward")
    called = {own_path(method.definition, path) or "" for path in usage.calls - usage.commands}
    layers = {each for each in called if cls.writers(each, in_setup=True)}
    is_a_helper = forward is not None and f"{forward.definition.receiver}.{name}" in forward.definition.usage.calls
    return own in usage.calls or "forward" in called or (bool(layers) and (is_a_helper or _has_a_layer_of(cls, layers)))


def _has_a_layer_of(cls: ClassInfo, names: Collection[str]) -> bool:
    return any(
        is_called_by_forward(cls, name) or f"self.{name}" in models_in(cls.module, cls.definition) for name in names
    )


def is_called_by_forward(cls: ClassInfo, attribute: str) -> bool:
    """Itself, or through the class's other methods."""
    methods = kinds.methods_of_a_pass(cls)
    return any((own_path(method, path) or "") == attribute for method in methods for path in method.usage.calls)


def is_no_grad_block(statement: ir.Node) -> bool:
    managers = statement.items if isinstance(statement, ir.With) else []
    return any(ir.called_name(manager) in operations.GRAD_OFF for manager, _ in managers)


def annotated_types(index: Index, module: Module, function: Definition, parameter: str) -> list[Symbol]:
    names = function.parameters.get(parameter)
    return [found for name in names if (found := index.symbols.resolve(module, name))] if names else []


def is_model_type(index: Index, annotation: Symbol) -> bool:
    if isinstance(annotation, Defined):
        return annotation.definition.is_class and kinds.is_model_class(index.class_info(*annotation))
    return isinstance(annotation, Outside) and kinds.is_model_name(annotation.name) and "Loss" not in annotation.name


def learn_from_annotation(run: Run, value: Value, annotation: str) -> None:
    """`model: LightningModule = build(settings)`. A plain `nn.Module` is as often a criterion or a transform."""
    frame = run.stack.frame
    if type(value) is Data and not (value.is_module or is_computed(value)) and last_name(annotation) != "Module":
        declared = run.index.symbols.resolve(frame.module, annotation, frame.function)
        value.is_module = declared is not None and is_model_type(run.index, declared)


def is_model_parameter(index: Index, module: Module, function: Definition, name: str) -> bool:
    for found in annotated_types(index, module, function, name):
        if is_model_type(index, found):
            return True
    return name in models_in(module, function)


def unknown_parameter(run: Run, module: Module, function: Definition | None, name: str, at: ir.Node) -> Value:
    types = annotated_types(run.index, module, function, name) if function else []
    only = types[0] if len(types) == 1 else None
    if isinstance(only, Defined) and only.definition.is_class and not is_model_type(run.index, only):
        return Instance(
            time=run.heap.tick(), born=run.stack.iterations, cls=run.index.class_info(*only), is_foreign=True
        )
    outside = only.name if isinstance(only, Outside) else ""
    if outside.partition(".")[0] in operations.TENSOR_FREE_PACKAGES and not outside.startswith("numpy"):
        return Plain()
    data = run.unknown(at, is_foreign=True)
    data.is_module = function is not None and is_model_parameter(run.index, module, function, name)
    data.origin = outside if pipelines.is_pipeline_name(outside) else ""
    data.is_tensor = outside.startswith("torch.") and outside.endswith(("Tensor", "Parameter"))
    if any(isinstance(found, Outside) and found.name.endswith("DataLoader") for found in types):
        data.role = Role.LOADER
    return data


@lru_cache(maxsize=4096)
def _asked_of(module: Module, scope: Definition | None, path: str) -> set[str]:
    return names_asked_of(path, {used for usage in usages(module, scope) for used in usage.paths()})


def fitting_instance(
    run: Run, data: Data, receiver: ir.Expr, method: str, is_any_kind: bool = False
) -> Instance | None:
    """An object of the project's one class that has the method, and all else that the code asks of this unknown."""
    frame, path = run.stack.frame, ir.path_of(receiver)
    scope = scope_of(run.index, frame.module, frame.function, path)
    # The rest of what is asked of a model may be torch's own.
    asked = {method} if data.is_module else _asked_of(frame.module, scope, path)
    classes = run.index.classes_fitting(method, asked)
    fitting = list(
        islice((found for found in classes if is_any_kind or kinds.is_model_class(found) == data.is_module), 2)
    )
    if len(fitting) != 1:
        return None
    instance = kinds.foreign_instance(fitting[0])
    instance.time, instance.born, instance.owner, instance.is_foreign = data.time, data.born, data, data.is_foreign
    instance.is_guessed = True
    return instance
