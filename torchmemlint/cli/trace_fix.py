"""`torchmemlint trace --fix`."""

from __future__ import annotations

import os
import sys
import time
from dataclasses import replace

from torchmemlint.cli.output import Output, write_report
from torchmemlint.cli.reruns import Reruns
from torchmemlint.cli.streams import emit, say
from torchmemlint.launcher.job import Job
from torchmemlint.model.capture import Capture
from torchmemlint.model.findings import FileError
from torchmemlint.proof import result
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
    # The order of a set of strings can decide what a program computes.
    environment = {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED") or str(_SEED), **job.environment}
    return replace(job, settings=replace(job.settings, seed=_SEED), environment=environment)


def prove(job: Job, capture: Capture, started: float, errors: list[FileError], output: Output, diff: bool) -> int:
    """Goes on from the first run, which began at `started`, and returns the exit code."""
    search = Search(Lab(capture, Reruns(job, capture, time.monotonic() - started)), with_notes=output.fail_on == "note")
    interrupted = False
    try:
        search.run()
    except Interrupted:
        interrupted = True
        search.lab.notes.append("The search was interrupted, so no file was changed.")
    writes = not diff and not interrupted
    failures = result.write(search) if writes else []
    report, sources = result.conclusion(search, writes and not failures)
    report.errors += errors + failures
    shows_proof = output.format == "text" or (output.format == "concise" and not report.findings)
    if report.trace and (output.file is not None or not shows_proof):
        for line in outline(report.trace["fix"]):
            say(line)
    if diff and not output.owns_stdout:
        _show_patch(result.patch(search))
    code = write_report(report, output, sources, sys.stderr if diff and not output.for_machines else sys.stdout)
    return _INTERRUPTED if interrupted else code


def _show_patch(patch: bytes) -> None:
    if sys.stdout is not None and sys.stdout.isatty():
        lines = patch.decode(errors="backslashreplace").replace("\r\n", "\n").expandtabs(4).split("\n")
        emit("\n".join(map(printable, lines)), sys.stdout)
    else:
        emit(patch, sys.stdout)
