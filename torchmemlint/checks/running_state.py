"""For TML102: objects that update their state from what they are given, by callers that are out of sight."""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.checks.candidates import (
    Candidate,
    Dismissed,
    Verdict,
    assumes_grad,
    finding,
    is_here,
    quoted,
)
from torchmemlint.checks.scale import is_an_application
from torchmemlint.flow.state.graph import Link, Node, ancestors
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    FALSE,
    Data,
    Holder,
    Instance,
    Value,
    contents,
    is_computed,
    nodes_in,
)
from torchmemlint.index.classes import SETUP_METHODS, own_path
from torchmemlint.syntax import ir


def averages_of_weights(run: Run) -> Iterator[Verdict]:
    """A method blends a model's weights into the entries of its object's dict, for callers that are out of sight."""
    root = run.start.root
    if root is None or root.name in SETUP_METHODS or not assumes_grad(run):
        return
    starts = (each.loop.start for each in run.events.iterations if each.loop.over_parameters)
    own = [start for start in starts if start and start.function is root and not start.iterations]
    for statement in ir.statements_in(dict.fromkeys(start.statement for start in own)):
        if not (isinstance(statement, ir.Assign) and isinstance(entry := statement.targets[0], ir.Subscript)):
            continue
        blends = (it for it in contents(run.events.last_value(statement.value) or FALSE) if it.is_parameter_sized)
        graphs = [node for node in nodes_in(blends) if node.certainty]
        has_weights = any(node.link is Link.SOURCE and node.own for node in ancestors(graphs))
        if has_weights and own_path(root, ir.path_of(entry)) and ir.contains(statement.value, entry):
            found = finding(
                "TML102",
                "note",
                own[0].module,
                statement,
                f"{quoted(own[0], entry.value)} takes in the model's weights, and does not detach them.",
                "With grad on, the graphs of all calls are chained and stay.",
                "Update it under `torch.no_grad()`.",
            )
            yield Candidate(entry, found, ask_callers=True)
            return


def sums_of_arguments(run: Run) -> Iterator[Verdict]:
    """A meter that adds the tensor it is given to its state, for callers that the index cannot name."""
    given = set(nodes_in(_arguments_but_numbers(run)))
    reported: set[Holder] = set()
    for write in run.events.attribute_writes if given else ():
        place, meter, value = write.place, write.holder, write.value
        is_lasting = isinstance(meter, Instance) and meter.is_foreign and not meter.is_module and meter not in reported
        if not (is_lasting and isinstance(value, Data) and value.node and is_here(run, place)):
            continue
        is_chained = isinstance(place.statement, ir.AugmentedAssign) or (
            write.source is not None and ir.contains(write.source, write.target)
        )
        if is_chained and not place.iterations and not value.node.backwards and _keeps_graph_of(run, value, given):
            reported.add(meter)
            if is_an_application(run):
                yield Dismissed("TML102", place, "none of the project's loops is seen to give it a graph", True)
                continue
            found = finding(
                "TML102",
                "note",
                place.module,
                place.statement,
                f"{quoted(place, write.target)} takes in a tensor that it is given, and does not detach it.",
                "If that has an autograd graph, as a loss does, the graphs of all calls are chained and stay.",
                "Update it from `.detach()` of the value.",
            )
            yield Candidate(place.node, found, ask_callers=True)


def _arguments_but_numbers(run: Run) -> list[Value]:
    """The default in `update(value, count=1)` shows that `count` is one."""
    root = run.start.root
    parameters = run.start.module.function(root).parameters if root else []
    numbers = {each.name for each in parameters if isinstance(getattr(each.default, "value", None), int | float)}
    return [value for name, value in run.events.parameters.items() if name not in numbers or is_computed(value)]


def _keeps_graph_of(run: Run, value: Data, sources: set[Node]) -> bool:
    """It is made from them by torch's own operations, and something on the way is used as only a tensor can be."""
    past = set(ancestors(nodes_in([value])))
    used = (call.receiver for call in run.events.outside_calls)
    is_tensor = value.is_tensor or any(isinstance(each, Data) and each.is_tensor and each.node in past for each in used)
    return is_tensor and not sources.isdisjoint(past) and not any(each.from_call for each in past)
