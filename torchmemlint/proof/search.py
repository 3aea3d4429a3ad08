"""Tries the edits for each confirmed finding in turn, and keeps those that it can prove."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from torchmemlint.edits.candidates import Candidate, Effect, candidates
from torchmemlint.edits.letting_go import candidates_from_the_run
from torchmemlint.edits.program import Program
from torchmemlint.evidence.notebooks import as_run
from torchmemlint.evidence.retention import WORTH_A_NOTE
from torchmemlint.model.findings import SEVERITY, Evidence, Finding
from torchmemlint.proof import allocator, cure
from torchmemlint.proof.agreement import Baseline
from torchmemlint.proof.attempts import Attempt, Status, changed_lines
from torchmemlint.proof.lab import IN_A_NOTEBOOK, Interrupted, Lab, Rejected, Unprovable
from torchmemlint.proof.readers import Doubts, Readers, Unproved, doubts_about
from torchmemlint.proof.trial import Request, Trial
from torchmemlint.tracer.settings import DEFAULT_STEPS

_MAX_CANDIDATES = 6
_NOT_ABOUT_A_LINE = ("TML902", "TML904", "TML907")
_NO_EDIT = "no edit is known for this; see the finding's advice"
_NEEDS_A_GPU = "its edit matters only on a GPU, so a run on the CPU cannot prove it"
_LEFT_OVER = 0.05
_CAUTIONS = {
    Effect.MOVES_TO_CPU: "the tensors now pile up in host memory, and later code gets them on the CPU",
    Effect.FORGETS_TRACEBACK: "the stored exceptions no longer show where they were raised",
    Effect.RECOMPUTES: "what was cached is now computed again, random numbers included",
    Effect.REMOVES_HOOK: "the hook no longer runs",
}


@dataclass(frozen=True)
class _State:
    """The edits so far."""

    trial: Trial
    baseline: Baseline
    attempts: tuple[Attempt, ...] = ()
    tried: frozenset[object] = frozenset()
    doubts: Doubts = field(default_factory=Doubts)
    """Two leaks may each keep a run from reaching the reader of the other, so an edit can wait for the next one."""


class Search:
    def __init__(self, lab: Lab, with_notes: bool = False) -> None:
        self.lab = lab
        self.readers = Readers(lab)
        self.allocator: dict[str, Any] | None = None
        self._lowest = SEVERITY["note" if with_notes else "warning"]
        self._state = self._proved = _State(lab.first, Baseline(lab, lab.first))
        self._may_wait = True

    @property
    def best(self) -> Trial:
        """The run with every proved edit."""
        return self._proved.trial

    @property
    def baseline(self) -> Baseline:
        return self._proved.baseline

    @property
    def attempts(self) -> list[Attempt]:
        left = {finding.code for finding in self.best.report.findings}
        worth_telling = (each for each in self._proved.attempts if each.status != "no edit" or each.code in left)
        return [self._judged_at_the_end(attempt) for attempt in worth_telling]

    def run(self) -> bool:
        """Returns whether further edits could be proved. Raises Interrupted."""
        first = self.lab.first
        if first.capture.run.outcome == "interrupted":
            raise Interrupted
        try:
            if first.crash and not first.out_of_memory:
                raise Unprovable(f"No edit was tried, since the unedited program does not run: {first.crash}.")
            while self._improve() or self._give_up_waiting():
                pass
            if allocator.is_worth_trying(self.best):
                request = Request(self.best.edited, environment=dict([allocator.setting()]))
                self.allocator = allocator.outcome(self.best, self.lab.run("with expandable segments", request))
        except Unprovable as error:
            self.lab.notes.append(str(error))
            return False
        return True

    def _give_up_waiting(self) -> bool:
        """Goes back to the last proof. The runs made since then are not made again."""
        waits = self._state is not self._proved
        self._state, self._may_wait = self._proved, False
        return waits

    def _advance(self, **changes: Any) -> None:
        self._state = replace(self._state, **changes)
        if not self._state.doubts:
            self._proved = self._state

    def _improve(self) -> bool:
        for finding in self._targets():
            if finding.cell is not None:
                if self._is_new((finding.code, finding.path, finding.cell, finding.line)):
                    self._record(self._attempt(as_run(finding), None, "no edit", IN_A_NOTEBOOK))
                continue
            program = self._state.trial.program
            place = program.statement_at(finding.path, finding.line)
            # Lines move as edits are kept, so a finding goes by its text.
            identity = finding.code, finding.path, place and place[0].source(place[1]), _evidence(finding).holder
            offered = _offered(finding, program)[:_MAX_CANDIDATES]
            if not offered and self._is_new(identity):
                self._record(self._attempt(finding, None, "no edit", _NEEDS_A_GPU if finding.fix else _NO_EDIT))
            for candidate in offered:
                if (identity, "suggested") in self._state.tried or not self._is_new(
                    (identity, candidate.fix.description)
                ):
                    continue
                attempt = self._try(finding, candidate)
                if attempt.kept:
                    return True
                self._is_new((identity, attempt.status))
        return False

    def _is_new(self, key: object) -> bool:
        is_new = key not in self._state.tried
        self._advance(tried=self._state.tried | {key})
        return is_new

    def _targets(self) -> list[Finding]:
        """The costliest first. A run that ran out of memory early could confirm nothing, so all are suspects."""
        trial = self._state.trial
        verdicts = ("confirmed", "not-run") if trial.out_of_memory else ("confirmed",)
        found = [
            finding
            for finding in trial.report.findings
            if finding.evidence is not None and finding.evidence.verdict in verdicts
            if finding.code not in _NOT_ABOUT_A_LINE and SEVERITY[finding.level] >= self._lowest
        ]
        return sorted(found, key=lambda f: (-_evidence(f).bytes_per_step, -SEVERITY[f.level], -_evidence(f).bytes_held))

    def _try(self, finding: Finding, candidate: Candidate) -> Attempt:
        state, change, runs = self._state, [], self.lab.runs
        try:
            edited = self.lab.edit(state.trial, [(candidate.path, candidate.fix)])
            change = changed_lines(self.lab.source(state.trial, candidate.path), edited[candidate.path])
            if candidate.objection is not None:
                raise Rejected(candidate.objection)
            purpose = f"{finding.code} at {self.lab.shown(finding.path)}:{finding.line}: {candidate.fix.description}"
            trial = self.lab.run(purpose, Request(edited))
            outcome = self._cure(finding, candidate, trial)
            results = state.baseline.compare(trial)
            doubts = doubts_about([candidate], state.trial.program, edited, state.doubts)
            results, doubts = self._beyond(candidate, trial, doubts, results)
        except (Rejected, Unproved) as error:
            is_open = isinstance(error, Unproved)
            reason = "; ".join(filter(None, (candidate.doubt if is_open else "", str(error))))
            attempt = self._attempt(finding, candidate, "suggested" if is_open else "rejected", reason, change)
            # One obstacle often rules out every edit for a finding, and is told once.
            if self._is_new((finding.path, finding.line, reason)) or self.lab.runs > runs:
                self._record(attempt)
            return attempt
        attempt = self._attempt(finding, candidate, "cured", "; ".join(filter(None, (outcome.text, results))), change)
        attempt.caution, attempt.bytes_per_step_after = _CAUTIONS.get(candidate.effect), outcome.bytes_per_step
        # A run that agrees with the first as far as that got, and gets further, is the better one to compare with.
        gets_further = state.baseline.trial.failure and trial.work > state.baseline.trial.work
        baseline = Baseline(self.lab, trial) if gets_further else state.baseline
        self._advance(trial=trial, baseline=baseline, doubts=doubts, attempts=(*self._state.attempts, attempt))
        return attempt

    def _beyond(self, candidate: Candidate, trial: Trial, doubts: Doubts, results: str) -> tuple[str, Doubts]:
        """What is proved of the code after the traced steps, and what is still in doubt."""
        if not doubts:
            # What a library does with gradients, hooks or variables cannot be read, so these get a longer run too.
            if candidate.effect is not Effect.CUTS_GRAPH:
                results = self.readers.go_on(self._proved.trial, trial)
            return f"{results}; every later use in the code was read", doubts
        try:
            return self.readers.prove(self._proved.trial, trial, doubts), Doubts()
        except Unproved as error:
            if not error.lacks_memory or not self._may_wait:
                raise
        return f"{results}; run on to its reader together with the next edit", doubts

    def _cure(self, finding: Finding, candidate: Candidate, trial: Trial) -> cure.Outcome:
        """What the edit saved. Raises Rejected."""
        before = self._state.trial
        if trial.failure and trial.failure != before.failure:
            self._state.baseline.repeat()
            raise Rejected(f"with this edit, {trial.failure}")
        # Where the clock ends a run, no two take the same number of steps.
        asked = before.capture.run.steps or (DEFAULT_STEPS if before.timed_out else None)
        needed = before.steps if asked is None else min(before.steps, asked + before.trace["warmup"])
        if trial.steps < needed:
            self._state.baseline.repeat()
            raise Rejected(f"with this edit, it took {trial.steps:,} steps, not {needed:,}")
        outcome = cure.judge(finding, candidate.fix, candidate.path, before, trial)
        if not outcome.cured:
            raise Rejected(outcome.text)
        return outcome

    def _judged_at_the_end(self, attempt: Attempt) -> Attempt:
        """A finding is cured only if its memory is gone once all the edits are made."""
        holders = (found for found in self.best.retentions if found.holder == attempt.holder)
        left = max((found.bytes for found in holders if found.level), default=0)
        grows = left >= max(WORTH_A_NOTE, attempt.bytes_per_step_before * _LEFT_OVER)
        is_unmeasured = attempt.holder is None and not attempt.bytes_per_step_before and self.best.out_of_memory
        return replace(attempt, status="reduced") if attempt.kept and (grows or is_unmeasured) else attempt

    def _record(self, attempt: Attempt) -> None:
        self._advance(attempts=(*self._state.attempts, attempt))

    def _attempt(
        self,
        finding: Finding,
        candidate: Candidate | None,
        status: Status,
        summary: str,
        change: list[str] | None = None,
    ) -> Attempt:
        evidence = _evidence(finding)
        return Attempt(
            code=finding.code,
            path=self.lab.shown(finding.path),
            line=finding.line,
            message=finding.message,
            holder=evidence.holder,
            measured=evidence.summary,
            status=status,
            summary=summary,
            description=candidate.fix.description if candidate else None,
            edited_path=self.lab.shown(candidate.path) if candidate else None,
            change=change or [],
            bytes_per_step_before=evidence.bytes_per_step,
        )


def _offered(finding: Finding, program: Program) -> list[Candidate]:
    """Those that reading proves come first, and those that it rules out last."""
    found = [*candidates_from_the_run(finding, program), *candidates(finding, program)]
    return sorted(found, key=lambda each: (each.objection is not None, each.effect in _CAUTIONS, not each.fix.safe))


def _evidence(finding: Finding) -> Evidence:
    return finding.evidence or Evidence("not-run")
