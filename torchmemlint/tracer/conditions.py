"""Watches the program's tests from step to step, and can make one that is due every Nth step come true now."""

from __future__ import annotations

import ast
import collections
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

from .branches import Branch
from .frames import set_variable, variables_of
from .names import last_name
from .objects import MISSING, set_attribute, value_of
from .outline import outline_of

_READINGS = 24
OFTEN_ENOUGH = 3
_ANY_PERIOD = 2**12 * 3**3 * 5**6 * 7
"""A multiple of every round number, for a period that only the program's own code could read."""
_COUNTER_WORDS = ("step", "epoch", "iter", "batch")
_PLAIN = (int, float, str, bool, type(None))

Undo = Callable[[FrameType], None]


def _scope(frame: FrameType) -> Mapping[str, Any]:
    is_module = frame.f_code.co_name == "<module>"
    return frame.f_globals if is_module else collections.ChainMap(variables_of(frame), frame.f_globals)


def _terms(node: ast.expr) -> Iterator[ast.expr]:
    """The parts of a sum that raise it by as much as they are raised."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, (ast.Add, ast.Sub)):
        yield from _terms(node.right) if isinstance(node.op, ast.Add) else ()
        yield from _terms(node.left)
    elif isinstance(node, (ast.Name, ast.Attribute)):
        yield node


def _assign(target: ast.expr, value: int, frame: FrameType) -> bool:
    if isinstance(target, ast.Name):
        set_variable(frame, target.id, value)
        return True
    return isinstance(target, ast.Attribute) and set_attribute(
        value_of(target.value, _scope(frame)), target.attr, value
    )


def _shift(side: ast.expr, by: int, frame: FrameType) -> Undo | None:
    for term in _terms(side):
        old = value_of(term, _scope(frame))
        if type(old) is int and _assign(term, old + by, frame):

            def undo(frame: FrameType, term: ast.expr = term, old: int = old) -> None:
                if value_of(term, _scope(frame)) == old + by:
                    _assign(term, old, frame)

            return undo
    return None


class Condition:
    def __init__(self, path: str, branch: Branch, hits: dict[int, int] | None) -> None:
        self.path, self.branch = path, branch
        self.tested = self.came_true = 0
        self.forced = False
        self._hits = hits
        self._readings: list[tuple[Any, ...]] = []
        modulo, comparison = branch.modulo, branch.comparison
        if comparison is None:
            self._operands = [branch.test]
        else:
            self._operands = [*((modulo.left, modulo.right) if modulo else [comparison.left]), *comparison.comparators]

    @property
    def wants_a_look(self) -> bool:
        self.tested += 1
        return self.forced or self.tested <= _READINGS

    def look(self, frame: FrameType) -> Undo | None:
        """Called just before the test. Returns what undoes a forced one, to be called just after."""
        scope = _scope(frame)
        values = (value_of(operand, scope) for operand in self._operands)
        reading = tuple(value if type(value) in _PLAIN else MISSING for value in values)
        if self.tested <= _READINGS and (not self._readings or reading != self._readings[-1]):
            self._readings.append(reading)
            self.came_true += bool(self.branch.modulo) and self._wait(reading) == 0
        undo = self._force(reading, frame) if self.forced else None
        self.came_true += undo is not None
        return undo

    @staticmethod
    def _wait(reading: tuple[Any, ...]) -> int | None:
        count, period, rest = reading
        return (rest - count) % period if all(type(value) is int for value in reading) and period > 0 else None

    def _force(self, reading: tuple[Any, ...], frame: FrameType) -> Undo | None:
        """The counter is raised only while the test runs, so that the guarded code sees the true step."""
        if not self.branch.modulo:
            side = self._rising_side()
            if side is None or not all(type(value) is int for value in reading):
                return None
            is_strict = isinstance(self.branch.comparison and self.branch.comparison.ops[0], (ast.Gt, ast.LtE))
            return _shift(self._operands[side], reading[1 - side] - reading[side] + (is_strict != bool(side)), frame)
        count, period, rest = reading
        wait = self._wait(reading) if type(period) is int else self._wait((count, _ANY_PERIOD, rest))
        undo = None if wait is None else _shift(self._operands[0], wait, frame)
        return undo or (_shift(self._operands[1], 1 - period, frame) if type(period) is int and rest == 0 else None)

    def _series(self, side: int) -> list[float]:
        values = [reading[side] for reading in self._readings]
        return values if all(type(value) in (int, float) for value in values) else []

    def _rises(self, side: int) -> bool:
        values = self._series(side)
        return len(values) >= OFTEN_ENOUGH and all(map(lambda a, b: a < b, values, values[1:]))

    def _rising_side(self) -> int | None:
        """Of a comparison between something that rises and a limit that it has yet to reach."""
        for side in (0, 1) if len(self._operands) == 2 else ():
            limits = set(self._series(1 - side))
            if self._rises(side) and len(limits) == 1 and self._series(side)[-1] < min(limits):
                return side
        return None

    @property
    def period(self) -> int | None:
        period = self._readings[-1][1] if self.branch.modulo and self._readings else None
        return period if type(period) is int else None

    @property
    def is_periodic(self) -> bool:
        if not self.branch.modulo:
            return False
        is_named = any(word in last_name(next(_terms(self._operands[0]), self.branch.test)) for word in _COUNTER_WORDS)
        return self._hits is None or self._rises(0) or (is_named and not self._series(0))

    @property
    def steps_to_go(self) -> float | None:
        """How many more tests until it turns; None if that cannot be told."""
        side = 0 if self.branch.modulo else self._rising_side()
        if side is None or not self._rises(side):
            return None
        values = self._series(side)
        distance = self._wait(self._readings[-1]) if self.branch.modulo else self._readings[-1][1 - side] - values[-1]
        return None if distance is None else distance * (len(values) - 1) / (values[-1] - values[0])

    @property
    def share_of_limit(self) -> float | None:
        side = self._rising_side()
        return None if side is None else self._series(side)[-1] / (self._series(1 - side)[-1] or 1)

    @property
    def may_turn(self) -> bool:
        """False for a setting, such as `if args.amp`, and for a count that is past its mark."""
        if any(self._rises(side) for side in range(len(self._operands))) and MISSING not in self._readings[-1]:
            return self.steps_to_go is not None or isinstance(self.branch.comparison, ast.Compare) is False
        names = {last_name(part) for part in ast.walk(self.branch.test)}
        calls = any(isinstance(part, ast.Call) for part in ast.walk(self.branch.test))
        return len(self._readings) > 1 or calls or not names.isdisjoint(outline_of(self.path).varying)

    def rare_arms(self) -> list[tuple[int, int]]:
        return [arm for arm in self.branch.arms if self.runs_of(arm) < OFTEN_ENOUGH]

    def runs_of(self, arm: tuple[int, int]) -> int:
        """An arm on the line of its test cannot be told from the test."""
        return 0 if self._hits is None or arm[0] <= self.branch.test_end else self._hits.get(arm[0], 0)


class Conditions:
    def __init__(self) -> None:
        self._by_file: dict[str, dict[int, Condition]] = {}

    def of_file(self, path: str, hits: dict[int, int] | None, words: tuple[str, ...] = ("",)) -> dict[int, Condition]:
        """By each line of each test. `words` picks some of a library's."""
        if path not in self._by_file:
            branches = (b for b in outline_of(path).branches if any(word in b.text for word in words))
            found = [Condition(path, branch, hits) for branch in branches if hits is not None or branch.modulo]
            self._by_file[path] = {line: c for c in found for line in range(c.branch.line, c.branch.test_end + 1)}
        return self._by_file[path]

    def __iter__(self) -> Iterator[Condition]:
        return iter(dict.fromkeys(c for table in list(self._by_file.values()) for c in table.values() if c.tested))

    def capacity_of(self, name: str, length: int, stores: list[tuple[str, int]]) -> int | None:
        """The length at which a test on a counter or a byte budget will stop this container from growing."""
        for condition in self:
            branch = condition.branch
            guards = any(path == condition.path and branch.line <= line <= branch.end for path, line in stores)
            share = condition.share_of_limit if name in branch.evicts or (guards and name in branch.fills) else None
            if share and share > 0:
                return max(round(length / share), length)
        return None
