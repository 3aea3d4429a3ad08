"""The `torchmemlint` command. A subcommand is the attribute of its own name in the module of that name."""

from __future__ import annotations

import os
import sys
from importlib import import_module
from typing import Any

import click

from torchmemlint.engine.collector import collect_rarely
from torchmemlint.model.errors import ConfigurationError
from torchmemlint.version import __version__

_COMMANDS = {
    "check": "Find memory problems without running the code.",
    "trace": "Run a program for a few steps and measure what it keeps.",
    "report": "Render a capture that `trace` saved.",
    "server": "Run a language server, for an editor.",
    "explain": "Show a rule's page.",
    "rules": "List the rules.",
}
_EXIT_INTERRUPTED = 130


class _LazyGroup(click.Group):
    """Imports only the subcommand that runs, and keeps exit code 1 for findings alone."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = getattr(import_module(f"{__name__}.{cmd_name}"), cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        from torchmemlint.cli.streams import CommandError

        try:
            os.getcwd()
        except OSError:
            raise CommandError("the working directory no longer exists") from None
        try:
            return super().invoke(ctx)
        except ConfigurationError as error:
            raise CommandError(str(error)) from None
        except KeyboardInterrupt:
            sys.exit(_EXIT_INTERRUPTED)
        except (click.ClickException, click.Abort, click.exceptions.Exit):
            raise
        except Exception as error:
            import traceback

            traceback.print_exc()
            raise CommandError(f"a bug in torchmemlint {__version__}; please report the traceback above") from error


@click.group("torchmemlint", cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, "-V", "--version", prog_name="torchmemlint", message="%(prog)s %(version)s")
def main() -> None:
    """The linter for PyTorch memory."""


def run() -> None:
    """The command as a process of its own."""
    collect_rarely()
    main()
