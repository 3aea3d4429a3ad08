"""Keeps Python's cycle collector out of the way, in a process that is ours alone."""

import atexit
import gc

_OBJECTS_BETWEEN_COLLECTIONS = 300_000
_OBJECTS_IN_THE_CPU_CACHE = 10_000
_YOUNG_COLLECTIONS_IN_A_ROW = 100


def collect_rarely() -> None:
    gc.freeze()  # This also sets the counts of collections back to zero.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS, 200, 20)
    # Taking every syntax tree apart at exit would only cost time.
    atexit.register(gc.freeze)


def collect_young() -> None:
    """For between runs, whose objects are cheapest to take apart while the processor still has them at hand."""
    objects, young, older = gc.get_count()
    # The first collection goes through all that was imported, which a short check is better off without.
    if objects > (_OBJECTS_IN_THE_CPU_CACHE if young or older else _OBJECTS_BETWEEN_COLLECTIONS):
        # A check's index outlives its runs, and so only an older collection frees it.
        gc.collect(0 if young < _YOUNG_COLLECTIONS_IN_A_ROW else 1)
