"""Which files can have to do with each other, so that an unrelated folder changes no answer."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import cached_property, lru_cache

from torchmemlint.sources.roots import ancestors

_folder_of = lru_cache(maxsize=16384)(os.path.dirname)


class Neighbours:
    """Files are connected if they share a folder or a top package, or if imports join those, in either direction."""

    def __init__(self, root: str, imports: Mapping[str, str]) -> None:
        """`imports` has what each file imports, with spaces between the names."""
        self._root = root
        self._imports = imports
        self._units: dict[str, str] = {}

    def connects(self, one: str, other: str) -> bool:
        first, second = self._unit(_folder_of(one)), self._unit(_folder_of(other))
        return first == second or second in self._groups.get(first, ())

    def _unit(self, folder: str) -> str:
        """The top package that a folder is in, or else the folder."""
        if folder not in self._units:
            inside = (above for above in ancestors(folder) if len(above) >= len(self._root))
            packages = [above for above in inside if os.path.join(above, "__init__.py") in self._imports]
            self._units[folder] = packages[-1] if packages else folder
        return self._units[folder]

    @cached_property
    def _groups(self) -> dict[str, set[str]]:
        groups: dict[str, set[str]] = {}
        edges = {(os.path.dirname(path), name) for path, names in self._imports.items() for name in names.split()}
        for folder, name in edges:
            if (target := self._folder_imported(folder, name)) is not None:
                ours, theirs = (groups.setdefault(unit, {unit}) for unit in map(self._unit, (folder, target)))
                if ours is not theirs:
                    ours |= theirs
                    groups.update(dict.fromkeys(theirs, ours))
        return groups

    @cached_property
    def _folders_by_stem(self) -> dict[str, str]:
        """For each path that can be imported, without its `.py`, the folder that the code is in."""
        return {
            path.removesuffix(".py").removesuffix(f"{os.sep}__init__"): os.path.dirname(path) for path in self._imports
        }

    def _folder_imported(self, folder: str, name: str) -> str | None:
        parts = name.lstrip(".").split(".")
        dots = len(name) - len(name.lstrip("."))
        above = [base for base in ancestors(folder) if len(base) >= len(os.path.dirname(self._root))]
        for base in above[dots - 1 : dots] if dots else [*above, os.path.join(self._root, "src")]:
            # The last part may be a function or a class.
            for stem in (os.sep.join([base, *parts]), os.sep.join([base, *parts[:-1]])):
                if stem in self._folders_by_stem and (dots or stem != base):
                    return self._folders_by_stem[stem]
        return None
