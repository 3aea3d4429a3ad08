"""Whether a variable is read again."""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.flow.state.places import Place
from torchmemlint.syntax import ir
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition, steps_of


def is_read_after(place: Place, name: str) -> bool:
    """Later in its scope, on the next iteration of a loop around the place, or by an inner function."""
    module, scope = place.module, place.function
    if is_used_by_an_inner_function(module, scope, name):
        return True
    body = module.body(scope)
    loops = [
        each
        for each in ir.statements_in(body)
        if isinstance(each, ir.For | ir.While) and ir.is_inside(place.statement, each)
    ]
    uses = list(_uses(body, name))
    if any(is_read and node.start >= place.statement.end for node, is_read in uses):
        return True
    # In a loop, the first use tells whether an iteration starts with the last one's value.
    return any(next((is_read for node, is_read in uses if ir.is_inside(node, loop)), False) for loop in loops)


def is_used_by_an_inner_function(module: Module, scope: Definition | None, name: str) -> bool:
    inner = module.outline.definitions if scope is None else list(scope.with_inner())[1:]
    for definition in inner:
        is_own = name in definition.parameters or (
            name in definition.usage.writes and name not in definition.usage.declared
        )
        if not is_own and any(steps_of(path)[0] == name for path in definition.usage.paths()):
            return True
    return False


def _uses(body: list[ir.Stmt], name: str) -> Iterator[tuple[ir.Node, bool]]:
    """Each mention, in the order of the file, and whether it reads the value."""
    bound: set[ir.Node] = set()
    for node in ir.walk(body):
        targets = (
            node.targets
            if isinstance(node, ir.Assign | ir.Delete)
            else [node.target]
            if isinstance(node, ir.For | ir.Clause)
            else []
        )
        names = [each for target in targets for each in getattr(target, "items", [target]) if isinstance(each, ir.Name)]
        # `x = f(x)` reads before it binds.
        if not (isinstance(node, ir.Assign) and ir.contains(node.value, ir.Name(0, 0, name))):
            bound.update(names)
        if isinstance(node, ir.Name) and node.id == name:
            yield node, node not in bound
