"""Spreading files over worker processes.

The workers are fresh interpreters, each fed by a thread. Unlike multiprocessing, that never forks a process that has
loaded torch, never imports the caller's main module, and tells exactly which file a worker died on.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import import_module
from math import inf
from queue import Empty, SimpleQueue

from torchmemlint.engine.collector import collect_rarely
from torchmemlint.engine.tasks import Outcome, Task
from torchmemlint.model.errors import cause

SECONDS_PER_FILE = 300
EXAMINER = "torchmemlint.engine.examiner:Examiner"

_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(sys.argv[1])"
_PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))


def run_in_workers(
    tasks: Sequence[Task], count: int, examiner: str = EXAMINER, seconds_per_file: float = SECONDS_PER_FILE
) -> Generator[tuple[Task, Outcome], None, None]:
    """Yields outcomes as they come. `examiner` names what each worker calls to get its function of a task."""
    schedule = _Schedule(len(tasks), count)
    finished: SimpleQueue[tuple[Task, Outcome] | Future[None]] = SimpleQueue()
    workers = [_Worker(examiner, seconds_per_file) for _ in range(count)]

    def feed(lane: int) -> None:
        try:
            while (index := schedule.take(lane)) is not None:
                finished.put((tasks[index], workers[lane].examine(tasks[index])))
        finally:
            workers[lane].stop()

    def next_message() -> tuple[Task, Outcome] | Future[None]:
        while True:
            for worker in workers:
                worker.kill_if_overdue()
            with contextlib.suppress(Empty):
                return finished.get(timeout=min(1, seconds_per_file))

    with ThreadPoolExecutor(count) as threads:
        try:
            for lane in range(count):
                threads.submit(feed, lane).add_done_callback(finished.put)
            for _ in range(len(tasks) + count):
                message = next_message()
                if isinstance(message, Future):
                    message.result()
                else:
                    yield message
        finally:
            schedule.cancel()
            for worker in workers:
                worker.kill()


def serve(examiner: str) -> None:
    """A worker's life: it ends when its input does, so it cannot outlive its parent."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    collect_rarely()
    requests, replies = sys.stdin.buffer, sys.stdout.buffer
    sys.stdout = sys.stderr
    module, _, name = examiner.partition(":")
    with contextlib.suppress(EOFError, BrokenPipeError):
        examine: Callable[[Task], Outcome] = getattr(import_module(module), name)()
        while True:
            pickle.dump(examine(pickle.load(requests)), replies)
            replies.flush()
    os._exit(0)  # Taking every syntax tree apart would only cost time.


class _Schedule:
    """Each lane works through a run of neighbours, which share imports, and then takes half of the longest run left."""

    def __init__(self, total: int, lanes: int) -> None:
        self._runs = [deque(range(total * lane // lanes, total * (lane + 1) // lanes)) for lane in range(lanes)]
        self._lock = threading.Lock()

    def take(self, lane: int) -> int | None:
        with self._lock:
            own = self._runs[lane]
            if not own:
                longest = max(self._runs, key=len)
                own.extendleft([longest.pop() for _ in range((len(longest) + 1) // 2)])
            return own.popleft() if own else None

    def cancel(self) -> None:
        with self._lock:
            for run in self._runs:
                run.clear()


class _Worker:
    """Starts its process when it needs one, so also after a death."""

    def __init__(self, examiner: str, seconds_per_file: float) -> None:
        self._command = [sys.executable, "-c", _START, examiner, *sys.path, _PACKAGE_PARENT]
        self._seconds = seconds_per_file
        self._process: subprocess.Popen[bytes] | None = None
        self._deadline = inf

    def examine(self, task: Task) -> Outcome:
        try:
            process = self._process or subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        except OSError as error:
            return Outcome(error=f"cannot start a worker process: {cause(error)}")
        self._process = process
        assert process.stdin is not None and process.stdout is not None
        self._deadline = time.monotonic() + self._seconds
        try:
            pickle.dump(task, process.stdin)
            process.stdin.flush()
            outcome: Outcome = pickle.load(process.stdout)
            return outcome
        except (OSError, EOFError, pickle.UnpicklingError):
            self.stop()
            if time.monotonic() > self._deadline:
                return Outcome(error=f"the analysis was stopped at the time limit of {self._seconds:g} seconds")
            return Outcome(error=f"the worker process that analysed it died ({_ending(process.returncode)})")
        finally:
            self._deadline = inf

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(OSError):
                process.communicate()
            process.wait()

    def kill_if_overdue(self) -> None:
        if time.monotonic() > self._deadline:
            self.kill()

    def kill(self) -> None:
        if (process := self._process) is not None:
            process.kill()


def _ending(returncode: int) -> str:
    return f"signal {-returncode}, {signal.strsignal(-returncode)}" if returncode < 0 else f"exit code {returncode}"
