"""Turning a cell into plain Python, line for line."""

from __future__ import annotations

import re
from typing import NamedTuple

from torchmemlint.sources.lexer import LineScanner

_RUN_THEIR_BODY = frozenset({"time", "timeit", "capture", "prun", "memit", "debug", "px"})
_TARGETS = r"[\w.,*()\[\] \t]+"
_TIMED = re.compile(
    rf"(?P<kept>\s*(?:{_TARGETS}=\s*)?)%(?:time|timeit|memit|prun)\s+(?:-[nrpsl]\s*\w+\s+|--?[a-z][a-z-]*\s+)*(?=\S)"
)
_CAPTURED = re.compile(rf"\s*{_TARGETS}=\s*(?=!|%[A-Za-z_])")
_COMMAND = re.compile(
    r"""\s*(?:
        [%!?]
        | [\w.*]+\?\??\s*$
        | (?:pip3?|conda|mamba|cd|ls|cat|cp|mv|rm|mkdir|run|env|load_ext|matplotlib|autoreload)\s+
          (?!(?:if|in|is|and|or|not)\b)(?:[\w~"'$/]|-+[A-Za-z]|\.+(?:/|\s*$))
    )""",
    re.VERBOSE,
)


class PythonLine(NamedTuple):
    text: str
    shift: int = 0
    """How many characters were taken out ahead of the code."""
    rewritten: bool = False
    """Whether the text differs from the cell's in more than the cell's indentation."""


def as_python(lines: list[str]) -> list[PythonLine]:
    """As many lines as the cell has, or none if a cell magic gives it to another language."""
    first = next((line for line in lines if line.strip() and not line.lstrip().startswith("#")), "")
    margin = first[: len(first) - len(first.lstrip(" \t"))]  # IPython removes the first line's indentation from all.
    scanner = LineScanner()
    python = []
    in_command = False
    for original in lines:
        line = original.removeprefix(margin)
        shift = len(original) - len(line)
        if in_command:
            translated = PythonLine("", rewritten=True)
        elif not scanner.between_statements:
            translated = PythonLine(line, shift)
        elif line.lstrip().startswith("%%"):
            if next(iter(line.lstrip()[2:].split()), "") not in _RUN_THEIR_BODY:
                return []
            translated = PythonLine("", rewritten=True)
        else:
            translated = _statement(line, shift)
        in_command = translated.rewritten and line.endswith("\\") and not translated.text.endswith("\\")
        scanner.scan(translated.text)
        python.append(translated)
    return python


def _statement(line: str, shift: int) -> PythonLine:
    if timed := _TIMED.match(line):
        return PythonLine(timed["kept"] + line[timed.end() :], shift + timed.end() - timed.end("kept"), rewritten=True)
    if captured := _CAPTURED.match(line):
        return PythonLine(captured[0] + "None", shift, rewritten=True)
    if _COMMAND.match(line):
        return PythonLine(line[: len(line) - len(line.lstrip())] + "pass", shift, rewritten=True)
    return PythonLine(line, shift)
