"""Checks one file: runs it from each start, asks the checks, and settles what depends on callers."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeGuard

from torchmemlint import checks
from torchmemlint.checks.callers import callers_turn_grad_off, grad_on_the_ways_to
from torchmemlint.checks.candidates import Candidate, Dismissed, Verdict, as_note, in_checked_file
from torchmemlint.checks.unit_tests import is_named_for_tests, is_test
from torchmemlint.engine.collector import collect_young
from torchmemlint.engine.drafts import Drafts
from torchmemlint.engine.frames import call_with_room
from torchmemlint.engine.merging import merged
from torchmemlint.flow.interpreter.runs import interpret
from torchmemlint.flow.interpreter.starts import Starts
from torchmemlint.flow.semantics.frameworks import has_backward
from torchmemlint.flow.semantics.reach import Reach
from torchmemlint.flow.state.budget import CALLER, FIRST_LOOK, USUAL, WORK_BUDGET, Budget
from torchmemlint.flow.state.places import Place
from torchmemlint.flow.state.run import Run, Start
from torchmemlint.flow.state.values import NONE, Data, Device, contents, lineage_of
from torchmemlint.index.project import Index
from torchmemlint.index.workspace import Workspace
from torchmemlint.model.findings import Remark
from torchmemlint.model.options import SET_UP_NOT_FOLLOWED, AnalysisOptions, FileResult, UnanalysableSource
from torchmemlint.syntax import ir, limits
from torchmemlint.syntax.outline import Definition

_ABOUT_RECORDED_GRAPHS = ("TML101", "TML102", "TML103", "TML104")


class _Answer(NamedTuple):
    """What the run from one caller says."""

    verdicts: list[Verdict]
    is_guessed: bool
    """It is only a guess that this caller reaches the function."""
    has_grad: bool


class Analyzer:
    def __init__(self, options: AnalysisOptions, workspace: Workspace | None = None) -> None:
        self._options = options
        self._workspace = workspace or Workspace()

    def check(self, path: Path, text: str, drafts: Drafts | None = None) -> FileResult:
        """Raises UnanalysableSource."""
        result = FileResult()
        self._workspace.make_room(text)
        # A run makes many small objects that all live until it ends, so collecting on the way only costs time.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            with limits.deep_recursion():
                index = Index(self._workspace, self._workspace.with_text(path, text), result)
                call_with_room(lambda: _FileCheck(index, self._options, result).run(drafts))
        finally:
            if was_collecting:
                gc.enable()
        return result


class _FileCheck:
    def __init__(self, index: Index, options: AnalysisOptions, result: FileResult) -> None:
        self._index, self._options, self._result = index, options, result
        self._reach = Reach(index)
        self._starts = Starts(self._reach, options.declarations)
        self._left_for_callers: float = 0
        self._called_with_grad: set[Definition] = set()
        self._unconfirmed: list[Verdict] = []
        self._out_of_budget: dict[int, str] = {}
        self._left_unread: dict[int, str] = {}

    def run(self, drafts: Drafts | None) -> None:
        module = self._index.checked
        if drafts:
            drafts.begin(module)
        verdicts = list(checks.check_outline(self._index))
        done: set[Definition] = set()
        for start in self._starts.own():
            # A handler's call for a warm-up shows only one request.
            is_a_handler = start.step is not None and start.step.serves
            if start.root in done and not is_a_handler and not self._may_get_grad_elsewhere(start.root):
                continue
            if drafts and (completed := drafts.completed_in_silence(start.root)) is not None:
                done |= completed
                continue
            collect_young()
            verdicts += self._from_start(start, done, drafts)
        self._left_for_callers = WORK_BUDGET * USUAL
        verdicts += self._from_elsewhere(self._starts.training_loops(), None)
        verdicts = _but_for_needed(verdicts, self._unconfirmed)
        with_fixes = not (drafts and drafts.is_draft)
        self._result.findings, self._result.dismissed = merged(self._index, verdicts, with_fixes)
        reasons = sorted((self._left_unread | self._out_of_budget).items())
        self._result.gave_up = [Remark(str(module.path), line, "", why) for line, why in reasons]
        self._result.budget_reached = len(self._out_of_budget)

    def _from_start(self, start: Start, done: set[Definition], drafts: Drafts | None) -> list[Verdict]:
        try:
            run = self._own_run(start)
        except UnanalysableSource as error:
            self._left_unread[error.line or 1] = str(error)
            return []
        self._called_with_grad |= run.events.called_with_grad
        if start.root not in done:
            done |= _seen_whole(run)
        self._left_for_callers = WORK_BUDGET * USUAL
        self._note_unfollowed(run)
        found = list(checks.check_run(run))
        verdicts = self._settled(run, found, (start.root,))
        self._unconfirmed += (each for each in found if each.ask_callers and _is_in_the_root(run, each))
        if run.events.met_abstract_method and (run.events.backwards or self._starts.loops_over_a_model(start)):
            verdicts += self._from_elsewhere(self._starts.subclasses(start), start.root)
        elif drafts and _is_silent(start, found):
            drafts.note_silence(start.root, run.events.visited, _seen_whole(run))
        run.close()
        return verdicts

    def _may_get_grad_elsewhere(self, function: Definition | None) -> bool:
        """This file's runs called it only with grad off, and another file calls it too."""
        module = self._index.checked
        if function is None or function in self._called_with_grad or not self._reach.runs_model(module, function):
            return False
        return any(caller is not module for caller, _ in self._index.callers(module, function))

    def _own_run(self, start: Start) -> Run:
        if not self._starts.shows_a_model(start):
            run = interpret(self._reach, self._options, start, Budget(FIRST_LOOK))
            if not run.budget.unfollowed or not _may_have_a_model(run):
                return run
            run.close()
        return interpret(self._reach, self._options, start, Budget(USUAL, reserve=1 - USUAL))

    def _note_unfollowed(self, run: Run) -> None:
        if (line := _first_line(run, run.budget.missed_work)) is not None:
            reason = "the work budget ran out under this call, so the calls that were left count as unseen code"
            self._out_of_budget.setdefault(line, reason)
        elif (line := _first_line(run, run.budget.unfollowed)) is not None:
            self._left_unread.setdefault(line, SET_UP_NOT_FOLLOWED)

    def _runs(self, starts: Iterable[Start], about: Definition | None) -> Iterator[Run]:
        """For as long as the budget lasts. Another file's faults are for its own check to report."""
        for start in starts:
            if self._left_for_callers <= 0:
                is_here = about in self._index.checked.outline.definitions
                if about is not None and is_here:
                    self._out_of_budget.setdefault(
                        about.line, "the work budget ran out before all its callers were seen"
                    )
                return
            budget = Budget(CALLER)
            try:
                run = interpret(self._reach, self._options, start, budget)
            except UnanalysableSource:
                continue
            self._left_for_callers -= (
                WORK_BUDGET * CALLER + budget.spent + budget.spent_on_sought
            )  # The first is for its own statements.
            yield run
            run.close()

    def _from_elsewhere(self, starts: Iterable[Start], about: Definition | None) -> Iterator[Verdict]:
        """What a loop does with this file's code, where checking the loop's own file could not find that code."""
        own = str(self._index.checked.path)
        for run in self._runs(starts, about):
            found = list(checks.check_run(run)) if run.start.cls or run.events.guessed else []
            is_own_method = about is not None and run.start.root is about
            for verdict in self._settled(run, found, (about,)) if is_own_method else found:
                # A store that is in another file is found by that file's own check.
                flow = verdict.finding.flow if isinstance(verdict, Candidate) else ()
                is_about_the_loop = (
                    is_own_method and isinstance(verdict, Candidate) and verdict.finding.code == "TML104"
                )
                is_elsewhere = any(last.path != own for last in flow[-1:]) and not is_about_the_loop
                if (is_own_method or not verdict.ask_callers) and not is_elsewhere:
                    yield verdict

    def _settled(self, run: Run, verdicts: list[Verdict], chain: tuple[Definition | None, ...]) -> list[Verdict]:
        """Where a verdict depends on how the root is called, that of its callers replaces it."""
        root, open_sites = run.start.root, {verdict.site for verdict in verdicts if verdict.ask_callers}
        if root is None or not open_sites:
            return verdicts
        answers: list[_Answer] = []
        callers = (
            start
            for start in self._starts.callers(run.start.module, root, run.start.sought)
            if start.root not in chain[1:] or start.root is None
        )
        for outer in self._runs(callers, chain[0]):
            if root in outer.events.visited:
                found = [verdict for verdict in checks.check_run(outer) if verdict.site in open_sites]
                if outer.budget.unfollowed and root in outer.events.called_with_grad:
                    found += _not_refuted(verdicts, outer, found)
                found = self._settled(outer, found, (*chain, outer.start.root))
                if is_test(outer.start.module, outer.start.root):
                    if _says_nothing(outer, root, found):
                        continue
                    found = _as_notes(found, but_for=verdicts)  # A test leaves grad on where no user would.
                answers.append(_Answer(found, outer.events.guessed, root in outer.events.called_with_grad))
        if not answers:
            return _without_an_answer(run, root, verdicts)
        found = _weighed(self._index, root, answers)
        refuted = open_sites - {verdict.site for verdict in found}
        settled = [verdict for verdict in verdicts if not verdict.ask_callers]
        return settled + found + [_refuted(run, each) for each in verdicts if each.ask_callers and each.site in refuted]


def _weighed(index: Index, root: Definition, answers: list[_Answer]) -> list[Verdict]:
    """Where every sure caller turns grad off and another class has such a method, a guessed caller earns only notes."""
    sure = [verdict for answer in answers if not answer.is_guessed for verdict in answer.verdicts]
    guessed = [verdict for answer in answers if answer.is_guessed for verdict in answer.verdicts]
    is_surely_off = {answer.has_grad for answer in answers if not answer.is_guessed} == {False}
    if guessed and is_surely_off and any(islice(index.classes_fitting(root.name, ()), 1, None)):
        guessed = _as_notes(guessed, but_for=sure)
    return sure + guessed


def _says_nothing(test: Run, root: Definition, found: list[Verdict]) -> bool:
    """A test's stand-in for a model may record no graph, and tests are spared notes. Neither speaks for users."""
    has_finding = any(isinstance(each, Candidate) for each in found)
    is_a_tests_helper = is_named_for_tests(test.index.checked) or test.start.module is test.index.checked
    return root in test.events.called_with_grad and not (has_finding or test.events.backwards or is_a_tests_helper)


def _but_for_needed(found: list[Verdict], unconfirmed: list[Verdict]) -> list[Verdict]:
    """A run that backpropagates a function's graph outweighs the function's own run, which saw no caller."""
    needed = {each.site for each in found if isinstance(each, Dismissed) and each.graph_is_needed}
    outweighed = {id(each) for each in unconfirmed if each.site in needed}
    return [each for each in found if id(each) not in outweighed]


def _is_in_the_root(run: Run, verdict: Verdict) -> bool:
    module, root = run.start.module, run.start.root
    if root is None or not isinstance(verdict, Candidate):
        return False
    is_in_this_file = all(last.path == verdict.finding.path for last in verdict.finding.flow[-1:])
    return is_in_this_file and ir.is_inside(verdict.site, module.function(root))


def _as_notes(verdicts: list[Verdict], but_for: list[Verdict]) -> list[Verdict]:
    """Those of a doubtful caller, except where the better evidence has more than a note too."""
    confirmed = {each.site for each in but_for if isinstance(each, Candidate) and each.finding.level != "note"}
    return [as_note(each) if isinstance(each, Candidate) and each.site not in confirmed else each for each in verdicts]


def _seen_whole(run: Run) -> set[Definition]:
    """The functions that need no run of their own. `main(train=False)` has not shown how `main` trains."""
    trained = {backward.place.function for backward in run.events.backwards}
    return {each for each in run.events.completed if each in trained or not has_backward(each.usage.loop_calls)}


def _first_line(run: Run, calls: list[Place]) -> int | None:
    return next((place.line for call in calls if (place := in_checked_file(run, call)) is not None), None)


def _is_silent(start: Start, found: list[Verdict]) -> bool:
    """What a method's run dismisses may rest on other methods, such as one that clears the list."""
    is_method = start.root is not None and start.root.receiver is not None
    return not any(is_method or isinstance(each, Candidate) or each.ask_callers for each in found)


def _without_an_answer(run: Run, root: Definition, verdicts: list[Verdict]) -> list[Verdict]:
    """No run from a caller got there, so what assumes that grad is on is weighed by the callers' names.

    It goes if every way there turns grad off, and a note goes if any does. A direct caller that does lowers the rest.
    """
    if not any(map(_assumes_grad, verdicts)):
        return verdicts
    modes = grad_on_the_ways_to(run.index, run.start.module, root)
    is_off_nearby = any(callers_turn_grad_off(run.index, run.start.module, root))

    def weighed(candidate: Candidate) -> Verdict:
        if modes == {False} or (candidate.finding.level == "note" and (is_off_nearby or False in modes)):
            return Dismissed(candidate.finding.code, run.place(candidate.site), "a caller turns grad off")
        return as_note(candidate) if is_off_nearby else candidate

    return [weighed(each) if _assumes_grad(each) else each for each in verdicts]


def _assumes_grad(verdict: Verdict) -> TypeGuard[Candidate]:
    return isinstance(verdict, Candidate) and verdict.ask_callers and verdict.finding.code in _ABOUT_RECORDED_GRAPHS


def _not_refuted(own: list[Verdict], outer: Run, found: list[Verdict]) -> list[Verdict]:
    """A caller's run that gave out on the way has still shown that grad is on. What it lost track of proves nothing."""
    decided = {each.site for each in found if isinstance(each, Candidate) or each.graph_is_needed}
    return [
        each
        for each in own
        if isinstance(each, Candidate) and each.ask_callers and each.site not in decided
        if (each.asks_only_for_grad and each.site not in outer.events.seen) or outer.budget.lost_results
    ]


def _refuted(run: Run, verdict: Verdict) -> Dismissed:
    if isinstance(verdict, Dismissed):
        return Dismissed(verdict.code, verdict.place, verdict.reason)
    code = verdict.finding.code
    reason = (
        "its callers turn grad off, or use the graph" if code in _ABOUT_RECORDED_GRAPHS else "no caller confirms it"
    )
    return Dismissed(code, run.place(verdict.site), reason)


def _may_have_a_model(run: Run) -> bool:
    """After a first look: it ran or restored one, or one may be behind a call that it did not follow."""
    events, budget = run.events, run.budget
    if events.forwards or events.backwards or events.hooks or any(load.restored for load in events.loads):
        return True
    unfollowed = {place.node for place in budget.unfollowed}
    in_loops = (call for call in events.outside_calls if call.name == "__call__" and call.place.iterations)
    callees = (call.receiver for call in in_loops if any(loop.is_long for loop in call.place.loops))
    makers = (holder.made.node for each in callees for holder in lineage_of(each or NONE) if isinstance(holder, Data))
    return not unfollowed.isdisjoint(makers) or any(_is_given_a_batch(run, call) for call in budget.missed_work)


def _is_given_a_batch(run: Run, call: Place) -> bool:
    if any(loop.over_data for loop in call.loops):
        return True
    feeding = {loop for loop in call.loops if loop.feeds_model}
    given = (run.events.last_value(each.value) for each in getattr(call.node, "arguments", ()) if feeding)
    return any(
        data.device is Device.ACCELERATOR and data.varies & feeding for each in given for data in contents(each or NONE)
    )
