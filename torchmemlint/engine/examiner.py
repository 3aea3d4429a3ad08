"""Taking one file through the analysis. Whatever goes wrong costs that file alone."""

from __future__ import annotations

import os
import traceback
from functools import cache
from pathlib import Path

from torchmemlint.engine.suppression import Suppressions
from torchmemlint.engine.tasks import Outcome, Task
from torchmemlint.index.store import Store, digest
from torchmemlint.index.workspace import Workspace
from torchmemlint.model.errors import UnreadableSource
from torchmemlint.model.options import AnalysisOptions, FileResult, Profile, UnanalysableSource
from torchmemlint.sources.document import Document
from torchmemlint.sources.reading import read_bytes
from torchmemlint.syntax.notebook_program import NotebookProgram


class Examiner:
    """Without a workspace, as in a worker, it makes one on the store that its first task names."""

    def __init__(self, workspace: Workspace | None = None) -> None:
        self._workspace = workspace

    def __call__(self, task: Task) -> Outcome:
        workspace = self._workspace = self._workspace or Workspace(Store(task.store) if task.store else None)
        try:
            if task.outline_only:
                workspace.load(Path(task.path))
                return Outcome()
            data = read_bytes(task.path) if task.data is None else task.data
            return _examine(workspace, task, Document(task.path, data))._replace(digest=digest(data))
        except UnreadableSource as error:
            return Outcome(error=str(error))
        except Exception as error:
            return Outcome(error=_internal_error(error))


def _examine(workspace: Workspace, task: Task, document: Document) -> Outcome:
    from torchmemlint.engine.analysis import Analyzer

    suppressions = Suppressions(document)
    program = None if document.notebook is None else NotebookProgram(document.notebook)
    problems = [f"cell {cell}, {_describe(error)}" for cell, error in program.broken.items()] if program else []
    try:
        text = document.text if program is None else program.text
        if problems and not text:
            raise UnanalysableSource(problems[0])
        analyzer = Analyzer(_options(task.profile), workspace)
        result = analyzer.check(Path(task.path), text, task.drafts) if text else FileResult()
    except UnanalysableSource as error:
        where = program.locate(error.line) if program and error.line else None
        return Outcome(error=None if suppressions.cover_everything else _describe(error, where))
    findings = result.findings if program is None else [program.in_cells(found) for found in result.findings]
    return Outcome(
        findings=tuple(suppressions.apply(task.path, findings)),
        skipped_cells=() if suppressions.cover_everything else tuple(problems),
        dismissed=tuple(result.dismissed if program is None else map(program.remark_in_cell, result.dismissed)),
        gave_up=tuple(result.gave_up if program is None else map(program.remark_in_cell, result.gave_up)),
        budget_reached=result.budget_reached,
        files=tuple(sorted(map(os.fspath, result.files))),
        searches=tuple(sorted(result.searches)),
    )


@cache
def _options(profile: Profile) -> AnalysisOptions:
    if profile.torch_version is None and not profile.torch_requirements:
        return AnalysisOptions(declarations=profile.declarations)
    from torchmemlint.config.torch_versions import admitted_torch

    admitted = admitted_torch(profile)
    return AnalysisOptions(admitted.oldest, profile.declarations, is_only_a_floor=admitted.is_old_floor)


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
