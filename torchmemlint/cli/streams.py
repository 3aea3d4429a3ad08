"""Writing to standard output and error, whatever is or is no longer at the other end."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
from typing import IO, Any, TextIO

import click

from torchmemlint.model.errors import cause
from torchmemlint.reports.escaping import printable

_CLOSED_PIPE = (errno.EPIPE, errno.EINVAL) if os.name == "nt" else (errno.EPIPE,)


class CommandError(click.ClickException):
    """Ends the command with one line on standard error and exit code 2."""

    exit_code = 2

    def show(self, file: IO[Any] | None = None) -> None:
        say(f"error: {self.message}")


def say(message: str) -> None:
    """One line on standard error."""
    with contextlib.suppress(CommandError):
        emit(printable(message) + "\n", sys.stderr)


def wants_color(stream: TextIO | None) -> bool:
    if os.environ.get("NO_COLOR"):
        return False
    if os.environ.get("FORCE_COLOR", "0") not in ("", "0"):
        return True
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"


def emit(content: str | bytes, stream: TextIO | None) -> None:
    """Text is for people and takes the stream's encoding; bytes go out as they are. A closed pipe is no failure."""
    if stream is None:
        return
    if isinstance(content, str):
        encoding = stream.encoding or "utf-8"
        content = content.encode(encoding, "backslashreplace").decode(encoding)
    try:
        click.echo(content, stream, nl=False, color=True)
    except OSError as error:
        # The interpreter would flush the same bytes again as it exits, and fail with another exit code.
        with contextlib.suppress(OSError), open(os.devnull, "wb") as sink:
            os.dup2(sink.fileno(), stream.fileno())
        if error.errno not in _CLOSED_PIPE:
            raise CommandError(f"cannot write the output: {cause(error)}") from None
