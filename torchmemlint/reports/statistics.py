"""Findings counted by rule."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TypedDict

from torchmemlint.model.catalog import rule_name
from torchmemlint.model.findings import SEVERITY, Finding
from torchmemlint.reports.wording import counted


class RuleCount(TypedDict):
    code: str
    name: str
    count: int
    levels: dict[str, int]
    fixable: int
    """With `--fix` alone."""


def statistics(findings: Iterable[Finding]) -> list[RuleCount]:
    """The most frequent rule first."""
    by_code: dict[str, list[Finding]] = {}
    for finding in sorted(findings, key=lambda finding: (finding.code, -SEVERITY[finding.level])):
        by_code.setdefault(finding.code, []).append(finding)
    counts = [
        RuleCount(
            code=code,
            name=rule_name(code),
            count=len(found),
            levels=dict(Counter(finding.level for finding in found)),
            fixable=sum(finding.fix is not None and finding.fix.safe for finding in found),
        )
        for code, found in by_code.items()
    ]
    return sorted(counts, key=lambda rule: -rule["count"])


def statistics_table(counts: Sequence[RuleCount]) -> list[str]:
    digits = max((len(str(rule["count"])) for rule in counts), default=0)
    width = max((len(rule["name"]) for rule in counts), default=0)
    return [f"{rule['count']:{digits}}  {rule['code']}  {rule['name']:{width}}  {_details(rule)}" for rule in counts]


def folded_notes(findings: Iterable[Finding]) -> str:
    """One line, or none if there are no notes."""
    counts = statistics(finding for finding in findings if finding.level == "note")
    listed = ", ".join(f"{rule['count']:,} {rule['code']} {rule['name']}" for rule in counts)
    return listed and f"Notes: {listed}. Add --show-notes to see them."


def _details(rule: RuleCount) -> str:
    levels = ", ".join(counted(count, level) for level, count in rule["levels"].items())
    return f"{levels}; {rule['fixable']:,} fixable with --fix" if rule["fixable"] else levels
