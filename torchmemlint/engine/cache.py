"""Outcomes that are reused while the file, its settings and everything that the analysis looked at stay the same.

Validity goes by content alone. Times serve only to refuse an outcome whose inputs changed while it was being made.
"""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

from torchmemlint.engine.store import Store
from torchmemlint.engine.tasks import Outcome, Task, digest
from torchmemlint.model.serialize import finding_from_data, finding_to_data
from torchmemlint.sources.reading import read_optional
from torchmemlint.sources.roots import ancestors, project_root
from torchmemlint.sources.search import WordSearch, searchable_modules, separated_words


class Cache:
    """Looks at each file once, so make a new one after files change."""

    def __init__(self, folder: str) -> None:
        self._store = Store(folder)
        self._states: dict[str, str] = {}
        self._roots: dict[str, str] = {}
        self._searches: dict[str, _Searches] = {}
        self._unsettled: dict[str, bool] = {}
        self._analysis_started: int | None = None

    def get(self, task: Task) -> Outcome | None:
        entry = self._store.load(self._name(task)) if task.data is None else None
        if (
            entry is None
            or entry["digest"] != self._state(task.path)
            or any(self._state(path) != state for path, state in entry["files"].items())
            or any(self._searches_of(root).answer(word) != answer for root, word, answer in entry["searches"])
        ):
            return None
        return Outcome(
            findings=tuple(map(finding_from_data, entry["findings"])),
            error=entry["error"],
            skipped_cells=tuple(entry["skipped_cells"]),
            digest=entry["digest"],
            files=tuple(entry["files"]),
            searches=tuple((root, word) for root, word, _ in entry["searches"]),
        )

    def begin_analysis(self) -> None:
        """Outcomes are stored only if they were made after this call."""
        if self._store.prepare():
            self._analysis_started = time.time_ns()

    def put(self, task: Task, outcome: Outcome) -> None:
        if self._analysis_started is None or task.data is not None or outcome.digest is None:
            return
        files = {path: self._state(path) for path in outcome.files}
        searches = [(root, word, self._searches_of(root).answer(word)) for root, word in outcome.searches]
        if any(map(self._is_unsettled, files)) or any(map(self._is_project_unsettled, {root for root, *_ in searches})):
            return
        entry = {
            "digest": outcome.digest,
            "findings": [finding_to_data(finding) for finding in outcome.findings],
            "error": outcome.error,
            "skipped_cells": outcome.skipped_cells,
            "files": files,
            "searches": searches,
        }
        self._store.save(self._name(task), entry)

    def close(self) -> None:
        for searches in self._searches.values():
            searches.save()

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

    def _searches_of(self, root: str) -> _Searches:
        if root not in self._searches:
            self._searches[root] = _Searches(root, self._store)
            self._states = self._searches[root].modules | self._states
        return self._searches[root]

    def _is_project_unsettled(self, root: str) -> bool:
        key = os.path.join(root, "*")
        if key not in self._unsettled:
            self._unsettled[key] = any(map(self._is_unsettled, self._searches[root].modules))
        return self._unsettled[key]

    def _is_unsettled(self, path: str) -> bool:
        """Whether the path changed after the analysis began. If it is absent, the folder above it tells."""
        if path not in self._unsettled:
            self._unsettled[path] = (self._analysis_started or 0) <= _last_change(path) <= time.time_ns()
        return self._unsettled[path]


def _last_change(path: str) -> int:
    for existing in ancestors(path):
        with contextlib.suppress(OSError):
            status = os.stat(existing)
            return status.st_mtime_ns if os.name == "nt" else status.st_ctime_ns
    return 0


class _Searches:
    """The current answers to a project's searches. Stored ones are updated from the changed modules alone."""

    def __init__(self, root: str, store: Store) -> None:
        self._root = Path(root)
        self._store = store
        self._name = f"searches {root}"
        self._search = WordSearch()
        self._answers: dict[str, str] = {}
        stored = store.load(self._name) or {"modules": {}, "words": {}}
        before = list(stored["modules"])
        self._words = {word: {before[index] for index in found} for word, found in stored["words"].items()}
        self.modules: dict[str, str] = {}
        for path, data in searchable_modules(self._root):
            self.modules[path] = digest(data)
            if self._words and self.modules[path] != stored["modules"].get(path):
                self._update(path, data)
        for path in stored["modules"].keys() - self.modules.keys():
            self._update(path, b"")
        self._changed = self.modules != stored["modules"]

    def answer(self, word: str) -> str:
        """A digest of which modules mention the word."""
        if word not in self._answers:
            if word not in self._words:
                self._words[word] = set(map(os.fspath, self._search.files_mentioning(self._root, word)))
                self._changed = True
            self._answers[word] = digest(ascii(sorted(self._words[word])).encode())
        return self._answers[word]

    def save(self) -> None:
        index = {path: number for number, path in enumerate(self.modules)}
        if self._changed and all(path in index for found in self._words.values() for path in found):
            words = {word: [index[path] for path in found] for word, found in self._words.items()}
            self._store.save(self._name, {"modules": self.modules, "words": words})

    def _update(self, path: str, data: bytes) -> None:
        names = set(separated_words(data).decode().split(" "))
        for word, found in self._words.items():
            if word in names:
                found.add(path)
            else:
                found.discard(path)
