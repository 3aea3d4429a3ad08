"""A call that the work budget does not cover may have done what makes a finding false."""

import pytest

PADDING = "".join(f"        self.note({number})\n" for number in range(4000))
HEAD = "import torch\nfrom torch import nn\nfrom parts import *\nloader = torch.utils.data.DataLoader([])\n"
CASES = {
    "it empties the list": (
        "class Log:\n    def __init__(self):\n        self.rows = []\n"
        "    def flush(self):\n{padding}        {effect}\n",
        ("self.rows.clear()", "print(self.rows)"),
        "net, log = nn.Linear(2, 2), Log()\nfor x in loader:\n    log.rows.append(net(x))\n    flush_all(log)\n",
    ),
    "it freezes the model": (
        "class Tools:\n    def ready(self, net):\n{padding}        for weight in net.parameters():\n"
        "            {effect}\n",
        ("weight.requires_grad = False", "weight.tag = False"),
        "net, kept = nn.Linear(2, 2), []\nTools().ready(net)\nfor x in loader:\n    kept.append(net(x))\n",
    ),
    "the module has no weights": (
        "class Smooth(nn.Module):\n    def note(self, number):\n        pass\n"
        "    def forward(self, x):\n{padding}        return {effect}\n",
        ("x.sort()[0]", "self.layer(x)"),
        "def run(net):\n    kept = []\n    for x in loader:\n        kept.append(apply(net, x))\n"
        "def apply(net, x):\n    return net(x)\nrun(Smooth().eval())\n",
    ),
}
FLUSH = "import torch\nfrom torch import nn\ndef flush_all(log):\n    log.flush()\n"


@pytest.mark.parametrize(("parts", "effects", "script"), CASES.values(), ids=CASES)
def test_only_the_effect_that_the_index_shows_silences_the_leak(workspace, parts, effects, script):
    workspace.write("train.py", HEAD + script)
    for effect, leaks in zip(effects, (False, True), strict=True):
        workspace.write("parts.py", FLUSH + parts.format(padding=PADDING, effect=effect))
        findings = workspace.report("train.py")["findings"]
        assert any(each["code"] == "TML101" and each["level"] != "note" for each in findings) is leaks, effect


@pytest.mark.parametrize(("use", "leaks"), [("self.loss.backward()", False), ("net(x).backward()", True)])
def test_a_backward_pass_outweighs_callers_that_the_budget_ran_out_on(workspace, use, leaks):
    """Evaluation gives no weight, so its runs never get to the sum."""
    work = "        self.note(self.net(self.x))\n" * 4000
    callers = f"    def evaluate(self):\n        self.rollout(None)\n{work}"
    training = f"    def train(self):\n        for x in loader:\n            self.rollout(1)\n            {use}\n"
    note = "    def note(self, scores):\n        return scores.exp().sum().log()\n"
    workspace.write("parts.py", f"import torch\nclass Base:\n{note}{callers}{training}")
    agent = (
        "class Agent(Base):\n    def rollout(self, weight):\n        total = 0\n        self.net.eval()\n"
        "        for x in loader:\n            if weight is not None:\n                total += self.net(x).sum()\n"
        "        self.loss += total\n        self.logs.append(total.item())\n"
    )
    workspace.write("agent.py", HEAD + agent)
    findings = workspace.report("agent.py")["findings"]
    assert any(each["code"] == "TML102" and each["level"] != "note" for each in findings) is leaks
