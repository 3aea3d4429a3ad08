"""For TML308: a pretrained model stays on the device after its last use, while another loads or trains."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from torchmemlint.checks.candidates import Candidate, finding
from torchmemlint.checks.loading import HUBS, before_housekeeping, loader_of, names_a_device
from torchmemlint.flow.semantics.frameworks import BACKWARD_METHODS
from torchmemlint.flow.semantics.reach import Reach
from torchmemlint.index.project import Index, Site
from torchmemlint.model.findings import FlowStep
from torchmemlint.model.options import UnanalysableSource
from torchmemlint.syntax import ir
from torchmemlint.syntax.outline import last_name, steps_of

_HUB_CALLS = frozenset({"from_pretrained", "from_single_file", "pipeline"})
_LEAVING_NO_REFERENCE = frozenset(
    {"generate", "encode", "decode", "forward", "predict", "evaluate", "config", "device", "dtype"}
    | {"get_image_features", "get_text_features"}
)
"""What these give does not hold the model."""
_MAY_OFFLOAD = ("cpu", "offload")
_HELPERS_DEEP = 2


@dataclass
class _Life:
    """Of a model in one scope."""

    holders: list[str]
    last_use: ir.Node
    first_drop: ir.Node | None = None
    """The first statement that deletes one of the variables, or gives it something else."""
    is_returned: bool = False


def idle_models(index: Index) -> Iterator[Candidate]:
    module = index.checked
    if module.outline.top_level_packages.isdisjoint(hub.rstrip(".") for hub in HUBS):
        return
    for scope, usage in module.outline.scopes():
        is_one_call = scope is None or not (scope.is_class or scope.name == "__init__")
        if is_one_call and not _HUB_CALLS.isdisjoint(map(last_name, usage.calls)):
            yield from islice(_idle_in(Reach(index), Site(module, scope)), 1)


def _statements_of(site: Site) -> list[ir.Node]:
    try:
        return list(ir.statements_in(site.module.body(site.scope)))
    except UnanalysableSource:
        return []


def _idle_in(reach: Reach, site: Site) -> Iterator[Candidate]:
    statements = _statements_of(site)
    loads = list(_loads_onto_the_device(reach, site, statements))
    arrivals = {arrival for *_, arrival in loads}
    for load, name, arrival in loads:
        life = _life_of(reach, site, name, load, _HELPERS_DEEP)
        if life is None or life.is_returned or life.last_use.start <= arrival.start:
            continue
        until = life.first_drop or statements[-1]
        later = (each for each in statements if life.last_use.end <= each.start <= until.start)
        peaks = (each for each in later if each in arrivals or _trains(reach, site, each))
        peak = next((each for each in peaks if _follows(statements, load, life.last_use, each)), None)
        if peak is not None:
            yield _report(site, load, life, peak, "loads" if peak in arrivals else "trains")


def _loads_onto_the_device(
    reach: Reach, site: Site, statements: list[ir.Node]
) -> Iterator[tuple[ir.Node, str, ir.Node]]:
    """Each with its variable, and the statement at which the weights get there."""
    for position, load in enumerate(statements):
        if not (isinstance(load, ir.Assign) and isinstance(target := load.targets[0], ir.Name)):
            continue
        if not (loader_of(reach, site, load.value) or "").startswith(HUBS) or _wraps_another(load.value):
            continue
        moves = (each for each in statements[position + 1 :] if _moves_to_the_device(each, target.id))
        if (arrival := load if names_a_device(load.value) else next(moves, None)) is not None:
            yield load, target.id, arrival


def _wraps_another(load: ir.Expr) -> bool:
    """`pipeline(task, model=model, tokenizer=tokenizer)` and `Pipeline.from_pretrained(name, unet=unet)`."""
    call = before_housekeeping(load)
    return any(each.keyword in ("tokenizer", "unet", "transformer") for each in getattr(call, "arguments", ()))


def _moves_to_the_device(statement: ir.Node, name: str) -> bool:
    """`model.to(device)` or `model = model.to(device)`."""
    call = statement.value if isinstance(statement, ir.Assign | ir.Evaluate) else None
    return call is not None and ir.dotted(before_housekeeping(call)) == name and names_a_device(call)


def _life_of(reach: Reach, site: Site, name: str, start: ir.Node | None, depth: int) -> _Life | None:
    """None where the model may be let go of, or be kept somewhere that is out of sight."""
    statements = _statements_of(site)
    if not statements:
        return None
    life = _Life([name], start or statements[0])
    taken_over: dict[str, int] = {}  # Up to where each name stands for something else.
    for statement in (each for each in statements if start is None or each.start >= start.end):
        holders = [each for each in life.holders if statement.start >= taken_over.get(each, 0)]
        parts, targets = _own_parts(statement), _names_bound_by(statement)
        if not _mentions(parts, holders):
            continue
        read = [] if isinstance(statement, ir.Delete) else parts[-1:] if targets else parts
        held = [_holds(reach, site, part, holders, depth) for part in read]
        if None in held or any(map(_may_offload, ir.walk(read))):
            return None
        life.last_use = statement if _mentions(read, holders) else life.last_use
        if targets and any(held):
            life.holders += [each for each in targets if each not in life.holders]
        elif dropped := [each for each in targets if each in holders]:
            life.first_drop = life.first_drop or statement
            taken_over |= dict.fromkeys(dropped, _end_of_block(statements, statement))
        elif isinstance(statement, ir.Return):
            life.is_returned |= any(held)
        elif any(held) and not isinstance(statement, ir.Evaluate | ir.If | ir.Assert):
            return None
    return None if _is_shared(site, life.holders) else life


def _names_bound_by(statement: ir.Node) -> list[str]:
    """By an assignment or a `del`, where all of its targets are variables."""
    targets = statement.targets if isinstance(statement, ir.Assign | ir.Delete) else []
    items = [each for target in targets for each in getattr(target, "items", [target])]
    return [each.id for each in items] if all(isinstance(each, ir.Name) for each in items) else []


def _end_of_block(statements: list[ir.Node], statement: ir.Node) -> int:
    """Of the statements that cannot run before this one has."""
    blocks = (getattr(each, name, []) for each in statements for name in ("body", "orelse", "final"))
    block = next((each for each in blocks if statement in each), None)
    return block[-1].end if block else max(each.end for each in statements)


def _own_parts(node: ir.Node) -> list[ir.Expr]:
    """The outermost expressions in it, without the blocks inside it. An assignment's value is the last."""
    found: list[ir.Expr] = []
    pending: list[object] = [getattr(node, name) for name in reversed(node.__struct_fields__)]
    while pending:
        part = pending.pop()
        if isinstance(part, ir.Expr):
            found.append(part)
        elif isinstance(part, ir.Argument | ir.Clause):
            found += _own_parts(part)
        elif isinstance(part, list | tuple):
            pending += reversed(part)
    return found


def _mentions(parts: Iterable[ir.Node], names: list[str]) -> bool:
    return any(isinstance(node, ir.Name) and node.id in names for node in ir.walk(parts))


def _may_offload(node: ir.Node) -> bool:
    if not isinstance(node, ir.Call) or not isinstance(node.func, ir.Attribute) or not ir.dotted(node.func):
        return False
    is_moved_away = node.func.name == "to" and any(
        getattr(each.value, "value", "") in ("cpu", "meta") for each in node.arguments
    )
    return is_moved_away or any(word in node.func.name for word in _MAY_OFFLOAD)


def _holds(reach: Reach, site: Site, expr: ir.Expr, holders: list[str], depth: int) -> bool | None:
    """Whether the value may refer to the model. None if evaluating it may keep the model elsewhere."""
    steps = steps_of(ir.path_of(expr))
    if steps[0] in holders and not _LEAVING_NO_REFERENCE.isdisjoint(steps[1:]):
        return False
    if isinstance(expr, ir.Name):
        return expr.id in holders
    if isinstance(expr, ir.Function):
        return _mentions(expr.body, holders)
    if not isinstance(expr, ir.Call):
        inner = [_holds(reach, site, part, holders, depth) for part in _own_parts(expr)]
        return None if None in inner else any(inner) and not isinstance(expr, ir.Formatted | ir.Compare | ir.Binary)
    if ir.dotted(expr.func) in holders:
        return False
    given = [_holds(reach, site, each.value, holders, depth) for each in expr.arguments]
    receiver = _holds(reach, site, expr.func, holders, depth)
    if None in (receiver, *given):
        return None
    if receiver or not any(given):
        return receiver
    if (helper := reach.callee(site, ir.path_of(expr.func))) is not None:
        parameters = [each for each in helper.definition.parameters if each != helper.definition.receiver]
        by_position = zip(expr.arguments, given, [*parameters, *[""] * len(given)], strict=False)
        names = [each.keyword or parameter for each, is_held, parameter in by_position if is_held]
        lives = [
            _life_of(reach, Site(*helper), name, None, depth - 1) for name in names if depth and name in parameters
        ]
        seen = [life for life in lives if life is not None]
        return any(life.is_returned for life in seen) if len(seen) == len(names) else None
    # Another object's method may keep it. A class or a library's function keeps it in what it returns, if at all.
    is_a_function = reach.index.symbols.resolve(site.module, ir.path_of(expr.func), site.scope) is not None
    return False if ir.dotted(expr.func) == "print" else True if is_a_function else None


def _is_shared(site: Site, holders: list[str]) -> bool:
    """One of the variables is global, or is used by a function inside the scope."""
    module, scope = site
    usage = module.outline.usage_of(scope)
    inner = module.outline.definitions if scope is None else list(scope.with_inner())[1:]
    for definition in inner:
        own = {*definition.parameters, *definition.usage.writes} - definition.usage.declared
        if any(steps_of(path)[0] in set(holders) - own for path in definition.usage.paths()):
            return True
    return not usage.declared.isdisjoint(holders)


def _trains(reach: Reach, site: Site, statement: ir.Node) -> bool:
    calls = (node for node in ir.walk(_own_parts(statement)) if isinstance(node, ir.Call))
    for call in calls:
        path = ir.path_of(call.func)
        owner, _, name = path.rpartition(".")
        makers = (ir.called_name(value) or "" for _, value in site.module.assigned_to(site.scope, owner))
        if name in BACKWARD_METHODS or (name in ("train", "fit") and any(it.endswith("Trainer") for it in makers)):
            return True
        if (callee := reach.callee(site, path)) is not None and reach.trains(*callee):
            return True
    return False


def _follows(statements: list[ir.Node], load: ir.Node, last_use: ir.Node, peak: ir.Node) -> bool:
    """Control can go from the load to the peak, and does not come back to a use."""
    around = [each for each in statements if each is not load and ir.is_inside(load, each)]
    loops = (each for each in statements if isinstance(each, ir.For | ir.While) and ir.is_inside(peak, each))
    if any(ir.is_inside(last_use, loop) for loop in loops):
        return False
    for block in (each for each in around if isinstance(each, ir.If | ir.Try | ir.Match)):
        arm = next(arm for arm in _arms_of(block) if any(ir.is_inside(load, each) for each in arm))
        if any(ir.is_inside(peak, each) for each in arm):
            continue
        leaves = isinstance(arm[-1], ir.Return | ir.Jump) or ir.called_name(getattr(arm[-1], "value", None)) == "exit"
        # Two tests may well exclude each other.
        is_tested = any(isinstance(it, ir.If) and ir.is_inside(peak, it) and it not in around for it in statements)
        if leaves or is_tested or ir.is_inside(peak, block):
            return False
    return True


def _arms_of(block: ir.If | ir.Try | ir.Match) -> list[list[ir.Stmt]]:
    if isinstance(block, ir.Match):
        return [case.body for case in block.cases]
    if isinstance(block, ir.Try):
        return [[*block.body, *block.orelse, *block.final], *(handler.body for handler in block.handlers)]
    return [block.body, block.orelse]


def _report(site: Site, load: ir.Node, life: _Life, peak: ir.Node, work: str) -> Candidate:
    module, names = site.module, ", ".join(life.holders)
    steps = [(load, "it is loaded here"), (life.last_use, "it is last used here"), (peak, f"another {work} here")]
    found = finding(
        "TML308",
        "warning",
        module,
        load,
        f"`{life.holders[0]}` stays on the device after its last use, while another model {work}.",
        "Its weights add to that peak.",
        f"After its last use, add `del {names}` and `gc.collect()`.",
        [FlowStep(str(module.path), module.line_of(node), message) for node, message in steps],
    )
    return Candidate(load, found)
