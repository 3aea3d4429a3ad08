"""Room for the deep recursion of the analysis.

From 3.11 on, CPython keeps frames in chunks of 16 KiB, and maps and unmaps one each time that a call crosses the end
of the last. The interpreter does that all the time. A very large frame gets a chunk of twice its size, and the frames
above it use the other half.
"""

from collections.abc import Callable

_WORDS = 2**16


def call_with_room(work: Callable[[], None]) -> None:
    work()


call_with_room.__code__ = call_with_room.__code__.replace(co_stacksize=_WORDS)
