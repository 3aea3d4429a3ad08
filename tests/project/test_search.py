import pytest

from torchmemlint.sources import search
from torchmemlint.sources.roots import project_root, search_root
from torchmemlint.sources.search import WordSearch


def make(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("step()\n")


@pytest.mark.parametrize(
    ("files", "root", "searched"),
    [
        (["p/src/pkg/a.py", "p/pyproject.toml"], "p", "p"),
        (["p/sub/a.py", "p/sub/setup.py", "p/.git/HEAD"], "p/sub", "p/sub"),
        (["p/pkg/a.py", "p/pkg/setup.py", "p/pkg/__init__.py", "p/.git/HEAD"], "p", "p"),
        (["p/pkg/sub/a.py", "p/pkg/sub/__init__.py", "p/pkg/__init__.py"], "p", "p"),
        (["p/scripts/a.py"], "p/scripts", "p/scripts"),
        (["p/v/site-packages/timm/a.py", "p/.git/HEAD"], "p/v/site-packages", "p/v/site-packages/timm"),
    ],
)
def test_roots(tmp_path, files, root, searched):
    make(tmp_path, *files)
    assert project_root(tmp_path / files[0]) == tmp_path / root
    assert search_root(tmp_path / files[0]) == tmp_path / searched


@pytest.mark.parametrize("earlier_words", [0, 100], ids=["scanning", "indexed"])
def test_finds_whole_names_in_any_encoding(workspace, earlier_words):
    workspace.write("z.py", "\ufeffstep()")
    workspace.write("sub/a.py", "# coding: latin-1\nself.step(étape)\n".encode("latin-1"))
    workspace.write("b.py", "steps = my_step + step2 + éstep")
    workspace.write("ignored.py", "step()")
    workspace.write(".gitignore", "ignored.py")
    words = WordSearch()
    for number in range(earlier_words):
        assert words.files_mentioning(workspace.root, f"word{number}") == []
    assert words.files_mentioning(workspace.root, "step") == [workspace.root / "sub/a.py", workspace.root / "z.py"]
    assert words.files_mentioning(workspace.root, "étape") == [workspace.root / "sub/a.py"]


def test_a_huge_root_is_searched_nearest_the_top(tmp_path, monkeypatch):
    make(tmp_path, "a/b/deep.py", "a/near.py", "z.py")
    monkeypatch.setattr(search, "MAX_MODULES", 2)
    assert WordSearch().files_mentioning(tmp_path, "step") == [tmp_path / "a/near.py", tmp_path / "z.py"]


def test_a_loose_installed_module_has_no_callers_in_other_packages(tmp_path):
    root = tmp_path / "site-packages"
    make(root, "loose.py", "torch/a.py")
    assert WordSearch().files_mentioning(root, "step") == [root / "loose.py"]
