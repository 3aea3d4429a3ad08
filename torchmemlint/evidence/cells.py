"""Makes a capture from a live notebook as full as one from files, though its cells exist only in memory."""

from __future__ import annotations

import ast
import linecache
import os
import re
import sys
import warnings
from bisect import bisect_right
from dataclasses import replace
from itertools import accumulate
from typing import Any

from torchmemlint.engine.checker import Checker
from torchmemlint.evidence.capture import complete
from torchmemlint.model.capture import Capture
from torchmemlint.model.catalog import UNUSED_SUPPRESSION
from torchmemlint.model.findings import Finding, Fix

_CELL_FILE = re.compile(r"<ipython-input-(\d+)-\w+>")
_JOINED = "notebook-cells.py"


def complete_with_cells(raw: dict[str, Any]) -> Capture:
    """As `complete`. A cell goes by its prompt, `In[3]`, and is analysed together with those that ran before it."""
    cells = _cells()
    if cells.keys().isdisjoint(path for record in raw["processes"] for path in record["ran"]):
        return complete(raw)
    capture = complete(_renamed(raw, {path: name for path, (name, _) in cells.items()}))
    texts = dict(cells.values())
    capture.sources.update(texts)
    capture.static += _analysed(texts)
    return capture


def _cells() -> dict[str, tuple[str, str]]:
    """The name and text of each, by the file name that IPython compiled it under, in the order in which they ran."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None:
        return {}
    found = []
    for path in list(linecache.cache):
        label = getattr(shell.compile, "format_code_name", lambda _: None)(path)
        number = re.search(r"(\d+)\]", label[1]) if label else _CELL_FILE.fullmatch(path)
        if number:
            found.append((int(number[1]), path))
    return {path: (f"In[{number}]", "".join(linecache.getlines(path))) for number, path in sorted(found)}


def _renamed(value: Any, names: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {names.get(key, key): _renamed(item, names) for key, item in value.items()}
    if isinstance(value, list):
        return [_renamed(item, names) for item in value]
    return names.get(value, value) if isinstance(value, str) else value


def _parses(text: str) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return False
    return True


def _analysed(texts: dict[str, str]) -> list[Finding]:
    names = [name for name, text in texts.items() if _parses(text)]
    bodies = [texts[name].rstrip("\n") + "\n" for name in names]
    above = [0, *accumulate(body.count("\n") for body in bodies)]
    joined = os.path.abspath(_JOINED)
    checker = Checker()
    checker.contents[joined] = "".join(bodies).encode(errors="replace")

    def located(path: str, line: int) -> tuple[str, int]:
        if path != joined:
            return path, line
        index = min(bisect_right(above, line - 1), len(names)) - 1
        return names[index], line - above[index]

    def in_cell(finding: Finding) -> Finding:
        name, line = located(finding.path, finding.line)
        shift = finding.line - line
        steps = ((step, located(step.path, step.line)) for step in finding.flow)
        flow = tuple(replace(step, path=place[0], line=place[1]) for step, place in steps)
        fix = finding.fix
        if fix is not None and all(located(joined, edit.end_line)[0] == name for edit in fix.edits):
            edits = tuple(replace(edit, line=edit.line - shift, end_line=edit.end_line - shift) for edit in fix.edits)
            fix = Fix(fix.safe, fix.description, edits) if all(edit.line > 0 for edit in edits) else None
        else:
            fix = None
        end = finding.end_line - shift
        return replace(finding, path=name, line=line, end_line=end, flow=flow, fix=fix, alternatives=())

    outcomes = checker.examine([joined], checker.settings.for_run([os.getcwd()]))
    return [in_cell(finding) for finding in checker.report(outcomes).findings if finding.code != UNUSED_SUPPRESSION]
