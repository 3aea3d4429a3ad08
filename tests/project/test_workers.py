import pytest
from torchmemlint.analysis import Analyzer

from tests.samples import EMPTIES_CACHE, FIXED, LEAK, notebook
from torchmemlint.project import checker, workers
from torchmemlint.project.tasks import Task

FRAGILE = "tests.project.fragile_examiner:make"


@pytest.mark.parametrize("count", [1, 3])
def test_a_worker_that_dies_costs_one_file(count):
    names = ["a", "dies", "b", "c", "dies", "dies", "d"]
    outcomes = workers.run_in_workers([Task(name) for name in names], count, FRAGILE)
    assert [outcome.files[0] if outcome.files else "dies" for outcome in outcomes] == names
    assert outcomes[1].error == "the worker process that analysed it died (exit code 139)"
    assert outcomes[1].digest is None


def test_a_worker_that_hangs_is_stopped():
    hung, following = workers.run_in_workers([Task("hangs"), Task("a")], 2, FRAGILE, seconds_per_file=3)
    assert "time limit of 3 seconds" in hung.error
    assert following.files[0] == "a"


def test_the_output_is_the_same_for_any_number_of_jobs(workspace, monkeypatch):
    for number, source in enumerate([LEAK, FIXED, EMPTIES_CACHE, "def (:"] * 2):
        workspace.write(f"pkg{number % 3}/m{number}.py", source)
    workspace.write("a.ipynb", notebook(LEAK))
    workspace.write("pickle.py", "raise SystemExit('the checked code was imported')")
    started = []
    run = workers.run_in_workers
    monkeypatch.setattr(workers, "run_in_workers", lambda tasks, count: started.append(count) or run(tasks, count))

    small = workspace.run("check", "--no-cache", "--jobs", "3")
    monkeypatch.setattr(checker, "BYTES_PER_WORKER", 1)
    assert workspace.run("check", "--no-cache", "--jobs", "1") == small
    assert workspace.run("check", "--no-cache", "--jobs", "3") == small
    assert started == [1, 3]


def test_an_exception_in_the_analysis_costs_one_file_and_is_not_cached(workspace, monkeypatch):
    class Node:
        def __repr__(self):
            raise AssertionError("printing a syntax tree can hang")

    def check(self, path, text, real=Analyzer.check):
        if path.name == "a.py":
            raise KeyError(Node())
        return real(self, path, text)

    workspace.write("a.py", LEAK)
    workspace.write("b.py", LEAK)
    with monkeypatch.context() as patch:
        patch.setattr(Analyzer, "check", check)
        report = workspace.report()
    assert [found["path"] for found in report["findings"]] == ["b.py"]
    assert "a bug in torchmemlint, please report it: KeyError at test_workers.py" in report["errors"][0]["message"]
    assert len(workspace.found()) == 2
