"""`trace --fix` and `--diff` through the real command and launcher."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.trace.running import COMMAND, CPU_ONLY, FIXTURES, command

DEMO = FIXTURES / "demo" / "train.py"
LEAK = """\
import torch
model = torch.nn.Linear(64, 256)
history = []
print("from the program")
for step in range(20):
    history.append(model(torch.randn(128, 64)).tanh().mean())
"""


@pytest.fixture
def demo(workspace):
    return Path(shutil.copy(DEMO, workspace.root))


def test_the_demo_is_flagged_and_cured(demo, workspace):
    assert workspace.found() == [("train.py", 29, "TML101")]
    result = command("trace", "--fix", "--capture", "first.json", "train.py")
    assert result.returncode == 0, result.stderr
    assert result.stderr.startswith("This runs train.py several times")
    assert "TML101 fixed: 10.3 MiB a step -> 4 B; losses and parameters identical over" in result.stdout
    assert "Wrote 1 proved edit to train.py, after 2 runs." in result.stdout
    assert "\x1b" not in result.stdout + result.stderr
    assert demo.read_text() == DEMO.read_text().replace("append(denoising_loss())", "append(denoising_loss().detach())")
    assert "TML101 confirmed" in workspace.run("report", "first.json").out


def test_diff_prints_only_a_patch_and_writes_nothing(workspace):
    path = workspace.write("train.py", LEAK)
    result = command("trace", "--diff", "train.py")
    assert (result.returncode, path.read_text()) == (1, LEAK)
    assert result.stderr.count("from the program\n") == 1
    assert "TML101 proved:" in result.stderr
    assert result.stdout.startswith("--- a/train.py")
    subprocess.run(["git", "apply"], input=result.stdout, text=True, check=True)
    assert ".mean().detach())" in path.read_text()


def test_json_has_the_proof(workspace):
    workspace.write("pkg/train.py", LEAK)
    result = command("trace", "--fix", "--format", "json", "-m", "pkg.train")
    report = json.loads(result.stdout)
    fix = report["trace"]["fix"]
    assert (result.returncode, fix["written"], fix["files"]) == (0, True, ["pkg/train.py"])
    assert "Wrote" in result.stderr
    assert report["summary"]["fixed"] == len(fix["edits"])
    assert fix["edits"][0]["bytes_per_step_before"] > 128 * 256 * 4 > fix["edits"][0]["bytes_per_step_after"]
    assert fix["before"]["memory"][-1]["retained"] > 100 * (fix["after"]["memory"][-1]["retained"] + 1)


@pytest.mark.skipif(os.name != "posix", reason="needs a terminal and signals")
def test_a_terminal_shows_progress_and_an_interruption_changes_nothing(workspace):
    """The first edit is proved by the time that the run of the second is interrupted."""
    import pty

    source = (
        "import os, time\n"
        "os.system('printf x >> runs')\n"
        "if os.path.getsize('runs') == 3: time.sleep(60)\n"
        + LEAK
        + "    others.append(model(torch.randn(128, 64)).tanh().mean())\n"
    ).replace("history = []", "history, others = [], []")
    path = workspace.write("train.py", source)
    leader, follower = pty.openpty()
    environment = {**os.environ, **CPU_ONLY, "TERM": "xterm"}
    with subprocess.Popen(
        [*COMMAND, "trace", "--fix", "train.py"], stdout=subprocess.PIPE, stderr=follower, env=environment, text=True
    ) as process:
        os.close(follower)
        shown, deadline = b"", time.monotonic() + 120
        while b"running for 1 s" not in shown.partition(b"Run 3")[2] and time.monotonic() < deadline:
            shown += os.read(leader, 4096)
        process.send_signal(signal.SIGINT)
        out = process.stdout.read()
    with contextlib.suppress(OSError):
        while more := os.read(leader, 4096):
            shown += more
    os.close(leader)
    assert (process.returncode, path.read_text()) == (130, source)
    assert "TML101 proved" in out
    assert "interrupted, so no file was changed" in out
    assert shown.endswith(b"\r\x1b[K")


@pytest.mark.gpu
def test_the_demo_goes_from_out_of_memory_to_a_proved_fix(demo):
    def run():
        return subprocess.run([sys.executable, demo], capture_output=True, text=True)

    assert "OutOfMemoryError" in run().stderr
    result = command("trace", "--fix", "train.py", environment={})
    assert result.returncode == 0, result.stdout
    assert "losses and parameters identical over" in result.stdout
    assert "step 30" in run().stdout


@pytest.mark.gpu
def test_expandable_segments_are_shown_to_cure_fragmentation(workspace):
    result = command("trace", "--diff", "--format", "json", FIXTURES / "failures" / "fragmentation.py", environment={})
    tried = json.loads(result.stdout)["trace"]["fix"]["allocator"]
    assert tried["helps"]
    assert (tried["before"]["out_of_memory"], tried["after"]["out_of_memory"]) == (True, False)


@pytest.mark.gpu
def test_a_resnet_that_benchmarks_its_kernels_is_proved_bit_for_bit(workspace):
    pytest.importorskip("torchvision")
    source = """\
import torch, torchvision
torch.backends.cudnn.benchmark = True
model = torchvision.models.resnet18().cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
def loss_of_a_batch():
    images, labels = torch.randn(32, 3, 128, 128, device="cuda"), torch.randint(1000, (32,), device="cuda")
    return torch.nn.functional.cross_entropy(model(images), labels)
held_out = []
for step in range(20):
    optimizer.zero_grad()
    loss_of_a_batch().backward()
    optimizer.step()
    held_out.append(loss_of_a_batch())
"""
    path = workspace.write("train.py", source)
    result = command("trace", "--fix", "train.py", environment={})
    print(result.stdout)
    assert "losses and parameters identical over" in result.stdout
    assert "loss_of_a_batch().detach()" in path.read_text()
