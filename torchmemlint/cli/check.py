"""`torchmemlint check`"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import click

from torchmemlint.cli.output import Output, exit_code, output_flags, resolve_output, say_errors, write_report
from torchmemlint.cli.progress import StatusLine
from torchmemlint.cli.streams import CommandError, emit, say
from torchmemlint.config.configuration import Configuration, parse_torch_version
from torchmemlint.config.selection import Selection, parse_selectors, relative_path
from torchmemlint.config.settings import Overrides
from torchmemlint.engine.checker import Checker
from torchmemlint.engine.discovery import discover, is_excluded_anywhere
from torchmemlint.engine.repeats import with_habits_said_once
from torchmemlint.engine.tasks import Outcome
from torchmemlint.model.errors import ConfigurationError
from torchmemlint.model.findings import FileError, Report
from torchmemlint.reports.escaping import printable
from torchmemlint.reports.wording import counted

_Raw = TypeVar("_Raw")


def _parsed_by(parse: Callable[[_Raw], object]) -> Callable[[click.Context, click.Parameter, _Raw], object]:
    def callback(_context: click.Context, parameter: click.Parameter, value: _Raw) -> object:
        try:
            return None if value in (None, ()) else parse(value)
        except ConfigurationError as error:
            raise CommandError(f"{parameter.opts[0]}: {error}") from None

    return callback


@click.command()
@click.argument("paths", nargs=-1)
@click.option("--fix/--no-fix", default=None, help="Apply the fixes that change no computed value.")
@click.option("--unsafe-fixes/--no-unsafe-fixes", default=None, help="Let --fix and --diff include the other fixes.")
@click.option("--diff", is_flag=True, help="Print the fixes as a patch and change no file.")
@click.option(
    "--select",
    multiple=True,
    metavar="CODES",
    callback=_parsed_by(parse_selectors),
    help="Only these rules: codes, prefixes (TML1) or names, comma-separated.",
)
@click.option("--ignore", multiple=True, metavar="CODES", callback=_parsed_by(parse_selectors), help="Not these rules.")
@click.option(
    "--torch-version",
    metavar="X.Y",
    callback=_parsed_by(parse_torch_version),
    help="Oldest torch that the code must suit.  [default: from the project's requirements]",
)
@click.option("--exclude", multiple=True, metavar="GLOB", help="Pass over matching files and folders.")
@click.option("--force-exclude/--no-force-exclude", default=None, help="Apply exclusions to named paths as well.")
@click.option("--config", metavar="FILE", help="Use this configuration for every file.")
@click.option("--stdin-filename", metavar="NAME", help="Check standard input as if it were this file.")
@click.option("--baseline", metavar="FILE", help="Report only findings that this baseline lacks.")
@click.option("--write-baseline", metavar="FILE", help="Accept the current findings and record them here.")
@click.option("--jobs", "-j", type=click.IntRange(0), metavar="N", help="Most worker processes.  [default: one a core]")
@click.option("--no-cache/--cache", default=None, help="Neither read nor write the cache.")
@click.option("--cache-dir", metavar="FOLDER", help="Where the cache is.  [default: .torchmemlint_cache]")
@click.option("--show-notes/--no-show-notes", default=None, help="Show notes in full, not as one line of counts.")
@click.option("--statistics", is_flag=True, help="Count the findings by rule instead of showing each.")
@click.option("--verbose", "-v", is_flag=True, help="Also say what was dismissed and why, and where analysis gave up.")
@output_flags
def check(paths: tuple[str, ...], **flags: Any) -> None:
    """Find memory problems in PATHS (default ".", or "-" for standard input) without running the code."""
    from_stdin = "-" in paths or flags["stdin_filename"] is not None
    _refuse_contradictions(paths, from_stdin, flags)
    checker = Checker(_overrides(flags))
    names = [flags["stdin_filename"] or "<stdin>"] if from_stdin else paths or ["."]
    named = [os.path.abspath(name) for name in names]
    run = checker.settings.for_run(named)
    output = _output(run, flags)
    if flags["baseline"] and not flags["write_baseline"]:
        checker.baseline(flags["baseline"])  # Fails before the wait rather than after it.

    files, errors = (_from_stdin(checker, named[0]), []) if from_stdin else discover(named, checker.settings)
    if not files and not errors:
        say(f"warning: no Python files or notebooks to check in {', '.join(names)}, or all of them are excluded")
    with StatusLine() as status:
        outcomes = checker.examine(files, run, lambda done, total: status.show(f"Checked {done:,} of {total:,} files"))
    for path, outcome in outcomes.items():
        for problem in outcome.skipped_cells:
            say(f"warning: {relative_path(path, os.getcwd())}: {problem}; the cell was left out")

    unsafe = run.unsafe_fixes if flags["unsafe_fixes"] is None else flags["unsafe_fixes"]
    if flags["diff"]:
        sys.exit(_diff(checker, run, outcomes, errors, unsafe, output))
    if flags["write_baseline"]:
        sys.exit(_write_baseline(checker, outcomes, errors, flags["write_baseline"], output))
    # Fixing standard input changes what standard output carries, so only the command line can ask for that.
    if flags["fix"] or (flags["fix"] is None and run.fix and not from_stdin):
        sys.exit(_fix(checker, run, outcomes, errors, unsafe, output))
    sys.exit(write_report(_report(checker, outcomes, errors), output, checker.contents))


def _report(checker: Checker, outcomes: Mapping[str, Outcome], errors: list[FileError]) -> Report:
    """A traced run judges each place on its own, so only this command folds notes."""
    report = checker.report(outcomes, errors)
    report.findings = with_habits_said_once(report.findings)
    return report


def _refuse_contradictions(paths: tuple[str, ...], from_stdin: bool, flags: Mapping[str, Any]) -> None:
    if from_stdin and set(paths) - {"-", flags["stdin_filename"]}:
        raise CommandError("standard input cannot be checked together with other paths")
    # Either is most likely an unset shell variable, and would pass without checking what was meant.
    if "" in paths or flags["select"] == ():
        raise CommandError("a path is empty" if "" in paths else "--select names no rule")
    if flags["write_baseline"] and (flags["diff"] or flags["fix"]):
        raise CommandError("--write-baseline cannot go with --fix or --diff; fix first, then write the baseline")


def _output(run: Configuration, flags: Mapping[str, Any]) -> Output:
    output = resolve_output(run, flags["format_"], flags["output_file"], flags["fail_on"], flags["exit_zero"])
    # Notes that fail the run have to say where they are.
    by_default = run.show_notes or output.fail_on == "note"
    show_notes = by_default if flags["show_notes"] is None else flags["show_notes"]
    return output._replace(show_notes=show_notes, statistics=flags["statistics"])


def _overrides(flags: Mapping[str, Any]) -> Overrides:
    same_name = {name: flags[name] for name in Overrides._fields if name != "selection"}
    return Overrides(selection=Selection(flags["select"], flags["ignore"] or ()), **same_name)


def _from_stdin(checker: Checker, path: str) -> list[str]:
    checker.contents[path] = sys.stdin.buffer.read() if sys.stdin else b""
    return [] if checker.settings.forces_exclusion(path) and is_excluded_anywhere(path, checker.settings) else [path]


def _fix(
    checker: Checker,
    run: Configuration,
    outcomes: dict[str, Outcome],
    errors: list[FileError],
    unsafe: bool,
    output: Output,
) -> int:
    from torchmemlint.engine.fixing import Fixing

    from_stdin = bool(checker.contents)
    fixing = Fixing(checker, run, outcomes, unsafe, write=not from_stdin)
    fixing.until_stable()
    report = _report(checker, fixing.outcomes, errors + fixing.errors)
    report.summary["fixed"] = fixing.count
    # An editor replaces its buffer with standard output, so that carries the source even when nothing changed.
    for source in checker.contents.values():
        emit(source, sys.stdout)
    return write_report(report, output, checker.contents, sys.stderr if from_stdin else sys.stdout)


def _diff(
    checker: Checker,
    run: Configuration,
    outcomes: dict[str, Outcome],
    errors: list[FileError],
    unsafe: bool,
    output: Output,
) -> int:
    from torchmemlint.edits.diff import unified_diff
    from torchmemlint.engine.fixing import Fixing

    report, sources = _report(checker, outcomes, errors), dict(checker.contents)
    fixing = Fixing(checker, run, dict(outcomes), unsafe, write=False)
    fixing.until_stable()
    report.errors += fixing.errors
    patch = b"".join(
        unified_diff(relative_path(path, os.getcwd()), before, checker.contents[path])
        for path, before in sorted(fixing.originals.items())
    )
    stream = sys.stderr if output.owns_stdout else sys.stdout
    if stream is not None and stream.isatty():
        lines = patch.decode(errors="backslashreplace").replace("\r\n", "\n").expandtabs(4).split("\n")
        emit("\n".join(map(printable, lines)), stream)
    else:
        emit(patch, stream)
    say(f"Would fix {counted(fixing.count, 'finding')} in {counted(len(fixing.originals), 'file')}.")
    return _finish_quietly(report, output, sources)


def _write_baseline(
    checker: Checker, outcomes: dict[str, Outcome], errors: list[FileError], file: str, output: Output
) -> int:
    from torchmemlint.engine.baseline import Baseline

    baseline = Baseline.to_update(file)
    accepted = 0
    for path, outcome in outcomes.items():
        if outcome.error:
            errors.append(FileError(path, outcome.error))
        elif (document := checker.document(path)) is not None:
            findings = checker.selected(path, outcome.findings)
            baseline.record(path, findings, document, checker.settings.overrides.selection)
            accepted += len(findings)
    say(f"Wrote {counted(baseline.write(), 'finding')} to {file}.")
    checked = sum(outcome.error is None for outcome in outcomes.values())
    return _finish_quietly(Report([], errors, {"files_checked": checked, "baselined": accepted}), output, {})


def _finish_quietly(report: Report, output: Output, sources: Mapping[str, bytes]) -> int:
    """Writes the report only if a program or a file is waiting for it."""
    if output.for_machines or output.file is not None:
        return write_report(report, output, sources)
    say_errors(report)
    return exit_code(report, output)
