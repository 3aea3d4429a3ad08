"""Making tensors from tensors: results, views, parts and updates in place."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from torchmemlint.flow.semantics import operations, slots
from torchmemlint.flow.state.graph import Certainty, Link
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    ITEM,
    Box,
    Const,
    Data,
    Device,
    Instance,
    Plain,
    Role,
    Size,
    Value,
    contents,
    is_computed,
    nodes_in,
    options_of,
    varying,
)
from torchmemlint.syntax import ir

_FEW_ROWS = 16


def derive(
    run: Run, inputs: Sequence[Value], link: Link | None, at: ir.Node, size: Size | None = None, is_tensor: bool = False
) -> Data:
    """The result of an operation. A link of None cuts the graph."""
    operands = [data for value in inputs for data in contents(value) if not data.is_module]
    place = run.place(at)
    sizes, devices, forward, is_parameter_sized = [], [], None, False
    for data in operands:
        if data.device is not Device.UNKNOWN and data.device not in devices:
            devices.append(data.device)
        if data.is_tensor or data.forward or (data.node and data.node.proof):
            sizes.append(data.size)
        is_tensor |= data.is_tensor
        is_parameter_sized |= data.is_parameter_sized
        forward = data.forward or forward
    largest = max(sizes or [data.size for data in operands], default=Size.UNKNOWN)
    if link is Link.SAVING and largest <= Size.SMALL:
        link = Link.LIGHT
    return run.data(
        place,
        node=run.heap.recorded(link, nodes_in(operands), place) if link else None,
        is_tensor=is_tensor,
        size=largest if size is None else size,
        device=devices.pop() if len(devices) == 1 else Device.UNKNOWN,
        forward=forward,
        is_parameter_sized=is_parameter_sized and size in (None, largest),
        varies=varying(inputs),
    )


def note_work(run: Run, trains: bool, is_sure: bool = True) -> None:
    """A forward or a backward pass happens here."""
    run.events.activity += 1
    for iteration in run.stack.iterations:
        iteration.loop.runs_model = True
        iteration.loop.surely_runs_model |= is_sure
        iteration.loop.trains |= trains
    if not run.stack.models:
        for iteration in run.stack.iterations[:-1]:
            iteration.loop.has_inner_work = True


def product(run: Run, inputs: Sequence[Value], at: ir.Node) -> Data:
    """`x @ w`, where `w` requires grad, is the forward pass of a model that is nothing but tensors."""
    result = derive(run, inputs, Link.SAVING, at, is_tensor=True)
    operands = [data for value in inputs for data in contents(value)]
    has_weight = any(data.node and data.node.link is Link.SOURCE and data.node.own for data in map(_whole, operands))
    if has_weight and result.forward is None and not run.stack.models:
        result.forward, result.size = result.made, Size.BATCH
        if result.node is not None:
            result.node.link, result.node.from_call = Link.FORWARD, True
        note_work(run, trains=False)
        for loop in result.varies:
            loop.feeds_model = True
    return result


def _whole(data: Data) -> Data:
    return data if data.is_detached else data.shares or data


def arithmetic(run: Run, operator: str, operands: list[Value], at: ir.Node) -> Value:
    options = [option for operand in operands for option in options_of(operand)]
    kinds = set(map(type, options))
    if Instance in kinds:
        run.escape(operands)
        return run.unknown(at, varies=varying(operands))
    is_text = Plain in kinds and any(type(option) is Plain and option.is_text for option in options)
    if is_text or Data not in kinds:
        return Plain(varies=varying(operands), is_text=is_text)
    if operator == "MatrixMultiply" and any(map(is_computed, options)):
        return product(run, operands, at)
    # Scaling by a number saves nothing.
    weighty = [operand for operand in operands if any(map(_is_weighty, options_of(operand)))]
    link: Link | None = Link.SAVING
    if operator in ("BitAnd", "BitOr", "BitXor", "BitInvert", "FloorDivide"):
        link = None
        run.escape(operands, is_likely_pure=True)
    elif operator in ("Add", "Subtract"):
        link = Link.SUM
    elif operator in ("Multiply", "Divide", "Minus", "Plus", "Modulo") and len(weighty) < 2:
        link = Link.LIGHT
    return derive(run, operands, link, at)


def _is_weighty(value: Value) -> bool:
    return type(value) is Data and value.size is not Size.SCALAR and is_computed(value)


def compared(run: Run, operands: list[Value], at: ir.Node) -> Value:
    if any(map(is_computed, operands)):
        return integer(run, operands, at)
    is_about_device = any(type(operand) is Plain and operand.is_about_device for operand in operands)
    return Plain(varies=varying(operands), is_about_device=is_about_device)


def integer(run: Run, inputs: Sequence[Value], at: ir.Node, size: Size = Size.SMALL) -> Data:
    result = derive(run, inputs, None, at)
    result.size, result.is_integer = min(result.size, size), True
    return result


def view(run: Run, data: Data, at: ir.Node) -> Data:
    result = derive(run, [data], Link.LIGHT, at, data.size)
    result.shares, result.sliced, result.is_detached = data.shares or data, data.sliced, data.is_detached
    result.is_flattened, result.is_integer = data.is_flattened, data.is_integer
    result.role = data.role if data.role in (Role.GRADIENT, Role.CHECKPOINT, Role.ARRAY) else Role.NONE
    return result


def detached(run: Run, data: Data, at: ir.Node) -> Data:
    if data.node is not None:
        run.events.detached.append(data.node)
    result = view(run, data, at)
    result.node, result.is_tensor, result.is_detached = None, True, True
    result.owner = data.owner if data.role is Role.GRADIENT else None
    return result


def index(run: Run, data: Data, key: Value, at: ir.Node) -> Data:
    result = view(run, data, at)
    result.varies |= key.varies
    result.role = Role.NONE if result.role is Role.GRADIENT else result.role
    result.is_parameter_sized = False
    if type(at) is not ir.Subscript:
        return result
    indices = [(item, run.events.last_value(item) or key) for item in at.indices]
    if any(is_computed(value) or _is_several(item, value) for item, value in indices):
        result.shares, result.sliced = None, None  # Indexing by a tensor, an array or a list copies.
        result.size = min(result.size, Size.UNKNOWN)
    elif any(_picks_few(item, value) for item, value in indices):
        made = data.made.node
        result.sliced = made if type(made) is ir.Call and ir.called_name(made) in operations.SPLITS else at
        result.size = min(result.size, Size.SMALL)
    return result


def _is_several(item: ir.Expr, value: Value) -> bool:
    """`order[:10]` is no single number, whatever `order` is."""
    if type(value) is Box or (type(value) is Plain and (value.is_array or value.is_range)):
        return True
    return type(item) is ir.Subscript and any(isinstance(each, (ir.Slice, ir.Display)) for each in item.indices)


def _picks_few(item: ir.Expr, value: Value) -> bool:
    if type(item) is ir.Slice:
        bound = item.upper if item.lower is None else item.lower if item.upper is None else None
        count = bound.value if type(bound) is ir.Literal else None
        return isinstance(count, int) and 0 < (count if item.lower is None else -count) <= _FEW_ROWS
    return type(value) is Plain or (type(value) is Const and isinstance(value.value, int))


def part(run: Run, data: Data, key: Hashable, at: ir.Node, unpacked: bool = False) -> Data:
    """An attribute or item of something unknown; the same one each time that it is asked for."""
    known = data.fields.get(key)
    if type(known) is Data:
        return known
    place = run.place(at)
    name = key[1] if isinstance(key, tuple) else key
    is_field = isinstance(key, str) and key not in operations.OUTPUT_ATTRIBUTES
    is_late = isinstance(name, int) and name > 1 and data.forward is not None
    if data.is_tensor or data.role is Role.RECURRENT:
        cap = Certainty.SURE
    elif is_late or (unpacked and key != (ITEM, 0)):
        # After the first, a model's results are as often indices, numbers or a dict for the log.
        cap = Certainty.MAYBE
    else:
        cap = Certainty.LIKELY if is_field or unpacked else Certainty.SURE
    if not is_field and isinstance(name, str) and not data.is_tensor and not operations.names_an_output(name):
        cap = Certainty.MAYBE  # `out["count"]` may well be a number.
    link = Link.FIELD if key in operations.OUTPUT_ATTRIBUTES else Link.PART
    size = data.size if cap is not Certainty.MAYBE else min(data.size, Size.UNKNOWN)
    member = run.data(
        place,
        node=run.heap.node(link, [data.node], place, cap=cap) if data.node else None,
        is_tensor=data.is_tensor and not isinstance(key, str),
        role=data.role if data.role in (Role.CHECKPOINT, Role.RECURRENT) else Role.NONE,
        origin=data.origin if data.role is Role.RECURRENT and data.owner is None else "",
        size=Size.SCALAR if name == "loss" else size,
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
        elif node.is_method_result:
            node.own = Certainty.LIKELY


def parameter(run: Run, at: ir.Node) -> Data:
    place = run.place(at)
    node = run.heap.node(Link.SOURCE, (), place, own=Certainty.LIKELY)
    return run.data(place, node=node, is_tensor=True, role=Role.PARAMETER)


def update_in_place(
    run: Run, data: Data, operands: list[Value], link: Link, at: ir.Node, target: ir.Expr | None, source: ir.Expr | None
) -> None:
    added = nodes_in(operands)
    if not added or run.heap.grad is False or data.attribute == "data":
        return
    place, iterations = run.place(at), run.stack.iterations
    data.node = run.heap.recorded(link, [*nodes_in([data]), *added], place)
    data.forward = data.forward or next((item.forward for value in operands for item in contents(value)), None)
    changed = [data]
    if data.shares is not None and data.node is not None and not data.is_detached:
        # Writing into a view, as in `buffer[i].copy_(out)`, puts the graph into the whole buffer.
        data.shares.node = run.heap.recorded(Link.SUM, [*nodes_in([data.shares]), data.node], place)
        changed.append(data.shares)
    lasting = next((each for each in changed if iterations and iterations[-1] not in each.born), None)
    written = at if isinstance(at, ir.Expr) else target
    if lasting is not None and lasting.node is not None and written is not None:
        slots.note_carry(run, lasting, slots.STORAGE, [lasting.node], written, source)
