"""What was alive when an allocation failed."""

from __future__ import annotations

import re
import time
from types import FrameType, TracebackType
from typing import Any

import torch

from .census import Census
from .growth import largest_holders
from .ledger import Block
from .memory import Memory
from .peak import Phases, split
from .places import user_stack

_HOST_FAILURE = re.compile(r"DefaultCPUAllocator: .*?allocate (\d+) bytes")
_MAX_EXAMINED = 32


class Failures:
    def __init__(self, memory: Memory, phases: Phases) -> None:
        self.count = 0
        self.last: dict[str, Any] | None = None
        self._memory = memory
        self._phases = phases
        self._frozen: tuple[dict[str, Any], list[Block], int] | None = None

    def freeze(self, index: int, requested: int, driver_free: int) -> None:
        """Called by the CUDA allocator, on whichever thread failed, before anything has unwound."""
        self._memory.cuda.refresh()
        ledger = self._memory.cuda.ledger(index)
        allocator = {**self._memory.cuda.figures(ledger.device), "driver_free": driver_free}
        facts = {"device": ledger.device, "requested": requested, "allocator": allocator}
        self._frozen = (facts, list(ledger.live.values()), time.time_ns())

    def is_new(self, error: BaseException) -> bool:
        """True once for each failure of an allocator; never for an error that the program raised by hand."""
        if type(error) is torch.cuda.OutOfMemoryError:
            if self._frozen is None:
                return False
        elif type(error) is not RuntimeError or not self._freeze_host(error):
            return False
        self.count += 1
        if self.count > _MAX_EXAMINED and self.last is not None:
            self._frozen, self.last["recovered"] = None, False
        return self._frozen is not None

    def _freeze_host(self, error: BaseException) -> bool:
        found = _HOST_FAILURE.search(error.args[0]) if error.args and type(error.args[0]) is str else None
        if found is None or error.__dict__.get("_torchmemlint_seen"):
            return False
        error.__dict__["_torchmemlint_seen"] = True  # It is seen again in every frame that it unwinds.
        facts = {"device": "cpu", "requested": int(found[1]), "allocator": None}
        self._frozen = (facts, list(self._memory.host.ledger.live.values()), time.time_ns())
        return True

    def examine(self, error: BaseException, census: Census, innermost: FrameType, steps: int) -> None:
        if self._frozen is None:
            return
        (facts, blocks, moment), self._frozen = self._frozen, None
        self.last = {
            **facts,
            "stack": user_stack(innermost),
            "optimizer_steps": steps,
            "in_handler": is_out_of_memory(error.__context__),
            "recovered": False,
            "split": split(blocks, moment, self._phases, mid_step=True),
            "held": largest_holders(census),
        }

    def note_progress(self) -> None:
        if self.last is not None:
            self.last["recovered"] = True


def is_out_of_memory(error: BaseException | None) -> bool:
    for _ in range(16):
        if error is None:
            break
        if type(error) is torch.cuda.OutOfMemoryError or error.__dict__.get("_torchmemlint_seen"):
            return True
        error = error.__cause__ or error.__context__
    return False


def frames_in(traceback: TracebackType | None) -> list[FrameType]:
    frames = []
    while traceback is not None:
        frames.append(traceback.tb_frame)
        traceback = traceback.tb_next
    return frames
