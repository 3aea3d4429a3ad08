"""TML302: a small slice is kept, and pins its large base."""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.checks.candidates import (
    Candidate,
    Dismissed,
    Verdict,
    calls_towards,
    finding,
    in_checked_file,
    span_of,
    step,
)
from torchmemlint.checks.retention import (
    is_bounded,
)
from torchmemlint.checks.stores import graph_free, holder_name, store_groups
from torchmemlint.checks.wishes import tensor_parts, wish
from torchmemlint.flow.semantics import kinds, operations
from torchmemlint.flow.state.events import (
    Store,
)
from torchmemlint.flow.state.places import LoopKind, Place
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    Data,
    Holder,
    Instance,
    Role,
    Size,
)
from torchmemlint.model.findings import Level
from torchmemlint.syntax import ir

_AXES_OF_IMAGES = 4
_CACHES = ("past_key_values", "past", "kv_cache", "incremental_state")
_HUBS = ("transformers.", "timm.")
_FOR_SEQUENCES = (
    "from_pretrained",
    "Embedding",
    "LayerNorm",
    "MultiheadAttention",
    "TransformerEncoderLayer",
    "LSTM",
    "GRU",
)


def _level(view: Data, base: Data) -> Level:
    """The first or last position of a model's output is one of many. Other slices may be half of a small tensor."""
    sliced = view.sliced
    if isinstance(sliced, ir.Call) and ir.called_name(sliced) in operations.SPLITS:
        return "warning" if base.size is Size.BATCH and _splits_finely(sliced) else "note"
    indices = sliced.indices if isinstance(sliced, ir.Subscript) else []
    if isinstance(sliced, ir.Call) and len(sliced.arguments) > 1:
        indices = [sliced.func, sliced.arguments[1].value]
    picked = [index.value for index in indices if isinstance(index, ir.Literal)]
    if base.size is not Size.BATCH or 1 in picked or (_may_be_all_of_it(indices) and not _is_a_sequence(base)):
        return "note"
    return "error" if len(indices) > 1 and (0 in picked or -1 in picked) else "warning" if len(indices) > 1 else "note"


def _may_be_all_of_it(indices: list[ir.Expr]) -> bool:
    """An image's colours, as in `images[:, :3]`, or a batch of one cut to its length, as in `waves[0, :, :length]`."""
    if len(indices) < 2 or not isinstance(last := indices[-1], ir.Slice):
        return False
    takes_colours = isinstance(indices[1], ir.Slice) and getattr(indices[1].upper, "value", None) == 3
    return takes_colours or (getattr(indices[0], "value", None) == 0 and last.upper is not None)


def _is_a_sequence(output: Data) -> bool:
    return any(
        isinstance(each, Data) and (each.role is Role.RECURRENT or each.attribute in operations.OUTPUT_ATTRIBUTES)
        for each in output.lineage()
    )


def _splits_finely(call: ir.Call) -> bool:
    """Along an axis other than the batch's, and into more than halves or thirds."""
    numbers = [
        each.value.value
        for each in call.arguments
        if isinstance(each.value, ir.Literal) and isinstance(each.value.value, int)
    ]
    name = ir.called_name(call)
    if name == "unbind":
        return bool(numbers) and numbers[0] != 0
    return len(numbers) == 2 and numbers[1] != 0 and (numbers[0] == 1 if name == "split" else numbers[0] > 4)


def _takes_all(run: Run, store: Store, view: Data, base: Data, made: Place) -> bool:
    """Taking every row in an inner loop, or the other parts too, wastes nothing."""
    return any(inner in view.varies and not made.within(inner) for inner in store.loops) or any(
        other.data.shares is base and other.data.sliced is not view.sliced
        for sibling in run.events.stores
        if sibling.place.iterations is store.place.iterations
        for other in sibling.kept
    )


def _may_only_drop_axes(run: Run, view: Data, base: Data) -> bool:
    """`wave[0, 0]` or `depth[:, 0, :, :]`, where nothing says that the output is a sequence."""
    indices = view.sliced.indices if isinstance(view.sliced, ir.Subscript) else []
    picks = [index for index in indices if not (isinstance(index, ir.Slice) and not index.lower and not index.upper)]
    are_first = bool(picks) and all(isinstance(index, ir.Literal) and index.value == 0 for index in picks)
    models = [forward.model for forward in run.events.forwards if forward.place is base.forward]
    if not are_first or _is_a_sequence(base) or any(getattr(each, "origin", "").startswith(_HUBS) for each in models):
        return False
    is_a_column = len(indices) == 2 and view.role is Role.ARRAY and not _may_take_sequences(run, models)
    return picks[0] is indices[0] or len(indices) >= _AXES_OF_IMAGES or is_a_column


def _is_of_one_token(forward: Place) -> bool:
    given = forward.node.arguments if isinstance(forward.node, ir.Call) else []
    return any(argument.keyword in _CACHES for argument in given)


def _may_take_sequences(run: Run, models: list[Holder]) -> bool:
    """The model is from elsewhere, or the project builds layers for sequences."""
    is_own = bool(models) and all(isinstance(model, Instance) for model in models)
    return not is_own or run.index.is_called_anywhere(_FOR_SEQUENCES)


def check(run: Run) -> Iterator[Verdict]:
    for group in store_groups(run, in_hooks=False):
        for store, kept, loops in graph_free(group):
            view, base = kept.data, kept.data.shares
            if view.sliced is None or base is None or base.forward is None or base.size < Size.UNKNOWN:
                continue
            if any(isinstance(each, Data) and each.is_guessed for each in base.lineage()):
                continue  # It is only a guess that a model computed it.
            loop = next((loop for loop in reversed(loops) if base.forward.within(loop)), None)
            indices = view.sliced.indices if isinstance(view.sliced, ir.Subscript) else []
            if loop is None:
                yield Dismissed("TML302", store.place, "every iteration slices the same tensor")
            elif len(indices) == 1 and not isinstance(indices[0], ir.Slice):
                yield Dismissed("TML302", store.place, "it may be the only item of a batch")
            elif _is_of_one_token(base.forward):
                yield Dismissed("TML302", store.place, "with a key-value cache, the output is of the last token alone")
            elif _may_only_drop_axes(run, view, base):
                yield Dismissed("TML302", store.place, "it may only drop axes of length one, such as a single channel")
            elif _takes_all(run, store, view, base, base.forward):
                yield Dismissed("TML302", store.place, "the other slices are kept too, so nothing is wasted")
            elif (place := in_checked_file(run, store.place, loop.call_depth)) is not None:
                cls = run.index.class_of(store.place.module, store.place.function)
                is_part_of_a_pass = cls is not None and kinds.is_model_class(cls) and loop.kind is LoopKind.COUNT
                is_slight = is_bounded(store) or is_part_of_a_pass
                found = finding(
                    "TML302",
                    "note" if is_slight else _level(view, base),
                    place.module,
                    span_of(place),
                    f"{holder_name(store)} keeps a slice of a model's output, and with it the whole output.",
                    "A slice shares its base's storage, also after `.detach()`, so every iteration's full tensor "
                    "stays.",
                    "Keep `.copy()` of the array." if view.role is Role.ARRAY else "Keep `.clone()` of the slice.",
                    [
                        step(base.forward, "the base is made here"),
                        *calls_towards(store.place, loop.call_depth),
                        step(store.place, "the slice is kept here"),
                    ],
                )
                parts = tensor_parts(run, store.source) if place is store.place and view.role is not Role.ARRAY else []
                yield Candidate(store.place.node, found, [wish("clone", *parts)])
                break
