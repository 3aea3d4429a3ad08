"""Which rules and which paths a user's words stand for."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from fnmatch import fnmatch
from typing import NamedTuple

from torchmemlint.model.catalog import code_for, rule_names, unknown_rule_message
from torchmemlint.model.errors import ConfigurationError


def code_prefix(selector: str) -> str | None:
    """The prefix that a code, a prefix, a name or ALL stands for; None if no rule has it."""
    prefix = "TML" if selector.upper() == "ALL" else code_for(selector) or selector.upper()
    return prefix if prefix.startswith("TML") and any(code.startswith(prefix) for code in rule_names()) else None


def parse_selectors(lists: Iterable[str]) -> tuple[str, ...]:
    prefixes = []
    for selector in re.findall(r"[^\s,]+", ",".join(lists)):
        prefix = code_prefix(selector)
        if prefix is None:
            raise ConfigurationError(unknown_rule_message(selector))
        prefixes.append(prefix)
    return tuple(prefixes)


class Selection(NamedTuple):
    """`select` and `ignore` from one place. The longer prefix wins, and `ignore` wins a tie."""

    select: tuple[str, ...] | None = None
    ignore: tuple[str, ...] = ()

    def enables(self, code: str, otherwise: bool = True) -> bool:
        ignored = _longest_match(self.ignore, code)
        if self.select is None:
            return otherwise and not ignored
        return _longest_match(self.select, code) > ignored


class PathPatterns(NamedTuple):
    """Globs relative to a folder, in which `*` also crosses `/`. One without a `/` also matches a name at any depth."""

    folder: str = ""
    patterns: tuple[str, ...] = ()

    def matches(self, path: str) -> bool:
        return bool(self.patterns) and self._match(relative_path(path, self.folder))

    def covers(self, path: str) -> bool:
        """Whether the path or a folder above it matches."""
        names = relative_path(path, self.folder).split("/") if self.patterns else []
        return any(self._match("/".join(names[: count + 1])) for count in range(len(names)))

    def _match(self, relative: str) -> bool:
        for written in self.patterns:
            # `/name` anchors a pattern as in .gitignore, unless it spells out the folder.
            if written.startswith(os.path.join(self.folder, "")):
                written = "./" + relative_path(written, self.folder)
            pattern = written.replace("\\", "/").rstrip("/")
            candidates = (relative,) if "/" in pattern else (relative, relative.rpartition("/")[2])
            pattern = pattern.removeprefix("./").removeprefix("/")
            globs = {pattern, pattern.replace("**/", "")}
            # Comparing the pattern as it is lets a name with brackets be written plainly.
            if pattern in candidates or any(fnmatch(candidate, glob) for glob in globs for candidate in candidates):
                return True
        return False


def relative_path(path: str, folder: str) -> str:
    """With `/`; absolute where no relative path exists, as across drives."""
    try:
        return os.path.relpath(path, folder).replace(os.sep, "/")
    except ValueError:
        return path.replace(os.sep, "/")


def _longest_match(prefixes: tuple[str, ...], code: str) -> int:
    return max((len(prefix) for prefix in prefixes if code.startswith(prefix)), default=0)
