"""Where to put `.detach()`, and whether it provably changes nothing."""

from __future__ import annotations

import re

from torchmemlint.checks import edits
from torchmemlint.flow.graph import Link, Node, ancestors
from torchmemlint.flow.places import Invocation, Place
from torchmemlint.flow.run import Run
from torchmemlint.flow.values import Data, Frame, Holder, nodes_in, options_of
from torchmemlint.model.findings import Fix
from torchmemlint.syntax import ir
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition

_REFLECTION = re.compile(r"(?<![\w.])(?:locals|globals|vars|eval|exec)\(|__dict__")
_DIFFERENTIATES = re.compile(r"(?<!def )\b(?:backward|grad)\b(?=\()|\.backward\b")
_RETURNS_VALUE = re.compile(r"\b(?:return|yield)[ \t]*[^\s]")


def tensor_parts(run: Run, expr: ir.Expr | None) -> list[ir.Expr]:
    """The expression, or the items of a tuple or dict written there, that were a tensor each time."""
    if isinstance(expr, ir.Display):
        return [part for item in expr.items for part in tensor_parts(run, item)]
    if isinstance(expr, ir.DictDisplay):
        return [part for key, item in expr.items if key for part in tensor_parts(run, item)]
    values = [option for value in run.seen.get(expr, []) for option in options_of(value)] if expr else []
    is_tensor = all(isinstance(value, Data) and (value.is_tensor or value.forward) for value in values)
    return [expr] if expr and values and is_tensor and not isinstance(expr, ir.Starred) else []


def _graph_parts(run: Run, expr: ir.Expr | None) -> list[ir.Expr]:
    return [part for part in tensor_parts(run, expr) if any(node.certainty for node in nodes_in(run.seen[part]))]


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


def detach_fix(
    run: Run, place: Place, source: ir.Expr | None, nodes: list[Node], holder: Holder, target: ir.Expr | None
) -> Fix | None:
    """`nodes` stand for the stored value on every pass."""
    module = run.project.checked
    unreachable = (
        not run.is_exhausted
        and not any(node.backwards or node.exposed or node.returned for node in nodes)
        and _every_backward_is_explained(run, place)
        and _all_uses_are_seen(run, place, holder, target)
    )
    frame = place
    for call in (*reversed(place.calls), None):
        parts = _graph_parts(run, source) if frame.module is module else []
        if parts:
            is_tensor = all(
                isinstance(option, Data) and option.is_tensor and not option.may_be_other
                for part in parts
                for value in run.seen[part]
                for option in options_of(value)
            )
            return edits.method_fix(module, parts, "detach()", unreachable and is_tensor)
        source = passed_in(call, nodes[-1]) if call else None
        if call is None or source is None:
            return None
        unreachable = unreachable and _only_keeps(run, call, frame.module)
        frame = call.caller
    return None


def _every_backward_is_explained(run: Run, place: Place) -> bool:
    """Whether no backward pass could reach the value by a way that the analysis lost track of."""
    module, scope = place.module, _outermost(place.function) if place.function and run.root else None
    start, end = (scope.start, scope.end) if scope else (0, len(module.code))
    if _REFLECTION.search(module.code, start, end):
        return False
    seen = {
        module.logical_line(event.place.node.start) for event in run.events.backwards if event.place.module is module
    }
    for call in _DIFFERENTIATES.finditer(module.code, start, end):
        # A function that never ran could reach the value only by naming it, which is checked apart.
        around = module.definition_at(call.start())
        if (around is None or around in run.visited) and module.logical_line(call.start()) not in seen:
            return False
    later = [backward for backward in run.events.backwards if backward.place.time > place.time]
    return all(any(root.from_call for root in backward.roots) for backward in later)


def _only_keeps(run: Run, call: Invocation, module: Module) -> bool:
    """Whether a function does nothing with its arguments that a backward pass could depend on."""
    if call.callee is None or _RETURNS_VALUE.search(module.code, call.callee.body, call.callee.end):
        return False
    during = range(call.caller.time, call.ended)
    made = [node for node in run.nodes if node.place.time in during]
    return not any(node.backwards or node.exposed or node.returned for node in made) and not any(
        backward.place.time in during for backward in run.events.backwards
    )


def _all_uses_are_seen(run: Run, place: Place, holder: Holder, target: ir.Expr | None) -> bool:
    """Whether every statement that could read the stored value back was run."""
    if any(found.is_foreign or found.escaped or found.is_module for found in holder.lineage()):
        return False
    module = run.project.checked
    if place.module is not module or run.root_module is not module:
        return False
    functions = [call.callee for call in place.calls if call.callee is not None]
    # Another caller might pass a number, or backpropagate what it gets back.
    if not all(is_private(run, module, function.name, None) for function in functions):
        return False
    while isinstance(target, ir.Subscript | ir.Call):
        target = (
            target.value
            if isinstance(target, ir.Subscript)
            else target.func.value
            if isinstance(target.func, ir.Attribute)
            else None
        )
    if isinstance(target, ir.Attribute):
        return run.root is None and is_private(run, module, target.name, None)
    if not isinstance(target, ir.Name):
        return False
    if place.function is not None and (
        (isinstance(holder, Frame) and holder.function) or _is_local(module, place.function, target.id)
    ):
        return is_private(run, module, target.id, _outermost(place.function))
    return run.root is None and is_private(run, module, target.id, None)


def _outermost(function: Definition) -> Definition:
    while function.parent is not None and not function.parent.is_class:
        function = function.parent
    return function


def _is_local(module: Module, function: Definition, name: str) -> bool:
    code = module.code_of(_outermost(function))
    return not re.search(rf"\bglobal\b.*\b{name}\b", code) and bool(
        re.search(rf"(?m)^\s*[\w, ]*\b{name}\b[\w, ]*(?::[^=\n]+)?=", code)
    )


def is_private(run: Run, module: Module, name: str, scope: Definition | None) -> bool:
    """Whether the run went through every statement that mentions a name, and no importer of the module does."""
    executed = {module.logical_line(statement.start) for statement, home in run.executed.items() if home is module}
    start, end = (scope.start, scope.end) if scope else (0, len(module.code))
    for mention in re.compile(rf"\b{re.escape(name)}\b").finditer(module.code, start, end):
        line = module.logical_line(mention.start())
        is_declaration = (around := module.definition_at(mention.start())) and (
            around.is_class or mention.start() < around.body
        )
        if line not in executed and not is_declaration:
            return False
    if scope is not None:
        return True
    stem = module.path.parent.name if module.path.stem == "__init__" else module.path.stem
    importers = (
        set(run.project.files_mentioning(name)) & set(run.project.files_mentioning(stem))
        if stem.isidentifier()
        else set()
    )
    imports_it = re.compile(rf"(?m)^\s*(?:from|import)\b.*\b{stem}\b")
    return not any(
        (other := run.project.load(path)) and imports_it.search(other.code) for path in sorted(importers)[:50]
    )
