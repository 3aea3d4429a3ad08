"""For TML308: a function loads a model into a global or an attribute that still holds the one from its last call."""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.checks.candidates import Candidate, finding
from torchmemlint.flow.semantics import kinds
from torchmemlint.flow.semantics.frameworks import HANDLER_DECORATORS
from torchmemlint.flow.semantics.reach import Reach
from torchmemlint.index.classes import SETUP_METHODS, own_path
from torchmemlint.index.project import Index, Site
from torchmemlint.model.findings import Finding
from torchmemlint.syntax import ir
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition, last_name

HUBS = ("transformers.", "diffusers.")
_FROM_A_HUB = ("from_pretrained", "from_single_file", "get_pretrained")
_OTHER_LOADERS = ("transformers.pipeline", "whisper.load_model", "torch.hub.load", "torch.jit.load")
_WITHOUT_WEIGHTS = ("tokenizer", "processor", "config", "scheduler", "extractor")
_HELPERS_DEEP = 2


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
        lasting = [path for path in function.usage.writes if _outlives_the_call(function, path)]
        site = Site(module, function)
        if not lasting or not any(_loader_behind(reach, site, path) for path in sorted(function.usage.calls)):
            continue
        found = (each for path in lasting for each in _swaps_of(reach, module, function, path))
        if (first := next(found, None)) is not None:
            yield first


def _outlives_the_call(function: Definition, path: str) -> bool:
    is_attribute = (own_path(function, path) or "").isidentifier() and function.name not in SETUP_METHODS
    return not function.is_class and (is_attribute or path in function.usage.declared)


def _loader_behind(reach: Reach, site: Site, path: str, depth: int = _HELPERS_DEEP) -> str | None:
    """The function that makes the weights, where the call is of that or of a helper around it."""
    if last_name(path) in (*_FROM_A_HUB, *map(last_name, _OTHER_LOADERS)):
        name = reach.index.symbols.outside_name(site.module, path, site.scope) or path
        if name in _OTHER_LOADERS or (name.endswith(_FROM_A_HUB) and _has_weights(name.rpartition(".")[0])):
            return name
    helper = reach.callee(site, path) if depth else None
    if helper is None:
        return None
    calls = sorted(helper.definition.usage.calls)
    behind = (_loader_behind(reach, Site(*helper), each, depth - 1) for each in calls)
    return next(filter(None, behind), path if "load_state_dict" in map(last_name, calls) else None)


def _has_weights(cls: str) -> bool:
    if cls.startswith(HUBS):
        return kinds.is_model_name(cls) or "Pipeline" in cls
    return not any(word in cls.lower() for word in _WITHOUT_WEIGHTS)


def _swaps_of(reach: Reach, module: Module, function: Definition, path: str) -> Iterator[Candidate]:
    site = Site(module, function)
    for statement, value in module.assigned_to(function, path):
        calls = (node for node in ir.walk(value) if isinstance(node, ir.Call))
        loader = next(filter(None, (_loader_behind(reach, site, ir.path_of(call.func)) for call in calls)), None)
        if loader is None or path in map(ir.path_of, _expressions_in([value])):
            continue
        statements = list(ir.statements_in(module.body(function)))
        tests = [each.test for each in statements if isinstance(each, ir.If) and each.start < statement.start]
        is_switch = _compares_with_the_last_choice(function, tests) or _is_called_on_request(module, function)
        is_moved_later = any(_moves(each, path) for each in statements if each.start > statement.start)
        if is_switch and not is_moved_later and not _is_let_go_first(reach, site, function, path, tests):
            target = next(each for each in _expressions_in(statement.targets) if ir.dotted(each) == path)
            yield Candidate(target, old_weights_finding(module, statement, target, loader.startswith(HUBS)))


def _expressions_in(nodes: list[ir.Expr]) -> Iterator[ir.Expr]:
    return (node for node in ir.walk(nodes) if isinstance(node, ir.Expr))


def _compares_with_the_last_choice(function: Definition, tests: list[ir.Expr]) -> bool:
    """`if name != self.loaded:`, which is there because the function is called again with another name."""
    compared = (node for node in ir.walk(tests) if isinstance(node, ir.Compare))
    lasting = {function.receiver, *function.usage.declared}
    for comparison in (each for each in compared if each.operator in ("Equal", "NotEqual")):
        sides = [ir.path_of(side).partition(".")[0] for side in (comparison.left, comparison.right)]
        if "?" not in sides and (sides[0] in lasting) != (sides[1] in lasting):
            return True
    return False


def _is_called_on_request(module: Module, function: Definition) -> bool:
    """It takes a choice, and is a web service's handler or is handed to a widget as `picker.change(load)`."""
    if len(function.parameters) <= bool(function.receiver):
        return False
    scopes = [usage for _, usage in module.outline.scopes()]
    is_handed_on = any(last_name(path) == function.name for usage in scopes for path in usage.reads)
    is_handler = any(name.endswith(HANDLER_DECORATORS) for name in function.decorators)
    return is_handler or (is_handed_on and "gradio" in module.outline.top_level_packages)


def _moves(statement: ir.Node, path: str) -> bool:
    """The new model is then on the host until the old one has gone."""
    value = getattr(statement, "value", None)
    calls = _expressions_in([value]) if isinstance(value, ir.Expr) else ()
    return any(ir.path_of(each) in (f"{path}.to()", f"{path}.cuda()") for each in calls)


def _is_let_go_first(reach: Reach, site: Site, function: Definition, path: str, tests: list[ir.Expr]) -> bool:
    """It is dropped or moved away, here or by a helper, or it is loaded only while there is none."""
    callees = (reach.callee(site, each) for each in sorted(function.usage.calls))
    for usage in (function.usage, *(each.definition.usage for each in callees if each)):
        if path in usage.drops or f"{path}.cpu" in usage.calls or "delattr" in usage.calls:
            return True
    return any(_tests_only_for(test, path) for test in tests)


def _tests_only_for(test: ir.Expr, path: str) -> bool:
    """`if model is None:`, as opposed to `if model is None or name != loaded:`."""
    if isinstance(test, ir.Logical):
        return test.operator == "And" and _is_absent(test.left, path)
    subject = test.left if isinstance(test, ir.Compare) else test.value if isinstance(test, ir.Unary) else test
    return ir.dotted(subject) == path


def _is_absent(test: ir.Expr, path: str) -> bool:
    is_none = isinstance(test, ir.Compare) and test.operator == "Is" and ir.dotted(test.left) == path
    return is_none or (isinstance(test, ir.Unary) and ir.dotted(test.value) == path)
