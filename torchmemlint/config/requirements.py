"""Finding what a project says about its version of torch. `torch_versions` works out what that means."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from torchmemlint.config.toml import parse_toml, table_at
from torchmemlint.sources.reading import decode_settings, read_optional
from torchmemlint.sources.roots import is_boundary

_VERSIONED_TORCH = re.compile(r"torch\s*(?:\[[^\]]*\])?\s*\(?\s*[<>=~!@]", re.IGNORECASE)
_TORCH_WHEEL = re.compile(r"(?:^|[/\\])torch-(\d+\.\d+)[^/\\\s]*\.whl")
_INCLUDE = re.compile(r"(?:-[rc]\s*|--(?:requirement|constraint)[\s=]+)(.+)")
_CONDA_ENTRY = r"(?m)^\s*-\s*[\"']?(?:[\w-]+::)?(?:py)?torch\s*([<>=~]*)\s*(\d+(?:\.\d+)*)"


class TorchRequirements:
    """The requirements on torch that govern each folder, from the nearest folder that has any."""

    def __init__(self) -> None:
        self._by_folder: dict[str, tuple[str, ...]] = {}

    def for_folder(self, folder: str) -> tuple[str, ...]:
        if folder not in self._by_folder:
            found = _declared_in(folder)
            inherits = not found and not is_boundary(folder)
            self._by_folder[folder] = self.for_folder(os.path.dirname(folder)) if inherits else found
        return self._by_folder[folder]


def _declared_in(folder: str) -> tuple[str, ...]:
    """What a package promises its users outranks what one environment happens to pin."""
    try:
        names = sorted(os.listdir(folder))
    except OSError:
        return ()
    pyproject = _pyproject(_text(folder, "pyproject.toml")) if "pyproject.toml" in names else {}
    for source in (
        _promised(pyproject),
        _in_setup_files(folder, names),
        _in_requirements_files(folder, names),
        _optional(pyproject),
        _in_conda_files(folder, names),
    ):
        found = {line for line in map(str.strip, source) if _VERSIONED_TORCH.match(line)}
        if found:
            return tuple(sorted(found))
    return ()


def _text(*path: str) -> str:
    return decode_settings(read_optional(os.path.join(*path)) or b"")


def _pyproject(text: str) -> dict[str, object]:
    try:
        return parse_toml(text) if re.search(r"\btorch\b(?!-)", text, re.IGNORECASE) else {}
    except ValueError:
        return {}


def _promised(pyproject: dict[str, object]) -> Iterator[str]:
    yield from _strings(table_at(pyproject, "project").get("dependencies"))
    yield from _poetry(table_at(pyproject, "tool", "poetry", "dependencies"))


def _optional(pyproject: dict[str, object]) -> Iterator[str]:
    for keys in (("project", "optional-dependencies"), ("dependency-groups",)):
        for group in table_at(pyproject, *keys).values():
            yield from _strings(group)
    for group in table_at(pyproject, "tool", "poetry", "group").values():
        yield from _poetry(table_at(group, "dependencies"))


def _strings(value: object) -> list[str]:
    return [item for item in value if isinstance(item, str)] if isinstance(value, list) else []


def _poetry(dependencies: dict[str, object]) -> Iterator[str]:
    declared = dependencies.get("torch")
    for option in declared if isinstance(declared, list) else [declared]:
        constraint = option.get("version", option.get("url")) if isinstance(option, dict) else option
        if not isinstance(constraint, str):
            continue
        if wheel := _TORCH_WHEEL.search(constraint):
            yield f"torch=={wheel[1]}"
            continue
        for alternative in constraint.split("|"):
            clauses = re.findall(r"([<>=!~^]*)\s*(\d[\w.*+]*)", alternative)
            spelled = {"": "==", "=": "==", "^": ">=", "~": ">="}
            yield "torch" + ",".join(spelled.get(operator, operator) + version for operator, version in clauses)


def _in_setup_files(folder: str, names: list[str]) -> Iterator[str]:
    if "setup.cfg" in names:
        yield from re.findall(r"^(?:install_requires\s*=)?[ \t]*(torch\b[^#\n]*)", _text(folder, "setup.cfg"), re.M)
    if "setup.py" in names:
        code = re.sub(r"#.*", "", _text(folder, "setup.py"))
        yield from re.findall(r"[\"'](torch\b[^\"';\n]*)", code)


def _in_requirements_files(folder: str, names: list[str]) -> Iterator[str]:
    pending = [os.path.join(folder, name) for name in names if _is_requirements_file(name.lower())]
    if "requirements" in names:
        for inside, _, files in os.walk(os.path.join(folder, "requirements")):
            pending += [os.path.join(inside, name) for name in files if name.endswith((".txt", ".in"))]
    seen = set()
    while pending:
        path = pending.pop()
        if "\0" in path or os.path.realpath(path) in seen:
            continue
        seen.add(os.path.realpath(path))
        for line in _text(path).replace("\\\n", " ").split("\n"):
            line = re.split(r"(?:^|\s)#|\s--(?:hash|config|global|install|index|extra|find)|\s-[fi]\s", line)[0].strip()
            if include := _INCLUDE.fullmatch(line):
                pending.append(os.path.join(os.path.dirname(path), include[1].strip("\"'")))
            elif wheel := _TORCH_WHEEL.search(line):
                yield f"torch=={wheel[1]}"
            else:
                yield line


def _is_requirements_file(name: str) -> bool:
    return name.endswith((".txt", ".in")) and ("requirements" in name or "constraints" in name)


def _in_conda_files(folder: str, names: list[str]) -> Iterator[str]:
    for name in ("environment.yml", "environment.yaml"):
        if name in names:
            for operator, version in re.findall(_CONDA_ENTRY, _text(folder, name)):
                yield f"torch{'==' if operator in ('', '=') else operator}{version}"
