"""`trace --fix` on every runnable fixture."""

import json
import shutil
from pathlib import Path

import pytest

from tests.proof.forked import fixed

RUNNABLE = Path(__file__).parents[2] / "fixtures" / "runnable"
TRUTH = json.loads((RUNNABLE / "truth.json").read_text())
LEAKING = [name for name in TRUTH if TRUTH[name]["code"]]
LEFT_ALONE = {
    "leak_evaluator_store.py": "its edit moves tensors off the GPU",
    "leak_feature_bank_cat.py": "the bank is the program's result",
    "leak_flush_every_batch.py": "only a GPU can prove it",
    "leak_hook_each_step.py": "the pile of hooks decides the gradients",
    "leak_late_zero_grad.py": "it is a note",
    "leak_parent_child_cycle.py": "no edit breaks a cycle safely",
    "leak_partitioner.py": "it needs a new design",
    "leak_rnn_state.py": "cutting the state changes the gradients",
}
HALF_CURED = {"leak_gan_samples.py": "the graphs go, and the samples stay"}


def problems(report):
    return [finding for finding in report.findings if finding.level != "note"]


def test_seven_in_ten_are_cured():
    assert {*LEFT_ALONE, *HALF_CURED} <= set(LEAKING)
    assert len(LEAKING) - len(LEFT_ALONE) - len(HALF_CURED) >= len(LEAKING) * 0.7


@pytest.mark.parametrize("name", TRUTH)
def test_fixture(name, workspace):
    path = Path(shutil.copy(RUNNABLE / name, workspace.root))
    report = fixed(path)
    fix = report.trace["fix"]
    assert report.errors == []
    if name not in LEAKING or name in LEFT_ALONE:
        assert path.read_bytes() == (RUNNABLE / name).read_bytes()
        assert name in LEAKING or fix["runs"] == 1
        return
    assert path.read_bytes() != (RUNNABLE / name).read_bytes()
    assert all("identical over" in edit["summary"] for edit in fix["edits"] if edit["kept"])
    assert [finding.code for finding in problems(report)] == (["TML303"] if name in HALF_CURED else [])
    # The totals do not depend on how growth was put down to holders.
    before, after = fix["before"]["loop"], fix["after"]["loop"]
    assert after["nodes_per_step"] == 0
    assert after["bytes_per_step"] <= before["bytes_per_step"] / 50 + 64 or name in HALF_CURED
    if TRUTH[name]["effect"] == "peak":
        assert fix["after"]["peak"] < fix["before"]["peak"]


def test_notes_are_fixed_when_they_count_as_failures(workspace):
    path = Path(shutil.copy(RUNNABLE / "leak_late_zero_grad.py", workspace.root))
    fix = fixed(path, with_notes=True).trace["fix"]
    assert [(edit["code"], edit["kept"]) for edit in fix["edits"]] == [("TML402", True)]
    assert fix["after"]["peak"] < fix["before"]["peak"]
