import asyncio
import json
import os
import subprocess
import sys
import venv
import zipfile

import pytest
import pytest_lsp
from lsprotocol import types

from tests.samples import FIXED, LEAK, LEAK_LINE, notebook, posix_only
from tests.server.editing import Editor

pytestmark = [pytest.mark.install, posix_only]


def run(*command):
    return subprocess.run(command, capture_output=True, text=True)


def succeed(*command):
    result = run(*command)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


async def served(command, workspace):
    client = await pytest_lsp.ClientServerConfig([str(command), "server"]).start()
    await client.initialize_session(types.InitializeParams(types.ClientCapabilities()))
    editor = Editor(client)
    found = await editor.found(editor.open((workspace.root / "unsaved.py").as_uri(), LEAK))
    await client.shutdown_session()
    await client.stop()
    return found


def install_and_try(workspace, requirement):
    scripts = workspace.root.parent / "environment/bin"
    venv.create(scripts.parent, symlinks=True)
    succeed(sys.executable, "-m", "pip", "--python", scripts / "python", "install", requirement)
    workspace.write("train.py", LEAK)
    checked = run(scripts / "torchmemlint", "check", "--format", "sarif")
    assert [result["ruleId"] for result in json.loads(checked.stdout)["runs"][0]["results"]] == ["TML101"]
    assert succeed(scripts / "python", "-m", "torchmemlint", "explain", "TML101").startswith("# TML101")
    assert asyncio.run(served(scripts / "torchmemlint", workspace)) == [(LEAK_LINE, "TML101")]
    traced = run(scripts / "torchmemlint", "trace", "--python", sys.executable, "--format", "json", "train.py")
    assert [found["evidence"]["verdict"] for found in json.loads(traced.stdout)["findings"]] == ["confirmed"]
    assert "No module named 'torch'" in run(scripts / "python", "-c", "import torch").stderr


def test_a_wheel_built_from_the_source_distribution(clone, workspace, tmp_path):
    succeed(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", clone)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    package = {path.relative_to(clone).as_posix() for path in (clone / "torchmemlint").rglob("*") if path.is_file()}
    assert shipped == package | {f"torchmemlint/rule_pages/{name}" for name in os.listdir(clone / "rules")}
    install_and_try(workspace, wheel)


def test_an_install_from_git(clone, workspace):
    install_and_try(workspace, f"git+{clone.as_uri()}")


def test_the_hook_under_pre_commit(clone, workspace, monkeypatch, tmp_path):
    def hook(arguments):
        config = {"repos": [{"repo": str(clone), "rev": "v0", "hooks": [{"id": "torchmemlint", "args": arguments}]}]}
        workspace.write(".pre-commit-config.yaml", json.dumps(config))
        succeed("git", "add", ".")
        return run(sys.executable, "-m", "pre_commit", "run")

    monkeypatch.setenv("PRE_COMMIT_HOME", str(tmp_path / "pre-commit"))
    succeed("git", "init", "-q")
    workspace.configure('exclude = ["vendor"]')
    script, lab = workspace.write("my train.py", LEAK), workspace.write("lab.ipynb", notebook(LEAK))
    vendored = workspace.write("vendor/old.py", LEAK)

    failed = hook([])
    assert failed.returncode == 1
    assert "Found 2 warnings in 2 files." in failed.stdout
    assert "files were modified by this hook" in hook(["--fix"]).stdout
    assert (script.read_text(), lab.read_text("utf-8"), vendored.read_text()) == (FIXED, notebook(FIXED), LEAK)
    assert hook([]).returncode == 0
