import os
import shutil
import subprocess
import sys
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.samples import FIXED, LEAK, SETUP, tool
from torchmemlint.engine.cache import Cache
from torchmemlint.engine.examiner import Examiner
from torchmemlint.engine.tasks import Outcome, Task
from torchmemlint.index.store import Store, digest
from torchmemlint.index.workspace import Workspace
from torchmemlint.model.options import Profile

TRAIN = "from helpers import prepare\n" + LEAK.replace("append(loss)", "append(prepare(loss))").replace(
    "    loss.backward()\n", ""
)
KEEPS, DETACHES = "def prepare(value):\n    return value\n", "def prepare(value):\n    return value.detach()\n"
EVALUATE = """\
import torch

def collect(model: torch.nn.Module, loader):
    model.eval()
    outputs = []
    for batch in loader:
        outputs.append(model(batch))
    return outputs
"""
CALLER = "from evaluate import collect\n" + SETUP
VERSIONS = {
    "train.py": [TRAIN, LEAK, FIXED, "def (:", None],
    "helpers.py": [KEEPS, DETACHES, "from inner import prepare\n", None],
    "helpers/__init__.py": [KEEPS, DETACHES, None],
    "inner.py": [KEEPS, DETACHES, None],
    "evaluate.py": [EVALUATE, "\n" + EVALUATE, None],
    "main.py": [
        CALLER + "collect(model, loader)\n",
        CALLER + "with torch.no_grad():\n  collect(model, loader)\n",
        "",
        None,
    ],
    ".gitignore": ["main.py\n", None],
    "requirements.txt": ["torch>=1.13\n", None],
    "pyproject.toml": ['[tool.torchmemlint.frameworks]\ndetaching-calls = ["prepare"]\n', None],
}


@pytest.fixture
def analysed(monkeypatch):
    """The names of the files that the cache did not answer for."""
    names = []
    examine = Examiner.__call__
    monkeypatch.setattr(
        Examiner, "__call__", lambda self, t: names.append(os.path.basename(t.path)) or examine(self, t)
    )
    return names


def levels(workspace, path):
    return [found["level"] for found in workspace.report(path)["findings"]]


def test_a_second_run_analyses_only_what_changed(workspace, analysed):
    workspace.write("a.py", LEAK)
    workspace.write("b.py", "import torch\nx = 1\n")
    first = workspace.report()
    workspace.write("b.py", "import torch\nx = 2\n")
    assert workspace.report() == first
    assert analysed == ["a.py", "b.py", "b.py"]


def test_editing_a_helper_updates_the_finding(workspace):
    workspace.write("train.py", TRAIN)
    workspace.write("helpers.py", DETACHES)
    assert "error" not in levels(workspace, "train.py")
    workspace.write("helpers.py", KEEPS)
    assert "error" in levels(workspace, "train.py")


def test_adding_a_caller_updates_the_finding(workspace):
    workspace.write("evaluate.py", EVALUATE)
    workspace.write("main.py", VERSIONS["main.py"][1])
    assert "error" not in levels(workspace, "evaluate.py")
    workspace.write("another.py", VERSIONS["main.py"][0])
    assert "error" in levels(workspace, "evaluate.py")


EDITS = st.sampled_from([(name, content) for name, contents in VERSIONS.items() for content in contents])


@settings(max_examples=max(20, settings().max_examples // 10))
@given(edits=st.lists(st.tuples(EDITS, st.sampled_from([".", "train.py", "evaluate.py"])), min_size=3, max_size=8))
def test_cached_and_uncached_runs_agree_after_any_edits(workspace, edits):
    def put(name, content):
        if content is None:
            (workspace.root / name).unlink(missing_ok=True)
        else:
            os.utime(workspace.write(name, content), (0, 0))

    shutil.rmtree(".torchmemlint_cache", ignore_errors=True)
    for name, contents in VERSIONS.items():
        put(name, contents[0] if name in ("train.py", "helpers.py", "evaluate.py") else None)
    workspace.report()
    for edit, path in edits:
        put(*edit)
        assert workspace.report(path) == workspace.report(path, "--no-cache")


class TestValidity:
    @pytest.fixture(autouse=True)
    def stored(self, workspace):
        self.folder = str(workspace.root / "cache")
        self.task = Task(str(workspace.write("a.py", "a")))
        files = (str(workspace.write("read.txt", "1")), str(workspace.root / "absent.txt"))
        workspace.write("caller.py", "step()")
        workspace.write("other.py", "x")
        self.outcome = Outcome(digest=digest(b"a"), files=files, searches=((str(workspace.root), "step"),))

    def cache(self):
        store = Store(self.folder)
        return Cache(store, Workspace(store))

    def put(self, meanwhile=lambda: None):
        cache = self.cache()
        cache.begin_analysis()
        meanwhile()
        cache.put(self.task, self.outcome)

    @pytest.mark.parametrize(
        ("name", "content", "valid"),
        [
            ("a.py", "b", False),
            ("read.txt", "2", False),
            ("absent.txt", "", False),
            ("other.py", "step()", False),
            ("sub/new.py", "import a\nstep()", False),
            ("unrelated/new.py", "step()", True),
            ("other.py", "# step()", True),
            ("caller.py", "steps()", False),
            (".gitignore", "caller.py", False),
            ("other.py", "y", True),
            ("caller.py", "step(1)", True),
            ("read.txt", "1", True),
        ],
    )
    def test_after_a_change(self, workspace, name, content, valid):
        self.put()
        workspace.write(name, content)
        assert self.cache().get(self.task) == (self.outcome if valid else None)

    def test_under_other_settings_or_code(self, monkeypatch):
        self.put()
        assert self.cache().get(self.task._replace(profile=Profile((1, 13)))) is None
        monkeypatch.setattr("torchmemlint.index.store._code_stamp", lambda: b"another release")
        assert self.cache().get(self.task) is None

    @pytest.mark.parametrize("name", ["read.txt", "absent.txt", "other.py"])
    def test_nothing_is_stored_if_an_input_changes_during_the_analysis(self, workspace, name):
        self.put(meanwhile=lambda: (time.sleep(0.02), workspace.write(name, "step")))
        assert self.cache().get(self.task) is None


@pytest.mark.parametrize(
    "damage", [lambda data: data[:60], lambda data: data.replace(b'"line":12', b'"line":11'), bytes.upper]
)
def test_a_corrupt_cache_is_only_slower(workspace, analysed, damage):
    workspace.write("a.py", LEAK)
    expected = workspace.report()
    for file in (workspace.root / ".torchmemlint_cache").glob("*/*"):
        file.write_bytes(damage(file.read_bytes()))
    assert workspace.report() == workspace.report() == expected
    assert analysed == ["a.py", "a.py"]


def test_a_cache_that_cannot_be_written_is_only_slower(workspace):
    workspace.write("a.py", LEAK)
    workspace.write(".torchmemlint_cache", "a file in its place")
    result = workspace.run("check")
    assert (result.code, result.err) == (1, "")


@pytest.mark.parametrize("flags", [[], ["--cache-dir", "."]])
def test_git_ignores_the_cache_and_nothing_else(workspace, flags):
    subprocess.run([tool("git"), "init", "-q"], check=True)
    workspace.write("a.py", LEAK)
    workspace.run("check", *flags)
    assert list(workspace.root.rglob("CACHEDIR.TAG"))
    assert subprocess.check_output(["git", "status", "--porcelain"], text=True) == "?? a.py\n"


def test_two_runs_at_once(workspace):
    for number in range(20):
        workspace.write(f"train{number}.py", LEAK)
    command = [sys.executable, "-m", "torchmemlint", "check"]
    runs = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    assert {run.communicate()[0] for run in runs} == {workspace.run("check").out}
