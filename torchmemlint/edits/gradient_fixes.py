"""The edits that free gradients sooner."""

from __future__ import annotations

import ast

from torchmemlint.edits.file import LOOPS, called_name, is_switched_on, keyword_of, last_name, own_nodes
from torchmemlint.edits.judge import Judge, Offer, Verdict, has, is_backward
from torchmemlint.edits.reading.memory import PARAMETER, How, Kind, Part, Use, Value
from torchmemlint.edits.reading.timeline import Point
from torchmemlint.model.findings import Edit

_READ_GRADIENTS = ("clip_grad_norm_", "clip_grad_norm", "clip_grad_value_", "unscale_", "first_step", "second_step")
_JUMPS = (ast.Continue, ast.Break, ast.Return, ast.Yield, ast.YieldFrom)


def _reads_gradients(node: ast.AST) -> bool:
    if isinstance(node, ast.Attribute):
        return node.attr in ("grad", "_grad") and last_name(node.value) != "autograd"
    if isinstance(node, ast.Call) and called_name(node) == "getattr":
        return any(isinstance(given, ast.Constant) and given.value == "grad" for given in node.args)
    return called_name(node) in _READ_GRADIENTS


def _receiver(node: ast.AST, method: str) -> ast.expr | None:
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == method:
        return node.func.value
    return None


def _class_name(judge: Judge, value: Value) -> str:
    """`torch.optim.SGD` for what a call of it made."""
    makers = judge.reader.called.get(value.site, ()) if value.site else ()
    return next((maker.label for maker in makers if maker.kind is Kind.IMPORTED), "")


def _is_step(judge: Judge, node: ast.AST) -> bool:
    """An optimizer's, as far as can be told: not a scheduler's or an environment's."""
    receiver = _receiver(node, "step")
    if receiver is None or not isinstance(node, ast.Call):
        return False
    for expr in (receiver, *node.args[:1]):  # scaler.step(optimizer)
        classes = {_class_name(judge, value) for value in judge.values(expr)}
        if any(name.startswith("torch.optim.") for name in classes):
            return not all("scheduler" in name for name in classes)
        file = judge.reader.names_of(node).file
        if any(_is_same(judge, expr, _receiver(other, "zero_grad")) for other in file.calls_of("zero_grad")):
            return True
    return False


def _is_same(judge: Judge, one: ast.expr, other: ast.expr | None) -> bool:
    if other is None:
        return False
    made = judge.values(one)
    return ast.dump(one) == ast.dump(other) or (
        len(made) == 1 and made == judge.values(other) and all(v.site for v in made)
    )


def _gradient_use(judge: Judge, point: Point) -> Use | None:
    if node := point.find(is_backward):
        return point.use("{} adds to the gradients in between", node)
    node = point.find(lambda found: _reads_gradients(found) or _is_step(judge, found))
    return point.use("{} uses the gradients in between", node) if node else None


def _handed_a_model(judge: Judge, point: Point) -> Use | None:
    """A call of code that is out of sight, with something that has gradients."""

    def is_such(node: ast.AST) -> bool:
        if not isinstance(node, ast.Call) or node not in judge.reader.unlisted_calls or called_name(node) == "step":
            return False
        if any(callee.label.startswith(("torch.", "builtins.")) for callee in judge.reader.called.get(node, ())):
            return False
        given = [v for expr in (*node.args, *(keyword.value for keyword in node.keywords)) for v in judge.values(expr)]
        for value in given:
            held = judge.reader.cells.get((value, Part.EVERYTHING), ()) if value.kind is Kind.BOX else ()
            given += [item for item in held if item not in given]
        return any(
            v == PARAMETER or v.kind in (Kind.LAYER, Kind.INSTANCE) or "optim" in _class_name(judge, v) for v in given
        )

    node = point.find(is_such)
    return point.use("{} could use them", node, How.ESCAPES) if node else None


def _unseen(judge: Judge, statement: ast.stmt, points: list[Point]) -> list[Use]:
    found = [use for point in points if (use := _handed_a_model(judge, point))]
    if judge.timeline.has_unseen_caller(statement):
        found.append(judge.use(statement, "the code that calls this function is out of sight", How.ESCAPES))
    return found


def gradient_user_after(judge: Judge, statement: ast.stmt) -> Use | None:
    """What reads or adds to the gradients between the statement and the next `zero_grad()`."""
    points = judge.timeline.after(statement, has(lambda node: called_name(node) == "zero_grad"))
    return next(filter(None, (_gradient_use(judge, point) for point in points)), None)


def move_zero_grad(judge: Judge, call: ast.Call) -> Offer | None:
    """To after the last statement of its own block that uses the gradients, so it runs exactly as often as before.

    The gradients then differ only from there round to the old place, and nothing may touch them on that way.
    """
    file, receiver = judge.file, _receiver(call, "zero_grad")
    statement = file.statement_around(call)
    if receiver is None or not isinstance(statement, ast.Expr) or statement.value is not call:
        return None
    block = file.block_of(statement)
    rest = block[block.index(statement) + 1 :]
    users = [other for other in rest if any(_gradient_use(judge, point) for point in judge.timeline.within(other))]
    if not any(
        point.find(lambda node: _is_step(judge, node)) for other in users for point in judge.timeline.within(other)
    ):
        users += [other for other in rest if any(_receiver(node, "step") for node in ast.walk(other))]
    last = max(users, key=rest.index, default=None)
    insertion = file.insert_after(last, file.source(statement)) if last else None
    if last is None or insertion is None:
        return None
    span = {node for other in (statement, *rest[: rest.index(last) + 1]) for node in ast.walk(other)}
    clears = has(lambda node: _is_same(judge, receiver, _receiver(node, "zero_grad")))
    ways = (
        way(start, lambda node: node in span or clears(node))
        for way, start in ((judge.timeline.after, last), (judge.timeline.before, statement))
    )
    between = [point for way in ways for point in way if point.node not in span]
    against = [*(_gradient_use(judge, point) for point in between), _skips(judge, statement, receiver, span)]
    edits = file.remove(statement), insertion
    assumption = "nothing else uses the gradients between the two places"
    return judge.offer(
        "Move it after the optimizer's step", edits, assumption, against, _unseen(judge, statement, between)
    )


def _skips(judge: Judge, statement: ast.stmt, receiver: ast.expr, span: set[ast.AST]) -> Use | None:
    """A way on which the moved call would not run, or would clear something else."""
    file = judge.file
    ordered = sorted((node for node in span if hasattr(node, "lineno")), key=lambda node: getattr(node, "lineno", 0))
    names = {node.id for node in ast.walk(receiver) if isinstance(node, ast.Name)}
    for node in ordered:
        is_inner = isinstance(node, ast.Continue | ast.Break) and file.loops_around(node)[0] in span
        if isinstance(node, _JUMPS) and not is_inner and file.function_around(node) is file.function_around(statement):
            return judge.use(node, "{} would skip it")
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id in names:
            return judge.use(node, "{} is assigned in between")
    loops = file.loops_around(statement)
    around = (outer for outer in file.ancestors(statement) if not loops or loops[-1] in file.ancestors(outer))
    attempt = next((outer for outer in around if getattr(outer, "handlers", None)), None)
    return judge.use(attempt, "an exception that is caught would skip it") if attempt else None


def set_to_none(judge: Judge, call: ast.Call) -> Offer | None:
    """For `zero_grad()`, and for `p.grad.zero_()`."""
    file, statement = judge.file, judge.file.statement_around(call)
    by_hand = called_name(call) != "zero_grad"
    edit = _assigning_none(judge, call) if by_hand else _passing_true(judge, call)
    if edit is None:
        return None
    loops = file.loops_around(statement)
    # The rest of a loop over the parameters or the optimizers is about the next one.
    is_for_each = loops and isinstance(loops[0], ast.For) and _is_about(call, loops[0].target)
    start = loops.pop(0) if is_for_each else statement

    def backpropagates(node: ast.AST) -> bool:
        return node not in loops and _surely_backpropagates(node)

    points = list(judge.timeline.after(start, backpropagates))
    against = [_minds_none(judge, point, call) for point in points if not backpropagates(point.node)]
    against += [_kept_gradient(judge, loops[-1] if loops else start)]
    action, assumption = "Set the gradients to None", "every parameter gets a gradient on every step"
    if any(against):
        return judge.offer(action, [edit], assumption, against)
    optional = (
        []
        if by_hand or _is_stateless(judge, _receiver(call, "zero_grad"))
        else [_optional_parameter(judge, loops[-1] if loops else file.function_around(start))]
    )
    return judge.offer(action, [edit], assumption, optional, _unseen(judge, statement, points), Verdict.SUSPECT)


def _passing_true(judge: Judge, call: ast.Call) -> Edit:
    keyword = keyword_of(call, "set_to_none")
    given = keyword.value if keyword else next(iter(call.args), None)
    return judge.file.replace(given, "True") if given else judge.file.add_argument(call, "set_to_none=True")


def _assigning_none(judge: Judge, call: ast.Call) -> Edit | None:
    gradient = _gradient_in(call)
    if gradient is None or not isinstance(judge.file.parents[call], ast.Expr):
        return None
    return judge.file.replace(call, f"{judge.file.source(gradient)} = None")


def _gradient_in(call: ast.Call) -> ast.Attribute | None:
    found = call.func
    while isinstance(found, ast.Attribute) and found.attr != "grad":
        found = found.value
    return found if isinstance(found, ast.Attribute) else None


def _is_about(call: ast.Call, target: ast.expr) -> bool:
    names = {node.id for node in ast.walk(target) if isinstance(node, ast.Name)}
    return any(isinstance(node, ast.Name) and node.id in names for node in ast.walk(call))


def _surely_backpropagates(statement: ast.AST) -> bool:
    """A loop over micro-batches is taken to run at least once."""
    if isinstance(statement, (ast.For, ast.With)):
        for inner in statement.body:
            if any(
                _reads_gradients(node) or isinstance(node, _JUMPS) or _receiver(node, "step")
                for node in ast.walk(inner)
            ):
                return isinstance(inner, ast.Expr) and has(is_backward)(inner)
            if _surely_backpropagates(inner):
                return True
    return not isinstance(statement, (ast.If, *LOOPS)) and has(is_backward)(statement)


def _minds_none(judge: Judge, point: Point, call: ast.Call) -> Use | None:
    other = point.node.value if isinstance(point.node, ast.Expr) else None
    if isinstance(other, ast.Call) and called_name(other) == "zero_" and _gradient_in(other):
        is_again = other is not call and ast.dump(other) == ast.dump(call)
        return point.use("{} would find None", other) if is_again or called_name(call) == "zero_grad" else None
    if node := point.find(_reads_gradients):
        return point.use("{} would find None", node)
    node = point.find(lambda found: _is_step(judge, found) and not getattr(found, "args", ()))
    is_own = node is not None and not _steps_another(judge, node, call)
    return point.use("{} can run with no backward pass, and would skip its momentum", node) if is_own else None


def _steps_another(judge: Judge, step: ast.AST, call: ast.Call) -> bool:
    stepped, cleared = _receiver(step, "step"), _receiver(call, "zero_grad")
    if stepped is None or cleared is None or _is_same(judge, stepped, cleared):
        return False
    return any(_is_same(judge, cleared, _receiver(other, "step")) for other in judge.file.calls_of("step"))


def _kept_gradient(judge: Judge, loop: ast.stmt) -> Use | None:
    """Code that relies on the gradients staying the same tensors: it sets them, or took them before the loop."""
    file = judge.file
    for node in (*file.named("CUDAGraph"), *file.named("make_graphed_callables")):
        return judge.use(node, "{} relies on the gradients' addresses")
    for node in file.named("grad"):
        if (
            isinstance(node, ast.Attribute)
            and _reads_gradients(node)
            and file.function_around(node) in (None, file.function_around(loop))
        ):
            statement = file.statement_around(node)
            is_set = isinstance(node.ctx, ast.Store) and not isinstance(getattr(statement, "value", None), ast.Constant)
            if node.lineno < loop.lineno and (
                is_set or (isinstance(statement, ast.Assign) and not isinstance(node.ctx, ast.Store))
            ):
                return judge.use(statement, "{} keeps the gradient's own tensor")
    return None


def _is_stateless(judge: Judge, optimizer: ast.expr | None) -> bool:
    """Plain SGD does the same with a zero gradient as with none."""
    made = [value.site for value in judge.values(optimizer)] if optimizer else []
    return bool(made) and all(
        isinstance(call, ast.Call)
        and called_name(call) == "SGD"
        and len(call.args) < 3
        and not (is_switched_on(call, "momentum") or is_switched_on(call, "weight_decay"))
        for call in made
    )


def _optional_parameter(judge: Judge, step: ast.AST | None) -> Use | None:
    """One that only some steps use: its gradient would be None, and the optimizer would leave it alone."""
    points = judge.timeline.within(step) if step else []
    passes = (node for point in points if (node := point.find(is_backward)))
    graph = set().union(*(judge.graph_of(node) for node in passes))
    for point in points:
        for node in own_nodes(point.node):
            if _freezes(judge, node):
                return point.use("{} freezes parameters on some steps")
            if (
                not graph.isdisjoint(judge.values(node))
                and _is_chosen(point, node, step)
                and judge.bears_graph(judge.values(node))
            ):
                return point.use("only some steps may use {}", node)
    return None


def _freezes(judge: Judge, node: ast.AST) -> bool:
    """`p.requires_grad = False` and `layer.requires_grad_(False)`, as opposed to asking for an input's gradient."""
    if not isinstance(node, ast.Attribute) or node.attr != (
        "requires_grad" if isinstance(node.ctx, ast.Store) else "requires_grad_"
    ):
        return False
    return any(value == PARAMETER or value.kind in (Kind.LAYER, Kind.INSTANCE) for value in judge.values(node.value))


def _has_own_optimizer(point: Point, branch: ast.If) -> bool:
    """As a GAN's generator has, when it is trained on every fifth batch."""
    inside = {node for statement in branch.body for node in ast.walk(statement)}
    steps = point.names.file.calls_of("step")
    own, others = ({ast.dump(call.func) for call in steps if (call in inside) == wanted} for wanted in (True, False))
    return bool(own - others) and any(map(is_backward, inside))


def _is_chosen(point: Point, node: ast.AST, step: ast.AST | None) -> bool:
    """Whether it runs, or which layer it calls, can differ from step to step."""
    file, callee = point.names.file, getattr(node, "func", None)
    bound = map(file.statement_around, point.names.reaching(callee)) if isinstance(callee, ast.Name) else ()
    for source in (callee, *(getattr(statement, "value", None) for statement in bound)):
        if isinstance(source, ast.IfExp) or (
            isinstance(source, ast.Subscript) and not isinstance(source.slice, ast.Constant)
        ):
            return True
    for outer in file.ancestors(node):
        if outer in (step, file.function_around(node)) or (
            isinstance(outer, ast.If) and _has_own_optimizer(point, outer)
        ):
            break
        # A test of the object's own attributes, such as `self.downsample is not None`, is the same on every step.
        tested = list(ast.walk(outer.test)) if isinstance(outer, ast.If | ast.IfExp) else []
        if node not in tested and any(isinstance(name, ast.Name) and name.id != "self" for name in tested):
            return True
    return False
