"""The one model that every stage shares.

Lines and columns start at 1, columns count code points, and ends are exclusive. In a notebook, `cell`
counts all cells from 1 and lines count within the cell.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

Level = Literal["error", "warning", "note"]
Verdict = Literal["confirmed", "not-observed", "not-run"]

SEVERITY: dict[str, int] = {"note": 0, "warning": 1, "error": 2}


@dataclass(frozen=True)
class Edit:
    """Replaces a range of the finding's own file. `text` separates lines with "\\n" whatever the file uses."""

    line: int
    column: int
    end_line: int
    end_column: int
    text: str
    cell: int | None = None


@dataclass(frozen=True)
class Fix:
    """Edits that apply together or not at all. A safe fix changes no computed value and no type."""

    safe: bool
    description: str
    edits: tuple[Edit, ...]


@dataclass(frozen=True)
class FlowStep:
    path: str
    line: int
    message: str
    cell: int | None = None


@dataclass(frozen=True)
class Evidence:
    """What a traced run showed about a finding."""

    verdict: Verdict
    holder: str | None = None
    device: str | None = None
    bytes_per_step: int = 0
    host_bytes_per_step: int = 0
    bytes_held: int = 0
    ranks: tuple[int, ...] = ()
    summary: str = ""
    """The measurement as a sentence."""
    details: dict[str, Any] = field(default_factory=dict, hash=False)
    """Figures that only some rules have, as JSON values."""


@dataclass(frozen=True)
class Finding:
    code: str
    level: Level
    message: str
    """What is kept and by what. The first sentence can stand alone as a title."""
    path: str
    line: int
    column: int
    end_line: int
    end_column: int
    cell: int | None = None
    cost: str = ""
    """What it costs, as a sentence."""
    advice: str = ""
    """What to do about it, as a sentence; present even where no edit can be offered."""
    flow: tuple[FlowStep, ...] = ()
    """From where the value is made to where it is kept."""
    fix: Fix | None = None
    alternatives: tuple[Fix, ...] = ()
    """Further fixes that only a run can vouch for, best first."""
    evidence: Evidence | None = None


@dataclass(frozen=True)
class FileError:
    path: str
    message: str


@dataclass(frozen=True)
class Remark:
    """Why there is no finding at a place."""

    path: str
    line: int
    code: str
    """Empty where the analysis gave up, which concerns every rule."""
    reason: str
    cell: int | None = None


@dataclass
class Report:
    findings: list[Finding] = field(default_factory=list)
    errors: list[FileError] = field(default_factory=list)
    summary: dict[str, Any] = field(default_factory=dict)
    """JSON values, such as `files_checked`."""
    trace: dict[str, Any] | None = None
    """What a traced run measured, as JSON values; None for `check`."""
    dismissed: list[Remark] = field(default_factory=list)
    gave_up: list[Remark] = field(default_factory=list)
    """These two are filled only for `check --verbose`."""
