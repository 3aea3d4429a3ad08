"""Phrases that more than one format uses."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import click

from torchmemlint.model.findings import Finding, Report
from torchmemlint.reports.escaping import printable

LEVEL_COLORS = {"error": "red", "warning": "yellow", "note": "cyan"}


class Painter(NamedTuple):
    enabled: bool

    def __call__(self, text: str, color: str | None = None, bold: bool = False) -> str:
        return click.style(text, fg=color, bold=bold or None) if self.enabled and text else text


def counted(count: int, noun: str) -> str:
    plural = "es" if noun.endswith("x") else "s"
    return f"{count:,} {noun}{'' if count == 1 else plural}"


def sentence(text: str) -> str:
    text = text.strip()
    return text if not text or text.endswith((".", "?", "!")) else text + "."


def place(path: str, cell: int | None, *position: int) -> str:
    # A GitHub Actions runner takes a line that starts with `::` for a command.
    name = "./" + path if path.lstrip().startswith("::") else path
    return printable(":".join([name, *([] if cell is None else [f"cell {cell}"]), *map(str, position)]))


def measured(finding: Finding) -> str:
    """The verdict of a traced run with its measurement; empty if there was no run."""
    evidence = finding.evidence
    if evidence is None:
        return ""
    return f"{evidence.verdict}: {evidence.summary}" if evidence.summary else evidence.verdict


def full_text(finding: Finding) -> list[str]:
    """All that a finding says, as sentences, for formats that have only a message to put it in."""
    parts = [finding.message, finding.cost]
    if finding.evidence is not None:
        parts.append(f"Trace {measured(finding)}")
    parts.append(finding.advice)
    if finding.fix is not None:
        flags = "--fix" if finding.fix.safe else "--fix --unsafe-fixes"
        parts.append(f"Fix ({flags}): {finding.fix.description}")
    return [sentence(part) for part in parts if part]


def remarks(report: Report) -> list[str]:
    """What `--verbose` adds: why places have no finding."""
    labelled = [(each, f"{each.code} dismissed") for each in report.dismissed]
    labelled += [(each, "gave up") for each in report.gave_up]
    labelled.sort(key=lambda pair: (pair[0].path, pair[0].cell or 0, pair[0].line))
    return [f"{place(each.path, each.cell, each.line)}: {label}: {printable(each.reason)}" for each, label in labelled]


def totals(report: Report) -> list[str]:
    """The closing lines of a report for people."""
    levels = Counter(finding.level for finding in report.findings)
    found = ", ".join(counted(levels[level], level) for level in ("error", "warning", "note") if levels[level])
    if report.trace is not None:
        return [f"Found {found}."] if found else []
    summary = report.summary
    files = counted(summary.get("files_checked", 0), "file")
    lines = [f"Found {found} in {files}." if found else f"No findings in {files}."]
    if not summary.get("files_checked") and not found:
        lines = ["No files were checked."]
    if summary.get("fixed"):
        lines.insert(0, f"Fixed {counted(summary['fixed'], 'finding')}.")
    if report.errors:
        lines.append(f"{counted(len(report.errors), 'problem')} kept the run from being complete; see above.")
    if summary.get("budget_reached"):
        lines.append(
            f"The analysis ran out of its work budget in {counted(summary['budget_reached'], 'place')}, "
            f"where it may miss findings{'' if report.gave_up else '; --verbose says where'}."
        )
    if summary.get("baselined"):
        lines.append(f"The baseline hides {counted(summary['baselined'], 'finding')}.")
    safe = Counter(finding.fix.safe for finding in report.findings if finding.fix is not None)
    offers = [f"{safe[True]:,} with --fix"] if safe[True] else []
    offers += [f"{safe[False]:,} with --fix --unsafe-fixes"] if safe[False] else []
    return [*lines, f"Fixable: {', '.join(offers)}."] if offers else lines
