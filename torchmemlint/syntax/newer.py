"""Respells syntax that the running Python may not know, keeping every line in its place, so that it can be outlined."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import libcst as cst

from torchmemlint.syntax.parsing import parse_module

_STACK_BYTES = 512 * 1024 * 1024


def in_older_syntax(text: str) -> str:
    """Nothing has measured this text's depth yet, and libcst's parser crashes where its stack ends."""
    usual = threading.stack_size(_STACK_BYTES)
    try:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(lambda: parse_module(text).visit(_Respelling()).code).result()
    finally:
        threading.stack_size(usual)


def _code(node: cst.CSTNode) -> str:
    return cst.Module([]).code_for_node(node)


def _in_place_of(node: cst.CSTNode, items: list[cst.CSTNode]) -> cst.BaseExpression:
    """A tuple of the items, on as many lines as the node had."""
    inside = "".join(f"({_code(item)})," for item in items)
    padding = "\n" * (_code(node).count("\n") - inside.count("\n"))
    return cst.parse_expression(f"({inside}{padding})")


def _fields(node: cst.CSTNode) -> Iterator[cst.CSTNode]:
    """The expressions in a string."""
    for child in node.children:
        yield from [child.expression] if hasattr(child, "expression") else _fields(child)


class _Respelling(cst.CSTTransformer):
    def on_visit(self, node: cst.CSTNode) -> bool:
        return not isinstance(node, cst.ConcatenatedString)

    def on_leave(self, original_node: cst.CSTNodeT, updated_node: cst.CSTNodeT) -> cst.CSTNodeT:
        return _respelled(updated_node)  # type: ignore[return-value]


def _respelled(node: cst.CSTNode) -> cst.CSTNode:
    if type(node).__name__ in ("FormattedString", "TemplatedString", "ConcatenatedString"):
        return _in_place_of(node, list(_fields(node)))
    if isinstance(node, cst.TypeAlias):
        return cst.Assign([cst.AssignTarget(node.name)], _in_place_of(node, []), node.semicolon)
    if isinstance(node, cst.FunctionDef | cst.ClassDef) and node.type_parameters:
        gap = cst.SimpleWhitespace(" \\\n" * _code(node.type_parameters).count("\n"))
        return node.with_changes(type_parameters=None, whitespace_after_name=gap)
    if isinstance(node, cst.TryStar):
        handlers = [cst.ExceptHandler(each.body, each.type, each.name, each.leading_lines) for each in node.handlers]
        return cst.Try(node.body, handlers, node.orelse, node.finalbody, node.leading_lines)
    if isinstance(node, cst.ExceptHandler | cst.ExceptStarHandler) and isinstance(node.type, cst.Tuple):
        return node.with_changes(type=_in_place_of(node.type, [node.type]))
    if isinstance(node, cst.Index) and node.star:
        return cst.Index(node.value)
    if isinstance(node, cst.Annotation) and isinstance(node.annotation, cst.StarredElement):
        return node.with_changes(annotation=node.annotation.value)
    return node
