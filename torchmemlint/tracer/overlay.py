"""Runs edited sources in place of the files on disk, which stay untouched."""

from __future__ import annotations

import importlib.machinery
import linecache
import os
import runpy
import sys
import types
from typing import Any

_RUNNER = "import _torchmemlint_tracer.overlay as overlay; overlay.run_script()"
_texts: dict[str, str] = {}


def _code_for(filename: str) -> types.CodeType | None:
    text = _texts.get(os.path.realpath(filename))
    if text is None:
        return None
    for name in (filename, os.path.abspath(filename)):
        # Without a modification time, the entry is never compared with the file.
        linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    return compile(text, filename, "exec", dont_inherit=True)


def lay_over(texts: dict[str, str]) -> None:
    _texts.update({os.path.realpath(path): text for path, text in texts.items()})
    loader: Any = importlib.machinery.SourceFileLoader
    get_code = loader.get_code
    loader.get_code = lambda self, name: _code_for(self.path) or get_code(self, name)

    # A spawned worker loads the main script through runpy, whose helper changed its shape in 3.12.
    helpers: Any = runpy
    read_file = helpers._get_code_from_file

    def read_overlaid(*arguments: Any) -> Any:
        original = read_file(*arguments)
        code = _code_for(os.fsdecode(arguments[-1]))
        return original if code is None else (code, original[1]) if isinstance(original, tuple) else code

    helpers._get_code_from_file = read_overlaid

    # The interpreter reads a script straight from disk, so it is started again with a stand-in.
    if sys.argv[0] not in ("-c", "-m", "") and os.path.realpath(sys.argv[0]) in _texts:
        options = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
        command = [sys.executable, *options, "-c", _RUNNER, *sys.argv]
        if os.name == "nt":  # There `exec` neither quotes its arguments nor keeps the process.
            import subprocess

            os._exit(subprocess.call(command))
        os.execv(sys.executable, command)


def run_script() -> None:
    del sys.argv[0]
    path = os.path.abspath(sys.argv[0])
    if sys.path[0] == "":
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    namespace = vars(sys.modules["__main__"])
    del namespace["overlay"]
    namespace.update(__file__=path, __cached__=None, __loader__=importlib.machinery.SourceFileLoader("__main__", path))
    exec(_code_for(path) or "", namespace)
