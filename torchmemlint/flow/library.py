"""Calls into torch and other libraries, by their dotted names."""

from __future__ import annotations

import re
import sys

from torchmemlint.flow import calls, conditions, containers, loops, models, operations, standard, tensors
from torchmemlint.flow.events import Load
from torchmemlint.flow.frameworks import DETACHING_CALLS, STEP_CALLBACKS
from torchmemlint.flow.graph import Certainty, Link
from torchmemlint.flow.run import Run
from torchmemlint.flow.values import (
    NONE,
    PLAIN,
    TRUE,
    Arguments,
    Box,
    Const,
    Data,
    Device,
    Func,
    GradMode,
    Holder,
    Plain,
    Role,
    Size,
    Value,
    contents,
    items_of,
    nodes_in,
    options_of,
    truth,
    varying,
)
from torchmemlint.syntax import ir

_HUB_MODEL = re.compile(r"(transformers|diffusers|peft)\..*(Model|For[A-Z])\w*(\.from_(pretrained|config))?$")
_NO_TENSORS = (
    "torch.cuda.",
    "torch.backends.",
    "torch.distributed.",
    "torch.nn.init.",
    "torch.nn.utils.clip",
    "torch.onnx.",
)
_IGNORES_VOLATILE = (0, 4)
_NO_TENSOR_NAMES = frozenset({"save", "manual_seed", "set_num_threads", "finfo", "Size", "save_image", "autocast"})


def call(run: Run, dotted: str, arguments: Arguments) -> Value:
    package, name = dotted.partition(".")[0], dotted.rpartition(".")[2]
    first = arguments.get(0)
    if dotted in operations.CACHE_RELEASES:
        run.events.cache_releases.append((run.place(arguments.call), operations.CACHE_RELEASES[dotted]))
        return NONE
    if dotted == "safetensors.torch.load_file":
        return _load(run, arguments, arguments.get(1, "device") or Const("cpu"))
    if package == "torch":
        return _call_torch(run, dotted, name, arguments)
    if package in sys.stdlib_module_names:
        return standard.call(run, dotted, name, arguments)
    if name in operations.LOOP_WRAPPERS and first is not None:
        return first
    if name == "trange":
        return Plain(is_range=True)
    if dotted in operations.GRAPH_KEEPING_CALLS:
        return tensors.derive(run, arguments.positional, Link.LIGHT, arguments.call, is_tensor=True)
    if package in operations.TENSOR_FREE_PACKAGES or dotted in DETACHING_CALLS or name in _NO_TENSOR_NAMES:
        return Plain(varies=varying(arguments.values))
    if dotted in STEP_CALLBACKS and isinstance(first, Func):
        run.callbacks.append((first, STEP_CALLBACKS[dotted]))
    if dotted == "deepspeed.initialize" and (model := arguments.get(1, "model")):
        return containers.sequence(run, [model, *(run.unknown(arguments.call) for _ in range(3))])
    if "_Weights" in dotted:
        return run.unknown(arguments.call)  # Describes a model's weights and transforms, and is not one.
    if dotted.startswith(operations.MODEL_SOURCES) or (_HUB_MODEL.match(dotted) and "Output" not in name):
        return run.data(run.place(arguments.call), is_module=True)
    if name.endswith("DataLoader"):
        return run.data(run.place(arguments.call), role=Role.LOADER)
    if package == "torchmetrics":
        return Plain()
    if "Output" in name and arguments.keywords:
        return standard.record(run, arguments)
    is_for_effect = ir.is_discarded(arguments.call, run.statement)
    if package in operations.CONSUMING_PACKAGES and is_for_effect:
        return NONE
    return calls.call_unknown(run, arguments, is_function=True)


def _call_torch(run: Run, dotted: str, name: str, arguments: Arguments) -> Value:
    at, first = arguments.call, arguments.get(0)
    if name in ("no_grad", "enable_grad", "inference_mode", "set_grad_enabled"):
        return _grad_mode(run, name, arguments)
    if name == "is_grad_enabled":
        return PLAIN
    if name == "device":
        return (
            Const("cpu")
            if first is not None and tensors.device_of(first) is Device.HOST and len(options_of(first)) == 1
            else PLAIN
        )
    if name in operations.MODEL_WRAPPERS and (wrapped := first or arguments.keywords.get("module")):
        if isinstance(wrapped, Data):
            wrapped.is_module |= name not in ("compile", "script")
        return wrapped
    if dotted.startswith(operations.MODEL_SOURCES):
        return run.data(run.place(at), is_module=True)
    if dotted == "torch.load":
        return _load(run, arguments, arguments.get(1, "map_location"))
    if name in operations.HOOK_KINDS:
        return models.register_hook(run, run.modes, operations.HOOK_KINDS[name], arguments)
    if dotted in ("torch.autograd.backward", "torch.autograd.grad"):
        return _differentiate(run, name, arguments)
    if name == "backward":
        models.backward(run, arguments.positional[-1:], arguments)
        return NONE
    if name == "checkpoint" and first is not None:
        return calls.call(run, first, Arguments(at, arguments.positional[1:], {}, arguments.spread))
    if name == "DataLoader":
        return run.data(run.place(at), role=Role.LOADER)
    if dotted.startswith("torch.optim.") and "lr_scheduler" not in dotted:
        owners = [
            data.owner
            for value in arguments.values
            for data in contents(value)
            if data.role in (Role.PARAMETERS, Role.PARAMETER)
        ]
        owner = owners[0] if len(owners) == 1 else None
        return run.data(run.place(at), role=Role.OPTIMIZER, owner=owner, has_sparse_gradients=name == "SparseAdam")
    if name == "Parameter":
        parameter = tensors.parameter(run, at)
        if truth(arguments.get(1, "requires_grad") or TRUE) is not True:
            parameter.node = None
        return parameter
    if name == "Variable" and isinstance(first, Data):
        variable = tensors.detached(run, first, at)
        if "volatile" in arguments.keywords and (run.options.torch_version or _IGNORES_VOLATILE) < _IGNORES_VOLATILE:
            run.set_grad(None)
        if truth(arguments.keywords.get("requires_grad", NONE)):
            tensors.set_requires_grad(run, variable, True, at)
        return variable
    if name == "is_tensor" and first is not None:
        return conditions.instance_test(first, {"Tensor"})
    if name in _NO_TENSOR_NAMES or (dotted.startswith(_NO_TENSORS) and not name.endswith(("Tensor", "GradScaler"))):
        return Plain()
    if dotted.startswith("torch.nn.") and name[:1].isupper():
        return _layer(run, name, arguments)
    if dotted.startswith("torch.distributions."):
        return _distribution(run, name, arguments)
    if name in operations.FACTORIES:
        return tensors.create(run, name, arguments)
    if name[:1].isupper() or dotted.startswith(
        ("torch.utils.", "torch.profiler.", "torch.multiprocessing.", "torch.jit.")
    ):
        return run.unknown(at)
    return _operation(run, dotted, name, arguments)


def _grad_mode(run: Run, name: str, arguments: Arguments) -> Value:
    flag = arguments.get(0, "mode")
    if isinstance(flag, Func):
        return calls.call(run, GradMode(name == "enable_grad"), arguments)
    decided = True if flag is None else truth(flag)
    mode = GradMode(None if decided is None else decided == (name in ("enable_grad", "set_grad_enabled")))
    if name == "set_grad_enabled" and isinstance(run.statement, ir.Evaluate) and not run.frame.is_foreign:
        run.set_grad(mode.enabled)
    return mode


def _load(run: Run, arguments: Arguments, location: Value | None) -> Value:
    device = Device.UNKNOWN if location is None else tensors.device_of(location)
    if isinstance(location, Func) and "cuda" not in location.module.text[location.source.start : location.source.end]:
        device = Device.HOST
    checkpoint = run.unknown(arguments.call, role=Role.CHECKPOINT, device=device, varies=varying(arguments.values))
    checkpoint.varies |= {iteration.loop for iteration in run.iterations}
    run.events.loads.append(Load(checkpoint.made, checkpoint, explicit_device=device is Device.ACCELERATOR))
    return checkpoint


def _differentiate(run: Run, name: str, arguments: Arguments) -> Value:
    outputs = arguments.get(0, "outputs" if name == "grad" else "tensors") or NONE
    models.backward(run, items_of(outputs) if isinstance(outputs, Box) else [outputs], arguments, name == "backward")
    for node in nodes_in([arguments.get(1, "inputs") or NONE]) if name == "grad" else ():
        node.backwards.append(run.events.backwards[-1])
    keeps_graph = truth(arguments.keywords.get("create_graph", NONE)) is not False
    gradient = tensors.derive(run, [outputs], Link.SAVING if keeps_graph else None, arguments.call, Size.UNKNOWN, True)
    gradients = run.box("tuple", is_open=True, is_fixed=True)
    gradients.fields["*", None] = gradient
    return gradients


def _layer(run: Run, name: str, arguments: Arguments) -> Value:
    layer = run.data(run.place(arguments.call), is_module=True, role=Role.LAYER)
    if name.endswith("Loss"):
        layer.role, layer.size = Role.CRITERION, _loss_size(arguments)
    elif name.startswith(operations.FUNCTIONAL_LAYERS):
        layer.role = Role.FUNCTIONAL
    elif name in operations.RECURRENT_LAYERS:
        layer.role = Role.RECURRENT
    elif name in ("Module", "ModuleList", "ModuleDict"):
        layer.role = Role.NONE
    run.escape(arguments.values)
    children = [option for value in arguments.values for option in options_of(value)]
    if (
        name == "Sequential"
        and children
        and all(isinstance(child, Data) and child.role is Role.FUNCTIONAL for child in children)
    ):
        layer.role = Role.FUNCTIONAL
    for value in arguments.values:
        for child in [*options_of(value), *contents(value)]:
            if isinstance(child, Holder) and child.is_module and child.owner is None:
                child.owner = layer
    return layer


def _loss_size(arguments: Arguments) -> Size:
    reduction = arguments.keywords.get("reduction", Const("mean"))
    return Size.SCALAR if isinstance(reduction, Const) and reduction.value != "none" else Size.UNKNOWN


def _distribution(run: Run, name: str, arguments: Arguments) -> Value:
    result = tensors.derive(run, arguments.values, Link.SAVING, arguments.call)
    result.is_tensor = not name[:1].isupper()
    return result


def _operation(run: Run, dotted: str, name: str, arguments: Arguments) -> Value:
    at = arguments.call
    first = arguments.get(0, "input") or arguments.keywords.get("tensors") or NONE
    tensors.note_use_as_tensor(arguments.positional[:1])
    if name.endswith("_loss") or name in operations.SCALAR_LOSSES:
        return tensors.derive(run, arguments.values, Link.SAVING, at, _loss_size(arguments), is_tensor=True)
    if name in operations.SUMS and name not in ("add", "sub", "subtract"):
        joined = tensors.derive(run, [loops.any_element(run, first, at)], Link.SUM, at, is_tensor=True)
        dimension = arguments.get(1, "dim") or Const(0)
        if isinstance(first, Box) and name != "stack" and isinstance(dimension, Const) and dimension.value == 0:
            joined.joins = tuple(items_of(first))
        return joined
    operands = [option for option in options_of(first) if isinstance(option, Data)]
    if name in operations.KNOWN and operands:
        subject = run.blend(operands)
        subject.is_tensor |= name != "as_tensor"
        rest = Arguments(at, arguments.positional[1:], arguments.keywords, arguments.spread, arguments.sources)
        result = tensors.apply(run, name, subject, rest)
        if result is not None:
            return result
    if name in operations.PYTHON_RESULTS or name.startswith(("is_", "get_", "set_")):
        return Plain()
    if name in operations.INTEGER:
        return tensors.integer(run, arguments.values, at)
    result = tensors.derive(run, arguments.values, Link.SAVING, at, is_tensor=True)
    result.may_be_other = name not in operations.KNOWN and not dotted.startswith("torch.nn.functional.")
    if result.node is not None and name not in operations.KNOWN and not dotted.startswith("torch.nn.functional."):
        result.node.cap = min(result.node.cap, Certainty.LIKELY if name not in operations.PAIRS else Certainty.SURE)
    if result.node is not None and any(
        data.role is Role.PARAMETER for value in arguments.values for data in contents(value)
    ):
        result.forward = result.forward or result.made
    return result
