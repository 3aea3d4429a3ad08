"""The tests in a source file that may turn out otherwise in a later step, and what they guard."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .names import EVICTING_METHODS, STORING_METHODS, last_line, last_name

PUBLISHING = ("push_to_hub", "upload", "log_artifact", "log_model", "put_object")
"""Calls that send a model somewhere that cannot be protected."""
_IDLE_CALLS = ("print", "save", "dump", "write", "flush", "info", "debug", "warn", "format", "set_postfix", "set_desc")
_PLAIN_CALLS = {"item", "len", "str", "float", "int", "round", "join", "state_dict", "time", "sleep", "open", "mean"}
_ENDING_CALLS = {"exit", "_exit", "quit", "kill"}


@dataclass(frozen=True, eq=False)
class Branch:
    text: str
    """It names the test from one run to the next, wherever an edit has moved it."""
    line: int
    test_end: int
    end: int
    test: ast.expr
    comparison: ast.Compare | None
    """`step % 100 == 0` if the test has such a part, or else its first comparison."""
    arms: tuple[tuple[int, int], ...]
    """The first and last line of each block that does more than print or save."""
    evicts: frozenset[str]
    """The containers that it takes from or overwrites."""
    fills: frozenset[str]
    may_force: bool

    @property
    def modulo(self) -> ast.BinOp | None:
        return modulo_in(self.comparison.left) if self.comparison else None


def modulo_in(node: ast.AST) -> ast.BinOp | None:
    is_text = isinstance(node, ast.BinOp) and isinstance(node.left, (ast.Constant, ast.JoinedStr))
    return node if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod) and not is_text else None


def _conditions(test: ast.expr) -> Iterator[ast.Compare]:
    if isinstance(test, ast.BoolOp):
        for value in test.values:
            yield from _conditions(value)
    elif isinstance(test, ast.UnaryOp):
        yield from _conditions(test.operand)
    elif isinstance(test, ast.Compare) and len(test.ops) == 1:
        yield test
    elif modulo_in(test):
        yield ast.Compare(test, [ast.NotEq()], [ast.Constant(0)])


def _within(statements: Sequence[ast.stmt]) -> Iterator[ast.AST]:
    return (node for statement in statements for node in ast.walk(statement))


def called_name(call: ast.Call) -> str:
    return last_name(call.func)


def _does_something(statements: Sequence[ast.stmt]) -> bool:
    if any(isinstance(statement, ast.Raise) for statement in statements):
        return False
    for node in _within(statements):
        if isinstance(node, ast.Call) and called_name(node) not in _PLAIN_CALLS:
            if not called_name(node).startswith(_IDLE_CALLS):
                return True
        elif isinstance(node, (ast.Assign, ast.AugAssign, ast.Delete)):
            return True
    return False


def evicted_by(statements: Sequence[ast.stmt], functions: dict[str, ast.FunctionDef]) -> set[str]:
    """`functions` are those of the file, since `self._evict()` may do the work."""
    names = set()
    for node in _within(statements):
        if isinstance(node, ast.Call):
            name = called_name(node)
            if name.startswith("heap") and name != "heappush" and node.args:
                names.add(last_name(node.args[0]))
            elif name in functions:
                names |= evicted_by(functions[name].body, {})
            if name in EVICTING_METHODS:
                names.add(last_name(node))
        elif isinstance(node, (ast.Assign, ast.Delete)):
            names |= {last_name(target) for target in node.targets if _takes_away(node, target)}
    return names


def _takes_away(statement: ast.Assign | ast.Delete, target: ast.expr) -> bool:
    if isinstance(statement, ast.Delete) or not isinstance(target, ast.Subscript):
        return True
    return any(map(modulo_in, ast.walk(target.slice)))  # Any other key may be a new one.


def _filled_by(statements: Sequence[ast.stmt]) -> frozenset[str]:
    calls = (node for node in _within(statements) if isinstance(node, ast.Call))
    return frozenset(last_name(call) for call in calls if called_name(call) in STORING_METHODS)


def branch_at(node: ast.AST, functions: dict[str, ast.FunctionDef]) -> Branch | None:
    if isinstance(node, (ast.Assign, ast.Return)) and node.value is not None:  # `due = step % 100 == 0`
        test, blocks = node.value, []
    elif isinstance(node, (ast.If, ast.While)):
        test, blocks = node.test, [block for block in (node.body, node.orelse) if block]
    else:
        return None
    conditions = list(_conditions(test))
    periodic = next((c for c in conditions if modulo_in(c.left) and isinstance(c.ops[0], (ast.Eq, ast.NotEq))), None)
    if not blocks and (periodic is None or modulo_in(test)):
        return None
    statements = [statement for block in blocks for statement in block]
    inside = list(_within(statements))
    calls = {called_name(call) for call in inside if isinstance(call, ast.Call)}
    skips = len(statements) == 1 and isinstance(statements[0], (ast.Continue, ast.Return))
    ends = calls & _ENDING_CALLS or any(isinstance(part, (ast.Break, ast.Raise)) for part in inside)
    arms = tuple((block[0].lineno, last_line(block[-1])) for block in blocks if _does_something(block))
    is_loop = isinstance(node, ast.While)
    evicts = evicted_by(statements, functions)
    if skips:  # `if len(cache) >= limit: return`
        sizes = (part for part in ast.walk(test) if isinstance(part, ast.Call) and called_name(part) == "len")
        evicts |= {last_name(size.args[0]) for size in sizes if size.args}
    is_worth_it = bool(periodic and (arms or skips or not blocks)) or bool(arms and not ends)
    return Branch(
        text=ast.unparse(test),
        line=node.lineno,
        test_end=last_line(test),
        end=last_line(node),
        test=test,
        comparison=periodic or next(iter(conditions), None),
        arms=() if is_loop and len(statements) > 3 else arms,
        evicts=frozenset(() if is_loop and len(statements) > 3 else evicts),
        fills=frozenset() if is_loop else _filled_by(statements),
        may_force=is_worth_it and not is_loop and not any(name.startswith(PUBLISHING) for name in calls),
    )
