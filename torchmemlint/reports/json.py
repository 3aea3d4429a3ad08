"""The JSON report. Fields may be added to it; none may be removed or change its meaning."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import Any

from torchmemlint.model.catalog import rule_name
from torchmemlint.model.findings import Evidence, Finding, Fix, Report

VERSION = 1


def render_json(report: Report) -> str:
    return json.dumps(report_data(report), indent=2) + "\n"


def report_data(report: Report) -> dict[str, Any]:
    data = {
        "version": VERSION,
        "findings": [_finding(finding) for finding in report.findings],
        "errors": [{"path": error.path, "message": error.message} for error in report.errors],
        "summary": report.summary,
    }
    for key, remarks in (("dismissed", report.dismissed), ("gave_up", report.gave_up)):
        if remarks:
            data[key] = [asdict(remark) for remark in remarks]
    return data if report.trace is None else {**data, "trace": report.trace}


def evidence_data(evidence: Evidence) -> dict[str, Any]:
    return {**asdict(evidence), "ranks": list(evidence.ranks)}


def _finding(finding: Finding) -> dict[str, Any]:
    return {
        "code": finding.code,
        "name": rule_name(finding.code),
        "level": finding.level,
        "message": finding.message,
        "path": finding.path,
        "line": finding.line,
        "column": finding.column,
        "end_line": finding.end_line,
        "end_column": finding.end_column,
        "cell": finding.cell,
        "cost": finding.cost,
        "advice": finding.advice,
        "flow": [
            {"path": step.path, "line": step.line, "cell": step.cell, "message": step.message} for step in finding.flow
        ],
        "fix": finding.fix and _fix(finding.fix),
        "evidence": finding.evidence and evidence_data(finding.evidence),
    }


def _fix(fix: Fix) -> dict[str, Any]:
    return {"safe": fix.safe, "description": fix.description, "edits": [asdict(edit) for edit in fix.edits]}
