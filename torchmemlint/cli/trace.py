"""`torchmemlint trace`."""

from __future__ import annotations

import os
import re
import sys
import time
from dataclasses import replace
from typing import Any

import click
from click.core import ParameterSource

from torchmemlint.cli.output import Output, output_options, write_report
from torchmemlint.cli.progress import Reminder, on_terminal
from torchmemlint.cli.streams import CommandError, say
from torchmemlint.evidence.capture import CaptureError, complete, names_a_folder, save, suspects
from torchmemlint.evidence.report import build_report, files_shown, sources_for
from torchmemlint.launcher.job import Job, run_job
from torchmemlint.launcher.target import LaunchError, find_target
from torchmemlint.model.capture import Capture
from torchmemlint.model.findings import FileError, Report
from torchmemlint.model.fit import parse_size
from torchmemlint.sources.walk import SOURCE_SUFFIXES
from torchmemlint.tracer.settings import DEFAULT_STEPS, DEFAULT_WARMUP, Settings

_STANDARD_ERROR = 2
_NO_GPU = re.compile(
    "not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|deserialize object on a CUDA|no attribute '_cuda_"
    "|Cannot access accelerator|torch.cuda.\\w+Tensor not available"
)
"""How torch's builds fail when they are asked for a GPU and have none."""


class _TraceCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Ends the options at `-m`, as Python does, so that everything after the module is the module's."""
        takes_value = {n for p in self.params if isinstance(p, click.Option) and not p.is_flag for n in p.opts}
        index = 0
        while index < len(args) and args[index].startswith("-") and args[index] not in ("-m", "--"):
            index += 2 if args[index] in takes_value else 1
        if args[index : index + 1] == ["-m"]:
            args = [*args[:index], "--", *args[index:]]
        return super().parse_args(ctx, args)


def _steps(context: click.Context, parameter: click.Parameter, value: str) -> int | None:
    if value == "all":
        return None
    if not value.isdecimal() or int(value) < 1:
        raise click.BadParameter(f"{value!r} is neither a positive number nor 'all'")
    return int(value)


def _budget(context: click.Context, parameter: click.Parameter, value: str | None) -> int | None:
    try:
        return None if value is None else parse_size(value)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _destination(context: click.Context, parameter: click.Parameter, value: str | None) -> str | None:
    """Checked before the run, which may be long."""
    if value is None:
        return None
    if value.lower().endswith(SOURCE_SUFFIXES):
        raise click.BadParameter(f"{value} is a source file")
    if parameter.name == "snapshot" and names_a_folder(value):
        raise click.BadParameter(f"{value} is a folder; name a file")
    folder = os.path.abspath(value if names_a_folder(value) else os.path.dirname(value))
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise click.BadParameter(f"cannot make {folder}: {error.strerror}") from None
    if not os.access(folder, os.W_OK):
        raise click.BadParameter(f"cannot write to {folder}")
    return value


@click.command(cls=_TraceCommand, context_settings={"allow_interspersed_args": False})
@click.argument(
    "program", nargs=-1, type=click.UNPROCESSED, metavar="(SCRIPT | NOTEBOOK | -m MODULE | COMMAND) [ARGS]..."
)
@click.option(
    "--steps",
    default=str(DEFAULT_STEPS),
    metavar="N|all",
    callback=_steps,
    show_default=True,
    help="End after this many steps of the first loop, past the warm-up; 'all' lets the program finish. Without it, "
    "each loop is measured for that long and then shortened, to reach the rest of the program.",
)
@click.option(
    "--warmup",
    type=click.IntRange(min=0),
    default=DEFAULT_WARMUP,
    metavar="N",
    show_default=True,
    help="Steps to leave out of the figures.",
)
@click.option(
    "--max-batches", type=click.IntRange(min=1), metavar="N", help="End every DataLoader pass after N batches."
)
@click.option(
    "--budget",
    metavar="SIZE",
    callback=_budget,
    help="What the job's tensors may take, as 24GiB, 800MiB or bytes. Runs it a few more times, to find its peak and "
    "its largest batch. Default: what the device allows.",
)
@click.option(
    "--keep-writes",
    is_flag=True,
    help="Let a run that is cut short change files. Without it, they are left as they were.",
)
@click.option(
    "--timeout",
    type=click.FloatRange(min=0, min_open=True),
    metavar="SECONDS",
    help="End the program after this long, and report what was measured.",
)
@click.option(
    "--python", metavar="PATH", help="Run the program with this Python, which needs torch but not torchmemlint."
)
@click.option(
    "--capture",
    "capture_name",
    metavar="FILE",
    callback=_destination,
    help="Save the measurements for `torchmemlint report`. A folder gets one file a rank.",
)
@click.option(
    "--snapshot",
    metavar="FILE",
    callback=_destination,
    help="Save the CUDA allocator's raw snapshot for PyTorch's memory viewer.",
)
@click.option(
    "--fix",
    is_flag=True,
    help="Try edits for the confirmed findings, running the program again for each, and write those that cure the "
    "leak, or make the job fit, and leave its results as they were.",
)
@click.option("--diff", is_flag=True, help="As --fix, but print the proved edits as a patch and write nothing.")
@output_options
def trace(
    program: tuple[str, ...],
    output: Output,
    timeout: float | None,
    python: str | None,
    capture_name: str | None,
    fix: bool,
    diff: bool,
    keep_writes: bool,
    **settings: Any,
) -> None:
    """Run a program for a few steps, and name what holds its memory.

    This RUNS the program, though the files that it writes are left as they were. After enough steps it is
    killed, without running its `finally` or `atexit` code. Everything after the script, module or command belongs
    to it.
    """
    if not program:
        raise click.UsageError("name a script, -m MODULE or a command to run")
    has_steps = click.get_current_context().get_parameter_source("steps") is not ParameterSource.DEFAULT
    explores = not has_steps and settings["max_batches"] is None
    if keep_writes and (explores or settings["max_batches"] is not None):
        say("warning: with --keep-writes, epochs end early and the program will reach its own saving code")
    started = time.monotonic()
    try:
        stdout = _STANDARD_ERROR if output.owns_stdout or diff else None
        job = Job(
            find_target(program, python),
            Settings(protect=False if keep_writes else None, explore=explores, **settings),
            timeout,
            stdout=stdout,
            suspects=suspects,
        )
        if fix or diff:
            from torchmemlint.cli import trace_fix  # It loads the parser, which a plain trace may not need.

            job = trace_fix.announced(job, diff)
        elif on_terminal():
            say(f"Running {job.target.name} under the tracer; Ctrl-C ends it and reports.")
        capture = complete(run_job(job, Reminder(job.target.name)))
        if settings["budget"] is not None and _lacked_a_gpu(capture):
            say(f"{job.target.name} asks for a GPU, and there is none. Running it again with the CPU in its place.")
            job = replace(job, settings=replace(job.settings, stand_in=True))
            capture = complete(run_job(job, Reminder(job.target.name)))
    except LaunchError as error:
        raise CommandError(str(error)) from None
    if not fix and not diff and (settings["budget"] is not None or _ran_out_of_memory(capture)):
        from torchmemlint.cli import trace_fix

        capture = trace_fix.weighed(job, capture, started)
    report = build_report(capture)
    if settings["snapshot"] is not None and not capture.run.snapshots:
        say("warning: no snapshot was saved, since the program did not use CUDA")
    unsaved = [] if capture_name is None else _save(capture, capture_name, report)
    if fix or diff:
        sys.exit(trace_fix.prove(job, capture, started, unsaved, output, diff))
    report.errors += unsaved
    sys.exit(write_report(report, output, sources_for(capture)))


def _ran_out_of_memory(capture: Capture) -> bool:
    return any(record.failure and record.failure.fatal for record in capture.processes)


def _lacked_a_gpu(capture: Capture) -> bool:
    return any(record.error and _NO_GPU.search(record.error.message) for record in capture.processes)


def _save(capture: Capture, name: str, report: Report) -> list[FileError]:
    try:
        save(capture, name, files_shown(capture, report))
    except CaptureError as error:
        return [FileError(name, str(error))]
    return []
