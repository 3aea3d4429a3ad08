"""truth.json is right about the runnable fixtures."""

import re

import pytest

from tests.pages import measure
from tests.pages.samples import FIXTURES, PAGES, TRUTH, fixture

# The first needs no program; the others need a CUDA allocator or a budget.
WITHOUT_FIXTURE = {"TML001", "TML902", "TML904", "TML907"}
# These are measured on their pages' examples alone.
WITHOUT_FIXTURE |= {"TML308", "TML309", "TML310", "TML311", "TML312", "TML905", "TML906", "TML908"}


def test_truth_covers_every_script_and_every_rule():
    assert {path.name for path in FIXTURES.glob("*.py")} == TRUTH.keys()
    assert {truth["code"] for truth in TRUTH.values()} - {None} == PAGES.keys() - WITHOUT_FIXTURE
    for name, truth in TRUTH.items():
        assert set(re.findall(r"# EXPECT: (\w+)", fixture(name))) == {truth["code"]} - {None}, name
        assert name.startswith("clean_") == (truth["code"] is None)


def growth(name, peak):
    short, long = (peak(fixture(name).replace("STEPS = 20", f"STEPS = {steps}")) for steps in (4, 8))
    # While cat runs, the old tensor and the new one are both alive.
    copies = 2 if TRUTH[name]["code"] == "TML304" else 1
    return (long - short) / 4 / copies


@pytest.mark.parametrize("name", TRUTH)
def test_bytes_per_step_on_the_cpu(name):
    assert growth(name, measure.cpu_peak) == pytest.approx(TRUTH[name]["bytes_per_step"], abs=16)


@pytest.mark.gpu
@pytest.mark.parametrize("name", TRUTH)
def test_bytes_per_step_on_cuda(name):
    # CUDA rounds every tensor, scalars too, up to 512 bytes.
    assert growth(name, measure.cuda_peak) == pytest.approx(TRUTH[name]["bytes_per_step"], rel=0.02, abs=512)
