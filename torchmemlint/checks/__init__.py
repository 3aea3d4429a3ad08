"""The rules. Each `tml*.py` here has a `check(run)`, a `check_outline(index)` or both, and is found by its name."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Iterator
from functools import cache

from torchmemlint.checks.callers import is_unused
from torchmemlint.checks.candidates import Candidate, Dismissed, Verdict, as_note
from torchmemlint.checks.scale import is_an_application
from torchmemlint.checks.unit_tests import is_named_for_tests, is_test
from torchmemlint.flow.state.run import Run
from torchmemlint.index.project import Index
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition

_GROWING_GRAPHS = ("TML101", "TML102", "TML103")
_NO_GROWTH = ("TML104", "TML305", "TML308", "TML310", "TML401")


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
            if isinstance(verdict, Dismissed):
                yield verdict
            elif not is_a_test:
                yield _a_step_down(run, verdict) if _is_left_over(run, verdict) else verdict
            elif _is_nothing_in_a_test(verdict):
                yield Dismissed(verdict.finding.code, run.place(verdict.site), "it is in a test, whose model is small")
            else:
                yield as_note(verdict) if is_named_for_tests(run.index.checked) else verdict


def _is_left_over(run: Run, candidate: Candidate) -> bool:
    """It is in a function that none of a project's scripts leads to. A leak is worth telling before the first call."""
    module, found = run.index.checked, candidate.finding
    function = next(_definitions_around(module, found.line), None)
    is_a_leak = found.level == "error" or (found.level == "warning" and found.code in _GROWING_GRAPHS)
    if function is None or is_a_leak or not is_an_application(run) or not is_unused(run.index, module, function):
        return False
    return any(run.index.importers(module)) or module in run.index.scripts()


def _definitions_around(module: Module, line: int) -> Iterator[Definition]:
    """The innermost first."""
    return (each for each in reversed(module.outline.definitions) if each.line <= line <= each.last_line)


def _a_step_down(run: Run, candidate: Candidate) -> Verdict:
    if candidate.finding.level != "note":
        return as_note(candidate)
    return Dismissed(candidate.finding.code, run.place(candidate.site), "none of the project's scripts leads to it")


def check_outline(index: Index) -> Iterator[Verdict]:
    module = index.checked
    for verdict in (verdict for check in _functions("check_outline") for verdict in check(index)):
        if isinstance(verdict, Candidate) and _is_nothing_in_a_test(verdict):
            around = _definitions_around(module, verdict.finding.line)
            if any(is_test(module, each) for each in around):
                continue
        yield verdict


def _is_nothing_in_a_test(candidate: Candidate) -> bool:
    """Tests run small models for a few steps, so only growth is worth a note there."""
    return candidate.finding.level == "note" or candidate.finding.code in _NO_GROWTH
