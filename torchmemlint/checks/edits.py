"""Builds the edits that fixes are made of."""

from __future__ import annotations

import re

from torchmemlint.flow.places import Loop, Place
from torchmemlint.model.findings import Edit, Fix
from torchmemlint.syntax import ir
from torchmemlint.syntax.module import Module

_DIFFERENTIATES = re.compile(r"backward\(|autograd\.grad\(")


def replace(module: Module, start: int, end: int, text: str) -> Edit:
    return Edit(*module.position(start), *module.position(end), text)


def is_editable(module: Module, node: ir.Node) -> bool:
    """Expressions inside an f-string have no range of their own."""
    return module.masked[node.start : node.start + 1] != '"'


def append_call(module: Module, expr: ir.Expr, call: str) -> list[Edit]:
    suffix = f".{call}"
    if expr.grouped or isinstance(expr, ir.Name | ir.Attribute | ir.Subscript | ir.Call):
        return [replace(module, expr.end, expr.end, suffix)]
    return [replace(module, expr.start, expr.start, "("), replace(module, expr.end, expr.end, ")" + suffix)]


def method_fix(module: Module, exprs: list[ir.Expr], call: str, safe: bool = False) -> Fix | None:
    if not exprs or not all(is_editable(module, expr) for expr in exprs):
        return None
    described = ", ".join(f"`{module.source_of(expr)}`" for expr in exprs[:3])
    return Fix(
        safe, f"Add `.{call}` to {described}", tuple(edit for expr in exprs for edit in append_call(module, expr, call))
    )


def indentation(module: Module, statement: ir.Node) -> str | None:
    """None unless the statement has its lines to itself."""
    start, _ = module.logical_line(statement.start)
    _, end = module.logical_line(statement.end - 1)
    margin = module.text[start : statement.start]
    return margin if not margin.strip() and not module.masked[statement.end : end].strip() else None


def insert_after(module: Module, statement: ir.Node, line: str) -> Edit | None:
    margin = indentation(module, statement)
    _, end = module.logical_line(statement.end - 1)
    return None if margin is None else replace(module, end, end, f"\n{margin}{line}")


def remove_statement(module: Module, statement: ir.Node) -> Edit:
    """Leaves `pass` where the block would be empty, or the line is shared or has a comment."""
    margin = indentation(module, statement)
    start, end = module.logical_line(statement.start)
    opens_block = module.masked[:start].rstrip().endswith(":")
    following = module.logical_line(end + len(module.masked[end:]) - len(module.masked[end:].lstrip()))[0]
    has_next = following > start and margin is not None and module.masked.startswith(margin, following)
    if margin is None or (opens_block and not has_next) or module.text[statement.end : end].strip():
        return replace(module, statement.start, statement.end, "pass")
    return replace(module, start - 1, end, "") if start else replace(module, start, end, "")


def remove_argument(module: Module, call: ir.Call, argument: ir.Argument) -> Edit:
    index = call.arguments.index(argument)
    if index:
        return replace(module, call.arguments[index - 1].end, argument.end, "")
    end = call.arguments[1].start if len(call.arguments) > 1 else call.end - 1
    return replace(module, argument.start, end, "")


def add_argument(module: Module, call: ir.Call, text: str) -> Edit:
    if call.arguments:
        return replace(module, call.arguments[-1].end, call.arguments[-1].end, f", {text}")
    return replace(module, call.end - 1, call.end - 1, text)


def no_grad_name(module: Module) -> str | None:
    for name in module.outline.imports.values():
        if name.module == "torch" and name.member in (None, "no_grad"):
            return name.alias if name.member else f"{name.alias}.no_grad"
    return None


def indent_unit(module: Module) -> str:
    return "\t" if "\n\t" in module.masked else "    "


def under_no_grad(place: Place, loop: Loop | None) -> Fix | None:
    """Wraps the loop or, where it also trains, the statement alone."""
    start = loop.start if loop is not None and not loop.trains else None
    module, statement = (start.module, start.statement) if start else (place.module, place.statement)
    name, margin = no_grad_name(module), indentation(module, statement)
    if name is None or margin is None or module is not place.module or not isinstance(statement, ir.Stmt):
        return None
    if _DIFFERENTIATES.search(module.code, statement.start, statement.end):
        return None  # The same lines train in another mode.
    unit = indent_unit(module)
    edits = [replace(module, statement.start, statement.start, f"with {name}():\n{margin}{unit}")]
    # Line breaks inside strings are masked, so strings keep their content.
    offset = module.masked.find("\n", statement.start, statement.end)
    while offset >= 0:
        if module.text[offset + 1 : offset + 2] != "\n":
            at = offset + 1 + (len(margin) if module.text.startswith(margin, offset + 1) else 0)
            edits.append(replace(module, at, at, unit))
        offset = module.masked.find("\n", offset + 1, statement.end)
    return Fix(False, f"Run it under `{name}()`", tuple(edits))
