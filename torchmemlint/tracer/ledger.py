"""The blocks of memory that are alive on one device, and those that were alive at its peak."""

from __future__ import annotations

from .places import Stack

PARAMETERS, GRADIENTS, OPTIMIZER = "parameters", "gradients", "optimizer"
MODEL_STATE = (PARAMETERS, GRADIENTS, OPTIMIZER)


class Block:
    """One storage. Times are `time.time_ns()`, the clock that the CUDA allocator's history uses."""

    __slots__ = (
        "born",
        "carried_at",
        "device",
        "died",
        "owner_born",
        "reached",
        "role",
        "saved",
        "searched",
        "size",
        "slack",
        "stack",
    )

    def __init__(self, device: str, size: int, born: int, stack: Stack) -> None:
        self.device = device
        self.size = size
        self.slack = 0
        """Scratch space that a CPU kernel left behind a scalar result. The same code on a GPU has none."""
        self.born = born
        self.stack = stack
        self.died: int | None = None
        self.role: str | None = None
        self.owner_born = born
        """For a gradient or optimizer state, when its parameter was made."""
        self.saved = False
        """Seen to be held by a graph alone."""
        self.reached: bool | None = None
        """Whether a walk found it; None if it lived between two walks."""
        self.searched = False
        """No Python object at all was found to hold it, as with a library's workspace."""
        self.carried_at: int | None = None
        """When it first outlived the step that made it."""


class Ledger:
    def __init__(self, device: str) -> None:
        self.device = device
        self.live: dict[int, Block] = {}
        self.total = 0
        self.peak = 0
        self.peak_time = 0
        self._freed_since_peak: list[Block] = []

    def add(self, key: int, size: int, time: int, stack: Stack) -> Block:
        self.remove(key, time)
        block = self.live[key] = Block(self.device, 0, time, stack)
        self.resize(block, size, time)
        return block

    def resize(self, block: Block, size: int, time: int) -> None:
        self.total += size - block.size
        block.size = size
        if self.total > self.peak:
            self.restart_peak(time)

    def remove(self, key: int, time: int) -> None:
        block = self.live.pop(key, None)
        if block is not None:
            block.died = time
            self.total -= block.size
            if block.born <= self.peak_time:
                self._freed_since_peak.append(block)

    def restart_peak(self, time: int) -> None:
        self.peak, self.peak_time, self._freed_since_peak = self.total, time, []

    def blocks_at_peak(self) -> list[Block]:
        return [block for block in list(self.live.values()) if block.born <= self.peak_time] + self._freed_since_peak
