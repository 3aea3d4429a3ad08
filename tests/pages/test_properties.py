"""Static verdicts against what the real torch does, and against rewrites that change nothing."""

import os
import random

import pytest
from hypothesis import HealthCheck, given, settings

from tests.pages import measure
from tests.pages.checking import check, check_project, with_safe_fixes
from tests.pages.loops import training_loops
from tests.pages.rewrites import REWRITES, move_helpers, statement_at
from tests.pages.samples import PAGES, TRUTH, example, fixture

EXAMPLES = int(os.environ.get("GENERATED_LOOPS", "300"))
SAMPLES = {name: fixture(name) for name in TRUTH}
SAMPLES |= {f"{code}-{heading}": example(code, heading) for code in PAGES for heading in ("Bad", "Good")}


def for_generated_loops(count):
    seeded = settings(
        max_examples=count, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )
    return lambda test: seeded(given(training_loops())(test))


def bytes_per_step(source):
    return (measure.cpu_peak(source.replace("STEPS = 4", "STEPS = 8")) - measure.cpu_peak(source)) / 4


def verdicts(source):
    """Without TML001, which is about a comment, since the rewrites drop those."""
    found = (each for each in check(source) if each["code"] != "TML001")
    return sorted((statement_at(source, each["line"]), each["code"], each["level"]) for each in found)


def test_an_error_means_that_memory_grows():
    confirmed = []

    @for_generated_loops(EXAMPLES)
    def compare(source):
        if any(each["level"] == "error" for each in check(source)):
            # The smallest activation in these loops has 8 kB; a scalar has 4 or 8 bytes.
            assert bytes_per_step(source) > 1000
            confirmed.append(source)

    compare()
    assert len(confirmed) >= 10


def test_a_safe_fix_changes_no_loss_and_no_parameter():
    compared = []

    @for_generated_loops(EXAMPLES)
    def compare(source):
        if (fixed := with_safe_fixes(source)) != source:
            # As a bool, since pytest would take minutes to show how two lists of parameters differ.
            is_unchanged = measure.outcome(fixed) == measure.outcome(source)
            assert is_unchanged
            assert with_safe_fixes(fixed) == fixed
            compared.append(source)

    compare()
    assert len(compared) >= 10


@for_generated_loops(EXAMPLES // 10)
def test_rewriting_a_generated_loop_changes_no_finding(source):
    expected = verdicts(source)
    for rewrite in REWRITES:
        assert verdicts(rewrite(source)) == expected, rewrite.__name__


@pytest.mark.parametrize("name", SAMPLES)
def test_rewriting_a_sample_changes_no_finding(name):
    expected = verdicts(SAMPLES[name])
    for rewrite in REWRITES:
        assert verdicts(rewrite(SAMPLES[name])) == expected, rewrite.__name__


@pytest.mark.parametrize("name", [name for name, source in SAMPLES.items() if move_helpers(source)])
def test_moving_helpers_to_another_file_changes_no_error_or_warning(name):
    def loud(findings):
        return sorted((each["code"], each["level"]) for each in findings if each["level"] != "note")

    program, helpers = move_helpers(SAMPLES[name])
    assert loud(check_project({"train.py": program, "helpers.py": helpers})) == loud(check(SAMPLES[name]))


@pytest.mark.parametrize("name", TRUTH)
def test_an_unrelated_folder_changes_no_finding(name):
    """It has files of the same names: a copy of the program with its grad off, and two other programs."""

    def own(files):
        found = (each for each in check_project(files) if "/job/" in each["path"])
        return [
            (each["path"].rpartition("/")[2], each["line"], each["code"], each["level"], each["fix"]) for each in found
        ]

    texts = move_helpers(SAMPLES[name]) or [SAMPLES[name]]
    files = dict(zip(["job/train.py", "job/helpers.py"], texts, strict=False))
    unrelated = {
        path.replace("job", "old"): "import torch\ntorch.set_grad_enabled(False)\n" + files[path] for path in files
    }
    others = random.Random(name).sample(sorted(TRUTH), 2)
    unrelated |= {"other/train.py": SAMPLES[others[0]], "other/helpers.py": SAMPLES[others[1]]}
    expected = own(files)
    assert own(files | unrelated) == expected
    assert expected or TRUTH[name]["code"] is None or TRUTH[name]["code"].startswith("TML9")


@pytest.mark.parametrize("name", TRUTH)
def test_the_rewrites_keep_a_program_s_results(name):
    source = rewritten = fixture(name).replace("STEPS = 20", "STEPS = 2")
    for rewrite in REWRITES:
        before, rewritten = rewritten, rewrite(rewritten)
        assert rewritten != before
    assert measure.outcome(rewritten) == measure.outcome(source)


@for_generated_loops(EXAMPLES // 3)
def test_the_generated_loops_run_and_repeat_themselves(source):
    assert measure.outcome(source) == measure.outcome(source)


@pytest.mark.parametrize(("read", "is_safe"), [("kept", False), ("net", True)])
def test_a_reader_behind_a_star_import_makes_a_fix_unsafe(read, is_safe):
    job = (
        "import torch\nnet = torch.nn.Linear(2, 2)\nkept = []\nfor x in torch.utils.data.DataLoader([]):\n"
        "    loss = net(x).sum()\n    loss.backward()\n    kept.append(loss)\n"
    )
    files = {"job.py": job, "middle.py": "from job import *\n", "later.py": f"import middle\nprint(middle.{read})\n"}
    assert [each["fix"]["safe"] for each in check_project(files)] == [is_safe]
