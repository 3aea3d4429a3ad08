"""`torchmemlint trace --fix`."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Mapping
from dataclasses import replace

from torchmemlint.cli.output import Output, write_report
from torchmemlint.cli.progress import StatusLine
from torchmemlint.cli.streams import CommandError, emit, say
from torchmemlint.evidence.capture import complete
from torchmemlint.launcher.job import Job, run_job
from torchmemlint.launcher.target import LaunchError
from torchmemlint.model.capture import Capture
from torchmemlint.model.findings import FileError
from torchmemlint.proof import result
from torchmemlint.proof.search import Search
from torchmemlint.proof.trial import Interrupted
from torchmemlint.reports.escaping import printable
from torchmemlint.reports.proof_text import outline

_SEED = 0
_INTERRUPTED = 130
_SHORTEST_PATIENCE_SECONDS = 120
_PATIENCE = 10
"""An edit can make a program hang, so a later run gets this many times as long as the first."""


def announced(job: Job, diff: bool) -> Job:
    """Says what is about to happen, and returns the job seeded."""
    ending = "No file is written." if diff else "Only proved edits are written, at the end."
    say(f"This runs {job.target.name} several times: as it is, then once for each edit. {ending}")
    say("Run 1: unedited")
    # The order of a set of strings can decide what a program computes.
    environment = {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED") or str(_SEED), **job.environment}
    return replace(job, settings=replace(job.settings, seed=_SEED), environment=environment)


class _Rerun:
    def __init__(self, job: Job, first_seconds: float) -> None:
        timeout = job.timeout or max(first_seconds * _PATIENCE, _SHORTEST_PATIENCE_SECONDS)
        quiet = subprocess.DEVNULL
        settings = replace(job.settings, snapshot=None)
        self._job = replace(job, settings=settings, timeout=timeout, stdin=quiet, stdout=quiet, stderr=quiet)
        self._count = 1

    def __call__(self, purpose: str, overlay: Mapping[str, str], environment: Mapping[str, str]) -> Capture:
        self._count += 1
        say(f"Run {self._count}: {purpose}")
        job = replace(self._job, overlay=overlay, environment={**self._job.environment, **environment})
        try:
            with StatusLine() as line:
                return complete(run_job(job, lambda seconds: line.show(f"  running for {seconds} s")), overlay)
        except LaunchError as error:
            raise CommandError(f"{error}; no file was changed") from None


def prove(job: Job, capture: Capture, started: float, errors: list[FileError], output: Output, diff: bool) -> int:
    """Goes on from the first run, which began at `started`, and returns the exit code."""
    search = Search(capture, _Rerun(job, time.monotonic() - started), with_notes=output.fail_on == "note")
    interrupted = False
    try:
        search.run()
    except Interrupted:
        interrupted = True
        search.notes.append("The search was interrupted, so no file was changed.")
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
