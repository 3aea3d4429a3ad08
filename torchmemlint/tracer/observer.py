"""What is recorded beside the memory: the anatomy of a step, and in a seeded run all that a proof needs.

`Settings.trial` may hold `tripwires` (true), `scale` ([device, room in bytes]), `batch` ([the loaders' size, the size
to use]) and `whole` (true where nothing else will end a run that leaks).
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from .anatomy import Anatomy
from .fingerprint import Fingerprint
from .repeatable import make_repeatable, prefer_deterministic_kernels, steady_attention
from .scale import Scale
from .settings import Settings
from .stand_in import stand_in_for_the_gpu
from .tensors import native, tensors_in
from .tripwire import Tripwires

_EVERY_STEP_UNTIL = 100
_SHARE_OF_THE_HOST = 6


class Observer:
    def __init__(self, settings: Settings, enough: Callable[[], None]) -> None:
        self._settings, self.enough = settings, enough
        trial = settings.trial
        self._scale = Scale(*trial["scale"]) if trial.get("scale") else None
        self._tripwires = Tripwires() if trial.get("tripwires") else None
        self._anatomy = Anatomy(self._scale.sizes if self._scale else None)
        fetch = self._scale.fetch if self._scale else lambda _: None
        self._fingerprint = None if settings.seed is None else Fingerprint(fetch)
        self._started = False
        self._backwards = self._steps = self._next_state = 0
        self._step_began: float | None = None
        self._step_seconds: list[float] = []
        self._resident_at_first: int | None = None

    def start(self) -> None:
        """Nothing needs undoing later: only a process that is started for a trial has anything patched."""
        if self._started:
            return  # A forked child inherits all of it.
        self._started = True
        if self._settings.stand_in:
            stand_in_for_the_gpu()
        if self._settings.seed is not None:
            make_repeatable(self._settings.seed)
        for part in (self._fingerprint, self._tripwires, self._scale):
            if part is not None:
                part.start()
        if self._settings.trial.get("batch"):
            _resize_batches(*self._settings.trial["batch"])

    @property
    def wants_modules(self) -> bool:
        return self._anatomy.wants_modules

    def enter_module(self, frame: FrameType) -> None:
        """For the calls within a model's, while `wants_modules`."""
        self._anatomy.enter_module(frame)

    def leave_module(self) -> None:
        self._anatomy.leave_module()

    def before_forward(self, module: torch.nn.Module | None, frame: FrameType) -> None:
        module = module if isinstance(module, torch.nn.Module) else None
        self._anatomy.before_forward(module, frame)
        if self._fingerprint is not None:
            prefer_deterministic_kernels()  # The program may have switched them off.
            if module is not None:
                self._fingerprint.note_use(module)
            if self._step_began is None and torch.is_grad_enabled():
                self._step_began = time.perf_counter()
        if self._is_pointless_to_go_on():
            self.enough()

    def after_forward(self, output: object) -> None:
        self._anatomy.leave_module()
        if self._fingerprint is not None and output is not None:
            with self._off_the_clock():
                self._fingerprint.add("outputs", tensors_in(output))

    def before_backward(self, roots: list[torch.Tensor], frame: FrameType, hooks_used: bool = True) -> None:
        """`hooks_used` says that saved tensors may be packed, so that reading one could recompute it."""
        nodes = [node for node in (native(root, "grad_fn") for root in roots) if node is not None]
        self._backwards += 1
        self._anatomy.before_backward(nodes, frame, hooks_used)
        if self._tripwires is not None:
            self._tripwires.before_backward(nodes, frame)
        if self._fingerprint is not None:
            with self._off_the_clock():
                self._fingerprint.add("losses", roots)
            if any(root.is_cuda for root in roots):
                steady_attention(nodes)
            if not self._steps and self._backwards > 1:  # It may update its parameters by hand.
                self._note_state(self._backwards, None)

    def after_optimizer_step(self, optimizer: torch.optim.Optimizer, frame: FrameType) -> None:
        self._steps += 1
        self._anatomy.after_optimizer_step(optimizer, frame)
        if self._fingerprint is not None:
            self._note_state(self._steps, optimizer)
            self._end_step()

    def record(self) -> dict[str, Any]:
        parts = {
            "anatomy": self._anatomy,
            "results": self._fingerprint,
            "tripwires": self._tripwires,
            "scale": self._scale,
        }
        recorded = {name: part.record() for name, part in parts.items() if part is not None}
        return {**recorded, "step_seconds": self._step_seconds}

    def _note_state(self, step: int, optimizer: torch.optim.Optimizer | None) -> None:
        if self._fingerprint is not None and (step <= _EVERY_STEP_UNTIL or step >= self._next_state):
            self._next_state = step + step // 20
            with self._off_the_clock():
                self._fingerprint.add_state(optimizer)

    @contextlib.contextmanager
    def _off_the_clock(self) -> Iterator[None]:
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.synchronize()  # Or the wait for the program's own kernels would be left out too.
        started = time.perf_counter()
        yield
        if self._step_began is not None:
            self._step_began += time.perf_counter() - started

    def _end_step(self) -> None:
        """A step is timed from its first forward pass, since the tracer pauses between steps."""
        began, self._step_began = self._step_began, None
        if began is not None and 1 < self._steps <= _EVERY_STEP_UNTIL:
            self._step_seconds.append(time.perf_counter() - began)

    def _is_pointless_to_go_on(self) -> bool:
        if self._tripwires is not None and self._tripwires.tripped is not None:
            return True
        trial = self._settings.trial
        if self._scale is not None and "cpu" in trial["scale"]:
            return self._scale.fills_the_disk
        if not trial.get("whole") or os.name != "posix":
            return False
        resident = _resident_pages()
        self._resident_at_first = self._resident_at_first or resident
        return resident - self._resident_at_first > os.sysconf("SC_PHYS_PAGES") // _SHARE_OF_THE_HOST


def _resident_pages() -> int:
    import resource

    most = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return most // resource.getpagesize()


def _resize_batches(old: int, new: int) -> None:
    samplers: Any = torch.utils.data.BatchSampler
    initialise = samplers.__init__

    def resized(self: Any, sampler: Any, batch_size: int, drop_last: bool) -> None:
        initialise(self, sampler, new if batch_size == old else batch_size, drop_last)

    samplers.__init__ = resized
