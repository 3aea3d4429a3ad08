"""One run of one loop: which of its iterations are steps, and what was held after each."""

from __future__ import annotations

import collections
from typing import Any

from .census import ORPHAN_SCOPE, Census, Path, describe
from .growth import Holdings, Tally, Tree, growth_points, largest_holders
from .outline import Loop
from .peak import BACKWARD, FORWARD, OPTIMIZER_STEP
from .places import Stack
from .stores import Sighting, StoreWatcher, built_in_limit, feeds_itself, likely_store

MIN_SAMPLES = 3
"""Two rises tell growth from a value that merely outlives its step."""
_DENSE_STEPS = 12
_SPACING = 1.5
_ROUNDS_TO_WAIT = 10
_MAX_RESTARTS = 3
_MAX_POINTS = 64

Coverage = dict[str, dict[int, int]]


def _keeps_oldest(before: Tally, after: Tally) -> bool:
    """False for a value that is made anew in each step, and only happens to be larger each time."""
    ages = ((before.oldest, after.oldest), (before.oldest_node, after.oldest_node))
    return any(old is not None and new is not None and new <= old for old, new in ages)


class Run:
    def __init__(self, number: int, path: str, loop: Loop | None, stack: Stack, parent: Run | None, started: int):
        self.number, self.path, self.loop, self.stack, self.parent = number, path, loop, stack, parent
        self.started = started
        self.sampled = True
        self.outgrown = False
        """It holds more than a walk visits, so it is judged on the samples that it has."""
        self.kind = FORWARD
        """The most telling work seen in it: forward, then backward, then optimizer."""
        self.iteration = 0
        self.steps = 0
        self.work: set[str] = set()
        """What the current iteration has done."""
        self.passes = 0
        """DataLoader passes begun in it."""
        self.follows_training = False
        self.feeds_training = False
        self.backpropagated_later = False
        self.in_training_mode = False
        self.finished = False
        self.peak: dict[str, Any] | None = None
        self.seconds = 0.0
        self._last_boundary: float | None = None
        self._modules: dict[int, int] = {}
        self._repeats = False
        self._computes = False
        self._optimizers: set[int] = set()
        self._stepped: set[int] = set()
        self._rounds = self._restarts = 0
        self._forget_samples()

    def _forget_samples(self) -> None:
        self.steps = 0
        self.samples: list[dict[str, Any]] = []
        self._trees: list[Tree] = []
        self._points: list[dict[str, Any]] = []
        self._held: list[dict[str, Any]] = []
        self._sightings: dict[Path, Sighting] = collections.defaultdict(Sighting)
        self._hits: Coverage = {}
        self._busy: dict[str, collections.Counter[int]] = collections.defaultdict(collections.Counter)

    def note_forward(self, module: int, training: bool) -> None:
        self.work.add(FORWARD)
        self._computes = True
        self.in_training_mode |= training
        if not self._repeats:
            self._repeats = self._modules.setdefault(module, self.iteration) != self.iteration

    def note_new_module(self) -> None:
        self._repeats = True

    def note_backward(self) -> None:
        self.work.add(BACKWARD)
        self._computes = True

    def note_optimizer(self, optimizer: int, created: int) -> None:
        self.work.add(OPTIMIZER_STEP)
        if created < self.started:
            self._stepped.add(optimizer)

    def end_iteration(self, clock: float) -> bool:
        """Tells whether the iteration completed a step. `clock` leaves out the tracer's own time."""
        work, self.work = self.work, set()
        self.iteration += 1
        self.seconds += clock - (self._last_boundary or clock)
        self._last_boundary = clock
        if not self._computes:
            return False
        kind = OPTIMIZER_STEP if OPTIMIZER_STEP in work else BACKWARD if BACKWARD in work else FORWARD
        if kind != self.kind:
            if self.kind == OPTIMIZER_STEP or kind == FORWARD:
                return False
            self.kind = kind
            self._forget_samples()
        # A loop over a model's layers calls each one once; a loop over batches comes back to the same one.
        if kind == FORWARD and self.iteration > 1 and not self._repeats:
            return False
        if kind == OPTIMIZER_STEP and not self._every_optimizer_stepped():
            return False
        self.steps += 1
        return True

    def _every_optimizer_stepped(self) -> bool:
        if self._stepped - self._optimizers:
            self._optimizers |= self._stepped
            if self.steps and self._restarts < _MAX_RESTARTS:
                self._restarts += 1
                self._forget_samples()
        self._rounds += 1
        if self._stepped != self._optimizers and self._rounds < _ROUNDS_TO_WAIT:
            return False
        self._optimizers, self._stepped, self._rounds = self._stepped, set(), 0
        return True

    def is_due(self, last_step: int | None, warmup: int) -> bool:
        """Every step at first, then ever more rarely, so that a long run costs little time and memory."""
        if not self.sampled or self.outgrown:
            return False
        spaced = not self.samples or self.steps >= self.samples[-1]["step"] * _SPACING
        return spaced or self.steps == last_step or self.steps <= _DENSE_STEPS or 0 <= self.steps - warmup <= 2

    @property
    def has_steps(self) -> bool:
        is_over_layers = self.kind == FORWARD and self.steps == 1 and self.iteration > 1
        return bool(self.samples) and not is_over_layers

    @property
    def has_unsampled_steps(self) -> bool:
        return not self.outgrown and len(self.samples) >= MIN_SAMPLES and self.steps > self.samples[-1]["step"]

    def add_sample(self, census: Census, figures: dict[str, Any], ran: Coverage, watcher: StoreWatcher) -> None:
        holdings = Holdings(census, self.started)
        self._trees.append(dict(holdings.tree))
        self.samples.append(
            {"step": self.steps, "iteration": self.iteration, "seconds": self.seconds, "peak": self.peak, **figures}
        )
        self.peak = None
        self._count_busy_lines(ran)
        watcher.release(self)
        if len(self._trees) < 2:
            return
        for path in growth_points(self._trees[-2:], 1):
            if path in holdings.links and not self._sightings[path].stacks and self.steps <= _DENSE_STEPS:
                watcher.watch(self, holdings.links[path], self._sightings[path])
        points = sorted(growth_points(self._trees, 2).items(), key=lambda point: -point[1]["bytes"][-1])
        self._points = [self._describe(path, series, holdings) for path, series in points[:_MAX_POINTS]]
        self._held = largest_holders(census)

    def _count_busy_lines(self, ran: Coverage) -> None:
        for path, hits in list(ran.items()):
            before = self._hits.get(path, {})
            self._busy[path].update(line for line, count in list(hits.items()) if count != before.get(line))
            self._hits[path] = dict(hits)

    def _repeated_lines(self) -> dict[str, set[int]]:
        return {path: {line for line, n in lines.items() if n > 1 and line > 0} for path, lines in self._busy.items()}

    def _describe(self, path: Path, series: dict[str, Any], holdings: Holdings) -> dict[str, Any]:
        origins = holdings.origins(path)
        sighting = self._sightings[path]
        stores = list(sighting.stacks)
        busy = self._repeated_lines()
        if not stores:
            made = {place for site in origins["sites"] for place in site["stack"]}
            place = likely_store(path, busy, made)
            stores = [(place,)] if place else []
        tallies = [tree.get(path) or Tally() for tree in self._trees]
        link = holdings.links.get(path)
        return {
            "holder": describe(path),
            "labels": path[1:],
            "orphan": path[0] == ORPHAN_SCOPE,
            "stores": stores,
            "series": series,
            "lengths": [tally.length for tally in tallies],
            "shapes": [tally.shape for tally in tallies],
            "keeps_oldest": _keeps_oldest(*tallies[-2:]),
            "feeds_itself": any(feeds_itself(path, stack[0], busy) for stack in stores),
            "capacity": built_in_limit(link and link.value) or sighting.capacity,
            **origins,
        }

    def finish(self) -> None:
        self.finished = True
        self._trees, self._hits, self._modules = [], {}, {}

    def record(self) -> dict[str, Any]:
        return {
            "number": self.number,
            "parent": self.parent and self.parent.number,
            "path": self.path,
            "line": self.loop.line if self.loop else None,
            "comprehension": bool(self.loop and self.loop.columns),
            "stack": self.stack,
            "kind": self.kind,
            "iterations": self.iteration,
            "steps": self.steps,
            "finished": self.finished,
            "in_training_mode": self.in_training_mode,
            "feeds_training": self.feeds_training,
            "backpropagated_later": self.backpropagated_later,
            "samples": self.samples,
            "growth": self._points,
            "held": self._held,
            "repeated": {path: sorted(lines) for path, lines in self._repeated_lines().items()},
        }
