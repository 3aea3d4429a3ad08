"""Weighs what the runs from a function's callers say against what its own run assumed."""

from __future__ import annotations

from itertools import islice
from typing import NamedTuple, TypeGuard

from torchmemlint.checks.callers import callers_turn_grad_off, grad_on_the_ways_to
from torchmemlint.checks.candidates import Candidate, Dismissed, Verdict, as_note
from torchmemlint.checks.unit_tests import is_named_for_tests
from torchmemlint.flow.state.run import Run
from torchmemlint.index.project import Index
from torchmemlint.syntax import ir
from torchmemlint.syntax.outline import Definition

_ABOUT_RECORDED_GRAPHS = ("TML101", "TML102", "TML103", "TML104")


class Answer(NamedTuple):
    """What the run from one caller says."""

    verdicts: list[Verdict]
    is_guessed: bool
    """It is only a guess that this caller reaches the function."""
    has_grad: bool


def weighed(index: Index, root: Definition, answers: list[Answer]) -> list[Verdict]:
    """Where every sure caller turns grad off and another class has such a method, a guessed caller earns only notes."""
    sure = [verdict for answer in answers if not answer.is_guessed for verdict in answer.verdicts]
    guessed = [verdict for answer in answers if answer.is_guessed for verdict in answer.verdicts]
    is_surely_off = {answer.has_grad for answer in answers if not answer.is_guessed} == {False}
    if guessed and is_surely_off and any(islice(index.classes_fitting(root.name, ()), 1, None)):
        guessed = as_notes(guessed, but_for=sure)
    return sure + guessed


def says_nothing(test: Run, root: Definition, found: list[Verdict]) -> bool:
    """A test's stand-in for a model may record no graph, and tests are spared notes. Neither speaks for users."""
    has_finding = any(isinstance(each, Candidate) for each in found)
    is_a_tests_helper = is_named_for_tests(test.index.checked) or test.start.module is test.index.checked
    return root in test.events.called_with_grad and not (has_finding or test.events.backwards or is_a_tests_helper)


def but_for_needed(found: list[Verdict], unconfirmed: list[Verdict]) -> list[Verdict]:
    """A run that backpropagates a function's graph outweighs the function's own run, which saw no caller."""
    needed = {each.site for each in found if isinstance(each, Dismissed) and each.graph_is_needed}
    outweighed = {id(each) for each in unconfirmed if each.site in needed}
    return [each for each in found if id(each) not in outweighed]


def is_in_the_root(run: Run, verdict: Verdict) -> bool:
    module, root = run.start.module, run.start.root
    if root is None or not isinstance(verdict, Candidate):
        return False
    is_in_this_file = all(last.path == verdict.finding.path for last in verdict.finding.flow[-1:])
    return is_in_this_file and ir.is_inside(verdict.site, module.function(root))


def as_notes(verdicts: list[Verdict], but_for: list[Verdict]) -> list[Verdict]:
    """Those of a doubtful caller, except where the better evidence has more than a note too."""
    confirmed = {each.site for each in but_for if isinstance(each, Candidate) and each.finding.level != "note"}
    return [as_note(each) if isinstance(each, Candidate) and each.site not in confirmed else each for each in verdicts]


def without_an_answer(run: Run, root: Definition, verdicts: list[Verdict]) -> list[Verdict]:
    """No run from a caller got there, so what assumes that grad is on is weighed by the callers' names.

    It goes if every way there turns grad off, and a note goes if any does. A direct caller that does lowers the rest.
    """
    if not any(map(_assumes_grad, verdicts)):
        return verdicts
    modes = grad_on_the_ways_to(run.index, run.start.module, root)
    is_off_nearby = any(callers_turn_grad_off(run.index, run.start.module, root))

    def lowered(candidate: Candidate) -> Verdict:
        if modes == {False} or (candidate.finding.level == "note" and (is_off_nearby or False in modes)):
            return Dismissed(candidate.finding.code, run.place(candidate.site), "a caller turns grad off")
        return as_note(candidate) if is_off_nearby else candidate

    return [lowered(each) if _assumes_grad(each) else each for each in verdicts]


def _assumes_grad(verdict: Verdict) -> TypeGuard[Candidate]:
    return isinstance(verdict, Candidate) and verdict.ask_callers and verdict.finding.code in _ABOUT_RECORDED_GRAPHS


def not_refuted(own: list[Verdict], outer: Run, found: list[Verdict]) -> list[Verdict]:
    """A caller's run that gave out on the way has still shown that grad is on. What it lost track of proves nothing."""
    decided = {each.site for each in found if isinstance(each, Candidate) or each.graph_is_needed}
    return [
        each
        for each in own
        if isinstance(each, Candidate) and each.ask_callers and each.site not in decided
        if (each.asks_only_for_grad and each.site not in outer.events.seen) or outer.budget.lost_results
    ]


def refuted(run: Run, verdict: Verdict) -> Dismissed:
    if isinstance(verdict, Dismissed):
        return Dismissed(verdict.code, verdict.place, verdict.reason)
    code = verdict.finding.code
    reason = (
        "its callers turn grad off, or use the graph" if code in _ABOUT_RECORDED_GRAPHS else "no caller confirms it"
    )
    return Dismissed(code, run.place(verdict.site), reason)
