"""Code that takes the graph from a value if it is a tensor, however its test is spelled.

In `x.item() if test(x) else x`, what passes as it is has most likely no graph. Whether it does is then unknown.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from typing import TypeGuard

from torchmemlint.flow.state.graph import Link
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import Data, Value, options_of
from torchmemlint.syntax import ir
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition, last_name

_CUTTING = ("item", "detach", "tolist", "numpy")
_TESTS_OF_VALUES = ("isnan", "isinf", "isfinite")


def cut_from(expr: ir.Node | None) -> ir.Expr | None:
    """`x` for `float(x)` and for `x.detach().cpu()`."""
    if ir.called_name(expr) == "float" and type(expr) is ir.Call and expr.arguments:
        return expr.arguments[0].value
    subject, is_cut = None, False
    while type(expr) is ir.Call and type(expr.func) is ir.Attribute:
        subject, is_cut = expr.func.value, is_cut or expr.func.name in _CUTTING
        expr = subject
    return subject if is_cut else None


def in_doubt(run: Run, value: Value, at: ir.Node) -> Value:
    """A backward pass still goes through it."""

    def doubted(option: Value) -> Value:
        if type(option) is not Data or option.node is None or option.is_module:
            return option
        place = run.place(at)
        return run.data(place, node=run.heap.node(Link.UNKNOWN, [option.node], place), varies=option.varies)

    return run.join([doubted(option) for option in options_of(value)] or [value])


def is_screened(subject: ir.Expr, tests: Iterable[ir.Expr], results: Iterable[ir.Node | None]) -> bool:
    """One of the tests looks at it, and one of the results is it without its graph."""
    is_cut = any(ir.is_same(cut_from(each), subject) for each in results)
    return is_cut and any(may_ask_its_type(test, subject) for test in tests)


def may_ask_its_type(test: ir.Expr, subject: ir.Expr) -> bool:
    """Unlike `loss > limit` and `loss.isnan()`, which ask for its value."""
    asks_for_a_value = (
        getattr(node, "operator", "").startswith(("Less", "Greater")) or ir.called_name(node) in _TESTS_OF_VALUES
        for node in ir.walk(test)
    )
    return ir.contains(test, subject) and not any(asks_for_a_value)


@lru_cache(maxsize=4096)
def screened_parameters(module: Module, function: Definition) -> frozenset[str]:
    """Of a helper such as `to_number(x)`."""
    calls = function.usage.calls
    if not any(last_name(path) in (*_CUTTING, "float") for path in calls):
        return frozenset()
    statements = list(ir.statements_in(module.body(function)))
    tests = [each.test for each in statements if type(each) is ir.If]
    tests += [each.subject for each in statements if type(each) is ir.Match]
    results = [each.value for each in statements if isinstance(each, ir.Return) or _rebinds(each)]
    return frozenset(name for name in function.parameters if is_screened(ir.Name(0, 0, name), tests, results))


def _rebinds(statement: ir.Node) -> TypeGuard[ir.Assign]:
    return type(statement) is ir.Assign and ir.is_same(statement.targets[0], cut_from(statement.value))


@lru_cache(maxsize=4096)
def rebound_by(statement: ir.If) -> ir.Name | None:
    """`x` in `if test(x): x = x.detach()`."""
    only = statement.body[0] if len(statement.body) == 1 and not statement.orelse else None
    name = only.targets[0] if only is not None and _rebinds(only) else None
    return name if type(name) is ir.Name and may_ask_its_type(statement.test, name) else None


def cuts_graphs(function: Definition) -> bool:
    return any(last_name(path) in _CUTTING for scope in function.with_inner() for path in scope.usage.calls)
