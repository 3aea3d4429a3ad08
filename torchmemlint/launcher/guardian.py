"""A process that ends the job and clears up after it if the launcher is killed, even by SIGKILL."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator

from torchmemlint.launcher.processes import kill_job
from torchmemlint.launcher.writes import undo_writes

# It only waits for the pipe to close, so that it costs next to nothing in a run that ends well.
_WAIT = "import sys; root = sys.stdin.read(); sys.path[:] = sys.argv[2:]; import {0}; {0}.clear_up(sys.argv[1], root)"


@contextlib.contextmanager
def guarded(folder: str) -> Iterator[Callable[[int], object]]:
    """Yields a function that takes the job's first process."""
    command = [sys.executable, "-c", _WAIT.format(__name__), folder, *sys.path]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True) as child:
        assert child.stdin is not None
        pipe = child.stdin.fileno()
        try:
            yield lambda root: os.write(pipe, b"%d" % root)
        finally:
            child.kill()


def clear_up(folder: str, root: str) -> None:
    kill_job(int(root) if root else None, folder, when_frozen=lambda: undo_writes(folder))
    undo_writes(folder)
    shutil.rmtree(folder, ignore_errors=True)
