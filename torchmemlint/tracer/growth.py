"""Compares what each path holds from step to step, and finds the points where it grows."""

from __future__ import annotations

import collections
import itertools
from dataclasses import dataclass
from typing import Any

import torch

from .census import ANY_ITEM, ORPHAN_SCOPE, UNDER_WAY_SCOPE, Census, Claim, Link, Path, describe
from .ledger import MODEL_STATE, Block
from .objects import is_a, length_of
from .orphans import UNSEEN
from .places import Stack
from .tensors import native

COUNTED = ("tensors", "nodes", "hooks", "heap_bytes")
MEASURES = ("bytes", "host_bytes", "slack_bytes", "saved_bytes", "visible_bytes", *COUNTED)
_CHAIN_LINKS = 8
_SITES_KEPT = 8
_HELD_KEPT = 32

Series = dict[str, list[int]]


@dataclass
class Tally:
    """What lies under one path at the end of one step."""

    bytes: int = 0
    host_bytes: int = 0
    slack_bytes: int = 0
    saved_bytes: int = 0
    visible_bytes: int = 0
    tensors: int = 0
    nodes: int = 0
    hooks: int = 0
    heap_bytes: int = 0
    length: int | None = None
    shape: tuple[int, ...] | None = None
    oldest: int | None = None
    oldest_node: int | None = None


Tree = dict[Path, Tally]


class Holdings:
    """A census, summed up by path, of the memory made since a loop began."""

    def __init__(self, census: Census, since: int, gained: list[tuple[Link, int]]) -> None:
        """`gained` is the host memory outside tensors that containers have gained."""
        self.tree: Tree = collections.defaultdict(Tally)
        self.links: dict[Path, Link] = {}
        self._blocks: list[tuple[Path, Block]] = []
        for ledger in census.memory.ledgers:
            for block in list(ledger.live.values()):
                is_lost = block not in census.claims and block.born >= census.settled_until
                # Gradients and optimizer state appear late for parameters that are rarely used.
                if min(block.born, block.owner_born) >= since and block not in census.in_transit and not is_lost:
                    self._add(block, census.claims.get(block), census.memory.on_cuda)
        for link, size in gained:
            for tally in self._along(self._enter(link)):
                tally.heap_bytes += size
        for link, count in census.nodes.items():
            for tally in self._along(self._enter(link)):
                tally.nodes += count
                oldest = census.oldest_node[link]
                tally.oldest_node = oldest if tally.oldest_node is None else min(oldest, tally.oldest_node)
        for link, count in census.hooks.items():
            for tally in self._along(self._enter(link)):
                tally.hooks += count
        for path, link in self.links.items():
            self.tree[path].length = _entries_in(link.value)
            if is_a(link.value, torch.Tensor) and path[0] != ORPHAN_SCOPE:
                self.tree[path].shape = tuple(native(link.value, "shape") or ())

    def _add(self, block: Block, claim: Claim | None, on_cuda: bool) -> None:
        path = self._enter(claim.link) if claim else (ORPHAN_SCOPE, UNSEEN)
        self._blocks.append((path, block))
        for tally in self._along(path):
            tally.tensors += 1
            tally.oldest = min(block.born, tally.oldest or block.born)
            if on_cuda and block.device == "cpu":
                tally.host_bytes += block.size
                continue
            tally.bytes += block.size
            tally.slack_bytes += block.slack
            tally.saved_bytes += block.size if claim and claim.saved else 0
            tally.visible_bytes += claim.visible if claim and not claim.saved else block.size

    def _enter(self, link: Link) -> Path:
        path = link.path
        ancestor: Link | None = link
        while ancestor is not None:
            self.links[ancestor.path] = ancestor  # Where a path is cut short, the outermost object has it.
            ancestor = ancestor.parent
        return path

    def _along(self, path: Path) -> list[Tally]:
        return [self.tree[path[:end]] for end in range(2, len(path) + 1)]

    def origins(self, path: Path) -> dict[str, Any]:
        return _origins([block for held, block in self._blocks if held[: len(path)] == path])


def _entries_in(container: Any) -> int | None:
    """The length, less the places that a preallocated list has yet to fill."""
    if type(container) is list:
        return sum(entry is not None for entry in container)
    return length_of(container)


def _origins(blocks: list[Block]) -> dict[str, Any]:
    sites: collections.Counter[Stack] = collections.Counter()
    devices: collections.Counter[str] = collections.Counter()
    for block in blocks:
        sites[block.stack] += block.size
        devices[block.device] += block.size
    return {
        "device": max(devices, key=lambda device: (device != "cpu", devices[device]), default=None),
        "sites": [{"stack": stack, "bytes": size} for stack, size in sites.most_common(_SITES_KEPT) if stack],
    }


def _rises(values: list[int]) -> int:
    return sum(after > before for before, after in itertools.pairwise(values))


def growth_points(trees: list[Tree], needed: int) -> dict[Path, Series]:
    """The deepest paths that rose at least `needed` times, each with the figures that are its own."""
    children: dict[Path, set[Path]] = collections.defaultdict(set)
    for tree in trees:
        for path in tree:
            children[path[:-1] if len(path) > 2 else ()].add(path)
    points: dict[Path, Series] = {}
    empty = Tally()

    def is_chain(link: Path) -> bool:
        """A linked list, such as `node.previous.previous`, that has got longer."""
        depths = [sum((*link, *link[-1:] * more) in tree for more in range(_CHAIN_LINKS)) for tree in trees]
        return bool(link[-1]) and depths[-1] > 1 and _rises(depths) >= needed

    def descend(path: Path) -> list[Series]:
        tallies = [tree.get(path, empty) for tree in trees]
        series = {name: [getattr(tally, name) for tally in tallies] for name in MEASURES}
        if all(_rises(series[name]) < needed for name in (*COUNTED, "bytes", "host_bytes")):
            return []
        lengths = [tally.length for tally in tallies if tally.length is not None]
        is_the_store = _rises(lengths) >= needed or (*path, ANY_ITEM) in children[path] or path[0] == ORPHAN_SCOPE
        is_the_store = is_the_store or any(is_chain(child) for child in children[path])
        below = [] if is_the_store else [found for child in sorted(children[path]) for found in descend(child)]
        for found in below:
            for name in MEASURES:
                series[name] = [own - theirs for own, theirs in zip(series[name], found[name], strict=True)]
        is_tensor = any(tally.shape is not None for tally in tallies)
        names = (*COUNTED, "bytes", "host_bytes") if is_tensor else COUNTED
        if any(_rises(series[name]) >= needed for name in names):
            points[path] = series
            below.append(series)
        return below

    for root in sorted(children[()]):
        if root[0] != UNDER_WAY_SCOPE:
            descend(root)
    return points


def largest_holders(census: Census) -> list[dict[str, Any]]:
    """What the variables hold apart from the models that are being trained, whether or not it grows."""
    groups: dict[Path, list[Block]] = collections.defaultdict(list)
    visible: collections.Counter[Path] = collections.Counter()
    nodes: collections.Counter[Path] = collections.Counter()
    for block, claim in census.claims.items():
        path = claim.link.path[:2] if block.role in MODEL_STATE else _up_to_first_item(claim.link.path)
        groups[path].append(block)
        visible[path] += block.size if claim.saved else claim.visible
    for link, count in census.nodes.items():
        nodes[_up_to_first_item(link.path)] += count
    held = [
        {
            "holder": describe(path),
            "bytes": sum(block.size for block in blocks),
            "saved_bytes": sum(block.size for block in blocks if census.claims[block].saved),
            "model_bytes": sum(block.size for block in blocks if block.role in MODEL_STATE),
            "visible_bytes": visible[path],
            "nodes": nodes[path],
            "blocks": blocks,
        }
        for path, blocks in groups.items()
    ]
    largest: list[dict[str, Any]] = sorted(held, key=lambda entry: -entry["bytes"])[:_HELD_KEPT]  # type: ignore[operator]
    for entry in largest:
        entry.update(_origins(entry.pop("blocks")))
    return largest


def _up_to_first_item(path: Path) -> Path:
    """`model[0].cache` for `model[0].cache['keys'][3]`."""
    end = len(path)
    while end > 2 and not path[end - 1].startswith((".", " ")):
        end -= 1
    return path[:end]
