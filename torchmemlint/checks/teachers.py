"""For TML104: models that a backward pass goes through, though nothing trains them."""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.checks.candidates import by_route
from torchmemlint.checks.scale import is_from_a_hub, is_part_of_a_model
from torchmemlint.flow.semantics.frameworks import framework_of
from torchmemlint.flow.semantics.models import EVALUATING
from torchmemlint.flow.semantics.operations import ENCODING_METHODS
from torchmemlint.flow.state.events import Forward
from torchmemlint.flow.state.graph import Certainty, ancestors
from torchmemlint.flow.state.places import Place
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import Data, Holder, Role, contents, items_of, named_attribute, nodes_in
from torchmemlint.index.classes import ClassInfo, own_path
from torchmemlint.syntax import ir
from torchmemlint.syntax.outline import Definition, is_under, steps_of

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
    """A pretrained model that is loaded, moved and run, and nothing else, while the weights of another are listed."""
    model, calls = forward.model, run.events.outside_calls
    if not is_from_a_hub(model) or any(each.is_foreign or each.escaped for each in model.lineage()):
        return False
    # A pipeline's `encode_prompt` runs all of its text encoders.
    others = [name for name in map(str, model.owner.fields if model.owner else ()) if name.startswith("text_encoder_")]
    if not _HARMLESS_FIELDS.issuperset(model.fields) or (others and model.attribute == "text_encoder"):
        return False
    is_asked = any(call.receiver is model and call.name not in _ONLY_RUNNING for call in calls)
    is_handed_on = any(model in contents(value) for call in calls for value in call.arguments.values)
    lists_weights = any(call.name in ("parameters", "named_parameters") for call in calls)
    return lists_weights and not (is_asked or is_handed_on or is_part_of_a_model(model))


def is_left_out_under_lightning(run: Run, forward: Forward) -> bool:
    """`configure_optimizers` lists the weights of other attributes, and nothing else touches this one's."""
    owner, name = named_attribute(forward.model) or (None, "")
    listing = owner.cls.method("configure_optimizers") if owner and framework_of(owner.cls) else None
    if owner is None or listing is None or any(node.certainty for node in nodes_in(forward.inputs)):
        return False
    method = listing.definition
    if method.receiver in method.usage.reads or any(each.children for each in method.with_inner()):
        return False
    own = [steps_of(path) for path in filter(None, (own_path(method, it) for it in method.usage.paths()))]
    listed = {steps[0] for steps in own if steps[-1] in _LISTING and len(steps) > 1}
    calls = (own_path(method, path) for path in method.usage.calls)
    has_helpers = any(path and "." not in path for path in calls)
    is_by_the_list = _are_lists_in_sight(method) and not has_helpers and all(steps[0] != name for steps in own)
    return bool(listed) and is_by_the_list and _is_only_run(owner.cls, name)


def _are_lists_in_sight(method: Definition) -> bool:
    """It hands no attribute on that may be a list of weights from elsewhere, such as `self.groups`."""
    handed_on = (own_path(method, path) or "" for path in method.usage.reads)
    return not any("param" in path.rpartition(".")[2] and "hparams" not in path for path in handed_on)


def _is_only_run(cls: ClassInfo, name: str) -> bool:
    """Its class calls it and sets its mode. It does not list its weights, or make it a part of what is trained."""
    for _, method in cls.methods():
        uses = (own_path(method, path) or "" for path in (*method.usage.reads, *method.usage.calls))
        for steps in (steps_of(path) for path in uses if is_under(path, name)):
            is_handed_on = steps == (name,) and f"{method.receiver}.{name}" in method.usage.reads
            if is_handed_on or not set(_LISTING).isdisjoint(steps):
                return False
    return len(cls.writers(name)) == 1


def teachers_in_forward(run: Run) -> Iterator[Place]:
    """A model runs a part that it keeps in evaluation mode, and then uses only the result's values."""
    root, cls = run.start.root, run.index.class_of(run.start.module, run.start.root)
    if root is None or cls is None or root.name != "forward":
        return
    calls = (call for call in run.events.outside_calls if call.name == "__call__" and not call.place.calls)
    for first, *_ in by_route(run, calls, lambda call: call.place):
        part = first.receiver
        if not isinstance(part, Holder) or any(each.frozen for each in part.lineage()):
            continue
        nodes = [node for node in nodes_in([first.result]) if node.certainty >= Certainty.LIKELY]
        is_evaluated = f"self.{part.attribute}.eval" in cls.calls and f"self.{part.attribute}.train" not in cls.calls
        is_cut = not set(nodes).isdisjoint(ancestors(run.events.detached))
        kept = ancestors(nodes_in(write.value for write in run.events.attribute_writes))
        is_wanted = any(node.returned or node.escapes or node.backwards for node in nodes)
        if is_evaluated and is_cut and not is_wanted and set(nodes).isdisjoint(kept):
            yield first.place


def is_a_trainers_teacher(run: Run, forward: Forward) -> bool:
    """Hugging Face's Trainer optimizes only the model that it passes in. Whoever built this one may have frozen it."""
    trainer, name = named_attribute(forward.model) or (None, "model")
    if trainer is None or name == "model" or trainer.is_module or not framework_of(trainer.cls):
        return False
    is_plain_data = not any(node.certainty for node in nodes_in(forward.inputs))
    return is_plain_data and f"self.{name}.eval" in trainer.cls.calls and f"self.{name}.train" not in trainer.cls.calls
