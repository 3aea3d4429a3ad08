import errno
import json
import os
import subprocess
import sys

import pytest

from tests.samples import EMPTIES_CACHE, FIXED, LEAK, LEAK_LINE, notebook, posix_only, tool
from torchmemlint.engine.examiner import Examiner


def accented(source, word="é"):
    return source.replace("history.app", f"print('{word}'); history.app")


SAVED = {
    "bom": lambda source: accented(source).encode("utf-8-sig"),
    "crlf": lambda source: source.replace("\n", "\r\n").encode(),
    "cr": lambda source: source.replace("\n", "\r").encode(),
    "mixed": lambda source: source.replace(")\n", ")\r\n").encode(),
    "tabs": lambda source: source.replace("    ", "\t").encode(),
    "no-final-newline": lambda source: source.rstrip().encode(),
    "form-feeds": lambda source: source.replace("\n\n", "\n\f\n").replace("for ", "\ffor ").encode(),
    "separators": lambda source: accented(source, "\u2028\x85\x1c😀").encode(),
    "latin-1": lambda source: (
        accented(source).replace("import torch\n\n", "# -*- coding: latin-1-unix -*-\nimport torch\n").encode("latin-1")
    ),
    "shift-jis": lambda source: (
        accented(source, "表示")
        .replace("import torch\n\n", "#!/bin/python\n# coding=sjis\nimport torch;")
        .encode("sjis")
    ),
    "lossy-in-libcst": lambda source: (source + "try:\n    pass\nexcept OSError :\n    pass\n").encode(),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_any_saved_form_gives_the_same_finding_and_keeps_every_other_byte(workspace, save):
    name = "my données [v2].py"
    path = workspace.write(name, save(LEAK))
    assert workspace.found(name) == [(name, LEAK_LINE, "TML101")]
    assert workspace.run("check", "--fix").code == 0
    assert path.read_bytes() == save(FIXED)


def test_syntax_that_this_python_lacks_gets_the_finding_and_no_fix(workspace):
    source = LEAK + 'type Pair[T] = tuple[T, T]\nprint(f"{"a"!r }", t"{1}")\n'
    path = workspace.write("a.py", source)
    workspace.run("check", "--fix", "--unsafe-fixes")
    assert path.read_text() == (source if sys.version_info < (3, 14) else source.replace("d(loss)", "d(loss.detach())"))
    workspace.write("a.py", source)
    assert workspace.found() == [("a.py", LEAK_LINE, "TML101")]


def test_a_second_fix_touches_nothing(workspace):
    path = workspace.write("a.py", LEAK)
    assert workspace.report("--fix")["summary"]["fixed"] == 1
    written = path.stat()
    assert workspace.report("--fix")["summary"]["fixed"] == 0
    assert (path.stat().st_ino, path.stat().st_mtime_ns) == (written.st_ino, written.st_mtime_ns)


def test_unsafe_fixes_need_both_flags(workspace):
    path = workspace.write("a.py", EMPTIES_CACHE)
    for flag in ("--fix", "--unsafe-fixes"):
        assert workspace.run("check", flag).code == 1
    assert path.read_text() == EMPTIES_CACHE
    assert workspace.run("check", "--fix", "--unsafe-fixes").code == 0
    assert path.read_text() == FIXED


def test_suppressed_and_deselected_findings_are_not_fixed(workspace):
    sources = {"a.py": LEAK[:-1] + "  # noqa: TML101\n", "b.py": LEAK}
    workspace.configure('per-file-ignores = { "b.py" = ["TML101"] }')
    paths = [workspace.write(*source) for source in sources.items()]
    workspace.run("check", "--fix")
    assert [path.read_text() for path in paths] == list(sources.values())


def test_the_diff_changes_nothing_and_applies_to_what_fix_would_write(workspace):
    subprocess.run([tool("git"), "init", "-q"], check=True)
    forms = {f"sub dir/{name}.py": save for name, save in SAVED.items()} | {"a.ipynb": lambda s: notebook(s).encode()}
    for name, save in forms.items():
        workspace.write(name, save(LEAK))
    result = workspace.run("check", "--diff", "--fix")
    assert (result.code, result.err[:22]) == (1, f"Would fix {len(forms)} findings ")
    assert all((workspace.root / name).read_bytes() == save(LEAK) for name, save in forms.items())
    subprocess.run(["git", "apply", "--whitespace=nowarn"], input=result.raw, check=True)
    assert all((workspace.root / name).read_bytes() == save(FIXED) for name, save in forms.items())


def test_a_machine_format_keeps_the_diff_off_standard_output(workspace):
    workspace.write("a.py", LEAK)
    result = workspace.run("check", "--diff", "--format", "json")
    assert len(json.loads(result.out)["findings"]) == 1
    assert "+    history.append(loss.detach())" in result.err


@pytest.mark.parametrize(("source", "fixed", "code"), [(LEAK, FIXED, 0), (FIXED, FIXED, 0), ("def (:", "def (:", 2)])
def test_standard_input_comes_back_on_standard_output(workspace, source, fixed, code):
    on_disk = workspace.write("a.py", LEAK)
    result = workspace.run("check", "--fix", "--stdin-filename", "a.py", "-", stdin=source.encode())
    assert (result.code, result.out, on_disk.read_text()) == (code, fixed, LEAK)


def test_the_fix_key_applies_to_files_unless_turned_off(workspace):
    workspace.configure("fix = true")
    path = workspace.write("a.py", LEAK)
    assert len(workspace.found("-", stdin=LEAK.encode())) == len(workspace.found("--no-fix")) == 1
    assert (workspace.found(), path.read_text()) == ([], FIXED)


@posix_only
def test_keeps_the_mode_and_writes_through_a_link(workspace):
    target = workspace.write("real/a.py", LEAK)
    target.chmod(0o751)
    os.symlink("real/a.py", "link.py")
    workspace.run("check", "--fix", "link.py")
    assert (target.read_text(), target.stat().st_mode & 0o777, os.path.islink("link.py")) == (FIXED, 0o751, True)


def test_a_read_only_file_is_reported_and_the_rest_is_fixed(workspace):
    locked, other = workspace.write("a.py", LEAK), workspace.write("b.py", LEAK)
    locked.chmod(0o444)
    report = workspace.report("--fix")
    assert report["errors"] == [{"path": "a.py", "message": "not fixed: the file is read-only"}]
    assert (len(report["findings"]), locked.read_text(), other.read_text()) == (1, LEAK, FIXED)


def test_a_full_disk_loses_nothing(workspace, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    path = workspace.write("src/a.py", LEAK)
    monkeypatch.setattr(os, "fsync", full)
    assert workspace.report("--fix")["errors"][0]["message"] == "not fixed: no space left on device"
    assert (path.read_text(), os.listdir("src")) == (LEAK, ["a.py"])


def test_an_edit_made_during_the_run_is_kept(workspace, monkeypatch):
    def examine_then_edit(self, task, real=Examiner.__call__):
        outcome = real(self, task)
        workspace.write("a.py", "# saved meanwhile\n" + LEAK)
        return outcome

    path = workspace.write("a.py", LEAK)
    monkeypatch.setattr(Examiner, "__call__", examine_then_edit)
    report = workspace.report("--fix")
    assert report["errors"][0]["message"] == "not fixed: the file changed during the run"
    assert (report["findings"][0]["line"], path.read_text()) == (LEAK_LINE + 1, "# saved meanwhile\n" + LEAK)
