"""The loops and the statements of interest in a source file that is running."""

from __future__ import annotations

import ast
import functools
import itertools
import linecache
import sys
import warnings
from dataclasses import dataclass, field
from types import FrameType

_COMPREHENSIONS = {
    ast.ListComp: "<listcomp>",
    ast.DictComp: "<dictcomp>",
    ast.SetComp: "<setcomp>",
    ast.GeneratorExp: "<genexpr>",
}
_STORING_METHODS = {"append", "appendleft", "add", "extend", "insert", "setdefault", "update", "put", "push"}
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


@dataclass(frozen=True)
class Probed:
    """A statement that is meant to free memory, and is measured when it runs."""

    kind: str
    line: int
    end: int
    targets: tuple[ast.expr, ...] = ()


@dataclass
class Outline:
    loops: list[Loop] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)
    probed: dict[int, Probed] = field(default_factory=dict)
    limits: list[tuple[str, ast.expr]] = field(default_factory=list)
    """(container, expression) for each `len(container) > limit` and `container[-limit:]`."""
    loop_lines: set[int] = field(default_factory=set)
    products: set[int] = field(default_factory=set)
    """Lines with a matrix product or the like. They stand in for model calls in a program of bare tensors."""
    trains: bool = False
    has_models: bool = False


@functools.lru_cache(maxsize=2048)
def outline_of(path: str) -> Outline:
    outline = Outline()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse("".join(linecache.getlines(path)))
    except (SyntaxError, ValueError, RecursionError):
        return outline
    pending: list[tuple[ast.AST, str]] = [(tree, "<module>")]
    while pending:
        node, scope = pending.pop()
        _note_loop(outline, node, scope)
        _note_stores(outline, node, scope)
        _note_probed(outline, node)
        _note_limit(outline, node)
        _note_work(outline, node)
        if isinstance(node, ast.Lambda):
            scope = "<lambda>"
        elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            scope = node.name
        pending.extend((child, scope) for child in ast.iter_child_nodes(node))
    outline.loops.sort(key=lambda loop: (loop.line, -loop.end))
    outline.loop_lines = {loop.line for loop in outline.loops}
    if outline.trains or outline.has_models:
        outline.products.clear()
    return outline


def _last_line(node: ast.expr | ast.stmt) -> int:
    return node.end_lineno or node.lineno


def _note_work(outline: Outline, node: ast.AST) -> None:
    if isinstance(node, ast.Attribute):
        outline.trains |= node.attr in ("backward", "optim", "fit")
        outline.has_models |= node.attr in _MODEL_MAKERS
        if node.attr in _PRODUCTS:
            outline.products.add(node.lineno)
    elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult):
        outline.products.add(node.lineno)


def _note_loop(outline: Outline, node: ast.AST, scope: str) -> None:
    if isinstance(node, (ast.For, ast.While)):
        header = node.iter if isinstance(node, ast.For) else node.test
        outline.loops.append(Loop(node.lineno, _last_line(header), _last_line(node.body[-1]), scope))
    elif isinstance(node, (ast.ListComp, ast.DictComp, ast.SetComp, ast.GeneratorExp)):
        inlined = sys.version_info >= (3, 12) and not isinstance(node, ast.GeneratorExp)
        runner = scope if inlined else _COMPREHENSIONS[type(node)]
        columns = (node.col_offset, node.end_col_offset or 0)
        # Which of its lines the jump back lands on depends on the version, so all count as its header.
        outline.loops.append(Loop(node.lineno, _last_line(node), _last_line(node), runner, columns))


def _last_name(node: ast.AST) -> str:
    """`seen` for `self.seen.setdefault(key, [])` and for `self.seen[key]`."""
    while True:
        if isinstance(node, ast.Subscript):
            node = node.value
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            node = node.func.value
        else:
            return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def _note_stores(outline: Outline, node: ast.AST, scope: str) -> None:
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        if node.func.attr in _STORING_METHODS or node.func.attr.endswith("_"):
            outline.stores.append(Store(_last_name(node), node.lineno, _last_line(node), scope, True))
    elif isinstance(node, ast.For):
        names = (part.id for part in ast.walk(node.target) if isinstance(part, ast.Name))
        outline.stores += [Store(name, node.lineno, node.lineno, scope, False) for name in names]
    elif isinstance(node, (ast.Assign, ast.AnnAssign, ast.AugAssign)) and node.value is not None:
        read = {_last_name(part) for part in ast.walk(node.value)}
        joins = bool(read & _JOINING_CALLS)
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            for part in target.elts if isinstance(target, (ast.Tuple, ast.List)) else [target]:
                name = _last_name(part)
                accumulates = name in read or isinstance(node, ast.AugAssign) or isinstance(part, ast.Subscript)
                outline.stores.append(Store(name, node.lineno, _last_line(node), scope, accumulates, joins))


def _note_probed(outline: Outline, node: ast.AST) -> None:
    if isinstance(node, ast.Delete):
        outline.probed[node.lineno] = Probed("release", node.lineno, _last_line(node), tuple(node.targets))
    elif isinstance(node, ast.Assign):
        swapped = tuple(t.value for t in node.targets if isinstance(t, ast.Attribute) and t.attr == "data")
        if swapped:
            outline.probed[node.lineno] = Probed("release", node.lineno, _last_line(node), swapped)
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        called = node.value.func
        kind = _PROBED_CALLS.get(called.attr if isinstance(called, ast.Attribute) else _last_name(called))
        if kind is not None:
            outline.probed[node.lineno] = Probed(kind, node.lineno, _last_line(node))


def _note_limit(outline: Outline, node: ast.AST) -> None:
    if isinstance(node, (ast.If, ast.While)) and _bounds_something(node):
        for test in ast.walk(node.test):
            if isinstance(test, ast.Compare) and len(test.comparators) == 1:
                for side, other in ((test.left, test.comparators[0]), (test.comparators[0], test.left)):
                    if isinstance(side, ast.Call) and _last_name(side.func) == "len" and side.args:
                        outline.limits.append((_last_name(side.args[0]), other))
    elif isinstance(node, (ast.Assign, ast.Delete)):
        trimmed = node.value if isinstance(node, ast.Assign) else node.targets[0]
        if isinstance(trimmed, ast.Subscript) and isinstance(trimmed.slice, ast.Slice):
            edge = trimmed.slice.lower if isinstance(node, ast.Assign) else trimmed.slice.upper
            if isinstance(edge, ast.UnaryOp) and isinstance(edge.op, ast.USub):
                outline.limits.append((_last_name(node.targets[0]), edge.operand))


def _bounds_something(branch: ast.If | ast.While) -> bool:
    """Whether a test on a length guards a store or an eviction, rather than, say, the start of training."""
    measured = {
        _last_name(call.args[0])
        for call in ast.walk(branch.test)
        if isinstance(call, ast.Call) and _last_name(call.func) == "len" and call.args
    }
    if not measured:
        return False
    for node in (part for statement in (*branch.body, *branch.orelse) for part in ast.walk(statement)):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            changes = node.func.attr in _STORING_METHODS or node.func.attr.startswith(("pop", "clear", "remove"))
            if (changes and _last_name(node) in measured) or node.func.attr.startswith("heap"):
                return True
        elif isinstance(getattr(node, "ctx", None), (ast.Store, ast.Del)) and _last_name(node) in measured:
            return True
    return False
