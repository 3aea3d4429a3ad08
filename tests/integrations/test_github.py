import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.samples import CHECKOUT, FIXED, LEAK, posix_only, tool

ACTION = yaml.safe_load((CHECKOUT / "action.yml").read_text())
STEPS = {step.get("id"): step for step in ACTION["runs"]["steps"]}
NO_INPUTS = {"PATHS": ACTION["inputs"]["paths"]["default"], "ARGS": "", "FAIL_ON": ""}
NEEDS_LIBRARY = """#!/bin/sh
[ -e "${{LD_LIBRARY_PATH%%:*}}/libpython.so" ] || exit 127
exec "{}" "$@"
"""
EXAMPLES = [
    block
    for page in [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").rglob("*.md"))]
    for block in re.findall(r"```ya?ml\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
]
WORKFLOWS = [block for block in EXAMPLES if "jobs" in yaml.safe_load(block)]


def test_the_documented_workflows_pass_actionlint(workspace):
    # As a local action, ours has its inputs and outputs checked too.
    shutil.copy(CHECKOUT / "action.yml", workspace.root)
    for number, workflow in enumerate(WORKFLOWS):
        workspace.write(f".github/workflows/{number}.yml", re.sub(r"uses: \S+/torchmemlint@\S+", "uses: ./", workflow))
    result = subprocess.run([tool("actionlint")], capture_output=True, text=True)
    assert WORKFLOWS
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_documented_uploads_have_their_permission():
    uploading = [workflow for workflow in WORKFLOWS if re.search("upload-sarif|uses: .*/torchmemlint@", workflow)]
    assert uploading
    assert all("security-events: write" in workflow or "upload: false" in workflow for workflow in uploading)


def test_the_documented_hook_stanzas_name_a_hook_that_exists():
    stanzas = [stanza for stanza in map(yaml.safe_load, EXAMPLES) if "repos" in stanza]
    (hook,) = yaml.safe_load((CHECKOUT / ".pre-commit-hooks.yaml").read_text())
    assert {used["id"] for stanza in stanzas for repo in stanza["repos"] for used in repo["hooks"]} == {hook["id"]}


@pytest.mark.parametrize("name", [name for name, step in STEPS.items() if "run" in step])
def test_the_actions_scripts_are_sound_and_expand_no_expression(name):
    script = STEPS[name]["run"]
    assert "${{" not in script
    result = subprocess.run([tool("shellcheck"), "--shell=bash", "-"], input=script, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def run_step(name, temporary, **variables):
    """The exit code and the outputs of a step, run as a runner would."""
    outputs = temporary / f"{name}-outputs"
    outputs.write_text("")
    assert variables.keys() == STEPS[name]["env"].keys()
    runner = {
        "RUNNER_TEMP": str(temporary),
        "GITHUB_OUTPUT": str(outputs),
        "GITHUB_ACTION_PATH": str(temporary / "action"),
    }
    command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", STEPS[name]["run"]]
    code = subprocess.run(command, env={**os.environ, **runner, **variables}).returncode
    return code, dict(line.split("=", 1) for line in outputs.read_text().splitlines())


@posix_only
@pytest.mark.parametrize(
    ("inputs", "code", "results"),
    [
        ({}, 1, 1),
        ({"PATHS": "my code\nclean.py\n", "FAIL_ON": "never"}, 0, 1),
        ({"PATHS": "clean.py .", "ARGS": "--ignore TML101\n--jobs 1"}, 0, 0),
        ({"PATHS": "$(touch ran); `touch ran` --fix *", "ARGS": "--exclude $(touch${IFS}ran)"}, 2, 0),
        ({"FAIL_ON": "error; touch ran"}, 2, None),
    ],
)
def test_the_action_writes_sarif_before_it_fails(workspace, tmp_path, inputs, code, results):
    workspace.write("my code/train.py", LEAK)
    workspace.write("clean.py", FIXED)
    command = str(Path(sys.executable).with_name("torchmemlint"))
    status, outputs = run_step("check", tmp_path, PYTHON=sys.executable, COMMAND=command, **{**NO_INPUTS, **inputs})
    log = outputs.get("sarif-file")
    assert (status, log and len(json.loads(Path(log).read_text())["runs"][0]["results"])) == (0, results)
    assert run_step("conclude", tmp_path, CODE=outputs["exit-code"])[0] == code
    assert not os.path.exists("ran")


@posix_only
@pytest.mark.install
def test_the_action_installs_itself_with_a_python_that_must_be_shown_its_library(clone, workspace, tmp_path):
    def needing_library(name, program):
        path = workspace.write(f"../toolcache/bin/{name}", NEEDS_LIBRARY.format(program))
        path.chmod(0o755)
        return str(path)

    (tmp_path / "action").symlink_to(clone)
    workspace.write("../toolcache/lib/libpython.so")
    workspace.write("venv.py", "raise SystemExit('the checked code was imported')")
    python = needing_library("python", sys.executable)
    assert subprocess.run([python, "--version"]).returncode == 127
    status, outputs = run_step("install", tmp_path, PYTHON=python)
    assert status == 0
    command = needing_library("torchmemlint", outputs["command"])
    assert run_step("check", tmp_path, PYTHON=python, COMMAND=command, **NO_INPUTS)[1]["exit-code"] == "0"
