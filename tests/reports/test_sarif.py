import gzip
import json
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import jsonschema
import pytest

from tests.samples import EMPTIES_CACHE, LEAK, notebook, tool
from torchmemlint.edits.splice import splice_module, splice_notebook
from torchmemlint.model.findings import Report
from torchmemlint.reports import sarif
from torchmemlint.reports.fingerprints import line_hashes
from torchmemlint.reports.formats import render


def run_of(*findings):
    return json.loads(render(Report(list(findings)), "sarif"))["runs"][0]


def cut(text, region):
    """The text before, in and after a region."""
    starts = [0, *(match.end() for match in re.finditer("\n", text))]
    start, end = (starts[region[f"{edge}Line"] - 1] + region[f"{edge}Column"] - 1 for edge in ("start", "end"))
    return text[:start], text[start:end], text[end:]


@pytest.fixture
def logs(workspace, everything):
    """One from the real analysis, one with every kind of finding, and an empty one."""
    workspace.write("real/é [1].py", LEAK)
    workspace.write("real/a.ipynb", notebook(EMPTIES_CACHE))
    workspace.write("real/old.py", "print 'x'")
    real = workspace.run("check", "real", "--format", "sarif").out
    inside = replace(everything, findings=everything.findings[:-1])
    texts = [real, render(inside, "sarif"), render(Report(), "sarif")]
    return [workspace.write(f"{number}.sarif", text) for number, text in enumerate(texts)]


@pytest.fixture
def multitool():
    """The program itself, since npm's launcher hands its arguments to a shell. The schema lies beside it."""
    launcher = Path(tool("sarif-multitool")).resolve()
    return Path(subprocess.check_output(["node", "-p", "require('./')"], cwd=launcher.parent, text=True).strip())


def test_valid_by_the_schema(logs, everything, multitool):
    schema = json.loads(multitool.with_name("sarif-2.1.0.json").read_text("utf-8-sig"))
    validator = jsonschema.validators.validator_for(schema)(schema)
    for text in [*(log.read_text() for log in logs), render(everything, "sarif")]:
        assert [error.message for error in validator.iter_errors(json.loads(text))] == []
    assert not validator.is_valid({"version": "2.1.0", "runs": [{}]})


def test_valid_by_the_multitool(workspace, logs, multitool):
    wrong = json.loads(logs[0].read_text())
    wrong["runs"][0]["results"][0]["ruleIndex"] = 999
    control = workspace.write("control.sarif", json.dumps(wrong))
    command = [multitool, "validate", *logs, control, "--rule-kind", "Sarif;Ghas"]
    offline = ["--config", Path(__file__).with_name("multitool.xml")]
    output = subprocess.run(command + offline, capture_output=True, text=True, check=True).stdout
    errors = [line for line in output.splitlines() if re.search(r"\berror [A-Z]+\d+", line)]
    assert errors, "the validator must reject the control"
    assert [line for line in errors if "control.sarif" not in line] == []


def test_rules_have_what_code_scanning_needs(workspace):
    run = run_of()
    assert run["columnKind"] == "unicodeCodePoints"
    for rule in run["tool"]["driver"]["rules"]:
        assert 0 < len(rule["shortDescription"]["text"]) <= len(rule["fullDescription"]["text"]) <= 1024
        assert "## Why" in rule["help"]["markdown"]
        assert rule["help"]["text"] and rule["defaultConfiguration"]["level"]


def test_a_result_seen_from_a_subfolder(confirmed, monkeypatch):
    monkeypatch.chdir("src")
    run = run_of(replace(confirmed, level="warning"))
    (result,) = run["results"]
    where = result["locations"][0]["physicalLocation"]
    assert where["artifactLocation"] == {"uri": "src/my%20caf%C3%A9.py"}
    assert cut(Path(confirmed.path).read_text("utf-8"), where["region"])[1] == "kept.append(loss)"
    assert (result["level"], run["tool"]["driver"]["rules"][result["ruleIndex"]]["id"]) == ("warning", "TML101")
    assert "Add `.detach()`" in result["message"]["text"]
    assert result["properties"]["evidence"]["bytes_per_step"] == 2**31
    steps = [step["location"] for step in result["codeFlows"][0]["threadFlows"][0]["locations"]]
    assert [step["message"]["text"] for step in steps] == ["the graph starts here", "returned", "kept"]


def test_a_notebook_result_points_into_the_json(in_notebook):
    (result,) = run_of(in_notebook)["results"]
    region = result["locations"][0]["physicalLocation"]["region"]
    assert cut(Path(in_notebook.path).read_text("utf-8"), region)[1] == "kept.append(loss)"


@pytest.mark.parametrize(("kind", "splice"), [("finding", splice_module), ("in_notebook", splice_notebook)])
def test_a_viewer_that_applies_the_fix_writes_what_we_would(request, kind, splice):
    finding = request.getfixturevalue(kind)
    (replacement,) = run_of(finding)["results"][0]["fixes"][0]["artifactChanges"][0]["replacements"]
    data = Path(finding.path).read_bytes()
    before, _, after = cut(data.decode(), replacement["deletedRegion"])
    assert before + replacement["insertedContent"]["text"] + after == splice(data, finding.fix.edits).decode()


def test_users_text_makes_no_link_or_placeholder(finding):
    texts = ["`a['k']` grows.", "[click](https://example.com) {0}."]
    results = run_of(*(replace(finding, message=text, cost="", advice="", fix=None) for text in texts))["results"]
    assert [result["message"]["text"] for result in results] == [texts[0], r"\[click\](https://example.com) {{0}}."]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_fingerprints_follow_githubs_definition(newline):
    def rolled(units):
        return sum(unit * 37 ** (99 - index) for index, unit in enumerate(units)) % 2**64

    hashes = line_hashes(f"a 😀{newline}\tb{newline}".encode(), {1, 2, 3})
    assert hashes[1] == f"{rolled([97, 0xD83D, 0xDE00, 10, 98, 10, 65535]):x}:1"
    assert hashes[3] == "c129715d7a2bc9a3:1"  # What upload-sarif gives for the end of any file.
    repeated = line_hashes(f"{'x' * 120}{newline}".encode() * 3, {1, 3})
    assert repeated[3] == repeated[1].replace(":1", ":3")


def test_too_many_results_keep_the_most_severe_and_say_so(workspace, monkeypatch):
    workspace.write("a.py", "x = 1  # noqa: TML403\n" * 3 + LEAK)
    monkeypatch.setattr(sarif, "MAX_RESULTS", 2)
    result = workspace.run("check", "--format", "sarif")
    run = json.loads(result.out)["runs"][0]
    assert [found["level"] for found in run["results"]] == ["note", "warning"]
    assert "2 most severe of 4" in run["invocations"][0]["toolExecutionNotifications"][0]["message"]["text"]
    assert "2 least severe findings were left out" in result.err


def test_too_many_bytes_cut_results_too(finding, monkeypatch):
    findings = [replace(finding, message=str(7**number)) for number in range(1000, 1040)]
    limit = len(gzip.compress(render(Report(findings[:20]), "sarif").encode()))
    monkeypatch.setattr(sarif, "MAX_GZIPPED_BYTES", limit)
    text = render(Report(findings), "sarif")
    assert len(gzip.compress(text.encode())) <= limit
    assert 10 < len(json.loads(text)["runs"][0]["results"]) <= 20
