"""Calls of torch's own functions and classes, by their dotted names."""

from __future__ import annotations

from collections.abc import Callable

from torchmemlint.flow.semantics import (
    backward,
    containers,
    freezing,
    hooks,
    items,
    kinds,
    operations,
    tensor_calls,
    tensors,
)
from torchmemlint.flow.semantics.unseen import call_unknown
from torchmemlint.flow.state.events import Load
from torchmemlint.flow.state.graph import Certainty, Link
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    FALSE,
    LOOSE,
    NONE,
    PLAIN,
    TRUE,
    Arguments,
    Box,
    Const,
    Data,
    Device,
    Func,
    Generator,
    GradMode,
    Holder,
    Instance,
    Plain,
    Role,
    Size,
    Value,
    contents,
    is_computed,
    is_none,
    items_of,
    options_of,
    truth,
    varying,
)
from torchmemlint.syntax import ir
from torchmemlint.syntax.outline import last_name

_NO_TENSORS = (
    "torch.cuda.",
    "torch.backends.",
    "torch.nn.init.",
    "torch.nn.modules.utils.",
    "torch.nn.utils.clip",
    "torch.onnx.",
    "torch.distributed.",
)
_DIFFERENTIABLE = (
    "torch.distributed.nn.",
    "torch.distributed._functional",
    "torch.distributed.tensor.",
    "torch.cuda.comm.",
)
"""Among those."""
NO_TENSOR_NAMES = frozenset({"save", "manual_seed", "set_num_threads", "finfo", "Size", "save_image", "autocast"})
_UTILITIES = (
    "torch.utils.",
    "torch.profiler.",
    "torch.multiprocessing.",
    "torch.jit.",
    "torch.func.",
    "torch.autograd.",
)
_OWN_CHECKPOINT_KEYWORDS = ("use_reentrant", "preserve_rng_state", "context_fn", "determinism_check", "debug")
_REDUCING_THE_CLASSES = ("cross_entropy", "nll_loss", "CrossEntropyLoss", "NLLLoss")
_IGNORES_VOLATILE = (0, 4)


def call(run: Run, dotted: str, arguments: Arguments) -> Value:
    name, at = last_name(dotted), arguments.call
    handler = _BY_NAME.get(dotted) or _BY_NAME.get(name)
    if handler is not None and (result := handler(run, name, arguments)) is not None:
        return result
    if dotted.startswith(operations.MODEL_SOURCES):
        return run.data(run.place(at), is_module=True, origin=dotted)
    if dotted.startswith("torch.optim."):
        return _optimizer(run, dotted, arguments)
    is_tensor_free = dotted.startswith(_NO_TENSORS) and not dotted.startswith(_DIFFERENTIABLE)
    if name in NO_TENSOR_NAMES or (is_tensor_free and not name.endswith(("Tensor", "GradScaler"))):
        return Plain(is_about_device=name.endswith(("is_available", "device_count")))
    if dotted.startswith("torch.nn.") and name[:1].isupper():
        return _layer(run, dotted, arguments)
    if dotted.startswith("torch.distributions."):
        result = tensors.derive(run, arguments.values, Link.SAVING, at)
        result.is_tensor = not name[:1].isupper()
        return result
    if name in operations.FACTORIES:
        return _create(run, name, arguments)
    if name[:1].isupper() or dotted.startswith(_UTILITIES + _DIFFERENTIABLE):
        if any(data.forward for value in arguments.values for data in contents(value)):
            return call_unknown(run, arguments)
        return run.unknown(at, origin=dotted)
    return _operation(run, dotted, name, arguments)


def _grad_mode(run: Run, name: str, arguments: Arguments) -> Value:
    flag = arguments.get(0, "mode")
    if isinstance(flag, Func):
        return run.call(GradMode(name == "enable_grad"), arguments)
    decided = True if flag is None else truth(flag)
    mode = GradMode(None if decided is None else decided == (name in ("enable_grad", "set_grad_enabled")))
    if name == "set_grad_enabled" and isinstance(run.stack.statement, ir.Evaluate) and not run.stack.frame.is_foreign:
        run.heap.set_grad(mode.enabled)
    return mode


def _device(run: Run, name: str, arguments: Arguments) -> Value:
    first = arguments.get(0)
    return Const("cpu") if tensor_calls.device_of(first) is Device.HOST else Plain(is_about_device=True)


def _wrap_model(run: Run, name: str, arguments: Arguments) -> Value | None:
    wrapped = arguments.get(0, "module")
    if isinstance(wrapped, Data):
        wrapped.is_module |= name not in ("compile", "script")
    return wrapped


def _hub_load(run: Run, name: str, arguments: Arguments) -> Value | None:
    """YOLOv5's hub wraps its models so that they run in inference mode and return detections."""
    source = arguments.get(0, "repo_or_dir")
    is_wrapped = isinstance(source, Const) and "yolov" in str(source.value).lower()
    return Plain() if is_wrapped and truth(arguments.keywords.get("autoshape", TRUE)) else None


def load(run: Run, arguments: Arguments, location: Value | None, restores: bool = False) -> Value:
    """`restores` is for a library's function that also hands the weights to a model."""
    options = options_of(location) if location else ()
    device = Device.UNKNOWN if not options or any(map(is_none, options)) else tensor_calls.device_of(location)
    if isinstance(location, Func) and isinstance(location.source, ir.Function):
        moves = any(ir.called_name(node) in ("cuda", "to") for node in ir.walk(location.source))
        device = device if moves else Device.HOST
    elif isinstance(location, Box):
        # It maps devices to devices.
        targets = {tensor_calls.device_of(target) for target in items_of(location)}
        device = Device.HOST if targets == {Device.HOST} else Device.UNKNOWN
    checkpoint = run.unknown(arguments.call, role=Role.CHECKPOINT, device=device)
    checkpoint.varies = varying(arguments.values) | run.stack.loops
    run.events.loads.append(Load(checkpoint.made, checkpoint, location, [checkpoint] if restores else []))
    return checkpoint


def _backward(run: Run, name: str, arguments: Arguments) -> Value:
    backward.backward(run, arguments.positional[-1:], arguments)
    return NONE


def _checkpoint(run: Run, name: str, arguments: Arguments) -> Value | None:
    if not arguments.positional:
        return None
    given = arguments.without_first(2 if name == "checkpoint_sequential" else 1)
    given.keywords = {key: value for key, value in given.keywords.items() if key not in _OWN_CHECKPOINT_KEYWORDS}
    return run.call(arguments.positional[0], given)


def _all_gather(run: Run, name: str, arguments: Arguments) -> Value:
    """It fills the tensors that it is given with each rank's values, and with no graph."""
    is_list = name == "all_gather"
    pieces = arguments.get(0, "tensor_list" if is_list else "output_tensor")
    source = arguments.get(1, "tensor" if is_list else "input_tensor")
    if pieces and isinstance(source, Data) and source.forward:
        for piece in contents(pieces):
            piece.forward, piece.size, piece.device = source.forward, source.size, source.device
            piece.is_integer, piece.varies = source.is_integer, piece.varies | source.varies
    return NONE


def _loader(run: Run, name: str, arguments: Arguments) -> Value:
    run.escape(value for value in arguments.values if isinstance(value, Data))
    return run.data(run.place(arguments.call), role=Role.LOADER)


def _parameter(run: Run, name: str, arguments: Arguments) -> Value:
    parameter = tensors.parameter(run, arguments.call)
    if truth(arguments.get(1, "requires_grad") or TRUE) is not True:
        parameter.node = None
    return parameter


def _pretrained_embedding(run: Run, name: str, arguments: Arguments) -> Value:
    frozen = truth(arguments.get(1, "freeze") or TRUE) is not False
    return run.data(
        run.place(arguments.call), is_module=True, role=Role.LAYER, origin="torch.nn.Embedding", frozen=frozen
    )


def _variable(run: Run, name: str, arguments: Arguments) -> Value | None:
    if "volatile" in arguments.keywords and (run.options.torch_version or (0, 0)) < _IGNORES_VOLATILE:
        run.heap.set_grad(None)
    given = [option for option in options_of(arguments.get(0) or NONE) if isinstance(option, Data)]
    if not given:
        return None
    variable = tensors.detached(run, run.blend(given), arguments.call)
    if truth(arguments.keywords.get("requires_grad", NONE)):
        freezing.set_requires_grad(run, variable, True, arguments.call)
    return variable


def _optimizer(run: Run, dotted: str, arguments: Arguments) -> Value:
    if "lr_scheduler" in dotted or not last_name(dotted)[:1].isupper():
        return run.unknown(arguments.call, origin=dotted)
    given = [data for value in arguments.values for data in contents(value)]
    owners = [data.owner for data in given if data.role in (Role.PARAMETERS, Role.PARAMETER)]
    owner = owners[0] if len(owners) == 1 else None
    return run.data(run.place(arguments.call), role=Role.OPTIMIZER, owner=owner, origin=dotted)


def _create(run: Run, name: str, arguments: Arguments) -> Value:
    first = arguments.get(0)
    if name in ("Tensor", "FloatTensor") and isinstance(first, Data) and is_computed(first):
        return tensors.view(run, first, arguments.call)  # Given a tensor, these alias it and keep its graph.
    return tensor_calls.create(run, name, arguments)


def _layer(run: Run, dotted: str, arguments: Arguments) -> Value:
    name = last_name(dotted)
    layer = run.data(run.place(arguments.call), is_module=True, role=Role.LAYER, origin=dotted)
    children = [option for value in arguments.values for option in options_of(value)]
    is_chain_of_functions = name == "Sequential" and bool(children) and all(map(kinds.is_functional, children))
    if name.endswith("Loss"):
        layer.role, layer.size = Role.CRITERION, _loss_size(name, arguments)
    elif name.startswith(operations.FUNCTIONAL_LAYERS) or is_chain_of_functions or _is_a_plain_norm(name, arguments):
        layer.role = Role.FUNCTIONAL
    elif name in operations.RECURRENT_LAYERS:
        layer.role = Role.RECURRENT
    elif name in ("Module", "ModuleList", "ModuleDict"):
        layer.role = Role.NONE
    run.escape(arguments.values)
    for value in arguments.values:
        for child in [*options_of(value), *contents(value)]:
            if isinstance(child, Holder) and child.is_module and child.owner is None:
                child.owner = layer
    listed = [
        item
        for child in children
        if isinstance(child, Box)
        for stored in items_of(child)
        for item in options_of(stored)
    ]
    for child in (*children, *listed):
        if isinstance(child, Instance) and child.is_module and kinds.has_effects(child.cls):
            child.owner = child.owner or layer
            layer.fields[LOOSE, child.cls] = child
    return layer


def _is_a_plain_norm(name: str, arguments: Arguments) -> bool:
    """One without a learnt scale and shift."""
    affine = arguments.keywords.get("affine") or arguments.keywords.get("elementwise_affine")
    return "Norm" in name and (name.startswith("InstanceNorm") if affine is None else truth(affine) is False)


def _loss_size(name: str, arguments: Arguments) -> Size:
    reduction = arguments.keywords.get("reduction", Const("mean"))
    if isinstance(reduction, Const) and reduction.value != "none":
        return Size.SCALAR
    return Size.SMALL if name in _REDUCING_THE_CLASSES else Size.UNKNOWN


def _join(run: Run, name: str, pieces: Value, arguments: Arguments) -> Data:
    at = arguments.call
    pieces = containers.collect(run, pieces, at) if isinstance(pieces, Generator) else pieces
    joined = tensors.derive(run, [items.any_element(run, pieces, at)], Link.SUM, at, is_tensor=True)
    dimension = arguments.get(1, "dim") or Const(0)
    if isinstance(pieces, Box) and name != "stack" and isinstance(dimension, Const) and dimension.value == 0:
        joined.joins = tuple(items_of(pieces))
    return joined


def _operation(run: Run, dotted: str, name: str, arguments: Arguments) -> Value:
    at = arguments.call
    first = arguments.get(0, "input") or arguments.keywords.get("tensors") or NONE
    tensors.note_use_as_tensor(arguments.positional[:1])
    if name.endswith("_loss") or name in operations.SCALAR_LOSSES:
        return tensors.derive(run, arguments.values, Link.SAVING, at, _loss_size(name, arguments), is_tensor=True)
    if name in operations.SUMS and name not in ("add", "sub", "subtract"):
        return _join(run, name, first, arguments)
    if name in operations.RESIZING:
        # The scales that a loop tries are no batches.
        return tensors.derive(run, [first], Link.SAVING, at, is_tensor=True)
    if name in operations.PRODUCTS:
        return tensors.product(run, arguments.values, at)
    operands = [option for option in options_of(first) if isinstance(option, Data)]
    if name == "as_tensor" and not operands:
        return tensor_calls.create(run, name, arguments)  # A list is copied by value.
    if name in operations.KNOWN and operands:
        subject = run.blend(operands)
        subject.is_tensor |= name != "as_tensor"
        rest = arguments.without_first()
        rest.keywords = {key: value for key, value in rest.keywords.items() if key != "input"}
        if (result := tensor_calls.apply(run, name, subject, rest)) is not None:
            return result
    if name in operations.PYTHON_RESULTS or name.startswith(("is_", "get_", "set_")):
        return Plain()
    if name in operations.INTEGER:
        return tensors.integer(run, arguments.values, at)
    result = tensors.derive(run, arguments.values, Link.SAVING, at, is_tensor=True)
    if result.node is not None and name not in operations.KNOWN | operations.PAIRS and ".nn.functional." not in dotted:
        result.node.cap = min(result.node.cap, Certainty.LIKELY)
    if result.node and any(data.role is Role.PARAMETER for value in arguments.values for data in contents(value)):
        result.forward = result.forward or result.made
    return (
        tensor_calls.with_indices(run, result, at) if truth(arguments.keywords.get("return_indices", FALSE)) else result
    )


_BY_NAME: dict[str, Callable[[Run, str, Arguments], Value | None]] = {
    **dict.fromkeys(["no_grad", "enable_grad", "inference_mode", "set_grad_enabled"], _grad_mode),
    **dict.fromkeys(operations.MODEL_WRAPPERS, _wrap_model),
    **dict.fromkeys(["checkpoint", "checkpoint_sequential"], _checkpoint),
    **dict.fromkeys(["torch.autograd.backward", "torch.autograd.grad"], backward.differentiate),
    **dict.fromkeys(
        operations.HOOK_KINDS,
        lambda run, name, given: hooks.register(run, run.heap.modes, operations.HOOK_KINDS[name], given),
    ),
    **dict.fromkeys(["torch.distributed.all_gather", "torch.distributed.all_gather_into_tensor"], _all_gather),
    "is_grad_enabled": lambda run, name, given: PLAIN,
    "is_tensor": lambda run, name, given: kinds.instance_test(given.get(0) or NONE, {"Tensor"}),
    "device": _device,
    "torch.hub.load": _hub_load,
    "torch.load": lambda run, name, given: load(run, given, given.get(1, "map_location")),
    "backward": _backward,
    "DataLoader": _loader,
    "torch.nn.Embedding.from_pretrained": _pretrained_embedding,
    "Parameter": _parameter,
    "Variable": _variable,
    "parameters_to_vector": lambda run, name, given: _join(run, name, given.get(0, "parameters") or NONE, given),
}
