"""For TML308: a function loads a model into a global or an attribute that still holds the one from its last call."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice, permutations

from torchmemlint.checks.candidates import Candidate, finding
from torchmemlint.checks.loading import HUBS, loader_of, may_load, names_a_device, usages_near
from torchmemlint.flow.semantics.frameworks import is_handler
from torchmemlint.flow.semantics.reach import Reach
from torchmemlint.index.classes import SETUP_METHODS, own_path
from torchmemlint.index.project import Index, Site
from torchmemlint.model.findings import Finding
from torchmemlint.syntax import ir
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition, Usage, is_under, last_name, steps_of


def old_weights_finding(module: Module, statement: ir.Node, target: ir.Expr, is_large: bool) -> Finding:
    name = f"`{module.source_of(target)}`"
    return finding(
        "TML308",
        "warning" if is_large else "note",
        module,
        statement,
        f"{name} still holds the old weights while the new ones are made.",
        "For that moment both sets are in memory.",
        f"Set {name} to None first.",
    )


def swaps(index: Index) -> Iterator[Candidate]:
    reach, module = Reach(index), index.checked
    for function in module.outline.definitions:
        site = Site(module, function)
        written = function.usage.writes if _choices_of(function) else ()
        lasting = [path for path in written if _outlives_the_call(function, path)]
        if lasting and may_load(reach, site):
            yield from islice((found for path in lasting for found in _swaps_of(reach, site, function, path)), 1)
    for scope, usage in module.outline.scopes():
        if any(last_name(path) == "pipeline" or "Pipeline" in path for path in usage.loop_calls):
            yield from islice(_pipelines_in_turn(reach, Site(module, scope), usage), 1)


def _pipelines_in_turn(reach: Reach, site: Site, usage: Usage) -> Iterator[Candidate]:
    """`for name in names: generator = pipeline(model=name, device=0)`. A run sees no model in a pipeline."""
    for path in sorted(usage.writes.keys() - usage.drops):
        for statement, value in site.module.assigned_to(site.scope, path):
            if "pipeline" not in (loader_of(reach, site, value) or "").lower() or not names_a_device(site, value):
                continue
            loops = (each for each in ir.statements_in(site.module.body(site.scope)) if isinstance(each, ir.For))
            if any(statement in loop.body for loop in loops) and "[]" not in path:
                target = statement.targets[0]
                yield Candidate(target, old_weights_finding(site.module, statement, target, is_large=True))


def _outlives_the_call(function: Definition, path: str) -> bool:
    is_attribute = (own_path(function, path) or "").isidentifier() and function.name not in SETUP_METHODS
    return is_attribute or path in function.usage.declared


def _choices_of(function: Definition) -> set[str]:
    return function.parameters.keys() - {function.receiver or ""}


def _swaps_of(reach: Reach, site: Site, function: Definition, path: str) -> Iterator[Candidate]:
    for statement, value in site.module.assigned_to(function, path):
        loader, roots = loader_of(reach, site, value), {ir.path_of(node) for node in _expressions_in([value])}
        if loader is None or statement.targets[1:] or path in roots:
            continue
        statements = list(ir.statements_in(site.module.body(function)))
        tests = [each.test for each in statements if isinstance(each, ir.If) and _governs(each, statement)]
        is_chosen = not _choices_of(function).isdisjoint(roots)
        is_switch = any(_compares_choices(function, path, test) for test in tests) or (
            is_chosen and not tests and _is_called_on_request(reach.index, site.module, function)
        )
        later = [each for each in statements if each.start > statement.start]
        is_on_device = names_a_device(site, value)
        # Code that is given the new model afterwards may be what moves it, once the old one has gone.
        may_be_moved_later = not is_on_device and any(_may_move(each, path) for each in later)
        is_cached = any(isinstance(each, ir.Assign) and ir.dotted(each.value) == path for each in later)
        if is_switch and not (may_be_moved_later or is_cached or _is_let_go(reach, site, path, tests)):
            target = next(each for each in _expressions_in(statement.targets) if ir.dotted(each) == path)
            is_large = is_on_device and loader.startswith(HUBS)
            yield Candidate(target, old_weights_finding(site.module, statement, target, is_large))


def _expressions_in(nodes: Iterable[ir.Node]) -> Iterator[ir.Expr]:
    return (node for node in ir.walk(nodes) if isinstance(node, ir.Expr))


def _governs(branch: ir.If, statement: ir.Node) -> bool:
    leaves = bool(branch.body) and isinstance(branch.body[-1], ir.Return)
    return ir.is_inside(statement, branch) or (leaves and branch.end <= statement.start)


def _compares_choices(function: Definition, path: str, test: ir.Expr) -> bool:
    """`if name != self.loaded:`, which is there because the function is called again with another name."""
    for node in ir.walk(test):
        if isinstance(node, ir.Compare) and node.operator in ("Equal", "NotEqual"):
            for new, last in permutations([ir.path_of(node.left), ir.path_of(node.right)]):
                is_remembered = is_under(last, path) or (
                    last in function.usage.writes and _outlives_the_call(function, last)
                )
                if is_remembered and steps_of(new)[0] in _choices_of(function):
                    return True
    return False


def _is_called_on_request(index: Index, module: Module, function: Definition) -> bool:
    """It is a handler, or one calls it outright."""
    callers = index.callers(module, function)
    handlers = (scope for home, scope in callers if scope and is_handler(home.outline, scope))
    return is_handler(module.outline, function) or any(_choices_of(handler) for handler in handlers)


def _may_move(statement: ir.Node, path: str) -> bool:
    calls = (node for node in ir.walk(statement) if isinstance(node, ir.Call))
    return any(
        (is_under(ir.path_of(call.func), path) and ir.called_name(call) != "eval" and ir.path_of(call.func) != path)
        or any(ir.dotted(each.value) == path for each in call.arguments)
        for call in calls
    )


def _is_let_go(reach: Reach, site: Site, path: str, tests: list[ir.Expr]) -> bool:
    """It is dropped or moved away, here or by a helper, or it is loaded only while there is none."""
    letting_go = (f"{path}.cpu", f"{path}.to", "setattr", "delattr", "globals")
    is_dropped = any(
        path in usage.drops or not usage.calls.isdisjoint(letting_go) for usage in usages_near(reach, site)
    )
    return is_dropped or any(_needs_its_absence(test, path) for test in tests)


def _needs_its_absence(test: ir.Expr, path: str) -> bool:
    """`if model is None and ...`, as opposed to `if model is None or name != loaded:`."""
    if isinstance(test, ir.Logical):
        return test.operator == "And" and (_needs_its_absence(test.left, path) or _needs_its_absence(test.right, path))
    is_none = isinstance(test, ir.Compare) and test.operator == "Is" and ir.dotted(test.left) == path
    return is_none or (isinstance(test, ir.Unary) and ir.dotted(test.value) == path)
