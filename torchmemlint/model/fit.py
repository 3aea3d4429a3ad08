"""Whether a job fits its budget, and what would make it: `trace.fit` in a report. docs/reference.md has the keys."""

from __future__ import annotations

from decimal import Decimal, InvalidOperation

from msgspec import Struct

from torchmemlint.model.capture import Place

_UNITS = {"b": 1, "": 1}
for _power, _letter in enumerate("kmgt", 1):
    _UNITS |= {f"{_letter}ib": 1024**_power, _letter: 1024**_power, f"{_letter}b": 1000**_power}


def parse_size(text: str) -> int:
    """Raises ValueError."""
    number = text.strip().lower().rstrip("kmgtib")
    unit = _UNITS.get(text.strip().lower().removeprefix(number))
    try:
        count = int(Decimal(number) * unit) if unit else 0
    except (InvalidOperation, ValueError, OverflowError):
        count = 0
    if count < 1:
        raise ValueError(f"{text!r} is not a size; write it as 24GiB, 800MiB or a number of bytes")
    return count


class Share(Struct):
    """A module with all that is in it. The shares of a job do not overlap."""

    name: str
    type: str
    parameters: int
    activations: int


class Remedy(Struct):
    kind: str
    description: str
    peak: int
    same_results: bool
    measured: bool = False
    """Otherwise `peak` is computed."""
    proved: bool = False
    slowdown: float | None = None
    chosen: bool = False
    """It is in the patch."""
    proof: str | None = None
    """What was compared, or why it is not proved."""
    change: list[str] = []


class Fit(Struct):
    budget: int | None
    needed: int
    peak: int
    """What the files need as they are now, which after a written fix is less than `needed`."""
    at_least: bool
    """The run failed or still grew, so more may be needed."""
    device: str
    rank: int
    phase: str | None
    place: Place | None
    batch_size: int | None
    modules: list[Share]
    largest_batch: int | None = None
    largest_batch_ran: bool = False
    accumulation_steps: int | None = None
    accumulation_batch: int | None = None
    remedies: list[Remedy] = []
    notes: list[str] = []

    @property
    def excess(self) -> int:
        return 0 if self.budget is None else max(self.peak - self.budget, 0)
