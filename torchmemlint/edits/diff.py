"""A change as a patch that `git apply` and `patch -p1` take, whatever the file's encoding and line ends."""

from __future__ import annotations

import difflib
import io
import os
import re


def unified_diff(name: str, before: bytes, after: bytes) -> bytes:
    old, new = io.BytesIO(before).readlines(), io.BytesIO(after).readlines()
    lines = difflib.diff_bytes(difflib.unified_diff, old, new, _label(f"a/{name}"), _label(f"b/{name}"))
    return b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)


def _label(name: str) -> bytes:
    """Quoted as git does it."""
    raw = os.fsencode(name)
    escaped = re.sub(rb'[\x00-\x1f\x7f"\\]', lambda match: b"\\%03o" % match[0][0], raw)
    if escaped != raw:
        return b'"' + escaped + b'"'
    return raw + b"\t" if b" " in raw else raw
