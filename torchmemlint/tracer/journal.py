"""What a protected job has done to each path. All of its processes append to one file, and the launcher reads it."""

from __future__ import annotations

import json
import os
from os import open as _open  # Bound before `redirect` replaces them.
from os import stat as _stat

NEW, COPIED, GONE, REVIVED = "new", "copied", "gone", "revived"
"""Made by the job, in place; replaced by a private copy; hidden from the job; a folder that is no longer hidden."""
BINARY = getattr(os, "O_BINARY", 0)


class Journal:
    def __init__(self, folder: str) -> None:
        self.states: dict[str, str] = {}
        self.diverts = False
        """Whether some name no longer means the file that has it."""
        self._path = os.path.join(folder, "journal")
        self._read = 0

    def note(self, state: str, name: str) -> None:
        descriptor = _open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | BINARY, 0o600)
        try:
            os.write(descriptor, json.dumps([state, name]).encode() + b"\n")
        finally:
            os.close(descriptor)

    def refresh(self) -> None:
        """Takes no lock, which a fork or a signal handler could find held. An entry may be read twice."""
        start = self._read
        try:
            size = _stat(self._path).st_size
        except FileNotFoundError:
            return
        if size == start:
            return
        descriptor = _open(self._path, os.O_RDONLY | BINARY)
        try:
            os.lseek(descriptor, start, os.SEEK_SET)
            text = os.read(descriptor, size - start)
        finally:
            os.close(descriptor)
        text = text[: text.rfind(b"\n") + 1]
        states = {name: state for state, name in map(json.loads, text.splitlines())}
        diverts, end = any(state != NEW for state in states.values()), start + len(text)
        if end > self._read:  # Another thread may have read further meanwhile.
            self.states |= states
            self.diverts |= diverts
            self._read = end
