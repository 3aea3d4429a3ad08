"""What `check`, `trace` and `report` share: the output options, writing the report, and the exit code."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import click

from torchmemlint.cli.streams import CommandError, emit, say, wants_color
from torchmemlint.config.configuration import FORMATS, LEVELS, Configuration, ConfigurationFinder
from torchmemlint.model.errors import cause
from torchmemlint.model.findings import SEVERITY, Report
from torchmemlint.reports.formats import describe_error, relative_report, render
from torchmemlint.reports.statistics import statistics
from torchmemlint.reports.wording import remarks
from torchmemlint.sources.walk import SOURCE_SUFFIXES
from torchmemlint.sources.writing import write_atomically


class Output(NamedTuple):
    format: str = "text"
    file: Path | None = None
    fail_on: str = "warning"
    exit_zero: bool = False
    show_notes: bool = True
    statistics: bool = False

    @property
    def for_machines(self) -> bool:
        return self.format not in ("text", "concise")

    @property
    def owns_stdout(self) -> bool:
        """Whether standard output must carry nothing but the report."""
        return self.for_machines and self.file is None


_OPTIONS = (
    click.option("--format", "format_", type=click.Choice(FORMATS), help="Report format.  [default: text]"),
    click.option("--output", "-o", "output_file", metavar="FILE", help="Write the report to this file."),
    click.option(
        "--fail-on",
        type=click.Choice(LEVELS),
        help="Lowest level that gives exit code 1.  [default: warning]",
    ),
    click.option("--exit-zero/--no-exit-zero", default=None, help="Exit with 0 even when there are findings."),
)


def output_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the options as the parameters that `resolve_output` takes."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def output_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the options as one parameter, `output`, completed from the working directory's configuration."""

    @functools.wraps(command)
    def with_output(
        *args: Any,
        format_: str | None,
        output_file: str | None,
        fail_on: str | None,
        exit_zero: bool | None,
        **rest: Any,
    ) -> Any:
        configuration = ConfigurationFinder().for_folder(os.getcwd())
        return command(*args, output=resolve_output(configuration, format_, output_file, fail_on, exit_zero), **rest)

    return output_flags(with_output)


def resolve_output(
    configuration: Configuration,
    format_: str | None,
    output_file: str | None,
    fail_on: str | None,
    exit_zero: bool | None,
) -> Output:
    name = output_file or configuration.output
    if name is not None and name.lower().endswith(SOURCE_SUFFIXES):
        raise CommandError(f"--output {name} would put the report in a source file")
    if name is not None and os.path.isdir(name):
        raise CommandError(f"--output {name} is a folder; name a file")
    return Output(
        format_ or configuration.format,
        None if name in (None, "-") else Path(str(name)),
        fail_on or configuration.fail_on,
        configuration.exit_zero if exit_zero is None else exit_zero,
    )


def exit_code(report: Report, output: Output) -> int:
    """`--exit-zero` forgives findings, never errors."""
    if report.errors:
        return 2
    failing = any(SEVERITY[finding.level] >= SEVERITY[output.fail_on] for finding in report.findings)
    return 1 if failing and not output.exit_zero else 0


def write_report(
    report: Report, output: Output, sources: Mapping[str, bytes] | None = None, stream: TextIO | None = None
) -> int:
    """Writes the report and returns the exit code. `sources` stands in for files on disk, by the findings' paths."""
    stream = stream or sys.stdout
    color = output.file is None and wants_color(stream)
    if output.statistics:
        report.summary["statistics"] = statistics(report.findings)
    text = render(report, output.format, color, sources, output.show_notes)
    if output.file is not None or output.format in ("json", "sarif", "html"):
        say_errors(report)
    if output.format in ("sarif", "github", "html"):  # They have no place for these.
        for line in remarks(relative_report(replace(report, findings=[]))):
            say(line)
    if "omitted" in report.summary:
        say(f"warning: the {report.summary['omitted']:,} least severe findings were left out, to fit GitHub's limits")
    if output.file is not None:
        _write_file(output.file, text.encode(errors="backslashreplace"))
    else:
        emit(text.encode(errors="backslashreplace") if output.for_machines else text, stream)
    return exit_code(report, output)


def say_errors(report: Report) -> None:
    for error in relative_report(Report(errors=report.errors)).errors:
        say(describe_error(error))


def _write_file(path: Path, data: bytes) -> None:
    try:
        # A pipe, a device or a name for an open stream must be written to, not replaced.
        if path.parent in (Path("/dev"), Path("/dev/fd")) or (path.exists() and not path.is_file()):
            with path.open("ab") as file:
                file.write(data)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, data)
    except OSError as error:
        raise CommandError(f"cannot write {path}: {cause(error)}") from None
