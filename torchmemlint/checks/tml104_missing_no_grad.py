"""TML104: evaluation or generation records a graph that nothing backpropagates."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice, takewhile

from torchmemlint.checks import wishes
from torchmemlint.checks.candidates import (
    Candidate,
    Dismissed,
    Verdict,
    assumes_grad,
    by_route,
    calls_towards,
    discarded_calls,
    finding,
    frames_of,
    quoted,
    step,
    tests_around,
)
from torchmemlint.checks.inner_gradients import may_differentiate_its_input, sets_a_batch_to_require_grad
from torchmemlint.checks.retention import is_unrolled_for_training
from torchmemlint.checks.scale import is_from_a_hub, is_mostly_frozen, looks_large
from torchmemlint.checks.teachers import (
    is_a_trainers_teacher,
    is_left_out_under_lightning,
    is_teacher,
    teachers_in_forward,
)
from torchmemlint.checks.unused_graphs import is_named_for_inference, level_of
from torchmemlint.flow.semantics import kinds
from torchmemlint.flow.semantics.frameworks import has_backward
from torchmemlint.flow.semantics.operations import GRAD_OFF
from torchmemlint.flow.semantics.reach import Reach
from torchmemlint.flow.state.events import (
    Forward,
)
from torchmemlint.flow.state.graph import Certainty, Link, Node, ancestors, shown_to_have_no_graph
from torchmemlint.flow.state.places import GuardKind, Loop, LoopKind, Place
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    Const,
    Data,
    nodes_in,
)
from torchmemlint.index.project import Index
from torchmemlint.model.findings import Level
from torchmemlint.syntax import ir
from torchmemlint.syntax.outline import last_name

_COST = "Every layer's activations are saved for as long as the result lives, which multiplies the peak."
_ADVICE = "Run it under `torch.no_grad()` or `torch.inference_mode()`; `.eval()` does not turn grad off."
_OTHER_FRAMEWORKS = ("tf", "tensorflow", "keras", "jax", "flax", "paddle", "onnx", "onnxruntime")
_READS_OF_OUTPUTS = ("detach", "cpu", "item", "argmax", "softmax", "sigmoid", "topk")


def _is_kept(run: Run, group: list[Forward], nodes: list[Node]) -> bool:
    """Then TML101, TML102 or TML103 has the more telling report."""
    around = {loop for forward in group for loop in forward.place.loops}
    around = {loop for loop in around if not is_unrolled_for_training(run, loop)}
    kept = [
        kept.tap
        for store in run.events.stores
        if any(loop.is_long and loop in around and not _is_seldom(store.place, loop) for loop in store.loops)
        for kept in store.kept
        if kept.tap
    ]
    carried = (carry for carry in run.events.carries if carry.loop.is_long and carry.loop in around)
    kept += [carry.node for carry in carried if not carry.through_unknown]
    past = ancestors((node for node in kept if node.certainty >= Certainty.LIKELY), since=nodes[0].place.time)
    return not set(nodes).isdisjoint(past)


def _is_seldom(store: Place, loop: Loop) -> bool:
    return store.within(loop) and not store.guards_within(loop).isdisjoint((GuardKind.ABSENT, GuardKind.HANDLER))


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


def _probes_shapes(run: Run, forward: Forward, loop: Loop | None) -> bool:
    """A model's constructor runs its parts outside any loop over batches, mostly to learn their widths."""
    is_over_batches = loop is not None and (loop.over_data or loop.moves_batches)
    constructors = (frame for frame in frames_of(forward.place) if frame.in_constructor)
    return not is_over_batches and any(_is_method_of_model(run, frame) for frame in constructors)


def _is_method_of_model(run: Run, place: Place) -> bool:
    cls = run.index.class_of(place.module, place.function)
    return cls is not None and kinds.is_model_class(cls)


def _is_sought(run: Run, place: Place) -> bool:
    """A model's `valid_step`, say, for which this run from a caller was made."""
    return place.function is not None and place.function.name != "forward" and run.start.seeks(place.function)


def _also_serves_training(run: Run, place: Place) -> bool:
    """Grad cannot be turned off inside a helper that trains on other calls, or that a training step calls too."""
    if place.function is None:
        return False
    caller = place.calls[-1].caller if place.calls else None
    if has_backward(place.function.usage.calls) or (caller is not None and _backpropagates_the_result(caller)):
        return True
    if any(loop.call_depth == len(place.calls) and is_unrolled_for_training(run, loop) for loop in place.loops):
        return True
    return _is_called_by_training(run, place)


def _is_called_by_training(run: Run, place: Place) -> bool:
    """Its function has another caller than this one, which backpropagates."""
    if place.function is None:
        return False
    caller = place.calls[-1].caller if place.calls else None
    others = (site for site in run.index.callers(place.module, place.function) if site.scope is not None)
    reach = Reach(run.index)
    return any(reach.trains(*site) for site in others if caller is None or site.scope is not caller.function)


def _backpropagates_the_result(call: Place) -> bool:
    """`loss = self.step(batch)`, with a `loss.backward()` that this run did not reach."""
    targets = call.statement.targets if isinstance(call.statement, ir.Assign) else []
    calls = call.module.outline.usage_of(call.function).calls
    return any(f"{node.id}.backward" in calls for node in ir.walk(targets) if isinstance(node, ir.Name))


def _is_backpropagated(run: Run, forward: Forward, nodes: list[Node]) -> bool:
    """By a later backward pass, or by one inside the call itself."""
    route, phase = forward.place.route, _phase_of(forward.place)
    inside = (each.place for each in run.events.backwards if each.place.route[: len(route)] == route)
    return any(node.backwards for node in nodes) or any(_phase_of(each)[: len(phase)] == phase for each in inside)


def _phase_of(place: Place) -> tuple[object, ...]:
    """Which turn it is of `for phase in ("train", "val"):`."""
    elements = (iteration.element for iteration in place.iterations if iteration.loop.is_unrolled)
    return tuple(each.value for each in elements if isinstance(each, Const) and isinstance(each.value, str))


def _trains_in_another_phase(run: Run, forward: Forward) -> bool:
    if not _phase_of(forward.place) or any(node.backwards for node in forward.nodes):
        return False
    others = (each for each in run.events.forwards if each.place.route == forward.place.route)
    return any(node.backwards for each in others for node in each.nodes)


def _groups(run: Run) -> list[list[Forward]]:
    """The passes of each piece of code. Those of an evaluating phase stand apart from those that train."""
    recording = (forward for forward in run.events.forwards if forward.grad and not forward.place.hook)
    groups: list[list[Forward]] = []
    for group in by_route(run, recording, lambda forward: forward.place):
        evaluating = [each for each in group if each.evaluating and _phase_of(each.place)]
        groups += filter(None, ([each for each in group if each not in evaluating], evaluating))
    # A model may be recognised only part of the way through the first iteration.
    return sorted(groups, key=lambda group: group[-1].place.time)


def _calls_of_what_may_be_a_model(run: Run) -> Iterator[Verdict]:
    """A long loop calls what the function was given, and is over batches or treats the result as a tensor."""
    events = run.events
    if events.backwards or not events.parameters or not assumes_grad(run):
        return
    for call in events.outside_calls:
        receiver, result = call.receiver, call.result
        is_given = isinstance(receiver, Data) and any(each in events.parameters.values() for each in receiver.lineage())
        if not (is_given and isinstance(result, Data) and result.node and result.node.link is Link.UNKNOWN):
            continue
        if result.forward is not None or result.node.place.node is not call.place.node:
            continue
        is_repeated = any(loop.is_long and loop in result.varies for loop in call.place.loops)
        is_per_batch = any(loop.kind is LoopKind.LOADER or loop.moves_batches for loop in call.place.loops)
        if (is_per_batch and call.name == "__call__") or (is_repeated and _is_read_as_a_tensor(run, result)):
            yield Dismissed("TML104", call.place, "nothing shows that it is a model", ask_callers=True)


def _is_read_as_a_tensor(run: Run, result: Data) -> bool:
    reads = (call for call in run.events.outside_calls if last_name(call.name) in _READS_OF_OUTPUTS)
    read = nodes_in(each for call in reads for each in (call.receiver or call.arguments.get(0),) if each)
    return any(node is result.node for node in ancestors(read, since=result.made.time))


def _level_as_a_teacher(run: Run, forward: Forward) -> Level | None:
    if not forward.is_direct:
        return None
    if is_teacher(run, forward):
        return "warning" if forward.evaluating or looks_large(run) else "note"
    if is_left_out_under_lightning(run, forward):
        return "warning" if is_from_a_hub(forward.model) else "note"
    return "note" if is_a_trainers_teacher(run, forward) else None


def check_outline(index: Index) -> Iterator[Verdict]:
    """`torch.no_grad()` as a statement of its own, where `with` or `@` was meant."""
    module = index.checked
    for scope, usage in module.outline.scopes():
        paths = {path for path in usage.commands if last_name(path) in GRAD_OFF}
        paths = {path for path in paths if index.symbols.outside_name(module, path, scope).startswith("torch.")}
        for call in discarded_calls(module, scope, paths):
            message = f"`{module.source_of(call)}` on a line of its own does not turn grad off."
            cost = "The code after it records graphs as before."
            advice = "Use it in a `with` statement or as a decorator, or call `torch.set_grad_enabled(False)`."
            yield Candidate(call, finding("TML104", "note", module, call, message, cost, advice))


def check(run: Run) -> Iterator[Verdict]:
    yield from _calls_of_what_may_be_a_model(run)
    for place in islice(teachers_in_forward(run), 1):
        message = f"{quoted(place, place.node)} records an autograd graph that is then detached."
        yield Candidate(place.node, finding("TML104", "note", place.module, place.node, message, _COST, _ADVICE))
    reported: set[object] = set()
    in_reserve: set[object] = set()
    graphless = shown_to_have_no_graph(run.events.read_as_arrays)
    for group in _groups(run):
        forward = group[-1]
        nodes = [node for other in group for node in other.nodes]
        if not nodes or not nodes[-1].certainty:
            continue
        if _is_backpropagated(run, forward, nodes):
            if teachers_level := _level_as_a_teacher(run, forward):
                yield from _report(run, forward, None, teachers_level, reported, "whose gradients no optimizer applies")
            continue
        if _is_for_another_framework(forward.place):
            yield Dismissed("TML104", forward.place, "this branch is for another framework's model")
            continue
        if not graphless.isdisjoint(nodes):
            yield Dismissed("TML104", forward.place, "its result goes to `.numpy()`, which would raise on a graph")
            continue
        repeating = (loop for loop in reversed(forward.place.loops) if loop.is_long and not loop.builds_model)
        own = (loop for loop in repeating if not is_unrolled_for_training(run, loop))
        loop = next((loop for loop in own if loop.kind is not LoopKind.CALLS), None)
        if loop is not None and any(backward.place.within(loop) for backward in run.events.backwards):
            loop = None  # Grad cannot be turned off for all of it, so the forward pass stands alone.
        level = level_of(run, forward, nodes, loop)
        if level == "warning" and (
            is_mostly_frozen(run, forward)
            or _may_be_no_model(run, forward)
            or (loop is None and bool(forward.place.calls) and _is_called_by_training(run, forward.place))
            or _probes_shapes(run, forward, loop)
            or sets_a_batch_to_require_grad(run, forward, loop)
            or any(may_differentiate_its_input(run, model) for model in {each.model for each in group})
        ):
            level = "note"
        if level == "warning" and getattr(forward.model, "origin", "") == "torch.nn.Embedding":
            level = "an embedding's graph keeps nothing but the indices"
        if level not in ("warning", "note"):
            is_worth_asking = assumes_grad(run) and (forward.evaluating or (loop is not None and loop.over_data))
            yield Dismissed("TML104", forward.place, level, ask_callers=is_worth_asking and forward.is_direct)
        elif _is_kept(run, group, nodes):
            # A caller may switch the store off, and leave the graph.
            reason = "its graph is kept across iterations, which is reported instead"
            in_reserve |= reported
            instead = _report(run, forward, loop, "warning" if level == "warning" else "note", in_reserve)
            yield Dismissed("TML104", forward.place, reason, ask_callers=assumes_grad(run), otherwise=list(instead))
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
    outside_model = [
        frame for frame in reversed(frames[:-1]) if not _is_method_of_model(run, frame) or _is_sought(run, frame)
    ]
    # What a helper of the training step calls serves training too.
    only_for_this = takewhile(lambda frame: not _also_serves_training(run, frame), outside_model)
    place = [frames[-1], *(frame for frame in only_for_this if frame.module is run.index.checked)][-1]
    group: object = loop.start.node if loop is not None and loop.start else forward.place.function
    group = run.start.root if level == "note" and is_named_for_inference(run.start.root) else group
    if place.module is not run.index.checked:
        return
    if frames[-1].module is not run.index.checked:
        if not run.start.sought:
            return
        level, loop = "note", None  # That file's check has the warning, if it can tell which method is called.
    # A head that an inner loop runs on a reported pass's output only adds to that pass's graph.
    is_a_head = loop is not None and any(node.certainty >= Certainty.LIKELY for node in nodes_in(forward.inputs))
    around = (each.start.node for each in forward.place.loops if each.start and is_a_head)
    if any((each, level) in reported for each in (group, *around)):
        # A caller may show that the one which is reported is frozen.
        yield Dismissed("TML104", forward.place, "an earlier forward pass here is reported", assumes_grad(run))
        return
    reported.add((group, level))
    evaluations = [
        found
        for found, model in run.events.evaluations
        if forward.evaluating and found.time < forward.place.time and model in forward.model.lineage()
    ]
    also_trains = _trains_in_another_phase(run, forward)
    found = finding(
        "TML104",
        level,
        place.module,
        place.node,
        f"{quoted(place, place.node)} {'records' if forward.is_direct else 'may record'} an autograd graph {fate}.",
        _COST,
        "Run it under `torch.set_grad_enabled(...)`, with grad on only in the phase that trains."
        if also_trains
        else _ADVICE,
        [
            *(step(each, "the model is put in evaluation mode here") for each in evaluations[-1:]),
            *calls_towards(forward.place, depth),
            step(forward.place, "the graph starts here"),
        ],
    )
    edits = [] if also_trains else [wishes.no_grad(place, loop)]
    yield Candidate(forward.place.node, found, edits, assumes_grad(run), level == "warning")
