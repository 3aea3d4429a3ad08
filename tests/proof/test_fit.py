"""How much a job needs, its largest batch, and the edits that make it fit. torch's profiler is the second opinion."""

import contextlib
import gc
import io
import itertools
import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.proof.forked import fixed, lab_for
from tests.trace.running import FIXTURES, command
from torchmemlint.evidence.report import build_report
from torchmemlint.model.fit import parse_size
from torchmemlint.proof.fit.fitting import Fitting
from torchmemlint.proof.result import Result, conclusion
from torchmemlint.proof.search import Search
from torchmemlint.reports.formats import render

MIB = 1 << 20
TRAINING = """
optimizer = torch.optim.Adam(model.parameters())
batch_size = 256
for _ in range(3):
    optimizer.zero_grad()
    loss = model(torch.randn(batch_size, 64)).square().mean()
    loss.backward()
    optimizer.step()
print(loss.item(), {key: value.sum().item() for key, value in model.state_dict().items()})
"""
BLOCKS = """
torch.manual_seed(0)
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.inner = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Dropout(), nn.Tanh(), nn.Softplus(), nn.GELU())
    def forward(self, x):
        return x + self.inner(x)
model = nn.Sequential(*[Block() for _ in range(8)])
"""


def profiled(path, *arguments):
    """The script's peak and what it prints, in this process and without the tracer."""
    printed, activities = io.StringIO(), [torch.profiler.ProfilerActivity.CPU]
    gc.collect()  # The profiler would count what an earlier script left as freed by this one.
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(printed):
        patch.setattr(sys, "argv", [str(path), *arguments])
        patch.syspath_prepend(path.parent)
        with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
            runpy.run_path(str(path), run_name="__main__")
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(itertools.accumulate(changes)), printed.getvalue()


def weighed(path, *arguments, **settings):
    lab = lab_for(path, *arguments, **settings)
    fitting = Fitting(lab, lab.first)
    fitting.run(tries_edits=False)
    return fitting.fit


def made_to_fit(path, share):
    """The report of a fix under a budget of this share of the peak, once the fix is seen to hold."""
    peak, printed = profiled(path)
    report = fixed(path, budget=int(peak * share))
    fit, (lower, printed_after) = report.trace["fit"], profiled(path)
    assert fit["needed"] == pytest.approx(peak, rel=0.03)
    assert lower <= fit["budget"]
    assert printed_after == printed
    assert fit["remedies"][0]["peak"] == pytest.approx(lower, rel=0.05)
    assert (fit["remedies"][0]["proved"], fit["remedies"][0]["same_results"]) == (True, True)
    assert "TML907" not in [finding.code for finding in report.findings]
    return report


@pytest.fixture
def job(workspace):
    def copied(name):
        shutil.copytree(FIXTURES / "fit", workspace.root, dirs_exist_ok=True)
        return Path(workspace.root, name)

    return copied


@pytest.fixture
def cpu_job(job):
    if torch.cuda.is_available():
        pytest.skip("with a GPU, these jobs are large")
    return job


def test_dead_logits_are_deleted_and_checkpointing_is_not_advised(cpu_job):
    report = made_to_fit(cpu_job("logits.py"), 0.85)
    assert [line for line in report.trace["fix"]["diff"].splitlines()[2:] if line[0] in "+-"] == ["+    del logits"]
    assert "checkpoint" not in json.dumps([report.trace["fit"]["remedies"], report.trace["advice"]]).lower()
    assert "Made to fit (written): peak" in render(report, "text")


def test_batch_norm_s_statistics_move_once(cpu_job):
    fit = made_to_fit(cpu_job("batch_norm.py"), 0.7).trace["fit"]
    assert "the 10 `Residual` blocks" in fit["remedies"][0]["description"]
    assert "buffers, `state_dict` keys" in fit["remedies"][0]["proof"]
    assert {remedy["kind"] for remedy in fit["remedies"] if not remedy["same_results"]} == {
        "smaller-batch",
        "mixed-precision",
    }


def test_the_user_s_own_call_is_checkpointed_with_its_dropout(script):
    path = script(BLOCKS + TRAINING)
    made_to_fit(path, 0.7)
    assert "return x + checkpoint(self.inner, x, use_reentrant=False)" in path.read_text()


@pytest.mark.parametrize("norm", ["nn.Tanh()", "nn.BatchNorm1d(64)"])
def test_a_flat_stack_is_checkpointed_in_segments(script, norm):
    layers = f"(nn.GELU(), {norm}, nn.Softplus(), nn.ReLU(inplace=True))"
    path = script(
        f"torch.manual_seed(0)\nmodel = nn.Sequential(nn.Linear(64, 64), *[x for _ in range(8) for x in {layers}])"
        + TRAINING
    )
    assert "segments" in made_to_fit(path, 0.7).trace["fit"]["remedies"][0]["description"]


def test_an_encoder_and_a_decoder_are_checkpointed_together(script):
    path = script("""
        torch.manual_seed(0)
        net, checkpoint = nn.Transformer(16, 2, 2, 2, 128, batch_first=True), "a name that is taken"
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        for _ in range(2):
            descend(net(torch.randn(16, 16, 16), torch.randn(16, 16, 16), tgt_mask=torch.zeros(16, 16)).square().mean())
        print(net.encoder.layers[0].linear1.weight.sum().item(), checkpoint)
    """)
    made_to_fit(path, 0.55)
    assert "for block in [*net.encoder.layers, *net.decoder.layers]:" in path.read_text()


def test_a_model_that_no_variable_names_is_checkpointed_where_it_is_built(script):
    """As under Lightning, whose optimizer runs the step as a closure."""
    path = script("""
        torch.manual_seed(0)
        class Task(nn.Module):
            def __init__(self):
                super().__init__()
                self.net = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 128, batch_first=True), 4)
            def training_step(self):
                self.zero_grad()
                self.net(torch.randn(16, 16, 16)).square().mean().backward()
            def fit(self):
                optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
                for _ in range(2):
                    optimizer.step(self.training_step)
                print(self.net.layers[0].linear1.weight.sum().item())
        Task().fit()
    """)
    assert made_to_fit(path, 0.6).trace["fit"]["phase"] != "optimizer"
    assert "for block in self.net.layers:" in path.read_text()


def test_a_cured_leak_is_not_said_to_have_been_under_the_budget(script):
    path = script(
        "kept = []\nfor _ in range(9):\n    descend(model(batch()).mean())\n    kept.append(model(batch()).mean())"
    )
    lab = lab_for(path, budget=100 * MIB)
    found = Result(Search(lab))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torchmemlint.proof.fit.fitting.largest_batch", lambda *_: None)  # It takes several runs.
        found.find()
    shown = render(conclusion(found, written=False)[0], "text")
    assert ("needs at least" in shown, "under the budget" in shown, "Made to fit" in shown) == (True, False, True)


def test_two_peaks_get_two_edits_and_no_third(script):
    evaluation = (
        "critic = nn.Sequential(nn.Linear(64, 64), *[nn.GELU() for _ in range(40)])\n"
        "print(critic(torch.randn(256, 64)).mean().item())\n"
    )
    diff = made_to_fit(script(BLOCKS + TRAINING + evaluation), 0.6).trace["fix"]["diff"]
    assert (diff.count("no_grad()"), diff.count("checkpoint("), diff.count(" del ")) == (1, 1, 0)


def test_a_block_that_counts_its_calls_is_not_run_twice(script):
    counting = BLOCKS.replace(
        "        return x + self.inner(x)", "        self.calls += 1\n        return x + self.inner[1:](x)"
    )
    path = script(
        counting.replace("[Block()", "[nn.Linear(64, 64), *[Block()").replace("range(8)]", "range(8)]]") + TRAINING
    )
    before = path.read_text()
    report = fixed(path, budget=int(profiled(path)[0] * 0.8))
    assert path.read_text() == before
    assert any("counter" in (remedy["proof"] or "") for remedy in report.trace["fit"]["remedies"])


def test_when_nothing_fits_it_says_by_how_much_and_writes_nothing(script):
    path = script(BLOCKS + TRAINING)
    before = path.read_text()
    report = fixed(path, budget=100_000)
    fit = report.trace["fit"]
    assert path.read_text() == before
    assert "No edits that keep the results make it fit: at best it needs" in fit["notes"][0]
    assert (fit["largest_batch"], [finding.code for finding in report.findings]) == (None, ["TML907"])
    assert not any(remedy["proved"] for remedy in fit["remedies"])


@pytest.mark.parametrize(("given", "share"), [((), 0.55), (("--batch-size", "4"), 2.5)])
def test_the_largest_batch_runs_and_a_quarter_more_does_not(cpu_job, given, share):
    path = cpu_job("vision_transformer.py")
    path.write_text(path.read_text().replace("range(6)", "range(2)").replace("(96, 32, 6)", "(64, 32, 2)"))
    budget = int(profiled(path, *given)[0] * share)
    fit = weighed(path, *given, budget=budget)
    sizes = fit.largest_batch, -(-fit.largest_batch * 5 // 4)
    fitting, too_large = (profiled(path, "--batch-size", str(size))[0] for size in sizes)
    assert fitting <= budget < too_large
    assert fit.modules[0].name == "encoder.layers"
    if share < 1:
        assert fit.accumulation_steps * fit.accumulation_batch == fit.batch_size == 16
        assert fit.accumulation_batch <= fit.largest_batch


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_a_job_that_dies_in_its_first_step_is_weighed_and_cured(script):
    """Its tensors are moved out to files, so the unedited job can stand as the reference."""
    body = BLOCKS + TRAINING.replace("256", "12_000").replace("range(3)", "range(2)")
    peak = profiled(script(body))[0]
    limit = f"""
import ctypes, psutil, resource
ctypes.CDLL(None).mallopt(-3, 1 << 16)  # Freed tensors go straight back to the system.
torch.set_num_threads(1)
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + {peak * 3 // 4}, resource.RLIM_INFINITY))
"""
    report = fixed(script(limit + body))
    assert report.trace["fix"]["before"]["out_of_memory"]
    assert report.trace["fit"]["needed"] == pytest.approx(peak, rel=0.03)
    assert report.trace["fix"]["written"]
    assert (report.findings, report.errors) == ([], [])


def test_the_command_holds_a_line_and_its_capture_keeps_the_answer(workspace):
    workspace.write("train.py", "import torch\nw = torch.ones(2**20, requires_grad=True)\nw.tanh().sum().backward()\n")
    result = command("trace", "--budget", "8MiB", "--format", "json", "--capture", "run.json", "train.py")
    report = json.loads(result.stdout)
    assert (result.returncode, [found["code"] for found in report["findings"]]) == (1, ["TML907"])
    assert report["trace"]["fit"]["needed"] == pytest.approx(12 * MIB, rel=0.01)
    shown = workspace.run("report", "run.json").out
    assert "4.0 MiB over the budget of 8.0 MiB" in shown
    assert all(word in shown for word in ("context", "workspaces", "fragmentation"))


INSISTS_ON_A_GPU = """
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
{first}
with torch.device({device}):
    model = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 64, device={device}))
model = model.{move}.to({device})
torch.save(model.state_dict(), "weights.pt")
model.load_state_dict(torch.load("weights.pt", map_location={device}, weights_only=True))
for _ in range(3):
    x = torch.randn(2048, 64).{move}.to(device=torch.device({device})) + torch.ones(64, device={device})
    with torch.autocast({device}, torch.bfloat16):
        y = checkpoint(lambda x: model(x) + torch.arange(64, device={device}), x, use_reentrant=False)
    y.mean().backward()
"""


def test_a_job_that_insists_on_a_gpu_is_weighed_without_one(workspace):
    twin = workspace.write("twin.py", INSISTS_ON_A_GPU.format(first="", device="'cpu'", move="cpu()"))
    source = INSISTS_ON_A_GPU.format(first="torch.cuda.set_device(0)", device="'cuda'", move="cuda()")
    workspace.write("train.py", source)
    report = json.loads(command("trace", "--budget", "100kB", "--format", "json", "train.py").stdout)
    fit = report["trace"]["fit"]
    assert (report["errors"], fit["at_least"]) == ([], False)
    assert fit["needed"] == pytest.approx(profiled(twin)[0], rel=0.05)
    assert any("kept on the CPU" in note for note in fit["notes"])


def test_a_job_that_fails_is_not_said_to_fit(script):
    report = lab_for(script("descend(model(batch()).mean())\n1 / 0"), budget=100 * MIB).first.report
    assert "needs at least" in render(report, "text")
    assert "under the budget" not in render(report, "text")


def test_the_worst_rank_decides(script):
    path = script("import sys\nfor _ in range(3):\n    descend(model(torch.randn(int(sys.argv[1]), 64)).mean())")
    job, other = (lab_for(path, rows, budget=MIB).first.capture for rows in ("8", "2048"))
    assert "TML907" not in [found.code for found in build_report(job).findings]
    other.processes[0].rank = 1
    job.processes += other.processes
    report = build_report(job)
    assert [(found.code, found.evidence.ranks) for found in report.findings if found.level == "error"] == [
        ("TML907", (1,))
    ]
    assert "Rank 1, the largest, needs" in render(report, "text")


@pytest.mark.parametrize(
    ("text", "count"),
    [("24GiB", 24 << 30), ("1.5 gib", 3 << 29), ("800MiB", 800 * MIB), ("2GB", 2 * 10**9), ("512", 512)],
)
def test_sizes(text, count):
    assert parse_size(text) == count


@pytest.mark.parametrize("text", ["", "GiB", "0", "-1GiB", "12 parsecs", "nan", "inf", "1iB"])
def test_a_bad_size_is_refused_before_anything_runs(text, workspace):
    result = workspace.run("trace", "--budget", text, "train.py")
    assert result.code == 2
    assert "is not a size" in result.err


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("decoder", "gradient_checkpointing_enable("),
        ("vision_transformer", "checkpoint"),
        ("batch_norm", "checkpoint"),
        ("logits", "del logits"),
        ("offload", "save_on_cpu(pin_memory=True)"),
        ("trainer_evaluation", "eval_accumulation_steps=1"),
    ],
)
def test_from_out_of_memory_to_a_job_that_finishes(job, name, edit):
    if name in ("decoder", "trainer_evaluation"):
        pytest.importorskip("transformers")
    path = job(f"{name}.py")
    result = command("trace", "--fix", path.name, environment={})
    print(result.stderr, result.stdout)
    assert "OutOfMemoryError" in result.stderr
    assert result.returncode == 0
    assert edit in path.read_text()
    assert subprocess.run([sys.executable, path], capture_output=True).returncode == 0
