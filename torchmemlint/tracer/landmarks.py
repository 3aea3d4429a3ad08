"""The places in the user's files that call a model and have not run yet."""

from __future__ import annotations

import collections
import linecache
from collections.abc import Iterator, Mapping, Set
from typing import NamedTuple

from .outline import Call, outline_of
from .places import is_cell

Coverage = dict[str, dict[int, int]]
"""How often each of the user's lines has run."""

_WORK = {"backward", "fit", "validate", "evaluate", "test", "predict", "generate", "optimize"}
_FRAMEWORK_STEPS = {"validation_step": "validation loop", "test_step": "test loop", "predict_step": "prediction loop"}


class Landmark(NamedTuple):
    path: str
    line: int
    what: str


def has_run(hits: Mapping[int, int], first: int, last: int) -> bool:
    return any(line in hits for line in range(first, last + 1))


def cells_beside(ran: Coverage) -> list[str]:
    """All cells of the notebook that is running, if one is."""
    return [path for path in list(linecache.cache) if is_cell(path)] if any(map(is_cell, list(ran))) else []


def unreached(ran: Coverage, workers: Set[str]) -> list[Landmark]:
    """`workers` are the names of the models, and of the functions that have called one."""
    files = {path: dict(hits) for path, hits in list(ran.items())}
    wanted = _callable_names(files)
    found: dict[object, Landmark] = {}
    for path, hits in files.items():
        for call in _open_calls(path, hits, wanted):
            if call.name in _WORK or call.name in workers or call.scope in _FRAMEWORK_STEPS:
                loop = call.loop if call.loop and call.loop.header_end + 1 not in hits else None
                line = loop.line if loop and not has_run(hits, loop.header_end + 1, loop.end) else call.line
                what = _FRAMEWORK_STEPS.get(call.scope) or _describe(path, call, line != call.line)
                key = call.scope if call.scope in _FRAMEWORK_STEPS else line
                found.setdefault((path, key), Landmark(path, line, what))
    cells = (path for path in cells_beside(ran) if path not in files and outline_of(path).reads)
    return sorted([*found.values(), *(Landmark(path, 1, "cell") for path in cells)])


def _callable_names(files: Coverage) -> set[str]:
    """The names that are used by code that has run, or by a function that such code names."""
    used: dict[str, set[str]] = collections.defaultdict(set)
    for path, hits in files.items():
        for name, uses in outline_of(path).reads.items():
            for use in uses:
                if use.line in hits or not _was_passed_over(path, use.line, hits):
                    used["<module>" if use.line in hits else use.scope].add(name)
    names = ["<module>", *_FRAMEWORK_STEPS]
    for name in names:
        names += used.pop(name, ())
    return set(names)


def _open_calls(path: str, hits: dict[int, int], wanted: Set[str]) -> Iterator[Call]:
    outline = outline_of(path)
    begun = {call.scope for call in outline.calls if has_run(hits, call.line, call.end)}
    for call in outline.calls:
        is_inside_a_model = call.scope == "forward" or (call.scope in _FRAMEWORK_STEPS and call.scope in begun)
        if call.scope in wanted and not is_inside_a_model and not has_run(hits, call.line, call.end):
            yield from [call] * (not _was_passed_over(path, call.line, hits))


def _was_passed_over(path: str, line: int, hits: dict[int, int]) -> bool:
    """Whether it is under a test that the program has made once and for all, such as `if args.resume:`."""
    outline = outline_of(path)
    for branch in outline.branches:
        if branch.line in hits and not any(loop.line <= branch.line <= loop.end for loop in outline.loops):
            arm = next((arm for arm in branch.arms if arm[0] <= line <= arm[1]), None)
            if arm and not has_run(hits, *arm) and branch.modulo is None:
                return True
    return False


def _describe(path: str, call: Call, is_loop: bool) -> str:
    if not is_loop or call.loop is None:
        return "training step" if call.name == "backward" else f"call of {call.name}()"
    inside = (other.name for other in outline_of(path).calls if call.loop.line <= other.line <= call.loop.end)
    return "training loop" if "backward" in inside else "validation loop"
