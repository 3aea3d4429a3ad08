"""Judges a forward pass that no backward pass is seen to reach: how sure that is, and whether it matters."""

from __future__ import annotations

from collections.abc import Iterable

from torchmemlint.checks.callers import fills_in_for_an_evaluator
from torchmemlint.checks.candidates import (
    frames_of,
)
from torchmemlint.checks.retention import denoises, is_too_long_to_backpropagate
from torchmemlint.checks.scale import (
    acts_on_one_observation,
    file_calls,
    is_from_a_hub,
    is_one_layer,
    is_part_of_a_model,
    looks_small,
    program_looks_large,
)
from torchmemlint.flow.semantics.frameworks import SIGNS_OF_BACKWARD
from torchmemlint.flow.semantics.operations import ENCODING_METHODS
from torchmemlint.flow.state.events import (
    Forward,
)
from torchmemlint.flow.state.graph import Certainty, Link, Node, ancestors
from torchmemlint.flow.state.places import Loop, LoopKind, Place
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    Const,
    Data,
    Device,
    Size,
    contents,
    nodes_in,
)
from torchmemlint.index.classes import ADDING
from torchmemlint.syntax import ir
from torchmemlint.syntax.outline import Definition, last_name

_INFERRING = frozenset({"inference", "infer", "predict", "evaluate", "eval", "validate", "valid", "validation"})
_OF_ANY_INPUT = frozenset({"batch", "model", "one", "single", "epoch", "loop", "on", "image", "proba", "all"})
_MADE_UP = frozenset({"torch.rand", "torch.randn", "torch.randint", "torch.zeros", "torch.ones", "torch.empty"})


def is_named_for_inference(function: Definition | None) -> bool:
    """A name alone is worth a note at most."""
    verb, *rest = function.name.strip("_").split("_") if function else [""]
    return verb in _INFERRING and _OF_ANY_INPUT.issuperset(rest)


def _is_under_inference(run: Run, forward: Forward, is_returned: bool) -> bool:
    """It is run by a function that is named for that, has no backward pass, and is no helper of a loss."""
    training = {frame.function for backward in run.events.backwards for frame in frames_of(backward.place)}
    functions = [run.start.root] if is_returned else [frame.function for frame in frames_of(forward.place)]
    return any(is_named_for_inference(function) and function not in training for function in functions)


def _may_be_backpropagated_later(run: Run, nodes: list[Node]) -> bool:
    """By a caller or by unseen code. In a program that has no backward pass anywhere, nothing is."""
    if not any(node.returned or node.escapes for node in nodes):
        return False
    is_program = run.start.root is None or (run.start.step is not None and run.start.step.serves)
    return not is_program or run.index.is_called_anywhere(SIGNS_OF_BACKWARD)


def _only_evaluates(run: Run, forward: Forward) -> bool:
    """A script that puts its model in evaluation mode, and has no sign of training."""
    is_script = run.start.root is None and forward.evaluating and not run.events.backwards
    return is_script and not file_calls(run, SIGNS_OF_BACKWARD)


def _is_switched_to_evaluation_for_it(run: Run, forward: Forward) -> bool:
    """A function on the way calls `.eval()` itself, and has no sign of wanting a gradient or of a training mode."""
    switches = {place.function for place, model in run.events.evaluations if model in forward.model.lineage()}
    for frame in frames_of(forward.place) if forward.evaluating else ():
        if frame.function is not None and frame.function in switches:
            names = set(map(last_name, (*frame.function.usage.calls, *frame.function.usage.writes)))
            hands_it_on = "train" in names and isinstance(frame.statement, ir.Return)
            return names.isdisjoint((*SIGNS_OF_BACKWARD, "requires_grad", "requires_grad_")) and not hands_it_on
    return False


def _is_an_evaluation_step(run: Run, forward: Forward) -> bool:
    """`model.eval()`, and then a method out of sight such as `model.val_step(batch)` or `model.predict(x)`."""
    verb = (ir.called_name(forward.place.node) or "").strip("_").partition("_")[0]
    return verb in (*_INFERRING, "val", "test") and _is_switched_to_evaluation_for_it(run, forward)


def _returns_a_loss(run: Run) -> bool:
    """One number with a graph, as from a perceptual loss or a reward model in evaluation mode."""
    return any(data.size is Size.SCALAR and data.node for data in contents(run.events.result))


def _leads_to(nodes: list[Node], later: Iterable[Node]) -> bool:
    return not set(nodes).isdisjoint(ancestors(later, since=nodes[0].place.time))


def _goes_to_the_host(run: Run, nodes: list[Node]) -> bool:
    """Hardly any loss is backpropagated through a `.cpu()`."""
    moved = nodes_in(call.result for call in run.events.outside_calls if call.name == "cpu")
    return not run.events.backwards and _leads_to(nodes, moved)


def _decodes(run: Run, forward: Forward) -> bool:
    """A model of transformers is given its key-value cache and asked for the next, which training has no use for."""
    given = {each.keyword: each.value for each in getattr(forward.place.node, "arguments", ())}
    is_asked = "past_key_values" in given and getattr(given.get("use_cache"), "value", None) is True
    return is_asked and not run.events.backwards and getattr(run.start.root, "name", "") != "forward"


def _asks_for_grad(forward: Forward) -> bool:
    functions = (frame.function for frame in frames_of(forward.place) if frame.function)
    return any(last_name(path) == "enable_grad" for function in functions for path in function.usage.calls)


def _prepares_a_batch(run: Run, forward: Forward, nodes: list[Node]) -> bool:
    """What this method gives goes into a plain call of a model, other than one of a library's pretrained ones."""
    takers = (other for other in run.events.forwards if other.is_direct)
    inputs = [value for it in takers if it.model is forward.model or not is_from_a_hub(it.model) for value in it.inputs]
    return _leads_to(nodes, nodes_in(inputs))


def _is_detached(run: Run, nodes: list[Node]) -> bool:
    """Its result, or something made from that: the author has met a graph there, and does not want it."""
    return _leads_to(nodes, run.events.detached)


def level_of(run: Run, forward: Forward, nodes: list[Node], loop: Loop | None) -> str:
    """The level, or else the reason for no finding."""
    level = _level_by_use(run, forward, nodes, loop)
    if level != "note":
        return level
    if not forward.is_direct:
        is_a_pass = _is_detached(run, nodes) or _is_an_evaluation_step(run, forward) or _is_given_a_batch(forward)
        return level if is_a_pass else "nothing shows that this method runs the model"
    is_sure = not (getattr(forward.model, "is_guessed", False) or _may_be_backpropagated_later(run, nodes))
    is_large = is_sure and _is_detached(run, nodes) and not is_one_layer(forward.model) and program_looks_large(run)
    return "warning" if is_large else level


def _is_given_a_batch(forward: Forward) -> bool:
    given = (value for value in forward.inputs if isinstance(value, Data))
    return any(data.device is Device.ACCELERATOR or any(loop.over_data for loop in data.varies) for data in given)


def _level_by_use(run: Run, forward: Forward, nodes: list[Node], loop: Loop | None) -> str:
    returned, is_open = any(node.returned for node in nodes), _may_be_backpropagated_later(run, nodes)
    is_sure = any(node.certainty >= Certainty.LIKELY for node in nodes)
    is_over_data = loop is not None and loop.over_data and forward.evaluating
    if not is_sure and not is_over_data and not _is_an_evaluation_step(run, forward):
        return "nothing shows that the call records a graph"
    if not is_sure and ir.is_discarded(forward.place.node, forward.place.statement):
        return "a method that is called for its effect is no forward pass"
    if not is_sure and any(node.certainty >= Certainty.LIKELY for node in nodes_in(forward.inputs)):
        return "the graph starts earlier"
    if not forward.is_direct and _prepares_a_batch(run, forward, nodes):
        return "its result goes into a model, so this method may only prepare the batch"
    if loop is not None and loop.may_lack_a_model and len(forward.inputs) > 1 and not run.events.evaluations:
        return "what is given the whole batch may be a training step"
    if loop is not None and acts_on_one_observation(run, loop):
        return "it acts on one observation, whose graph is small and goes with the next step"
    if loop is not None and forward.evaluating and not (is_open and _asks_for_grad(forward)):
        return "warning" if is_sure and forward.is_direct and not returned else "note"
    is_named = _is_under_inference(run, forward, returned) or ir.called_name(forward.place.node) == "predict_step"
    if (
        is_named
        and (is_open or loop is None)
        and fills_in_for_an_evaluator(run.index, run.start.module, run.start.root)
    ):
        return "it fills in a base class's method, which is called in a file that turns grad off"
    is_unlikely = is_named or _only_evaluates(run, forward)
    if is_open and not is_unlikely and not _returns_a_loss(run):
        is_unlikely = _is_switched_to_evaluation_for_it(run, forward) or _goes_to_the_host(run, nodes)
        is_unlikely |= _decodes(run, forward)
    is_unlikely |= loop is not None and is_too_long_to_backpropagate(run, loop, may_be_a_loss=returned)
    if is_open and (not is_unlikely or _asks_for_grad(forward)):
        return "a caller or unseen code may backpropagate the result"
    if loop is None:
        level = _level_of_one_pass(run, forward, is_named)
        return "note" if level == "warning" and (is_open or not is_sure) else level
    if is_open or loop.may_lack_a_model or (loop.kind is LoopKind.STEP and not forward.is_direct):
        return "note"
    if run.events.backwards and not (loop.over_data or denoises(run, loop)):
        return "the loop is not over data, and the function also trains"
    return (
        "warning"
        if loop.kind in (LoopKind.LOADER, LoopKind.STEP) or (loop.over_data and run.start.root is None)
        else "note"
    )


def _level_of_one_pass(run: Run, forward: Forward, is_named: bool) -> str:
    """Of one that no loop of its own repeats."""
    given = [data for value in forward.inputs for data in contents(value)]
    is_given_settings = bool(forward.inputs) and all(isinstance(value, Const) for value in forward.inputs)
    if is_given_settings or not (forward.is_direct or given):
        return "a method that is given no tensor, such as `init_hidden`, is no forward pass"
    training = next((each for each in reversed(forward.place.loops) if each.trains), None)
    if training is not None and forward.evaluating and (forward.is_direct or _is_given_a_batch(forward)):
        return "warning"
    if training is not None and _is_beside_a_training_pass(run, forward, training):
        return "note"
    is_real = forward.is_direct and any((data.shares or data).origin not in _MADE_UP for data in given)
    is_test = run.start.root is not None and run.start.root.name.startswith("test")
    if is_real and not is_test and _only_reads_a_pretrained_model(run, forward):
        return "warning"
    if run.start.root is None or is_test:
        return "note" if forward.evaluating and is_real and not looks_small(run) else "it runs once"
    if forward.evaluating or is_named or _decodes(run, forward):
        return "note"
    is_for_its_result = is_real and not ir.is_discarded(forward.place.node, forward.place.statement)
    is_lost = is_for_its_result and not (_may_train(run) or _is_put_away(run, forward))
    return "note" if is_lost and _is_heavy(run, forward) else "it runs once"


def _may_train(run: Run) -> bool:
    is_a_training_step = run.start.step is not None and run.start.step.backpropagates_result
    return is_a_training_step or bool(run.events.backwards or run.events.optimizer_steps)


def _is_put_away(run: Run, forward: Forward) -> bool:
    """On an object or in a container, where other code may find the graph."""
    kept = [write.value for write in run.events.attribute_writes if write.place.time > forward.place.time]
    kept += (each.data for store in run.events.stores for each in store.kept)
    return bool(forward.nodes) and _leads_to(forward.nodes, nodes_in(kept))


def _is_heavy(run: Run, forward: Forward) -> bool:
    """One pass of it saves enough to be worth a note."""
    is_pretrained = is_from_a_hub(forward.model) or ir.called_name(forward.place.node) in ENCODING_METHODS
    is_pretrained |= getattr(forward.model, "takes_tokens", False)
    is_whole = not (is_part_of_a_model(forward.model) or is_one_layer(forward.model))
    return is_pretrained or (is_whole and program_looks_large(run))


def _only_reads_a_pretrained_model(run: Run, forward: Forward) -> bool:
    """Functions that have no way to hand a graph on: no backward pass, no hook, no write to an object."""
    if not is_from_a_hub(forward.model) or forward.place.function is None or run.events.backwards or run.events.hooks:
        return False
    usages = [frame.function.usage for frame in frames_of(forward.place) if frame.function]
    writes = (path for usage in usages for path in (*usage.writes, *usage.updates))
    adds = any(last_name(path) in ADDING and path.count(".") > 1 for usage in usages for path in usage.commands)
    return file_calls(run, ("from_pretrained",)) and all(map(str.isidentifier, writes)) and not adds


def _is_beside_a_training_pass(run: Run, forward: Forward, loop: Loop) -> bool:
    """As a target network's is, or a generator's in the discriminator's step. Both graphs are then there at once."""
    place = forward.place
    if not forward.is_direct or looks_small(run) or acts_on_one_observation(run, loop) or _is_detached_at_once(place):
        return False
    features = ancestors(nodes_in(forward.inputs[:1]), since=place.iterations[-1].began)
    if any(node.backwards and node.link in (Link.FORWARD, Link.OUTPUT) for node in features):
        return False  # It is a head or a criterion, on top of the pass that trains.
    trained = (other for other in run.events.forwards if any(node.backwards for node in other.nodes))
    return any(place.function in [frame.function for frame in frames_of(other.place)] for other in trained)


def _is_detached_at_once(place: Place) -> bool:
    """`target(x).max(1)[0].detach()`, whose graph goes with the statement."""
    cuts = (node for node in ir.walk([place.statement]) if getattr(node, "name", "") in ("detach", "data", "item"))
    return any(ir.is_inside(place.node, cut) for cut in cuts)
