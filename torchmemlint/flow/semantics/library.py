"""Calls into anything outside the project, by their dotted names."""

from __future__ import annotations

import sys

from torchmemlint.flow.semantics import (
    backward,
    library_models,
    meters,
    metrics,
    nests,
    operations,
    standard,
    tensors,
    torch_calls,
)
from torchmemlint.flow.semantics.frameworks import DETACHING_CALLS
from torchmemlint.flow.semantics.unseen import call_unknown
from torchmemlint.flow.state.graph import Link
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    LOOSE,
    NONE,
    Arguments,
    Box,
    Const,
    Data,
    Plain,
    Role,
    Value,
    contents,
    varying,
)
from torchmemlint.syntax import ir
from torchmemlint.syntax.outline import last_name

_LOAD_AND_RESTORE = ("mmcv.runner.load_checkpoint", "mmengine.runner.load_checkpoint")
_ONLY_LOAD = ("._load_checkpoint", ".CheckpointLoader.load_checkpoint")
_ATTRIBUTE_DICTS = ("easydict.EasyDict", "munch.Munch", "attrdict.AttrDict")
_INDEX_ARRAYS = frozenset({"arange", "array", "argsort", "flatnonzero", "nonzero", "permutation", "unique", "where"})
_ARRAY_COPIES = frozenset({"numpy.concatenate", "numpy.stack", "numpy.hstack", "numpy.array", "numpy.asarray"})


def call(run: Run, dotted: str, arguments: Arguments) -> Value:
    package = dotted.partition(".")[0]
    if dotted in operations.GRAPH_KEEPING_CALLS:
        result = tensors.derive(run, arguments.positional, Link.LIGHT, arguments.call, is_tensor=True)
        result.is_flattened = last_name(dotted) in operations.REARRANGING
        return result
    if last_name(dotted) in nests.MAPPERS and (mapped := nests.map_over(run, last_name(dotted), arguments)):
        return mapped
    if (result_of_a_model := library_models.use(run, dotted, arguments)) is not None:
        return result_of_a_model
    if package == "torch":
        return torch_calls.call(run, dotted, arguments)
    if package in sys.stdlib_module_names:
        return standard.call(run, dotted, arguments)
    if package == "torchmetrics":
        return metrics.call(run, dotted, arguments)
    return (
        _of_data(run, dotted, arguments)
        or library_models.make(run, dotted, arguments)
        or _of_others(run, dotted, arguments)
    )


def _of_data(run: Run, dotted: str, arguments: Arguments) -> Value | None:
    name = last_name(dotted)
    if dotted == "safetensors.torch.load_file":
        return torch_calls.load(run, arguments, arguments.get(1, "device") or Const("cpu"))
    if dotted in _LOAD_AND_RESTORE:
        return torch_calls.load(run, arguments, arguments.get(2, "map_location"), restores=True)
    if dotted.startswith(("mmcv.", "mmengine.")) and dotted.endswith(_ONLY_LOAD):
        return torch_calls.load(run, arguments, arguments.get(1, "map_location"))
    if dotted in ("einops.pack", "einops.unpack"):
        packed = tensors.derive(run, arguments.positional[:1], Link.LIGHT, arguments.call, is_tensor=True)
        return (
            run.sequence([packed, Plain()])
            if name == "pack"
            else run.box("list", is_fixed=True, fields={(LOOSE, None): packed})
        )
    if dotted in _ATTRIBUTE_DICTS and all(type(each) is Box for each in (*arguments.positional, *arguments.spread)):
        box = standard.mapping(run, name, arguments)
        box.has_items_as_attributes = True
        return box
    if name in operations.LOOP_WRAPPERS:
        return arguments.get(0, "iterable")
    if dotted in meters.AVERAGE_METERS:
        return run.data(run.place(arguments.call), origin=dotted)
    if name == "trange":
        return standard.range_of(run, name, arguments)
    if name.endswith("DataLoader"):
        return run.data(run.place(arguments.call), role=Role.LOADER)
    if dotted in ("numpy.array", "numpy.asarray") and isinstance(tensor := arguments.get(0), Data) and tensor.node:
        run.events.read_as_arrays.append(tensor.node)
    if dotted in _ARRAY_COPIES and any(data.role is Role.ARRAY for data in contents(arguments.get(0) or NONE)):
        array = tensors.derive(run, arguments.positional[:1], None, arguments.call)
        array.role, array.is_tensor = Role.ARRAY, False
        return array
    return None


def _of_others(run: Run, dotted: str, arguments: Arguments) -> Value:
    package, name = dotted.partition(".")[0], last_name(dotted)
    if package in operations.TENSOR_FREE_PACKAGES or dotted in DETACHING_CALLS or name in torch_calls.NO_TENSOR_NAMES:
        return Plain(varies=varying(arguments.values), is_array=package == "numpy" and name in _INDEX_ARRAYS)
    if dotted.startswith("flask.request."):
        return Plain(varies=run.stack.loops)
    if dotted == "uvicorn.run":
        backward.note_bound_checkpoints(run, run.place(arguments.call), is_whole_job=True)
    if (
        dotted.startswith(operations.TRANSFORMS)
        and name[:1].isupper()
        and not any(getattr(each, "is_module", False) for each in arguments.values)
    ):
        return run.unknown(arguments.call, origin=dotted)
    if "Output" in name and arguments.keywords:
        return standard.record(run, arguments)
    if package in operations.CONSUMING_PACKAGES and ir.is_discarded(arguments.call, run.stack.statement):
        return NONE
    return call_unknown(run, arguments, is_function=True)
