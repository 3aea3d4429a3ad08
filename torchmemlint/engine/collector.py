"""Keeps Python's cycle collector out of the way, in a process that is ours alone."""

import atexit
import gc

_OBJECTS_BETWEEN_COLLECTIONS = 300_000


def collect_rarely() -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS, 4, 4)
    # Taking every syntax tree apart at exit would only cost time.
    atexit.register(gc.freeze)
