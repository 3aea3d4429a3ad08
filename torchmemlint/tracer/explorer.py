"""Takes a program past its first steps: to the code that runs every Nth step, to validation, and round outer loops.

Each run of a loop has a tour, a generator that is resumed after each step. What the tours decide depends on the clock,
so it is noted as moves, and a later run that is given those moves makes the same ones.
"""

from __future__ import annotations

import collections
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from .conditions import OFTEN_ENOUGH, Condition, Conditions
from .frames import variables_of
from .guard import Guard
from .iterators import end_loop
from .landmarks import Landmark, has_run, unreached
from .objects import set_attribute
from .peak import BACKWARD, FORWARD, OPTIMIZER_STEP
from .places import USER, is_framework, owner_of
from .runs import Run
from .sampler import Sampler
from .settings import EXPLORING_SECONDS, Settings
from .stopping import host_is_filling, last_step, place_in_job
from .stretch import MIN_SAMPLES

CUT, STOP, FORCE, SPLIT, SAMPLE, WEIGH = "cut", "stop", "force", "split", "sample", "weigh"
_LATER_SAMPLES = 4
_OUTER_STEPS = 4
_STEPS_IN_LATER_PASSES = (4, 2)
_STEPS_FOR_AN_IDLE_OPTIMIZER = 10
_BATCHES_A_WORKER = 6
_WEIGHINGS, _STEPS_A_WEIGHING = 6, 3
_BRIEFLY, _A_WHILE, _LONG = 3, 8, 15
"""Seconds to wait for a branch, for a goal or a pass without training, and for training to begin."""
_STEPS_WITHOUT_A_CLOCK = 32
_TIME_STEPS_WITHOUT_A_CLOCK = 2048
_ENDED = -1

Suspects = Callable[[list[str]], list[tuple[str, int, int]]]
"""For some files, the first and last line of each statement that `check` reports."""
Tour = Iterator[None]


class Explorer:
    def __init__(
        self, settings: Settings, guard: Guard, sampler: Sampler, conditions: Conditions, stop: Callable[[], None]
    ) -> None:
        self.moves: list[tuple[str, str, list[str]]] = []
        self.cuts: dict[object, dict[str, Any]] = {}
        self.ended_by: str | None = None
        self.suspects: Suspects = lambda files: []
        self.on_settled: Callable[[], None] = lambda: None
        """Called when there is enough for a report, so that a program that then waits for ever can be ended."""
        self._settings, self._guard, self._sampler, self._conditions = settings, guard, sampler, conditions
        self._stop = stop
        self._activity = sampler.activity
        self._tours: dict[Run, tuple[object, Tour]] = {}
        self._spent: collections.Counter[object] = collections.Counter()
        self._began: float | None = None
        self._settled = False
        self._suspected: tuple[int, list[tuple[str, int, int]]] = (0, [])
        self._frame: Any = None
        self._plan: dict[str, list[tuple[str, list[str]]]] | None = None
        self._planned_work = 0

    @property
    def has_interfered(self) -> bool:
        return any(move in (CUT, FORCE) for _, move, _ in self.moves)

    def after_step(self, run: Run, frame: FrameType) -> None:
        self._began = self._began or time.monotonic()
        self._frame = frame
        try:
            if self._follows_plan(run, run.iteration):
                return
            if self._tours.get(run, (None,))[0] is not run.stretches[0]:  # It starts over when its steps change.
                self._tours[run] = run.stretches[0], self._tour(run)
            if self._settled and self._has_clock and time.monotonic() - self._began > EXPLORING_SECONDS:
                self._end(run, "time")
            elif host_is_filling(run) and run.steps >= self._needed(run):
                self._end(run, "memory")
            next(self._tours[run][1], None)
        finally:
            self._frame = None

    def after_run(self, run: Run) -> None:
        self._tours.pop(run, None)
        self._spent[run.key] += run.seconds  # type: ignore[assignment]
        self._release(run)
        if run.was_aborted:
            return  # The exception has yet to show whether it ends the program.
        if not self._follows_plan(run, _ENDED) and self.cuts and self._is_outermost(run) and not self._goals():
            self._end(run, "enough")  # What follows would save or publish a model that has hardly been trained.

    def before_publishing(self) -> None:
        if self.has_interfered:
            self.ended_by = "publishing"
            self._stop()

    def _follows_plan(self, run: Run, iteration: int) -> bool:
        """An edit may take the program further than the planned run got, and from there it is explored afresh."""
        if self._plan is None:
            plan = self._settings.plans.get(str(place_in_job()["rank"]), {"moves": [], "work": -1})
            self._plan, self._planned_work = collections.defaultdict(list), plan["work"]
            for moment, move, tests in plan["moves"]:
                self._plan[moment].append((move, tests))
        for move, tests in self._plan.pop(f"{run.name}@{iteration}", ()):
            self._make(run, move, tests)
        work = sum(self._activity.counts.values())
        if work >= self._planned_work >= 0:
            self._settle()
        # Moves are left over where an edit has split a step into several, or has made a loop too short for them.
        return work <= self._planned_work * (4 if self._plan else 1)

    def _make(self, run: Run, move: str, tests: list[str] | None = None) -> bool:
        if move == CUT and not self._cut(run):
            return False
        self.moves.append((f"{run.name}@{_ENDED if run.finished else run.iteration}", move, tests or []))
        if move == STOP:
            self.ended_by = self.ended_by or "enough"
            self._stop()
        elif move == FORCE:
            self._release(run)
            run.forced = [condition for condition in self._conditions if condition.branch.text in (tests or ())]
            for condition in run.forced:
                condition.forced = True
        elif move in (SPLIT, WEIGH):
            self._sampler.split(run, weighs_host=move == WEIGH)
        elif move == SAMPLE:
            self._sampler.sample(run, self._frame)
        return True

    def _release(self, run: Run) -> None:
        for condition in run.forced:
            condition.forced = False
        run.forced = []

    def _end(self, run: Run, why: str) -> None:
        self.ended_by = why
        self._make(run, STOP)

    def _cut(self, run: Run) -> bool:
        """Another library's loop may be filling a cache, and another thread's may be emptying a queue."""
        is_users = owner_of(run.path) is USER
        is_safe = (is_users or is_framework(run.path)) and threading.current_thread() is threading.main_thread()
        if run.loop is None or not (is_safe or run.kind == OPTIMIZER_STEP):
            return False
        if run.loop.is_while:
            # Ignite starts a loader that has ended anew, so its engine is asked to end the epoch.
            engine = variables_of(self._frame).get("self")
            if is_users or not (set_attribute(engine, "should_terminate_single_epoch", True) or run.end_loader()):
                return False
        elif not end_loop(self._frame):
            return False
        if run.length != run.iteration:
            cut = {"path": run.path, "line": run.loop.line, "stack": run.stack, "kind": run.kind, "length": run.length}
            self.cuts.setdefault(run.key, {**cut, "iterations": run.iteration})
        return True

    @property
    def _has_clock(self) -> bool:
        """Ranks must all decide alike, or one would wait for ever for the others, so they go by counts alone."""
        return place_in_job()["world_size"] == 1

    def _trains(self, run: Run) -> bool:
        return run.kind == OPTIMIZER_STEP or (run.kind == BACKWARD and not self._activity.optimizers)

    @staticmethod
    def _is_outermost(run: Run) -> bool:
        """A function that a library has called once, such as a decorated `main`, is no loop."""
        parent = run.parent
        return parent is None or (parent.loop is None and not parent.iteration and parent.on_main_thread)

    def _needed(self, run: Run) -> int:
        if run.earlier_passes and self._trains(run):
            return _STEPS_IN_LATER_PASSES[run.earlier_passes > 1 or run.encloses_training]
        return _OUTER_STEPS if run.encloses_training else last_step(self._settings) or MIN_SAMPLES

    def _goals(self) -> list[Landmark]:
        ran = self._activity.ran
        if len(ran) != self._suspected[0]:
            self._suspected = len(ran), self.suspects(list(ran))
        suspects = (
            Landmark(p, line, "") for p, line, end in self._suspected[1] if not has_run(ran.get(p, {}), line, end)
        )
        return [*unreached(ran, self._activity.names), *suspects]

    def _tour(self, run: Run) -> Tour:
        while run.steps < self._needed(run):
            yield
        for _ in range(_STEPS_FOR_AN_IDLE_OPTIMIZER if self._trains(run) and not run.earlier_passes else 0):
            if not self._activity.has_idle_optimizer or run.encloses_training:
                break
            yield
        if self._trains(run) or not self._activity.may_train:
            self._settle()
        if run.sampled and not run.earlier_passes and not run.is_part_of_a_step:
            yield from self._force_rare_code(run)
            if self._has_clock:
                yield from self._await_rare_code(run)
                yield from self._await_workers(run)
                yield from self._weigh_host(run)
        yield from self._leave(run)

    def _settle(self) -> None:
        if not self._settled:
            self._settled = True
            self.on_settled()

    def _tested_in(self, run: Run) -> list[Condition]:
        return [c for c in self._conditions if c.tested - run.tested_before.get(c, 0) >= OFTEN_ENOUGH - 1]

    def _tests_to_force(self, run: Run) -> list[str]:
        left = run.length - run.iteration if run.length and self._is_outermost(run) else None
        tests = []
        for condition in self._tested_in(run):
            to_go = condition.steps_to_go
            is_ahead = left is None or to_go is None or run.encloses_training or to_go <= left
            is_rare = condition.came_true < OFTEN_ENOUGH and condition.period != 1
            if condition.branch.may_force and is_rare and is_ahead:
                is_mark = to_go is not None and self._has_clock and self._hides_a_goal(condition)
                tests += [condition.branch.text] * (condition.is_periodic or is_mark)
        return tests

    def _force_rare_code(self, run: Run) -> Tour:
        """A second round is for a test that is reached only once another has come true."""
        forced: list[str] = []
        for is_first in (True, False):
            tests = [test for test in self._tests_to_force(run) if test not in forced]
            if not (tests if self._has_clock else is_first and self._trains(run)):
                break
            forced = forced + tests
            self._make(run, FORCE, forced)
            self._make(run, SPLIT)
            for _ in range(_LATER_SAMPLES):
                yield
                self._make(run, SAMPLE)
        if forced:
            self._make(run, FORCE, [])

    def _hides_a_goal(self, condition: Condition) -> bool:
        arms = condition.rare_arms()
        return any(goal.path == condition.path and a <= goal.line <= b for a, b in arms for goal in self._goals())

    def _await_rare_code(self, run: Run) -> Tour:
        """Samples after each step in which such a branch ran, so that what it stores shows as steady growth."""
        awaited = [(c, arm) for c in self._tested_in(run) if c.may_turn for arm in c.rare_arms()]
        awaited = [(c, arm) for c, arm in awaited if arm[0] > c.branch.test_end and self._is_in_reach(c, run)]
        is_urgent = any(self._hides_a_goal(c) or not c.branch.evicts.isdisjoint(run.growing) for c, _ in awaited)
        deadline, samples = time.monotonic() + (_A_WHILE if is_urgent else _BRIEFLY), 0
        while awaited and time.monotonic() < deadline:
            before = [c.runs_of(arm) for c, arm in awaited]
            yield
            ran = [pair for pair, count in zip(awaited, before, strict=True) if pair[0].runs_of(pair[1]) > count]
            if ran:
                if samples % _LATER_SAMPLES == 0:
                    self._make(run, SPLIT)
                self._make(run, SAMPLE)
                samples += 1
                if samples % _LATER_SAMPLES == 0:
                    awaited = [(c, arm) for c, arm in awaited if arm in c.rare_arms()]

    @staticmethod
    def _is_in_reach(condition: Condition, run: Run) -> bool:
        to_go = condition.steps_to_go
        return to_go is None or to_go * run.seconds / run.iteration < _BRIEFLY

    def _await_workers(self, run: Run) -> Tour:
        deadline = time.monotonic() + _A_WHILE
        while run.workers and run.batches < _BATCHES_A_WORKER * run.workers and time.monotonic() < deadline:
            if run.stretch is run.stretches[0] and self._trains(run):
                self._make(run, SPLIT)
            yield

    def _weigh_host(self, run: Run) -> Tour:
        if not self._sampler.suspects_the_host(run) or run.encloses_training:
            return
        deadline = time.monotonic() + _A_WHILE
        self._make(run, WEIGH)
        for weighing in range(_WEIGHINGS):
            self._make(run, SAMPLE)
            for _ in (
                range(_STEPS_A_WEIGHING if time.monotonic() < deadline else 1) if weighing < _WEIGHINGS - 1 else ()
            ):
                yield
        self._make(run, SPLIT)

    def _leave(self, run: Run) -> Tour:
        is_outermost = self._is_outermost(run)
        if not self._trains(run) and (not is_outermost or self._activity.may_train or self._goals()):
            # The program may count on a result for each sample, so such a loop is cut only if it is slow.
            patience = _LONG if self._activity.may_train and not self._activity.counts[BACKWARD] else _A_WHILE
            while self._spent[run.key] + run.seconds < patience if self._has_clock else self._is_short(run):
                yield
            self._settle()
        is_last = is_outermost or (run.parent is not None and run.parent.loop is None and run.kind == FORWARD)
        is_last = is_last and not (run.parent and run.parent.iteration)
        yield from self._await_other_threads(run) if is_last else ()
        if is_last and not (self._has_clock and self._goals()):
            self._end(run, "enough")
        deadline = time.monotonic() + _A_WHILE
        while not self._make(run, CUT):  # It takes a few steps to tell which loader a `while` loop draws on.
            if not (time.monotonic() < deadline if self._has_clock else self._is_short(run)):
                self._end(run, "uncut")
            yield

    @staticmethod
    def _is_short(run: Run) -> bool:
        return run.steps < (_TIME_STEPS_WITHOUT_A_CLOCK if run.is_part_of_a_step else _STEPS_WITHOUT_A_CLOCK)

    def _await_other_threads(self, run: Run) -> Tour:
        deadline = time.monotonic() + _BRIEFLY
        while self._has_clock and time.monotonic() < deadline:
            if not any(0 < other.steps < self._needed(other) for other in self._activity.live if other is not run):
                return
            yield
