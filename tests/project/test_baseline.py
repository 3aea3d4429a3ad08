import json
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.samples import EMPTIES_CACHE, FIXED, LEAK, LOOP, SETUP, notebook
from torchmemlint.engine.baseline import Baseline
from torchmemlint.model.errors import ConfigurationError


@pytest.fixture
def adopted(workspace):
    workspace.write("src/a.py", LEAK)
    assert workspace.run("check", "--write-baseline", "base.json").code == 0
    workspace.configure('baseline = "base.json"')
    return workspace


def entries(workspace):
    return [
        (entry["path"], entry["code"]) for entry in json.loads((workspace.root / "base.json").read_text())["findings"]
    ]


def function(name):
    return f"def {name}():\n{textwrap.indent(LOOP, '    ')}\n"


@pytest.mark.parametrize(
    "edited",
    [
        "# Licence\n\n" + LEAK,
        LEAK.replace("\n", "\r\n").replace("    ", "\t"),
        LEAK.replace("append(loss)", "append(\n        loss,  # why\n    )"),
        SETUP + function("train"),
    ],
)
def test_survives_moves_and_formatting(adopted, edited):
    adopted.write("src/a.py", edited)
    report = adopted.report()
    assert (report["findings"], report["summary"]["baselined"]) == ([], 1)


def test_works_from_another_folder_and_after_the_project_moves(adopted, monkeypatch):
    moved = adopted.root.rename(adopted.root.with_name("moved"))
    monkeypatch.chdir(moved / "src")
    assert adopted.found("--baseline", "../base.json") == []


def test_reports_the_new_one_of_two_equal_lines(workspace):
    workspace.write("a.py", SETUP + function("old"))
    workspace.run("check", "--write-baseline", "base.json")
    workspace.write("a.py", SETUP + function("new") + function("old"))
    assert workspace.found("--baseline", "base.json") == [("a.py", 13, "TML101")]


def test_reports_a_finding_that_became_worse(adopted):
    adopted.write("src/a.py", LEAK.replace("backward()", "backward(retain_graph=True)"))
    assert [found["level"] for found in adopted.report("--select", "TML101")["findings"]] == ["error"]


def test_follows_a_cell_that_moves(workspace):
    workspace.write("a.ipynb", notebook(SETUP, LOOP))
    workspace.run("check", "--write-baseline", "base.json")
    workspace.write("a.ipynb", notebook(("markdown", "# Title"), SETUP, LOOP))
    assert workspace.found("--baseline", "base.json") == []


def test_fix_leaves_accepted_findings_alone(adopted):
    assert adopted.run("check", "--fix").code == 0
    assert (adopted.root / "src/a.py").read_text() == LEAK


def test_rewriting_part_keeps_the_rest_and_drops_what_is_gone(adopted):
    other = adopted.write("b.py", EMPTIES_CACHE)
    adopted.run("check", "b.py", "--write-baseline", "base.json")
    adopted.run("check", "--select", "TML101", "--write-baseline", "base.json")
    assert entries(adopted) == [("b.py", "TML403"), ("src/a.py", "TML101")]
    other.unlink()
    adopted.write("src/a.py", FIXED)
    adopted.run("check", "--write-baseline", "base.json")
    assert entries(adopted) == []


def test_never_overwrites_another_kind_of_file(adopted):
    assert adopted.run("check", "--write-baseline", "src/a.py").code == 2
    assert (adopted.root / "src/a.py").read_text() == LEAK


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:70], "truncated or damaged"),
        (lambda text: "", "the file is empty"),
        (lambda text: '{"version": 1, "findings": []}', "not a torchmemlint baseline"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "upgrade torchmemlint"),
        (lambda text: text.replace('"level"', '"severity"'), "finding 1 needs"),
        (lambda text: text.replace("[\n", "[\n<<<<<<< HEAD\n"), "merge conflict"),
    ],
)
def test_a_bad_baseline_names_the_cause(adopted, damage, message):
    adopted.write("base.json", damage((adopted.root / "base.json").read_text()))
    result = adopted.run("check")
    assert result.code == 2
    assert result.err.startswith("error: baseline base.json: ")
    assert message in result.err


def test_a_missing_baseline_says_how_to_make_one(workspace):
    result = workspace.run("check", "--baseline", "base.json")
    assert result.code == 2
    assert "--write-baseline" in result.err


JUNK = st.recursive(st.none() | st.integers(0, 2) | st.sampled_from(["note", "a"]), st.lists, max_leaves=3)
FINDINGS = st.lists(st.fixed_dictionaries(dict.fromkeys(["path", "code", "level", "scope", "source"], JUNK)) | JUNK)
NEAR_MISSES = st.fixed_dictionaries(
    {"format": st.just("torchmemlint-baseline"), "version": st.just(1) | JUNK, "findings": FINDINGS | JUNK}
)


@given(data=st.binary() | NEAR_MISSES.map(lambda content: json.dumps(content).encode()))
def test_a_fuzzed_baseline_is_refused_by_name_or_loses_nothing(workspace, data):
    file = str(workspace.write("base.json", data))
    try:
        baseline = Baseline.read(file)
    except ConfigurationError as error:
        assert str(error).startswith("baseline base.json: ")
    else:
        assert baseline.write() == len(json.loads(data)["findings"])
