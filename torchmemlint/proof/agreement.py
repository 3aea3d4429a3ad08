"""Whether two runs computed the same thing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torchmemlint.model.observed import Digest, Outlet, Results
from torchmemlint.proof.lab import Lab, Rejected, Unprovable
from torchmemlint.proof.measuring import measuring_lines
from torchmemlint.proof.trial import Trial
from torchmemlint.reports.wording import counted

_KINDS = {
    "losses": "the loss of backward pass",
    "parameters": "the parameters after step",
    "buffers": "the buffers after step",
    "keys": "the keys of `state_dict` after step",
    "outputs": "model output",
    "counters": "a module's counter or list after step",
}
_USUAL_KINDS = ("losses", "parameters", "buffers", "keys", "outputs")
_ROUNDING = 1e-12
"""Values whose bits differ are at least this far apart, even where their sums are equal."""
_MARGIN = 4
"""A few runs underestimate how far apart runs can be."""
_WIDEST_SPREAD = 1e-3
_SHARE_OF_TRAINING = 0.05

_Line = tuple[str, str, str]
"""An outlet's kind, path and text."""


@dataclass
class Noise:
    """How unedited runs differ from one another."""

    spread: dict[str, float] = field(default_factory=dict)
    """The largest relative difference, for each kind of value that is not the same bit for bit."""
    lines: set[_Line] = field(default_factory=set)

    @property
    def widest(self) -> float:
        return max(self.spread.values(), default=0.0)


class _Pair(NamedTuple):
    before: Digest
    after: Digest

    @property
    def distance(self) -> float:
        if self.before.digest == self.after.digest:
            return 0.0
        apart = max(abs(self.before.sum - self.after.sum), abs(self.before.magnitude - self.after.magnitude))
        return max(apart / (max(self.before.magnitude, self.after.magnitude) or 1), _ROUNDING)


class Baseline:
    """A run without the edits, which edited runs are held against."""

    def __init__(self, lab: Lab, trial: Trial) -> None:
        self.trial = trial
        self.noise: Noise | None = None
        """None until a difference makes it worth the runs to measure."""
        self._lab = lab

    def compare(self, edited: Trial, kinds: Collection[str] = _USUAL_KINDS) -> str:
        """Says what agrees, and over how many steps. Raises Rejected, or Unprovable."""
        if len(self.trial.records) != len(edited.records):
            raise Rejected(f"it ran as {len(edited.records)} processes, not {len(self.trial.records)}")
        if _difference(self.trial, edited, kinds, self.noise or Noise()) is not None:
            difference = _difference(self.trial, edited, kinds, self.repeat())
            if difference is not None:
                raise Rejected(f"it changes the results: {difference}")
        return _agreement(self.trial, edited, kinds)

    def repeat(self) -> Noise:
        """Before an edit is blamed, shows that the program repeats itself without it."""
        if self.noise is not None:
            return self.noise
        trials, noise = [self.trial], Noise()
        while len(trials) == 1 or (len(trials) == 2 and noise.spread):
            trials.append(self._lab.rerun("unedited, to see whether it repeats itself", self.trial.request))
            if trials[-1].crash and trials[-1].crash != self.trial.crash:
                raise Unprovable(f"No edit can be proved: run a second time without one, {trials[-1].crash}.")
            self.noise = noise = _noise_of(trials)
            differ = f"Unedited runs with the same seeds differ by {noise.widest:.0e}"
            if _is_too_wide(noise, self.trial):
                raise Unprovable(
                    f"{differ}, which could hide a change to training, so no edit can be proved. Seed every source "
                    "of randomness, and see that a run leaves nothing behind for the next, such as a database row."
                )
        if noise.spread:
            self._lab.notes.append(f"{differ}, so edits were compared within that spread, not bit for bit.")
        return noise


def parameters_moved(trial: Trial) -> float:
    """How far training took the parameters, on the scale of a spread."""
    series = (observed.results.series.get("parameters", []) for observed in trial.observed)
    singles = ([entry for index, entry in enumerate(entries, 1) if entry.number == index] for entries in series)
    return max((_Pair(entries[0], entry).distance for entries in singles for entry in entries), default=0.0)


def _ranks(one: Trial, other: Trial) -> Iterator[tuple[Results, Results]]:
    return ((first.results, second.results) for first, second in zip(one.observed, other.observed, strict=False))


def _paired(before: Sequence[Digest], after: Sequence[Digest]) -> list[_Pair]:
    return [_Pair(*pair) for pair in zip(before, after, strict=False) if pair[0].number == pair[1].number]


def _pairs(one: Trial, other: Trial, kind: str) -> list[_Pair]:
    ranks = _ranks(one, other)
    return [pair for a, b in ranks for pair in _paired(a.series.get(kind, []), b.series.get(kind, []))]


def _length(entries: Sequence[Digest]) -> int:
    return entries[-1].number if entries else 0


def _noise_of(trials: Sequence[Trial]) -> Noise:
    pairings = [(one, other) for index, one in enumerate(trials) for other in trials[:index]]
    distances = {kind: [pair.distance for runs in pairings for pair in _pairs(*runs, kind)] for kind in _KINDS}
    spread = {kind: max(found) for kind, found in distances.items() if any(found)}
    return Noise(spread, {_line(outlet) for runs in pairings for outlet in _changed_outlets(*runs)})


def _is_too_wide(noise: Noise, trial: Trial) -> bool:
    """Whether a change to training could hide in it."""
    moved = parameters_moved(trial)
    hides_training = bool(moved) and noise.spread.get("parameters", 0.0) * _MARGIN > moved * _SHARE_OF_TRAINING
    return hides_training or noise.widest > _WIDEST_SPREAD


def _difference(reference: Trial, edited: Trial, kinds: Collection[str], noise: Noise) -> str | None:
    for kind in kinds:
        for pair in _pairs(reference, edited, kind):
            if pair.distance > noise.spread.get(kind, 0.0) * _MARGIN:
                values = f"{pair.before.sum:.9g}", f"{pair.after.sum:.9g}"
                detail = f" ({values[0]} became {values[1]})" if kind == "losses" and values[0] != values[1] else ""
                return f"{_KINDS[kind]} {pair.before.number} changed{detail}"
    for first, second in _ranks(reference, edited) if reference.ended and edited.ended else ():
        for kind in {"losses", "outputs"}.intersection(kinds):
            before, after = _length(first.series.get(kind, [])), _length(second.series.get(kind, []))
            if before != after:
                return f"there were {after:,} {kind}, not {before:,}"
    if any(_threads_differ(*results) for results in _ranks(reference, edited)):
        return "what a thread computes changed"
    changed = [outlet for outlet in _changed_outlets(reference, edited) if _line(outlet) not in noise.lines]
    measuring = measuring_lines(reference.program) if changed else set()
    for outlet in changed:
        if outlet.kind == "read":
            return f"the values that {outlet.path}:{outlet.line} reads changed"
        if (outlet.path, outlet.line) not in measuring:
            return f"what {outlet.path}:{outlet.line} prints changed"
    return None


def _threads_differ(one: Results, other: Results) -> bool:
    """Of runs that are cut short, one may have got further, and each may lack a call that was under way."""
    first, second = Counter(one.on_threads), Counter(other.on_threads)
    return min((first - second).total(), (second - first).total()) > min(first.total(), second.total()) // 10


def _line(outlet: Outlet) -> _Line:
    return outlet.kind, outlet.path, outlet.text


def _changed_outlets(reference: Trial, edited: Trial) -> Iterator[Outlet]:
    def is_in_both(outlet: Outlet) -> bool:
        files = (trial.program.files.get(trial.program.absolute(outlet.path)) for trial in (reference, edited))
        return all(file is not None and outlet.text in map(str.strip, file.lines) for file in files)

    for results in _ranks(reference, edited):
        first, second = ({_line(outlet): outlet for outlet in one.places} for one in results)
        for line, outlet in {**second, **first}.items():
            before, after = (found[line].entries if line in found else [] for found in (first, second))
            ran_otherwise = reference.ended and edited.ended and _length(before) != _length(after)
            if any(pair.distance for pair in _paired(before, after)) or (ran_otherwise and is_in_both(outlet)):
                yield outlet


def _agreement(reference: Trial, edited: Trial, kinds: Collection[str]) -> str:
    pairs = {kind: _pairs(reference, edited, kind) for kind in kinds}
    seen = {kind for kind, found in pairs.items() if any(pair.before.magnitude for pair in found)}
    threads = any(first.on_threads and second.on_threads for first, second in _ranks(reference, edited))
    steps = min(reference.work, edited.work)
    trains = any(record.counts.backward for record in edited.records)
    if not steps or not (threads or (pairs["losses"] if trains else seen)):
        raise Rejected("the unedited run computed too little to compare; try it with a smaller batch")
    names = [kind for kind in ("losses", "parameters") if kind in seen] if trains else []
    widest = max((pair.distance for found in pairs.values() for pair in found), default=0.0)
    closeness = f"within the spread of unedited runs (by {widest:.0e})" if widest else "identical"
    others = ["buffers", "`state_dict` keys"] if pairs.get("buffers") else []
    outlets = {outlet.kind for observed in reference.observed for outlet in observed.results.places}
    others += [what for kind, what in (("read", "values read"), ("printed", "printed lines")) if kind in outlets]
    also = f", as are {_listed(others)}" if others else ""
    return f"{_listed(names or ['outputs'])} {closeness} over {counted(steps, 'step')}{also}"


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))
