import shutil
import subprocess

import pytest

from tests.samples import CHECKOUT, tool

PUBLISHED = ("torchmemlint", "rules", "pyproject.toml", "README.md", ".pre-commit-hooks.yaml", ".gitignore")


@pytest.fixture(autouse=True)
def _quick_and_separate_installs(monkeypatch):
    monkeypatch.setenv("PIP_COMPILE", "false")
    monkeypatch.setenv("PIP_DISABLE_PIP_VERSION_CHECK", "true")
    monkeypatch.delenv("PYTHONPATH", raising=False)


@pytest.fixture(scope="session")
def clone(tmp_path_factory):
    """What an install needs of the working tree, committed and tagged in a repository of its own."""
    folder = tmp_path_factory.mktemp("clone")
    for name in PUBLISHED:
        if (CHECKOUT / name).is_dir():
            shutil.copytree(CHECKOUT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(CHECKOUT / name, folder)
    git = [tool("git"), "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Release"], ["tag", "v0"]):
        subprocess.run([*git, *arguments], cwd=folder, check=True)
    return folder
