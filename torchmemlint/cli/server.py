"""`torchmemlint server`"""

from __future__ import annotations

import os

import click

from torchmemlint.config.settings import Overrides


@click.command()
@click.option("--config", metavar="FILE", help="Use this configuration for every file.")
@click.option("--stdio", is_flag=True, hidden=True, expose_value=False, help="Some editors always pass it.")
def server(config: str | None) -> None:
    """Run a language server on standard input and output, for an editor to start."""
    from torchmemlint.server.protocol import serve

    serve(Overrides(config=config and os.path.abspath(config)))
