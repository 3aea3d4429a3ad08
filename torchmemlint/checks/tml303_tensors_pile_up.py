"""TML303: batch outputs without a graph gather on the device, or in a store that nothing clears."""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.checks import edits
from torchmemlint.checks.candidates import Candidate, calls_towards, finding, in_checked_file, quoted, span_of, step
from torchmemlint.checks.detaching import tensor_parts
from torchmemlint.checks.retention import has_unseen_users, is_bounded, releases_of
from torchmemlint.checks.stores import graph_free, store_groups
from torchmemlint.flow.events import Store
from torchmemlint.flow.graph import Certainty
from torchmemlint.flow.interpret import named_attribute
from torchmemlint.flow.places import GuardKind, Loop, LoopKind
from torchmemlint.flow.run import Run
from torchmemlint.flow.values import Data, Device, Role, Size
from torchmemlint.model.findings import Level


def _never_cleared(run: Run, store: Store, loops: list[Loop]) -> bool:
    """It grows for as long as the program trains, or across passes over the data."""
    if releases_of(store.container) or is_bounded(store):
        return False
    named = named_attribute(store.container)
    if any(loop.is_unwritten for loop in loops) or (named is not None and store.container.is_foreign):
        return named is not None and not has_unseen_users(run, named[1])
    return any(loop.trains for loop in loops) or (
        named is not None and len(loops) > 1 and loops[0].has_inner_work and loops[0].kind is LoopKind.COUNT
    )


def _judge(run: Run, store: Store, data: Data, loops: list[Loop]) -> tuple[Level, str, Loop] | None:
    if data.role is Role.CHECKPOINT:
        loading = [loop for loop in loops if any(load.place.within(loop) for load in run.events.loads)]
        is_part = data.owner is not None and data.owner.owner is not None and len(store.place.loops) > 1
        return ("note", "tensors from every file that is loaded", loading[0]) if loading and is_part else None
    if data.forward is None:
        named = named_attribute(store.container)
        is_cache = store.is_keyed and data.device is Device.ACCELERATOR and named is not None and named[0].is_module
        return (
            ("note", "a tensor on the device for every new key", loops[0])
            if is_cache and not is_bounded(store)
            else None
        )
    loops = [loop for loop in loops if data.forward.within(loop)]
    if (
        not loops
        or data.size is not Size.BATCH
        or data.sliced is not None
        or (data.node and data.node.certainty is Certainty.MAYBE and data.node.backwards)
    ):
        return None
    is_rare = any(
        GuardKind.PERIODIC in store.place.guards_within(loop) or GuardKind.OTHER in store.place.guards_within(loop)
        for loop in loops
    )
    is_each_batch = not loops[-1].has_inner_work or loops[-1].steps_optimizer
    if _never_cleared(run, store, loops) and is_each_batch and not is_rare and loops[-1].kind is not LoopKind.CALLS:
        return "warning", "a batch of outputs on every iteration, and nothing clears it", loops[-1]
    if data.device is not Device.HOST and not is_bounded(store) and is_each_batch:
        return "note", "a batch of outputs on the device on every iteration", loops[-1]
    return None


def check(run: Run) -> Iterator[Candidate]:
    for group in store_groups(run, in_hooks=False):
        for store, kept, loops in graph_free(group):
            verdict = _judge(run, store, kept.data, loops)
            place = in_checked_file(run, store.place, verdict[2].call_depth) if verdict else None
            if verdict is None or place is None or (kept.tap and kept.tap.backwards):
                continue
            level, what, loop = verdict
            holder = quoted(store.place, store.target) if store.target else "this comprehension"
            on_host = kept.data.device is Device.HOST
            parts = tensor_parts(run, store.source) if place is store.place and not on_host else []
            yield Candidate(
                store.place.node,
                finding(
                    "TML303",
                    level,
                    place.module,
                    span_of(place),
                    f"{holder} gains {what}.",
                    f"{'Host memory' if on_host else 'Memory'} grows with the amount of data rather than with "
                    "the batch size.",
                    "Reduce it as it comes, or clear the store."
                    if on_host
                    else "Reduce it as it comes, clear the store, or move it with `.cpu()`.",
                    [
                        step(kept.data.forward or kept.data.made, "the tensor is made here"),
                        *calls_towards(store.place, loop.call_depth),
                        step(store.place, f"{holder} keeps it here"),
                    ],
                    [edits.method_fix(place.module, parts, "cpu()")],
                ),
            )
            break
