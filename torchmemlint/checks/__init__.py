"""The rules. Each `tml*.py` here has a `check(run)`, a `check_outline(index)` or both, and is found by its name."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Iterator
from functools import cache

from torchmemlint.checks.candidates import Candidate, Dismissed, Verdict, as_note
from torchmemlint.flow.semantics.reach import packages_of
from torchmemlint.flow.state.run import Run
from torchmemlint.index.project import Index
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition

_GROWING_GRAPHS = ("TML101", "TML102", "TML103")
_NO_GROWTH = ("TML104", "TML305", "TML308", "TML310", "TML401")
_TEST_CLASSES = ("test", "tests", "tester", "testcase")


@cache
def _functions(name: str) -> list[Callable[..., Iterator[Verdict]]]:
    files = sorted(found.name for found in pkgutil.iter_modules(__path__) if found.name.startswith("tml"))
    rules = (importlib.import_module(f"{__name__}.{file}") for file in files)
    return [getattr(rule, name) for rule in rules if hasattr(rule, name)]


def check_run(run: Run) -> Iterator[Verdict]:
    verdicts = [verdict for check in _functions("check") for verdict in check(run)]
    has_growth = any(isinstance(each, Candidate) and each.finding.code in _GROWING_GRAPHS for each in verdicts)
    is_a_test = is_test(run.index.checked, run.start.root)
    for first in verdicts:
        for verdict in (not has_growth and isinstance(first, Dismissed) and first.otherwise) or [first]:
            if is_a_test and isinstance(verdict, Candidate) and _is_nothing_in_a_test(verdict):
                yield Dismissed(verdict.finding.code, run.place(verdict.site), "it is in a test, whose model is small")
            else:
                yield as_note(verdict) if is_a_test and _is_named_for_tests(run.index.checked) else verdict


def check_outline(index: Index) -> Iterator[Verdict]:
    module = index.checked
    for verdict in (verdict for check in _functions("check_outline") for verdict in check(index)):
        if isinstance(verdict, Candidate) and _is_nothing_in_a_test(verdict):
            around = (it for it in module.outline.definitions if it.line <= verdict.finding.line <= it.last_line)
            if any(is_test(module, each) for each in around):
                continue
        yield verdict


def is_test(module: Module, function: Definition | None) -> bool:
    names = [each.name.lower() for each in (function, function and function.parent) if each]
    return any(name.startswith("test") or name.endswith(_TEST_CLASSES) for name in names) and (
        not packages_of(module).isdisjoint(("unittest", "pytest"))
        or (_is_named_for_tests(module) and function is not None and _is_collected(module, function))
    )


def _is_named_for_tests(module: Module) -> bool:
    words = module.path.stem.split("_")
    return "test" in (words[0], words[-1]) or module.path.parent.name == "tests"


def _is_collected(module: Module, function: Definition) -> bool:
    """Unlike a script that tests a trained model, it is among tests, in a test's class, or is called by nothing."""
    if "tests" in module.path.parent.parts[-3:]:
        return True
    if (cls := function.parent) is not None:
        return "__init__" not in cls.members and (cls.name.startswith("Test") or cls.name.endswith("Test"))
    return function.name.startswith("test_") and not function.parameters and not module.outline.mentions(function.name)


def _is_nothing_in_a_test(candidate: Candidate) -> bool:
    """Tests run small models for a few steps, so only growth is worth a note there."""
    return candidate.finding.level == "note" or candidate.finding.code in _NO_GROWTH
