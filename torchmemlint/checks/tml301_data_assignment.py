"""TML301: `tensor.data = ...`."""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.checks.candidates import (
    Candidate,
    Dismissed,
    Verdict,
    finding,
    is_here,
    quoted,
)
from torchmemlint.checks.wishes import wish
from torchmemlint.flow.state.events import (
    AttributeWrite,
)
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    Data,
    Instance,
    Role,
    options_of,
)
from torchmemlint.syntax import ir

_SAVE_THE_WEIGHT_ITSELF = ("Conv", "Norm")
"""Their graphs hold the parameter and no view of it, so its storage goes with the assignment."""


def _is_tensor(write: AttributeWrite) -> bool:
    holder = write.holder
    if not isinstance(holder, Data) or holder.is_module:
        return False
    if holder.is_tensor or holder.role is Role.PARAMETER:
        return True
    # A value computed by torch from the old `.data` shows that it was a tensor's.
    target = write.target
    reads_itself = write.source is not None and ir.contains(write.source, target)
    return (
        reads_itself
        and isinstance(write.value, Data)
        and write.value.is_tensor
        and not isinstance(target.value, ir.Attribute)
    )


def _is_placeholder(write: AttributeWrite) -> bool:
    values = [value for value in options_of(write.value) if isinstance(value, Data)]
    if not values or any(value.role is not Role.PLACEHOLDER for value in values):
        return False
    # A buffer that starts out as a placeholder itself is for transfers, and is not a model's weight.
    if isinstance(write.holder, Data) and write.holder.role is Role.PLACEHOLDER:
        return False
    # A module's own one-element tensor is more likely a value than a stand-in.
    return not isinstance(write.holder.owner, Instance) or any(map(_has_no_values, values))


def _has_no_values(placeholder: Data) -> bool:
    call = placeholder.made.node
    first = call.arguments[0].value if isinstance(call, ir.Call) and call.arguments else None
    is_zero = (isinstance(first, ir.Literal) and first.value == 0) or (
        isinstance(first, ir.Display) and not first.items
    )
    return "empty" in placeholder.origin or first is None or is_zero


def _borrows_type(write: AttributeWrite) -> bool:
    return write.source is not None and any(
        isinstance(node, ir.Attribute)
        and node.name.startswith(("dtype", "device", "new_"))
        and ir.is_same(node.value, write.target.value)
        for node in ir.walk(write.source)
    )


def check(run: Run) -> Iterator[Verdict]:
    for write in run.events.attribute_writes:
        place = write.place
        if write.target.name != "data" or not isinstance(place.statement, ir.Assign) or not is_here(run, place):
            continue
        is_placeholder = _is_placeholder(write)
        layer = write.holder.owner
        if not (_is_tensor(write) or (is_placeholder and isinstance(write.holder, Data) and _borrows_type(write))):
            continue
        if is_placeholder and isinstance(layer, Data) and any(kind in layer.origin for kind in _SAVE_THE_WEIGHT_ITSELF):
            yield Dismissed("TML301", place, "this kind of layer saves no view of its weight, so the storage is freed")
        elif is_placeholder and place.in_constructor and not run.events.forwards:
            yield Dismissed("TML301", place, "no graph is there yet as a model is built")
        elif is_placeholder:
            yield _frees_nothing(write)
        elif _meets_a_graph(run, write):
            yield _swaps_storage(write)
        else:
            yield Dismissed("TML301", place, "no graph is in sight that could keep the old storage")


def _meets_a_graph(run: Run, write: AttributeWrite) -> bool:
    """It happens during a pass or in a step of descent, and not while weights are set up, averaged or converted."""
    place = write.place
    if _is_only_just_made(write):
        return False
    reads_gradient = any(isinstance(node, ir.Attribute) and node.name == "grad" for node in ir.walk([write.source]))
    loop = place.loops[-1] if place.loops else None
    is_between_layers = (
        loop is not None
        and any(forward.grad and forward.place.within(loop) for forward in run.events.forwards)
        and not any(backward.place.within(loop) for backward in run.events.backwards)
    )
    if place.hook or reads_gradient or is_between_layers:
        return True
    earlier = (
        forward
        for forward in run.events.forwards
        if forward.place.time < place.time
        # The graph of a function that has returned went with its variables.
        if not any(0 < call.ended < place.time for call in forward.place.calls)
    )
    return any(node.certainty and not node.freed for forward in earlier for node in forward.nodes)


def _is_only_just_made(write: AttributeWrite) -> bool:
    """By this very call, as a parameter that needs no gradient."""
    tensor, place = write.holder, write.place
    if not isinstance(tensor, Data) or tensor.role is not Role.PARAMETER or tensor.node is not None:
        return False
    return (tensor.made.calls, tensor.born) == (place.calls, place.iterations)


def _frees_nothing(write: AttributeWrite) -> Candidate:
    place = write.place
    found = finding(
        "TML301",
        "warning",
        place.module,
        place.statement,
        f"Assigning a placeholder to the `.data` of {quoted(place, write.target.value)} frees nothing while a "
        "graph has saved a view of that tensor.",
        "A linear layer's graph does, so the memory stays until backward has run or the graph is dropped.",
        "Have the graph save a reference instead, with `torch.autograd.graph.saved_tensors_hooks`.",
    )
    return Candidate(write.target, found)


def _swaps_storage(write: AttributeWrite) -> Candidate:
    place = write.place
    found = finding(
        "TML301",
        "note",
        place.module,
        place.statement,
        f"Assigning to the `.data` of {quoted(place, write.target.value)} swaps its storage behind autograd's back.",
        "Graphs and views keep the old storage, so both can be there at once.",
        "To change only the values, use `copy_` under `torch.no_grad()`.",
    )
    return Candidate(write.target, found, [wish("copy_instead", place.statement)])
