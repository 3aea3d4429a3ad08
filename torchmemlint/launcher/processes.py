"""Finds and kills every process of a job."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable

import psutil

from torchmemlint.tracer.settings import FOLDER_VARIABLE

_GONE = (psutil.Error, OSError)


def processes_of(root: int | None, folder: str) -> list[psutil.Process]:
    """The root's descendants, and those that were orphaned but carry this job's folder in their environment."""
    found: dict[int, psutil.Process] = {}
    if root is not None:
        with contextlib.suppress(*_GONE):
            process = psutil.Process(root)
            found = {member.pid: member for member in (process, *process.children(recursive=True))}
    started = psutil.Process().create_time()
    for process in psutil.process_iter():
        with contextlib.suppress(*_GONE):
            is_candidate = process.pid not in found and process.pid != os.getpid() and process.create_time() >= started
            if is_candidate and process.environ().get(FOLDER_VARIABLE) == folder:
                found[process.pid] = process
    return list(found.values())


def is_running(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except _GONE:
        return False


def kill_job(root: int | None, folder: str, when_frozen: Callable[[], object] = tuple) -> None:
    """Freezes all before killing any, so that none can answer another's death by saving a checkpoint."""
    frozen: dict[int, psutil.Process] = {}
    trackers: dict[int, psutil.Process] = {}
    while fresh := [p for p in processes_of(root, folder) if p.pid not in frozen and p.pid not in trackers]:
        for process in fresh:
            if _is_resource_tracker(process):
                trackers[process.pid] = process
                continue
            frozen[process.pid] = process
            with contextlib.suppress(*_GONE):
                process.suspend()
    when_frozen()
    _kill(list(frozen.values()))
    # These remove the job's semaphores and shared memory once it is dead, and then exit.
    _wait(list(trackers.values()), 2)
    _kill(list(trackers.values()))


def _is_resource_tracker(process: psutil.Process) -> bool:
    try:
        return any("resource_tracker import main" in word or "torch_shm_manager" in word for word in process.cmdline())
    except _GONE:
        return False


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(*_GONE):
            process.kill()
    _wait(processes, 10)


def _wait(processes: list[psutil.Process], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while any(is_running(process.pid) for process in processes) and time.monotonic() < deadline:
        time.sleep(0.01)
