"""Which files a project has, and which of them use or define a name. Kept on disk, and updated file by file."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import islice
from typing import NamedTuple
from zlib import crc32

from torchmemlint.index.digests import FEW_FILES, digests_of
from torchmemlint.index.neighbours import Neighbours
from torchmemlint.index.store import Store, digest
from torchmemlint.sources.roots import INSTALL_FOLDERS
from torchmemlint.sources.walk import walk

MAX_MODULES = 20_000
MAX_MODULE_BYTES = 8 * 1024 * 1024
_SHELVES = 1024
_MAX_ENTRIES = 200_000
_MAX_ENTRIES_PER_FOLDER = 10_000  # A folder this full is a data set.


class Entry(NamedTuple):
    """What the listing keeps of one file."""

    names: Iterable[str] = ()
    imports: list[str] = []  # noqa: RUF012


Summarise = Callable[[list[str]], Iterable[Entry]]


def _modules_under(root: str) -> Iterator[str]:
    """Under a huge root, those nearest the top."""
    # What lies beside a module in site-packages belongs to other projects.
    max_entries = 1 if os.path.basename(root) in INSTALL_FOLDERS else _MAX_ENTRIES
    paths = walk(root, (".py",), max_entries=max_entries, max_entries_per_folder=_MAX_ENTRIES_PER_FOLDER)
    return islice(paths, MAX_MODULES)


def _shelf_of(name: str) -> int:
    return crc32(name.encode(errors="replace")) % _SHELVES


class Listing:
    def __init__(self, root: str, summarise: Summarise) -> None:
        self._root, self._summarise = root, summarise
        self.store: Store | None = None
        self._files: list[tuple[str, str, str] | None] = []
        """Each file's path, digest and imports. One that has changed leaves a gap, so that the numbers stand."""
        self._shelves = [""] * _SHELVES
        """Lines of a name and the numbers of files with it. Long strings load several times faster than a dict."""
        self._neighbours: Neighbours | None = None

    @cached_property
    def digests(self) -> dict[str, str]:
        return digests_of(_modules_under(self._root), MAX_MODULE_BYTES, self.store, f"digests {self._root}")

    @cached_property
    def stamp(self) -> str:
        """The same for as long as no file changes."""
        return digest(ascii(self.digests).encode())

    def forget(self) -> None:
        """Looks at the files again before the next answer."""
        self._neighbours = None
        for name in ("digests", "stamp"):
            vars(self).pop(name, None)

    def files_with(self, name: str, near: str) -> list[str]:
        """Those that have the name, among the files that are connected to `near`."""
        neighbours = self.update()
        lines = self._shelves[_shelf_of(name)].split(f"\n{name}:")[1:]
        files = (self._files[int(number)] for line in lines for number in line.partition("\n")[0].split())
        return sorted(file[0] for file in files if file and file[0] != near and neighbours.connects(file[0], near))

    def update(self) -> Neighbours:
        if self._neighbours is None:
            name = f"listing {self._root}"
            if not self._files and self.store and (stored := self.store.load(name)):
                self._files, self._shelves = stored
            if self._take_in_changes() > FEW_FILES and self.store:
                self.store.save(name, [self._files, self._shelves])
            self._neighbours = Neighbours(self._root, {file[0]: file[2] for file in self._files if file})
        return self._neighbours

    def _take_in_changes(self) -> int:
        """Returns the number of files that it had to summarise."""
        self._files = [file if file and self.digests.get(file[0]) == file[1] else None for file in self._files]
        if self._files.count(None) > len(self.digests):
            self._files, self._shelves = [], [""] * _SHELVES
        known = {file[0] for file in self._files if file}
        new = [path for path in self.digests if path not in known]
        added: dict[str, list[str]] = {}
        for path, entry in zip(new, self._summarise(new) if new else (), strict=True):
            number = str(len(self._files))
            for name in entry.names:
                added.setdefault(name, []).append(number)
            self._files.append((path, self.digests[path], " ".join(entry.imports)))
        for name, numbers in added.items():
            self._shelves[_shelf_of(name)] += f"\n{name}:{' '.join(numbers)}"
        return len(new)
