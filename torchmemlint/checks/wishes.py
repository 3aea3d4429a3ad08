"""The edits that checks ask for. Building them, and judging whether they are safe, is for `edits`."""

from __future__ import annotations

from torchmemlint.edits.wish import Wish
from torchmemlint.flow.state.graph import Link, Node, ancestors
from torchmemlint.flow.state.places import Invocation, Loop, Place
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import Data, is_computed, nodes_in, options_of
from torchmemlint.syntax import ir


def wish(kind: str, *nodes: ir.Node, name: str = "", is_tensor: bool = False) -> Wish | None:
    return Wish(kind, tuple((node.start, node.end) for node in nodes), name, is_tensor) if nodes else None


def tensor_parts(run: Run, expr: ir.Expr | None) -> list[ir.Expr]:
    """The expression, or the items of a tuple or dict written there, that were a tensor each time."""
    if isinstance(expr, ir.Display):
        return [part for item in expr.items for part in tensor_parts(run, item)]
    if isinstance(expr, ir.DictDisplay):
        return [part for key, item in expr.items if key for part in tensor_parts(run, item)]
    values = [option for value in run.events.seen.get(expr, []) for option in options_of(value)] if expr else []
    return [expr] if expr and values and all(map(is_computed, values)) and not isinstance(expr, ir.Starred) else []


def passed_in(call: Invocation, node: Node) -> ir.Expr | None:
    """The argument that a stored value is, apart from scaling and summing."""
    past = list(ancestors([node], since=call.caller.time))
    if any(found.link in (Link.FORWARD, Link.OUTPUT, Link.SAVING) for found in past):
        return None
    inputs = {parent for found in past for parent in found.parents} | {node}
    for source, value in call.arguments:
        if source is not None and any(given in inputs and given.certainty for given in nodes_in([value])):
            return source
    return None


def detach(run: Run, place: Place, source: ir.Expr | None, nodes: list[Node]) -> Wish | None:
    """At the store or, if that is in another file, at the call that leads there. `nodes` stand for the value."""
    seen = run.events.seen
    may_be_needed = any(node.backwards or node.escapes or node.returned for node in nodes)
    of_this_pass = min(nodes, key=lambda node: abs(node.place.time - place.time))
    for call in (*reversed(place.calls), None):
        parts = tensor_parts(run, source) if place.module is run.index.checked else []
        parts = [part for part in parts if any(node.certainty for node in nodes_in(seen[part]))]
        if parts:
            options = [option for part in parts for value in seen[part] for option in options_of(value)]
            is_tensor = all(isinstance(option, Data) and option.is_tensor for option in options)
            return wish("detach_unsure" if may_be_needed else "detach", *parts, is_tensor=is_tensor)
        if call is None or (source := passed_in(call, of_this_pass)) is None:
            break
        place = call.caller
    return None


def no_grad(place: Place, loop: Loop | None) -> Wish | None:
    """Around the loop or, where that also trains, the statement alone."""
    around = loop.start if loop is not None and loop.start is not None and not loop.trains else place
    return (
        wish("no_grad", around.statement)
        if around.module is place.module and isinstance(around.statement, ir.Stmt)
        else None
    )
