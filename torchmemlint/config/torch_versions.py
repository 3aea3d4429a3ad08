"""Which torch a project's requirements admit. Apart from finding them, because a cached run seldom needs it."""

from __future__ import annotations

import re
from typing import NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import Specifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from torchmemlint.model.options import Profile

_TORCH_2 = (2, 0)
_LAST_OF_TORCH_1 = 13
_LAST_PATCH = {(1, 2): 0, (1, 4): 0, (1, 8): 2, (1, 10): 2, (1, 11): 0}
"""Every other 1.x series ended at 1."""


class AdmittedTorch(NamedTuple):
    oldest: tuple[int, int] | None = None
    """None stands for a current torch."""
    is_held_below_2: bool = False
    """Whether the project runs on a torch before 2.0, rather than merely allowing one as `torch>=1.7` does."""
    requirement: str | None = None
    """The one that gives `oldest`; None if a setting does."""

    @property
    def is_old_floor(self) -> bool:
        return self.oldest is not None and self.oldest < _TORCH_2 and not self.is_held_below_2


class _Bounds(NamedTuple):
    oldest: tuple[int, int]
    requirement: str
    is_capped: bool
    has_marker: bool


def admitted_torch(profile: Profile) -> AdmittedTorch:
    """Each requirement may be the one that applies, whatever its marker."""
    if profile.torch_version is not None:
        return AdmittedTorch(profile.torch_version, profile.torch_version < _TORCH_2)
    bounds = sorted(filter(None, map(_bounds, profile.torch_requirements)))
    if not bounds:
        return AdmittedTorch()
    # A cap in a constraints file holds the rest down; one for a single platform, or beside a pin of 2.x, does not.
    is_capped = all(each.is_capped for each in bounds) or any(each.is_capped and not each.has_marker for each in bounds)
    return AdmittedTorch(bounds[0].oldest, is_capped and bounds[-1].oldest < _TORCH_2, bounds[0].requirement)


def _bounds(line: str) -> _Bounds | None:
    text, has_marker, _ = line.partition(";")
    # Older pips took `>=1.8.*` and `>=1.13+cu117`, and projects still have them.
    lenient = re.sub(r"([<>~]=?\s*\d+(?:\.\d+)*)(?:\.\*|\+[\w.]+)", r"\1", text)
    try:
        requirement = Requirement(lenient.strip())
        named = re.search(r"(?:torch-|@v)(\d+\.\d+)", requirement.url or "")
        clauses = SpecifierSet(f"=={named[1]}") if named else requirement.specifier
        floors = [_floor(clause) for clause in clauses if clause.operator in ("==", "===", "~=", ">=", ">")]
    except (InvalidRequirement, InvalidVersion):
        return None
    caps = SpecifierSet(",".join(str(clause) for clause in clauses if clause.operator not in (">", ">=", "!=")))
    oldest = max(floors, default=None) or _newest_under(caps)
    return oldest and _Bounds(oldest, line, oldest < _TORCH_2 and not caps.contains("2.0.0"), bool(has_marker))


def _floor(clause: Specifier) -> tuple[int, int]:
    version = Version(clause.version.removesuffix(".*"))
    series = (version.major, version.minor)
    if clause.operator == ">" and version.major == 1 and version.micro >= _LAST_PATCH.get(series, 1):
        return (1, version.minor + 1) if version.minor < _LAST_OF_TORCH_1 else _TORCH_2
    return series


def _newest_under(caps: SpecifierSet) -> tuple[int, int] | None:
    """With no lower bound, what counts is what pip would install."""
    if caps.contains("2.0.0"):
        return None
    return next(((1, minor) for minor in range(_LAST_OF_TORCH_1, 0, -1) if caps.contains(f"1.{minor}")), (1, 0))
