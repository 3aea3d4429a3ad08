"""Shortens every pass over a DataLoader."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.utils.data import dataloader


def limit_batches(limit: int, on_pass: Callable[[], None]) -> Callable[[], None]:
    """Returns what undoes it. `len()` shrinks too, since frameworks count on it to find an epoch's end."""
    loader: Any = dataloader.DataLoader
    iterator: Any = dataloader._BaseDataLoaderIter
    originals = [(loader, "__len__"), (loader, "__iter__"), (iterator, "__next__"), (iterator, "__len__")]
    length, begin, advance, iterator_length = functions = [getattr(owner, name) for owner, name in originals]

    def short_next(self: Any) -> Any:
        if self._num_yielded >= limit:
            raise StopIteration
        return advance(self)

    def counted_iter(self: Any) -> Any:
        on_pass()
        return begin(self)

    loader.__len__ = lambda self: min(length(self), limit)
    loader.__iter__ = counted_iter
    iterator.__len__ = lambda self: min(iterator_length(self), limit)
    iterator.__next__ = short_next

    def restore() -> None:
        for (owner, name), function in zip(originals, functions, strict=True):
            setattr(owner, name, function)

    return restore
