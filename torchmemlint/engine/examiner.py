"""Taking one file through the analysis. Whatever goes wrong costs that file alone."""

from __future__ import annotations

import os
import traceback
from pathlib import Path

from torchmemlint.engine.analysis import Analyzer
from torchmemlint.engine.suppression import Suppressions
from torchmemlint.engine.tasks import Outcome, Task, digest
from torchmemlint.model.errors import UnreadableSource
from torchmemlint.model.options import AnalysisOptions, FileResult, Profile, UnanalysableSource
from torchmemlint.sources.document import Document
from torchmemlint.sources.reading import read_bytes
from torchmemlint.syntax.notebook_program import NotebookProgram


class Examiner:
    """Remembers the modules that it has read, so make a new one after files change."""

    def __init__(self) -> None:
        self._analyzers: dict[Profile, Analyzer] = {}

    def __call__(self, task: Task) -> Outcome:
        try:
            data = read_bytes(task.path) if task.data is None else task.data
            return self._examine(task, Document(task.path, data))._replace(digest=digest(data))
        except UnreadableSource as error:
            return Outcome(error=str(error))
        except Exception as error:
            self._analyzers.clear()  # Half-made summaries must not reach the next file.
            return Outcome(error=_internal_error(error))

    def _examine(self, task: Task, document: Document) -> Outcome:
        suppressions = Suppressions(document)
        program = None if document.notebook is None else NotebookProgram(document.notebook)
        problems = [f"cell {cell}, {_describe(error)}" for cell, error in program.broken.items()] if program else []
        try:
            text = document.text if program is None else program.text
            if problems and not text:
                raise UnanalysableSource(problems[0])
            result = self._analyzer(task.profile).check(Path(task.path), text) if text else FileResult()
        except UnanalysableSource as error:
            where = program.locate(error.line) if program and error.line else None
            return Outcome(error=None if suppressions.cover_everything else _describe(error, where))
        findings = result.findings if program is None else [program.in_cells(found) for found in result.findings]
        return Outcome(
            findings=tuple(suppressions.apply(task.path, findings)),
            skipped_cells=() if suppressions.cover_everything else tuple(problems),
            files=tuple(sorted(map(os.fspath, result.files))),
            searches=tuple(sorted((os.fspath(root), word) for root, word in result.searches)),
        )

    def _analyzer(self, profile: Profile) -> Analyzer:
        if profile not in self._analyzers:
            version = profile.torch_version
            if version is None and profile.torch_requirements:
                from torchmemlint.config.torch_versions import oldest_admitted

                version = oldest_admitted(profile.torch_requirements)
            self._analyzers[profile] = Analyzer(AnalysisOptions(version, profile.declarations))
        return self._analyzers[profile]


def _describe(error: UnanalysableSource, where: str | None = None) -> str:
    return f"{where or f'line {error.line}'}: {error}" if error.line else str(error)


def _internal_error(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "the analysis ran out of memory"
    if isinstance(error, RecursionError):
        return "the code nests deeper than the analysis's recursion limit"
    # Printing any other argument could mean printing a syntax tree, which can take forever.
    detail = " ".join(argument[:200] for argument in error.args if isinstance(argument, str))
    frame = traceback.extract_tb(error.__traceback__)[-1]
    where = f"{os.path.basename(frame.filename)}:{frame.lineno}"
    return f"a bug in torchmemlint, please report it: {type(error).__name__} at {where}: {detail}".removesuffix(": ")
