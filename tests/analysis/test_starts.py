"""A layer that only computes is no start. One that keeps something is, however it reaches its store."""

from textwrap import dedent, indent

import pytest

from torchmemlint.engine.analysis import Analyzer
from torchmemlint.model.options import AnalysisOptions

LAYER = """\
import torch
from torch import nn
class Net(nn.Module):
    def __init__(self, loader, teacher: nn.Module):
        super().__init__()
        self.layer, self.rows, self.table = nn.Linear(2, 2), [], {"rows": []}
"""
FORWARD = "def forward(self, x):\n    y = self.layer(x)\n    {}\n    return y\n"
KEEPING = {
    "an attribute": FORWARD.format("self.rows.append(y)"),
    "an alias": FORWARD.format("rows = self.rows\n    rows.append(y)"),
    "an alias from a lookup": FORWARD.format("rows = self.table.get('rows')\n    rows.append(y)"),
    "an alias from a getter": FORWARD.format("rows = self.log()\n    rows.append(y)")
    + "def log(self):\n    return self.rows\n",
    "an alias that is unpacked": FORWARD.format("rows, _ = self.rows, None\n    rows.append(y)"),
    "a helper method": FORWARD.format("self.note(y)") + "def note(self, y):\n    self.rows.append(y)\n",
    "a loop over data": """
        def scores(self, loader):
            self.train()
            rows = []
            for x, _ in loader:
                rows.append(self.layer(x.cuda()))
            return sum(row.item() for row in rows)
        """,
    "a constructor's loop over its layer": "    for x, _ in loader:\n        self.rows.append(self.layer(x.cuda()))\n",
    "a constructor's loop over a given model": "    for x, _ in loader:\n        self.rows.append(teacher(x.cuda()))\n",
    "a constructor's loop over itself": "    for x, _ in loader:\n        self.rows.append(self(x.cuda()))\n"
    + FORWARD.format("pass"),
}


def codes(folder, text):
    (folder / "pyproject.toml").touch()
    path = folder / "net.py"
    path.write_text(text, encoding="utf-8")
    return {finding.code for finding in Analyzer(AnalysisOptions()).check(path, text).findings}


@pytest.mark.parametrize("methods", KEEPING.values(), ids=KEEPING)
def test_a_layer_that_keeps_a_graph_is_found_without_a_caller(tmp_path, methods):
    methods = dedent(methods) if methods.startswith("\n") else methods
    assert "TML101" in codes(tmp_path, LAYER + indent(methods, "    "))


def test_a_layer_that_fills_a_list_of_its_own_call_keeps_nothing(tmp_path):
    assert not codes(tmp_path, LAYER + indent(FORWARD.format("rows = []\n    rows.append(y)"), "    "))


@pytest.mark.parametrize("caught", ["", " Exception", " RuntimeError", " (KeyError, torch.cuda.OutOfMemoryError)"])
def test_any_handler_that_can_catch_out_of_memory_makes_a_start(tmp_path, caught):
    retry = f"""
        def attempt(self, x):
            try:
                return self.layer(x)
            except{caught}:
                print("out of memory")
                return self.layer(x[:1])
        """
    assert "TML306" in codes(tmp_path, LAYER + indent(dedent(retry), "    "))
