"""Finding what a project says about its version of torch. `torch_versions` works out what that means.

Every run does this, cached or not, so it only picks out the lines. Libraries that read requirements files take as long
to import as such a run may last.
"""

from __future__ import annotations

import ast
import os
import re
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from torchmemlint.config.toml import parse_toml, table_at
from torchmemlint.sources.reading import decode_settings, read_optional
from torchmemlint.sources.roots import is_boundary

_TORCH = re.compile(r"torch(?![\w.-])", re.IGNORECASE)
_VERSIONED_TORCH = re.compile(r"torch\s*(?:\[[^\]]*\])?\s*\(?\s*[<>=~!@]", re.IGNORECASE)
_TORCH_WHEEL = re.compile(r"(?:^|[/\\])torch-(\d+\.\d+)[^/\\\s]*\.whl")
_INCLUDE = re.compile(r"(?:-[rc]\s*|--(?:requirement|constraint)[\s=]+)(.+)")
_COMMENT_OR_OPTION = re.compile(r"(?:^|\s)#|\s--[a-z]|\s-[fi]\s|\\$")
_CONDA_ENTRY = re.compile(r"\s*-\s*[\"']?(?:[\w-]+::)?(?:py)?torch\s*([<>=~]*)\s*(\d+(?:\.\d+)*(?:,[<>=!][\d=.]+)*)")
_POETRY_ENTRY = r"^\s*\"?torch\"?\s*=|\.torch\]"


class DeclaredRequirement(NamedTuple):
    text: str
    """In pip's syntax."""
    path: str
    line: int


_Found = Iterator[DeclaredRequirement]


class TorchRequirements:
    """The requirements on torch that govern each folder, from the nearest folder that has any."""

    def __init__(self) -> None:
        self._by_folder: dict[str, tuple[DeclaredRequirement, ...]] = {}

    def for_folder(self, folder: str) -> tuple[DeclaredRequirement, ...]:
        if folder not in self._by_folder:
            found = _declared_in(folder)
            inherits = not found and not is_boundary(folder)
            self._by_folder[folder] = self.for_folder(os.path.dirname(folder)) if inherits else found
        return self._by_folder[folder]


class _File:
    """An absent file is empty."""

    def __init__(self, *path: str) -> None:
        self.path = os.path.normpath(os.path.join(*path))
        self.text = decode_settings(read_optional(self.path) or b"")
        self.mentions_torch = re.search(r"\btorch\b(?!-)", self.text, re.IGNORECASE) is not None

    def lines(self) -> Iterator[tuple[int, str]]:
        return enumerate(self.text.split("\n"), 1)

    def declares(self, text: str, spelled: str | None = None) -> DeclaredRequirement:
        """For formats whose parsers keep no positions: the first line that matches `spelled`, or has the text."""
        found = re.search(spelled or rf"^[^#\n]*{re.escape(text)}", self.text, re.MULTILINE)
        return DeclaredRequirement(text, self.path, self.text.count("\n", 0, found.end() if found else 0) + 1)


def _declared_in(folder: str) -> tuple[DeclaredRequirement, ...]:
    """What a package promises its users outranks what one environment happens to pin."""
    try:
        names = sorted(os.listdir(folder))
    except OSError:
        return ()
    file = _File(folder, "pyproject.toml")
    try:
        pyproject = parse_toml(file.text) if file.mentions_torch else {}
    except ValueError:
        pyproject = {}
    for source in (
        _promised(file, pyproject),
        _in_setup_files(folder),
        _in_requirements_files(folder, names),
        _optional(file, pyproject),
        _in_conda_files(folder),
    ):
        if found := {declared for declared in source if _VERSIONED_TORCH.match(declared.text)}:
            return tuple(sorted(found))
    return ()


def _promised(file: _File, pyproject: dict[str, object]) -> _Found:
    yield from _listed(file, table_at(pyproject, "project").get("dependencies"))
    yield from _poetry(file, table_at(pyproject, "tool", "poetry", "dependencies"))


def _optional(file: _File, pyproject: dict[str, object]) -> _Found:
    for keys in (("project", "optional-dependencies"), ("dependency-groups",)):
        for group in table_at(pyproject, *keys).values():
            yield from _listed(file, group)
    for group in table_at(pyproject, "tool", "poetry", "group").values():
        yield from _poetry(file, table_at(group, "dependencies"))


def _listed(file: _File, value: object) -> _Found:
    for item in value if isinstance(value, list) else []:
        if isinstance(item, str) and _VERSIONED_TORCH.match(item.strip()):
            yield file.declares(item.strip())


def _poetry(file: _File, dependencies: dict[str, object]) -> _Found:
    declared = dependencies.get("torch")
    for option in declared if isinstance(declared, list) else [declared]:
        constraint = option.get("version", option.get("url")) if isinstance(option, dict) else option
        if not isinstance(constraint, str):
            continue
        wheel = _TORCH_WHEEL.search(constraint)
        for alternative in (wheel[1] if wheel else constraint).split("|"):
            clauses = re.findall(r"([<>=!~^]*)\s*((\d+)[\w.*+]*)", alternative)
            yield file.declares("torch" + ",".join(_poetry_clause(*clause) for clause in clauses), _POETRY_ENTRY)


def _poetry_clause(operator: str, version: str, major: str) -> str:
    if operator in ("^", "~"):
        return f">={version},=={major}.*"
    return ("==" if operator in ("", "=") else operator) + version


def _in_setup_files(folder: str) -> _Found:
    file = _File(folder, "setup.cfg")
    if file.mentions_torch:
        import configparser

        parser = configparser.ConfigParser(interpolation=None, strict=False, inline_comment_prefixes=["#"])
        try:
            parser.read_string(file.text)
        except configparser.Error:
            parser.clear()
        for section in filter(parser.has_section, ("options", "options.extras_require")):
            yield from _listed(file, "\n".join(parser[section].values()).split("\n"))
    file = _File(folder, "setup.py")
    for node in _nodes(file.text) if file.mentions_torch else ():
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from _listed(file, node.value.split("\n"))


def _nodes(code: str) -> list[ast.AST]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return list(ast.walk(ast.parse(code)))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []


def _in_requirements_files(folder: str, names: list[str]) -> _Found:
    """Where `requirements.txt` names torch, the files beside it are for tools and other platforms."""
    main = list(_in_files_and_includes([os.path.join(folder, "requirements.txt")]))
    names = [name for name in names if _is_requirements_file(name.lower())]
    if any(_TORCH.match(each.text) for each in main):
        yield from main
        yield from _in_files_and_includes([os.path.join(folder, name) for name in names if "constraints" in name])
        return
    paths = [os.path.join(folder, name) for name in names]
    for inside, _, files in os.walk(os.path.join(folder, "requirements")):
        paths += [os.path.join(inside, name) for name in files if name.endswith((".txt", ".in"))]
    yield from _in_files_and_includes(paths)


def _in_files_and_includes(pending: list[str]) -> _Found:
    seen = set()
    while pending:
        path = pending.pop()
        if "\0" in path or os.path.realpath(path) in seen:
            continue
        seen.add(os.path.realpath(path))
        file = _File(path)
        for number, line in file.lines():
            text = _COMMENT_OR_OPTION.split(line.strip())[0].strip()
            if include := _INCLUDE.fullmatch(text):
                pending.append(os.path.join(os.path.dirname(path), include[1].strip("\"'")))
            else:
                wheel = _TORCH_WHEEL.search(text)
                yield DeclaredRequirement(f"torch=={wheel[1]}" if wheel else text, file.path, number)


def _is_requirements_file(name: str) -> bool:
    return name.endswith((".txt", ".in")) and ("requirements" in name or "constraints" in name)


def _in_conda_files(folder: str) -> _Found:
    for file in (_File(folder, "environment.yml"), _File(folder, "environment.yaml")):
        for number, line in file.lines():
            if entry := _CONDA_ENTRY.match(line):
                operator = "==" if entry[1] in ("", "=") else entry[1]
                yield DeclaredRequirement(f"torch{operator}{entry[2]}", file.path, number)
