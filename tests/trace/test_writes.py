"""A run that is cut short leaves the files as they were, while the program sees what it wrote."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.trace import file_operations
from tests.trace.running import COMMAND, json_report, trace

SEEDS = int(os.environ.get("FILE_OPERATION_SEEDS", 25))


def snapshot(folder="."):
    def facts(path):
        status = path.lstat()
        return path.is_dir() or (status.st_ino, status.st_mtime_ns, status.st_mode, path.read_bytes())

    return {str(path): facts(path) for path in Path(folder).rglob("*") if "__pycache__" not in path.parts}


def test_random_operations_look_the_same_and_change_nothing(tmp_path, monkeypatch, capfd):
    for side in ("plain", "traced"):
        for seed in range(SEEDS):
            file_operations.populate(tmp_path / side / str(seed))
    words = [file_operations.__file__, str(SEEDS)]
    expected = subprocess.check_output([sys.executable, *words], cwd=tmp_path / "plain", text=True)
    monkeypatch.chdir(tmp_path / "traced")
    before = snapshot()
    trace(*words)
    for seen, right in zip(capfd.readouterr().out.splitlines(), expected.splitlines(), strict=True):
        assert seen == right
    assert snapshot() == before


LIBRARIES = """
import concurrent.futures, io, os, pickle, sqlite3, subprocess, sys
import numpy as np
from safetensors.torch import load_file, save_file
def save_all(value):
    tensor = torch.full((4,), value)
    torch.save(tensor, "last.pt")
    torch.save(tensor, "legacy.pt", _use_new_zipfile_serialization=False)
    save_file({"w": tensor}, "model.safetensors")
    np.save("a.npy", tensor.numpy()), np.savez("a.npz", w=tensor.numpy()), np.savetxt("a.txt", tensor.numpy())
    np.memmap("a.npy", np.float32, "r+", offset=128)[:] = value
    layer = nn.Linear(1, 1)
    nn.init.constant_(layer.bias, value)
    torch.jit.trace(layer, torch.zeros(1)).save("script.pt")
    with sqlite3.connect("study.db") as database:
        database.execute("create table if not exists trials (value)")
        database.execute("insert into trials values (?)", [value])
    subprocess.run([sys.executable, "-c", f"open('child.txt', 'w').write('{value}')"], check=True)
def load_all():
    loaded = [torch.load("last.pt"), torch.load("last.pt", mmap=True), torch.load("legacy.pt")]
    loaded += [load_file("model.safetensors")["w"], np.load("a.npy"), np.load("a.npz")["w"], np.loadtxt("a.txt")]
    loaded += [torch.jit.load("script.pt").bias, [open("child.txt").read()]]
    loaded += [sqlite3.connect("study.db").execute("select max(value) from trials").fetchone()]
    return {float(values[0]) for values in loaded}
"""


@pytest.mark.stacks
@pytest.mark.filterwarnings("ignore")
def test_native_writers_in_a_thread_and_a_child_process(write):
    import runpy

    runpy.run_path(str(write(LIBRARIES + "save_all(1.0)", "first.py")))
    write(
        LIBRARIES
        + """
assert load_all() == {1.0}
concurrent.futures.ThreadPoolExecutor().submit(save_all, 2.0).result()
assert load_all() == {2.0}
os.makedirs("run/2"), os.chdir("run/2"), save_all(3.0)
assert load_all() == {3.0}
assert isinstance(open("a.txt", "rb").raw, io.FileIO) and pickle.loads(pickle.dumps(open)) is open
for step in range(50):
    descend(model(batch()).mean())
"""
    )
    before = snapshot()
    result = trace("train.py")
    assert (result.report.errors, snapshot()) == ([], before)
    writes = {write["path"]: write["action"] for write in result.trace["writes"]}
    assert {path for path in writes if writes[path] == "protected"} == before.keys() - {"first.py", "train.py"}
    assert writes["run/2/last.pt"] == "discarded"


def test_another_programs_files_in_a_new_folder_can_be_removed(write, capfd):
    body = """
        import os, tempfile
        with tempfile.TemporaryDirectory(dir=".") as folder:
            os.system(f"mkdir {folder}/build && touch {folder}/build/kernel.so")
        print(os.listdir())
    """
    write(body, prelude="")
    assert (trace("train.py").trace["writes"], capfd.readouterr().out) == ([], "['train.py']\n")


HALF_WAY = """
import os, time
log, half = open("log.txt", "w"), open("half.pt", "w")
print("traced", file=log, flush=True), print("half", file=half, flush=True)
os.replace("last.pt", "previous.pt")
print(os.getpid(), flush=True)
"""


@pytest.fixture
def job(write):
    Path("log.txt").write_text("weeks of history"), Path("last.pt").write_text("weeks of training")
    return lambda ending: write(HALF_WAY + ending, prelude="")


@pytest.mark.parametrize("ending", ["1 / 0", "os.abort()", "os.kill(os.getpid(), 9)"])
def test_a_crash(job, ending):
    job(ending)
    before = snapshot()
    assert trace("train.py").trace["writes"] == [
        {"path": "half.pt", "action": "discarded"},
        {"path": "last.pt", "action": "protected"},
        {"path": "log.txt", "action": "protected"},
        {"path": "previous.pt", "action": "discarded"},
    ]
    assert snapshot() == before


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != "zombie"
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_trace_leaves_no_job_and_no_change(job, number):
    job("time.sleep(600)")
    before = snapshot()
    with subprocess.Popen([*COMMAND, "trace", "train.py"], stdout=subprocess.PIPE, start_new_session=True) as child:
        pid = int(child.stdout.readline())
        assert Path("log.txt").read_text() == "weeks of history"
        os.killpg(child.pid, number)
        deadline = time.monotonic() + 60
        while is_alive(pid) and time.monotonic() < deadline:
            time.sleep(0.02)
        report = child.stdout.read().decode()
    assert (is_alive(pid), snapshot()) == (False, before)
    assert number == signal.SIGKILL or "last.pt, log.txt" in report


def test_a_timeout_leaves_no_job_and_no_change(job, capfd):
    job("time.sleep(600)")
    before = snapshot()
    result = trace("train.py", timeout=3)
    assert (result.trace["outcome"], is_alive(int(capfd.readouterr().out)), snapshot()) == ("timeout", False, before)
    assert {"path": "last.pt", "action": "protected"} in result.trace["writes"]


@pytest.mark.parametrize(
    ("flags", "writes"),
    [(["--keep-writes"], True), (["--steps", "all"], True), (["--steps=all", "--max-batches=3"], False)],
)
def test_which_runs_write(job, flags, writes):
    job("")
    report = json_report("trace", *flags, "train.py")[1]
    assert (Path("previous.pt").exists(), report["trace"]["writes"] == []) == (writes, writes), json.dumps(report)
