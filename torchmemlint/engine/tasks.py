"""What passes between the checker, its cache and its workers for each file."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from torchmemlint.model.findings import Finding, Remark
from torchmemlint.model.options import Profile

if TYPE_CHECKING:
    from torchmemlint.engine.drafts import Drafts


class Task(NamedTuple):
    path: str
    profile: Profile = Profile()
    data: bytes | None = None
    """Stands in for the file on disk."""
    store: str | None = None
    """The folder through which a worker shares the index."""
    outline_only: bool = False
    drafts: Drafts | None = None
    """For a buffer in an editor."""


class Outcome(NamedTuple):
    findings: tuple[Finding, ...] = ()
    """After suppression comments, before selection and the baseline."""
    error: str | None = None
    skipped_cells: tuple[str, ...] = ()
    """Which cells of a notebook do not parse, and why."""
    digest: str | None = None
    """Of the bytes that were analysed; None where another attempt might end differently, which is never cached."""
    dismissed: tuple[Remark, ...] = ()
    gave_up: tuple[Remark, ...] = ()
    budget_reached: int = 0
    files: tuple[str, ...] = ()
    searches: tuple[tuple[str, str], ...] = ()
