"""What the models that build a layer, and the code that is given a model, show about how it is run."""

from __future__ import annotations

from torchmemlint.flow.semantics.operations import GRAD_OFF
from torchmemlint.index.classes import ClassInfo
from torchmemlint.index.project import Index
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition, last_name


def is_called_without_grad(index: Index, method: Definition) -> bool:
    """Something calls a method of this name on a model that it is given, in a file that turns grad off."""
    users = (module for module, _ in index.attribute_users(method.name, index.checked))
    return any(module is not index.checked and _turns_grad_off(module) for module in users)


def _turns_grad_off(module: Module) -> bool:
    calls = (path for _, usage in module.outline.scopes() for path in usage.calls)
    decorators = (name for definition in module.outline.definitions for name in definition.decorators)
    return any(last_name(path) in GRAD_OFF for path in (*calls, *decorators))


def runs_without_grad(index: Index, layer: ClassInfo, inner: tuple[ClassInfo, ...] = ()) -> bool:
    """Every model that has it turns grad off for its whole `forward`, as those with a key-value cache do."""
    forward, builder = layer.method("forward"), layer.method("__init__")
    if forward and any(last_name(each) in GRAD_OFF for each in forward.definition.decorators):
        return True
    classes = (index.class_of(*site) for site in index.callers(*builder)) if builder else ()
    owners = [cls for cls in classes if cls and cls.method("forward") and cls not in (layer, *inner)]
    return bool(owners) and all(runs_without_grad(index, owner, (layer, *inner)) for owner in owners)
