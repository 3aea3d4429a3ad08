"""Small programs and helpers for the tests of everything around the analysis."""

import json
import os
import shutil
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parent.parent

SETUP = """\
import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = torch.utils.data.DataLoader(torch.ones(64, 4))
history = []
"""
LOOP = """\
for batch in loader:
    loss = model(batch).sum()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    history.append(loss)
"""
LEAK = SETUP + LOOP
"""A TML101 warning on its last line, with a safe fix."""
LEAK_LINE = 12
FIXED = LEAK.replace("append(loss)", "append(loss.detach())")
EMPTIES_CACHE = FIXED + "    torch.cuda.empty_cache()\n"
"""A TML403 warning on its last line, with an unsafe fix."""


def notebook(*cells, indent=1, as_lists=True, ensure_ascii=False, language="python"):
    """A notebook as Jupyter saves it. A cell is its source, or (type, source)."""
    content = {
        "cells": [
            _cell(*(("code", cell) if isinstance(cell, str) else cell), number, as_lists)
            for number, cell in enumerate(cells)
        ],
        "metadata": {"kernelspec": {"display_name": language, "language": language, "name": language}},
        "nbformat": 4,
        "nbformat_minor": 5,
    }
    return json.dumps(content, indent=indent, ensure_ascii=ensure_ascii) + "\n"


def _cell(kind, source, number, as_lists):
    output = {"name": "stdout", "output_type": "stream", "text": ['"source": ["history.append(loss)"] é\n']}
    run = {"execution_count": number, "outputs": [output]} if kind == "code" else {}
    text = source.splitlines(keepends=True) if as_lists else source
    return {"cell_type": kind, "id": f"c{number}", "metadata": {"tags": []}, **run, "source": text}


def tool(name):
    """The path of a program. Its absence skips the test, except in CI."""
    path = shutil.which(name)
    if path is None:
        (pytest.fail if os.environ.get("TORCHMEMLINT_REQUIRE_TOOLS") else pytest.skip)(f"needs {name}")
    return path


posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files and processes")
