"""Every runnable fixture gets its verdict, with the static findings and without them."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.trace.forking import forked
from tests.trace.running import FIXTURES, marked, trace, warnings

pytest.importorskip("torch")

RUNNABLE = FIXTURES / "runnable"
TRUTH = json.loads((RUNNABLE / "truth.json").read_text())
GROWS = ("growth", "host-growth", "filling", "cycle")
CUDA_ROUNDING = 512


def names(holder):
    return re.findall(r"\w+", holder)


def check_growth(finding, truth, device):
    evidence = finding.evidence
    assert set(names(truth["holder"])) <= set(names(evidence.holder))
    # The CUDA allocator rounds every scalar up.
    slack = 64 if device == "cpu" else 8 * CUDA_ROUNDING
    assert evidence.bytes_per_step == pytest.approx(truth["bytes_per_step"], rel=0.02, abs=slack)
    assert evidence.device == device
    if truth["effect"] == "host-growth":
        assert finding.level == "warning"
        assert evidence.host_bytes_per_step > 0
    assert (evidence.details["pattern"] == "filling") == (truth["effect"] == "filling")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", TRUTH)
def test_verdict(name, device):
    truth, script = TRUTH[name], RUNNABLE / name
    result = forked(script) if device == "cpu" else trace(script, environment={}, explore=True)
    assert result.report.errors == []
    assert result.trace["steps"] >= 7
    assert result.trace["device"] == device
    if truth["code"] is None:
        assert warnings(result.report.findings) == warnings(result.alone) == []
        return

    confirmed = [finding for finding in result.report.findings if finding.evidence.verdict == "confirmed"]
    expected = [finding for finding in confirmed if finding.code == truth["code"]]
    assert expected, result.report.findings
    assert {finding.line for finding in expected} <= marked(script, "# EXPECT")
    assert all(f.code == truth["code"] for f in warnings(result.report.findings) if f.code.startswith("TML9"))
    if truth["effect"] not in GROWS:
        assert warnings(result.alone) == []
        evidence = expected[0].evidence
        assert evidence.details["seconds_per_step"] > 0 if truth["effect"] == "time" else evidence.bytes_held > 0
        return

    check_growth(expected[0], truth, device)
    check_growth(result.leak, truth, device)
    if truth["code"] != "TML307":  # Only the rule can point at a decorator; a run points at the call.
        assert {result.leak.line, *(step.line for step in result.leak.flow)} & marked(script, "# EXPECT")
    if device != "cpu" and truth["effect"] != "host-growth":
        loop = result.leak.evidence.details["loop"]["line"]
        helper = Path(__file__).with_name("allocated_growth.py")
        first, last = (result.record.loops[0].samples[index].iteration for index in (1, -1))
        output = subprocess.check_output([sys.executable, helper, script, *map(str, (loop, first, last))], text=True)
        assert result.leak.evidence.bytes_per_step == pytest.approx(float(output.splitlines()[-1]), rel=0.02)
