"""Lowers libcst statements to the IR."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import libcst as cst

from torchmemlint.syntax import ir
from torchmemlint.syntax.lower_patterns import PatternLowerer
from torchmemlint.syntax.outline import Definition, ImportedName

_BETWEEN_STATEMENTS = re.compile(r"(?:[\s\\;,)]+|#.*)*")


class StatementLowerer(PatternLowerer):
    """`inner` has the definitions in these lines, in order; the parsed source has a stand-in for each."""

    def __init__(self, text: str, line_starts: list[int], first_line: int, inner: Iterable[Definition]) -> None:
        super().__init__(text, line_starts[first_line - 1])
        self._line_starts = line_starts
        self._inner = iter(inner)

    def define(self, node: Any) -> ir.Function:
        start = self._next_token()
        decorators = [self.expression(decorator.decorator) for decorator in node.decorators]
        self.take("def" if isinstance(node, cst.FunctionDef) else "class")
        self.take(node.name.value)
        self._type_parameters(node.type_parameters)
        parameters = []
        if isinstance(node, cst.FunctionDef):
            self.take("(")
            parameters = self.parameters(node.params)
            self.take(")")
            self.optional(node.returns.annotation if node.returns else None)
        else:
            self.arguments([*node.bases, *node.keywords])
        body = self._suite(node.body)
        return ir.Function(start, self.position, parameters, body, decorators)

    def statements(self, nodes: Sequence[Any]) -> list[ir.Stmt]:
        lowered: list[ir.Stmt] = []
        for node in nodes:
            if node.__class__ is cst.SimpleStatementLine:
                lowered += self.statements(node.body)
            elif statement := _LOWERERS[type(node).__name__.removeprefix("Lazy")](self, node, self._next_token()):
                lowered.append(statement)
        return lowered

    def _next_token(self) -> int:
        gap = _BETWEEN_STATEMENTS.match(self.text, self.position)
        self.position = gap.end() if gap else self.position
        return self.position

    def _suite(self, suite: cst.BaseSuite) -> list[ir.Stmt]:
        self.take(":")
        return self.statements(suite.body)

    def _else(self, clause: cst.Else | cst.Finally | None) -> list[ir.Stmt]:
        return self._suite(clause.body) if clause else []

    def _alias(self, name: cst.AsName | None) -> ir.Expr | None:
        if name is None:
            return None
        self.take("as")
        return self.expression(name.name)

    def _type_parameters(self, node: cst.TypeParameters | None) -> None:
        if node is not None:
            for parameter in node.params:
                self.take(parameter.param.name.value)
                self.optional(getattr(parameter.param, "bound", None))
                self.optional(parameter.default)
            self.take("]")

    def _expression_statement(self, node: cst.Expr, start: int) -> ir.Stmt | None:
        value = self.expression(node.value)
        return None if isinstance(value, ir.Literal) else ir.Evaluate(start, value.end, value)

    def _assign(self, node: cst.Assign, start: int) -> ir.Stmt:
        targets = [self.expression(target.target) for target in node.targets]
        value = self.expression(node.value)
        return ir.Assign(start, value.end, targets, value)

    def _annotated(self, node: cst.AnnAssign, start: int) -> ir.Stmt | None:
        target = self.expression(node.target)
        annotation = ir.dotted(self.expression(node.annotation.annotation))
        value = self.optional(node.value)
        return ir.Assign(start, value.end, [target], value, annotation) if value else None

    def _augmented(self, node: cst.AugAssign, start: int) -> ir.Stmt:
        target = self.expression(node.target)
        self.take("=")
        value = self.expression(node.value)
        return ir.AugmentedAssign(start, value.end, target, type(node.operator).__name__.removesuffix("Assign"), value)

    def _return(self, node: cst.Return, start: int) -> ir.Stmt:
        self.take("return")
        value = self.optional(node.value)
        return ir.Return(start, self.position, value)

    def _delete(self, node: cst.Del, start: int) -> ir.Stmt:
        self.take("del")
        target = self.expression(node.target)
        return ir.Delete(start, target.end, target.items if isinstance(target, ir.Display) else [target])

    def _jump(self, node: cst.Break | cst.Continue | cst.Raise, start: int) -> ir.Stmt:
        kind = type(node).__name__.lower()
        self.take(kind)
        raised = self.optional(getattr(node, "exc", None))
        if isinstance(node, cst.Raise) and node.cause:
            self.take("from")
            self.expression(node.cause.item)
        return ir.Jump(start, self.position, kind, raised)

    def _assert(self, node: cst.Assert, start: int) -> ir.Stmt:
        self.take("assert")
        test, message = self.expression(node.test), self.optional(node.msg)
        return ir.Assert(start, self.position, test, message)

    def _pass(self, node: cst.Pass, start: int) -> None:
        self.take("pass")

    def _type_alias(self, node: cst.TypeAlias, start: int) -> None:
        self.take("type")
        self.take(node.name.value)
        self._type_parameters(node.type_parameters)
        self.expression(node.value)

    def _declare(self, node: cst.Global | cst.Nonlocal, start: int) -> ir.Stmt:
        self.take(type(node).__name__.lower())
        names = [item.name.value for item in node.names]
        for name in names:
            self.take(name)
        return ir.Declare(start, self.position, names, isinstance(node, cst.Global))

    def _imported(self, alias: cst.ImportAlias) -> tuple[str, str | None]:
        name, bound = ir.dotted(self.expression(alias.name)) or "", self._alias(alias.asname)
        return name, ir.dotted(bound) if bound else None

    def _import(self, node: cst.Import, start: int) -> ir.Stmt:
        self.take("import")
        names = [
            ImportedName(bound, name) if bound else ImportedName(top := name.partition(".")[0], top)
            for name, bound in [self._imported(alias) for alias in node.names]
        ]
        return ir.Import(start, self.position, names)

    def _import_from(self, node: cst.ImportFrom, start: int) -> ir.Stmt:
        self.take("from")
        module = self.optional(node.module)
        source = "." * len(node.relative) + ((module and ir.dotted(module)) or "")
        self.take("import")
        if isinstance(node.names, cst.ImportStar):
            self.take("*")
            return ir.Import(start, self.position, [])
        names = [ImportedName(bound or name, source, name) for name, bound in map(self._imported, node.names)]
        return ir.Import(start, self.position, names)

    def _if(self, node: cst.If, start: int) -> ir.Stmt:
        self.take("if")
        test, body = self.expression(node.test), self._suite(node.body)
        orelse = self.statements([node.orelse]) if isinstance(node.orelse, cst.If) else self._else(node.orelse)
        return ir.If(start, self.position, test, body, orelse)

    def _for(self, node: cst.For, start: int) -> ir.Stmt:
        self.take("for")
        target = self.expression(node.target)
        self.take("in")
        iterable, body, orelse = self.expression(node.iter), self._suite(node.body), self._else(node.orelse)
        return ir.For(start, self.position, target, iterable, body, orelse)

    def _while(self, node: cst.While, start: int) -> ir.Stmt:
        self.take("while")
        test, body, orelse = self.expression(node.test), self._suite(node.body), self._else(node.orelse)
        return ir.While(start, self.position, test, body, orelse)

    def _with(self, node: cst.With, start: int) -> ir.Stmt:
        self.take("with")
        if isinstance(node.lpar, cst.LeftParen):
            self.take("(")
        items = [(self.expression(item.item), self._alias(item.asname)) for item in node.items]
        body = self._suite(node.body)
        return ir.With(start, self.position, items, body)

    def _try(self, node: cst.Try | cst.TryStar, start: int) -> ir.Stmt:
        body = self._suite(node.body)
        handlers = [self._handler(handler) for handler in node.handlers]
        orelse, final = self._else(node.orelse), self._else(node.finalbody)
        return ir.Try(start, self.position, body, handlers, orelse, final)

    def _handler(self, node: cst.ExceptHandler | cst.ExceptStarHandler) -> ir.Handler:
        start = self.take("except")
        caught, name = self.optional(node.type), self._alias(node.name)
        body = self._suite(node.body)
        return ir.Handler(start, self.position, caught, ir.dotted(name) if name else None, body)

    def _match(self, node: cst.Match, start: int) -> ir.Stmt:
        self.take("match")
        subject = self.expression(node.subject)
        cases = [self._case(case) for case in node.cases]
        return ir.Match(start, self.position, subject, cases)

    def _case(self, node: cst.MatchCase) -> ir.Case:
        start = self.take("case")
        pattern = self.pattern(node.pattern)
        if node.guard is not None:
            self.take("if")
        guard, body = self.optional(node.guard), self._suite(node.body)
        return ir.Case(start, self.position, pattern, guard, body)

    def _stand_in(self, node: cst.ClassDef, start: int) -> ir.Stmt:
        definition = next(self._inner)
        self.position = self._line_starts[definition.last_line] - 1
        return ir.Define(start, self.position, definition)


_LOWERERS: dict[str, Callable[[StatementLowerer, Any, int], ir.Stmt | None]] = {
    "Expr": StatementLowerer._expression_statement,
    "Assign": StatementLowerer._assign,
    "AnnAssign": StatementLowerer._annotated,
    "AugAssign": StatementLowerer._augmented,
    "Return": StatementLowerer._return,
    "Del": StatementLowerer._delete,
    "Assert": StatementLowerer._assert,
    "Pass": StatementLowerer._pass,
    "TypeAlias": StatementLowerer._type_alias,
    "Import": StatementLowerer._import,
    "ImportFrom": StatementLowerer._import_from,
    "If": StatementLowerer._if,
    "For": StatementLowerer._for,
    "While": StatementLowerer._while,
    "With": StatementLowerer._with,
    "Match": StatementLowerer._match,
    "ClassDef": StatementLowerer._stand_in,
    **dict.fromkeys(["Break", "Continue", "Raise"], StatementLowerer._jump),
    **dict.fromkeys(["Global", "Nonlocal"], StatementLowerer._declare),
    **dict.fromkeys(["Try", "TryStar"], StatementLowerer._try),
}
