"""Memory that is not a growing tensor: on the host, in loader workers, dead, or kept by a notebook."""

import functools
import json

import pytest

from tests.pages.samples import example
from tests.trace.forking import forked
from tests.trace.running import json_report, trace, warnings
from tests.trace.test_exploring import TRAINER

MIB = 1 << 20

NATIVE = "import ctypes; libc = ctypes.CDLL(None)"
FIGURES = "import matplotlib; matplotlib.use('Agg'); import matplotlib.pyplot as plt"
HOST = {
    "arrays": ("import numpy", "kept.append({'grads': numpy.ones(1 << 17)})", "kept"),
    "lists of floats": ("", "kept.append(batch(256).flatten().tolist())", "kept"),
    "a library's global": ("import colorsys; colorsys.log = []", "colorsys.log.append(bytes(1 << 20))", "colorsys.log"),
    "native": (NATIVE, "libc.malloc(1 << 20)", "<a library's own memory>"),
    "figures": (FIGURES, "plt.figure(figsize=(5, 5)).canvas.draw()", "pyplot's open figures"),
}


@pytest.mark.parametrize(("setup", "line", "holder"), HOST.values(), ids=HOST)
def test_host_growth(explored, setup, line, holder):
    result = explored(f"{setup}\nfor step in range(10**9):\n    train()\n    {line}\n", TRAINER)
    finding = result.leak
    assert (finding.code, finding.evidence.holder, result.line(finding)) == ("TML905", holder, line)
    assert finding.evidence.host_bytes_per_step == pytest.approx(MIB, rel=0.15)


@pytest.mark.parametrize(
    ("setup", "line"),
    [
        (FIGURES, "plt.figure(figsize=(5, 5)).canvas.draw(); plt.close()"),
        ("rows = [bytes([i]) * (1 << 20) for i in range(40)]", "kept.append(rows[step])"),
        ("", "kept.append({'step': step, 'loss': 0.5})"),
    ],
    ids=["closed figures", "references to what exists", "small records"],
)
def test_what_only_looks_like_host_growth(explored, setup, line):
    assert explored(f"{setup}\nfor step in range(10**9):\n    train()\n    {line}\n", TRAINER).alone == []


def test_a_profiler_that_is_never_stopped(explored):
    line = "torch.profiler.profile(record_shapes=True).start()"
    result = explored(
        f"{line}\nfor step in range(10**9):\n    for _ in range(20): batch(1) + 1\n    train()\n", TRAINER
    )
    assert (result.leak.code, result.leak.evidence.holder, result.line(result.leak)) == ("TML905", "the profiler", line)


WORKERS = """
class Cached:
    def __init__(self): self.cache = {}
    def __len__(self): return 10**6
    def __getitem__(self, index):
        self.cache[index] = bytes([1]) * (1 << 18)
        return torch.zeros(128)
class Listed:
    def __init__(self): self.rows = [bytes([i % 256]) * 400 for i in range(100_000)]
    def __len__(self): return len(self.rows)
    def __getitem__(self, index):
        return torch.full((128,), float(self.rows[index][0]))
class Clean:
    def __len__(self): return 10**6
    def __getitem__(self, index): return torch.zeros(64, 128)
for x in torch.utils.data.DataLoader(Cached(), 4, num_workers=2):
    descend(model(x).mean())
for x in torch.utils.data.DataLoader(Listed(), 64, shuffle=True, num_workers=2):
    descend(model(x).mean())
for x in torch.utils.data.DataLoader(Clean(), 4, num_workers=2, prefetch_factor=8):
    descend(model(x).mean())
"""


def test_loader_workers(write):
    result = trace(write(WORKERS), explore=True)
    found = {(finding.code, finding.evidence.holder, result.line(finding)[:12]) for finding in result.alone}
    assert found == {("TML906", "dataset.cache", "self.cache[i"), ("TML906", "dataset.rows", "return torch")}
    assert result.alone[0].evidence.host_bytes_per_step == pytest.approx(MIB, rel=0.05)
    assert len(result.record.workers) == 3


OUT_OF_ORDER = f"""{TRAINER}
import multiprocessing, time
steps = multiprocessing.Value("i", 0)
class Uneven:
    def __len__(self): return 64
    def __getitem__(self, index):
        # On each step the last worker hands in one batch ahead, before the batch that is due arrives.
        is_ahead = index % 8 == 7
        while steps.value < min(index // 8 if is_ahead else index, 7):
            time.sleep(0.01)
        time.sleep(0 if is_ahead or index > 7 else 0.15)
        return torch.zeros(2048, 128)
for x in torch.utils.data.DataLoader(Uneven(), None, num_workers=8, prefetch_factor=8):
    descend(model(x).mean())
    steps.value += 1
    if steps.value == 7:
        break
"""


def test_batches_that_wait_for_a_slower_worker_are_no_growth(write):
    result = trace(write(OUT_OF_ORDER))
    assert (result.alone, result.record.counts.total >= 7) == ([], True)


DEAD = {
    "a model that is never read again": (
        "teacher = nn.Linear(4096, 2048)\nteacher(torch.ones(4096))\n{}\nfor step in range(99):\n    train()",
        "del teacher",
        ("teacher", "teacher = nn"),
    ),
    "a traceback": (
        """
def attempt():
    hidden = torch.ones(1 << 23)
    raise ValueError
try:
    attempt()
except ValueError as error:
    last = error
    {}
for step in range(99):
    train()
print(last)""",
        "last = str(error)",
        ("last", "last = error"),
    ),
    "a model that is replaced": (
        """
net = None
for step in range(12):
    if step % 4 == 0:
        {}
        net = nn.Linear(4096, 2048)
    with torch.no_grad():
        net(torch.ones(4096))""",
        "net = None",
        ("net", "net = nn.Lin"),
    ),
    "logits that backward does not need": (
        """
head = nn.Linear(8, 20000)
for step in range(99):
    logits = head(torch.ones(512, 8))
    loss = logits.log_softmax(1)[:, 0].mean()
    {}
    loss.backward()
    optimizer.step()""",
        "del logits",
        ("logits", "loss.backwar"),
    ),
}


@pytest.mark.parametrize(("body", "cure", "expected"), DEAD.values(), ids=DEAD)
def test_dead_memory_and_its_cure(explored, body, cure, expected):
    result = explored(body.format("pass"), TRAINER)
    assert (result.leak.code, result.leak.evidence.holder, result.line(result.leak)[:12]) == ("TML908", *expected)
    assert result.leak.evidence.bytes_held >= 30 * MIB
    assert warnings(explored(body.format(cure), TRAINER).alone) == []


def test_a_model_that_later_code_reads_is_not_dead(explored):
    body = "best = nn.Linear(4096, 2048)\nfor step in range(99):\n    train()\ndef report():\n    print(best)"
    assert explored(body, TRAINER).alone == []


def test_a_notebook(write):
    cells = [
        ("markdown", "# Training"),
        ("code", "%matplotlib inline\n" + TRAINER),
        ("code", "%%time\nfor step in range(10**9):\n    train()"),
        ("code", "\n\nrows = 8192\nmodel(batch(rows))"),
        ("code", "for step in range(20):\n    kept.append(model(batch()).mean())"),
    ]
    notebook = {"nbformat": 4, "cells": [{"cell_type": kind, "source": source} for kind, source in cells]}
    write(json.dumps(notebook), "book/train.ipynb", prelude="")
    result, report = json_report("trace", "--capture", "run.json", "book/train.ipynb")
    found = {
        (f["path"], f["cell"], f["line"], f["code"], f["evidence"]["holder"])
        for f in report["findings"]
        if f["level"] != "note"
    }
    assert found == {("book/train.ipynb", 4, 4, "TML908", "Out[3]"), ("book/train.ipynb", 5, 2, "TML101", "kept")}
    assert (result.returncode, report["trace"]["coverage"]["complete"]) == (1, True)
    assert json_report("report", "run.json")[1] == report


def test_a_notebook_is_not_edited_and_the_report_says_so(write):
    cells = [TRAINER, "for step in range(20):\n    kept.append(model(batch()).mean())"]
    notebook = json.dumps({"nbformat": 4, "cells": [{"cell_type": "code", "source": source} for source in cells]})
    path = write(notebook, "train.ipynb", prelude="")
    result, report = json_report("trace", "--fix", "train.ipynb")
    (edit,) = report["trace"]["fix"]["edits"]
    assert (edit["path"], edit["line"], edit["status"]) == ("train.ipynb:cell 2", 2, "no edit")
    assert ("does not edit notebooks" in edit["summary"], result.returncode, path.read_text()) == (True, 1, notebook)


@pytest.mark.parametrize("code", ["TML905", "TML906", "TML908"])
def test_a_rule_pages_examples(write, code):
    run = functools.partial(trace, explore=True) if code == "TML906" else forked  # Workers report to the launcher.
    bad, good = (run(write(example(code, heading), prelude="")) for heading in ("Bad", "Good"))
    assert (bad.leak.code, warnings(good.alone)) == (code, [])
