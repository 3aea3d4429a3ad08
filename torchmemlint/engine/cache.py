"""Outcomes that are reused while the file, its settings and everything that the analysis looked at stay the same.

Validity goes by content. An outcome whose inputs changed while it was being made, as their times show, is refused.
"""

from __future__ import annotations

import os
import time
from dataclasses import astuple
from pathlib import Path

from torchmemlint.engine.tasks import Outcome, Task
from torchmemlint.index.store import Store, digest
from torchmemlint.index.workspace import Workspace
from torchmemlint.model.findings import Remark
from torchmemlint.model.serialize import finding_from_data, finding_to_data
from torchmemlint.sources.reading import read_optional
from torchmemlint.sources.roots import project_root


class Cache:
    """Looks at each file once, so make a new one after files change."""

    def __init__(self, store: Store, workspace: Workspace) -> None:
        self._store = store
        self._workspace = workspace
        self._states: dict[str, str] = {}
        self._roots: dict[str, str] = {}
        self._unsettled: dict[str, bool] = {}
        self._analysis_started: int | None = None

    def get(self, task: Task) -> Outcome | None:
        entry = self._store.load(self._name(task))
        if (
            entry is None
            or entry["digest"] != self._state(task.path)
            or any(self._state(path) != state for path, state in entry["files"].items())
            or not all(self._still_holds(task, *search) for search in entry["searches"])
        ):
            return None
        return Outcome(
            findings=tuple(map(finding_from_data, entry["findings"])),
            error=entry["error"],
            skipped_cells=tuple(entry["skipped_cells"]),
            digest=entry["digest"],
            dismissed=tuple(Remark(*remark) for remark in entry["dismissed"]),
            gave_up=tuple(Remark(*remark) for remark in entry["gave_up"]),
            budget_reached=entry["budget_reached"],
            files=tuple(entry["files"]),
            searches=tuple((root, name) for root, name, *_ in entry["searches"]),
        )

    def begin_analysis(self) -> None:
        """Outcomes are stored only if they were made after this call."""
        if self._store.is_writable:
            self._analysis_started = time.time_ns()

    def put(self, task: Task, outcome: Outcome) -> None:
        if self._analysis_started is None or outcome.digest is None:
            return
        files = {path: self._state(path) for path in outcome.files}
        searches = [
            (root, name, self._workspace.listing(root).stamp, self._answer(task, root, name))
            for root, name in outcome.searches
        ]
        if any(map(self._is_unsettled, files)) or any(map(self._is_project_unsettled, {root for root, *_ in searches})):
            return
        entry = {
            "digest": outcome.digest,
            "findings": [finding_to_data(finding) for finding in outcome.findings],
            "error": outcome.error,
            "skipped_cells": outcome.skipped_cells,
            "dismissed": list(map(astuple, outcome.dismissed)),
            "gave_up": list(map(astuple, outcome.gave_up)),
            "budget_reached": outcome.budget_reached,
            "files": files,
            "searches": searches,
        }
        self._store.save(self._name(task), entry)

    def _answer(self, task: Task, root: str, name: str) -> str:
        return digest(ascii(self._workspace.listing(root).files_with(name, task.path)).encode())

    def _still_holds(self, task: Task, root: str, name: str, stamp: str, answer: str) -> bool:
        return self._workspace.listing(root).stamp == stamp or self._answer(task, root, name) == answer

    def _name(self, task: Task) -> str:
        folder = os.path.dirname(task.path)
        if folder not in self._roots:
            self._roots[folder] = os.fspath(project_root(Path(task.path)))
        return f"outcome {task.path} {self._roots[folder]} {task.profile}"

    def _state(self, path: str) -> str:
        if path not in self._states:
            if not os.path.exists(path):
                self._states[path] = "absent"
            else:
                data = read_optional(path)
                self._states[path] = "a folder, or unreadable" if data is None else digest(data)
        return self._states[path]

    def _is_project_unsettled(self, root: str) -> bool:
        key = os.path.join(root, "*")
        if key not in self._unsettled:
            self._unsettled[key] = any(map(self._is_unsettled, self._workspace.listing(root).digests))
        return self._unsettled[key]

    def _is_unsettled(self, path: str) -> bool:
        """Whether the path changed after the analysis began. If it is absent, the folder above it tells."""
        if path not in self._unsettled:
            self._unsettled[path] = (self._analysis_started or 0) <= _last_change(path) <= time.time_ns()
        return self._unsettled[path]


def _last_change(path: str) -> int:
    try:
        status = os.stat(path)
    except OSError:
        above = os.path.dirname(path)
        return 0 if above == path else _last_change(above)
    return status.st_mtime_ns if os.name == "nt" else status.st_ctime_ns
