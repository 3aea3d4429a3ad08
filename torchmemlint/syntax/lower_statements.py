"""Lowers libcst statements to the IR."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence

import libcst as cst

from torchmemlint.syntax import ir
from torchmemlint.syntax.lower_expressions import ExpressionLowerer
from torchmemlint.syntax.outline import Outline, parse_import

_TOKEN = re.compile(r"[^\s\\;:,]")


class StatementLowerer(ExpressionLowerer):
    def __init__(self, code: str, outline: Outline, position: int) -> None:
        super().__init__(code, position)
        self.outline = outline

    def function(self, node: cst.FunctionDef) -> ir.Function:
        start = self.position
        decorators = [self.expression(decorator.decorator) for decorator in node.decorators]
        self.take("def")
        self.take(node.name.value)
        if node.type_parameters:
            self._skip_brackets()
        self.take("(")
        parameters = self.parameters(node.params)
        self.take(")")
        self.optional(node.returns.annotation if node.returns else None)
        body = self._suite(node.body)
        return ir.Function(start, self.position, parameters, body, decorators)

    def statements(self, nodes: Sequence[cst.CSTNode]) -> list[ir.Stmt]:
        lowered: list[ir.Stmt] = []
        for node in nodes:
            if isinstance(node, cst.SimpleStatementLine):
                lowered += self.statements(node.body)
            elif isinstance(node, cst.BaseSmallStatement):
                start = self._next_token()
                statement = self._simple(node, start)
                self.position = self._end_of_statement(start)
                if statement is not None:
                    lowered.append(statement)
            else:
                lowered.append(self._compound(node, self._next_token()))
        return lowered

    def _suite(self, suite: cst.BaseSuite) -> list[ir.Stmt]:
        self.take(":")
        return self.statements(suite.body)

    def _else(self, clause: cst.Else | cst.Finally | None) -> list[ir.Stmt]:
        return self._suite(clause.body) if clause else []

    def _next_token(self) -> int:
        token = _TOKEN.search(self.code, self.position)
        self.position = token.start() if token else len(self.code)
        return self.position

    def _end_of_statement(self, start: int) -> int:
        end = self.outline.line_ends[bisect_right(self.outline.line_starts, start) - 1]
        semicolon = self.code.find(";", start, end)
        return end if semicolon < 0 else semicolon

    def _skip_brackets(self, until: str = "") -> None:
        """Moves past the next bracketed group or, given `until`, to that character outside all brackets."""
        depth = 0
        for token in re.compile(r"[][(){}]|:(?!=)").finditer(self.code, self.position):
            character = token.group()
            depth += (character in "([{") - (character in ")]}")
            if depth == 0 and (character == until or not until):
                self.position = token.start() if until else token.end()
                return

    def _simple(self, node: cst.BaseSmallStatement, start: int) -> ir.Stmt | None:
        if isinstance(node, cst.Expr):
            value = self.expression(node.value)
            return None if isinstance(value, ir.Literal) else ir.Evaluate(start, value.end, value)
        if isinstance(node, cst.Assign):
            targets = [self.expression(target.target) for target in node.targets]
            value = self.expression(node.value)
            return ir.Assign(start, value.end, targets, value)
        if isinstance(node, cst.AnnAssign) and node.value is not None:
            target = self.expression(node.target)
            self.expression(node.annotation.annotation)
            value = self.expression(node.value)
            return ir.Assign(start, value.end, [target], value)
        if isinstance(node, cst.AugAssign):
            target = self.expression(node.target)
            value = self.expression(node.value)
            operator = type(node.operator).__name__.removesuffix("Assign")
            return ir.AugmentedAssign(start, value.end, target, operator, value)
        if isinstance(node, cst.Return):
            self.take("return")
            returned = self.optional(node.value)
            return ir.Return(start, self.position, returned)
        if isinstance(node, cst.Del):
            self.take("del")
            target = self.expression(node.target)
            return ir.Delete(start, target.end, target.items if isinstance(target, ir.Display) else [target])
        end = self._end_of_statement(start)
        if isinstance(node, (cst.Break, cst.Continue, cst.Raise)):
            return ir.Jump(start, end, type(node).__name__.lower())
        if isinstance(node, (cst.Global, cst.Nonlocal)):
            return ir.Declare(start, end, [item.name.value for item in node.names], isinstance(node, cst.Global))
        if isinstance(node, (cst.Import, cst.ImportFrom)):
            return ir.Import(start, end, parse_import(self.code[start:end]))
        return None

    def _compound(self, node: cst.CSTNode, start: int) -> ir.Stmt:
        if isinstance(node, cst.If):
            self.take("if")
            test, body = self.expression(node.test), self._suite(node.body)
            orelse = self.statements([node.orelse]) if isinstance(node.orelse, cst.If) else self._else(node.orelse)
            return ir.If(start, self.position, test, body, orelse)
        if isinstance(node, cst.For):
            self.take("for")
            target = self.expression(node.target)
            self.take("in")
            iterable, body, orelse = self.expression(node.iter), self._suite(node.body), self._else(node.orelse)
            return ir.For(start, self.position, target, iterable, body, orelse)
        if isinstance(node, cst.While):
            self.take("while")
            test, body, orelse = self.expression(node.test), self._suite(node.body), self._else(node.orelse)
            return ir.While(start, self.position, test, body, orelse)
        if isinstance(node, cst.With):
            self.take("with")
            if isinstance(node.lpar, cst.LeftParen):
                self.take("(")
            items = [(self.expression(item.item), self._alias(item.asname)) for item in node.items]
            body = self._suite(node.body)
            return ir.With(start, self.position, items, body)
        if isinstance(node, (cst.Try, cst.TryStar)):
            body = self._suite(node.body)
            handlers = [self._handler(handler) for handler in node.handlers]
            orelse, final = self._else(node.orelse), self._else(node.finalbody)
            return ir.Try(start, self.position, body, handlers, orelse, final)
        if isinstance(node, cst.Match):
            return self._match(node, start)
        definitions = self.outline.definitions
        definition = definitions[bisect_left(definitions, start, key=lambda found: found.header)]
        self.position = definition.end
        return ir.Define(start, definition.end, definition)

    def _alias(self, name: cst.AsName | None) -> ir.Expr | None:
        if name is None:
            return None
        self.take("as")
        return self.expression(name.name)

    def _handler(self, node: cst.ExceptHandler | cst.ExceptStarHandler) -> ir.Handler:
        start = self.take("except")
        caught, name = self.optional(node.type), self._alias(node.name)
        body = self._suite(node.body)
        return ir.Handler(start, self.position, caught, name.id if isinstance(name, ir.Name) else None, body)

    def _match(self, node: cst.Match, start: int) -> ir.Stmt:
        self.take("match")
        subject = self.expression(node.subject)
        cases = []
        for case in node.cases:
            self.take("case")
            self._skip_brackets(until=":")
            cases.append(self._suite(case.body))
        return ir.Match(start, self.position, subject, cases)
