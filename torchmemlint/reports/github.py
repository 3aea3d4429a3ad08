"""Workflow commands, which GitHub Actions shows as annotations on a pull request."""

from __future__ import annotations

from torchmemlint.model.catalog import rule_name
from torchmemlint.model.findings import SEVERITY, Finding, Report
from torchmemlint.reports.escaping import annotation_message, annotation_property
from torchmemlint.reports.excerpts import Excerpts
from torchmemlint.reports.positions import Span, repository_path, stored_span
from torchmemlint.reports.wording import full_text, place

_COMMANDS = {"error": "error", "warning": "warning", "note": "notice"}


def render_github(report: Report, excerpts: Excerpts) -> str:
    # GitHub shows only the first few annotations of a step.
    findings = sorted(report.findings, key=lambda finding: -SEVERITY[finding.level])
    lines = [_annotation(finding, excerpts) for finding in findings]
    for error in report.errors:
        file = {"file": repository_path(error.path)} if error.path else {}
        lines.append(_command("error", {"title": "torchmemlint", **file}, f"{error.path}: {error.message}"))
    return "".join(lines)


def _annotation(finding: Finding, excerpts: Excerpts) -> str:
    span = Span(finding.line, finding.column, finding.end_line, finding.end_column)
    if finding.cell is not None:
        span = stored_span(excerpts.document(finding.path), finding.cell, span)
    properties: dict[str, object] = {
        "title": f"{finding.code} {rule_name(finding.code)}",
        "file": repository_path(finding.path),
        "line": span.line,
        "endLine": span.end_line,
    }
    if span.line == span.end_line:  # GitHub refuses columns on a range of lines.
        properties |= {"col": span.column, "endColumn": span.end_column}
    # The log shows the message alone, so it repeats the place.
    where = place(finding.path, finding.cell, finding.line, finding.column)
    return _command(_COMMANDS[finding.level], properties, f"{where}: {finding.code} " + "\n".join(full_text(finding)))


def _command(name: str, properties: dict[str, object], message: str) -> str:
    listed = ",".join(f"{key}={annotation_property(str(value))}" for key, value in properties.items())
    return f"::{name} {listed}::{annotation_message(message)}\n"
