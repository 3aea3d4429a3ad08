"""SARIF 2.1.0, within what GitHub code scanning accepts."""

from __future__ import annotations

import gzip
import json
import os
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

import attr
import sarif_om as om

from torchmemlint.model.catalog import Rule, all_rules, is_trace_only
from torchmemlint.model.errors import UnreadableSource
from torchmemlint.model.findings import SEVERITY, Edit, Finding, Fix, FlowStep, Report
from torchmemlint.reports.escaping import sarif_message
from torchmemlint.reports.excerpts import Excerpts
from torchmemlint.reports.fingerprints import line_hashes, text_hash
from torchmemlint.reports.json import evidence_data
from torchmemlint.reports.positions import Span, repository_path, stored_span
from torchmemlint.reports.wording import full_text
from torchmemlint.version import __version__

MAX_RESULTS = 5_000
"""GitHub takes 25,000 and keeps 5,000 of its own choosing."""
MAX_GZIPPED_BYTES = 10_000_000

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
_MAX_DESCRIPTION = 1_024


def render_sarif(report: Report, excerpts: Excerpts) -> str:
    """When results must be cut, the most severe stay, and `report.summary["omitted"]` counts the rest."""
    rules = all_rules()
    unknown = sorted({finding.code for finding in report.findings} - {rule.code for rule in rules})
    rules += [Rule(code, code, "A rule of another version of torchmemlint.", {}, code) for code in unknown]
    builder = _ResultBuilder(excerpts, [rule.code for rule in rules])
    by_severity = sorted(range(len(report.findings)), key=lambda index: -SEVERITY[report.findings[index].level])
    count = min(len(by_severity), MAX_RESULTS)
    while True:
        kept = [report.findings[index] for index in sorted(by_severity[:count])]
        text = json.dumps(_plain(_log(report, rules, builder.results(kept))), indent=2) + "\n"
        if count == 0 or len(text) <= MAX_GZIPPED_BYTES or len(gzip.compress(text.encode(), 6)) <= MAX_GZIPPED_BYTES:
            break
        count = count * 3 // 4
    if count < len(report.findings):
        report.summary["omitted"] = len(report.findings) - count
    return text


def _log(report: Report, rules: list[Rule], results: list[om.Result]) -> om.SarifLog:
    notifications = [
        om.Notification(
            level="error",
            message=_message(error.message),
            locations=[om.Location(physical_location=_physical(error.path))] if error.path else None,
        )
        for error in report.errors
    ]
    if len(results) < len(report.findings):
        cut = f"Only the {len(results):,} most severe of {len(report.findings):,} results are here: GitHub's limit."
        notifications.append(om.Notification(level="warning", message=_message(cut)))
    driver = om.ToolComponent(
        name="torchmemlint",
        full_name=f"torchmemlint {__version__}",
        version=__version__,
        semantic_version=__version__,
        rules=[_descriptor(rule) for rule in rules],
    )
    run = om.Run(
        tool=om.Tool(driver=driver),
        invocations=[
            om.Invocation(execution_successful=not report.errors, tool_execution_notifications=notifications or None)
        ],
        column_kind="unicodeCodePoints",
        results=results,
        properties={"summary": report.summary, **({} if report.trace is None else {"trace": report.trace})},
    )
    return om.SarifLog(schema_uri=_SCHEMA, version="2.1.0", runs=[run])


def _descriptor(rule: Rule) -> om.ReportingDescriptor:
    why = " ".join(rule.sections.get("Why", "").partition("\n\n")[0].split())
    full = f"{rule.summary} {why}".strip()
    if len(full) > _MAX_DESCRIPTION:
        full = full[: full.rfind(". ", 0, _MAX_DESCRIPTION) + 1] or rule.summary
    levels = rule.sections.get("Levels", "")
    return om.ReportingDescriptor(
        id=rule.code,
        name=rule.name,
        short_description=om.MultiformatMessageString(text=rule.summary[:_MAX_DESCRIPTION]),
        full_description=om.MultiformatMessageString(text=full),
        help=om.MultiformatMessageString(text=rule.page, markdown=rule.page),
        default_configuration=om.ReportingConfiguration(
            level=next((level for level in ("error", "warning", "note") if f"- `{level}`" in levels), "warning")
        ),
        properties={
            "tags": ["performance", "memory", "pytorch"],
            "precision": "very-high" if is_trace_only(rule.code) else "high",
        },
    )


class _ResultBuilder:
    def __init__(self, excerpts: Excerpts, codes: list[str]) -> None:
        self._excerpts = excerpts
        self._codes = codes

    def results(self, findings: list[Finding]) -> list[om.Result]:
        spans = [self._span(f.path, f.cell, Span(f.line, f.column, f.end_line, f.end_column)) for f in findings]
        lines: dict[str, set[int]] = {}
        for finding, span in zip(findings, spans, strict=True):
            lines.setdefault(finding.path, set()).add(span.line)
        hashes = {path: self._hashes(path, wanted) for path, wanted in lines.items()}
        return [
            self._result(finding, span, hashes[finding.path].get(span.line))
            for finding, span in zip(findings, spans, strict=True)
        ]

    def _hashes(self, path: str, lines: set[int]) -> dict[int, str]:
        try:
            return line_hashes(self._excerpts.data(path), lines)
        except UnreadableSource:
            return {}

    def _span(self, path: str, cell: int | None, span: Span) -> Span:
        return stored_span(self._excerpts.document(path), cell, span)

    def _result(self, finding: Finding, span: Span, line_hash: str | None) -> om.Result:
        sentences = full_text(finding)
        properties: dict[str, Any] = {}
        if finding.cell is not None:
            sentences.insert(1, f"This is line {finding.line} of cell {finding.cell}.")
            properties |= {"cell": finding.cell, "cellLine": finding.line}
        if finding.evidence is not None:
            properties["evidence"] = evidence_data(finding.evidence)
        steps = [om.ThreadFlowLocation(location=self._step(step)) for step in finding.flow]
        return om.Result(
            rule_id=finding.code,
            rule_index=self._codes.index(finding.code),
            level=finding.level,
            message=_message(" ".join(sentences)),
            locations=[om.Location(physical_location=_physical(finding.path, span))],
            partial_fingerprints={
                "primaryLocationLineHash": line_hash or text_hash(f"{finding.code} {finding.message} {span.line}")
            },
            code_flows=[om.CodeFlow(thread_flows=[om.ThreadFlow(locations=steps)])] if steps else None,
            fixes=finding.fix and self._fixes(finding.path, finding.fix),
            properties=properties or None,
        )

    def _step(self, step: FlowStep) -> om.Location:
        line = "".join(self._excerpts.lines(step.path, step.cell)[step.line - 1 : step.line]).rstrip()
        code = Span(step.line, len(line) - len(line.lstrip()) + 1, step.line, max(len(line), 1) + 1)
        where = _physical(step.path, self._span(step.path, step.cell, code))
        return om.Location(physical_location=where, message=_message(step.message))

    def _fixes(self, path: str, fix: Fix) -> list[om.Fix] | None:
        replacements = [self._replacement(path, edit) for edit in fix.edits]
        if not replacements or None in replacements:
            return None
        change = om.ArtifactChange(artifact_location=_artifact(path), replacements=replacements)
        return [om.Fix(description=_message(fix.description), artifact_changes=[change], properties={"safe": fix.safe})]

    def _replacement(self, path: str, edit: Edit) -> om.Replacement | None:
        document = self._excerpts.document(path)
        text = edit.text
        if edit.cell is not None:
            if document is None or document.notebook is None or edit.cell not in document.notebook.cells:
                return None
            text = document.notebook.cells[edit.cell].spell(text)
        elif document is not None and "\n" in text and b"\r\n" in self._excerpts.data(path):
            text = text.replace("\n", "\r\n")
        span = Span(edit.line, edit.column, edit.end_line, edit.end_column)
        region = _region(stored_span(document, edit.cell, span, is_edit=True))
        return om.Replacement(deleted_region=region, inserted_content=om.ArtifactContent(text=text))


def _message(text: str) -> om.Message:
    return om.Message(text=sarif_message(text))


def _physical(path: str, span: Span | None = None) -> om.PhysicalLocation:
    return om.PhysicalLocation(artifact_location=_artifact(path), region=span and _region(span))


def _region(span: Span) -> om.Region:
    return om.Region(start_line=span.line, start_column=span.column, end_line=span.end_line, end_column=span.end_column)


def _artifact(path: str) -> om.ArtifactLocation:
    inside = repository_path(path)
    return om.ArtifactLocation(uri=Path(inside).as_uri() if os.path.isabs(inside) else quote(os.fsencode(inside)))


def _plain(value: Any) -> Any:
    """sarif-om has no serialiser. Defaults are left out, but a missing level would mean the rule's own."""
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if not attr.has(type(value)):
        return value
    return {
        key: _plain(item)
        for name, key, default in _fields(value.__class__)
        if (item := getattr(value, name)) is not None and (item != default or key == "level")
    }


@cache
def _fields(kind: Any) -> list[tuple[str, str, object]]:
    def default(value: Any) -> object:
        return value.factory() if hasattr(value, "factory") else value

    return [(field.name, field.metadata["schema_property_name"], default(field.default)) for field in attr.fields(kind)]
