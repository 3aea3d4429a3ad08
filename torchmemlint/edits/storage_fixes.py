"""The edits that copy, move or drop a tensor, or take away a call."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import replace

from torchmemlint.edits.file import FUNCTIONS, called_name, is_switched_on, keyword_of, last_name, own_nodes
from torchmemlint.edits.graph_fixes import calling, detach, fitted
from torchmemlint.edits.judge import Judge, Offer, Verdict, differentiates
from torchmemlint.edits.reading import operations
from torchmemlint.edits.reading.memory import NOTHING, PARAMETER, How, Kind, Use
from torchmemlint.model.findings import Edit

_KEEPERS = (ast.Assign, ast.Return, ast.List, ast.Tuple, ast.Dict, ast.ListComp, ast.DictComp, ast.GeneratorExp)
_CHANGES_LAYOUT = operations.VIEWS | operations.CONVERSIONS | {"type", "pin_memory", "cat", "stack", "repeat", "long"}


def _copying(judge: Judge, exprs: Sequence[ast.expr], call: str, uses: list[Use], assumption: str) -> Offer:
    """A copy no longer shares writes with the original, in either direction."""
    edit = calling(judge, exprs, call)
    against = [use for use in uses if use.how in (How.WRITES, How.COMPARES_IDENTITY)]
    for expr in exprs:
        against += judge.later_writes(judge.storages(expr), judge.file.statement_around(expr))
    unseen = [use for use in uses if use.how in (How.ESCAPES, How.UNREAD)]
    return fitted(judge, judge.offer(edit.action, edit.edits, assumption, against, unseen), exprs, True)


def _graph_attributes(uses: list[Use]) -> list[Use]:
    """A backward pass goes through a copy, but `.grad` and hooks are the original's."""
    return [use._replace(how=How.WRITES) for use in uses if use.how is How.NEEDS_GRAPH and not differentiates(use.node)]


def clone(judge: Judge, exprs: Sequence[ast.expr]) -> Offer:
    uses = judge.reader.follow(exprs)
    assumption = "nothing changes the slice or its base in place"
    return _copying(judge, exprs, "clone()", uses + _graph_attributes(uses), assumption)


def to_cpu(judge: Judge, exprs: Sequence[ast.expr], detaches: bool = False) -> Offer:
    call = "detach().cpu()" if detaches else "cpu()"
    uses = judge.reader.follow(exprs, device=True)
    offer = _copying(judge, exprs, call, uses + _graph_attributes(uses), "later code can work with it on the CPU")
    mixed = [use for use in uses if use.how is How.MIXES]
    if mixed and offer.verdict < Verdict.SUSPECT:
        return judge.offer(offer.action, offer.edits, "", mixed)
    cut = detach(judge, exprs) if detaches else offer
    return replace(cut, action=offer.action, edits=offer.edits) if cut.verdict > offer.verdict else offer


def copy_in_place(judge: Judge, assignment: ast.Assign) -> Offer | None:
    """`p.data = f(p.data)`, where the arithmetic keeps the tensor's shape, type and device."""
    file, target, value = judge.file, assignment.targets[0], assignment.value
    name, margin = file.no_grad_name(), file.margin(assignment)
    if name is None or margin is None or assignment.targets[1:] or not isinstance(target, ast.Attribute):
        return None
    nodes, tensor = list(ast.walk(value)), ast.dump(target.value)
    inner = set(ast.walk(target.value))
    subscripts = {ast.dump(node) for node in inner}
    changes_layout = any(
        called_name(node) in _CHANGES_LAYOUT
        or last_name(node) in operations.VIEW_ATTRIBUTES
        or (isinstance(node, ast.Subscript) and ast.dump(node) not in subscripts and not _is_setting(node))
        or (called_name(node) in ("sum", "mean", "matmul", "mm") and judge.values(node) == judge.values(value))
        for node in nodes
    )
    if changes_layout or isinstance(getattr(value, "op", None), ast.MatMult) or tensor not in map(ast.dump, nodes):
        return None
    text = f"with {name}():\n{margin}{file.indent_unit()}{file.source(target.value)}.copy_({file.source(value)})"
    against = [_old_storage_kept(judge, assignment, target.value), _graph_outlives(judge, assignment)]
    assumption = "the shape and type stay, and nothing else refers to the old values"
    return judge.offer("Use `copy_` under `no_grad`", [file.replace(assignment, text)], assumption, against)


def _is_setting(node: ast.Subscript) -> bool:
    """As `group["lr"]` is, unlike a slice."""
    return isinstance(node.slice, ast.Constant) and isinstance(node.slice.value, str)


def _related(judge: Judge, statement: ast.stmt) -> list[ast.AST]:
    """The file's nodes, without those of other functions that only unseen code calls."""
    file = judge.file
    apart = [
        top
        for top in file.tree.body
        if isinstance(top, FUNCTIONS)
        and not judge.names.reads.get((file.tree, top.name))
        and not any(point.node is statement for point in judge.timeline.within(top))
    ]
    return [node for top in file.tree.body if top not in apart for node in ast.walk(top)]


def _old_storage_kept(judge: Judge, assignment: ast.Assign, tensor: ast.expr) -> Use | None:
    """A view, a `.data` or a `state_dict()` that something holds would see the new values."""
    storages = judge.storages(tensor)
    is_unknown = any(value.kind is not Kind.TENSOR for value in judge.values(tensor))
    for node in _related(judge, assignment):
        parent = judge.file.parents[node] if node in judge.reader.seen else assignment
        is_kept = isinstance(parent, _KEEPERS) or called_name(parent) in (*operations.STORING_METHODS, "Parameter")
        is_kept |= any(callee.kind in (Kind.FUNCTION, Kind.CLASS) for callee in judge.reader.called.get(parent, ()))
        if not is_kept or parent is assignment or _is_only_saved(judge, node):
            continue
        views = {value for value in judge.values(node) if value.site is node and value.label == "view"}
        bases = judge.reader.storages(views) - views
        if bases & storages or (is_unknown and (PARAMETER in bases or last_name(node) == "data")):
            return judge.use(node, "{} may share the old values")
    return None


def _is_only_saved(judge: Judge, node: ast.AST) -> bool:
    return any(called_name(outer) == "save" for outer in judge.file.ancestors(node))


def _graph_outlives(judge: Judge, assignment: ast.Assign) -> Use | None:
    """Autograd notices a `copy_` into a tensor that a graph has saved, and raises at that graph's backward pass."""
    for node in _related(judge, assignment):
        if isinstance(node, ast.Call) and (
            is_switched_on(node, "retain_graph") or is_switched_on(node, "create_graph")
        ):
            return judge.use(node, "the graph of {} outlives the step")

    def runs_model(statement: ast.AST) -> bool:
        made = (value for node in own_nodes(statement) for value in judge.values(node) if value.site is node)
        return any(PARAMETER in judge.reader.made_from.get(value, NOTHING) for value in made)

    makes_graph = judge.timeline.or_in_a_callee(lambda node: runs_model(node) and not _updates(node))
    for point in judge.timeline.after(assignment, makes_graph):
        if (backward := point.find(differentiates)) and not makes_graph(point.node):
            return point.use("{} goes through a graph that was made before it", backward)
    return None


def _updates(statement: ast.AST) -> bool:
    return any(last_name(node) == "data" for node in own_nodes(statement))


def load_to_host(judge: Judge, call: ast.Call) -> Offer:
    file, keyword = judge.file, keyword_of(call, "map_location", "device")
    given = keyword.value if keyword else next(iter(call.args[1:2]), None)
    edit = file.replace(given, '"cpu"') if given else file.add_argument(call, 'map_location="cpu"')
    against = []
    for use in () if _only_restores(judge, call) else judge.reader.follow([call], device=True):
        is_adopted = isinstance(use.node, ast.Call) and is_switched_on(use.node, "assign")
        if (
            is_adopted
            or use.how in (How.MIXES, How.UNREAD)
            or called_name(use.node) in ("Parameter", "register_buffer")
        ):
            against.append(use._replace(what="{} needs its tensors on the device"))
    return judge.offer("Load it into host memory", [edit], "only `load_state_dict` uses its tensors", against)


def _only_restores(judge: Judge, expr: ast.AST) -> bool:
    """The usual case, which needs no reading: it goes to `load_state_dict`, at most by way of a variable."""
    parent = judge.file.parents[expr]
    if isinstance(parent, ast.Assign) and isinstance(expr, ast.Call) and isinstance(parent.targets[-1], ast.Name):
        reads = judge.names.reads_after(parent, parent.targets[-1].id)
        return not parent.targets[1:] and all(_only_restores(judge, read) for read in reads)
    if isinstance(parent, ast.Subscript) and parent.value is expr:
        return _only_restores(judge, parent)
    if isinstance(parent, ast.Call):
        return called_name(parent) == "load_state_dict" and not is_switched_on(parent, "assign")
    return isinstance(parent, ast.Delete)


def delete_after_last_use(judge: Judge, assignment: ast.Assign, before: ast.AST | None) -> Offer | None:
    """In the assignment's own block. It is of no use unless that is ahead of the code `before`."""
    file, target = judge.file, assignment.targets[0]
    if not isinstance(target, ast.Name) or assignment.targets[1:]:
        return None
    block = file.block_of(assignment)
    mentions = (other for other in block if any(getattr(node, "id", None) == target.id for node in ast.walk(other)))
    last = [other for other in mentions if other is assignment or not isinstance(other, (*FUNCTIONS, ast.ClassDef))][-1]
    edit = file.insert_after(last, f"del {target.id}")
    is_too_late = before in file.parents and assignment.lineno < getattr(before, "lineno", 0) <= file.end(last)[0]
    if edit is None or is_too_late or any(isinstance(node, ast.Delete | ast.Return) for node in ast.walk(last)):
        return None
    action = f"Add `del {target.id}` after its last use"
    return judge.offer(action, [edit], _unread(target.id), [judge.later_reader(target.id, last)])


def _unread(name: str) -> str:
    return f"nothing that is out of sight, such as a debugger or a later cell, reads `{name}`"


def _deleting(
    judge: Judge, action: str, edits: list[Edit], name: str, at: ast.stmt, reader: Use | None
) -> Offer | None:
    """`del name` at a statement, which needs the name to be bound each time that it gets there."""
    if not judge.names.is_bound_at(at, name):
        return None
    again = (
        judge.use(at, f"the next iteration would find no `{name}` to delete")
        if judge.names.comes_round(at, name)
        else None
    )
    return judge.offer(action, edits, _unread(name), [reader, again])


def delete_too(judge: Judge, statement: ast.Delete, name: str) -> Offer | None:
    edits = judge.file.wrap(statement, "", f", {name}")
    return _deleting(judge, f"Delete `{name}` too", edits, name, statement, judge.later_reader(name, statement))


def delete_before(judge: Judge, statement: ast.stmt, name: str) -> Offer | None:
    file, margin = judge.file, judge.file.margin(statement)
    if margin is None or file.source(statement).startswith("elif"):
        return None
    edits = file.wrap(statement, f"del {name}\n{margin}", "")
    reader = judge.later_reader(name, statement, including=True)
    return _deleting(judge, f"Add `del {name}` before this line", edits, name, statement, reader)


def remove_call(judge: Judge, statement: ast.stmt) -> Offer:
    """`empty_cache()` or `gc.collect()`."""
    offer = Offer(
        "Remove the call",
        (judge.file.remove(statement),),
        Verdict.UNOPPOSED,
        "it is not what holds off an out-of-memory failure",
    )
    if "collect" in map(called_name, ast.walk(statement)) and {"__del__", "weakref"} & judge.file.identifiers:
        reason = "the file has finalizers or weak references, which show when a collection runs"
        return replace(offer, verdict=Verdict.SUSPECT, reason=reason)
    return offer
