"""Whether a loop that sets `requires_grad` leaves a graph, by `check` and by torch."""

import pytest

from tests.pages import measure
from tests.pages.checking import check

PROGRAM = """\
import collections, torch
from torch import nn
net = nn.Sequential(collections.OrderedDict(body=nn.Linear(8, 8), norm=nn.LayerNorm(8), head=nn.Linear(8, 8)))
{}
net.eval()
for x in torch.utils.data.DataLoader(torch.rand(4, 8)):
    out = net(x)
"""
WEIGHTS = "for name, weight in net.named_parameters():\n    "
LAYERS = "for name, layer in net.named_children():\n    "


@pytest.mark.parametrize(
    ("freezing", "has_graph"),
    [
        (WEIGHTS + "weight.requires_grad = False", False),
        (WEIGHTS + "if weight.requires_grad: weight.requires_grad = False", False),
        (WEIGHTS + "if weight is not None: weight.requires_grad_(False)", False),
        (WEIGHTS + "if 'head' in name: print(name)\n    weight.requires_grad = False", False),
        (LAYERS + "layer.requires_grad_(False)", False),
        (WEIGHTS + "if 'body' in name: weight.requires_grad = False", True),
        (WEIGHTS + "if 'head' not in name: weight.requires_grad_(False)", True),
        (WEIGHTS + "if name.startswith('head'): continue\n    weight.requires_grad = False", True),
        (WEIGHTS + "if 'head' in name: weight.requires_grad = True\n    else: weight.requires_grad = False", True),
        (LAYERS + "if isinstance(layer, nn.LayerNorm): layer.requires_grad_(False)", True),
        (LAYERS + "if name in ['body']:\n        for each in layer.parameters(): each.requires_grad = False", True),
    ],
)
def test_a_model_with_some_weights_frozen_still_records_a_graph(freezing, has_graph):
    source = PROGRAM.format(freezing)
    assert measure.run(source)[0]["out"].requires_grad == has_graph
    assert [(each["code"], each["level"]) for each in check(source)] == [("TML104", "note")] * has_graph
