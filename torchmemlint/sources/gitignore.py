"""Git's ignore rules, on top of fnmatch.

Importing pathspec and compiling an ordinary Python .gitignore with it takes about as long as all the rest of a cached
run. Here a pattern is compiled only once a name contains its literal text.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from torchmemlint.sources.reading import decode_settings, read_optional
from torchmemlint.sources.roots import ancestors, marked_root, repository_root

_NOT_LITERAL = re.compile(r"\[.*\]|[*?\\]")
_UNLIKE_FNMATCH = re.compile(r"\\(.)|\[\^")


class _Pattern:
    __slots__ = ("anchored", "folders_only", "literal", "negated", "segments")

    def __init__(self, line: str) -> None:
        self.negated = line.startswith("!")
        self.folders_only = line.endswith("/")
        line = line.removeprefix("!").removesuffix("/")
        self.anchored = "/" in line
        self.segments = line.removeprefix("/").split("/")
        self.literal = max(_NOT_LITERAL.split(self.segments[-1]), key=len)


class IgnoreFile:
    def __init__(self, folder: str, text: str) -> None:
        self._prefix = os.path.join(folder, "")
        lines = (_without_trailing_spaces(line) for line in reversed(text.split("\n")))
        self._patterns = [_Pattern(line) for line in lines if line and not line.startswith("#")]

    def verdict(self, path: str, is_folder: bool) -> bool | None:
        """Whether the last pattern that matches ignores the path; None if none matches."""
        names = path[len(self._prefix) :].split(os.sep)
        name = names[-1]
        for pattern in self._patterns:
            if pattern.literal not in name or (pattern.folders_only and not is_folder):
                continue
            if _matches(pattern.segments, names) if pattern.anchored else _matches_name(pattern.segments[0], name):
                return not pattern.negated
        return None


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
    return (IgnoreFile(folder, decode_settings(data)),) if data else ()


def _without_trailing_spaces(line: str) -> str:
    trimmed = line.rstrip(" ")
    return trimmed + " " if trimmed != line and trimmed.endswith("\\") else trimmed


def _matches(segments: Sequence[str], names: Sequence[str]) -> bool:
    consumed = {0}
    for index, segment in enumerate(segments):
        if segment == "**":
            at_least = 1 if index == len(segments) - 1 else 0
            consumed = set(range(min(consumed) + at_least, len(names) + 1))
        else:
            consumed = {count + 1 for count in consumed if count < len(names) and _matches_name(segment, names[count])}
        if not consumed:
            return False
    return len(names) in consumed


def _matches_name(segment: str, name: str) -> bool:
    if _NOT_LITERAL.search(segment) is None:
        return segment == name
    return fnmatchcase(name, _UNLIKE_FNMATCH.sub(_in_fnmatch_syntax, segment))


def _in_fnmatch_syntax(match: re.Match[str]) -> str:
    escaped = match[1]
    if escaped is None:
        return "[!"
    return f"[{escaped}]" if escaped in "*?[" else escaped
