"""Limits on size and nesting, far above real code and well below where libcst crashes or hangs."""

from __future__ import annotations

import re

from torchmemlint.model.options import UnanalysableSource

MAX_CHARACTERS = 2_000_000
MAX_NESTING = 100
MAX_CHAIN = 400
MAX_BRANCHES = 400

_TOKENS = re.compile(r"[][(){},]|\*\*|[-+*/%@&|^~.\"]|\b(?:and|or|not|if|lambda|for|await)\b")


def check_size(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise UnanalysableSource(f"the file has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}")


def may_be_beyond(text: str, code: str, start: int, end: int) -> bool:
    """Most long statements are docstrings, or lists with an item on each line."""
    count = code.count
    if text.find("{", start, end) >= 0 and count('"', start, end) and code.find(" " * 200, start, end) >= 0:
        return True
    return end - start - count(" ", start, end) > 2 * MAX_NESTING


def check_statement(text: str, code: str, start: int, end: int) -> None:
    """Checks one logical line. `code` is the masked `text`."""
    _check_expression(code[start:end], text, start)
    for string in re.finditer(r'" {200,}"', code[start:end]):
        source = text[start + string.start() : start + string.end()]
        if source[:2].lower().lstrip("r")[:1] in ("f", "t"):
            for replacement in re.findall(r"\{[^}]{200,}", source.replace("{{", "")):
                _check_expression(replacement, text, start)


def _check_expression(code: str, text: str, offset: int) -> None:
    chains = [0.0]
    for token in _TOKENS.findall(code):
        if token in "([{":
            chains[-1] += 1
            chains.append(0)
        elif token in ")]}":
            chains = chains[:-1] or [0.0]
        elif token == ",":
            chains[-1] = 0
        else:
            chains[-1] += 0.5 if token == '"' else 1
        if len(chains) > MAX_NESTING + 1:
            raise beyond(f"brackets nest deeper than the limit of {MAX_NESTING}", text, offset)
        if sum(chains) > MAX_CHAIN:
            raise beyond(f"an expression chains more operations than the limit of {MAX_CHAIN}", text, offset)


def beyond(message: str, text: str, offset: int) -> UnanalysableSource:
    return UnanalysableSource(message, text.count("\n", 0, offset) + 1)
