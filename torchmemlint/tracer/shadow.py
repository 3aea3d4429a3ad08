"""The files as a protected job sees them.

A file that was there before the job is never changed: the job gets a private copy, and removing it only hides it.
A new file is made in place, where compilers and other native code can find it, and the launcher removes it afterwards.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import itertools
import os
import stat
import threading
from collections.abc import Iterator
from io import FileIO
from types import SimpleNamespace
from typing import NamedTuple

from .journal import COPIED, GONE, NEW, REVIVED, Journal

real = SimpleNamespace(**vars(os))
"""The functions of `os`, from before `redirect` replaces them."""

_MAX_LINKS = 40
_CACHE_VARIABLES = (
    *("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "TORCH_EXTENSIONS_DIR"),
    *("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "MPLCONFIGDIR"),
)
_CACHES = ("huggingface", "torch", "torch_extensions", "matplotlib")
_CACHE_NAMES = (f"{os.sep}torchinductor_", f"{os.sep}__pycache__{os.sep}", f"{os.sep}.triton{os.sep}")


class Entry(NamedTuple):
    name: str
    """The absolute path that the job means, without links."""
    actual: str
    """Where its content is."""


def failure(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)


def mode_of(path: str) -> int:
    """0 for what does not exist."""
    try:
        return int(real.lstat(path).st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return 0


class Shadow:
    def __init__(self, folder: str) -> None:
        self.journal = Journal(folder)
        self._folder = os.path.realpath(folder)
        self._nowhere = os.path.join(self._folder, "gone")
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        caches = [*filter(None, map(os.environ.get, _CACHE_VARIABLES)), *(os.path.join(home, name) for name in _CACHES)]
        here = os.getcwd() + os.sep
        free = (os.path.realpath(path) + os.sep for path in caches)
        self._free = (self._folder + os.sep, "/proc/", "/sys/", *(path for path in free if not here.startswith(path)))

    def locate(self, path: str, follow: bool = True) -> Entry:
        """As `realpath`, but through the job's own links and copies."""
        self.journal.refresh()
        drive, rest = os.path.splitdrive(os.path.join(os.getcwd(), path) if not os.path.isabs(path) else path)
        trail, links = [Entry(drive + os.sep, drive + os.sep)], 0
        pending = _parts(rest)
        while pending:
            part = pending.pop()
            if links > _MAX_LINKS or (part == os.pardir and not stat.S_ISDIR(mode_of(trail[-1].actual))):
                return Entry(*[os.path.join(self._nowhere, "no", "way")] * 2)
            if part == os.pardir:
                trail = trail[:-1] or trail
                continue
            entry = self.child(trail[-1], part)
            if entry.name == "/proc":  # Its links, such as that behind /dev/stdout, stand for open files.
                return Entry(*[os.path.join(entry.name, *reversed(pending))] * 2)
            if (pending or follow) and stat.S_ISLNK(mode_of(entry.actual)):
                links += 1
                target = real.readlink(entry.actual)
                trail = trail[:1] if os.path.isabs(target) else trail
                pending += _parts(os.path.splitdrive(target)[1])
            else:
                trail.append(entry)
        return trail[-1]

    def child(self, parent: Entry, part: str) -> Entry:
        name = os.path.join(parent.name, part)
        state = self.journal.states.get(name) if parent.name == parent.actual else None
        if state == COPIED:
            return Entry(name, self._copy_of(name))
        return Entry(name, os.path.join(self._nowhere if state == GONE else parent.actual, part))

    def children(self, folder: Entry) -> list[Entry]:
        entries = (self.child(folder, part) for part in real.listdir(folder.actual))
        return [entry for entry in entries if entry.name == entry.actual or mode_of(entry.actual)]

    def _copy_of(self, name: str) -> str:
        """It keeps its own name, which `torch.save` writes into the file, and its neighbours."""
        parent, part = os.path.split(name)
        return os.path.join(self._folder, "copy-" + hashlib.sha256(os.fsencode(parent)).hexdigest()[:24], part)

    def _is_free(self, entry: Entry) -> bool:
        path = entry.actual + os.sep
        return path.startswith(self._free) or any(name in path for name in _CACHE_NAMES)

    def _is_hidden(self, entry: Entry) -> bool:
        return os.path.dirname(entry.actual) == self._nowhere

    def is_original(self, entry: Entry) -> bool:
        """Whether it was there before the job. Devices, pipes and libraries' caches do not count."""
        mode = 0 if self._is_free(entry) else mode_of(entry.actual)
        self.journal.refresh()  # After the look, since another process notes a new file before it makes it.
        is_stored = stat.S_ISREG(mode) or stat.S_ISDIR(mode) or stat.S_ISLNK(mode)
        # What a compiler leaves in a folder that the job has made is new too.
        names = itertools.accumulate(entry.name.split(os.sep), lambda folder, part: folder + os.sep + part)
        return is_stored and all(self.journal.states.get(name) != NEW for name in names)

    def scratch(self) -> str:
        return os.path.join(self._folder, f"scratch-{os.getpid()}-{threading.get_ident()}")

    def _divert(self, entry: Entry) -> str:
        copy = self._copy_of(entry.name)
        with contextlib.suppress(FileExistsError):
            real.mkdir(os.path.dirname(copy))
        return copy

    def for_creating(self, entry: Entry) -> str:
        """Where to make something that, for the job, does not exist."""
        if self._is_hidden(entry):
            copy = self._divert(entry)
            self.journal.note(COPIED, entry.name)
            return copy
        if not self._is_free(entry) and not mode_of(entry.actual) and entry.name not in self.journal.states:
            self.journal.note(NEW, entry.name)
        return entry.actual

    def for_changing(self, entry: Entry, keep_content: bool = True) -> str:
        """Where an existing file may be changed."""
        if not self.is_original(entry) or stat.S_ISDIR(mode_of(entry.actual)):
            return entry.actual
        copy, scratch = self._divert(entry), self.scratch()
        self._duplicate(entry, scratch, keep_content)
        with contextlib.suppress(FileExistsError):  # Another thread or process was first.
            real.link(scratch, copy, follow_symlinks=False)
        real.unlink(scratch)
        self.journal.note(COPIED, entry.name)
        return copy

    def for_writing(self, entry: Entry, keep_content: bool = True) -> str:
        return self.for_changing(entry, keep_content) if mode_of(entry.actual) else self.for_creating(entry)

    def make_folder(self, entry: Entry, mode: int) -> None:
        if self._is_hidden(entry) and stat.S_ISDIR(mode_of(entry.name)):
            self.journal.note(REVIVED, entry.name)
        else:
            real.mkdir(self.for_creating(entry), mode)

    def remove(self, entry: Entry, is_folder: bool) -> None:
        if self.is_original(entry):
            if stat.S_ISDIR(mode_of(entry.actual)) != is_folder:
                raise failure(errno.ENOTDIR if is_folder else errno.EISDIR, entry.name)
            if is_folder and self.children(entry):
                raise failure(errno.ENOTEMPTY, entry.name)
            self.journal.note(GONE, entry.name)
            return
        (real.rmdir if is_folder else real.unlink)(entry.actual)
        if self.journal.states.get(entry.name) == COPIED:
            self.journal.note(GONE, entry.name)

    def rename(self, source: Entry, target: Entry) -> None:
        is_folder = stat.S_ISDIR(real.lstat(source.actual).st_mode)
        if source.name == target.name:
            return
        if target.name.startswith(source.name + os.sep):
            raise failure(errno.EINVAL, source.name)
        if self.is_original(target):
            self.remove(target, is_folder)
            target = self.locate(target.name, follow=False)
        tree = list(self._tree(source))
        destination = self.for_creating(target)
        if not self._is_free(Entry(target.name, destination)):
            for entry in tree[1:]:
                self.journal.note(NEW, destination + entry.name[len(source.name) :])
        if not any(map(self.is_original, tree)) and self._moved(source.actual, destination):
            if self.journal.states.get(source.name) == COPIED:
                self.journal.note(GONE, source.name)
            return
        if mode_of(destination):
            (real.rmdir if is_folder else real.unlink)(destination)
        for entry in tree:
            self._duplicate(entry, destination + entry.name[len(source.name) :])
        for entry in reversed(tree):
            self.remove(entry, stat.S_ISDIR(mode_of(entry.actual)))

    @staticmethod
    def _moved(source: str, destination: str) -> bool:
        try:
            real.replace(source, destination)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            return False
        return True

    def link(self, source: Entry, target: Entry) -> None:
        """A second name for an original would be a way to change it, so the job gets a copy."""
        destination = self.for_creating(target)
        if self.is_original(source) or source.name != source.actual or destination != target.name:
            self._duplicate(source, destination)
        else:
            real.link(source.actual, destination)

    def _tree(self, entry: Entry) -> Iterator[Entry]:
        yield entry
        for child in self.children(entry) if stat.S_ISDIR(mode_of(entry.actual)) else ():
            yield from self._tree(child)

    @staticmethod
    def _duplicate(entry: Entry, destination: str, keep_content: bool = True) -> None:
        """`shutil` would go through the replaced functions."""
        status = real.lstat(entry.actual)
        if stat.S_ISLNK(status.st_mode):
            real.symlink(real.readlink(entry.actual), destination)
        elif stat.S_ISDIR(status.st_mode):
            real.mkdir(destination)
        else:
            with FileIO(destination, "x") as copy, FileIO(entry.actual if keep_content else os.devnull) as original:
                while piece := memoryview(original.read(1 << 22)):
                    while piece:
                        piece = piece[copy.write(piece) :]
            real.chmod(destination, stat.S_IMODE(status.st_mode))
            real.utime(destination, ns=(status.st_atime_ns, status.st_mtime_ns))


def _parts(path: str) -> list[str]:
    """Last first."""
    return [part for part in reversed(path.replace(os.altsep or os.sep, os.sep).split(os.sep)) if part not in ("", ".")]
