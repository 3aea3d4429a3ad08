"""Reading and decoding Python source the way the interpreter does."""

from __future__ import annotations

import codecs
import errno
import os
import re
import stat
from pathlib import Path

from torchmemlint.model.errors import UnreadableSource, cause

MAX_FILE_BYTES = 256 * 1024 * 1024
"""Generous because notebooks hold their outputs; the analysis has a far lower limit on code."""

_COOKIE = re.compile(rb"(?:[ \t\f]*(?:#[^\r\n]*)?(?:\r\n|\r|\n))??[ \t\f]*#[^\r\n]*?coding[:=][ \t]*([-\w.]+)")
_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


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
    """The codec of a module's bytes after any BOM, by PEP 263."""
    cookie = _COOKIE.match(data)  # A BOM keeps this from matching, and means UTF-8.
    if cookie is None:
        return "utf-8"
    name = cookie[1].decode("ascii")
    # The interpreter accepts Emacs's suffixes, as in `utf-8-unix`.
    spelled = name.lower().replace("_", "-") + "-"
    if spelled.startswith("utf-8-"):
        return "utf-8"
    return "latin-1" if spelled.startswith(("latin-1-", "iso-8859-1-", "iso-latin-1-")) else name


def normalize_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def decode_module(data: bytes) -> str:
    """A module's text without its BOM and with every line end as "\\n"."""
    if data.startswith(_WIDE_MARKS):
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
        raise UnreadableSource(f"declares the unknown text encoding {encoding}") from None


def read_module_text(path: Path) -> str | None:
    """A module's text as the analysis expects it; None if the file is absent or unreadable."""
    try:
        return decode_module(read_bytes(path))
    except UnreadableSource:
        return None


def decode_settings(data: bytes) -> str:
    """The text of a configuration, requirements or baseline file, whichever editor or shell saved it."""
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith(_WIDE_MARKS):
        encoding = "utf-16"
    elif b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    else:
        encoding = "utf-8-sig"
    try:
        return normalize_newlines(data.decode(encoding))
    except UnicodeDecodeError:
        return normalize_newlines(data.decode("cp1252", "replace"))
