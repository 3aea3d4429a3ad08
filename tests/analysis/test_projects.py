"""What the rest of a project shows: whether it is a library, how large its jobs are, and who else calls a function."""

import pytest

from tests.analysis.test_sizes import SETUP, findings

SCRIPT = "options = parser.parse_args()\n"
PACKAGING = [
    ("helpers.py", "", 0),
    ("pyproject.toml", "[tool.ruff]", 0),
    ("pyproject.toml", "[build-system]", 1),
    ("setup.py", "", 1),
    ("__init__.py", "", 1),
]
ONLY_IN_A_LIBRARY = {
    "TML305": "net.load_state_dict(torch.load(path, 'cuda'))\n",
    "TML307": """
class Block(nn.Module):
    def __init__(self):
        self.step = self.forward
    def forward(self, x):
        return x
""",
    "TML308": """
import copy
for epoch in range(epochs):
    if net(x).item() > record:
        best = copy.deepcopy(net.state_dict())
""",
}


@pytest.mark.parametrize("code", ONLY_IN_A_LIBRARY)
@pytest.mark.parametrize(("name", "text", "count"), PACKAGING)
def test_what_is_slight_in_a_script_gets_a_note_in_a_library(workspace, code, name, text, count):
    workspace.write(name, text)
    workspace.write("train.py", SETUP + SCRIPT + ONLY_IN_A_LIBRARY[code])
    assert [each["level"] for each in findings(workspace, code)] == ["note"] * count


def test_a_script_that_builds_a_model_for_each_fold_gets_the_note_on_its_cycle(workspace):
    folds = "def run_fold():\n    Block()(x)\nfor fold in range(10):\n    run_fold()\n"
    workspace.write("train.py", SETUP + SCRIPT + ONLY_IN_A_LIBRARY["TML307"] + folds)
    assert len(findings(workspace, "TML307")) == 1


def test_a_note_on_one_load_does_not_hide_the_warning_on_another(workspace):
    load = "    state = torch.load(path, {!r})\n    net.load_state_dict(state['model'])\n"
    loop = "for x in loader:\n    net(x).sum().backward()\n"
    workspace.write("train.py", f"{SETUP}if warm:\n{load.format('cpu')}if resume:\n{load.format('cuda')}{loop}")
    assert [each["level"] for each in findings(workspace, "TML305")] == ["note", "warning"]


def test_the_cache_sees_a_project_become_a_library(workspace):
    workspace.write("pyproject.toml", "")
    workspace.write("train.py", SETUP + SCRIPT + ONLY_IN_A_LIBRARY["TML305"])
    assert findings(workspace, "TML305") == []
    workspace.write("pyproject.toml", "[build-system]")
    assert len(findings(workspace, "TML305")) == 1


@pytest.mark.parametrize(
    ("location", "is_script", "count"),
    [("", False, 1), ("", True, 0), (", 'cuda'", False, 0), (", 'cuda:0'", False, 1)],
)
def test_ranks_that_load_onto_the_device_that_saved_share_it(workspace, location, is_script, count):
    workspace.write("launch.py", f"import torch\n{SCRIPT}torch.distributed.init_process_group()")
    restoring = f"def restore():\n    net.load_state_dict(torch.load(path{location}))\n"
    workspace.write("train.py", SETUP + SCRIPT * is_script + restoring)
    assert len(findings(workspace, "TML305")) == count


@pytest.mark.parametrize(("requirement", "levels"), [("torch==1.4", []), ("torch>=1.4", ["note"])])
def test_a_torch_without_set_to_none_is_not_told_to_pass_it(workspace, requirement, levels):
    workspace.write("requirements.txt", requirement)
    workspace.write("train.py", f"{SETUP}for x in loader:\n    optimizer.zero_grad()\n    net(x).sum().backward()\n")
    assert [each["level"] for each in findings(workspace, "TML401")] == levels


@pytest.mark.parametrize(("context", "count"), [("torch.no_grad()", 0), ("timer()", 1)])
def test_a_function_that_its_own_file_calls_without_grad_is_judged_for_other_callers(workspace, context, count):
    evaluation = """
def evaluate(model):
    model.eval()
    for x in loader:
        print(model(x).argmax(1))
def report():
    with torch.no_grad():
        evaluate(net)
"""
    workspace.write("engine.py", SETUP + evaluation)
    workspace.write("test.py", f"import torch, engine\nwith {context}:\n    engine.evaluate(torch.nn.Linear(2, 2))\n")
    assert [each["path"] for each in findings(workspace, "TML104")] == ["engine.py"] * count


def test_a_helper_of_a_loop_that_backpropagates_elsewhere_is_not_told_to_turn_grad_off(workspace):
    text = f"""{SETUP}
def score(x):
    return net(x)
def descend(loss):
    loss.backward()
def validate():
    net.eval()
    for x in loader:
        print(score(x).argmax(1))
def train():
    for x in loader:
        descend(score(x).sum())
"""
    workspace.write("train.py", text)
    [found] = findings(workspace, "TML104")
    assert "print(score" in text.splitlines()[found["line"] - 1]


@pytest.mark.parametrize(("elsewhere", "level"), [("print(net)", "note"), ("nn.DataParallel(net)", "warning")])
def test_on_an_old_torch_a_warning_needs_a_sign_of_size_in_some_file(workspace, elsewhere, level):
    workspace.write("requirements.txt", "torch==1.9")
    workspace.write("setup_devices.py", f"from torch import nn\ndef spread(net):\n    return {elsewhere}\n")
    loop = "for x in loader:\n    optimizer.zero_grad()\n    net(x).sum().backward()\n    optimizer.step()\n"
    workspace.write("train.py", SETUP + SCRIPT + loop)
    assert [each["level"] for each in findings(workspace, "TML401")] == [level]


@pytest.mark.parametrize(("method", "count"), [("__init__", 0), ("begin_step", 1)])
def test_a_constructor_has_no_gradients_to_free(workspace, method, count):
    workspace.write("requirements.txt", "torch==1.9")
    workspace.write("train.py", f"{SETUP}class Trainer:\n    def {method}(self):\n        self.optimizer.zero_grad()\n")
    assert len(findings(workspace, "TML401")) == count


@pytest.mark.parametrize(("package", "level"), [("gymnasium", "note"), ("numpy", "warning")])
def test_an_agent_for_a_game_has_a_small_checkpoint(workspace, package, level):
    workspace.write("world.py", f"import {package}\n")
    workspace.write("backbones.py", "import timm\ntimm.create_model(name)\n")
    load = "import world\nsaved = torch.load(path)\nnet.load_state_dict(saved)\n"
    workspace.write("train.py", f"{SETUP}{SCRIPT}{load}for x in loader:\n    net(x).sum().backward()\n")
    assert [each["level"] for each in findings(workspace, "TML305")] == [level]


@pytest.mark.parametrize(
    ("layer", "level"),
    [("Conv2d(3, 1024, 1)", "note"), ("Embedding(words, 8)", "note"), ("Embedding(words, 1024)", "warning")],
)
def test_scores_are_a_vocabularys_only_in_an_application_with_a_large_language_model(workspace, layer, level):
    loop = "for x, y in loader:\n    scores = net(x)\n    loss = nn.functional.cross_entropy(scores.flatten(0, 1), y)\n"
    workspace.write("train.py", f"{SETUP}{SCRIPT}first = nn.{layer}\n{loop}    loss.backward()\n")
    assert [each["level"] for each in findings(workspace, "TML308")] == [level]


def test_a_helper_in_another_file_that_retains_the_graph_is_judged_by_its_caller(workspace):
    workspace.write(
        "tools.py", "def update(loss, optimizer):\n    loss.backward(retain_graph=True)\n    optimizer.step()\n"
    )
    workspace.write("train.py", f"{SETUP}import tools\nfor x in loader:\n    tools.update(net(x).sum(), optimizer)\n")
    assert [(each["path"], each["level"]) for each in findings(workspace, "TML105")] == [("tools.py", "warning")]


def test_a_cache_on_a_mixin_keeps_the_models_that_it_is_mixed_into(workspace):
    mixin = "import functools\nclass Positions:\n    @functools.cache\n    def positions(self, n):\n        return n\n"
    workspace.write("mixins.py", mixin)
    assert findings(workspace, "TML307") == []
    workspace.write(
        "model.py", f"{SETUP}from mixins import Positions\nclass Encoder(Positions, nn.Module):\n    pass\n"
    )
    assert len(findings(workspace, "TML307")) == 1


@pytest.mark.parametrize(("built", "level"), [("nn.GRU(8, 8)", "note"), ("AutoModel.from_pretrained(name)", "warning")])
def test_a_project_with_no_sign_of_a_large_model_has_a_small_checkpoint(workspace, built, level):
    workspace.write("layers.py", f"from torch import nn\ndef build():\n    return {built}\n")
    load = "import layers\nsaved = torch.load(path)\nnet.load_state_dict(saved)\n"
    workspace.write("train.py", f"{SETUP}{SCRIPT}{load}for x in loader:\n    net(x).sum().backward()\n")
    assert [each["level"] for each in findings(workspace, "TML305")] == [level]
