"""What one process's run says about one static finding."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from torchmemlint.evidence.allocator import held_by_the_exception
from torchmemlint.evidence.dead import evidence_for, level_of
from torchmemlint.evidence.retention import NOT_RESULTS, WHOLE_TENSORS, WORTH_A_NOTE, Retention
from torchmemlint.evidence.sentences import evidence_of
from torchmemlint.evidence.series import Window, is_judged, stretches_of
from torchmemlint.evidence.source import Source
from torchmemlint.evidence.units import size
from torchmemlint.model.capture import Dead, Forward, Held, Place, Probe, Process
from torchmemlint.model.findings import SEVERITY, Evidence, Finding, Level

Judgement = tuple[Evidence, Level]

_ABOUT_GRAPHS = {"TML101", "TML102", "TML103", "TML104", "TML105"}
ABOUT_GROWTH = _ABOUT_GRAPHS | {"TML106", "TML201", "TML202", "TML302", "TML303", "TML304", "TML306", "TML307"}
_ABOUT_AN_OBJECT = {"TML309", "TML310", "TML311", "TML312"}
"""They may point at where a metric, a loader or a data set is made, far from where it grows."""
ABOUT_GROWTH |= _ABOUT_AN_OBJECT
NOT_RUN = Evidence("not-run", summary="this line was not seen to run")
_AT_THE_MAKING_LINE = {"TML103", "TML104", "TML105", "TML106", "TML304", "TML307"}
_NEED_REPEATING = {"TML101", "TML102", "TML103", "TML202", "TML302", "TML303", "TML304", "TML309", "TML311"}
_NOTICEABLE_SHARE = 0.01


class Judge:
    def __init__(self, record: Process, retentions: list[Retention], source: Source, findings: list[Finding]) -> None:
        self._record, self._retentions, self._source = record, retentions, source
        self._loops = [stretch for loop in record.loops if is_judged(loop) for stretch in stretches_of(loop)]
        self._pointed_at = [r for r in retentions if any(self._stores_at(r, self._lines(f)) for f in findings)]
        self._measures: dict[str, Callable[[Finding], Judgement | None]] = {
            "TML104": self._unused_graph,
            "TML301": self._release,
            "TML404": self._release,
            "TML305": self._constant,
            "TML306": self._exception,
            "TML308": self._dead,
            "TML312": self._workers,
            "TML401": self._gradients,
            "TML402": self._gradients,
            "TML403": self._flush,
        }

    def judge(self, finding: Finding) -> Judgement:
        retentions = [retention for retention in self._retentions if self._explains(finding, retention)]
        for retention in retentions:
            retention.claimed = True
        if retentions:
            return evidence_of(retentions[0]), retentions[0].level or "note"
        if finding.code == "TML401" and self._frees_gradients_by_default(finding):
            return self._nothing(f"on torch {self._record.torch}, `zero_grad()` frees the gradients")
        if not _among(self._lines(finding), self._record.ran):
            loaded = self._constant(finding) if finding.code == "TML305" else None
            return loaded or (NOT_RUN, finding.level)
        if finding.code not in self._measures and finding.code not in ABOUT_GROWTH:
            return Evidence(
                "not-run", summary="this line ran, but a run has no measurement for this rule"
            ), finding.level
        measured = self._measures.get(finding.code, self._constant)(finding)
        if measured is not None:
            return measured
        repeated = any(_among(self._lines(finding), loop.repeated) for loop in self._loops)
        if not self._loops or (finding.code in _NEED_REPEATING and not repeated):
            return Evidence("not-run", summary="this line ran too few times to show growth"), finding.level
        return self._nothing("this line ran, and nothing that it stores piled up")

    def _frees_gradients_by_default(self, finding: Finding) -> bool:
        """The rule fired because the project admits torch 1, and the tracer runs only on later ones."""
        return re.search(r"\bzero_grad\(\s*\)", self._source.text((finding.path, finding.line))) is not None

    def _lines(self, finding: Finding) -> set[Place]:
        spanned = ((finding.path, line) for line in range(finding.line, max(finding.line, finding.end_line) + 1))
        return {place for line in spanned for place in self._source.statement(line)}

    def _flow(self, finding: Finding) -> set[Place]:
        return {place for step in finding.flow for place in self._source.statement((step.path, step.line))}

    def _names(self, finding: Finding) -> set[str]:
        """The names on the finding's lines; for a decorator, that of its function too."""
        lines = self._lines(finding)
        path, last = max(lines)
        while self._source.line((path, last)).lstrip().startswith("@"):
            last += 1
            lines.add((path, last))
        return {word for place in lines for word in self._source.words(place)} - {"self"}

    @staticmethod
    def _stores_at(retention: Retention, lines: set[Place]) -> bool:
        return any(place in lines for stack in retention.stores for place in stack)

    def _explains(self, finding: Finding, retention: Retention) -> bool:
        code, lines = finding.code, self._lines(finding)
        if code not in ABOUT_GROWTH or (code in _ABOUT_GRAPHS and not retention.has_graph):
            return False
        if (code == "TML302" and not retention.is_view) or (code == "TML202" and not retention.rates["hooks"]):
            return False
        if code in _ABOUT_AN_OBJECT:
            if retention.has_graph or (code == "TML312") != bool(retention.workers):
                return False
            words = set(re.findall(r"[A-Za-z_]\w*", retention.holder)) if retention.holder not in NOT_RESULTS else set()
            return self._stores_at(retention, lines | self._flow(finding)) or bool(words & self._names(finding))
        if self._stores_at(retention, lines):
            return True
        if retention.is_tied_by_a_hook:
            return False
        if code in _AT_THE_MAKING_LINE and any(place in lines for stack in retention.sites for place in stack):
            return True
        # Two meters share one storing line, so a flow decides only where no finding points at the growth itself.
        if any(retention is other for other in self._pointed_at):
            return False
        flow = self._flow(finding)
        if any(stack[0] in flow for stack in retention.stores):
            return True
        is_named = _last_name(retention.holder) in self._names(finding)
        return is_named and (code == "TML307" or not retention.stores)

    def _confirmed(self, summary: str, holder: str | None, held: int, **details: Any) -> Evidence:
        record = self._record
        return Evidence("confirmed", holder, record.device, 0, 0, held, (record.rank,), summary, details)

    def _nothing(self, summary: str, **details: Any) -> Judgement:
        return Evidence("not-observed", device=self._record.device, summary=summary, details=details), "note"

    def _held(self) -> list[Held]:
        return sorted((entry for loop in self._loops for entry in loop.held), key=lambda entry: -entry.bytes)

    def _grows(self, entry: Held) -> bool:
        return any(retention.level and retention.holder == entry.holder for retention in self._retentions)

    def _constant(self, finding: Finding) -> Judgement | None:
        """Memory that stays from step to step without growing."""
        code, lines = finding.code, self._lines(finding)
        # Only what the statement stores into counts, not what it reads.
        targets = set(re.findall(r"\w+", re.split(r"[(=]", self._source.text(min(lines)))[0])) - {"self"}
        for entry in self._held():
            is_named = not targets.isdisjoint(re.findall(r"[A-Za-z_]\w*", entry.holder))
            if code == "TML305":
                made = any(place in lines for site in entry.sites for place in site.stack)
                kept = entry.bytes - entry.model_bytes if made else 0
            elif code in ("TML202", "TML303", "TML304", "TML309", "TML311"):
                kept = 0
            elif code == "TML302":
                kept = entry.bytes - entry.visible_bytes if is_named else 0
            elif code == "TML306":
                kept = entry.bytes if "__traceback__" in entry.holder else 0
            elif code in ("TML106", "TML307", "TML310"):
                kept = entry.bytes if is_named and not entry.model_bytes else 0
            else:
                retained = code == "TML105" and any(_among(lines, loop.repeated) for loop in self._loops)
                kept = entry.saved_bytes if is_named or retained else 0
            if kept >= WORTH_A_NOTE:
                what = " of saved activations" if kept == entry.saved_bytes else ""
                summary = f"`{entry.holder}` holds {size(kept)}{what} between steps"
                summary += "" if self._grows(entry) else "; it does not grow"
                return self._confirmed(summary, entry.holder, kept, pattern="constant"), _flat(finding, kept)
        return None

    def _dead(self, finding: Finding) -> Judgement | None:
        record, places = self._record, self._lines(finding) | self._flow(finding)
        for dead in record.dead:
            if dead.place in places or _last_name(dead.holder) in self._names(finding):
                return evidence_for(dead, record), level_of(dead, record) or "note"
        for entry in (entry for entry in self._held() if not self._grows(entry)):
            if _last_name(entry.holder) in self._names(finding) and entry.bytes - entry.model_bytes >= WHOLE_TENSORS:
                dead = Dead("unread", entry.holder, min(places), entry.bytes - entry.model_bytes, 0)
                summary = f"`{entry.holder}` holds {size(dead.bytes)} between steps; it does not grow"
                return self._confirmed(summary, entry.holder, dead.bytes, pattern="constant"), level_of(
                    dead, record
                ) or "note"
        # Dead memory is looked for in loops, and a second model may load after the last of them.
        peaks = {place for last in finding.flow[-1:] for place in self._source.statement((last.path, last.line))}
        if peaks and not any(_among(peaks, loop.repeated) for loop in self._loops):
            return Evidence("not-run", summary="no step was measured where it would add to the peak"), finding.level
        return self._nothing("nothing large stayed bound here") if self._loops else None

    def _workers(self, finding: Finding) -> Judgement | None:
        if any(is_judged(loop) for worker in self._record.workers for loop in worker.loops):
            return self._nothing("the workers' memory did not grow by it")
        return Evidence("not-run", summary="no loader's worker was seen to make three batches"), finding.level

    def _exception(self, finding: Finding) -> Judgement | None:
        failure = self._record.failure
        kept = held_by_the_exception(failure)
        if failure and kept and self._lines(finding).intersection(failure.stack):
            summary = f"the exception still held {size(kept)} when this retry ran out of memory"
            return self._confirmed(summary, None, kept, pattern="constant"), "error"
        # A retry's cost lies within a step, so quiet steps do not clear it.
        unmeasured = Evidence("not-run", summary="no exception kept memory between steps, and no retry failed")
        return self._constant(finding) or (unmeasured, finding.level)

    def _forwards_at(self, lines: set[Place]) -> list[Forward]:
        return [site for site in self._record.forwards if lines.intersection(site.stack)]

    def _unused_graph(self, finding: Finding) -> Judgement | None:
        lines = self._lines(finding)
        sites = self._forwards_at(lines) or self._forwards_at(self._flow(finding))
        unused = [site for site in sites if site.graphs and not site.backpropagated]
        if not sites:
            return self._constant(finding)
        if not unused:
            recorded = any(site.graphs for site in sites)
            return self._nothing("its graph was backpropagated" if recorded else "this call recorded no graph")
        site = max(unused, key=lambda site: site.bytes)
        called_at = site.stack[0]
        holders = (
            entry
            for entry in self._held()
            if entry.saved_bytes and any(called_at in made.stack for made in entry.sites)
        )
        holder = next((entry.holder for entry in holders), None)
        summary = f"each call records a graph of {size(site.bytes)} that nothing backpropagates"
        summary += f", and `{holder}` keeps it through the next call" if holder else ""
        level = _flat(finding, site.bytes)
        if finding.level == "note" and finding.fix is None:  # The code may need the graph for something else.
            level = level_of(Dead("graph", "", called_at, site.bytes, 0), self._record) or "note"
        return self._confirmed(summary, holder, site.bytes, pattern="constant"), level

    def _probe(self, finding: Finding) -> Probe | None:
        lines = self._lines(finding)
        return next((probe for probe in self._record.probes if probe.place in lines), None)

    def _per_step(self, probe: Probe) -> tuple[dict[str, float], float] | None:
        """The probe's totals for one step of the innermost training loop that runs it, and that step's seconds."""
        for loop in sorted(self._loops, key=lambda loop: (loop.kind == "forward", -loop.number)):
            window = Window(loop, self._record.warmup)
            totals = [next((p for p in sample.probes if p.place == probe.place), None) for sample in loop.samples]
            rates = {
                name: window.rate([getattr(t, name, 0) for t in totals])
                for name in ("hits", "seconds", "freed", "kept")
            }
            if rates["hits"]:
                return rates, window.rate([sample.seconds for sample in loop.samples])
        return None

    def _release(self, finding: Finding) -> Judgement | None:
        probe = self._probe(finding)
        if probe is None or not probe.freed + probe.kept:
            return None
        per_step = self._per_step(probe)
        figures, when = (per_step[0], " each step") if per_step else ({"freed": probe.freed, "kept": probe.kept}, "")
        freed, kept = round(figures["freed"]), round(figures["kept"])
        summary = f"this frees {size(freed)} of {size(freed + kept)}{when}"
        if kept < WORTH_A_NOTE:
            return self._nothing(summary, bytes_freed=freed)
        holder, saved = probe.holder, probe.saved
        keeper = f"the graph behind `{holder}`" if saved else f"`{holder}`" if holder else "a graph or C++ code"
        evidence = self._confirmed(
            f"{summary}: {keeper} still holds {size(kept)}", holder, kept, bytes_freed=freed, held_by_graph=saved
        )
        return evidence, "warning" if saved and kept >= WHOLE_TENSORS else finding.level

    def _gradients(self, finding: Finding) -> Judgement | None:
        if not self._record.counts.backward:
            return None
        probe = self._probe(finding)
        if finding.code == "TML401" and probe is not None:
            kept, when = probe.kept, "after this line"
        else:
            sites = self._forwards_at(self._lines(finding) | self._flow(finding)) or self._record.forwards
            kept, when = max((site.gradient_bytes for site in sites), default=0), "through the forward pass"
        if not kept:
            return self._nothing(f"no gradients stay {when}")
        summary = f"{size(kept)} of gradients stay on {self._record.device} {when}"
        return self._confirmed(summary, None, kept, gradient_bytes=kept), finding.level

    def _flush(self, finding: Finding) -> Judgement | None:
        probe = self._probe(finding)
        per_step = probe and self._per_step(probe)
        if not per_step or per_step[1] <= 0:
            return Evidence("not-run", summary="this line ran too few times to be timed"), finding.level
        seconds = per_step[0]["seconds"]
        share = min(seconds / per_step[1], 1.0)
        summary = f"this takes {seconds * 1000:.1f} ms each step, {share:.0%} of the step's time"
        level = "note" if share < _NOTICEABLE_SHARE else finding.level
        if self._record.allocator is None and "empty_cache" in self._names(finding):
            summary = "this runs in every step; only a GPU has a cache, so only a run there can show the cost"
            level = "note"
        return self._confirmed(summary, None, 0, share_of_step=share, seconds_per_step=seconds), level


def _among(lines: set[Place], by_file: dict[str, list[int]]) -> bool:
    return any(line in by_file.get(path, ()) for path, line in lines)


def _last_name(holder: str) -> str:
    names = re.findall(r"[A-Za-z_]\w*", re.sub(r"\[.*?\]| in its closure| in \w+\(\)", "", holder))
    return names[-1] if names else ""


def _flat(finding: Finding, kept: int) -> Level:
    """Memory that does not grow raises the peak, which is a warning at most."""
    return "warning" if kept >= WHOLE_TENSORS or SEVERITY[finding.level] >= SEVERITY["warning"] else "note"
