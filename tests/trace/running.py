"""Ways to run the tracer, and to read what it found."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from msgspec.structs import replace

from torchmemlint.evidence.capture import complete, suspects
from torchmemlint.evidence.report import build_report
from torchmemlint.launcher.job import Job, run_job
from torchmemlint.launcher.target import find_target
from torchmemlint.tracer.settings import Settings

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "fixtures"
COMMAND = [sys.executable, "-m", "torchmemlint"]
CPU_ONLY = {"CUDA_VISIBLE_DEVICES": ""}

BATCH = 128 * 128 * 4
PRELUDE = """\
import torch
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 128))
def batch(rows=128): return torch.randn(rows, 128)
def descend(loss):
    model.zero_grad()
    loss.backward()
"""


class Traced:
    def __init__(self, capture, variables=None):
        self.capture = capture
        self.variables = variables
        self.report = build_report(capture)
        self.trace = self.report.trace
        self.record = capture.processes[0] if capture.processes else None
        # What the run shows by itself, whatever the static rules find.
        self.alone = build_report(replace(capture, static=[])).findings

    @property
    def leak(self):
        (finding,) = warnings(self.alone)
        return finding

    def line(self, finding):
        return Path(finding.path).read_text().splitlines()[finding.line - 1].strip()


def warnings(findings):
    return [finding for finding in findings if finding.level != "note"]


def trace(*words, environment=CPU_ONLY, overlay=None, timeout=300, **settings):
    job = Job(
        find_target(list(map(str, words))), Settings(**settings), timeout, overlay or {}, environment, suspects=suspects
    )
    result = Traced(complete(run_job(job), overlay))
    assert [problem for record in result.capture.processes for problem in record.problems] == []
    return result


def command(*arguments, environment=CPU_ONLY, **options):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=300,
        **options,
    )


def json_report(*arguments, **options):
    result = command(arguments[0], "--format", "json", *arguments[1:], **options)
    assert result.stdout, result.stderr
    return result, json.loads(result.stdout)


def marked(path, mark):
    return {number for number, line in enumerate(Path(path).read_text().splitlines(), 1) if re.search(mark, line)}
