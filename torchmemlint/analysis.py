"""Checks one file: runs it from each root, asks the checks, and settles what depends on callers."""

from __future__ import annotations

import gc
import re
import sys
from dataclasses import replace
from pathlib import Path

from torchmemlint import checks
from torchmemlint.checks.candidates import Candidate
from torchmemlint.findings import SEVERITY, Finding
from torchmemlint.flow.entries import choose_roots
from torchmemlint.flow.interpret import interpret
from torchmemlint.flow.project import ModuleStore, Project
from torchmemlint.flow.reach import Reach
from torchmemlint.flow.run import Run
from torchmemlint.options import AnalysisOptions, FileResult, UnanalysableSource
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition

_RECURSION_LIMIT = 8000
_MOST_CALLERS = 4
_MOST_CALLER_FILES = 12
_DEEPEST_CALLER = 2
_MOST_CALLER_RUNS = 10
"""For one root, at all depths together."""


def validate(text: str) -> None:
    """Raises UnanalysableSource unless the text is Python within the limits."""
    Module(Path(), text).check_syntax()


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
        visited: set[Definition] = set()
        for root, is_driver in choose_roots(self.project, self.module, self.options, self._reach):
            if root not in visited:
                run = interpret(self._reach, self.options, self.module, root, is_driver=is_driver)
                visited |= run.completed
                self._caller_runs = 0
                candidates += self._settled(run, list(checks.check_run(run)), depth=0)
        return _merged(candidates)

    def _settled(self, run: Run, candidates: list[Candidate], depth: int) -> list[Candidate]:
        """Where a verdict depends on how the root is called, that of its callers replaces it."""
        if run.root is None or depth > _DEEPEST_CALLER or not any(candidate.ask_callers for candidate in candidates):
            return candidates
        open_sites = {candidate.site for candidate in candidates if candidate.ask_callers}
        answers: list[Candidate] = []
        answered = 0
        for module, caller in self._possible_callers(run.root_module, run.root):
            self._caller_runs += 1
            if self._caller_runs > _MOST_CALLER_RUNS:
                break
            try:
                outer = interpret(self._reach, self.options, module, caller, (run.root_module, run.root))
            except UnanalysableSource:
                continue
            if run.root in outer.visited:
                found = [candidate for candidate in checks.check_run(outer) if candidate.site in open_sites]
                answers += self._settled(outer, found, depth + 1)
                answered += 1
                if answered == _MOST_CALLERS:
                    break
        return (
            [candidate for candidate in candidates if not candidate.ask_callers] + answers if answered else candidates
        )

    def _possible_callers(self, home: Module, function: Definition) -> list[tuple[Module, Definition | None]]:
        if function.name.startswith("__"):
            return []
        is_method = function.parent is not None and function.parent.is_class
        paths = self.project.files_mentioning(function.name) if is_method or function.parent is None else []
        # Nearby files first: they are the likeliest to mean this function by its name.
        paths.sort(
            key=lambda path: (_is_test(path), -sum(a == b for a, b in zip(path.parts, home.path.parts, strict=False)))
        )
        modules = dict.fromkeys([home, self.module, *map(self.project.load, paths[:_MOST_CALLER_FILES])])
        callers: dict[tuple[Module, Definition | None], None] = {}
        for module in filter(None, modules):
            names = [
                function.name,
                *(name.alias for name in module.outline.imports.values() if name.member == function.name),
            ]
            call = re.compile((r"\." if is_method else r"(?<!def )\b") + rf"(?:{'|'.join(names)})\s*\(")
            for match in call.finditer(module.code):
                caller = module.definition_at(match.start())
                if caller is not function and not (caller and caller.is_class):
                    callers[module, caller] = None
        return list(callers)[: 2 * _MOST_CALLERS]


def _is_test(path: Path) -> bool:
    return path.name.startswith("test_") or path.parent.name in ("test", "tests")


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
