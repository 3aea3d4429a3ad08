"""Suppression comments: reading them, applying them, and noting those that do nothing."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from torchmemlint.config.selection import code_prefix
from torchmemlint.model.catalog import UNUSED_SUPPRESSION, is_trace_only
from torchmemlint.model.findings import Edit, Finding
from torchmemlint.sources.document import Document
from torchmemlint.sources.statements import Statement, statements

_DIRECTIVE = re.compile(
    r"""\#\s*(?:
        (?P<noqa>noqa)\b(?:[^\S\n]*:\s*(?P<codes>(?:[A-Z]+\d*\b[\s,]*)*))?
        | torchmemlint\s*:\s*ignore(?P<file>-file)?(?![\w-])(?:\s*(?:\[(?P<names>[^\]\#]*)\]?|[:=(](?P<loose>[^\#]*)))?
    )""",
    re.IGNORECASE | re.VERBOSE,
)


class _Suppression(NamedTuple):
    """One rule named by one comment, or all rules if the comment names none."""

    word: str
    prefix: str | None
    """None if the word names no rule."""
    cell: int | None
    lines: range | None
    """The statement's lines; None for the whole file."""
    line: int
    column: int
    ours: bool = True
    """A bare `# noqa` may be there for another linter."""

    def covers(self, finding: Finding) -> bool:
        if self.prefix is None or not finding.code.startswith(self.prefix):
            return False
        return self.lines is None or (self.cell == finding.cell and finding.line in self.lines)


class Suppressions:
    def __init__(self, document: Document) -> None:
        self._document = document
        text = document.text.lower()
        self._may_have_ours = "torchmemlint" in text or ("noqa" in text and "tml" in text)

    @cached_property
    def _all(self) -> list[_Suppression]:
        """Read only when needed: most files with another linter's `# noqa` have no finding to hide."""
        has_bare_noqa = any(not directive["codes"] for directive in _DIRECTIVE.finditer(self._document.text))
        cells = self._document.cells if self._may_have_ours or has_bare_noqa else {}
        return [entry for cell in cells for found in statements(self._document, cell) for entry in _read(cell, found)]

    @property
    def cover_everything(self) -> bool:
        return self._may_have_ours and any(entry.lines is None and entry.prefix == "TML" for entry in self._all)

    def covers(self, finding: Finding) -> bool:
        return any(entry.covers(finding) for entry in self._all)

    def apply(self, path: str, findings: list[Finding]) -> list[Finding]:
        """The findings that no comment covers, and a note for each suppression of ours that covers none."""
        if not findings and not self._may_have_ours:
            return []
        notes = [
            _unused(path, entry)
            for entry in self._all
            if _is_judged(entry) and not any(entry.covers(finding) for finding in findings)
        ]
        kept = [finding for finding in findings if not self.covers(finding)]
        # A comment that names no rule would otherwise hide the note about itself.
        explicit = [entry for entry in self._all if entry.prefix != "TML"]
        return kept + [note for note in notes if not any(entry.covers(note) for entry in explicit)]


def suppressing_edit(document: Document, finding: Finding) -> Edit:
    """Adds the rule to a comment of ours in the statement, or a new comment at its end, where one is always allowed."""
    found = next((each for each in statements(document, finding.cell) if finding.line in each.lines), None)
    for comment in found.comments if found else ():
        line, column = comment.start
        for directive in _DIRECTIVE.finditer(" " * column + comment.string):
            if directive["names"] and not directive["file"]:
                at = directive.end("names") + 1
                return Edit(line, at, line, at, f", {finding.code}", finding.cell)
    line = found.lines[-1] if found else finding.line
    at = len(document.lines(finding.cell)[line - 1].rstrip()) + 1
    return Edit(line, at, line, at, f"  # torchmemlint: ignore[{finding.code}]", finding.cell)


def _read(cell: int | None, statement: Statement) -> Iterator[_Suppression]:
    """A comment covers the statement that it is in. One of ours on a line of its own covers the next."""
    for comment in statement.comments:
        line, column = comment.start
        for found in _DIRECTIVE.finditer(" " * column + comment.string):
            is_stray = found["noqa"] and line not in statement.lines
            yield from _entries(found, cell, range(0) if is_stray else statement.lines, line)


def _entries(found: re.Match[str], cell: int | None, statement: range, line: int) -> Iterator[_Suppression]:
    lines = None if found["file"] else statement
    group = next((name for name in ("codes", "names", "loose") if found[name] is not None), None)
    if group is None:
        yield _Suppression(found[0], "TML", cell, lines, line, found.start() + 1, ours=not found["noqa"])
        return
    for word in re.finditer(r"[\w-]+", found[group]):
        if not found["noqa"] or word[0].upper().startswith("TML"):
            column = found.start(group) + word.start() + 1
            yield _Suppression(word[0], code_prefix(word[0]), cell, lines, line, column)


def _is_judged(entry: _Suppression) -> bool:
    """Only a run can tell whether a trace-only rule fires."""
    prefix = entry.prefix or ""
    return entry.ours and not is_trace_only(prefix) and prefix != UNUSED_SUPPRESSION


def _unused(path: str, entry: _Suppression) -> Finding:
    if entry.prefix is None:
        message = f"`{entry.word}` is not a rule, so it suppresses nothing."
        advice = "Correct it or remove it; `torchmemlint rules` lists the rules."
    else:
        subject = "This comment" if entry.word.startswith("#") else f"`{entry.word}`"
        message = f"{subject} suppresses nothing {'in this file' if entry.lines is None else 'here'}."
        advice = "Remove it, so that it cannot hide a later finding."
    end = entry.column + len(entry.word)
    return Finding(
        UNUSED_SUPPRESSION, "note", message, path, entry.line, entry.column, entry.line, end, entry.cell, advice=advice
    )
