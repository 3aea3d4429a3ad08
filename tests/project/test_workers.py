import pytest

from tests.samples import EMPTIES_CACHE, FIXED, LEAK, notebook
from torchmemlint.engine import dispatch, workers
from torchmemlint.engine.analysis import Analyzer
from torchmemlint.engine.tasks import Task

FRAGILE = "tests.project.fragile_examiner:make"


def outcomes_of(names, count, **options):
    tasks = [Task(name, data=bytes(number)) for number, name in enumerate(names)]
    outcomes = dict(workers.run_in_workers(tasks, count, FRAGILE, **options))
    return [outcomes[task] for task in tasks]


@pytest.mark.parametrize("count", [1, 3])
def test_a_worker_that_dies_costs_one_file(count):
    names = ["a", "dies", "b", "c", "dies", "dies", "d"]
    outcomes = outcomes_of(names, count)
    assert [outcome.files[0] if outcome.files else "dies" for outcome in outcomes] == names
    assert outcomes[1].error == "the worker process that analysed it died (exit code 139)"
    assert outcomes[1].digest is None


def test_a_worker_that_hangs_is_stopped():
    hung, following = outcomes_of(["hangs", "a"], 2, seconds_per_file=5)
    assert "time limit of 5 seconds" in hung.error
    assert following.files[0] == "a"


def test_a_caller_that_gives_up_does_not_wait_for_a_busy_worker(monkeypatch):
    processes = []
    start = workers.subprocess.Popen
    monkeypatch.setattr(workers.subprocess, "Popen", lambda *a, **k: processes.append(start(*a, **k)) or processes[-1])
    outcomes = workers.run_in_workers([Task("hangs"), Task("a")], 2, FRAGILE)
    next(outcomes)
    outcomes.close()
    codes = [process.poll() for process in processes]
    assert None not in codes
    assert any(codes)


def test_the_output_is_the_same_for_any_number_of_jobs(workspace, monkeypatch):
    for number, source in enumerate([LEAK, FIXED, EMPTIES_CACHE, "def (:"] * 2):
        workspace.write(f"pkg{number % 3}/m{number}.py", source)
    workspace.write("a.ipynb", notebook(LEAK))
    workspace.write("pickle.py", "raise SystemExit('the checked code was imported')")
    started = []
    run = workers.run_in_workers
    monkeypatch.setattr(workers, "run_in_workers", lambda tasks, count: started.append(count) or run(tasks, count))

    small = workspace.run("check", "--no-cache", "--jobs", "3")
    monkeypatch.setattr(dispatch, "BYTES_PER_WORKER", 1)
    assert workspace.run("check", "--no-cache", "--jobs", "1") == small
    assert workspace.run("check", "--no-cache", "--jobs", "3") == small
    assert started == [1, 3]


def test_an_exception_in_the_analysis_costs_one_file_and_is_not_cached(workspace, monkeypatch):
    class Node:
        def __repr__(self):
            raise AssertionError("printing a syntax tree can hang")

    def check(self, path, text, drafts, real=Analyzer.check):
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
