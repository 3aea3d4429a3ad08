"""Builds a file's outline in one walk of Python's own syntax tree, which costs a fifth of a libcst parse."""

from __future__ import annotations

import ast
import builtins
import contextlib
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Any

from torchmemlint.model.options import UnanalysableSource
from torchmemlint.syntax import limits
from torchmemlint.syntax.outline import Definition, ImportedName, Outline, Usage

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_NO_EFFECT = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Pass)
_PATH_CHANGES = ("sys.path.insert", "sys.path.append", "sys.path.extend")
_MAY_BE_SHARED = frozenset({ast.Name, ast.Attribute, ast.Subscript, ast.IfExp, ast.BoolOp, ast.NamedExpr})
_LOOKUPS = ("get", "setdefault", "getattr")
_CHILDLESS = frozenset({"ctx", "op", "ops", "type_comment", "kind", "conversion", "arg", "is_async"})


def build_outline(text: str) -> Outline:
    """Raises UnanalysableSource unless the text is Python within the limits."""
    limits.check_size(text)
    with limits.deep_recursion():
        tree = _parse(text)
        walk = _Walk(text)
        walk.all(tree.body, 0)
    usages = (walk.usage, *(definition.usage for definition in walk.definitions))
    if any(not usage.commands.isdisjoint(_PATH_CHANGES) for usage in usages):
        walk.usage.import_folders = _folders_in(tree)
    return Outline(walk.usage, _statement_lines(tree), walk.definitions)


def _parse(text: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return ast.parse(text)
        except MemoryError:
            raise limits.too_deep() from None
        except (SyntaxError, ValueError) as error:
            cause = getattr(error, "msg", str(error))
            failure = UnanalysableSource(f"syntax error: {cause}", getattr(error, "lineno", None))
            if "too many" in cause:
                raise UnanalysableSource(f"{cause}: that is beyond Python's own limit", failure.line) from None
            if isinstance(error, IndentationError) or "\0" in text:
                raise failure from None
        from torchmemlint.syntax.newer import in_older_syntax

        with contextlib.suppress(SyntaxError, UnanalysableSource):
            return ast.parse(in_older_syntax(text))
        raise failure


def _folders_in(tree: ast.Module) -> list[str]:
    """ "lib" for `sys.path.append("../lib")`, and for `os.path.join(here, "..", "lib")` at the top level."""
    assignments = (each.value for each in tree.body if isinstance(each, ast.Assign))
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call) and _spelled(node.func) in _PATH_CHANGES)
    joins = (node for node in assignments if _spelled(node).endswith(".join") or isinstance(node, ast.BinOp))
    given = (node for call in calls for last in call.args[-1:] for node in getattr(last, "elts", [last]))
    folders = dict.fromkeys(map(_folder_of, (*given, *joins)))
    return [folder for folder in folders if folder and folder.isprintable()]


def _folder_of(path: ast.expr) -> str:
    texts = [node for node in ast.walk(path) if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    texts.sort(key=lambda node: (node.lineno, node.col_offset))
    parts = (part for node in texts for part in PureWindowsPath(str(node.value)).parts)
    return "/".join(part for part in parts if part.strip(".\\"))


def _statement_lines(tree: ast.Module) -> list[tuple[int, int]]:
    """Statements that share a line, as in `a = 1; b = 2`, share a range."""
    ranges: list[tuple[int, int, bool]] = []
    own = {statement.name for statement in tree.body if isinstance(statement, _Function)}
    own |= {_spelled(statement.targets[0]) for statement in tree.body if isinstance(statement, ast.Assign)}
    for statement in tree.body:
        is_string = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
        first, matters = statement.lineno, not (is_string or isinstance(statement, _NO_EFFECT))
        if isinstance(statement, _Function) and any(
            _spelled(each).partition(".")[0] in own for each in statement.decorator_list
        ):
            # The file's own decorator may put it in a registry.
            first, matters = statement.decorator_list[0].lineno, True
        if ranges and ranges[-1][1] == first:
            first, _, mattered = ranges.pop()
            matters |= mattered
        ranges.append((first, statement.end_lineno or first, matters))
    return [(first, last) for first, last, matters in ranges if matters]


def _spelled(node: ast.expr) -> str:
    """The name in a decorator, a base or an annotation: `lru_cache(8)` and `Generic[T]` lose their brackets."""
    if type(node) is ast.Name:
        return node.id
    if type(node) is ast.Attribute:
        return f"{_spelled(node.value)}.{node.attr}"
    if type(node) is ast.Call:
        return _spelled(node.func)
    return _spelled(node.value) if type(node) is ast.Subscript else "?"


def _admitted_types(annotation: ast.expr | None) -> tuple[str, ...]:
    if isinstance(annotation, ast.Name | ast.Attribute):
        return (_spelled(annotation),)
    if isinstance(annotation, ast.BinOp):
        return _admitted_types(annotation.left) + _admitted_types(annotation.right)
    if isinstance(annotation, ast.Tuple):
        return tuple(name for item in annotation.elts for name in _admitted_types(item))
    if isinstance(annotation, ast.Subscript) and _spelled(annotation).endswith(("Optional", "Union")):
        return _admitted_types(annotation.slice)
    if isinstance(annotation, ast.Constant) and isinstance(annotation.value, str):
        with contextlib.suppress(SyntaxError, ValueError):
            return _admitted_types(ast.parse(annotation.value, mode="eval").body)
    return ()


def _is_false(node: ast.expr) -> bool:
    return type(node) is ast.Constant and node.value is False


def _may_be_shared(value: ast.expr) -> bool:
    if type(value) is ast.Call:
        return (getattr(value.func, "attr", None) or getattr(value.func, "id", None)) in _LOOKUPS
    return type(value) in _MAY_BE_SHARED


def _is_empty(node: ast.expr) -> bool:
    if isinstance(node, ast.Constant):
        return node.value is None
    if isinstance(node, ast.Call):
        return _spelled(node.func) in ("list", "dict", "set") and not node.args and not node.keywords
    return (isinstance(node, ast.List | ast.Tuple) and not node.elts) or (isinstance(node, ast.Dict) and not node.keys)


@dataclass(slots=True)
class _Loop:
    variable: str = "?"
    source: str = "?"
    """The path that the variable stands for."""
    names: frozenset[str] = frozenset()
    """All that its target binds."""
    is_open: bool = True


def _names_in(target: ast.expr) -> frozenset[str]:
    return frozenset(node.id for node in ast.walk(target) if type(node) is ast.Name)


def _is_picked_by(callee: ast.expr, names: frozenset[str]) -> bool:
    """`block` and `blocks[i]`."""
    chosen = callee.slice if type(callee) is ast.Subscript else callee
    return type(chosen) is ast.Name and chosen.id in names


class _Walk:
    def __init__(self, text: str) -> None:
        self.usage = Usage()
        self.definitions: list[Definition] = []
        self._text = text
        self._lines: list[str] = []
        self._scope: Definition | None = None
        self._loops: list[_Loop] = []

    def all(self, nodes: Iterable[Any], depth: int) -> None:
        for node in nodes:
            if type(node) is ast.Name:
                self.usage.reads.add(node.id)
            elif type(node) is not ast.Constant:
                self.visit(node, depth)

    def visit(self, node: Any, depth: int) -> None:
        kind = type(node)
        if kind is ast.Name:
            self.usage.reads.add(node.id)
        elif kind is not ast.Constant and isinstance(node, ast.AST):
            if depth > limits.MAX_DEPTH:
                raise limits.too_deep(getattr(node, "lineno", None))
            self.usage.size += 1
            _VISITORS.get(kind, _Walk._children)(self, node, depth + 1)

    def _children(self, node: ast.AST, depth: int) -> None:
        for name in node._fields:
            if name not in _CHILDLESS:
                child = getattr(node, name, None)
                if type(child) is list:
                    self.all(child, depth)
                else:
                    self.visit(child, depth)

    def _path(self, node: Any, depth: int) -> str:
        """Also records the calls along the way, and visits their arguments."""
        kind = type(node)
        if kind is ast.Name:
            return str(node.id)
        if depth > limits.MAX_DEPTH:
            raise limits.too_deep(node.lineno)
        if kind is ast.Attribute:
            base = node.value
            return f"{base.id if type(base) is ast.Name else self._path(base, depth + 1)}.{node.attr}"
        if kind is ast.Call:
            return self._call(node, depth + 1) + "()"
        if kind is ast.Subscript:
            self.visit(node.slice, depth)
            return self._path(node.value, depth + 1) + "[]"
        self.visit(node, depth)
        return "?"

    def _read(self, node: ast.expr, depth: int) -> None:
        self.usage.reads.add(self._path(node, depth))

    def _call(self, node: ast.Call, depth: int) -> str:
        path = self._path(node.func, depth)
        self.usage.calls.add(path)
        if self._loops:
            self.usage.loop_calls.add(path)
            for loop in self._loops:
                loop.is_open = loop.is_open and not _is_picked_by(node.func, loop.names)
        arguments = node.args + [keyword.value for keyword in node.keywords] if node.keywords else node.args
        self.all(arguments, depth)
        if not arguments:
            self.usage.bare_calls.add(path)
        elif len(arguments) == 1 and _is_false(arguments[0]):
            self._switch_off(path)
        return path

    def _switch_off(self, path: str) -> None:
        for loop in reversed(self._loops):
            if path.startswith(f"{loop.variable}."):
                path = loop.source + path[len(loop.variable) :]
        self.usage.switched_off.add(path)

    def _expression(self, node: ast.Expr, depth: int) -> None:
        if isinstance(node.value, ast.Call):
            self.usage.commands.add(self._call(node.value, depth))
        else:
            self.visit(node.value, depth)

    def _write(self, target: ast.expr, value: ast.expr | None, depth: int) -> None:
        if type(target) is ast.Tuple or type(target) is ast.List:
            values = value.elts if isinstance(value, ast.Tuple) and len(value.elts) == len(target.elts) else None
            for position, item in enumerate(target.elts):
                self._write(item, values[position] if values else None, depth)
            return
        path = self._path(target.value if isinstance(target, ast.Starred) else target, depth)
        self.usage.writes.setdefault(path, []).append(target.lineno)
        self.usage.comprehended.discard(path)
        if type(target) is ast.Name and (value is None or _may_be_shared(value)):
            self.usage.aliases.add(path)
        if value is not None and _is_false(value):
            self._switch_off(path)
        elif value is not None and _is_empty(value):
            self.usage.drops.add(path)

    def _assign(self, node: ast.Assign | ast.AnnAssign | ast.NamedExpr, depth: int) -> None:
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            self._write(target, node.value, depth)
        self.visit(node.value, depth)

    def _update(self, node: ast.AugAssign, depth: int) -> None:
        self.usage.updates.add(self._path(node.target, depth))
        self.visit(node.value, depth)

    def _delete(self, node: ast.Delete, depth: int) -> None:
        self.usage.has_del |= any(type(target) is not ast.Subscript for target in node.targets)
        self.usage.drops.update(self._path(target, depth) for target in node.targets)

    def _with_item(self, node: ast.withitem, depth: int) -> None:
        self.visit(node.context_expr, depth)
        if node.optional_vars is not None:
            self._write(node.optional_vars, None, depth)

    def _enter_loop(self, target: ast.expr, iterable: ast.expr, names: frozenset[str], depth: int) -> None:
        source = self._path(iterable, depth)
        self.usage.reads.add(source)
        self.usage.has_loop = True
        self._write(target, None, depth)
        variable = target.elts[-1] if isinstance(target, ast.Tuple) and target.elts else target
        is_own_list = source.isidentifier() and source in self.usage.drops
        self._loops.append(_Loop(_spelled(variable), source + "[]", names, is_open=not is_own_list))

    def _leave_loop(self) -> None:
        self.usage.has_open_loop |= self._loops.pop().is_open

    def _for(self, node: ast.For, depth: int) -> None:
        self._enter_loop(node.target, node.iter, _names_in(node.target), depth)
        self.all(node.body, depth)
        self._leave_loop()
        self.all(node.orelse, depth)

    def _while(self, node: ast.While, depth: int) -> None:
        self.usage.has_loop = True
        self._loops.append(_Loop())
        self._children(node, depth)
        self._leave_loop()

    def _comprehension(self, node: ast.ListComp | ast.DictComp, depth: int) -> None:
        usage = self.usage
        for clause in node.generators:
            names = _names_in(clause.target)
            only_here = [name for name in names if name not in usage.writes or name in usage.comprehended]
            self._enter_loop(clause.target, clause.iter, names, depth)
            usage.comprehended.update(only_here)
            self.all(clause.ifs, depth)
        self.all([node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt], depth)
        for _ in node.generators:
            self._leave_loop()

    def _chain(self, node: ast.BoolOp, depth: int) -> None:
        """libcst nests what Python's tree keeps in a list."""
        if depth + len(node.values) > limits.MAX_DEPTH:
            raise limits.too_deep(node.lineno)
        self.all(node.values, depth + len(node.values))

    def _yield(self, node: ast.Yield, depth: int) -> None:
        self.usage.is_generator = True
        self.visit(node.value, depth)

    def _handler(self, node: ast.ExceptHandler, depth: int) -> None:
        caught = (
            getattr(builtins, _spelled(each), Exception) for each in getattr(node.type, "elts", [node.type]) if each
        )
        self.usage.has_handler |= node.type is None or any(each in RuntimeError.__mro__ for each in caught)
        self._children(node, depth)

    def _lambda(self, node: ast.Lambda, depth: int) -> None:
        self.usage.has_lambda = True
        self._children(node, depth)

    def _declare(self, node: ast.Global, depth: int) -> None:
        self.usage.declared.update(node.names)

    def _import(self, node: ast.Import, depth: int) -> None:
        for name in node.names:
            top, _, rest = name.name.partition(".")
            bound = ImportedName(name.asname, name.name) if name.asname else ImportedName(top, top, None, rest)
            self.usage.imports.append(bound)

    def _import_from(self, node: ast.ImportFrom, depth: int) -> None:
        source = "." * node.level + (node.module or "")
        self.usage.imports += [ImportedName(name.asname or name.name, source, name.name) for name in node.names]

    def _define(self, node: _Function | ast.ClassDef, depth: int) -> None:
        bases = node.bases if isinstance(node, ast.ClassDef) else []
        self.all([*node.decorator_list, *bases], depth)
        parameters = {}
        if not isinstance(node, ast.ClassDef):
            given = node.args
            self.all([*given.defaults, *given.kw_defaults], depth)
            every = [*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg]
            parameters = {each.arg: _admitted_types(each.annotation) for each in every if each}
        definition = Definition(
            node.name,
            isinstance(node, ast.ClassDef),
            self._first_line(node),
            node.lineno,
            node.end_lineno or node.lineno,
            tuple(map(_spelled, node.decorator_list)),
            tuple(map(_spelled, bases)),
            next((_spelled(each.value) for each in getattr(node, "keywords", ()) if each.arg == "metaclass"), ""),
            parameters,
            Usage(),
            self._scope,
        )
        self.definitions.append(definition)
        outer = self._scope, self.usage, self._loops
        self._scope, self.usage, self._loops = definition, definition.usage, []
        self.all(node.body, depth)
        self._scope, self.usage, self._loops = outer

    def _first_line(self, node: _Function | ast.ClassDef) -> int:
        """The tree has the decorator's expression, which may begin on a line below its `@`."""
        if not node.decorator_list:
            return node.lineno
        self._lines = self._lines or self._text.split("\n")
        above = range(node.decorator_list[0].lineno, 0, -1)
        return next((line for line in above if self._lines[line - 1].lstrip().startswith("@")), node.lineno)


_VISITORS: dict[type, Callable[[_Walk, Any, int], object]] = {
    ast.Call: _Walk._call,
    ast.Expr: _Walk._expression,
    ast.AugAssign: _Walk._update,
    ast.Delete: _Walk._delete,
    ast.withitem: _Walk._with_item,
    ast.While: _Walk._while,
    ast.BoolOp: _Walk._chain,
    ast.ExceptHandler: _Walk._handler,
    ast.Lambda: _Walk._lambda,
    ast.Import: _Walk._import,
    ast.ImportFrom: _Walk._import_from,
    **dict.fromkeys([ast.Attribute, ast.Subscript], _Walk._read),
    **dict.fromkeys([ast.Assign, ast.AnnAssign, ast.NamedExpr], _Walk._assign),
    **dict.fromkeys([ast.For, ast.AsyncFor], _Walk._for),
    **dict.fromkeys([ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp], _Walk._comprehension),
    **dict.fromkeys([ast.Yield, ast.YieldFrom], _Walk._yield),
    **dict.fromkeys([ast.Global, ast.Nonlocal], _Walk._declare),
    **dict.fromkeys([ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef], _Walk._define),
}
