"""Reading and decoding Python source the way the interpreter does."""

from __future__ import annotations

import codecs
import errno
import json
import os
import stat
import tokenize
from pathlib import Path

from torchmemlint.model.errors import UnreadableSource, cause

MAX_FILE_BYTES = 256 * 1024 * 1024
"""Generous because notebooks hold their outputs; the analysis has a far lower limit on code."""


def is_notebook(path: str | Path) -> bool:
    return os.fspath(path).lower().endswith(".ipynb")


def read_bytes(path: str | Path, limit: int = MAX_FILE_BYTES) -> bytes:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise UnreadableSource("not a regular file")
        if status.st_size > limit:
            raise UnreadableSource(f"larger than the size limit of {limit >> 20} MiB")
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise UnreadableSource("a loop of symbolic links") from None
        if error.errno == errno.ENOENT and os.path.islink(path):
            raise UnreadableSource(f"a broken symbolic link to {os.readlink(path)}") from None
        raise UnreadableSource(cause(error)) from None
    except ValueError:
        raise UnreadableSource("not a valid file name") from None


def read_optional(path: str | Path, limit: int = MAX_FILE_BYTES) -> bytes | None:
    try:
        return read_bytes(path, limit)
    except UnreadableSource:
        return None


def declared_encoding(data: bytes) -> str:
    """The codec of a module's bytes after any BOM, by PEP 263. Raises UnreadableSource."""
    # The interpreter allows an author's name in that codec above the declaration; `detect_encoding` does not.
    lines = (line.decode(errors="replace").encode() for line in data[:4096].splitlines(keepends=True))
    try:
        return tokenize.detect_encoding(lines.__next__)[0].removesuffix("-sig")
    except SyntaxError as error:
        raise UnreadableSource(f"its `# coding:` line is wrong ({error})") from None


def normalize_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def decode_module(data: bytes) -> str:
    """A module's text without its BOM and with every line end as "\\n"."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise UnreadableSource("saved as UTF-16, which Python cannot run; save it as UTF-8")
    if b"\0" in data:
        raise UnreadableSource("contains null bytes, so it is not Python source")
    encoding = declared_encoding(data)
    body = data.removeprefix(codecs.BOM_UTF8)
    try:
        return normalize_newlines(body.decode(encoding))
    except UnicodeDecodeError as error:
        line = len((body[: error.start] + b".").splitlines())
        raise UnreadableSource(
            f"line {line} is not valid {encoding} (byte 0x{body[error.start]:02x}); "
            "save the file as UTF-8 or declare its encoding in a `# coding:` line"
        ) from None
    except (LookupError, UnicodeError):
        raise UnreadableSource(f"its `# coding:` line is wrong (unknown encoding: {encoding})") from None


def read_module_text(path: Path) -> str | None:
    """A module's text as the analysis expects it; None if the file is absent or unreadable."""
    try:
        return decode_module(read_bytes(path))
    except UnreadableSource:
        return None


def decode_settings(data: bytes) -> str:
    """The text of a configuration, requirements or baseline file, whichever editor or shell saved it."""
    return normalize_newlines(data.decode(json.detect_encoding(data), "replace"))
