from dataclasses import replace

import pytest

from tests.samples import notebook
from torchmemlint.model.findings import Edit, Evidence, FileError, Finding, Fix, FlowStep, Report

SOURCE = "for x in data:\n\tloss = net(x)\n\tstep()\n\tstep()\n\tlog('損失😀'); kept.append(loss)\n"


@pytest.fixture
def finding(workspace):
    path = str(workspace.write("src/my café.py", SOURCE))
    helper = str(workspace.write("net.py", "def net(x):\n    return layer(x)\n"))
    return Finding(
        "TML101",
        "error",
        "`kept` keeps `loss` and its graph.",
        path,
        *(5, 14, 5, 31),
        cost="Activations pile up.",
        advice="Detach it.",
        flow=(FlowStep(helper, 2, "the graph starts here"), FlowStep(path, 2, "returned"), FlowStep(path, 5, "kept")),
        fix=Fix(True, "Add `.detach()`", (Edit(5, 30, 5, 30, ".detach()"),)),
    )


@pytest.fixture
def confirmed(finding):
    summary = "`kept` keeps 2.0 GiB more on cuda:0 each step"
    return replace(finding, evidence=Evidence("confirmed", "kept", "cuda:0", 2**31, 0, 2**33, (0, 1), summary))


@pytest.fixture
def in_notebook(workspace, finding):
    path = str(workspace.write("a.ipynb", notebook(("markdown", "x"), SOURCE, ensure_ascii=True)))
    fix = replace(finding.fix, edits=(replace(finding.fix.edits[0], cell=2),))
    return replace(finding, path=path, cell=2, flow=(FlowStep(path, 2, "starts", 2),), fix=fix)


@pytest.fixture
def everything(finding, confirmed, in_notebook):
    gone = Finding("TML901", "note", "Grows {0} [a](b).", "/another/machine.py", 3, 1, 3, 9)
    return Report([finding, confirmed, in_notebook, gone], [FileError("old.py", "syntax error")], {"files_checked": 3})
