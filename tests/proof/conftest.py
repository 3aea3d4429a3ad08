import textwrap
from dataclasses import replace

import pytest

pytest.importorskip("torch")

PRELUDE = """\
import torch
from torch import nn
model = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 64))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def batch(): return torch.randn(128, 64)
def descend(loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


@pytest.fixture
def script(workspace):
    """Writes a script that starts with a small model."""
    return lambda body, name="train.py": workspace.write(name, PRELUDE + textwrap.dedent(body))


@pytest.fixture
def unread(monkeypatch):
    """The runs alone must decide, on the first edit that is offered."""
    from torchmemlint.proof import search

    def first(finding, program, offered=search.candidates):
        found = offered(finding, program)[:1]
        return [replace(each, fix=replace(each.fix, safe=False), objection=None) for each in found]

    monkeypatch.setattr(search, "candidates", first)
