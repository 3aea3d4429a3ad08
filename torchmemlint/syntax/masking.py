"""Blanks out comments and strings, so that plain text searches see code alone at unchanged offsets."""

from __future__ import annotations

import keyword
import re

_OPENER = re.compile(r"""[#'"]""")
_STRING = re.compile(
    r'''"""[^"\\]*(?:(?:\\.|"(?!""))[^"\\]*)*"""'''
    r"""|'''[^'\\]*(?:(?:\\.|'(?!''))[^'\\]*)*'''"""
    r'''|"[^"\\\n]*(?:\\.[^"\\\n]*)*"'''
    r"""|'[^'\\\n]*(?:\\.[^'\\\n]*)*'""",
    re.DOTALL,
)
_PREFIX = re.compile(r"(?<!\w)(?:[rR][bBfFtT]?|[bBfFtT][rR]?|[uU])\Z")
_PREFIX_ENDS = frozenset("rRbBfFtTuU")


def mask(text: str) -> str:
    """Comments become spaces. A string, with its prefix and line breaks, becomes spaces between two `"`."""
    pieces: list[str] = []
    position = 0
    while opener := _OPENER.search(text, position):
        start = opener.start()
        if text[start] == "#":
            end = text.find("\n", start)
            end = len(text) if end < 0 else end
            blank = " " * (end - start)
        else:
            start, end = _string_range(text, start, position)
            blank = f'"{" " * (end - start - 2)}"' if end - start > 1 else " "
        pieces += (text[position:start], blank)
        position = end
    pieces.append(text[position:])
    return "".join(pieces)


def _string_range(text: str, quote: int, floor: int) -> tuple[int, int]:
    string = _STRING.match(text, quote)
    end = string.end() if string else quote + 1
    prefix = _PREFIX.search(text, max(floor, quote - 2), quote) if text[quote - 1 : quote] in _PREFIX_ENDS else None
    if prefix is None:
        return quote, end
    if prefix.group().lower().strip("r") in ("f", "t"):
        body = text[quote:end].replace("{{", "").replace("}}", "")
        if string is None or body.count("{") != body.count("}"):
            end = _end_of_formatted(text, quote) or end
    return prefix.start(), end


def _end_of_formatted(text: str, quote: int) -> int | None:
    """From Python 3.12 on, a replacement field may hold line breaks and the string's own quotes."""
    closer = text[quote] * 3 if text.startswith(text[quote] * 3, quote) else text[quote]
    position, depth = quote + len(closer), 0
    while position < len(text):
        character = text[position]
        if depth == 0 and text.startswith(closer, position):
            return position + len(closer)
        if depth == 0 and (
            text.startswith("{{", position) or (character == "\\" and text[position + 1 : position + 2] != "{")
        ):
            position += 1
        elif character == "{":
            depth += 1
        elif character == "}":
            depth = max(0, depth - 1)
        elif depth and (inner := _STRING.match(text, position)):
            position = inner.end() - 1
        elif depth == 0 and character == "\n" and len(closer) == 1:
            return None
        position += 1
    return None


_LOOSE = re.compile(r" [.(]|\. ")
_KEYWORD_BEFORE = re.compile(rf"(?:[^\w)\]]|\b(?:{'|'.join(keyword.kwlist)}|match|case)) *\Z")
_CHAIN = re.compile(r"(?<=[\w)\]])(?: *\. *[^\W\d]\w*)+(?: *\()?|(?<=\w) +\(")


def tighten(masked: str) -> str:
    """Respells `a . b (` as `a.b(`, moving the spaces behind it, so that searches need know one spelling only."""
    pieces: list[str] = []
    position = 0
    while loose := _LOOSE.search(masked, position):
        start = masked.rfind("\n", 0, loose.start()) + 1
        before = masked[max(start, loose.start() - 12) : loose.start()]
        if not before or (loose.group() != ". " and _KEYWORD_BEFORE.search(before)):
            pieces.append(masked[position : loose.end()])
            position = loose.end()
            continue
        end = masked.find("\n", loose.start())
        end = len(masked) if end < 0 else end
        rest = masked[position:end]
        if not masked[start:end].lstrip().startswith(("from ", "import ")):
            head = max(0, start - position)
            rest = rest[:head] + _CHAIN.sub(
                lambda chain: chain.group().replace(" ", "").ljust(len(chain.group())), rest[head:]
            )
        pieces.append(rest)
        position = end
    return "".join(pieces) + masked[position:]
