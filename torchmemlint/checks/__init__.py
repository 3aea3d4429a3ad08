"""The rules. Each `tml*.py` here has a `check(run)`, a `check_outline(index)` or both, and is found by its name."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Iterator
from functools import cache

from torchmemlint.checks.candidates import Candidate, Dismissed, Verdict
from torchmemlint.flow.semantics.reach import packages_of
from torchmemlint.flow.state.run import Run
from torchmemlint.index.project import Index

_GROWING_GRAPHS = ("TML101", "TML102", "TML103")
_NO_GROWTH = ("TML104", "TML305", "TML308", "TML310", "TML401")
_TEST_CLASSES = ("test", "tests", "tester", "testcase")


@cache
def _functions(name: str) -> list[Callable[..., Iterator[Verdict]]]:
    files = sorted(found.name for found in pkgutil.iter_modules(__path__) if found.name.startswith("tml"))
    rules = (importlib.import_module(f"{__name__}.{file}") for file in files)
    return [getattr(rule, name) for rule in rules if hasattr(rule, name)]


def check_run(run: Run) -> Iterator[Verdict]:
    module = run.index.checked
    is_test_suite = not packages_of(module).isdisjoint(("unittest", "pytest")) or (
        module.path.name.startswith("test_") and "tests" in module.path.parent.parts[-3:]
    )
    verdicts = [verdict for check in _functions("check") for verdict in check(run)]
    has_growth = any(isinstance(each, Candidate) and each.finding.code in _GROWING_GRAPHS for each in verdicts)
    for first in verdicts:
        for verdict in (not has_growth and isinstance(first, Dismissed) and first.otherwise) or [first]:
            yield _in_a_test(run, verdict) if is_test_suite else verdict


def _in_a_test(run: Run, verdict: Verdict) -> Verdict:
    """Tests run small models for a few steps, so only growth is worth a word there."""
    function = run.start.root
    scopes = [each.name.lower() for each in (function, function and function.parent) if each]
    if not isinstance(verdict, Candidate) or not any(
        name.startswith("test") or name.endswith(_TEST_CLASSES) for name in scopes
    ):
        return verdict
    if verdict.finding.level != "note" and verdict.finding.code not in _NO_GROWTH:
        return verdict
    place = run.place(verdict.site)
    return Dismissed(verdict.finding.code, place, "it is in a test, whose model is small")


def check_outline(index: Index) -> Iterator[Verdict]:
    for check in _functions("check_outline"):
        yield from check(index)
