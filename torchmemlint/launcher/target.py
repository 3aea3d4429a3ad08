"""Turns what follows `torchmemlint trace` into a command line."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


class LaunchError(Exception):
    """The program cannot be started. The message names the cause."""


@dataclass(frozen=True)
class Target:
    name: str
    """The script, module or command, for messages."""
    command: tuple[str, ...]
    environment_bin: str | None = None
    """The folder of the chosen Python, whose launchers and `python` come first on the path."""


def _script_among(words: Sequence[str]) -> str:
    return next((word for word in words if word.endswith(".py")), words[0])


def find_target(words: Sequence[str], python: str | None = None) -> Target:
    """`words` is SCRIPT ARGS..., -m MODULE ARGS... or COMMAND ARGS..."""
    interpreter = sys.executable if python is None else shutil.which(python)
    if interpreter is None:
        raise LaunchError(f"--python {python}: no such program")
    interpreter = os.path.abspath(interpreter)
    folder = os.path.dirname(interpreter)
    chosen = None if python is None else folder
    first, path = words[0], Path(words[0])
    if first == "-m":
        if len(words) < 2:
            raise LaunchError("-m needs the name of a module")
        return Target(_script_among(words[1:]), (interpreter, *words), chosen)
    if path.suffix == ".ipynb":
        if not path.is_file():
            raise LaunchError(f"{first}: no such file")
        return Target(first, (interpreter, str(Path(__file__).parent / "boot" / "run_notebook.py"), *words), chosen)
    if path.suffix == ".py" or (path / "__main__.py").is_file():
        if not path.exists():
            raise LaunchError(f"{first}: no such file")
        return Target(first, (interpreter, *words), chosen)
    beside, on_path = shutil.which(first, path=folder), shutil.which(first)
    program = (beside or on_path) if python else (on_path or beside)
    if program is not None:
        return Target(_script_among(words), (program, *words[1:]), chosen)
    if path.is_file():
        return Target(first, ("sh" if path.suffix == ".sh" else interpreter, *words), chosen)
    raise LaunchError(f"{first}: no such script or command")
