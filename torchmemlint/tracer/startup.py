"""Arms a new Python process. Tracing begins only when, and if, the program imports torch."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .settings import REQUEST_FILE, Settings


class _AfterTorch:
    """Importing torch first would take from the program its chance to set torch's environment variables."""

    def __init__(self, folder: str, callback: Callable[[], None]) -> None:
        self._folder = folder
        self._callback = callback
        self._searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            with contextlib.suppress(OSError), open(os.path.join(self._folder, "no-torch"), "w") as file:
                file.write(sys.executable)
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_then_trace(module: ModuleType) -> None:
            del loader.exec_module
            execute(module)
            sys.meta_path.remove(self)
            self._callback()

        loader.exec_module = execute_then_trace
        return spec


def arm(folder: str) -> None:
    try:
        with open(os.path.join(folder, REQUEST_FILE), encoding="utf-8") as file:
            request = json.load(file)
    except OSError:
        return  # A process that has outlived the trace.

    def begin() -> None:
        try:
            from .process import TracedProcess

            TracedProcess(folder, Settings(**request["settings"]), request["launcher"]).start()
        except Exception as error:
            with contextlib.suppress(OSError), open(os.path.join(folder, "failed"), "w", encoding="utf-8") as file:
                file.write(f"{error}; this is torch {getattr(sys.modules['torch'], '__version__', '?')}")

    if request["overlay"]:
        from .overlay import lay_over

        lay_over(request["overlay"])
    if "torch" in sys.modules:
        begin()
    else:
        sys.meta_path.insert(0, _AfterTorch(folder, begin))
