"""Follows a model through the variables of one scope: what holds it, and up to where."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from torchmemlint.checks.liveness import is_used_by_an_inner_function
from torchmemlint.flow.semantics import operations
from torchmemlint.flow.semantics.evidence import is_no_grad_block
from torchmemlint.flow.semantics.reach import Reach
from torchmemlint.index.project import Site
from torchmemlint.model.options import UnanalysableSource
from torchmemlint.syntax import ir
from torchmemlint.syntax.outline import steps_of

_PLAIN_ATTRIBUTES = ("config", "device", "dtype", "shape")
_LEAVING_NO_REFERENCE = operations.PYTHON_RESULTS.union(
    operations.INTEGER,
    ("generate", "train", "fit", "predict", "evaluate", "get_memory_footprint", "num_parameters"),
    (*_PLAIN_ATTRIBUTES, "detach"),
)
"""What these give holds neither the model nor a graph through it."""
_CONSUMING = ("print", "len", "int", "float", "str", "torch.save")
_WRAPPERS = ("pipeline", "get_peft_model", "from_pretrained")
_MOVING = ("cpu", "offload")
_HELPERS_DEEP = 2


@dataclass
class Life:
    holders: list[str]
    """The variables that may lead to the model, as a graph through it does. Its own is the first."""
    last_use: ir.Node
    owners: set[str]
    """Those among them that surely do."""
    drops: dict[str, ir.Node] = field(default_factory=dict)
    """Where each is first deleted, or given something else."""
    is_returned: bool = False


def statements_of(site: Site) -> list[ir.Node]:
    try:
        return list(ir.statements_in(site.module.body(site.scope)))
    except UnanalysableSource:
        return []


def own_parts(node: ir.Node) -> list[ir.Expr]:
    """The outermost expressions in it, without the blocks inside it. An assignment's value is the last."""
    found: list[ir.Expr] = []
    pending: list[object] = [getattr(node, name) for name in reversed(node.__struct_fields__)]
    while pending:
        part = pending.pop()
        if isinstance(part, ir.Expr):
            found.append(part)
        elif isinstance(part, ir.Argument | ir.Clause):
            found += own_parts(part)
        elif isinstance(part, list | tuple):
            pending += reversed(part)
    return found


@dataclass
class Follower:
    reach: Reach
    site: Site
    records_graphs: bool
    """False for a pipeline, which turns grad off itself."""
    depth: int = _HELPERS_DEEP

    def life_of(self, name: str, start: ir.Node | None = None, arrival: ir.Node | None = None) -> Life | None:
        """None where the model may be moved away after its `arrival`, or be kept somewhere that is out of sight."""
        statements = statements_of(self.site)
        if not statements:
            return None
        life = Life([name], start or statements[0], {name})
        without_grad = [each for each in statements if is_no_grad_block(each)]
        taken_over: dict[str, int] = {}  # Up to where each name stands for something else.
        for statement in (each for each in statements if start is None or each.start >= start.end):
            holders = [each for each in life.holders if statement.start >= taken_over.get(each, 0)]
            parts, targets = own_parts(statement), _names_bound_by(statement)
            if not _mentions(parts, holders):
                continue
            read = parts if not targets else [] if isinstance(statement, ir.Delete) else parts[-1:]
            has_grad = self.records_graphs and not any(ir.is_inside(statement, each) for each in without_grad)
            held = [self._holds(part, holders, has_grad) for part in read]
            if None in held or (statement is not arrival and _moves(read, life.owners)):
                return None
            life.last_use = statement if _mentions(read, holders) else life.last_use
            if targets and any(held):
                life.holders += [each for each in targets if each not in life.holders]
                life.owners.update(targets if _wraps(parts[-1], life.owners) else ())
            elif dropped := [each for each in targets if each in holders]:
                life.drops = dict.fromkeys(dropped, statement) | life.drops
                taken_over |= dict.fromkeys(dropped, _end_of_block(statements, statement))
            elif isinstance(statement, ir.Return):
                life.is_returned |= any(held)
            elif isinstance(statement, ir.AugmentedAssign) and isinstance(statement.target, ir.Name):
                if any(held) and statement.target.id not in life.holders:
                    life.holders.append(statement.target.id)
            elif any(held) and not _only_uses(statement, holders):
                return None
        return None if self._is_shared(life.holders) else life

    def _holds(self, expr: ir.Expr, holders: list[str], has_grad: bool) -> bool | None:
        """Whether the value may lead to the model. None if evaluating it may keep the model elsewhere."""
        if not _mentions([expr], holders):
            return False
        if isinstance(expr, ir.Name | ir.Function):
            return True
        if isinstance(expr, ir.Call):
            return self._call_holds(expr, holders, has_grad)
        inner = [self._holds(part, holders, has_grad) for part in own_parts(expr)]
        is_plain = isinstance(expr, ir.Formatted | ir.Compare) or getattr(expr, "name", "") in _PLAIN_ATTRIBUTES
        return None if None in inner else any(inner) and not is_plain

    def _call_holds(self, call: ir.Call, holders: list[str], has_grad: bool) -> bool | None:
        path = ir.path_of(call.func)
        given = [self._holds(each.value, holders, has_grad) for each in call.arguments]
        receiver = self._holds(getattr(call.func, "value", call.func), holders, has_grad)
        if None in (receiver, *given):
            return None
        if path in holders or (receiver and ir.called_name(call) in ("forward", "encode", "decode")):
            # A pipeline that is given a data set or a generator runs only as its result is read.
            is_lazy = any(isinstance(each.value, ir.Call | ir.Comprehension) for each in call.arguments[:1])
            return has_grad or (is_lazy and not self.records_graphs)
        if path in _CONSUMING or (ir.called_name(call) in _LEAVING_NO_REFERENCE and (receiver or not any(given))):
            return False
        if receiver or not any(given):
            return receiver
        if (helper := self.reach.callee(self.site, path)) is not None:
            parameters = [each for each in helper.definition.parameters if each != helper.definition.receiver]
            by_position = zip(call.arguments, given, [*parameters, *[""] * len(given)], strict=False)
            names = [each.keyword or parameter for each, is_held, parameter in by_position if is_held]
            is_wrapped = not set(operations.GRAD_OFF).isdisjoint(steps_of(".".join(helper.definition.decorators)))
            inner = Follower(self.reach, Site(*helper), has_grad and not is_wrapped, self.depth - 1)
            lives = [inner.life_of(name) for name in names if self.depth and name in parameters]
            seen = [life for life in lives if life is not None]
            return any(life.is_returned for life in seen) if len(seen) == len(names) else None
        # Another object's method may keep it. A class or a function keeps it in what it returns, if at all.
        is_a_function = "." not in path or self.reach.index.symbols.resolve(self.site.module, path, self.site.scope)
        return True if is_a_function and "(" not in path else None

    def _is_shared(self, holders: list[str]) -> bool:
        """One of the variables is global, is used by a function inside the scope, or may be imported."""
        module, scope = self.site
        if any(is_used_by_an_inner_function(module, scope, name) for name in holders):
            return True
        return (
            any(self.reach.index.importers(module)) if scope is None else not scope.usage.declared.isdisjoint(holders)
        )


def _mentions(parts: Iterable[ir.Node], names: Iterable[str]) -> bool:
    return any(isinstance(node, ir.Name) and node.id in names for node in ir.walk(parts))


def _names_bound_by(statement: ir.Node) -> list[str]:
    """By an assignment, a `del` or a loop, where all of its targets are variables."""
    targets = [statement.target] if isinstance(statement, ir.For) else getattr(statement, "targets", [])
    items = [each for target in targets for each in getattr(target, "items", [target])]
    return [each.id for each in items] if all(isinstance(each, ir.Name) for each in items) else []


def _end_of_block(statements: list[ir.Node], statement: ir.Node) -> int:
    """Of the statements that cannot run before this one has."""
    blocks = (getattr(each, name, []) for each in statements for name in ("body", "orelse", "final"))
    block = next((each for each in blocks if statement in each), None)
    return block[-1].end if block else max(each.end for each in statements)


def _moves(parts: list[ir.Expr], owners: set[str]) -> bool:
    paths = (ir.dotted(node.func) or "" for node in ir.walk(parts) if isinstance(node, ir.Call))
    methods = (steps[-1] for steps in map(steps_of, paths) if steps[0] in owners)
    return any(name == "to" or any(word in name for word in _MOVING) for name in methods)


def _wraps(value: ir.Expr, owners: set[str]) -> bool:
    """A trainer, an optimizer or a wrapper is built around it."""
    name = ir.called_name(value) or ""
    return (name[:1].isupper() or name in _WRAPPERS) and _mentions([value], owners)


def _only_uses(statement: ir.Node, holders: list[str]) -> bool:
    """It tests one, calls its method for the effect, or backpropagates it."""
    if not isinstance(statement, ir.Evaluate):
        return isinstance(statement, ir.If | ir.Assert)
    return steps_of(ir.path_of(statement.value))[0] in holders or ir.called_name(statement.value) == "backward"
