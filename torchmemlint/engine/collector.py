"""Keeps Python's cycle collector out of the way, in a process that is ours alone."""

import atexit
import gc

_OBJECTS_OF_A_SHORT_CHECK = 300_000
_OBJECTS_IN_THE_CPU_CACHE = 10_000
_YOUNG_COLLECTIONS_IN_A_ROW = 100
_OBJECTS_BEFORE_PYTHON_COLLECTS = 2_000_000
"""The analysis collects between its runs. This is for everything else, which makes few cycles."""

_is_starting = False


def collect_rarely() -> None:
    global _is_starting
    _is_starting = True
    gc.freeze()
    gc.set_threshold(_OBJECTS_BEFORE_PYTHON_COLLECTS, 200, 20)
    # Taking every syntax tree apart at exit would only cost time.
    atexit.register(gc.freeze)


def collect_young() -> None:
    """For between runs, whose objects are cheapest to take apart while the processor still has them at hand."""
    global _is_starting
    objects, young, _ = gc.get_count()
    if _is_starting:
        # Most of the first objects are imports and outlines, which stay. The rest is not worth the search.
        if objects > _OBJECTS_OF_A_SHORT_CHECK:
            _is_starting = False
            gc.freeze()
    elif objects > _OBJECTS_IN_THE_CPU_CACHE:
        # A check's index outlives its runs, and so only an older collection frees it.
        gc.collect(0 if young < _YOUNG_COLLECTIONS_IN_A_ROW else 1)
