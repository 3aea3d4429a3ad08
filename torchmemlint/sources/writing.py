"""Replacing a file so that a reader, a crash or a full disk never meets half of it."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from pathlib import Path


def write_atomically(path: str | Path, data: bytes, *, durable: bool = True) -> None:
    """Writes through symbolic links, keeps the mode and the owner, and refuses a read-only file. Raises OSError."""
    target = os.path.realpath(path)
    try:
        before = os.stat(target)
    except FileNotFoundError:
        before = None
    # Renaming needs no permission on the file itself, and root has them all.
    if before is not None and not (before.st_mode & 0o222 and os.access(target, os.W_OK)):
        raise PermissionError(errno.EACCES, "the file is read-only")
    draft = os.path.join(os.path.dirname(target), f".torchmemlint-{os.urandom(8).hex()}.tmp")
    try:
        with open(draft, "xb") as file:
            if before is not None:
                _copy_ownership(before, draft)
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(draft, target)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise


def _copy_ownership(original: os.stat_result, path: str) -> None:
    if hasattr(os, "chown"):
        with contextlib.suppress(OSError):
            os.chown(path, original.st_uid, original.st_gid)
    os.chmod(path, stat.S_IMODE(original.st_mode))
