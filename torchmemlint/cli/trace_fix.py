"""The forms of `torchmemlint trace` that run the program more than once: `--fix`, `--diff` and `--budget`."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from dataclasses import replace

from torchmemlint.cli.output import Output, write_report
from torchmemlint.cli.reruns import Reruns
from torchmemlint.cli.streams import emit, say
from torchmemlint.evidence.fit import with_further_runs
from torchmemlint.launcher.job import Job
from torchmemlint.model.capture import Capture
from torchmemlint.model.findings import FileError
from torchmemlint.proof import result
from torchmemlint.proof.fit.fitting import Fitting, calls_for_fitting
from torchmemlint.proof.lab import Interrupted, Lab
from torchmemlint.proof.search import Search
from torchmemlint.reports.escaping import printable
from torchmemlint.reports.proof_text import outline

_SEED = 0
_INTERRUPTED = 130


def announced(job: Job, diff: bool) -> Job:
    """Says what is about to happen, and returns the job seeded."""
    ending = "No file is written." if diff else "Only proved edits are written, at the end."
    say(f"This runs {job.target.name} several times: as it is, then up to four times for each edit. {ending}")
    say("Run 1: unedited")
    return _seeded(job)


def _seeded(job: Job) -> Job:
    # The order of a set of strings can decide what a program computes.
    environment = {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED") or str(_SEED), **job.environment}
    return replace(job, settings=replace(job.settings, seed=_SEED), environment=environment)


def _lab(job: Job, capture: Capture, started: float) -> Lab:
    return Lab(capture, Reruns(job, capture, time.monotonic() - started), job.target.command)


def weighed(job: Job, capture: Capture, started: float) -> Capture:
    """The capture of a run that had a budget or ran out of memory, with what further runs find about its size."""
    lab = _lab(_seeded(job), capture, started)
    if capture.run.outcome == "interrupted" or not calls_for_fitting(lab.first):
        return capture
    say(f"Running {job.target.name} a few more times, to see what it needs and what fits; Ctrl-C skips that.")
    fitting = None
    with contextlib.suppress(Interrupted):
        fitting = Fitting(lab, lab.first)
        fitting.run(tries_edits=False)
    return capture if fitting is None else with_further_runs(capture, fitting.fit)


def prove(job: Job, capture: Capture, started: float, errors: list[FileError], output: Output, diff: bool) -> int:
    """Goes on from the first run, which began at `started`, and returns the exit code."""
    found = result.Result(Search(_lab(job, capture, started), with_notes=output.fail_on == "note"))
    interrupted = False
    try:
        found.find()
    except Interrupted:
        interrupted = True
        found.search.lab.notes.append("The search was interrupted, so no file was changed.")
    writes = not diff and not interrupted
    failures = result.write(found) if writes else []
    report, sources = result.conclusion(found, writes and not failures)
    report.errors += errors + failures
    shows_proof = output.format == "text" or (output.format == "concise" and not report.findings)
    if report.trace and (output.file is not None or not shows_proof):
        for line in outline(report.trace["fix"]):
            say(line)
    if diff and not output.owns_stdout:
        _show_patch(result.patch(found))
    code = write_report(report, output, sources, sys.stderr if diff and not output.for_machines else sys.stdout)
    return _INTERRUPTED if interrupted else code


def _show_patch(patch: bytes) -> None:
    if sys.stdout is not None and sys.stdout.isatty():
        lines = patch.decode(errors="backslashreplace").replace("\r\n", "\n").expandtabs(4).split("\n")
        emit("\n".join(map(printable, lines)), sys.stdout)
    else:
        emit(patch, sys.stdout)
