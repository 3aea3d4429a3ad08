"""Follows the user's lines, and notices torch's work without patching torch."""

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
from .hooks import Handler, Monitoring, TraceFunction
from .outline import Loop, outline_of
from .peak import BACKWARD
from .places import FOREIGN, USER, owner_of, path_of, torch_folder
from .probes import Finish
from .runs import Coverage, Run

if TYPE_CHECKING:
    from .session import Session

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_IDLE_LINES = 200_000
"""After this many lines of plain Python, such as preparing data, lines are not followed until the next model call."""


class FrameWatch:
    """The trace function of one frame. It holds no reference to the frame."""

    __slots__ = (
        "closing",
        "entered",
        "hits",
        "line",
        "loop_lines",
        "path",
        "probe",
        "probed",
        "products",
        "runs",
        "session",
    )

    def __init__(self, session: Session, frame: FrameType, hits: dict[int, int] | None) -> None:
        self.session = session
        self.path = path_of(frame.f_code.co_filename)
        self.hits = hits
        """None in a library's frame, where only the loops matter."""
        self.probed = {} if hits is None else outline_of(self.path).probed
        self.loop_lines = set() if hits is None else outline_of(self.path).loop_lines
        self.products = set() if hits is None else outline_of(self.path).products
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
        if line in self.products:
            session.work.on_product(frame)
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
        self._handlers = {os.path.join(torch_folder(), *file.split("/")): names for file, names in handlers.items()}
        self._hook: Monitoring | TraceFunction = (
            Monitoring(self._choose, self._is_dozing, lambda: BACKWARD in session.phases.running)
            if hasattr(sys, "monitoring")
            else TraceFunction(self._choose)
        )

    def _choose(self, filename: str) -> dict[str, Handler] | Handler:
        return self._enter_user_frame if owner_of(filename) is USER else self._handlers.get(path_of(filename), {})

    def _is_dozing(self) -> bool:
        return self.idle > _IDLE_LINES

    def _own_watch(self, frame: FrameType) -> FrameWatch | None:
        watch = self._hook.watch_of(frame)
        return watch if type(watch) is FrameWatch and watch.session is self._session else None

    def _enter_user_frame(self, frame: FrameType) -> FrameWatch | None:
        session = self._session
        if not session.active or (self.idle > _IDLE_LINES and frame.f_trace is None):
            return None
        if session.stores.watches:
            session.guarded(session.stores.check, frame.f_back, None)
        hits = self.ran.setdefault(path_of(frame.f_code.co_filename), {})
        return self._own_watch(frame) or FrameWatch(session, frame, hits)

    def _watch_running_frames(self) -> None:
        for frame in stack_of(sys._getframe()):
            if owner_of(frame.f_code.co_filename) is USER:
                self._hook.attach(frame, self._enter_user_frame(frame))
                self.ran[path_of(frame.f_code.co_filename)].setdefault(frame.f_lineno, 1)

    def start(self) -> None:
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

    def on_own_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def follow_this_thread(self, _: object = None) -> None:
        """For autograd's device threads, where the user's backward hooks and functions run."""
        if not self.on_own_thread() and self._session.active:
            self._hook.join_thread()

    def new_loops(self, frame: FrameType) -> list[tuple[FrameWatch, Loop, FrameType]]:
        """The loops that the stack is inside and that have no run yet, outermost first."""
        found: list[tuple[FrameWatch, Loop, FrameType]] = []
        dozed, self.idle = self._is_dozing(), 0
        if dozed:
            self._hook.wake()
            self._watch_running_frames()
        for caller in stack_of(frame):
            code = caller.f_code
            # A generator's iterations are those of the loop that consumes it, if there is one.
            consumed = code.co_flags & inspect.CO_GENERATOR and (found or self._session.runs)
            if owner_of(code.co_filename) is FOREIGN or consumed:
                continue
            loops = [loop for loop in outline_of(path_of(code.co_filename)).loops if loop.surrounds(caller)]
            if loops:
                watch = self._own_watch(caller)
                if watch is None:
                    watch = FrameWatch(self._session, caller, None)
                    self._hook.attach(caller, watch)
                found += [(watch, loop, caller) for loop in loops if all(run.loop != loop for run in watch.runs)]
        return found


def on_return(frame: FrameType, callback: Callable[[FrameType, Any], None]) -> Any:
    """A trace function that reports only the frame's end, with its result, which is None after an exception."""
    frame.f_trace_lines = False

    def watch(frame: FrameType, event: str, argument: Any) -> None:
        if event == "return":
            callback(frame, argument)

    return watch
