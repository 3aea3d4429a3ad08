"""Limits on size and nesting, far above real code and well below where libcst crashes or hangs."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from torchmemlint.model.options import UnanalysableSource

MAX_CHARACTERS = 4_000_000
MAX_DEPTH = 2_000
"""Levels of the syntax tree. A sum of that many terms has as many, and so has an `if` with that many branches."""
_FRAMES_PER_LEVEL = 6


def check_size(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise UnanalysableSource(f"the file has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}")


def too_deep(line: int | None = None) -> UnanalysableSource:
    return UnanalysableSource(f"the code nests or chains deeper than the limit of {MAX_DEPTH:,} levels", line)


@contextmanager
def deep_recursion() -> Iterator[None]:
    """Room to walk any tree within the limit."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, MAX_DEPTH * _FRAMES_PER_LEVEL))
    try:
        yield
    except RecursionError:
        raise too_deep() from None
    finally:
        sys.setrecursionlimit(limit)
