"""One stretch of tracing in one process."""

from __future__ import annotations

import collections
import json
import os
import platform
import sys
import time
import traceback
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any

import torch

from .batches import limit_batches
from .census import Census
from .failures import Failures, frames_in, is_out_of_memory
from .frames import stack_of
from .host import compiles_under_modes
from .lines import LineTracer
from .memory import Memory
from .observer import Observer
from .orphans import Orphans
from .outline import Loop, outline_of
from .peak import BACKWARD, FORWARD, OPTIMIZER_STEP, Phases, split
from .places import user_stack
from .probes import Probes
from .runs import MIN_SAMPLES, Run
from .settings import CAPTURE_FORMAT, CAPTURE_VERSION, OLDEST_TORCH, TRACER_FAILED, Settings
from .stopping import is_enough, last_step
from .stores import StoreWatcher
from .tensors import unobserved
from .work import Work

_RUNS_JUDGED_A_LOOP = 2
_RUNS_TRIED_A_LOOP = 4
_MAX_RUNS = 200
_MAX_PROBLEMS = 5
_TOO_MUCH = "The program holds more objects or graph nodes than one walk visits, so growth may be missed."


class Session:
    """`start()`, run the code, `stop()` for the capture. It traces the thread that starts it."""

    def __init__(
        self,
        settings: Settings,
        on_sample: Callable[[], None] | None = None,
        on_enough: Callable[[], None] | None = None,
    ) -> None:
        if torch.__version__ < OLDEST_TORCH:
            raise RuntimeError(f"tracing needs torch {OLDEST_TORCH} or later")
        self.settings = settings
        self._for_results = bool(settings.trial.get("whole"))
        self.active = False
        self.abandoned = False
        self.runs: list[Run] = []
        """The loops that are running, outermost first."""
        self.phases = Phases()
        self.memory = Memory(self.phases, settings.snapshot is not None, self._on_allocator_failure)
        self.stores = StoreWatcher()
        self.observer = Observer(settings, on_enough or (lambda: None))
        self.work = Work(self)
        self.probes = Probes(self.memory, self._paused_census, self.work.gradient_bytes)
        self.lines = LineTracer(self, self.work.handlers())
        self._failures = Failures(self.memory, self.phases)
        self._orphans = Orphans()
        self._on_sample, self._on_enough = on_sample, on_enough
        self._recorded: list[Run] = []
        self._earlier: dict[object, list[Run]] = collections.defaultdict(list)
        self._before_training: list[Run] = []
        self._run_count = 0
        self._failures_seen = 0
        self._peak: dict[str, Any] | None = None
        self._pause_seconds = 0.0
        self._pause_depth = 0
        self._problems: list[str] = []
        self._restore_loaders: Callable[[], None] | None = None
        self._explicit: Run | None = None

    def start(self, explicit_steps: bool = False) -> None:
        """With `explicit_steps`, the caller marks the end of each step by calling `step()`."""
        self.observer.start()
        if self.settings.max_batches is not None:
            self._restore_loaders = limit_batches(self.settings.max_batches, self._note_pass)
        self.active = True
        self.memory.start()
        self._orphans.start()
        if explicit_steps:
            self.memory.choose_method()
            self.paused(self._paused_census, sys._getframe())
            self._explicit = self._begin_run("", None, sys._getframe())
        self.lines.start()

    def step(self) -> None:
        if self._explicit is not None:
            self._explicit.note_forward(0, False)
            self.paused(self.end_iteration, self._explicit, sys._getframe())

    def stop(self, outcome: str = "finished", error: BaseException | None = None) -> dict[str, Any]:
        self.conclude()
        capture = self.capture(outcome, error)
        self.abandon()
        return capture

    def conclude(self) -> None:
        """Takes the last measurements."""
        if self.active and self.lines.on_own_thread() and not self.lines.installed and not self._pause_depth:
            self._problems.append("Another trace function, such as a debugger's, replaced the tracer's.")
        if not self._pause_depth and (any(self.work.counts.values()) or self.memory.cuda.recording):
            self.paused(self._conclude, sys._getframe())

    def _conclude(self, frame: FrameType) -> None:
        if self._peak is None:
            self._paused_census(frame)
            self._take_peak()
        if self.runs:
            self._orphans.settle()

    def abandon(self) -> None:
        if self.active:
            self.active, self.abandoned = False, True
            self.lines.stop()
            self.memory.stop()
            self._orphans.stop()
            self.stores.watches.clear()
            if self._restore_loaders is not None:
                self._restore_loaders()

    def guarded(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """Runs the tracer's own code, whose failure must never become the program's."""
        try:
            with unobserved():
                return action(*arguments)
        except Exception:
            if len(self._problems) < _MAX_PROBLEMS:
                self._problems.append(f"{TRACER_FAILED}: {traceback.format_exc(limit=-3)}")
            return None

    def paused(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """As `guarded`, for work that is long enough to be left out of the steps' time."""
        started = time.perf_counter()
        self._pause_depth += 1
        try:
            return self.guarded(action, *arguments)
        finally:
            self._pause_depth -= 1
            if not self._pause_depth:
                self._pause_seconds += time.perf_counter() - started

    def enter_loops(self, frame: FrameType) -> list[Run]:
        """Every run that work at `frame` belongs to."""
        if not self._run_count and not any(self.work.counts.values()):
            self.paused(self._paused_census, frame)  # Enters the storages that are older than the tracing.
        self.stores.prune()
        for watch, loop, caller in self.lines.new_loops(frame):
            if self.runs and self.runs[-1].loop is None and self._explicit is None:
                self.end_run(self.runs[-1], frame)
            watch.runs.append(self._begin_run(watch.path, loop, caller, watch.entered.get(loop.line)))
        return self.runs

    def before_work(self) -> None:
        """Outside `guarded`, which would undo the dispatch mode's being switched on or off."""
        if not self.phases.running:
            self.memory.choose_method()

    def _begin_run(self, path: str, loop: Loop | None, frame: FrameType, started: int | None = None) -> Run:
        parent = self.runs[-1] if self.runs else None
        stack = user_stack(frame)
        run = Run(self._run_count, path, loop, stack, parent, started or time.time_ns())
        self._run_count += 1
        run.follows_training = OPTIMIZER_STEP in parent.work if parent else bool(self.work.counts[OPTIMIZER_STEP])
        earlier = self._earlier[path, loop, stack]
        judged = sum(len(other.samples) >= MIN_SAMPLES for other in earlier)
        run.sampled = judged < _RUNS_JUDGED_A_LOOP and len(earlier) < _RUNS_TRIED_A_LOOP
        if run.sampled and len(self._recorded) < _MAX_RUNS:
            earlier.append(run)
            self._recorded.append(run)
        else:
            run.sampled = False
        self.runs.append(run)
        return run

    def _note_pass(self) -> None:
        for run in self.runs:
            run.passes += 1

    def note_training(self) -> None:
        for run in self._before_training:
            run.feeds_training = True
        self._before_training.clear()

    def after_optimizer_step(self, frame: FrameType) -> None:
        """Where no loop can be seen, the optimizer's steps mark the steps."""
        self._failures.note_progress()
        if not self.runs:
            self._begin_run("", None, frame).note_optimizer(0, time.time_ns())
        run = self.runs[-1]
        if run.loop is None and self._explicit is None:
            run.note_backward()
            self.paused(self.end_iteration, run, frame)

    def end_iteration(self, run: Run, frame: FrameType) -> None:
        self._before_training = [other for other in self._before_training if other.parent is not run]
        if self._failures.count == self._failures_seen:
            self._failures.note_progress()
        self._failures_seen = self._failures.count
        if not run.end_iteration(time.perf_counter() - self._pause_seconds):
            return
        # A run that takes an edit to the program's end is there for its results, and one sample keeps its capture.
        if run.is_due(last_step(self.settings), self.settings.warmup) and not (self._for_results and run.samples):
            self._sample(run, frame)
        if self._on_enough is None or self.settings.steps is None or run.steps < MIN_SAMPLES:
            return
        if is_enough(run, self.settings, bool(self.work.optimizers), self.work.has_idle_optimizer, self._may_train()):
            if run.has_unsampled_steps:
                self._sample(run, frame)
            self._orphans.settle()
            self._on_enough()

    def _may_train(self) -> bool:
        return bool(self.work.optimizers) or any(outline_of(path).trains for path in list(self.lines.ran))

    def end_run(self, run: Run, frame: FrameType) -> None:
        if run.has_unsampled_steps and not run.work and run.loop is not None:
            self._sample(run, frame)
        if len(run.samples) >= MIN_SAMPLES and (run.parent is None or run.kind == OPTIMIZER_STEP):
            self._orphans.settle()
        run.finish()
        self.stores.release(run)
        self.runs = [other for other in self.runs if other is not run]
        if run.sampled and not run.follows_training:
            self._before_training.append(run)

    def _census(self, frames: list[FrameType], since: int | None) -> Census:
        self.stores.prune()
        self.memory.refresh()
        census = Census(self.memory)
        census.take(frames, self.work.optimizers)
        if since is not None:
            self._orphans.adopt(census, since)
        census.close()
        return census

    def _paused_census(self, frame: FrameType) -> Census:
        census: Census = self.paused(self._census, stack_of(frame), None)
        return census

    def _sample(self, run: Run, frame: FrameType) -> None:
        census = self._census(stack_of(frame), run.started)
        ledger, now = self.memory.main, time.time_ns()
        self._take_peak()
        # The first iteration of a loop that only calls models may be no more than the first layer.
        for block in list(ledger.live.values()) if run.steps > 1 or run.kind != FORWARD else ():
            if block.born >= run.started and block.carried_at is None:
                block.carried_at = now
        figures = {
            "allocated": ledger.total,
            "host_allocated": self.memory.host.ledger.total,
            "reserved": torch.cuda.memory_reserved(ledger.device) if self.memory.on_cuda else None,
            "nodes": sum(census.nodes.values()),
            "probes": self.probes.totals(),
        }
        run.outgrown = not census.complete and len(run.samples) >= MIN_SAMPLES
        if not run.outgrown:
            run.add_sample(census, figures, self.lines.ran, self.stores)
            if not census.complete and _TOO_MUCH not in self._problems:
                self._problems.append(_TOO_MUCH)
        del census
        if self._on_sample is not None:
            self._on_sample()

    def _take_peak(self, mid_step: bool = False) -> None:
        """Splits the highest point since the last sample, now that the walk has said what each block is."""
        ledger = self.memory.main
        peak = split(ledger.blocks_at_peak(), ledger.peak_time, self.phases, mid_step)
        if self._peak is None or peak["bytes"] >= self._peak["bytes"] or self._peak["device"] != ledger.device:
            self._peak = {**peak, "device": ledger.device, "trains": bool(self.work.counts[BACKWARD])}
        for run in self.runs:
            if run.peak is None or peak["bytes"] > run.peak["bytes"]:
                run.peak = {"bytes": peak["bytes"], "parts": peak["parts"]}
        for other in self.memory.ledgers:
            other.restart_peak(time.time_ns())

    def _on_allocator_failure(self, index: int, requested: int, driver_free: int) -> None:
        self.paused(self._failures.freeze, index, requested, driver_free)

    def on_exception(self, frame: FrameType, error: BaseException, unwound: TracebackType | None) -> None:
        if self._failures.is_new(error):
            frames = stack_of(frame.f_back) + (frames_in(unwound) or [frame])
            census = self.paused(self._census, frames, None)
            self._failures.examine(error, census, frames[-1], self.work.counts[OPTIMIZER_STEP])
            del census
            self._take_peak(mid_step=True)
            if self._on_sample is not None:
                self._on_sample()

    def capture(self, outcome: str, error: BaseException | None = None) -> dict[str, Any]:
        """What has been measured so far, as JSON values. docs/capture.md describes them."""
        device = self.memory.main.device
        failure = self._failures.last
        record = {
            **_place_in_job(),
            "pid": os.getpid(),
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "outcome": outcome,
            "error": error and self.guarded(_describe_error, error),
            "device": device,
            "allocator": self.guarded(self.memory.cuda.figures, device) if self.memory.on_cuda else None,
            "compiled": self.work.compiled,
            "compiled_eagerly": self.work.compiled and not self.memory.on_cuda and not compiles_under_modes(),
            "may_train": self._may_train(),
            "counts": self.work.counts,
            "warmup": self.settings.warmup,
            "pause_seconds": self._pause_seconds,
            "problems": self._problems,
            "ran": {
                path: sorted(line for line in list(hits) if line > 0) for path, hits in list(self.lines.ran.items())
            },
            "loops": [run.record() for run in self._recorded if run.has_steps],
            "forwards": list(self.work.forwards.sites.values()),
            "probes": list(self.probes.lines.values()),
            "collected": self._orphans.collected,
            "peak": self._peak,
            "failure": failure and {**failure, "count": self._failures.count, "fatal": is_out_of_memory(error)},
            "observed": self.guarded(self.observer.record),
        }
        capture = {"format": CAPTURE_FORMAT, "version": CAPTURE_VERSION, "processes": [record]}
        copy: dict[str, Any] = json.loads(json.dumps(capture))
        return copy


def _place_in_job() -> dict[str, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return {"rank": torch.distributed.get_rank(), "world_size": torch.distributed.get_world_size()}
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return {"rank": int(rank) if rank.isdigit() else 0, "world_size": int(size) if size.isdigit() else 1}


def _describe_error(error: BaseException) -> dict[str, Any]:
    frames = frames_in(error.__traceback__)
    stack = user_stack(frames[-1]) if frames else ()
    return {"message": traceback.format_exception_only(error)[-1].strip()[:500], "stack": stack}
