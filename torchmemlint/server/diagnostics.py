"""Findings as the editor shows them: underlined, and with the rule's page on hover."""

from __future__ import annotations

import re
from pathlib import Path

from lsprotocol import types

from torchmemlint.model.catalog import find_rule
from torchmemlint.model.findings import Finding, FlowStep
from torchmemlint.server.buffers import Buffer
from torchmemlint.server.linter import Checked

SOURCE = "torchmemlint"

_SEVERITIES = {
    "error": types.DiagnosticSeverity.Error,
    "warning": types.DiagnosticSeverity.Warning,
    "note": types.DiagnosticSeverity.Information,
}
_PLACE = re.compile(r"(?:cell (?P<cell>\d+), )?line (?P<line>\d+): ")


def diagnostics(checked: Checked) -> dict[int | None, list[types.Diagnostic]]:
    """For each part of the buffer."""
    buffer = checked.buffer
    by_part: dict[int | None, list[types.Diagnostic]] = {cell: [] for cell in buffer.parts}
    for finding in checked.findings:
        by_part[finding.cell].append(diagnostic(buffer, finding))
    for reason in checked.unchecked if buffer.parts else ():
        place = _PLACE.match(reason)
        cell = int(place["cell"]) if place and place["cell"] else next(iter(buffer.parts))
        part = buffer.parts[cell]
        line = min(int(place["line"]), max(len(part.lines), 1)) if place else 1
        # The editor's Python support already shows a syntax error as one. This says why our findings are gone.
        message = f"Not checked for memory problems: {reason[place.end() if place else 0 :]}"
        by_part[cell].append(
            types.Diagnostic(part.range_of_code(line), message, types.DiagnosticSeverity.Hint, source=SOURCE)
        )
    return by_part


def diagnostic(buffer: Buffer, finding: Finding) -> types.Diagnostic:
    own_place = (finding.path, finding.cell, finding.line)
    steps = [step for step in finding.flow if (step.path, step.cell, step.line) != own_place]
    return types.Diagnostic(
        range=buffer.parts[finding.cell].range_of(finding),
        message="\n".join(filter(None, (finding.message, finding.cost))),
        severity=_SEVERITIES[finding.level],
        code=finding.code,
        source=SOURCE,
        related_information=[
            types.DiagnosticRelatedInformation(_location(buffer, step), step.message) for step in steps
        ],
    )


def findings_at(checked: Checked, uri: str, wanted: types.Range) -> list[Finding]:
    """Those that touch a range of one document."""
    in_document = ((finding, checked.buffer.parts[finding.cell]) for finding in checked.findings)
    ranges = ((finding, part.range_of(finding)) for finding, part in in_document if part.uri == uri)
    return [finding for finding, found in ranges if found.start <= wanted.end and wanted.start <= found.end]


def rule_pages(findings: list[Finding], word: str) -> str:
    """Of the findings under the pointer, and of a code that it is on, as in `# noqa: TML101`."""
    codes = dict.fromkeys([word.upper(), *(finding.code for finding in findings)])
    return "\n---\n\n".join(rule.page for rule in map(find_rule, codes) if rule is not None)


def _location(buffer: Buffer, step: FlowStep) -> types.Location:
    if step.path == buffer.path and step.cell in buffer.parts:
        part = buffer.parts[step.cell]
        return types.Location(part.uri, part.range_of_code(step.line))
    start = types.Position(step.line - 1, 0)
    return types.Location(Path(step.path).as_uri(), types.Range(start, start))
