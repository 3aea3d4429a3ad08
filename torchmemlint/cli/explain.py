"""`torchmemlint explain`"""

from __future__ import annotations

import sys

import click

from torchmemlint.cli.streams import CommandError, emit, wants_color
from torchmemlint.model.catalog import find_rule, unknown_rule_message


@click.command()
@click.argument("code_or_name", metavar="CODE|NAME")
def explain(code_or_name: str) -> None:
    """Show a rule's page: why it matters, a bad and a good example, and its fix."""
    rule = find_rule(code_or_name)
    if rule is None:
        raise CommandError(unknown_rule_message(code_or_name))
    emit(_for_terminal(rule.page) if wants_color(sys.stdout) else rule.page, sys.stdout)


def _for_terminal(markdown: str) -> str:
    lines = []
    in_code = False
    for line in markdown.split("\n"):
        if line.startswith("```"):
            in_code = not in_code
        elif in_code:
            lines.append(click.style(f"    {line}", fg="cyan"))
        else:
            lines.append(click.style(line.lstrip("# "), bold=True) if line.startswith("#") else line)
    return "\n".join(lines)
