"""The IR: Python's syntax without its formatting. `start` and `end` are offsets into the module's text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache
from typing import final

from msgspec import Struct

from torchmemlint.syntax.outline import Definition, ImportedName


class Node(Struct, eq=False, gc=False):
    start: int
    end: int

    __repr__ = object.__repr__  # A tree may be too deep to print.


class Expr(Node, kw_only=True):
    grouped: bool = False
    """The range includes parentheses around the whole expression."""


@final
class Name(Expr):
    id: str


@final
class Literal(Expr):
    value: object


class Formatted(Expr):
    parts: list[Expr]


@final
class Attribute(Expr):
    value: Expr
    name: str


@final
class Subscript(Expr):
    value: Expr
    indices: list[Expr]


@final
class Slice(Expr):
    lower: Expr | None
    upper: Expr | None
    step: Expr | None


class Argument(Node):
    value: Expr
    keyword: str | None
    star: str


@final
class Call(Expr):
    func: Expr
    arguments: list[Argument]


class Binary(Expr):
    """Operators go by libcst's names: Add, Multiply, Modulo, And, Or, Equal, Is, NotIn."""

    operator: str
    left: Expr
    right: Expr


@final
class Logical(Binary):
    pass


@final
class Compare(Binary):
    pass


@final
class Unary(Expr):
    operator: str
    value: Expr


class Conditional(Expr):
    test: Expr
    body: Expr
    orelse: Expr


@final
class Display(Expr):
    kind: str
    """list, tuple or set."""
    items: list[Expr]


@final
class DictDisplay(Expr):
    items: list[tuple[Expr | None, Expr]]
    """A key of None stands for `**`."""


@final
class Starred(Expr):
    value: Expr


class Clause(Node):
    target: Expr
    iterable: Expr
    tests: list[Expr]


@final
class Comprehension(Expr):
    kind: str
    """list, set, dict or generator."""
    key: Expr | None
    element: Expr
    clauses: list[Clause]


class Parameter(Struct, eq=False, gc=False):
    name: str
    star: str
    default: Expr | None
    keyword_only: bool


class Function(Expr):
    """A lambda, or the content of a `def`."""

    parameters: list[Parameter]
    body: list[Stmt]
    decorators: list[Expr]


class Walrus(Expr):
    target: Expr
    value: Expr


class Yield(Expr):
    value: Expr | None
    delegates: bool


class Stmt(Node):
    pass


@final
class Evaluate(Stmt):
    value: Expr


@final
class Assign(Stmt):
    targets: list[Expr]
    value: Expr
    annotation: str | None = None
    """Its dotted name, where that is all it has."""


class AugmentedAssign(Stmt):
    target: Expr
    operator: str
    value: Expr


@final
class Delete(Stmt):
    targets: list[Expr]


class Return(Stmt):
    value: Expr | None


class Jump(Stmt):
    kind: str
    """break, continue or raise."""
    value: Expr | None


class Assert(Stmt):
    test: Expr
    message: Expr | None


class Declare(Stmt):
    """`global` or `nonlocal`."""

    names: list[str]
    is_global: bool


class Import(Stmt):
    names: list[ImportedName]


class Define(Stmt):
    """A `def` or `class`; its content is lowered only when it is needed."""

    definition: Definition


class If(Stmt):
    test: Expr
    body: list[Stmt]
    orelse: list[Stmt]


class Case(Node):
    pattern: Expr
    """As the expression that it looks like; `[a, b] as pair` is a Walrus."""
    guard: Expr | None
    body: list[Stmt]


class Match(Stmt):
    subject: Expr
    cases: list[Case]


class For(Stmt):
    target: Expr
    iterable: Expr
    body: list[Stmt]
    orelse: list[Stmt]


class While(Stmt):
    test: Expr
    body: list[Stmt]
    orelse: list[Stmt]


class With(Stmt):
    items: list[tuple[Expr, Expr | None]]
    body: list[Stmt]


class Handler(Node):
    type: Expr | None
    name: str | None
    body: list[Stmt]


class Try(Stmt):
    body: list[Stmt]
    handlers: list[Handler]
    orelse: list[Stmt]
    final: list[Stmt]


def dotted(expr: Expr) -> str | None:
    """`a.b.c` for a chain of attributes on a name."""
    if type(expr) is Name:
        return expr.id
    if type(expr) is Attribute and (base := dotted(expr.value)):
        return f"{base}.{expr.name}"
    return None


def is_discarded(expr: Node, statement: Node) -> bool:
    """Whether the expression is the whole statement, so that it runs for its effect alone."""
    return type(statement) is Evaluate and statement.value is expr


def path_of(expr: Expr) -> str:
    """As the outline spells it: "self.layers[].eval"."""
    if type(expr) is Attribute:
        return f"{path_of(expr.value)}.{expr.name}"
    if type(expr) is Subscript:
        return path_of(expr.value) + "[]"
    if type(expr) is Call:
        return path_of(expr.func) + "()"
    return expr.id if type(expr) is Name else "?"


def called_name(node: Node | None) -> str | None:
    """`step` for `optimizer.step()` and for `step()`."""
    func = node.func if type(node) is Call else None
    return func.name if type(func) is Attribute else func.id if type(func) is Name else None


@cache
def _content_of(fields: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in fields if name not in ("start", "end", "grouped"))


def walk(parts: Node | Iterable[Node | None]) -> Iterator[Node]:
    """The nodes and all inside them, outermost first, without the content of inner definitions."""
    pending: list[object] = [parts if isinstance(parts, Node) else list(parts)]
    while pending:
        part = pending.pop()
        if isinstance(part, Node):
            yield part
            pending += [getattr(part, name) for name in reversed(_content_of(part.__struct_fields__))]
        elif isinstance(part, list | tuple):
            pending += reversed(part)


def statements_in(block: Iterable[Node]) -> Iterator[Node]:
    """Those of a block and of the blocks inside it, in the order of the file."""
    for statement in block:
        yield statement
        for name in _blocks_among(statement.__struct_fields__):
            yield from statements_in(getattr(statement, name))


@cache
def _blocks_among(fields: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in ("body", "handlers", "cases", "orelse", "final") if name in fields)


def is_same(left: object, right: object) -> bool:
    """Whether two trees are the same code, whatever its layout."""
    if type(left) is not type(right):
        return False
    if isinstance(left, Node):
        return all(is_same(getattr(left, name), getattr(right, name)) for name in _content_of(left.__struct_fields__))
    if isinstance(left, list | tuple) and isinstance(right, list | tuple):
        return len(left) == len(right) and all(map(is_same, left, right))
    return left == right


def contains(whole: Node, part: Node) -> bool:
    return any(is_same(node, part) for node in walk(whole))


def is_inside(part: Node, whole: Node) -> bool:
    """For two nodes of one module."""
    return whole.start <= part.start and part.end <= whole.end
