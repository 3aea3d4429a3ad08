import json

import pytest

from tests.samples import FIXED, LEAK, LEAK_LINE
from torchmemlint.model.findings import Remark, Report
from torchmemlint.reports.formats import render

TWO_NOTES = FIXED + "x = 1  # noqa: TML403\ny = 2  # noqa: TML403\n"
FOLDED = "Notes: 2 TML001 unused-suppression. Add --show-notes to see them."


def test_text_folds_notes_into_one_line(workspace):
    workspace.write("notes.py", TWO_NOTES)
    result = workspace.run("check")
    assert (result.code, result.out.splitlines()) == (0, [FOLDED, "", "Found 2 notes in 1 file."])
    workspace.write("leak.py", LEAK)
    result = workspace.run("check")
    assert (result.code, result.out[:8], FOLDED in result.out, "notes.py" in result.out) == (1, "leak.py:", True, False)


@pytest.mark.parametrize(
    ("table", "flags", "code", "shown"),
    [
        ("", ["--show-notes"], 0, 2),
        ("show-notes = true", [], 0, 2),
        ("show-notes = true", ["--no-show-notes"], 0, 0),
        ("", ["--fail-on", "note"], 1, 2),
        ("", ["--fail-on", "note", "--no-show-notes"], 1, 0),
        ("", ["--format", "concise"], 0, 2),
        ("", ["--format", "github"], 0, 2),
    ],
)
def test_when_notes_are_shown_in_full(workspace, table, flags, code, shown):
    workspace.configure(table)
    workspace.write("notes.py", TWO_NOTES)
    result = workspace.run("check", *flags)
    assert (result.code, result.out.count("suppresses nothing"), FOLDED in result.out) == (code, shown, not shown)


@pytest.mark.parametrize("format", ["text", "concise"])
def test_statistics_stand_in_for_the_findings(workspace, format):
    workspace.write("notes.py", TWO_NOTES)
    workspace.write("leak.py", LEAK)
    result = workspace.run("check", "--statistics", "--format", format)
    assert (result.code, result.out.splitlines()[:2]) == (
        1,
        ["2  TML001  unused-suppression  2 notes", "1  TML101  graph-in-container  1 warning; 1 fixable with --fix"],
    )
    assert "leak.py" not in result.out


def test_statistics_leave_a_report_for_programs_whole(workspace):
    workspace.write("leak.py", LEAK)
    report = json.loads(workspace.run("check", "--statistics", "--format", "json").out)
    assert report["summary"].pop("statistics") == [
        {"code": "TML101", "name": "graph-in-container", "count": 1, "levels": {"warning": 1}, "fixable": 1}
    ]
    assert report == workspace.report()


@pytest.mark.parametrize("format", ["text", "concise"])
def test_a_spent_budget_is_always_mentioned(format):
    assert "work budget in 2 places" in render(Report(summary={"files_checked": 1, "budget_reached": 2}), format)


def test_verbose_says_why_a_store_is_no_leak(workspace):
    workspace.write("a.py", LEAK + "    history.clear()\n")
    assert "dismissed" not in workspace.run("check").out
    result = workspace.run("check", "--verbose")
    assert (result.code, f"a.py:{LEAK_LINE}: TML101 dismissed: " in result.out) == (0, True)
    assert " dismissed: " in workspace.run("check", "--verbose", "--format", "sarif").err


def test_remarks_say_why_a_place_has_no_finding(workspace):
    path = str(workspace.root / "a.ipynb")
    report = Report(
        dismissed=[Remark(path, 9, "TML101", "cleared at line 12", 2)], gave_up=[Remark(path, 3, "", "why", 2)]
    )
    lines = ["a.ipynb:cell 2:3: gave up: why", "a.ipynb:cell 2:9: TML101 dismissed: cleared at line 12"]
    assert render(report, "text").splitlines()[:2] == render(report, "concise").splitlines()[:2] == lines
    assert json.loads(render(report, "json"))["dismissed"] == [
        {"path": "a.ipynb", "line": 9, "code": "TML101", "reason": "cleared at line 12", "cell": 2}
    ]


RESTORE = """\
import torch
def restore(net, path):
    checkpoint = torch.load(path)
    net.load_state_dict(checkpoint["net"])
"""


def places(workspace, *paths):
    findings = workspace.report(*paths)["findings"]
    return [[each["path"], *(step["path"] for step in each["flow"])] for each in findings]


def test_a_note_that_several_files_would_get_lists_the_others(workspace):
    for name in ("a.py", "b.py", "c.py"):
        workspace.write(name, RESTORE)
    assert places(workspace) == [["a.py", "b.py", "c.py"]]
    assert "holds in 2 more places" in workspace.run("check", "--format", "concise").out
    assert places(workspace, "c.py") == [["c.py"]]


def test_places_that_a_note_lists_are_fixed_and_baselined(workspace):
    files = [workspace.write(name, RESTORE) for name in ("a.py", "b.py")]
    workspace.run("check", "--write-baseline", "known.json")
    workspace.write("new.py", RESTORE)
    assert places(workspace, "--baseline", "known.json") == [["new.py"]]
    workspace.run("check", "--fix", "--unsafe-fixes")
    assert all("map_location" in file.read_text() for file in files)
