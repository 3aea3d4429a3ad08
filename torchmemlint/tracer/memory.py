"""Host and CUDA memory behind one face."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

import torch

from .cuda import CudaMemory
from .host import HostMemory
from .ledger import Block, Ledger
from .peak import Phases
from .places import Stack
from .tensors import storages_of

_DRIVERS = ("/dev/nvidiactl", "/dev/nvmap", "/dev/dxg", "/dev/kfd")
"""NVIDIA's, Jetson's, that of WSL, and AMD's."""


class Memory:
    def __init__(self, phases: Phases, keep_history: bool, on_out_of_memory: Callable[[int, int, int], None]) -> None:
        self.hooks_used = False
        """Whether the program has packed saved tensors, as checkpointing and offloading do."""
        self.host = HostMemory()
        self.cuda = CudaMemory(phases, keep_history, on_out_of_memory, lambda: self.host.elsewhere.add("cuda"))

    def start(self) -> None:
        is_built = torch.backends.cuda.is_built()  # type: ignore[no-untyped-call]
        if is_built:
            self.cuda.start_with_cuda()
        if not is_built or not _may_have_a_gpu():
            self.host.follow()

    def choose_method(self) -> None:
        """A job on the GPU is spared the cost of following every operation on the host."""
        if self.cuda.recording and (self.on_cuda or _cuda_in_use()):
            self.host.unfollow()
        else:
            self.host.follow()

    def stop(self) -> None:
        self.host.unfollow()
        self.cuda.stop()

    def refresh(self) -> None:
        self.host.refresh()
        self.cuda.refresh()

    @property
    def on_cuda(self) -> bool:
        return bool(self.cuda.ledgers)

    @property
    def ledgers(self) -> list[Ledger]:
        return [self.host.ledger, *self.cuda.ledgers.values()]

    @property
    def main(self) -> Ledger:
        """The device that the job mostly uses."""
        return max(self.cuda.ledgers.values(), key=lambda ledger: ledger.peak, default=self.host.ledger)

    def allocated(self) -> int:
        """Bytes in use right now, without a refresh."""
        if self.cuda.recording and not self.host.following:
            return sum(torch.cuda.memory_allocated(index) for index in range(torch.cuda.device_count()))
        return self.host.ledger.total

    def highest(self) -> int:
        """The most that was in use at any time since the last sample, or on CUDA at any time."""
        if self.cuda.recording and not self.host.following:
            return sum(torch.cuda.max_memory_allocated(index) for index in range(torch.cuda.device_count()))
        return self.host.ledger.peak

    def block_of(self, storage: torch.UntypedStorage, stack: Stack = ()) -> Block | None:
        device = storage.device
        if self.host.covers(storage):
            return self.host.block_of(storage, stack)
        ledger = self.cuda.ledgers.get(device.index) if device.type == "cuda" else None
        return ledger.live.get(storage.data_ptr()) if ledger else None

    def blocks_of(self, tensor: torch.Tensor, stack: Stack = ()) -> list[Block]:
        blocks = (self.block_of(storage, stack) for storage in storages_of(tensor))
        return [block for block in blocks if block is not None]


def _may_have_a_gpu() -> bool:
    """Asking the driver would fix the visible devices, and keep CUDA from forked children."""
    has_driver = sys.platform != "linux" or any(map(os.path.exists, _DRIVERS))
    return has_driver and os.environ.get("CUDA_VISIBLE_DEVICES") != ""


def _cuda_in_use() -> bool:
    return any(torch.cuda.memory_reserved(index) for index in range(torch.cuda.device_count()))
