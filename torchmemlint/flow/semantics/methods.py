"""Methods whose code is not in the project: those of tensors, models, optimizers, loggers and unknown objects."""

from __future__ import annotations

from torchmemlint.flow.semantics import (
    backward,
    containers,
    evidence,
    guessing,
    hooks,
    kinds,
    meters,
    metrics,
    models,
    operations,
    pipelines,
    records,
    tensor_calls,
    tensors,
    threads,
    torch_calls,
)
from torchmemlint.flow.semantics.frameworks import BACKWARD_METHODS, DETACHING_CALLS, has_backward
from torchmemlint.flow.semantics.unseen import call_unknown
from torchmemlint.flow.state.events import GradientReset
from torchmemlint.flow.state.graph import Link
from torchmemlint.flow.state.places import LoopKind
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    ITEM,
    NONE,
    Arguments,
    Const,
    Data,
    Device,
    Func,
    Holder,
    Instance,
    Partial,
    Plain,
    Role,
    Value,
    contents,
    is_computed,
    nodes_in,
    parts_of,
    truth,
)
from torchmemlint.index.classes import ADDING
from torchmemlint.index.symbols import Defined
from torchmemlint.syntax import ir

_LOGGING = frozenset(
    {"info", "debug", "warning", "error", "write", "format", "set_postfix", "set_description", "print"}
)
_SERVING = ("launch", "serve_forever")
_PASSING_THROUGH = frozenset({"prepare", "setup", "prepare_model", "unwrap_model", "setup_module", "setup_dataloaders"})
_ALSO_ON_OTHER_OBJECTS = operations.SUMS | {"max", "min", "to", "view", "log", "sort", "split", "trace", "new"}
"""Given a step's tensor, these are as likely the methods of a meter as of a tensor."""


def of_base_class(run: Run, receiver: Instance, name: str, arguments: Arguments) -> Value:
    """A method that the object inherits from outside the project, or that a subclass has yet to fill in."""
    if pipelines.is_pipeline(receiver) and (result := pipelines.call_method(run, receiver, name, arguments)):
        return result
    if (result := _well_known(run, receiver, name, arguments)) is not None:
        return result
    run.events.met_abstract_method |= receiver is run.stack.frame.receiver and receiver.is_foreign
    is_a_mapping = any(base.endswith(("dict", "Dict", "Mapping")) for base in receiver.cls.outside_bases)
    if (name in containers.METHODS or (name == "update" and is_a_mapping)) and not receiver.is_module:
        return containers.call_method(run, receiver, name, arguments)
    if (result := records.call_method(run, receiver, name, arguments)) is not None:
        return result
    if name == "start" and "threading.Thread" in receiver.cls.outside_bases and receiver.cls.method("run"):
        threads.in_thread(run, run.read_attribute(receiver, "run", arguments.call), Arguments(arguments.call))
        return NONE
    takes_tensors = any(is_computed(data) for value in arguments.values for data in contents(value))
    if receiver.is_module and run.stack.models and takes_tensors:
        return models.forward(run, run.data(run.place(arguments.call), owner=receiver), arguments, name)
    return call_unknown(run, arguments)


def of_data(run: Run, data: Data, name: str, arguments: Arguments) -> Value:
    if data.hook is not None and name == "remove":
        hooks.remove(run, data.hook, arguments.call)
        return NONE
    if data.role is Role.METRIC:
        return metrics.call_method(run, data, name, arguments)
    if name in ("to", "cuda") and data.origin.startswith(operations.TRANSFORMS):
        return data
    if data.origin and pipelines.is_pipeline(data) and (result := pipelines.call_method(run, data, name, arguments)):
        return result
    if data.origin in meters.AVERAGE_METERS:
        return meters.call_method(run, data, name, arguments)
    if data.acts_as is not None and not data.is_module and data.acts_as.cls.has(name):
        return run.call_method(data.acts_as, name, arguments)
    if (result := _well_known(run, data, name, arguments)) is not None:
        return result
    if name == "load_from_checkpoint" and arguments.values:
        return run.data(run.place(arguments.call), is_module=True)
    if not data.is_module and arguments.values:
        guessing.learn_from_method(run, data, name)
    if not is_computed(data) and (result := _of_project_class(run, data, name, arguments)) is not None:
        return result
    if data.is_module and name not in ADDING and name not in containers.READING:
        return _of_model(run, data, name, arguments)
    data.is_tensor |= name in operations.ONLY_ON_TENSORS
    if not data.is_tensor and not data.is_module and (result := _of_object(run, data, name, arguments)) is not None:
        return result
    return _of_tensor(run, data, name, arguments)


def _takes_results(arguments: Arguments) -> bool:
    """Whether it is given something that a model computed."""
    return any(
        data.forward or (data.node and data.node.proof) for value in arguments.values for data in contents(value)
    )


def _of_project_class(run: Run, data: Data, name: str, arguments: Arguments) -> Value | None:
    """An unknown object may be of one of the project's classes. It is worth asking where a tensor is at stake."""
    is_at_stake = _takes_results(arguments) or (
        data.is_module and bool(arguments.values) and bool(run.stack.iterations)
    )
    is_ordinary = name in containers.METHODS or (name in operations.KNOWN and name not in _ALSO_ON_OTHER_OBJECTS)
    if is_at_stake and not is_ordinary and not data.origin and arguments.receiver is not None:
        data.acts_as = data.acts_as or evidence.fitting_instance(run, data, arguments.receiver, name)
        if data.acts_as is not None and data.acts_as.cls.method(name):
            return (
                models.forward(run, data, arguments, name)
                if data.is_module
                else run.call_method(data.acts_as, name, arguments)
            )
    if not (is_at_stake or is_ordinary or data.origin or data.is_module) and _adopts_a_class(
        run, data, name, arguments
    ):
        return of_data(run, data, name, arguments)
    sought = next((each for each in run.start.sought if each.definition.name == name), None)
    if sought is not None and _takes_keywords(sought, arguments):
        run.events.guessed = True
        function = kinds.without_caller(*sought, run.index.class_of(*sought))
        if isinstance(function.receiver, Instance):
            function.receiver.owner = data
        return run.call(function, arguments)
    return None


def _adopts_a_class(run: Run, data: Data, name: str, arguments: Arguments) -> bool:
    """A loop that has no model in sight calls `step(batch)` on what a registry made, and one class fits that."""
    iteration = run.stack.iterations[-1] if run.stack.iterations else None
    if iteration is None or data.acts_as or iteration in data.born or arguments.receiver is None:
        return False
    if not iteration.loop.is_long or iteration.loop.runs_model or run.stack.models:
        return False
    instance = evidence.fitting_instance(run, data, arguments.receiver, name, is_any_kind=True)
    method = instance and instance.cls.method(name)
    if instance is None or method is None:
        return False
    calls = method.definition.usage.calls
    runs_itself = instance.is_module and not calls.isdisjoint(("self", "self.forward"))
    if runs_itself or has_backward(calls):
        data.acts_as = instance
    return data.acts_as is not None


def _takes_keywords(method: Defined, arguments: Arguments) -> bool:
    """`tokenizer.decode(ids, skip_special_tokens=True)` is no call of an autoencoder's `decode(z)`."""
    parameters = method.module.function(method.definition).parameters
    return any(each.star == "**" for each in parameters) or arguments.keywords.keys() <= {
        each.name for each in parameters
    }


def _well_known(run: Run, receiver: Holder, name: str, arguments: Arguments) -> Value | None:
    """Methods that mean the same on any object."""
    first = arguments.get(0, "loss")
    if name in BACKWARD_METHODS:
        roots: list[Value] = [receiver] if _is_own_backward(run, receiver, first) else [first] if first else []
        backward.backward(run, roots, arguments)
    elif name == "zero_grad":
        flag = arguments.get(0, "set_to_none")
        to_none = None if flag is None and not arguments.spread else flag is None or truth(flag) is not False
        run.events.gradient_resets.append(GradientReset(run.place(arguments.call), receiver, to_none))
    elif name in operations.HOOK_KINDS:
        return hooks.register(run, receiver, operations.HOOK_KINDS[name], arguments)
    elif name == "load_state_dict":
        # An optimizer takes the loaded tensors over, so there is no second copy.
        if not (_is_optimizer_or_scheduler(receiver) or _is_stepped(run, receiver, arguments.receiver)):
            models.restore(run, arguments)
    elif (name in DETACHING_CALLS and arguments.values) or name in _LOGGING:
        return Plain()
    elif name == "step" and (denoised := _denoising_step(run, receiver, arguments)) is not None:
        return denoised
    elif name == "step" and _is_optimizer(run, receiver, first):
        return _step(run, receiver, first, arguments)
    elif name == "resume_or_load":
        # The checkpointer of fvcore and Detectron2 loads on the host, and returns what it has not restored.
        return torch_calls.load(run, arguments, Const("cpu"), restores=True)
    else:
        if (name in ("fit", "train") and _is_trainer(receiver)) or (name in _SERVING and not receiver.is_module):
            backward.note_bound_checkpoints(run, run.place(arguments.call), is_whole_job=True)
            if not receiver.is_module and name == "train":
                return run.unknown(arguments.call)  # Unlike a model's `train`, it does not return its object.
        return None if is_computed(receiver) else models.call_method(run, receiver, name, arguments)
    return NONE


def _denoising_step(run: Run, scheduler: Holder, arguments: Arguments) -> Value | None:
    """A diffusion scheduler's `step(prediction, timestep, sample)`, in a loop over timesteps. None for any other."""
    if len(arguments.positional) < 3 or not run.stack.iterations:
        return None
    prediction, timestep, _ = arguments.positional[:3]
    element = run.stack.iterations[-1].element
    if element is None or not (timestep is element or timestep in parts_of(element)):
        return None
    if not any(data.forward for data in contents(prediction)):
        guessing.learn_from_denoising(run, scheduler, prediction)
        return None
    run.stack.iterations[-1].loop.denoises = run.stack.iterations[-1].loop.feeds_model = True
    sample = tensors.derive(run, arguments.positional[:1], Link.LIGHT, arguments.call, is_tensor=True)
    output = run.box("tuple", is_open=True, is_fixed=True)
    for position, name in enumerate(("prev_sample", "pred_original_sample")):
        output.fields.update(dict.fromkeys([(ITEM, position), name, (ITEM, name)], sample))
    return output


def _is_optimizer_or_scheduler(receiver: Holder) -> bool:
    """Torch's own, or another library's that was given a learning rate or a warm-up."""
    if not isinstance(receiver, Data) or receiver.is_module:
        return False
    call = receiver.made.node
    keywords = {each.keyword for each in call.arguments} if isinstance(call, ir.Call) else set()
    is_made_as_one = not keywords.isdisjoint(("lr", "num_warmup_steps"))
    is_torchs = receiver.role is Role.OPTIMIZER or "lr_scheduler" in receiver.origin or "GradScaler" in receiver.origin
    return is_torchs or is_made_as_one


def _is_stepped(run: Run, receiver: Holder, written: ir.Expr | None) -> bool:
    """Something unknown that is used as only an optimizer, a scheduler or a gradient scaler is."""
    if written is None or not isinstance(receiver, Data) or receiver.is_module:
        return False
    frame, path = run.stack.frame, ir.path_of(written)
    usages = list(evidence.usages(frame.module, evidence.scope_of(run.index, frame.module, frame.function, path)))
    if any(path in each.calls or f"{path}.backward" in each.calls for each in usages):
        return False  # DeepSpeed's engine is the model too.
    return any(f"{path}.step" in each.bare_calls or f"{path}.scale().backward" in each.calls for each in usages)


def call_scaler(run: Run, arguments: Arguments) -> bool:
    """`scaler(loss, optimizer, parameters=...)`, as of timm's `NativeScaler`, backpropagates and steps."""
    if len(arguments.positional) < 2 or "parameters" not in arguments.keywords:
        return False
    loss, optimizer = arguments.positional[:2]
    is_zeroed = any(reset.target is optimizer for reset in run.events.gradient_resets)
    if not (nodes_in([loss]) and (is_zeroed or getattr(optimizer, "role", None) is Role.OPTIMIZER)):
        return False
    backward.backward(run, [loss], Arguments(arguments.call, [loss]))
    if isinstance(optimizer, Holder):
        _step(run, optimizer, None, Arguments(arguments.call))
    return True


def _is_trainer(receiver: Holder) -> bool:
    """Lightning's, Hugging Face's or Detectron2's, whose loop is out of sight."""
    if isinstance(receiver, Instance):
        return any(base.endswith("Trainer") for base in receiver.cls.outside_bases)
    return isinstance(receiver, Data) and (ir.called_name(receiver.made.node) or "").endswith("Trainer")


def _is_own_backward(run: Run, receiver: Holder, first: Value | None) -> bool:
    """`loss.backward(gradient)`, as opposed to `accelerator.backward(loss)`."""
    is_fresh = bool(receiver.born) and receiver.born == run.stack.iterations
    return (
        isinstance(receiver, Data) and not receiver.is_module and (first is None or is_computed(receiver) or is_fresh)
    )


def _is_optimizer(run: Run, receiver: Holder, argument: Value | None) -> bool:
    zeroed = {reset.target for reset in run.events.gradient_resets}
    if any(
        isinstance(value, Data) and (value.role is Role.OPTIMIZER or value in zeroed) for value in (receiver, argument)
    ):
        return True
    if argument is not None or not run.events.backwards or "lr_scheduler" in getattr(receiver, "origin", ""):
        return False
    last, iterations = run.events.backwards[-1].place, run.stack.iterations
    # Once an inner loop has stepped the optimizer, what steps after that loop is a scheduler.
    if any(iteration.loop.steps_optimizer for iteration in last.iterations[len(iterations) :]):
        return False
    return last.iterations[:1] == iterations[:1]


def _step(run: Run, receiver: Holder, first: Value | None, arguments: Arguments) -> Value:
    run.events.optimizer_steps.append((run.place(arguments.call), first if isinstance(first, Data) else receiver))
    if run.stack.iterations:
        iteration, written = run.stack.iterations[-1], arguments.receiver
        iteration.loop.steps_optimizer = True
        if isinstance(written, ir.Subscript) and run.events.last_value(written.indices[0]) is iteration.element:
            iteration.loop.kind = LoopKind.FIXED  # In `optimizers[i].step()` the loop over `i` is over models.
    closure = first or arguments.keywords.get("closure")
    if not isinstance(closure, (Func, Partial)):
        return NONE
    results: list[Value] = []

    def evaluate(number: Value) -> bool:
        results.append(run.call(closure, Arguments(arguments.call)))
        return True

    if getattr(receiver, "origin", "").endswith("LBFGS") and not run.stack.iterations:
        run.iterate(Plain(is_range=True), arguments.call, evaluate)  # One such step is a whole optimization.
    else:
        evaluate(NONE)
    return run.join(results)


def _of_model(run: Run, model: Data, name: str, arguments: Arguments) -> Value:
    if name == "generate":
        tensors.note_work(run, trains=False)
        if truth(arguments.keywords.get("return_dict_in_generate", NONE)):
            return models.generated(run, arguments)
    if not arguments.values:
        return run.unknown(arguments.call)
    if name in operations.WITHOUT_GRAD_METHODS:
        return run.data(run.place(arguments.call))
    if ir.is_discarded(arguments.call, run.stack.statement):
        # A model that is given a loss and gives nothing back learns from it.
        for node in nodes_in(item for value in arguments.values for item in contents(value) if item.forward):
            node.returned = True
    return models.forward(run, model, arguments, name)


def _of_object(run: Run, data: Data, name: str, arguments: Arguments) -> Value | None:
    """Methods that tell what an unknown is: a container, a pool of threads, a gradient scaler, an accelerator."""
    if data.origin == "contextvars.ContextVar" and name == "get":
        return run.read_attribute(data, "value", arguments.call)
    most_arguments = 2 if name in ("insert", "get", "pop", "setdefault") else 1
    is_a_containers = name in containers.METHODS or (name == "update" and containers.is_a_state_dict(data))
    if is_a_containers and len(arguments.positional) <= most_arguments:
        return containers.call_method(run, data, name, arguments)
    if name == "scale" and len(arguments.values) == 1:
        return tensors.derive(run, arguments.values, Link.LIGHT, arguments.call)
    if name in _PASSING_THROUGH and arguments.positional:
        return arguments.positional[0] if len(arguments.positional) == 1 else run.sequence(arguments.positional)
    if name in ("gather", "gather_for_metrics") and data.forward is None and len(arguments.values) == 1:
        # An accelerator's: with one process it returns what it is given.
        return arguments.values[0] if _takes_results(arguments) and not is_computed(data) else None
    return threads.call_method(run, data, name, arguments)


def _of_tensor(run: Run, data: Data, name: str, arguments: Arguments) -> Value:
    at, inputs = arguments.call, [data, *arguments.values]
    if is_computed(data) or not (name in _ALSO_ON_OTHER_OBJECTS and _takes_results(arguments)):
        result = tensor_calls.apply(run, name, data, arguments)
        if result is not None:
            return result
    if data.role is Role.ARRAY:
        return data if name in ("copy", "astype") else Plain(varies=data.varies)
    # Unlike torch's distributions, that of a diffusers autoencoder keeps the graph in `sample`.
    is_a_latent = name in ("sample", "mode") and data.attribute == "latent_dist"
    if (name in ("log_prob", "rsample", "entropy") or is_a_latent) and data.forward:
        return tensors.derive(run, inputs, Link.SAVING, at, is_tensor=True)
    if name == "sample" and data.forward:
        return tensors.integer(run, [data], at)
    is_a_part = data.owner is not None and data.owner.is_module and bool(arguments.values)
    if is_a_part and (run.stack.models or _evaluates_a_batch(data, arguments)):
        return models.forward(run, data, arguments, name)
    return call_unknown(run, arguments, data)


def _evaluates_a_batch(part: Data, arguments: Arguments) -> bool:
    """`model.decoder.predict(x.cuda())`, after `model.eval()`."""
    given = (data for value in arguments.values for data in contents(value))
    return bool(models.is_evaluating(part)) and any(it.device is Device.ACCELERATOR and it.varies for it in given)
