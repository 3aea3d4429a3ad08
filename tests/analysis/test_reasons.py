"""Silence has a reason: each look-alike is dropped for the right one, and a spent budget is reported."""

import pytest

from torchmemlint.flow.state import budget

SETUP = """\
import torch
import torch.nn.functional as F
net = torch.nn.Linear(2, 2)
loader = torch.utils.data.DataLoader([])
kept = []
"""
DROPPED = {
    "backpropagated": (
        "for x in loader:\n    kept.append(net(x).sum())  # here\nsum(kept).backward()",
        "TML101",
        "backpropagated at",
    ),
    "no graph": (
        "for x in loader:\n    with torch.no_grad():\n        kept.append(net(x).sum())  # here",
        "TML101",
        "has no graph",
    ),
    "few": ("for x in (1, 2):\n    kept.append(net(x))  # here", "TML101", "a few things"),
    "summed for backward": (
        "total = 0\nfor x in crops:\n    total = total + net(x).sum()  # here\ntotal.backward()",
        "TML102",
        "backpropagated at",
    ),
    "once": ("print(net(torch.ones(2)).sum().item())  # here", "TML104", "it runs once"),
    "one observation": (
        "import gym\nenv = gym.make('Pong')\nseen = env.reset()\nnet.eval()\nwhile True:\n"
        "    action = net(torch.tensor(seen)).argmax().item()  # here\n    seen, reward, done, _ = env.step(action)",
        "TML104",
        "one observation",
    ),
    "a passing term": (
        "def cost(a, b):\n    product = torch.sigmoid(a) * b\n    root = product.sqrt_()\n"
        "    total = root.sum()\n    del product  # here\n    return total",
        "TML404",
        "goes when the function returns",
    ),
    "no retry": (
        "try:\n    net(torch.ones(2))\nexcept torch.OutOfMemoryError:  # here\n    print('skipped')",
        "TML306",
        "does not try the work again",
    ),
    "scores read again": (
        "for x, y in loader:\n    scores = net(x)\n    loss = F.cross_entropy(scores.view(-1, 2), y)\n"
        "    loss.backward()  # here\n    print(scores.argmax())",
        "TML308",
        "`scores` is read again",
    ),
    "small gradients": (
        "opt = torch.optim.SGD(net.parameters())\nfor x in loader:\n    loss = net(x).sum()\n"
        "    opt.zero_grad()  # here\n    loss.backward()\n    opt.step()",
        "TML402",
        "nothing shows that the model is large",
    ),
    "weights converted": ("net.weight.data = net.weight.data.half()  # here", "TML301", "no graph is in sight"),
    "training resumed": (
        "opt = torch.optim.SGD(net.parameters())\nstate = torch.load('last.pt', map_location='cuda')  # here\n"
        "net.load_state_dict(state['net'])\nopt.load_state_dict(state['opt'])",
        "TML305",
        "gone before the training",
    ),
    "numbers joined": (
        "curve = torch.empty(0)\nfor x in loader:\n"
        "    curve = torch.cat([curve, net(x).sum().detach().view(1)])  # here",
        "TML304",
        "a few numbers",
    ),
    "a few samples": (
        "shown = torch.empty(0)\nfor x in loader:\n    y = net(x).detach()\n    if shown.size(0) < 8:\n"
        "        shown = torch.cat([shown, y])  # here",
        "TML304",
        "a few times",
    ),
    "read as an array": (
        "net.eval()\nfor x in loader:\n    y = net(x)  # here\n    print(y.float().cpu().numpy())",
        "TML104",
        "would raise",
    ),
    "grad asked for": (
        "def adapt(inner):\n    net.eval()\n    with torch.enable_grad():\n        for x in loader:\n"
        "            inner.step(net(x).sum())  # here",
        "TML104",
        "may backpropagate",
    ),
    "hooks of a with block": (
        "class Tap:\n    def __init__(self, layer):\n"
        "        self.handle = layer.register_forward_hook(print)  # here\n"
        "    def close(self):\n        self.handle.remove()\n"
        "class Taps(dict):\n    def __init__(self):\n        for name in names:\n            self[name] = Tap(net)\n"
        "    def __exit__(self, *error):\n        for _, tap in reversed(self.items()):\n            tap.close()\n"
        "for x in loader:\n    with Taps():\n        net(x).sum().backward()",
        "TML202",
        "context manager",
    ),
    "a tiny data set": (
        "import torchvision\ndata = torchvision.datasets.CIFAR10('.')\nstate = torch.load('last.pt')  # here\n"
        "net.load_state_dict(state['net'])\nfor x in loader:\n    net(x).sum().backward()",
        "TML305",
        "so small a data set",
    ),
    "another framework": (
        "net.eval()\nfor x in loader:\n    if framework == 'tf':\n        print(net(x))  # here",
        "TML104",
        "another framework",
    ),
    "a test": (
        "import pytest\ndef test_shapes():\n    net.eval()\n    for x in loader:\n        print(net(x).shape)  # here",
        "TML104",
        "in a test",
    ),
    "deleted at the end": (
        "def fit():\n    head = torch.nn.Linear(2, 2)\n    optimizer = torch.optim.SGD(head.parameters())\n"
        "    del head  # here\n    print('done')",
        "TML404",
        "goes when the function returns",
    ),
    "cache emptied once": ("net(torch.ones(2))\ntorch.cuda.empty_cache()  # here", "TML403", "not run on every batch"),
}


@pytest.mark.parametrize(("text", "code", "reason"), DROPPED.values(), ids=DROPPED)
def test_verbose_says_why_a_candidate_was_dropped(workspace, text, code, reason):
    text = f"{SETUP}{text}\n"
    workspace.write("train.py", text)
    line = text[: text.index("# here")].count("\n") + 1
    printed = workspace.run("check", "--verbose").out.splitlines()
    assert any(each.startswith(f"train.py:{line}: {code} dismissed") and reason in each for each in printed), printed
    assert "dismissed" not in workspace.run("check").out


@pytest.mark.parametrize("is_enough", [True, False])
def test_reaching_the_work_budget_is_reported(workspace, monkeypatch, is_enough):
    long_helper = "def add(value):\n" + "    print(len(str(1 + 2)))\n" * 100 + "    kept.append(value)\n"
    workspace.write(
        "train.py", f"{SETUP}{long_helper}def log(value):\n    add(value)\nfor x in loader:\n    log(net(x))\n"
    )
    if not is_enough:
        monkeypatch.setattr(budget, "WORK_BUDGET", 200)
    report = workspace.report()
    assert any(each["code"] == "TML101" for each in report["findings"]) is is_enough
    assert bool(report["summary"].get("budget_reached")) is not is_enough
    assert ("work budget ran out" in workspace.run("check", "--verbose").out) is not is_enough


def test_set_up_code_that_was_not_followed_is_named_but_not_counted(workspace):
    builder = "def build():\n" + "    torch.cuda.empty_cache()\n" * 400 + "    return {}\n"
    workspace.write("setting_up.py", f"import torch\n{builder}")
    workspace.write("train.py", f"{SETUP}from setting_up import build\noptions = build()\nnet(options).backward()\n")
    assert "train.py:7: gave up: set-up calls" in workspace.run("check", "--verbose", "train.py").out
    assert "budget_reached" not in workspace.report("train.py")["summary"]


def test_bare_weights_on_the_saved_device_matter_only_where_ranks_may_load_them(workspace):
    restore = "net.load_state_dict(torch.load('last.pt'))\n"
    workspace.write("launch.py", "import torch\ntorch.distributed.init_process_group()\n")
    workspace.write("predict.py", SETUP + restore)
    workspace.write("helpers.py", f"import torch\ndef restore(net: torch.nn.Module):\n    {restore}")
    assert workspace.found("--select", "TML305") == [("helpers.py", 3, "TML305")]


def test_a_classifier_that_flattens_its_own_scores_is_no_language_model(workspace):
    text = f"""{SETUP}
def scores_of(x):
    return net(x).view(-1, 5)
for x, y in loader:
    scores = scores_of(x)
    loss = F.cross_entropy(scores, y)
    loss.backward()
"""
    workspace.write("train.py", text)
    assert workspace.found("--select", "TML308") == []
    workspace.write(
        "train.py", text.replace("net(x).view(-1, 5)", "net(x)").replace("(scores, y", "(scores.view(-1, 5), y")
    )
    assert [code for _, _, code in workspace.found("--select", "TML308")] == ["TML308"]


def test_weights_that_are_only_tensors_keep_their_graph_through_an_update_in_place(workspace):
    workspace.write(
        "train.py",
        f"""{SETUP}weights = torch.randn(2, 2, requires_grad=True)
for x, y in loader:
    cost = F.cross_entropy(x @ weights, y)
    cost.backward()
    with torch.no_grad():
        weights -= 0.1 * weights.grad
    kept.append(cost)
""",
    )
    assert workspace.found() == [("train.py", 12, "TML101")]


@pytest.mark.parametrize(
    "after", ["    row['loss'] = row['loss'].item()\n", "sum(row['loss'] for row in kept).backward()\n"]
)
def test_a_record_that_is_filled_after_it_is_listed_may_still_be_harmless(workspace, after):
    loop = "for x in loader:\n    row = {}\n    kept.append(row)\n    row['loss'] = net(x).sum()\n"
    workspace.write("train.py", SETUP + loop)
    assert workspace.found("--select", "TML101") == [("train.py", 9, "TML101")]
    workspace.write("train.py", SETUP + loop + after)
    assert workspace.found("--select", "TML101") == []
