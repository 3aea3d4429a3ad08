"""Which of git's ignore files govern a folder. dulwich reads and matches their patterns."""

from __future__ import annotations

import codecs
import contextlib
import io
import os
import re

from torchmemlint.sources.reading import read_optional
from torchmemlint.sources.roots import ancestors, marked_root, repository_root


class IgnoreFile:
    def __init__(self, folder: str, data: bytes) -> None:
        from dulwich.ignore import Pattern, read_ignore_patterns
        from dulwich.wildmatch import MalformedPattern

        self._prefix = os.path.join(folder, "")
        self._patterns: list[Pattern] = []
        for line in read_ignore_patterns(io.BytesIO(data.removeprefix(codecs.BOM_UTF8))):
            with contextlib.suppress(MalformedPattern):  # In git it matches nothing.
                self._patterns.insert(0, Pattern(re.sub(rb"\*{3,}", b"**", line)))  # To git, `***` is `**`.

    def verdict(self, path: str, is_folder: bool) -> bool | None:
        """Whether the last pattern that matches ignores the path; None if none matches."""
        name = os.fsencode(path[len(self._prefix) :].replace(os.sep, "/"))
        return next((pattern.is_exclude for pattern in self._patterns if pattern.matches(name, is_folder)), None)


IgnoreRules = tuple[IgnoreFile, ...]
"""The files that govern a folder, nearest first."""


def is_ignored(rules: IgnoreRules, path: str, is_folder: bool) -> bool:
    for file in rules:
        verdict = file.verdict(path, is_folder)
        if verdict is not None:
            return verdict
    return False


def rules_inside(folder: str, inherited: IgnoreRules) -> IgnoreRules:
    """Adds a folder's own rules. A nested repository starts afresh."""
    if os.path.exists(os.path.join(folder, ".git")):
        inherited = _load(folder, os.path.join(".git", "info", "exclude"))
    return _load(folder, ".gitignore") + inherited


def rules_above(folder: str) -> IgnoreRules:
    """What a walk that starts at `folder` inherits. Rules that ignore the start itself were overruled by naming it."""
    top = repository_root(folder) or marked_root(folder) or folder
    rules: IgnoreRules = ()
    for step in reversed([above for above in ancestors(folder) if len(above) > len(top)]):
        rules = rules_inside(os.path.dirname(step), rules)
        if is_ignored(rules, step, is_folder=True):
            rules = ()
    return rules


def _load(folder: str, name: str) -> IgnoreRules:
    data = read_optional(os.path.join(folder, name))
    return (IgnoreFile(folder, data),) if data else ()
