"""The rules. Each `tml*.py` here has a `check(run)`, a `check_outline(index)` or both, and is found by its name."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Iterator
from functools import cache

from torchmemlint.checks.candidates import Verdict
from torchmemlint.flow.state.run import Run
from torchmemlint.index.project import Index


@cache
def _functions(name: str) -> list[Callable[..., Iterator[Verdict]]]:
    files = sorted(found.name for found in pkgutil.iter_modules(__path__) if found.name.startswith("tml"))
    rules = (importlib.import_module(f"{__name__}.{file}") for file in files)
    return [getattr(rule, name) for rule in rules if hasattr(rule, name)]


def check_run(run: Run) -> Iterator[Verdict]:
    for check in _functions("check"):
        yield from check(run)


def check_outline(index: Index) -> Iterator[Verdict]:
    for check in _functions("check_outline"):
        yield from check(index)
