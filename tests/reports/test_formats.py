import json
import re
from dataclasses import replace

import click
import pytest

from torchmemlint.model.findings import Edit, Evidence, FileError, Fix, FlowStep, Report
from torchmemlint.model.serialize import finding_from_data, finding_to_data
from torchmemlint.reports.formats import render


def alone(finding):
    return Report([finding], summary={"files_checked": 2})


def test_text(finding):
    assert render(alone(finding), "text").splitlines() == [
        "src/my café.py:5:14 TML101 error: `kept` keeps `loss` and its graph.",
        "   |",
        " 2 |     loss = net(x)",
        "   |     ------------- returned",
        "   :",
        " 5 |     log('損失😀'); kept.append(loss)",
        "   |                    ^^^^^^^^^^^^^^^^^ kept",
        "   : net.py:2",
        " 2 |     return layer(x)",
        "   |     --------------- the graph starts here",
        "   = cost: Activations pile up.",
        "   = help: Detach it.",
        "   = rule: graph-in-container (torchmemlint explain TML101)",
        "   = fix: Add `.detach()`",
        " 5 -     log('損失😀'); kept.append(loss)",
        " 5 +     log('損失😀'); kept.append(loss.detach())",
        "",
        "Found 1 error in 2 files.",
        "Fixable: 1 with --fix.",
    ]


@pytest.mark.parametrize("format", ["text", "concise"])
def test_colour_adds_nothing_but_colour(everything, format):
    coloured = render(everything, format, color=True)
    assert coloured != click.unstyle(coloured) == render(everything, format)


def test_text_leads_with_a_confirmed_measurement(confirmed):
    lines = render(alone(confirmed), "text").splitlines()
    assert lines[0] == "src/my café.py:5:14 TML101 confirmed: `kept` keeps 2.0 GiB more on cuda:0 each step"
    assert "   = ranks: 0, 1" in lines


@pytest.mark.parametrize("format", ["text", "concise", "json", "sarif", "github"])
@pytest.mark.parametrize("verdict", ["confirmed", "not-observed", "not-run"])
def test_every_format_carries_the_evidence_even_without_the_source(workspace, finding, format, verdict):
    (workspace.root / "src/my café.py").unlink()
    text = render(alone(replace(finding, evidence=Evidence(verdict, summary="it took 3 MiB"))), format)
    assert f"{verdict}: it took 3 MiB" in text or json.loads(text)["findings"][0]["evidence"]["verdict"] == verdict


def test_a_very_long_line_is_cut_around_the_finding(workspace, finding):
    workspace.write("src/my café.py", "\n" * 4 + "a" * 5000 + " HERE " + "b" * 5000)
    long = replace(finding, column=5002, end_column=5006, flow=(), fix=None)
    source, pointer = render(alone(long), "text").splitlines()[2:4]
    assert len(source) < 200
    assert source.index("HERE") == pointer.index("^^^^")


def test_a_fix_that_wraps_a_block_is_previewed_briefly(finding):
    edits = (Edit(2, 1, 2, 1, "\twith no_grad():\n\t"), *(Edit(line, 1, line, 1, "\t") for line in (3, 4, 5)))
    assert render(alone(replace(finding, fix=Fix(False, "Wrap it", edits))), "text").splitlines()[-7:-3] == [
        "    = unsafe fix: Wrap it",
        "  2 +     with no_grad():",
        "  3 +         loss = net(x)",
        "    : and so on, indented up to line 6",
    ]


def test_concise(everything):
    assert render(everything, "concise").splitlines()[2:5:2] == [
        "a.ipynb:cell 2:5:14: TML101 error: `kept` keeps `loss` and its graph.",
        "error: old.py: syntax error",
    ]


def test_json_has_the_published_fields(confirmed):
    report = Report([confirmed], [FileError("old.py", "why")], {"files_checked": 12}, {"steps": 3})
    content = json.loads(render(report, "json"))
    (finding,) = content.pop("findings")
    assert content == {
        "version": 1,
        "errors": [{"path": "old.py", "message": "why"}],
        "summary": {"files_checked": 12},
        "trace": {"steps": 3},
    }
    assert finding.pop("flow")[0] == {"path": "net.py", "line": 2, "cell": None, "message": "the graph starts here"}
    assert finding == {
        **{"code": "TML101", "name": "graph-in-container", "level": "error", "message": confirmed.message},
        **{"path": "src/my café.py", "line": 5, "column": 14, "end_line": 5, "end_column": 31, "cell": None},
        **{"cost": "Activations pile up.", "advice": "Detach it."},
        "fix": {
            "safe": True,
            "description": "Add `.detach()`",
            "edits": [{"line": 5, "column": 30, "end_line": 5, "end_column": 30, "text": ".detach()", "cell": None}],
        },
        "evidence": {
            **{"verdict": "confirmed", "holder": "kept", "device": "cuda:0", "bytes_per_step": 2**31},
            **{"host_bytes_per_step": 0, "bytes_held": 2**33, "ranks": [0, 1]},
            **{"summary": confirmed.evidence.summary, "details": {}},
        },
    }


def test_findings_survive_storage(confirmed):
    finding = replace(confirmed, alternatives=(confirmed.fix,))
    assert finding_from_data(json.loads(json.dumps(finding_to_data(finding)))) == finding


def test_annotations_name_the_file_from_the_repository_root(finding, monkeypatch):
    monkeypatch.chdir("src")
    assert render(alone(replace(finding, level="note", advice="", fix=None)), "github") == (
        "::notice title=TML101 graph-in-container,file=src/my café.py,line=5,endLine=5,col=14,endColumn=31"
        "::my café.py:5:14: TML101 `kept` keeps `loss` and its graph.%0AActivations pile up.\n"
    )


UNRULY = "::error::x\x1b[2J\r\n::stop-commands::t ##[group] 100%0A,line=9\u202e\x9b\udcff"


@pytest.mark.parametrize("format", ["text", "concise", "github"])
def test_users_text_cannot_steer_a_terminal_or_a_runner(finding, format):
    unruly = replace(finding, path=UNRULY, message=UNRULY, advice=UNRULY, flow=(FlowStep(UNRULY, 2, UNRULY),))
    source = ("x\n" * 4 + "# \x1b[2J ##[group]\u202e" * 5).encode()
    text = render(Report([unruly], [FileError(UNRULY, UNRULY)]), format, sources={UNRULY: source})
    assert text.replace("\n", "").isprintable()
    assert "##[" not in text
    commands = re.findall(r"(?m)^\s*::.*", text)
    assert len(commands) == (2 if format == "github" else 0)
    for command in commands:
        assert command.split("::")[1].count(",line=") <= 1
        assert "100%250A" in command
