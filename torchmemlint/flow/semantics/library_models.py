"""Libraries' functions that make, freeze or run a model."""

from __future__ import annotations

from torchmemlint.flow.semantics import kinds, operations, pipelines
from torchmemlint.flow.semantics.frameworks import STEP_CALLBACKS
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import FALSE, NONE, Arguments, Data, Func, Holder, Plain, Value, options_of, truth
from torchmemlint.syntax import ir
from torchmemlint.syntax.outline import last_name

_CONSTRUCTORS = (".from_pretrained", ".from_config", ".from_single_file")
_WITH_TRANSFORMS = {"clip.load": 1, "clip.clip.load": 1, "open_clip.create_model_and_transforms": 2}
"""These return a model, and so many functions that prepare its images."""
_COMPILING = ("torch.jit.freeze", ".convert_fx")
"""These return a model that nothing can train."""
_TIMM_FREEZES = {
    f"timm.utils.{part}{name}": name == "freeze" for part in ("", "model.") for name in ("freeze", "unfreeze")
}
_WRAPPING_A_MODEL = (
    "sentence_transformers.SentenceTransformer",
    "sentence_transformers.CrossEncoder",
    "ultralytics.YOLO",
)


def use(run: Run, dotted: str, arguments: Arguments) -> Value | None:
    """Of a function that is given a model. None for any other."""
    if dotted in operations.MODEL_RUNNERS:
        return run_model(run, arguments, *operations.MODEL_RUNNERS[dotted])
    if dotted in _TIMM_FREEZES and isinstance(model := arguments.get(0, "root_module"), Holder):
        is_for_all = arguments.get(1, "submodules") is None
        model.frozen = _TIMM_FREEZES[dotted] and (is_for_all or model.frozen)
        return NONE
    if dotted.endswith(_COMPILING):
        is_frozen = True
    elif dotted.startswith("peft.") and dotted.endswith(".from_pretrained") and "PeftModel" in dotted:
        position = 2 if "AutoPeftModel" in dotted else 3
        is_frozen = truth(arguments.get(position, "is_trainable") or FALSE) is False
    elif dotted == "peft.get_peft_model" and _is_for_inference(arguments.get(1, "peft_config")):
        is_frozen = True
    else:
        return None
    return run.data(run.place(arguments.call), is_module=True, frozen=is_frozen, origin=dotted.rpartition(".")[0])


def _is_for_inference(settings: Value | None) -> bool:
    """`LoraConfig(inference_mode=True)`."""
    call = settings.made.node if isinstance(settings, Data) else None
    flags = (each.value for each in call.arguments if each.keyword == "inference_mode") if type(call) is ir.Call else ()
    return any(isinstance(flag, ir.Literal) and flag.value is True for flag in flags)


def run_model(run: Run, arguments: Arguments, *wanted: tuple[int, str]) -> Value | None:
    """`wanted` says where the model and its inputs are. None if nothing is known of the model."""
    model, *inputs = (arguments.get(*each) or NONE for each in wanted)
    is_known = all(type(option) is Func or getattr(option, "is_module", False) for option in options_of(model))
    return run.call(model, Arguments(arguments.call, inputs)) if is_known else None


def make(run: Run, dotted: str, arguments: Arguments) -> Value | None:
    """Of a function or class that gives a model, or what stands in for one. None for any other."""
    at, first = arguments.call, arguments.get(0)
    cls = dotted.rpartition(".")[0] if dotted.endswith(_CONSTRUCTORS) else dotted
    if dotted in STEP_CALLBACKS and isinstance(first, Func):
        run.callbacks.append((first, STEP_CALLBACKS[dotted]))
    elif dotted == "deepspeed.initialize" and (model := arguments.get(1, "model")):
        return run.sequence([model, *(run.unknown(at) for _ in range(3))])
    elif "_Weights" in dotted or dotted.startswith("torchvision.models._utils._"):
        return run.unknown(at)  # A helper, or what describes a model's weights and transforms.
    elif dotted in _WITH_TRANSFORMS:
        transforms = (run.unknown(at) for _ in range(_WITH_TRANSFORMS[dotted]))
        return run.sequence([run.data(run.place(at), is_module=True, origin=dotted), *transforms])
    elif cls.startswith(("transformers.TF", "transformers.Flax", "diffusers.Flax")):
        return Plain()
    elif dotted.startswith(operations.MODEL_SOURCES) or (kinds.is_model_name(cls) and last_name(cls)[:1].isupper()):
        return run.data(run.place(at), is_module=True, origin=cls)
    elif pipelines.is_pipeline_name(cls):
        return pipelines.make(run, cls, arguments)
    elif cls.startswith(("transformers.", "diffusers.")) and (
        "pipeline" in last_name(cls).lower() or "Collator" in cls
    ):
        return Plain()  # A pipeline turns grad off itself, and a collator only pads.
    elif cls.startswith("optimum.") and last_name(cls).startswith(("ORT", "OV")):
        return Plain()  # It runs on ONNX Runtime or OpenVINO.
    elif cls in _WRAPPING_A_MODEL or cls in operations.INFERERS:
        return run.unknown(at, origin=cls)
    return None
