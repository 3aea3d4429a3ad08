"""Tracing in one process, from start to stop: puts the parts together, and writes down what they measured."""

from __future__ import annotations

import json
import os
import platform
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from .batches import limit_batches
from .failures import frames_in, is_out_of_memory
from .frames import variables_of
from .guard import Guard
from .landmarks import unreached
from .lines import Followed, LineTracer
from .loops import Loops
from .observer import Observer
from .places import USER, owner_of, user_stack
from .probes import Probes
from .runs import Run
from .sampler import Sampler
from .settings import CAPTURE_FORMAT, CAPTURE_VERSION, OLDEST_TORCH, Settings
from .stopping import place_in_job
from .work import Work, gradients_held
from .worker import Worker


class Session:
    """`start()`, run the code, `stop()` for the capture."""

    def __init__(
        self,
        settings: Settings,
        on_sample: Callable[[], None] | None = None,
        on_enough: Callable[[], None] | None = None,
    ) -> None:
        if torch.__version__ < OLDEST_TORCH:
            raise RuntimeError(f"tracing needs torch {OLDEST_TORCH} or later")
        self.settings = settings
        self.abandoned = False
        self.worker: Worker | None = None
        self.guard = Guard()
        sampler = self._sampler = Sampler(self.guard, settings.snapshot is not None, on_sample or (lambda: None))
        self.memory, self._activity = sampler.memory, sampler.activity
        self.loops = Loops(settings, self.guard, sampler, on_enough)
        self._probes = Probes(self.memory, sampler.paused_census, lambda: gradients_held(sampler.activity))
        sampler.probe_totals = self._probes.totals
        self._lines = LineTracer(Followed(self.guard, sampler, self.loops, self._probes))
        self.work = Work(self._lines, Observer(settings, on_enough or (lambda: None)))
        self._follows_workers = on_sample is not None and not settings.trial.get("whole")
        self._restore_loaders: Callable[[], None] | None = None

    def start(self, explicit_steps: bool = False) -> None:
        """With `explicit_steps`, the caller marks the end of each step by calling `step()`."""
        self.work.observer.start()
        if self.settings.max_batches is not None:
            self._restore_loaders = limit_batches(self.settings.max_batches, self.loops.note_pass)
        self.guard.active = True
        self.memory.start()
        self._sampler.orphans.start()
        if explicit_steps:
            self.memory.choose_method()
            self._sampler.paused_census(sys._getframe())
            self.loops.explicit = self.loops.begin("", None, sys._getframe(), None, None)
        in_workers: dict[str, Any] = {
            "utils/data/_utils/worker.py": {"_worker_loop": self._on_worker},
            "utils/data/_utils/fetch.py": {"fetch": lambda frame: self.worker and self.worker.on_fetch(frame)},
        }
        self._lines.start({**self.work.handlers(), **in_workers})

    def _on_worker(self, frame: FrameType) -> None:
        variables = variables_of(frame)
        if not self._follows_workers or variables.get("worker_id") != 0:
            self.abandon()
            return
        self.work.muted = True
        self.memory.host.unfollow()
        self.worker = Worker(self._lines.shared, variables["num_workers"], frame, self.abandon)

    def step(self) -> None:
        if self.loops.explicit is not None:
            self.loops.explicit.note_forward(0, False)
            self.guard.pause(self.loops.end_iteration, self.loops.explicit, sys._getframe())

    def stop(self, outcome: str = "finished", error: BaseException | None = None) -> dict[str, Any]:
        self.conclude()
        capture = self.capture(outcome, error)
        self.abandon()
        return capture

    def conclude(self) -> None:
        """Takes the last measurements."""
        if self.guard.is_paused_here:
            return
        is_replaced = self._lines.on_first_thread() and not self._lines.installed and not self._lines.shared.interrupted
        if self.guard.active and is_replaced and sys.gettrace() is not None:
            self.guard.note("Another trace function, such as a debugger's, replaced the tracer's.")
        elif self.guard.active and is_replaced:
            self.guard.note("The tracer was switched off before the end, by `sys.settrace` or by an interruption.")
        if any(self._activity.counts.values()) or self.memory.cuda.recording:
            self.guard.pause(self._sampler.conclude, sys._getframe())

    def abandon(self) -> None:
        if self.guard.active:
            self.guard.active, self.abandoned = False, True
            self._lines.stop()
            self.memory.stop()
            self._sampler.orphans.stop()
            self._sampler.stores.watches.clear()
            if self._restore_loaders is not None:
                self._restore_loaders()

    def capture(self, outcome: str, error: BaseException | None = None) -> dict[str, Any]:
        """What has been measured so far, as JSON values. docs/reference.md describes them."""
        sampler, activity, explorer = self._sampler, self._activity, self.loops.explorer
        device, failure, peak = self.memory.main.device, sampler.failures.last, sampler.peak
        record = {
            **place_in_job(),
            "pid": os.getpid(),
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "outcome": outcome,
            "error": error and self.guard.run(_describe_error, error),
            "interrupted": self._lines.shared.interrupted or type(error) is KeyboardInterrupt,
            "device": device,
            "allocator": self.guard.run(self.memory.cuda.figures, device) if self.memory.on_cuda else None,
            "compiled": self.work.compiled,
            "compiled_eagerly": False,
            "may_train": activity.may_train,
            "counts": activity.counts,
            "warmup": self.settings.warmup,
            "pause_seconds": self.guard.pause_seconds,
            "problems": self.guard.problems,
            "ran": {path: sorted(line for line in list(hits) if line > 0) for path, hits in list(activity.ran.items())},
            "loops": [run.record() for run in self.loops.recorded if run.has_steps],
            "forwards": list(self.work.forwards.sites.values()),
            "probes": list(self._probes.lines.values()),
            "collected": sampler.orphans.collected,
            "peak": peak and {**peak, "run": None, "during": _whereabouts(peak["run"])},
            "failure": failure and {**failure, "count": sampler.failures.count, "fatal": is_out_of_memory(error)},
            "dead": list(sampler.dead.found.values()),
            "cuts": list(explorer.cuts.values()),
            "moves": explorer.moves,
            "ended_by": explorer.ended_by,
            "unseen": self.guard.run(self._unseen, outcome != "running") or [],
            "worker": self.worker and self.worker.record(),
            "observed": None if self.worker else self.guard.run(self.work.observer.record),
        }
        capture = {"format": CAPTURE_FORMAT, "version": CAPTURE_VERSION, "processes": [record]}
        copy: dict[str, Any] = json.loads(json.dumps(capture))
        return copy

    def _unseen(self, thoroughly: bool) -> list[dict[str, Any]]:
        rare: list[dict[str, Any]] = [
            {"path": test.path, "line": test.branch.line, "what": f"code under `{test.branch.text}`"}
            for test in self._sampler.conditions
            if test.branch.may_force and test.is_periodic and test.came_true < 2 and owner_of(test.path) is USER
            if test.rare_arms() or not test.branch.arms
        ]
        for test in self._sampler.conditions:
            if owner_of(test.path) is not USER and not test.came_true and (test.period or 0) > 1:
                stack = next((run.stack for run in self.loops.recorded if run.stack), ())
                rare.append({"path": test.path, "line": test.branch.line, "stack": stack, "what": "validation loop"})
        landmarks = unreached(self._activity.ran, self._activity.names) if thoroughly else []
        return [
            *(mark._asdict() for mark in landmarks),
            *rare,
            *self.loops.unjudged(),
            *self._lines.unfollowed_threads(),
        ]


def _whereabouts(run: Run | None) -> dict[str, Any] | None:
    if run is None or run.loop is None:
        return None
    kind = "optimizer" if "optimizer" in run.work else "backward" if "backward" in run.work else run.kind
    return {"path": run.path, "line": run.loop.line, "stack": run.stack, "kind": kind}


def _describe_error(error: BaseException) -> dict[str, Any]:
    frames = frames_in(error.__traceback__)
    stack = user_stack(frames[-1]) if frames else ()
    return {"message": traceback.format_exception_only(error)[-1].strip()[:500], "stack": stack}
