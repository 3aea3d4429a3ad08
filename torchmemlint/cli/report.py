"""`torchmemlint report`."""

from __future__ import annotations

import sys

import click

from torchmemlint.cli.output import Output, output_options, write_report
from torchmemlint.cli.streams import CommandError
from torchmemlint.evidence.capture import CaptureError, load
from torchmemlint.evidence.report import build_report, sources_for


@click.command()
@click.argument("captures", nargs=-1, required=True, metavar="CAPTURE...")
@output_options
def report(captures: tuple[str, ...], output: Output) -> None:
    """Show a capture that `trace --capture` saved. It needs neither torch nor the sources.

    Several files, or a folder of them, are merged as the ranks of one job.
    """
    try:
        capture = load(captures)
        # Rendering is the first to read some fields. Nothing is written until all of it is done.
        code = write_report(build_report(capture), output, sources_for(capture))
    except CaptureError as error:
        raise CommandError(str(error)) from None
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise CommandError(f"{', '.join(captures)}: the capture is damaged ({error!r})") from None
    sys.exit(code)
