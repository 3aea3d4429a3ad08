"""Whether two runs computed the same thing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchmemlint.model.capture import Digest, Process
from torchmemlint.proof.trial import Trial
from torchmemlint.reports.wording import counted

Spread = dict[str, float]
"""The largest relative difference, for each kind of value that is not the same bit for bit."""

_KINDS = {"losses": "the loss of backward pass", "parameters": "the parameters after step", "outputs": "model output"}
_ROUNDING = 1e-12
"""Values whose bits differ are at least this far apart, even where their sums are equal."""
_MARGIN = 4
"""A few runs underestimate how far apart runs can be."""
_WIDEST_SPREAD = 1e-3
_SHARE_OF_TRAINING = 0.05


class Comparison(NamedTuple):
    agrees: bool
    text: str


def _series(record: Process, kind: str) -> list[Digest]:
    entries: list[Digest] = (record.fingerprint or {}).get(kind, [])
    # A call that ran out of memory left an entry, but no output.
    return entries[:-1] if kind == "outputs" and record.failure and record.failure.fatal else entries


def _pairs(one: Trial, other: Trial, kind: str) -> Iterator[tuple[int, Digest, Digest]]:
    for first, second in zip(one.records, other.records, strict=False):
        for number, (left, right) in enumerate(zip(_series(first, kind), _series(second, kind), strict=False), 1):
            yield number, left, right


def _distance(left: Digest, right: Digest) -> float:
    if left.digest == right.digest:
        return 0.0
    apart = max(abs(left.sum - right.sum), abs(left.magnitude - right.magnitude))
    return max(float(apart / (max(left.magnitude, right.magnitude) or 1)), _ROUNDING)


def spread_of(trials: Sequence[Trial]) -> Spread:
    """For runs of the same sources."""
    spread = {
        kind: max(
            (
                _distance(left, right)
                for index, one in enumerate(trials)
                for other in trials[:index]
                for _, left, right in _pairs(one, other, kind)
            ),
            default=0.0,
        )
        for kind in _KINDS
    }
    return {kind: width for kind, width in spread.items() if width}


def parameters_moved(trial: Trial) -> float:
    """How far training took the parameters, on the scale of a spread."""
    series = [_series(record, "parameters") for record in trial.records]
    return max((_distance(entries[0], entry) for entries in series for entry in entries), default=0.0)


def is_too_wide(spread: Spread, trial: Trial) -> bool:
    """Whether a change to training could hide in it."""
    moved = parameters_moved(trial)
    hides_training = bool(moved) and spread.get("parameters", 0.0) * _MARGIN > moved * _SHARE_OF_TRAINING
    return hides_training or max(spread.values(), default=0.0) > _WIDEST_SPREAD


def compare(reference: Trial, edited: Trial, spread: Spread) -> Comparison:
    if len(reference.records) != len(edited.records):
        return Comparison(False, f"it ran as {len(edited.records)} processes, not {len(reference.records)}")
    differences = [
        (number, kind, left, right)
        for kind in _KINDS
        for number, left, right in _pairs(reference, edited, kind)
        if _distance(left, right) > spread.get(kind, 0.0) * _MARGIN
    ]
    if differences:
        number, kind, left, right = differences[0]
        values = f"{left.sum:.9g}", f"{right.sum:.9g}"
        detail = f" ({values[0]} became {values[1]})" if kind == "losses" and values[0] != values[1] else ""
        return Comparison(False, f"it changes the results: {_KINDS[kind]} {number} changed{detail}")
    if reference.trace["outcome"] == edited.trace["outcome"] == "finished" and not reference.failure:
        for kind in ("losses", "outputs"):
            before, after = (sum(len(_series(r, kind)) for r in trial.records) for trial in (reference, edited))
            if before != after:
                return Comparison(False, f"it changes the results: there were {after:,} {kind}, not {before:,}")
    return _agreement(reference, edited)


def _agreement(reference: Trial, edited: Trial) -> Comparison:
    pairs = {kind: list(_pairs(reference, edited, kind)) for kind in _KINDS}
    seen = {kind for kind, found in pairs.items() if any(left.magnitude for _, left, _ in found)}
    steps = min(reference.steps, edited.steps)
    trains = any(record.counts.backward for record in edited.records)
    if not seen or not steps or (trains and not pairs["losses"]):
        return Comparison(False, "the unedited run computed too little to compare; try it with a smaller batch")
    names = [kind for kind in ("losses", "parameters") if kind in seen] if trains else []
    widest = max(_distance(left, right) for found in pairs.values() for _, left, right in found)
    closeness = f"within the spread of unedited runs (by {widest:.0e})" if widest else "identical"
    return Comparison(True, f"{' and '.join(names or ['outputs'])} {closeness} over {counted(steps, 'step')}")
