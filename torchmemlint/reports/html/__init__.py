"""The report as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

from collections import Counter
from typing import Any

from torchmemlint.model.findings import Report
from torchmemlint.reports.excerpts import Excerpts
from torchmemlint.reports.formats import describe_error
from torchmemlint.reports.html import cards, memory
from torchmemlint.reports.html.fit import budget, by_module
from torchmemlint.reports.html.markup import Element, prose, serialized, tag
from torchmemlint.reports.html.style import STYLE
from torchmemlint.reports.proof_text import closing
from torchmemlint.reports.wording import counted

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def render_html(report: Report, excerpts: Excerpts | None = None) -> str:
    trace = report.trace
    title = trace["target"] if trace else counted(report.summary.get("files_checked", 0), "file")
    style = tag("style")
    style.text = STYLE
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"torchmemlint: {title}"),
        style,
    )
    fix = trace.get("fix") if trace else None
    notes = [*trace["notes"], *(fix["notes"] if fix else ())] if trace else []
    measured = (finding.evidence for finding in report.findings if finding.evidence)
    grows = any(evidence.bytes_per_step or evidence.host_bytes_per_step for evidence in measured)
    body = [
        _header(report, title),
        *(tag("p", describe_error(error), class_="banner error") for error in report.errors),
        *(tag("p", *prose(note), class_="banner note") for note in notes),
        budget(trace) if trace else None,
        memory.by_step(trace, grows) if trace else None,
        _proof(fix) if fix else None,
        _findings(report, excerpts or Excerpts(), is_left=bool(fix and fix["written"])),
        memory.peak(trace) if trace else None,
        by_module(trace) if trace else None,
    ]
    return serialized(tag("html", head, tag("body", tag("main", *body)), lang="en"))


def _header(report: Report, title: str) -> Element:
    levels = Counter(finding.level for finding in report.findings)
    badges = [
        cards.badge(counted(levels[level], level), level) for level in ("error", "warning", "note") if levels[level]
    ]
    if report.summary.get("fixed"):
        badges.insert(0, cards.badge(f"{report.summary['fixed']:,} fixed", "good"))
    trace, facts = report.trace, []
    if trace is not None and trace["device"]:
        facts = [f"{trace['device']} ({trace['allocator']['name']})" if trace["allocator"] else trace["device"]]
        facts += [f"torch {trace['torch']}", counted(trace["steps"], "step")]
        facts += [f"rank {trace['rank']} of {len(trace['ranks'])}"] if len(trace["ranks"]) > 1 else []
    command = "check" if trace is None else "trace --fix" if "fix" in trace else "trace"
    return tag(
        "header",
        tag("h1", title, *badges),
        tag("p", " · ".join([f"torchmemlint {command}", *facts]), class_="muted"),
    )


def _proof(fix: dict[str, Any]) -> Element:
    tried = [cards.edit(edit, fix) for edit in fix["edits"]]
    tried += [cards.allocator_setting(fix["allocator"])] if fix["allocator"] else []
    return tag("section", tag("h2", "Fixes tried"), *tried, tag("p", closing(fix), class_="muted"), id="fixes")


def _findings(report: Report, excerpts: Excerpts, is_left: bool) -> Element:
    shown = [cards.finding(finding, excerpts) for finding in report.findings]
    heading = tag("h2", "Findings that are left" if is_left else "Findings")
    return tag("section", heading, *(shown or [tag("p", "None.", class_="muted")]), id="findings")
