"""The digests of many files, without reading those whose status shows that they have not been written to."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable

from torchmemlint.index.store import Store, digest
from torchmemlint.sources.reading import read_optional

FEW_FILES = 8
"""Reading so many again costs less than saving a table of the whole project."""
_COARSEST_CLOCK_NS = 3_000_000_000
"""A file that was written this recently could be written again without its times changing."""


def digests_of(paths: Iterable[str], limit: int, store: Store | None, name: str) -> dict[str, str]:
    """Files that cannot be read, or have over `limit` bytes, are left out."""
    # Windows has no time of change that a program cannot set back.
    store = store if os.name == "posix" else None
    known: dict[str, list[str]] = (store and store.load(name)) or {}
    settled_before = time.time_ns() - _COARSEST_CLOCK_NS
    digests, learned = {}, {}
    for path in paths:
        try:
            status = os.stat(path)
        except OSError:
            continue
        state = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        if path in known and known[path][0] == state:
            digests[path] = known[path][1]
        elif (data := read_optional(path, limit)) is not None:
            digests[path] = digest(data)
            if status.st_ctime_ns < settled_before:
                learned[path] = [state, digests[path]]
    if store and len(learned) > FEW_FILES:
        store.save(name, {path: entry for path, entry in (known | learned).items() if path in digests})
    return digests
