"""For TML308: a pretrained model stays on the device after its last use, while another loads or trains."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from torchmemlint.checks.candidates import Candidate, finding
from torchmemlint.checks.loading import HUBS, before_housekeeping, loader_of, names_a_device
from torchmemlint.checks.model_lives import Follower, own_parts, statements_of
from torchmemlint.flow.semantics.frameworks import BACKWARD_METHODS
from torchmemlint.flow.semantics.reach import Reach
from torchmemlint.index.project import Index, Site
from torchmemlint.model.findings import FlowStep
from torchmemlint.syntax import ir
from torchmemlint.syntax.outline import last_name

_HUB_CALLS = frozenset({"from_pretrained", "from_single_file", "pipeline"})


def idle_models(index: Index) -> Iterator[Candidate]:
    module = index.checked
    if module.outline.top_level_packages.isdisjoint(hub.rstrip(".") for hub in HUBS):
        return
    for scope, usage in module.outline.scopes():
        is_one_call = scope is None or not (scope.is_class or scope.name == "__init__")
        if is_one_call and not _HUB_CALLS.isdisjoint(map(last_name, usage.calls)):
            yield from islice(_idle_in(Reach(index), Site(module, scope)), 1)


class _Load(NamedTuple):
    statement: ir.Node
    name: str
    is_a_pipeline: bool
    arrival: ir.Node
    """Where the weights get to the device."""


def _idle_in(reach: Reach, site: Site) -> Iterator[Candidate]:
    statements = statements_of(site)
    loads = list(_loads_onto_the_device(reach, site, statements))
    for load in loads:
        life = Follower(reach, site, not load.is_a_pipeline).life_of(load.name, load.statement, load.arrival)
        if life is None or life.is_returned or life.last_use.start <= load.arrival.start:
            continue
        arrivals = {each.arrival for each in loads if not _name_other_cards(load.arrival, each.arrival)}
        later = (each for each in statements if each.start >= life.last_use.end)
        peaks = (each for each in later if each in arrivals or _trains(reach, site, each))
        peak = next((each for each in peaks if _follows(statements, load.statement, life.last_use, each)), None)
        if peak is None:
            continue
        left = [name for name in life.holders if life.drops.get(name, peak).start >= peak.start]
        if owner := next((name for name in left if name in life.owners), None):
            yield _report(site, load, life.last_use, peak, "loads" if peak in arrivals else "trains", owner, left)


def _loads_onto_the_device(reach: Reach, site: Site, statements: list[ir.Node]) -> Iterator[_Load]:
    for position, load in enumerate(statements):
        if not (isinstance(load, ir.Assign) and isinstance(target := load.targets[0], ir.Name)):
            continue
        loader = loader_of(reach, site, load.value) or ""
        if not loader.startswith(HUBS) or _wraps_another(load.value):
            continue
        moves = (each for each in statements[position + 1 :] if _moves_to_the_device(site, each, target.id))
        if (arrival := load if names_a_device(site, load.value) else next(moves, None)) is not None:
            yield _Load(load, target.id, "pipeline" in loader.lower(), arrival)


def _wraps_another(load: ir.Expr) -> bool:
    """`pipeline(task, model=model, tokenizer=tokenizer)` and `Pipeline.from_pretrained(name, unet=unet)`."""
    given = {each.keyword: each.value for each in getattr(before_housekeeping(load), "arguments", ())}
    is_by_name = isinstance(given.get("model"), ir.Literal | ir.Formatted)
    return "unet" in given or "transformer" in given or ("tokenizer" in given and not is_by_name)


def _moves_to_the_device(site: Site, statement: ir.Node, name: str) -> bool:
    """`model.to(device)`, `model = model.to(device)` or `Trainer(model=model)`."""
    call = statement.value if isinstance(statement, ir.Assign | ir.Evaluate) else None
    if isinstance(call, ir.Call) and (ir.called_name(call) or "").endswith("Trainer"):
        return any(ir.dotted(each.value) == name for each in call.arguments)
    return call is not None and ir.dotted(before_housekeeping(call)) == name and names_a_device(site, call)


def _name_other_cards(first: ir.Node, second: ir.Node) -> bool:
    mine, theirs = map(_cards_in, (first, second))
    return bool(mine and theirs) and mine.isdisjoint(theirs)


def _cards_in(statement: ir.Node) -> set[str]:
    """The numbers in `"cuda:1"` and `device=1`, as text."""
    nodes = list(ir.walk(statement))
    numbers = (node.value for node in nodes if isinstance(node, ir.Argument) and node.keyword == "device")
    texts = (str(node.value) for node in nodes if isinstance(node, ir.Literal))
    named = {text.removeprefix("cuda:") for text in texts if text.startswith("cuda:")}
    return named | {str(each.value) for each in numbers if isinstance(each, ir.Literal) and type(each.value) is int}


def _trains(reach: Reach, site: Site, statement: ir.Node) -> bool:
    calls = (node for node in ir.walk(own_parts(statement)) if isinstance(node, ir.Call))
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


def _report(
    site: Site, load: _Load, last_use: ir.Node, peak: ir.Node, work: str, owner: str, left: list[str]
) -> Candidate:
    module = site.module
    steps = [(load.statement, "it is loaded here"), (last_use, "it is last used here"), (peak, f"another {work} here")]
    found = finding(
        "TML308",
        "warning",
        module,
        load.statement,
        f"`{owner}` keeps this model on the device after its last use, while another {work}.",
        "Its weights add to that peak.",
        # Unlike `del`, this cannot fail on a path that has not bound one of them.
        f"Before the other {work}, set `{' = '.join(left)} = None` and call `gc.collect()`.",
        [FlowStep(str(module.path), module.line_of(node), message) for node, message in steps],
    )
    return Candidate(load.statement, found)
