"""For TML104: signs that a model takes a gradient inside its forward pass, and so needs grad on in evaluation."""

from __future__ import annotations

from torchmemlint.flow.semantics import evidence, kinds
from torchmemlint.flow.state.events import (
    Forward,
)
from torchmemlint.flow.state.places import Loop
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    TRUE,
    Data,
    Holder,
    Instance,
    truth,
)
from torchmemlint.syntax.outline import Definition, last_name


def may_differentiate_its_input(run: Run, model: Holder) -> bool:
    """It takes a gradient inside itself, as for surface normals or forces, or is unknown and some model here does."""
    if isinstance(model, Instance):
        found = model.cls.method("forward")
        return found is not None and _takes_a_gradient(found.definition)
    if not isinstance(model, Data) or model.origin:
        return False
    for module, method in run.index.sites_calling("grad"):
        cls = run.index.class_of(module, method)
        if method is None or cls is None or not kinds.is_model_class(cls) or evidence.has_no_parameters(cls):
            continue
        if _takes_a_gradient(method) and not any(last_name(path) in ("backward", "enable_grad") for path in cls.calls):
            return True
    return False


def _takes_a_gradient(method: Definition) -> bool:
    names = set(map(last_name, method.usage.calls))
    is_of_an_input = method.name == "forward" or any(
        f"{name}.requires_grad_" in method.usage.calls for name in method.parameters
    )
    return is_of_an_input and names >= {"grad", "requires_grad_"} and "enable_grad" not in names


def sets_a_batch_to_require_grad(run: Run, forward: Forward, loop: Loop | None) -> bool:
    """For a gradient that a model out of sight takes. Before one that is known to take none, it is only a habit."""
    if not isinstance(forward.model, Data) or forward.model.origin:
        return False
    events = run.events
    written = [(each.holder, each.value) for each in events.attribute_writes if each.target.name == "requires_grad"]
    calls = (call for call in events.outside_calls if call.name == "requires_grad_")
    called = [(call.receiver, call.arguments.get(0, "requires_grad") or TRUE) for call in calls if call.receiver]
    is_set = any(loop in tensor.varies and truth(flag) is not False for tensor, flag in (*written, *called))
    return is_set and run.index.is_called_anywhere(["grad"])
