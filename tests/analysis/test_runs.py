"""Options reach the analysis, and it ends on code that is long, deep or circular."""

from textwrap import indent

import pytest

from torchmemlint.engine.analysis import Analyzer
from torchmemlint.flow.state import values
from torchmemlint.model.options import AnalysisOptions, Declarations

SETUP = "import torch\nnet = torch.nn.Linear(2, 2)\nkept = []\n"
LEAK = "kept.append(net(torch.ones(2)))\n"


def check(folder, text, notes=False, **options):
    (folder / "pyproject.toml").touch()
    path = folder / "train.py"
    path.write_text(text, encoding="utf-8")
    findings = Analyzer(AnalysisOptions(**options)).check(path, text).findings
    return [(finding.code, finding.level) for finding in findings if notes or finding.level != "note"]


@pytest.mark.parametrize(
    ("version", "expected"), [(None, []), ((2, 0), []), ((1, 13), [("TML401", "warning")])], ids=str
)
def test_a_bare_zero_grad_depends_on_the_oldest_torch(tmp_path, version, expected):
    assert check(tmp_path, "def clear(optimizer):\n    optimizer.zero_grad()\n", torch_version=version) == expected


STEP = """\
import torch
class Job(Base):
    def __init__(self):
        self.net, self.kept = torch.nn.Linear(2, 2), []
    def on_batch(self, batch):
        cost = self.net(batch).mean()
        self.kept.append(cost)
        return cost
"""
LOOP = SETUP + "import house\nfor step in range(99):\n"


@pytest.mark.parametrize(
    ("text", "declared", "without", "with_it"),
    [
        (STEP, {"train_steps": ("on_batch",)}, [], [("TML101", "warning")]),
        (
            LOOP + "    cost = net(torch.ones(2)).sum()\n    kept.append(cost)\n    house.descend(cost)\n",
            {"backward_calls": ("house.descend",)},
            [("TML101", "error")],
            [("TML101", "warning")],
        ),
        (
            LOOP + "    with house.quiet():\n        " + LEAK,
            {"no_grad_contexts": ("quiet",)},
            [("TML101", "error")],
            [],
        ),
        (
            "import torch\ndef score(net: torch.nn.Module, batches):\n    net.eval()\n"
            "    for batch in batches:\n        print(net(batch))\n",
            {"eval_steps": ("score",)},
            [("TML104", "warning")],
            [],
        ),
        (
            SETUP + "def log(value):\n    kept.append(value)\nfor step in range(99):\n    log(net(torch.ones(2)))\n",
            {"detaching_calls": ("log",)},
            [("TML101", "error")],
            [],
        ),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_declared_framework_changes_the_verdict(tmp_path, text, declared, without, with_it):
    assert check(tmp_path, text) == without
    assert check(tmp_path, text, declarations=Declarations(**declared)) == with_it


def test_a_leak_at_the_end_of_a_very_long_loop_is_found(tmp_path):
    body = "value = net(torch.ones(2))\n" + "value = value * 2 + 1\n" * 3000 + "kept.append(value)\n"
    assert check(tmp_path, SETUP + "for step in range(99):\n" + indent(body, "    ")) == [("TML101", "error")]


def test_a_container_that_is_stored_into_itself_ends(tmp_path):
    body = "report = [net(torch.ones(2))]\n" + "report.append(report)\n" * 40
    text = SETUP + "for step in range(99):\n" + indent(body + "kept.append(report)\n", "    ")
    assert check(tmp_path, text) == [("TML101", "error")]


LINKED = """\
class Node:
    def __init__(self, value):
        self.value, self.inputs, self.outputs = value, [], []
    def link(self, other):
        self.inputs.append(other)
        other.outputs.append(self)
for x in data:
    node = Node(net(x))
    kept.append(node)
    for other in kept:
"""


def test_objects_that_link_to_each_other_do_not_multiply(tmp_path, monkeypatch):
    parts_of, walked = values.parts_of, []
    monkeypatch.setattr(values, "parts_of", lambda value: walked.append(value) or parts_of(value))

    def work(links):
        walked.clear()
        text = SETUP + LINKED + "        node.link(other), other.link(node)\n" * links
        assert ("TML101", "warning") in check(tmp_path, text)
        return len(walked)

    assert work(8) < 4 * work(4)


def test_deeply_nested_loops_end(tmp_path):
    loops = "".join(" " * depth + f"for i{depth} in range(99):\n" for depth in range(18))
    assert check(tmp_path, SETUP + loops + " " * 18 + LEAK) == [("TML101", "error")]


def test_recursion_and_import_cycles_end(tmp_path):
    (tmp_path / "ping.py").write_text("from pong import *\nfrom pong import back\ndef forth(x):\n    return back(x)\n")
    (tmp_path / "pong.py").write_text("from ping import *\nclass A(A): pass\ndef back(x):\n    return forth(x)\n")
    text = SETUP + "from ping import forth, missing, A\nfor step in range(99):\n    forth(A()), missing()\n    " + LEAK
    assert check(tmp_path, text) == [("TML101", "error")]


def test_a_repository_that_imports_itself_is_followed_under_another_name(tmp_path):
    (tmp_path / "__init__.py").touch()
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools" / "log.py").write_text("def remember(where, what):\n    where.append(what)\n")
    text = SETUP + "from speech.tools.log import remember\nfor step in range(99):\n    remember(kept, net(step))\n"
    assert check(tmp_path, text) == [("TML101", "error")]


def training(optimizer, before="", inside=""):
    return (
        f"{SETUP}optimizer = torch.optim.{optimizer}(net.parameters())\n{before}\nfor step in range(99):\n"
        f"    {inside}\n    net(torch.ones(2)).sum().backward()\n    optimizer.step()\n"
    )


@pytest.mark.parametrize(
    ("text", "is_reported"),
    [
        (training("Adam", inside="optimizer.zero_grad()"), True),
        (training("SparseAdam", inside="optimizer.zero_grad()"), False),
        (training("Adam", before="net.zero_grad()"), False),
        (training("Adam") + "net.zero_grad()\n", True),
    ],
    ids=["dense", "sparse", "just built", "after training"],
)
def test_zeroing_is_reported_only_where_there_are_gradients_to_keep(tmp_path, text, is_reported):
    assert (("TML401", "warning") in check(tmp_path, text, torch_version=(1, 13))) is is_reported


EVALUATION = f"""{SETUP}other = torch.nn.Linear(2, 2)
def run_epoch(loader, mode):
    for x in loader:
        loss = net(x).sum()
        if mode == "train":
            loss.backward()
net.eval()
other.eval()
run_epoch(torch.utils.data.DataLoader(kept), "test")
"""


def test_lines_that_train_in_another_mode_get_no_edit_and_the_flow_names_the_right_model(tmp_path):
    (tmp_path / "pyproject.toml").touch()
    (finding,) = Analyzer(AnalysisOptions()).check(tmp_path / "train.py", EVALUATION).findings
    assert (finding.code, finding.fix) == ("TML104", None)
    assert EVALUATION.splitlines()[finding.flow[0].line - 1] == "net.eval()"


@pytest.mark.parametrize(
    ("body", "should_move"),
    [
        ("net.zero_grad(False); loss = net(x).sum()", False),
        ("net.zero_grad(False); loss = unseen(x) * 2", False),
        ("loss = net(x).sum(); net.zero_grad(False)", True),
        ("loss = 0; loss += unseen(x); net.zero_grad(False); loss = loss / 2", True),
    ],
)
def test_zeroing_after_the_forward_pass_is_told_to_move(tmp_path, body, should_move):
    text = f"{SETUP}for x in range(99):\n    {body}\n    loss.backward()\n"
    (finding,) = Analyzer(AnalysisOptions()).check(tmp_path / "train.py", text).findings
    assert (finding.code, "move it" in finding.advice) == ("TML401", should_move)


@pytest.mark.parametrize("word", ["assert", "not", "return", "yield"])
def test_spacing_that_only_libcst_refuses_hides_no_leak(tmp_path, word):
    loop = "for x in a:\n        loss = net(x).sum(); loss.backward(); kept.append(loss)"
    text = f"{SETUP}def train(a):\n    {loop}\n    {word}(1 if a else 2)\n"
    assert [code for code, _ in check(tmp_path, text)] == ["TML101"]


def test_a_script_that_clears_gradients_may_backpropagate_in_a_library(tmp_path):
    loop = "for x in torch.utils.data.DataLoader(kept):\n    loss = net(x).sum()\n    house.take(loss)\n"
    assert check(tmp_path, f"{SETUP}import house\n{loop}") == [("TML104", "warning")]
    assert check(tmp_path, f"{SETUP}import house\n{loop}    house.optimizer.zero_grad()\n") == []


def test_a_parameter_that_names_a_model_holds_no_old_weights(tmp_path):
    load = "model = transformers.AutoModel.from_pretrained('a')"
    text = f"import torch, transformers\ndef load(model):\n    {load}\n    model.eval()\n    return model\n"
    assert check(tmp_path, text) == []


def test_an_array_of_predictions_says_nothing_of_the_graph_of_the_scores(tmp_path):
    loop = "for x in torch.utils.data.DataLoader(kept):\n    print(net(x).%s.cpu().numpy())\n"
    for step in ("argmax(1)", "max(1)[1]", "detach()", "data", "gt(0)", "long()"):
        assert check(tmp_path, f"{SETUP}net.eval()\n{loop % step}") == [("TML104", "warning")], step


def test_a_method_that_only_removes_a_hook_is_followed_every_time(tmp_path):
    tap = (
        "class Tap:\n    def __init__(self):\n        self.handle = net.register_forward_hook(print)\n"
        "    def close(self, quietly):\n        self.handle.remove()\n"
        "def step(x):\n    tap = Tap()\n    net(x).sum().backward()\n    tap.close(True)\n"
    )
    text = SETUP + tap + "for x in range(99):\n    step(x)\n" * 2
    assert check(tmp_path, text) == []
    assert set(check(tmp_path, text.replace("tap.close(True)", "pass"))) == {("TML202", "warning")}


CACHING = """\
import torch
from torch import nn
class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.cache = nn.Linear(2, 2), torch.zeros(64, 2)
    def forward(self, x, position):
        self.cache[position] = self.project(x)
        return x @ self.cache.T
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = Attention()
    def forward(self, x, position):
        return x + self.attention(x, position)
"""
DECODER = """\
class Decoder%s(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(9))
    %s
    def forward(self, x, position):
        for block in self.blocks:
            x = block(x, position)
        return x
"""


@pytest.mark.parametrize(
    ("decorators", "is_reported"),
    [([], True), ([""], True), (["@torch.inference_mode()"], False), (["@torch.no_grad()", ""], True)],
)
def test_a_cache_has_no_graph_if_every_model_with_that_layer_turns_grad_off(tmp_path, decorators, is_reported):
    text = CACHING + "".join(DECODER % each for each in enumerate(decorators))
    assert check(tmp_path, text) == [("TML101", "warning")] * is_reported


def test_an_entry_for_each_name_is_not_taken_for_one_for_each_batch(tmp_path):
    assert check(tmp_path, SETUP + "import house\nkept = {name: net(x) for name, x in house.parts()}\n") == []
    assert check(tmp_path, SETUP + "import house\nkept = [net(x) for name, x in house.parts()]\n") != []


@pytest.mark.parametrize(
    ("version", "expected"), [((1, 13), [("TML104", "warning")]), ((0, 3), []), (None, [])], ids=str
)
def test_volatile_turns_grad_off_unless_the_project_asks_for_a_torch_without_it(tmp_path, version, expected):
    loop = "for x in torch.utils.data.DataLoader(kept):\n    net(torch.autograd.Variable(x, volatile=True))\n"
    assert check(tmp_path, f"{SETUP}net.eval()\n{loop}", torch_version=version) == expected


def test_a_list_that_lasts_for_one_batch_does_not_hide_the_missing_no_grad(tmp_path):
    text = f"""{SETUP}
def best(rows):
    chosen = []
    for row in rows:
        chosen.append(row * 2)
    return torch.stack(chosen).detach()
net.eval()
for x in torch.utils.data.DataLoader(kept):
    print(best(net(x)))
"""
    assert check(tmp_path, text) == [("TML104", "warning")]


TIRING = "def prepare(model):\n" + "    size = len(str(1 + 2 + 3))\n" * 1200


@pytest.mark.parametrize(("mode", "expected"), [("enable_grad", [("TML104", "warning")]), ("no_grad", [])])
def test_a_caller_whose_work_gives_out_still_shows_the_grad_mode(tmp_path, mode, expected):
    (tmp_path / "launch.py").write_text(
        f"import torch, train\n{TIRING}def set_up(model):\n    prepare(model)\n"
        f"def main():\n    model = torch.nn.Linear(2, 2)\n    set_up(model)\n"
        f"    with torch.{mode}():\n        train.score(model, [])\n"
    )
    text = """import torch
def one(model, x):
    return model(x).sum().item()
def score(model: torch.nn.Module, batches: torch.utils.data.DataLoader):
    model.eval()
    for x in batches:
        print(one(model, x))
"""
    assert check(tmp_path, text) == expected


def test_a_hook_is_not_called_unremoved_when_the_work_gave_out(tmp_path):
    text = f"""{SETUP}{TIRING}
class Tap:
    def __init__(self, layer):
        self.handle = layer.register_forward_hook(print)
        prepare(layer)
    def finish(self):
        self.close()
    def close(self):
        self.handle.remove()
for x in range(99):
    tap = Tap(net)
    net(x).sum().backward()
    tap.finish()
"""
    assert check(tmp_path, text) == []


@pytest.mark.parametrize("body", ["out = net(x); set_up(net)", "set_up(net); out = net(x)"])
def test_a_loop_that_is_only_guessed_to_run_a_model_is_followed_in_full_once_it_does(tmp_path, body):
    longer_than_a_first_look = "    size = len(str(1 + 2 + 3))\n" * 200
    text = f"""import torch
def prepare(model):
{longer_than_a_first_look}
def set_up(model):
    prepare(model)
def add(where, what):
    where.append(what)
def remember(where, what):
    add(where, what)
def build():
    return torch.nn.Linear(2, 2)
def collect(loader: torch.utils.data.DataLoader):
    net, kept = build(), []
    for x in loader:
        {body}
        remember(kept, out)
"""
    assert check(tmp_path, text) == [("TML101", "error")]


def test_an_annotation_is_evidence_enough_for_the_full_effort(tmp_path):
    longer_than_a_first_look = "    size = len(str(1 + 2 + 3))\n" * 200
    text = f"""import torch
def prepare(model):
{longer_than_a_first_look}
def set_up(model):
    prepare(model)
def inner(layer, x):
    return layer(x)
def outer(layer, x):
    return inner(layer, x)
def collect(loader: torch.utils.data.DataLoader, net: torch.nn.Module):
    kept = []
    for x in loader:
        set_up(net)
        kept.append(outer(net, x))
"""
    assert check(tmp_path, text) == [("TML101", "error")]


def test_unsaved_text_is_not_what_an_importer_sees(tmp_path):
    (tmp_path / "pyproject.toml").touch()
    (tmp_path / "log.py").write_text("def remember(where, what):\n    where.append(what)\n")
    analyzer = Analyzer(AnalysisOptions())
    analyzer.check(tmp_path / "log.py", "def remember(where, what):\n    where.append(what.item())\n")
    text = SETUP + "from log import remember\nfor step in range(99):\n    remember(kept, net(step))\n"
    assert [finding.code for finding in analyzer.check(tmp_path / "train.py", text).findings] == ["TML101"]


def test_a_store_in_another_file_is_fixed_at_the_call(workspace):
    workspace.write("meters.py", "kept = []\ndef add(value):\n    kept.append(value)\n")
    loop = "for x in range(99):\n    loss = net(x).sum()\n    loss.backward()\n    add(loss)\n"
    path = workspace.write("train.py", f"from meters import add\n{SETUP}{loop}")
    workspace.run("check", "--fix", "--unsafe-fixes")
    assert path.read_text().endswith("add(loss.detach())\n")


@pytest.mark.parametrize(("kept", "expected"), [("output.numel()", False), ("output.detach()", True)])
def test_a_hook_that_each_call_adds_is_noted_only_if_it_keeps_tensors(tmp_path, kept, expected):
    text = (
        f"{SETUP}def profile(model: torch.nn.Module, x):\n    def count(layer, inputs, output):\n"
        f"        kept.append({kept})\n    model.register_forward_hook(count)\n    model(x)\n"
    )
    assert (("TML202", "note") in check(tmp_path, text, notes=True)) is expected


@pytest.mark.parametrize(("call", "expected"), [("score()", False), ("out = net(torch.ones(2))", True)])
def test_a_data_swap_meets_no_graph_of_a_function_that_has_returned(tmp_path, call, expected):
    score = "def score():\n    return net(torch.ones(2)).sum().item()\n"
    text = f"{SETUP}{score}{call}\nnet.weight.data = net.weight.data.clone()\n"
    assert (("TML301", "note") in check(tmp_path, text, notes=True)) is expected


@pytest.mark.parametrize(("decorator", "notes"), [("@torch.no_grad()\n", []), ("", [("ranker.py", 9, "TML104")])])
def test_a_models_predict_is_left_to_the_evaluator_that_turns_grad_off(workspace, decorator, notes):
    base = "import torch\nclass Base(torch.nn.Module):\n    def predict(self, x):\n        raise NotImplementedError\n"
    workspace.write("base.py", base)
    workspace.write("other.py", base.replace("Base", "Other"))
    workspace.write(
        "ranker.py",
        """import torch
from base import Base
class Ranker(Base):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(2, 2)
    def predict(self, x):
        x = x.float()
        return self.net(x)
""",
    )
    workspace.write("evaluator.py", f"import torch\n{decorator}def score(model, x):\n    return model.predict(x)\n")
    assert workspace.found("ranker.py") == notes


def test_a_backward_that_libcst_refuses_costs_no_finding_in_the_forward(workspace):
    workspace.write(
        "op.py",
        """import torch
class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x: torch.Tensor):
        ctx.x = x
        return x * 2
    @staticmethod
    def backward(ctx, upstream):
        (factor): int = 2
        return upstream * factor
""",
    )
    assert workspace.found() == [("op.py", 5, "TML106")]
