"""Traces a whole process on the launcher's behalf, and holds it still once there is enough."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import json
import multiprocessing.util
import os
import signal
import sys
import time
from types import FrameType
from typing import Any

from .frames import stack_of
from .session import Session
from .settings import STOP_FILE, Settings

_SAVING_FUNCTIONS = ("save", "save_file", "save_pretrained", "save_checkpoint")


class TracedProcess:
    def __init__(self, folder: str, settings: Settings, launcher: int) -> None:
        self._folder = folder
        self._settings = settings
        self._launcher = launcher
        self._finalizer_in: int | None = None
        self._concluded = False
        self._session = self._new_session(settings)

    def start(self) -> None:
        self._session.start()
        self._leave("started", None)
        atexit.register(self._at_exit)
        if hasattr(signal, "SIGURG"):
            os.register_at_fork(after_in_child=self._after_fork)
            with contextlib.suppress(ValueError):  # Only the main thread may set a handler.
                signal.signal(signal.SIGURG, self._on_request_to_stop)

    def _file(self, suffix: str) -> str:
        return os.path.join(self._folder, f"{os.getpid()}.{suffix}")

    def _after_fork(self) -> None:
        """The child starts afresh: it may be a trainer of its own. Or it is a loader's worker."""
        inherited = self._session
        was_active = inherited.guard.active and inherited.worker is None
        inherited.memory.cuda.recording = False  # CUDA cannot be called after a fork.
        inherited.abandon()
        if was_active:
            self._session = self._new_session(dataclasses.replace(self._settings, seed=None))
            self._session.work.observer = inherited.work.observer
            self._session.start()

    def _new_session(self, settings: Settings) -> Session:
        session = Session(settings, self._checkpoint, lambda: self._hold("enough"))
        session.loops.explorer.suspects = self._ask_for_suspects
        session.loops.explorer.on_settled = lambda: self._leave("settled", None)
        return session

    def _leave(self, suffix: str, content: object) -> None:
        with contextlib.suppress(OSError):  # The launcher, and with it the folder, may be gone.
            with open(self._file("partial"), "w", encoding="utf-8") as file:
                json.dump(content, file)
            os.replace(self._file("partial"), self._file(suffix))

    def _ask_for_suspects(self, files: list[str]) -> Any:
        """The static analysis is the launcher's, and this Python may not have it."""
        self._leave("question", files)
        while not os.path.exists(self._file("answer")):
            if not _is_alive(self._launcher):
                return []
            time.sleep(0.01)
        with open(self._file("answer"), encoding="utf-8") as file:
            suspects = json.load(file)
        os.remove(self._file("answer"))
        return suspects

    def _write(self, outcome: str, error: BaseException | None = None) -> None:
        if self._settings.snapshot is not None and outcome != "running" and self._session.memory.on_cuda:
            self._session.guard.run(self._session.memory.cuda.save_snapshot, self._file("snapshot"))
        self._leave("worker" if self._session.worker else "json", self._session.capture(outcome, error))

    def _checkpoint(self) -> None:
        """Keeps a capture on disk, in case the process ends without a chance to write one."""
        if self._finalizer_in != os.getpid():
            self._finalizer_in = os.getpid()
            if multiprocessing.parent_process() is not None:  # A forked child skips `atexit`.
                multiprocessing.util.Finalize(None, self._at_exit, exitpriority=0)
        self._write("running")

    def _at_exit(self) -> None:
        if not self._concluded and not self._session.abandoned:
            self._concluded = True
            error = getattr(sys, "last_value", None)
            self._session.conclude()
            self._write("finished" if error is None else "crashed", error)
            self._session.abandon()

    def _on_request_to_stop(self, _: int, frame: FrameType | None) -> None:
        if not self._session.guard.active or not os.path.exists(os.path.join(self._folder, STOP_FILE)):
            return
        # The launcher asks again and again, so a file that is being saved can be finished first.
        if not any(caller.f_code.co_name in _SAVING_FUNCTIONS for caller in stack_of(frame)):
            self._session.conclude()
            self._hold("stopped")

    def _hold(self, outcome: str) -> Any:
        """Never returns to the program, so that its `finally` and `atexit` code cannot save a half-trained model.

        The process stays alive until the launcher kills the whole job, since its exit would break the other ranks.
        """
        for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGALRM", "SIGCHLD", "SIGUSR1", "SIGUSR2", "SIGURG"):
            with contextlib.suppress(AttributeError, ValueError):
                signal.signal(getattr(signal, name), signal.SIG_DFL)
        try:
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()
            self._write(outcome)
            open(self._file("held"), "w").close()
            while _is_alive(self._launcher):
                time.sleep(0.2)
        finally:
            os._exit(0)


def _is_alive(pid: int) -> bool:
    if os.name != "posix":
        return True
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True
