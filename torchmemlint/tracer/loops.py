"""Begins and ends the runs of loops, and decides after each step what is to happen."""

from __future__ import annotations

import collections
import contextlib
import time
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from .explorer import Explorer
from .guard import Guard
from .iterators import hides_its_length, items_left, iterator_of
from .outline import Loop
from .peak import FORWARD, OPTIMIZER_STEP
from .places import path_of, user_stack
from .runs import Run
from .sampler import Sampler
from .settings import Settings
from .stopping import is_enough, last_step
from .stretch import MIN_SAMPLES

_RUNS_JUDGED_A_LOOP = 2
_RUNS_TRIED_A_LOOP = 4
_MAX_RUNS = 200


class Loops:
    def __init__(self, settings: Settings, guard: Guard, sampler: Sampler, on_enough: Callable[[], None] | None):
        self.recorded: list[Run] = []
        self.explicit: Run | None = None
        """The run whose steps the caller marks."""
        self.explorer = Explorer(settings, guard, sampler, sampler.conditions, self._finish)
        self._settings, self._guard, self._sampler, self._on_enough = settings, guard, sampler, on_enough
        self._activity = sampler.activity
        self._stops = on_enough is not None and settings.steps is not None
        self._loose: Run | None = None
        self._handlers: dict[CodeType, Run] = {}
        self._earlier: dict[object, list[Run]] = collections.defaultdict(list)
        self._passes: collections.Counter[object] = collections.Counter()
        self._begun: collections.Counter[str] = collections.Counter()
        self._before_training: list[Run] = []
        self._failures_seen = 0

    @property
    def explores(self) -> bool:
        return self._stops and self._settings.explore and self.explicit is None

    def begin(self, path: str, loop: Loop | None, frame: FrameType, parent: Run | None, started: int | None) -> Run:
        if self._loose is not None and loop is not None:
            self.end_run(self._loose, frame)
            self._loose = None
        run = Run(self._begun.total(), path, loop, user_stack(frame), parent, started or time.time_ns())
        family = f"{parent.name.partition('#')[0] if parent else ''}/{frame.f_code.co_name}"
        self._begun[family] += 1
        run.name = f"{family}#{self._begun[family]}"
        run.follows_training = OPTIMIZER_STEP in parent.work if parent else bool(self._activity.counts[OPTIMIZER_STEP])
        run.earlier_passes = self._passes[run.key]
        earlier = self._earlier[run.key]
        is_wanted = (
            sum(other.is_judged for other in earlier) < _RUNS_JUDGED_A_LOOP and len(earlier) < _RUNS_TRIED_A_LOOP
        )
        run.sampled = is_wanted and len(self.recorded) < _MAX_RUNS
        if run.sampled:
            earlier.append(run)
            self.recorded.append(run)
            run.tested_before = {condition: condition.tested for condition in self._sampler.conditions}
        self._activity.live.append(run)
        return run

    def of_handler(self, frame: FrameType) -> Run:
        """One run for all calls of a function, on whichever thread or task."""
        code = frame.f_code
        if code not in self._handlers:
            run = self._handlers[code] = self.begin(path_of(code.co_filename), None, frame, None, None)
            run.handler = code.co_name, code.co_firstlineno
        return self._handlers[code]

    def outside_any(self) -> list[Run]:
        return [self._loose] if self._loose else []

    def note_pass(self) -> None:
        for run in self._activity.live:
            run.passes += 1

    def note_training(self) -> None:
        for run in self._before_training:
            run.feeds_training = True
        self._before_training.clear()

    def after_optimizer_step(self, runs: list[Run], frame: FrameType) -> None:
        """Where no loop can be seen, the optimizer's steps mark the steps."""
        self._sampler.failures.note_progress()
        if self.explicit is None and not any(run.loop or (run.iteration and run.handler) for run in runs):
            if self._loose is None:
                self._loose = self.begin("", None, frame, None, None)
                self._loose.note_optimizer(0, time.time_ns())
            self._loose.note_backward()
            self._guard.pause(self.end_iteration, self._loose, frame)

    def end_call(self, run: Run, began: int, frame: FrameType) -> None:
        """Calls that overlap make one step, so that each step has something of its own to store."""
        if began >= run.last_step_at or not run.iteration:
            run.work.add(run.kind)
            self.end_iteration(run, frame)
            run.last_step_at = time.time_ns()
        else:
            run.iteration += 1

    def end_iteration(self, run: Run, frame: FrameType) -> None:
        self._before_training = [other for other in self._before_training if other.parent is not run]
        failures = self._sampler.failures
        if failures.count == self._failures_seen:
            failures.note_progress()
        self._failures_seen = failures.count
        if not run.end_iteration(self._guard.clock()):
            return
        if run.parent is not None and run.steps > 1 and run.kind != FORWARD:
            run.parent.encloses_training |= run.kind == OPTIMIZER_STEP or not self._activity.optimizers
        if run.steps <= MIN_SAMPLES and run.length is None and run.loop is not None:
            run.length = _length(run, frame)
        # A run that takes an edit to the program's end is there for its results, and one sample keeps its capture.
        is_for_results = self._settings.trial.get("whole") and run.stretch.samples
        if run.is_due(last_step(self._settings), self._settings.warmup) and not is_for_results:
            self._sampler.sample(run, frame)
        if self.explores:
            self.explorer.after_step(run, frame)
        elif self._stops and is_enough(run, self._settings, self._activity):
            if run.has_unsampled_steps:
                self._sampler.sample(run, frame)
            self._finish()

    def _finish(self) -> None:
        self._sampler.memory.refresh()
        if self._sampler.memory.main.peak > self._sampler.memory.main.total:
            self._sampler.take_peak()
        self._sampler.orphans.settle()
        if self._on_enough is not None:
            self._on_enough()

    def end_run(self, run: Run, frame: FrameType) -> None:
        if run.has_unsampled_steps and not run.work and run.loop is not None:
            self._sampler.sample(run, frame)
        if run.is_judged and (run.parent is None or run.kind == OPTIMIZER_STEP):
            self._sampler.orphans.settle()
        run.finish(time.time_ns())
        self._activity.live.remove(run)
        self._sampler.note_end(run)
        self._passes[run.key] += run.steps >= MIN_SAMPLES
        if run.sampled and not run.follows_training:
            self._before_training.append(run)
        if self.explores:
            self.explorer.after_run(run)

    def unjudged(self) -> list[dict[str, Any]]:
        """The outer loops that had too few iterations for their own growth to show."""
        return [
            {"path": run.path, "line": run.loop.line, "stack": run.stack, "what": "outer loop"}
            for run in list(self._activity.live)
            if run.loop and run.encloses_training and not any(other.is_judged for other in self._earlier[run.key])
        ]


def _length(run: Run, frame: FrameType) -> int | None:
    iterator = None if run.loop is None or run.loop.is_while else iterator_of(frame)
    left = items_left(iterator)
    if left is not None:
        return run.iteration + left
    if run.kind != FORWARD and (run.restarts_loader or hides_its_length(iterator)):
        return None  # Training by a count of steps goes round its loader many times.
    # Only the sampler of indices is asked: the length of a streamed data set is the program's own code.
    with contextlib.suppress(TypeError, AttributeError):
        return (
            len(run.loader._index_sampler) if type(run.loader._index_sampler).__module__.startswith("torch.") else None
        )
    return None
