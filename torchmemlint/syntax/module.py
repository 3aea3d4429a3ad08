"""One source file: its text, its outline, and the IR of those parts that were asked for."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path

from torchmemlint.model.options import UnanalysableSource
from torchmemlint.syntax import ir
from torchmemlint.syntax.outline import Definition, Outline
from torchmemlint.syntax.outlining import build_outline

_LONGEST_QUOTE = 60


class Module:
    """Raises UnanalysableSource unless the text is Python within the limits."""

    def __init__(self, path: Path, text: str, outline: Outline | None = None) -> None:
        self.path = path
        self.text = text
        self.outline = outline or build_outline(text)
        self._functions: dict[Definition, ir.Function] = {}
        self._statements: dict[int, list[ir.Stmt]] = {}
        self._assigned: dict[tuple[Definition | None, str], list[tuple[ir.Assign, ir.Expr]]] = {}

    def function(self, definition: Definition) -> ir.Function:
        """A `def`, or the body of a class as one without parameters."""
        if definition not in self._functions:
            from torchmemlint.syntax.lower_statements import StatementLowerer
            from torchmemlint.syntax.parsing import parse_lines

            first, inner = definition.first_line, definition.children
            parsed = parse_lines(self._lines, first, definition.last_line, inner)
            self._functions[definition] = StatementLowerer(self.text, self._line_starts, first, inner).define(parsed[0])
        return self._functions[definition]

    def statements(self, first: int, last: int) -> list[ir.Stmt]:
        """One of the outline's top-level statements."""
        if first not in self._statements:
            from torchmemlint.syntax.lower_statements import StatementLowerer
            from torchmemlint.syntax.parsing import parse_lines

            inner = [found for found in self._top_definitions if first <= found.line <= last]
            parsed = parse_lines(self._lines, first, last, inner)
            self._statements[first] = StatementLowerer(self.text, self._line_starts, first, inner).statements(parsed)
        return self._statements[first]

    def body(self, scope: Definition | None, lines: Sequence[int] | None = None) -> list[ir.Stmt]:
        """Of a definition or of the module. Given lines, statements that are far from them may be left out."""
        if scope is not None:
            return self.function(scope).body
        return [
            statement
            for first, last in self.outline.statements
            if lines is None or any(first <= line <= last for line in lines)
            for statement in self.statements(first, last)
        ]

    def assigned_to(self, scope: Definition | None, path: str) -> list[tuple[ir.Assign, ir.Expr]]:
        """The statements of a scope that assign a path, each with the value. Unparsable code has none."""
        if (scope, path) not in self._assigned:
            try:
                block = self.body(scope, self.outline.usage_of(scope).writes.get(path, []))
            except UnanalysableSource:
                block = []
            found = _assignments(block)
            self._assigned[scope, path] = found.get(path, [])
            # A function is lowered whole, so all of its paths are known now.
            self._assigned.update({(scope, other): pairs for other, pairs in found.items()} if scope else {})
        return self._assigned[scope, path]

    def forget_ir(self) -> None:
        """Not during a check, which tells nodes apart by identity."""
        self._functions.clear()
        self._statements.clear()
        self._assigned.clear()
        for derived in ("_lines", "_line_starts"):
            self.__dict__.pop(derived, None)

    def source_of(self, node: ir.Node) -> str:
        """The node as written, on one line and short enough for a message."""
        source = " ".join(self.text[node.start : node.end].split())
        return source if len(source) <= _LONGEST_QUOTE else source[: _LONGEST_QUOTE - 3] + "..."

    def position(self, offset: int) -> tuple[int, int]:
        line = bisect_right(self._line_starts, offset)
        return line, offset - self._line_starts[line - 1] + 1

    def line_of(self, node: ir.Node) -> int:
        return self.position(node.start)[0]

    @cached_property
    def _top_definitions(self) -> list[Definition]:
        return [definition for definition in self.outline.definitions if definition.parent is None]

    @cached_property
    def _lines(self) -> list[str]:
        return self.text.split("\n")

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *accumulate([len(line) + 1 for line in self._lines])]


def _assignments(block: list[ir.Stmt]) -> dict[str, list[tuple[ir.Assign, ir.Expr]]]:
    found: dict[str, list[tuple[ir.Assign, ir.Expr]]] = {}
    for statement in (each for each in ir.statements_in(block) if type(each) is ir.Assign):
        for target in statement.targets:
            pairs = [(target, statement.value)]
            if isinstance(target, ir.Display) and isinstance(statement.value, ir.Display):
                pairs = list(zip(target.items, statement.value.items, strict=False))
            elif isinstance(target, ir.Display) and all(map(ir.dotted, target.items)):
                pairs = [(item, _item_of(statement.value, number)) for number, item in enumerate(target.items)]
            for item, source in pairs:
                found.setdefault(ir.dotted(item) or "", []).append((statement, source))
    return found


def _item_of(whole: ir.Expr, position: int) -> ir.Expr:
    """`self.net, self.prepare = load()` gives `self.net` what `load()[0]` would."""
    return ir.Subscript(whole.start, whole.end, whole, [ir.Literal(whole.end, whole.end, position)])


def validate(text: str) -> None:
    """Raises UnanalysableSource unless the text is Python within the limits."""
    build_outline(text)
