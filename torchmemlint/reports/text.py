"""The default report: each finding with its source, its flow, its cost and its fix."""

from __future__ import annotations

import unicodedata
from collections import Counter
from itertools import groupby
from typing import NamedTuple

from torchmemlint.model.catalog import rule_name
from torchmemlint.model.findings import Finding, Report
from torchmemlint.reports.escaping import printable
from torchmemlint.reports.excerpts import Excerpts
from torchmemlint.reports.formats import describe_error
from torchmemlint.reports.statistics import folded_notes, statistics_table
from torchmemlint.reports.wording import LEVEL_COLORS, Painter, measured, place, remarks, totals

_MAX_LINE_WIDTH = 160
_MAX_SPAN_LINES = 4
_MAX_PREVIEW_LINES = 6


class _Mark(NamedTuple):
    """A part of one line to underline. Indexes start at 0; None stands for the edge of the line's code."""

    path: str
    cell: int | None
    line: int
    start: int | None
    end: int | None
    primary: bool
    labels: tuple[str, ...]


def render_text(report: Report, excerpts: Excerpts, color: bool = False, show_notes: bool = True) -> str:
    paint = Painter(color)
    if "statistics" in report.summary:
        blocks = ["\n".join(statistics_table(report.summary["statistics"]))]
    else:
        shown = [finding for finding in report.findings if show_notes or finding.level != "note"]
        blocks = ["\n".join(_Block(finding, excerpts, paint).lines()) for finding in shown]
        blocks.append("" if show_notes else paint(folded_notes(report.findings), LEVEL_COLORS["note"]))
    blocks.append("\n".join(remarks(report)))
    if report.trace is not None:
        from torchmemlint.reports.trace_text import render_trace

        blocks.append(render_trace(report, color).strip("\n"))
    closing = [*(paint(describe_error(error), "red") for error in report.errors), *totals(report)]
    return "\n\n".join(filter(None, [*blocks, "\n".join(closing)])) + "\n"


class _Block:
    def __init__(self, finding: Finding, excerpts: Excerpts, paint: Painter) -> None:
        self._finding = finding
        self._excerpts = excerpts
        self._paint = paint
        self._color = LEVEL_COLORS[finding.level]
        self._marks = _marks(finding)
        self._changes = excerpts.preview(finding)
        numbers = [mark.line for mark in self._marks] + [c.line + len(c.added + c.removed) for c in self._changes]
        self._width = len(str(max(numbers)))

    def lines(self) -> list[str]:
        return [self._heading(), *self._excerpt(), *self._remarks(), *self._preview()]

    def _heading(self) -> str:
        finding = self._finding
        where = self._paint(place(finding.path, finding.cell, finding.line, finding.column), bold=True)
        status = finding.evidence.verdict if self._is_confirmed() and finding.evidence else finding.level
        text = finding.evidence.summary if self._is_confirmed() and finding.evidence else finding.message
        return (
            f"{where} {self._paint(printable(f'{finding.code} {status}:'), self._color, bold=True)} {printable(text)}"
        )

    def _is_confirmed(self) -> bool:
        evidence = self._finding.evidence
        return evidence is not None and evidence.verdict == "confirmed" and bool(evidence.summary)

    def _gutter(self, left: object = "", bar: str = "|") -> str:
        return self._paint(f"{left:>{self._width + 1}} {bar}", "blue")

    def _excerpt(self) -> list[str]:
        out = []
        for (path, cell), group in groupby(self._marks, key=lambda mark: (mark.path, mark.cell)):
            marks = list(group)
            source = self._excerpts.lines(path, cell)
            if marks[-1].line > len(source) or marks[0].line < 1:
                labels = [(place(path, cell, mark.line), label) for mark in marks for label in mark.labels]
                out += [f"{self._gutter('', '=')} {where}: {printable(label)}" for where, label in labels]
                continue
            elsewhere = (path, cell) != (self._finding.path, self._finding.cell)
            out.append(f"{self._gutter('', ':')} {place(path, cell, marks[0].line)}" if elsewhere else self._gutter())
            for previous, mark in zip([marks[0], *marks], marks, strict=False):
                if mark.line - previous.line == 2:
                    out.append(f"{self._gutter(mark.line - 1)} {_clipped(source[mark.line - 2])}".rstrip())
                elif mark.line - previous.line > 2:
                    out.append(self._gutter("", ":"))
                out += self._marked(mark, source[mark.line - 1])
        return out

    def _marked(self, mark: _Mark, line: str) -> list[str]:
        start = len(line) - len(line.lstrip()) if mark.start is None else mark.start
        end = len(line.rstrip()) if mark.end is None else mark.end
        before, inside, after = _shown(line[:start]), _shown(line[start:end]), _shown(line[max(start, end) :])
        if len(before + inside + after) > _MAX_LINE_WIDTH:
            before = before if len(before) <= 60 else "..." + before[-57:]
            inside, after = _clipped(inside, 80), _clipped(after, 40)
        color = self._color if mark.primary else "blue"
        underline = ("^" if mark.primary else "-") * max(1, _columns(inside))
        pointer = f"{underline} {printable('; '.join(mark.labels))}".rstrip()
        return [
            f"{self._gutter(mark.line)} {before}{inside}{after}".rstrip(),
            f"{self._gutter()} {' ' * _columns(before)}{self._paint(pointer, color, bold=mark.primary)}",
        ]

    def _remarks(self) -> list[str]:
        finding, evidence, fix = self._finding, self._finding.evidence, self._finding.fix
        details: list[tuple[str, str]] = []
        if evidence is not None and self._is_confirmed():
            details.append((finding.level, finding.message))
        else:
            details += [("trace", measured(finding)), ("cost", finding.cost)]
        if evidence is not None and evidence.holder and evidence.holder not in evidence.summary:
            details.append(("holder", evidence.holder))
        if evidence is not None and len(evidence.ranks) > 1:
            details.append(("ranks", ", ".join(map(str, evidence.ranks))))
        details.append(("help", finding.advice))
        details.append(("rule", f"{rule_name(finding.code)} (torchmemlint explain {finding.code})"))
        if fix is not None:
            details.append(("fix" if fix.safe else "unsafe fix", fix.description))
        bar = self._gutter("", "=")
        return [f"{bar} {self._paint(title + ':', bold=True)} {printable(text)}" for title, text in details if text]

    def _preview(self) -> list[str]:
        out = []
        gained: Counter[int | None] = Counter()
        for cell, line, removed, added in self._changes:
            if cell != self._finding.cell:
                out.append(f"{self._gutter('', ':')} {place(self._finding.path, cell, line)}")
            new_line = line + gained[cell]
            gained[cell] += len(added) - len(removed)
            if len(removed) > 1 and list(map(str.strip, removed)) == list(map(str.strip, added[1:])):
                out += self._changed("+", "green", new_line, added[:2])
                out.append(f"{self._gutter('', ':')} and so on, indented up to line {new_line + len(removed)}")
            else:
                out += self._changed("-", "red", line, removed) + self._changed("+", "green", new_line, added)
        return out

    def _changed(self, sign: str, color: str, first: int, lines: list[str]) -> list[str]:
        shown = [
            self._paint(f"{number:>{self._width + 1}} {sign} {_clipped(line)}".rstrip(), color)
            for number, line in enumerate(lines[:_MAX_PREVIEW_LINES], first)
        ]
        return [*shown, self._gutter("", ":")] if len(lines) > _MAX_PREVIEW_LINES else shown


def _marks(finding: Finding) -> list[_Mark]:
    """The finding's own file or cell comes first, each in the order of its lines."""
    marks: dict[tuple[str, int | None, int], _Mark] = {}
    for line in range(finding.line, min(max(finding.line, finding.end_line), finding.line + _MAX_SPAN_LINES - 1) + 1):
        start = finding.column - 1 if line == finding.line else None
        end = finding.end_column - 1 if line == finding.end_line and (start or 0) < finding.end_column - 1 else None
        marks[finding.path, finding.cell, line] = _Mark(finding.path, finding.cell, line, start, end, True, ())
    for step in finding.flow:
        key = (step.path, step.cell, step.line)
        mark = marks.get(key) or _Mark(*key, None, None, False, ())
        if step.message not in mark.labels:
            marks[key] = mark._replace(labels=(*mark.labels, step.message))
    order = list(dict.fromkeys(key[:2] for key in marks))
    return sorted(marks.values(), key=lambda mark: (order.index(mark[:2]), mark.line))


def _shown(code: str) -> str:
    return printable(code.replace("\t", "    ").replace("\f", ""))


def _clipped(code: str, width: int = _MAX_LINE_WIDTH) -> str:
    code = _shown(code)
    return code if len(code) <= width else code[: width - 3] + "..."


def _columns(text: str) -> int:
    """The width in a terminal."""
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)
