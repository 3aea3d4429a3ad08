"""One source file: its text, its outline, and the IR of those parts that were asked for."""

from __future__ import annotations

import re
import symtable
import warnings
from bisect import bisect_right
from functools import cached_property
from pathlib import Path

from torchmemlint.model.options import UnanalysableSource
from torchmemlint.syntax import ir, limits
from torchmemlint.syntax.masking import mask, tighten
from torchmemlint.syntax.outline import Definition, build_outline


class Module:
    def __init__(self, path: Path, text: str) -> None:
        limits.check_size(text)
        self.path = path
        self.text = text
        self.masked = mask(text)
        """The text with comments and strings blanked."""
        self.code = tighten(self.masked)
        """The same, for searching: an offset into it is on the right line, but may be a few columns out."""
        self.outline = build_outline(text, self.code)
        self._functions: dict[Definition, ir.Function] = {}
        self._statements: dict[tuple[int, int], list[ir.Stmt]] = {}

    def check_syntax(self) -> None:
        """Python's own parser is ten times quicker; libcst has the last word, as it knows newer syntax."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                symtable.symtable(self.text, str(self.path), "exec")
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            from torchmemlint.syntax.parsing import parse

            cause = f"syntax error: {getattr(error, 'msg', error)}"
            failure = UnanalysableSource(cause, getattr(error, "lineno", None))
            if isinstance(error, IndentationError) or "\0" in self.text:
                raise failure from None
            try:
                parse("\n" + self.text, 0, len(self.text) + 1)
            except UnanalysableSource:
                raise failure from None

    def function(self, definition: Definition) -> ir.Function:
        if definition not in self._functions:
            from libcst import FunctionDef, ensure_type

            from torchmemlint.syntax.lower_statements import StatementLowerer
            from torchmemlint.syntax.parsing import parse_abridged

            parsed = parse_abridged(self.text, self.masked, self.outline, definition.start, definition.end)
            node = ensure_type(parsed[0], FunctionDef)
            self._functions[definition] = StatementLowerer(self.masked, self.outline, definition.start).function(node)
        return self._functions[definition]

    def statements(self, start: int, end: int) -> list[ir.Stmt]:
        if (start, end) not in self._statements:
            from torchmemlint.syntax.lower_statements import StatementLowerer
            from torchmemlint.syntax.parsing import parse_abridged

            lowerer = StatementLowerer(self.masked, self.outline, start)
            self._statements[start, end] = lowerer.statements(
                parse_abridged(self.text, self.masked, self.outline, start, end)
            )
        return self._statements[start, end]

    def logical_line(self, offset: int) -> tuple[int, int]:
        index = max(0, bisect_right(self.outline.line_starts, offset) - 1)
        return self.outline.line_starts[index], self.outline.line_ends[index]

    def definition_at(self, offset: int) -> Definition | None:
        """The innermost function or class around an offset."""
        index = bisect_right(self.outline.definitions, offset, key=lambda definition: definition.start)
        definition = self.outline.definitions[index - 1] if index else None
        while definition is not None and definition.end < offset:
            definition = definition.parent
        return definition

    def code_of(self, part: Definition | ir.Node) -> str:
        return (self.code if isinstance(part, Definition) else self.masked)[part.start : part.end]

    def source_of(self, node: ir.Node) -> str:
        """The node as written, on one line and short enough for a message."""
        source = " ".join(self.text[node.start : node.end].split())
        return source if len(source) <= 60 else source[:57] + "..."

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(newline.end() for newline in re.finditer("\n", self.text))]

    def position(self, offset: int) -> tuple[int, int]:
        line = bisect_right(self._line_starts, offset)
        return line, offset - self._line_starts[line - 1] + 1


def validate(text: str) -> None:
    """Raises UnanalysableSource unless the text is Python within the limits."""
    Module(Path(), text).check_syntax()
