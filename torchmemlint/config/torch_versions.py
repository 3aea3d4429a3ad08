"""The oldest torch that some requirements admit. Apart from finding them, because a cached run never needs it."""

from __future__ import annotations

import re
from collections.abc import Iterable

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet

_LAST_OF_TORCH_1 = (1, 13)


def oldest_admitted(requirements: Iterable[str]) -> tuple[int, int] | None:
    """Each requirement may be the one that applies, whatever its marker. None stands for a current torch."""
    return min(filter(None, map(_floor, requirements)), default=None)


def _floor(line: str) -> tuple[int, int] | None:
    # Older pips took `>=1.8.*` and `>=1.13+cu117`, and projects still have them.
    lenient = re.sub(r"([<>~]=?\s*\d+(?:\.\d+)*)(?:\.\*|\+[\w.]+)", r"\1", line.partition(";")[0])
    try:
        requirement = Requirement(lenient.strip())
    except InvalidRequirement:
        return None
    if requirement.url:
        wheel = re.search(r"(?:torch-|@v)(\d+\.\d+)", requirement.url)
        return _release(wheel[1]) if wheel else None
    bounds = (clause.version for clause in requirement.specifier if clause.operator in ("==", "===", "~=", ">=", ">"))
    floor = max(filter(None, map(_release, bounds)), default=None)
    return floor or _capped_below_torch_2(requirement.specifier)


def _capped_below_torch_2(specifier: SpecifierSet) -> tuple[int, int] | None:
    """With no lower bound, what counts is what pip would install."""
    caps = SpecifierSet(",".join(str(clause) for clause in specifier if clause.operator in ("<", "<=")))
    if caps.contains("2.0.0"):
        return None
    return next(((1, minor) for minor in range(_LAST_OF_TORCH_1[1], 0, -1) if caps.contains(f"1.{minor}")), (1, 0))


def _release(version: str) -> tuple[int, int] | None:
    numbers = re.match(r"v?(\d{1,4})(?:\.(\d{1,4}))?", version)
    return (int(numbers[1]), int(numbers[2] or 0)) if numbers else None
