"""Finds the file or folder that an import names."""

from __future__ import annotations

import os
import sys
from functools import lru_cache
from pathlib import Path

from torchmemlint.sources.roots import INSTALL_FOLDERS, project_root

_NEVER_LOCAL = sys.stdlib_module_names | {"torch", "numpy"}


@lru_cache(maxsize=16384)
def below(folder: Path, *names: str) -> Path:
    """Making, hashing and comparing paths is slow, and every file's check asks for the same ones."""
    return folder.joinpath(*names)


@lru_cache(maxsize=16384)
def source_file(stem: Path) -> Path:
    return Path(f"{stem}.py")


class ImportFinder:
    """A stem is a module's path without its `.py`, or a package's folder.

    It serves the checks of many files, so each question takes a set, `tried`, for the paths that the answer rests on.
    """

    def __init__(self) -> None:
        self._existing: dict[Path, bool] = {}
        self._tops: dict[Path, Path] = {}
        self._roots: dict[Path, tuple[list[Path], set[Path]]] = {}
        self._stems: dict[tuple[Path, str], tuple[Path | None, set[Path]]] = {}

    def exists(self, path: Path, tried: set[Path] | None = None) -> bool:
        if tried is not None:
            tried.add(path)
        if path not in self._existing:
            self._existing[path] = os.path.exists(path)
        return self._existing[path]

    def is_importable(self, stem: Path, tried: set[Path]) -> bool:
        return self.exists(source_file(stem), tried) or self.exists(stem, tried)

    def stem(self, importer: Path, dotted: str, tried: set[Path]) -> Path | None:
        """None for what is outside the project."""
        known = self._stems.get((importer, dotted))
        if known is None:
            paths: set[Path] = set()
            known = self._stems[importer, dotted] = self._find(importer, dotted, paths), paths
        tried |= known[1]
        return known[0]

    def in_added_folders(self, extender: Path, folders: list[str], dotted: str, tried: set[Path]) -> Path | None:
        """`extender` puts the folders on `sys.path`. They are looked for between it and the project's root."""
        parts, top = dotted.split("."), self._top(extender.parent)
        above = [] if parts[0] in _NEVER_LOCAL else [each for each in extender.parents if each.is_relative_to(top)]
        stems = (below(parent, folder, *parts) for folder in folders for parent in above)
        return next((stem for stem in stems if self.is_importable(stem, tried)), None)

    def _find(self, importer: Path, dotted: str, tried: set[Path]) -> Path | None:
        parts = [part for part in dotted.split(".") if part]
        dots = len(dotted) - len(dotted.lstrip("."))
        if not dots and parts[0] in _NEVER_LOCAL:
            return None
        for root in importer.parents[dots - 1 : dots] if dots else self._import_roots(importer.parent, tried):
            stem = below(root, *parts)
            if root.name in INSTALL_FOLDERS and not dots and not importer.is_relative_to(root / parts[0]):
                continue
            if source_file(stem) != importer and self.is_importable(stem, tried):
                return stem
        # A repository that is itself the package may have been cloned under another name.
        top = self._top(importer.parent) if len(parts) > 2 and not dots else None
        if top is not None and self.exists(below(top, "__init__.py"), tried):
            stem = below(top, *parts[1:])
            return stem if self.exists(source_file(stem), tried) else None
        return None

    def _top(self, folder: Path) -> Path:
        if folder not in self._tops:
            self._tops[folder] = project_root(folder / "__init__.py")
        return self._tops[folder]

    def _import_roots(self, folder: Path, tried: set[Path]) -> list[Path]:
        """Scripts put any folder between themselves and the project's root on the path."""
        if folder not in self._roots:
            top = self._top(folder)
            between = [parent for parent in (folder, *folder.parents) if len(parent.parts) >= len(top.parts)]
            markers: set[Path] = set()
            outside_packages = [parent for parent in between if not self.exists(below(parent, "__init__.py"), markers)]
            above = [top.parent] if top not in outside_packages else []
            runs_as_script = folder == top or folder.parent not in between or folder in outside_packages
            own = [folder] if runs_as_script else []
            self._roots[folder] = list(dict.fromkeys([*own, *outside_packages, top, top / "src", *above])), markers
        roots, markers = self._roots[folder]
        tried |= markers
        return roots
