"""What the tracer's observer recorded in one process, as typed records."""

from __future__ import annotations

from typing import Literal

import msgspec
from msgspec import Struct

from torchmemlint.model.capture import Place, Process, Stack


class Digest(Struct, array_like=True):
    """Stands for the values of a series since the entry before it, up to the one of this number."""

    number: int
    digest: str
    sum: float
    magnitude: float


class Outlet(Struct):
    """A line that reads values out of tensors, or prints."""

    kind: Literal["read", "printed"]
    path: str
    line: int
    text: str
    entries: list[Digest]


class Results(Struct):
    series: dict[str, list[Digest]] = {}
    on_threads: list[str] = []
    places: list[Outlet] = []


class Tripwires(Struct):
    tripped: Stack | None = None
    """The backward pass that needed a graph."""
    written: bool = False
    """A copied view, or its copy, was changed in place."""
    unwatched: bool = False
    emptied: int = 0
    """At how many of the places all that was stored has been let go again."""


class Weight(Struct):
    bytes: int
    tensors: int
    """The peak without the scratch memory of single operations."""
    phase: str | None
    stack: Stack
    moved_out: bool


class Handle(Struct):
    """A variable that leads to a module, as seen from a line that was running."""

    path: str
    line: int
    name: str
    inside: str


class Module(Struct):
    """Its sizes leave out those of its children."""

    number: int
    parent: int | None
    name: str
    type: str
    parameters: int
    trained: int
    activations: int
    inputs: int
    calls: int
    """Before the first backward pass."""
    in_place: bool
    site: tuple[str, int, int] | None
    """Where the user's own call of it ends: path, line and column in bytes."""
    called_at: Place | None
    is_outermost: bool
    handle: Handle | None
    is_list: bool
    is_chain: bool
    has_statistics: bool
    switch: str | None
    """The method by which its library turns on checkpointing."""


class Bound(Struct):
    """A variable that held memory of its own while this line called a model or ran a backward pass."""

    path: str
    line: int
    name: str
    bytes: int


class Anatomy(Struct):
    modules: list[Module] = []
    outside: int = 0
    """Activations saved outside any module, as by a loss."""
    full_precision: int = 0
    """The modules' activations that are in float32."""
    optimizer_state: int = 0
    input_shape: list[int] = []
    bound: list[Bound] = []
    stepped_at: list[Place] = []


class Observed(Struct):
    anatomy: Anatomy = msgspec.field(default_factory=Anatomy)
    results: Results = msgspec.field(default_factory=Results)
    tripwires: Tripwires = msgspec.field(default_factory=Tripwires)
    scale: Weight | None = None
    step_seconds: list[float] = []


def observed_in(process: Process) -> Observed:
    return msgspec.convert(process.observed or {}, Observed)
