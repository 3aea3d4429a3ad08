"""Which assignments a name can see."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

from torchmemlint.edits.file import FUNCTIONS, File, called_name, last_name
from torchmemlint.edits.reading.order import Order

COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
Variable = tuple[ast.AST, str]
"""The scope that owns a name, and the name."""
_JUMPS = (ast.Continue, ast.Break, ast.Return, ast.Raise)
_NAMED = (*FUNCTIONS, ast.ClassDef, ast.ExceptHandler, ast.MatchAs, ast.MatchStar)
_ABOUT_NAMES = frozenset({*_NAMED, ast.Name, ast.arg, ast.alias, ast.MatchMapping, ast.Global, ast.Nonlocal})
_CHANGE_SCOPE = frozenset({*FUNCTIONS, *COMPREHENSIONS, ast.ClassDef, ast.Lambda, ast.comprehension, ast.NamedExpr})
"""The nodes whose children may run in another scope than they do."""


def bound_name(node: ast.AST) -> str | None:
    """The name that a node binds or deletes."""
    if isinstance(node, ast.Name):
        return None if isinstance(node.ctx, ast.Load) else node.id
    if isinstance(node, ast.arg):
        return node.arg
    if isinstance(node, ast.alias):
        return node.asname or node.name.partition(".")[0]
    if isinstance(node, ast.MatchMapping):
        return node.rest
    return node.name if isinstance(node, _NAMED) else None


class Names:
    def __init__(self, file: File) -> None:
        self.file = file
        self.scope: dict[ast.AST, ast.AST] = {file.tree: file.tree}
        """The module, class, function, lambda or comprehension that each node runs in."""
        self._declared: dict[Variable, type] = {}
        own: dict[Variable, list[ast.AST]] = defaultdict(list)
        for node in file.nodes[1:]:
            parent = file.parents[node]
            is_plain = type(parent) not in _CHANGE_SCOPE and type(node) is not ast.arg
            scope = self.scope[node] = self.scope[parent] if is_plain else self._scope_of(node)
            if type(node) not in _ABOUT_NAMES:
                continue
            if isinstance(node, ast.Global | ast.Nonlocal):
                self._declared.update({(scope, name): type(node) for name in node.names})
            elif (name := bound_name(node)) is not None and not self._only_annotates(node):
                own[scope, name].append(node)
        self.bindings = {variable: nodes for variable, nodes in own.items() if variable not in self._declared}
        for scope, name in own.keys() & self._declared.keys():
            self.bindings.setdefault(self.variable(scope, name), []).extend(own[scope, name])
        for nodes in self.bindings.values():
            if (
                nodes[1:]
                and len({ast.dump(file.parents[node]) if isinstance(node, ast.alias) else node for node in nodes}) == 1
            ):
                del nodes[1:]  # The same import again, as in each cell of a notebook.
        self._orders: dict[ast.AST, Order] = {}
        self._reaching: dict[ast.Name, list[ast.AST]] = {}
        self._sources: dict[ast.Name, list[tuple[ast.AST, bool]] | None] = {}
        self._unplaced: dict[Variable, list[ast.AST]] = {}
        self._points: dict[Variable, dict[ast.AST, list[ast.AST]]] = {}

    def _only_annotates(self, node: ast.AST) -> bool:
        parent = self.file.parents[node]
        return isinstance(parent, ast.AnnAssign) and parent.value is None

    def _scope_of(self, node: ast.AST) -> ast.AST:
        parent = self.file.parents[node]
        scope = self.scope[parent]
        if isinstance(node, ast.arg):
            return self.file.parents[parent]
        if isinstance(parent, (*FUNCTIONS, ast.ClassDef)):
            return parent if isinstance(node, ast.stmt) else scope
        if isinstance(parent, COMPREHENSIONS) or (isinstance(parent, ast.Lambda) and node is parent.body):
            return parent
        if isinstance(scope, COMPREHENSIONS) and node is scope.generators[0].iter:
            return self.scope[scope]
        return self.runs_in(parent) if isinstance(parent, ast.NamedExpr) and node is parent.target else scope

    def runs_in(self, node: ast.AST) -> ast.AST:
        """Its scope, with comprehensions seen through."""
        scope = self.scope[node]
        while isinstance(scope, COMPREHENSIONS):
            scope = self.scope[scope]
        return scope

    def variable(self, scope: ast.AST, name: str) -> Variable:
        """What a name means in a scope. One that nothing binds belongs to the module."""
        start = scope
        while scope is not self.file.tree and self._declared.get((scope, name)) is not ast.Global:
            if (scope, name) in self.bindings and (scope is start or not isinstance(scope, ast.ClassDef)):
                return scope, name
            scope = self.scope[scope]
        return self.file.tree, name

    def order(self, scope: ast.AST) -> Order:
        if scope not in self._orders:
            self._orders[scope] = Order(scope.body if isinstance(scope, (*FUNCTIONS, ast.Module, ast.ClassDef)) else [])
        return self._orders[scope]

    @cached_property
    def reads(self) -> dict[Variable, list[ast.Name]]:
        """With `del x` and `x += 1`, which also need the name to be bound."""
        found: dict[Variable, list[ast.Name]] = defaultdict(list)
        for node in self.file.nodes:
            if isinstance(node, ast.Name) and (
                not isinstance(node.ctx, ast.Store) or isinstance(self.file.parents[node], ast.AugAssign)
            ):
                found[self.variable(self.scope[node], node.id)].append(node)
        return found

    def reaching(self, read: ast.Name) -> list[ast.AST]:
        if read not in self._reaching:
            self._reaching[read] = self._find_reaching(read)
        return self._reaching[read]

    def sources(self, read: ast.Name) -> list[tuple[ast.AST, bool]] | None:
        """The bindings that reach it, each with whether it runs in the same scope. None if nothing binds the name."""
        if read not in self._sources:
            here, is_bound = self.runs_in(read), self.bindings.get(self.variable(self.scope[read], read.id))
            self._sources[read] = [(it, self.runs_in(it) is here) for it in self.reaching(read)] if is_bound else None
        return self._sources[read]

    def _find_reaching(self, read: ast.Name) -> list[ast.AST]:
        variable = owner, _ = self.variable(self.scope[read], read.id)
        bindings = self.bindings.get(variable, [])
        if isinstance(owner, ast.ClassDef):
            return [*bindings, *self.bindings.get(self.variable(self.scope[owner], read.id), ())]
        if len(bindings) < 2 or not self._runs_in_order(read, owner):
            return bindings
        points, order = self._replacing(variable), self.order(owner)
        if variable not in self._unplaced:
            placed = {binding for found in points.values() for binding in found}
            self._unplaced[variable] = [binding for binding in bindings if binding not in placed]
        found = list(self._unplaced[variable])
        start = self.file.statement_around(read)
        for point in _walk(order.before[start], order.before, points):
            found += points.get(point, ())
        return found

    def _runs_in_order(self, read: ast.Name, owner: ast.AST) -> bool:
        """A closure, or a generator that is kept, may run after any assignment."""
        scope = self.scope[read]
        is_kept = isinstance(scope, ast.GeneratorExp) and not isinstance(self.file.parents[scope], ast.Call)
        return self.runs_in(read) is owner and not is_kept and not isinstance(owner, ast.Lambda)

    def _replacing(self, variable: Variable) -> dict[ast.AST, list[ast.AST]]:
        """The points at which the variable surely gets a new value, each with the nodes that bind it."""
        if variable not in self._points:
            points = self._points[variable] = {}
            for binding in self.bindings.get(variable, ()):
                point = self._point_of(binding, variable[0]) if self.scope[binding] is variable[0] else None
                if point is not None:
                    points.setdefault(point, []).append(binding)
        return self._points[variable]

    def _point_of(self, binding: ast.AST, owner: ast.AST) -> ast.AST | None:
        if isinstance(binding, ast.arg):
            return self.order(owner).entry
        if isinstance(binding, ast.pattern | ast.ExceptHandler) or isinstance(
            self.file.parents[binding], ast.NamedExpr
        ):
            return None
        statement = self.file.statement_around(binding)
        return statement.target if isinstance(statement, ast.For | ast.AsyncFor) else statement

    def reads_after(self, statement: ast.stmt, name: str, including: bool = False) -> list[ast.Name]:
        """Those that could see what the name holds once the statement has ended or, `including` it, as it starts."""
        scope = self.scope[statement]
        variable = self.variable(scope, name)
        reads = self.reads.get(variable, [])
        if variable[0] is not scope:
            return reads
        order = self.order(scope)
        reached = set(
            _walk([statement] if including else order.past[statement], order.after, self._replacing(variable))
        )
        return [
            read
            for read in reads
            if not self._runs_in_order(read, scope) or self.file.statement_around(read) in reached
        ]

    def is_bound_at(self, statement: ast.stmt, name: str) -> bool:
        """Whether the name is the scope's own, and has a value on every way to the statement."""
        scope = self.scope[statement]
        points, order = self._replacing((scope, name)), self.order(scope)
        reached = _walk(order.before[statement], order.before, points)
        return not any(isinstance(at, ast.Delete) if at in points else at is order.entry for at in reached)

    def comes_round(self, statement: ast.stmt, name: str) -> bool:
        """Whether a loop can reach the statement again without binding the name on the way."""
        scope = self.scope[statement]
        points, order = self._replacing((scope, name)), self.order(scope)
        return statement not in points and statement in _walk(order.after[statement], order.after, points)

    def is_backpropagated(self, read: ast.Name) -> bool:
        """Whether `name.backward()` runs whenever this read does, which shows that the name holds a tensor."""
        for other in self._backpropagated.get((self.runs_in(read), read.id), ()):
            call = self.file.statement_around(other)
            block = self.file.block_of(call)
            here = next((outer for outer in self.file.ancestors(read) if outer in block), None)
            if isinstance(here, ast.stmt) and set(self.reaching(other)) == set(self.reaching(read)):
                between = block[block.index(here) : block.index(call)]
                if not any(isinstance(node, _JUMPS) for statement in between for node in ast.walk(statement)):
                    return True
        return False

    @cached_property
    def _backpropagated(self) -> dict[Variable, list[ast.Name]]:
        found: dict[Variable, list[ast.Name]] = defaultdict(list)
        for statement in self.file.statements:
            call = statement.value if isinstance(statement, ast.Expr) else None
            if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute) and call.func.attr == "backward":
                loss = call.func.value
                if call.args:  # `accelerator.backward(loss)`; a method of the class or of `autograd` may take a list.
                    loss = call if last_name(loss) in ("self", "autograd") else call.args[0]
                elif isinstance(loss, ast.Call) and called_name(loss) == "scale" and loss.args:
                    loss = loss.args[0]
                if isinstance(loss, ast.Name):
                    found[self.scope[loss], loss.id].append(loss)
        return found

    def statements_in(self, scope: ast.AST) -> list[ast.stmt]:
        return self._statements.get(scope, [])

    @cached_property
    def _statements(self) -> dict[ast.AST, list[ast.stmt]]:
        found: dict[ast.AST, list[ast.stmt]] = defaultdict(list)
        for statement in sorted(self.file.statements, key=lambda node: (node.lineno, node.col_offset)):
            found[self.scope[statement]].append(statement)
        return found

    @cached_property
    def generators(self) -> set[ast.AST]:
        return {self.runs_in(node) for node in self.file.nodes if isinstance(node, ast.Yield | ast.YieldFrom)}

    @cached_property
    def members(self) -> dict[ast.AST, set[str]]:
        """For each class, the names that its body binds and the attributes that its methods assign."""
        found: dict[ast.AST, set[str]] = defaultdict(set)
        for scope, name in self.bindings:
            found[scope].add(name)
        for node in self.file.nodes:
            if (type(node) is ast.Attribute or type(node) is ast.Name) and type(node.ctx) is ast.Store:
                statement = self.file.statement_around(node)
                if isinstance(statement, ast.Assign | ast.AnnAssign):
                    scope = self.scope[statement]
                    found[self.scope[scope] if type(node) is ast.Attribute else scope].add(last_name(node) or "")
        return found


def _walk(start: Iterable[ast.AST], edges: dict[ast.AST, list[ast.AST]], stops: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The points that are reached, with the stops but not what lies behind them."""
    waiting = list(start)
    seen = set(waiting)
    while waiting:
        point = waiting.pop()
        yield point
        if point not in stops:
            fresh = [other for other in edges.get(point, ()) if other not in seen]
            seen.update(fresh)
            waiting += fresh
