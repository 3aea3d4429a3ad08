"""TML104: evaluation or generation records a graph that nothing backpropagates."""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.checks import wishes
from torchmemlint.checks.candidates import (
    Candidate,
    Dismissed,
    Verdict,
    assumes_grad,
    by_route,
    calls_towards,
    finding,
    frames_of,
    quoted,
    step,
    tests_around,
)
from torchmemlint.checks.owners import is_called_without_grad
from torchmemlint.checks.retention import is_too_long_to_backpropagate
from torchmemlint.checks.scale import acts_on_one_observation, file_calls, is_mostly_frozen, looks_small
from torchmemlint.flow.semantics import kinds
from torchmemlint.flow.semantics.frameworks import BACKWARD_METHODS, SIGNS_OF_BACKWARD
from torchmemlint.flow.state.events import (
    Forward,
)
from torchmemlint.flow.state.graph import Certainty, Node, ancestors, shown_to_have_no_graph
from torchmemlint.flow.state.places import Loop, LoopKind, Place
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    Data,
    contents,
    nodes_in,
)
from torchmemlint.index.classes import ADDING
from torchmemlint.model.findings import Level
from torchmemlint.syntax import ir
from torchmemlint.syntax.outline import Definition, last_name

_OTHER_FRAMEWORKS = ("tf", "tensorflow", "keras", "jax", "flax", "paddle", "onnx", "onnxruntime")
_INFERRING = frozenset({"inference", "infer", "predict", "evaluate", "eval", "validate", "valid", "validation"})
_OF_ANY_INPUT = frozenset({"batch", "model", "one", "single", "epoch", "loop", "on", "image", "proba", "all"})
_MADE_UP = frozenset({"torch.rand", "torch.randn", "torch.randint", "torch.zeros", "torch.ones", "torch.empty"})


def _is_kept(run: Run, group: list[Forward], nodes: list[Node]) -> bool:
    """Then TML101, TML102 or TML103 has the more telling report."""
    around = {loop for forward in group for loop in forward.place.loops}
    kept = [
        kept.tap
        for store in run.events.stores
        if any(loop.is_long and loop in around for loop in store.loops)
        for kept in store.kept
        if kept.tap
    ]
    kept += [carry.node for carry in run.events.carries if not carry.through_unknown and carry.loop in around]
    past = ancestors((node for node in kept if node.certainty >= Certainty.LIKELY), since=nodes[0].place.time)
    return not set(nodes).isdisjoint(past)


def _is_named_for_inference(function: Definition | None) -> bool:
    """A name alone is worth a note at most."""
    verb, *rest = function.name.strip("_").split("_") if function else [""]
    return verb in _INFERRING and _OF_ANY_INPUT.issuperset(rest)


def _is_under_inference(run: Run, forward: Forward, is_returned: bool) -> bool:
    """It is run by a function that is named for that, has no backward pass, and is no helper of a loss."""
    training = {frame.function for backward in run.events.backwards for frame in frames_of(backward.place)}
    functions = [run.start.root] if is_returned else [frame.function for frame in frames_of(forward.place)]
    return any(_is_named_for_inference(function) and function not in training for function in functions)


def _fills_in_for_an_evaluator(run: Run) -> bool:
    """`predict` on one of a project's many models, which a trainer calls without knowing the model's class."""
    root, cls = run.start.root, run.index.class_of(run.start.module, run.start.root)
    if root is None or cls is None or cls.method(root.name, after=cls.definition) is None:
        return False
    return is_called_without_grad(run.index, root)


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


def _asks_for_grad(forward: Forward) -> bool:
    functions = (frame.function for frame in frames_of(forward.place) if frame.function)
    return any(last_name(path) == "enable_grad" for function in functions for path in function.usage.calls)


def _prepares_a_batch(run: Run, forward: Forward, nodes: list[Node]) -> bool:
    """What this method gives goes into a plain call of a model."""
    inputs = [value for other in run.events.forwards if other.is_direct for value in other.inputs]
    return not set(nodes).isdisjoint(ancestors(nodes_in(inputs), since=nodes[0].place.time))


def _level(run: Run, forward: Forward, nodes: list[Node], loop: Loop | None) -> str:
    """The level, or else the reason for no finding."""
    returned, is_open = any(node.returned for node in nodes), _may_be_backpropagated_later(run, nodes)
    is_sure = any(node.certainty >= Certainty.LIKELY for node in nodes)
    if not is_sure and (loop is None or not loop.over_data or not forward.evaluating):
        return "nothing shows that the call records a graph"
    if not is_sure and ir.is_discarded(forward.place.node, forward.place.statement):
        return "a method that is called for its effect is no forward pass"
    if not is_sure and any(node.certainty >= Certainty.LIKELY for node in nodes_in(forward.inputs)):
        return "the graph starts earlier"
    if not forward.is_direct and _prepares_a_batch(run, forward, nodes):
        return "its result goes into a model, so this method may only prepare the batch"
    if loop is not None and loop.may_lack_a_model and len(forward.inputs) > 1:
        return "what is given the whole batch may be a training step"
    if loop is not None and acts_on_one_observation(run, loop):
        return "it acts on one observation, whose graph is small and goes with the next step"
    if loop is not None and forward.evaluating and not (is_open and _asks_for_grad(forward)):
        return "warning" if is_sure and forward.is_direct and not returned else "note"
    is_named = _is_under_inference(run, forward, returned)
    if is_named and (is_open or loop is None) and _fills_in_for_an_evaluator(run):
        return "it fills in a base class's method, which is called in a file that turns grad off"
    is_unlikely = is_named or _only_evaluates(run, forward)
    is_unlikely |= loop is not None and is_too_long_to_backpropagate(run, loop, may_be_a_loss=returned)
    if is_open and (not is_unlikely or _asks_for_grad(forward)):
        return "a caller or unseen code may backpropagate the result"
    if loop is None:
        return _level_of_one_pass(run, forward, is_named, is_open)
    if is_open or loop.may_lack_a_model:
        return "note"
    if run.events.backwards and not loop.over_data:
        return "the loop is not over data, and the function also trains"
    return (
        "warning"
        if loop.kind in (LoopKind.LOADER, LoopKind.STEP) or (loop.over_data and run.start.root is None)
        else "note"
    )


def _level_of_one_pass(run: Run, forward: Forward, is_named: bool, is_open: bool) -> str:
    """Of one that no loop of its own repeats."""
    given = [data for value in forward.inputs for data in contents(value)]
    if not forward.is_direct and not given:
        return "a method that is given no tensor, such as `init_hidden`, is no forward pass"
    training = next((each for each in reversed(forward.place.loops) if each.trains), None)
    if training is not None and forward.evaluating:
        return "warning"
    if training is not None and _is_beside_a_training_pass(run, forward, training):
        return "note"
    is_real = forward.is_direct and any((data.shares or data).origin not in _MADE_UP for data in given)
    is_test = run.start.root is not None and run.start.root.name.startswith("test")
    if is_real and not (is_test or is_open) and _only_reads_a_pretrained_model(run, forward):
        return "warning"
    if run.start.root is None or is_test:
        return "note" if forward.evaluating and is_real and not looks_small(run) else "it runs once"
    return "note" if forward.evaluating or is_named else "it runs once"


def _only_reads_a_pretrained_model(run: Run, forward: Forward) -> bool:
    """Functions that have no way to hand a graph on: no backward pass, no hook, no write to an object."""
    model = forward.model
    is_from_hub = isinstance(model, Data) and model.origin.startswith(("transformers.", "diffusers."))
    if not is_from_hub or forward.place.function is None or run.events.backwards or run.events.hooks:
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
    trained = (other for other in run.events.forwards if any(node.backwards for node in other.nodes))
    return any(place.function in [frame.function for frame in frames_of(other.place)] for other in trained)


def _is_detached_at_once(place: Place) -> bool:
    """`target(x).max(1)[0].detach()`, whose graph goes with the statement."""
    cuts = (node for node in ir.walk([place.statement]) if getattr(node, "name", "") in ("detach", "data", "item"))
    return any(ir.is_inside(place.node, cut) for cut in cuts)


def _is_for_another_framework(place: Place) -> bool:
    """It is under `if self.framework == "tf":`."""
    tests = (test for test in tests_around(place) if isinstance(test, ir.Compare) and test.operator == "Equal")
    return any(isinstance(test.right, ir.Literal) and test.right.value in _OTHER_FRAMEWORKS for test in tests)


def _may_be_no_model(run: Run, forward: Forward) -> bool:
    """`operator.forward(x)` on something unknown, in a project whose plain classes have a `forward` too."""
    is_unknown = isinstance(forward.model, Data) and not forward.model.origin and not forward.evaluating
    if not is_unknown or ir.called_name(forward.place.node) != "forward":
        return False
    classes = run.index.classes_fitting("forward", ())
    return any(all(base.startswith("abc.") for base in cls.outside_bases) for cls in classes)


def _is_teacher(run: Run, forward: Forward) -> bool:
    """A model in evaluation mode that gets gradients which no optimizer applies, and that passes none on."""
    stepped = [optimizer for _, optimizer in run.events.optimizer_steps]
    owners = [optimizer.owner if isinstance(optimizer, Data) else None for optimizer in stepped]
    related = [
        owner is None or owner in forward.model.lineage() or forward.model in owner.lineage() for owner in owners
    ]
    takes_graph = any(data.node and data.node.certainty for value in forward.inputs for data in contents(value))
    return forward.evaluating and bool(owners) and not any(related) and not takes_graph and not forward.model.is_foreign


def _is_method_of_model(run: Run, place: Place) -> bool:
    cls = run.index.class_of(place.module, place.function)
    return cls is not None and kinds.is_model_class(cls)


def _also_serves_training(run: Run, place: Place) -> bool:
    """Grad cannot be turned off inside a helper that trains on other calls, or that a training step calls too."""
    if place.function is None:
        return False
    caller = place.calls[-1].caller if place.calls else None
    if _has_a_backward_pass(place.function) or (caller is not None and _backpropagates_the_result(caller)):
        return True
    others = (scope for _, scope in run.index.callers(place.module, place.function) if scope is not None)
    return any(_has_a_backward_pass(scope) for scope in others if caller is None or scope is not caller.function)


def _has_a_backward_pass(function: Definition) -> bool:
    return not BACKWARD_METHODS.isdisjoint(map(last_name, function.usage.calls))


def _backpropagates_the_result(call: Place) -> bool:
    """`loss = self.step(batch)`, with a `loss.backward()` that this run did not reach."""
    targets = call.statement.targets if isinstance(call.statement, ir.Assign) else []
    calls = call.module.outline.usage_of(call.function).calls
    return any(f"{node.id}.backward" in calls for node in ir.walk(targets) if isinstance(node, ir.Name))


def _is_backpropagated(run: Run, forward: Forward, nodes: list[Node]) -> bool:
    """By a later backward pass, or by one inside the call itself."""
    route = forward.place.route
    return any(node.backwards for node in nodes) or any(
        backward.place.route[: len(route)] == route for backward in run.events.backwards
    )


def check(run: Run) -> Iterator[Verdict]:
    reported: set[object] = set()
    graphless = shown_to_have_no_graph(run.events.read_as_arrays)
    recording = (forward for forward in run.events.forwards if forward.grad and not forward.place.hook)
    for group in by_route(run, recording, lambda forward: forward.place):
        forward = group[-1]
        nodes = [node for other in group for node in other.nodes]
        if not nodes or not nodes[-1].certainty:
            continue
        if _is_backpropagated(run, forward, nodes):
            if forward.is_direct and _is_teacher(run, forward):
                yield from _report(run, forward, None, "warning", reported, "whose gradients no optimizer applies")
            continue
        if _is_for_another_framework(forward.place):
            yield Dismissed("TML104", forward.place, "this branch is for another framework's model")
            continue
        if not graphless.isdisjoint(nodes):
            yield Dismissed("TML104", forward.place, "its result goes to `.numpy()`, which would raise on a graph")
            continue
        repeating = (loop for loop in reversed(forward.place.loops) if loop.is_long and not loop.builds_model)
        loop = next((loop for loop in repeating if loop.kind is not LoopKind.CALLS), None)
        if loop is not None and any(backward.place.within(loop) for backward in run.events.backwards):
            loop = None  # Grad cannot be turned off for all of it, so the forward pass stands alone.
        level = _level(run, forward, nodes, loop)
        if level == "warning" and (is_mostly_frozen(run, forward) or _may_be_no_model(run, forward)):
            level = "note"
        if level not in ("warning", "note"):
            is_worth_asking = assumes_grad(run) and (forward.evaluating or (loop is not None and loop.over_data))
            yield Dismissed("TML104", forward.place, level, ask_callers=is_worth_asking and forward.is_direct)
        elif _is_kept(run, group, nodes):
            # A caller may switch the store off, and leave the graph.
            reason = "its graph is kept across iterations, which is reported instead"
            yield Dismissed("TML104", forward.place, reason, ask_callers=assumes_grad(run))
        else:
            yield from _report(run, forward, loop, "warning" if level == "warning" else "note", reported)


def _report(
    run: Run,
    forward: Forward,
    loop: Loop | None,
    level: Level,
    reported: set[object],
    fate: str = "that nothing backpropagates",
) -> Iterator[Verdict]:
    # The place to turn grad off is the function that has the loop, so that has to be in this file.
    depth = loop.call_depth if loop is not None else len(forward.place.calls)
    frames = frames_of(forward.place, depth)
    outside_model = (frame for frame in frames if not _is_method_of_model(run, frame))
    outside_model = (frame for frame in outside_model if frame is frames[-1] or not _also_serves_training(run, frame))
    place = next((frame for frame in outside_model if frame.module is run.index.checked), frames[-1])
    group: object = loop.start.node if loop is not None and loop.start else forward.place.function
    group = run.start.root if level == "note" and _is_named_for_inference(run.start.root) else group
    if place.module is not run.index.checked:
        return
    if frames[-1].module is not run.index.checked:
        if not run.start.sought:
            return
        level, loop = "note", None  # That file's check has the warning, if it can tell which method is called.
    if (group, level) in reported:
        # A caller may show that the one which is reported is frozen.
        yield Dismissed("TML104", forward.place, "an earlier forward pass here is reported", assumes_grad(run))
        return
    reported.add((group, level))
    evaluations = [
        found
        for found, model in run.events.evaluations
        if forward.evaluating and found.time < forward.place.time and model in forward.model.lineage()
    ]
    found = finding(
        "TML104",
        level,
        place.module,
        place.node,
        f"{quoted(place, place.node)} {'records' if forward.is_direct else 'may record'} an autograd graph {fate}.",
        "Every layer's activations are saved for as long as the result lives, which multiplies the peak.",
        "Run it under `torch.no_grad()` or `torch.inference_mode()`; `.eval()` does not turn grad off.",
        [
            *(step(each, "the model is put in evaluation mode here") for each in evaluations[-1:]),
            *calls_towards(forward.place, depth),
            step(forward.place, "the graph starts here"),
        ],
    )
    yield Candidate(forward.place.node, found, [wishes.no_grad(place, loop)], assumes_grad(run), level == "warning")
