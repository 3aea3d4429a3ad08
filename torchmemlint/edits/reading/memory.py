"""The values that stand in for a program's objects, what each holds, and the work list that settles that.

A value stands for all the objects that one expression makes. Cells only gain values, so running again whatever
read a changed cell comes to an end.
"""

from __future__ import annotations

import ast
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Iterable
from enum import IntEnum, auto
from math import inf
from typing import Any, NamedTuple

from torchmemlint.edits.file import File
from torchmemlint.edits.reading.names import Names


class Kind(IntEnum):
    NONE = auto()
    PLAIN = auto()
    """A number, a string or a NumPy array."""
    TENSOR = auto()
    LIKELY = auto()
    """What a tensor's method or operator gave on something unknown."""
    UNKNOWN = auto()
    BOX = auto()
    """A list, tuple or dict, as `label` says."""
    INSTANCE = auto()
    CLASS = auto()
    FUNCTION = auto()
    SUPER = auto()
    LAYER = auto()
    """One of torch's own modules."""
    REPORTER = auto()
    """A figure, a logger, an array: what a package that only reads values gave."""
    IMPORTED = auto()
    """`label` is its dotted name."""


class _Traits(NamedTuple):
    kind: Kind
    site: ast.AST | None = None
    label: str = ""
    of: Value | None = None
    """An instance's class, or a bound method's object."""
    is_marked: bool = False
    """It is a followed value, or is made from one."""
    in_marked_call: bool = False


class Value(int):
    """Numbered as they are met. A set of them then has the same order in every process, and so has the reading."""

    def describe(self, traits: _Traits) -> Value:
        self.traits = traits
        self.kind, self.site, self.label, self.of, self.is_marked, self.in_marked_call = traits
        return self


_CONSTANTS: list[Value] = []


def _constant(kind: Kind, label: str = "", is_marked: bool = False) -> Value:
    _CONSTANTS.append(Value(len(_CONSTANTS) + 1).describe(_Traits(kind, label=label, is_marked=is_marked)))
    return _CONSTANTS[-1]


FOLLOWED, VIEW, COMPUTED, OUTPUT = "followed", "view", "computed", "output"
"""The labels of a followed value itself, of a view, of the result of arithmetic, and of a module's result."""
TENSORS = (Kind.TENSOR, Kind.LIKELY)
Values = frozenset[Value]
NOTHING: Values = frozenset()
NONE, PLAIN, UNKNOWN = (frozenset({_constant(kind)}) for kind in (Kind.NONE, Kind.PLAIN, Kind.UNKNOWN))
THE_FOLLOWED = frozenset({_constant(Kind.TENSOR, FOLLOWED, is_marked=True)})
PARAMETER = _constant(Kind.TENSOR, "parameter")
"""Stands for all the parameters of all models."""


class Part(IntEnum):
    """A value's cells, besides one for each attribute's name and each constant key."""

    EVERYTHING = auto()
    LOOSE = auto()
    """The items whose key or position is not known."""
    KEYS = auto()
    HOLDERS = auto()
    SHARES = auto()
    """The tensors whose storage it may use."""
    BASES = auto()
    CARRIES = auto()
    ESCAPED = auto()


class How(IntEnum):
    NEEDS_GRAPH = auto()
    WRITES = auto()
    COMPARES_IDENTITY = auto()
    ESCAPES = auto()
    MIXES = auto()
    """It goes into a model or, where the device is followed, meets a tensor that is not followed."""
    READS = auto()
    UNREAD = auto()
    """The work ran out, so there may be uses of any kind."""


class Use(NamedTuple):
    how: How
    names: Names
    node: ast.AST
    what: str
    """A clause, in which `{}` stands for the code: "{} backpropagates it"."""

    @property
    def line(self) -> int:
        return getattr(self.node, "lineno", 1)

    def describe(self, seen_from: File | None) -> str:
        file = self.names.file
        code = file.quoted(self.node) if isinstance(self.node, ast.expr | ast.stmt) and "{}" in self.what else ""
        return f"{self.what.replace('{}', code)} ({'line ' if file is seen_from else f'{file.name}:'}{self.line})"


class Task(NamedTuple):
    """A statement without those nested in it, or the body of a lambda."""

    node: ast.AST
    names: Names
    in_marked_call: bool = False
    """A function that is given a followed value is read a second time, so its other callers stay unmarked."""


class _OutOfWork(Exception):
    pass


class Memory(ABC):
    def __init__(self, names: Names) -> None:
        self.task = Task(names.file.tree, names)
        self.uses: dict[tuple[How, ast.AST], Use] = {}
        self.provisional_uses: dict[Task, list[Use]] = {}
        """Those that a further value can refute. Each reading of a statement replaces its own."""
        self.work_left: float = inf
        self.enough: How | None = None
        """One use of this kind ends the following."""
        self._found: set[How] = set()
        self.escapes: dict[Value, Use] = {}
        self.cells: dict[Hashable, Values] = {}
        self._values: dict[tuple[Any, ...], Value] = {value.traits: value for value in _CONSTANTS}
        self._readers: dict[Hashable, dict[Task, None]] = defaultdict(dict)
        self._watched: dict[Task, set[Value]] = defaultdict(set)
        """The values that each task asked `carries` about, before anything was followed."""
        self._waiting: deque[Task] = deque()
        self._queued: set[Task] = set()
        self.is_following = False
        self._trail: list[tuple[Hashable, Values]] = []

    @abstractmethod
    def run(self, task: Task) -> None: ...

    @abstractmethod
    def expose(self, value: Value, use: Use) -> None:
        """Does to a value whatever unseen code could."""

    def schedule(self, task: Task) -> None:
        if task not in self._queued:
            self._queued.add(task)
            self._waiting.append(task)

    def schedule_once(self, task: Task) -> None:
        if self.add(task, PLAIN):
            self.schedule(task)

    def settle(self, work: int) -> bool:
        """Whether it came to an end before it had read that many values."""
        self.work_left = work
        try:
            while self._waiting and self.enough not in self._found:
                self.task = self._waiting.popleft()
                self._queued.remove(self.task)
                self.provisional_uses.pop(self.task, None)
                self.run(self.task)
        except (_OutOfWork, RecursionError):
            return False
        finally:
            self._waiting.clear()
            self._queued.clear()
            self.work_left = inf
        return True

    def begin(self) -> None:
        """What is written from here on can be undone."""
        carries = Part.CARRIES
        for task, values in self._watched.items():
            for value in values:
                self._readers[value, carries][task] = None
        self._watched.clear()
        self.is_following, self.uses, self.provisional_uses, self._found = True, {}, {}, set()

    def undo(self) -> None:
        for cell, values in reversed(self._trail):
            self.cells[cell] = values
        self.is_following, self._trail = False, []

    def get(self, cell: Hashable) -> Values:
        self._readers[cell][self.task] = None
        values = self.cells.get(cell, NOTHING)
        self.work_left -= 1 + len(values)
        if self.work_left < 0:
            raise _OutOfWork
        return values

    def add(self, cell: Hashable, values: Values) -> Values:
        """Returns those that are new there."""
        known = self.cells.get(cell, NOTHING)
        fresh = values - known
        if fresh:
            if self.is_following:
                self._trail.append((cell, known))
            self.cells[cell] = known | fresh
            for task in self._readers.get(cell, ()):
                self.schedule(task)
        return fresh

    def value(
        self,
        kind: Kind,
        site: ast.AST | None = None,
        label: str = "",
        of: Value | None = None,
        is_marked: bool = False,
        in_marked_call: bool = False,
    ) -> Value:
        traits = kind, site, label, of, is_marked, in_marked_call
        if (found := self._values.get(traits)) is None:
            found = self._values[traits] = Value(len(self._values) + 1).describe(_Traits(*traits))
        return found

    def like(self, value: Value, **changes: Any) -> Value:
        return self.value(*value.traits._replace(**changes))

    def new(self, kind: Kind, site: ast.AST, label: str = "", is_marked: bool = False) -> Value:
        if is_marked and label != VIEW:
            return self.value(kind, None, label, None, True)  # Nothing tells these apart, and fewer values are quicker.
        return self.value(kind, site, label, None, is_marked, self.task.in_marked_call)

    def put(self, holder: Value, part: Hashable, values: Values) -> None:
        self.add((holder, part), values)
        for value in self.add((holder, Part.EVERYTHING), values):
            if value.kind > Kind.PLAIN:
                self.add((value, Part.HOLDERS), frozenset({holder}))
                if value.is_marked or self.cells.get((value, Part.CARRIES)):
                    self.taint(holder)
                if self.cells.get((holder, Part.ESCAPED)):
                    self._escape(value, self.escapes[holder])

    def taint(self, value: Value) -> None:
        """From now on it holds a followed value, and so does whatever holds it."""
        waiting = [value]
        while waiting:
            value = waiting.pop()
            if self.add((value, Part.CARRIES), PLAIN):
                if self.cells.get((value, Part.ESCAPED)):
                    self._record(self.escapes[value])
                waiting += self.cells.get((value, Part.HOLDERS), ())

    def carries(self, values: Collection[Value]) -> bool:
        if not self.is_following:
            self._watched[self.task].update(values)
            self.work_left -= len(values)
            return False
        # Every cell is read, so that a change to any of them brings the task back.
        found = [value.is_marked or self.get((value, Part.CARRIES)) for value in values if value.kind > Kind.PLAIN]
        return any(found)

    def storages(self, values: Iterable[Value]) -> set[Value]:
        """The values, with all that they are views of."""
        found, waiting = set(), list(values)
        while waiting:
            if (value := waiting.pop()) not in found and value.kind > Kind.PLAIN:
                found.add(value)
                waiting += self.get((value, Part.SHARES))
        return found

    def use(self, how: How, node: ast.AST, what: str) -> Use:
        return Use(how, self.task.names, node, what)

    def note(self, how: How, node: ast.AST, what: str) -> None:
        self._record(self.use(how, node, what))

    def note_for_now(self, how: How, node: ast.AST, what: str) -> None:
        self.provisional_uses.setdefault(self.task, []).append(self.use(how, node, what))

    def _record(self, use: Use) -> None:
        self.uses.setdefault((use.how, use.node), use)
        self._found.add(use.how)

    def escape(self, values: Collection[Value], use: Use) -> None:
        if not self.is_following:
            self.carries(values)
            values = [value for value in values if value not in self.escapes]
        for value in values:
            self._escape(value, use)

    def _escape(self, value: Value, use: Use) -> None:
        if value.kind <= Kind.PLAIN:
            return
        if self.carries([value]):
            self._record(use)
        if self.add((value, Part.ESCAPED), PLAIN):
            self.escapes[value] = use
            for held in self.cells.get((value, Part.EVERYTHING), NOTHING) | self.cells.get(
                (value, Part.SHARES), NOTHING
            ):
                if held.kind not in TENSORS or value.kind not in TENSORS:
                    self._escape(held, use)
            self.expose(value, use)
