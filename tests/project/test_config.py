import pytest

from tests.samples import EMPTIES_CACHE, LEAK
from torchmemlint.config.configuration import ConfigurationFinder
from torchmemlint.config.selection import PathPatterns
from torchmemlint.model.options import Declarations


@pytest.fixture
def two_rules(workspace):
    workspace.write("a.py", LEAK)
    workspace.write("tools/deep/b.py", EMPTIES_CACHE)
    return workspace


@pytest.mark.parametrize(
    ("table", "flags", "codes"),
    [
        ("", [], ["TML101", "TML403"]),
        ('select = ["TML1"]', [], ["TML101"]),
        ('ignore = ["graph-in-container"]', [], ["TML403"]),
        ('select = ["TML101", "TML4"]\nignore = ["TML1", "TML4"]', [], ["TML101"]),
        ('select = ["TML1"]', ["--select", "tml403"], ["TML403"]),
        ('ignore = ["TML101"]', ["--select", "ALL"], ["TML101", "TML403"]),
        ('ignore = ["TML101"]', ["--ignore", "TML201, empty-cache-in-loop"], []),
        ('per-file-ignores = { "tools/*" = ["TML4"], "*.ipynb" = ["TML101"] }', [], ["TML101"]),
        ('per-file-ignores = { "b.py" = "ALL" }', ["--select", "TML403"], []),
        ('exclude = ["tools"]', [], ["TML101"]),
        ('exclude = ["tools"]', ["--exclude", "a.*"], []),
        ('exclude = ["tools"]', ["tools"], ["TML403"]),
        ('exclude = ["tools"]', ["tools/deep/b.py", "a.py", "--force-exclude"], ["TML101"]),
        ('exclude = ["tools"]\nforce-exclude = true', ["tools/deep/b.py"], []),
    ],
)
def test_selection_and_exclusion(two_rules, table, flags, codes):
    two_rules.configure(table)
    assert [code for *_, code in two_rules.found(*flags)] == codes


def test_each_file_takes_the_nearest_table_from_any_working_directory(two_rules, monkeypatch):
    two_rules.configure('ignore = ["TML403"]')
    two_rules.write("tools/pyproject.toml", "[project]\nname = 'tools'\n")
    two_rules.write("sub/c.py", EMPTIES_CACHE)
    two_rules.configure("", "sub")
    monkeypatch.chdir("tools")
    assert [path for path, *_ in two_rules.found("..")] == ["../a.py", "../sub/c.py"]


@pytest.mark.parametrize("heading", ["", "[tool.torchmemlint]\n"])
def test_a_named_file_replaces_the_nearest(two_rules, heading):
    two_rules.configure('select = ["TML101"]')
    two_rules.write("lint.toml", f'{heading}select = ["TML403"]')
    assert [code for *_, code in two_rules.found("--config", "lint.toml")] == ["TML403"]


def test_run_wide_keys_yield_to_flags(two_rules):
    two_rules.configure('fail-on = "error"\nformat = "concise"\nno-cache = true')
    configured = two_rules.run("check")
    assert (configured.code, configured.out[:8]) == (0, "a.py:12:")
    assert two_rules.run("check", "--fail-on", "warning").code == 1
    assert not (two_rules.root / ".torchmemlint_cache").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_frameworks_in_a_file_saved_on_windows(workspace, encoding):
    text = '[tool.torchmemlint.frameworks]\r\ntrain-steps = ["fit_batch"]\r\nbackward-calls = ["lib.engine.back"]\r\n'
    workspace.write("pyproject.toml", text.encode(encoding))
    declared = ConfigurationFinder().for_folder(str(workspace.root)).frameworks
    assert declared == Declarations(train_steps=("fit_batch",), backward_calls=("lib.engine.back",))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("fail_on = 'error'", "unknown key `fail_on`; did you mean `fail-on`?"),
        ("select = ['TML199']", "select: unknown rule `TML199`"),
        ("ignore = ['graph-in-contaner']", "did you mean graph-in-container?"),
        ("per-file-ignores = { 'a.py' = ['E501'] }", "per-file-ignores: unknown rule `E501`"),
        ("torch-version = 1.10", "torch-version: expected a version in quotes"),
        ("fix = 'yes'", "fix: expected true or false"),
        ("jobs = true", "jobs: expected a whole number"),
        ("format = 'xml'", "format: expected one of text, concise"),
        ("output = '../elsewhere.txt'", "outside the project"),
        ("frameworks = { train-step = [] }", "frameworks: unknown key `train-step`; did you mean `train-steps`?"),
        ("frameworks = { eval-steps = ['a b'] }", "expected a name or a dotted path"),
        ("select = [", "not valid TOML"),
    ],
)
def test_a_wrong_table_stops_the_run_and_names_the_cause(two_rules, table, message):
    two_rules.configure(table)
    result = two_rules.run("check")
    assert (result.code, result.out) == (2, "")
    assert result.err.startswith("error: pyproject.toml: ")
    assert message in result.err


@pytest.mark.parametrize(
    ("pattern", "covered"),
    [
        *(
            (pattern, True)
            for pattern in ("old", "old/", "src/old", "./src", "/src", "*/old/*", "**/src/**", "src\\old")
        ),
        *((pattern, True) for pattern in ("a[1].py", "src/*.py", "src/**/*.py", "{root}/src/old")),
        *((pattern, False) for pattern in ("ol", "/old", "old/deep", "a1.py", "*.ipynb")),
    ],
)
def test_globs(tmp_path, pattern, covered):
    patterns = PathPatterns(str(tmp_path), (pattern.format(root=tmp_path),))
    assert patterns.covers(str(tmp_path / "src/old/deep/a[1].py")) is covered
