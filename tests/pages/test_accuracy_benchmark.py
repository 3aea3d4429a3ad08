"""The accuracy benchmark's bookkeeping, on a repository that the test makes."""

import pytest

from benchmarks import accuracy
from tests.samples import FIXED, LEAK, LEAK_LINE


@pytest.fixture
def run_benchmark(tmp_path, capsys):
    origin, commits = tmp_path / "origin" / "some" / "job", []
    (origin / "src").mkdir(parents=True)
    accuracy.git("init", origin)
    for source in (LEAK, FIXED):
        (origin / "src" / "train.py").write_text(source)
        accuracy.git("-C", origin, "add", ".")
        accuracy.git("-C", origin, "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "Train")
        commits.append(accuracy.git("-C", origin, "rev-parse", "HEAD").decode().strip())

    def run(measure, **lists):
        for name, text in lists.items():
            (tmp_path / f"{name}.tsv").write_text(text.format(*commits).replace(" ", "\t"))
        places = ["--clones", f"{tmp_path}/{{name}}", "--remote", f"{tmp_path}/origin/{{owner}}/{{name}}"]
        return accuracy.main([measure, "--lists", str(tmp_path), *places]), capsys.readouterr().out

    return run


def test_a_bug_is_found_only_on_its_own_lines_and_commit(run_benchmark):
    here = f"src/train.py:{LEAK_LINE}-{LEAK_LINE}"
    rows = [f"held-out some/job {{0}} a {here}", f"held-out some/job {{1}} b {here}"]
    rows += ["held-out some/job {0} b src/train.py:1-3", f"development some/job {{0}} a {here}"]
    _, printed = run_benchmark("recall", bugs="\n".join(["set repo commit kind places", *rows]))
    assert "b: 0 of 2 (0%)\na: 1 of 1 (100%)\nFound 1 of 3 (33%); as an error or warning, 1 of 3" in printed


def test_a_commit_that_only_a_pull_request_has_is_fetched(run_benchmark, tmp_path):
    origin = tmp_path / "origin" / "some" / "job"
    accuracy.git("init", "--bare", tmp_path / "job")
    accuracy.git("-C", origin, "update-ref", "refs/pull/1/head", "HEAD~")
    row = f"held-out some/job {{0}} a src/train.py:{LEAK_LINE}-{LEAK_LINE}"
    assert "Found 1 of 1" in run_benchmark("recall", bugs=f"set repo commit kind places\n{row}")[1]


def test_a_warning_without_a_label_fails_the_run(run_benchmark):
    header = "repo path line code label\n"
    status, printed = run_benchmark("usefulness", applications="set repo commit\nheld-out some/job {0}", labels=header)
    assert status == 1 and printed.startswith(f"?\tsome/job\tsrc/train.py\t{LEAK_LINE}\tTML101")
    status, printed = run_benchmark("usefulness", labels=f"{header}some/job src/train.py {LEAK_LINE} TML101 trivial")
    assert status == 0 and "useful: 0 of 1 (0%)\ntrivial: 1 of 1 (100%)" in printed


def test_no_held_out_repository_was_used_in_development():
    rows = [row for name in ("bugs", "applications") for row in accuracy.read_list(accuracy.LISTS, name)]
    held_out, development = (
        {row["repo"] for row in rows if row["set"] == name} for name in ("held-out", "development")
    )
    assert held_out and development and held_out.isdisjoint(development)
