"""From the paths that a user names to the files to check."""

from __future__ import annotations

import os
from collections.abc import Iterable

from torchmemlint.config.settings import Settings
from torchmemlint.model.errors import cause
from torchmemlint.model.findings import FileError
from torchmemlint.sources.roots import ancestors, marked_root, repository_root
from torchmemlint.sources.walk import TOOL_FOLDERS, walk


def discover(paths: Iterable[str], settings: Settings) -> tuple[list[str], list[FileError]]:
    """Sorted absolute paths, one for each file however many links lead to it. A missing file fails when it is read."""
    errors: set[FileError] = set()
    found: set[str] = set()

    def on_error(folder: str, error: OSError) -> None:
        errors.add(FileError(folder, f"cannot list the folder: {cause(error)}"))

    for path in paths:
        if settings.forces_exclusion(path) and is_excluded_anywhere(path, settings):
            continue
        found.update(walk(path, is_excluded=settings.excludes, on_error=on_error) if os.path.isdir(path) else [path])
    return sorted(_without_aliases(found)), sorted(errors, key=lambda error: error.path)


def is_excluded_anywhere(path: str, settings: Settings) -> bool:
    """Whether a walk from the top of the project would pass over the path, .gitignore aside."""
    folder = os.path.dirname(path)
    here = os.path.join(os.getcwd(), "")
    top = repository_root(folder) or (here if path.startswith(here) else marked_root(folder) or folder)
    steps = (step for step in ancestors(path) if len(step) > len(top))
    return any(os.path.basename(step) in TOOL_FOLDERS or settings.excludes(step) for step in steps)


def _without_aliases(paths: set[str]) -> Iterable[str]:
    real_folders: dict[str, str] = {}
    by_file: dict[str, str] = {}
    for is_link, path in sorted((os.path.islink(path), path) for path in paths):
        folder, name = os.path.split(path)
        if folder not in real_folders:
            real_folders[folder] = os.path.realpath(folder)
        resolves = is_link and os.path.exists(path)
        by_file.setdefault(os.path.realpath(path) if resolves else os.path.join(real_folders[folder], name), path)
    return by_file.values()
