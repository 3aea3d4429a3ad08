"""Applies the table of operations: what comes out of an operation on tensors."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from torchmemlint.flow import assignments, containers, operations
from torchmemlint.flow.events import GradientReset
from torchmemlint.flow.graph import Certainty, Link
from torchmemlint.flow.places import GuardKind
from torchmemlint.flow.run import Run
from torchmemlint.flow.values import (
    ITEM,
    Arguments,
    Box,
    Const,
    Data,
    Device,
    External,
    Instance,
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

STORAGE = "<storage>"
"""The key under which a tensor's in-place updates are followed."""


def derive(
    run: Run, inputs: Sequence[Value], link: Link | None, at: ir.Node, size: Size | None = None, is_tensor: bool = False
) -> Data:
    """The result of an operation. A link of None cuts the graph."""
    operands = [data for value in inputs for data in contents(value) if not data.is_module]
    place = run.place(at)
    sizes = [data.size for data in operands if data.is_tensor or data.forward or (data.node and data.node.proof)]
    largest = max(sizes or [data.size for data in operands], default=Size.UNKNOWN)
    if link is Link.SAVING and largest <= Size.SMALL:
        link = Link.LIGHT
    devices = {data.device for data in operands} - {Device.UNKNOWN}
    return run.data(
        place,
        node=run.recorded(link, nodes_in(operands), place) if link else None,
        is_tensor=is_tensor or any(data.is_tensor for data in operands),
        size=largest if size is None else size,
        device=devices.pop() if len(devices) == 1 else Device.UNKNOWN,
        forward=next((data.forward for data in reversed(operands) if data.forward), None),
        varies=varying(inputs),
    )


def arithmetic(run: Run, operator: str, operands: list[Value], at: ir.Node) -> Value:
    options = [option for operand in operands for option in options_of(operand)]
    tensors = [option for option in options if isinstance(option, Data)]
    if any(isinstance(option, Instance) for option in options):
        run.escape(operands)
        return run.unknown(at, varies=varying(operands))
    if not tensors or any(isinstance(option, Plain) and option.is_text for option in options):
        return Plain(varies=varying(operands))
    # Scaling by a number saves nothing.
    weighty = [operand for operand in operands if any(map(_is_weighty, options_of(operand)))]
    link: Link | None = Link.SAVING
    if operator in ("BitAnd", "BitOr", "BitXor", "BitInvert", "FloorDivide", "Modulo"):
        link = None
    elif operator in ("Add", "Subtract"):
        link = Link.SUM
    elif operator in ("Multiply", "Divide", "Minus", "Plus") and len(weighty) < 2:
        link = Link.LIGHT
    result = derive(run, operands, link, at)
    result.may_be_other = not any(
        all(_is_surely_tensor(option) for option in options_of(operand)) for operand in operands
    )
    if link is None:
        run.escape(operands, is_likely_pure=True)
    return result


def _is_weighty(value: Value) -> bool:
    return isinstance(value, Data) and value.size is not Size.SCALAR and bool(value.is_tensor or value.forward)


def _is_surely_tensor(value: Value) -> bool:
    return isinstance(value, Data) and value.is_tensor and not value.may_be_other


def compared(run: Run, operands: list[Value], at: ir.Node) -> Value:
    if any(isinstance(operand, Data) and (operand.is_tensor or operand.forward) for operand in operands):
        return integer(run, operands, at)
    return Plain(varies=varying(operands))


def integer(run: Run, inputs: Sequence[Value], at: ir.Node, size: Size = Size.SMALL) -> Data:
    result = derive(run, inputs, None, at)
    result.size = min(result.size, size)
    return result


def view(run: Run, data: Data, at: ir.Node) -> Data:
    result = derive(run, [data], Link.LIGHT, at, data.size)
    result.shares, result.sliced, result.is_detached = data.shares or data, data.sliced, data.is_detached
    result.role = data.role if data.role in (Role.GRADIENT, Role.CHECKPOINT) else Role.NONE
    return result


def detached(run: Run, data: Data, at: ir.Node) -> Data:
    result = view(run, data, at)
    result.node, result.is_tensor, result.is_detached = None, True, True
    result.owner = data.owner if data.role is Role.GRADIENT else None
    return result


def index(run: Run, data: Data, key: Value, at: ir.Node) -> Data:
    result = view(run, data, at)
    result.varies |= key.varies
    result.role = Role.NONE if result.role is Role.GRADIENT else result.role
    if not isinstance(at, ir.Subscript):
        return result
    indices = [(item, run.seen.get(item, [key])[-1]) for item in at.indices]
    if any(
        isinstance(value, Box) or (isinstance(value, Data) and (value.is_tensor or value.forward))
        for _, value in indices
    ):
        result.shares, result.sliced = None, None  # Indexing by a tensor or a list copies.
        result.size = min(result.size, Size.UNKNOWN)
    elif any(_picks_few(item, value) for item, value in indices):
        result.sliced, result.size = at, min(result.size, Size.SMALL)
    return result


def _picks_few(item: ir.Expr, value: Value) -> bool:
    if isinstance(item, ir.Slice):
        bound = item.upper if item.lower is None else item.lower if item.upper is None else None
        count = bound.value if isinstance(bound, ir.Literal) else None
        return isinstance(count, int) and 0 < (count if item.lower is None else -count) <= 16
    return isinstance(value, Plain) or (isinstance(value, Const) and isinstance(value.value, int))


def part(run: Run, data: Data, key: Hashable, at: ir.Node, unpacked: bool = False) -> Data:
    """An attribute or item of something unknown; the same one each time that it is asked for."""
    known = data.fields.get(key)
    if isinstance(known, Data):
        return known
    place = run.place(at)
    is_field = isinstance(key, str) and key not in operations.OUTPUT_ATTRIBUTES
    is_sure = data.is_tensor or data.role is Role.RECURRENT or not (is_field or unpacked)
    # After the first, a model's results are as often indices, numbers or a dict for the log.
    cap = Certainty.SURE if is_sure else Certainty.MAYBE if unpacked and key != (ITEM, 0) else Certainty.LIKELY
    member = run.data(
        place,
        node=run.node(Link.FIELD if key in operations.OUTPUT_ATTRIBUTES else Link.PART, [data.node], place, cap=cap)
        if data.node
        else None,
        is_tensor=data.is_tensor and not isinstance(key, str),
        role=data.role if data.role in (Role.CHECKPOINT, Role.RECURRENT) else Role.NONE,
        size=Size.SCALAR
        if key in ("loss", ("[]", "loss"))
        else data.size
        if cap is not Certainty.MAYBE
        else min(data.size, Size.UNKNOWN),
        device=data.device,
        forward=data.forward,
        shares=(data.shares or data) if data.is_tensor else None,
        varies=data.varies,
        is_foreign=data.is_foreign,
        owner=data,
        attribute=key if isinstance(key, str) else None,
    )
    member.time, member.born = data.time, data.born
    data.fields[key] = member
    return member


def note_use_as_tensor(values: Sequence[Value]) -> None:
    """What goes into a model or one of torch's functions is not a number or a dict."""
    for node in nodes_in(values):
        while node.link in (Link.OUTPUT, Link.SAME) and node.parents:
            node = node.parents[0]
        if node.link is Link.PART and node.cap is Certainty.MAYBE:
            node.cap = Certainty.LIKELY


def parameter(run: Run, at: ir.Node) -> Data:
    place = run.place(at)
    node = run.node(Link.SOURCE, (), place, own=Certainty.LIKELY)
    return run.data(place, node=node, is_tensor=True, role=Role.PARAMETER)


def set_requires_grad(run: Run, data: Data, enabled: bool | None, at: ir.Node) -> None:
    if data.role is Role.PARAMETER and data.owner is not None:
        # Freezing only some parameters leaves the model trainable.
        is_partial = any(
            guard.loop_depth >= len(run.iterations) > 0 and guard.kind is not GuardKind.HANDLER for guard in run.guards
        )
        if enabled or not is_partial:
            data.owner.frozen = not enabled
    elif enabled and not (data.node and data.node.from_call):
        data.node, data.is_tensor = run.node(Link.SOURCE, (), run.place(at), own=Certainty.SURE), True


def update_in_place(
    run: Run, data: Data, operands: list[Value], link: Link, at: ir.Node, target: ir.Expr | None, source: ir.Expr | None
) -> None:
    place = run.place(at)
    added = nodes_in(operands)
    if added and run.grad is not False and data.attribute != "data":
        data.node = run.recorded(link, [*nodes_in([data]), *added], place)
        data.forward = data.forward or next((item.forward for value in operands for item in contents(value)), None)
        if (
            data.shares is not None
            and data.node is not None
            and not data.is_detached
            and data.made.statement is run.statement
        ):
            data.shares.node = run.recorded(Link.SUM, [*nodes_in([data.shares]), data.node], place)
        if data.node and run.iterations and run.iterations[-1] not in data.born:
            written = at if isinstance(at, ir.Expr) else target
            if written is not None:
                assignments.note_carry(run, data, STORAGE, [data.node], written, source)


def device_of(value: Value | None) -> Device:
    names = {option.value for option in options_of(value) if isinstance(option, Const)} if value else set()
    return Device.HOST if names == {"cpu"} else Device.ACCELERATOR


def _is_type(value: Value | None, integral: bool = False) -> bool:
    if not isinstance(value, External) or not value.name.startswith(("torch.", "builtins.")):
        return False
    return not integral or value.name.rpartition(".")[2] in operations.INTEGER_TYPES


def _convert(run: Run, name: str, data: Data, arguments: Arguments) -> Data:
    if any(_is_type(value, integral=True) for value in arguments.values):
        return integer(run, [data], arguments.call, data.size)
    result = view(run, data, arguments.call)
    destination = arguments.get(0, "device")
    written = arguments.source_of(destination)
    names_dtype = _is_type(destination) or (written is not None and "dtype" in run.frame.module.code_of(written))
    if name in ("cpu", "cuda") or (name == "to" and destination is not None and not names_dtype):
        result.device = (
            Device.HOST if name == "cpu" else Device.ACCELERATOR if name == "cuda" else device_of(destination)
        )
        for loop in data.varies:
            loop.feeds_model = True
    if name in ("cpu", "contiguous", "half", "double") or result.device is Device.HOST:
        result.shares = result.sliced = None
    if not data.is_tensor and data.forward is None:
        # It may yet turn out to be a model.
        result.owner, result.is_foreign, result.frozen = data, data.is_foreign, data.frozen
    return result


def create(run: Run, name: str, arguments: Arguments) -> Data:
    place = run.place(arguments.call)
    given = [*arguments.positional, *(arguments.keywords[key] for key in ("size", "data") if key in arguments.keywords)]
    shape = [item for value in given for item in (items_of(value) if isinstance(value, Box) else [value])]
    numbers = [item.value for item in shape if isinstance(item, Const)]
    is_literal = name in ("tensor", "new_tensor", "as_tensor") or (
        name.endswith("Tensor") and any(isinstance(v, Box) for v in arguments.positional)
    )
    is_tiny = (
        len(numbers) == len(shape)
        and not arguments.spread
        and (len(shape) <= 1 if is_literal else all(n in (0, 1) for n in numbers))
    )
    device = arguments.keywords.get("device")
    data = run.data(
        place,
        is_tensor=True,
        role=Role.PLACEHOLDER if is_tiny and not name.endswith("_like") and not (is_literal and shape) else Role.NONE,
        size=Size.SCALAR if is_tiny else Size.UNKNOWN,
        device=Device.UNKNOWN if device is None else device_of(device),
        varies=varying(arguments.values),
    )
    if truth(arguments.keywords.get("requires_grad", Const(False))):
        set_requires_grad(run, data, True, arguments.call)
    return data


def apply(run: Run, name: str, data: Data, arguments: Arguments) -> Value | None:
    """`data.name(...)` or `torch.name(data, ...)`. None if the table does not have it."""
    at = arguments.call
    inputs = [data, *arguments.values]
    if name in operations.PYTHON_RESULTS:
        return Plain(varies=data.varies if name in ("item", "tolist", "numpy") else frozenset())
    if name in operations.SAVING or name in operations.REDUCTIONS:
        note_use_as_tensor([data])
    if name in operations.DETACHING:
        return detached(run, data, at)
    if name in operations.FACTORIES:
        return create(run, name, arguments)
    if name in operations.CONVERSIONS or (name == "type" and arguments.positional):
        return _convert(run, name, data, arguments)
    if name in operations.VIEWS or name in operations.SPLITS:
        result = view(run, data, at)
        result.may_be_other = name in operations.SPLITS
        return result
    if name in operations.SLICES:
        result = view(run, data, at)
        result.role = Role.NONE
        result.sliced, result.size = at if isinstance(at, ir.Expr) else None, min(result.size, Size.SMALL)
        return result
    has_dimension = bool(arguments.positional) or "dim" in arguments.keywords or "axis" in arguments.keywords
    is_pairwise = name in ("max", "min") and any(
        isinstance(value, Data) and (value.is_tensor or value.forward) for value in arguments.positional
    )
    size = None
    if name in operations.REDUCTIONS and not is_pairwise:
        size = (
            min(data.size, Size.SMALL)
            if (has_dimension and name != "norm") or "dim" in arguments.keywords
            else Size.SCALAR
        )
    if name in operations.INTEGER:
        return integer(run, inputs, at, (data.size if name == "argsort" else Size.SMALL) if size is None else size)
    if name in operations.RANKED and not is_pairwise and (has_dimension or name not in operations.REDUCTIONS):
        values = derive(run, [data], Link.LIGHT, at, data.size if name == "sort" else min(data.size, Size.SMALL))
        pair = containers.sequence(run, [values, integer(run, [data], at)])
        pair.fields.update({"values": values, "indices": items_of(pair)[1]})
        return pair
    if name in operations.KEEPS_GRAPH:
        link = Link.SUM if name in operations.SUMS else Link.LIGHT if name in operations.LIGHT else Link.SAVING
        result = derive(run, [data] if name in operations.REDUCTIONS and not is_pairwise else inputs, link, at, size)
        result.role = data.role if name == "clone" and data.role is Role.GRADIENT else Role.NONE
        return result
    is_in_place = data.is_tensor or name[:-1] in operations.KNOWN or name[:-1] in operations.IN_PLACE_ONLY
    if name.endswith("_") and not name.startswith("_") and is_in_place:
        return _apply_in_place(run, name[:-1], data, arguments)
    return None


def _apply_in_place(run: Run, name: str, data: Data, arguments: Arguments) -> Value:
    if name == "requires_grad":
        set_requires_grad(run, data, truth(arguments.get(0, "requires_grad") or Const(True)), arguments.call)
    elif name == "detach":
        for whole in data.lineage():
            if isinstance(whole, Data) and (whole is data or not whole.is_module):
                whole.node = None
        run.events.resets.setdefault((data, STORAGE), []).append(run.place(arguments.call))
    elif data.role is Role.GRADIENT and (
        name == "zero" or (name == "fill" and truth(arguments.get(0) or Plain()) is False)
    ):
        run.events.gradient_resets.append(
            GradientReset(run.place(arguments.call), data.owner or data, False, by_hand=True)
        )
    else:
        link = Link.SUM if name in operations.SUMS or name == "copy" else Link.LIGHT
        carrier = next((value for value in arguments.values if any(node.from_call for node in nodes_in([value]))), None)
        update_in_place(
            run, data, arguments.values, link, arguments.call, arguments.receiver, arguments.source_of(carrier)
        )
    return data
