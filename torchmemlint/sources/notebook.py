"""A notebook's code cells, and where each of their characters lies in the JSON text."""

from __future__ import annotations

import json
import re
from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from torchmemlint.model.errors import UnreadableSource
from torchmemlint.sources.reading import normalize_newlines

_DECODER = json.JSONDecoder()
_BETWEEN_VALUES = re.compile(r"[\s,:]*")
_CHARACTER = re.compile(r"\\u[dD][89abAB]..\\u[dD][c-fC-F]..|\\u....|\\.|.", re.DOTALL)
_LINE_END = re.compile(r"\r\n|\r|\n")


class Cell:
    def __init__(self, document: str, strings: list[tuple[int, int]], is_list: bool) -> None:
        """`strings` are the spans of the JSON strings that hold the source, quotes included."""
        self._document = document
        self._strings = strings
        self._is_list = is_list
        self._source = "".join(json.loads(document[start:end]) for start, end in strings)
        self.lines = normalize_newlines(self._source).split("\n")

    def offset(self, line: int, column: int, *, as_end: bool = False) -> int:
        """The index in the JSON text. Between two strings, the end of a range stays in the first."""
        line = min(max(line, 1), len(self.lines))
        index = self._line_starts[line - 1] + min(max(column - 1, 0), len(self.lines[line - 1]))
        if not self._characters:
            return self._strings[0][0] + 1 if self._strings else 0
        if index == len(self._characters) or (as_end and index > 0):
            return self._characters[index - 1][1]
        return self._characters[index][0]

    def spell(self, text: str) -> str:
        """`text` as it must be written inside this cell's strings, a string to a line if that is the cell's style."""
        line_end = _LINE_END.search(self._source)
        newline = json.dumps(line_end[0] if line_end else "\n")[1:-1]
        if self._is_list:
            newline += f'"{self._separator()}"'
        ascii_only = self._document.isascii()
        return newline.join(json.dumps(line, ensure_ascii=ascii_only)[1:-1] for line in text.split("\n"))

    def _separator(self) -> str:
        if len(self._strings) > 1:
            return self._document[self._strings[0][1] : self._strings[1][0]]
        start = self._strings[0][0]
        return "," + self._document[self._document.rindex("[", 0, start) + 1 : start]

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(match.end() for match in _LINE_END.finditer(self._source))]

    @cached_property
    def _characters(self) -> list[tuple[int, int]]:
        inside = (_CHARACTER.finditer(self._document, start + 1, end - 1) for start, end in self._strings)
        return [character.span() for string in inside for character in string]


class Notebook:
    """`cells` has the Python code cells by their number among all cells; it is empty under another kernel."""

    def __init__(self, data: bytes) -> None:
        try:
            self.document = data.decode("utf-8-sig")
            content = json.loads(self.document) if self.document.strip() else {}
        except UnicodeDecodeError:
            raise UnreadableSource("not a notebook: it is not UTF-8 text") from None
        except (ValueError, RecursionError) as error:
            raise UnreadableSource(f"not a notebook: {_json_problem(self.document, error)}") from None
        if isinstance(content, dict) and "worksheets" in content:
            raise UnreadableSource("in notebook format 3; open and save it in Jupyter to convert it")
        if not isinstance(content, dict) or not _has_cells_or_is_empty(content):
            raise UnreadableSource("not a notebook: it has no list of cells")
        self.cells: dict[int, Cell] = {}
        if content.get("cells") and _is_python(content.get("metadata")):
            places = dict(self._members(self.document.index("{")))
            for number, (cell, place) in enumerate(
                zip(content["cells"], self._values(places["cells"]), strict=True), 1
            ):
                if not isinstance(cell, dict):
                    raise UnreadableSource(f"not a notebook: cell {number} is not an object")
                if (
                    cell.get("cell_type") == "code"
                    and cell.get("source") is not None
                    and _is_python(cell.get("metadata"))
                ):
                    self.cells[number] = self._cell(number, cell["source"], dict(self._members(place))["source"])

    def position(self, offset: int) -> tuple[int, int]:
        """The line and the column of an index in the JSON text."""
        line = bisect_right(self._line_starts, offset)
        return line, offset - self._line_starts[line - 1] + 1

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(match.end() for match in _LINE_END.finditer(self.document))]

    def _cell(self, number: int, source: object, start: int) -> Cell:
        is_list = isinstance(source, list)
        if not all(isinstance(part, str) for part in (source if isinstance(source, list) else [source])):
            raise UnreadableSource(f"not a notebook: the source of cell {number} is not text")
        starts = self._values(start) if is_list else [start]
        return Cell(self.document, [(at, _DECODER.raw_decode(self.document, at)[1]) for at in starts], is_list)

    def _values(self, opening: int) -> Iterator[int]:
        """Where each value of an array, or each key and value of an object, begins. The text is known to be valid."""
        position = opening + 1
        while True:
            gap = _BETWEEN_VALUES.match(self.document, position)
            position = gap.end() if gap else position
            if self.document[position] in "]}":
                return
            yield position
            position = _DECODER.raw_decode(self.document, position)[1]

    def _members(self, opening: int) -> Iterator[tuple[str, int]]:
        places = self._values(opening)
        for key in places:
            yield _DECODER.raw_decode(self.document, key)[0], next(places)


def _has_cells_or_is_empty(content: dict[str, Any]) -> bool:
    if content.get("cells") is None:
        return content.keys() <= {"cells", "metadata", "nbformat", "nbformat_minor"}
    return isinstance(content["cells"], list)


def _json_problem(document: str, error: Exception) -> str:
    if document.startswith("version https://git-lfs"):
        return "it is a Git LFS pointer; run `git lfs pull`"
    if "\n<<<<<<< " in document:
        return "it has merge conflict markers"
    return "its JSON is nested too deeply" if isinstance(error, RecursionError) else f"invalid JSON ({error})"


def _is_python(metadata: Any) -> bool:
    """By what Jupyter records for a notebook and VS Code for a cell."""
    for table, key in (("kernelspec", "language"), ("language_info", "name"), ("vscode", "languageId")):
        entry = metadata.get(table) if isinstance(metadata, dict) else None
        language = entry.get(key) if isinstance(entry, dict) else None
        if isinstance(language, str) and language:
            return "python" in language.lower()
    return True
