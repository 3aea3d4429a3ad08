"""CUDA failures: from the captures in fixtures/captures, and on a GPU from a new run of the same script."""

import json
import pickle

import pytest

from tests.trace.running import FIXTURES, Traced, marked, trace, warnings
from torchmemlint.evidence.allocator import EXPANDABLE
from torchmemlint.evidence.capture import load

FAILURES, CAPTURES = FIXTURES / "failures", FIXTURES / "captures"
MIB, GIB = 1 << 20, 1 << 30


@pytest.fixture(params=["saved", pytest.param("live", marks=pytest.mark.gpu)])
def run(request, monkeypatch):
    monkeypatch.chdir(FAILURES)

    def run(name, **settings):
        if request.param == "saved":
            return Traced(load([str(CAPTURES / f"{name}.json")]))
        return trace(f"{name}.py", environment={}, **settings)

    return run


def failure_of(result, name):
    (finding,) = (finding for finding in result.report.findings if finding.code == "TML904")
    assert finding.line in marked(FAILURES / f"{name}.py", "# FAILS")
    assert (finding.level, finding.evidence.device) == ("error", "cuda:0")
    assert "OutOfMemoryError" in result.report.errors[0].message
    assert sum(finding.evidence.details["parts"].values()) == result.record.failure.allocator.allocated
    return finding.evidence


def codes(result):
    return sorted(finding.code for finding in result.alone)


def test_fragmentation(run):
    result = run("fragmentation")
    assert failure_of(result, "fragmentation").details["cause"] == "fragmentation"
    (finding,) = (finding for finding in result.alone if finding.code == "TML902")
    details = finding.evidence.details
    assert {finding.line} == marked(FAILURES / "fragmentation.py", "# PINS")
    assert (details["unusable"], details["largest_free"]) == (36 * 126 * MIB, 126 * MIB)
    assert details["pins"][0]["tensors"] == 36
    assert EXPANDABLE in finding.advice
    assert "`empty_cache()` cannot help" in finding.advice


@pytest.mark.gpu
def test_the_remedy_for_fragmentation_works(capfd):
    result = trace(FAILURES / "fragmentation.py", environment=dict([EXPANDABLE.split("=")]))
    assert (result.alone, result.trace["exit_code"], capfd.readouterr().out) == ([], 0, "fitted\n")


def test_a_leak(run):
    result = run("leak")
    evidence = failure_of(result, "leak")
    assert (evidence.details["cause"], evidence.holder, codes(result)) == ("leak", "history", ["TML901", "TML904"])
    (growth,) = (finding for finding in result.alone if finding.code == "TML901")
    assert growth.evidence.bytes_per_step == pytest.approx(13 * 128 * MIB, rel=0.02)


def test_a_batch_that_is_too_large(run):
    result = run("large_batch")
    details = failure_of(result, "large_batch").details
    assert (details["cause"], details["phase"], codes(result)) == ("peak", "forward", ["TML904"])
    assert details["parts"]["activations"] >= 8 * GIB


def test_a_model_that_fits_only_in_step_one(run):
    evidence = failure_of(run("second_step"), "second_step")
    parts = evidence.details["parts"]
    assert "step one fitted" in evidence.summary
    assert parts["optimizer"] == pytest.approx(2 * parts["parameters"], rel=0.01)
    assert parts["gradients"] == pytest.approx(parts["parameters"], rel=0.01)


def test_a_second_failure_inside_the_handler(run):
    result = run("retry_in_handler")
    evidence = failure_of(result, "retry_in_handler")
    assert [found.evidence.verdict for found in result.report.findings if found.code == "TML306"] == ["confirmed"]
    assert "inside the handler" in evidence.summary
    assert evidence.details["failures"] == 2


def test_variable_lengths_are_no_leak_and_the_peak_adds_up(run):
    result = run("variable_lengths", steps=None)
    assert (result.report.errors, warnings(result.alone), codes(result)) == ([], [], ["TML902"])
    assert result.alone[0].evidence.details["varying"]
    peak = result.trace["peak"]
    assert sum(peak["parts"].values()) == pytest.approx(result.trace["allocator"]["max_allocated"], rel=0.05)
    assert peak["parts"]["optimizer"] == pytest.approx(2 * peak["parts"]["parameters"], rel=0.05)
    assert max(peak["parts"], key=peak["parts"].get) == "activations"
    assert 0 < peak["parts"]["workspace"] < 128 * MIB


@pytest.mark.parametrize(
    ("name", "holder"),
    [("folds", "records"), ("threaded_service", "service.answers"), ("trainer_evaluation", "all_preds")],
)
def test_a_cause_beyond_the_first_loop(run, name, holder):
    findings = warnings(run(name, explore=True).report.findings)
    (growth,) = (finding for finding in findings if finding.evidence.bytes_per_step)
    assert ({growth.line}, holder in growth.evidence.holder) == (marked(FAILURES / f"{name}.py", "# CAUSE"), True)
    for failure in (finding for finding in findings if finding is not growth):
        assert (failure.code, failure.evidence.holder) == ("TML904", growth.evidence.holder)


@pytest.mark.gpu
def test_blocks_keep_their_lines_where_the_allocator_records_no_stack(write):
    path = write("""
        class Widen(nn.Module):
            def forward(self, x):
                return x.repeat(1, 64).tanh()[:, :128]
        net = nn.Sequential(nn.Linear(128, 4096), nn.Tanh(), nn.Linear(4096, 128), Widen()).cuda()
        optimizer = torch.optim.Adam(net.parameters())
        for step in range(50):
            out = net(batch(4096).cuda())
            out.mean().backward()
            optimizer.step()
    """)
    text = path.read_text().splitlines()
    made = {
        (line["part"], text[line["line"] - 1].strip()[:9])
        for line in trace(path, environment={}).trace["peak"]["lines"]
    }
    assert made >= {("activations", "out = net"), ("activations", "return x."), ("optimizer", "optimizer")}


@pytest.mark.gpu
def test_the_snapshot_opens_in_pytorchs_viewer(tmp_path):
    from torch.cuda import _memory_viz

    trace(FAILURES / "leak.py", environment={}, snapshot=str(tmp_path / "memory.pickle"))
    snapshot = pickle.loads((tmp_path / "memory.pickle").read_bytes())
    assert any(event["action"] == "oom" for event in snapshot["device_traces"][0])
    assert "total_reserved" in _memory_viz.segsum(snapshot)


def test_the_cache_is_explained(workspace):
    result = workspace.run("report", CAPTURES / "variable_lengths.json")
    assert result.code == 0
    assert all(word in result.out for word in ("(allocated)", "(reserved)", "nvidia-smi", "To lower it"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:500], "not whole JSON"),
        (lambda text: "[]", "is not a capture"),
        (lambda text: json.dumps({**json.loads(text), "version": 2}), "capture version 2"),
        (lambda text: text.replace('"samples"', '"other"'), "damaged"),
    ],
)
def test_a_bad_capture_gets_a_clear_error(workspace, change, message):
    workspace.write("run.json", change((CAPTURES / "leak.json").read_text()))
    result = workspace.run("report", "run.json")
    assert (result.code, message in result.err, "Traceback" in result.err) == (2, True, False)


@pytest.mark.parametrize("capture", sorted((CAPTURES / "stacks").glob("*.json")), ids=lambda path: path.stem)
def test_a_stacks_leak_as_it_was_captured_on_cuda(capture):
    result = Traced(load([str(capture)]))
    (finding,) = warnings(result.report.findings)
    assert (finding.code, finding.evidence.verdict, result.trace["device"]) == ("TML101", "confirmed", "cuda:0")
    assert "# LEAK" in result.capture.sources[finding.path].splitlines()[finding.line - 1]
    assert result.leak.line == finding.line
    assert finding.evidence.bytes_per_step == pytest.approx(result.trace["loop"]["bytes_per_step"], rel=0.02)
    assert result.trace["peak"]["unexplained"] < 0.05 * result.trace["peak"]["bytes"]
