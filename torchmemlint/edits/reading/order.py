"""Which statement can run after which, within one function or module."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from torchmemlint.edits.file import LOOPS, Loop, called_name


class _Targets(NamedTuple):
    """Where `continue`, `break` and an exception lead."""

    again: list[ast.AST]
    out: list[ast.AST]
    handlers: list[ast.AST]


class Order:
    """A compound statement stands for its header, and a `for` loop's target for the start of an iteration."""

    def __init__(self, body: Sequence[ast.stmt]) -> None:
        self.entry, self.exit = ast.Pass(), ast.Pass()
        self.after: dict[ast.AST, list[ast.AST]] = {self.exit: []}
        self.past: dict[ast.stmt, list[ast.AST]] = {}
        """What runs once a statement has ended, with all that is nested in it."""
        self.after[self.entry] = self._block(body, [self.exit], _Targets([], [], []))
        self.before: dict[ast.AST, list[ast.AST]] = defaultdict(list)
        for point, following in self.after.items():
            for other in following:
                self.before[other].append(point)

    def _block(self, block: Sequence[ast.stmt], following: list[ast.AST], targets: _Targets) -> list[ast.AST]:
        for statement in reversed(block):
            self.past[statement] = following
            self.after[statement] = [*self._successors(statement, following, targets), *targets.handlers]
            following = [statement]
        return following

    def _successors(self, statement: ast.stmt, following: list[ast.AST], targets: _Targets) -> list[ast.AST]:
        if isinstance(statement, ast.If):
            return [
                *self._block(statement.body, following, targets),
                *self._block(statement.orelse, following, targets),
            ]
        if isinstance(statement, LOOPS):
            return self._loop(statement, following, targets)
        if isinstance(statement, ast.With | ast.AsyncWith):
            if any(called_name(item.context_expr) == "suppress" for item in statement.items):
                inner = targets._replace(handlers=[*targets.handlers, *following])
                return [*self._block(statement.body, following, inner), *following]
            return self._block(statement.body, following, targets)
        if isinstance(statement, ast.Match):
            return [*following, *(at for case in statement.cases for at in self._block(case.body, following, targets))]
        if hasattr(statement, "handlers"):
            return self._try(statement, following, targets)
        jumps: dict[type, list[ast.AST]] = {
            ast.Continue: targets.again,
            ast.Break: targets.out,
            ast.Return: [self.exit],
            ast.Raise: [],
        }
        return jumps.get(type(statement), following)

    def _loop(self, loop: Loop, following: list[ast.AST], targets: _Targets) -> list[ast.AST]:
        body = self._block(loop.body, [loop], targets._replace(again=[loop], out=following))
        done = self._block(loop.orelse, following, targets)
        if isinstance(loop, ast.While):
            return body if isinstance(loop.test, ast.Constant) and loop.test.value else [*body, *done]
        self.after[loop.target] = body
        return [loop.target, *done]

    def _try(self, statement: ast.stmt, following: list[ast.AST], targets: _Targets) -> list[ast.AST]:
        body, orelse, final = (getattr(statement, name) for name in ("body", "orelse", "finalbody"))
        if final:
            following = self._block(final, [*following, *targets.again, *targets.out], targets)
            targets = targets._replace(handlers=[*following, *targets.handlers])
        handlers = [
            at for handler in vars(statement)["handlers"] for at in self._block(handler.body, following, targets)
        ]
        inner = targets._replace(handlers=[*handlers, *targets.handlers])
        return [*self._block(body, self._block(orelse, following, targets), inner), *inner.handlers]
