"""TML308: a large value that nothing reads again stays bound while memory peaks."""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.checks.candidates import (
    Candidate,
    Dismissed,
    Verdict,
    by_route,
    finding,
    frames_of,
    is_here,
    step,
    tests_around,
)
from torchmemlint.checks.idle_models import idle_models
from torchmemlint.checks.liveness import is_read_after
from torchmemlint.checks.model_swaps import old_weights_finding, swaps
from torchmemlint.checks.scale import first_move, is_an_application, is_from_a_hub, looks_large
from torchmemlint.checks.wishes import wish
from torchmemlint.flow.semantics.reach import packages_of
from torchmemlint.flow.semantics.slots import has_weights
from torchmemlint.flow.semantics.tensor_calls import device_of
from torchmemlint.flow.state.events import (
    Binding,
    OutsideCall,
    Replacement,
)
from torchmemlint.flow.state.graph import Link, Node
from torchmemlint.flow.state.places import GuardKind, Place
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    PLAIN,
    Const,
    Data,
    Device,
    Holder,
    Instance,
    options_of,
)
from torchmemlint.index.project import Index
from torchmemlint.syntax import ir

_LANGUAGE_HEADS = ("CausalLM", "LMHead", "MaskedLM", "Seq2SeqLM", "ConditionalGeneration")
_FEW_CLASSES = 256
_SCORES_COST = (
    "The scores of every position stay while their gradient is made, which is where a language model's memory peaks."
)


def check_outline(index: Index) -> Iterator[Verdict]:
    yield from swaps(index)
    yield from idle_models(index)


def check(run: Run) -> Iterator[Verdict]:
    reported: set[ir.Node] = set()
    losses = _sequence_losses(run) if run.events.bindings else {}
    for group in by_route(run, run.events.bindings, lambda binding: binding.place):
        for binding in {binding.name: binding for binding in group}.values():
            loss = _last_before(binding, losses.get(binding.data.node, [])) if is_here(run, binding.place) else None
            if loss is None and is_here(run, binding.place) and _has_a_language_models_scores(run, binding):
                if binding.data.made.node not in reported:
                    yield _whole_output_bound(binding)
                reported.add(binding.data.made.node)
            if loss is None or loss.place.node in reported:
                continue
            if binding.frame.function is not None and binding.name in binding.frame.function.parameters:
                yield Dismissed("TML308", binding.place, f"the caller holds `{binding.name}` too")
            elif is_read_after(binding.place, binding.name):
                yield Dismissed("TML308", binding.place, f"`{binding.name}` is read again")
            else:
                reported.add(loss.place.node)
                yield _bound_through_backward(run, binding, loss)
    for *_, event in by_route(run, run.events.replacements, lambda event: event.place):
        if not (is_here(run, event.place) and _is_second_model(run, event)):
            continue
        if event.place.loops and GuardKind.ABSENT in event.place.guards_within(event.place.loops[-1]):
            yield Dismissed("TML308", event.place, "it is loaded only while there is none")
        elif _was_moved_to_the_host(run, event):
            yield Dismissed("TML308", event.place, "the old model has left the device by then")
        elif _is_built_on_the_host(run, event):
            yield Dismissed("TML308", event.place, "the new model goes to the device only once the old one is dropped")
        elif getattr(event.new, "origin", "") == "copy.deepcopy" and not (
            looks_large(run) or (_keeps_the_best(event.place) and not is_an_application(run))
        ):
            yield Dismissed("TML308", event.place, "nothing shows that the model that is copied is large")
        elif isinstance(event.new, Instance) and not event.holder.is_foreign and not looks_large(run):
            yield Dismissed("TML308", event.place, "nothing shows that the model that is built again is large")
        else:
            yield _old_model(event)
    yield from map(_old_model, _snapshots_over_older_ones(run))
    yield from _skipped_backward_passes(run)


def _was_moved_to_the_host(run: Run, event: Replacement) -> bool:
    moves = (call for call in run.events.outside_calls if call.receiver is event.old and call.name in ("to", "cpu"))
    return any(call.name == "cpu" or device_of(call.arguments.get(0, "device")) is Device.HOST for call in moves)


def _is_built_on_the_host(run: Run, event: Replacement) -> bool:
    """As a constructor's own part, or by `net = load(path)` with no device named, and then `net.to(device)`."""
    place = event.place
    if place.in_constructor and isinstance(event.new, Instance):
        return True
    loading = next((call.arguments for call in run.events.outside_calls if call.result is event.new), None)
    if loading is not None and (loading.spread or not loading.keywords.keys().isdisjoint(("device", "device_map"))):
        return False
    move = first_move(run, [event.new])
    return move is not None and move.time > place.time


def _skipped_backward_passes(run: Run) -> Iterator[Verdict]:
    """`if loss.isfinite(): loss.backward()` leaves the whole graph of a bad batch to the next forward pass."""
    for *_, backward in by_route(run, run.events.backwards, lambda backward: backward.place):
        place = backward.place
        loop = place.iterations[-1].loop if place.iterations else None
        if loop is None or loop.start is None or loop.call_depth != len(place.calls) or not is_here(run, place):
            continue
        body = list(ir.statements_in(getattr(loop.start.statement, "body", [])))
        skip = next((each for each in body if isinstance(each, ir.If) and _skips(each, place.node)), None)
        if skip is not None and loop.is_long and not any(isinstance(each, ir.Delete) for each in body):
            found = finding(
                "TML308",
                "note",
                place.module,
                skip.test,
                "Where this skips the backward pass, the loss keeps its whole graph into the next forward pass.",
                "After a batch with a loss that is not finite, two sets of activations are there at once.",
                "Delete the loss and the model's outputs on the path that skips.",
                [step(place, "only this frees the activations")],
            )
            yield Candidate(skip.test, found)


def _skips(branch: ir.If, backward: ir.Node) -> bool:
    """A test for NaN or infinity, after which the loop may go on without the backward pass."""
    if not any(ir.called_name(node) in ("isnan", "isinf", "isfinite") for node in ir.walk(branch.test)):
        return False
    arms = [arm for arm in (branch.body, branch.orelse) if not any(ir.is_inside(backward, each) for each in arm)]
    ends = [arm[-1].kind if arm and isinstance(arm[-1], ir.Jump) else "" for arm in arms]
    if len(arms) == 1:
        leaves = any(
            isinstance(node, ir.Return) or ir.called_name(node) in ("exit", "backward") for node in ir.walk(arms[0])
        )
        return ends[0] in ("", "continue") and not leaves
    return branch.end <= backward.start and "continue" in ends


def _snapshots_over_older_ones(run: Run) -> Iterator[Replacement]:
    """`self.best = deepcopy(model.state_dict())`, in a method that runs whenever the score improves."""
    copies = [call for call in run.events.outside_calls if call.name == "copy.deepcopy" and has_weights(call.result)]
    written: set[tuple[Holder, str]] = set()
    for write in run.events.attribute_writes if copies else ():
        place, holder, name = write.place, write.holder, write.target.name
        is_first, is_replaced = (holder, name) not in written, isinstance(holder, Instance) and holder.is_foreign
        written.add((holder, name))
        if is_first and is_replaced and is_here(run, place) and _keeps_the_best(place):
            made_here = (call for call in copies if place.statement in [at.statement for at in frames_of(call.place)])
            if isinstance(copy := next((call.result for call in made_here), None), Holder):
                yield Replacement(place, holder, write.target, holder, copy)


def _keeps_the_best(place: Place) -> bool:
    """It is under a test of whether one number has passed another."""
    compared = (node for node in ir.walk(tests_around(place)) if isinstance(node, ir.Compare))
    return any(
        node.operator.startswith(("Less", "Greater")) and not isinstance(node.right, ir.Literal) for node in compared
    )


def _sequence_losses(run: Run) -> dict[Node | None, list[OutsideCall]]:
    """The losses over scores for each position of each sequence, a vocabulary's worth, by what holds those scores.

    Cross-entropy saves their logarithm and not the scores themselves, so dropping them frees them.
    """
    losses: dict[Node | None, list[OutsideCall]] = {}
    for call in filter(_takes_scores, run.events.outside_calls):
        for scores in options_of(call.arguments.get(0, "input") or PLAIN):
            # What a model returns as `.view(-1, classes)` is a classifier's; a sequence is flattened beside its loss.
            if isinstance(scores, Data) and scores.is_flattened and scores.made.function is call.place.function:
                for node in _views_behind(scores):
                    losses.setdefault(node, []).append(call)
    return losses


def _last_before(binding: Binding, losses: list[OutsideCall]) -> OutsideCall | None:
    since = binding.data.made.time
    return next((call for call in reversed(losses) if since <= call.place.time < binding.place.time), None)


def _views_behind(scores: Data) -> list[Node]:
    """Its node, and those of what it was rearranged from, back to the model's output."""
    found = [scores.node] if scores.node else []
    for node in found:
        if node.link in (Link.LIGHT, Link.SAME, Link.PART, Link.FIELD):
            found += node.parents
    return found


def _takes_scores(call: OutsideCall) -> bool:
    """It is cross-entropy, or a criterion of unknown kind that is given scores and targets and gives the loss."""
    criterion = call.receiver
    if call.name != "__call__" or not isinstance(criterion, Data):
        return call.name.endswith("functional.cross_entropy")
    is_loss = isinstance(call.result, Data) and call.result.node is not None and bool(call.result.node.backwards)
    is_of_that_kind = criterion.origin.endswith(".CrossEntropyLoss") or (not criterion.origin and is_loss)
    return is_of_that_kind and len(call.arguments.values if criterion.origin else call.arguments.positional) == 2


def _scores_a_vocabulary(run: Run, loss: OutsideCall) -> bool:
    """Unlike a tagger's or a classifier's few classes. The last layer shows it, or `logits.view(-1, num_labels)`."""
    layers = [call for call in run.events.outside_calls if call.name == "torch.nn.Linear"]
    outputs = layers[-1].arguments.get(1, "out_features") if layers else None
    if (
        isinstance(outputs, Const)
        and isinstance(outputs.value, int)
        and outputs.value > 0
        and layers[-1].place.in_constructor
    ):
        return outputs.value > _FEW_CLASSES
    scores = loss.arguments.source_of(loss.arguments.get(0, "input"))
    width = scores.arguments[-1].value if isinstance(scores, ir.Call) and scores.arguments else None
    if width is not None and ir.path_of(width).endswith(("labels", "classes", "choices")):
        return False
    if width is not None and "vocab" in ir.path_of(width).lower():
        return True
    # Small models have small vocabularies. Only a file that stands alone need not show a large language model.
    index = run.index
    if looks_large(run) or "transformers" in packages_of(index.checked):
        return index.is_called_anywhere(("from_pretrained", "Embedding")) or not any(index.scripts())
    return not any(index.scripts()) and not any(index.imported_modules(index.checked))


def _bound_through_backward(run: Run, binding: Binding, loss: OutsideCall) -> Candidate:
    place = binding.place
    is_sure = loss.name != "__call__" or bool(getattr(loss.receiver, "origin", ""))
    found = finding(
        "TML308",
        "warning" if is_sure and _scores_a_vocabulary(run, loss) else "note",
        place.module,
        place.statement,
        f"`{binding.name}` is not read after the loss, but stays bound through this backward pass.",
        _SCORES_COST,
        f"Add `del {binding.name}` before the backward pass.",
        [
            step(binding.data.forward or loss.place, "it is made here"),
            step(loss.place, "it is last read here"),
            step(place, "it is still held here"),
        ],
    )
    return Candidate(place.node, found, [wish("delete_before", binding.place.statement, name=binding.name)])


def _has_a_language_models_scores(run: Run, binding: Binding) -> bool:
    """`outputs = model(**batch)`, of which only `outputs.loss` was wanted, and that has been taken out."""
    output, place, name = binding.data, binding.place, binding.name
    loss = output.fields.get("loss")
    if not (isinstance(loss, Data) and loss.node and loss.node.backwards) or "logits" in output.fields:
        return False
    models = (forward.model for forward in run.events.forwards if forward.place is output.forward)
    imported = " ".join(place.module.outline.imports)
    classes = (getattr(model, "origin", "") or imported for model in models if model.is_module)
    return (
        any(head in name for name in classes for head in _LANGUAGE_HEADS)
        and not ir.contains(place.statement, ir.Name(0, 0, name))
        and not is_read_after(place, name)
    )


def _whole_output_bound(binding: Binding) -> Candidate:
    place = binding.place
    found = finding(
        "TML308",
        "note",
        place.module,
        place.statement,
        f"`{binding.name}` holds the model's logits through this backward pass, though only its loss is read.",
        _SCORES_COST,
        f"Add `del {binding.name}` before the backward pass.",
        [step(binding.data.made, "it is made here"), step(place, "it is still held here")],
    )
    return Candidate(place.node, found, [wish("delete_before", place.statement, name=binding.name)])


def _is_second_model(run: Run, event: Replacement) -> bool:
    """Weights are loaded or copied afresh, and not from the old ones, into a variable that still has the old."""
    new, statement = event.new, event.place.statement
    if isinstance(event.target, ir.Name) and event.old in run.events.parameters.values():
        return False  # The caller still has it, and it may be only the model's name.
    is_fresh = (
        isinstance(statement, ir.Assign)
        and not isinstance(statement.value, ir.Attribute)
        and new.time > event.old.time
        and not any(getattr(owner, "origin", "").startswith("torch.nn.Parameter") for owner in new.lineage())
        and not ir.contains(statement.value, event.target)
    )
    is_loaded = isinstance(new, Data) and (not new.origin.startswith("torch.nn.") and bool(new.origin))
    is_restored = any(call.name == "load_state_dict" and call.receiver is new for call in run.events.outside_calls)
    is_repeated = any(loop.is_long for loop in event.place.loops) or event.holder.is_foreign or event.old.is_foreign
    is_swapped_in = (
        isinstance(event.holder, Instance)
        and not event.holder.is_module
        and any(loop.is_long for loop in event.place.loops)
    )
    return is_fresh and is_repeated and (is_loaded or is_restored or is_swapped_in) and not new.is_foreign


def _old_model(event: Replacement) -> Candidate:
    found = old_weights_finding(event.place.module, event.place.statement, event.target, is_from_a_hub(event.new))
    return Candidate(event.target, found)
