"""Groups stores by place and picks, for each, the tensor that costs most."""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.checks.candidates import (
    by_route,
    quoted,
)
from torchmemlint.checks.retention import (
    Excuse,
    Retention,
    growing_loops,
    has_unseen_users,
    is_bounded,
    judge,
    releases_of,
    why_bounded,
)
from torchmemlint.flow.semantics.frameworks import framework_of
from torchmemlint.flow.state.events import (
    Kept,
    Store,
)
from torchmemlint.flow.state.graph import Certainty, Node
from torchmemlint.flow.state.places import GuardKind, Loop, LoopKind, Place
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    NONE,
    named_attribute,
    options_of,
)
from torchmemlint.index.classes import SETUP_METHODS
from torchmemlint.model.findings import SEVERITY
from torchmemlint.syntax import ir
from torchmemlint.syntax.outline import steps_of

_JOINING = ("numpy.", "torch.cat", "torch.stack")


def store_groups(run: Run, in_hooks: bool) -> list[list[Store]]:
    stores = (store for store in run.events.stores if store.loops and bool(store.place.hook) == in_hooks)
    return by_route(run, stores, lambda store: store.place)


def taps_of(group: list[Store]) -> list[Node]:
    return [kept.tap for store in group for kept in store.kept if kept.tap is not None]


def worst_graph(run: Run, group: list[Store]) -> tuple[Store, Retention] | Excuse:
    """Each source of a graph counts at its cheapest pass, since a later pass may be the one that frees it."""
    cheapest: dict[object, tuple[Store, Retention]] = {}
    excuses = [Excuse("the value has no graph")]
    for store in group:
        loops = growing_loops(store)
        is_endless = _grows_with_every_call(run, store, loops)
        for kept in store.kept:
            if kept.tap is None or not kept.tap.certainty:
                continue
            is_a_cache = store.is_keyed and kept.data.forward is not None
            found = (
                judge(run, store.place, kept.tap, loops, store.container, None, is_endless, is_a_cache)
                if loops
                else why_bounded(store)
            )
            made_from = tuple(parent.place.route for parent in kept.data.node.parents[:1]) if kept.data.node else ()
            key = kept.data.made.route, made_from
            if isinstance(found, Excuse):
                excuses.append(found)
            elif key not in cheapest or found.cost < cheapest[key][1].cost:
                cheapest[key] = store, found
    if not cheapest:
        return max(reversed(excuses), key=lambda excuse: excuse.ask_callers)
    return max(cheapest.values(), key=lambda found: (SEVERITY[found[1].level], found[1].cost))


def _grows_with_every_call(run: Run, store: Store, loops: list[Loop]) -> bool:
    """A layer's list that nothing in the project empties or replaces. It serves no backward pass, whoever reads it."""
    named = named_attribute(store.container)
    if named is None or store.is_keyed or not any(loop.kind is LoopKind.CALLS for loop in loops):
        return False
    layer, name = named
    if releases_of(store.container) or is_bounded(store) or _is_inherited(store):
        return False
    others = (method for _, method in layer.cls.users(name) if method is not store.place.function)
    if layer.cls.clearers(name) or any(method.name not in SETUP_METHODS for method in others):
        return False  # A getter may hand it to code that empties it.
    usages = (module.outline.usage_of(scope) for module, scope in run.index.attribute_users(name, run.index.checked))
    return not any(
        usage.aliases or any(name in steps_of(path) for path in (*usage.writes, *usage.drops, *usage.calls))
        for usage in usages
    )


def is_from_a_model(group: list[Store]) -> bool:
    """Whether it is a candidate at all."""
    return any(kept.data.forward or (kept.tap and kept.tap.certainty) for store in group for kept in store.kept)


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


def holder_name(store: Store) -> str:
    """For a message."""
    site = store.place.node
    if store.target is not None:
        return quoted(store.place, store.target)
    if isinstance(site, ir.Return):
        return f"Lightning, for `{store.container.attribute}`,"
    return "this comprehension" if isinstance(site, ir.Comprehension) else quoted(store.place, site)


def _is_inherited(store: Store) -> bool:
    """It is reached through an attribute that a library's base class makes."""
    named = named_attribute(store.container)
    return named is not None and bool(named[0].cls.outside_bases) and not named[0].cls.has(named[1])


def belongs_to_a_library(store: Store) -> bool:
    """As `self.trainer.loop.losses` does. An attribute of the object itself is mostly a list that a caller has set."""
    named = named_attribute(store.container)
    if named is None or store.container.owner is named[0]:
        return False
    return framework_of(named[0].cls) is not None and _is_inherited(store)


def never_cleared(run: Run, store: Store, loops: list[Loop]) -> bool:
    """It grows for as long as the program trains, or across passes over the data."""
    if releases_of(store.container) or is_bounded(store):
        return False
    if run.start.root is not None and run.start.root.name == "on_predict_batch_end":
        return False  # Lightning predicts in one pass.
    if _is_inherited(store):
        return False  # The library may clear it.
    named = named_attribute(store.container)
    if named is not None and "self.add_state" in named[0].cls.calls:
        return False  # A metric's `reset` clears its states.
    if any(loop.is_unwritten for loop in loops) or (named is not None and store.container.is_foreign):
        return named is not None and not has_unseen_users(run, named[1])
    return any(loop.trains for loop in loops) or (
        named is not None and len(loops) > 1 and loops[0].has_inner_work and loops[0].kind is LoopKind.COUNT
    )


def lasts_one_pass(run: Run, store: Store, loops: list[Loop]) -> bool:
    """A function or an epoch goes over the data once, and joins its own list, as for the epoch's score."""
    container = store.container
    is_made_anew = store.place.function is not None or bool(container.born)
    is_local = is_made_anew and not container.is_foreign and not named_attribute(container)
    joins = (call for call in run.events.outside_calls if call.name.startswith(_JOINING))
    at_the_end = (call for call in joins if _is_at_the_end(call.place, loops[0]))
    joining = [call.place.statement for call in at_the_end if container in options_of(call.arguments.get(0) or NONE)]
    is_replaced = any(ir.is_same(getattr(each, "targets", None), [store.target]) for each in joining)
    return bool(joining) and (is_local or is_replaced) and len(loops) == 1 and _ends_with_its_data(loops[0])


def _ends_with_its_data(loop: Loop) -> bool:
    called = set(map(ir.called_name, ir.walk([loop.header])))
    is_endless = loop.header is None or "cycle" in called
    return not is_endless and (loop.kind is not LoopKind.COUNT or "len" in called)


def _is_at_the_end(place: Place, loop: Loop) -> bool:
    """After the loop, or under a test such as `if number == last:`."""
    return not place.within(loop) or GuardKind.LIMIT in place.guards_within(loop)
