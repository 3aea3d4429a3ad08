"""The pipelines of diffusers. A call of one turns grad off; the models in it, and `encode_prompt`, leave it on."""

from __future__ import annotations

from collections.abc import Hashable

from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import NONE, Arguments, Data, Holder, Instance, Plain, Value
from torchmemlint.index.classes import ClassInfo
from torchmemlint.syntax import ir
from torchmemlint.syntax.outline import last_name

_MODEL = "diffusers.ModelMixin"
_MODELS = {
    **dict.fromkeys(("unet", "transformer", "controlnet", "image_encoder"), _MODEL),
    **dict.fromkeys(("text_encoder", "text_encoder_2", "text_encoder_3"), _MODEL),
    "vae": "diffusers.AutoencoderKL",
}
"""The names that the library's pipelines give their models, each with what it behaves as."""
LOADING = ("from_pretrained", "from_single_file")
ENCODING_TEXT = ("encode_prompt", "_encode_prompt")
ENCODING_WITHOUT_GRAD = ("IF", "Kandinsky3", "ErnieImage", "LongCatAudio")
"""How the names of the few pipelines begin whose `encode_prompt` turns grad off."""


def is_pipeline_name(dotted: str) -> bool:
    name = last_name(dotted)
    return dotted.startswith("diffusers.") and "Pipeline" in name and not name.startswith(("Flax", "Onnx"))


def is_pipeline_class(cls: ClassInfo) -> bool:
    return any(map(is_pipeline_name, cls.outside_bases))


def is_pipeline(value: Value) -> bool:
    return any(map(is_pipeline_name, _classes_of(value)))


def _classes_of(value: Value) -> tuple[str, ...]:
    return value.cls.outside_bases if type(value) is Instance else (value.origin,) if type(value) is Data else ()


def has_model(pipeline: Holder, name: str) -> bool:
    return name in _MODELS and is_pipeline(pipeline)


def names_a_model(receiver: str, name: str) -> bool:
    """It may be a call of one, or of its method: `pipe.unet`, `pipe.vae.decode`."""
    return bool(receiver) if name in _MODELS else name in ("encode", "decode") and receiver.endswith(".vae")


def make(run: Run, cls: str, arguments: Arguments) -> Value:
    return with_parts(run.data(run.place(arguments.call), origin=cls), arguments)


def with_parts(pipeline: Holder, arguments: Arguments) -> Holder:
    """Those that it is given by name are known. Those that it is given otherwise may be frozen."""
    pipeline.frozen = ir.called_name(arguments.call) not in LOADING or bool(arguments.spread)
    pipeline.fields.update(_models_among(arguments))
    return pipeline


def _models_among(arguments: Arguments) -> dict[Hashable, Value]:
    return {name: value for name, value in arguments.keywords.items() if name in _MODELS}


def model_of(run: Run, pipeline: Holder, name: str, at: ir.Node) -> Data:
    model = run.data(run.place(at), is_module=True, origin=_MODELS[name], owner=pipeline, attribute=name)
    model.time, model.born, model.is_foreign = pipeline.time, pipeline.born, pipeline.is_foreign
    pipeline.fields[name] = model
    return model


def call_method(run: Run, pipeline: Holder, name: str, arguments: Arguments) -> Value | None:
    """None for one that is left to the rules for unknown code."""
    if name in ENCODING_TEXT and any(last_name(cls).startswith(ENCODING_WITHOUT_GRAD) for cls in _classes_of(pipeline)):
        return run.data(run.place(arguments.call))
    if name == "register_modules":
        pipeline.fields.update(_models_among(arguments))
        return NONE
    if name in _MODELS or name in ENCODING_TEXT:
        model = run.read_attribute(pipeline, name if name in _MODELS else "text_encoder", arguments.call)
        return run.call(model, arguments)
    if name in ("to", "cuda"):
        return pipeline
    return Plain() if type(pipeline) is Data else None
