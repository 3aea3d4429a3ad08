import os
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.samples import LEAK, posix_only, tool
from torchmemlint.sources.walk import walk


def walked(root, start="."):
    return sorted(Path(path).relative_to(root).as_posix() for path in walk(os.path.abspath(root / start)))


def test_passes_over_environments_and_tool_folders(workspace):
    kept = ["a.py", "env/cartpole.py", "lab.ipynb", "pkg/dist/__init__.py", "pkg/venv/__init__.py"]
    skipped = [".venv/a.py", "venv/a.py", "py39/lib/a.py", "conda/a.py", "build/lib/a.py", ".ipynb_checkpoints/a.ipynb"]
    for name in [*kept, *skipped, "py39/pyvenv.cfg", "conda/conda-meta/history", "pyproject.toml", ".#a.py", "a.pyi"]:
        workspace.write(name)
    assert walked(workspace.root) == kept


def test_a_named_folder_is_walked_even_if_ignored_or_installed(workspace):
    workspace.write(".venv/.gitignore", "*\n")
    workspace.write(".venv/lib/site-packages/timm/a.py")
    workspace.write(".gitignore", "runs/\n*_pb2.py\n")
    for name in ("runs/b.py", "src/c.py", "src/c_pb2.py"):
        workspace.write(name)
    assert walked(workspace.root, ".venv/lib/site-packages/timm") == [".venv/lib/site-packages/timm/a.py"]
    assert walked(workspace.root, "runs") == ["runs/b.py"]
    assert walked(workspace.root, "src") == ["src/c.py"]


def test_a_named_file_is_checked_whatever_ignores_it(workspace):
    workspace.write(".gitignore", "\ufefftrain\r\nold.py\r\n")
    workspace.configure('exclude = ["train"]')
    workspace.write("train", LEAK)
    workspace.write("old.py", LEAK)
    assert workspace.found() == []
    assert [path for path, *_ in workspace.found("train", "old.py")] == ["old.py", "train"]


@posix_only
def test_links_neither_loop_nor_repeat_a_file(workspace):
    workspace.write("src/a.py", LEAK)
    os.symlink("..", "src/up")
    os.symlink("src/a.py", "alias.py")
    assert [path for path, *_ in workspace.found(".", "src", "src/a.py")] == ["src/a.py"]


FILES = ["a.py", "b.py", "#c.py", "d e.py", "x/a.py", "x/[b].py", "x/y/a.py", "x/y/x/b.py", "y/b.py", "y/a.py/a.py"]
FILES += ["1.py", "y/A.py", "].py", "é.py"]
SEGMENTS = [
    "a.py",
    "x",
    "y",
    "*",
    "**",
    "*.py",
    "?.py",
    "[ab].py",
    "[!a]*",
    "[^a].py",
    r"\[b\].py",
    r"\#c.py",
    "d e.py",
    "***",
    "[[:digit:]]*.py",
    "[[:upper:]]*",
    r"[a\]].py",
    "[",
    "a\\",
]
PATTERNS = st.tuples(
    st.sampled_from(["", "", "!"]),
    st.sampled_from(["", "/"]),
    st.lists(st.sampled_from(SEGMENTS), min_size=1, max_size=3).map("/".join),
    st.sampled_from(["", "", "/", "  "]),
).map("".join)


@pytest.fixture(scope="module")
def repository():
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([tool("git"), "init", "-q", folder], check=True)
        for name in FILES:
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).touch()
        yield Path(folder)


@given(top=st.lists(PATTERNS, max_size=4), nested=st.lists(PATTERNS, max_size=2), local=st.lists(PATTERNS, max_size=1))
def test_ignores_what_git_ignores(repository, top, nested, local):
    (repository / ".git/info").mkdir(exist_ok=True)
    for name, lines in ((".gitignore", top), ("x/.gitignore", nested), (".git/info/exclude", local)):
        (repository / name).write_text("\n".join(lines))
    command = ["git", "-c", f"core.excludesFile={os.devnull}", "ls-files", "-z", "--others", "--exclude-standard"]
    listed = subprocess.run(command, cwd=repository, capture_output=True, text=True, check=True).stdout
    assert walked(repository) == sorted(name for name in listed.split("\0") if name.endswith(".py"))
