"""A line for each finding, in the form that editors and `grep` expect."""

from __future__ import annotations

from torchmemlint.model.findings import Finding, Report
from torchmemlint.reports.escaping import printable
from torchmemlint.reports.formats import describe_error
from torchmemlint.reports.statistics import statistics_table
from torchmemlint.reports.wording import LEVEL_COLORS, Painter, measured, place, remarks, totals


def render_concise(report: Report, color: bool = False) -> str:
    paint = Painter(color)
    if "statistics" in report.summary:
        lines = statistics_table(report.summary["statistics"])
    else:
        lines = [_line(finding, paint) for finding in report.findings]
    lines += remarks(report)
    if report.trace is not None and not report.findings:
        from torchmemlint.reports.trace_text import render_trace

        lines += render_trace(report, color).strip("\n").splitlines()
    lines += [paint(describe_error(error), "red") for error in report.errors]
    return "".join(line + "\n" for line in [*lines, *totals(report)])


def _line(finding: Finding, paint: Painter) -> str:
    where = paint(place(finding.path, finding.cell, finding.line, finding.column), bold=True)
    label = paint(printable(f"{finding.code} {finding.level}:"), LEVEL_COLORS[finding.level], bold=True)
    trace = f" [{measured(finding)}]" if finding.evidence else ""
    return f"{where}: {label} {printable(finding.message + trace)}"
