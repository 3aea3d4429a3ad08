"""Some steps of one loop: what was held after each, and where that grows."""

from __future__ import annotations

import collections
import itertools
from typing import Any

import torch

from .census import LIBRARY_SCOPE, ORPHAN_SCOPE, Census, Link, Path, describe
from .conditions import Condition, Conditions
from .growth import Holdings, Tally, Tree, growth_points, largest_holders
from .heap import Containers
from .landmarks import Coverage
from .stores import Sighting, StoreWatcher, built_in_limit, feeds_itself, last_name, likely_store

MIN_SAMPLES = 3
"""Two rises tell growth from a value that merely outlives its step."""
_WATCHED_SAMPLES = 12
_MAX_POINTS = 64


def _keeps_oldest(before: Tally, after: Tally) -> bool:
    """False for a value that is made anew in each step, and only happens to be larger each time."""
    ages = ((before.oldest, after.oldest), (before.oldest_node, after.oldest_node))
    return any(old is not None and new is not None and new <= old for old, new in ages)


def _is_joined_by_a_library(path: Path, tallies: list[Tally]) -> bool:
    """A tensor that gains rows at every step, where there is no line of the user's to show a `torch.cat`."""
    rows = [tally.shape[0] for tally in tallies if tally.shape]
    is_kept = path[0] == LIBRARY_SCOPE and len(path) > 2 and len(rows) > MIN_SAMPLES
    return is_kept and all(after > before for before, after in itertools.pairwise(rows))


def _first_values(entry: Any) -> object:
    is_plain = type(entry) is torch.Tensor and entry.layout is torch.strided and not entry.is_meta
    return entry.detach().flatten()[:64].tolist() if is_plain else None


class Stretch:
    def __init__(self, since: int) -> None:
        self.samples: list[dict[str, Any]] = []
        self.paths: list[Path] = []
        self.forced: set[Condition] = set()
        self.native: dict[str, Any] | None = None
        """Where host memory grows that no Python object accounts for."""
        self._since = since
        self._trees: list[Tree] = []
        self._containers = Containers()
        self._points: list[dict[str, Any]] = []
        self._held: list[dict[str, Any]] = []
        self._sightings: dict[Path, Sighting] = collections.defaultdict(Sighting)
        self._last_entries: dict[Path, tuple[int, object]] = {}
        self._hits: Coverage = {}
        self._busy: dict[str, collections.Counter[int]] = collections.defaultdict(collections.Counter)

    def add(
        self, census: Census, sample: dict[str, Any], ran: Coverage, watcher: StoreWatcher, conditions: Conditions
    ) -> None:
        holdings = Holdings(census, self._since, self._containers.weigh(census.containers))
        self._trees.append(dict(holdings.tree))
        self.samples.append(sample)
        self._count_busy_lines(ran)
        watcher.release(self)
        if len(self._trees) < 2:
            return
        for path in growth_points(self._trees[-2:], 1):
            if path in holdings.links and not self._sightings[path].stacks and len(self.samples) <= _WATCHED_SAMPLES:
                watcher.watch(self, holdings.links[path], self._sightings[path])
        points = growth_points(self._trees, 2)
        self.paths = sorted(points, key=lambda p: -points[p]["bytes"][-1] - points[p]["heap_bytes"][-1])[:_MAX_POINTS]
        self._points = [self._describe(path, points[path], holdings, watcher, conditions) for path in self.paths]
        self._held = largest_holders(census)

    def explained(self) -> int:
        """The host memory outside tensors that the growing holders have gained."""
        return sum(point["series"]["heap_bytes"][-1] for point in self._points)

    def _count_busy_lines(self, ran: Coverage) -> None:
        for path, hits in list(ran.items()):
            before = self._hits.get(path, {})
            self._busy[path].update(line for line, count in list(hits.items()) if count != before.get(line))
            self._hits[path] = dict(hits)

    def repeated_lines(self) -> dict[str, set[int]]:
        return {path: {line for line, n in lines.items() if n > 1 and line > 0} for path, lines in self._busy.items()}

    def _describe(
        self, path: Path, series: dict[str, Any], holdings: Holdings, watcher: StoreWatcher, tests: Conditions
    ) -> dict[str, Any]:
        origins = holdings.origins(path)
        sighting = self._sightings[path]
        stores = list(sighting.stacks)
        busy = self.repeated_lines()
        if not stores:
            made = {place for site in origins["sites"] for place in site["stack"]}
            place = likely_store(path, busy, made)
            stores = [(place,)] if place else []
        tallies = [tree.get(path) or Tally() for tree in self._trees]
        link: Link | None = holdings.links.get(path)
        capacity = (link and built_in_limit(link)) or sighting.capacity or watcher.trimmed_to(path, tallies[-1].length)
        if not capacity and tallies[-1].length:
            capacity = tests.capacity_of(last_name(path), tallies[-1].length, [stack[0] for stack in stores])
        is_joined = any(feeds_itself(path, stack[0], busy) for stack in stores)
        return {
            "holder": describe(path),
            "labels": path[1:],
            "orphan": path[0] == ORPHAN_SCOPE,
            "stores": stores,
            "series": series,
            "lengths": [tally.length for tally in tallies],
            "shapes": [tally.shape for tally in tallies],
            "keeps_oldest": _keeps_oldest(*tallies[-2:]) or self._is_carried_over(path, link and link.value),
            "feeds_itself": is_joined or _is_joined_by_a_library(path, tallies),
            "capacity": capacity,
            **origins,
        }

    def _is_carried_over(self, path: Path, entries: object) -> bool:
        """Whether a list that is made anew in each step begins with copies of the old entries, as a metric's does."""
        if type(entries) is not list or not entries:
            return False
        index, values = self._last_entries.get(path, (0, None))
        self._last_entries[path] = len(entries) - 1, _first_values(entries[-1])
        return values is not None and index < len(entries) - 1 and _first_values(entries[index]) == values

    def close(self) -> None:
        self._trees, self._hits, self._containers = [], {}, Containers()

    def record(self) -> dict[str, Any]:
        forced = sorted(self.forced, key=lambda condition: (condition.path, condition.branch.line))
        return {
            "samples": self.samples,
            "growth": self._points,
            "held": self._held,
            "repeated": {path: sorted(lines) for path, lines in self.repeated_lines().items()},
            "forced": [{"place": (c.path, c.branch.line), "end": c.branch.end, "period": c.period} for c in forced],
            "native": self.native,
        }
