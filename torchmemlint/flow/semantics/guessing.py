"""Telling which unknown is the model, from what a loop does with its batches."""

from __future__ import annotations

from functools import lru_cache
from itertools import takewhile

from msgspec.structs import replace

from torchmemlint.flow.semantics import containers, evidence, kinds, operations
from torchmemlint.flow.semantics.reach import Reach, only_moves
from torchmemlint.flow.state.events import OutsideCall
from torchmemlint.flow.state.graph import Certainty, Link, ancestors
from torchmemlint.flow.state.places import Loop
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    Arguments,
    Data,
    Device,
    Func,
    Holder,
    Size,
    Value,
    contents,
    lineage_of,
    nodes_in,
)
from torchmemlint.model.options import UnanalysableSource
from torchmemlint.syntax import ir
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition, last_name

_SETTING_UP = ("to", "cuda", "half", "load_state_dict", "state_dict")
_FIELDS_OF_OUTPUTS = ("logits", "last_hidden_state", "pooler_output")
_INPUTS = frozenset({"input_ids", "inputs_embeds", "pixel_values"})
_RANKING = ("argmax", "softmax", "log_softmax", "sigmoid")


def learn_from_loss(run: Run, prediction: Value | None) -> None:
    """In `F.cross_entropy(f(x), y)` over a loop's elements, an `f` that was handed in is most likely a model."""
    if not isinstance(prediction, Data) or prediction.forward or not any(loop.is_long for loop in prediction.varies):
        return
    call = next((call for call in calls_since(run, prediction.time) if call.result is prediction), None)
    if call is not None and call.name == "__call__" and may_run_a_model(call):
        take_for_a_model(run, call)


def learn_from_output(run: Run, output: Data, field: str) -> None:
    """What gives `.logits` or `.last_hidden_state` is a model of transformers'."""
    if field in _FIELDS_OF_OUTPUTS and output.forward is None and any(loop.is_long for loop in run.stack.loops):
        call = next((call for call in calls_since(run, output.time) if call.result is output), None)
        if call is None or call.receiver is None or not may_run_a_model(call):
            return
        if any(other.result is call.receiver and other.receiver is None for other in run.events.outside_calls):
            return  # It is from a library that may mimic those outputs without torch.
        if (call := _as_a_plain_call(run, call)).name == "__call__":
            take_for_a_model(run, call)


def learn_from_tokens(run: Run, callee: Data, arguments: Arguments) -> None:
    """What is called with `input_ids=`, or with all that a tokenizer gave, is a model of transformers'."""
    if run.stack.models or not (callee.is_foreign or callee.is_from_the_project) or "scores" in arguments.keywords:
        return
    if any(loop.is_long for loop in run.stack.loops):
        return  # There it may be a collator, and what becomes of its results tells more.
    if callee.attribute in operations.WITHOUT_GRAD_METHODS:
        return  # `Thread(target=model.generate, kwargs=inputs)`
    encoded = (each for value in arguments.spread for each in lineage_of(value) if isinstance(each, Data))
    if not _INPUTS.isdisjoint(arguments.keywords) or any(map(_asks_for_tensors, encoded)):
        callee.is_module = callee.is_guessed = callee.takes_tokens = True


def _asks_for_tensors(encoded: Data) -> bool:
    given = getattr(encoded.made.node, "arguments", ())
    return any(each.keyword == "return_tensors" and getattr(each.value, "value", None) == "pt" for each in given)


def _as_a_plain_call(run: Run, call: OutsideCall) -> OutsideCall:
    """In `state.model(**batch)` it is an attribute that is called, unless a class of the project has the method."""
    if call.name == "__call__" or call.receiver is None or any(run.index.classes_fitting(call.name, ())):
        return call
    return replace(call, name="__call__", receiver=run.read_attribute(call.receiver, call.name, call.place.node))


def learn_from_denoising(run: Run, scheduler: Holder, prediction: Value) -> None:
    """What a diffusion scheduler is given comes from a model, such as the `unet` that a pipeline inherits."""
    began = run.stack.iterations[-1].began
    past = ancestors(nodes_in([prediction]), since=began)
    sources = {node.place.node for node in past if node.link is Link.UNKNOWN}
    calls = (call for call in calls_since(run, began) if call.place.node in sources)
    # Another object's method, such as a TensorRT engine's `infer`, is no model.
    plain = (call for call in calls if call.name == "__call__" or call.receiver is scheduler.owner)
    call = next((call for call in plain if call.receiver is not None and call.arguments.values[1:]), None)
    if call is not None and (call := _as_a_plain_call(run, call)).name == "__call__" and may_run_a_model(call):
        take_for_a_model(run, call)


def learn_from_method(run: Run, data: Data, name: str) -> None:
    """Only a model has `encode_image`, say, unless one of the project's other classes has it too.

    A tokenizer may have `encode_text`, so that counts only in a file that also encodes images.
    """
    if name == "encode_text" and "encode_image" not in run.stack.frame.module.text:
        return
    if name in operations.ENCODING_METHODS and data.is_foreign and not data.origin and _is_a_models_own(run, name):
        data.is_module = data.is_guessed = True


def learn_from_batches(run: Run, loop: Loop, began: int) -> None:
    """A loop that puts its elements on the device runs a model. If none is known, it is what they are given to."""
    if not (loop.is_long and loop.moves_batches) or loop.runs_model:
        return
    calls = calls_since(run, began)[::-1]
    given = (call for call in calls if _is_given_a_batch(call, loop) and may_run_a_model(call))
    first = next((call for call in given if is_named_like_a_pass(run, call)), None)
    if first is None:
        return
    # In `net(augment(x))` the first is no model.
    takers = (call for call in calls if call.name == "__call__" and _takes_only(call, first.result))
    call = next(filter(may_run_a_model, takers), first)
    loop.may_lack_a_model = call.name == "__call__" and not _is_handled_like_a_model(run, call, calls)
    take_for_a_model(run, call)


def learn_from_grad_mode(arguments: Arguments, result: Value) -> None:
    """Unseen code that a long loop gives a model, or a batch on the device, with grad off, computes outputs."""
    if not isinstance(result, Data) or result.forward or result.is_tensor or result.is_module or result.fields:
        return
    given = [data for value in arguments.values for data in contents(value)]
    has_model = any(getattr(value, "is_module", False) for value in arguments.values)
    has_batch = any(data.device is Device.ACCELERATOR and data.varies for data in given)
    if result.made.node is arguments.call and (has_model or has_batch) and not any(data.forward for data in given):
        result.forward, result.is_guessed = result.made, True


def learn_from_backward(run: Run, loop: Loop, began: int) -> None:
    """A loop that trains, or takes forces from energies, runs a model. If none is known, the graph starts at it."""
    passes = run.events.forwards
    differentiates = any(each.create_argument and each.place.time > began for each in run.events.backwards[-1:])
    if not (loop.is_long and (loop.steps_optimizer or differentiates)) or (passes and passes[-1].place.time > began):
        return
    calls, activity = calls_since(run, began), run.events.activity
    for call in calls:
        node = getattr(call.result, "node", None)
        earlier = (parent for parent in node.parents if parent.link is not Link.SOURCE) if node else ()
        starts_graph = node is not None and node.proof and not any(parent.from_call for parent in earlier)
        # What is backpropagated as it is may come from a function that computes the loss.
        is_an_output = starts_graph and getattr(call.result, "size", None) is not Size.SCALAR
        if is_an_output and call.name == "__call__" and loop in call.result.varies and may_run_a_model(call):
            take_for_a_model(run, call)
    if run.events.activity == activity and loop.trains:
        _thaw(run, calls)


def _thaw(run: Run, calls: list[OutsideCall]) -> None:
    """The only model that a training loop runs is frozen, so unseen code has given it something to train."""
    models = {call.receiver for call in calls if call.name == "__call__" and not call.place.inside_model}
    frozen = [each for each in models if isinstance(each, Holder) and each.is_module and each.frozen]
    # An input that requires grad is what such a loop trains, as in style transfer or an attack.
    has_leaf = any(node.link is Link.SOURCE and node.own for node in ancestors(run.events.backwards[-1].roots))
    if len(frozen) == 1 and not has_leaf:
        frozen[0].frozen = False
        run.events.activity += 1


def learn_from_a_move(reach: Reach, function: Func, arguments: Arguments, result: Value) -> None:
    """`batch = to_device(batch)`, whose helper takes any nest of containers apart, and so is seldom seen to do it."""
    source, given = function.source, arguments.get(0)
    if not (isinstance(source, Definition) and given is not None and given.varies and only_moves(source)):
        return
    if any(data.forward for data in contents(given)) or reach.runs_model(function.module, source):
        return
    if not _names_a_device(function.module, source):
        return
    for loop in given.varies:
        loop.feeds_model = loop.moves_batches = True
    for data in contents(result):
        if data.device is Device.UNKNOWN and not data.is_module and not data.is_foreign:
            data.device, data.varies = Device.ACCELERATOR, data.varies | given.varies


@lru_cache(maxsize=4096)
def _names_a_device(module: Module, function: Definition) -> bool:
    """Unlike `.to("cpu")`, `.to(torch.float32)` and `.to(dtype=other.dtype)`."""
    try:
        calls = [node for node in ir.walk(module.body(function)) if isinstance(node, ir.Call)]
    except UnanalysableSource:
        return False
    given = (each for call in calls if ir.called_name(call) == "to" for each in call.arguments[:1])
    return "cuda" in map(ir.called_name, calls) or not all(map(_is_a_type_or_the_host, given))


def _is_a_type_or_the_host(argument: ir.Argument) -> bool:
    if isinstance(argument.value, ir.Literal):
        return argument.value.value == "cpu"
    path = ir.dotted(argument.value) or ""
    return argument.keyword == "dtype" or path.startswith("torch.") or path.endswith(".dtype")


def _takes_only(call: OutsideCall, source: Value) -> bool:
    given = call.arguments.values
    return len(given) == 1 and source in lineage_of(given[0])


def calls_since(run: Run, time: int) -> list[OutsideCall]:
    """The latest first."""
    return list(takewhile(lambda call: call.place.time >= time, reversed(run.events.outside_calls)))


def _is_given_a_batch(call: OutsideCall, loop: Loop) -> bool:
    given = (data for value in call.arguments.values for data in contents(value))
    return any(loop in data.varies and data.device is Device.ACCELERATOR for data in given)


def may_run_a_model(call: OutsideCall) -> bool:
    """It was handed in, put on the device or made by the project, is not frozen, and is given no model's results."""
    at = call.place
    if not (isinstance(call.receiver, Data) and isinstance(at.node, ir.Call)):
        return False
    is_ours = any(isinstance(each, Data) and each.is_from_the_project for each in call.receiver.lineage())
    is_placed = call.receiver.device is Device.ACCELERATOR and not call.receiver.origin
    if not (call.receiver.is_foreign or ((is_ours or is_placed) and call.name == "__call__")):
        return False
    is_frozen = ir.path_of(at.node.func) in evidence.frozen_in(at.module, at.function)
    is_discarded = ir.is_discarded(at.node, at.statement)
    takes_results = any(data.forward for value in call.arguments.values for data in contents(value))
    return not (is_frozen or is_discarded or takes_results or call.receiver.is_tensor)


def is_named_like_a_pass(run: Run, call: OutsideCall) -> bool:
    return call.name == "__call__" or _is_a_models_own(run, call.name)


def _is_a_models_own(run: Run, name: str) -> bool:
    """In the project, or else in the libraries, only models have a method or a layer of this name."""
    if name in operations.KNOWN or name in containers.METHODS:
        return False
    for owners in (run.index.classes_fitting(name, ()), run.index.classes_assigning(name)):
        if (first := next(owners, None)) is not None:
            return kinds.is_model_class(first) and all(map(kinds.is_model_class, owners))
    return name in operations.ENCODING_METHODS


def _is_handled_like_a_model(run: Run, call: OutsideCall, others: list[OutsideCall]) -> bool:
    """Unlike a plain function: it is moved or restored, it runs with grad off, or its result is detached or ranked."""
    result = call.result
    given = sum(isinstance(each, Data) for each in call.arguments.positional)
    if given == 2:
        return False  # A metric or a distance is moved and ranked too.
    if _is_set_up(run, call) and getattr(call.receiver, "is_foreign", False):
        return True
    # A training step is given the whole batch too, and its loss is detached.
    signs = _RANKING if given > 2 else (*_RANKING, "detach")
    reading = (each for each in others if last_name(each.name) in signs)
    read = (each.receiver or each.arguments.get(0) for each in reading)
    has_no_graph = isinstance(result, Data) and result.node is None
    return has_no_graph or any(value is not None and result in lineage_of(value) for value in read)


def _is_set_up(run: Run, call: OutsideCall) -> bool:
    at = call.place
    path = ir.path_of(at.node.func) if isinstance(at.node, ir.Call) else ""
    scope = evidence.scope_of(run.index, at.module, at.function, path)
    return any(f"{path}.{name}" in usage.calls for usage in evidence.usages(at.module, scope) for name in _SETTING_UP)


def take_for_a_model(run: Run, call: OutsideCall) -> None:
    model, result = call.receiver, call.result
    if isinstance(model, Data) and isinstance(result, Data):
        model.is_module = model.is_guessed = True
        if result.node is not None and call.name == "__call__":
            result.node.own = Certainty.LIKELY
        for loop in result.varies:
            loop.runs_model = True
        run.events.activity += 1  # The loop's next pass sees it as one.
