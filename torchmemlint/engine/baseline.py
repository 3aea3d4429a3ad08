"""Findings that a team has accepted for now, remembered by their code rather than by their line number."""

from __future__ import annotations

import json
import os
import re
from typing import NamedTuple

from torchmemlint.config.selection import Selection, relative_path
from torchmemlint.model.errors import ConfigurationError, UnreadableSource, cause
from torchmemlint.model.findings import SEVERITY, Finding
from torchmemlint.sources.document import Document
from torchmemlint.sources.reading import decode_settings, read_bytes
from torchmemlint.sources.writing import write_atomically

FORMAT = "torchmemlint-baseline"
VERSION = 1

_DEFINITION = re.compile(r"\s*(?:async\s+def|def|class)\s+(\w+)")


class Entry(NamedTuple):
    path: str
    """Relative to the baseline's folder."""
    code: str
    level: str
    scope: str
    """The classes and functions around the finding."""
    source: str
    """The flagged code."""


class Baseline:
    def __init__(self, file: str) -> None:
        self._file = os.path.abspath(file)
        self._folder = os.path.realpath(os.path.dirname(self._file))
        self._entries: dict[str, list[Entry]] = {}

    @classmethod
    def read(cls, file: str) -> Baseline:
        baseline = cls(file)
        try:
            entries = _parse(decode_settings(read_bytes(file)))
        except (UnreadableSource, ValueError) as error:
            hint = "" if os.path.lexists(file) else "; make one with --write-baseline"
            raise ConfigurationError(f"baseline {relative_path(file, os.getcwd())}: {error}{hint}") from None
        for entry in entries:
            baseline._entries.setdefault(entry.path, []).append(entry)
        return baseline

    @classmethod
    def to_update(cls, file: str) -> Baseline:
        """The entries of files that still exist, so that checking part of a project loses nothing of the rest."""
        if not os.path.exists(file) or os.path.getsize(file) == 0:
            return cls(file)
        try:
            baseline = cls.read(file)
        except ConfigurationError as error:
            raise ConfigurationError(f"{error}; delete the file to write a new baseline in its place") from None
        exists = (name for name in baseline._entries if os.path.exists(os.path.join(baseline._folder, name)))
        baseline._entries = {name: baseline._entries[name] for name in exists}
        return baseline

    def new_findings(self, path: str, findings: list[Finding], document: Document) -> list[Finding]:
        """Each entry excuses one finding, unless that has become more severe."""
        unused: dict[tuple[str, str], list[Entry]] = {}
        for old in sorted(self._entries.get(self._name(path), ()), key=lambda old: SEVERITY[old.level]):
            unused.setdefault(_identity(old), []).append(old)

        def excuse(new: Entry, anywhere: bool) -> bool:
            candidates = unused.get(_identity(new), [])
            for old in candidates:
                if SEVERITY[old.level] >= SEVERITY[new.level] and (anywhere or old.scope == new.scope):
                    candidates.remove(old)
                    return True
            return False

        # Matching by scope first tells which of two equal lines is the new one; the second pass forgives a rename.
        entries = [(finding, self._entry(finding, document)) for finding in findings]
        moved = [(finding, entry) for finding, entry in entries if not excuse(entry, anywhere=False)]
        return [finding for finding, entry in moved if not excuse(entry, anywhere=True)]

    def record(self, path: str, findings: list[Finding], document: Document, looked_for: Selection) -> None:
        """Replaces one file's entries for the rules that were looked for."""
        others = [entry for entry in self._entries.get(self._name(path), ()) if not looked_for.enables(entry.code)]
        self._entries[self._name(path)] = others + [self._entry(finding, document) for finding in findings]

    def write(self) -> int:
        """Returns the number of entries."""
        entries = sorted(entry for of_file in self._entries.values() for entry in of_file)
        # An entry to a line keeps diffs and merges small.
        lines = ",\n".join("    " + json.dumps(entry._asdict()) for entry in entries)
        findings = f"[\n{lines}\n  ]" if entries else "[]"
        text = f'{{\n  "format": "{FORMAT}",\n  "version": {VERSION},\n  "findings": {findings}\n}}\n'
        try:
            os.makedirs(self._folder, exist_ok=True)
            write_atomically(self._file, text.encode())
        except OSError as error:
            raise ConfigurationError(f"cannot write {relative_path(self._file, os.getcwd())}: {cause(error)}") from None
        return len(entries)

    def _name(self, path: str) -> str:
        folder, name = os.path.split(path)
        return relative_path(os.path.join(os.path.realpath(folder), name), self._folder)

    def _entry(self, finding: Finding, document: Document) -> Entry:
        lines = document.lines(finding.cell)
        flagged = lines[finding.line - 1 : finding.end_line]
        if flagged:
            flagged[-1] = flagged[-1][: finding.end_column - 1]
            flagged[0] = flagged[0][finding.column - 1 :]
        source = " ".join(" ".join(re.sub(r"\s#\s.*", "", line) for line in flagged).split())
        return Entry(self._name(finding.path), finding.code, finding.level, _scope(lines[: finding.line]), source)


def _identity(entry: Entry) -> tuple[str, str]:
    """The rule, and as much of the code as a formatter leaves alone."""
    return entry.code, re.sub(r"[\s\\(),]", "", entry.source).replace("'", '"')


def _scope(lines: list[str]) -> str:
    """The definitions that enclose the last line, judged by indentation."""
    names: list[str] = []
    depth = None
    for line in reversed(lines):
        code = line.lstrip()
        if code and code[0] not in "#)" and (depth is None or len(line) - len(code) < depth):
            depth = len(line) - len(code)
            if definition := _DEFINITION.match(line):
                names.insert(0, definition[1])
    return ".".join(names)


def _parse(text: str) -> list[Entry]:
    """Raises ValueError with the cause."""
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        if not text.strip():
            raise ValueError("the file is empty") from None
        if "\n<<<<<<< " in text:
            raise ValueError("it has merge conflict markers") from None
        if text.lstrip().startswith("{"):
            raise ValueError(f"truncated or damaged JSON ({error})") from None
        content = None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError("not a torchmemlint baseline")
    version, findings = content.get("version"), content.get("findings")
    if type(version) is int and version > VERSION:
        raise ValueError(
            f"its version {version} is newer than this torchmemlint reads ({VERSION}); upgrade torchmemlint"
        )
    if version != VERSION or not isinstance(findings, list):
        raise ValueError("damaged: it lacks its version or its list of findings")
    for number, item in enumerate(findings, 1):
        complete = isinstance(item, dict) and all(isinstance(item.get(key), str) for key in Entry._fields)
        if not complete or item["level"] not in SEVERITY:
            raise ValueError(f"damaged: finding {number} needs a valid {', '.join(Entry._fields)}")
    return [Entry(*(item[key] for key in Entry._fields)) for item in findings]
