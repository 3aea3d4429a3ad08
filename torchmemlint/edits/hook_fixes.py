"""The edits that take a hook away."""

from __future__ import annotations

import ast
from itertools import count

from torchmemlint.edits.file import called_name, last_name, own_nodes
from torchmemlint.edits.judge import Judge, Offer, differentiates
from torchmemlint.edits.reading import operations
from torchmemlint.edits.reading.memory import NONE, NOTHING, Kind, Part, Use, Value
from torchmemlint.model.findings import Edit


def _hook_effects(judge: Judge, call: ast.Call) -> list[Use]:
    """What a hook does that the program could miss."""
    given = [*call.args, *(keyword.value for keyword in call.keywords)][:1]
    hooks = [value for expr in given for value in judge.values(expr)]
    if not hooks or any(value.kind is not Kind.FUNCTION or value.site is None for value in hooks):
        return [judge.use(call, "the code of the hook in {} is out of sight")]
    against: list[Use] = []
    for hook in {value.site for value in hooks if value.site}:
        if judge.reader.cells.get((hook, "result", False), NOTHING) - NONE:
            against.append(judge.use(hook, "the hook returns a value, which replaces the layer's"))
        points = judge.timeline.within(hook)
        inside = {node for point in points for node in own_nodes(point.node)}
        for point in points:
            against += filter(None, [_effect(judge, point.node, inside)])
    return against


def _effect(judge: Judge, statement: ast.AST, inside: set[ast.AST]) -> Use | None:
    if isinstance(statement, ast.Global | ast.Nonlocal | ast.Raise | ast.Assert | ast.AugAssign | ast.Delete):
        return judge.use(statement, "the hook may do more than store the tensor: {}")
    stores: list[ast.expr] = []
    for node in own_nodes(statement):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            others = (other for names in judge.reader.whole for other in names.file.nodes if other not in inside)
            loads = (other for other in others if isinstance(other, ast.Attribute) and isinstance(other.ctx, ast.Load))
            if reader := next((other for other in loads if other.attr == node.attr), None):
                return judge.use(reader, "{} uses what the hook stores")
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            stores.append(node.value)
        elif (
            isinstance(node, ast.Call)
            and isinstance(node.func, ast.Attribute)
            and node.func.attr in operations.STORING_METHODS
        ):
            stores.append(node.func.value)
        elif isinstance(node, ast.Call) and not _is_pure(judge, node):
            return judge.use(node, "the hook may do more than store the tensor: {}")
    return next(filter(None, (_reader_of(judge, store, inside) for store in stores)), None)


def _is_pure(judge: Judge, call: ast.Call) -> bool:
    listed = operations.PLAIN | operations.CUTS | operations.CUTTING_VIEWS | operations.COMPUTES | operations.VIEWS
    listed |= operations.CONVERSIONS | operations.EXTREMES | {"numpy", "len", "isinstance", "str", "id", "type"}
    callees = judge.reader.called.get(call, NOTHING)
    is_own = bool(callees) and all(callee.kind is Kind.FUNCTION for callee in callees)
    return is_own or called_name(call) in listed - {"rand_like", "randn_like"}


def _reader_of(judge: Judge, store: ast.expr, inside: set[ast.AST]) -> Use | None:
    """A use, outside the hook, of the container or of something that holds it."""
    reader = judge.reader
    if any(value.kind is not Kind.BOX for value in judge.values(store) - NONE):
        return judge.use(store, "others may read {}, in which the hook stores")
    holders: list[Value] = list(judge.values(store) - NONE)
    for holder in holders:
        holders += [found for found in reader.cells.get((holder, Part.HOLDERS), ()) if found not in holders]
    for node, values in reader.seen.items():
        if node in inside or not isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
            continue
        parent = reader.names_of(node).file.parents[node]
        held = values.intersection(holders)
        if any(value.kind is Kind.BOX for value in held) and last_name(parent) != "clear":
            return judge.use(node, "{} uses what the hook stores")
        if held and (not isinstance(parent, ast.Attribute) or parent.attr == "__dict__"):
            return judge.use(node, "{} passes on the object in which the hook stores")
    escaped = next((holder for holder in holders if reader.cells.get((holder, Part.ESCAPED))), None)
    return reader.escapes[escaped] if escaped else None


def unregister_hook(judge: Judge, statement: ast.stmt) -> Offer | None:
    if not isinstance(statement, ast.Expr) or not isinstance(statement.value, ast.Call):
        return None
    against = _hook_effects(judge, statement.value)
    return judge.offer("Do not register the hook", [judge.file.remove(statement)], "nothing needs the hook", against)


def remove_hook_after_step(judge: Judge, statement: ast.stmt) -> Offer | None:
    """Removes, at the end of a loop's body, a hook that the body registers."""
    file = judge.file
    loop, call = file.parents[statement], statement.value if isinstance(statement, ast.Expr) else None
    name = called_name(call) if call else None
    if not isinstance(call, ast.Call) or not name or not (name.startswith("register_") and name.endswith("hook")):
        return None
    if not isinstance(loop, ast.For | ast.While) or statement not in loop.body:
        return None
    handle = next(found for n in count() if (found := f"hook_handle{n or ''}") not in file.identifiers)
    removal = file.insert_after(loop.body[-1], f"{handle}.remove()")
    if removal is None or any(isinstance(node, ast.Continue | ast.Break) for node in ast.walk(loop)):
        return None
    edits: list[Edit] = [*file.wrap(statement, f"{handle} = ", ""), removal]
    against = _hook_effects(judge, call)
    # One that acts is missed only by a pass that comes after the loop; a run compares those inside it.
    later = (point.find(lambda node: _runs_model(judge, node)) for point in judge.timeline.after(loop, lambda _: False))
    missed = [
        judge.use(node, "{} would run without the hook") for node in later if node and loop not in file.ancestors(node)
    ]
    assumption = "one hook does what many did"
    return judge.offer("Remove the hook at the end of the step", edits, assumption, missed if against else [], against)


def _runs_model(judge: Judge, node: ast.AST) -> bool:
    if not isinstance(node, ast.Call):
        return False
    callees = judge.reader.called.get(node, NOTHING)
    return differentiates(node) or any(callee.kind in (Kind.LAYER, Kind.INSTANCE, Kind.UNKNOWN) for callee in callees)
