"""One edit that was tried, as the report gives it. docs/reference.md explains the keys."""

from __future__ import annotations

import difflib
from dataclasses import dataclass, field
from typing import Literal

from torchmemlint.sources.reading import decode_module

Status = Literal["cured", "reduced", "suggested", "rejected", "no edit"]


@dataclass
class Attempt:
    code: str
    path: str
    line: int
    message: str
    holder: str | None
    measured: str
    status: Status
    summary: str
    description: str | None = None
    edited_path: str | None = None
    change: list[str] = field(default_factory=list)
    caution: str | None = None
    bytes_per_step_before: int = 0
    bytes_per_step_after: int | None = None

    @property
    def kept(self) -> bool:
        return self.status in ("cured", "reduced")


def changed_lines(before: bytes, after: bytes) -> list[str]:
    """The hunks of a unified diff, with a line of context."""
    old, new = (decode_module(data).removesuffix("\n").split("\n") for data in (before, after))
    return list(difflib.unified_diff(old, new, n=1, lineterm=""))[2:]
