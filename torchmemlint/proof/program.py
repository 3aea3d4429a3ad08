"""The user's files as they ran, and edits to them."""

from __future__ import annotations

import ast
import os
import warnings
from collections.abc import Iterator

from torchmemlint.model.findings import Edit
from torchmemlint.proof.trial import Trial

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
LOOPS = (ast.For, ast.AsyncFor, ast.While)
Function = ast.FunctionDef | ast.AsyncFunctionDef
Located = ast.expr | ast.stmt | ast.keyword


class File:
    def __init__(self, path: str, name: str, text: str, ran: set[int]) -> None:
        """Raises SyntaxError for syntax newer than this Python's."""
        self.path, self.name, self.text, self.ran = path, name, text, ran
        self.lines = text.split("\n")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self.tree = ast.parse(text)
        self.parents = {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}
        self.statements = [node for node in ast.walk(self.tree) if isinstance(node, ast.stmt)]
        self._locals: dict[Function, set[str]] = {}

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def function_around(self, node: ast.AST) -> Function | None:
        return next((outer for outer in self.ancestors(node) if isinstance(outer, FUNCTIONS)), None)

    def locals_of(self, function: Function) -> set[str]:
        if function not in self._locals:
            nodes = [node for node in ast.walk(function) if self.function_around(node) is function]
            bound = {node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}
            outer = {name for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
            self._locals[function] = (bound | {node.arg for node in nodes if isinstance(node, ast.arg)}) - outer
        return self._locals[function]

    def loops_around(self, node: ast.AST) -> list[ast.For | ast.AsyncFor | ast.While]:
        """Within its own function, innermost first."""
        scope = self.function_around(node)
        loops = (outer for outer in self.ancestors(node) if isinstance(outer, LOOPS))
        return [loop for loop in loops if self.function_around(loop) is scope]

    def statement_at(self, line: int) -> ast.stmt | None:
        """The innermost; for a decorator's line, the definition."""
        around = (node for node in self.statements if _first_line(node) <= line <= (node.end_lineno or 0))
        return max(around, key=lambda node: (node.lineno, node.col_offset), default=None)

    def has_run(self, statement: ast.stmt) -> bool:
        return not self.ran.isdisjoint(range(statement.lineno, (statement.end_lineno or statement.lineno) + 1))

    def source(self, node: Located) -> str:
        return ast.get_source_segment(self.text, node) or ast.unparse(node)

    def quoted(self, node: Located) -> str:
        text = " ".join(self.source(node).split())
        return f"`{text if len(text) <= 60 else text[:57] + '...'}`"

    def start(self, node: Located) -> tuple[int, int]:
        return self._position(node.lineno, node.col_offset)

    def end(self, node: Located) -> tuple[int, int]:
        return self._position(node.end_lineno or node.lineno, node.end_col_offset or 0)

    def _position(self, line: int, byte: int) -> tuple[int, int]:
        return line, len(self.lines[line - 1].encode()[:byte].decode()) + 1

    def margin(self, statement: ast.stmt) -> str | None:
        """None unless the statement has its lines to itself."""
        (line, column), (last, end) = self.start(statement), self.end(statement)
        before, after = self.lines[line - 1][: column - 1], self.lines[last - 1][end - 1 :].strip()
        return before if not before.strip() and after[:1] in ("", "#") else None

    def wrap(self, node: Located, before: str, after: str) -> list[Edit]:
        texts = ((self.start(node), before), (self.end(node), after))
        return [Edit(*position, *position, text) for position, text in texts if text]

    def append_call(self, expr: ast.expr, call: str) -> list[Edit]:
        if isinstance(expr, ast.Name | ast.Attribute | ast.Subscript | ast.Call):
            return self.wrap(expr, "", f".{call}")
        return self.wrap(expr, "(", f").{call}")

    def torch_name(self) -> str | None:
        aliases = (alias for node in self.tree.body if isinstance(node, ast.Import) for alias in node.names)
        for alias in aliases:
            if alias.name == "torch" or (alias.name.startswith("torch.") and alias.asname is None):
                return alias.asname or "torch"
        return None


class Program:
    def __init__(self, trial: Trial) -> None:
        self._directory = trial.directory
        self.files: dict[str, File] = {}
        self.unparsed: list[str] = []
        for name, text in trial.capture.sources.items():
            ran = {line for record in trial.records for line in record.ran.get(name, ())}
            try:
                self.files[self.absolute(name)] = File(self.absolute(name), name, text, ran)
            except (SyntaxError, ValueError, RecursionError):
                self.unparsed.append(name)
        self._functions: dict[str | None, list[tuple[File, Function]]] = {}
        for file in self.files.values():
            for node in file.statements:
                if isinstance(node, FUNCTIONS):
                    self._functions.setdefault(node.name, []).append((file, node))

    def absolute(self, name: str) -> str:
        return os.path.normpath(os.path.join(self._directory, name))

    def statement_at(self, path: str, line: int) -> tuple[File, ast.stmt] | None:
        file = self.files.get(self.absolute(path))
        statement = file.statement_at(line) if file else None
        return (file, statement) if file and statement else None

    def functions_named(self, name: str | None) -> list[tuple[File, Function]]:
        return self._functions.get(name, [])


def _first_line(statement: ast.stmt) -> int:
    return min([statement.lineno, *(node.lineno for node in getattr(statement, "decorator_list", ()))])


def last_name(expr: ast.expr) -> str | None:
    """`c` for `a.b.c`."""
    return expr.id if isinstance(expr, ast.Name) else expr.attr if isinstance(expr, ast.Attribute) else None


def called_name(expr: ast.AST) -> str | None:
    return last_name(expr.func) if isinstance(expr, ast.Call) else None


def container_of(expr: ast.expr) -> ast.Name | ast.Attribute | None:
    """`self.rows` for `self.rows[key].append(x)`."""
    while not isinstance(expr, ast.Name | ast.Attribute):
        if isinstance(expr, ast.Subscript | ast.Starred):
            expr = expr.value
        elif isinstance(expr, ast.Call) and isinstance(expr.func, ast.Attribute):
            expr = expr.func.value
        else:
            return None
    return expr


def targets_of(statement: ast.stmt) -> list[ast.expr]:
    """What a statement assigns to, with tuples taken apart."""
    found: list[ast.expr] = list(getattr(statement, "targets", ()))
    found += [statement.target] if isinstance(statement, ast.AugAssign | ast.AnnAssign | ast.For) else []
    flat = []
    while found:
        target = found.pop(0)
        if isinstance(target, ast.Tuple | ast.List):
            found += target.elts
        else:
            flat.append(target)
    return flat


def changed_by(statement: ast.stmt) -> list[ast.Name | ast.Attribute]:
    """The variables that a statement assigns, stores into or calls a method of for its effect."""
    changed = [statement.value] if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call) else []
    return [found for expr in (*targets_of(statement), *changed) if (found := container_of(expr)) is not None]
