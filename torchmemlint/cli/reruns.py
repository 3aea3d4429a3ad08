"""Running the traced job again, quietly, for a proof or to see what fits."""

from __future__ import annotations

import subprocess
from dataclasses import replace

from torchmemlint.cli.progress import StatusLine
from torchmemlint.cli.streams import CommandError, say
from torchmemlint.evidence.capture import complete
from torchmemlint.launcher.job import Job, repeating, run_job
from torchmemlint.launcher.target import LaunchError
from torchmemlint.model.capture import Capture
from torchmemlint.proof.trial import Request
from torchmemlint.sources.reading import decode_module

_SHORTEST_PATIENCE_SECONDS = 120
_PATIENCE = 10
"""An edit can make a program hang, so a later run gets this many times as long as the first."""
_SECONDS_TO_GO_ON = 60
"""How much longer than the first run a run to the program's end may take, unless `--timeout` says otherwise."""


class Reruns:
    def __init__(self, job: Job, first: Capture, first_seconds: float) -> None:
        quiet = subprocess.DEVNULL
        job = replace(
            job, settings=replace(job.settings, snapshot=None, protect=True), stdin=quiet, stdout=quiet, stderr=quiet
        )
        patience = max(first_seconds * _PATIENCE, _SHORTEST_PATIENCE_SECONDS)
        self._short = replace(repeating(job, first), timeout=job.timeout or patience)
        whole = replace(job.settings, steps=None, max_batches=None, explore=False)
        self._whole = replace(job, settings=whole, timeout=job.timeout or first_seconds + _SECONDS_TO_GO_ON)
        self._count = 1

    def __call__(self, purpose: str, request: Request) -> Capture:
        self._count += 1
        say(f"Run {self._count}: {purpose}")
        job = self._whole if request.whole else self._short
        overlay = {path: decode_module(data) for path, data in request.edited.items()}
        command = tuple(request.arguments.get(index, word) for index, word in enumerate(job.target.command))
        job = replace(
            job,
            target=replace(job.target, command=command),
            settings=replace(job.settings, trial={**request.observe, "whole": request.whole}),
            overlay=overlay,
            environment={**job.environment, **request.environment},
        )
        try:
            with StatusLine() as line:
                return complete(run_job(job, lambda seconds: line.show(f"  running for {seconds} s")), overlay)
        except LaunchError as error:
            raise CommandError(f"{error}; no file was changed") from None
