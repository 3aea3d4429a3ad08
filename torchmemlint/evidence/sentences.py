"""A retention as evidence: its figures, and the sentence that states them."""

from __future__ import annotations

import math
from typing import Any

from torchmemlint.evidence.retention import FIGURES, NOT_RESULTS, WORTH_A_NOTE, Retention
from torchmemlint.evidence.source import named
from torchmemlint.evidence.units import roughly, size
from torchmemlint.model.capture import Place
from torchmemlint.model.findings import Evidence

_FAR_OFF = 1_000_000


def origin(retention: Retention) -> Place | None:
    """The line that made most of the memory; for a graph, the call into the model rather than a line inside it."""
    if not retention.sites:
        return None
    if not retention.has_graph:
        return retention.sites[0][0]
    stack = max(retention.sites[:3], key=len)
    # The stacks share their outer calls; the first place where they part is in a function that both ran.
    shared = {place for store in retention.stores for place in store}
    inside = (place for place in reversed(stack) if retention.repeats(place) and place not in shared)
    return next(inside, stack[0])


def steps_left(retention: Retention) -> int | None:
    if retention.limit is None or retention.is_garbage or retention.on_host or retention.bytes < WORTH_A_NOTE:
        return None
    if retention.final_size is not None and retention.final_size - retention.held <= retention.limit:
        return None
    steps = retention.limit // retention.bytes
    return steps if steps < _FAR_OFF else None


def _what(retention: Retention) -> str:
    rates, place = retention.rates, origin(retention)
    made = f" made at {named(place)}" if place else ""
    if retention.has_graph and rates["saved_bytes"] * 2 >= retention.bytes:
        return f"activations saved by the graph{made}"
    if retention.is_view:
        return f"views of {size(rates['visible_bytes'])} that pin the whole of the tensors{made}"
    return f"tensors{made}" + (", with their graphs" if retention.has_graph else "")


def _growth(retention: Retention) -> str:
    holder, rates = f"`{retention.holder}`", retention.rates
    tensors = retention.bytes + rates["host_bytes"]
    if retention.is_copied:
        return (
            f"each of the {retention.workers} workers comes to have its own copy of {holder}, about "
            f"{size(retention.held)}; together they gain {size(tensors)} each step"
        )
    if retention.workers:
        where = f"the {retention.workers} loader workers together" if retention.workers > 1 else "the loader's worker"
        return f"{holder} keeps {size(tensors)} more each step in {where}"
    if retention.is_outside_tensors:
        subject = (
            f"{retention.holder} keep{'s' * (retention.holder != FIGURES)}"
            if retention.holder in NOT_RESULTS
            else f"{holder} keeps"
        )
        return f"{subject} {size(tensors)} more in host memory each step, outside tensors"
    if tensors * (retention.period or 1) < WORTH_A_NOTE and retention.has_graph:
        return (
            f"{holder} keeps {rates['nodes']:,.0f} more graph nodes each step, about {size(retention.host_bytes)} "
            "of host memory, while tensor memory stays flat"
        )
    if tensors < WORTH_A_NOTE and rates["hooks"]:
        return f"{holder} gains {rates['hooks']:g} more hook{'s' * (rates['hooks'] != 1)} each step"
    if retention.is_garbage:
        return (
            f"{size(tensors)} on {retention.device} each step stays in {holder} until the cycle collector runs "
            f"({_what(retention)})"
        )
    if rates["host_bytes"] > retention.bytes:
        return f"{holder} keeps {size(rates['host_bytes'])} more in host memory each step ({_what(retention)})"
    return f"{holder} keeps {size(retention.bytes)} more on {retention.device} each step ({_what(retention)})"


def evidence_of(retention: Retention) -> Evidence:
    clauses = [_growth(retention)]
    if retention.period:
        gain = size((retention.bytes + retention.host_bytes) * retention.period)
        clauses[0] += f" on average: {gain} every {retention.period:,} steps"
    if retention.is_emptied:
        clauses.append(
            f"it is emptied or stops growing within {retention.capacity:,} steps, by {size(retention.final_size or 0)}"
        )
    elif retention.final_size is not None:
        clauses.append(f"it is bounded at {retention.capacity:,} entries, and will reach {size(retention.final_size)}")
    left = steps_left(retention)
    if retention.doubt:
        clauses.append(retention.doubt)
    elif left is not None and retention.level != "note":
        clauses.append(f"out of memory in about {roughly(left)} steps" if left > 1 else "memory has run out")
    details: dict[str, Any] = {
        "pattern": "garbage" if retention.is_garbage else "growth" if retention.final_size is None else "filling",
        "loop": {"path": retention.loop.path, "line": retention.loop.line},
        "saved_bytes_per_step": round(retention.rates["saved_bytes"]),
        "nodes_per_step": math.ceil(retention.rates["nodes"]) if retention.period else round(retention.rates["nodes"]),
        "every": retention.period,
        "workers": retention.workers,
        "hooks_per_step": retention.rates["hooks"],
        "is_view": retention.is_view,
        "stored_at": [{"path": path, "line": line} for path, line in (retention.stores or [()])[0]],
        "final_bytes": retention.final_size,
        "steps_until_out_of_memory": left,
    }
    return Evidence(
        "confirmed",
        retention.holder,
        retention.device,
        retention.bytes,
        retention.host_bytes,
        retention.held,
        (retention.record.rank,),
        "; ".join(clauses),
        details,
    )
