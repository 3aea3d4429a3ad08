"""Runs the tracer's own code apart from the program: one thread at a time, and with its failures kept from it."""

from __future__ import annotations

import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

from .settings import TRACER_FAILED
from .tensors import never_compile, unobserved

_MAX_PROBLEMS = 5


class Guard:
    def __init__(self) -> None:
        self.active = False
        self.problems: list[str] = []
        self.pause_seconds = 0.0
        self._pausing: list[int] = []
        self._lock = threading.RLock()

    @property
    def is_paused_here(self) -> bool:
        return threading.get_ident() in self._pausing

    def clock(self) -> float:
        """Seconds, less those of the pauses that have ended."""
        return time.perf_counter() - self.pause_seconds

    def note(self, problem: str) -> None:
        if problem not in self.problems and len(self.problems) < _MAX_PROBLEMS:
            self.problems.append(problem)

    def run(self, action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            with self._lock, unobserved():
                return action(*arguments)
        except Exception:
            self.note(f"{TRACER_FAILED}: {traceback.format_exc(limit=-3)}")
            return None

    def pause(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """As `run`, for work that is long enough to be left out of the steps' time."""
        with self._lock:
            started = time.perf_counter()
            self._pausing.append(threading.get_ident())
            try:
                return self.run(action, *arguments)
            finally:
                self._pausing.pop()
                if not self._pausing:
                    self.pause_seconds += time.perf_counter() - started


never_compile(Guard.run)
never_compile(Guard.pause)
