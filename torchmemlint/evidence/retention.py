"""The growth that one process showed: one `Retention` for each line that stores something that stays."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from torchmemlint.evidence.series import Window, is_judged, stretches_of
from torchmemlint.evidence.source import Source
from torchmemlint.evidence.units import HOST_BYTES_PER_NODE, KIB, MIB, size
from torchmemlint.model.capture import Growth, HostHolder, Loop, Place, Process, Series, Stack
from torchmemlint.model.findings import Level

WORTH_A_NOTE = KIB
WHOLE_TENSORS = 32 * KIB
_ACTIVATIONS = 4 * KIB
_LARGE_BUFFER = 256 * MIB
_HARMLESS_IN_A_PASS = 64 * MIB
_HARMLESS_IN_ALL = 16 * MIB
_HARMLESS_NOW_AND_THEN = 256 * KIB
_VIEW_RATIO = 4
FIGURES, PROFILER = "pyplot's open figures", "the profiler"
NOT_RESULTS = (FIGURES, PROFILER, "<a library's own memory>")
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
    workers: int = 0
    """For growth in a loader's workers, how many there are."""
    period: int | None = None
    """It was measured with a test forced that is true only every so many steps."""
    is_emptied: bool = False
    is_tied_by_a_hook: bool = False
    """No variable leads to it, the collector does not free it, and each step puts a hook on a graph."""
    is_copied: bool = False
    """Forked workers copy it, page by page, by reading it."""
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
    def is_outside_tensors(self) -> bool:
        return self.rates["heap_bytes"] * 2 > self.bytes + self.rates["host_bytes"] and not self.has_graph

    @property
    def keeps_models(self) -> bool:
        return any(
            self.holder.startswith(h.holder) and h.model_bytes * 2 > max(h.bytes, self.held) for h in self.loop.held
        )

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
            holds_graphs = self.is_emptied and self.has_graph and tensors >= _ACTIVATIONS
            return "error" if wasteful else "warning" if overflows or holds_graphs else "note"
        if self.doubt:
            return "note"
        if self.is_garbage:
            return "warning" if tensors >= _ACTIVATIONS else "note"
        if self.on_host and not self.has_graph:
            # An evaluation may well gather its results on the host. A service has no end at which to use them.
            is_gathering = self.loop.kind == "forward" and not self.loop.endless and self.holder not in NOT_RESULTS
            return "warning" if (tensors >= WHOLE_TENSORS and not is_gathering) or self.holder == PROFILER else "note"
        if tensors >= (_ACTIVATIONS if self.has_graph or self.is_view else WHOLE_TENSORS):
            return "error"
        return "warning" if self.has_graph or self.rates["hooks"] else "note"


def retentions_of(record: Process, source: Source, host_available: int | None) -> list[Retention]:
    found: dict[object, Retention] = {}
    loops = [loop for loop in record.loops if is_judged(loop) and not _is_part_of_a_step(loop, record)]
    # Inner loops first: growth is given per iteration of the loop that drives it.
    loops.sort(key=lambda loop: (-_depth(loop, record), -len(loop.samples)))
    in_workers = (retention for worker in record.workers for retention in _in_worker(worker, record, source))
    for retention in (*(retention for loop in loops for retention in _in_loop(loop, record, source)), *in_workers):
        retention.limit = _memory_left(record, host_available)
        key = retention.stores[0] if retention.stores else (retention.holder, retention.place)
        inner = found.get(key)
        if inner is None or (inner.doubt and not retention.doubt and inner.loop.line != retention.loop.line):
            found[key] = retention
    return sorted(found.values(), key=lambda retention: -retention.bytes - retention.host_bytes)


def _in_stretch(loop: Loop, record: Process, source: Source) -> Iterator[tuple[Retention, list[Growth]]]:
    window = Window(loop, record.warmup)
    growing = [point for point in loop.growth if _grows(point, window, bool(record.collected.get(point.holder)))]
    garbage = [point for point in growing if record.collected.get(point.holder)]
    lost = [p for p in growing if p.orphan and p not in garbage and (p.holder[0] == "<" or p.holder[0].isupper())]
    hook = _hook_in(loop, source) if any(point.series.nodes[-1] for point in lost) else None
    if hook is not None:
        lost.sort(key=lambda point: point.holder[0] == "<")
        tied = _retention(record, loop, window, lost, source)
        tied.stores, tied.is_tied_by_a_hook = [(hook,)], True
        yield tied, lost
    rest = [point for point in growing if point not in garbage and (hook is None or point not in lost)]
    for points in (*_by_store(rest), *([point] for point in garbage)):
        yield _retention(record, loop, window, points, source), points


def _hook_in(loop: Loop, source: Source) -> Place | None:
    places = ((path, line) for path, lines in loop.repeated.items() for line in lines)
    return next((place for place in places if source.words(place) & {"register_hook", "register_prehook"}), None)


def _in_loop(loop: Loop, record: Process, source: Source) -> Iterator[Retention]:
    later = stretches_of(loop)[1:]
    for retention, points in _in_stretch(loop, record, source):
        holders = {point.holder for point in points}
        calm = next((s for s in later if holders.isdisjoint(point.holder for point in s.growth)), None)
        if calm is not None and retention.final_size is None and not retention.is_orphan:
            steps = max((test.period or 0 for test in calm.forced), default=0) or calm.samples[0].iteration
            retention.is_emptied, retention.capacity = True, steps
            retention.final_size = (retention.bytes + retention.host_bytes) * steps
        yield _at_its_true_rate(retention, inside_only=True)
    for stretch in later:
        for retention, _ in _in_stretch(stretch, record, source):
            gain = (retention.bytes + retention.rates["host_bytes"]) * retention.stride
            if gain < _HARMLESS_NOW_AND_THEN and not retention.has_graph and retention.holder not in NOT_RESULTS:
                retention.doubt = retention.doubt or "it gains only that much, and only now and then"
            yield _at_its_true_rate(retention, inside_only=False)
        if stretch.native is not None and stretch.native.bytes > 0:
            yield _on_the_host(stretch.native, stretch.native.bytes, stretch, record)


def _at_its_true_rate(retention: Retention, inside_only: bool) -> Retention:
    """A store that is filled every 50th step was measured with that test forced in every step."""
    lines = [place for stack in retention.stores for place in stack]
    forced = retention.loop.forced
    around = [t for t in forced if any(path == t.place[0] and t.place[1] <= line <= t.end for path, line in lines)]
    period = max((test.period or 1 for test in around or ([] if inside_only else forced)), default=1)
    if period > 1:
        retention.rates = {name: rate / period for name, rate in retention.rates.items()}
        retention.stride *= period
        retention.period = period
    return retention


def _on_the_host(found: HostHolder, rate: float, loop: Loop, record: Process) -> Retention:
    rates = {**dict.fromkeys(Series.__struct_fields__, 0.0), "host_bytes": rate, "heap_bytes": rate}
    held = round(rate * loop.iterations)
    return Retention(record, loop, found.holder, "cpu", [found.stack], [], rates, held, on_host=True)


def _in_worker(worker: Process, record: Process, source: Source) -> Iterator[Retention]:
    """Each step takes one batch from one worker, so a worker's gain for a batch is that of them all for a step."""
    loop = next(filter(is_judged, worker.loops), None)
    if loop is None or worker.worker is None:
        return
    resident = [sample.resident for sample in loop.samples]
    gain = None if None in resident else Window(loop, worker.warmup).rate(resident)
    found = [retention for retention, _ in _in_stretch(loop, worker, source) if not retention.is_orphan]
    for retention in found:
        rates = retention.rates
        rates["host_bytes"], rates["bytes"], rates["visible_bytes"] = rates["host_bytes"] + rates["bytes"], 0, 0
    found = [retention for retention in found if gain is None or gain * 4 >= retention.host_bytes]
    copied = worker.worker.inherited
    if copied and gain and gain >= WORTH_A_NOTE and copied.bytes * worker.worker.count >= _HARMLESS_IN_A_PASS:
        found.append(_on_the_host(copied, gain, loop, record))
        found[-1].stride, found[-1].held = WHOLE_TENSORS, copied.bytes  # However slowly, all of it gets copied.
        found[-1].is_copied = True
    for retention in found:
        retention.record, retention.workers, retention.on_host = record, worker.worker.count, True
        retention.final_size = retention.final_size and retention.final_size * worker.worker.count
        yield retention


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


def _grows(point: Growth, window: Window, is_garbage: bool) -> bool:
    series = point.series
    if is_garbage:
        return window.rate_between_falls(series.bytes) > 0 and _rises(series.tensors) >= 2
    if (
        window.grows(series.heap_bytes)
        and series.heap_bytes[-1] >= WHOLE_TENSORS
        and _host_agrees(series.heap_bytes, window)
    ):
        return True
    if point.orphan and max(map(_rises, _counts(point))) < len(window.samples) * 2 // 3:
        return False  # Other threads hold their arguments where no walk can see them.
    if window.grows(series.hooks) or (point.keeps_oldest and any(map(window.grows, _counts(point)))):
        return True
    return bool(point.feeds_itself) and (window.grows(series.bytes) or window.grows(series.host_bytes))


def _host_agrees(gained: list[int], window: Window) -> bool:
    """A container that gains references to objects which were there already costs next to nothing."""
    heap = [sample.heap for sample in window.samples]
    return None in heap or window.rate(heap) * 4 >= window.rate(gained)


def _rises(values: list[int]) -> int:
    return sum(after > before for before, after in itertools.pairwise(values))


def _by_store(points: list[Growth]) -> list[list[Growth]]:
    groups: dict[object, list[Growth]] = defaultdict(list)
    graph_stores = {stack[0] for p in points if p.series.nodes[-1] and not p.orphan for stack in p.stores}
    unseen = [
        point
        for point in points
        if point.orphan and point.holder.startswith("<")
        if not point.series.nodes[-1] or any(graph_stores.intersection(site.stack) for site in point.sites)
    ]
    for point in points:
        if point not in unseen:
            groups[point.stores[0] if point.stores else point.holder].append(point)
    # Some nodes do not show what they saved: that of an in-place write to a view, and in an old torch, a checkpoint's.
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
    retention.rates["host_bytes"] += retention.rates["heap_bytes"]
    retention.held += sum(point.series.heap_bytes[-1] for point in points)
    if retention.is_outside_tensors:
        retention.device = "cpu"
    if first.orphan and loop.comprehension and not is_garbage and first.holder.startswith("<"):
        retention.holder, retention.is_orphan = "<the comprehension's result>", False
        retention.stores = [loop.stack]
    lines = [stack[0] for stack in (*retention.stores, *retention.sites[:1])]
    moved = retention.device == "cpu" and any(_MOVES_TO_HOST.search(source.text(place)) for place in lines)
    retention.on_host = retention.rates["host_bytes"] > retention.bytes or (moved and not retention.is_view)
    if all(point.capacity for point in points):
        retention.capacity = first.capacity
        retention.final_size = round(sum(_final_size(point, window) for point in points))
    retention.doubt = _doubt(retention, window, points) or (_is_modest(retention, first) if record.moves else "")
    return retention


def _final_size(point: Growth, window: Window) -> float:
    series = point.series
    per_step = window.rate(series.bytes) + window.rate(series.host_bytes) + window.rate(series.heap_bytes)
    per_step += window.rate(series.nodes) * HOST_BYTES_PER_NODE if per_step < WORTH_A_NOTE else 0
    entries = window.rate([length or 0 for length in point.lengths])
    if not entries and point.shapes and all(point.shapes[window.first :]):  # A queue that is one tensor has rows.
        entries = window.rate([shape[0] if shape else 0 for shape in point.shapes])
    return float(per_step / (entries or 1) * (point.capacity or 0))


def _doubt(retention: Retention, window: Window, points: list[Growth]) -> str:
    loop, first = retention.loop, points[0]
    measures = [*_counts(first), first.series.bytes, first.series.host_bytes, first.series.heap_bytes]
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


def _is_modest(retention: Retention, point: Growth) -> str:
    """Exploring reaches stores that hold one pass's results, or a little for each epoch, as they are meant to."""
    loop, record = retention.loop, retention.record
    if retention.has_graph or retention.is_view or retention.rates["hooks"] or retention.holder in NOT_RESULTS:
        return ""
    rate = retention.bytes + retention.rates["host_bytes"]
    total = rate * (loop.length or (loop.iterations if loop.finished and not _was_cut(loop, record) else 0))
    is_evaluation = loop.kind == "forward" and record.counts.backward
    if (is_evaluation or (retention.on_host and loop.parent is not None)) and not _outlives_its_pass(
        point, loop, record
    ):
        return f"it holds about {size(total)} by the end of a pass" if 0 < total < _HARMLESS_IN_A_PASS else ""
    if any(other.parent == loop.number and other.kind != "forward" for other in record.loops):
        is_small = 0 < total < _HARMLESS_IN_ALL or rate < _HARMLESS_NOW_AND_THEN
        return "it gains only that much in a whole pass of the inner loop" if is_small else ""
    return ""


def _was_cut(loop: Loop, record: Process) -> bool:
    return any((cut.path, cut.line) == (loop.path, loop.line) for cut in record.cuts)


def _outlives_its_pass(point: Growth, loop: Loop, record: Process) -> bool:
    runs = (run for run in record.loops if (run.path, run.line, run.stack) == (loop.path, loop.line, loop.stack))
    starts = [other.lengths[1] or 0 for run in runs for other in run.growth if other.holder == point.holder]
    return bool(starts) and starts[-1] > starts[0]


def _memory_left(record: Process, host_available: int | None) -> int | None:
    allocator = record.allocator
    if allocator is None:
        return host_available
    return max(allocator.usable - allocator.max_allocated, 0)
