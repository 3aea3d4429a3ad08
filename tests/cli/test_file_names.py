"""Any name that the file system allows is checked, reported and fixed like any other."""

import html
import json
import os
import re
import subprocess
from urllib.parse import unquote, unquote_to_bytes

import pytest

from tests.samples import FIXED, LEAK, LEAK_LINE, notebook, posix_only, tool
from torchmemlint.reports.escaping import printable

pytestmark = posix_only

STEMS = [
    *("run[lr=1e-3]", "a(", "b)", "c*+?", "$^|{0}", "-d", " e f ", "g\n", "h\\", "i%41", "j#?", "k:1,2", "l\"'<b>&"),
    *("é語😀", os.fsdecode(b"m\xff"), "", "n.o", "class", "x" * 240, "[p/q", "(r/__init__"),
]


@pytest.fixture
def names(workspace):
    for stem in STEMS:
        workspace.write(f"{stem}.py", LEAK)
    workspace.write("lab (1) [x].ipynb", notebook(LEAK))
    return sorted([*(f"{stem}.py" for stem in STEMS), "lab (1) [x].ipynb"])


def test_every_format_names_every_file(workspace, names):
    def output(format):
        result = workspace.run("check", "--format", format)
        assert (result.code, result.err) == (1, "")
        return result.out

    assert workspace.found() == workspace.found("--", *names) == [(name, LEAK_LINE, "TML101") for name in names]
    places = (
        result["locations"][0]["physicalLocation"] for result in json.loads(output("sarif"))["runs"][0]["results"]
    )
    assert [os.fsdecode(unquote_to_bytes(place["artifactLocation"]["uri"])) for place in places] == names
    annotated = map(unquote, re.findall(r",file=([^,]*),", output("github")))
    assert list(map(printable, annotated)) == list(map(printable, names))
    for text in (output("text"), output("concise"), html.unescape(output("html"))):
        assert [name for name in names if f"{printable(name)}:" not in text] == []


def test_a_baseline_and_a_patch_find_their_files_again(workspace, names):
    workspace.run("check", "--write-baseline", "old.json")
    assert workspace.report("--baseline", "old.json")["summary"]["baselined"] == len(names)
    subprocess.run([tool("git"), "apply"], input=workspace.run("check", "--diff").raw, check=True)
    assert {(workspace.root / f"{stem}.py").read_text() for stem in STEMS} == {FIXED}


@pytest.mark.parametrize("name", ["run[lr=1e-3].py", "a(.py"])
def test_a_name_in_the_settings_needs_no_escapes(workspace, name):
    workspace.write(name, LEAK)
    assert workspace.found("--exclude", name) == []
    assert workspace.run("check", "--fix").code == 0
