"""Recognises code that loads a pretrained model, from the index and the source alone."""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.checks.model_lives import statements_of
from torchmemlint.flow.semantics import kinds
from torchmemlint.flow.semantics.operations import MODULE_HOUSEKEEPING
from torchmemlint.flow.semantics.reach import Reach
from torchmemlint.index.project import Site
from torchmemlint.syntax import ir
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition, Usage, last_name

HUBS = ("transformers.", "diffusers.")
_FROM_A_HUB = ("from_pretrained", "from_single_file", "get_pretrained")
_OTHER_LOADERS = ("transformers.pipeline", "whisper.load_model", "torch.hub.load", "torch.jit.load")
_WITHOUT_WEIGHTS = ("tokenizer", "processor", "config", "scheduler", "extractor")
_LOADING = frozenset({*_FROM_A_HUB, *map(last_name, _OTHER_LOADERS), "load_state_dict"})
_HELPERS_DEEP = 2


def usages_near(reach: Reach, site: Site, depth: int = _HELPERS_DEEP) -> Iterator[Usage]:
    """What a function uses, and what its helpers do."""
    usage = site.module.outline.usage_of(site.scope)
    yield usage
    for helper in filter(None, (reach.callee(site, path) for path in sorted(usage.calls) if depth)):
        yield from usages_near(reach, Site(*helper), depth - 1)


def may_load(reach: Reach, site: Site) -> bool:
    return any(last_name(path) in _LOADING for usage in usages_near(reach, site) for path in usage.calls)


def before_housekeeping(value: ir.Expr) -> ir.Expr:
    """`model` for `model.half().to(device)`."""
    while ir.called_name(value) in MODULE_HOUSEKEEPING and isinstance(
        func := getattr(value, "func", None), ir.Attribute
    ):
        value = func.value
    return value


def loader_of(reach: Reach, site: Site, value: ir.Expr, depth: int = _HELPERS_DEEP) -> str | None:
    """The function that makes new weights, where the value is the model that it returns."""
    if isinstance(value, ir.Subscript) and getattr(value.indices[0], "value", None) == 0:
        value = value.value  # `model, tokenizer = load(name)`
    value = before_housekeeping(value)
    if not isinstance(value, ir.Call):
        return None
    path = ir.path_of(value.func)
    name = reach.index.symbols.outside_name(site.module, path, site.scope) or path
    if name in _OTHER_LOADERS or (name.endswith(_FROM_A_HUB) and may_have_weights(name.rpartition(".")[0])):
        return name
    helper = reach.callee(site, path) if depth else None
    return helper and _loader_in(reach, *helper, depth - 1)


def _loader_in(reach: Reach, module: Module, helper: Definition, depth: int) -> str | None:
    """A helper that keeps what it loads is a cache, which holds the old model anyway."""
    is_a_cache = helper.usage.declared or any("cache" in name for name in helper.decorators)
    for result in () if is_a_cache else _results_of(module, helper):
        model = before_housekeeping(result.items[0] if isinstance(result, ir.Display) and result.items else result)
        name = model.id if isinstance(model, ir.Name) else None
        sources = [value for _, value in module.assigned_to(helper, name)] if name else [model]
        loaders = [loader_of(reach, Site(module, helper), source, depth) for source in sources]
        if any(loaders) or f"{name}.load_state_dict" in helper.usage.calls:
            return next(filter(None, loaders), helper.name)
    return None


def _results_of(module: Module, function: Definition) -> list[ir.Expr]:
    """Empty where it has several ways out, of which one may be a cached model."""
    returns = [each for each in statements_of(Site(module, function)) if isinstance(each, ir.Return)]
    return [each.value for each in returns if each.value and len(returns) == 1]


def may_have_weights(cls: str) -> bool:
    if cls.startswith(HUBS):
        return kinds.is_model_name(cls) or "Pipeline" in cls
    return not any(word in cls.lower() for word in _WITHOUT_WEIGHTS)


def names_a_device(site: Site, value: ir.Expr) -> bool:
    """Unlike `.to(torch.float16)`, `.to("cpu")` and `device=-1`."""
    calls = [node for node in ir.walk(value) if isinstance(node, ir.Call)]
    given = [each.value for call in calls for each in call.arguments if each.keyword in ("device", "device_map")]
    moves = (each for call in calls if ir.called_name(call) == "to" for each in call.arguments[:1])
    given += [each.value for each in moves if not each.keyword and "dtype" not in ir.path_of(each.value)]
    return "cuda" in map(ir.called_name, calls) or not all(_is_no_card(site, each) for each in given)


def _is_no_card(site: Site, device: ir.Expr) -> bool:
    if isinstance(device, ir.Name):
        scope = site.scope if site.scope and device.id in site.scope.usage.writes else None
        is_given = site.scope is not None and device.id in site.scope.parameters
        values = [value for _, value in site.module.assigned_to(scope, device.id) if not is_given]
        return bool(values) and all(not isinstance(each, ir.Name) and _is_no_card(site, each) for each in values)
    literals = {node.value for node in ir.walk(device) if isinstance(node, ir.Literal)} - {""}
    is_a_type = (ir.dotted(device) or "").startswith("torch.")
    return is_a_type or (bool(literals) and literals <= {"cpu", "meta", -1, None})
