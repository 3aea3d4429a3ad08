"""Whether an edited run is rid of what a finding measured. That the finding is no longer reported proves nothing."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import NamedTuple

from torchmemlint.evidence.dead import dead_memory
from torchmemlint.evidence.retention import WHOLE_TENSORS, WORTH_A_NOTE, Retention
from torchmemlint.evidence.series import MIN_SAMPLES
from torchmemlint.evidence.source import Source
from torchmemlint.evidence.units import size
from torchmemlint.evidence.verdicts import Judge
from torchmemlint.model.findings import Evidence, Finding, Fix
from torchmemlint.proof.trial import Trial

_NOISE = 1.1


class Outcome(NamedTuple):
    cured: bool
    text: str
    bytes_per_step: int = 0
    """What the holder still gains."""


def is_growth(evidence: Evidence) -> bool:
    return "stored_at" in evidence.details


def judge(finding: Finding, fix: Fix, path: str, before: Trial, after: Trial) -> Outcome:
    """`fix` is the edit to the file at `path` that makes the one run's sources into the other's."""
    evidence = finding.evidence or Evidence("not-run")
    moved = _Moved(before, path, fix)
    if is_growth(evidence):
        outcome = _growth(evidence, moved, after)
    elif evidence.verdict != "confirmed" or (before.out_of_memory and before.steps < MIN_SAMPLES):
        further = not after.out_of_memory or after.steps > before.steps
        outcome = Outcome(further, "" if further else "it still runs out of memory")
    elif evidence.details.get("pattern") == "dead":
        outcome = _dead(evidence, before, after)
    elif finding.code == "TML403":
        outcome = _time(evidence, after)
    else:
        outcome = _constant(evidence, moved.finding(finding), after)
    if not outcome.cured:
        return outcome
    if before.out_of_memory:
        ending = "it runs out of memory later" if after.out_of_memory else "no longer out of memory"
        return outcome._replace(text="; ".join(filter(None, (outcome.text, ending))))
    if _total(after) > _total(before) * _NOISE + WORTH_A_NOTE:
        return Outcome(False, f"growth rose from {size(_total(before))} to {size(_total(after))} a step")
    if after.steps <= before.steps and after.peak > before.peak * _NOISE + WHOLE_TENSORS:
        return Outcome(False, f"the peak rose from {size(before.peak)} to {size(after.peak)}")
    return outcome


class _Moved:
    """Where lines are after an edit, with paths as a capture has them."""

    def __init__(self, trial: Trial, path: str, fix: Fix) -> None:
        self._directory = trial.directory
        self._source = Source(trial.capture.sources)
        self._path, self._edits = path, fix.edits
        self._names = {self._absolute(name): name for name in trial.capture.sources}

    def _absolute(self, name: str) -> str:
        return os.path.normpath(os.path.join(self._directory, name))

    def place(self, path: str, line: int) -> tuple[str, int]:
        name = self._names.get(self._absolute(path), path)
        if self._absolute(path) != self._path:
            return name, line
        text = self._source.line((name, line))
        start = line, len(text) - len(text.lstrip()) + 1
        above = (edit for edit in self._edits if (edit.end_line, edit.end_column) <= start)
        return name, line + sum(edit.text.count("\n") - (edit.end_line - edit.line) for edit in above)

    def finding(self, finding: Finding) -> Finding:
        path, line = self.place(finding.path, finding.line)
        steps = ((step, self.place(step.path, step.line)) for step in finding.flow)
        flow = tuple(replace(step, path=place[0], line=place[1]) for step, place in steps)
        return replace(finding, path=path, line=line, end_line=line + finding.end_line - finding.line, flow=flow)


def _total(trial: Trial) -> int:
    return sum(retention.bytes + round(retention.rates["host_bytes"]) for retention in trial.retentions)


def _growth(evidence: Evidence, moved: _Moved, after: Trial) -> Outcome:
    stack = tuple(moved.place(place["path"], place["line"]) for place in evidence.details["stored_at"])
    # A holder that no variable reaches has no lasting name, so any such growth counts against the edit.
    left = [
        retention
        for retention in after.retentions
        if retention.holder == evidence.holder or stack in retention.stores or (not stack and not retention.stores)
    ]
    worst = max(left, key=lambda retention: retention.bytes + retention.host_bytes, default=None)
    if any(_persists(evidence, retention) for retention in left) and worst is not None:
        kept = size(worst.bytes) if worst.bytes >= WORTH_A_NOTE else "a graph" if worst.has_graph else "a hook"
        return Outcome(False, f"`{worst.holder}` still gains {kept} a step", worst.bytes)
    now, on_host = (worst.bytes, round(worst.rates["host_bytes"])) if worst else (0, 0)
    nodes, hooks = evidence.details["nodes_per_step"], evidence.details["hooks_per_step"]
    if evidence.bytes_per_step >= WORTH_A_NOTE:
        text = f"{size(evidence.bytes_per_step)} a step -> {size(now) if now else 0}"
    elif nodes or hooks:
        text = f"{nodes:,} graph nodes a step -> 0" if nodes else f"{hooks:g} more hook{'s' * (hooks != 1)} a step -> 0"
    else:
        text = f"{size(evidence.host_bytes_per_step)} of host memory a step -> {size(on_host) if on_host else 0}"
    if on_host >= WORTH_A_NOTE and evidence.bytes_per_step >= WORTH_A_NOTE:
        text += f" on {evidence.device}, with {size(on_host)} a step in host memory"
    return Outcome(True, text, now)


def _persists(evidence: Evidence, retention: Retention) -> bool:
    """A graph or a view is cured when only the stored value is left. Whether that must go too is another finding."""
    if retention.has_graph or retention.rates["hooks"]:
        return True
    if evidence.details["nodes_per_step"]:
        return False
    if evidence.details["is_view"]:
        return retention.is_view and retention.bytes >= WORTH_A_NOTE
    on_device = evidence.bytes_per_step >= WORTH_A_NOTE
    return (retention.bytes if on_device else retention.rates["host_bytes"]) >= WORTH_A_NOTE


def _constant(evidence: Evidence, finding: Finding, after: Trial) -> Outcome:
    """Asks of the edited run the very question that confirmed the finding."""
    source = Source(after.capture.sources)
    for record in after.records:
        retentions = [retention for retention in after.retentions if retention.record is record]
        again, _ = Judge(record, retentions, source, [finding]).judge(finding)
        if again.verdict == "confirmed":
            return Outcome(False, f"the memory is still held: {again.summary}")
        if again.verdict == "not-run" and record.rank in evidence.ranks:
            return Outcome(False, f"the edited run could not be judged: {again.summary}")
    return Outcome(True, f"{size(evidence.bytes_held)} held -> 0")


def _dead(evidence: Evidence, before: Trial, after: Trial) -> Outcome:
    for dead in (dead for record in after.records for dead in dead_memory(record)):
        if (dead.why, dead.holder) == (
            evidence.details["why"],
            evidence.holder,
        ) and dead.bytes * 2 > evidence.bytes_held:
            return Outcome(False, f"{size(dead.bytes)} is still held")
    if after.peak >= before.peak and evidence.details["why"] != "unread":
        return Outcome(False, f"the peak stays at {size(after.peak)}")
    return Outcome(True, f"{size(evidence.bytes_held)} held -> 0, peak {size(before.peak)} -> {size(after.peak)}")


def _time(evidence: Evidence, after: Trial) -> Outcome:
    """The call is gone, so what is left to show is that it was not what kept the memory flat."""
    if any(retention.is_garbage for retention in after.retentions if retention.level):
        return Outcome(False, "without it, tensors wait for the cycle collector")
    return Outcome(True, f"{evidence.details['seconds_per_step'] * 1000:.1f} ms a step in this call -> 0")
