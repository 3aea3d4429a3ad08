"""Models: a forward pass, and the methods that every model has."""

from __future__ import annotations

from msgspec.structs import replace

from torchmemlint.flow.semantics import backward, evidence, freezing, hooks, kinds, operations, tensors
from torchmemlint.flow.state import graph
from torchmemlint.flow.state.events import Forward
from torchmemlint.flow.state.graph import Certainty, Link, Node
from torchmemlint.flow.state.places import Place
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    FALSE,
    ITEM,
    PLAIN,
    TRUE,
    Arguments,
    Box,
    Const,
    Data,
    Either,
    Func,
    Holder,
    Instance,
    Role,
    Size,
    Value,
    contents,
    items_of,
    nodes_in,
    truth,
    varying,
)
from torchmemlint.syntax import ir
from torchmemlint.syntax.outline import Definition, last_name

EVALUATING = "<evaluating>"
_GENERATED = ("scores", "logits", "hidden_states", "attentions")


def is_evaluating(model: Holder) -> bool | None:
    flags = (holder.fields[EVALUATING] for holder in model.lineage() if EVALUATING in holder.fields)
    return truth(next(flags, PLAIN))


def _is_frozen(model: Holder) -> bool:
    return any(
        holder.frozen
        or (isinstance(holder, Instance) and not holder.initialised and evidence.freezes_itself(holder.cls))
        for holder in model.lineage()
    )


def _is_a_plain_encoder(origin: str) -> bool:
    """A library's model whose other methods, such as `encode`, leave grad as it is."""
    is_an_autoencoder = origin.startswith("diffusers.") and "Autoencoder" in last_name(origin)
    return is_an_autoencoder or origin.startswith(("clip.", "open_clip."))


def _is_a_pass(run: Run, model: Holder, method: str) -> bool:
    if method == "forward" or not isinstance(model, Data):
        return method == "forward"
    if _is_a_plain_encoder(model.origin):
        return method.startswith(("encode", "decode"))
    is_in_doubt = model.is_guessed and any(loop.may_lack_a_model for loop in run.stack.loops)
    if is_in_doubt and not run.stack.models and evidence.only_runs_layers(run.index, method):
        return True
    if method == "predict_step" and not any(run.index.classes_fitting(method, ())):
        return True  # Lightning's own calls the model, and leaves grad to the Trainer.
    # Code that comes with a model from the hub, as Jina's does, may turn grad off in its `encode_text`.
    is_from_the_hub = model.origin.startswith("transformers.") and method.startswith("encode")
    return method in operations.ENCODING_METHODS and model.acts_as is None and not is_from_the_hub


def forward(run: Run, model: Holder, arguments: Arguments, method: str = "forward") -> Value:
    """`method` is another one where its code may or may not run the model."""
    if isinstance(model, Data) and (model.role is Role.CRITERION or kinds.is_functional(model)):
        size = model.size if model.role is Role.CRITERION else None
        return tensors.derive(run, arguments.values, Link.SAVING, arguments.call, size, is_tensor=True)
    place, outer, is_direct = run.place(arguments.call), run.stack.models, _is_a_pass(run, model, method)
    tensors.note_use_as_tensor(arguments.values)
    frozen = any(map(_is_frozen, (*outer, model)))
    known_nodes = len(run.heap.nodes)
    if not outer:
        _note_pass(run, model, arguments, place, is_direct)
    result = _look_into(run, model, arguments, method)
    if result is None and _is_declared_without_grad(run, model, method):
        size = Size.BATCH if is_direct else Size.UNKNOWN
        return run.data(run.place(arguments.call), size=size, forward=place, varies=varying(arguments.values))
    is_weightless = evidence.is_weightless(model)
    own = Certainty.NONE if frozen or is_weightless else Certainty.SURE
    hooked = hooks.fire_forward(run, model, place, own) if is_direct and not outer else []
    is_seen = result is not None
    if result is None:
        result = _opaque_output(run, model, arguments, place, hooked, own, is_direct)
    # Another method may only prepare a batch.
    is_pass = is_direct or (is_seen and any(node.link is Link.FORWARD for node in run.heap.nodes[known_nodes:]))
    if is_seen and not is_weightless:
        result = _as_output(run, result, place, hooked, Link.OUTPUT if is_pass else Link.SAME, set())
        for node in nodes_in([result]) if frozen else ():
            node.is_of_frozen_model = True
    # A definition that is evaluated out of turn has lost the grad mode that it ran in.
    if not (outer or frozen or run.stack.definitions or (is_weightless and is_seen)):
        nodes = [node for node in nodes_in([result]) if node.from_call]
        nodes = nodes or [node for node in run.heap.nodes[known_nodes:] if node.link is Link.FORWARD and node.own]
        evaluating = is_evaluating(model) is True
        nodes = nodes if is_pass or not is_seen or evaluating else []
        event = Forward(place, model, arguments.values, nodes, run.heap.grad, evaluating, is_pass)
        run.events.forwards.append(event)
    return result


def _is_declared_without_grad(run: Run, model: Holder, name: str) -> bool:
    """A method that was not followed runs with grad off, in every class of the project that it could be from."""
    is_open = isinstance(model, Data) and not model.origin and name != "forward"
    classes = run.index.classes_fitting(name, ()) if is_open else [model.cls] if isinstance(model, Instance) else []
    are_without_grad = (evidence.returns_without_grad(*found) for cls in classes if (found := cls.method(name)))
    return next(are_without_grad, False) and all(are_without_grad)


def _note_pass(run: Run, model: Holder, arguments: Arguments, place: Place, is_direct: bool) -> None:
    tensors.note_work(run, trains=False, is_sure=is_direct)
    whole = list(model.lineage())[-1]
    ensemble = freezing.ensemble_of(run, whole)
    for iteration in set((ensemble or whole).born) & set(run.stack.iterations):
        iteration.loop.builds_model = True
    if ensemble is not None and EVALUATING in ensemble.fields:
        whole.fields.setdefault(EVALUATING, ensemble.fields[EVALUATING])
    for loop in varying(arguments.values):
        loop.feeds_model = True
    if run.stack.iterations:
        backward.note_bound_checkpoints(run, place)


def is_in_a_group_of_models(value: Data) -> bool:
    """It is an item of something unknown, each of whose items was put in a mode."""
    group = value.owner
    return isinstance(group, Data) and not group.is_module and EVALUATING in group.fields and value.attribute is None


def _look_into(run: Run, model: Holder, arguments: Arguments, name: str) -> Value | None:
    """The outermost model shows the shape of the result. An inner one matters only if it keeps something."""
    instance = model.acts_as if isinstance(model, Data) and name != "forward" else model
    for layer in items_of(model) if isinstance(model, Data) and name == "forward" else ():
        # Of a `Sequential`, only the layers that keep something are known.
        if isinstance(layer, Instance) and layer not in run.stack.models:
            run.stack.models = (*run.stack.models, model)
            hidden = _opaque_output(run, model, arguments, run.place(arguments.call), [], Certainty.LIKELY, True)
            _look_into(run, layer, Arguments(arguments.call, [hidden]), name)
            run.stack.models = run.stack.models[:-1]
    if not isinstance(instance, Instance) or (method := instance.cls.method(name)) is None:
        return None
    if run.stack.models and not kinds.has_effects(instance.cls):
        return None
    run.stack.models = (*run.stack.models, model)
    result = run.follow(kinds.bound(method, instance), arguments)
    run.stack.models = run.stack.models[:-1]
    return result


def _opaque_output(
    run: Run, model: Holder, arguments: Arguments, place: Place, hooked: list[Node], own: Certainty, is_direct: bool
) -> Data:
    role, origin = (model.role, model.origin) if isinstance(model, Data) else (Role.NONE, "")
    leaves_grad_on = not isinstance(model, Instance) and (not origin or _is_a_plain_encoder(origin))
    can_record = bool(own)
    if not model.is_module or origin == "torch.hub.load" or (isinstance(model, Data) and model.is_guessed):
        own = min(own, Certainty.LIKELY)
    link, own = (Link.FORWARD, own) if is_direct else (Link.UNKNOWN, min(own, Certainty.MAYBE))
    later = run.place(arguments.call)
    node = run.heap.recorded(link, [*nodes_in(arguments.values), *hooked], later, own)
    if node is not None and not is_direct:
        node.is_method_result = (
            len(arguments.values) <= 2 and can_record and model.is_module and leaves_grad_on and not run.stack.models
        )
    return run.data(
        later,
        node=node,
        is_tensor=role is Role.LAYER,
        role=Role.RECURRENT if role is Role.RECURRENT else Role.NONE,
        origin=origin if role is Role.RECURRENT else "",
        size=Size.BATCH if is_direct else Size.UNKNOWN,
        forward=place,
        varies=varying(arguments.values),
    )


def generated(run: Run, arguments: Arguments) -> Value:
    """With `return_dict_in_generate`, transformers gives the key-value cache too, and what else is asked for."""
    place, varies = run.place(arguments.call), varying(arguments.values)
    asked = (name for name in _GENERATED if truth(arguments.keywords.get(f"output_{name}", FALSE)) is not False)
    output = run.box("dict", is_open=True, has_items_as_attributes=True, varies=varies)
    output.fields[ITEM, "sequences"] = run.data(place, varies=varies)
    for name in ("past_key_values", *asked):
        output.fields[ITEM, name] = run.data(place, size=Size.BATCH, forward=place, varies=varies)
    for loop in varies:
        loop.feeds_model = True
    return output


def _as_output(run: Run, value: Value, place: Place, hooked: list[Node], link: Link, done: set[Value]) -> Value:
    """Marks what a followed `forward` returned as the model's output."""
    if isinstance(value, Data) and not value.is_module:
        if value.forward is None and not (value.node and value.node.from_call):
            return value
        later = run.place(place.node)
        has_graph = value.node is not None and run.heap.grad is not False
        node = run.heap.node(link, [*nodes_in([value]), *hooked], later) if has_graph else None
        is_batch = value.size is Size.UNKNOWN or (value.size is Size.SMALL and value.node)
        size = Size.BATCH if is_batch and link is Link.OUTPUT else value.size
        shares = value.shares if value.sliced else None
        return replace(
            value, node=node, forward=place, size=size, fields={}, made=later, shares=shares, is_flattened=False
        )
    if isinstance(value, Either):
        return run.join([_as_output(run, option, place, hooked, link, done) for option in value.options] or [value])
    if isinstance(value, (Box, Instance)) and value.time > place.time and not value.is_module and value not in done:
        done.add(value)
        value.fields = {key: _as_output(run, item, place, hooked, link, done) for key, item in value.fields.items()}
    return value


def call_method(run: Run, model: Holder, name: str, arguments: Arguments) -> Value | None:
    """One of `nn.Module`'s own methods, on something that is or turns out to be a model. None for any other."""
    at = arguments.call
    is_given_data = any(not (isinstance(each, Const) and isinstance(each.value, bool)) for each in arguments.values)
    if name in operations.MODULE_EVIDENCE and not (name in ("train", "eval") and is_given_data):
        model.is_module = True
    if not model.is_module:
        return None
    if name == "forward":
        return forward(run, model, arguments)
    if name.removeprefix("named_") in ("parameters", "modules", "children"):
        role = Role.PARAMETERS if name.endswith("parameters") else Role.LAYERS
        return run.data(run.place(at), role=role, owner=model, attribute=name)
    if name == "get_submodule":
        return run.data(run.place(at), is_module=True, owner=model)
    if name in ("state_dict", "buffers", "named_buffers"):
        return run.data(run.place(at), role=Role.WEIGHTS if name == "state_dict" else Role.NONE, owner=model)
    if name in ("train", "eval"):
        _set_mode(run, model, FALSE if name == "eval" else arguments.get(0, "mode") or TRUE, arguments)
    elif name in ("requires_grad_", "freeze", "unfreeze"):
        freezing.freeze(run, model, name == "freeze" or truth(arguments.get(0, "requires_grad") or TRUE) is not True)
    elif name == "apply":
        _apply(run, model, arguments.get(0, "fn"), at)
    elif name == "register_buffer":
        key, value = arguments.get(0, "name"), arguments.get(1, "tensor")
        if isinstance(key, Const) and isinstance(value, Data):
            value.owner, value.attribute = model, str(key.value)
            run.heap.write(model, key.value, value)
    elif name not in operations.MODULE_HOUSEKEEPING:
        return None
    return model


def _set_mode(run: Run, model: Holder, training: Value, arguments: Arguments) -> None:
    decided = truth(training)
    run.heap.write(model, EVALUATING, PLAIN if decided is None else Const(not decided))
    if (group := freezing.group_of(run, model)) is not None:
        run.heap.write(group, EVALUATING, model.fields[EVALUATING])
    if decided is False:
        run.events.evaluations.append((run.place(arguments.call), model))


def _apply(run: Run, model: Holder, function: Value | None, at: ir.Node) -> None:
    """`model.apply(function)`. Only one that freezes can make a difference."""
    source = function.source if isinstance(function, Func) else None
    if isinstance(source, Definition):
        names = map(last_name, source.usage.switched_off)
    else:
        names = map(str, map(ir.called_name, ir.walk([source])))
    if function is not None and any(name.startswith("requires_grad") for name in names):
        layers = run.data(run.place(at), role=Role.LAYERS, owner=model)
        run.iterate(layers, at, lambda layer: bool(run.call(function, Arguments(at, [layer]))))


def restore(run: Run, arguments: Arguments) -> None:
    """`load_state_dict` shows that what `torch.load` gave is a checkpoint, not a data set."""
    # With assign=True the model takes the tensors over, so there is no second copy.
    if not run.events.loads or "assign" in arguments.keywords:
        return
    # In `own = net.state_dict(); own.update(saved)` the checkpoint is among the items.
    merged = (value for value in arguments.values if isinstance(value, Data))
    given = [*arguments.values, *(item for value in merged for item in items_of(value))]
    sources = {holder for value in given for data in contents(value) for holder in data.lineage()}
    made_from = set(graph.ancestors(nodes_in(given), since=run.events.loads[0].place.time))
    for load in run.events.loads:
        if load.checkpoint in sources or load.checkpoint.node in made_from:
            load.restored += arguments.positional[:1]
