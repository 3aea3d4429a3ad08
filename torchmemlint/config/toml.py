"""TOML on every supported Python, imported only when a file has to be parsed."""

from __future__ import annotations

import sys
from typing import Any


def parse_toml(text: str) -> dict[str, Any]:
    """Raises ValueError with the place and the cause."""
    if sys.version_info >= (3, 11):
        from tomllib import loads
    else:
        from tomli import loads
    try:
        return loads(text)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def table_at(document: object, *keys: str) -> dict[str, Any]:
    """The table under these keys; empty if they lead to nothing or to something else."""
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document if isinstance(document, dict) else {}
