"""Which project a file belongs to. Nothing here depends on the working directory."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

INSTALL_FOLDERS = frozenset({"site-packages", "dist-packages"})
_MARKERS = (".git", "pyproject.toml", "setup.py")


def ancestors(folder: str) -> Iterator[str]:
    """An absolute folder, then each one above it."""
    while True:
        yield folder
        parent = os.path.dirname(folder)
        if parent == folder:
            return
        folder = parent


def repository_root(folder: str) -> str | None:
    return next((above for above in ancestors(folder) if _has(above, ".git")), None)


def is_boundary(folder: str) -> bool:
    """Whether a search upwards for settings ends here."""
    return _has(folder, ".git") or os.path.basename(folder) in INSTALL_FOLDERS or os.path.dirname(folder) == folder


def marked_root(folder: str) -> str | None:
    """The nearest folder that declares itself a project. An installed package is no part of the project around it."""
    for above in ancestors(folder):
        if os.path.basename(above) in INSTALL_FOLDERS:
            return None
        # Inside a package, setup.py is an ordinary module.
        if any(_has(above, name) and not (name == "setup.py" and _has(above, "__init__.py")) for name in _MARKERS):
            return above
    return None


def project_root(path: Path) -> Path:
    """The nearest folder with .git, pyproject.toml or setup.py; else the one above the top package; else the file's."""
    folder = os.path.dirname(os.path.abspath(path))
    installed = (above for above in ancestors(folder) if os.path.basename(above) in INSTALL_FOLDERS)
    outside_packages = (above for above in ancestors(folder) if not _has(above, "__init__.py"))
    return Path(marked_root(folder) or next(installed, None) or next(outside_packages, folder))


def search_root(path: Path) -> Path:
    """Where a file's callers are looked for: its project, or its own top package if it is installed."""
    root = project_root(path)
    if root.name not in INSTALL_FOLDERS:
        return root
    parts = Path(os.path.abspath(path)).relative_to(root).parts
    return root / parts[0] if len(parts) > 1 else root


def _has(folder: str, name: str) -> bool:
    return os.path.exists(os.path.join(folder, name))
