"""Small questions about a syntax tree."""

from __future__ import annotations

import ast

STORING_METHODS = {"append", "appendleft", "add", "extend", "insert", "setdefault", "update", "put", "push"}
EVICTING_METHODS = {"pop", "popleft", "popitem", "clear", "remove", "discard", "reset"}


def last_line(node: ast.expr | ast.stmt) -> int:
    return node.end_lineno or node.lineno


def last_name(node: ast.AST) -> str:
    """`seen` for `self.seen.setdefault(key, [])` and for `self.seen[key]`."""
    while True:
        if isinstance(node, ast.Subscript):
            node = node.value
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            node = node.func.value
        else:
            return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""
