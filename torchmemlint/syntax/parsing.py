"""Hands source to libcst, one definition or statement at a time: parsing is most of what a check costs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import libcst as cst

from torchmemlint.model.options import UnanalysableSource
from torchmemlint.syntax.outline import Definition

_CONFIG = cst.PartialParserConfig(encoding="utf-8", default_indent="    ", default_newline="\n")
_VALIDATE = cst.CSTNode.__post_init__
_ERRORS = (cst.ParserSyntaxError, cst.CSTLogicError, cst.CSTValidationError, SyntaxError)


def parse_module(text: str, first_line: int = 1) -> cst.Module:
    try:
        return _parse(text + "\n")
    except _ERRORS as error:
        line = first_line + getattr(error, "raw_line", 1) - 1
        raise UnanalysableSource("libcst cannot parse this statement", line) from None


def _parse(text: str) -> cst.Module:
    """Without libcst's checks of each node, which are slow and refuse valid code such as `return(a if b else c)`."""
    cst.CSTNode.__post_init__ = tuple  # type: ignore[method-assign,assignment]
    try:
        return cst.parse_module(text, _CONFIG)
    finally:
        cst.CSTNode.__post_init__ = _VALIDATE  # type: ignore[method-assign]


def parse_lines(lines: list[str], first: int, last: int, inner: Iterable[Definition]) -> Sequence[cst.BaseStatement]:
    """The statements on these lines, which may be indented. Each inner definition becomes an empty class."""
    source = lines[first - 1 : last]
    for definition in inner:
        start, end = definition.first_line - first, definition.last_line - first + 1
        source[start:end] = [_margin(source[start]) + "class _:pass", *[""] * (end - start - 1)]
    if not _margin(source[0]):
        return parse_module("\n".join(source), first).body
    wrapper = cst.ensure_type(parse_module("\n".join(["if 1:", *source]), first - 1).body[0], cst.If)
    return cst.ensure_type(wrapper.body, cst.IndentedBlock).body


def _margin(line: str) -> str:
    """A form feed sets the indentation back to none."""
    return line[: len(line) - len(line.lstrip())].rpartition("\f")[2]
