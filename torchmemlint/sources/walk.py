"""Finding the source files under a folder."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice

from torchmemlint.sources.gitignore import is_ignored, rules_above, rules_inside
from torchmemlint.sources.roots import INSTALL_FOLDERS

SOURCE_SUFFIXES = (".py", ".pyw", ".ipynb")

TOOL_FOLDERS = INSTALL_FOLDERS | {
    *(".bzr", ".git", ".hg", ".jj", ".svn"),
    *(".direnv", ".eggs", ".nox", ".pixi", ".pyenv", ".tox", ".venv", "__pypackages__", "node_modules"),
    *(".cache", ".hypothesis", ".mypy_cache", ".pytest_cache", ".ruff_cache", ".torchmemlint_cache"),
    *(".ipynb_checkpoints", "__pycache__", "__MACOSX"),
}
_ENVIRONMENT_MARKS = frozenset({"pyvenv.cfg", "conda-meta"})
_BUILD_FOLDERS = frozenset({"build", "dist"})
_BUILD_FILES = frozenset({"pyproject.toml", "setup.py"})
_EDITOR_LITTER = (".#", "._")


def walk(
    start: str,
    suffixes: tuple[str, ...] = SOURCE_SUFFIXES,
    *,
    is_excluded: Callable[[str], bool] | None = None,
    on_error: Callable[[str, OSError], None] | None = None,
    max_entries: int | None = None,
    max_entries_per_folder: int | None = None,
) -> Iterator[str]:
    """Yields files, shallowest first, without those that git ignores, virtual environments and tools' folders.

    Links to folders are not followed. A folder with more than `max_entries_per_folder` entries is passed over, and the
    walk ends once it has seen `max_entries`.
    """
    pending = deque([(start, rules_above(start))])
    seen = 0
    while pending and (max_entries is None or seen < max_entries):
        folder, inherited = pending.popleft()
        try:
            with os.scandir(folder) as listing:
                entries = {entry.name: entry for entry in islice(listing, max_entries_per_folder)}
        except OSError as error:
            if on_error is not None:
                on_error(folder, error)
            continue
        seen += len(entries)
        if len(entries) == max_entries_per_folder or (folder != start and not _ENVIRONMENT_MARKS.isdisjoint(entries)):
            continue
        rules = rules_inside(folder, inherited) if ".gitignore" in entries or ".git" in entries else inherited
        for name, entry in sorted(entries.items()):
            is_folder = entry.is_dir(follow_symlinks=False)
            if is_folder:
                wanted = not _is_generated(entry, beside_build_file=not _BUILD_FILES.isdisjoint(entries))
            else:
                wanted = name.lower().endswith(suffixes) and not name.startswith(_EDITOR_LITTER)
            if not wanted or is_ignored(rules, entry.path, is_folder) or (is_excluded and is_excluded(entry.path)):
                continue
            if is_folder:
                pending.append((entry.path, rules))
            else:
                yield entry.path


def _is_generated(folder: os.DirEntry[str], beside_build_file: bool) -> bool:
    if folder.name in TOOL_FOLDERS:
        return True
    suspect = folder.name == "venv" or (beside_build_file and folder.name in _BUILD_FOLDERS)
    return suspect and not os.path.exists(os.path.join(folder.path, "__init__.py"))
