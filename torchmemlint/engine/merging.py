"""From what the checks said on every route to one finding, or one reason, for each rule and place."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from torchmemlint.checks.candidates import Candidate, Dismissed, Verdict, frames_of
from torchmemlint.index.project import Index
from torchmemlint.model.findings import SEVERITY, Finding, Remark
from torchmemlint.syntax import ir

if TYPE_CHECKING:
    from torchmemlint.edits.remedies import Remedies, Text


class _OtherFiles:
    """The index, as the judge of edits asks it."""

    def __init__(self, index: Index) -> None:
        self._index = index

    def importers(self, path: str) -> Iterator[Text]:
        home = self._index.symbols.load(Path(path))
        found = {home: None} if home else {}
        handing_on = list(found)
        for module in handing_on:
            for importer in self._index.importers(module):
                if importer not in found:
                    found[importer] = None
                    yield str(importer.path), importer.text
                    if importer.path.stem == "__init__" or importer.outline.star_imports:
                        handing_on.append(importer)

    def imported(self, path: str, module: str) -> Text | None:
        importer = self._index.symbols.load(Path(path))
        found = importer and self._index.symbols.module_imported(importer, module)
        return (str(found.path), found.text) if found else None


def merged(index: Index, verdicts: list[Verdict], with_fixes: bool = True) -> tuple[list[Finding], list[Remark]]:
    dismissals = [verdict for verdict in verdicts if isinstance(verdict, Dismissed)]
    needed = {dismissal.site for dismissal in dismissals if dismissal.graph_is_needed}
    groups: dict[tuple[int, int, str], list[Candidate]] = {}
    for verdict in verdicts:
        if isinstance(verdict, Candidate):
            groups.setdefault((verdict.finding.line, verdict.finding.column, verdict.finding.code), []).append(verdict)
    remedies = _remedies(index) if with_fixes and groups else None
    findings = [_worst(remedies, group, needed) for _, group in sorted(groups.items())]
    return findings, _reasons(index, dismissals, {(finding.line, finding.code) for finding in findings})


def _remedies(index: Index) -> Remedies:
    from torchmemlint.edits.remedies import Remedies

    return Remedies(str(index.checked.path), index.checked.text, _OtherFiles(index))


def _worst(remedies: Remedies | None, group: list[Candidate], needed: set[ir.Node]) -> Finding:
    """What one route needs, or is unsure of, is in doubt on all of them."""
    worst = max(group, key=lambda candidate: SEVERITY[candidate.finding.level])
    wished = [wish for wish in worst.wishes if wish is not None]
    if worst.site in needed or any(wish not in other.wishes for wish in wished[:1] for other in group):
        wished = [wish._replace(kind="detach_unsure") if wish.kind == "detach" else wish for wish in wished]
    return remedies.offer(worst.finding, wished) if remedies else worst.finding


def _reasons(index: Index, dismissals: list[Dismissed], reported: set[tuple[int, str]]) -> list[Remark]:
    reasons: dict[tuple[int, str], str] = {}
    for dismissal in dismissals:
        # What another file's loop does there is for that file's check to explain.
        place = dismissal.place if dismissal.place.module is index.checked else None
        place = place or next(
            (each for each in frames_of(dismissal.place) if each.module is index.checked and each.iterations), None
        )
        if place is not None and (place.line, dismissal.code) not in reported:
            reasons[place.line, dismissal.code] = dismissal.reason
    return [Remark(str(index.checked.path), line, code, reason) for (line, code), reason in sorted(reasons.items())]
