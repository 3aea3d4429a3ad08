"""Reads one holder's figures, step by step: is it growth, and how fast?"""

from __future__ import annotations

import itertools
import statistics
from typing import Any

from msgspec.structs import asdict, replace

from torchmemlint.model.capture import Loop

MIN_SAMPLES = 3


def is_judged(loop: Loop) -> bool:
    return len(loop.samples) >= MIN_SAMPLES


def stretches_of(loop: Loop) -> list[Loop]:
    """The loop with its first steps, and then with each later stretch in their place."""
    return [loop, *(replace(loop, **asdict(stretch), later=[]) for stretch in loop.later)]


class Window:
    """The samples of one run of a loop, from the end of its warm-up."""

    def __init__(self, loop: Loop, warmup: int) -> None:
        self.samples = loop.samples
        self._steps = [sample.step for sample in self.samples]
        self._iterations = [sample.iteration for sample in self.samples]
        warm = sum(step <= warmup for step in self._steps) - 1
        self.first = max(0, min(warm, len(self.samples) - 2))

    @property
    def iterations(self) -> int:
        return int(self._iterations[-1] - self._iterations[self.first])

    @property
    def stride(self) -> float:
        return self.iterations / int(self._steps[-1] - self._steps[self.first])

    def rate(self, values: list[Any]) -> float:
        """The rise per iteration."""
        return float(values[-1] - values[self.first]) / max(self.iterations, 1)

    def rate_between_falls(self, values: list[int]) -> float:
        """The usual rise of something that the cycle collector empties now and then."""
        pairs = zip(itertools.pairwise(values), itertools.pairwise(self._iterations), strict=True)
        rises = [(after - before) / (end - start) for (before, after), (start, end) in pairs if after > before]
        return statistics.median_high(rises) if rises else 0.0

    def _steps_that_rose(self, values: list[int]) -> list[int]:
        return [self._steps[index] for index in range(1, len(values)) if values[index] > values[index - 1]]

    def grows(self, values: list[int]) -> bool:
        """It rose at least twice, has not fallen since the warm-up, and has not levelled off."""
        rose = self._steps_that_rose(values)
        if len(rose) < 2 or any(after < before for before, after in itertools.pairwise(values[self.first :])):
            return False
        longest_pause = max(after - before for before, after in itertools.pairwise(rose))
        return bool(self._steps[-1] - rose[-1] < longest_pause) and values[-1] > values[self.first]

    def is_steady(self, values: list[int]) -> bool:
        """False where two rises may be two one-time events, or one store that later takes over a variable's share."""
        rose = self._steps_that_rose(values)
        if len(rose) > 2 or rose != self._steps[-2:]:
            return len(rose) > 2
        return len(values) == MIN_SAMPLES or (values[-1] - values[-2]) * 2 >= values[-2] - values[-3]
