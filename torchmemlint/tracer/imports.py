"""Runs a function as soon as the program has imported a module, without importing it first."""

from __future__ import annotations

import importlib.util
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _AfterImport:
    def __init__(self, name: str, callback: Callable[[ModuleType], None], on_missing: Callable[[], object]) -> None:
        self._name, self._callback, self._on_missing = name, callback, on_missing
        self._searching: set[int] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or threading.get_ident() in self._searching:
            return None
        self._searching.add(threading.get_ident())
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.discard(threading.get_ident())
        if spec is None or spec.loader is None:
            self._on_missing()
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_then_call(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == self._name:  # A zip file's loader serves many modules.
                self._name = ""
                self._callback(module)

        loader.exec_module = execute_then_call
        return spec


def after_import(name: str, callback: Callable[[ModuleType], None], on_missing: Callable[[], object] = tuple) -> None:
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImport(name, callback, on_missing))
