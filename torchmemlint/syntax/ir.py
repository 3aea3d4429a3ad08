"""The IR: Python's syntax without its formatting. `start` and `end` are offsets into the module's text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields

from torchmemlint.syntax.outline import Definition, ImportedName


@dataclass(slots=True, eq=False, repr=False)
class Node:
    start: int
    end: int


@dataclass(slots=True, eq=False, repr=False)
class Expr(Node):
    grouped: bool = field(default=False, kw_only=True)
    """The range includes parentheses around the whole expression."""


@dataclass(slots=True, eq=False, repr=False)
class Name(Expr):
    id: str


@dataclass(slots=True, eq=False, repr=False)
class Literal(Expr):
    value: object


@dataclass(slots=True, eq=False, repr=False)
class Formatted(Expr):
    parts: list[Expr]


@dataclass(slots=True, eq=False, repr=False)
class Attribute(Expr):
    value: Expr
    name: str


@dataclass(slots=True, eq=False, repr=False)
class Subscript(Expr):
    value: Expr
    indices: list[Expr]


@dataclass(slots=True, eq=False, repr=False)
class Slice(Expr):
    lower: Expr | None
    upper: Expr | None
    step: Expr | None


@dataclass(slots=True, eq=False, repr=False)
class Argument(Node):
    value: Expr
    keyword: str | None
    star: str


@dataclass(slots=True, eq=False, repr=False)
class Call(Expr):
    func: Expr
    arguments: list[Argument]


@dataclass(slots=True, eq=False, repr=False)
class Binary(Expr):
    """Operators go by libcst's names: Add, Multiply, Modulo, And, Or, Equal, Is, NotIn."""

    operator: str
    left: Expr
    right: Expr


@dataclass(slots=True, eq=False, repr=False)
class Logical(Binary):
    pass


@dataclass(slots=True, eq=False, repr=False)
class Compare(Binary):
    pass


@dataclass(slots=True, eq=False, repr=False)
class Unary(Expr):
    operator: str
    value: Expr


@dataclass(slots=True, eq=False, repr=False)
class Conditional(Expr):
    test: Expr
    body: Expr
    orelse: Expr


@dataclass(slots=True, eq=False, repr=False)
class Display(Expr):
    kind: str
    """list, tuple or set."""
    items: list[Expr]


@dataclass(slots=True, eq=False, repr=False)
class DictDisplay(Expr):
    items: list[tuple[Expr | None, Expr]]
    """A key of None stands for `**`."""


@dataclass(slots=True, eq=False, repr=False)
class Starred(Expr):
    value: Expr


@dataclass(slots=True, eq=False, repr=False)
class Clause(Node):
    target: Expr
    iterable: Expr
    tests: list[Expr]


@dataclass(slots=True, eq=False, repr=False)
class Comprehension(Expr):
    kind: str
    """list, set, dict or generator."""
    key: Expr | None
    element: Expr
    clauses: list[Clause]


@dataclass(slots=True, eq=False, repr=False)
class Parameter:
    name: str
    star: str
    default: Expr | None
    keyword_only: bool


@dataclass(slots=True, eq=False, repr=False)
class Function(Expr):
    """A lambda, or the content of a `def`."""

    parameters: list[Parameter]
    body: list[Stmt]
    decorators: list[Expr]


@dataclass(slots=True, eq=False, repr=False)
class Walrus(Expr):
    target: Expr
    value: Expr


@dataclass(slots=True, eq=False, repr=False)
class Yield(Expr):
    value: Expr | None
    delegates: bool


@dataclass(slots=True, eq=False, repr=False)
class Stmt(Node):
    pass


@dataclass(slots=True, eq=False, repr=False)
class Evaluate(Stmt):
    value: Expr


@dataclass(slots=True, eq=False, repr=False)
class Assign(Stmt):
    targets: list[Expr]
    value: Expr


@dataclass(slots=True, eq=False, repr=False)
class AugmentedAssign(Stmt):
    target: Expr
    operator: str
    value: Expr


@dataclass(slots=True, eq=False, repr=False)
class Delete(Stmt):
    targets: list[Expr]


@dataclass(slots=True, eq=False, repr=False)
class Return(Stmt):
    value: Expr | None


@dataclass(slots=True, eq=False, repr=False)
class Jump(Stmt):
    kind: str
    """break, continue or raise."""
    value: Expr | None


@dataclass(slots=True, eq=False, repr=False)
class Assert(Stmt):
    test: Expr
    message: Expr | None


@dataclass(slots=True, eq=False, repr=False)
class Declare(Stmt):
    """`global` or `nonlocal`."""

    names: list[str]
    is_global: bool


@dataclass(slots=True, eq=False, repr=False)
class Import(Stmt):
    names: list[ImportedName]


@dataclass(slots=True, eq=False, repr=False)
class Define(Stmt):
    """A `def` or `class`; its content is lowered only when it is needed."""

    definition: Definition


@dataclass(slots=True, eq=False, repr=False)
class If(Stmt):
    test: Expr
    body: list[Stmt]
    orelse: list[Stmt]


@dataclass(slots=True, eq=False, repr=False)
class Case(Node):
    pattern: Expr
    """As the expression that it looks like; `[a, b] as pair` is a Walrus."""
    guard: Expr | None
    body: list[Stmt]


@dataclass(slots=True, eq=False, repr=False)
class Match(Stmt):
    subject: Expr
    cases: list[Case]


@dataclass(slots=True, eq=False, repr=False)
class For(Stmt):
    target: Expr
    iterable: Expr
    body: list[Stmt]
    orelse: list[Stmt]


@dataclass(slots=True, eq=False, repr=False)
class While(Stmt):
    test: Expr
    body: list[Stmt]
    orelse: list[Stmt]


@dataclass(slots=True, eq=False, repr=False)
class With(Stmt):
    items: list[tuple[Expr, Expr | None]]
    body: list[Stmt]


@dataclass(slots=True, eq=False, repr=False)
class Handler(Node):
    type: Expr | None
    name: str | None
    body: list[Stmt]


@dataclass(slots=True, eq=False, repr=False)
class Try(Stmt):
    body: list[Stmt]
    handlers: list[Handler]
    orelse: list[Stmt]
    final: list[Stmt]


def dotted(expr: Expr) -> str | None:
    """`a.b.c` for a chain of attributes on a name."""
    if isinstance(expr, Name):
        return expr.id
    if isinstance(expr, Attribute) and (base := dotted(expr.value)):
        return f"{base}.{expr.name}"
    return None


def is_discarded(expr: Node, statement: Node) -> bool:
    """Whether the expression is the whole statement, so that it runs for its effect alone."""
    return isinstance(statement, Evaluate) and statement.value is expr


def path_of(expr: Expr) -> str:
    """As the outline spells it: "self.layers[].eval"."""
    if isinstance(expr, Attribute):
        return f"{path_of(expr.value)}.{expr.name}"
    if isinstance(expr, Subscript):
        return path_of(expr.value) + "[]"
    if isinstance(expr, Call):
        return path_of(expr.func) + "()"
    return expr.id if isinstance(expr, Name) else "?"


def called_name(node: Node | None) -> str | None:
    """`step` for `optimizer.step()` and for `step()`."""
    func = node.func if isinstance(node, Call) else None
    return func.name if isinstance(func, Attribute) else func.id if isinstance(func, Name) else None


_CONTENT: dict[type, tuple[str, ...]] = {}


def _content_of(kind: type) -> tuple[str, ...]:
    if kind not in _CONTENT:
        _CONTENT[kind] = tuple(found.name for found in fields(kind) if found.name not in ("start", "end", "grouped"))
    return _CONTENT[kind]


def walk(parts: Node | Iterable[Node | None]) -> Iterator[Node]:
    """The nodes and all inside them, outermost first, without the content of inner definitions."""
    pending: list[object] = [parts if isinstance(parts, Node) else list(parts)]
    while pending:
        part = pending.pop()
        if isinstance(part, Node):
            yield part
            pending += [getattr(part, name) for name in reversed(_content_of(part.__class__))]
        elif isinstance(part, list | tuple):
            pending += reversed(part)


def statements_in(block: Iterable[Node]) -> Iterator[Node]:
    """Those of a block and of the blocks inside it, in the order of the file."""
    for statement in block:
        yield statement
        for name in ("body", "handlers", "cases", "orelse", "final"):
            yield from statements_in(getattr(statement, name, ()))


def is_same(left: object, right: object) -> bool:
    """Whether two trees are the same code, whatever its layout."""
    if type(left) is not type(right):
        return False
    if isinstance(left, Node):
        return all(is_same(getattr(left, name), getattr(right, name)) for name in _content_of(left.__class__))
    if isinstance(left, list | tuple) and isinstance(right, list | tuple):
        return len(left) == len(right) and all(map(is_same, left, right))
    return left == right


def contains(whole: Node, part: Node) -> bool:
    return any(is_same(node, part) for node in walk(whole))


def is_inside(part: Node, whole: Node) -> bool:
    """For two nodes of one module."""
    return whole.start <= part.start and part.end <= whole.end
