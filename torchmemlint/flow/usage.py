"""Which dotted names a stretch of code uses as models, and which it freezes, from its text."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import lru_cache

from torchmemlint.flow import operations
from torchmemlint.flow.values import Holder
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition

_WITH_ARGUMENTS = "|".join(sorted(operations.MODULE_EVIDENCE - {"eval", "train"}))
# Each pattern starts with a literal, which is many times quicker to search for than the name before it.
_USED_AS_MODEL = re.compile(rf"\.(?:(?:eval|train)\(\s*\)|(?:{_WITH_ARGUMENTS})\()")
_FROZEN = re.compile(
    r"\.(?:eval\(\)\.)?(?:requires_grad_\(\s*(?:requires_grad\s*=\s*)?False|freeze\(\)"
    r"|(?:named_)?parameters\(\s*\)\s*:\s*(?:[^\n]*\n\s*){0,2}?\w+\.(?:requires_grad(?:\s*=\s*|_\(\s*)False|detach_\())"
)
_GIVEN_TO_FREEZE = re.compile(r"freeze\w*\(\s*([\w.]+)")


def _receivers(method: re.Pattern[str], code: str) -> Iterator[str]:
    for match in method.finditer(code):
        start = match.start()
        while start and (code[start - 1].isalnum() or code[start - 1] in "_."):
            start -= 1
        if start < match.start():
            yield code[start : match.start()]


@lru_cache(maxsize=2048)
def _usage(module: Module, start: int, end: int) -> tuple[frozenset[str], frozenset[str]]:
    """The dotted names that a range of code uses as models, and those that it freezes."""
    code = module.code[start:end]
    frozen = frozenset([*_receivers(_FROZEN, code), *_GIVEN_TO_FREEZE.findall(code)])
    return frozenset(_receivers(_USED_AS_MODEL, code)), frozen


def learn_from_use(holder: Holder, name: str, module: Module, scope: Definition | None, freezing: bool) -> None:
    """`freezing` is for a value whose set-up was not run, so that only the text can tell if it was frozen."""
    models, frozen = _usage(module, scope.start, scope.end) if scope else _usage(module, 0, len(module.code))
    holder.is_module |= name in models
    holder.frozen |= freezing and name in frozen


def is_used_as_model(name: str, module: Module, scope: Definition | None) -> bool:
    return name in (_usage(module, scope.start, scope.end) if scope else _usage(module, 0, len(module.code)))[0]
