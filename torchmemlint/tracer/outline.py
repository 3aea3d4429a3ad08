"""The loops and the statements of interest in a source file that is running."""

from __future__ import annotations

import ast
import functools
import itertools
import linecache
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import NamedTuple

from .branches import PUBLISHING, Branch, branch_at, modulo_in
from .names import STORING_METHODS, last_line, last_name

_COMPREHENSIONS = {
    ast.ListComp: "<listcomp>",
    ast.DictComp: "<dictcomp>",
    ast.SetComp: "<setcomp>",
    ast.GeneratorExp: "<genexpr>",
}
_JOINING_CALLS = {"cat", "concat", "concatenate", "stack", "vstack", "hstack", "dstack", "append", "nested_concat"}
_PRODUCTS = {"matmul", "mm", "bmm", "einsum", "linear", "conv1d", "conv2d", "conv3d", "scaled_dot_product_attention"}
_MODEL_MAKERS = {"Sequential", "Linear", "from_pretrained", "load_state_dict", "parameters"}
_PROBED_CALLS = {"empty_cache": "flush", "collect": "flush", "zero_grad": "zero", "zero_": "zero"}


@dataclass(frozen=True)
class Loop:
    line: int
    header_end: int
    end: int
    scope: str
    """The name of the code object that runs it."""
    columns: tuple[int, int] | None = None
    """Where a comprehension starts and ends, since it shares its lines with other code."""
    is_while: bool = False
    yields: bool = False
    """It hands out items itself, so its iterations are those of whichever loop consumes them."""

    def surrounds(self, frame: FrameType) -> bool:
        if frame.f_code.co_name != self.scope or not self.line <= frame.f_lineno <= self.end:
            return False
        if sys.version_info >= (3, 12) and self.columns is not None:
            position = next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
            return (self.line, self.columns[0]) <= (frame.f_lineno, position[2] or 0) < (self.end, self.columns[1])
        return True


@dataclass(frozen=True)
class Store:
    """A statement that binds `name`, or puts something into it."""

    name: str
    line: int
    end: int
    scope: str
    accumulates: bool
    joins: bool = False
    """Its value is a concatenation."""
    is_variable: bool = False


@dataclass(frozen=True)
class Probed:
    """A statement that is meant to free memory, and is measured when it runs."""

    kind: str
    line: int
    end: int
    targets: tuple[ast.expr, ...] = ()


class Trim(NamedTuple):
    """A statement that cuts a container down, such as `best = sorted(best)[:keep]`."""

    name: str
    scope: str | None
    """None for an attribute, which any function may fill."""
    limit: ast.expr


class Call(NamedTuple):
    name: str
    line: int
    end: int
    """Of its statement."""
    scope: str
    loop: Loop | None


class Read(NamedTuple):
    line: int
    statement_end: int
    scope: str
    is_variable: bool
    """As opposed to an attribute."""


@dataclass
class Outline:
    loops: list[Loop] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)
    probed: dict[int, Probed] = field(default_factory=dict)
    limits: list[tuple[str, ast.expr]] = field(default_factory=list)
    """(container, expression) for each `len(container) > limit` and `container[-limit:]`."""
    trims: dict[int, Trim] = field(default_factory=dict)
    loop_lines: set[int] = field(default_factory=set)
    products: set[int] = field(default_factory=set)
    """Lines with a matrix product or the like. They stand in for model calls in a program of bare tensors."""
    trains: bool = False
    has_models: bool = False
    branches: list[Branch] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    reads: dict[str, list[Read]] = field(default_factory=dict)
    own_variables: set[tuple[str, str]] = field(default_factory=set)
    """(function, name) for each parameter and local variable."""
    varying: set[str] = field(default_factory=set)
    """The names that a loop sets, or that are counted up."""
    publishing: set[int] = field(default_factory=set)
    marked: set[int] = field(default_factory=set)
    """The lines before which the tracer has something to do."""
    last_statement: int = 1


@functools.lru_cache(maxsize=2048)
def outline_of(path: str) -> Outline:
    outline = Outline()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse("".join(linecache.getlines(path)))
    except (SyntaxError, ValueError, RecursionError):
        return outline
    functions = {node.name: node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    pending: list[tuple[ast.AST, str, tuple[int, int]]] = [(tree, "<module>", (1, 1))]
    while pending:
        node, scope, statement = pending.pop()
        if isinstance(node, ast.stmt):
            body = getattr(node, "body", None)
            statement = node.lineno, max(body[0].lineno - 1, node.lineno) if body else last_line(node)
            outline.branches += filter(None, [branch_at(node, functions)])
        _note_loop(outline, node, scope)
        _note_stores(outline, node, scope)
        _note_probed(outline, node)
        _note_limit(outline, node)
        _note_trim(outline, node, scope)
        _note_work(outline, node)
        _note_uses(outline, node, scope, statement)
        if isinstance(node, ast.Lambda):
            scope = "<lambda>"
        elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            scope = node.name
        pending.extend((child, scope, statement) for child in ast.iter_child_nodes(node))
    outline.limits += _ring_limits(tree)
    outline.last_statement = tree.body[-1].lineno if tree.body else 1
    _complete(outline)
    return outline


def _note_uses(outline: Outline, node: ast.AST, scope: str, statement: tuple[int, int]) -> None:
    if isinstance(node, ast.Call):
        outline.calls.append(Call(last_name(node.func), *statement, scope, None))
        if last_name(node.func).startswith(PUBLISHING):
            outline.publishing.update(range(statement[0], statement[1] + 1))
    elif isinstance(node, ast.arg):
        outline.own_variables.add((scope, node.arg))
    elif isinstance(node, ast.AugAssign):
        outline.varying.add(last_name(node.target))
        read = Read(node.lineno, statement[1], scope, isinstance(node.target, ast.Name))
        outline.reads.setdefault(last_name(node.target), []).append(read)
    elif isinstance(node, ast.Global):
        for name in node.names:
            outline.reads.setdefault(name, []).append(Read(node.lineno, node.lineno, "<any>", True))
    elif isinstance(node, (ast.Name, ast.Attribute)) and isinstance(node.ctx, ast.Load):
        read = Read(node.lineno, statement[1], scope, isinstance(node, ast.Name))
        outline.reads.setdefault(last_name(node), []).append(read)


def _complete(outline: Outline) -> None:
    def loop_at(line: int, scope: str) -> Loop | None:
        return next(
            (loop for loop in reversed(outline.loops) if loop.line <= line <= loop.end and loop.scope == scope), None
        )

    outline.loops.sort(key=lambda loop: (loop.line, -loop.end))
    outline.loop_lines = {loop.line for loop in outline.loops}
    outline.calls = sorted(
        (call._replace(loop=loop_at(call.line, call.scope)) for call in outline.calls), key=lambda call: call.line
    )
    outline.varying |= {store.name for store in outline.stores if loop_at(store.line, store.scope)}
    outline.own_variables |= {(s.scope, s.name) for s in outline.stores if s.scope != "<module>" and s.is_variable}
    if outline.has_models:
        outline.products.clear()
    outline.marked = {*outline.loop_lines, *outline.products, *outline.probed, *outline.publishing, *outline.trims}


def _note_work(outline: Outline, node: ast.AST) -> None:
    if isinstance(node, ast.Attribute):
        outline.trains |= node.attr in ("backward", "optim", "fit")
        outline.has_models |= node.attr in _MODEL_MAKERS
        if node.attr in _PRODUCTS:
            outline.products.add(node.lineno)
    elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult):
        outline.products.add(node.lineno)


def _note_loop(outline: Outline, node: ast.AST, scope: str) -> None:
    if isinstance(node, (ast.For, ast.AsyncFor, ast.While)):
        header = node.test if isinstance(node, ast.While) else node.iter
        lines = node.lineno, last_line(header), last_line(node.body[-1])
        yields = any(isinstance(inner, ast.Yield) for inner in ast.walk(node))
        outline.loops.append(Loop(*lines, scope, None, not isinstance(node, ast.For), yields))
    elif isinstance(node, (ast.ListComp, ast.DictComp, ast.SetComp, ast.GeneratorExp)):
        inlined = sys.version_info >= (3, 12) and not isinstance(node, ast.GeneratorExp)
        runner = scope if inlined else _COMPREHENSIONS[type(node)]
        columns = (node.col_offset, node.end_col_offset or 0)
        # Which of its lines the jump back lands on depends on the version, so all count as its header.
        lines = node.lineno, last_line(node), last_line(node)
        outline.loops.append(Loop(*lines, runner, columns, yields=isinstance(node, ast.GeneratorExp)))


def _note_stores(outline: Outline, node: ast.AST, scope: str) -> None:
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        if node.func.attr in STORING_METHODS or node.func.attr.endswith("_"):
            outline.stores.append(Store(last_name(node), node.lineno, last_line(node), scope, True))
    elif isinstance(node, ast.For):
        names = (part.id for part in ast.walk(node.target) if isinstance(part, ast.Name))
        outline.stores += [Store(name, node.lineno, node.lineno, scope, False, False, True) for name in names]
    elif isinstance(node, (ast.Assign, ast.AnnAssign, ast.AugAssign)) and node.value is not None:
        read = {last_name(part) for part in ast.walk(node.value)}
        joins = bool(read & _JOINING_CALLS)
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            for part in target.elts if isinstance(target, (ast.Tuple, ast.List)) else [target]:
                name = last_name(part)
                accumulates = name in read or isinstance(node, ast.AugAssign) or isinstance(part, ast.Subscript)
                outline.stores.append(
                    Store(name, node.lineno, last_line(node), scope, accumulates, joins, isinstance(part, ast.Name))
                )


def _note_probed(outline: Outline, node: ast.AST) -> None:
    if isinstance(node, ast.Delete):
        outline.probed[node.lineno] = Probed("release", node.lineno, last_line(node), tuple(node.targets))
    elif isinstance(node, ast.Assign):
        swapped = tuple(t.value for t in node.targets if isinstance(t, ast.Attribute) and t.attr == "data")
        if swapped:
            outline.probed[node.lineno] = Probed("release", node.lineno, last_line(node), swapped)
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        called = node.value.func
        kind = _PROBED_CALLS.get(called.attr if isinstance(called, ast.Attribute) else last_name(called))
        if kind is not None:
            outline.probed[node.lineno] = Probed(kind, node.lineno, last_line(node))


def _ring_limits(tree: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    """For `slots[step % size] = x`, and for `slots[at] = x` with `at = (at + 1) % size`."""
    stores = [
        (target, node.value) for node in ast.walk(tree) if isinstance(node, ast.Assign) for target in node.targets
    ]
    wrapped = {last_name(target): value for target, value in stores if modulo_in(value)}
    for target, _ in stores:
        if isinstance(target, ast.Subscript):
            key = modulo_in(wrapped.get(last_name(target.slice) or "?", target.slice))
            yield from [(last_name(target), key.right)] if key else ()


def _note_limit(outline: Outline, node: ast.AST) -> None:
    if isinstance(node, (ast.If, ast.While)) and _bounds_something(node):
        for test in ast.walk(node.test):
            if isinstance(test, ast.Compare) and len(test.comparators) == 1:
                for side, other in ((test.left, test.comparators[0]), (test.comparators[0], test.left)):
                    if isinstance(side, ast.Call) and last_name(side.func) == "len" and side.args:
                        outline.limits.append((last_name(side.args[0]), other))
    elif isinstance(node, (ast.Assign, ast.Delete)):
        trimmed = node.value if isinstance(node, ast.Assign) else node.targets[0]
        if isinstance(trimmed, ast.Subscript) and isinstance(trimmed.slice, ast.Slice):
            edge = trimmed.slice.lower if isinstance(node, ast.Assign) else trimmed.slice.upper
            if isinstance(edge, ast.UnaryOp) and isinstance(edge.op, ast.USub):
                outline.limits.append((last_name(node.targets[0]), edge.operand))


def _note_trim(outline: Outline, node: ast.AST, scope: str) -> None:
    match node:
        case ast.Delete([ast.Subscript(target, ast.Slice(ast.expr() as limit, None, None))]):
            pass
        case ast.Assign([target], value) if (kept := _entries_kept(value)) is not None:
            limit = kept
            if isinstance(target, ast.Subscript) and isinstance(target.slice, ast.Slice):
                target = target.value
            if ast.unparse(target) not in map(ast.unparse, filter(_is_name, ast.walk(value))):
                return
        case _:
            return
    if _is_name(target):
        outline.trims[node.lineno] = Trim(last_name(target), scope if isinstance(target, ast.Name) else None, limit)


def _is_name(node: ast.AST) -> bool:
    return isinstance(node, (ast.Name, ast.Attribute))


def _entries_kept(value: ast.expr) -> ast.expr | None:
    match value:
        case ast.Subscript(_, ast.Slice(None, limit, None) | ast.Slice(ast.UnaryOp(ast.USub(), limit), None, None)):
            return limit
        case ast.Call(ast.Name("nlargest" | "nsmallest") | ast.Attribute(_, "nlargest" | "nsmallest"), [limit, *_]):
            return limit
        case ast.Call(ast.Name("dict" | "list" | "tuple" | "OrderedDict"), [inner]):
            return _entries_kept(inner)
    return None


def _bounds_something(branch: ast.If | ast.While) -> bool:
    """Whether a test on a length guards a store or an eviction, rather than, say, the start of training."""
    measured = {
        last_name(call.args[0])
        for call in ast.walk(branch.test)
        if isinstance(call, ast.Call) and last_name(call.func) == "len" and call.args
    }
    if not measured:
        return False
    for node in (part for statement in (*branch.body, *branch.orelse) for part in ast.walk(statement)):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            changes = node.func.attr in STORING_METHODS or node.func.attr.startswith(("pop", "clear", "remove"))
            if (changes and last_name(node) in measured) or node.func.attr.startswith("heap"):
                return True
        elif isinstance(getattr(node, "ctx", None), (ast.Store, ast.Del)) and last_name(node) in measured:
            return True
    return False
