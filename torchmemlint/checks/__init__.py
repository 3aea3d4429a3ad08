"""The rules. Each `tml*.py` here has a `check(run)`, a `check_outline(index)` or both, and is found by its name."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Iterator
from functools import cache
from types import ModuleType

from torchmemlint.checks.candidates import Verdict
from torchmemlint.flow.state.run import Run
from torchmemlint.index.project import Index


@cache
def _rules() -> list[ModuleType]:
    names = sorted(found.name for found in pkgutil.iter_modules(__path__) if found.name.startswith("tml"))
    return [importlib.import_module(f"{__name__}.{name}") for name in names]


def check_run(run: Run) -> Iterator[Verdict]:
    for rule in _rules():
        if hasattr(rule, "check"):
            yield from rule.check(run)


def check_outline(index: Index) -> Iterator[Verdict]:
    for rule in _rules():
        if hasattr(rule, "check_outline"):
            yield from rule.check_outline(index)
