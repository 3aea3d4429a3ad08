"""TML302: a small slice is kept, and pins its large base."""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.checks import edits
from torchmemlint.checks.candidates import Candidate, calls_towards, finding, in_checked_file, quoted, span_of, step
from torchmemlint.checks.detaching import tensor_parts
from torchmemlint.checks.retention import is_bounded
from torchmemlint.checks.stores import graph_free, store_groups
from torchmemlint.flow.places import LoopKind
from torchmemlint.flow.reach import class_of
from torchmemlint.flow.run import Run
from torchmemlint.flow.values import Data, Size
from torchmemlint.model.findings import Level
from torchmemlint.syntax import ir


def _level(view: Data, base: Data) -> Level:
    """The first or last position of a model's output is one of many. Other slices may be half of a small tensor."""
    sliced = view.sliced
    indices = sliced.indices if isinstance(sliced, ir.Subscript) else []
    if isinstance(sliced, ir.Call) and len(sliced.arguments) > 1:
        indices = [sliced.func, sliced.arguments[1].value]
    picked = [index.value for index in indices if isinstance(index, ir.Literal)]
    if base.size is not Size.BATCH or 1 in picked:
        return "note"
    return "error" if len(indices) > 1 and (0 in picked or -1 in picked) else "warning" if len(indices) > 1 else "note"


def check(run: Run) -> Iterator[Candidate]:
    for group in store_groups(run, in_hooks=False):
        for store, kept, loops in graph_free(group):
            view, base = kept.data, kept.data.shares
            if view.sliced is None or base is None or base.forward is None or base.size < Size.UNKNOWN:
                continue
            loop = next((loop for loop in reversed(loops) if base.forward.within(loop)), None)
            place = in_checked_file(run, store.place, loop.call_depth) if loop else None
            # Taking every row in an inner loop wastes nothing.
            takes_all = any(inner in view.varies and not base.forward.within(inner) for inner in store.loops)
            takes_all |= any(
                other.data.shares is base and other.data.sliced is not view.sliced
                for sibling in run.events.stores
                if sibling.place.iterations is store.place.iterations
                for other in sibling.kept
            )
            is_first_of_one = (
                isinstance(view.sliced, ir.Subscript)
                and len(view.sliced.indices) == 1
                and not isinstance(view.sliced.indices[0], ir.Slice)
            )
            if loop is None or place is None or is_first_of_one:
                continue
            cls = class_of(run.project, store.place.module, store.place.function)
            is_part_of_a_pass = cls is not None and cls.is_module and loop.kind is LoopKind.COUNT
            holder = quoted(store.place, store.target) if store.target else "this comprehension"
            parts = tensor_parts(run, store.source) if place is store.place else []
            yield Candidate(
                store.place.node,
                finding(
                    "TML302",
                    "note" if takes_all or is_bounded(store) or is_part_of_a_pass else _level(view, base),
                    place.module,
                    span_of(place),
                    f"{holder} keeps a slice of a model's output, and with it the whole output.",
                    "A slice shares its base's storage, also after `.detach()`, so every iteration's full "
                    "tensor stays.",
                    "Keep `.clone()` of the slice.",
                    [
                        step(base.forward, "the base is made here"),
                        *calls_towards(store.place, loop.call_depth),
                        step(store.place, "the slice is kept here"),
                    ],
                    [edits.method_fix(place.module, parts, "clone()")],
                ),
            )
            break
