"""Hands source to libcst, whose time goes by the number of nodes that it builds and validates."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence

import libcst as cst

from torchmemlint.model.options import UnanalysableSource
from torchmemlint.syntax.outline import Outline

_CONFIG = cst.PartialParserConfig(encoding="utf-8", default_indent="    ", default_newline="\n")
_ERRORS = (cst.ParserSyntaxError, cst.CSTLogicError, cst.CSTValidationError, SyntaxError)
_INDENTED = re.compile(r"(?:[ \t]*\f)*[ \t]+[^\s]")
_UNREAD = re.compile(r'([ \t]*)(?:(raise)\b[^;]*|assert\b[^;]*|(" *") *)')
_LINE_BREAK = re.compile(r"\n *")


def parse(text: str, start: int, end: int) -> Sequence[cst.BaseStatement]:
    """The statements in a range of whole lines, which may be indented."""
    source = text[start:end]
    try:
        return _statements(source)
    except _ERRORS as error:
        line = text.count("\n", 0, start) + max(1, getattr(error, "raw_line", 1) - bool(_INDENTED.match(source)))
        raise UnanalysableSource("libcst cannot parse this statement", line) from None


def parse_abridged(text: str, masked: str, outline: Outline, start: int, end: int) -> Sequence[cst.BaseStatement]:
    """The same, less what the IR has no place for: layout, docstrings, messages and inner definitions' bodies."""
    try:
        return _statements("\n".join(_abridged_lines(text, masked, outline, start, end)))
    except _ERRORS:
        return parse(text, start, end)  # For the line of the error.


def _statements(source: str) -> Sequence[cst.BaseStatement]:
    if not _INDENTED.match(source):
        return cst.parse_module(source + "\n", _CONFIG).body
    block = cst.ensure_type(cst.parse_module(f"if 1:\n{source}\n", _CONFIG).body[0], cst.If).body
    return cst.ensure_type(block, cst.IndentedBlock).body


def _abridged_lines(text: str, masked: str, outline: Outline, start: int, end: int) -> Iterator[str]:
    definitions = outline.definitions
    first, last = (bisect_left(definitions, offset, key=lambda found: found.start) for offset in (start + 1, end))
    inner = {definition.start: definition for definition in definitions[first:last]}
    skipped_to = 0
    for index in range(bisect_left(outline.line_starts, start), bisect_left(outline.line_starts, end)):
        begins, ends = outline.line_starts[index], outline.line_ends[index]
        if begins < skipped_to:
            continue
        code = masked[begins:ends].rstrip()
        if begins in inner:
            skipped_to = inner[begins].end
            yield f"{code[: len(code) - len(code.lstrip())]}class _:pass"
        elif (unread := _UNREAD.fullmatch(code)) and (not unread[3] or _is_one_string(text, begins, unread)):
            yield unread[1] + (unread[2] or "pass")
        else:
            line = text[begins : begins + len(code)]
            is_plain = "\n" in line and not any(mark in line for mark in ("#", "\\", '"""', "'''"))
            yield _LINE_BREAK.sub(" ", line) if is_plain else line


def _is_one_string(text: str, offset: int, line: re.Match[str]) -> bool:
    """With no prefix, since an f-string runs code."""
    return text[offset + line.start(3)] in "'\""
