"""Splits the memory that was alive at one moment by what it is for."""

from __future__ import annotations

import bisect
import collections
import threading
import time
from collections.abc import Set
from typing import Any

from .ledger import GRADIENTS, OPTIMIZER, Block
from .places import Stack

FORWARD, BACKWARD, OPTIMIZER_STEP = "forward", "backward", "optimizer"
PARTS = ("parameters", "gradients", "optimizer", "activations", "retained", "temporaries", "workspace", "other")
_NONE: Set[str] = frozenset()
_OPEN = 1 << 62
_INTERVALS_KEPT = 8192
_LINES_KEPT = 12


class Phases:
    """When the recent forward passes, backward passes and optimizer steps ran."""

    def __init__(self) -> None:
        self._starts: dict[str, list[int]] = {FORWARD: [], BACKWARD: [], OPTIMIZER_STEP: []}
        self._ends: dict[str, list[int]] = {phase: [] for phase in self._starts}
        self._stacks: dict[int, Stack] = {}
        self._by_thread: dict[int, set[str]] = {}

    @property
    def running(self) -> Set[str]:
        """The phases that this thread is in."""
        return self._by_thread.get(threading.get_ident(), _NONE)

    def _runs_anywhere(self, phase: str) -> bool:
        return any(phase in phases for phases in list(self._by_thread.values()))

    def stack_at(self, moment: int) -> Stack:
        """The line that began the phase, for a block with no stack of its own, as on autograd's device threads."""
        phase = self.at(moment)
        interval = self.around(phase, moment) if phase else None
        return self._stacks.get(interval[0], ()) if interval else ()

    def begin(self, phase: str, stack: Stack = ()) -> None:
        """Where threads overlap, one interval covers them all."""
        overlaps = self._runs_anywhere(phase)
        self._by_thread.setdefault(threading.get_ident(), set()).add(phase)
        if phase != OPTIMIZER_STEP and OPTIMIZER_STEP in self.running:
            # The optimizer has called a closure, as under Lightning, and its own work begins after the backward pass.
            self._ends[OPTIMIZER_STEP][-1] = min(self._ends[OPTIMIZER_STEP][-1], time.time_ns())
        if not overlaps:
            self._open(phase, stack)

    def _open(self, phase: str, stack: Stack = ()) -> None:
        starts, ends = self._starts[phase], self._ends[phase]
        if len(starts) > _INTERVALS_KEPT:
            del starts[: _INTERVALS_KEPT // 2], ends[: _INTERVALS_KEPT // 2]
        starts.append(time.time_ns())
        ends.append(_OPEN)
        if stack:
            self._stacks[starts[-1]] = stack
            if len(self._stacks) > _INTERVALS_KEPT:
                del self._stacks[next(iter(self._stacks))]

    def end(self, phase: str) -> None:
        phases = self._by_thread.get(threading.get_ident(), set())
        phases.discard(phase)
        if not phases:
            self._by_thread.pop(threading.get_ident(), None)
        if self._ends[phase] and not self._runs_anywhere(phase):
            self._ends[phase][-1] = time.time_ns()
        if phase == BACKWARD and OPTIMIZER_STEP in phases:
            self._open(OPTIMIZER_STEP, self._stacks.get(self._starts[OPTIMIZER_STEP][-1], ()))

    def around(self, phase: str, moment: int | None) -> tuple[int, int] | None:
        index = -1 if moment is None else bisect.bisect_right(self._starts[phase], moment) - 1
        if moment is None or index < 0 or self._ends[phase][index] < moment:
            return None
        return self._starts[phase][index], self._ends[phase][index]

    def next_start(self, phase: str, moment: int) -> int | None:
        index = bisect.bisect_right(self._starts[phase], moment)
        return self._starts[phase][index] if index < len(self._starts[phase]) else None

    def at(self, moment: int) -> str | None:
        return next((phase for phase in (BACKWARD, FORWARD, OPTIMIZER_STEP) if self.around(phase, moment)), None)


def part_of(block: Block, moment: int, phases: Phases, mid_step: bool) -> str:
    if block.role is not None:
        return block.role
    made_by_step = phases.at(block.born) == OPTIMIZER_STEP and phases.around(OPTIMIZER_STEP, block.born)
    if made_by_step and block.reached is None and (block.died or 0) > made_by_step[1]:
        return OPTIMIZER  # Of a trial that began and ended between two walks.
    made_by_backward = phases.around(BACKWARD, block.born)
    freed_by_backward = phases.around(BACKWARD, block.died)
    if made_by_backward and not block.reached:
        if block.died is not None and block.died > made_by_backward[1]:
            return GRADIENTS
    elif freed_by_backward and not made_by_backward:
        return "activations"
    carried = block.carried_at is not None and block.carried_at < moment
    if block.reached is False and block.died is None and (carried or not mid_step):
        return "workspace"
    if carried:
        return "retained"
    made_by_forward = phases.around(FORWARD, block.born)
    if block.saved or (made_by_forward and (block.died or _OPEN) >= made_by_forward[1]):
        return "activations"
    return "other" if block.reached else "temporaries"


def split(blocks: list[Block], moment: int, phases: Phases, mid_step: bool = False) -> dict[str, Any]:
    """`mid_step` says that the last walk interrupted a step, so that what it could not reach may be in use."""
    parts = dict.fromkeys(PARTS, 0)
    lines: collections.Counter[tuple[str, Stack]] = collections.Counter()
    next_backward = phases.next_start(BACKWARD, moment)
    stale = 0
    for block in blocks:
        part = part_of(block, moment, phases, mid_step)
        parts[part] += block.size
        if block.stack:
            lines[part, block.stack[:1]] += block.size
        if part == GRADIENTS and next_backward and (block.died or _OPEN) < next_backward:
            forward = phases.next_start(FORWARD, block.born)
            stale += block.size if forward is not None and forward < moment else 0
    return {
        "bytes": sum(parts.values()),
        "phase": phases.at(moment),
        "parts": parts,
        "stale_gradients": stale,
        "lines": [{"part": p, "place": stack[0], "bytes": size} for (p, stack), size in lines.most_common(_LINES_KEPT)],
    }
