"""Checking a file again while it is being typed, without repeating the runs that found nothing."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition


class _SilentRun(NamedTuple):
    entered: frozenset[str]
    completed: frozenset[str]


class Drafts:
    """What one file's checks remember. A function goes by its name and text together, so an edit makes it a new one.

    A draft may miss a finding that only a function outside the run brings about, and has no fixes, since judging one
    reads the whole file. So it is for an editor, and only until the next whole check.
    """

    def __init__(self) -> None:
        self.is_draft = False
        self._outside_functions: list[str] = []
        self._keys: dict[Definition | None, str] = {}
        self._functions: dict[str, Definition] = {}
        self._silent: dict[str, _SilentRun] = {}

    def begin(self, module: Module) -> None:
        lines = module.text.split("\n")
        functions = [definition for definition in module.outline.definitions if not definition.is_class]
        self._functions = {
            "\n".join([_full_name(function), *lines[function.first_line - 1 : function.last_line]]): function
            for function in functions
        }
        self._keys = {None: "", **{function: key for key, function in self._functions.items()}}
        inside = {number for function in functions for number in range(function.first_line, function.last_line + 1)}
        outside = [line for number, line in enumerate(lines, 1) if number not in inside and line.strip()[:1] not in "#"]
        is_valid = self.is_draft and outside == self._outside_functions
        self._silent = {key: run for key, run in self._silent.items() if is_valid and self._is_current(key, run)}
        self._outside_functions = outside

    def completed_in_silence(self, root: Definition | None) -> set[Definition] | None:
        """The functions that a run from this root would complete, if it is known to find nothing."""
        run = self._silent.get(self._keys[root]) if root in self._keys else None
        return None if run is None else {self._functions[key] for key in run.completed}

    def note_silence(
        self, root: Definition | None, entered: Iterable[Definition], completed: Iterable[Definition]
    ) -> None:
        if root in self._keys:
            self._silent[self._keys[root]] = _SilentRun(self._own(entered), self._own(completed))

    def _own(self, functions: Iterable[Definition]) -> frozenset[str]:
        return frozenset(self._keys[function] for function in functions if function in self._keys)

    def _is_current(self, key: str, run: _SilentRun) -> bool:
        return (not key or key in self._functions) and self._functions.keys() >= run.entered | run.completed


def _full_name(definition: Definition) -> str:
    return definition.name if definition.parent is None else f"{_full_name(definition.parent)}.{definition.name}"
