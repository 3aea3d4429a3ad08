"""The whole of `check` but fixes and output: paths in, a report out."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from torchmemlint.config.configuration import Configuration
from torchmemlint.config.settings import Overrides, Settings
from torchmemlint.engine.cache import Cache
from torchmemlint.engine.discovery import discover, is_excluded_anywhere
from torchmemlint.engine.dispatch import analyse
from torchmemlint.engine.repeats import without_echoes
from torchmemlint.engine.tasks import Outcome, Task
from torchmemlint.index.store import Store
from torchmemlint.index.workspace import Workspace
from torchmemlint.model.catalog import UNUSED_SUPPRESSION
from torchmemlint.model.errors import UnreadableSource
from torchmemlint.model.findings import FileError, Finding, FlowStep, Report
from torchmemlint.model.options import OLD_FLOOR_MESSAGE
from torchmemlint.sources.document import Document
from torchmemlint.sources.reading import read_bytes
from torchmemlint.sources.roots import marked_root

if TYPE_CHECKING:
    from torchmemlint.engine.baseline import Baseline


class Checker:
    """Paths are absolute. `contents` stands in for files on disk, such as standard input or a fix not yet written."""

    def __init__(self, overrides: Overrides | None = None) -> None:
        self.settings = Settings(overrides or Overrides())
        self.contents: dict[str, bytes] = {}
        self._baselines: dict[str, Baseline] = {}
        self._workspace = Workspace()

    def check(self, paths: Iterable[str | Path]) -> Report:
        named = [os.path.abspath(path) for path in paths]
        files, errors = discover(named, self.settings)
        return self.report(self.examine(files, self.settings.for_run(named)), errors)

    def examine(
        self, files: Sequence[str], run: Configuration, on_progress: Callable[[int, int], None] | None = None
    ) -> dict[str, Outcome]:
        """Outcomes in the order of the files. Each is cached as it comes, so an interrupted run is not wasted."""
        tasks = [self.task(path) for path in files]
        self.forget(path for path in files if path not in self.contents)
        store = self._workspace.store = self._store(run)
        self._workspace.lay_over(dict(self._unsaved_modules()))
        # The cache goes by what is on the disk.
        cache = Cache(store, self._workspace) if store and not self.contents else None
        outcomes = {task.path: found for task in tasks if cache and (found := cache.get(task)) is not None}
        missing = [task for task in tasks if task.path not in outcomes]
        if cache and missing:
            cache.begin_analysis()
        jobs = run.jobs if self.settings.overrides.jobs is None else self.settings.overrides.jobs
        with closing(analyse(missing, self._workspace, jobs or _usable_cores(), share=not self.contents)) as analysed:
            for task, outcome in analysed:
                outcomes[task.path] = outcome
                if cache:
                    cache.put(task, outcome)
                if on_progress:
                    on_progress(len(outcomes), len(tasks))
        return {path: outcomes[path] for path in files}

    def task(self, path: str) -> Task:
        return Task(path, self.settings.profile(path), self.contents.get(path))

    def forget(self, paths: Iterable[str]) -> None:
        """Call it when these files have changed on disk, or have been made or removed."""
        if changed := list(paths):
            self._workspace.forget(changed)

    def report(self, outcomes: Mapping[str, Outcome], other_errors: Sequence[FileError] = ()) -> Report:
        report = Report(errors=list(other_errors))
        baselined = 0
        chosen = without_echoes({path: self.selected(path, outcome.findings) for path, outcome in outcomes.items()})
        for path, outcome in outcomes.items():
            selected = chosen[path]
            new = self.not_baselined(path, selected)
            baselined += len(selected) - len(new)
            report.findings += new
            report.errors += [FileError(path, outcome.error)] if outcome.error else []
            if self.settings.overrides.verbose:
                report.dismissed += [each for each in outcome.dismissed if self.settings.enables(path, each.code)]
                report.gave_up += outcome.gave_up
        report.findings = self._with_one_floor_note(report.findings)
        report.errors.sort(key=lambda error: error.path)
        report.summary["files_checked"] = sum(outcome.error is None for outcome in outcomes.values())
        if skipped := sum(len(outcome.skipped_cells) for outcome in outcomes.values()):
            report.summary["cells_skipped"] = skipped
        if reached := sum(outcome.budget_reached for outcome in outcomes.values()):
            report.summary["budget_reached"] = reached
        if baselined:
            report.summary["baselined"] = baselined
        return report

    def _with_one_floor_note(self, findings: list[Finding]) -> list[Finding]:
        note = next((finding for finding in findings if finding.message == OLD_FLOOR_MESSAGE), None)
        floor = note and self.settings.old_torch_floor(note.path)
        flow = (FlowStep(floor.path, floor.line, "this requirement admits it"),) if floor else ()
        return [
            replace(each, flow=flow) if each is note else each
            for each in findings
            if each is note or each.message != OLD_FLOOR_MESSAGE
        ]

    def selected(self, path: str, findings: Iterable[Finding]) -> list[Finding]:
        return sorted(
            (finding for finding in findings if self.settings.enables(path, finding.code)),
            key=lambda finding: (finding.cell or 0, finding.line, finding.column, finding.code),
        )

    def not_baselined(self, path: str, findings: list[Finding]) -> list[Finding]:
        file = self.settings.baseline(path)
        if file is None:
            return findings
        baseline = self.baseline(file)
        document = self.document(path) if findings else None
        return findings if document is None else baseline.new_findings(path, findings, document)

    def admit(self, findings: Iterable[Finding]) -> list[Finding]:
        """Puts findings from elsewhere through the filters that the analysis's go through, and keeps their order."""
        from torchmemlint.engine.suppression import Suppressions

        findings = list(findings)
        kept: set[int] = set()
        for name, group in groupby(sorted(findings, key=lambda found: found.path), key=lambda found: found.path):
            path = os.path.abspath(name)
            of_file = self.selected(path, group)
            if (document := self.document(path)) is not None:
                suppressions = Suppressions(document)
                of_file = self.not_baselined(path, [found for found in of_file if not suppressions.covers(found)])
            kept.update(map(id, of_file))
        return [finding for finding in findings if id(finding) in kept]

    def baseline(self, file: str) -> Baseline:
        from torchmemlint.engine.baseline import Baseline

        if file not in self._baselines:
            self._baselines[file] = Baseline.read(file)
        return self._baselines[file]

    def read(self, path: str) -> bytes:
        """Raises UnreadableSource."""
        return self.contents[path] if path in self.contents else read_bytes(path)

    def document(self, path: str) -> Document | None:
        try:
            return Document(path, self.read(path))
        except UnreadableSource:
            return None

    def _unsaved_modules(self) -> Iterator[tuple[Path, str]]:
        for path in self.contents:
            if (document := self.document(path)) is not None and document.notebook is None:
                yield Path(path), document.text

    def _store(self, run: Configuration) -> Store | None:
        overrides = self.settings.overrides
        if run.no_cache if overrides.no_cache is None else overrides.no_cache:
            return None
        named = overrides.cache_dir or os.environ.get("TORCHMEMLINT_CACHE_DIR") or run.cache_dir
        return Store(named or os.path.join(marked_root(os.getcwd()) or os.getcwd(), ".torchmemlint_cache"))


def static_findings(paths: Iterable[str | Path]) -> Report:
    """What `check` reports for these files, less excluded files and notes on comments, which no run can judge."""
    checker = Checker()
    named = map(os.path.abspath, paths)
    report = checker.check(path for path in named if not is_excluded_anywhere(path, checker.settings))
    report.findings = [finding for finding in report.findings if finding.code != UNUSED_SUPPRESSION]
    return report


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
