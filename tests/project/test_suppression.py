import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.samples import FIXED, LEAK, LEAK_LINE, LOOP, SETUP, notebook
from torchmemlint.engine.checker import Checker, static_findings
from torchmemlint.engine.suppression import Suppressions
from torchmemlint.model.findings import Finding
from torchmemlint.sources.document import Document


def codes(workspace, statement, *flags):
    workspace.write("a.py", LEAK.replace("history.append(loss)", statement))
    return [code for *_, code in workspace.found(*flags)]


@pytest.mark.parametrize(
    "statement",
    [
        "history.append(loss)  # noqa: TML101",
        "history.append(loss)  #NOQA:E501,tml101 kept on purpose",
        "history.append(loss)  # type: ignore  # noqa: B018 TML101",
        "history.append(loss)  # noqa",
        "history.append(loss)  # torchmemlint: ignore",
        "history.append(loss)  # torchmemlint: ignore[graph-in-container] for the plot",
        "history.append(loss)  # torchmemlint:ignore[ TML1 ]",
        "history.append(\n        loss\n    )  # noqa: TML101",
        "# torchmemlint: ignore[TML101]\n    # The plot needs it.\n    history.append(loss)",
        "history.append(loss)\n# torchmemlint: ignore-file",
        "history.append(loss)\n# torchmemlint: ignore-file[TML101]",
        "history.append(loss)  # noqa: TML101, TML901",
        "history.append(loss)  # noqa: TML101, TML403, TML001",
    ],
)
def test_suppresses(workspace, statement):
    assert codes(workspace, statement) == []


@pytest.mark.parametrize(
    "statement",
    [
        "history.append(loss)  # noqa: E501",
        "history.append(loss)  # noqa: tensor-on-ctx",
        "history.append(loss); print('# noqa: TML101')",
        "history.append(loss)\n    '''\n# torchmemlint: ignore-file\n'''",
        "history.append(loss)  # torchmemlint: ignored",
        "history.append(loss)  # torchmemlint: ignore[]",
        "# noqa\n    history.append(loss)",
    ],
)
def test_does_not_suppress(workspace, statement):
    assert codes(workspace, statement) == ["TML101"]


def test_notes_each_unused_or_unknown_rule_where_it_stands(workspace):
    line = "    history.append(loss)  # é # torchmemlint: ignore[TML101, TML403, TML999]"
    workspace.write("a.py", LEAK.replace("    history.append(loss)", line))
    notes = workspace.report()["findings"]
    assert [(n["code"], n["level"], line[n["column"] - 1 : n["end_column"] - 1]) for n in notes] == [
        ("TML001", "note", "TML403"),
        ("TML001", "note", "TML999"),
    ]
    assert "is not a rule" in notes[1]["message"]
    assert workspace.run("check").code == 0


def test_a_suppression_is_not_unused_because_its_rule_is_deselected(workspace):
    assert codes(workspace, "history.append(loss)  # noqa: TML101", "--ignore", "TML101") == []


@pytest.mark.parametrize("comment", ["# torchmemlint: ignore", "# torchmemlint: ignore-file", "# noqa: TML101"])
def test_a_suppression_that_outlived_its_finding(workspace, comment):
    workspace.write("a.py", f"{FIXED[:-1]}  {comment}")
    assert workspace.found() == [("a.py", LEAK_LINE, "TML001")]


def test_ignore_file_silences_a_file_that_does_not_parse(workspace):
    workspace.write("template.py", "# torchmemlint: ignore-file\nimport torch\n{% if x %}\n")
    assert workspace.found() == []


def test_in_a_notebook_a_comment_covers_its_own_cell(workspace):
    workspace.write("a.ipynb", notebook(SETUP, LOOP[:-1] + "  # noqa: TML101", LOOP))
    assert [finding["cell"] for finding in workspace.report()["findings"]] == [3]


def test_findings_from_a_run_pass_the_same_filters(workspace):
    path = workspace.write("a.py", "x = 1  # noqa: TML901\ny = 2\n")
    workspace.configure('ignore = ["TML903"]')
    made = [Finding(code, "error", "", str(path), line, 1, line, 2) for code in ("TML901", "TML903") for line in (1, 2)]
    elsewhere = Finding("TML901", "error", "", "/another/machine.py", 1, 1, 1, 2)
    assert Checker().admit([elsewhere, *made]) == [elsewhere, made[1]]


def test_static_findings_leave_out_excluded_files_and_notes_on_comments(workspace):
    paths = [workspace.write(name, LEAK + "x = 1  # noqa: TML403\n") for name in ("a.py", "vendor/b.py")]
    workspace.configure('exclude = ["vendor"]')
    assert [(found.path, found.code) for found in static_findings(paths).findings] == [(str(paths[0]), "TML101")]


PIECES = [
    "# noqa",
    ": ",
    "TML101",
    "TML9",
    ",",
    "# torchmemlint: ignore",
    "-file",
    "[",
    "]",
    "(",
    "'",
    '"""',
    "\\",
    "\n",
]


@given(st.lists(st.sampled_from(PIECES) | st.text(st.characters(codec="utf-8", min_codepoint=1), max_size=3)))
def test_fuzzed_comments_only_ever_get_notes_that_point_at_themselves(pieces):
    document = Document("a.py", "".join(pieces).encode())
    for note in Suppressions(document).apply("a.py", []):
        flagged = document.lines(None)[note.line - 1][note.column - 1 : note.end_column - 1]
        assert flagged.startswith("#") or f"`{flagged}`" in note.message
