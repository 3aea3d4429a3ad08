"""`[tool.torchmemlint]`: finding it, and turning it into checked values."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from torchmemlint.config.selection import PathPatterns, Selection, parse_selectors, relative_path
from torchmemlint.config.toml import parse_toml, table_at
from torchmemlint.model.errors import ConfigurationError, UnreadableSource
from torchmemlint.model.options import Declarations
from torchmemlint.sources.reading import decode_settings, read_bytes
from torchmemlint.sources.roots import is_boundary

FORMATS = ("text", "concise", "json", "sarif", "github", "html")
LEVELS = ("error", "warning", "note")


class Configuration(NamedTuple):
    """One table. Paths are absolute."""

    file: str | None = None
    selection: Selection = Selection()
    per_file_ignores: tuple[tuple[PathPatterns, Selection], ...] = ()
    exclude: PathPatterns = PathPatterns()
    force_exclude: bool = False
    torch_version: tuple[int, int] | None = None
    frameworks: Declarations = Declarations()
    baseline: str | None = None
    fix: bool = False
    unsafe_fixes: bool = False
    format: str = "text"
    output: str | None = None
    fail_on: str = "warning"
    exit_zero: bool = False
    show_notes: bool = False
    jobs: int | None = None
    no_cache: bool = False
    cache_dir: str | None = None


class ConfigurationFinder:
    """Gives each folder the nearest pyproject.toml that has our table, or all of them one named file."""

    def __init__(self, named_file: str | None = None) -> None:
        self._named = None if named_file is None else _read(os.path.abspath(named_file), named=True)
        self._by_folder: dict[str, Configuration] = {}

    def for_folder(self, folder: str) -> Configuration:
        if self._named is not None:
            return self._named
        if folder not in self._by_folder:
            file = os.path.join(folder, "pyproject.toml")
            own = _read(file, named=False) if os.path.isfile(file) else None
            inherits = own is None and not is_boundary(folder)
            self._by_folder[folder] = self.for_folder(os.path.dirname(folder)) if inherits else own or Configuration()
        return self._by_folder[folder]


def parse_torch_version(value: object) -> tuple[int, int]:
    if not isinstance(value, str):
        # As a TOML number, 1.10 would be 1.1.
        raise ConfigurationError(f'expected a version in quotes, such as "1.13", not {value!r}')
    version = re.fullmatch(r"v?(\d{1,4})(?:\.(\d{1,4})(?:[.+a-z][\w.+]*)?)?", value.strip())
    if version is None:
        raise ConfigurationError(f"expected a version such as 1.13 or 2.4, not {value!r}")
    return int(version[1]), int(version[2] or 0)


def _read(file: str, named: bool) -> Configuration | None:
    try:
        text = decode_settings(read_bytes(file))
        if not named and "torchmemlint" not in text:
            return None
        document = parse_toml(text)
        tools = table_at(document, "tool")
        if "torchmemlint" in tools:
            return _configuration(file, tools["torchmemlint"])
        if "torchmemlint" in document:
            raise ConfigurationError("the table is named [tool.torchmemlint], not [torchmemlint]")
        if not named:
            return None
        # A file of our own may leave out the table's heading.
        return _configuration(file, {} if os.path.basename(file) == "pyproject.toml" else document)
    except (ConfigurationError, UnreadableSource, ValueError) as error:
        problem = f"not valid TOML: {error}" if isinstance(error, ValueError) else error
        raise ConfigurationError(f"{relative_path(file, os.getcwd())}: {problem}") from None


def _configuration(file: str, table: object) -> Configuration:
    folder = os.path.dirname(file)

    def path(value: object) -> str:
        return os.path.normpath(os.path.join(folder, _string(value)))

    def own_path(value: object) -> str:
        # Checking a stranger's repository must not write elsewhere on the machine.
        if not os.path.realpath(path(value)).startswith(os.path.join(os.path.realpath(folder), "")):
            raise ConfigurationError(f"{value!r} is outside the project; only the command line can write there")
        return path(value)

    def per_file_ignores(value: object) -> tuple[tuple[PathPatterns, Selection], ...]:
        return tuple(
            (PathPatterns(folder, (pattern,)), Selection(ignore=_selectors(codes)))
            for pattern, codes in _table(value).items()
        )

    values = _checked_fields(
        table,
        {
            "select": _selectors,
            "ignore": _selectors,
            "per-file-ignores": per_file_ignores,
            "exclude": lambda value: PathPatterns(folder, _strings(value)),
            "force-exclude": _boolean,
            "torch-version": parse_torch_version,
            "frameworks": _declarations,
            "baseline": path,
            "fix": _boolean,
            "unsafe-fixes": _boolean,
            "format": lambda value: _choice(value, FORMATS),
            "output": own_path,
            "fail-on": lambda value: _choice(value, LEVELS),
            "exit-zero": _boolean,
            "show-notes": _boolean,
            "jobs": _count,
            "no-cache": _boolean,
            "cache-dir": own_path,
        },
    )
    selection = Selection(values.pop("select", None), values.pop("ignore", ()))
    return Configuration(file, selection, **values)


def _checked_fields(table: object, readers: dict[str, Callable[[object], object]]) -> dict[str, Any]:
    values = {}
    for key, value in _table(table).items():
        if key not in readers:
            from difflib import get_close_matches

            close = get_close_matches(key, readers, n=1)
            hint = f"did you mean `{close[0]}`?" if close else f"the keys are {', '.join(readers)}"
            raise ConfigurationError(f"unknown key `{key}`; {hint}")
        try:
            values[key.replace("-", "_")] = readers[key](value)
        except ConfigurationError as error:
            raise ConfigurationError(f"{key}: {error}") from None
    return values


def _declarations(table: object) -> Declarations:
    keys = (field.name.replace("_", "-") for field in dataclasses.fields(Declarations))
    return Declarations(**_checked_fields(table, dict.fromkeys(keys, _dotted_names)))


def _dotted_names(value: object) -> tuple[str, ...]:
    names = _strings(value)
    for name in names:
        if not all(part.isidentifier() for part in name.split(".")):
            raise ConfigurationError(f"expected a name or a dotted path, not {name!r}")
    return names


def _selectors(value: object) -> tuple[str, ...]:
    return parse_selectors(_strings(value))


def _table(value: object) -> dict[str, object]:
    if not isinstance(value, dict):
        raise ConfigurationError(f"expected a table, not {value!r}")
    return value


def _strings(value: object) -> tuple[str, ...]:
    return tuple(map(_string, value if isinstance(value, list) else [value]))


def _string(value: object) -> str:
    if not isinstance(value, str) or not value or "\0" in value:
        raise ConfigurationError(f"expected a string, not {value!r}")
    return value


def _boolean(value: object) -> bool:
    if not isinstance(value, bool):
        raise ConfigurationError(f"expected true or false, not {value!r}")
    return value


def _count(value: object) -> int:
    if type(value) is not int or value < 0:
        raise ConfigurationError(f"expected a whole number, not {value!r}")
    return value


def _choice(value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ConfigurationError(f"expected one of {', '.join(choices)}, not {value!r}")
    return value
