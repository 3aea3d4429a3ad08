"""Lowers libcst expressions to the IR.

libcst has no positions, and its providers cost several parses. So a cursor follows the walk through the
text, stepping over each name, keyword, literal and bracket in turn. That also keeps positions right
where libcst would print the source differently from how it was written.

Common nodes are told apart by `__class__`, since `isinstance` is slow on libcst's abstract classes.
"""

from __future__ import annotations

import ast
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import libcst as cst

from torchmemlint.syntax import ir

_KEYWORD_VALUES = {"True": True, "False": False, "None": None}
_OPERATOR_WORDS = {
    "And": ("and",),
    "Or": ("or",),
    "Not": ("not",),
    "In": ("in",),
    "NotIn": ("not", "in"),
    "Is": ("is",),
    "IsNot": ("is", "not"),
    "Minus": ("-",),
    "Plus": ("+",),
    "BitInvert": ("~",),
}


class ExpressionLowerer:
    def __init__(self, text: str, position: int) -> None:
        self.text = text
        self.position = position

    def take(self, token: str) -> int:
        """Moves past the next occurrence of the token outside comments, and returns where it starts."""
        text = self.text
        start = text.index(token, self.position)
        while start > self.position + 1 and (comment := text.find("#", self.position, start)) >= 0:
            self.position = text.index("\n", comment)
            start = text.index(token, self.position)
        self.position = start + len(token)
        return start

    def expression(self, node: cst.BaseExpression) -> ir.Expr:
        lower = _LOWERERS[type(node).__name__]
        if not node.lpar:
            return lower(self, node)
        starts = [self.take("(") for _ in node.lpar]
        expr = lower(self, node)
        for _ in node.rpar:
            self.take(")")
        expr.start, expr.end, expr.grouped = starts[0], self.position, True
        return expr

    def optional(self, node: cst.BaseExpression | None) -> ir.Expr | None:
        return None if node is None else self.expression(node)

    def parameters(self, node: cst.Parameters) -> list[ir.Parameter]:
        groups: list[tuple[Sequence[Any], str, bool]] = [
            ([*node.posonly_params, *node.params], "", False),
            ([node.star_arg], "*", False),
            (node.kwonly_params, "", True),
            ([node.star_kwarg], "**", False),
        ]
        lowered = []
        for parameters, star, keyword_only in groups:
            for parameter in parameters:
                if parameter.__class__ is cst.Param:
                    self.take(parameter.name.value)
                    self.optional(parameter.annotation.annotation if parameter.annotation else None)
                    default = self.optional(parameter.default)
                    lowered.append(ir.Parameter(parameter.name.value, star, default, keyword_only))
        return lowered

    def _name(self, node: cst.Name) -> ir.Expr:
        name = node.value
        if name in _KEYWORD_VALUES:
            return ir.Literal(self.take(name), self.position, _KEYWORD_VALUES[name])
        return ir.Name(self.take(name), self.position, name)

    def _number(self, node: cst.Integer | cst.Float | cst.Imaginary) -> ir.Expr:
        start = self.take(node.value)
        if len(node.value) >= 100:
            return ir.Literal(start, self.position, float("inf"))
        return ir.Literal(start, self.position, int(node.value) if node.value.isdigit() else node.evaluated_value)

    def _ellipsis(self, node: cst.Ellipsis) -> ir.Expr:
        return ir.Literal(self.take("..."), self.position, ...)

    def _string(self, node: cst.SimpleString) -> ir.Expr:
        start = self.take(node.value)
        if "\\" not in node.value or len(node.value) > 80:
            return ir.Literal(start, self.position, node.raw_value)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ir.Literal(start, self.position, ast.literal_eval(node.value))

    def _concatenated(self, node: cst.BaseExpression) -> ir.Expr:
        parts = []
        while isinstance(node, cst.ConcatenatedString):
            parts.append(self.expression(node.left))
            node = node.right
        parts.append(self.expression(node))
        return ir.Formatted(parts[0].start, self.position, parts)

    def _formatted(self, node: cst.FormattedString) -> ir.Expr:
        start = self.take(node.start)
        parts = self._string_parts(node.parts)
        self.take(node.end)
        return ir.Formatted(start, self.position, parts)

    def _string_parts(self, parts: Sequence[Any]) -> list[ir.Expr]:
        lowered: list[ir.Expr] = []
        for part in parts:
            if not hasattr(part, "expression"):
                lowered.append(ir.Literal(self.take(part.value), self.position, part.value))
                continue
            self.take("{")
            lowered.append(self.expression(part.expression))
            if part.format_spec is not None:
                self.take(":")
                lowered += self._string_parts(part.format_spec)
            self.take("}")
        return lowered

    def _attribute(self, node: cst.Attribute) -> ir.Expr:
        value = self.expression(node.value)
        self.take(node.attr.value)
        return ir.Attribute(value.start, self.position, value, node.attr.value)

    def _subscript(self, node: cst.Subscript) -> ir.Expr:
        value = self.expression(node.value)
        self.take("[")
        indices: list[ir.Expr] = []
        for element in node.slice:
            index: Any = element.slice
            if index.__class__ is cst.Slice:
                start = self.position
                bounds = self.optional(index.lower), self.optional(index.upper), self.optional(index.step)
                indices.append(ir.Slice(start, self.position, *bounds))
            else:
                indices.append(self.expression(index.value))
        self.take("]")
        return ir.Subscript(value.start, self.position, value, indices)

    def _call(self, node: cst.Call) -> ir.Expr:
        func = self.expression(node.func)
        self.take("(")
        arguments = self.arguments(node.args)
        self.take(")")
        return ir.Call(func.start, self.position, func, arguments)

    def arguments(self, nodes: Sequence[cst.Arg]) -> list[ir.Argument]:
        lowered = []
        for argument in nodes:
            keyword = argument.keyword.value if argument.keyword else None
            start = self.take(keyword or argument.star) if keyword or argument.star else None
            value = self.expression(argument.value)
            lowered.append(ir.Argument(start or value.start, value.end, value, keyword, argument.star))
        return lowered

    def _operator(self, node: cst.CSTNode) -> tuple[str, int]:
        name = type(node).__name__
        if name not in _OPERATOR_WORDS:
            return name, self.position
        first, *_ = map(self.take, _OPERATOR_WORDS[name])
        return name, first

    def _binary(self, node: cst.BinaryOperation | cst.BooleanOperation) -> ir.Expr:
        left = self.expression(node.left)
        operator, _ = self._operator(node.operator)
        right = self.expression(node.right)
        kind = ir.Logical if operator in ("And", "Or") else ir.Binary
        return kind(left.start, right.end, operator, left, right)

    def _comparison(self, node: cst.Comparison) -> ir.Expr:
        left = self.expression(node.left)
        links: list[ir.Expr] = []
        for target in node.comparisons:
            operator, _ = self._operator(target.operator)
            right = self.expression(target.comparator)
            links.append(ir.Compare(left.start, right.end, operator, left, right))
            left = right
        whole = links[0]
        for link in links[1:]:
            whole = ir.Logical(whole.start, link.end, "And", whole, link)
        return whole

    def _unary(self, node: cst.UnaryOperation) -> ir.Expr:
        operator, start = self._operator(node.operator)
        value = self.expression(node.expression)
        if operator == "Minus" and isinstance(value, ir.Literal) and isinstance(value.value, (int, float)):
            return ir.Literal(start, value.end, -value.value)
        return ir.Unary(start, value.end, operator, value)

    def _conditional(self, node: cst.IfExp) -> ir.Expr:
        body = self.expression(node.body)
        self.take("if")
        test = self.expression(node.test)
        self.take("else")
        orelse = self.expression(node.orelse)
        return ir.Conditional(body.start, orelse.end, test, body, orelse)

    def _starred(self, node: cst.StarredElement) -> ir.Expr:
        start = self.take("*")
        value = self.expression(node.value)
        return ir.Starred(start, value.end, value)

    def _items(self, elements: Sequence[Any]) -> list[ir.Expr]:
        return [self.expression(item if item.__class__ is cst.StarredElement else item.value) for item in elements]

    def _tuple(self, node: cst.Tuple) -> ir.Expr:
        items = self._items(node.elements)
        return ir.Display(items[0].start if items else self.position, self.position, "tuple", items)

    def _display(self, node: cst.List | cst.Set) -> ir.Expr:
        kind, brackets = ("list", "[]") if isinstance(node, cst.List) else ("set", "{}")
        start = self.take(brackets[0])
        items = self._items(node.elements)
        self.take(brackets[1])
        return ir.Display(start, self.position, kind, items)

    def _dict(self, node: cst.Dict) -> ir.Expr:
        start = self.take("{")
        items = [
            (self.expression(item.key) if isinstance(item, cst.DictElement) else None, self.expression(item.value))
            for item in node.elements
        ]
        self.take("}")
        return ir.DictDisplay(start, self.position, items)

    def _comprehension(self, node: Any) -> ir.Expr:
        kind, brackets = _COMPREHENSIONS[type(node).__name__]
        start = self.take(brackets[0]) if brackets else None
        key = self.optional(getattr(node, "key", None))
        element = self.expression(node.value if kind == "dict" else node.elt)
        clauses = []
        clause: cst.CompFor | None = node.for_in
        while clause is not None:
            begins = self.take("for")
            target = self.expression(clause.target)
            self.take("in")
            iterable = self.expression(clause.iter)
            tests = []
            for condition in clause.ifs:
                self.take("if")
                tests.append(self.expression(condition.test))
            clauses.append(ir.Clause(begins, self.position, target, iterable, tests))
            clause = clause.inner_for_in
        if brackets:
            self.take(brackets[1])
        return ir.Comprehension(element.start if start is None else start, self.position, kind, key, element, clauses)

    def _lambda(self, node: cst.Lambda) -> ir.Expr:
        start = self.take("lambda")
        parameters = self.parameters(node.params)
        body = self.expression(node.body)
        return ir.Function(start, body.end, parameters, [ir.Return(body.start, body.end, body)], [])

    def _walrus(self, node: cst.NamedExpr) -> ir.Expr:
        target, value = self.expression(node.target), self.expression(node.value)
        return ir.Walrus(target.start, value.end, target, value)

    def _yield(self, node: cst.Yield) -> ir.Expr:
        start = self.take("yield")
        if isinstance(node.value, cst.From):
            self.take("from")
            value = self.expression(node.value.item)
            return ir.Yield(start, value.end, value, True)
        yielded = self.optional(node.value)
        return ir.Yield(start, self.position, yielded, False)

    def _await(self, node: cst.Await) -> ir.Expr:
        start = self.take("await")
        value = self.expression(node.expression)
        return ir.Unary(start, value.end, "Await", value)


_COMPREHENSIONS = {
    "ListComp": ("list", "[]"),
    "SetComp": ("set", "{}"),
    "DictComp": ("dict", "{}"),
    "StarredDictComp": ("dict", "{}"),
    "GeneratorExp": ("generator", ""),
}
_LOWERERS: dict[str, Callable[[ExpressionLowerer, Any], ir.Expr]] = {
    "Name": ExpressionLowerer._name,
    "Integer": ExpressionLowerer._number,
    "Float": ExpressionLowerer._number,
    "Imaginary": ExpressionLowerer._number,
    "Ellipsis": ExpressionLowerer._ellipsis,
    "SimpleString": ExpressionLowerer._string,
    "ConcatenatedString": ExpressionLowerer._concatenated,
    "FormattedString": ExpressionLowerer._formatted,
    "TemplatedString": ExpressionLowerer._formatted,
    "Attribute": ExpressionLowerer._attribute,
    "Subscript": ExpressionLowerer._subscript,
    "Call": ExpressionLowerer._call,
    "BinaryOperation": ExpressionLowerer._binary,
    "BooleanOperation": ExpressionLowerer._binary,
    "Comparison": ExpressionLowerer._comparison,
    "UnaryOperation": ExpressionLowerer._unary,
    "IfExp": ExpressionLowerer._conditional,
    "StarredElement": ExpressionLowerer._starred,
    "Tuple": ExpressionLowerer._tuple,
    "List": ExpressionLowerer._display,
    "Set": ExpressionLowerer._display,
    "Dict": ExpressionLowerer._dict,
    "Lambda": ExpressionLowerer._lambda,
    "NamedExpr": ExpressionLowerer._walrus,
    "Yield": ExpressionLowerer._yield,
    "Await": ExpressionLowerer._await,
    **dict.fromkeys(_COMPREHENSIONS, ExpressionLowerer._comprehension),
}
