"""One card for each finding, and for each fix that was tried."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from torchmemlint.model.catalog import rule_name
from torchmemlint.model.findings import Finding
from torchmemlint.reports.excerpts import Excerpts
from torchmemlint.reports.fit_text import remedy_figures, remedy_status
from torchmemlint.reports.html.markup import Element, prose, tag
from torchmemlint.reports.proof_text import status_of
from torchmemlint.reports.wording import place

_MAX_SPAN_LINES = 6
_MAX_CHANGED_LINES = 24
_MAX_LINE_WIDTH = 400

Fact = tuple[str, Sequence[Element | str]]


def badge(text: str, kind: str) -> Element:
    return tag("span", text, class_=f"badge {kind}")


def finding(found: Finding, excerpts: Excerpts) -> Element:
    evidence, fix = found.evidence, found.fix
    confirmed = evidence is not None and evidence.verdict == "confirmed"
    badges = [badge(found.level, found.level), *([badge(evidence.verdict, "plain")] if evidence else [])]
    facts: list[Fact] = []
    if evidence is not None:
        facts.append(("Holder", [tag("code", evidence.holder)] if evidence.holder else []))
        facts.append(("Measured" if confirmed else "Trace", prose(evidence.summary)))
        facts.append(("Ranks", [", ".join(map(str, evidence.ranks))] if len(evidence.ranks) > 1 else []))
    facts += [("Cost", [] if confirmed else prose(found.cost)), ("Advice", prose(found.advice))]
    if fix is not None:
        facts.append(("Fix" if fix.safe else "Unsafe fix", prose(fix.description)))
    rows = [
        _row(sign, change.line + offset, text)
        for change in excerpts.preview(found)
        for sign, lines in (("-", change.removed), ("+", change.added))
        for offset, text in enumerate(lines[:_MAX_CHANGED_LINES])
    ]
    return _card(
        found.level,
        [*badges, *_title(found.code, place(found.path, found.cell, found.line, found.column))],
        tag("p", *prose(found.message)),
        *_excerpts(found, excerpts),
        _facts(facts),
        _code(rows),
    )


def edit(tried: dict[str, Any], fix: dict[str, Any]) -> Element:
    kind = "good" if tried["kept"] else "warning"
    elsewhere = f" in {tried['edited_path']}" if tried["edited_path"] not in (None, tried["path"]) else ""
    facts: list[Fact] = [
        ("Holder", [tag("code", tried["holder"])] if tried["holder"] else []),
        ("Before", prose(tried["measured"])),
        ("Check", prose(tried["caution"] or "")),
        ("Edit", prose((tried["description"] or "") + elsewhere)),
    ]
    summary = tried["summary"].replace(" -> ", " → ")
    return _card(
        kind,
        [badge(status_of(tried, fix), kind), *_title(tried["code"], place(tried["path"], None, tried["line"]))],
        tag("p", *prose(summary[:1].upper() + summary[1:]), class_="lead"),
        _facts(facts),
        _code(_hunks(tried["change"])),
    )


def remedy(found: dict[str, Any], trace: dict[str, Any]) -> Element:
    kind = "good" if found["chosen"] else "note" if found["same_results"] else "warning"
    figures = remedy_figures(found, trace["fit"])
    return _card(
        kind,
        [badge(remedy_status(found, trace), kind), tag("span", *prose(found["description"]))],
        tag("p", figures[:1].upper() + figures[1:], class_="lead" if found["chosen"] else ""),
        _facts([("Proof" if found["proved"] else "Run", prose(found["proof"] or ""))]),
        _code(_hunks(found["change"])) if found["chosen"] else None,
    )


def allocator_setting(tried: dict[str, Any]) -> Element:
    kind = "good" if tried["helps"] else "warning"
    heading = [badge("helps" if tried["helps"] else "does not help", kind), tag("code", tried["setting"])]
    return _card(kind, heading, tag("p", tried["summary"].replace(" -> ", " → "), class_="lead"))


def _card(kind: str, heading: list[Element], *body: Element | None) -> Element:
    return tag("article", tag("h3", *heading), *body, class_=f"card {kind}")


def _title(code: str, where: str) -> list[Element]:
    return [tag("span", f"{code} {rule_name(code)}"), tag("span", where, class_="place")]


def _facts(facts: Iterable[Fact]) -> Element:
    shown = [(name, value) for name, value in facts if any(isinstance(part, Element) or part for part in value)]
    return tag("dl", *(part for name, value in shown for part in (tag("dt", name), tag("dd", *value))))


def _code(rows: list[Element]) -> Element | None:
    return tag("div", tag("table", *rows), class_="source") if rows else None


def _row(sign: str, number: int | None, text: str, label: str = "") -> Element:
    kind = {"-": "removed", "+": "added", "!": "primary"}.get(sign, "")
    text = text.replace("\t", "    ")
    text = text if len(text) <= _MAX_LINE_WIDTH else text[:_MAX_LINE_WIDTH] + "…"
    gutter = "⋮" if number is None else f"{number} {sign if sign in '-+' else ' '}"
    remark = tag("span", *prose(label), class_="label") if label else None
    return tag("tr", tag("th", gutter), tag("td", tag("span", text, class_="text"), remark), class_=kind)


def _hunks(lines: list[str]) -> list[Element]:
    rows: list[Element] = []
    old = new = 0
    for line in lines[: 2 * _MAX_CHANGED_LINES]:
        if header := re.match(r"@@ -(\d+)\S* \+(\d+)", line):
            old, new = int(header[1]), int(header[2])
            rows += [_row(" ", None, "")] if rows else []
            continue
        rows.append(_row(line[0], old if line[0] == "-" else new, line[1:]))
        old, new = old + (line[0] != "+"), new + (line[0] != "-")
    return rows


def _excerpts(found: Finding, excerpts: Excerpts) -> list[Element | None]:
    """The finding's own file first. Where the source is gone, its steps are listed without it."""
    home = found.path, found.cell
    own = range(found.line, min(max(found.line, found.end_line), found.line + _MAX_SPAN_LINES - 1) + 1)
    labels: dict[tuple[str, int | None], dict[int, list[str]]] = defaultdict(dict, {home: {line: [] for line in own}})
    for step in found.flow:
        labels[step.path, step.cell].setdefault(step.line, []).append(step.message)
    parts: list[Element | None] = []
    for (path, cell), marks in labels.items():
        source = excerpts.lines(path, cell)
        if max(marks) > len(source) or min(marks) < 1:
            steps = [(line, label) for line in sorted(marks) for label in marks[line]]
            parts += [tag("p", f"{place(path, cell, line)}: ", *prose(label), class_="muted") for line, label in steps]
            continue
        near = {line + offset for line in marks for offset in (-1, 0, 1) if 0 < line + offset <= len(source)}
        shown = sorted(line for line in near if line in marks or source[line - 1].strip())
        rows = []
        for previous, line in zip([shown[0], *shown], shown, strict=False):
            rows += [_row(" ", None, "")] if any(map(str.strip, source[previous : line - 1])) else []
            sign = "!" if (path, cell) == home and line in own else " "
            rows.append(_row(sign, line, source[line - 1], "; ".join(dict.fromkeys(marks.get(line, ())))))
        parts += [tag("p", place(path, cell), class_="place")] if (path, cell) != home else []
        parts.append(_code(rows))
    return parts
