"""TML105 against real backward passes: it speaks where the program runs without `retain_graph=True`, and only there."""

import pytest
import torch

from tests.pages import measure
from tests.pages.checking import check

TRAINING = """\
import argparse
import torch
from torch import nn
parser = argparse.ArgumentParser()
parser.add_argument("--weight", default=0.5)
options = parser.parse_known_args([])[0]
net, encoder = nn.Linear(4, 4), nn.Linear(4, 4)
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
{setup}
for x in torch.utils.data.DataLoader(torch.rand(8, 4), batch_size=2):
    optimizer.zero_grad()
    {step}
    loss.backward({flag})
"""


@pytest.mark.parametrize(
    ("setup", "step", "is_needed"),
    [
        ("", "loss = net(x).sum() * options.weight", False),
        ("scale = torch.rand(4).sqrt()", "loss = (net(x) * scale).sum()", False),
        ("table = torch.rand(8, 4)", "loss = (net(x) - table[:2]).square().sum()", False),
        ("", "if options.weight: loss = net(x).sum()\n    else: loss = net(x).square().mean()", False),
        ("features = encoder(torch.rand(2, 4)).tanh()", "loss = net(x * features).sum()", True),
        ("scale = torch.rand(4, requires_grad=True).exp()", "loss = (net(x) * scale).sum()", True),
        ("state = torch.zeros(2, 4)", "state = net(x + state).tanh()\n    loss = state.sum()", True),
        ("loss = 0", "loss = loss + net(x).square().sum()", True),
    ],
)
def test_only_a_graph_that_a_later_step_goes_through_needs_the_flag(setup, step, is_needed):
    without, flagged = (TRAINING.format(setup=setup, step=step, flag=flag) for flag in ("", "retain_graph=True"))
    if is_needed:
        with pytest.raises(RuntimeError, match="second time"):
            measure.run(without)
    else:
        measure.run(without)
    assert [each["level"] for each in check(flagged) if each["code"] == "TML105"] == ["warning"] * (not is_needed)


@pytest.mark.parametrize(
    "features", ["library.encode(encoder)", "library.Guide().features('a cat')", "library.Graph().table"]
)
def test_what_unseen_code_computed_before_the_loop_may_have_a_graph(features):
    setup = f"import library\nfeatures = {features}"
    source = TRAINING.format(setup=setup, step="loss = net(x * features).sum()", flag="retain_graph=True")
    assert [(each["level"], each["fix"]) for each in check(source) if each["code"] == "TML105"] == [("note", None)]


SALIENCY = """\
import torch
torch.manual_seed(0)
net = torch.nn.Sequential(*[torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh()) for _ in range(8)])
for x in torch.rand(3, 512, 64):
    x.requires_grad_(True)
    (slope,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
    {}
"""


def test_a_graph_for_gradients_that_are_only_read_raises_the_peak():
    read, trained = SALIENCY.format("print(slope.norm().item())"), SALIENCY.format("slope.norm().backward()")
    cured = read.replace(", create_graph=True", "")
    assert measure.run(read)[1] == measure.run(cured)[1]
    assert measure.cpu_peak(read) > 2 * measure.cpu_peak(cured)
    found = [[each["level"] for each in check(it) if each["code"] == "TML105"] for it in (read, cured, trained)]
    assert found == [["note"], [], []]


ACCUMULATING = """\
import torch
torch.manual_seed(0)
net = torch.nn.Sequential(*[torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh()) for _ in range(8)])
total = 0
for x in torch.utils.data.DataLoader(torch.rand(8, 512, 64)):
    {}
"""


def test_a_backward_pass_for_each_batch_gives_the_sums_gradients_with_a_lower_peak():
    summed = ACCUMULATING.format("total += net(x).mean()\ntotal.backward()")
    at_once = ACCUMULATING.format("net(x).mean().backward()")
    torch.testing.assert_close(*(measure.run(each)[0]["net"][0][0].weight.grad for each in (summed, at_once)))
    assert measure.cpu_peak(summed) > 2 * measure.cpu_peak(at_once)
    found = [[(each["code"], each["level"]) for each in check(source)] for source in (summed, at_once)]
    assert found == [[("TML102", "note")], []]
