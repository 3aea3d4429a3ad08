"""What a traced run measured, as typed records. docs/reference.md describes the format.

The tracer cannot import this file, so it writes plain JSON values and `decode` checks them. A key that a record does
not name is ignored, and a key that was added since the format's first release has a default.
"""

from __future__ import annotations

from typing import Any, Literal

import msgspec
from msgspec import Struct

from torchmemlint.model.findings import FileError, Finding

Place = tuple[str, int]
Stack = tuple[Place, ...]
"""The user's lines on a call stack, innermost first."""
Lines = dict[str, list[int]]
"""Line numbers by path."""
Work = Literal["forward", "backward", "optimizer"]


class Site(Struct):
    """Where memory was made."""

    stack: Stack
    bytes: int


class Series(Struct):
    """What lies under one holder, with one value for each sample of its loop."""

    bytes: list[int]
    host_bytes: list[int]
    slack_bytes: list[int]
    saved_bytes: list[int]
    visible_bytes: list[int]
    tensors: list[int]
    nodes: list[int]
    hooks: list[int]
    heap_bytes: list[int] = []
    """Host memory outside tensors."""

    def __post_init__(self) -> None:
        self.heap_bytes = self.heap_bytes or [0] * len(self.bytes)


class Growth(Struct, eq=False):
    """A holder that rose at least twice."""

    holder: str
    labels: list[str]
    orphan: bool
    stores: list[Stack]
    sites: list[Site]
    series: Series
    lengths: list[int | None]
    shapes: list[list[int] | None]
    keeps_oldest: bool
    feeds_itself: bool
    capacity: int | None
    device: str | None


class Held(Struct):
    """A holder at one moment, growing or not."""

    holder: str
    bytes: int
    saved_bytes: int
    model_bytes: int
    visible_bytes: int
    nodes: int
    device: str | None
    sites: list[Site]


class ProbeTotals(Struct):
    """What a statement that is meant to free memory has done so far."""

    place: Place
    hits: int
    seconds: float
    freed: int
    kept: int


class Probe(ProbeTotals):
    kind: str
    device: str | None = None
    holder: str | None = None
    saved: bool = False


class StepPeak(Struct):
    bytes: int
    parts: dict[str, int]


class Sample(Struct):
    step: int
    iteration: int
    seconds: float
    peak: StepPeak
    allocated: int
    host_allocated: int
    reserved: int | None
    nodes: int
    probes: list[ProbeTotals]
    heap: int | None = None
    """What the process has allocated on the host outside tensors, less the tracer's own."""
    resident: int | None = None
    """A worker's proportional set size."""


class Forced(Struct):
    """A test that was made to come true in every step."""

    place: Place
    end: int
    period: int | None


class HostHolder(Struct):
    holder: str
    stack: Stack
    bytes: int


class Stretch(Struct):
    """Some steps of a loop, and what grew in them."""

    samples: list[Sample]
    growth: list[Growth]
    held: list[Held]
    repeated: Lines
    forced: list[Forced] = []
    native: HostHolder | None = None
    """Host memory that no Python object accounts for, by the iteration."""


class Loop(Stretch, kw_only=True):
    """One run of one loop, with its first steps."""

    number: int
    parent: int | None
    path: str
    line: int | None
    comprehension: bool
    stack: Stack
    kind: Work
    iterations: int
    steps: int
    finished: bool
    in_training_mode: bool
    feeds_training: bool
    backpropagated_later: bool
    handler: str | None = None
    """The function whose calls are the steps, where there is no loop."""
    endless: bool = False
    length: int | None = None
    later: list[Stretch] = []


class LoopPlace(Struct):
    path: str
    line: int
    stack: Stack
    kind: Work


class Cut(LoopPlace):
    """A loop that was ended early."""

    iterations: int
    length: int | None


class Unseen(Struct):
    path: str
    line: int
    what: str
    stack: Stack = ()


class Dead(Struct):
    """Memory that nothing will use again."""

    why: str
    holder: str
    place: Place
    bytes: int
    model_bytes: int


class Worker(Struct):
    count: int
    inherited: HostHolder | None
    """The data set's longest container of Python objects."""


class Forward(Struct):
    """A line that calls a model."""

    stack: Stack
    calls: int
    graphs: int
    backpropagated: int
    bytes: int
    gradient_bytes: int


class PeakLine(Struct):
    part: str
    place: Place
    bytes: int


class Split(Struct):
    """The memory that was alive at one moment, by what it is for."""

    bytes: int
    phase: str | None
    parts: dict[str, int]
    stale_gradients: int
    lines: list[PeakLine]


class Peak(Split):
    device: str
    trains: bool
    during: LoopPlace | None = None


class Pin(Struct):
    """A line whose live tensors keep partly free segments from going back to the driver."""

    stack: Stack
    tensors: int
    bytes: int
    pinned: int


class Varying(Struct):
    """A line that asks for ever new sizes."""

    stack: Stack
    sizes: int
    smallest: int
    largest: int


class Allocator(Struct):
    """The CUDA allocator's view of one device."""

    name: str
    capacity: int
    limit: int
    driver_free: int
    allocated: int
    reserved: int
    max_allocated: int
    max_reserved: int
    retries: int
    releasable: int
    stranded: int
    largest_free: int
    expandable: bool
    pins: list[Pin]
    varying: list[Varying]

    @property
    def usable(self) -> int:
        return min(self.limit, self.reserved + self.driver_free)


class Failure(Struct):
    """The last allocation that failed."""

    device: str
    requested: int
    allocator: Allocator | None
    stack: Stack
    optimizer_steps: int
    in_handler: bool
    recovered: bool
    split: Split
    held: list[Held]
    count: int
    fatal: bool


class Crash(Struct):
    message: str
    stack: Stack


class Counts(Struct):
    forward: int
    backward: int
    optimizer: int

    @property
    def total(self) -> int:
        return self.forward + self.backward + self.optimizer

    def __bool__(self) -> bool:
        return bool(self.total)


class Process(Struct):
    """What one process measured."""

    rank: int
    world_size: int
    pid: int
    python: str
    torch: str
    outcome: str
    error: Crash | None
    device: str
    allocator: Allocator | None
    compiled: bool
    compiled_eagerly: bool
    may_train: bool
    counts: Counts
    warmup: int
    pause_seconds: float
    problems: list[str]
    ran: Lines
    loops: list[Loop]
    forwards: list[Forward]
    probes: list[Probe]
    collected: dict[str, int]
    peak: Peak | None
    failure: Failure | None
    fingerprint: dict[str, Any] | None = None
    """What seeded runs recorded before there was `observed`."""
    observed: dict[str, Any] | None = None
    """What the observer recorded for proofs and for fitting a budget."""
    interrupted: bool = False
    dead: list[Dead] = []
    cuts: list[Cut] = []
    moves: list[tuple[str, str, list[str]]] = []
    ended_by: str | None = None
    unseen: list[Unseen] | None = None
    workers: list[Process] = []
    """What the first worker of each of its loaders measured."""
    worker: Worker | None = None

    @property
    def was_steered(self) -> bool:
        """Whether it ran otherwise than it would have by itself."""
        return bool(self.cuts) or any(tests for _, _, tests in self.moves)


class Write(Struct):
    """A path that a protected job changed, and what became of the change."""

    path: str
    action: str


class Run(Struct):
    """How the job was started, and how it ended."""

    target: str
    outcome: str
    directory: str | None = None
    exit_code: int | None = None
    steps: int | None = None
    max_batches: int | None = None
    python_without_torch: str | None = None
    tracer_error: str | None = None
    snapshots: list[str] = []
    host_available: int | None = None
    explored: bool = False
    writes: list[Write] = []
    budget: int | None = None
    stand_in: bool = False
    fit: dict[str, Any] | None = None


class Capture(Struct):
    format: str
    version: int
    run: Run
    processes: list[Process]
    static: list[Finding]
    static_errors: list[FileError]
    sources: dict[str, str]


def decode(values: object) -> Capture:
    """Raises `msgspec.ValidationError`, whose message names the key that is wrong."""
    return msgspec.convert(values, Capture)
