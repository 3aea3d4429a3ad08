"""Two ways to get the events of chosen frames, both in the form that `sys.settrace` gives them."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

Watch = Callable[[FrameType, str, Any], Any]
Handler = Callable[[FrameType], "Watch | None"]
"""Gets a frame that is starting; may return what is to watch it."""
Chooser = Callable[[str], "dict[str, Handler] | Handler"]
"""For a file: a handler for all of its functions, or handlers by function name."""

_TOOL_IDS = (4, 3)


class TraceFunction:
    """Before Python 3.12. Every call in the thread passes through it, so the common path is short."""

    def __init__(self, choose: Chooser) -> None:
        self.missed: set[int] = set()
        """The threads that were running before, which a trace function cannot be put into."""
        self._previous: Any = None
        self._previous_for_threads: Any = None
        files: dict[str, Any] = {}

        def on_call(frame: FrameType, event: str, argument: Any) -> Any:
            code = frame.f_code
            try:
                chosen = files[code.co_filename]
            except KeyError:
                chosen = files[code.co_filename] = choose(code.co_filename)
            if not chosen:
                return None
            handler = chosen.get(code.co_name) if type(chosen) is dict else chosen
            return handler and handler(frame)

        self._on_call = on_call

    def entry_points(self) -> list[Callable[..., Any]]:
        return [self._on_call]

    def start(self) -> None:
        self.missed = sys._current_frames().keys() - {threading.get_ident()}
        self._previous, self._previous_for_threads = sys.gettrace(), threading.gettrace()
        threading.settrace(self._on_call)
        sys.settrace(self._on_call)

    def stop(self) -> None:
        threading.settrace(self._previous_for_threads)
        if self.installed:
            sys.settrace(self._previous)

    @property
    def installed(self) -> bool:
        return sys.gettrace() is self._on_call

    def join_thread(self) -> None:
        sys.settrace(self._on_call)

    def watch_of(self, frame: FrameType) -> Watch | None:
        return frame.f_trace

    def attach(self, frame: FrameType, watch: Watch | None, lines: bool = True) -> None:
        frame.f_trace, frame.f_trace_lines = watch, lines

    def skip_calls_within(self, frame: FrameType) -> None:
        """Nothing to gain: Python has made the frame before this is asked."""

    def wake(self) -> None:
        """Nothing to do: only frames are ever muted."""


class Monitoring:
    """From Python 3.12, where `sys.settrace` slows every line of every library, and this costs them nothing."""

    installed = True

    def __init__(self, choose: Chooser, is_dozing: Callable[[], bool]) -> None:
        self.missed: set[int] = set()
        self._api: Any = vars(sys)["monitoring"]
        self._choose, self._is_dozing = functools.cache(choose), is_dozing
        self._tool = -1
        self._watches: dict[int, Watch] = {}
        self._codes: dict[int, CodeType] = {}
        self._skipped: CodeType | None = None
        self._depths: dict[int, int] = {}
        """By thread, the calls of `_skipped` that are running within the one that is watched."""

    def entry_points(self) -> list[Callable[..., Any]]:
        return list(self._callbacks().values())

    def _callbacks(self) -> dict[int, Callable[..., Any]]:
        events = self._api.events
        return {
            events.PY_START: self._on_start,
            events.LINE: self._on_line,
            events.JUMP: self._on_jump,
            events.PY_YIELD: self._on_yield,
            events.PY_RESUME: self._on_resume,
            events.PY_RETURN: self._on_return,
            events.PY_UNWIND: self._on_unwind,
            events.RAISE: self._on_raise,
        }

    def start(self) -> None:
        api = self._api
        self._tool = next((tool for tool in _TOOL_IDS if api.get_tool(tool) is None), _TOOL_IDS[0])
        api.use_tool_id(self._tool, "torchmemlint")
        for event, callback in self._callbacks().items():
            api.register_callback(self._tool, event, callback)
        api.set_events(self._tool, api.events.PY_START | api.events.PY_UNWIND | api.events.RAISE)
        self.wake()

    def stop(self) -> None:
        api = self._api
        api.set_events(self._tool, 0)
        for code in self._codes.values():
            api.set_local_events(self._tool, code, 0)
        for event in self._callbacks():
            api.register_callback(self._tool, event, None)
        api.free_tool_id(self._tool)
        self._watches.clear()
        self._codes.clear()
        self._depths.clear()

    def join_thread(self) -> None:
        """Nothing to do: monitoring covers every thread."""

    def watch_of(self, frame: FrameType) -> Watch | None:
        return self._watches.get(id(frame))

    def attach(self, frame: FrameType, watch: Watch | None, lines: bool = True) -> None:
        if watch is None:
            self._watches.pop(id(frame), None)
            return
        self._watches[id(frame)] = watch
        frame.f_trace_lines = lines
        code, events = frame.f_code, self._api.events
        if id(code) not in self._codes:
            self._codes[id(code)] = code
            wanted = events.PY_RETURN | (events.LINE | events.JUMP | events.PY_YIELD | events.PY_RESUME if lines else 0)
            self._api.set_local_events(self._tool, code, wanted)

    def skip_calls_within(self, frame: FrameType) -> None:
        """Until this watched frame ends, its thread's calls of the same function are only counted.

        Most of an event's cost is in asking for its frame, and a model calls hundreds of modules.
        """
        self._skipped = frame.f_code
        self._depths[threading.get_ident()] = 0

    def wake(self) -> None:
        self._api.restart_events()

    def _on_start(self, code: CodeType, offset: int) -> Any:
        if code is self._skipped and (thread := threading.get_ident()) in self._depths:
            self._depths[thread] += 1
            return None
        chosen = self._choose(code.co_filename)
        handler = chosen.get(code.co_name) if isinstance(chosen, dict) else chosen
        if handler is None or (handler is chosen and self._is_dozing()):
            return self._api.DISABLE
        frame = sys._getframe(1)
        self._watches.pop(id(frame), None)
        watch = handler(frame)
        if watch is not None:
            self.attach(frame, watch, frame.f_trace_lines)
        return None

    def _on_resume(self, code: CodeType, offset: int) -> Any:
        """A trace function takes this for a call, so what the consumer has done meanwhile is laid at its own line."""
        handler = self._choose(code.co_filename)
        if isinstance(handler, dict) or self._is_dozing():
            return self._api.DISABLE
        handler(sys._getframe(1))
        return None

    def _line_in(self, frame: FrameType) -> Any:
        watch = self._watches.get(id(frame))
        if watch is not None and frame.f_trace_lines:
            watch(frame, "line", None)
            return None
        return self._api.DISABLE if self._is_dozing() else None

    def _on_line(self, code: CodeType, line: int) -> Any:
        return self._line_in(sys._getframe(1))

    def _on_jump(self, code: CodeType, source: int, target: int) -> Any:
        """A loop on one line has no line events but its jumps."""
        frame = sys._getframe(1)
        line = next((line for start, end, line in code.co_lines() if start <= target < end), None)
        return self._line_in(frame) if target <= source and line == frame.f_lineno else self._api.DISABLE

    def _on_yield(self, code: CodeType, offset: int, value: object) -> None:
        self._send(sys._getframe(1), "return", value)

    def _on_return(self, code: CodeType, offset: int, value: object) -> None:
        if code is self._skipped and self._depths.get(thread := threading.get_ident()):
            self._depths[thread] -= 1
        else:
            self._end(sys._getframe(1), value)

    def _on_unwind(self, code: CodeType, offset: int, error: BaseException) -> None:
        if code is self._skipped and self._depths.get(thread := threading.get_ident()):
            self._depths[thread] -= 1
        elif id(code) in self._codes:
            self._end(sys._getframe(1), None)

    def _on_raise(self, code: CodeType, offset: int, error: BaseException) -> None:
        if id(code) in self._codes:
            self._send(sys._getframe(1), "exception", (type(error), error, error.__traceback__))

    def _send(self, frame: FrameType, event: str, argument: object) -> None:
        watch = self._watches.get(id(frame))
        if watch is not None:
            watch(frame, event, argument)

    def _end(self, frame: FrameType, value: object) -> None:
        watch = self._watches.pop(id(frame), None)
        if watch is not None:
            if frame.f_code is self._skipped:
                self._depths.pop(threading.get_ident(), None)
            watch(frame, "return", value)
