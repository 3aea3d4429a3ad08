"""The source text that came with a capture, and findings placed in it."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Mapping
from typing import Any

from torchmemlint.evidence.notebooks import cell_texts
from torchmemlint.model.capture import Place
from torchmemlint.model.errors import UnreadableSource
from torchmemlint.model.findings import Finding, Level
from torchmemlint.sources.reading import declared_encoding


def named(place: Place) -> str:
    return f"{place[0]}:{place[1]}"


def encoded(text: str) -> bytes:
    try:
        return text.encode(declared_encoding(text.encode(errors="replace")))
    except (UnicodeError, LookupError, UnreadableSource):
        return text.encode(errors="replace")


class Source:
    def __init__(self, texts: Mapping[str, str]) -> None:
        texts = {
            **texts,
            **{
                name: cell
                for path, text in texts.items()
                if path.endswith(".ipynb")
                for name, cell in cell_texts(path, text).items()
            },
        }
        self._lines = {path: text.split("\n") for path, text in texts.items()}
        self._spans: dict[str, list[tuple[int, int]]] = {}

    def line(self, place: Place) -> str:
        lines = self._lines.get(place[0], [])
        return lines[place[1] - 1] if 0 < place[1] <= len(lines) else ""

    def statement(self, place: Place) -> list[Place]:
        """All lines of the simple statement at `place`; a run may report any of them."""
        path, line = place
        if path not in self._spans:
            self._spans[path] = _simple_statements("\n".join(self._lines.get(path, [])))
        first, last = next((span for span in self._spans[path] if span[0] <= line <= span[1]), (line, line))
        return [(path, number) for number in range(first, last + 1)]

    def text(self, place: Place) -> str:
        return "\n".join(map(self.line, self.statement(place)))

    def words(self, place: Place) -> set[str]:
        return set(re.findall(r"\w+", re.sub(r"#.*", "", self.text(place))))

    def finding(self, code: str, level: Level, place: Place, message: str, **rest: Any) -> Finding:
        """A finding on the whole of the statement's first line."""
        place = self.statement(place)[0]
        line = re.sub(r"\s+#[^'\"]*$", "", self.line(place)).rstrip()
        column = len(line) - len(line.lstrip()) + 1
        return Finding(code, level, message, place[0], place[1], column, place[1], len(line) + 1, **rest)


def _simple_statements(text: str) -> list[tuple[int, int]]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []
    simple = (node for node in ast.walk(tree) if isinstance(node, ast.stmt) and not hasattr(node, "body"))
    return [(node.lineno, node.end_lineno or node.lineno) for node in simple if not isinstance(node, ast.Match)]
