"""What training frameworks do with the code that they are given, as data.

Read from the source of lightning 2.6.6, transformers 5.17.0, accelerate 1.16.0, deepspeed 0.20.3, torchmetrics 1.9.0,
pytorch-ignite 0.5.5, wandb 0.32.0 and mlflow 3.18.2. Fabric, Accelerate and DeepSpeed leave the loop to the user, so
they appear only among the calls.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache

from torchmemlint.flow.state.run import Step
from torchmemlint.index.classes import ClassInfo
from torchmemlint.syntax.outline import Definition, Outline, last_name


@dataclass(frozen=True)
class Framework:
    name: str
    packages: tuple[str, ...]
    """Top-level import names."""
    bases: tuple[str, ...]
    """How the name of each base class ends."""
    steps: Mapping[str, Step]
    is_module: bool = False
    model_argument: int | str | None = None
    """Where each of its steps is given the model."""


_TRAINS = Step(grad=True, backpropagates_result=True)
EVERY_REQUEST = Step(grad=True, backpropagates_result=False, serves=True)
EVERY_BATCH = Step(grad=True, backpropagates_result=False)
_BATCH_WITHOUT_GRAD = Step(grad=False, backpropagates_result=False)
_ONCE_WITH_GRAD = Step(grad=True, backpropagates_result=False, per_batch=False)
_ONCE_WITHOUT_GRAD = Step(grad=False, backpropagates_result=False, per_batch=False)

LIGHTNING = ("lightning", "pytorch_lightning")
_EVALUATION_STAGES = ("validation", "test", "predict")

# Modules and callbacks share these. The outputs that on_train_batch_end receives have their "loss" detached and any
# other entry as training_step returned it, so they are not listed as live.
_LIGHTNING_HOOKS = {
    "on_train_batch_start": EVERY_BATCH,
    "on_train_batch_end": EVERY_BATCH,
    "on_after_backward": EVERY_BATCH,
    "on_before_zero_grad": EVERY_BATCH,
    "on_train_start": _ONCE_WITH_GRAD,
    "on_train_epoch_start": _ONCE_WITH_GRAD,
    "on_train_epoch_end": _ONCE_WITH_GRAD,
    "on_train_end": _ONCE_WITH_GRAD,
    # Runs inside optimizer.step(), where torch's own optimizers turn grad on for the closure.
    "on_before_optimizer_step": EVERY_BATCH,
    **{f"on_{stage}_batch_{edge}": _BATCH_WITHOUT_GRAD for stage in _EVALUATION_STAGES for edge in ("start", "end")},
    **{
        f"on_{stage}_{edge}": _ONCE_WITHOUT_GRAD
        for stage in _EVALUATION_STAGES
        for edge in ("start", "epoch_start", "epoch_end", "end")
    },
}

_HTTP_METHODS = dict.fromkeys(["do_GET", "do_POST", "get", "post"], EVERY_REQUEST)

FRAMEWORKS: tuple[Framework, ...] = (
    Framework(
        name="Lightning",
        packages=LIGHTNING,
        bases=("LightningModule",),
        steps={
            **_LIGHTNING_HOOKS,
            # Under manual optimization the step calls manual_backward itself.
            "training_step": _TRAINS,
            **{
                f"{stage}_step": Step(grad=False, backpropagates_result=False, moves_batch=True)
                for stage in _EVALUATION_STAGES
            },
            # Those of Lightning 1.
            **dict.fromkeys(["validation_epoch_end", "test_epoch_end"], _ONCE_WITHOUT_GRAD),
            **dict.fromkeys(["validation_step_end", "test_step_end"], _BATCH_WITHOUT_GRAD),
            "on_before_backward": Step(grad=True, backpropagates_result=False, live_arguments=(0,)),
            "backward": Step(grad=True, backpropagates_result=False, live_arguments=(0,)),
            "optimizer_step": EVERY_BATCH,
            "optimizer_zero_grad": EVERY_BATCH,
        },
        is_module=True,
    ),
    Framework(
        name="Lightning callback",
        packages=LIGHTNING,
        bases=(
            *(
                "Callback",
                "PredictionWriter",
                "EarlyStopping",
                "Checkpoint",
                "ProgressBar",
                "ProgressBarBase",
                "Monitor",
            ),
            *("Finetuning", "Finder", "Summary", "Pruning", "Averaging", "Timer", "Scheduler", "Detection"),
        ),
        steps={
            **_LIGHTNING_HOOKS,
            "on_before_backward": Step(grad=True, backpropagates_result=False, live_arguments=(2,)),
            **{
                f"on_{stage}_batch_end": Step(grad=False, backpropagates_result=False, outputs_argument=2)
                for stage in _EVALUATION_STAGES
            },
            "write_on_batch_end": _BATCH_WITHOUT_GRAD,
            "write_on_epoch_end": _ONCE_WITHOUT_GRAD,
        },
        model_argument=1,
    ),
    Framework(
        name="Hugging Face Trainer",
        packages=("transformers", "trl", "sentence_transformers"),
        bases=("Trainer",),
        steps={
            # The stock prediction_step calls it too, under no_grad.
            "compute_loss": _TRAINS,
            # Does its own backward pass; the Trainer only adds its result to a total.
            "training_step": EVERY_BATCH,
            # The stock method holds the no_grad, so an override has to bring its own.
            "prediction_step": EVERY_BATCH,
        },
        model_argument=0,
    ),
    Framework(
        name="Hugging Face callback",
        packages=("transformers",),
        bases=("TrainerCallback",),
        # Grad is on in all of them, during evaluation too.
        steps={
            "on_step_begin": EVERY_BATCH,
            "on_substep_end": EVERY_BATCH,
            "on_pre_optimizer_step": EVERY_BATCH,
            "on_optimizer_step": EVERY_BATCH,
            "on_step_end": EVERY_BATCH,
            "on_prediction_step": EVERY_BATCH,
            "on_train_begin": _ONCE_WITH_GRAD,
            "on_epoch_begin": _ONCE_WITH_GRAD,
            "on_epoch_end": _ONCE_WITH_GRAD,
            "on_evaluate": _ONCE_WITH_GRAD,
            "on_predict": _ONCE_WITH_GRAD,
            "on_log": _ONCE_WITH_GRAD,
            "on_train_end": _ONCE_WITH_GRAD,
        },
        model_argument="model",
    ),
    Framework(
        name="torchmetrics",
        packages=("torchmetrics",),
        bases=("Metric",),
        # Calling the metric runs update with grad on, but on a scratch state that is then merged with grad off.
        # Either way a summed state has no graph, while an argument appended as it came keeps the caller's.
        steps={"update": _BATCH_WITHOUT_GRAD},
        is_module=True,
    ),
    Framework(name="Ignite metric", packages=("ignite",), bases=("Metric",), steps={"update": _BATCH_WITHOUT_GRAD}),
    Framework(name="http.server", packages=("http",), bases=("RequestHandler",), steps=_HTTP_METHODS),
    Framework(name="Tornado", packages=("tornado",), bases=("RequestHandler",), steps=_HTTP_METHODS),
    Framework(name="LitServe", packages=("litserve",), bases=("LitAPI",), steps={"predict": EVERY_REQUEST}),
)

_HANDLER_DECORATORS = (".route", ".post", ".get", ".put", ".api_route", ".websocket", ".task")
_GRADIO_EVENTS = frozenset({"Interface", "ChatInterface", "click", "submit", "change", "upload", "then", "select"})

STEP_CALLBACKS: Mapping[str, Step] = {
    "ignite.engine.Engine": EVERY_BATCH,
    "ignite.engine.engine.Engine": EVERY_BATCH,
    "ignite.engine.DeterministicEngine": EVERY_BATCH,
    "ignite.engine.deterministic.DeterministicEngine": EVERY_BATCH,
}
"""Callables whose first argument is a function that they run on every batch."""

BACKWARD_METHODS: frozenset[str] = frozenset({"backward", "manual_backward"})
"""Methods that backpropagate their first argument: of an Accelerator, a Fabric, a DeepSpeed engine, a LightningModule.

A tensor's own `backward`, as in `scaler.scale(loss).backward()`, backpropagates the receiver instead.
"""

SIGNS_OF_BACKWARD = BACKWARD_METHODS | {"grad", "zero_grad"}
"""A program that clears gradients has a backward pass, if only in a library, as with timm's `NativeScaler`."""

DETACHING_CALLS: frozenset[str] = frozenset(
    {
        # LightningModule (unless given enable_graph=True), Fabric, Accelerator, and a wandb run
        "log",
        "log_dict",
        # torch.utils.tensorboard.SummaryWriter
        "add_scalar",
        "add_scalars",
        "add_histogram",
        "add_image",
        "add_images",
        "wandb.log",
        "mlflow.log_metric",
        "mlflow.log_metrics",
    }
)
"""Calls that keep no graph of their arguments.

A bare name means a method whose source is not in sight, on something other than a tensor or the torch namespace.
"""


def has_backward(calls: Iterable[str]) -> bool:
    return not BACKWARD_METHODS.isdisjoint(map(last_name, calls))


def is_handler(outline: Outline, function: Definition) -> bool:
    """Of a web service's requests, a queue's tasks or a Gradio widget's events."""
    if any(name.endswith(_HANDLER_DECORATORS) for name in function.decorators):
        return True
    scopes = outline.scopes() if "gradio" in outline.top_level_packages else ()
    wiring = (usage for _, usage in scopes if not _GRADIO_EVENTS.isdisjoint(map(last_name, usage.calls)))
    return any(function.name in map(last_name, usage.reads) for usage in wiring)


def step_of(cls: ClassInfo, method: Definition) -> Step | None:
    """How a framework calls a method of the class, if one does."""
    if (framework := framework_of(cls)) and method.name in framework.steps:
        return replace(framework.steps[method.name], model_argument=framework.model_argument)
    return _ONCE_WITHOUT_GRAD if _is_entry_of_a_node(cls, method) else None


def _is_entry_of_a_node(cls: ClassInfo, method: Definition) -> bool:
    """ComfyUI runs its nodes in inference mode. One of the older kind has no base, and names its method in FUNCTION."""
    if "FUNCTION" not in cls.fields or "RETURN_TYPES" not in cls.fields:
        return method.name == "execute" and any(base.endswith(".ComfyNode") for base in cls.outside_bases)
    names = (value for each in cls.lineage for _, value in each.module.assigned_to(each.definition, "FUNCTION"))
    return getattr(next(names, None), "value", None) == method.name


@cache
def _framework_of(bases: tuple[str, ...]) -> Framework | None:
    fitting = (
        framework
        for base in bases
        for framework in FRAMEWORKS
        if base.partition(".")[0] in framework.packages and base.endswith(framework.bases)
    )
    return next(fitting, None)


def framework_of(cls: ClassInfo) -> Framework | None:
    return _framework_of(cls.outside_bases)
