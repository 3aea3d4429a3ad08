"""Real libraries and launchers, each with a clean job and a leaking one."""

import importlib.util
import socket
import subprocess
from pathlib import Path

import pytest

from tests.trace.forking import forked
from tests.trace.running import COMMAND, CPU_ONLY, FIXTURES, json_report, marked, trace, warnings

pytest.importorskip("torch")

STACKS = FIXTURES / "stacks"
PREDICTION = 128 * 256 * 4

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
clean_and_leaking = pytest.mark.parametrize("flags", [[], ["--leak"]], ids=["clean", "leaking"])


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])


def environment(device):
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    return loopback | (CPU_ONLY | {"DS_ACCELERATOR": "cpu"} if device == "cpu" else {})


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check(result, script, flags, device, holder, size, ranks=(0,)):
    assert result.report.errors == []
    assert (result.trace["device"], result.trace["outcome"], result.trace["steps"]) == (device, "enough", 7)
    assert {record.outcome for record in result.capture.processes} == {"enough"}
    confirmed = [finding for finding in warnings(result.report.findings) if finding.evidence.verdict == "confirmed"]
    growing = [f for f in confirmed if f.evidence.bytes_per_step or f.evidence.host_bytes_per_step]
    if not flags:
        assert (result.alone, confirmed) == ([], [])
        return
    assert {finding.line for finding in growing} == marked(script, "# LEAK")
    evidence = result.leak.evidence
    assert (Path(result.leak.path), {result.leak.line}) == (script, marked(script, "# LEAK"))
    assert (evidence.holder, evidence.ranks) == (holder, ranks)
    if size:
        assert evidence.bytes_per_step + evidence.host_bytes_per_step == pytest.approx(size, rel=0.1)


def library(name, *values):
    return pytest.param(name, name, *values, marks=pytest.mark.stacks, id=name)


@on_each_device
@clean_and_leaking
@pytest.mark.parametrize(
    ("name", "needs", "holder", "size"),
    [
        library("lightning", "model.spreads", PREDICTION),
        library("transformers", "EntropyTrainer.entropies", None),
        ("autocast", "torch", "spreads", None),
        ("checkpoint", "torch", "scores", 3 * PREDICTION),
        ("offload", "torch", "scores", 5 * PREDICTION),
        ("compile", "torch", "scores", 1.25 * PREDICTION),
    ],
)
def test_in_one_process(name, needs, holder, size, flags, device):
    need(needs)
    script = STACKS / f"{name}_job.py"
    if device == "cpu" and needs == "torch":
        result = forked(script, *flags, explore=False)
    else:
        result = trace(script, *flags, environment=environment(device))
    check(result, script, flags, device, holder, size)


def need(package):
    """Skips without importing, which would take seconds."""
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"needs {package}")


@on_each_device
@clean_and_leaking
@pytest.mark.parametrize("sharded", [False, True], ids=["ddp", "fsdp"])
def test_ranks(sharded, flags, device):
    if sharded and not hasattr(importlib.import_module("torch.distributed.fsdp"), "fully_shard"):
        pytest.skip("this torch has no `fully_shard`")
    script, count = STACKS / "distributed_job.py", 2 if device == "cpu" else 1
    launcher = ["-m", "torch.distributed.run"] if sharded else ["torchrun"]
    options = ["--master-addr", "127.0.0.1", "--master-port", free_port(), "--nproc-per-node", count]
    result = trace(*launcher, *options, script, *flags, *["--fsdp"] * sharded, environment=environment(device))
    assert result.trace["ranks"] == list(range(count))
    check(result, script, flags, device, "spreads", PREDICTION, ranks=(count - 1,))


RANKS = """
torch.distributed.init_process_group("gloo")
net = nn.parallel.DistributedDataParallel(model)
optimizer, kept = torch.optim.SGD(net.parameters(), lr=0.01), []
for epoch in range(10**6):
    for step in range(1, 10**6):
        descend(net(batch()).mean())
        optimizer.step()
        if torch.distributed.get_rank() == 0:
            if step % 1000 == 0:
                kept.append(model(batch()).mean())
    for _ in range(10**6):
        with torch.no_grad():
            torch.distributed.all_reduce(model(batch(1)))
"""


def test_ranks_that_do_different_things_are_explored_in_step(write):
    options = ["--master-addr", "127.0.0.1", "--master-port", free_port(), "--nproc-per-node", 2]
    result = trace("torchrun", *options, write(RANKS), environment=environment("cpu"), explore=True)
    assert (result.leak.evidence.holder, result.leak.evidence.ranks, result.report.errors) == ("kept", (0,), [])
    assert [(record.outcome, record.counts.optimizer) for record in result.capture.processes] == [("enough", 27)] * 2


@pytest.mark.stacks
@on_each_device
@clean_and_leaking
def test_accelerate_launch(flags, device):
    need("accelerate")
    script = STACKS / "accelerate_job.py"
    count = 2 if device == "cpu" and flags else 1
    several = ["--multi_gpu", "--main_process_ip", "127.0.0.1", "--main_process_port", free_port()] * (count > 1)
    variables = environment(device) | ({"ACCELERATE_USE_CPU": "1"} if device == "cpu" else {})
    result = trace("accelerate", "launch", "--num_processes", count, *several, script, *flags, environment=variables)
    check(result, script, flags, device, "spreads", PREDICTION, ranks=tuple(range(count)))


@pytest.mark.stacks
@on_each_device
@clean_and_leaking
def test_deepspeed_stage_3(flags, device):
    need("deepspeed")
    script = STACKS / "deepspeed_job.py"
    count = 2 if device == "cpu" and flags else 1
    options = ["--master_addr", "127.0.0.1", "--master_port", free_port(), "--num_accelerators", count]
    result = trace("deepspeed", *options, script, *flags, environment=environment(device))
    check(result, script, flags, device, "spreads", PREDICTION, ranks=tuple(range(count)))


def test_two_launchers_write_to_one_folder_and_report_merges_them(monkeypatch):
    for name, value in environment("cpu").items():
        monkeypatch.setenv(name, value)
    options = ["--nnodes", "2", "--master-addr", "127.0.0.1", "--master-port", free_port()]
    job = [STACKS / "distributed_job.py", "--leak"]
    tracer = [*COMMAND, "trace", "--capture", "captures/", "--timeout", "200", "--exit-zero"]
    nodes = [subprocess.Popen([*tracer, "torchrun", *options, "--node-rank", str(node), *job]) for node in (0, 1)]
    assert [node.wait() for node in nodes] == [0, 0]
    assert sorted(file.name for file in Path("captures").iterdir()) == ["rank-0.json", "rank-1.json"]
    _, report = json_report("report", "captures")
    confirmed = [f["evidence"] for f in report["findings"] if f["evidence"]["verdict"] == "confirmed"]
    assert [(evidence["holder"], evidence["ranks"]) for evidence in confirmed] == [("spreads", [1])]
    assert report["trace"]["ranks"] == [0, 1]
    assert "no capture of rank 1" in json_report("report", "captures/rank-0.json")[1]["trace"]["notes"][0]
