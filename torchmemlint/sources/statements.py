"""Where each statement begins and ends, and which comments belong to it."""

from __future__ import annotations

import contextlib
import tokenize
import warnings
from typing import NamedTuple

from torchmemlint.sources.document import Document
from torchmemlint.sources.ipython import as_python

_LAYOUT = (tokenize.NL, tokenize.INDENT, tokenize.DEDENT, tokenize.ENDMARKER)


class Statement(NamedTuple):
    """A logical line: a simple statement, or the header of a block."""

    lines: range
    """Empty for the comments after the last statement."""
    comments: list[tokenize.TokenInfo]
    """Those in it, and those on lines of their own above it."""


def statements(document: Document, cell: int | None) -> list[Statement]:
    """In a file with a syntax error, those that can be told apart."""
    lines = document.lines(cell)
    if cell is not None:
        lines = [" " * line.shift + line.text for line in as_python(lines)]
    found: list[Statement] = []
    comments: list[tokenize.TokenInfo] = []
    first = None
    for token in _tokens(lines):
        if token.type == tokenize.COMMENT:
            comments.append(token)
        elif token.type == tokenize.NEWLINE and first is not None:
            found.append(Statement(range(first, token.start[0] + 1), comments))
            comments, first = [], None
        elif token.type not in _LAYOUT and first is None:
            first = token.start[0]
    return [*found, Statement(range(0), comments)]


def _tokens(lines: list[str]) -> list[tokenize.TokenInfo]:
    """Indentation plays no part here, so it is set aside, and a line that is indented wrongly stops nothing."""
    tokens = []
    with contextlib.suppress(tokenize.TokenError, SyntaxError, UnicodeError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for token in tokenize.generate_tokens((line.lstrip() + "\n" for line in lines).__next__):
            number, column = token.start
            line = lines[number - 1] if number <= len(lines) else ""
            tokens.append(token._replace(start=(number, column + len(line) - len(line.lstrip()))))
    return tokens
