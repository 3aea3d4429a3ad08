"""Measures the statements that are meant to free memory: `del`, `.data =`, `zero_grad`, `empty_cache`."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from .census import Census, describe
from .forwards import parameters_of
from .frames import variables_of
from .memory import Memory
from .objects import is_a, value_of
from .outline import Probed
from .places import Place
from .tensors import storages_of, tensors_in

_HITS_MEASURED = {"release": 20_000, "zero": 3, "flush": 1 << 62}
_SEARCHES_A_LINE = 2
_MAX_SEARCHES = 12
_WORTH_A_SEARCH = 1024

Finish = Callable[[FrameType], None]


class Probes:
    def __init__(self, memory: Memory, take_census: Callable[[FrameType], Census], gradients: Callable[[], int]):
        self.lines: dict[Place, dict[str, Any]] = {}
        self._memory = memory
        self._take_census = take_census
        self._gradients = gradients
        self._searches: list[Place] = []

    def totals(self) -> list[dict[str, Any]]:
        return [
            {name: line[name] for name in ("place", "hits", "seconds", "freed", "kept")} for line in self.lines.values()
        ]

    def wants(self, path: str, statement: Probed) -> bool:
        line = self.lines.get((path, statement.line))
        return line is None or line["hits"] < _HITS_MEASURED[statement.kind]

    def begin(self, path: str, statement: Probed, frame: FrameType) -> Finish:
        """Returns what to call when the statement has run."""
        place = (path, statement.line)
        line = self.lines.setdefault(
            place, {"place": place, "kind": statement.kind, "hits": 0, "seconds": 0.0, "freed": 0, "kept": 0}
        )
        line["hits"] += 1
        if statement.kind == "release":
            return self._release(line, statement, frame)
        if statement.kind == "zero":
            return lambda _: line.update(kept=self._gradients())
        if self._memory.on_cuda:
            torch.cuda.synchronize()  # The wait for earlier kernels is not this statement's cost.
        allocated, started = self._memory.allocated(), time.perf_counter()

        def finish(_: FrameType) -> None:
            line["seconds"] += time.perf_counter() - started
            line["freed"] += max(allocated - self._memory.allocated(), 0)

        return finish

    def _release(self, line: dict[str, Any], statement: Probed, frame: FrameType) -> Finish:
        variables = {**frame.f_globals, **variables_of(frame)}
        watched = {}
        for target in statement.targets:
            value = value_of(target, variables)
            for tensor in parameters_of(value) if is_a(value, torch.nn.Module) else tensors_in(value):
                watched.update({s._cdata: (weakref.ref(s), s.nbytes()) for s in storages_of(tensor)})

        def finish(frame: FrameType) -> None:
            alive = [storage for storage in (reference() for reference, _ in watched.values()) if storage is not None]
            kept = sum(storage.nbytes() for storage in alive)
            line["kept"] += kept
            line["freed"] += max(sum(size for _, size in watched.values()) - kept, 0)
            searched = self._searches.count(line["place"])
            if kept >= _WORTH_A_SEARCH and searched < _SEARCHES_A_LINE and len(self._searches) < _MAX_SEARCHES:
                self._searches.append(line["place"])
                self._name_holder(line, max(alive, key=lambda storage: storage.nbytes()), frame)

        return finish

    def _name_holder(self, line: dict[str, Any], storage: torch.UntypedStorage, frame: FrameType) -> None:
        census = self._take_census(frame)
        block = self._memory.block_of(storage)
        claim = block and census.claims.get(block)
        line["device"] = str(storage.device)
        if claim:
            line["holder"], line["saved"] = describe(claim.link.path), claim.saved
