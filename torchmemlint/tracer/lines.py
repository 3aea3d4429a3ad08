"""The trace function: follows the user's lines, and notices torch's work without patching torch."""

from __future__ import annotations

import dis
import inspect
import os
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

from .frames import stack_of
from .outline import Loop, outline_of
from .places import FOREIGN, USER, owner_of, path_of, torch_folder
from .probes import Finish
from .runs import Coverage, Run

if TYPE_CHECKING:
    from .session import Session

Handler = Callable[[FrameType], Any]
"""Gets a frame that is starting; may return a trace function for it."""
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_IDLE_LINES = 200_000
"""After this many lines of plain Python, such as preparing data, lines are not followed until the next model call."""
_IGNORED: dict[str, Handler] = {}


class FrameWatch:
    """The trace function of one frame. It holds no reference to the frame."""

    __slots__ = ("closing", "entered", "hits", "line", "loop_lines", "path", "probe", "probed", "runs", "session")

    def __init__(self, session: Session, frame: FrameType, hits: dict[int, int] | None) -> None:
        self.session = session
        self.path = path_of(frame.f_code.co_filename)
        self.hits = hits
        """None in a library's frame, where only the loops matter."""
        self.probed = {} if hits is None else outline_of(self.path).probed
        self.loop_lines = set() if hits is None else outline_of(self.path).loop_lines
        self.entered: dict[int, int] = {}
        """When each loop last began an iteration. A loop becomes a run only at its first call into a model."""
        self.closing = False
        self.line = frame.f_lineno
        self.runs: list[Run] = []
        self.probe: tuple[int, int, Finish] | None = None

    def __call__(self, frame: FrameType, event: str, argument: Any) -> FrameWatch:
        session = self.session
        if not session.active:
            return self
        if event == "exception":
            session.guarded(session.on_exception, frame, argument[1], argument[2])
            self.closing = True
            return self
        line = frame.f_lineno if event == "line" else -1
        hits = self.hits
        if hits is not None:
            hits[line] = hits.get(line, 0) + 1
            lines = session.lines
            lines.idle += 1
            if lines.idle > _IDLE_LINES and not self.runs and self.probe is None:
                frame.f_trace_lines = False
            if session.stores.watches:
                session.guarded(session.stores.check, frame, self.line)
            if self.probe is not None and not self.probe[0] <= line <= self.probe[1]:
                finish, self.probe = self.probe[2], None
                session.guarded(finish, frame)
        if self.runs and (line > 0 or self.closing or not _is_yielding(frame)):
            self._follow_loops(frame, line)
        self.closing = False
        if line in self.loop_lines:
            self.entered[line] = time.time_ns()
        if line in self.probed and self.probe is None and session.probes.wants(self.path, self.probed[line]):
            statement = self.probed[line]
            finish = session.guarded(session.probes.begin, self.path, statement, frame)
            self.probe = finish and (statement.line, statement.end, finish)
        self.line = line
        return self

    def _follow_loops(self, frame: FrameType, line: int) -> None:
        while self.runs:
            run = self.runs[-1]
            loop = run.loop
            if loop is not None and loop.line <= line <= loop.end:
                if line <= loop.header_end and run.work:
                    self.session.paused(self.session.end_iteration, run, frame)
                return
            self.session.paused(self.session.end_run, self.runs.pop(), frame)


def _is_yielding(frame: FrameType) -> bool:
    code = frame.f_code
    return bool(code.co_flags & _SUSPENDS) and dis.opname[code.co_code[frame.f_lasti]] in ("YIELD_VALUE", "RESUME")


class LineTracer:
    def __init__(self, session: Session, handlers: dict[str, dict[str, Handler]]) -> None:
        """`handlers` names functions by their file within torch."""
        self.ran: Coverage = {}
        self.idle = 0
        self._session = session
        self._thread = threading.get_ident()
        self._previous: Any = None
        self._handlers = {os.path.join(torch_folder(), *file.split("/")): names for file, names in handlers.items()}
        files: dict[str, dict[str, Handler] | None] = {}
        classify, enter = self._classify, self._enter_user_frame

        def on_call(frame: FrameType, event: str, argument: Any) -> Any:
            code = frame.f_code
            try:
                names = files[code.co_filename]
            except KeyError:
                names = files[code.co_filename] = classify(code.co_filename)
            if names is _IGNORED:
                return None
            if names is None:
                return enter(frame) if self.idle <= _IDLE_LINES or frame.f_trace else None
            handler = names.get(code.co_name)
            return None if handler is None else handler(frame)

        self._on_call = on_call

    def _classify(self, filename: str) -> dict[str, Handler] | None:
        return None if owner_of(filename) is USER else self._handlers.get(path_of(filename), _IGNORED)

    def _enter_user_frame(self, frame: FrameType) -> FrameWatch | None:
        session = self._session
        if not session.active:
            return None
        if session.stores.watches:
            session.guarded(session.stores.check, frame.f_back, None)
        resumed = frame.f_trace
        if type(resumed) is FrameWatch and resumed.session is session:
            return resumed
        return FrameWatch(session, frame, self.ran.setdefault(path_of(frame.f_code.co_filename), {}))

    def start(self) -> None:
        self._previous = sys.gettrace()
        for frame in stack_of(sys._getframe()):
            if owner_of(frame.f_code.co_filename) is USER:
                watch = frame.f_trace = self._enter_user_frame(frame)
                if watch is not None and watch.hits is not None:
                    watch.hits[frame.f_lineno] = 1
        sys.settrace(self._on_call)

    def stop(self) -> None:
        if self.installed:
            sys.settrace(self._previous)
        for frame in stack_of(sys._getframe()):
            if type(frame.f_trace) is FrameWatch:
                frame.f_trace = None

    @property
    def installed(self) -> bool:
        return sys.gettrace() is self._on_call

    def on_own_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def follow_this_thread(self, _: object = None) -> None:
        """For autograd's device threads, where the user's backward hooks and functions run."""
        if not self.on_own_thread() and self._session.active:
            sys.settrace(self._on_call)

    def new_loops(self, frame: FrameType) -> list[tuple[FrameWatch, Loop, FrameType]]:
        """The loops that the stack is inside and that have no run yet, outermost first."""
        found: list[tuple[FrameWatch, Loop, FrameType]] = []
        dozed, self.idle = self.idle > _IDLE_LINES, 0
        for caller in stack_of(frame):
            code = caller.f_code
            if dozed and owner_of(code.co_filename) is USER:
                caller.f_trace, caller.f_trace_lines = self._enter_user_frame(caller), True
            # A generator's iterations are those of the loop that consumes it, if there is one.
            consumed = code.co_flags & inspect.CO_GENERATOR and (found or self._session.runs)
            if owner_of(code.co_filename) is FOREIGN or consumed:
                continue
            loops = [loop for loop in outline_of(path_of(code.co_filename)).loops if loop.surrounds(caller)]
            if loops:
                watch = caller.f_trace
                if type(watch) is not FrameWatch or watch.session is not self._session:
                    watch = caller.f_trace = FrameWatch(self._session, caller, None)
                found += [(watch, loop, caller) for loop in loops if all(run.loop != loop for run in watch.runs)]
        return found


def on_return(frame: FrameType, callback: Callable[[FrameType, Any], None]) -> Any:
    """A trace function that reports only the frame's end, with its result, which is None after an exception."""
    frame.f_trace_lines = False

    def watch(frame: FrameType, event: str, argument: Any) -> None:
        if event == "return":
            callback(frame, argument)

    return watch
