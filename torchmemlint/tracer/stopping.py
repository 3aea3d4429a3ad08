"""With `--steps` or `--max-batches`: whether a loop that has run its steps is the one that the user came to see."""

from __future__ import annotations

import os

import torch

from .activity import Activity
from .peak import BACKWARD, OPTIMIZER_STEP
from .runs import Run
from .settings import Settings
from .stretch import MIN_SAMPLES

_PATIENCE_SECONDS = 15
_PATIENCE_FOR_AN_OPTIMIZER_SECONDS = 60
_STEPS_FOR_AN_IDLE_OPTIMIZER = 10


def last_step(settings: Settings) -> int | None:
    return None if settings.steps is None else max(settings.warmup + settings.steps, MIN_SAMPLES)


def is_enough(run: Run, settings: Settings, activity: Activity) -> bool:
    needed, optimizers = last_step(settings), bool(activity.optimizers)
    if needed is None or run.steps < needed or not run.sampled:
        return False
    if host_is_filling(run):
        return True
    waited = run.seconds > (_PATIENCE_FOR_AN_OPTIMIZER_SECONDS if optimizers else _PATIENCE_SECONDS)
    is_inner = run.parent is not None and run.parent.loop is not None
    if settings.max_batches is not None and is_inner and run.passes < MIN_SAMPLES:
        return waited  # The point of short passes is to get to the loop around them.
    if run.kind == OPTIMIZER_STEP:
        return not activity.has_idle_optimizer or run.steps >= needed + _STEPS_FOR_AN_IDLE_OPTIMIZER
    if run.kind == BACKWARD:
        return waited or not optimizers
    # It may be the time steps of one batch, a rollout, or an evaluation before training.
    return waited or not (activity.may_train or is_inner)


def host_is_filling(run: Run) -> bool:
    samples = run.stretches[0].samples
    if len(samples) < MIN_SAMPLES or not hasattr(os, "sysconf"):
        return False
    first, last = (sample["host_allocated"] + (sample["heap"] or 0) for sample in (samples[0], samples[-1]))
    # It may have run on, unsampled, at the same rate.
    grown = (last - first) * run.iteration / samples[-1]["iteration"] if run.growing else last - first
    return bool(grown > os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 8)


def place_in_job() -> dict[str, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return {"rank": torch.distributed.get_rank(), "world_size": torch.distributed.get_world_size()}
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return {"rank": int(rank) if rank.isdigit() else 0, "world_size": int(size) if size.isdigit() else 1}
