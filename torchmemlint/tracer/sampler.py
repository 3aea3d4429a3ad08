"""Measures what the program holds at one moment: after a step, or when an allocation has failed."""

from __future__ import annotations

import gc
import statistics
import threading
import time
from collections.abc import Callable
from itertools import pairwise
from types import FrameType, TracebackType
from typing import Any

import torch

from .activity import Activity
from .census import Census, Link, Path
from .conditions import Conditions
from .dead import Dead
from .failures import Failures, frames_in
from .frames import other_threads, stack_of
from .guard import Guard
from .heap import LineScale, heap_in_use, library_containers, open_figures, proportional_set_size
from .memory import Memory
from .orphans import Orphans
from .peak import BACKWARD, FORWARD, OPTIMIZER_STEP, Phases, split
from .places import user_stack
from .runs import Run
from .stores import StoreWatcher, last_name
from .stretch import MIN_SAMPLES, Stretch

_TOO_MUCH = "The program holds more objects or graph nodes than one walk visits, so growth may be missed."
_SUSPICIOUS_HEAP_GROWTH = 128 << 10
_MOST_BYTES_A_NODE = 1500


class Sampler:
    def __init__(self, guard: Guard, keep_history: bool, on_sample: Callable[[], None]) -> None:
        self.activity = Activity()
        self.phases = Phases()
        self.memory = Memory(self.phases, keep_history, lambda *facts: guard.pause(self.failures.freeze, *facts))
        self.failures: Failures = Failures(self.memory, self.phases)
        self.stores = StoreWatcher()
        self.orphans = Orphans()
        self.conditions = Conditions()
        self.dead = Dead(self.memory, self.activity, lambda frames, last: self.census(frames, last=last))
        self.peak: dict[str, Any] | None = None
        self.scale: LineScale | None = None
        """Set while the host's growth is being traced to a line."""
        self.probe_totals: Callable[[], list[dict[str, Any]]] = list
        self.worker_roots: Callable[[], list[Link]] | None = None
        """Set in a loader's worker, whose stack is not its own but a copy of the main process's."""
        self._guard, self._on_sample = guard, on_sample
        self._ended: list[Run] = []
        self._walked_at = 0
        self._barren: set[int] = set()
        self._own = {"heap": 0, "resident": 0}

    def census(self, frames: list[FrameType], since: int | None = None, last: set[Path] | None = None) -> Census:
        self.stores.prune()
        self.memory.refresh()
        now = time.time_ns()
        census = Census(self.memory, self._settled_until(now), self._barren)
        self._walked_at = now if since is not None else self._walked_at
        first = self.worker_roots() if self.worker_roots else []
        optimizers, loaders = list(self.activity.optimizers.values()), list(self.activity.loaders.values())
        census.take([] if first else frames, optimizers, loaders, first, last or set())
        if since is not None and not first:
            self.orphans.adopt(census, since)
        census.close()
        return census

    def _settled_until(self, now: int) -> int:
        """A block that is older, and that no variable leads to, is kept. A newer one may be another thread's work."""
        if not any(map(user_stack, other_threads())):
            return now
        # Among a pool's threads, one request may be under way through any number of the others' steps.
        return self._walked_at if threading.current_thread() is threading.main_thread() else 0

    def paused_census(self, frame: FrameType) -> Census:
        census: Census = self._guard.pause(self.census, stack_of(frame))
        return census

    def _heap(self) -> int | None:
        heap = heap_in_use()
        return heap and heap - self.memory.host.ledger.total

    def _host_figures(self) -> dict[str, int | None]:
        return {"heap": heap_in_use(), "resident": proportional_set_size() if self.worker_roots else None}

    def split(self, run: Run, weighs_host: bool) -> None:
        self.stores.release(run.stretch)
        run.stretch.close()
        run.stretches.append(Stretch(run.started))
        self.scale = LineScale(self._heap) if weighs_host else None

    def sample(self, run: Run, frame: FrameType) -> None:
        stretch, frames = run.stretch, stack_of(frame)
        if stretch.samples and stretch.samples[-1]["iteration"] == run.iteration:
            return
        scale = self.scale if len(run.stretches) > 1 else None
        if scale is not None:
            gc.collect()  # Closed figures and the like are garbage, not growth.
        self.memory.refresh()  # Empties the CUDA allocator's history, which is on the heap and is no growth.
        host = self._host_figures()
        census = self.census(frames, run.started)
        census.note_lengths([*open_figures(), *(library_containers() if scale else ())])
        self.take_peak()
        self._mark_carried(run)
        run.outgrown = not census.complete and len(stretch.samples) >= MIN_SAMPLES
        if not run.outgrown:
            stretch.forced.update(run.forced)
            stretch.add(census, self._figures(run, census, host), self.activity.ran, self.stores, self.conditions)
            run.peak = None
            if not census.complete:
                self._guard.note(_TOO_MUCH)
        self.activity.names.update(last_name(link.path) for link in census.models)
        self.dead.note_names(census)
        if len(stretch.samples) == MIN_SAMPLES and len(run.stretches) == 1 and not self.worker_roots:
            self.dead.between_steps(census, frames)
        del census
        if scale is not None:
            self._note_native(stretch, scale)
        self._on_sample()
        for name, after in self._host_figures().items():
            self._own[name] += (after or 0) - (host[name] or 0)
        if self.scale is not None:
            self.scale.book(())

    def _mark_carried(self, run: Run) -> None:
        now = time.time_ns()
        # The first iteration of a loop that only calls models may be no more than the first layer.
        for block in list(self.memory.main.live.values()) if run.steps > 1 or run.kind != FORWARD else ():
            if block.born >= run.started and block.carried_at is None:
                block.carried_at = now

    def _figures(self, run: Run, census: Census, host: dict[str, int | None]) -> dict[str, Any]:
        ledger, tensors = self.memory.main, self.memory.host.ledger
        on_host = sum(block.size + block.slack for block in list(tensors.live.values()))
        return {
            "step": run.steps if len(run.stretches) == 1 else len(run.stretch.samples) + 1,
            "iteration": run.iteration,
            "seconds": run.seconds,
            "peak": run.peak,
            "allocated": ledger.total,
            "host_allocated": tensors.total,
            "reserved": torch.cuda.memory_reserved(ledger.device) if self.memory.on_cuda else None,
            "nodes": sum(census.nodes.values()),
            "probes": self.probe_totals(),
            "heap": host["heap"] and host["heap"] - self._own["heap"] - on_host,
            "resident": host["resident"] and host["resident"] - self._own["resident"],
        }

    @staticmethod
    def _unexplained_rate(stretch: Stretch) -> float:
        """The usual gain of the heap in an iteration, less what the growing holders and graphs account for."""
        samples = stretch.samples
        if len(samples) < MIN_SAMPLES or samples[0]["heap"] is None:
            return 0.0
        rates = [
            (b["heap"] - a["heap"] - max(b["nodes"] - a["nodes"], 0) * _MOST_BYTES_A_NODE)
            / (b["iteration"] - a["iteration"])
            for a, b in pairwise(samples)
        ]
        explained = 2 * stretch.explained() / (samples[-1]["iteration"] - samples[0]["iteration"])
        return float(statistics.median_low(rates) - explained)

    def suspects_the_host(self, run: Run) -> bool:
        return self._is_profiling() or self._unexplained_rate(run.stretches[0]) >= _SUSPICIOUS_HEAP_GROWTH

    def _is_profiling(self) -> bool:
        return bool(self.activity.profiled_at) and torch.autograd._profiler_enabled()  # type: ignore[attr-defined]

    def _note_native(self, stretch: Stretch, scale: LineScale) -> None:
        first, last = stretch.samples[0], stretch.samples[-1]
        iterations = max(last["iteration"] - first["iteration"], 1)
        stack, gained = scale.heaviest()
        rate = min(self._unexplained_rate(stretch), gained / iterations)
        if self._is_profiling() and first["heap"] is not None:
            rate = (last["heap"] - first["heap"]) / iterations
            stretch.native = {"holder": "the profiler", "stack": self.activity.profiled_at, "bytes": round(rate)}
        elif stack and rate >= _SUSPICIOUS_HEAP_GROWTH:
            stretch.native = {"holder": "<a library's own memory>", "stack": stack, "bytes": round(rate)}
        else:
            stretch.native = None

    def note_end(self, run: Run) -> None:
        self.stores.release(run.stretch)
        self.scale = None if len(run.stretches) > 1 else self.scale
        moment = self.memory.main.peak_time
        # On CUDA the time of the peak is known only after the next refresh.
        self._ended = [r for r in self._ended[-64:] if self.memory.on_cuda or r.started <= moment <= (r.ended or 0)]
        self._ended.append(run)

    def highest(self) -> int:
        return max(self.peak["bytes"] if self.peak else 0, self.memory.highest())

    def take_peak(self, mid_step: bool = False) -> None:
        """Splits the highest point since the last sample, now that the walk has said what each block is."""
        ledger = self.memory.main
        peak = split(ledger.blocks_at_peak(), ledger.peak_time, self.phases, mid_step)
        if self.peak is None or peak["bytes"] >= self.peak["bytes"] or self.peak["device"] != ledger.device:
            runs = (*self._ended, *self.activity.live)
            around = [run for run in runs if run.started <= ledger.peak_time <= (run.ended or ledger.peak_time)]
            run = max((run for run in around if run.steps or not run.iteration), key=lambda r: r.number, default=None)
            trains = bool(self.activity.counts[BACKWARD])
            self.peak = {**peak, "device": ledger.device, "trains": trains, "run": run}
        for run in self.activity.live:
            if run.peak is None or peak["bytes"] > run.peak["bytes"]:
                run.peak = {"bytes": peak["bytes"], "parts": peak["parts"]}
        self._ended = []
        for other in self.memory.ledgers:
            other.restart_peak(time.time_ns())

    def conclude(self, frame: FrameType) -> None:
        census = self.census(stack_of(frame))
        self.take_peak(mid_step=self.peak is not None)
        self.dead.between_steps(census, [])
        del census
        if self.activity.live:
            self.orphans.settle()

    def on_exception(self, frame: FrameType, error: BaseException, unwound: TracebackType | None) -> None:
        if self.failures.is_new(error):
            frames = stack_of(frame.f_back) + (frames_in(unwound) or [frame])
            census = self._guard.pause(self.census, frames)
            self.failures.examine(error, census, frames[-1], self.activity.counts[OPTIMIZER_STEP])
            del census
            self.take_peak(mid_step=True)
            self._on_sample()
