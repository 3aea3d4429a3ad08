import json
import os
import subprocess
import sys

import pytest

from tests.samples import CHECKOUT, FIXED, LEAK, LEAK_LINE, notebook, posix_only

COMMAND = [sys.executable, "-m", "torchmemlint"]


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["clean.py"], 0),
        (["leak.py"], 1),
        (["leak.py", "--fail-on", "error"], 0),
        (["leak.py", "--fail-on", "note"], 1),
        (["leak.py", "--exit-zero"], 0),
        (["missing.py", "--exit-zero"], 2),
        (["--select", "TML7"], 2),
        (["--select", ""], 2),
        ([""], 2),
        (["--torch-version", "new"], 2),
        (["--config", "missing.toml"], 2),
        (["--format", "xml"], 2),
        (["--jobs", "-1"], 2),
        (["-", "leak.py"], 2),
        (["--output", "leak.py"], 2),
        (["--output", "leak.py/report.txt"], 2),
    ],
)
def test_exit_codes(workspace, arguments, code):
    workspace.write("clean.py", FIXED)
    leak = workspace.write("leak.py", LEAK)
    result = workspace.run("check", *arguments)
    assert (result.code, leak.read_text()) == (code, LEAK)
    assert "Traceback" not in result.err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"import torch\nprint 'old'\n", "line 2: syntax error"),
        (b"import torch\nname = '\xe9'\n", "line 2 is not valid utf-8"),
        (b"# coding: klingon\n", "unknown encoding: klingon"),
        (b"# coding: rot13\n", "unknown encoding: rot13"),
        (b"x = 1\0", "null bytes"),
        (LEAK.encode("utf-16"), "UTF-16"),
    ],
)
def test_a_bad_file_gives_one_line_and_the_rest_is_checked(workspace, content, message):
    workspace.write("bad.py", content)
    workspace.write("leak.py", LEAK)
    result = workspace.run("check", "--format", "concise")
    (line,) = (line for line in result.out.splitlines() if "bad.py" in line)
    assert line.startswith("error: bad.py: ")
    assert message in line
    assert (result.code, result.out[:11]) == (2, f"leak.py:{LEAK_LINE}:")


@posix_only
def test_broken_links_loops_and_pipes_are_named(workspace):
    os.symlink("gone.py", "broken.py")
    os.symlink("loop.py", "loop.py")
    os.mkfifo("pipe.py")
    workspace.write("leak.py", LEAK)
    report = workspace.report()
    messages = ["a broken symbolic link to gone.py", "a loop of symbolic links", "not a regular file"]
    assert [error["message"] for error in report["errors"]] == messages
    assert (len(report["findings"]), report["summary"]["files_checked"]) == (1, 1)


@posix_only
def test_files_beyond_the_limits_fail_alone_in_four_gigabytes(workspace):
    beyond = {
        "brackets": "x = " + "[" * 5000 + "]" * 5000,
        "methods": "x = y" + ".f()" * 5000,
        "terms": "x = 1" + " + 1" * 20_000,
        "branches": "if x: pass\n" + "elif x: pass\n" * 10_000,
        "signs": "x = " + "-" * 50_000 + "1",
        "size": "x = [" + "1, " * 2_000_000 + "]",
    }
    for name, source in beyond.items():
        workspace.write(f"{name}.py", f"{LEAK}{source}\n")
    workspace.write("leak.py", LEAK)
    script = 'ulimit -v 4000000; exec "$@"'
    run = subprocess.run(
        ["sh", "-c", script, "sh", *COMMAND, "check", "--format=json"], capture_output=True, timeout=120
    )
    report = json.loads(run.stdout)
    assert {error["path"]: "limit" in error["message"] for error in report["errors"]} == {
        f"{n}.py": True for n in beyond
    }
    assert (run.returncode, [found["path"] for found in report["findings"]]) == (2, ["leak.py"])


def test_checking_nothing_is_said_aloud(workspace):
    result = workspace.run("check", "--format", "json")
    assert (result.code, json.loads(result.out)["summary"]) == (0, {"files_checked": 0})
    assert "no Python files or notebooks" in result.err


def test_standard_input_takes_the_settings_of_its_name(workspace):
    workspace.configure('per-file-ignores = { "old/*" = ["TML101"] }\nexclude = ["vendor"]')
    assert workspace.found("-", stdin=LEAK.encode()) == [("<stdin>", LEAK_LINE, "TML101")]
    assert workspace.found("--stdin-filename", "old/a.py", stdin=LEAK.encode()) == []
    assert workspace.found("--stdin-filename", "vendor/a.py", "--force-exclude", stdin=LEAK.encode()) == []
    assert workspace.report("--stdin-filename", "a.ipynb", stdin=notebook(LEAK).encode())["findings"][0]["cell"] == 1
    assert "|     history.append(loss)" in workspace.run("check", "-", stdin=LEAK.encode()).out


def test_output_goes_to_the_file_alone(workspace):
    workspace.write("a.py", LEAK)
    result = workspace.run("check", "--format", "json", "--output", "out/report.json")
    assert (result.code, result.out) == (1, "")
    assert json.loads((workspace.root / "out/report.json").read_text()) == workspace.report()


@posix_only
def test_a_closed_pipe_is_quiet_and_keeps_the_exit_code(workspace):
    workspace.write("a.py", LEAK)
    reader, writer = os.pipe()
    os.close(reader)
    run = subprocess.run([*COMMAND, "check"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (run.returncode, run.stderr) == (1, b"")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_output_to_a_full_disk_is_an_error(workspace):
    workspace.write("a.py", "")
    with open("/dev/full", "wb") as full:
        run = subprocess.run([*COMMAND, "check"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (run.returncode, run.stderr) == (2, "error: cannot write the output: no space left on device\n")


def test_a_terminal_that_cannot_show_a_name_still_gets_the_report(workspace):
    workspace.write("語.py", LEAK)
    run = subprocess.run([*COMMAND, "check"], capture_output=True, env={**os.environ, "PYTHONIOENCODING": "cp1252"})
    assert (run.returncode, run.stdout[:10]) == (1, b"\\u8a9e.py:")


def test_the_checked_code_is_never_imported(workspace):
    for name in ("click", "json", "libcst", "torch", "train"):
        workspace.write(f"{name}.py", "open('ran', 'w')\n" + LEAK)
    assert subprocess.run([*COMMAND, "check"], capture_output=True).returncode == 1
    assert not os.path.exists("ran")


@pytest.mark.parametrize("arguments", [["check"], ["check", "--format", "json"], ["--help"], ["explain", "TML101"]])
def test_a_cached_run_help_and_explain_import_nothing_heavy(workspace, arguments):
    workspace.write("a.py", LEAK)
    workspace.write("requirements.txt", "torch>=2\n")
    workspace.run("check")
    program = (
        "import sys\nfrom torchmemlint.cli import main\ntry: main()\nfinally: print(*sys.modules, file=sys.stderr)"
    )
    loaded = set(
        subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True).stderr.split()
    )
    assert "click" in loaded
    assert not loaded & {"libcst", "torch", "sarif_om", "packaging", "psutil", "pickle", "IPython", "pygls"}
    assert not loaded & {"torchmemlint.engine.analysis", "torchmemlint.server"}


def test_rules_lists_every_page(workspace):
    pages = sorted(page.stem for page in (CHECKOUT / "rules").glob("*.md"))
    assert ["-".join(line.split()[:2]) for line in workspace.run("rules").out.splitlines()] == pages
    listed = json.loads(workspace.run("rules", "--format", "json").out)["rules"]
    assert [f"{rule['code']}-{rule['name']}" for rule in listed] == pages


@pytest.mark.parametrize("word", ["TML101", "tml101", "graph-in-container"])
def test_explain_prints_the_page(workspace, word):
    assert workspace.run("explain", word).out == (CHECKOUT / "rules/TML101-graph-in-container.md").read_text("utf-8")


def test_explain_suggests_a_rule(workspace):
    result = workspace.run("explain", "missing-nograd")
    assert (result.code, result.err) == (2, "error: unknown rule `missing-nograd`; did you mean missing-no-grad?\n")
