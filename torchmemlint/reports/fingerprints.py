"""GitHub's `primaryLocationLineHash`, by which code scanning follows an alert from commit to commit."""

from __future__ import annotations

import re
import struct
from collections import Counter

_WINDOW = 100
_BASE = 37
_END_OF_FILE = "\uffff"


def line_hashes(data: bytes, lines: set[int]) -> dict[int, str]:
    """Like `upload-sarif`, reads any file as UTF-8 and counts a BOM as text."""
    text = re.sub(r"\r\n?", "\n", data.decode(errors="replace")).replace(" ", "").replace("\t", "")
    units = (text + _END_OF_FILE + "\0" * _WINDOW).encode("utf-16-le")
    seen: Counter[bytes] = Counter()
    hashes = {}
    start = 0
    for number, line in enumerate(text.split("\n")[: max(lines, default=0)], 1):
        window = units[start : start + 2 * _WINDOW]
        seen[window] += 1
        if number in lines:
            hashes[number] = f"{_hash(window):x}:{seen[window]}"
        start += len(line.encode("utf-16-le")) + 2
    return hashes


def text_hash(text: str) -> str:
    """The same kind of value for a finding whose file cannot be read."""
    return f"{_hash(text.encode('utf-16-le', 'surrogatepass')):x}:1"


def _hash(window: bytes) -> int:
    value = 0
    for (unit,) in struct.iter_unpack("<H", window):
        value = (value * _BASE + unit) % 2**64
    return value
