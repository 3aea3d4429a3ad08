"""TML908: memory that does not grow, but raises the peak although nothing will use it again."""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.evidence.source import Source
from torchmemlint.evidence.units import MIB, size
from torchmemlint.model.capture import Dead, Process
from torchmemlint.model.findings import Evidence, Finding, Level

_WORDS = {
    "unread": (
        "`{holder}` is never read again, but it keeps its memory.",
        "Delete it with `del {holder}` after its last use, or make it a local of a function that returns.",
    ),
    "backward": (
        "`{holder}` stays bound through the backward pass, which does not need it.",
        "Add `del {holder}` before this line.",
    ),
    "replaced": (
        "`{holder}` keeps the old model until the new one is complete, so both are in memory at once.",
        "Set `{holder}` to `None`, and drop the old optimizer, before the new model is built.",
    ),
    "traceback": (
        "`{holder}` keeps an exception, whose traceback holds the tensors of the call that failed.",
        "Keep `str(error)` instead, or clear it with `error.with_traceback(None)`.",
    ),
    "output": (
        "IPython keeps this cell's result in `{holder}` and `_`, with all that it refers to.",
        "End the line with `;`, or show a summary such as `.shape` or `.item()`; `%reset -f out` frees it.",
    ),
    "gradients": (
        "The gradients made here stay in memory until the next `zero_grad()`, through the peak.",
        "Call `zero_grad()` straight after the optimizer's step.",
    ),
    "graph": (
        "This call records a graph that nothing backpropagates, and its activations set the peak.",
        "Run it under `torch.no_grad()`.",
    ),
}
_LARGE = 32 * MIB
_SHARE = 0.15


def _at_the_peak(record: Process) -> Iterator[Dead]:
    peak = record.peak
    made = peak and next((line for line in peak.lines if line.part == "gradients"), None)
    if peak and made and peak.stale_gradients:
        yield Dead("gradients", "the parameters' .grad", made.place, peak.stale_gradients, 0)
    for site in record.forwards if peak and peak.phase != "backward" else ():
        is_settled = record.outcome == "finished" or record.ended_by == "enough" or not record.may_train
        sets_it = peak and peak.during and peak.during.kind == "forward"
        if site.stack and site.graphs > 1 and not site.backpropagated and is_settled and sets_it:
            yield Dead("graph", "the output's graph", site.stack[0], site.bytes, 0)


def dead_memory(record: Process) -> list[Dead]:
    return [*record.dead, *_at_the_peak(record)]


def level_of(dead: Dead, record: Process) -> Level | None:
    share = dead.bytes / max(record.peak.bytes if record.peak else 0, 1)
    if dead.why in ("traceback", "output"):
        return "warning" if dead.bytes >= 4 * MIB else "note"
    if dead.why == "backward" and (record.peak is None or record.peak.phase != "backward"):
        return None
    if share < _SHARE:
        return None
    is_data = dead.why == "unread" and dead.model_bytes * 2 < dead.bytes and record.allocator is None
    least = 2 * _LARGE if is_data else _LARGE // 2 if dead.model_bytes else _LARGE
    return "warning" if dead.bytes >= least else "note" if dead in record.dead else None


def evidence_for(dead: Dead, record: Process) -> Evidence:
    peak = f", of a peak of {size(record.peak.bytes)}" if record.peak else ""
    holder = f"`{dead.holder}`" if dead in record.dead else dead.holder
    summary = f"{holder} holds {size(dead.bytes)} on {record.device} that nothing uses again{peak}"
    details = {"pattern": "dead", "why": dead.why}
    return Evidence("confirmed", dead.holder, record.device, 0, 0, dead.bytes, (record.rank,), summary, details)


def dead_findings(record: Process, source: Source, known: list[Finding]) -> Iterator[Finding]:
    """`known` are the findings so far, which may have said the same in their own way."""
    said = [f for f in known if f.level != "note" and f.evidence and f.evidence.verdict == "confirmed"]
    holders = {finding.evidence.holder for finding in said if finding.evidence}
    places = {place for finding in said for place in source.statement((finding.path, finding.line))}
    places |= {(step.path, step.line) for finding in said for step in finding.flow}
    codes = {finding.code for finding in said}
    grows = any(finding.evidence and finding.evidence.details.get("nodes_per_step") for finding in said)
    for dead in dead_memory(record):
        level = level_of(dead, record)
        is_known = {
            "gradients": bool(codes & {"TML401", "TML402"}),
            "graph": grows or dead.place in places,
        }.get(dead.why, any(holder and dead.holder.startswith(holder) for holder in holders))
        if level is not None and not is_known:
            message, advice = (text.format(holder=dead.holder) for text in _WORDS[dead.why])
            yield source.finding(
                "TML908", level, dead.place, message, advice=advice, evidence=evidence_for(dead, record)
            )
