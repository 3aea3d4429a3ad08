"""Follows the user's lines on every thread, and notices torch's work without patching torch."""

from __future__ import annotations

import dis
import inspect
import os
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from .conditions import Condition
from .frames import stack_of
from .guard import Guard
from .hooks import Handler, Monitoring, TraceFunction
from .loops import Loops
from .outline import Outline, outline_of
from .places import FOREIGN, USER, owner_of, path_of, torch_folder, user_stack
from .probes import Finish, Probes
from .runs import Run
from .sampler import Sampler
from .stores import TRIMS_READ
from .tensors import never_compile

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_IDLE_LINES = 200_000
"""After this many lines of plain Python, such as preparing data, lines are not followed until the next model call."""
_VALIDATION_TESTS = {
    "trainer_callback.py": ("on_step_end",),
    "training_epoch_loop.py": ("_should_check_val_fx", "_should_check_val_epoch"),
}
"""Where the Hugging Face Trainer and Lightning ask whether it is time to validate."""
_VALIDATION_PERIODS = ("eval_steps", "val_check_batch", "check_val_every_n_epoch")
_NO_OUTLINE = Outline()


class Followed:
    """What the watches of all frames share."""

    def __init__(self, guard: Guard, sampler: Sampler, loops: Loops, probes: Probes) -> None:
        self.guard, self.sampler, self.loops, self.probes = guard, sampler, loops, probes
        self.on_product: Callable[[FrameType], None] = lambda frame: None
        self.idle = 0
        self.interrupted = False


class FrameWatch:
    """The trace function of one frame. It holds no reference to the frame."""

    __slots__ = (
        "call",
        "closing",
        "entered",
        "has_failed",
        "hits",
        "line",
        "outline",
        "path",
        "probe",
        "runs",
        "shared",
        "tests",
    )

    def __init__(self, shared: Followed, frame: FrameType, hits: dict[int, int] | None) -> None:
        self.shared = shared
        self.path = path_of(frame.f_code.co_filename)
        self.hits = hits
        """None in a library's frame, where only the loops matter."""
        self.outline = _NO_OUTLINE if hits is None else outline_of(self.path)
        self.tests: dict[int, Condition] = {} if hits is None else shared.sampler.conditions.of_file(self.path, hits)
        self.entered: dict[int, int] = {}
        """When each loop last began an iteration. A loop becomes a run only at its first call into a model."""
        self.closing = self.has_failed = False
        self.line = frame.f_lineno
        self.runs: list[Run] = []
        self.call: tuple[Run, int] | None = None
        """For a handler: the run that this call is a step of, and when its work began."""
        self.probe: tuple[int, int, Finish] | None = None

    def __call__(self, frame: FrameType, event: str, argument: Any) -> FrameWatch:
        shared = self.shared
        if not shared.guard.active:
            return self
        if event == "exception":
            shared.interrupted |= argument[0] is KeyboardInterrupt
            shared.guard.run(shared.sampler.on_exception, frame, argument[1], argument[2])
            self.closing, self.has_failed = True, not issubclass(argument[0], StopIteration)
            return self
        line = frame.f_lineno if event == "line" else -1
        if self.probe is not None and not self.probe[0] <= line <= self.probe[1]:
            finish, self.probe = self.probe[2], None
            shared.guard.run(finish, frame)
        if self.hits is not None:
            self._after_line(frame, line, self.hits)
        if (self.runs or self.call) and (line > 0 or self.closing or not _is_yielding(frame)):
            self._follow_loops(frame, line)
        if line in self.outline.marked or line in self.tests:
            self._before_line(frame, line)
        self.closing = False
        self.line = line if line > 0 else self.line  # After an `await` or a `yield`, the same statement goes on.
        return self

    def _after_line(self, frame: FrameType, line: int, hits: dict[int, int]) -> None:
        shared, sampler = self.shared, self.shared.sampler
        hits[line] = hits.get(line, 0) + 1
        shared.idle += 1
        if shared.idle > _IDLE_LINES and not self.runs and self.probe is None:
            frame.f_trace_lines = False
        if sampler.stores.watches:
            shared.guard.run(sampler.stores.check, frame, self.line)
        if sampler.scale is not None and not sampler.phases.running:
            sampler.scale.book(((self.path, self.line), *user_stack(frame.f_back)))

    def _before_line(self, frame: FrameType, line: int) -> None:
        shared, outline = self.shared, self.outline
        if line in outline.loop_lines:
            self.entered[line] = time.time_ns()
        if line in outline.products:
            shared.on_product(frame)
        if line in outline.publishing:
            shared.guard.pause(shared.loops.explorer.before_publishing)
        if line in outline.trims and self.hits is not None and self.hits[line] <= TRIMS_READ:
            shared.guard.run(shared.sampler.stores.read_trim, self.path, outline.trims[line], frame)
        if self.probe is not None:
            return
        statement, test = outline.probed.get(line), self.tests.get(line)
        if statement is not None and shared.probes.wants(self.path, statement):
            finish = shared.guard.run(shared.probes.begin, self.path, statement, frame)
            self.probe = finish and (statement.line, statement.end, finish)
        elif test is not None and not test.branch.line <= self.line <= test.branch.test_end and test.wants_a_look:
            undo = shared.guard.run(test.look, frame)
            self.probe = undo and (test.branch.line, test.branch.test_end, undo)

    def _follow_loops(self, frame: FrameType, line: int) -> None:
        pause, loops = self.shared.guard.pause, self.shared.loops
        while self.runs:
            run = self.runs[-1]
            loop = run.loop
            if loop is not None and loop.line <= line <= loop.end:
                if line <= loop.header_end and run.work:
                    pause(loops.end_iteration, run, frame)
                return
            run.was_aborted = self.closing and self.has_failed
            pause(loops.end_run, self.runs.pop(), frame)
        if self.call is not None and line < 0:
            call, self.call = self.call, None
            pause(loops.end_call, *call, frame)


def _is_yielding(frame: FrameType) -> bool:
    code = frame.f_code
    names = ("YIELD_VALUE", "YIELD_FROM", "RESUME")
    following = code.co_code[frame.f_lasti + 2 : frame.f_lasti + 3] if sys.version_info < (3, 11) else b""
    steps = (code.co_code[frame.f_lasti], *(op for op in following if dis.opname[op] == "YIELD_FROM"))
    return bool(code.co_flags & _SUSPENDS) and any(dis.opname[step] in names for step in steps)


class LineTracer:
    def __init__(self, shared: Followed) -> None:
        self.shared = shared
        self._activity = shared.sampler.activity
        self._thread = threading.get_ident()
        self._handlers: dict[str, dict[str, Handler]] = {}
        self._hook: Monitoring | TraceFunction = (
            Monitoring(self._choose, self._is_dozing) if hasattr(sys, "monitoring") else TraceFunction(self._choose)
        )

    def _choose(self, filename: str) -> dict[str, Handler] | Handler:
        if owner_of(filename) is USER:
            return self._enter_user_frame
        name = os.path.basename(filename)
        if name == "hf_api.py":
            return {"create_commit": lambda _: self.shared.guard.pause(self.shared.loops.explorer.before_publishing)}
        tests: dict[str, Handler] = dict.fromkeys(_VALIDATION_TESTS.get(name, ()), self._enter_validation_test)
        return self._handlers.get(path_of(filename), tests)

    def _is_dozing(self) -> bool:
        return self.shared.idle > _IDLE_LINES

    def _own_watch(self, frame: FrameType) -> FrameWatch | None:
        watch = self._hook.watch_of(frame)
        return watch if type(watch) is FrameWatch and watch.shared is self.shared else None

    def _enter_user_frame(self, frame: FrameType) -> FrameWatch | None:
        shared, sampler = self.shared, self.shared.sampler
        sampler.memory.cuda.resume_stacks()
        if not shared.guard.active or (shared.idle > _IDLE_LINES and frame.f_trace is None):
            return None
        if sampler.stores.watches:
            shared.guard.run(sampler.stores.check, frame.f_back, None)
        if sampler.scale is not None and not sampler.phases.running:
            sampler.scale.book(user_stack(frame.f_back))
        hits = self._activity.ran.setdefault(path_of(frame.f_code.co_filename), {})
        return self._own_watch(frame) or FrameWatch(shared, frame, hits)

    def _enter_validation_test(self, frame: FrameType) -> FrameWatch:
        watch = FrameWatch(self.shared, frame, None)
        watch.tests = self.shared.sampler.conditions.of_file(watch.path, None, _VALIDATION_PERIODS)
        return watch

    def _watch_running_frames(self) -> None:
        for frame in stack_of(sys._getframe()):
            if owner_of(frame.f_code.co_filename) is USER:
                self._hook.attach(frame, self._enter_user_frame(frame))
                self._activity.ran[path_of(frame.f_code.co_filename)].setdefault(frame.f_lineno, 1)

    def start(self, handlers: dict[str, dict[str, Handler]]) -> None:
        """`handlers` names functions by their file within torch."""
        self._handlers = {os.path.join(torch_folder(), *file.split("/")): names for file, names in handlers.items()}
        for function in (*self._hook.entry_points(), FrameWatch.__call__, _Return.__call__):
            never_compile(function)  # They are also called while a compiled function runs.
        self._hook.start()
        self._watch_running_frames()

    def stop(self) -> None:
        for frame in stack_of(sys._getframe()):
            if self._own_watch(frame) is not None:
                self._hook.attach(frame, None)
        self._hook.stop()

    @property
    def installed(self) -> bool:
        return self._hook.installed

    def on_first_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def unfollowed_threads(self) -> list[dict[str, Any]]:
        stacks = (user_stack(frame) for thread, frame in sys._current_frames().items() if thread in self._hook.missed)
        return [{"path": stack[-1][0], "line": stack[-1][1], "what": "thread"} for stack in stacks if stack]

    def follow_this_thread(self, _: object = None) -> None:
        """For autograd's device threads, where the user's backward hooks and functions run."""
        if not self.on_first_thread() and self.shared.guard.active:
            self._hook.join_thread()

    def at_end_of_thread(self, frame: FrameType, action: Callable[[], None]) -> None:
        first = stack_of(frame)[0]
        self._hook.attach(first, on_return(first, lambda *_: action()), lines=False)

    def skip_calls_within(self, frame: FrameType) -> None:
        self._hook.skip_calls_within(frame)

    def innermost_run(self, frame: FrameType) -> Run | None:
        watches = (self._own_watch(caller) for caller in reversed(stack_of(frame)))
        return next((watch.runs[-1] for watch in watches if watch is not None and watch.runs), None)

    def _watch(self, frame: FrameType) -> FrameWatch:
        watch = self._own_watch(frame)
        if watch is None:
            watch = FrameWatch(self.shared, frame, None)
            self._hook.attach(frame, watch)
        return watch

    def runs_at(self, frame: FrameType) -> list[Run]:
        """Every run that work at `frame` belongs to, outermost first. Those that are new are begun."""
        loops = self.shared.loops
        dozed, self.shared.idle = self._is_dozing(), 0
        if dozed:
            self._hook.wake()
            self._watch_running_frames()
        frames = [caller for caller in stack_of(frame) if owner_of(caller.f_code.co_filename) is not FOREIGN]
        self._activity.names.update(f.f_code.co_name for f in frames if owner_of(f.f_code.co_filename) is USER)
        around: list[tuple[FrameType, Any]] = []
        for caller in frames:
            is_consumed = bool(around and caller.f_code.co_flags & inspect.CO_GENERATOR)
            found = (loop for loop in outline_of(path_of(caller.f_code.co_filename)).loops if loop.surrounds(caller))
            around += [(caller, loop) for loop in found if not (is_consumed and loop.yields)]
        outside = frames[: frames.index(around[0][0]) + 1] if around else frames
        runs = [loops.explicit] if loops.explicit else self._handler_runs(outside, bool(around))
        for caller, loop in around:
            watch = self._watch(caller)
            run = next((run for run in watch.runs if run.loop == loop), None)
            if run is None:
                run = loops.begin(watch.path, loop, caller, runs[-1] if runs else None, watch.entered.get(loop.line))
                watch.runs.append(run)
            runs.append(run)
        return runs if around or loops.explicit else runs + loops.outside_any()

    def _handler_runs(self, frames: list[FrameType], has_loop: bool) -> list[Run]:
        """A thread pool, an event loop or a server calls a handler from a loop that cannot be followed."""
        functions = [f for f in frames if owner_of(f.f_code.co_filename) is USER and f.f_code.co_name[0] != "<"]
        called = [function for function in functions if _is_called_by_a_library(function)]
        if not called and not has_loop and not self._activity.optimizers:
            called = functions  # As by `map(predict, batches)`.
        if not called:
            return []
        watch = self._watch(called[-1])
        watch.call = watch.call or (self.shared.loops.of_handler(called[-1]), time.time_ns())
        return [watch.call[0]]


def _is_called_by_a_library(frame: FrameType) -> bool:
    caller = frame.f_back
    while caller is not None and path_of(caller.f_code.co_filename).startswith(torch_folder()):
        caller = caller.f_back  # A decorator, such as `no_grad`.
    return caller is None or owner_of(caller.f_code.co_filename) is not USER


class _Return:
    def __init__(self, callback: Callable[[FrameType, Any], None]) -> None:
        self._callback = callback

    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "return":
            self._callback(frame, argument)


def on_return(frame: FrameType, callback: Callable[[FrameType, Any], None]) -> Any:
    """A trace function that reports only the frame's end, with its result, which is None after an exception."""
    frame.f_trace_lines = False
    return _Return(callback)
