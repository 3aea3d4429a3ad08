"""The rules as their Markdown pages describe them: the source of `explain`, `rules` and SARIF help."""

from __future__ import annotations

import os
import re
from functools import cache
from typing import NamedTuple

UNUSED_SUPPRESSION = "TML001"

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


class Rule(NamedTuple):
    code: str
    name: str
    summary: str
    """One sentence."""
    sections: dict[str, str]
    """Markdown by heading, such as "Why"."""
    page: str
    """The whole page."""


def is_trace_only(code: str) -> bool:
    return code.startswith("TML9")


@cache
def rule_names() -> dict[str, str]:
    """Names by code, in order. They come from the pages' file names, so that a cached run opens no page."""
    pages = (re.fullmatch(r"(TML\d+)-(.+)\.md", name) for name in sorted(os.listdir(_pages_folder())))
    return {page[1]: page[2] for page in pages if page}


def rule_name(code: str) -> str:
    """The code stands in for a rule that this version lacks, as in a capture from a later one."""
    return rule_names().get(code, code)


def code_for(code_or_name: str) -> str | None:
    wanted = code_or_name.strip().lower().replace("_", "-")
    return next((code for code, name in rule_names().items() if wanted in (code.lower(), name)), None)


@cache
def find_rule(code_or_name: str) -> Rule | None:
    code = code_for(code_or_name)
    return None if code is None else _read_page(code)


def all_rules() -> list[Rule]:
    return [_read_page(code) for code in rule_names()]


def unknown_rule_message(text: str) -> str:
    from difflib import get_close_matches

    spelled = text.upper() if text.upper().startswith("TML") else text.lower()
    close = get_close_matches(spelled, [*rule_names(), *rule_names().values()], n=1)
    hint = f"did you mean {close[0]}?" if close else "`torchmemlint rules` lists them"
    return f"unknown rule `{text}`; {hint}"


def _pages_folder() -> str:
    installed = os.path.join(_PACKAGE, "rule_pages")
    return installed if os.path.isdir(installed) else os.path.join(os.path.dirname(_PACKAGE), "rules")


def _read_page(code: str) -> Rule:
    name = rule_names()[code]
    with open(os.path.join(_pages_folder(), f"{code}-{name}.md"), encoding="utf-8") as file:
        page = file.read()
    introduction, *parts = re.split(r"^## (.+)\n", page, flags=re.MULTILINE)
    summary = introduction.partition("\n")[2].strip().partition("\n\n")[0]
    sections = {heading.strip(): body.strip() for heading, body in zip(parts[::2], parts[1::2], strict=True)}
    return Rule(code, name, " ".join(summary.split()), sections, page)
