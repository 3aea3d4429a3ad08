"""Tries one edit after another, each on top of those already proved. It writes nothing."""

from __future__ import annotations

import difflib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchmemlint.config.selection import relative_path
from torchmemlint.edits.apply import FixError, apply_fixes
from torchmemlint.model.capture import Capture
from torchmemlint.model.errors import UnreadableSource
from torchmemlint.model.findings import SEVERITY, Evidence, Finding
from torchmemlint.proof import agreement, allocator, cure
from torchmemlint.proof.candidates import Candidate, Effect, candidates
from torchmemlint.proof.program import Program
from torchmemlint.proof.trial import Interrupted, Runner, Trial
from torchmemlint.proof.unrun import Unrun
from torchmemlint.sources.reading import decode_module, read_bytes
from torchmemlint.tracer.settings import DEFAULT_STEPS

MAX_RUNS = 30
_MAX_CANDIDATES = 6
_NOT_ABOUT_A_LINE = ("TML902", "TML904")
_NO_EDIT = "no edit is known for this; see the finding's advice"
_NEEDS_A_GPU = "its edit matters only on a GPU, so a run on the CPU cannot prove it"
_INSTALLED = {"site-packages", "dist-packages"}


class _Unprovable(Exception):
    """No edit to this program can be proved. The message says why."""


class _Rejected(Exception):
    pass


class Search:
    def __init__(self, capture: Capture, runner: Runner, with_notes: bool = False) -> None:
        """`capture` is that of a seeded run of the files as they are."""
        self.first = self.best = Trial(capture)
        self.originals: dict[str, bytes] = {}
        self.attempts: list[dict[str, Any]] = []
        self.notes: list[str] = []
        self.allocator: dict[str, Any] | None = None
        self.runs = 1
        self.spread: agreement.Spread | None = None
        """None until a difference makes it worth the runs to measure."""
        self._runner = runner
        self._lowest = SEVERITY["note" if with_notes else "warning"]
        self._reference = self.first
        self._tried: set[object] = set()

    def run(self) -> None:
        """Raises Interrupted."""
        if self.first.trace["outcome"] == "interrupted":
            raise Interrupted
        try:
            if self.first.failure and not self.first.out_of_memory and self.first.trace["outcome"] != "timeout":
                raise _Unprovable(f"No edit was tried, since the unedited program does not run: {self.first.failure}.")
            while self._improve():
                pass
        except _Unprovable as error:
            self.notes.append(str(error))
        if allocator.is_worth_trying(self.best):
            trial = self._trial("with expandable segments", self.best.edited, dict([allocator.setting()]))
            self.allocator = allocator.outcome(self.best, trial)

    def _improve(self) -> bool:
        findings = self._targets()
        if not findings:
            return False
        program = Program(self.best)
        unrun = Unrun(program)
        for finding in findings:
            place = program.statement_at(finding.path, finding.line)
            evidence = finding.evidence or Evidence("not-run")
            # Lines move as edits are kept, so a finding goes by its text.
            identity = finding.code, finding.path, place and place[0].source(place[1]), evidence.holder
            offered = candidates(finding, program)[:_MAX_CANDIDATES]
            if not offered and identity not in self._tried:
                self._tried.add(identity)
                self._record(finding, None, _NEEDS_A_GPU if finding.fix else _NO_EDIT)
            for candidate in offered:
                if (identity, candidate.fix.description) not in self._tried:
                    self._tried.add((identity, candidate.fix.description))
                    if self._attempt(finding, candidate, unrun):
                        return True
        return False

    def _targets(self) -> list[Finding]:
        """The costliest first. A run that ran out of memory early could confirm nothing, so all are suspects."""
        verdicts = ("confirmed", "not-run") if self.best.out_of_memory else ("confirmed",)
        found = [
            (finding, evidence)
            for finding in self.best.report.findings
            if (evidence := finding.evidence) is not None and evidence.verdict in verdicts
            if finding.code not in _NOT_ABOUT_A_LINE and SEVERITY[finding.level] >= self._lowest
        ]
        found.sort(key=lambda pair: (-pair[1].bytes_per_step, -SEVERITY[pair[0].level], -pair[1].bytes_held))
        return [finding for finding, _ in found]

    def _attempt(self, finding: Finding, candidate: Candidate, unrun: Unrun) -> bool:
        holder = finding.evidence.holder if finding.evidence else None
        change: list[str] = []
        runs = self.runs
        try:
            before, after = self._edited(candidate)
            change = _changed_lines(before, after)
            if (objection := unrun.objection(candidate, holder)) is not None:
                raise _Rejected(objection)
            if self.runs >= MAX_RUNS:
                raise _Unprovable(f"The search ended after {self.runs} runs; run it again to go on.")
            purpose = f"{finding.code} at {self._shown(finding.path)}:{finding.line}: {candidate.fix.description}"
            trial = self._trial(purpose, {**self.best.edited, candidate.path: after})
            outcome, results = self._proved(finding, candidate, trial)
        except _Rejected as error:
            # One obstacle often rules out every edit for a finding, and is told once.
            obstacle = finding.path, finding.line, str(error)
            if self.runs > runs or obstacle not in self._tried:
                self._record(finding, candidate, str(error), change=change)
            self._tried.add(obstacle)
            return False
        caution = unrun.caution(candidate, holder) or self._untrained(candidate, trial)
        summary = "; ".join(filter(None, (outcome.text, results)))
        self._record(finding, candidate, summary, change, kept=outcome, caution=caution)
        self.best = trial
        if self._reference.failure and trial.steps > self._reference.steps:
            self._reference = trial  # It agrees with the first run as far as that got, and gets further.
        return True

    def _edited(self, candidate: Candidate) -> tuple[bytes, bytes]:
        path = candidate.path
        if _INSTALLED.intersection(Path(path).parts):
            raise _Rejected("the file belongs to an installed package")
        try:
            if path not in self.originals:
                self.originals[path] = read_bytes(path)
            before = self.best.edited.get(path, self.originals[path])
            if decode_module(before) != self.best.capture.sources.get(self._shown(path)):
                raise _Rejected("the file changed during the run")
            return before, apply_fixes(path, before, [candidate.fix])[0]
        except (UnreadableSource, FixError) as error:
            raise _Rejected(str(error)) from None

    def _trial(self, purpose: str, edited: Mapping[str, bytes], environment: Mapping[str, str] | None = None) -> Trial:
        overlay = {path: decode_module(data) for path, data in edited.items()}
        capture = self._runner(purpose, overlay, environment or {})
        self.runs += 1
        if capture.run.outcome == "interrupted":
            raise Interrupted
        return Trial(capture, edited)

    def _proved(self, finding: Finding, candidate: Candidate, trial: Trial) -> tuple[cure.Outcome, str]:
        """What the edit saved, and how the results compare. Raises _Rejected."""
        best = self.best
        if trial.failure and trial.failure != best.failure:
            self._repeat_unedited()
            raise _Rejected(f"with this edit, {trial.failure}")
        # Where the clock ends a run, no two take the same number of steps.
        asked = best.capture.run.steps or (DEFAULT_STEPS if best.trace["outcome"] == "timeout" else None)
        needed = best.steps if asked is None else min(best.steps, asked + best.trace["warmup"])
        if trial.steps < needed:
            self._repeat_unedited()
            raise _Rejected(f"with this edit, it took {trial.steps:,} steps, not {needed:,}")
        outcome = cure.judge(finding, candidate.fix, candidate.path, best, trial)
        if not outcome.cured:
            raise _Rejected(outcome.text)
        comparison = agreement.compare(self._reference, trial, {})
        if not comparison.agrees:
            comparison = agreement.compare(self._reference, trial, self._repeat_unedited())
        if not comparison.agrees:
            raise _Rejected(comparison.text)
        return outcome, comparison.text

    def _repeat_unedited(self) -> agreement.Spread:
        """Before an edit is blamed, shows that the program repeats itself without it."""
        if self.spread is not None:
            return self.spread
        trials = [self._reference]
        while len(trials) == 1 or (len(trials) == 2 and self.spread):
            trials.append(self._trial("unedited, to see whether it repeats itself", self._reference.edited))
            if trials[-1].failure and trials[-1].failure != self._reference.failure:
                raise _Unprovable(f"No edit can be proved: run a second time without one, {trials[-1].failure}.")
            self.spread = agreement.spread_of(trials)
            differ = f"Unedited runs with the same seeds differ by {max(self.spread.values(), default=0):.0e}"
            if agreement.is_too_wide(self.spread, self._reference):
                raise _Unprovable(
                    f"{differ}, which could hide a change to training, so no edit can be proved. Seed every source "
                    "of randomness, and see that a run leaves nothing behind for the next, such as a checkpoint."
                )
        if self.spread:
            self.notes.append(f"{differ}, so edits were compared within that spread, not bit for bit.")
        return self.spread or {}

    def _untrained(self, candidate: Candidate, trial: Trial) -> str | None:
        backpropagates = any(record.counts.backward for record in trial.records)
        if candidate.effect is Effect.CUTS_GRAPH and backpropagates and not agreement.parameters_moved(trial):
            return "no parameter changed in the traced steps, so a change to the gradients would not have shown"
        return None

    def _shown(self, path: str) -> str:
        return relative_path(path, self.first.directory) if os.path.isabs(path) else path

    def _record(
        self,
        finding: Finding,
        candidate: Candidate | None,
        summary: str,
        change: list[str] | None = None,
        kept: cure.Outcome | None = None,
        caution: str | None = None,
    ) -> None:
        evidence = finding.evidence or Evidence("not-run")
        self.attempts.append(
            {
                "code": finding.code,
                "path": self._shown(finding.path),
                "line": finding.line,
                "message": finding.message,
                "holder": evidence.holder,
                "measured": evidence.summary,
                "description": candidate and candidate.fix.description,
                "edited_path": candidate and self._shown(candidate.path),
                "change": change or [],
                "kept": kept is not None,
                "summary": summary,
                "caution": caution,
                "bytes_per_step_before": evidence.bytes_per_step,
                "bytes_per_step_after": kept and kept.bytes_per_step,
            }
        )


def _changed_lines(before: bytes, after: bytes) -> list[str]:
    """The hunks of a unified diff, with a line of context."""
    old, new = (decode_module(data).removesuffix("\n").split("\n") for data in (before, after))
    return list(difflib.unified_diff(old, new, n=1, lineterm=""))[2:]
