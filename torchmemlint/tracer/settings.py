"""What the tracer is asked to do, and the names that it shares with the launcher."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import Any

CAPTURE_FORMAT = "torchmemlint-capture"
CAPTURE_VERSION = 1

FOLDER_VARIABLE = "TORCHMEMLINT_TRACE_FOLDER"
"""Names the folder through which the launcher and the traced processes talk."""
REQUEST_FILE = "request"
STOP_FILE = "stop"
CELL_MARK = ":cell "
"""A notebook's cell runs as a file named `train.ipynb:cell 3`."""
LOADED_AT = time.time()

OLDEST_TORCH = "2.4"
TRACER_FAILED = "the tracer failed"

DEFAULT_STEPS = 5
DEFAULT_WARMUP = 2
EXPLORING_SECONDS = 45


@dataclass(frozen=True)
class Settings:
    steps: int | None = DEFAULT_STEPS
    """Steps to measure after the warm-up; None lets the program finish."""
    warmup: int = DEFAULT_WARMUP
    max_batches: int | None = None
    seed: int | None = None
    """Seeds the random generators, and records a fingerprint of what the program computes."""
    snapshot: str | None = None
    """Where to save the CUDA allocator's raw snapshot."""
    explore: bool = False
    """After `steps`, shorten the loop and go on to the rest of the program."""
    plans: dict[str, Any] = field(default_factory=dict)
    """By rank, the moves by which an earlier run was explored."""
    protect: bool | None = None
    """Whether to keep the program from changing files. None: unless it runs whole, as the user's real run."""
    budget: int | None = None
    """The bytes that the job's tensors should fit in."""
    stand_in: bool = False
    """Whether the CPU is to take the place of the GPU that the program asks for."""
    trial: dict[str, Any] = field(default_factory=dict)
    """What a run that tries an edit asks of the observer, as JSON values."""

    @property
    def protects(self) -> bool:
        return self.steps is not None or self.max_batches is not None if self.protect is None else self.protect
