import json
import subprocess
import sys
from collections import deque
from pathlib import Path

import pytest
import torch
from torch import nn

import torchmemlint

ACTIVATIONS = (128 * 64 + 128 * 256) * 4


class Trainer:
    def __init__(self):
        self.model = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 1))
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.history = []

    def score(self):
        return self.model(torch.randn(128, 64)).mean()

    def step(self):
        loss = self.score()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss

    def leaky_step(self):
        self.step()
        self.history.append(self.score())


def test_a_block_gives_the_findings_of_the_command(workspace):
    source = Path(__file__).parents[2] / "fixtures" / "runnable" / "leak_trainer_validation.py"
    path = workspace.write("job.py", source.read_text().replace("STEPS = 20", "STEPS = 7"))
    with torchmemlint.trace() as result:
        exec(compile(path.read_text(), path, "exec"), {"__name__": "__main__"})
    command = json.loads(workspace.run("trace", "--format", "json", "job.py").out)

    def essence(report):
        return [
            (f["code"], f["path"], f["line"], f["level"], f["evidence"]["holder"], f["evidence"]["bytes_per_step"])
            for f in report["findings"]
        ]

    assert essence(json.loads(result.render("json"))) == essence(command)
    assert [finding.code for finding in result.leaks] == ["TML101"]
    result.save("capture.json")
    assert essence(json.loads(workspace.run("report", "--format", "json", "capture.json").out)) == essence(command)


def test_a_block_reports_only_what_it_ran_and_leaves_nothing_behind():
    trainer, previous = Trainer(), sys.gettrace()
    with torchmemlint.trace() as result:
        for _ in range(6):
            trainer.step()
        with pytest.raises(RuntimeError, match="until its `with` block ends"):
            _ = result.findings
    assert (result.findings, result.errors, result.measurements["steps"]) == ([], [], 6)
    assert "No leak in the 6 steps" in repr(result)
    assert sys.gettrace() is previous
    assert torch._C._len_torch_dispatch_stack() == 0


def test_an_exception_leaves_the_block_and_the_results_stay():
    trainer = Trainer()
    with pytest.raises(RuntimeError, match="allocate"), torchmemlint.trace() as result:
        for step in range(20):
            trainer.leaky_step()
            torch.empty(2**58 * (step == 6))
    growth, failure = sorted(result.leaks, key=lambda finding: finding.code)
    assert (growth.evidence.holder, failure.code) == ("trainer.history", "TML904")
    assert result.errors


def test_a_block_with_no_step_says_so():
    with torchmemlint.trace() as result:
        torch.ones(3).sum()
    assert "never took a step" in result.errors[0]


def test_traces_do_not_nest():
    with torchmemlint.trace(), pytest.raises(RuntimeError, match="nested"):
        torchmemlint.assert_no_leak(Trainer().step)
    torchmemlint.assert_no_leak(Trainer().step)


def test_the_assertion_names_the_holder(assert_no_leak):
    trainer = Trainer()
    with pytest.raises(torchmemlint.MemoryLeakError, match=r"`trainer\.history` keeps 160 KiB more") as failure:
        assert_no_leak(trainer.leaky_step)
    assert failure.value.holders == ("trainer.history",)
    assert failure.value.trace.leaks[0].evidence.bytes_per_step == pytest.approx(ACTIVATIONS, rel=0.01)
    assert len(trainer.history) == 7
    assert_no_leak(trainer.leaky_step, tolerance=2 * ACTIVATIONS)


def test_the_assertion_finds_a_holder_that_only_the_step_refers_to(assert_no_leak):
    with pytest.raises(torchmemlint.MemoryLeakError, match=r"history` keeps"):
        assert_no_leak(Trainer().leaky_step)


def test_graph_nodes_and_plain_tensors_count_as_growth(assert_no_leak):
    trainer, kept = Trainer(), []
    with pytest.raises(torchmemlint.MemoryLeakError, match="graph nodes"):
        assert_no_leak(lambda: kept.append(trainer.step()))
    with pytest.raises(torchmemlint.MemoryLeakError, match=r"`kept` keeps 4\.0 KiB more"):
        assert_no_leak(lambda: kept.append(torch.zeros(1024)))


def test_what_does_not_pile_up_passes(assert_no_leak):
    trainer, numbers, window = Trainer(), [], deque(maxlen=2)

    def gathers_and_lets_go():
        scores = [trainer.score() for _ in range(5)]
        return len(scores)

    assert_no_leak(trainer.step)
    assert_no_leak(lambda: numbers.append(trainer.step().item()))
    assert_no_leak(lambda: window.append(trainer.score()))
    assert_no_leak(gathers_and_lets_go)


def test_a_step_that_is_a_whole_epoch_is_judged_from_call_to_call(assert_no_leak):
    trainer = Trainer()

    def epoch():
        for _ in range(4):
            trainer.leaky_step()

    with pytest.raises(torchmemlint.MemoryLeakError, match="keeps 640 KiB more"):
        assert_no_leak(epoch)


def test_no_configuration_switches_the_assertion_off(workspace, assert_no_leak):
    workspace.configure('select = ["TML4"]')
    variables = {"torch": torch}
    path = workspace.write("job.py", "kept = []\ndef step():\n    kept.append(torch.zeros(9999))  # noqa\n")
    exec(compile(path.read_text(), path, "exec"), variables)
    with pytest.raises(torchmemlint.MemoryLeakError, match=r"job\.py:3"):
        assert_no_leak(variables["step"])


@pytest.mark.skipif(hasattr(sys, "monitoring"), reason="nothing can displace the tracer there")
def test_the_assertion_does_not_pass_when_it_could_not_measure(assert_no_leak):
    trainer, previous = Trainer(), sys.gettrace()
    try:
        with pytest.raises(RuntimeError, match="could not be measured"):
            assert_no_leak(lambda: (sys.settrace(None), trainer.step()))
    finally:
        sys.settrace(previous)


@pytest.mark.parametrize(
    ("step", "options", "message"),
    [(None, {}, "without calling it"), (int, {"steps": 1}, "at least 3"), (int, {"warmup": "2"}, "an integer")],
)
def test_bad_arguments(step, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        torchmemlint.assert_no_leak(step, **options)


def test_the_plugin_is_light_until_a_test_uses_it(workspace, monkeypatch):
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    workspace.write(
        "test_it.py",
        "import sys\n"
        "def test_light(request):\n"
        "    assert request.config.pluginmanager.has_plugin('torchmemlint')\n"
        "    assert not {'torch', 'libcst', 'torchmemlint.api'} & set(sys.modules)\n"
        "def test_leak(assert_no_leak):\n"
        "    import torch\n"
        "    frames = []\n"
        "    assert_no_leak(lambda: frames.append(torch.zeros(512, 512)))\n",
    )
    out = subprocess.run([sys.executable, "-m", "pytest", "-q"], capture_output=True, text=True).stdout
    assert "1 failed, 1 passed" in out
    assert "test_it.py:8: `frames` keeps 1.0 MiB more on cpu each step" in out
    assert "api.py" not in out


def test_a_notebook_gets_static_findings_across_its_cells(workspace):
    nbformat, nbclient = pytest.importorskip("nbformat"), pytest.importorskip("nbclient")
    cells = [
        "%env UNUSED=1\nimport torch, torchmemlint\nmodel = torch.nn.Linear(64, 256)\nhistory = []",
        "def score():\n    return model(torch.randn(128, 64)).tanh().mean()",
        "with torchmemlint.trace() as result:\n    for _ in range(6):\n        history.append(score())\nresult",
        "print(result.render('json'))",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    nbclient.NotebookClient(notebook, timeout=180, extra_arguments=["--HistoryManager.enabled=False"]).execute()
    shown = notebook.cells[2].outputs[-1]["data"]
    assert "history.append(score().detach())" in shown["text/plain"]
    assert shown["text/html"].startswith("<iframe sandbox")
    report = json.loads("".join(output["text"] for output in notebook.cells[3].outputs))
    (leak,) = [finding for finding in report["findings"] if finding["level"] == "error"]
    assert (leak["code"], leak["path"], leak["line"], leak["evidence"]["holder"]) == ("TML101", "In[3]", 3, "history")
    assert ("In[2]", 2) in [(step["path"], step["line"]) for step in leak["flow"]]


def test_a_budget_is_asserted_on_the_peak(assert_fits):
    def step():
        torch.ones(2**20, requires_grad=True).tanh().sum().backward()

    with pytest.raises(torchmemlint.MemoryBudgetError, match="is over the budget") as raised:
        assert_fits(step, "1MiB")
    needed = raised.value.needed
    assert needed >= 3 * 4 * 2**20
    assert "TML907" in [finding.code for finding in raised.value.trace.findings]
    assert assert_fits(step, needed * 2).findings == []
    with pytest.raises(torchmemlint.MemoryBudgetError):
        torchmemlint.assert_no_leak(step, budget=2**20)
    with pytest.raises(ValueError, match="is not a size"):
        assert_fits(step, "a lot")
