"""What goes into the analysis of a file and what comes out, in types that load without libcst."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from torchmemlint.model.findings import Finding, Remark

SET_UP_NOT_FOLLOWED = "set-up calls get little of the work budget, so some from here on count as unseen code"
OLD_FLOOR_MESSAGE = (
    "This project admits a torch older than 2.0, on which a bare `zero_grad()` keeps the gradients' memory."
)
"""Of a note that is about the whole project, and so is reported once."""


@dataclass(frozen=True)
class Declarations:
    """A team's own framework. Entries are function or method names, or dotted paths as they are imported."""

    train_steps: tuple[str, ...] = ()
    """Called once a batch with grad on; the framework backpropagates what they return."""
    eval_steps: tuple[str, ...] = ()
    """Called once a batch under `no_grad`."""
    backward_calls: tuple[str, ...] = ()
    """Backpropagate their first argument."""
    detaching_calls: tuple[str, ...] = ()
    """Keep no graph of their arguments."""
    no_grad_contexts: tuple[str, ...] = ()
    """Context managers and decorators that turn grad off."""


class Profile(NamedTuple):
    """All the settings that can change what the analysis finds."""

    torch_version: tuple[int, int] | None = None
    torch_requirements: tuple[str, ...] = ()
    """As the project spells them; they count where `torch_version` is None."""
    declarations: Declarations = Declarations()


@dataclass(frozen=True)
class AnalysisOptions:
    torch_version: tuple[int, int] | None = None
    """The oldest torch that the code must suit; None for a current one."""
    declarations: Declarations = Declarations()
    is_only_a_floor: bool = False
    """As in `torch>=1.7`, which installs a current torch."""


@dataclass
class FileResult:
    """A file's findings, with absolute paths, and everything outside its own text that they depend on."""

    findings: list[Finding] = field(default_factory=list)
    dismissed: list[Remark] = field(default_factory=list)
    gave_up: list[Remark] = field(default_factory=list)
    budget_reached: int = 0
    """How many of those are places where the work budget did not cover a step's work."""
    files: set[Path] = field(default_factory=set)
    """Every other file that was read or looked for, absent ones included."""
    searches: set[tuple[str, str]] = field(default_factory=set)
    """Every (project root, name) that was looked up in the index."""


class UnanalysableSource(Exception):
    """The text has a syntax error or is beyond a stated limit. The message names the cause."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line
