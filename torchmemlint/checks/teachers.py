"""For TML104: models that a backward pass goes through, though nothing trains them."""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.checks.candidates import by_route, frames_of
from torchmemlint.checks.loading import before_housekeeping
from torchmemlint.checks.scale import is_from_a_hub, is_part_of_a_model
from torchmemlint.flow.semantics.frameworks import framework_of
from torchmemlint.flow.semantics.models import EVALUATING
from torchmemlint.flow.semantics.operations import ENCODING_METHODS
from torchmemlint.flow.state.events import Forward
from torchmemlint.flow.state.graph import Certainty, ancestors
from torchmemlint.flow.state.places import Place
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    NONE,
    Data,
    Holder,
    Instance,
    Role,
    contents,
    items_of,
    lineage_of,
    named_attribute,
    nodes_in,
    options_of,
    parts_of,
)
from torchmemlint.index.classes import ClassInfo, own_path
from torchmemlint.syntax import ir
from torchmemlint.syntax.outline import is_under, last_name, steps_of

_HARMLESS_FIELDS = frozenset({EVALUATING, "config"})
_LISTING = ("parameters", "named_parameters")
_ONLY_RUNNING = ENCODING_METHODS | {"__call__", "encode", "decode", "to", "cuda", "half", "float", "bfloat16", "eval"}


def is_teacher(run: Run, forward: Forward) -> bool:
    """A copy, or an evaluating or pretrained model, whose gradients no optimizer applies, and that passes none on."""
    stepped = [optimizer for _, optimizer in run.events.optimizer_steps]
    owners = [each.owner if isinstance(each, Data) and each.role is Role.OPTIMIZER else None for each in stepped]
    related = [
        owner is None or owner in forward.model.lineage() or forward.model in owner.lineage() for owner in owners
    ]
    entries = [item for value in forward.inputs if isinstance(value, Data) for item in items_of(value)]
    takes_graph = any(node.certainty for node in nodes_in([*forward.inputs, *entries]))
    is_a_copy = isinstance(forward.model, Data) and ir.called_name(forward.model.made.node) == "deepcopy"
    is_built_in_sight = is_a_copy or not forward.model.is_foreign or bool(getattr(forward.model, "origin", ""))
    is_left_out = (forward.evaluating or is_a_copy) and is_built_in_sight and not any(related)
    return bool(owners) and not takes_graph and (is_left_out or _is_only_borrowed(run, forward))


def _is_only_borrowed(run: Run, forward: Forward) -> bool:
    """A pretrained or evaluating model that is only made, moved and run, while the weights of another are listed."""
    model, calls = forward.model, run.events.outside_calls
    if any(each.is_foreign or each.escaped for each in model.lineage()) or is_part_of_a_model(model):
        return False
    if not (_is_a_plain_own_model(forward) or _is_an_untouched_librarys_model(forward)):
        return False
    allowed = _ONLY_RUNNING | {"load_state_dict"} if forward.evaluating else _ONLY_RUNNING
    outside = [call for call in calls if not call.place.inside_model and not _is_in_its_constructor(call.place, model)]
    is_asked = any(model in lineage_of(call.receiver or NONE) and call.name not in allowed for call in outside)
    values = [value for call in outside for value in call.arguments.values]
    given = (each for value in values for each in (*options_of(value), *contents(value), *parts_of(value)))
    is_handed_on = any(model in lineage_of(each) for each in given)
    return any(call.name in _LISTING for call in calls) and not (is_asked or is_handed_on)


def _is_a_plain_own_model(forward: Forward) -> bool:
    """It is in evaluation mode, and has no method that could list its weights in a call that was not followed."""
    model = forward.model
    if not (forward.evaluating and isinstance(model, Instance) and model.initialised and model.owner is None):
        return False
    methods = (method for _, method in model.cls.methods() if method.name != "__init__")
    return not any(last_name(path) in _LISTING for method in methods for path in method.usage.calls)


def _is_an_untouched_librarys_model(forward: Forward) -> bool:
    model = forward.model
    # A pipeline's `encode_prompt` runs all of its text encoders.
    others = [name for name in map(str, model.owner.fields if model.owner else ()) if name.startswith("text_encoder_")]
    is_a_librarys = is_from_a_hub(model) or (forward.evaluating and bool(getattr(model, "origin", "")))
    is_one_of_several = bool(others) and model.attribute == "text_encoder"
    return is_a_librarys and _HARMLESS_FIELDS.issuperset(model.fields) and not is_one_of_several


def _is_in_its_constructor(place: Place, model: Holder) -> bool:
    classes = (frame.function.parent for frame in frames_of(place) if frame.function and frame.in_constructor)
    return isinstance(model, Instance) and model.cls.definition in classes


def is_left_out_under_lightning(run: Run, forward: Forward) -> bool:
    """`configure_optimizers` lists the weights of other attributes, and no code has a way to reach this one's."""
    owner, name = named_attribute(forward.model) or (None, "")
    listing = owner.cls.method("configure_optimizers") if owner and framework_of(owner.cls) else None
    if owner is None or listing is None or any(node.certainty for node in nodes_in(forward.inputs)):
        return False
    cls, method = owner.cls, listing.definition
    lists = [steps_of(path) for path in method.usage.calls if last_name(path) in _LISTING]
    are_of_parts = all(steps[0] == method.receiver and steps[2:] and cls.writers(steps[1]) for steps in lists)
    if not (lists and are_of_parts and _is_only_run(cls, name)) or any(run.index.subclasses(cls)):
        return False
    return not (any(run.index.attribute_users(name, cls.module)) or _may_walk_all_weights(run, cls))


def _is_only_run(cls: ClassInfo, name: str) -> bool:
    """Its class makes it in place, and then only runs it, sets its mode and reads its settings."""
    made = [value for module, method in cls.writers(name) for _, value in module.assigned_to(method, f"self.{name}")]
    paths = (own_path(method, it) for _, method in cls.methods() for it in (*method.usage.reads, *method.usage.calls))
    uses = [steps_of(path) for path in paths if path and is_under(path, name)]
    is_handed_on = any(f"self.{name}" in method.usage.reads for _, method in cls.methods())
    is_plain = all(_ONLY_RUNNING.union(_HARMLESS_FIELDS).issuperset(steps[1:2]) for steps in uses)
    return len(made) == 1 and isinstance(before_housekeeping(made[0]), ir.Call) and is_plain and not is_handed_on


def _may_walk_all_weights(run: Run, cls: ClassInfo) -> bool:
    """To freeze or to train some of them, without naming the attribute."""
    walks = any(
        f"self.{name}" in cls.calls
        for name in (*_LISTING, "apply", "requires_grad_", "freeze", "modules", "children", "named_children")
    )
    is_handed_on = any(
        method.receiver in method.usage.reads for _, method in cls.methods() if method.name != "__init__"
    )
    return walks or is_handed_on or "getattr" in cls.calls or run.index.is_named_elsewhere("BaseFinetuning")


def teachers_in_forward(run: Run) -> Iterator[Place]:
    """A model runs a part that it keeps in evaluation mode, and then uses only the result's values."""
    root, cls = run.start.root, run.index.class_of(run.start.module, run.start.root)
    if root is None or cls is None or root.name != "forward":
        return
    names = (last_name(path) for _, method in cls.methods() for path in method.usage.paths())
    if any("requires_grad" in name or "freeze" in name or name == "detach_" for name in names):
        return
    calls = (call for call in run.events.outside_calls if call.name == "__call__" and not call.place.calls)
    for first, *_ in by_route(run, calls, lambda call: call.place):
        part = first.receiver
        if not isinstance(part, Holder) or any(each.frozen for each in part.lineage()):
            continue
        if f"self.{part.attribute}.eval" not in cls.calls or f"self.{part.attribute}.train" in cls.calls:
            continue
        nodes = [node for node in nodes_in([first.result]) if node.certainty >= Certainty.LIKELY]
        is_cut = not set(nodes).isdisjoint(ancestors(run.events.detached))
        kept = ancestors(nodes_in(write.value for write in run.events.attribute_writes))
        is_wanted = any(node.returned or node.escapes or node.backwards for node in nodes)
        if is_cut and not is_wanted and set(nodes).isdisjoint(kept):
            yield first.place


def is_a_trainers_teacher(run: Run, forward: Forward) -> bool:
    """Hugging Face's Trainer optimizes only the model that it passes in. Whoever built this one may have frozen it."""
    trainer, name = named_attribute(forward.model) or (None, "model")
    if trainer is None or name == "model" or trainer.is_module or not framework_of(trainer.cls):
        return False
    is_plain_data = not any(node.certainty for node in nodes_in(forward.inputs))
    is_evaluated = forward.evaluating or f"self.{name}.eval" in trainer.cls.calls
    return is_plain_data and is_evaluated and f"self.{name}.train" not in trainer.cls.calls
