"""TML303: batch outputs without a graph gather on the device, or in a store that nothing clears."""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.checks.candidates import (
    Candidate,
    Dismissed,
    Verdict,
    calls_towards,
    finding,
    in_checked_file,
    is_here,
    quoted,
    span_of,
    step,
)
from torchmemlint.checks.lightning_results import dropped_predictions, uncleared_outputs
from torchmemlint.checks.retention import (
    denoises,
    is_bounded,
)
from torchmemlint.checks.scale import acts_on_one_observation, is_an_application, looks_small
from torchmemlint.checks.stores import graph_free, holder_name, lasts_one_pass, never_cleared, store_groups
from torchmemlint.checks.trainer_logits import gathered_logits
from torchmemlint.checks.wishes import tensor_parts, wish
from torchmemlint.flow.semantics.keeping import is_snapshot
from torchmemlint.flow.state.events import (
    OutsideCall,
    Store,
)
from torchmemlint.flow.state.graph import Certainty
from torchmemlint.flow.state.places import GuardKind, Loop, LoopKind, Place
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    NONE,
    Data,
    Device,
    Role,
    Size,
    Value,
    contents,
    named_attribute,
)
from torchmemlint.index.classes import SETUP_METHODS, own_path
from torchmemlint.index.project import Index
from torchmemlint.model.findings import Level
from torchmemlint.syntax import ir

_MANY = 20
_JOINS = ("torch.cat", "torch.concat", "torch.vstack")


def _judge(run: Run, store: Store, data: Data, loops: list[Loop]) -> tuple[Level, str, Loop] | None:
    if data.role is Role.ARRAY:
        return None  # For TML311.
    if loops[-1].may_lack_a_model:
        return None
    if is_snapshot(data):
        is_each_time = not store.place.guards_within(loops[-1]) and (loops[-1].count or _MANY) >= _MANY
        is_costly = is_each_time and never_cleared(run, store, loops) and not looks_small(run)
        return ("note", "a copy of the weights on every iteration", loops[-1]) if is_costly else None
    if data.is_parameter_sized and data.role is not Role.PARAMETER and data.shares is None:
        is_each_step = loops[-1].steps_optimizer and not store.place.guards_within(loops[-1])
        is_costly = is_each_step and never_cleared(run, store, loops) and not looks_small(run)
        return (
            ("warning", "a number for every weight on every step, and nothing clears it", loops[-1])
            if is_costly
            else None
        )
    if data.role is Role.CHECKPOINT:
        loading = [loop for loop in loops if any(load.place.within(loop) for load in run.events.loads)]
        is_part = data.owner is not None and data.owner.owner is not None and len(store.place.loops) > 1
        return ("note", "tensors from every file that is loaded", loading[0]) if loading and is_part else None
    if data.forward is None and _is_a_batch_of_inputs(run, data, loops[-1]):
        is_slight = is_bounded(store) or bool(store.place.guards_within(loops[-1]) - {GuardKind.OTHER})
        return None if is_slight else ("note", "a batch of inputs on the device on every iteration", loops[-1])
    if data.forward is None:
        named = named_attribute(store.container)
        is_cache = store.is_keyed and data.device is Device.ACCELERATOR and named is not None and named[0].is_module
        return (
            ("note", "a tensor on the device for every new key", loops[0])
            if is_cache and not is_bounded(store) and not _goes_over_its_own_entries(store, loops[0])
            else None
        )
    loops = [loop for loop in loops if data.forward.within(loop)]
    if (
        not loops
        or not _is_a_batch(run, store, data, loops[-1])
        or data.sliced is not None
        or (data.node and data.node.certainty is Certainty.MAYBE and data.node.backwards)
    ):
        return None
    if _replaces_what_it_read(store, loops[-1]):
        return None
    is_rare = any(
        GuardKind.PERIODIC in store.place.guards_within(loop) or GuardKind.OTHER in store.place.guards_within(loop)
        for loop in loops
    )
    is_each_batch = not loops[-1].has_inner_work or loops[-1].steps_optimizer or loops[-1].kind is LoopKind.LOADER
    is_sure = data.size is Size.BATCH and is_each_batch and not is_rare and loops[-1].kind is not LoopKind.CALLS
    if is_sure and never_cleared(run, store, loops) and not lasts_one_pass(run, store, loops):
        return "warning", "a batch of outputs on every iteration, and nothing clears it", loops[-1]
    is_sampled = GuardKind.PERIODIC in store.place.guards_within(loops[-1])
    is_slight = is_bounded(store) or is_sampled or _is_for_one_batch(run, store, loops) or looks_small(run)
    if data.device is not Device.HOST and is_each_batch and not is_slight and _may_be_long(run, store, loops):
        return "note", "a batch of outputs on the device on every iteration", loops[-1]
    return None


def _goes_over_its_own_entries(store: Store, loop: Loop) -> bool:
    return store.target is not None and loop.header is not None and ir.contains(loop.header, store.target)


def _may_be_long(run: Run, store: Store, loops: list[Loop]) -> bool:
    """A project of scripts shows where its data sets go. Its methods' other loops are mostly over one batch."""
    kinds = (LoopKind.LOADER, LoopKind.STEP)
    if any(loop.kind in kinds or loop.moves_batches or denoises(run, loop) for loop in loops):
        return True
    is_in_a_method = store.place.function is not None and store.place.function.receiver is not None
    return not (is_in_a_method and is_an_application(run))


def _replaces_what_it_read(store: Store, loop: Loop) -> bool:
    """`out, states[i] = model(x, states[i])` puts one entry in the place of another."""
    entry, statement = store.place.node, store.place.statement
    if not isinstance(entry, ir.Subscript) or loop.start is None or not ir.is_inside(statement, loop.start.statement):
        return False
    earlier = (each for each in ir.statements_in([loop.start.statement]) if each.start <= statement.start)
    return any(isinstance(each, ir.Assign) and ir.contains(each.value, entry) for each in earlier)


def _is_for_one_batch(run: Run, store: Store, loops: list[Loop]) -> bool:
    """It is filled anew for each batch of an evaluation, or with an agent's choice for one observation."""
    around = (loop for loop in store.place.loops if loop not in store.loops and loop.is_long)
    is_per_batch = any(loop.kind is LoopKind.LOADER and not loop.trains for loop in around)
    is_whole_pass = any(loop.kind is LoopKind.LOADER for loop in loops)
    return not is_whole_pass and (is_per_batch or acts_on_one_observation(run, loops[-1]))


def _is_a_batch(run: Run, store: Store, data: Data, loop: Loop) -> bool:
    """A model's result of unknown size is one if it is put on the device, or if `torch.cat` later joins such pieces."""
    is_pooled = data.size is Size.SMALL and data.forward is not None and data.made.node is data.forward.node
    if data.is_integer or not (data.size is Size.UNKNOWN or is_pooled):
        return data.size is Size.BATCH
    later = [call for call in run.events.outside_calls if call.place.time > store.place.time]
    joins = [call for call in later if call.name in _JOINS and _takes_pieces_like(call, data)]
    moved = {call.place.statement for call in later if call.name == "cpu"}
    is_moved_afterwards = any(
        call.name == "cpu" and any(_is_part_of(call.receiver, join.result) for join in joins) for call in later
    )
    is_put_there = data.device is Device.ACCELERATOR and ir.called_name(data.made.node) in ("to", "cuda")
    is_over_a_data_set = loop.kind is LoopKind.LOADER or loop.moves_batches
    return (
        is_put_there
        or is_moved_afterwards
        or any(is_over_a_data_set or call.place.statement in moved for call in joins)
    )


def _takes_pieces_like(join: OutsideCall, piece: Data) -> bool:
    return any(each.made is piece.made for each in contents(join.arguments.get(0) or NONE))


def _is_part_of(value: Value | None, whole: Value) -> bool:
    return value is whole or getattr(value, "shares", None) is whole


def _is_a_batch_of_inputs(run: Run, data: Data, loop: Loop) -> bool:
    """What the loop puts on the device for the model, as opposed to the labels."""
    if not (loop.moves_batches and data.device is Device.ACCELERATOR and loop in data.varies) or loop.trains:
        return False
    firsts = (value for forward in run.events.forwards if forward.place.within(loop) for value in forward.inputs[:1])
    return any((each.shares or each) is (data.shares or data) for value in firsts for each in contents(value))


def _moved_into_its_cache(run: Run) -> Iterator[Verdict]:
    """`entry = self.cache[i]`, then `entry["image"] = entry["image"].to(device)`."""
    for call in run.events.outside_calls:
        place, statement = call.place, call.place.statement
        is_move = call.name in ("to", "cuda") and getattr(call.result, "device", None) is Device.ACCELERATOR
        if not (is_move and isinstance(statement, ir.Assign) and is_here(run, place)):
            continue
        target = statement.targets[0]
        if not (isinstance(target, ir.Subscript) and ir.is_same(target, call.arguments.receiver)):
            continue
        if (cache := _cache_behind(place, target.value)) is not None:
            found = finding(
                "TML303",
                "note",
                place.module,
                statement,
                f"The copy on the device is written back into an entry of {quoted(place, cache)}.",
                "Each entry that is read stays on the device, until all of them are there.",
                "Copy the entry first, and move the copy's tensors.",
            )
            yield Candidate(place.node, found)


def _cache_behind(place: Place, entry: ir.Expr) -> ir.Expr | None:
    """The attribute that a method has just picked the entry from, by an index."""
    method = place.function
    if method is None or method.receiver is None or method.name in SETUP_METHODS or place.iterations:
        return None
    earlier = (each for each in ir.statements_in(place.module.body(method)) if each.end <= place.statement.start)
    sources = [each.value for each in earlier if isinstance(each, ir.Assign) and ir.is_same(each.targets[0], entry)]
    picked = sources[-1] if sources else entry
    is_indexed = isinstance(picked, ir.Subscript) and isinstance(picked.indices[0], ir.Name)
    if isinstance(picked, ir.Subscript) and is_indexed and own_path(method, ir.dotted(picked.value) or ""):
        return picked.value
    return None


def check_outline(index: Index) -> Iterator[Verdict]:
    yield from dropped_predictions(index)
    yield from uncleared_outputs(index)
    yield from gathered_logits(index)


def check(run: Run) -> Iterator[Verdict]:
    yield from _moved_into_its_cache(run)
    noted: set[object] = set()
    for group in store_groups(run, in_hooks=False):
        for store, kept, loops in graph_free(group):
            verdict = _judge(run, store, kept.data, loops)
            place = in_checked_file(run, store.place, verdict[2].call_depth) if verdict else None
            if verdict is None and kept.data.forward is not None and kept.data.role is not Role.ARRAY:
                yield Dismissed("TML303", store.place, "what it keeps is small, is on the host or is cleared")
            if verdict is None or place is None or (kept.tap and kept.tap.backwards):
                continue
            level, what, loop = verdict
            if level == "note" and loop.start is not None and loop.start.node in noted:
                yield Dismissed("TML303", store.place, "another store in this loop is reported")
                break
            noted.add(loop.start and loop.start.node)
            holder = holder_name(store)
            on_host = kept.data.device is Device.HOST
            # How Lightning hands a step's result on is out of sight, and with it what the tensors meet.
            is_movable = place is store.place and not on_host and not isinstance(place.node, ir.Return)
            parts = tensor_parts(run, store.source) if is_movable else []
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
                ),
                [wish("cpu", *parts)],
            )
            break
