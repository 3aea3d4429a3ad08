"""Runs the analysis in this process or, where there is enough to read, in workers."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from torchmemlint.engine.tasks import Outcome, Task
from torchmemlint.index.store import Store
from torchmemlint.index.workspace import Workspace
from torchmemlint.sources.roots import search_root

BYTES_PER_WORKER = 400_000
"""A worker has to import the analysis, which pays only if it has about this much source to check."""
_BYTES_PER_OUTLINER = 5 * BYTES_PER_WORKER


def analyse(
    tasks: Sequence[Task], workspace: Workspace, jobs: int, share: bool
) -> Generator[tuple[Task, Outcome], None, None]:
    """`share` is off where the workspace has texts that workers would not find on the disk."""
    workspace.outline_ahead = partial(_outline_ahead, workspace, jobs)
    workers = min(jobs, len(tasks), sum(map(_size, tasks)) // BYTES_PER_WORKER)
    if share and workers and len(tasks) > 1:
        from torchmemlint.engine.workers import run_in_workers

        if workers == 1:
            folder = workspace.store.folder if workspace.store and workspace.store.is_writable else None
            yield from run_in_workers([task._replace(store=folder) for task in tasks], workers)
            return
        with _shared_store(workspace) as store:
            # Listed once here, the project need not be listed by each worker.
            for path in {os.path.dirname(task.path): task.path for task in tasks}.values():
                workspace.listing(os.fspath(search_root(Path(path)))).update()
            yield from run_in_workers([task._replace(store=store.folder) for task in tasks], workers)
    elif tasks:
        from torchmemlint.engine.examiner import Examiner

        yield from zip(tasks, map(Examiner(workspace), tasks), strict=True)


@contextmanager
def _shared_store(workspace: Workspace) -> Iterator[Store]:
    """Workers share the index through a folder, also in a run that keeps no cache."""
    from tempfile import TemporaryDirectory

    own = workspace.store
    if own is not None and own.is_writable:
        yield own
        return
    with TemporaryDirectory(prefix="torchmemlint-") as folder:
        workspace.store = Store(folder)
        try:
            yield workspace.store
        finally:
            workspace.store = own


def _outline_ahead(workspace: Workspace, jobs: int, paths: list[str]) -> None:
    store = workspace.store
    tasks = [Task(path, store=store.folder, outline_only=True) for path in paths] if store and store.is_writable else []
    workers = min(jobs, len(tasks), sum(map(_size, tasks)) // _BYTES_PER_OUTLINER)
    if workers > 1:
        from torchmemlint.engine.workers import run_in_workers

        list(run_in_workers(tasks, workers))


def _size(task: Task) -> int:
    try:
        return os.path.getsize(task.path) if task.data is None else len(task.data)
    except (OSError, ValueError):
        return 0
