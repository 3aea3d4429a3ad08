"""Checks one file: runs it from each root, asks the checks, and settles what depends on callers."""

from __future__ import annotations

import gc
import sys
from dataclasses import replace
from pathlib import Path

from torchmemlint import checks
from torchmemlint.checks.candidates import Candidate
from torchmemlint.engine import callers
from torchmemlint.flow.entries import choose_roots
from torchmemlint.flow.interpret import Start, interpret
from torchmemlint.flow.project import ModuleStore, Project
from torchmemlint.flow.reach import Reach
from torchmemlint.flow.run import Run
from torchmemlint.model.findings import SEVERITY, Finding
from torchmemlint.model.options import AnalysisOptions, FileResult, UnanalysableSource
from torchmemlint.syntax.outline import Definition

_RECURSION_LIMIT = 8000
_MOST_CALLERS = 4
_DEEPEST_CALLER = 2
_MOST_CALLER_RUNS = 10
"""For one root, at all depths together."""


class Analyzer:
    """Remembers the modules that it has read, so make a new one once files have changed."""

    def __init__(self, options: AnalysisOptions) -> None:
        self._options = options
        self._store = ModuleStore()

    def check(self, path: Path, text: str) -> FileResult:
        module = self._store.with_text(path, text)
        result = FileResult()
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(max(limit, _RECURSION_LIMIT))
        # A run makes many small objects that all live until it ends, so collecting on the way only costs time.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            module.check_syntax()
            result.findings = _FileCheck(Project(self._store, module, result), self._options).findings()
        except RecursionError:
            raise UnanalysableSource(f"the code nests deeper than the limit of {_RECURSION_LIMIT} steps") from None
        finally:
            sys.setrecursionlimit(limit)
            if was_collecting:
                gc.enable()
        return result


class _FileCheck:
    def __init__(self, project: Project, options: AnalysisOptions) -> None:
        self.project, self.options, self.module = project, options, project.checked
        self._reach = Reach(project)
        self._caller_runs = 0

    def findings(self) -> list[Finding]:
        candidates = list(checks.check_outline(self.project))
        done: set[Definition] = set()
        for root, effort in choose_roots(self.project, self.module, self.options, self._reach):
            if root in done:
                continue
            run = interpret(self._reach, self.options, Start(self.module, root, effort))
            done |= run.completed
            self._caller_runs = 0
            candidates += self._settled(run, list(checks.check_run(run)), depth=0)
            if root is not None and run.met_abstract_method and run.events.backwards:
                candidates += self._from(callers.with_subclasses(self.project, self.module, root))
        return _merged([*candidates, *self._from(callers.outside_loops(self.project, done))])

    def _try(self, start: Start) -> Run | None:
        """Another file's faults are for its own check to report."""
        try:
            return interpret(self._reach, self.options, start)
        except UnanalysableSource:
            return None

    def _from(self, starts: list[Start]) -> list[Candidate]:
        runs = ((start, self._try(start)) for start in starts)
        counted = (run for start, run in runs if run is not None and (run.guessed or not start.only_if_guessed))
        found = (candidate for run in counted for candidate in checks.check_run(run) if not candidate.ask_callers)
        # A store that is in another file is found by that file's own check.
        own = str(self.module.path)
        return [
            each for each in found if each.finding is None or all(last.path == own for last in each.finding.flow[-1:])
        ]

    def _settled(self, run: Run, candidates: list[Candidate], depth: int) -> list[Candidate]:
        """Where a verdict depends on how the root is called, that of its callers replaces it."""
        open_sites = {candidate.site for candidate in candidates if candidate.ask_callers}
        if run.root is None or depth > _DEEPEST_CALLER or not open_sites:
            return candidates
        answers: list[Candidate] = []
        answered = 0
        for start in callers.callers_of(self.project, run.root_module, run.root):
            self._caller_runs += 1
            if answered == _MOST_CALLERS or self._caller_runs > _MOST_CALLER_RUNS:
                break
            outer = self._try(start)
            if outer is not None and run.root in outer.visited:
                found = [candidate for candidate in checks.check_run(outer) if candidate.site in open_sites]
                if outer.is_exhausted and run.root in outer.called_with_grad:
                    # Its work gave out on the way, but not before it had shown the grad mode.
                    found += [each for each in candidates if each.asks_only_for_grad and each.site not in outer.seen]
                answers += self._settled(outer, found, depth + 1)
                answered += 1
        if not answered:
            return candidates
        return [candidate for candidate in candidates if not candidate.ask_callers] + answers


def _merged(candidates: list[Candidate]) -> list[Finding]:
    """One finding for each rule and place: the worst, with a fix that is safe only if it is so on every route."""
    needed = {candidate.site for candidate in candidates if candidate.graph_is_needed}
    groups: dict[tuple[int, int, str], list[Finding]] = {}
    for candidate in candidates:
        if (finding := candidate.finding) is not None:
            if finding.fix and candidate.site in needed:
                finding = replace(finding, fix=replace(finding.fix, safe=False))
            groups.setdefault((finding.line, finding.column, finding.code), []).append(finding)
    findings = []
    for _, group in sorted(groups.items()):
        worst = max(group, key=lambda finding: SEVERITY[finding.level])
        if worst.fix and any(other.fix is None or not other.fix.safe for other in group):
            worst = replace(worst, fix=replace(worst.fix, safe=False))
        findings.append(worst)
    return findings
