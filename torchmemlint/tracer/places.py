"""Whose code a file is, and the user's part of a call stack."""

from __future__ import annotations

import glob
import os
import sys
import sysconfig
import tempfile
from types import FrameType

from .settings import CELL_MARK, FOLDER_VARIABLE, LOADED_AT

Place = tuple[str, int]
Stack = tuple[Place, ...]
"""The user's lines on a call stack, innermost first."""

USER, LIBRARY, FOREIGN = "user", "library", "foreign"
"""A library's loops can be training loops. Those of foreign code (torch, Python, the tracer) never are."""

_STACK_DEPTH = 8
_OWN_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_STANDARD_FOLDER = os.path.dirname(os.__file__) + os.sep
_SCRIPTS_FOLDER = sysconfig.get_path("scripts") + os.sep
_FRAMEWORKS = {"accelerate", "deepspeed", "pytorch_lightning", "transformers"}
_TOOLS = {*_FRAMEWORKS, "torch", "lightning", "pytest", "ipykernel", "IPython", "torchmemlint"}
_DOWNLOADED = {"transformers_modules", "diffusers_modules", "datasets_modules", "evaluate_modules", "torch_extensions"}
_NEVER_TRAINS = ("_pytest", "pluggy", "xdist", "execnet", "IPython", "ipykernel", "tornado", "click", "hypothesis")

_owners: dict[str, str] = {}
_paths: dict[str, str] = {}


def owner_of(filename: str) -> str:
    owner = _owners.get(filename)
    if owner is None:
        # Resolved once, since the program may change directory later.
        _paths[filename] = filename if filename.startswith("<") else os.path.abspath(filename)
        owner = _owners[filename] = _classify(_paths[filename])
    return owner


def path_of(filename: str) -> str:
    owner_of(filename)
    return _paths[filename]


def is_cell(path: str) -> bool:
    return f".ipynb{CELL_MARK}" in path


def is_framework(path: str) -> bool:
    return not {*_FRAMEWORKS, "lightning", "ignite"}.isdisjoint(path.split(os.sep))


def torch_folder() -> str:
    return os.path.dirname(sys.modules["torch"].__file__ or "") + os.sep


def _classify(path: str) -> str:
    if path.startswith("<"):
        return USER if path.startswith("<ipython-input") else FOREIGN
    if path.startswith((_OWN_FOLDER, torch_folder())) or _is_generated(path):
        return FOREIGN
    parts = path.split(os.sep)
    for index, part in enumerate(parts[:-1]):
        if part in ("site-packages", "dist-packages"):
            package = parts[index + 1].removesuffix(".py")
            if package == _main_package() and package not in _TOOLS:
                return USER
            return FOREIGN if package in _NEVER_TRAINS else LIBRARY
    if path.startswith((_STANDARD_FOLDER, _SCRIPTS_FOLDER)):
        return FOREIGN
    return (
        LIBRARY if _is_installed_elsewhere(path) or not _DOWNLOADED.isdisjoint(parts) or "/torch/hub/" in path else USER
    )


def _is_generated(path: str) -> bool:
    """A compiler's output, or code that a library has written to a temporary folder since this process began."""
    if "torchinductor_" in path or f"{os.sep}.triton{os.sep}" in path:
        return True
    try:
        is_temporary = path.startswith(tempfile.gettempdir()) and "ipykernel" not in path
        return is_temporary and FOLDER_VARIABLE in os.environ and os.stat(path).st_mtime > LOADED_AT
    except OSError:
        return False


def _is_installed_elsewhere(path: str) -> bool:
    """A package from `pip install --target`, or a checkout of a training framework."""
    folder = os.path.dirname(path)
    top = None
    while os.path.isfile(os.path.join(folder, "__init__.py")) and folder != os.path.dirname(folder):
        folder, top = os.path.split(folder)
    if top is None or (top == _main_package() and top not in _TOOLS):
        return False
    return top in _FRAMEWORKS or bool(glob.glob(os.path.join(glob.escape(folder), f"{top}-*.dist-info")))


def _main_package() -> str | None:
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    return None if spec is None else str(spec.name).partition(".")[0]


def user_stack(frame: FrameType | None) -> Stack:
    places: list[Place] = []
    while frame is not None and len(places) < _STACK_DEPTH:
        filename = frame.f_code.co_filename
        if (_owners.get(filename) or owner_of(filename)) is USER:
            places.append((_paths[filename], frame.f_lineno or frame.f_code.co_firstlineno))
        frame = frame.f_back
    return tuple(places)
