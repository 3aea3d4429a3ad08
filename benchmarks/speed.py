"""Times `torchmemlint check` beside torch-preflight, a bare libcst parse and Python's own start-up.

Every figure is a ratio of two measurements from this run. It needs a POSIX system and two idle cores.
"""

import argparse
import json
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.releases import RELEASES, add_downloads_option, copy_as_project, count_lines, fetch, python_files

PEER = "torch-preflight==0.5.0"
BARE_PARSE = """
import json, pathlib, sys, libcst
files = list(pathlib.Path(sys.argv[1]).rglob("*.py"))
for file in files:
    libcst.parse_module(file.read_bytes())
print(json.dumps({"summary": {"files_checked": len(files)}}))
"""
LOOP_HEAD = """\
import torch


def train(loader):
    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    history = []
    for batch in loader:
        hidden0 = model(batch)
"""
LOOP_BLOCK = """\
        hidden{new} = model(hidden{old}).relu()
        if hidden{new}.mean() > {new}:
            hidden{new} = hidden{new} / 2
        history.append(hidden{new}.norm().item())
"""
LOOP_TAIL = """\
        hidden{last}.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        history.append(hidden{last}.abs().mean())
"""


class Cost(NamedTuple):
    wall: float
    cpu: float
    peak_mib: float
    """Of the largest single process."""


class Row(NamedTuple):
    work: str
    measured: str
    value: float
    target: float
    unit: str = "x"
    higher_is_better: bool = False

    def __str__(self) -> str:
        met = self.value >= self.target if self.higher_is_better else self.value <= self.target
        bound = "at least" if self.higher_is_better else "at most"
        result = f"{self.value:.3g}{self.unit}" if self.value < 100 else f"{self.value:.0f}{self.unit}"
        target = f"{bound} {self.target:g}{self.unit}"
        return f"| {self.work} | {self.measured} | {result} | {target} | {'yes' if met else 'no'} |"


class Bench:
    def __init__(self, scratch: Path, repeats: int) -> None:
        self.scratch = scratch
        self.repeats = repeats
        self.findings = 0
        """How many the last check reported."""

    def run(self, command: list[str], checks: Path | None = None, checkout: Path | None = None) -> Cost:
        """Runs a command once. With `checks`, its JSON report must account for every Python file there.

        `checkout` is another version of torchmemlint to run, with a cache of its own.
        """
        environment = {**os.environ, "TORCHMEMLINT_CACHE_DIR": str(self.scratch / ("other" if checkout else "cache"))}
        environment |= {"PYTHONPATH": str(checkout)} if checkout else {}
        # Otherwise every run would pay for compiling the tool itself.
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        with tempfile.TemporaryFile() as output:
            start = time.perf_counter()
            process = subprocess.Popen(command, stdout=output, cwd=self.scratch, env=environment)
            _, status, usage = os.wait4(process.pid, 0)
            wall = time.perf_counter() - start
            process.returncode = os.waitstatus_to_exitcode(status)
            output.seek(0)
            printed = output.read()
        if process.returncode not in ((0, 1) if checks and printed else (0,)):
            raise SystemExit(f"exit {process.returncode} from {command}")
        if checks:
            report, present = json.loads(printed), len(python_files(checks))
            self.findings = len(report.get("findings", ()))
            failures = report.get("errors") or report.get("failures")
            if failures or report["summary"]["files_checked"] != present:
                raise SystemExit(f"{command} checked {report['summary']['files_checked']} of {present}: {failures}")
        peak_mib = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        return Cost(wall, usage.ru_utime + usage.ru_stime, peak_mib)

    def check(self, path: Path, *flags: str, checkout: Path | None = None) -> Cost:
        command = [sys.executable, "-m", "torchmemlint", "check", "--format", "json", *flags, str(path)]
        return self.run(command, path, checkout)

    def cold(self, path: Path, jobs: int = 1) -> Cost:
        return self.check(path, "--no-cache", "--jobs", str(jobs))

    def importing(self, module: str) -> Cost:
        return self.run([sys.executable, "-c", f"import {module}"])

    def medians(self, *measurements: Callable[[], Cost]) -> list[Cost]:
        """Takes the measurements in turn, so that a busy moment falls on all of them alike."""
        rounds = [[measure() for measure in measurements] for _ in range(self.repeats)]
        return [Cost(*map(statistics.median, zip(*costs, strict=True))) for costs in zip(*rounds, strict=True)]


def ratio(work: str, top: float, bottom: float, target: float, higher_is_better: bool = False) -> Row:
    return Row(work, f"{top:.3f} s / {bottom:.3f} s", top / bottom, target, "x", higher_is_better)


def install_peer(downloads: Path) -> Path:
    environment = downloads / PEER.replace("==", "-")
    program = environment / "bin" / "torch-preflight"
    if not program.exists():
        print(f"installing {PEER}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", str(environment)], check=True)
        subprocess.run([str(environment / "bin" / "pip"), "install", "--quiet", PEER], check=True)
    return program


def against_peers(bench: Bench, peer: Path, packages: list[Path]) -> Iterator[Row]:
    def rows(work: str, theirs: float, ours: float, parse: float) -> Iterator[Row]:
        yield ratio(f"{work}, cold, CPU time: torch-preflight / ours", theirs, ours, 8, higher_is_better=True)
        yield ratio(f"{work}, cold, CPU time: ours / libcst parse", ours, parse, 2.5)

    times = []
    for package in packages:
        theirs = bench.run([str(peer), "check", "--jobs", "1", "--format", "json", str(package)], package)
        bare_parse = [sys.executable, "-c", BARE_PARSE, str(package)]
        ours, parse = bench.medians(partial(bench.cold, package), partial(bench.run, bare_parse, package))
        times.append((theirs.cpu, ours.cpu, parse.cpu))
        yield from rows(f"{package.name} ({count_lines(package):,} lines)", *times[-1])
    if len(packages) > 1:
        lines = sum(map(count_lines, packages))
        yield from rows(f"all {len(packages)} ({lines:,} lines)", *map(sum, zip(*times, strict=True)))


def cached(bench: Bench, package: Path) -> Iterator[Row]:
    bench.check(package)
    ours, click = bench.medians(lambda: bench.check(package), lambda: bench.importing("click"))
    yield ratio(f"{package.name} ({count_lines(package):,} lines), cached / `import click`", ours.wall, click.wall, 3)


def large_project(bench: Bench, package: Path) -> Iterator[Row]:
    one, two = bench.cold(package, jobs=1), bench.cold(package, jobs=2)
    work = f"{package.name} ({count_lines(package):,} lines)"
    yield ratio(f"{work}, cold: one core / two", one.wall, two.wall, 1.7, higher_is_better=True)
    peaks = f"{one.peak_mib:.0f} MiB with one job, {two.peak_mib:.0f} with two"
    yield Row(f"{work}, peak of any process", peaks, max(one.peak_mib, two.peak_mib), 1024, " MiB")


def edited_file(bench: Bench, package: Path, baseline: Path | None) -> Iterator[Row]:
    # Chosen by rule rather than by hand; a file without torch or a loop would be too easy.
    candidates = [
        file for file in python_files(package) if all(word in file.read_bytes() for word in (b"nn.Module", b" for "))
    ]
    file = min(candidates, key=lambda candidate: abs(count_lines(candidate) - 500))
    work = f"{file.relative_to(package.parent)} ({count_lines(file)} lines)"
    bench.check(file)

    def check_after_edit(checkout: Path | None = None) -> Cost:
        with file.open("a", encoding="utf-8") as text:
            text.write(f"edited_at = {time.time_ns()}\n")
        return bench.check(file, checkout=checkout)

    edited, libcst = bench.medians(check_after_edit, lambda: bench.importing("libcst"))
    yield ratio(f"{work}, edited, warm / `import libcst`", edited.wall, libcst.wall, 3)
    if baseline is not None:
        bench.check(file, checkout=baseline)
        edited, before = bench.medians(check_after_edit, partial(check_after_edit, baseline))
        yield ratio(f"{work}, edited, warm / the baseline's", edited.wall, before.wall, 3)


def training_script(blocks: int) -> str:
    body = "".join(LOOP_BLOCK.format(old=index, new=index + 1) for index in range(blocks))
    return LOOP_HEAD + body + LOOP_TAIL.format(last=blocks)


def scaling(bench: Bench, size: int) -> Iterator[Row]:
    def project(files: int, blocks: int) -> Path:
        folder = bench.scratch / f"generated_{files}_{blocks}"
        folder.mkdir(exist_ok=True)
        for index in range(files):
            text = training_script(blocks).replace("def train(", f"def train_{index}(")
            (folder / f"script_{index}.py").write_text(text, encoding="utf-8")
        return folder

    smallest = project(1, 1)
    for work, small, large in (
        (f"{10 * size} files / {size}", project(size, 20), project(10 * size, 20)),
        (f"functions of {40 * size:,} lines / {4 * size}", project(10, size), project(10, 10 * size)),
    ):
        start, once, tenfold = bench.medians(*(lambda path=path: bench.cold(path) for path in (smallest, small, large)))
        # Start-up would hide growth that is worse than linear.
        yield ratio(f"{work}, CPU time less start-up", tenfold.cpu - start.cpu, once.cpu - start.cpu, 12)
    yield _more_findings(bench, smallest, 2 * size)


def _more_findings(bench: Bench, smallest: Path, count: int) -> Row:
    """In one file, where work that each finding repeats over the whole file would show."""
    files = []
    for functions in (count, 10 * count):
        scripts = (training_script(1).replace("def train(", f"def train_{index}(") for index in range(functions))
        files.append(bench.scratch / f"findings_{functions}" / "train.py")
        files[-1].parent.mkdir()
        files[-1].with_name("pyproject.toml").touch()
        files[-1].write_text("\n\n".join(scripts), encoding="utf-8")
    start, once, tenfold = bench.medians(*(partial(bench.cold, path) for path in (smallest, *files)))
    if bench.findings != 10 * count:
        raise SystemExit(f"expected {10 * count} findings, one in each function, and got {bench.findings}")
    work = f"{10 * count:,} findings in a file / {count}, CPU time less start-up"
    return ratio(work, tenfold.cpu - start.cpu, once.cpu - start.cpu, 11)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small inputs and no repeats: tries the benchmark out")
    parser.add_argument(
        "--only", action="append", choices=["peers", "cached", "large", "edited", "scaling"], help="repeatable"
    )
    parser.add_argument(
        "--peers-on", action="append", choices=list(RELEASES), help="releases for the side-by-side rows; repeatable"
    )
    parser.add_argument("--baseline", type=Path, help="a checkout of an earlier version, to time an edited file beside")
    add_downloads_option(parser)
    options = parser.parse_args()
    if options.baseline is not None:
        options.baseline = options.baseline.resolve()
        if not (options.baseline / "torchmemlint" / "__main__.py").exists():
            parser.error(f"{options.baseline} is not a checkout of torchmemlint")
    small, middle, large = "stable-baselines3", "accelerate", "transformers"
    if options.quick:
        middle = large = small

    # The peer skips any path through a folder named like an environment, so all inputs are copied to a plain one.
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder).resolve(), repeats=1 if options.quick else 3)

        def copy(name: str) -> Path:
            shutil.rmtree(bench.scratch / name, ignore_errors=True)
            return copy_as_project(fetch(name, options.downloads), bench.scratch / name)

        def peers() -> Iterator[Row]:
            # The peer alone would take half an hour on the largest.
            names = options.peers_on or ([small] if options.quick else [name for name in RELEASES if name != large])
            return against_peers(bench, install_peer(options.downloads), [copy(name) for name in dict.fromkeys(names)])

        parts = {
            "peers": peers,
            "cached": lambda: cached(bench, copy(middle)),
            "large": lambda: large_project(bench, copy(large)),
            "edited": lambda: edited_file(bench, copy(large), options.baseline),
            "scaling": lambda: scaling(bench, 15 if options.quick else 50),
        }
        print(f"Python {platform.python_version()}, {platform.system()} {platform.machine()}, {os.cpu_count()} cores")
        print("\n| Work | Measured | Result | Target | Met |\n|---|--:|--:|--:|---|")
        for part in options.only or parts:
            for row in parts[part]():
                print(row, flush=True)


if __name__ == "__main__":
    main()
