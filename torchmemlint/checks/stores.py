"""Groups stores by place and picks, for each, the tensor that costs most."""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.checks.candidates import by_route
from torchmemlint.checks.retention import Retention, growing_loops, judge
from torchmemlint.flow.events import Kept, Store
from torchmemlint.flow.graph import Certainty, Node
from torchmemlint.flow.places import GuardKind, Loop
from torchmemlint.flow.run import Run
from torchmemlint.model.findings import SEVERITY


def store_groups(run: Run, in_hooks: bool) -> list[list[Store]]:
    stores = (store for store in run.events.stores if store.loops and bool(store.place.hook) == in_hooks)
    return by_route(run, stores, lambda store: store.place)


def taps_of(group: list[Store]) -> list[Node]:
    return [kept.tap for store in group for kept in store.kept if kept.tap is not None]


def worst_graph(run: Run, group: list[Store]) -> tuple[Store, Retention] | None:
    """Each source of a graph counts at its cheapest pass, since a later pass may be the one that frees it."""
    cheapest: dict[object, tuple[Store, Retention]] = {}
    for store in group:
        loops = growing_loops(store)
        for kept in store.kept:
            retention = judge(run, store.place, kept.tap, loops, store.container) if kept.tap and loops else None
            if retention is not None:
                key = (
                    kept.data.made.route,
                    tuple(parent.place.route for parent in kept.data.node.parents[:1]) if kept.data.node else (),
                )
                if key not in cheapest or retention.cost < cheapest[key][1].cost:
                    cheapest[key] = store, retention
    return max(
        cheapest.values(), key=lambda found: (SEVERITY.get(found[1].level or "", -1), found[1].cost), default=None
    )


def graph_free(group: list[Store]) -> Iterator[tuple[Store, Kept, list[Loop]]]:
    """The tensors without a graph that pile up, each with the long loops in which they do."""
    for store in reversed(group):
        limited = (
            {GuardKind.LIMIT, GuardKind.HANDLER}
            if store.is_keyed
            else {GuardKind.LIMIT, GuardKind.HANDLER, GuardKind.ABSENT}
        )
        loops = [
            loop for loop in growing_loops(store) if loop.is_long and not store.place.guards_within(loop) & limited
        ]
        for kept in store.kept:
            if loops and (kept.tap is None or kept.tap.certainty < Certainty.LIKELY):
                yield store, kept, loops
