"""What the models that build a layer, and the code that is given a model, show about how it is run."""

from __future__ import annotations

from torchmemlint.flow.semantics.evidence import is_no_grad_block
from torchmemlint.flow.semantics.operations import GRAD_OFF
from torchmemlint.flow.state.run import Run
from torchmemlint.index.classes import ClassInfo
from torchmemlint.index.project import Index
from torchmemlint.model.options import UnanalysableSource
from torchmemlint.syntax import ir
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition, last_name


def is_called_without_grad(index: Index, method: Definition) -> bool:
    """Something calls a method of this name on a model that it is given, in a file that turns grad off."""
    users = (module for module, _ in index.attribute_users(method.name, index.checked))
    return any(module is not index.checked and _turns_grad_off(module) for module in users)


def is_left_over(run: Run) -> bool:
    """The run is of a function that nothing calls, in a project that is run through scripts of its own."""
    root, index = run.start.root, run.index
    if root is None or root.parent is not None or root.decorators or any(index.callers(run.start.module, root)):
        return False
    return any(module is not run.start.module for module in index.scripts())


def _turns_grad_off(module: Module) -> bool:
    return any(_names_grad_off(module, scope) for scope, _ in module.outline.scopes())


def callers_turn_grad_off(index: Index, module: Module, function: Definition) -> list[bool]:
    """For each possible caller, whether it does so around the call. With none, the file's own statements stand in."""
    sites = list(index.callers(module, function))
    # A class body may wrap its method, as in `sample = torch.no_grad()(_sample)`.
    wrapper = function.parent if function.parent and function.name in function.parent.usage.reads else None
    # `getattr(self, f"{mode}_epoch")()` may call any method.
    siblings = function.parent.children if function.parent else []
    dispatchers = (each.usage.calls for each in siblings if "getattr()" in each.usage.calls)
    is_dispatched = any(last_name(path) in (*GRAD_OFF, "set_grad_enabled") for calls in dispatchers for path in calls)
    return [_is_off_around(*site, function.name) for site in sites] or [
        is_dispatched or _names_grad_off(module, wrapper)
    ]


def _is_off_around(module: Module, scope: Definition | None, name: str) -> bool:
    if not _names_grad_off(module, scope):
        return False
    try:
        statements = list(ir.statements_in(module.body(scope)))
    except UnanalysableSource:
        return False
    blocks = list(filter(is_no_grad_block, statements))
    mentioned = (getattr(node, "id", getattr(node, "name", "")) for node in ir.walk(blocks))
    # With no block, it is a decorator or `set_grad_enabled(False)`, which hold for all of the caller.
    return not blocks or name in mentioned


def _names_grad_off(module: Module, scope: Definition | None) -> bool:
    """Around its own code: the decorators of the functions in it are for those."""
    usage, inner = module.outline.usage_of(scope), scope.children if scope else module.outline.definitions
    paths = usage.calls.difference(*(each.decorators for each in inner)).union(scope.decorators if scope else ())
    is_switched_off = "set_grad_enabled" in map(last_name, usage.switched_off)
    return is_switched_off or any(last_name(path) in GRAD_OFF for path in paths)


def runs_without_grad(index: Index, layer: ClassInfo, inner: tuple[ClassInfo, ...] = ()) -> bool:
    """Every model that has it turns grad off for its whole `forward`, as those with a key-value cache do."""
    forward, builder = layer.method("forward"), layer.method("__init__")
    if forward and any(last_name(each) in GRAD_OFF for each in forward.definition.decorators):
        return True
    classes = (index.class_of(*site) for site in index.callers(*builder)) if builder else ()
    owners = [cls for cls in classes if cls and cls.method("forward") and cls not in (layer, *inner)]
    return bool(owners) and all(runs_without_grad(index, owner, (layer, *inner)) for owner in owners)
