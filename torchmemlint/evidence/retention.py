"""The growth that one process showed: one `Retention` for each line that stores something that stays."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from dataclasses import dataclass, field

from torchmemlint.evidence.series import Window, is_judged
from torchmemlint.evidence.source import Source
from torchmemlint.evidence.units import HOST_BYTES_PER_NODE, KIB, MIB
from torchmemlint.model.capture import Growth, Loop, Place, Process, Stack
from torchmemlint.model.findings import Level

WORTH_A_NOTE = KIB
WHOLE_TENSORS = 32 * KIB
_ACTIVATIONS = 4 * KIB
_LARGE_BUFFER = 256 * MIB
_VIEW_RATIO = 4
_MOVES_TO_HOST = re.compile(r"\.cpu\(\)|\.numpy\(|\.to\(\s*(device\s*=\s*)?['\"]cpu['\"]")


@dataclass
class Retention:
    record: Process
    loop: Loop
    holder: str
    device: str
    stores: list[Stack]
    """The stacks under which the holder changed."""
    sites: list[Stack]
    """The stacks that made the memory, the largest first."""
    rates: dict[str, float]
    """Per iteration, for each series of the capture."""
    held: int
    stride: float = 1
    """Iterations for each step; with gradient accumulation a store may be filled in only one of them."""
    final_size: int | None = None
    """For a bounded buffer, the bytes that it will hold when it is full."""
    capacity: int | None = None
    is_orphan: bool = False
    is_garbage: bool = False
    doubt: str = ""
    """Why the growth may be intended."""
    on_host: bool = False
    limit: int | None = None
    """The bytes that were still to be had on the device."""
    claimed: bool = field(default=False, compare=False)

    @property
    def bytes(self) -> int:
        return round(self.rates["bytes"])

    @property
    def host_bytes(self) -> int:
        rates = self.rates
        return round(rates["host_bytes"] + rates["slack_bytes"] + max(rates["nodes"], 0) * HOST_BYTES_PER_NODE)

    @property
    def has_graph(self) -> bool:
        return self.rates["nodes"] > 0

    @property
    def is_view(self) -> bool:
        return not self.has_graph and 0 < self.rates["visible_bytes"] * _VIEW_RATIO <= self.rates["bytes"]

    @property
    def place(self) -> Place | None:
        for stack in (*self.stores, *self.sites, self.loop.stack):
            if stack:
                return stack[0]
        return None

    def repeats(self, place: Place) -> bool:
        """Whether the line runs within the loop's steps."""
        return place[1] in self.loop.repeated.get(place[0], ())

    @property
    def level(self) -> Level | None:
        """None for growth too small to mention, such as a list of detached losses."""
        tensors = (self.bytes + self.rates["host_bytes"]) * self.stride
        if not self.has_graph and not self.rates["hooks"] and tensors < WORTH_A_NOTE:
            return None
        if self.final_size is not None:
            overflows = self.limit is not None and not self.on_host and self.final_size - self.held > self.limit
            wasteful = (self.has_graph or self.is_view) and self.final_size >= _LARGE_BUFFER
            return "error" if wasteful else "warning" if overflows else "note"
        if self.doubt:
            return "note"
        if self.is_garbage:
            return "warning" if tensors >= _ACTIVATIONS else "note"
        if self.on_host and not self.has_graph:
            return "warning" if tensors >= WHOLE_TENSORS and self.loop.kind != "forward" else "note"
        if tensors >= (_ACTIVATIONS if self.has_graph or self.is_view else WHOLE_TENSORS):
            return "error"
        return "warning" if self.has_graph or self.rates["hooks"] else "note"


def retentions_of(record: Process, source: Source, host_available: int | None) -> list[Retention]:
    found: dict[object, Retention] = {}
    loops = [loop for loop in record.loops if is_judged(loop) and not _is_part_of_a_step(loop, record)]
    # Inner loops first: growth is given per iteration of the loop that drives it.
    for loop in sorted(loops, key=lambda loop: (-_depth(loop, record), -len(loop.samples))):
        window = Window(loop, record.warmup)
        growing = [point for point in loop.growth if _grows(point, window)]
        garbage = [point for point in growing if record.collected.get(point.holder)]
        for points in (*_by_store([point for point in growing if point not in garbage]), *([p] for p in garbage)):
            retention = _retention(record, loop, window, points, source)
            retention.limit = _memory_left(record, host_available)
            key = retention.stores[0] if retention.stores else (retention.holder, retention.place)
            inner = found.get(key)
            if inner is None or (inner.doubt and not retention.doubt and inner.loop.line != loop.line):
                found[key] = retention
    return sorted(found.values(), key=lambda retention: -retention.bytes - retention.host_bytes)


def _depth(loop: Loop, record: Process) -> int:
    parents = {other.number: other.parent for other in record.loops}
    depth, number = 0, loop.parent
    while number is not None and depth < len(parents):
        depth, number = depth + 1, parents.get(number)
    return depth


def _is_part_of_a_step(loop: Loop, record: Process) -> bool:
    """The time steps of one sequence, or the micro-batches of one update. The loop around it is judged instead."""
    runs = [run for run in record.loops if (run.path, run.line, run.stack) == (loop.path, loop.line, loop.stack)]
    if loop.kind == "forward":
        return any(run.backpropagated_later for run in runs)
    return bool(loop.kind == "backward" and any(run.feeds_training or run.backpropagated_later for run in runs))


def _counts(point: Growth) -> list[list[int]]:
    return [point.series.tensors, point.series.nodes, point.series.hooks]


def _grows(point: Growth, window: Window) -> bool:
    series = point.series
    if point.orphan and point.holder != "<no Python object>":
        return window.rate_between_falls(series.bytes) > 0 and _rises(series.tensors) >= 2
    if window.grows(series.hooks) or (point.keeps_oldest and any(map(window.grows, _counts(point)))):
        return True
    return bool(point.feeds_itself) and (window.grows(series.bytes) or window.grows(series.host_bytes))


def _rises(values: list[int]) -> int:
    return sum(after > before for before, after in itertools.pairwise(values))


def _by_store(points: list[Growth]) -> list[list[Growth]]:
    groups: dict[object, list[Growth]] = defaultdict(list)
    unseen = [p for p in points if p.orphan and p.holder.startswith("<") and not p.series.nodes[-1]]
    for point in points:
        if point not in unseen:
            groups[point.stores[0] if point.stores else point.holder].append(point)
    # Some nodes, such as that of an in-place write to a view, do not show what they saved.
    with_graph = next((group for group in groups.values() if any(p.series.nodes[-1] for p in group)), None)
    if with_graph is None:
        return [*groups.values(), *([point] for point in unseen)]
    with_graph += unseen
    return list(groups.values())


def _common_holder(points: list[Growth]) -> str:
    labels = [point.labels for point in points if point.orphan == points[0].orphan]
    shared = [column[0] for column in itertools.takewhile(lambda c: len(set(c)) == 1, zip(*labels, strict=False))]
    return "".join(shared or labels[0])


def _retention(record: Process, loop: Loop, window: Window, points: list[Growth], source: Source) -> Retention:
    first = points[0]
    is_garbage = bool(first.orphan and record.collected.get(first.holder))
    rate = window.rate_between_falls if first.orphan else window.rate
    sites = sorted((site for point in points for site in point.sites), key=lambda site: -site.bytes)
    retention = Retention(
        record=record,
        loop=loop,
        holder=_common_holder(points),
        device=first.device or record.device,
        stores=list(dict.fromkeys(stack for point in points for stack in point.stores)),
        sites=[site.stack for site in sites],
        rates={
            name: max(sum(rate(getattr(p.series, name)) for p in points), 0) for name in first.series.__struct_fields__
        },
        held=sum(point.series.bytes[-1] + point.series.host_bytes[-1] for point in points),
        stride=window.stride,
        is_orphan=first.orphan,
        is_garbage=is_garbage,
    )
    if first.orphan and loop.comprehension and not is_garbage and first.holder.startswith("<"):
        retention.holder, retention.is_orphan = "<the comprehension's result>", False
        retention.stores = [loop.stack]
    lines = [stack[0] for stack in (*retention.stores, *retention.sites[:1])]
    moved = retention.device == "cpu" and any(_MOVES_TO_HOST.search(source.text(place)) for place in lines)
    retention.on_host = retention.rates["host_bytes"] > retention.bytes or (moved and not retention.is_view)
    if all(point.capacity for point in points):
        retention.capacity = first.capacity
        retention.final_size = round(sum(_final_size(point, window) for point in points))
    retention.doubt = _doubt(retention, window, points)
    return retention


def _final_size(point: Growth, window: Window) -> float:
    series = point.series
    per_step = window.rate(series.bytes) + window.rate(series.host_bytes)
    per_step += window.rate(series.nodes) * HOST_BYTES_PER_NODE if per_step < WORTH_A_NOTE else 0
    entries = window.rate([length or 0 for length in point.lengths])
    return float(per_step / (entries or 1) * (point.capacity or 0))


def _doubt(retention: Retention, window: Window, points: list[Growth]) -> str:
    loop, first = retention.loop, points[0]
    measures = [*_counts(first), first.series.bytes, first.series.host_bytes]
    if not first.orphan and not any(window.grows(values) and window.is_steady(values) for values in measures):
        return "it rose only twice, so trace more steps to be sure"
    if retention.has_graph:
        may_yet_train = retention.record.may_train and loop.in_training_mode and not loop.finished
        if loop.kind == "forward" and may_yet_train:
            return "the trace ended before a backward pass that may yet use these graphs"
        return ""
    shapes = [shape for shape in first.shapes if shape]
    if loop.kind == "forward" and len(shapes) > 1 and shapes[0][0] == shapes[-1][0] and shapes[0] != shapes[-1]:
        return "it grows along a sequence, as a cache does during generation"
    if loop.feeds_training and loop.kind == "forward" and not retention.is_view and not retention.is_orphan:
        return "training follows this loop, so it may be gathering its data"
    return ""


def _memory_left(record: Process, host_available: int | None) -> int | None:
    allocator = record.allocator
    if allocator is None:
        return host_available
    return max(allocator.usable - allocator.max_allocated, 0)
