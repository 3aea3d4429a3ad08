"""Decides which calls are worth following, and remembers the functions that turned out not to be.

A call that is given a tensor, a model or a callback is followed with those facts. One that is given none is
followed once; if it then neither touched memory nor returned anything of note, that summary stands in for it.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import lru_cache

from torchmemlint.flow.reach import Reach
from torchmemlint.flow.values import NONE, Box, Const, Data, Func, Holder, Instance, Plain, Role, Value, options_of
from torchmemlint.flow.values import contents as contents_of
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition

MOST_RUNS = 48
"""Of one function in one run."""
_MOST_IDLE_RUNS = 8
_DEEPEST_IDLE_CALL = 2
_MAY_MATTER = re.compile(
    r"\.backward\(|zero_grad\(|register_\w*hook|empty_cache|gc\.collect|requires_grad|grad_enabled|\.eval\(|\bnn\.|DataLoader|state_dict|\.clear\("
)


@lru_cache(maxsize=2048)
def _may_matter(module: Module, function: Definition) -> bool:
    return _MAY_MATTER.search(module.code, function.body, function.end) is not None


def is_of_interest(value: Value) -> bool:
    """Whether a value is, holds or may turn out to be a tensor of a step, or a model."""
    if isinstance(value, Data):
        return _is_notable(value)
    if isinstance(value, (Const, Plain)):
        return False
    for option in options_of(value):
        if isinstance(option, Func) or (isinstance(option, Holder) and option.is_module):
            return True
        if isinstance(option, Instance) and any(
            isinstance(item, Holder) and item.is_module for item in option.fields.values()
        ):
            return True
    return any(_is_notable(data) for data in contents_of(value))


def _is_notable(data: Data) -> bool:
    if data.is_tensor or data.is_module or data.forward or data.hook or data.role is not Role.NONE:
        return True
    return data.node is not None and bool(data.node.proof or (data.node.from_call and data.born))


@dataclass(slots=True)
class Summaries:
    reach: Reach
    runs: dict[Definition, int] = field(default_factory=dict)
    inert: dict[Definition, Value | None] = field(default_factory=dict)
    """What each inert function returns; None for something unknown."""
    idle_depth: int = 0
    """How many of the calls under way were given nothing of interest."""

    def is_worth_following(self, module: Module, function: Definition, is_idle: bool, is_checked: bool) -> bool:
        runs = self.runs.get(function, 0)
        if not is_idle:
            return runs < MOST_RUNS
        if function in self.inert:
            return False
        if _may_matter(module, function):
            return runs < MOST_RUNS
        is_near = self.idle_depth < _DEEPEST_IDLE_CALL + is_checked
        return (
            runs < _MOST_IDLE_RUNS
            and is_near
            and (is_checked or "torch" in module.code or function.name in ("__init__", "reset"))
        )

    def learn(self, function: Definition, result: Value) -> None:
        """From an idle call that had no effect."""
        options = options_of(result)
        if all(isinstance(option, (Const, Plain)) for option in options):
            self.inert[function] = NONE if options == (NONE,) else Plain()
        elif not is_of_interest(result) and not any(
            isinstance(option, (Box, Instance)) or not isinstance(option, (Holder, Const, Plain)) for option in options
        ):
            self.inert[function] = None
