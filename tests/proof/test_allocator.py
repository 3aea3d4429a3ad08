"""The run with expandable segments, from captures that were made on a GPU."""

from pathlib import Path

import pytest

from torchmemlint.evidence.capture import load
from torchmemlint.proof.lab import Lab
from torchmemlint.proof.result import Result, conclusion
from torchmemlint.proof.search import Search
from torchmemlint.reports.formats import render

CAPTURES = Path(__file__).parents[2] / "fixtures" / "captures"
GIB = 1 << 30


@pytest.fixture(autouse=True)
def _with_no_allocator_options(workspace, monkeypatch):
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)


def capture(name, folder=CAPTURES, **allocator):
    loaded = load([str(folder / f"{name}.json")])
    loaded.run.directory = str(Path.cwd())
    for figure, value in allocator.items():
        setattr(loaded.processes[0].allocator, figure, value)
    return loaded


def tried(first, second):
    environments = []
    search = Search(Lab(first, lambda purpose, request: environments.append(request.environment) or second))
    search.run()
    return search, environments


def test_a_failure_by_fragmentation_goes_away():
    search, environments = tried(capture("fragmentation"), capture("fragmentation_expandable", Path(__file__).parent))
    report, sources = conclusion(Result(search), written=True)
    assert environments == [{"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}]
    assert "expandable_segments:True helps: no longer out of memory" in render(report, "text", sources=sources)
    assert "no longer out of memory" in render(report, "html", sources=sources)
    assert "TML902" in [finding.code for finding in report.findings]


def test_a_failure_that_stays_is_said_to():
    search, _ = tried(capture("fragmentation"), capture("fragmentation", expandable=True))
    assert (search.allocator["helps"], search.allocator["summary"]) == (False, "it still runs out of memory")


@pytest.mark.parametrize(
    ("saved", "expandable", "words"),
    [(2 * GIB, True, "which saves 2.0 GiB"), (1024, True, "too little to matter"), (0, False, "had no effect")],
)
def test_what_it_saved(saved, expandable, words):
    first = capture("variable_lengths")
    reserved = first.processes[0].allocator.max_reserved - saved
    search, _ = tried(first, capture("variable_lengths", max_reserved=reserved, expandable=expandable))
    assert words in search.allocator["summary"]
    assert (search.allocator["helps"], search.allocator["bytes_saved"]) == (saved > GIB, saved)


@pytest.mark.parametrize("variable", ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
def test_the_users_own_options_are_kept(variable, monkeypatch):
    monkeypatch.setenv(variable, "expandable_segments:False,max_split_size_mb:64")
    _, environments = tried(capture("variable_lengths"), capture("variable_lengths"))
    assert environments == [{variable: "max_split_size_mb:64,expandable_segments:True"}]


def test_it_is_not_tried_for_other_failures():
    assert tried(capture("large_batch"), None)[1] == []
