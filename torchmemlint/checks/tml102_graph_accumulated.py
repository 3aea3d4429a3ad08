"""TML102: a sum or a moving average chains the graphs of many steps. A tensor used as a list is TML101."""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.checks import edits
from torchmemlint.checks.candidates import Candidate, finding, quoted, span_of
from torchmemlint.checks.carries import attribute_of, carry_groups, is_reset
from torchmemlint.checks.detaching import detach_fix
from torchmemlint.checks.retention import COSTS, blame, flow_of, judge
from torchmemlint.flow.events import Carry
from torchmemlint.flow.graph import Cost
from torchmemlint.flow.places import LoopKind
from torchmemlint.flow.run import Run
from torchmemlint.flow.tensors import STORAGE
from torchmemlint.flow.values import Data
from torchmemlint.model.findings import SEVERITY
from torchmemlint.syntax import ir


def _is_used_by_backward(carry: Carry) -> bool:
    """One that feeds each step's own loss through a retained graph still chains every step to the last."""
    return any(not (backward.retains and backward.place.within(carry.loop)) for backward in carry.node.backwards)


def check(run: Run) -> Iterator[Candidate]:
    for group in carry_groups(run, through_model=False):
        site = group[0].place.node
        if any(carry.node.backwards for carry in group):
            yield Candidate(site, graph_is_needed=True)
            if any(_is_used_by_backward(carry) or is_reset(run, carry) for carry in group):
                continue
        judged = []
        for carry in group:
            # State that nothing ever resets cannot be meant for a backward pass, whoever reads it.
            is_endless = carry.loop.kind is LoopKind.CALLS and not is_reset(run, carry)
            retention = judge(run, carry.place, carry.node, [carry.loop], carry.holder, attribute_of(carry), is_endless)
            if retention is not None and not (
                is_reset(run, carry) and carry.loop.is_unwritten and not carry.loop.trains
            ):
                judged.append((carry, retention))
        if not judged:
            continue
        carry, retention = max(judged, key=lambda pair: (SEVERITY.get(pair[1].level or "", -1), pair[1].cost))
        place, level = blame(run, carry.place, retention), retention.level
        if place is None or level is None:
            yield Candidate(site, ask_callers=retention.ask_callers and place is not None)
            continue
        if is_reset(run, carry):
            level = "warning" if level == "error" else level
        is_buffer = (
            carry.key == STORAGE and isinstance(site, ir.Subscript) and isinstance(carry.place.statement, ir.Assign)
        )
        target = _written_name(carry)
        holder = quoted(carry.place, target)
        helper = carry.place.function if place is not carry.place else None
        subject = f"In `{helper.name}`, {holder}" if helper else holder
        nodes = [other.node for other in group]
        fixes = [detach_fix(run, carry.place, carry.source, nodes, carry.holder, target)]
        if retention.cost is Cost.ACTIVATIONS and not retention.loop.trains:
            fixes.append(edits.under_no_grad(place, retention.loop) if retention.loop.start else None)
        yield Candidate(
            site,
            finding(
                "TML101" if is_buffer else "TML102",
                level,
                place.module,
                span_of(place),
                f"{subject} is updated from a value with an autograd graph, so it chains the graphs of all iterations.",
                COSTS[retention.cost],
                "Update it from `.detach()` of the value, or from `.item()` of a single number.",
                flow_of(carry.place, retention, f"{holder} takes in the graph here"),
                fixes,
            ),
            retention.ask_callers,
        )


def _written_name(carry: Carry) -> ir.Expr:
    """`self.mean` for `self.mean.mul_(a).add_(b)`."""
    target = carry.target
    while isinstance(target, ir.Call) and isinstance(target.func, ir.Attribute):
        target = target.func.value
    return (
        target.value
        if isinstance(carry.holder, Data) and carry.key == STORAGE and isinstance(target, ir.Subscript)
        else target
    )
