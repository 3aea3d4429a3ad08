"""What passes between the checker, its cache and its workers for each file."""

from __future__ import annotations

from hashlib import sha256
from typing import NamedTuple

from torchmemlint.model.findings import Finding
from torchmemlint.model.options import Profile


class Task(NamedTuple):
    path: str
    profile: Profile = Profile()
    data: bytes | None = None
    """Stands in for the file on disk."""


class Outcome(NamedTuple):
    findings: tuple[Finding, ...] = ()
    """After suppression comments, before selection and the baseline."""
    error: str | None = None
    skipped_cells: tuple[str, ...] = ()
    """Which cells of a notebook do not parse, and why."""
    digest: str | None = None
    """Of the bytes that were analysed; None where another attempt might end differently, which is never cached."""
    files: tuple[str, ...] = ()
    searches: tuple[tuple[str, str], ...] = ()


def digest(data: bytes) -> str:
    return sha256(data).hexdigest()[:32]
