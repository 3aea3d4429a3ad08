"""The largest batch at which the unedited program stays within its budget, found by running it."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from torchmemlint.edits import batch_size
from torchmemlint.edits.file import File
from torchmemlint.evidence.modules import Modules
from torchmemlint.evidence.units import GIB
from torchmemlint.model.findings import Fix
from torchmemlint.proof.fit.weighing import heaviest, weight
from torchmemlint.proof.lab import Lab, Rejected
from torchmemlint.proof.trial import Request, Trial

_MAX_RUNS = 7
_CLOSE_ENOUGH = 1.2
_WORTH_A_RUN = 1.05
_LONGEST_STRIDE = 8
_BELOW_A_FAILURE = 0.9
_AIM = 0.99
_MARGIN = 0.97
_AFFORDABLE = 2 * GIB


Fixes = Sequence[tuple[str, Fix]]


class Knob(NamedTuple):
    """A way to set the batch size: words of the command, numbers in the source, or else the loaders."""

    size: int
    base: Request
    words: Mapping[int, str] = {}
    numbers: Sequence[tuple[File, ast.Constant]] = ()

    def request(self, lab: Lab, reference: Trial, size: int, fixes: Fixes = ()) -> Request:
        resized = [(file.path, Fix(False, "", (file.replace(node, str(size)),))) for file, node in self.numbers]
        loaders = {} if self.words or self.numbers else {"batch": [self.size, size]}
        return replace(
            self.base,
            edited=lab.edit(reference, [*resized, *fixes]),
            arguments={index: f"{before}{size}" for index, before in self.words.items()},
            observe={**self.base.observe, **loaders},
        )


class Largest(NamedTuple):
    knob: Knob
    size: int | None
    peak: int = 0
    trial: Trial | None = None
    """None for a size that is extrapolated."""


def largest_batch(lab: Lab, reference: Trial, needed: int, budget: int, failed: bool) -> Largest | None:
    """`failed` says that it ran out of memory as it is. None where no batch size can be changed from outside."""
    for knob in _knobs(lab, reference, budget):
        try:
            return _Search(lab, reference, knob, needed, budget, failed).result()
        except Rejected:
            continue
    return None


def accumulation(size: int, largest: int) -> tuple[int, int]:
    """The largest batch that fits and divides the program's own, and how many of them make it up."""
    batch = max(divisor for divisor in range(1, min(largest, size) + 1) if size % divisor == 0)
    return batch, size // batch


def _knobs(lab: Lab, reference: Trial, budget: int) -> Iterator[Knob]:
    """The program's own setting comes first, since more than its loader may depend on it."""
    limits = [record.allocator.usable for record in reference.records if record.allocator]
    base = (
        replace(reference.request, observe={}, environment={})
        if limits and budget <= min(limits)
        else reference.request
    )
    shape = heaviest(reference).anatomy.input_shape
    sizes = dict.fromkeys([*shape[:2], *(length * len(reference.records) for length in shape[:1])])
    for size in sizes:
        if words := batch_size.in_command(lab.command, size):
            yield Knob(size, base, words=words)
        files = reference.program.files.values()
        if numbers := [(file, node) for file in files for node in batch_size.in_source(file, size)]:
            yield Knob(size, base, numbers=numbers)
    yield from (Knob(size, base) for size in shape[:1])


class _Search:
    def __init__(self, lab: Lab, reference: Trial, knob: Knob, needed: int, budget: int, failed: bool) -> None:
        self._lab, self._reference, self._knob, self._budget = lab, reference, knob, budget
        self._peaks = {} if reference.crash else {knob.size: needed}
        self._is_a_knob = False
        self._fitting: dict[int, Trial] = {}
        self._too_large: set[int] = set()
        if needed > budget or (failed and lab.first.capture.run.budget is None):
            self._too_large.add(knob.size)
        else:
            self._fitting[knob.size] = reference
        # A budget may be that of a far larger machine than this one.
        limits = [record.allocator.usable for record in reference.records if record.allocator]
        on_the_host = min(_AFFORDABLE, (lab.first.capture.run.host_available or 4 * _AFFORDABLE) // 4)
        self._affordable = max(min(limits, default=on_the_host), needed)

    def result(self) -> Largest:
        """Raises Rejected if the knob sets no batch size."""
        for _ in range(_MAX_RUNS):
            size = self._next()
            if size is None or not self._try(size):
                break
        if not self._fitting:
            return Largest(self._knob, None)
        size = max(self._fitting)
        estimate = 0 if self._too_large or len(self._peaks) < 2 else self._size_for(int(self._budget * _MARGIN))
        if estimate > size * _WORTH_A_RUN and self._budget > self._affordable:
            return Largest(self._knob, estimate, int(self._budget * _MARGIN))
        return Largest(self._knob, size, self._peaks[size], self._fitting[size])

    def _next(self) -> int | None:
        low, high = max(self._fitting, default=0), min(self._too_large, default=None)
        if high is not None and high <= max(low + 1, low * _CLOSE_ENOUGH):
            return None
        if high is not None and not low and (not self._peaks or len(self._too_large - set(self._peaks)) > 1):
            return high // 2
        guess = self._size_for(int(min(self._budget, self._affordable) * _AIM))
        if high is None and self._budget > self._affordable:
            if len(self._peaks) == 1:
                return min(max(guess, low * 2), low * _LONGEST_STRIDE) if guess > low or low == 1 else low // 2
            return min(guess, low * _LONGEST_STRIDE) if guess >= low * 2 else None
        if guess < low * _WORTH_A_RUN:
            guess = int(low * _CLOSE_ENOUGH)  # To see that somewhat more does not fit.
        if high is None:
            return max(min(guess, low * _LONGEST_STRIDE), low + 1)
        failed_below_budget = self._peaks.get(high, 0) <= self._budget
        return max(min(guess, int(high * _BELOW_A_FAILURE) if failed_below_budget else int(high * _MARGIN)), low + 1)

    def _size_for(self, peak: int) -> int:
        """On the line through the two measurements that are nearest to that peak."""
        modules = Modules(heaviest(self._reference).anatomy)
        state, saved = modules.state, sum(module.activations for module in modules.all) + modules.anatomy.outside
        # The peaks so far may lie in the optimizer's step, which hides how fast the activations grow.
        most = (peak - state + modules.trained) * self._knob.size // saved if saved else sys.maxsize
        most = most if not self._too_large and most > max(self._peaks) else sys.maxsize
        points = self._peaks if len(self._peaks) > 1 else {0: min(state, min(self._peaks.values()) - 1), **self._peaks}
        (one, at_one), *others = sorted(points.items(), key=lambda point: abs(point[1] - peak))
        # Between two sizes that are close, a loader's timing outweighs the slope.
        other, at_other = next((point for point in others if abs(point[0] - one) * 10 >= one), others[-1])
        slope = (at_other - at_one) / (other - one)
        if slope <= 0:  # The peak lies where the batch does not matter.
            return min(max(points) * _LONGEST_STRIDE, most) if at_one <= peak else 1
        return min(int(one + (peak - at_one) / slope), most)

    def _try(self, size: int) -> bool:
        """Returns whether further sizes are worth a run."""
        trial = self._lab.run(
            f"unedited, with a batch of {size:,}", self._knob.request(self._lab, self._reference, size)
        )
        if trial.out_of_memory:
            self._too_large.add(size)
            return True
        shapes = [heaviest(run).anatomy.input_shape for run in (self._reference, trial)]
        if trial.crash or not shapes[1] or shapes[0] == shapes[1]:
            if not self._is_a_knob:
                raise Rejected("it does not set the batch size")
            return False
        self._is_a_knob = True
        # Past the size of the data set, a batch grows no more.
        is_all_data = size > self._knob.size and self._knob.size in shapes[0] and size > max(shapes[1][:2])
        size = shapes[1][shapes[0].index(self._knob.size)] if is_all_data else size
        self._peaks[size] = weight(trial)
        if self._peaks[size] > self._budget:
            self._too_large.add(size)
            return True
        self._fitting[size] = trial
        self._affordable = self._budget if is_all_data else self._affordable
        return not is_all_data
