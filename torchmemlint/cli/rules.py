"""`torchmemlint rules`"""

from __future__ import annotations

import json
import sys

import click

from torchmemlint.cli.streams import emit
from torchmemlint.model.catalog import all_rules, is_trace_only


@click.command()
@click.option("--format", "format_", type=click.Choice(("text", "json")), default="text", show_default=True)
def rules(format_: str) -> None:
    """List the rules."""
    known = all_rules()
    if format_ == "json":
        entries = [
            {"code": rule.code, "name": rule.name, "summary": rule.summary, "trace_only": is_trace_only(rule.code)}
            for rule in known
        ]
        emit(json.dumps({"version": 1, "rules": entries}, indent=2) + "\n", sys.stdout)
    else:
        width = max(len(rule.name) for rule in known)
        emit("".join(f"{rule.code}  {rule.name:{width}}  {rule.summary}\n" for rule in known), sys.stdout)
