"""Memory that does not grow, but that nothing will use again."""

from __future__ import annotations

import collections
import functools
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from .activity import Activity
from .census import LAST_ERROR, OUTPUTS, Census, Path, describe
from .forwards import parameters_of
from .frames import stack_of, variables_of
from .landmarks import cells_beside
from .ledger import MODEL_STATE, Block
from .liveness import is_read_later
from .memory import Memory
from .outline import outline_of
from .places import USER, Place, Stack, owner_of, path_of, user_stack
from .stores import likely_store
from .tensors import storages_of, tensors_in

_WORTH_A_LOOK = 8 << 20
_WORTH_A_LOOK_IN_A_CELL = 1 << 20
_LOOKS_AT_A_BACKWARD_PASS = (2,)

TakeCensus = Callable[[list[FrameType], set[Path]], Census]
"""Walks from these frames, leaving the given variables to the last."""


def _bytes_in(tensors: list[torch.Tensor]) -> int:
    return sum({storage._cdata: storage.nbytes() for tensor in tensors for storage in storages_of(tensor)}.values())


class Dead:
    def __init__(self, memory: Memory, activity: Activity, take_census: TakeCensus) -> None:
        self.found: dict[object, dict[str, Any]] = {}
        self._memory, self._activity, self._take_census = memory, activity, take_census
        self._backwards: collections.Counter[Stack] = collections.Counter()
        self._models: dict[int, dict[str, Any]] = {}
        self._builds = 0
        self._building: tuple[Stack, int, int] | None = None

    def between_steps(self, census: Census, frames: list[FrameType]) -> None:
        """Looks for variables that are never read again, tracebacks, and the outputs that IPython keeps."""
        by_root: collections.Counter[Path] = collections.Counter()
        thrown: dict[Path, list[Block]] = collections.defaultdict(list)
        for block, claim in census.claims.items():
            path = claim.link.path
            by_root[path[:2]] += block.size
            is_fatal = path[:2] == LAST_ERROR and not frames  # At exit, it is the error that ended the program.
            if ".__traceback__" in path and not path[1].startswith("<") and not is_fatal:
                thrown[path[: path.index(".__traceback__")]].append(block)
        for path, blocks in thrown.items():
            self._note("traceback", path, blocks, self._binding(path))
        self._note_outputs(census)
        large = {root for root, size in by_root.items() if size >= _WORTH_A_LOOK}
        unread = self._unread(frames, before_it_is_set=False) - {path[:2] for path in thrown}
        for root, blocks in self._held_only_by(frames, unread).items() if large & unread else ():
            self._note("unread", root, blocks, self._binding(root))

    def before_backward(self, frame: FrameType) -> None:
        stack = user_stack(frame)
        self._backwards[stack] += 1
        if self._backwards[stack] not in _LOOKS_AT_A_BACKWARD_PASS:
            return
        frames = stack_of(frame)
        unread = self._unread(frames, before_it_is_set=True) - self._unread(frames, before_it_is_set=False)
        variables = {root: value for caller in frames for root, value in _variables(caller).items() if root in unread}
        if any(_bytes_in(tensors_in(value, 2)) >= _WORTH_A_LOOK for value in variables.values()):
            del variables
            for root, blocks in self._held_only_by(frames, unread).items():
                caller = next(caller for caller in reversed(frames) if root in _variables(caller))
                self._note("backward", root, blocks, user_stack(caller)[0])

    def _unread(self, frames: list[FrameType], before_it_is_set: bool) -> set[Path]:
        cells = cells_beside(self._activity.ran)
        verdicts: dict[Path, bool] = collections.defaultdict(bool, {OUTPUTS: True})
        for frame in frames:
            is_shared = frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") != "__main__"
            is_live = frame.f_code.co_filename.startswith("<") or "ipykernel" in frame.f_code.co_filename
            for root in _variables(frame) if not is_shared and not is_live else ():
                verdicts[root] |= root[1] == "self" or is_read_later(root[1], frame, cells, before_it_is_set)
        return {root for root, is_read in verdicts.items() if not is_read}

    def _held_only_by(self, frames: list[FrameType], roots: set[Path]) -> dict[Path, list[Block]]:
        held = collections.defaultdict(list)
        for block, claim in self._take_census(frames, roots).claims.items():
            if claim.link.path[:2] in roots:
                held[claim.link.path[:2]].append(block)
        return held

    def _note_outputs(self, census: Census) -> None:
        held = collections.defaultdict(list)
        for block, claim in census.claims.items():
            link = claim.link
            while link.parent is not None and link.parent.parent is not None:
                link = link.parent
            if link.path[:2] == OUTPUTS:
                held[link.key].append(block)
        cells = cells_beside(self._activity.ran)
        for number, blocks in held.items():
            if type(number) is int and 0 < number <= len(cells):
                place = cells[number - 1], outline_of(cells[number - 1]).last_statement
                self._note("output", ("", f"Out[{number}]"), blocks, place, _WORTH_A_LOOK_IN_A_CELL)

    def _binding(self, path: Path) -> Place | None:
        return likely_store(path, {file: set(hits) for file, hits in list(self._activity.ran.items())}, set())

    def _note(self, why: str, path: Path, blocks: list[Block], place: Place | None, least: int = _WORTH_A_LOOK) -> None:
        blocks = [block for block in blocks if block.device == self._memory.main.device]
        size = sum(block.size for block in blocks)
        place = place or next((block.stack[-1] for block in blocks if block.stack), None)
        if size >= least and place is not None:
            models = sum(block.size for block in blocks if block.role in MODEL_STATE)
            entry = {"why": why, "holder": describe(path), "place": place, "bytes": size, "model_bytes": models}
            self.found[describe(path), place] = entry

    def note_names(self, census: Census) -> None:
        for link in census.models:
            if id(link.value) in self._models:
                self._models[id(link.value)]["holder"] = describe(link.path)

    def on_model_call(self, model: torch.nn.Module) -> None:
        self._building = None
        if id(model) not in self._models:
            size = _bytes_in(parameters_of(model))
            watch = weakref.ref(model, functools.partial(self._on_death, id(model)))
            self._models[id(model)] = {"watch": watch, "bytes": size, "holder": None}

    def on_new_module(self, frame: FrameType, peak: Callable[[], int]) -> None:
        if self._building is None and self._models:
            self._building = user_stack(frame), self._memory.allocated(), peak()

    def _on_death(self, key: int, _: object) -> None:
        """A model that goes only when its successor is complete was dead weight while that was built."""
        model = self._models.pop(key)
        if self._building is None or model["bytes"] < _WORTH_A_LOOK or sys.is_finalizing():
            return
        stack, before, peak = self._building
        both = self._memory.allocated()
        place = next((place for place in user_stack(sys._getframe())[:1] if place in stack), None)
        if place is not None and (both - before) * 2 >= model["bytes"] and both > peak:
            entry = {"why": "replaced", "holder": model["holder"] or "the old model", "place": place}
            self.found.setdefault(
                place, {**entry, "bytes": min(model["bytes"], both - peak), "model_bytes": model["bytes"]}
            )


def _variables(frame: FrameType) -> dict[Path, Any]:
    code = frame.f_code
    if owner_of(code.co_filename) is not USER:
        return {}
    file = path_of(frame.f_globals.get("__file__") or "<main>" if code.co_name == "<module>" else code.co_filename)
    return {(f"{file}:{code.co_name}", name): value for name, value in variables_of(frame).items()}
