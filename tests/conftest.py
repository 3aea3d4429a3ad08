import io
import json
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("OMP_NUM_THREADS", "1")
for name in ("FORCE_COLOR", "NO_COLOR"):
    os.environ.pop(name, None)

_patient = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("seeded", derandomize=True, **_patient)
settings.register_profile("thorough", max_examples=3000, **_patient)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))

STATIC_FOLDERS = ("analysis", "cli", "fixes", "project", "reports", "server")
STACKS = ("accelerate", "diffusers", "lightning", "monai", "peft", "transformers")


def pytest_addoption(parser):
    parser.addoption("--static", action="store_true", help="run only the folders whose tests need no torch")


def pytest_ignore_collect(collection_path, config):
    if config.getoption("--static") and collection_path.parent == Path(__file__).parent:
        return collection_path.name not in STATIC_FOLDERS or None
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("stacks") and not all(map(find_spec, STACKS)):
        # CI installs them, so there a missing one must not pass for a skip.
        (pytest.fail if os.environ.get("TORCHMEMLINT_REQUIRE_TOOLS") else pytest.skip)("needs `scripts/test --stacks`")


@pytest.fixture(scope="session", autouse=True)
def _cache_outside_the_checkout(tmp_path_factory):
    os.environ["TORCHMEMLINT_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


class Result(NamedTuple):
    code: int
    raw: bytes
    err: str

    @property
    def out(self):
        return self.raw.decode()


class Workspace:
    """A repository in a temporary folder, which is the working directory, and the command run in this process."""

    def __init__(self, root, monkeypatch):
        self.root = root
        self._monkeypatch = monkeypatch

    def write(self, name, content=""):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def configure(self, table, folder="."):
        self.write(f"{folder}/pyproject.toml", f"[tool.torchmemlint]\n{table}\n")

    def run(self, *arguments, stdin=b""):
        from torchmemlint.cli import main

        out, err = io.BytesIO(), io.BytesIO()
        with self._monkeypatch.context() as patch:
            for name, buffer in (("stdin", io.BytesIO(stdin)), ("stdout", out), ("stderr", err)):
                patch.setattr(sys, name, io.TextIOWrapper(buffer, "utf-8", newline="", write_through=True))
            with pytest.raises(SystemExit) as ending:
                main(list(map(str, arguments)), prog_name="torchmemlint")
            return Result(ending.value.code, out.getvalue(), err.getvalue().decode())

    def report(self, *arguments, **options):
        result = self.run("check", "--format", "json", *arguments, **options)
        assert result.raw, result.err
        return json.loads(result.out)

    def found(self, *arguments, **options):
        """(path, line, code) of each finding in a run with no errors."""
        report = self.report(*arguments, **options)
        assert report["errors"] == []
        return [(finding["path"], finding["line"], finding["code"]) for finding in report["findings"]]


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    root = tmp_path / "repository"
    (root / ".git").mkdir(parents=True)
    monkeypatch.chdir(root)
    monkeypatch.delenv("TORCHMEMLINT_CACHE_DIR")
    return Workspace(root, monkeypatch)
