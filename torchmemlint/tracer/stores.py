"""Finds the line that stores into a growing holder, by watching the holder while one step runs."""

from __future__ import annotations

import collections
import gc
import re
import sys
import threading
from types import FrameType
from typing import Any

import torch

from .census import LIBRARY_SCOPE, Link, Path
from .frames import other_threads, variables_of
from .guard import Guard
from .objects import ATTRIBUTE, ITEM, attributes_of, is_a, items_of, length_of, value_of
from .outline import Trim, outline_of
from .places import USER, Place, Stack, owner_of, path_of, user_stack
from .tensors import native

_MAX_WATCHES = 48
_MAX_LINES = 4
_SHORT = 1024
TRIMS_READ = 3
_REPLACED = (torch.Tensor, tuple)


class Sighting:
    """Where a holder was seen to change, and the limit on its length if the code there has one."""

    def __init__(self) -> None:
        self.stacks: list[Stack] = []
        self.capacity: int | None = None


class _Watch:
    def __init__(self, link: Link, sighting: Sighting) -> None:
        self.sighting = sighting
        self.name = last_name(link.path)
        # A tensor or tuple is replaced rather than filled, so its place in its owner is watched.
        self.slot = (link.kind, link.key) if is_a(link.value, _REPLACED) else None
        self.target = link.parent.value if self.slot and link.parent else link.value
        self.state = self.read()

    def read(self) -> Any:
        if self.slot is None:
            length = length_of(self.target)
            if length is None:
                return len(gc.get_referents(self.target)), [id(value) for value in attributes_of(self.target).values()]
            return length, [id(value) for _, value in items_of(self.target)] if length < _SHORT else None
        kind, key = self.slot
        if kind is ATTRIBUTE:
            value = attributes_of(self.target).get(key)
        else:
            value = next((child for name, child in items_of(self.target) if name is key), None)
        return id(value), native(value, "_version") if is_a(value, torch.Tensor) else None  # type: ignore[arg-type]


class StoreWatcher:
    def __init__(self) -> None:
        self.watches: list[tuple[object, _Watch]] = []
        self._threads: set[int] = set()
        self._trims: dict[tuple[str, Trim], list[int | None]] = collections.defaultdict(list)

    def watch(self, owner: object, link: Link, sighting: Sighting) -> None:
        is_variable = is_a(link.value, _REPLACED) and (link.parent is None or link.kind not in (ATTRIBUTE, ITEM))
        # A library's local variable can be dropped where no line is followed, and the watch would keep it.
        is_librarys = link.path[0] == LIBRARY_SCOPE and link.path[1].endswith("()>")
        if not is_variable and not is_librarys and len(self.watches) < _MAX_WATCHES:
            self.watches.append((owner, _Watch(link, sighting)))

    def release(self, owner: object) -> None:
        self.watches = [entry for entry in self.watches if entry[0] is not owner]
        self._threads = self._threads if self.watches else set()

    def prune(self) -> None:
        """Lets go of what the program has let go of. One such container can hold another."""
        while self.watches:
            ours = collections.Counter(id(watch.target) for _, watch in self.watches)
            kept = [entry for entry in self.watches if sys.getrefcount(entry[1].target) > ours[id(entry[1].target)] + 1]
            if len(kept) == len(self.watches):
                return
            self.watches = kept

    def read_trim(self, file: str, trim: Trim, frame: FrameType) -> None:
        limit = value_of(trim.limit, {**frame.f_globals, **variables_of(frame)})
        self._trims[file, trim].append(limit if type(limit) is int else None)

    def trimmed_to(self, path: Path, length: int | None) -> int | None:
        """The length that the holder is cut to again and again. A cut that comes once, at the end, bounds nothing."""
        for (file, trim), limits in list(self._trims.items()):
            is_here = trim.scope is None or path[0] == f"{file}:{trim.scope}"
            is_fixed = len(limits) > 1 and len(set(limits)) == 1
            if trim.name == path[-1].lstrip(".") and is_here and is_fixed and 0 < (length or 0) <= (limits[0] or 0):
                return limits[0]
        return None

    def check(self, frame: FrameType | None, line: int | None) -> None:
        """Blames any change since the last check on `line` of `frame`, or on the user's line that `frame` is under."""
        self.prune()
        self._threads.add(threading.get_ident())
        for _, watch in self.watches:
            state = watch.read()
            storer = None if state == watch.state else self._storer(watch.name, frame, line)
            if storer is None:
                continue
            emptied = watch.slot is None and state[0] < watch.state[0]
            watch.state = state
            stack = user_stack(storer)
            if stack and line is not None and storer is frame:
                stack = ((stack[0][0], line), *stack[1:])
            sighting = watch.sighting
            if stack and not emptied and stack not in sighting.stacks and len(sighting.stacks) < _MAX_LINES:
                sighting.stacks.append(stack)
                sighting.capacity = sighting.capacity or _coded_limit(watch.name, storer)

    def _storer(self, name: str, frame: FrameType | None, line: int | None) -> FrameType | None:
        """Another thread may have made the change. Then only a line that names the holder can answer for it."""
        if _names(frame, line, name):
            return frame
        others = other_threads()
        storing = (
            top for top in others if owner_of(top.f_code.co_filename) is USER and _names(top, top.f_lineno, name)
        )
        # One that waits for the tracer has left its line, and has yet to make its own check.
        is_alone = len(self._threads) == 1 and not any(top.f_code is Guard.run.__code__ for top in others)
        return next(storing, frame if is_alone else None)


def _names(frame: FrameType | None, line: int | None, name: str) -> bool:
    stores = outline_of(path_of(frame.f_code.co_filename)).stores if frame and line else ()
    return any(store.name == name and store.line <= (line or 0) <= store.end for store in stores)


def last_name(path: Path) -> str:
    """The variable or attribute by which the code is likely to know the holder."""
    for label in reversed(path[1:]):
        names = re.findall(r"(?:^|\.|-> )([A-Za-z_]\w*)", label)
        if names and not label.startswith("["):
            return str(names[-1])
    return ""


def built_in_limit(link: Link) -> int | None:
    container, owner = link.value, link.parent and link.parent.value
    size = attributes_of(owner).get("maxsize") if link.key in ("queue", "_queue") else None
    if type(size) is int and size > 0:
        return size
    if is_a(container, collections.deque):
        limit: int | None = collections.deque.maxlen.__get__(container)
        return limit
    return len(container) if type(container) is list and len(container) > 1 and container[-1] is None else None


def feeds_itself(path: Path, place: Place, busy: dict[str, set[int]]) -> bool:
    """Whether the holder is only ever extended, as by `x = torch.cat([x, new])`, and not made anew in each step."""
    stores = [store for store in outline_of(place[0]).stores if store.name == last_name(path)]
    here = next((store for store in stores if store.line <= place[1] <= store.end), None)
    if here is None or not here.joins:
        return False
    return all(s.accumulates for s in stores if s.scope == here.scope and s.line in busy.get(place[0], ()))


def _coded_limit(name: str, frame: FrameType | None) -> int | None:
    if frame is None or owner_of(frame.f_code.co_filename) is not USER:
        return None
    variables = {**frame.f_globals, **variables_of(frame)}
    for container, expression in outline_of(path_of(frame.f_code.co_filename)).limits:
        limit = value_of(expression, variables) if container == name else None
        if type(limit) is int and limit > 1:
            return limit
    return None


def _closes_over(file: str, function: str, name: str) -> bool:
    outline = outline_of(file)
    is_read = any(read.scope == function and read.is_variable for read in outline.reads.get(name, ()))
    return is_read and function != "<module>" and (function, name) not in outline.own_variables


def likely_store(path: Path, ran: dict[str, set[int]], made: set[Place]) -> Place | None:
    """The statement that best fits the holder's name, for a variable or a holder that could not be watched."""
    name = last_name(path)
    file, _, scope = path[0].rpartition(":")
    is_local = len(path) == 2 and file and scope != "<module>"
    candidates = [
        (
            store.accumulates,
            source == file and store.scope == scope,
            (source, store.line) in made,
            any(source == place[0] and 0 <= store.line - place[1] <= 5 for place in made),
            (source, store.line),
        )
        for source, lines in ran.items()
        for store in outline_of(source).stores
        if store.name == name and store.line in lines
        if not is_local or (source == file and (store.scope == scope or _closes_over(source, store.scope, name)))
    ]
    return max(candidates)[-1] if candidates else None
