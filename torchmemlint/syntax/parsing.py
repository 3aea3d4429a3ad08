"""Hands source to libcst, one definition or statement at a time: parsing is most of what a check costs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import MISSING, fields, is_dataclass
from types import SimpleNamespace
from typing import Any

import libcst as cst

from torchmemlint.model.options import UnanalysableSource
from torchmemlint.syntax.outline import Definition

_CONFIG = cst.PartialParserConfig(encoding="utf-8", default_indent="    ", default_newline="\n")
_ERRORS = (cst.ParserSyntaxError, cst.CSTLogicError, cst.CSTValidationError, SyntaxError)


def _record_for(kind: Any) -> type:
    """A bare namespace that has the defaults and properties of one of libcst's classes, and passes for it."""
    defaults = {it.name: it.default for it in fields(kind) if it.default is not MISSING}
    properties = {name: member for name, member in vars(kind).items() if isinstance(member, property)}
    return type(kind.__name__, (SimpleNamespace,), {**defaults, **properties, "__class__": kind})


_NODES = {name: kind for name, kind in vars(cst).items() if is_dataclass(kind) and hasattr(kind, "visit")}
_LAYOUT = ("SimpleWhitespace", "TrailingWhitespace", "ParenthesizedWhitespace", "Newline", "EmptyLine", "Comment")
_MARKS = ("Comma", "Dot", "AssignEqual", "Colon", "LeftSquareBracket", "RightSquareBracket")
_RECORDS: dict[str, object] = {name: _record_for(kind) for name, kind in _NODES.items()}
# Two in three nodes are of these kinds, and nothing looks into them. `format` takes any keywords and builds nothing.
_RECORDS |= dict.fromkeys((*_LAYOUT, *_MARKS), "".format)


def _as_records(text: str) -> cst.Module:
    """libcst's own nodes take half of the time to build, and refuse valid code such as `return(a if b else c)`.

    Its parser looks their classes up by name.
    """
    vars(cst).update(_RECORDS)
    try:
        return cst.parse_module(text, _CONFIG)
    finally:
        vars(cst).update(_NODES)


def _as_nodes(text: str) -> cst.Module:
    return cst.parse_module(text, _CONFIG)


def _parse(parser: Callable[[str], cst.Module], text: str, first_line: int) -> cst.Module:
    try:
        return parser(text + "\n")
    except _ERRORS as error:
        line = first_line + getattr(error, "raw_line", 1) - 1
        raise UnanalysableSource("libcst cannot parse this statement", line) from None


def parse_module(text: str) -> cst.Module:
    """A tree that can be visited and printed."""
    return _parse(_as_nodes, text, 1)


def parse_lines(lines: list[str], first: int, last: int, inner: Iterable[Definition]) -> Sequence[cst.BaseStatement]:
    """The statements on these lines, which may be indented. Each inner definition becomes an empty class."""
    source = lines[first - 1 : last]
    for definition in inner:
        start, end = definition.first_line - first, definition.last_line - first + 1
        source[start:end] = [_margin(source[start]) + "class _:pass", *[""] * (end - start - 1)]
    if not _margin(source[0]):
        return _parse(_as_records, "\n".join(source), first).body
    wrapper = cst.ensure_type(_parse(_as_records, "\n".join(["if 1:", *source]), first - 1).body[0], cst.If)
    return cst.ensure_type(wrapper.body, cst.IndentedBlock).body


def _margin(line: str) -> str:
    """A form feed sets the indentation back to none."""
    return line[: len(line) - len(line.lstrip())].rpartition("\f")[2]
