"""Choosing a format, and the wording that the formats share."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module

from torchmemlint.config.selection import relative_path
from torchmemlint.model.findings import FileError, Finding, Report
from torchmemlint.reports.escaping import printable
from torchmemlint.reports.excerpts import Excerpts


def render(
    report: Report,
    format: str,
    color: bool = False,
    sources: Mapping[str, bytes] | None = None,
    show_notes: bool = True,
) -> str:
    """Imports only the format that is asked for. `sources` stands in for files on disk."""
    report = relative_report(report)
    module = import_module(f"torchmemlint.reports.{format}")
    excerpts = Excerpts(sources)
    arguments = {"text": (excerpts, color, show_notes), "concise": (color,), "json": ()}
    text: str = getattr(module, f"render_{format}")(report, *arguments.get(format, (excerpts,)))
    return text


def relative_report(report: Report) -> Report:
    """The report with every absolute path made relative to the working directory."""
    here = os.getcwd()

    def shown(path: str) -> str:
        return relative_path(path, here) if os.path.isabs(path) else path

    def moved(finding: Finding) -> Finding:
        flow = tuple(replace(step, path=shown(step.path)) for step in finding.flow)
        return replace(finding, path=shown(finding.path), flow=flow)

    errors = [FileError(shown(error.path), error.message) for error in report.errors]
    return replace(
        report,
        findings=[moved(finding) for finding in report.findings],
        errors=errors,
        dismissed=[replace(remark, path=shown(remark.path)) for remark in report.dismissed],
        gave_up=[replace(remark, path=shown(remark.path)) for remark in report.gave_up],
    )


def describe_error(error: FileError) -> str:
    return printable(f"error: {error.path}: {error.message}" if error.path else f"error: {error.message}")
