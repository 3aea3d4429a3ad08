"""What the rule pages say about memory is true of their own examples."""

import re
import subprocess
import sys

import psutil
import pytest

from tests.pages import measure
from tests.pages.samples import PAGES, example, python_blocks, sections

REQUIRED = ["Why", "Bad", "Good", "Levels", "Fix"]
COSTS_NO_MEMORY = {"TML001", "TML403"}
# Their examples change the CUDA allocator for the whole process.
OWN_PROCESS = {"TML902", "TML904"}
HOST_MEMORY = {"TML311", "TML312", "TML905", "TML906"}
MEASURED = sorted(PAGES.keys() - COSTS_NO_MEMORY - OWN_PROCESS - HOST_MEMORY)
MIB = 2**20


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def peak(request):
    return {"cpu": measure.cpu_peak, "cuda": measure.cuda_peak}[request.param]


def run_alone(source):
    return subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("code", PAGES)
def test_page_has_the_common_shape(code):
    title, _, summary, blank, *_ = PAGES[code].read_text(encoding="utf-8").splitlines()
    assert title == "# " + PAGES[code].stem.replace("-", " ", 1)
    assert summary.endswith(".") and not blank
    assert [heading for heading in sections(code) if heading in REQUIRED] == REQUIRED
    assert example(code, "Bad") != example(code, "Good")


@pytest.mark.parametrize("code", MEASURED)
def test_bad_example_costs_memory_and_good_example_does_not(code, peak):
    bad, good = example(code, "Bad"), example(code, "Good")
    if peak is measure.cuda_peak and "cuda" not in bad:
        pytest.skip("the example keeps host memory")
    if "torchmetrics" in bad:
        pytest.importorskip("torchmetrics")
    good_peak = peak(good)
    assert peak(bad) > max(1.25 * good_peak, good_peak + MIB / 2)
    # Some good examples keep a small result from each step.
    assert good_peak <= 1.02 * peak(good.replace("range(20)", "range(10)"))


@pytest.mark.filterwarnings("ignore:More than 20 figures")
def test_figures_stay_until_they_are_closed(monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    plt = pytest.importorskip("matplotlib.pyplot")

    def canvas_bytes(heading):
        measure.run(example("TML311", heading))
        kept = sum(plt.figure(number).canvas.buffer_rgba().nbytes for number in plt.get_fignums())
        plt.close("all")
        return kept

    assert canvas_bytes("Bad") > 8 * MIB
    assert canvas_bytes("Good") == 0


@pytest.mark.skipif(sys.platform != "linux", reason="the example's class reaches its workers by fork")
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_each_worker_fills_its_own_cache():
    def workers_bytes(heading):
        others = set(psutil.Process().children())
        namespace, _ = measure.run(example("TML312", heading))
        own = sum(worker.memory_full_info().uss for worker in set(psutil.Process().children()) - others)
        del namespace["loader"]
        return own

    data_set = 128 * 3 * 256 * 256 * 4
    bad = workers_bytes("Bad")
    assert bad > 1.5 * data_set
    # A worker also has its own copy of each page of the test process that it writes to.
    assert bad - workers_bytes("Good") > data_set / 2


def test_accumulating_in_parts_lowers_the_peak():
    bad, good = (example("TML904", heading).replace("2**18", "2**14") for heading in ("Bad", "Good"))
    assert measure.cpu_peak(bad) > 4 * measure.cpu_peak(good)


@pytest.mark.gpu
def test_out_of_memory_example_fails_and_its_remedy_fits():
    assert "CUDA out of memory" in run_alone(example("TML904", "Bad")).stderr
    good = run_alone(example("TML904", "Good"))
    assert good.returncode == 0, good.stderr


@pytest.mark.gpu
def test_fragmentation_example_strands_memory_and_its_remedy_does_not():
    report = "print(torch.cuda.memory_reserved() / torch.cuda.memory_allocated())"
    bad, good = (float(run_alone(example("TML902", heading) + report).stdout) for heading in ("Bad", "Good"))
    assert bad > 1.8
    assert good < 1.2


TEACHING = [
    pytest.param(block, id=f"{code}-{index}")
    for code in PAGES
    for heading, text in sections(code).items()
    if heading not in REQUIRED
    for index, block in enumerate(python_blocks(text))
]


@pytest.mark.parametrize("block", TEACHING)
def test_teaching_example_passes_its_own_assertion(block):
    assert re.search(r"^assert ", block, flags=re.MULTILINE)
    measure.run(block)
