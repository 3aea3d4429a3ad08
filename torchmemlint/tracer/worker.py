"""Inside the first worker of a DataLoader, where each batch is a step. The others are taken to do as it does."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from .census import LIBRARY_SCOPE, Link, describe
from .heap import size_of_last
from .lines import Followed, on_return
from .objects import OTHER
from .outline import outline_of
from .peak import FORWARD
from .stores import last_name

_BATCHES = 8
_LONG = 10_000
_ROOT = (LIBRARY_SCOPE, "dataset")


def _dataset() -> list[Link]:
    return [Link(None, OTHER, _ROOT, getattr(torch.utils.data.get_worker_info(), "dataset", None))]


class Worker:
    def __init__(self, shared: Followed, count: int, frame: FrameType, on_done: Callable[[], None]) -> None:
        self._shared, self._count, self._on_done = shared, count, on_done
        self._inherited: dict[str, Any] | None = None
        shared.sampler.worker_roots = _dataset
        shared.sampler.memory.host.elsewhere.add("cuda")
        self._run = shared.loops.explicit = shared.loops.begin("", None, frame, None, None)

    def on_fetch(self, frame: FrameType) -> Any:
        return on_return(frame, lambda frame, _: self._shared.guard.pause(self._after_batch, frame))

    def _after_batch(self, frame: FrameType) -> None:
        self._shared.idle = 0
        self._run.note_forward(0, False)
        self._run.end_iteration(self._shared.guard.clock())
        if self._run.steps == 3 and multiprocessing.get_start_method(allow_none=True) in ("fork", None):
            self._inherited = self._longest_list()
        self._shared.sampler.sample(self._run, frame)
        if self._run.steps >= _BATCHES and self._run.kind == FORWARD:
            self._on_done()

    def _longest_list(self) -> dict[str, Any] | None:
        """Reading a Python object writes its reference count, so a forked worker ends up with a copy of each."""
        lines = self._run.stretch.repeated_lines()
        found = []
        for link, length in self._shared.sampler.census([]).containers:
            if length >= _LONG and link.path[:2] == _ROOT:
                uses = ((path, use) for path in lines for use in outline_of(path).reads.get(last_name(link.path), ()))
                place = next(((path, use.line) for path, use in uses if use.line in lines[path]), None)
                entry = {"holder": describe(link.path), "stack": [place], "bytes": size_of_last(link.value, length)}
                found += [entry] * (place is not None)
        return max(found, key=lambda entry: entry["bytes"], default=None)  # type: ignore[arg-type, return-value]

    def record(self) -> dict[str, Any]:
        return {"count": self._count, "inherited": self._inherited}
