"""The edits that keep less of an autograd graph."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import replace

from torchmemlint.edits.file import LOOPS, Function, called_name, is_switched_on, keyword_of, last_name, own_nodes
from torchmemlint.edits.judge import Judge, Offer, Verdict, differentiates, is_backward
from torchmemlint.edits.reading import operations
from torchmemlint.edits.reading.memory import NOTHING, PARAMETER, TENSORS, How, Kind, Part, Use, Value

_DETACH_CHANGES = (How.NEEDS_GRAPH, How.WRITES, How.COMPARES_IDENTITY, How.MIXES)
_NOT_TENSORS = frozenset(Kind) - {*TENSORS, Kind.UNKNOWN, Kind.IMPORTED}


def is_never_a_tensor(judge: Judge, expr: ast.expr) -> bool:
    values = judge.values(expr)
    return judge.reader.is_complete and bool(values) and all(value.kind in _NOT_TENSORS for value in values)


def fitted(judge: Judge, offer: Offer, exprs: Sequence[ast.expr], are_tensors: bool = False) -> Offer:
    """Weighs an edit that calls a tensor's method on the expressions.

    `are_tensors` is the caller's own finding. It settles only what a tensor's operation gave on something unknown.
    """
    for expr in exprs if offer.verdict < Verdict.SUSPECT else ():
        kinds, code = {value.kind for value in judge.values(expr)}, judge.file.quoted(expr)
        if kinds & _NOT_TENSORS:
            if is_never_a_tensor(judge, expr):
                return replace(offer, verdict=Verdict.WRONG, reason=f"{code} is not a tensor", uses=())
            return replace(offer, verdict=Verdict.SUSPECT, reason=f"{code} is not always a tensor", uses=())
        if not kinds or kinds - {Kind.TENSOR, Kind.LIKELY if are_tensors else Kind.TENSOR}:
            assumption = f"{code} is always a tensor"
            reason = assumption if offer.verdict is Verdict.SAFE else f"{assumption} and that {offer.reason}"
            offer = replace(offer, verdict=max(offer.verdict, Verdict.UNOPPOSED), reason=reason)
    return offer


def calling(judge: Judge, exprs: Sequence[ast.expr], call: str) -> Offer:
    """The edit alone, before it is judged."""
    file = judge.file
    edits = tuple(edit for expr in exprs for edit in file.append_call(expr, call))
    return Offer(f"Add `.{call}` to {', '.join(map(file.quoted, exprs[:3]))}", edits, Verdict.UNOPPOSED)


def _detaching(judge: Judge, edit: Offer, exprs: Sequence[ast.expr]) -> Offer:
    offer = judge.cut(edit.action, edit.edits, exprs, _DETACH_CHANGES)
    # A detached tensor sees the original's later values, but not a later shape or storage.
    originals = {value for expr in exprs for value in judge.storages(expr)}
    reshaped = [
        judge.use(node, "{} changes the original")
        for value, node in judge.reader.reshaped.items()
        if value in originals
    ]
    reshaped += [judge.use(e, "{} may be a parameter itself") for e in exprs if PARAMETER in judge.values(e)]
    if reshaped and offer.verdict < Verdict.SUSPECT:
        return judge.offer(edit.action, edit.edits, "", reshaped, verdict_against=Verdict.SUSPECT)
    return replace(offer, verdict=Verdict.SAFE, reason="") if offer.verdict is Verdict.UNOPPOSED else offer


def detach(judge: Judge, exprs: Sequence[ast.expr], are_tensors: bool = False) -> Offer:
    return fitted(judge, _detaching(judge, calling(judge, exprs, "detach()"), exprs), exprs, are_tensors)


def detach_if_tensor(judge: Judge, name: ast.Name) -> Offer | None:
    """For a variable that holds a tensor one time and a number the next."""
    torch = judge.file.torch_name()
    if torch is None or not isinstance(judge.file.parents[name], ast.stmt | ast.Call | ast.Tuple | ast.List | ast.Dict):
        return None
    edits = judge.file.wrap(name, "", f".detach() if {torch}.is_tensor({name.id}) else {name.id}")
    offer = _detaching(judge, Offer(f"Detach `{name.id}` when it is a tensor", tuple(edits), Verdict.SAFE), [name])
    if any(value.kind in (Kind.BOX, Kind.INSTANCE) for value in judge.values(name)):
        return None
    if offer.verdict is Verdict.SAFE:
        return replace(offer, verdict=Verdict.UNOPPOSED, reason="it is otherwise a plain number")
    return offer


def under_no_grad(judge: Judge, statement: ast.stmt) -> Offer | None:
    file = judge.file
    name = file.no_grad_name()
    edits = file.put_under(statement, f"{name}()") if name else None
    # A generator or a coroutine would leave grad off for whatever runs while it waits.
    if edits is None or any(isinstance(node, ast.Yield | ast.YieldFrom | ast.Await) for node in ast.walk(statement)):
        return None
    if isinstance(statement, ast.If) and file.source(statement).startswith("elif"):
        return None
    action, points = f"Run it under `{name}()`", judge.timeline.within(statement)
    passes = [
        point.use("{} needs a graph", node, How.NEEDS_GRAPH)
        for point in points
        if (node := point.find(_minds_grad_mode))
    ]
    if passes:
        return judge.offer(action, edits, "", passes)
    own = set(ast.walk(statement))
    results = [node for node in own if isinstance(node, ast.Call | ast.BinOp | ast.UnaryOp | ast.Subscript)]
    # What a callee returns is among those results; what it stores is not.
    stored = [value for point in points if point.node not in own for value in _stored_by(point.node)]
    exprs = [expr for expr in (*results, *stored) if judge.bears_graph(judge.values(expr) - {PARAMETER})]
    exprs += [
        value
        for hook in _forward_hooks(judge)
        for point in judge.timeline.within(hook)
        for value in _stored_by(point.node)
    ]
    offer = judge.cut(action, edits, sorted(exprs, key=lambda expr: (expr.lineno, expr.col_offset)), [How.NEEDS_GRAPH])
    fused = _fused_layers(judge)
    if fused and offer.verdict < Verdict.SUSPECT:
        return judge.offer(action, edits, "", fused, verdict_against=Verdict.SUSPECT)
    assumption = "the model computes the same with grad off"
    return replace(offer, reason=assumption) if offer.verdict is Verdict.UNOPPOSED else offer


def _minds_grad_mode(node: ast.AST) -> bool:
    return differentiates(node) or called_name(node) in ("is_grad_enabled", "register_hook", "retain_grad")


def _forward_hooks(judge: Judge) -> list[ast.AST]:
    calls = (call for name in operations.FORWARD_HOOKS for call in judge.file.calls_of(name) if call.args)
    return [
        hook.site for call in calls for hook in judge.values(call.args[0]) if hook.kind is Kind.FUNCTION and hook.site
    ]


def _fused_layers(judge: Judge) -> list[Use]:
    """Attention with `batch_first=True` takes a fused path without grad, whose results differ in the last bits."""
    calls = (call for name in ("TransformerEncoderLayer", "MultiheadAttention") for call in judge.file.calls_of(name))
    return [
        judge.use(call, "{} runs other kernels with grad off") for call in calls if is_switched_on(call, "batch_first")
    ]


def _stored_by(statement: ast.AST) -> list[ast.expr]:
    if isinstance(statement, ast.Assign) and not all(isinstance(target, ast.Name) for target in statement.targets):
        return [] if isinstance(statement.targets[0], ast.Tuple) else [statement.value]
    if isinstance(statement, ast.AugAssign) and not isinstance(statement.target, ast.Name):
        return [statement.value]
    calls = (node for node in own_nodes(statement) if isinstance(node, ast.Call))
    return [given for call in calls if called_name(call) in operations.STORING_METHODS for given in call.args]


def cut_state(judge: Judge, state: ast.expr, is_pair: bool | None) -> Offer | None:
    """Detaches recurrent state at the end of the loop's body or, outside a loop, where it is assigned.

    `is_pair` is the caller's finding, for a model whose code is out of sight.
    """
    file = judge.file
    assignment = file.statement_around(state)
    if not isinstance(state, ast.Name | ast.Attribute) or not isinstance(assignment, ast.Assign):
        return None
    last = file.block_of(assignment)[-1] if isinstance(file.parents[assignment], LOOPS) else assignment
    rest = (
        file.block_of(assignment)[file.block_of(assignment).index(assignment) + 1 :] if last is not assignment else []
    )
    if any(
        isinstance(getattr(node, "ctx", None), ast.Store) and last_name(node) == last_name(state)
        for line in rest
        for node in ast.walk(line)
    ):
        return None
    values = _assigned(judge, state, assignment)
    shapes = {value.kind is Kind.BOX for value in values if value.kind is Kind.BOX or value.kind in TENSORS}
    is_known = len(shapes) == 1 and all(value.kind is Kind.BOX or value.kind is Kind.TENSOR for value in values)
    is_pair = shapes.pop() if len(shapes) == 1 else is_pair
    parts = (part for value in values for part in judge.reader.cells.get((value, Part.EVERYTHING), NOTHING))
    if is_pair is None or (is_pair and any(part.kind in _NOT_TENSORS for part in parts)):
        return None
    code = file.source(state)
    line = f"{code} = tuple(part.detach() for part in {code})" if is_pair else f"{code} = {code}.detach()"
    edit = file.insert_after(last, line)
    if edit is None:
        return None
    if isinstance(state, ast.Name):
        reads: list[ast.expr] = [*judge.names.reads_after(last, state.id)]
    else:
        reads = [node for node in file.named(state.attr) if isinstance(node, ast.Attribute)]
    offer = judge.cut(f"Add `{line}`", [edit], [read for read in reads if read in judge.reader.seen], [How.NEEDS_GRAPH])
    shape = f"`{code}` is {'a tuple of tensors' if is_pair else 'one tensor'} and that "
    return offer if is_known or offer.verdict >= Verdict.SUSPECT else replace(offer, reason=shape + offer.reason)


def _assigned(judge: Judge, target: ast.expr, assignment: ast.Assign) -> frozenset[Value]:
    if isinstance(target, ast.Name):
        return judge.reader.cells.get((target, False), NOTHING)
    values, parent = judge.values(assignment.value), judge.file.parents[target]
    if not isinstance(parent, ast.Tuple):
        return values
    key = "[]", parent.elts.index(target)
    return NOTHING.union(*(judge.reader.cells.get((value, key), {value}) for value in values))


def drop_retain_graph(judge: Judge, call: ast.Call) -> Offer | None:
    keyword = keyword_of(call, "retain_graph")
    if keyword is None:
        return None
    statement = judge.file.statement_around(call)
    later = [node for point in judge.timeline.after(statement, lambda _: False) if (node := point.find(differentiates))]
    shared = set().union(*(judge.graph_of(other) for other in later)) & judge.graph_of(call)
    against = next(filter(None, (_second_pass(judge, statement, value) for value in shared if value.site)), None)
    against = against or _carried_to_a_second_pass(judge, statement, judge.graph_of(call))
    edit = judge.file.remove_argument(call, keyword)
    return judge.offer(
        "Remove `retain_graph=True`", [edit], "no later backward pass goes through this graph", [against]
    )


def _carried_to_a_second_pass(judge: Judge, statement: ast.stmt, graph: set[Value]) -> Use | None:
    """A variable, list or attribute that takes the graph on to the next iteration, as `h = cell(x, h)` does."""
    loops = judge.file.loops_around(statement)
    step = loops[-1] if loops else judge.file.function_around(statement)
    for point in judge.timeline.within(step) if step else ():
        if isinstance(point.node, ast.Assign) and isinstance(point.node.targets[0], ast.Attribute):
            attribute, value = point.node.targets[0].attr, point.node.value
            is_from_itself = any(last_name(node) == attribute for node in ast.walk(value))
            if is_from_itself and judge.bears_graph(judge.values(value) & graph):
                return point.use("{} carries the graph on to the next backward pass", how=How.NEEDS_GRAPH)
    names = [node for loop in loops[-1:] for node in ast.walk(loop) if isinstance(node, ast.Name)]
    held = {node.id for node in names if judge.bears_graph(judge.reader.cells.get((node, False), NOTHING) & graph)}
    for node in names:
        items = (
            item
            for box in judge.values(node)
            if box.kind is Kind.BOX
            for item in judge.reader.cells.get((box, Part.EVERYTHING), ())
        )
        held |= {node.id} if judge.bears_graph(graph.intersection(items) - {PARAMETER}) else set()
    reads = [read for name in sorted(held) for read in judge.names.reads_after(statement, name)]
    uses = judge.reader.follow(reads)
    return next((use for use in uses if use.how is How.NEEDS_GRAPH and differentiates(use.node)), None)


def _second_pass(judge: Judge, statement: ast.stmt, value: Value) -> Use | None:
    """A backward pass that reaches the value before it is computed anew."""
    made_from = judge.reader.made_from.get(value, NOTHING)
    is_leaf = made_from <= {PARAMETER} and value.label == "view"
    if is_leaf or value.kind is Kind.BOX or not (value.label and judge.bears_graph(made_from)):
        return None
    maker = judge.statement_making(value)
    makes = judge.timeline.or_in_a_callee(lambda node: node is maker)
    for point in judge.timeline.after(statement, makes):
        node = point.find(differentiates)
        if node is not None and not makes(point.node) and value in judge.graph_of(node):
            return point.use("{} goes through the same graph", node, How.NEEDS_GRAPH)
    return None


def drop_create_graph(judge: Judge, call: ast.Call) -> Offer | None:
    keyword = keyword_of(call, "create_graph")
    if keyword is None or not is_backward(call):
        return None
    gradients = [node for node in judge.file.named("grad") if isinstance(node, ast.Attribute)]
    edit = judge.file.remove_argument(call, keyword)
    read = [node for node in gradients if node in judge.reader.seen]
    offer = judge.cut(f"Remove {judge.file.quoted(keyword)}", [edit], read, [How.NEEDS_GRAPH])
    # `create_graph` also retains the graph.
    statement = judge.file.statement_around(call)
    others = (point.find(differentiates) for point in judge.timeline.after(statement, lambda node: node is statement))
    unseen = [judge.use(node, "{} may go through the same graph") for node in others if node and node is not call]
    return (
        judge.offer(offer.action, offer.edits, offer.reason, unseen=unseen)
        if offer.verdict is Verdict.UNOPPOSED
        else offer
    )


def save_for_backward(judge: Judge, assignment: ast.Assign) -> Offer | None:
    """`ctx.x = x`. Only one attribute of a class is moved, as a second `save_for_backward` would replace the first."""
    file, target = judge.file, assignment.targets[0]
    forward = file.function_around(assignment)
    if (
        forward is None
        or assignment not in forward.body
        or not isinstance(target, ast.Attribute)
        or assignment.targets[1:]
    ):
        return None
    cls = file.parents[forward]
    backward = next((node for node in getattr(cls, "body", ()) if getattr(node, "name", "") == "backward"), None)
    nodes = list(ast.walk(cls))
    if backward is None or any(last_name(node) in ("save_for_backward", "saved_tensors") for node in nodes):
        return None
    uses = [
        node for node in nodes if isinstance(node, ast.Attribute) and node.attr == target.attr and node is not target
    ]
    uses = [node for node in uses if last_name(node.value) == _first_parameter(file.function_around(node))]
    if any(file.function_around(use) is not backward or not isinstance(use.ctx, ast.Load) for use in uses):
        return None
    named = (
        line for line in forward.body if isinstance(line, ast.Assign) and isinstance(line.targets[0], ast.Attribute)
    )
    rivals = [line for line in named if line.lineno < assignment.lineno and _may_be_saved(judge, line, forward)]
    if rivals:
        return None
    edits = [
        file.replace(assignment, f"{file.source(target.value)}.save_for_backward({file.source(assignment.value)})")
    ]
    edits += [file.replace(use, f"{file.source(use.value)}.saved_tensors[0]") for use in uses]
    against = judge.later_writes(judge.storages(assignment.value), assignment)
    twice = (node for node in file.nodes if isinstance(node, ast.Call) and is_switched_on(node, "create_graph"))
    against += [judge.use(node, "{} would differentiate through the saved tensor too") for node in twice]
    assumption = "nothing changes it in place, and one backward pass reads it"
    return fitted(judge, judge.offer("Use `save_for_backward`", edits, assumption, against), [assignment.value], True)


def _may_be_saved(judge: Judge, assignment: ast.Assign, forward: Function) -> bool:
    """Whether it is the first input or a computed tensor, and so may get the same edit."""
    first = [parameter.arg for parameter in forward.args.args[1:2]]
    return last_name(assignment.value) in first or any(
        value.kind in TENSORS for value in judge.values(assignment.value)
    )


def _first_parameter(function: Function | None) -> str | None:
    return next((parameter.arg for parameter in function.args.args), None) if function else None
