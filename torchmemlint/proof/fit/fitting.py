"""Finds how much a job needs, and the smallest set of edits that brings it under its budget with the same results."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import msgspec

from torchmemlint.edits.freeing import training_arguments
from torchmemlint.evidence.fit import changing_remedies, fit_of
from torchmemlint.evidence.modules import Modules
from torchmemlint.evidence.units import size
from torchmemlint.model.fit import Fit, Remedy
from torchmemlint.proof.agreement import Baseline
from torchmemlint.proof.attempts import changed_lines
from torchmemlint.proof.fit.batches import Largest, accumulation, largest_batch
from torchmemlint.proof.fit.options import Option, against_fragmentation, options_for
from torchmemlint.proof.fit.weighing import Weighing, heaviest, step_seconds, weight
from torchmemlint.proof.lab import Lab, Rejected, Unprovable
from torchmemlint.proof.readers import Readers, Unproved, doubts_about
from torchmemlint.proof.trial import Request, Trial

_MAX_SETS = 12
_MAX_SINGLES = 4
_MAY_BE_ENOUGH = 0.7
_WORTH_TRYING = 0.02
_WORTH_ADVICE = 0.05
_NOISE = 1.01
_KINDS_COMPARED = ("losses", "parameters", "buffers", "keys", "counters")
"""Not a training step's outputs: checkpointing makes a Hugging Face model leave its cache out of them."""

Choice = tuple[Option, ...]


def calls_for_fitting(trial: Trial) -> bool:
    """A leak has no size to fit, and fragmentation has a remedy of its own."""
    failures = [found.evidence for found in trial.report.findings if found.code == "TML904" and found.evidence]
    if trial.out_of_memory:
        causes = {failure.details["cause"] for failure in failures}
        return bool(trial.records) and "fragmentation" not in causes and ("leak" not in causes or not _leaks(trial))
    return trial.capture.run.budget is not None and bool(trial.records) and not trial.crash and not _leaks(trial)


def may_fail_later(trial: Trial) -> bool:
    """A Trainer's evaluation gathers more with each batch, so a shortened run does not show whether it fits."""
    files = trial.program.files.values() if trial.on_gpu and not trial.ended and not trial.crash else ()
    return any(training_arguments(file) for file in files) and not _leaks(trial)


def _slowdown(before: Trial, after: Trial) -> float | None:
    old, new = step_seconds(before), step_seconds(after)
    return round(new / old, 2) if old and new else None


def _has_stepped(trial: Trial) -> bool:
    return any(observed.results.series.get("parameters") for observed in trial.observed)


def _leaks(trial: Trial) -> bool:
    """Whether graphs pile up. Tensors that are gathered on purpose, such as predictions, come to an end."""
    return any(retention.level == "error" and retention.has_graph for retention in trial.retentions)


class Fitting:
    def __init__(self, lab: Lab, base: Trial) -> None:
        """`base` is a short run of the sources to fit. Runs the program, to weigh it."""
        self._lab, self._base = lab, base
        self._weighing = Weighing(lab, base)
        self._reference = self._weighing.reference
        measured = self._weighing.heaviest
        known = fit_of(base.capture)
        fit = fit_of(measured.capture) if weight(measured) else None
        assert known is not None
        self.fit: Fit = msgspec.structs.replace(fit or known, budget=known.budget, notes=known.notes)
        self.fit.at_least |= bool(measured.crash)
        if measured.crash:
            self.fit.needed = self.fit.peak = max(self.fit.needed, known.needed)
            self.fit.notes.append(f"The run that was to weigh the job did not get through either: {measured.crash}.")
        elif not self._weighing.whole.ended:
            steps = self._weighing.whole.work
            self.fit.notes.append(f"The job was weighed over its first {steps:,} steps; --timeout lets it go further.")
        if base.out_of_memory and base.capture.run.budget is None and not base.on_gpu:
            self.fit.budget = min(self.fit.budget or known.needed, known.needed - 1)  # The host gave no more.
        self._budget = self.fit.budget or self.fit.needed
        self._is_over = self.fit.needed > self._budget or (self._weighing.ran_out and base.capture.run.budget is None)
        self.choice: Choice = ()
        self.best: Trial | None = None
        """The edits that make it fit, and a run with them."""
        self._largest: Largest | None = None
        self._baseline, self._readers = Baseline(lab, self._reference), Readers(lab)
        self._trials: dict[Choice, Trial | None] = {}
        self._fragmented: set[Choice] = set()
        self._against_fragmentation = against_fragmentation(self._reference)
        self._remedies: dict[Choice, Remedy] = {}

    def run(self, tries_edits: bool, finds_batch: bool = True) -> None:
        """Raises Interrupted, and leaves in `fit` what it has found by then."""
        if not self._is_over and self._base.capture.run.budget is None:
            return
        options = options_for(self._base, self._reference) if self._is_over else []
        options = [option for option in options if option.saving >= self.fit.needed * _WORTH_TRYING]
        others: list[Remedy] = []
        if self._is_over and self.fit.phase == "evaluation" and _has_stepped(self._reference):
            self.fit.notes.insert(0, "The peak is in evaluation. If that has a batch size of its own, lower that one.")
        try:
            others += self._find_largest_batch() if finds_batch else ()
            if tries_edits and self._is_over:
                self._search(options)
        except Unprovable as error:
            self.fit.notes.insert(0, str(error))
        finally:
            if self._is_over:
                modules = Modules(heaviest(self._weighing.heaviest).anatomy)
                others += changing_remedies(self.fit, modules, len(self._reference.records))
                same = self._tried() if self._trials else list(self._estimated(options, modules))
                self.fit.remedies = [*same, *others]

    def _find_largest_batch(self) -> Iterator[Remedy]:
        fit = self.fit
        found = largest_batch(self._lab, self._reference, fit.needed, self._budget, self._weighing.ran_out)
        if found is None:
            fit.notes.append(
                "No option, named number or loader was found that sets the batch size of the model's input."
            )
            return
        self._largest, own, ran = found, found.knob.size, found.trial is not None
        fit.batch_size, fit.largest_batch, fit.largest_batch_ran = own, found.size, ran
        if found.size is None:
            fit.notes.append("No smaller batch fits either.")
        elif found.size < own:
            fit.accumulation_batch, fit.accumulation_steps = accumulation(own, found.size)
            yield Remedy("smaller-batch", f"Use a batch of {found.size:,}", found.peak, False, measured=ran)

    def _estimated(self, options: list[Option], modules: Modules) -> Iterator[Remedy]:
        """The best of each set of rivals, as far as it can help this peak."""
        listed: set[object] = set()
        for option in filter(self._meets_the_peak, options):
            floor = modules.state - modules.trained * (option.kind == "free-gradients")
            saving = min(option.saving, self.fit.needed - floor)
            if saving >= self.fit.needed * _WORTH_ADVICE and (option.rivals or option) not in listed:
                listed.add(option.rivals or option)
                yield Remedy(option.kind, self._placed(option), self.fit.needed - saving, same_results=True)

    def _tried(self) -> list[Remedy]:
        """What lowered the peak, without the sets that another set contains."""
        lower = {choice: remedy for choice, remedy in self._remedies.items() if remedy.peak * _NOISE < self.fit.needed}
        shown = [
            remedy
            for choice, remedy in lower.items()
            if remedy.chosen or len(choice) == 1 or not (self.best or any({*choice} < {*other} for other in lower))
        ]
        return sorted(shown, key=lambda remedy: (not remedy.chosen, remedy.peak))

    def _meets_the_peak(self, option: Option) -> bool:
        return self.fit.phase is None or self.fit.phase in option.phases

    def _search(self, options: list[Option]) -> None:
        excess = self.fit.needed - self._budget
        singles = [option for option in options if self._meets_the_peak(option) and option.kind != "offload"]
        singles = [option for option in singles if option.saving >= excess * _MAY_BE_ENOUGH][:_MAX_SINGLES]
        if any(self._settle((option,)) for option in singles if self._peak((option,)) <= self._budget):
            return
        # One edit may only uncover a second peak of the same height, so each that does no harm stays for now.
        choice: Choice = ()
        for option in sorted(options, key=lambda option: option.kind == "offload"):
            rival = next((kept for kept in choice if option.rivals and kept.rivals == option.rivals), None)
            wider = (*(kept for kept in choice if kept is not rival), option)
            if self._peak(wider) < self._peak(choice) * (1 if rival else _NOISE):
                choice = wider
                if self._peak(choice) <= self._budget and self._settle(choice):
                    return
        lowest = min((remedy.peak for remedy in self._remedies.values() if remedy.same_results), default=None)
        if lowest is None or lowest * _NOISE >= self.fit.needed:
            too_high = f", which is {'at least ' * self.fit.at_least}{size(excess)} too high" if excess > 0 else ""
            note = f"No edit that keeps the results lowers this peak{too_high}."
        elif lowest > self._budget:
            note = f"No edits that keep the results make it fit: at best it needs {size(lowest)}, "
            note += f"{size(lowest - self._budget)} too much."
        else:
            note = "No edits that make it fit could be proved, so none was written."
        self.fit.notes.insert(0, note)

    def _settle(self, choice: Choice) -> bool:
        """Drops the edits that it fits without, the costliest first."""
        smallest = choice
        for option in reversed(choice[:-1]):
            without = tuple(kept for kept in smallest if kept is not option)
            smallest = without if self._peak(without) <= self._budget else smallest
        if any(map(self._is_settled_by, dict.fromkeys((smallest, choice)))):
            return True
        remedy = self._against_fragmentation if smallest in self._fragmented else None
        return remedy is not None and self._is_settled_by((*smallest, remedy))

    def _peak(self, choice: Choice) -> float:
        if not choice:
            return self.fit.needed
        if choice not in self._trials and len(self._trials) < _MAX_SETS:
            self._trials[choice] = self._try(choice)
        trial = self._trials.get(choice)
        return float("inf") if trial is None else weight(trial)

    def _try(self, choice: Choice) -> Trial | None:
        try:
            edited = self._lab.edit(self._reference, ((o.candidate.path, o.candidate.fix) for o in choice))
        except Rejected:
            return None
        description = "; ".join(map(self._placed, choice))
        trial = self._lab.run(description, replace(self._reference.request, edited=edited))
        if trial.crash and trial.crash != self._reference.crash:
            return None
        paths = dict.fromkeys(option.candidate.path for option in choice)
        change = [
            line for path in paths for line in changed_lines(self._lab.source(self._reference, path), edited[path])
        ]
        kind = "+".join(dict.fromkeys(option.kind for option in choice))
        remedy = self._remedies[choice] = Remedy(kind, description, weight(trial), True, measured=True, change=change)
        remedy.slowdown = _slowdown(self._reference, trial)
        try:
            remedy.proof = self._baseline.compare(trial, self._kinds(trial))
        except Rejected as error:
            remedy.same_results, remedy.proof = False, str(error)
            return None
        return trial

    def _is_settled_by(self, choice: Choice) -> bool:
        """Takes a set that fits on to the program's end, first to prove it and then as the user will run it."""
        trial = self._trials[choice] if self._peak(choice) <= self._budget else None
        if trial is None or trial.crash:
            return False
        remedy = self._remedies[choice]
        doubts = doubts_about([option.candidate for option in choice], self._reference.program, trial.edited)
        try:
            if _has_stepped(trial) and not _has_stepped(self._reference):
                raise Unproved("the unedited job got to no optimizer step, so there are no parameters to compare")
            if doubts:
                proof = self._readers.prove(self._reference, trial, doubts, self._kinds(trial))
            else:
                proof = self._readers.go_on(self._reference, trial, self._kinds(trial))
            real = self._readers.whole(trial, "with the edit, on to the end")
            if "scale" in trial.request.observe and (trial.on_gpu or self._weighing.ran_out):
                real = self._lab.run("with the edit, and nothing moved out", Request(trial.edited, whole=True))
            remedy.peak = max(remedy.peak, weight(real))
            if real.crash and not (real.out_of_memory and self._budget > self._usable(real)):
                self._fragmented.update([choice] if real.out_of_memory and real.on_gpu else [])
                raise Unproved(f"its tensors fit, but with this edit {real.crash}")
            if remedy.peak > self._budget:
                raise Unproved("the first steps fit, but a later part of the program does not")
        except (Rejected, Unproved) as error:
            remedy.same_results, remedy.proof = isinstance(error, Unproved), str(error)
            return False
        remedy.proof, remedy.proved, remedy.chosen = proof, True, True
        self.best, self.choice = trial, choice
        remedy.slowdown = remedy.slowdown or self._slowdown_at_a_smaller_batch(choice)
        return True

    def _usable(self, trial: Trial) -> int:
        return min((record.allocator.usable for record in trial.records if record.allocator), default=self._budget)

    def _kinds(self, trial: Trial) -> tuple[str, ...]:
        trains = any(record.counts.backward for record in trial.records)
        return _KINDS_COMPARED if trains else (*_KINDS_COMPARED, "outputs")

    def _slowdown_at_a_smaller_batch(self, choice: Choice) -> float | None:
        """Where the unedited job cannot run at full speed, the two are timed at the largest batch at which it can."""
        found = self._largest
        if found is None or found.size is None or found.trial is None or not step_seconds(found.trial):
            return None
        fixes = [(option.candidate.path, option.candidate.fix) for option in choice]
        with contextlib.suppress(Rejected, Unprovable):
            request = found.knob.request(self._lab, self._reference, found.size, fixes)
            return _slowdown(
                found.trial, self._lab.run(f"with the edit and a batch of {found.size:,}, for its speed", request)
            )
        return None

    def _placed(self, option: Option) -> str:
        edit = option.candidate.fix.edits[-1]
        return f"{option.description} ({self._lab.shown(option.candidate.path)}:{edit.line})"
