"""The cache's folder: values by name, where any failure only means that a value is not there."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from functools import cache, cached_property
from hashlib import sha256
from importlib.machinery import PathFinder
from typing import Any
from zlib import crc32

from torchmemlint.sources.reading import read_optional
from torchmemlint.sources.writing import write_atomically
from torchmemlint.version import __version__

_MARKERS = {
    ".gitignore": b"# Made by torchmemlint, and safe to delete.\n*\n",
    "CACHEDIR.TAG": b"Signature: 8a477f597d28d172789f06886806bc55\n",
}


class Store:
    """Each value is a file, replaced whole, that starts with a checksum of itself and of the code that wrote it."""

    def __init__(self, folder: str) -> None:
        self._values = os.path.join(folder, f"torchmemlint-{__version__}")
        self.folder = folder

    @cached_property
    def is_writable(self) -> bool:
        """Makes the folder on first use."""
        try:
            os.makedirs(self._values, exist_ok=True)
            # A folder that holds other things is not ours to hide from git.
            shared = any(name not in _MARKERS and "torchmemlint-" not in name for name in os.listdir(self.folder))
            for name, content in _MARKERS.items():
                marker = os.path.join(self._values if shared else self.folder, name)
                if not os.path.lexists(marker):
                    write_atomically(marker, content, durable=False)
        except OSError:
            return False
        return True

    def load(self, name: str) -> Any:
        body = self.load_bytes(name)
        return None if body is None else json.loads(body)

    def save(self, name: str, value: object) -> None:
        self.save_bytes(name, json.dumps(value, separators=(",", ":")).encode())

    def load_bytes(self, name: str, of: str = "") -> bytes | None:
        """`of` tells one state of a value from another, and has to be what it was saved with."""
        checksum, _, body = (read_optional(self._file(name)) or b"").partition(b"\n")
        return body if checksum == _checksum(name + of, body) else None

    def save_bytes(self, name: str, body: bytes, of: str = "") -> None:
        file = self._file(name)
        with contextlib.suppress(OSError):
            if self.is_writable and not os.path.islink(file):
                write_atomically(file, _checksum(name + of, body) + b"\n" + body, durable=False)

    def _file(self, name: str) -> str:
        return os.path.join(self._values, digest(name.encode(errors="backslashreplace")))


def digest(data: bytes) -> str:
    return sha256(data).hexdigest()[:32]


def _checksum(name: str, body: bytes) -> bytes:
    return digest(_code_stamp() + f"{name} {len(body)} {crc32(body)}".encode(errors="backslashreplace")).encode()


@cache
def _code_stamp() -> bytes:
    """Installs from git share a version number, so this goes by the files themselves, and by libcst's and Python's."""
    package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    parser = PathFinder.find_spec("libcst")
    files = [parser.origin] if parser and parser.origin else []
    for folder, subfolders, names in os.walk(package):
        files += [os.path.join(folder, name) for name in names if name.endswith(".py")]
        subfolders[:] = [name for name in subfolders if name != "__pycache__"]
    stamps = [(file, status.st_size, status.st_mtime_ns) for file in sorted(files) for status in [os.stat(file)]]
    return digest(ascii((sys.version, stamps)).encode()).encode()
