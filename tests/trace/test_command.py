"""`torchmemlint trace` as a command: how the program is run, and how it is ended."""

import json
import os
import signal
import subprocess
import sys
import time
import venv
from pathlib import Path

import psutil
import pytest

from tests.trace.running import COMMAND, CPU_ONLY, command, json_report, trace

torch = pytest.importorskip("torch")

LEAK = """
kept = []
for step in range(50):
    out = model(batch())
    descend(out.mean())
    kept.append(out.square().mean())
"""

SELF_PORTRAIT = """
import json, os, sys
facts = [sys.argv, __name__, __file__, sys.path, sys.stdin.read(), sorted(globals()), "torch" in sys.modules]
print(json.dumps([*facts, os.environ.get("SITE_RAN"), __spec__ and __spec__.name]))
"""

SAVES_ON_EXIT = """
import atexit, os, signal, time
from torch.utils.data import DataLoader
def save(*_): open("checkpoint", "w").write("half-trained")
class Data:
    def __len__(self): return 10_000
    def __getitem__(self, index):
        open(f"{os.getpid()}.pid", "w").close()
        return torch.zeros(128)
if __name__ == "__main__":
    atexit.register(save)
    signal.signal(signal.SIGTERM, save)
    open(f"{os.getpid()}.pid", "w").close()
    kept = []
    try:
        for step, x in enumerate(DataLoader(Data(), 128, num_workers=1, multiprocessing_context="%s")):
            out = model(x)
            descend(out.mean())
            kept.append(out.detach())
            if step == %d:
                open("waiting", "w").close()
                time.sleep(600)
    except BaseException:
        save()
    finally:
        save()
"""


def assert_nothing_is_lost_or_left(report):
    assert Path("checkpoint").read_text() == "trained"
    pids = [int(file.stem) for file in Path().glob("*.pid")]
    assert len(pids) == 2
    assert [pid for pid in pids if psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie"] == []
    assert "kept" in [finding["evidence"]["holder"] for finding in report["findings"]]
    assert report["errors"] == []


@pytest.mark.parametrize("words", [["app/show.py"], ["-m", "app.show"]])
def test_the_program_sees_what_it_sees_under_python(write, words):
    write(SELF_PORTRAIT, "app/show.py", prelude="")
    write("import os\nos.environ['SITE_RAN'] = 'yes'", "site/sitecustomize.py", prelude="")
    environment = {"PYTHONPATH": os.pathsep.join(filter(None, ["site", os.environ.get("PYTHONPATH")]))}
    words = [*words, "--steps", "9", "--", "-m", "--help"]
    plain = subprocess.check_output([sys.executable, *words], input="typed", text=True, env=os.environ | environment)
    result = command("trace", "--steps", "2", *words, input="typed", environment=environment)
    assert json.loads(result.stdout.splitlines()[0]) == json.loads(plain)
    assert json.loads(plain)[-2] == "yes"


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_stopping_runs_none_of_the_programs_saving_code(write, start_method):
    write(SAVES_ON_EXIT % (start_method, -1))
    Path("checkpoint").write_text("trained")
    result, report = json_report("trace", "--keep-writes", "train.py")
    assert (result.returncode, report["trace"]["outcome"]) == (1, "enough")
    assert_nothing_is_lost_or_left(report)


def test_ctrl_c_gives_the_report_so_far(write):
    write(SAVES_ON_EXIT % ("fork", 4))
    Path("checkpoint").write_text("trained")
    arguments = [*COMMAND, "trace", "--keep-writes", "--format", "json", "train.py"]
    with subprocess.Popen(
        arguments, stdout=subprocess.PIPE, start_new_session=True, env=os.environ | CPU_ONLY
    ) as child:
        while not Path("waiting").exists() and child.poll() is None:
            time.sleep(0.05)
        os.killpg(child.pid, signal.SIGINT)
        report = json.loads(child.communicate(timeout=60)[0])
    assert (report["trace"]["outcome"], report["trace"]["steps"]) == ("interrupted", 4)
    assert_nothing_is_lost_or_left(report)


def test_a_timeout_before_the_first_step_is_an_error(write):
    write("import time\ntime.sleep(600)", prelude="")
    result = command("trace", "--timeout", "0.5", "train.py")
    assert result.returncode == 2
    assert "never took a step before the timeout" in result.stdout


@pytest.mark.parametrize(
    ("ending", "message"),
    [("1 / 0", "failed at train.py:15: ZeroDivisionError"), ("__import__('os').abort()", "killed by signal 6")],
)
def test_a_crash_gives_the_report_so_far(write, ending, message):
    write(LEAK + f"    if step == 4: {ending}\n")
    result, report = json_report("trace", "train.py")
    assert result.returncode == 2
    assert message in report["errors"][0]["message"]
    assert "kept" in [finding["evidence"]["holder"] for finding in report["findings"]]


@pytest.mark.parametrize("handler", ["print('saved')", "raise SystemExit(130)"])
def test_a_keyboard_interrupt_that_the_program_handles_is_no_failure(write, handler):
    body = f"""
        import os, signal, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            for step in range(50):
                descend(model(batch()).mean())
                if step == 4:
                    os.kill(os.getpid(), signal.SIGINT), time.sleep(60)
        except KeyboardInterrupt:
            {handler}
    """
    report = trace(write(body), explore=True).report
    assert (report.errors, report.trace["steps"]) == ([], 4)


def test_a_program_with_no_step_is_never_called_clean(write):
    write("print('nothing to do')")
    result = command("trace", "train.py")
    assert result.returncode == 2
    assert "never took a step" in result.stdout
    assert "No leak" not in result.stdout


def test_a_clean_run_says_what_it_measured(write):
    write("for step in range(50):\n    print('from the program')\n    descend(model(batch()).sum())")
    result = command("trace", "--keep-writes", "--max-batches", "3", "train.py")
    assert result.returncode == 0
    for text in ("from the program", "Traced 7 steps of the training loop at train.py:9 on cpu", "The peak", "No leak"):
        assert text in result.stdout
    assert "will reach its own saving code" in result.stderr


def test_a_capture_is_reported_without_torch_or_the_sources(write, tmp_path):
    write("print('from the program')" + LEAK)
    result, report = json_report("trace", "--capture", "out/run.json", "train.py")
    assert "from the program" in result.stderr
    Path("train.py").unlink()
    write("raise ImportError('no torch here')", "laptop/torch.py", prelude="")
    assert json_report("report", "../out/run.json", cwd="laptop")[1] == report
    text = command("report", "../out/run.json", cwd="laptop")
    assert (text.returncode, "kept.append(out.square().mean())" in text.stdout) == (1, True)
    (sarif,) = json.loads(command("report", "--format", "sarif", "out/run.json").stdout)["runs"][0]["results"]
    assert sarif["properties"]["evidence"]["holder"] == "kept"
    assert sarif["fixes"]


def test_another_python_needs_torch_but_not_torchmemlint(write, tmp_path):
    write("import importlib.util\nassert importlib.util.find_spec('torchmemlint') is None" + LEAK)
    venv.create("bare")
    environment = {**CPU_ONLY, "PYTHONPATH": ""}
    arguments = ("trace", "--python", "bare/bin/python", "train.py")
    launcher = [
        sys.executable,
        "-c",
        f"import sys; sys.path[:] = {sys.path}; from torchmemlint.cli import main; main()",
    ]

    def run():
        return subprocess.run([*launcher, *arguments], env=os.environ | environment, capture_output=True, text=True)

    result = run()
    assert result.returncode == 2
    assert f"{tmp_path}/bare/bin/python -m pip install torch" in result.stdout

    (packages,) = Path("bare").glob("lib/*/site-packages")
    for entry in Path(torch.__file__).parents[1].iterdir():
        if "torchmemlint" not in entry.name and entry.suffix != ".pth":
            (packages / entry.name).symlink_to(entry)
    result = run()
    assert (result.returncode, "`kept` keeps 64.0 KiB more" in result.stdout) == (1, True), result


def test_training_in_a_forked_process(write):
    script = write("""
        import multiprocessing
        def main():
            kept = []
            for step in range(5):
                kept.append(model(batch()).detach())
        process = multiprocessing.get_context("fork").Process(target=main)
        process.start()
        process.join()
    """)
    result = trace(script)
    assert (result.leak.evidence.holder, result.record.outcome) == ("kept", "finished")


def test_an_overlaid_script_runs_as_the_original_would(write, capfd):
    script = write(SELF_PORTRAIT.replace("sys.stdin.read(), ", ""), "app/show.py", prelude="")
    trace("app/show.py", "x")
    plain = capfd.readouterr().out
    trace("app/show.py", "x", overlay={str(script): script.read_text() + "print('edited')"})
    assert capfd.readouterr().out == plain + "edited\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["missing.py"], "missing.py: no such file"),
        (["no-such-command"], "no such script or command"),
        (["-m"], "-m needs"),
        (["book.ipynb"], "no such file"),
        (["--steps", "0", "train.py"], "neither a positive number nor 'all'"),
        (["--python", "nowhere", "train.py"], "no such program"),
        (["--capture", "train.py", "train.py"], "is a source file"),
        (["--capture", "train.py/run.json", "train.py"], "cannot make"),
    ],
)
def test_wrong_usage(workspace, arguments, message):
    workspace.write("train.py", "open('ran', 'w')")
    result = workspace.run("trace", *arguments)
    assert (result.code, message in result.err, Path("ran").exists()) == (2, True, False)
