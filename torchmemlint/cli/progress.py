"""Showing, on a terminal only, that long work is under way."""

from __future__ import annotations

import contextlib
import os
import sys
import time

from torchmemlint.cli.streams import CommandError, emit, say
from torchmemlint.reports.escaping import printable

_QUIET_SECONDS = 0.5
_REDRAW_SECONDS = 0.1
_FIRST_REMINDER_SECONDS = 15
_ERASE = "\r\x1b[K"


def on_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


class StatusLine:
    """One line on standard error that is redrawn in place and erased at the end. Short work never shows it."""

    def __init__(self) -> None:
        self._enabled = on_terminal() and os.environ.get("TERM") != "dumb"
        self._next_draw = time.monotonic() + _QUIET_SECONDS
        self._shown = ""

    def __enter__(self) -> StatusLine:
        return self

    def __exit__(self, *_: object) -> None:
        if self._shown:
            self._draw("")

    def show(self, text: str) -> None:
        if self._enabled and text != self._shown and time.monotonic() >= self._next_draw:
            self._next_draw = time.monotonic() + _REDRAW_SECONDS
            self._draw(text)

    def _draw(self, text: str) -> None:
        import shutil  # Too slow to import for a run that is over at once.

        self._shown = text
        # A line that wraps cannot be erased.
        width = shutil.get_terminal_size().columns - 1
        with contextlib.suppress(CommandError):
            emit(_ERASE + printable(text).encode("ascii", "replace").decode()[:width], sys.stderr)


class Reminder:
    """Whole lines, ever rarer, for a program that writes to the same terminal."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._due = _FIRST_REMINDER_SECONDS

    def __call__(self, seconds: int) -> None:
        if seconds >= self._due and on_terminal():
            self._due *= 2
            say(f"Still tracing {self._name} after {seconds} s.")
