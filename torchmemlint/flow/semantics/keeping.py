"""Recording a store: which tensors a container gains, and how they will be read back."""

from __future__ import annotations

from collections.abc import Iterator

from msgspec.structs import replace

from torchmemlint.flow.state.events import Kept, Store
from torchmemlint.flow.state.graph import Link
from torchmemlint.flow.state.places import Loop, Place
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    NONE,
    Box,
    Data,
    Device,
    Either,
    Func,
    Holder,
    Instance,
    Partial,
    Plain,
    Role,
    Value,
    Zipped,
    contents,
    items_of,
    nodes_in,
)
from torchmemlint.syntax import ir
from torchmemlint.syntax.outline import steps_of

_MOST_COPIES = 32
"""Of the containers inside one stored value. With more it is stored as it is: linked objects would multiply."""


def is_snapshot(data: Data) -> bool:
    """`deepcopy(net.state_dict())`."""
    return data.role is Role.WEIGHTS and data.origin == "copy.deepcopy"


def _is_of_a_step(data: Data) -> bool:
    from_call = data.node is not None and bool(data.node.proof or (data.node.from_call and data.born))
    is_batch = data.device is Device.ACCELERATOR and bool(data.varies)
    is_kept_whole = data.role in (Role.EXCEPTION, Role.ARRAY) or is_snapshot(data)
    return bool(data.forward) or data.is_tensor or is_kept_whole or from_call or is_batch


class _Tapping:
    """Makes a value as it will be read back: each graph behind a node, which shows if backward comes this way."""

    def __init__(self, run: Run, place: Place, home: Holder) -> None:
        self.kept: list[Kept] = []
        self._run, self._place, self._home = run, place, home
        self._done: dict[Value, Value] = {}
        self._copies = 0

    @property
    def is_too_large(self) -> bool:
        return self._copies > _MOST_COPIES

    def __call__(self, value: Value) -> Value:
        if value not in self._done:
            self._done[value] = value  # Ends a cycle.
            self._done[value] = self._tensor(value) if type(value) is Data else self._compound(value)
        return self._done[value]

    def _compound(self, value: Value) -> Value:
        iterations = self._place.iterations
        if type(value) is Either:
            return Either(tuple(map(self, value.options)), varies=value.varies)
        if type(value) is Partial:
            return Partial(
                value.callee,
                list(map(self, value.positional)),
                {key: self(given) for key, given in value.keywords.items()},
            )
        if type(value) is Func and value.closure is not None and iterations and iterations[-1] in value.closure.born:
            # A closure keeps the variables of a call that was made in this iteration.
            captured = (data for each in value.captured() for data in contents(each))
            self.kept += [Kept(data, data.node) for data in captured if data.forward]
        elif isinstance(value, (Box, Instance)) and not value.is_module:
            self._copies += 1
            if self.is_too_large:
                return value
            # What a new record merely refers to, such as the trainer, is not added to by storing the record.
            is_older = (
                type(value) is Instance
                and len(self._done) > 1
                and bool(iterations)
                and value.time < iterations[0].began
            )
            inside = [] if is_older else contents(value)
            if any(map(_is_of_a_step, inside)):
                fields = {key: self(item) for key, item in value.fields.items()}
                if any(data.forward or (data.node and data.node.from_call) for data in inside):
                    return replace(value, fields=fields)
        return value

    def _tensor(self, data: Data) -> Value:
        if data.hook is not None:
            data.hook.handle_home = self._home
        if data.is_module or data.hook or not (data.node or _is_of_a_step(data)):
            return data
        entries = items_of(data)
        if not data.is_tensor and any(_replaces_an_entry(data, item) for item in entries):
            # Some entries of this unknown were replaced, so only they are known.
            for item in entries:
                self(item)
            return data
        tap = self._run.heap.node(Link.SAME, [data.node], self._place) if data.node else None
        self.kept.append(Kept(data, tap))
        if tap is None or not (tap.from_call or data.is_tensor or tap.parents[0].proof):
            return data
        return replace(data, node=tap, shares=data.shares or data, fields={})


def _replaces_an_entry(whole: Data, item: Value) -> bool:
    """As `out["loss"] = out["loss"].detach()` does, and `out["input"] = x` does not."""
    is_added = whole.forward is not None and getattr(item, "forward", None) is None
    return type(item) is Data and item.owner is not whole and not is_added


def keep(
    run: Run,
    holder: Holder,
    value: Value,
    place: Place,
    loops: list[Loop],
    target: ir.Expr | None,
    source: ir.Expr | None,
    is_keyed: bool = False,
) -> Value:
    """Records that each iteration of the loops adds such a value. Returns it as it will be read back."""
    tapping = _Tapping(run, place, holder)
    stored, kept = tapping(value), tapping.kept
    if tapping.is_too_large:
        stored, kept = value, [Kept(each.data, each.data.node) for each in kept]
    if kept:
        run.events.stores.append(Store(place, holder, target, source, kept, loops, is_keyed))
        if target is not None and any(each.data.forward for each in kept):
            run.events.keepers.setdefault(steps_of(ir.path_of(target))[-1], []).append(stored)
        run.events.activity += any(each.data.forward or (each.tap and each.tap.from_call) for each in kept)
    return stored


def keep_in_an_element(
    run: Run, element: Value, written: ir.Expr | None, value: Value, at: ir.Expr, source: ir.Expr | None
) -> Value:
    """`job.result = value` or `rows[i]["loss"] = value` adds to the container that each iteration picks from."""
    if not run.stack.iterations or not isinstance(element, (Box, Instance)) or element.is_module:
        return value
    if not any(data.forward for data in contents(value)):
        return value
    place = run.place(at)
    if ir.path_of(at) in place.module.outline.usage_of(place.function).drops:
        return value
    for container, loop in _containers_of(run, element, written):
        if loop.is_long and loop in place.loops_outlived_by(container.born):
            return keep(run, container, value, place, [loop], written, source)
    return value


def _containers_of(run: Run, element: Value, written: ir.Expr | None) -> Iterator[tuple[Box, Loop]]:
    """What it is picked from, each with the loop that picks it."""
    if type(written) is ir.Subscript:
        container, key = run.events.last_value(written.value), run.events.last_value(written.indices[0])
        if type(container) is Box and type(key) is Plain and not key.is_remainder:
            yield from ((container, each.loop) for each in run.stack.iterations if each.loop in key.varies)
    elif type(written) is ir.Name:
        for iteration in run.stack.iterations:
            over = iteration.loop.over
            for container in over.parts if type(over) is Zipped else [over]:
                if type(container) is Box and element in container.fields.values():
                    yield container, iteration.loop


def forget_stores_of(run: Run, replaced: Value | None) -> None:
    """`row["loss"] = row["loss"].item()` takes back what the row was given before."""
    taps = [tap for tap in nodes_in([replaced or NONE]) if tap.place.iterations == run.stack.iterations]
    taps += [parent for tap in taps if tap.link is Link.SAME for parent in tap.parents]
    if taps:
        run.events.stores[:] = [
            store for store in run.events.stores if all(each.tap not in taps for each in store.kept)
        ]
