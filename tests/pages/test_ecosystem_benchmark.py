"""The ecosystem benchmark's bookkeeping, on a stand-in for a downloaded release."""

import pytest

from benchmarks import ecosystem
from benchmarks.releases import RELEASES
from tests.pages.samples import example


@pytest.fixture
def module(tmp_path):
    package = tmp_path / f"peft-{RELEASES['peft']}" / "peft"
    package.mkdir(parents=True)
    (package / "train.py").write_text(example("TML101", "Bad"), encoding="utf-8")
    return package / "train.py"


@pytest.fixture
def reviewed(tmp_path):
    return tmp_path / "reviewed.csv"


@pytest.fixture
def run_benchmark(tmp_path, module, reviewed, capsys):
    def run(*flags):
        status = ecosystem.main(["peft", "--downloads", str(tmp_path), "--reviewed", str(reviewed), *flags])
        return status, "".join(line[0] for line in capsys.readouterr().out.splitlines() if line[:1] not in ("", "|"))

    return run


def test_a_finding_is_new_then_unjudged_then_quiet_then_gone(run_benchmark, module, reviewed):
    assert run_benchmark() == (1, "+")
    assert run_benchmark("--update") == (0, "+")
    assert run_benchmark() == (1, "?")
    reviewed.write_text(reviewed.read_text().replace("unreviewed", "true") + "timm,timm/a.py,1,1,TML101,error,false\n")
    judged = reviewed.read_text()
    assert run_benchmark("--update") == (0, "")
    assert reviewed.read_text() == judged
    module.write_text(example("TML101", "Good"), encoding="utf-8")
    assert run_benchmark() == (1, "-")


def test_a_file_that_cannot_be_checked_keeps_its_verdicts(run_benchmark, module, reviewed):
    run_benchmark("--update")
    before = reviewed.read_text()
    module.write_text("import torch\nfor step in (\n", encoding="utf-8")
    status, marks = run_benchmark("--update")
    assert status == 1 and "!" in marks
    assert reviewed.read_text() == before


def test_a_mistyped_verdict_names_its_line(run_benchmark, reviewed):
    reviewed.write_text("header\npeft,peft/train.py,1,1,TML101,error,ture\n")
    with pytest.raises(SystemExit, match=r"reviewed\.csv:2"):
        run_benchmark()
