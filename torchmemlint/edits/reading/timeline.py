"""What can run after or before a statement, in its own function, those that it calls and those that call it."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torchmemlint.edits.file import own_nodes
from torchmemlint.edits.reading.calls import Exposure
from torchmemlint.edits.reading.memory import How, Use
from torchmemlint.edits.reading.names import Names
from torchmemlint.edits.reading.reader import Reader

Test = Callable[[ast.AST], bool]


class Point(NamedTuple):
    names: Names
    node: ast.AST
    """A statement without those nested in it, or a lambda."""

    def find(self, test: Test) -> ast.AST | None:
        return next((node for node in own_nodes(self.node) if test(node)), None)

    def use(self, what: str, node: ast.AST | None = None, how: How = How.READS) -> Use:
        return Use(how, self.names, node or self.node, what)


class Timeline:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._callers: dict[ast.AST, list[ast.AST]] = defaultdict(list)
        for caller, callees in reader.callees.items():
            for callee in callees:
                self._callers[callee].append(caller)

    def _callees(self, node: ast.AST) -> list[ast.AST]:
        return sorted(self._reader.callees.get(node, ()), key=lambda callee: getattr(callee, "lineno", 0))

    def within(self, node: ast.AST) -> list[Point]:
        """A statement or function, the statements nested in it, and all that they call."""
        names = self._reader.names_of(node)
        found = [Point(names, inner) for inner in ast.walk(node) if isinstance(inner, ast.stmt) or inner is node]
        seen = {node}
        for point in found:
            for callee in self._callees(point.node):
                if callee not in seen:
                    seen.add(callee)
                    found += self._body(callee)
        return found

    def _body(self, function: ast.AST) -> list[Point]:
        names = self._reader.home[function]
        return [Point(names, node) for node in names.statements_in(function)] or [Point(names, function)]

    def or_in_a_callee(self, test: Test) -> Test:
        return lambda node: (
            test(node) or any(test(point.node) for callee in self._callees(node) for point in self.within(callee))
        )

    def after(self, statement: ast.stmt, stops: Test) -> Iterator[Point]:
        """From the end of the statement up to and with the stops, on every way."""
        names = self._reader.names_of(statement)
        scope = names.scope[statement]
        return self._walk([(names, scope, at, True) for at in names.order(scope).past[statement]], stops, True)

    def before(self, statement: ast.stmt, stops: Test) -> Iterator[Point]:
        names = self._reader.names_of(statement)
        scope = names.scope[statement]
        return self._walk([(names, scope, at, True) for at in names.order(scope).before[statement]], stops, False)

    def _walk(self, waiting: list[tuple[Names, ast.AST, ast.AST, bool]], stops: Test, forward: bool) -> Iterator[Point]:
        """The last item says whether the end of the function leads on to its callers, or back to a call in hand."""
        seen = set(waiting)
        for names, scope, node, is_outer in waiting:
            order = names.order(scope)
            edges = order.after if forward else order.before
            following = [(names, scope, at, is_outer) for at in edges.get(node, ())]
            if node is (order.exit if forward else order.entry):
                following = self._to_callers(names, scope, forward) if is_outer else []
            elif isinstance(node, ast.stmt | ast.Lambda) and node not in (order.entry, order.exit):
                yield Point(names, node)
                if stops(node):
                    continue
                callees = self._callees(node)
                following *= not any(self._always_stops(callee, stops) for callee in callees)
                following += [self._into(callee, forward) for callee in callees]
            for step in following:
                if step not in seen:
                    seen.add(step)
                    waiting.append(step)

    def _into(self, function: ast.AST, forward: bool, is_outer: bool = False) -> tuple[Names, ast.AST, ast.AST, bool]:
        names = self._reader.home[function]
        order = names.order(function)
        start = function if isinstance(function, ast.Lambda) else order.entry if forward else order.exit
        return names, function, start, is_outer

    def _to_callers(self, names: Names, function: ast.AST, forward: bool) -> list[tuple[Names, ast.AST, ast.AST, bool]]:
        found = []
        for caller in self._callers.get(function, ()):
            if isinstance(caller, Exposure | ast.Lambda):
                found.append(self._into(function, forward, is_outer=True))  # It may be called again.
            elif isinstance(caller, ast.stmt):
                home = self._reader.names_of(caller)
                order = home.order(home.scope[caller])
                edges = order.after if forward else order.before
                found += [(home, home.scope[caller], at, True) for at in edges.get(caller, ())]
        return found

    def _always_stops(self, function: ast.AST, stops: Test) -> bool:
        """Whether a stop stands directly in its body, with no `return` above it."""
        for statement in () if isinstance(function, ast.Lambda) else getattr(function, "body", ()):
            if stops(statement):
                return True
            if any(isinstance(node, ast.Return) for node in ast.walk(statement)):
                break
        return False

    def has_unseen_caller(self, statement: ast.stmt) -> bool:
        functions = [self._reader.names_of(statement).scope[statement]]
        for function in functions:
            callers = self._callers.get(function, ())
            if any(isinstance(caller, Exposure) for caller in callers):
                return True
            scopes = {self._reader.names_of(caller).scope[caller] for caller in callers if isinstance(caller, ast.stmt)}
            functions += scopes.difference(functions)
        return False
