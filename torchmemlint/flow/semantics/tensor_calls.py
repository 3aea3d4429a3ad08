"""Applies the table of operations to `tensor.name(...)` and `torch.name(tensor, ...)`."""

from __future__ import annotations

from collections.abc import Callable

from torchmemlint.flow.semantics import freezing, operations, slots, tensors
from torchmemlint.flow.state.events import GradientReset
from torchmemlint.flow.state.graph import Link
from torchmemlint.flow.state.places import NO_LOOPS
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    FALSE,
    PLAIN,
    TRUE,
    Arguments,
    Box,
    Const,
    Data,
    Device,
    External,
    Plain,
    Role,
    Size,
    Value,
    is_computed,
    items_of,
    nodes_in,
    options_of,
    truth,
    varying,
)
from torchmemlint.syntax import ir
from torchmemlint.syntax.outline import last_name


def apply(run: Run, name: str, data: Data, arguments: Arguments) -> Value | None:
    """None if the table does not have it."""
    if name in operations.SAVING or name in operations.REDUCTIONS or name in operations.DETACHING:
        tensors.note_use_as_tensor([data])
    if name in _HANDLERS:
        return _HANDLERS[name](run, name, data, arguments)
    is_in_place = data.is_tensor or name[:-1] in operations.KNOWN or name[:-1] in operations.IN_PLACE_ONLY
    if name.endswith("_") and not name.startswith("_") and is_in_place:
        return _in_place(run, name[:-1], data, arguments)
    return None


def device_of(value: Value | None) -> Device:
    devices = set()
    for option in options_of(value) if value else ():
        is_host = isinstance(option, Const) and option.value == "cpu"
        devices.add(Device.HOST if is_host else Device.ACCELERATOR)
    return Device.HOST if devices == {Device.HOST} else Device.ACCELERATOR


def create(run: Run, name: str, arguments: Arguments) -> Data:
    given = [*arguments.positional, *(arguments.keywords[key] for key in ("size", "data") if key in arguments.keywords)]
    shape = [item for value in given for item in (items_of(value) if isinstance(value, Box) else [value])]
    numbers = [item.value for item in shape if isinstance(item, Const)]
    is_literal = name in ("tensor", "new_tensor", "as_tensor") or (
        name.endswith("Tensor") and any(isinstance(value, Box) for value in arguments.positional)
    )
    is_tiny = (
        len(numbers) == len(shape)
        and not arguments.spread
        and (len(shape) <= 1 if is_literal else all(number in (0, 1) for number in numbers))
    )
    device = arguments.keywords.get("device")
    data = run.data(
        run.place(arguments.call),
        is_tensor=True,
        role=Role.PLACEHOLDER if is_tiny and not name.endswith("_like") and not (is_literal and shape) else Role.NONE,
        size=Size.SCALAR if is_tiny else Size.UNKNOWN,
        device=Device.UNKNOWN if device is None else device_of(device),
        origin=f"torch.{name}",
        is_integer=name in operations.INTEGER_TYPES or name in ("randint", "randperm"),
        varies=varying(arguments.values),
    )
    if truth(arguments.keywords.get("requires_grad", FALSE)):
        freezing.set_requires_grad(run, data, True, arguments.call)
    return data


def _python_result(run: Run, name: str, data: Data, arguments: Arguments) -> Value:
    if name == "numpy" and data.node is not None and not arguments.values:
        run.events.read_as_arrays.append(data.node)
    if name == "numpy" and (data.forward is not None or data.is_parameter_sized) and data.size is not Size.SCALAR:
        array = tensors.detached(run, data, arguments.call)
        array.role, array.device, array.is_tensor = Role.ARRAY, Device.HOST, False
        return array
    return Plain(varies=data.varies if name in ("item", "tolist", "numpy") else NO_LOOPS)


def _type_named(run: Run, value: Value, written: ir.Expr | None) -> str | None:
    """`int64` for `torch.int64`, for "torch.int64", and for `labels.dtype` or `labels` where those are integers."""
    if isinstance(written, ir.Attribute) and written.name == "dtype":
        value = run.events.last_value(written.value) or value
        return "int64" if isinstance(value, Data) and value.is_integer else "?"
    if isinstance(value, Data) and value.is_integer:
        return "int64"
    name = value.name if isinstance(value, External) else value.value if isinstance(value, Const) else None
    return last_name(name) if isinstance(name, str) and name.startswith(("torch.", "builtins.")) else None


def _convert(run: Run, name: str, data: Data, arguments: Arguments) -> Value:
    if name == "type" and not arguments.values:
        return PLAIN
    types = {value: _type_named(run, value, arguments.source_of(value)) for value in arguments.values}
    if not operations.INTEGER_TYPES.isdisjoint(types.values()):
        return tensors.integer(run, [data], arguments.call, data.size)
    result = tensors.view(run, data, arguments.call)
    destination = arguments.get(0, "device")
    if name in ("cpu", "cuda") or (name == "to" and destination is not None and not types[destination]):
        result.device = Device.HOST if name == "cpu" else device_of(destination if name == "to" else None)
        for loop in data.varies:
            loop.feeds_model = True
            loop.moves_batches |= result.device is Device.ACCELERATOR and data.forward is None
    changes_type = name in operations.CASTS or bool(set(types.values()) - {None, "?", "float", "float32"})
    is_copy = changes_type or name == "contiguous" or truth(arguments.keywords.get("copy", FALSE))
    if is_copy or result.device is Device.HOST:
        result.shares = result.sliced = None
    if not is_computed(data):
        # It may yet turn out to be a model.
        result.owner, result.is_foreign, result.frozen = data, data.is_foreign, data.frozen
    return result


def _view(run: Run, name: str, data: Data, arguments: Arguments) -> Value:
    result = tensors.view(run, data, arguments.call)
    is_one_row = name in ("view", "reshape") and getattr(arguments.get(0), "value", None) == 1
    result.is_flattened = not is_one_row and (result.is_flattened or name in operations.REARRANGING)
    has_gaps = isinstance(data.sliced, ir.Subscript) and len(data.sliced.indices) > 1
    if has_gaps and name in operations.RESHAPING:
        result.shares = result.sliced = None
    return result


def _slice(run: Run, name: str, data: Data, arguments: Arguments) -> Value:
    result, at = tensors.view(run, data, arguments.call), arguments.call
    result.role, result.is_parameter_sized = Role.NONE, False
    result.sliced, result.size = at if isinstance(at, ir.Expr) else None, min(result.size, Size.SMALL)
    return result


def _is_pairwise(name: str, arguments: Arguments) -> bool:
    """`torch.max(a, b)`, as opposed to the largest of `a`."""
    others = (option for value in arguments.positional for option in options_of(value))
    return name in ("max", "min") and ("other" in arguments.keywords or any(map(is_computed, others)))


def _reduced_size(name: str, data: Data, arguments: Arguments) -> Size | None:
    """None for what is no reduction."""
    if name not in operations.REDUCTIONS or _is_pairwise(name, arguments):
        return None
    by_position = bool(arguments.positional) and name != "norm"
    return min(data.size, Size.SMALL) if by_position or {"dim", "axis"} & arguments.keywords.keys() else Size.SCALAR


def _integer(run: Run, name: str, data: Data, arguments: Arguments) -> Value:
    size = _reduced_size(name, data, arguments)
    usual = data.size if name == "argsort" else Size.SMALL
    return tensors.integer(run, [data, *arguments.values], arguments.call, usual if size is None else size)


def _ranked(run: Run, name: str, data: Data, arguments: Arguments) -> Value:
    if _is_pairwise(name, arguments) or (name in operations.REDUCTIONS and not arguments.values):
        return _computed(run, name, data, arguments)
    size = data.size if name in ("sort", "cummax", "cummin") else min(data.size, Size.SMALL)
    return with_indices(
        run, tensors.derive(run, [data], Link.LIGHT, arguments.call, size, data.forward is not None), arguments.call
    )


def with_indices(run: Run, values: Data, at: ir.Node) -> Box:
    pair = run.sequence([values, tensors.integer(run, [values], at)])
    pair.fields.update({"values": values, "indices": items_of(pair)[1]})
    return pair


def _computed(run: Run, name: str, data: Data, arguments: Arguments) -> Value:
    size = _reduced_size(name, data, arguments)
    inputs = [data] if size is not None else [data, *arguments.values]
    if name in operations.PRODUCTS and is_computed(data):
        return tensors.product(run, inputs, arguments.call)
    link = Link.SUM if name in operations.SUMS else Link.LIGHT if name in operations.LIGHT else Link.SAVING
    result = tensors.derive(run, inputs, link, arguments.call, size, is_tensor=data.forward is not None)
    result.is_parameter_sized &= size is None
    result.role = data.role if name == "clone" and data.role is Role.GRADIENT else Role.NONE
    return result


def _in_place(run: Run, name: str, data: Data, arguments: Arguments) -> Value:
    at = arguments.call
    if name == "requires_grad":
        freezing.set_requires_grad(run, data, truth(arguments.get(0, "requires_grad") or TRUE), at)
    elif name == "detach" and data.role is Role.PARAMETER:
        freezing.set_requires_grad(run, data, False, at)
    elif name == "detach":
        for whole in data.lineage():
            if isinstance(whole, Data) and (whole is data or not whole.is_module):
                whole.node = None
        run.events.resets.setdefault((data, slots.STORAGE), []).append(run.place(at))
    elif data.role is Role.GRADIENT and (
        name == "zero" or (name == "fill" and truth(arguments.get(0) or PLAIN) is False)
    ):
        run.events.gradient_resets.append(GradientReset(run.place(at), data.owner or data, False, by_hand=True))
    else:
        link = Link.SUM if name in operations.SUMS or name == "copy" else Link.LIGHT
        carrier = next((value for value in arguments.values if any(node.from_call for node in nodes_in([value]))), None)
        tensors.update_in_place(run, data, arguments.values, link, at, arguments.receiver, arguments.source_of(carrier))
    return data


_HANDLERS: dict[str, Callable[[Run, str, Data, Arguments], Value]] = {
    **dict.fromkeys(operations.KEEPS_GRAPH, _computed),
    **dict.fromkeys(operations.RANKED, _ranked),
    **dict.fromkeys(operations.INTEGER, _integer),
    **dict.fromkeys(operations.SLICES, _slice),
    **dict.fromkeys(operations.VIEWS | operations.SPLITS, _view),
    **dict.fromkeys(operations.CONVERSIONS | {"type"}, _convert),
    **dict.fromkeys(operations.FACTORIES, lambda run, name, data, arguments: create(run, name, arguments)),
    **dict.fromkeys(operations.DETACHING, lambda run, name, data, given: tensors.detached(run, data, given.call)),
    **dict.fromkeys(operations.PYTHON_RESULTS, _python_result),
}
