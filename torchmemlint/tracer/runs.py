"""One run of one loop, and which of its iterations are steps."""

from __future__ import annotations

import collections
import threading
import weakref
from typing import Any

from .conditions import Condition
from .outline import Loop
from .peak import BACKWARD, FORWARD, OPTIMIZER_STEP
from .places import USER, Stack, owner_of
from .stores import last_name
from .stretch import MIN_SAMPLES, Stretch

_DENSE_STEPS = 12
_SPACING = 1.5
_ROUNDS_TO_WAIT = 10
_MAX_RESTARTS = 3
_LOADERS_KEPT = 8


class Run:
    """With no `loop`, its iterations are the calls of a handler, or the steps of an optimizer."""

    def __init__(self, number: int, path: str, loop: Loop | None, stack: Stack, parent: Run | None, started: int):
        self.number, self.path, self.loop, self.stack, self.parent = number, path, loop, stack, parent
        self.started = self.last_step_at = started
        self.ended: int | None = None
        self.was_aborted = False
        self.name = ""
        """It means the same run in an edited program."""
        self.handler: tuple[str, int] | None = None
        """The name and line of the function whose calls are the steps."""
        self.on_main_thread = threading.current_thread() is threading.main_thread()
        self.sampled = True
        self.outgrown = False
        """It holds more than a walk visits, so it is judged on the samples that it has."""
        self.kind = FORWARD
        """The most telling work seen in it: forward, then backward, then optimizer."""
        self.iteration = 0
        self.length: int | None = None
        """The iterations that it would have in all."""
        self.restarts_loader = False
        """The user's own code draws the batches, so the loop need not end where the loader does."""
        self.earlier_passes = 0
        self.encloses_training = False
        self.work: set[str] = set()
        """What the current iteration has done."""
        self.passes = 0
        """DataLoader passes begun in it."""
        self.follows_training = False
        self.feeds_training = False
        self.backpropagated_later = False
        self.in_training_mode = False
        self.records_graphs = False
        self.peak: dict[str, Any] | None = None
        self.seconds = 0.0
        self.forced: list[Condition] = []
        self.tested_before: dict[Condition, int] = {}
        self._drawn: collections.Counter[weakref.ref[Any]] = collections.Counter()
        self._last_boundary: float | None = None
        self._modules: dict[int, int] = {}
        self._repeats = False
        self._computes = False
        self._optimizers: set[int] = set()
        self._stepped: set[int] = set()
        self._has_own_optimizer = False
        self._rounds = self._restarts = 0
        self._start_over()

    def _start_over(self) -> None:
        self.steps = 0
        self.stretches = [Stretch(self.started)]
        """The first is its ordinary steps. Each later one is some steps that were chosen for a reason."""

    @property
    def key(self) -> object:
        return self.path, self.loop, self.stack

    @property
    def stretch(self) -> Stretch:
        return self.stretches[-1]

    @property
    def finished(self) -> bool:
        return self.ended is not None

    @property
    def growing(self) -> set[str]:
        return {last_name(path) for path in self.stretches[0].paths}

    @property
    def is_part_of_a_step(self) -> bool:
        """It may be the time steps of one sequence, or the micro-batches of one update."""
        is_unrolled = self.kind == FORWARD and self.in_training_mode and self.records_graphs
        return is_unrolled and self.parent is not None and self.parent.loop is not None

    def note_batch(self, iterator: object, stack: Stack) -> None:
        if self.loop is not None and stack and owner_of(self.path) is USER:
            path, line = stack[0]
            self.restarts_loader |= path != self.path or not self.loop.line <= line <= self.loop.header_end
        if len(self._drawn) < _LOADERS_KEPT or weakref.ref(iterator) in self._drawn:
            self._drawn[weakref.ref(iterator)] += 1

    @property
    def loader(self) -> Any:
        """The DataLoader iterator that its iterations draw on."""
        reference, count = next(iter(self._drawn.most_common(1)), (lambda: None, 0))
        return reference() if count >= max(self.iteration - 2, 2) else None

    @property
    def batches(self) -> int:
        return max(self._drawn.values(), default=0)

    @property
    def workers(self) -> int:
        return int(getattr(self.loader, "_num_workers", 0))

    def end_loader(self) -> bool:
        """The loader hands out what its workers have ready, and then ends as at the end of its data."""
        loader = self.loader
        if loader is not None:
            loader._sampler_iter = iter(())
        return loader is not None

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
        else:
            self._has_own_optimizer = True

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
            self._start_over()
        # A loop over a model's layers calls each one once; a loop over batches comes back to the same one.
        if kind == FORWARD and self.iteration > 1 and not self._repeats:
            return False
        if kind == OPTIMIZER_STEP and not self._every_optimizer_stepped():
            return False
        self.steps += 1
        return True

    def _every_optimizer_stepped(self) -> bool:
        if self._has_own_optimizer and not self._stepped:
            # A library's loop is first seen inside its first trial, whose optimizer then looks older than the loop.
            self._optimizers.clear()
        self._has_own_optimizer = False
        if self._stepped - self._optimizers:
            self._optimizers |= self._stepped
            if self.steps and self._restarts < _MAX_RESTARTS:
                self._restarts += 1
                self._start_over()
        self._rounds += 1
        if self._stepped != self._optimizers and self._rounds < _ROUNDS_TO_WAIT:
            return False
        self._optimizers, self._stepped, self._rounds = self._stepped, set(), 0
        return True

    def is_due(self, last_step: int | None, warmup: int) -> bool:
        """Every step at first, then ever more rarely, so that a long run costs little time and memory."""
        if not self.sampled or self.outgrown or len(self.stretches) > 1:
            return False
        samples = self.stretch.samples
        spaced = not samples or self.steps >= samples[-1]["step"] * _SPACING
        return spaced or self.steps == last_step or self.steps <= _DENSE_STEPS or 0 <= self.steps - warmup <= 2

    @property
    def has_steps(self) -> bool:
        is_over_layers = self.kind == FORWARD and self.steps == 1 and self.iteration > 1
        return bool(self.stretches[0].samples) and not is_over_layers

    @property
    def is_judged(self) -> bool:
        return len(self.stretches[0].samples) >= MIN_SAMPLES

    @property
    def has_unsampled_steps(self) -> bool:
        is_open = not self.outgrown and self.is_judged and len(self.stretches) == 1
        return is_open and self.steps > self.stretch.samples[-1]["step"]

    def finish(self, now: int) -> None:
        self.ended = now
        self._modules, self.tested_before = {}, {}
        self.stretch.close()

    def record(self) -> dict[str, Any]:
        first, *later = self.stretches
        return {
            "number": self.number,
            "parent": self.parent and self.parent.number,
            "path": self.path,
            "line": self.loop.line if self.loop else self.handler and self.handler[1],
            "handler": self.handler and self.handler[0],
            "endless": self.loop is None or self.loop.is_while,
            "comprehension": bool(self.loop and self.loop.columns),
            "stack": self.stack,
            "kind": self.kind,
            "iterations": self.iteration,
            "length": self.length,
            "steps": first.samples[-1]["step"] if later else self.steps,
            "finished": self.finished,
            "in_training_mode": self.in_training_mode,
            "feeds_training": self.feeds_training,
            "backpropagated_later": self.backpropagated_later,
            **first.record(),
            "later": [stretch.record() for stretch in later if len(stretch.samples) >= MIN_SAMPLES],
        }
