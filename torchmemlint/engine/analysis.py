"""Checks one file: runs it from each start, asks the checks, and settles what depends on callers."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Iterator
from pathlib import Path

from torchmemlint import checks
from torchmemlint.checks.candidates import Candidate, Verdict, in_checked_file
from torchmemlint.checks.unit_tests import is_test
from torchmemlint.engine import answers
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
from torchmemlint.syntax import limits
from torchmemlint.syntax.outline import Definition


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
        verdicts = answers.but_for_needed(verdicts, self._unconfirmed)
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
        self._unconfirmed += (each for each in found if each.ask_callers and answers.is_in_the_root(run, each))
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
        given: list[answers.Answer] = []
        callers = (
            start
            for start in self._starts.callers(run.start.module, root, run.start.sought)
            if start.root not in chain[1:] or start.root is None
        )
        for outer in self._runs(callers, chain[0]):
            if root in outer.events.visited:
                found = [verdict for verdict in checks.check_run(outer) if verdict.site in open_sites]
                if outer.budget.unfollowed and root in outer.events.called_with_grad:
                    found += answers.not_refuted(verdicts, outer, found)
                found = self._settled(outer, found, (*chain, outer.start.root))
                if is_test(outer.start.module, outer.start.root):
                    if answers.says_nothing(outer, root, found):
                        continue
                    found = answers.as_notes(found, but_for=verdicts)  # A test leaves grad on where no user would.
                given.append(answers.Answer(found, outer.events.guessed, root in outer.events.called_with_grad))
        if not given:
            return answers.without_an_answer(run, root, verdicts)
        found = answers.weighed(self._index, root, given)
        refuted = open_sites - {verdict.site for verdict in found}
        settled = [verdict for verdict in verdicts if not verdict.ask_callers]
        return (
            settled
            + found
            + [answers.refuted(run, each) for each in verdicts if each.ask_callers and each.site in refuted]
        )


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


def _may_have_a_model(run: Run) -> bool:
    """After a first look: it ran or restored one, or one may be behind a call that it did not follow."""
    events, budget = run.events, run.budget
    if events.forwards or events.backwards or events.hooks or any(load.restored for load in events.loads):
        return True
    if any(iteration.loop.may_lack_a_model for iteration in events.iterations):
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
