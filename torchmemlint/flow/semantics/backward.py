"""A backward pass, and what is still bound when it begins."""

from __future__ import annotations

from torchmemlint.flow.semantics import hooks, tensors
from torchmemlint.flow.state import graph
from torchmemlint.flow.state.events import Binding
from torchmemlint.flow.state.graph import Backward, Link
from torchmemlint.flow.state.places import Place
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    FALSE,
    LOOSE,
    NONE,
    Arguments,
    Box,
    Data,
    Holder,
    Instance,
    Size,
    Value,
    items_of,
    nodes_in,
    options_of,
    truth,
)


def backward(run: Run, roots: list[Value], arguments: Arguments, accumulates: bool = True) -> None:
    place, first = run.place(arguments.call), arguments.get(0)
    for option in options_of(roots[0]) if accumulates and len(roots) == 1 else ():
        if isinstance(option, Data):
            option.is_tensor = True
            option.size = option.size if first is not None and roots[0] is not first else Size.SCALAR
    is_given = isinstance(first, Box) or any(root in options_of(first or NONE) for root in roots)
    is_method = accumulates and bool(roots) and not is_given
    retain = truth(arguments.get(1 if is_method else -1, "retain_graph") or FALSE)
    create = truth(arguments.keywords.get("create_graph", FALSE))
    event = Backward(
        place,
        nodes_in(roots),
        retains=bool(retain or (create and "retain_graph" not in arguments.keywords)),
        retain_argument=arguments.written("retain_graph", 1) if retain and not create else None,
        create_argument=arguments.written("create_graph") if create else None,
        accumulates=accumulates,
    )
    run.events.backwards.append(event)
    graph.backpropagate(event.roots, event)
    tensors.note_work(run, trains=accumulates)
    hooks.fire_backward(run, place)
    if accumulates and run.stack.iterations:
        note_bound_checkpoints(run, place)
        _note_bound_outputs(run, place)


def differentiate(run: Run, name: str, arguments: Arguments) -> Value:
    """`torch.autograd.backward` and `torch.autograd.grad`."""
    outputs = arguments.get(0, "outputs" if name == "grad" else "tensors") or NONE
    backward(run, items_of(outputs) if isinstance(outputs, Box) else [outputs], arguments, name == "backward")
    for node in nodes_in([arguments.get(1, "inputs") or NONE]) if name == "grad" else ():
        node.backwards.append(run.events.backwards[-1])
    keeps_graph = truth(arguments.keywords.get("create_graph", NONE)) is not False
    gradient = tensors.derive(run, [outputs], Link.SAVING if keeps_graph else None, arguments.call, Size.UNKNOWN, True)
    return run.box("tuple", is_open=True, is_fixed=True, fields={(LOOSE, None): gradient})


def note_bound_checkpoints(run: Run, place: Place, is_whole_job: bool = False) -> None:
    """`place` is work on a batch, or a call that does all such work."""
    for load in run.events.loads:
        is_loaded_for_it = load.place.iterations == run.stack.iterations and not is_whole_job
        if load.training is not None or is_loaded_for_it or not load.restored:
            continue
        frames = [run.stack.frame, *run.stack.frames, *run.heap.globals.values()]
        holders: list[Holder] = [*frames, *(frame.receiver for frame in frames if isinstance(frame.receiver, Instance))]
        for holder in holders:
            for name, value in holder.fields.items():
                options = options_of(value)
                if isinstance(name, str) and any(each is load.checkpoint or each in load.restored for each in options):
                    load.bound_in = load.bound_in or getattr(holder, "module", None)
                    load.bound_as, load.training = load.bound_as or name, place


def _note_bound_outputs(run: Run, place: Place) -> None:
    frame = run.stack.frame
    for name, value in frame.fields.items():
        for data in options_of(value):
            is_large = (
                isinstance(data, Data) and data.size > Size.SMALL and data.node is not None and data.node.from_call
            )
            if is_large and isinstance(data, Data) and isinstance(name, str):
                run.events.bindings.append(Binding(place, frame, name, data))
