"""Keeping users' text as text in each place where some characters have a meaning."""

from __future__ import annotations

import re


def printable(text: str) -> str:
    """One line in which control characters, direction overrides and undecodable bytes are spelled out."""
    if not text.isprintable():
        text = "".join(char if char.isprintable() else _spelled_out(char) for char in text)
    # A GitHub Actions runner obeys these in any step's output.
    return text.replace("##[", "##\\[")


def annotation_message(text: str) -> str:
    return "%0A".join(printable(line).replace("%", "%25") for line in text.split("\n"))


def annotation_property(text: str) -> str:
    text = text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")
    return printable(text.replace(":", "%3A").replace(",", "%2C"))


def sarif_message(text: str) -> str:
    """SARIF reads `[text](target)` as a link and `{0}` as a placeholder; other brackets stay as they are."""
    text = printable(text).replace("{", "{{").replace("}", "}}")
    return re.sub(r"([\\\[\]])", r"\\\1", text) if "](" in text else text


def _spelled_out(char: str) -> str:
    return " " if char in "\t\xa0\u3000" else char.encode("unicode_escape").decode("ascii")
