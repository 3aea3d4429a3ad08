"""Runs that measure a job's peak, each in the cheapest way that still sees it."""

from __future__ import annotations

from dataclasses import replace

from torchmemlint.evidence.fit import needed_by
from torchmemlint.model.observed import Observed
from torchmemlint.proof.lab import Lab
from torchmemlint.proof.trial import Request, Trial

_QUICK_SECONDS = 45
_THE_SAME_PEAK = 0.97
_MUCH = 2


def weight(trial: Trial) -> int:
    """The worst rank decides."""
    return max(map(needed_by, trial.records, trial.observed), default=0)


def heaviest(trial: Trial) -> Observed:
    ranks = zip(trial.records, trial.observed, strict=True)
    return max(ranks, key=lambda rank: needed_by(*rank))[1] if trial.records else Observed()


def step_seconds(trial: Trial) -> float | None:
    """The fastest step was the least disturbed."""
    observed = heaviest(trial)
    is_slowed = observed.scale is not None and (trial.on_gpu or observed.scale.moved_out)
    return min(observed.step_seconds) if observed.step_seconds and not is_slowed else None


class Weighing:
    def __init__(self, lab: Lab, base: Trial) -> None:
        """`base` ran the sources to weigh."""
        # A GPU's allocator knows its own peak, as long as the job fits.
        self.ran_out = base.out_of_memory
        request = Request(base.edited, whole=True)
        if base.on_gpu and not self.ran_out:
            self.whole = lab.run("unedited, on to the end, for its peak", request)
            self.ran_out = self.whole.out_of_memory
        if self.ran_out or not base.on_gpu:
            how = "with tensors moved out to make room" if self.ran_out else "on to the end"
            self.whole = lab.run(f"unedited, {how}, for its peak", lab.weighed(request))
        self.reference = self.whole
        """The unedited run that trials are made like, and compared with."""
        is_quick = self.whole.ended and self.whole.seconds < _QUICK_SECONDS
        # With much to spare, far larger batches are tried next, and each step of theirs takes that much longer.
        will_slow = (base.capture.run.budget or 0) > weight(self.whole) * _MUCH and self.whole.work > base.work * _MUCH
        if not self.whole.crash and (will_slow or not is_quick):
            request = replace(self.whole.request, whole=False)
            is_known = request == base.request
            short = base if is_known else lab.run("unedited, to see whether a short run has that peak", request)
            self.reference = short if weight(short) >= weight(self.whole) * _THE_SAME_PEAK else self.whole
        self.heaviest = max(self.whole, self.reference, key=weight)
