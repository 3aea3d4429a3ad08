"""What the models that build a layer show about how it is run."""

from __future__ import annotations

from torchmemlint.flow.semantics.operations import GRAD_OFF
from torchmemlint.index.classes import ClassInfo
from torchmemlint.index.project import Index
from torchmemlint.syntax.outline import last_name


def runs_without_grad(index: Index, layer: ClassInfo, inner: tuple[ClassInfo, ...] = ()) -> bool:
    """Every model that has it turns grad off for its whole `forward`, as those with a key-value cache do."""
    forward, builder = layer.method("forward"), layer.method("__init__")
    if forward and any(last_name(each) in GRAD_OFF for each in forward.definition.decorators):
        return True
    classes = (index.class_of(*site) for site in index.callers(*builder)) if builder else ()
    owners = [cls for cls in classes if cls and cls.method("forward") and cls not in (layer, *inner)]
    return bool(owners) and all(runs_without_grad(index, owner, (layer, *inner)) for owner in owners)
