"""Lowers the patterns of `match` to the expressions that they look like. A bare name in one is a capture."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import libcst as cst

from torchmemlint.syntax import ir
from torchmemlint.syntax.lower_expressions import ExpressionLowerer


class PatternLowerer(ExpressionLowerer):
    def pattern(self, node: cst.CSTNode) -> ir.Expr:
        return _LOWERERS[type(node).__name__](self, node)

    def _capture(self, name: cst.Name | None) -> ir.Expr:
        return self.expression(name or cst.Name("_"))

    def _value(self, node: cst.MatchValue | cst.MatchSingleton) -> ir.Expr:
        return self.expression(node.value)

    def _element(self, node: cst.MatchSequenceElement) -> ir.Expr:
        return self.pattern(node.value)

    def _as(self, node: cst.MatchAs) -> ir.Expr:
        if node.pattern is None:
            return self._capture(node.name)
        inner = self.pattern(node.pattern)
        self.take("as")
        name = self._capture(node.name)
        return ir.Walrus(inner.start, name.end, name, inner)

    def _or(self, node: cst.MatchOr) -> ir.Expr:
        options = [self.pattern(option.pattern) for option in node.patterns]
        return reduce(lambda left, right: ir.Logical(left.start, right.end, "Or", left, right), options)

    def _star(self, node: cst.MatchStar) -> ir.Expr:
        name = self._capture(node.name)
        return ir.Starred(name.start, name.end, name)

    def _sequence(self, node: cst.MatchList | cst.MatchTuple) -> ir.Expr:
        start = self.position
        items = [self.pattern(item) for item in node.patterns]
        return ir.Display(start, self.position, "tuple", items)

    def _mapping(self, node: cst.MatchMapping) -> ir.Expr:
        start = self.take("{")
        items: list[tuple[ir.Expr | None, ir.Expr]] = [
            (self.expression(item.key), self.pattern(item.pattern)) for item in node.elements
        ]
        items += [(None, self._capture(node.rest))] if node.rest else []
        self.take("}")
        return ir.DictDisplay(start, self.position, items)

    def _class(self, node: cst.MatchClass) -> ir.Expr:
        cls = self.expression(node.cls)
        arguments = [ir.Argument(part.start, part.end, part, None, "") for part in map(self.pattern, node.patterns)]
        for keyword in node.kwds:
            start, part = self.take(keyword.key.value), self.pattern(keyword.pattern)
            arguments.append(ir.Argument(start, part.end, part, keyword.key.value, ""))
        self.take(")")
        return ir.Call(cls.start, self.position, cls, arguments)


_LOWERERS: dict[str, Callable[[PatternLowerer, Any], ir.Expr]] = {
    "MatchValue": PatternLowerer._value,
    "MatchSingleton": PatternLowerer._value,
    "MatchSequenceElement": PatternLowerer._element,
    "MatchAs": PatternLowerer._as,
    "MatchOr": PatternLowerer._or,
    "MatchStar": PatternLowerer._star,
    "MatchList": PatternLowerer._sequence,
    "MatchTuple": PatternLowerer._sequence,
    "MatchMapping": PatternLowerer._mapping,
    "MatchClass": PatternLowerer._class,
}
