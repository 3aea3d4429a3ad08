"""Runs a notebook's cells from top to bottom in IPython, which keeps their outputs as a kernel would."""

import json
import linecache
import os
import sys
from typing import Any

_WRAPPERS = ("%%time", "%%capture", "%%prun")
"""They would run the rest of the cell from a string, where the tracer could not follow it."""


def _cells(path: str) -> dict[str, str]:
    overlay = sys.modules.get("_torchmemlint_tracer.overlay")
    with open(path, encoding="utf-8-sig") as file:
        notebook = json.loads((overlay and overlay._texts.get(os.path.realpath(path))) or file.read())
    cells = {}
    for number, cell in enumerate(notebook["cells"], 1):
        text = "".join(cell.get("source") or "") if cell.get("cell_type") == "code" else ""
        body = text.lstrip()
        if body:
            # IPython drops leading blank lines, which would shift the lines' numbers.
            above = "#\n" * text[: len(text) - len(body)].count("\n")
            is_wrapped = body.split()[0] in _WRAPPERS
            cells[f"{path}:cell {number}"] = (
                body if body[:2] == "%%" and not is_wrapped else above + "#" * is_wrapped + body
            )
    return cells


def main() -> None:
    path = os.path.abspath(sys.argv[1])
    try:
        from IPython.core.compilerop import CachingCompiler
        from IPython.core.interactiveshell import InteractiveShell
        from traitlets.config import Config
    except ImportError:
        sys.exit(f"tracing a notebook needs IPython: {sys.executable} -m pip install ipython")
    cells = _cells(path)
    os.chdir(os.path.dirname(path))
    sys.argv, sys.path[0] = sys.argv[1:], os.getcwd()
    os.environ.setdefault("MPLBACKEND", "module://matplotlib_inline.backend_inline")
    running = ""

    class Compiler(CachingCompiler):
        def get_code_name(self, *arguments: Any) -> Any:
            return running

    shell: Any = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}), compiler_class=Compiler)
    shell.enable_gui = lambda gui=None: None  # `%matplotlib inline` asks for it.
    for name, text in cells.items():
        source = shell.transform_cell(text)
        linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    for running in cells:
        result = shell.run_cell(cells[running], store_history=True)
        error = result.error_before_exec or result.error_in_exec
        if error is not None:
            sys.last_value = error
            sys.exit(1)
    vars(sys).pop("last_value", None)


if __name__ == "__main__":
    main()
