import json

import nbformat
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.samples import EMPTIES_CACHE, FIXED, LEAK, LOOP, SETUP, notebook
from torchmemlint.edits.splice import splice_notebook
from torchmemlint.model.errors import UnreadableSource
from torchmemlint.model.findings import Edit
from torchmemlint.sources.ipython import as_python
from torchmemlint.sources.notebook import Notebook
from torchmemlint.syntax.module import validate
from torchmemlint.syntax.notebook_program import NotebookProgram


def places(workspace):
    report = workspace.report()
    assert report["errors"] == []
    return [(found["cell"], found["line"], found["code"]) for found in report["findings"]]


def test_cells_are_one_program_and_all_of_them_are_counted(workspace):
    cells = [("markdown", "# Title"), "%load_ext autoreload\n!pip install torch", SETUP, "", "%%bash\nls | wc", LOOP]
    workspace.write("a.ipynb", notebook(*cells))
    (finding,) = workspace.report()["findings"]
    assert (finding["cell"], finding["line"]) == (6, 6)
    assert (6, 2) in [(step["cell"], step["line"]) for step in finding["flow"]]
    assert "a.ipynb:cell 6:6:" in workspace.run("check").out


@pytest.mark.parametrize(
    ("cell", "python"),
    [
        ("%%time\nx = 1", "\nx = 1"),
        ("%%writefile a.py\nx = 1", ""),
        ("if x:\n    !echo (it's \\\n  long\ny = 1", "if x:\n    pass\n\ny = 1"),
        ("files = !ls\nhere = %pwd", "files = None\nhere = None"),
        ("%time y = f(x)\nz = %timeit -n 3 -o g(y)", "y = f(x)\nz = g(y)"),
        ("model.fit?\n??model\npip install -U torch\ncd ..", "pass\npass\npass\npass"),
        ("model.layers[0]??\n%time !ls\n%time %run a.py\nd['k'] = !ls", "pass\npass\npass\nd['k'] = None"),
        ("%prun -D out.prof f()\ntime g(x)\n%time h(1, \\\n  2)\nz = 3", "f()\ng(x)\nh(1, \\\n  2)\nz = 3"),
        ("ls *.py\nrm *.txt\ncd -\nuv pip install x", "pass\npass\npass\npass"),
        (">>> for x in y:\n...     f(x)\n>>> !ls", "for x in y:\n    f(x)\npass"),
        ("In [1]: if x:\n   ...:     y = 1", "if x:\n    y = 1"),
        ("\n# Slow.\n%%time\n  for x in y:\n    f(x)", "\n# Slow.\n\nfor x in y:\n  f(x)"),
        ("s = 'a\u2028b'\n!ls\nx = 1", "s = 'a\u2028b'\npass\nx = 1"),
        ("s = '''\npip install x\n'''\nrun = start(\n  1)", None),
        ("  x = 1\n  y = 2", "x = 1\ny = 2"),
        ("x = (a\n% b\n!= c)\ns = '''\n!keep\n%%bash\n'''", None),
        ("run = 1\nrun (2)\nenv if env else cat\nx = 3  # why?\nx %= 2", None),
    ],
)
def test_ipython_syntax(cell, python):
    assert "\n".join(line.text for line in as_python(cell.split("\n"))) == (cell if python is None else python)


@pytest.mark.parametrize("broken", ["for x in y:", 'text = """never closed', "f(1,", "Some prose in a code cell."])
def test_a_broken_cell_is_named_and_hides_no_other(workspace, broken):
    workspace.write("a.ipynb", notebook(SETUP, broken, "%%time\n" + LOOP))
    assert places(workspace) == [(3, 7, "TML101")]
    assert "warning: a.ipynb: cell 2, line 1: " in workspace.run("check").err
    assert workspace.report()["findings"][0]["fix"]["safe"] is False


@pytest.mark.parametrize(
    "style", [{}, {"indent": None}, {"indent": "\t", "as_lists": False}, {"ensure_ascii": True}], ids=str
)
@pytest.mark.parametrize("windows", [False, True])
def test_a_fix_changes_only_its_own_text(workspace, style, windows):
    def saved(program):
        loop = program.removeprefix(SETUP).replace("history.app", "print('é😀\\t\"'); history.app").rstrip()
        text = notebook(SETUP, "%%time\n" + loop, **style)
        return "\ufeff" + text.replace("\n", "\r\n") if windows else text

    path = workspace.write("a.ipynb", saved(LEAK))
    assert workspace.run("check", "--fix").code == 0
    assert path.read_bytes().decode() == saved(FIXED)


def test_a_fix_inside_a_timed_line(workspace):
    path = workspace.write("a.ipynb", notebook(LEAK.replace("history.app", "%time history.app")))
    workspace.run("check", "--fix")
    assert path.read_bytes().decode() == notebook(FIXED.replace("history.app", "%time history.app"))


def test_removing_the_last_line_of_a_cell(workspace):
    path = workspace.write("a.ipynb", notebook(EMPTIES_CACHE.rstrip(), "x = 1"))
    workspace.run("check", "--fix", "--unsafe-fixes")
    nbformat.validate(json.loads(path.read_bytes()))
    assert path.read_bytes().decode() == notebook(FIXED.rstrip(), "x = 1")


def test_added_lines_become_strings_of_their_own():
    fixed = splice_notebook(notebook("a\nb").encode(), [Edit(2, 1, 2, 1, 'with "x":\n    ', 1)])
    assert fixed.decode() == notebook('a\nwith "x":\n    b')


@pytest.mark.parametrize(
    "content",
    [
        "",
        "\ufeff\r\n",
        "{}",
        notebook(),
        notebook(""),
        notebook("\n", "# To do"),
        notebook(("markdown", "x")),
        '{"cells": null}',
        '{"metadata": {}, "nbformat": 4}',
        '{"cells": [{"cell_type": "code", "source": null}]}',
    ],
)
def test_an_empty_notebook_is_no_error(workspace, content):
    workspace.write("new.ipynb", content)
    assert workspace.run("check")[::2] == (0, "")


def test_another_kernel_has_nothing_to_check(workspace):
    workspace.write("r.ipynb", notebook("x <- c(1, 2", language="R"))
    assert places(workspace) == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (notebook(LEAK)[:200], "invalid JSON"),
        ("[]", "no list of cells"),
        ('{"worksheets": []}', "notebook format 3"),
        ('{"cells": [{"cell_type": "code", "source": 3}]}', "source of cell 1"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (notebook("def (:"), "cell 1, line 1: syntax error"),
    ],
)
def test_an_unreadable_notebook_names_the_cause(workspace, content, message):
    workspace.write("a.ipynb", content)
    (error,) = workspace.report()["errors"]
    assert message in error["message"]


SOURCES = st.text(st.sampled_from('ab é😀"\\\t\n\n/[],'), min_size=1, max_size=20)


@given(source=SOURCES, new=SOURCES | st.just(""), data=st.data(), as_lists=st.booleans(), ascii_only=st.booleans())
def test_any_edit_in_the_json_is_that_edit_in_the_cell(source, new, data, as_lists, ascii_only):
    def position(index):
        return source.count("\n", 0, index) + 1, index - source.rfind("\n", 0, index)

    start, end = sorted(data.draw(st.integers(0, len(source))) for _ in range(2))
    before = notebook("x", source, "y", as_lists=as_lists, ensure_ascii=ascii_only)
    after = json.loads(splice_notebook(before.encode(), [Edit(*position(start), *position(end), new, 2)]))
    expected = json.loads(before)
    assert "".join(after["cells"][1].pop("source")) == source[:start] + new + source[end:]
    del expected["cells"][1]["source"]
    assert after == expected


LINES = st.sampled_from(
    ["x = 1", "if x:", "  y", "%time z", "!a \\", "%%time", "(", ")", "'''", "a = !b", "x?", "\\", ""]
)


@given(st.lists(st.lists(LINES, max_size=4).map("\n".join), max_size=4))
def test_the_cells_that_are_kept_always_make_a_valid_program(cells):
    program = NotebookProgram(Notebook(notebook(*cells).encode()))
    validate(program.text)
    assert set(program.broken) <= set(range(1, len(cells) + 1))


@given(st.data())
def test_a_damaged_notebook_is_refused_or_read_as_json_reads_it(data):
    text = notebook("a = 1\nb", ("markdown", "m"), "c", indent=None)
    at = data.draw(st.integers(0, len(text)))
    junk = data.draw(st.sampled_from(["", "null", "[", "{}", '"', "\\u", "\xff", '"source": "z", ', "1, ", " "]))
    damaged = (text[:at] + junk + text[at + data.draw(st.integers(0, 12)) :]).encode()
    try:
        cells = Notebook(damaged).cells
    except UnreadableSource as error:
        assert str(error).startswith("not a notebook")
    else:
        for number, cell in cells.items():
            assert "\n".join(cell.lines) == "".join(json.loads(damaged)["cells"][number - 1]["source"])
