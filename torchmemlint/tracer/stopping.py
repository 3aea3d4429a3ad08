"""Decides whether a loop that has run its steps is the one that the user came to see."""

from __future__ import annotations

import os

from .peak import BACKWARD, OPTIMIZER_STEP
from .runs import MIN_SAMPLES, Run
from .settings import Settings

_PATIENCE_SECONDS = 15
_PATIENCE_FOR_AN_OPTIMIZER_SECONDS = 60
_STEPS_FOR_AN_IDLE_OPTIMIZER = 10


def last_step(settings: Settings) -> int | None:
    return None if settings.steps is None else max(settings.warmup + settings.steps, MIN_SAMPLES)


def is_enough(run: Run, settings: Settings, optimizers: bool, idle_optimizer: bool, may_train: bool) -> bool:
    needed = last_step(settings)
    if needed is None or run.steps < needed or not run.sampled:
        return False
    if _host_is_filling(run):
        return True
    waited = run.seconds > (_PATIENCE_FOR_AN_OPTIMIZER_SECONDS if optimizers else _PATIENCE_SECONDS)
    if settings.max_batches is not None and run.parent is not None and run.passes < MIN_SAMPLES:
        return waited  # The point of short passes is to get to the loop around them.
    if run.kind == OPTIMIZER_STEP:
        return not idle_optimizer or run.steps >= needed + _STEPS_FOR_AN_IDLE_OPTIMIZER
    if run.kind == BACKWARD:
        return waited or not optimizers
    # It may be the time steps of one batch, a rollout, or an evaluation before training.
    return waited or not (optimizers or may_train or run.parent is not None)


def _host_is_filling(run: Run) -> bool:
    if len(run.samples) < MIN_SAMPLES or not hasattr(os, "sysconf"):
        return False
    grown = run.samples[-1]["host_allocated"] - run.samples[0]["host_allocated"]
    return bool(grown > os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 8)
