"""TML309: a metric with list state is updated on each batch and never reset."""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.checks.candidates import (
    Candidate,
    Dismissed,
    Verdict,
    by_route,
    finding,
    in_checked_file,
    step,
    where,
)
from torchmemlint.checks.retention import (
    has_unseen_users,
)
from torchmemlint.flow.semantics import metrics
from torchmemlint.flow.state.events import (
    OutsideCall,
)
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    Data,
    Instance,
    Role,
    named_attribute,
)
from torchmemlint.index.classes import SETUP_METHODS
from torchmemlint.syntax.outline import is_under, last_name


def check(run: Run) -> Iterator[Verdict]:
    updates = (
        call
        for call in run.events.outside_calls
        if call.name in ("__call__", "forward", "update") and isinstance(call.receiver, Data)
        if call.receiver.role is Role.METRIC and metrics.keeps_its_inputs(call.receiver.origin)
    )
    for group in by_route(run, updates, lambda call: call.place):
        call, metric = group[-1], group[-1].receiver
        place = in_checked_file(run, call.place)
        if place is None or not isinstance(metric, Data):
            continue
        reason = _excuse(run, call, metric)
        if reason is not None:
            yield Dismissed("TML309", call.place, reason)
            continue
        found = finding(
            "TML309",
            "warning",
            place.module,
            place.node,
            f"This `{last_name(metric.origin)}` keeps the inputs of every call, and nothing resets it.",
            "Its state is a list of each batch's predictions and targets, on their device, which grows for the "
            "whole run.",
            "Call `.reset()` after each `.compute()`, or use the function from `torchmetrics.functional` for one "
            "batch's value.",
            [step(metric.made, "the metric is made here"), step(call.place, "it is updated here")],
        )
        yield Candidate(call.place.node, found)


def _excuse(run: Run, call: OutsideCall, metric: Data) -> str | None:
    if metric.releases:
        return f"reset at {where(metric.releases[0])}"
    if metric.escaped or any(metric in other.arguments.values for other in run.events.outside_calls):
        return "it is handed to code that may reset it, as Lightning's `log` does"
    loops = [loop for loop in call.place.loops_outlived_by(metric.born) if loop.is_long]
    computing = (
        other.place for other in run.events.outside_calls if other.receiver is metric and other.name == "compute"
    )
    is_computed_once = any(not any(loop.is_long for loop in each.loops_outlived_by(metric.born)) for each in computing)
    named = named_attribute(metric)
    if named is not None and _is_reset_elsewhere(run, *named):
        return "another method resets it, or hands it on"
    is_on_an_object = named is not None and named[0].is_foreign
    if is_computed_once and not is_on_an_object and (len(loops) < 2 or not any(loop.trains for loop in loops)):
        return "it gathers one pass over the data"
    return None if loops or is_on_an_object else "it is updated once"


def _is_reset_elsewhere(run: Run, owner: Instance, attribute: str) -> bool:
    for _, method in owner.cls.users(attribute):
        usage, path = method.usage, f"{method.receiver}.{attribute}"
        is_made_anew = (
            method.name not in SETUP_METHODS and len(owner.cls.writers(attribute)) > 1 and path in usage.writes
        )
        if (
            is_made_anew
            or path in usage.reads
            or any(is_under(call, path) and last_name(call) == "reset" for call in usage.calls)
        ):
            return True
    calls = (set(map(last_name, method.usage.calls)) for _, method in owner.cls.methods())
    is_reset_by_name = any(
        "reset" in names and not names.isdisjoint(("getattr", "vars", "values", "modules", "children"))
        for names in calls
    )
    return is_reset_by_name or has_unseen_users(run, attribute)
