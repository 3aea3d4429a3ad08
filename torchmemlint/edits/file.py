"""One source file as a syntax tree, and the edits that fixes are made of."""

from __future__ import annotations

import ast
import warnings
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import PurePath

from torchmemlint.model.findings import Edit

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
LOOPS = (ast.For, ast.AsyncFor, ast.While)
_LEAVES = (ast.Name, ast.Constant)
_NAMING_FIELDS: dict[type, str] = {ast.Name: "id", ast.Attribute: "attr", ast.Constant: "value"}
_NAMING_FIELDS |= {kind: "name" for kind in vars(ast).values() if "name" in getattr(kind, "_fields", ())}
_SHARED_FIELDS = frozenset({"ctx", "op", "ops"})
Function = ast.FunctionDef | ast.AsyncFunctionDef
Loop = ast.For | ast.AsyncFor | ast.While
Located = ast.expr | ast.stmt | ast.keyword
Position = tuple[int, int]
"""A line and a column in code points, both from 1."""


class File:
    def __init__(self, path: str, name: str, text: str, ran: Collection[int] = ()) -> None:
        """`name` is how messages call it, and `ran` has the lines that a traced run reached.

        Raises SyntaxError, also for syntax newer than this Python's.
        """
        self.path, self.name, self.text, self.ran = path, name, text, set(ran)
        self.lines = text.split("\n")
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self.tree = ast.parse(text)
        except (ValueError, RecursionError, MemoryError) as error:
            raise SyntaxError(str(error)) from None
        self.parents: dict[ast.AST, ast.AST] = {}
        self.nodes: list[ast.AST] = [self.tree]
        """Each before its children."""
        for node in self.nodes:
            for child in () if type(node) in _LEAVES else children_of(node):
                self.parents[child] = node
                self.nodes.append(child)
        self.statements = [node for node in self.nodes if isinstance(node, ast.stmt)]

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def function_around(self, node: ast.AST) -> Function | None:
        return next((outer for outer in self.ancestors(node) if isinstance(outer, FUNCTIONS)), None)

    def statement_around(self, node: ast.AST) -> ast.stmt:
        while not isinstance(node, ast.stmt):
            node = self.parents[node]
        return node

    def loops_around(self, node: ast.AST) -> list[Loop]:
        """Within its own function, innermost first."""
        scope = self.function_around(node)
        loops = (outer for outer in self.ancestors(node) if isinstance(outer, LOOPS))
        return [loop for loop in loops if self.function_around(loop) is scope]

    def block_of(self, statement: ast.stmt) -> list[ast.stmt]:
        blocks = (getattr(self.parents[statement], name, ()) for name in ("body", "orelse", "finalbody"))
        return next(list(block) for block in blocks if statement in block)

    def statement_at(self, line: int) -> ast.stmt | None:
        """The innermost; for a decorator's line, the definition."""
        around = (node for node in self.statements if _first_line(node) <= line <= (node.end_lineno or 0))
        return max(around, key=lambda node: (node.lineno, node.col_offset), default=None)

    def node_between(self, start: Position, end: Position) -> ast.expr | ast.stmt | None:
        """The outermost expression or statement in a range, which may take in parentheses around it."""
        on_these_lines = (node for line in range(start[0], end[0] + 1) for node in self._by_line.get(line, ()))
        inside = [node for node in on_these_lines if start <= self.start(node) and self.end(node) <= end]
        if not inside:
            return None
        first = min(inside, key=self.start)
        widest = max((node for node in inside if self.start(node) == self.start(first)), key=self.end)
        line, column = self.end(widest)
        rest = self.lines[line - 1][column - 1 : end[1] - 1 if end[0] == line else None].partition("#")[0]
        if isinstance(widest, ast.expr) and rest.strip("), \t"):
            return None
        return widest.value if isinstance(widest, ast.Expr) else widest

    @cached_property
    def _by_line(self) -> dict[int, list[ast.expr | ast.stmt]]:
        found: dict[int, list[ast.expr | ast.stmt]] = {}
        for node in self.nodes:
            if isinstance(node, ast.expr | ast.stmt):
                found.setdefault(node.lineno, []).append(node)
        return found

    @cached_property
    def identifiers(self) -> set[str]:
        """Every name that the code could look up, those in strings such as `getattr`'s included."""
        fields = [getattr(node, field) for node in self.nodes if (field := _NAMING_FIELDS.get(type(node)))]
        return {field for field in fields if isinstance(field, str)}

    def named(self, name: str) -> list[ast.Name | ast.Attribute]:
        return self._by_name.get(name, [])

    def calls_of(self, name: str) -> list[ast.Call]:
        parents = ((node, self.parents[node]) for node in self.named(name))
        return [parent for node, parent in parents if isinstance(parent, ast.Call) and parent.func is node]

    @cached_property
    def _by_name(self) -> dict[str | None, list[ast.Name | ast.Attribute]]:
        found: dict[str | None, list[ast.Name | ast.Attribute]] = {}
        for node in self.nodes:
            if isinstance(node, ast.Name | ast.Attribute):
                found.setdefault(last_name(node), []).append(node)
        return found

    def may_import(self, other: File) -> bool:
        """Whether an import here names the other file, or the package that it is the `__init__.py` of."""
        path = PurePath(other.path)
        return (path.parent.name if path.stem == "__init__" else path.stem) in self._imported_names

    @cached_property
    def _imported_names(self) -> set[str]:
        imports = (node for node in self.statements if isinstance(node, ast.Import | ast.ImportFrom))
        dotted = (name for node in imports for name in (getattr(node, "module", None), *(a.name for a in node.names)))
        return {part for name in dotted if name for part in name.split(".")}

    def has_run(self, statement: ast.stmt) -> bool:
        return not self.ran.isdisjoint(range(statement.lineno, (statement.end_lineno or statement.lineno) + 1))

    def source(self, node: Located) -> str:
        (line, column), (last, end) = self.start(node), self.end(node)
        lines = self.lines[line - 1 : last]
        lines[-1] = lines[-1][: end - 1]
        return "\n".join(lines)[column - 1 :]

    def quoted(self, node: Located) -> str:
        text = " ".join((ast.unparse(node) if self.is_in_string(node) else self.source(node)).split())
        return f"`{text if len(text) <= 60 else text[:57] + '...'}`"

    def start(self, node: Located) -> Position:
        return self._position(node.lineno, node.col_offset)

    def end(self, node: Located) -> Position:
        return self._position(node.end_lineno or node.lineno, node.end_col_offset or 0)

    def _position(self, line: int, byte: int) -> Position:
        encoded = self.lines[line - 1].encode(errors="surrogatepass")
        return line, len(encoded[:byte].decode(errors="replace")) + 1

    def is_in_string(self, node: ast.AST) -> bool:
        """Before Python 3.12, the positions inside an f-string are not reliable."""
        return any(isinstance(outer, ast.JoinedStr) for outer in self.ancestors(node))

    def margin(self, statement: ast.stmt) -> str | None:
        """None unless the statement has its lines to itself."""
        (line, column), (last, end) = self.start(statement), self.end(statement)
        before, after = self.lines[line - 1][: column - 1], self.lines[last - 1][end - 1 :].strip()
        return before if not before.strip() and after[:1] in ("", "#") else None

    def indent_unit(self) -> str:
        return "\t" if any(line.startswith("\t") for line in self.lines) else "    "

    def torch_name(self) -> str | None:
        aliases = (alias for node in self.tree.body if isinstance(node, ast.Import) for alias in node.names)
        for alias in aliases:
            if alias.name == "torch" or (alias.name.startswith("torch.") and alias.asname is None):
                return alias.asname or "torch"
        return None

    def no_grad_name(self) -> str | None:
        imports = (node for node in self.tree.body if isinstance(node, ast.ImportFrom) and node.module == "torch")
        own = (alias.asname or alias.name for node in imports for alias in node.names if alias.name == "no_grad")
        torch = self.torch_name()
        return f"{torch}.no_grad" if torch else next(own, None)

    def replace(self, node: Located, text: str) -> Edit:
        return Edit(*self.start(node), *self.end(node), text)

    def wrap(self, node: Located, before: str, after: str) -> list[Edit]:
        texts = ((self.start(node), before), (self.end(node), after))
        return [Edit(*position, *position, text) for position, text in texts if text]

    def append_call(self, expr: ast.expr, call: str) -> list[Edit]:
        if isinstance(expr, ast.Name | ast.Attribute | ast.Subscript | ast.Call):
            return self.wrap(expr, "", f".{call}")
        return self.wrap(expr, "(", f").{call}")

    def insert_after(self, statement: ast.stmt, line: str) -> Edit | None:
        margin, last = self.margin(statement), self.end(statement)[0]
        end = last, len(self.lines[last - 1]) + 1
        return None if margin is None else Edit(*end, *end, f"\n{margin}{line}")

    def remove(self, statement: ast.stmt) -> Edit:
        """Leaves `pass` where the block would be empty, or the line is shared or has a comment."""
        first, (last, end) = statement.lineno, self.end(statement)
        if (
            self.margin(statement) is None
            or len(self.block_of(statement)) == 1
            or self.lines[last - 1][end - 1 :].strip()
        ):
            return self.replace(statement, "pass")
        start = (first - 1, len(self.lines[first - 2]) + 1) if first > 1 else (1, 1)
        return Edit(*start, last, len(self.lines[last - 1]) + 1, "")

    def put_under(self, statement: ast.stmt, context: str) -> list[Edit] | None:
        """Makes the statement the body of `with context:`. Strings that span lines keep their content."""
        margin, unit = self.margin(statement), self.indent_unit()
        if margin is None:
            return None
        strings = (node for node in ast.walk(statement) if isinstance(node, ast.Constant | ast.JoinedStr))
        inside = {line for node in strings for line in range(node.lineno + 1, self.end(node)[0] + 1)}
        edits = self.wrap(statement, f"with {context}:\n{margin}{unit}", "")
        for line in range(statement.lineno + 1, self.end(statement)[0] + 1):
            if line not in inside and self.lines[line - 1].strip():
                column = len(margin) + 1 if self.lines[line - 1].startswith(margin) else 1
                edits.append(Edit(line, column, line, column, unit))
        return edits

    def add_argument(self, call: ast.Call, text: str) -> Edit:
        """`text` is a keyword argument."""
        line, column = self.end(call)
        arguments = arguments_of(call)
        if not arguments:
            return Edit(line, column - 1, line, column - 1, text)
        end = self._after_parentheses(arguments[-1], call)
        return Edit(*end, *end, f", {text}")

    def remove_argument(self, call: ast.Call, keyword: ast.keyword) -> Edit:
        arguments, (line, column) = arguments_of(call), self.end(call)
        index = arguments.index(keyword)
        if index:
            return Edit(*self._after_parentheses(arguments[index - 1], call), *self.end(keyword), "")
        return Edit(*self.start(keyword), *(self.start(arguments[1]) if arguments[1:] else (line, column - 1)), "")

    def _after_parentheses(self, argument: Located, call: ast.Call) -> Position:
        """The tree's range of `(a + b)` ends before the parenthesis."""
        line, column = self.end(argument)
        limit = self.end(call)[0], self.end(call)[1] - 1
        while (line, column) < limit and self.lines[line - 1][column - 1 : column] == ")":
            column += 1
        return line, column


def _first_line(statement: ast.stmt) -> int:
    return min([statement.lineno, *(node.lineno for node in getattr(statement, "decorator_list", ()))])


def arguments_of(call: ast.Call) -> list[ast.expr | ast.keyword]:
    """In the order in which they are written."""
    arguments: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
    return sorted(arguments, key=lambda argument: (argument.lineno, argument.col_offset))


def keyword_of(call: ast.Call, *names: str) -> ast.keyword | None:
    return next((keyword for keyword in call.keywords if keyword.arg in names), None)


def is_switched_on(call: ast.Call, name: str) -> bool:
    """Whether a keyword argument is given, as anything but a false constant."""
    keyword = keyword_of(call, name)
    return keyword is not None and not (isinstance(keyword.value, ast.Constant) and not keyword.value.value)


def children_of(node: ast.AST) -> list[ast.AST]:
    """Without contexts and operators: all of a tree's `Load`s, `Add`s and so on are one object."""
    found = []
    for name in node._fields:
        part = None if name in _SHARED_FIELDS else getattr(node, name, None)
        if type(part) is list:
            found += [each for each in part if isinstance(each, ast.AST)]
        elif isinstance(part, ast.AST):
            found.append(part)
    return found


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """All that is in a statement, without the statements nested in it."""
    waiting = [node]
    while waiting:
        for child in children_of(waiting.pop()):
            if not isinstance(child, ast.stmt):
                yield child
                waiting.append(child)


def last_name(expr: ast.AST) -> str | None:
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
