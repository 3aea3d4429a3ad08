"""Which of a project's modules mention a name: the first step in finding a function's callers."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from torchmemlint.model.errors import UnreadableSource
from torchmemlint.sources.reading import decode_module, read_optional
from torchmemlint.sources.roots import INSTALL_FOLDERS
from torchmemlint.sources.walk import walk

MAX_MODULES = 10_000
MAX_MODULE_BYTES = 2 * 1024 * 1024
MAX_TOTAL_BYTES = 128 * 1024 * 1024
_MAX_ENTRIES = 100_000
_MAX_ENTRIES_PER_FOLDER = 10_000  # A folder this full is a data set.

_SCANS_BEFORE_INDEXING = 24  # Building the index costs about as much as this many scans.
_SEPARATE_WORDS = bytes(byte if byte > 127 or chr(byte).isalnum() or byte == 95 else 32 for byte in range(256))


def searchable_modules(root: Path) -> Iterator[tuple[str, bytes]]:
    """The paths and bytes of the modules that a search covers: under a huge root, those nearest the top."""
    # What lies beside a module in site-packages belongs to other projects.
    max_entries = 1 if root.name in INSTALL_FOLDERS else _MAX_ENTRIES
    paths = walk(os.fspath(root), (".py",), max_entries=max_entries, max_entries_per_folder=_MAX_ENTRIES_PER_FOLDER)
    total = 0
    for count, path in enumerate(paths):
        data = read_optional(path, MAX_MODULE_BYTES)
        if data is None:
            continue
        total += len(data)
        if count >= MAX_MODULES or total > MAX_TOTAL_BYTES:
            return
        yield path, data


def separated_words(data: bytes) -> bytes:
    """A module as UTF-8 with a space for every character that cannot be part of a name."""
    if not data.isascii():
        try:
            data = decode_module(data).encode(errors="replace")
        except UnreadableSource:
            return b""
    return b" " + data.translate(_SEPARATE_WORDS) + b" "


class WordSearch:
    """Reads each project once, so make a new one after files change."""

    def __init__(self) -> None:
        self._projects: dict[Path, _Project] = {}
        self._answers: dict[tuple[Path, str], list[Path]] = {}

    def files_mentioning(self, root: Path, word: str) -> list[Path]:
        """The sorted modules in which `word` stands as a whole name, be it in code, a string or a comment."""
        if (root, word) not in self._answers:
            if root not in self._projects:
                self._projects[root] = _Project(root)
            self._answers[root, word] = self._projects[root].mentioning(word.encode())
        return list(self._answers[root, word])


class _Project:
    """Scans the text for the first few words, which is all that one edited file needs; then trades it for an index."""

    def __init__(self, root: Path) -> None:
        modules = {path: separated_words(data) for path, data in searchable_modules(root)}
        self._names = list(modules)
        self._texts = list(modules.values())
        self._paths: dict[int, Path] = {}
        self._index: dict[bytes, list[int]] = {}
        self._scans = 0

    def mentioning(self, word: bytes) -> list[Path]:
        if self._scans < _SCANS_BEFORE_INDEXING:
            self._scans += 1
            needle = b" " + word + b" "
            numbers = [number for number, text in enumerate(self._texts) if word in text and needle in text]
        else:
            while self._texts:
                number = len(self._texts) - 1
                for name in set(self._texts.pop().split()):
                    self._index.setdefault(name, []).append(number)
            numbers = self._index.get(word, [])
        return sorted(map(self._path, numbers))

    def _path(self, number: int) -> Path:
        if number not in self._paths:
            self._paths[number] = Path(self._names[number])
        return self._paths[number]
