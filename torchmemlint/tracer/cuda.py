"""Follows CUDA memory by replaying the caching allocator's own history."""

from __future__ import annotations

import collections
import inspect
import pickle
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .ledger import Ledger
from .peak import Phases
from .places import USER, Stack, owner_of, path_of

_HISTORY_ENTRIES = 200_000
_ROUNDING = 512
_LARGE = 1 << 20
_SIZES_KEPT = 256
_LINES_KEPT = 5


def _stack(frames: list[dict[str, Any]]) -> Stack:
    return tuple((path_of(f["filename"]), f["line"]) for f in frames if owner_of(f["filename"]) is USER)[:8]


class CudaMemory:
    def __init__(
        self,
        phases: Phases,
        keep_history: bool,
        on_out_of_memory: Callable[[int, int, int], None],
        on_start: Callable[[], None],
    ) -> None:
        self._on_start = on_start
        self.ledgers: dict[int, Ledger] = {}
        self.recording = False
        self._phases = phases
        self._wanted = True
        self._spares_stacks = False
        self._on_out_of_memory = on_out_of_memory
        self._segments: list[dict[str, Any]] = []
        self._replayed_until = 0
        self._history: dict[int, collections.deque[Any]] | None = {} if keep_history else None
        self._sizes: dict[Stack, set[int]] = {}
        self._novelty: collections.Counter[Stack] = collections.Counter()
        self._clears = "clear_history" in inspect.signature(torch.cuda.memory._record_memory_history).parameters

    def start_with_cuda(self) -> None:
        """Starting CUDA here would fix the devices and settings before the program has chosen them."""
        torch.cuda._lazy_call(self._start)  # type: ignore[no-untyped-call]

    def _start(self) -> None:
        if not self._wanted or torch.cuda.get_allocator_backend() != "native":
            return
        self._record()
        self.recording = True
        self._on_start()
        torch._C._cuda_attach_out_of_memory_observer(self._observe_failure)  # type: ignore[attr-defined]

    def _observe_failure(self, device: int, requested: int, limit: int, free: int) -> None:
        if self.recording:
            self._on_out_of_memory(device, requested, free)

    def _record(self, stacks: bool = True, clear: bool = True) -> None:
        options: dict[str, Any] = {"clear_history": clear} if self._clears else {}
        torch.cuda.memory._record_memory_history(
            "all", context="alloc" if stacks else None, stacks="python", max_entries=_HISTORY_ENTRIES, **options
        )
        self._spares_stacks = not stacks

    def spare_stacks(self) -> None:
        """While only a library's code runs, every block has the stack that its phase began with."""
        if self.recording and self._clears and self._history is None:
            self._record(stacks=False, clear=False)

    def resume_stacks(self) -> None:
        if self._spares_stacks and self.recording:
            self._record(clear=False)

    def stop(self) -> None:
        self._wanted = False
        if self.recording:
            self.recording = False
            torch.cuda.memory._record_memory_history(None)

    def ledger(self, index: int) -> Ledger:
        if index not in self.ledgers:
            self.ledgers[index] = Ledger(f"cuda:{index}")
        return self.ledgers[index]

    def refresh(self) -> None:
        if not self.recording:
            return
        snapshot = torch.cuda.memory._snapshot()
        self._record()
        now = time.time_ns()
        self._segments = snapshot["segments"]
        live = _live_blocks(self._segments)
        for index, events in enumerate(snapshot["device_traces"]):
            if events or index in live or index in self.ledgers:
                ledger, blocks = self.ledger(index), live.get(index, {})
                if not self._clears:
                    events = [event for event in events if event.get("time_us", 0) * 1000 > self._replayed_until]
                self._catch_up(ledger, events, blocks)
                self._replay(ledger, events, now)
                for address in blocks.keys() & ledger.live.keys():
                    ledger.resize(ledger.live[address], blocks[address]["size"], now)
                if self._history is not None:
                    self._history.setdefault(index, collections.deque(maxlen=_HISTORY_ENTRIES)).extend(events)
        self._replayed_until = now

    def _catch_up(self, ledger: Ledger, events: list[dict[str, Any]], live: dict[int, dict[str, Any]]) -> None:
        """Brings the ledger to where the events begin, which is later than it stands if the history overflowed."""
        before = dict(live)
        for event in reversed(events):
            if event["action"] == "alloc":
                before.pop(event["addr"], None)
            elif event["action"] == "free_requested":
                before[event["addr"]] = event
        for address in ledger.live.keys() - before.keys():
            ledger.remove(address, self._replayed_until)
        for address in before.keys() - ledger.live.keys():
            block = before[address]
            ledger.add(address, block["size"], self._replayed_until, _stack(block.get("frames", [])))

    def _replay(self, ledger: Ledger, events: list[dict[str, Any]], now: int) -> None:
        novel = set()
        for event in events:
            action = event["action"]
            when = min(event.get("time_us", now) * 1000, now)
            if action == "alloc":
                size = -(-event["size"] // _ROUNDING) * _ROUNDING
                stack = _stack(event.get("frames", [])) or self._phases.stack_at(when)
                ledger.add(event["addr"], size, when, stack)
                if size >= _LARGE and stack:
                    sizes = self._sizes.setdefault(stack, set())
                    if size not in sizes and len(sizes) < _SIZES_KEPT:
                        sizes.add(size)
                        novel.add(stack)
            elif action == "free_requested":
                ledger.remove(event["addr"], when)
        self._novelty.update(novel)

    def figures(self, device: str) -> dict[str, Any]:
        """The allocator's view of one device at the last refresh."""
        index = torch.device(device).index
        segments = [segment for segment in self._segments if segment["device"] == index]
        gaps = [block["size"] for s in segments for block in s["blocks"] if block["state"] == "inactive"]
        releasable = sum(s["total_size"] for s in segments if not s["active_size"])
        statistics = torch.cuda.memory_stats(index)
        capacity = torch.cuda.get_device_properties(index).total_memory
        fraction = getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)(index)
        return {
            "name": torch.cuda.get_device_name(index),
            "capacity": capacity,
            "limit": int(capacity * fraction),
            "driver_free": torch.cuda.mem_get_info(index)[0],
            "allocated": sum(s["allocated_size"] for s in segments),
            "reserved": sum(s["total_size"] for s in segments),
            "max_allocated": statistics.get("allocated_bytes.all.peak", 0),
            "max_reserved": statistics.get("reserved_bytes.all.peak", 0),
            "retries": statistics.get("num_alloc_retries", 0),
            "releasable": releasable,
            "stranded": sum(gaps) - releasable,
            "largest_free": max(gaps, default=0),
            "expandable": any(s.get("is_expandable") for s in segments),
            "pins": _pins(segments, self.ledger(index)),
            "varying": [
                {"stack": stack, "sizes": len(sizes), "smallest": min(sizes), "largest": max(sizes)}
                for stack, sizes in sorted(self._sizes.items(), key=lambda item: -max(item[1], default=0))
                if self._novelty[stack] >= 3
            ][:_LINES_KEPT],
        }

    def save_snapshot(self, path: str) -> None:
        """Writes the pickle that PyTorch's memory viewer reads. Nothing in torchmemlint loads it."""
        history = self._history or {}
        traces = [list(history.get(index, ())) for index in range(max(history, default=0) + 1)]
        with open(path, "wb") as file:
            pickle.dump({"segments": self._segments, "device_traces": traces}, file)


def _blocks_in(segment: dict[str, Any]) -> Iterator[tuple[int, dict[str, Any]]]:
    address = segment["address"]
    for block in segment["blocks"]:
        yield address, block
        address += block["size"]


def _live_blocks(segments: list[dict[str, Any]]) -> dict[int, dict[int, dict[str, Any]]]:
    """By device and address. These have the true sizes; the history has those that were asked for."""
    live: dict[int, dict[int, dict[str, Any]]] = {}
    for segment in segments:
        for address, block in _blocks_in(segment):
            if block["state"] == "active_allocated":
                live.setdefault(segment["device"], {})[address] = block
    return live


def _pins(segments: list[dict[str, Any]], ledger: Ledger) -> list[dict[str, Any]]:
    """The lines whose live blocks stop partly free segments from going back to the driver."""
    lines: dict[Stack, dict[str, Any]] = {}
    for segment in segments:
        free = segment["total_size"] - segment["active_size"]
        live = [(address, block) for address, block in _blocks_in(segment) if block["state"] != "inactive"]
        for address, block in live if free else ():
            stack = ledger.live[address].stack if address in ledger.live else ()
            line = lines.setdefault(stack, {"stack": stack, "tensors": 0, "bytes": 0, "pinned": 0})
            line["tensors"] += 1
            line["bytes"] += block["size"]
            line["pinned"] += free // len(live)
    return sorted(lines.values(), key=lambda line: -line["pinned"])[:_LINES_KEPT]
