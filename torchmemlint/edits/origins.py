"""Which expressions a storing line keeps, and where the records among them were put together.

These are guesses at where an edit would help. The judge and a run decide whether it may be made.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from torchmemlint.edits.file import File, called_name, container_of, last_name, targets_of
from torchmemlint.edits.program import Program

_NOT_TENSORS = {"item", "tolist", "numpy", "float", "int", "len", "str", "bool", "round", "time", "size", "numel"}
_COUNTING = {"range", "trange", "count"}
_MAX_DEPTH = 6


class Value(NamedTuple):
    file: File
    expr: ast.expr


def stored_values(statement: ast.stmt) -> list[ast.expr]:
    if isinstance(statement, ast.Assign | ast.AugAssign | ast.AnnAssign) and statement.value is not None:
        value = statement.value
        return [value.elt if isinstance(value, ast.ListComp) else value]
    if not isinstance(statement, ast.Expr) or not isinstance(statement.value, ast.Call):
        return []
    call = statement.value
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def parts_of(expr: ast.expr) -> list[ast.expr] | None:
    """The items of a tuple, list, dict or record that is built on the spot."""
    if isinstance(expr, ast.Tuple | ast.List | ast.Set):
        return list(expr.elts)
    if isinstance(expr, ast.Dict):
        return [value for key, value in zip(expr.keys, expr.values, strict=True) if key is not None]
    if isinstance(expr, ast.DictComp | ast.ListComp):
        return [expr.value if isinstance(expr, ast.DictComp) else expr.elt]
    name = called_name(expr) or ""
    if isinstance(expr, ast.Call) and (name == "dict" or name.lstrip("_")[:1].isupper()):
        return [*expr.args, *(keyword.value for keyword in expr.keywords if keyword.arg)]
    return None


class Origins:
    def __init__(self, program: Program) -> None:
        self._program = program

    def leaves(self, value: Value, depth: int = 0) -> list[Value]:
        """What may be tensors in the value: itself, or the items of the record that it is."""
        file, expr = value
        if depth > _MAX_DEPTH or _is_no_tensor(file, expr):
            return []
        parts = parts_of(expr)
        if parts is not None:
            return [leaf for part in parts for leaf in self.leaves(Value(file, part), depth + 1)]
        records = list(self._records(value, depth))
        return [leaf for record in records for leaf in self.leaves(record, depth + 1)] if records else [value]

    def _records(self, value: Value, depth: int) -> Iterator[Value]:
        file, expr = value
        if depth > _MAX_DEPTH:
            return
        if parts_of(expr) is not None:
            yield value
        elif isinstance(expr, ast.Call):
            for home, function in self._program.functions_named(called_name(expr)):
                for node in ast.walk(function):
                    if isinstance(node, ast.Return) and node.value and home.has_run(node):
                        yield from self._records(Value(home, node.value), depth + 1)
        elif isinstance(expr, ast.Name):
            for statement in _bindings(file, expr):
                yield from self._bound(file, statement, expr.id, depth + 1)

    def _bound(self, file: File, statement: ast.stmt, name: str, depth: int) -> Iterator[Value]:
        if isinstance(statement, ast.For):
            whole = container_of(statement.iter) if called_name(statement.iter) in ("items", "values") else None
            if whole is not None and last_name(targets_of(statement)[-1]) == name:
                yield from self._records(Value(file, whole), depth)
        elif isinstance(statement, ast.Assign):
            names = [last_name(target) for target in targets_of(statement)]
            for home, record in self._records(Value(file, statement.value), depth):
                if not isinstance(statement.targets[0], ast.Tuple | ast.List):
                    yield Value(home, record)
                elif isinstance(record, ast.Tuple) and len(record.elts) == len(names):
                    yield from self._records(Value(home, record.elts[names.index(name)]), depth + 1)


def _bindings(file: File, name: ast.Name) -> list[ast.stmt]:
    scope = file.function_around(name)
    return [
        statement
        for statement in file.statements
        if any(isinstance(target, ast.Name) and target.id == name.id for target in targets_of(statement))
        and file.function_around(statement) is scope
        and file.has_run(statement)
    ]


def _is_no_tensor(file: File, expr: ast.expr) -> bool:
    if isinstance(expr, ast.Constant | ast.JoinedStr | ast.Lambda | ast.Starred) or called_name(expr) in _NOT_TENSORS:
        return True
    if isinstance(expr, ast.BinOp):
        return _is_no_tensor(file, expr.left) and _is_no_tensor(file, expr.right)
    return isinstance(expr, ast.Name) and any(_counts(statement, expr.id) for statement in _bindings(file, expr))


def _counts(statement: ast.stmt, name: str) -> bool:
    if not isinstance(statement, ast.For):
        return False
    is_first = last_name(targets_of(statement)[0]) == name
    return called_name(statement.iter) in _COUNTING or (is_first and called_name(statement.iter) == "enumerate")
