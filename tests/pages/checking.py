"""Runs the `check` command on a piece of source text."""

import json
import tempfile
from pathlib import Path

from click.testing import CliRunner

from torchmemlint.cli import main


def invoke(source, *flags):
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "train.py")
        script.write_text(source, encoding="utf-8")
        script.with_name("pyproject.toml").touch()
        arguments = ["check", "--no-cache", "--format", "json", "--exit-zero", *flags, str(script)]
        result = CliRunner().invoke(main, arguments)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)["findings"], script.read_text(encoding="utf-8")


def check_project(files):
    """The findings in a project of several files, given by their paths."""
    with tempfile.TemporaryDirectory() as folder:
        for name, text in {"pyproject.toml": "", **files}.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_text(text, encoding="utf-8")
        result = CliRunner().invoke(
            main, ["check", "--no-cache", "--jobs", "1", "--format", "json", "--exit-zero", folder]
        )
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)["findings"]


def check(source):
    return invoke(source)[0]


def with_safe_fixes(source):
    return invoke(source, "--fix")[1]
