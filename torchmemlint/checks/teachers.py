"""For TML104: models that a backward pass goes through, though nothing trains them."""

from __future__ import annotations

from torchmemlint.checks.scale import is_from_a_hub, is_part_of_a_model
from torchmemlint.flow.semantics.frameworks import framework_of
from torchmemlint.flow.semantics.models import EVALUATING
from torchmemlint.flow.semantics.operations import ENCODING_METHODS
from torchmemlint.flow.state.events import Forward
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import Data, Role, contents, items_of, named_attribute, nodes_in
from torchmemlint.syntax import ir

_HARMLESS_FIELDS = frozenset({EVALUATING, "config"})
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


def is_a_trainers_teacher(run: Run, forward: Forward) -> bool:
    """Hugging Face's Trainer optimizes only the model that it passes in. Whoever built this one may have frozen it."""
    trainer, name = named_attribute(forward.model) or (None, "model")
    if trainer is None or name == "model" or trainer.is_module or not framework_of(trainer.cls):
        return False
    is_plain_data = not any(node.certainty for node in nodes_in(forward.inputs))
    return is_plain_data and f"self.{name}.eval" in trainer.cls.calls and f"self.{name}.train" not in trainer.cls.calls
