"""How a check asks for an edit. It is apart from the judge, which a file without findings never loads."""

from typing import NamedTuple

Span = tuple[int, int]
"""Offsets in code points into the file's text. An expression's may take in its parentheses."""


class Wish(NamedTuple):
    kind: str
    """A key of `_ON_EXPRESSIONS` or `_ON_ONE_NODE` in `remedies`."""
    spans: tuple[Span, ...]
    name: str = ""
    is_tensor: bool = False
    """The check saw a tensor there on every path."""
