"""Finds the code, anywhere in the project, that runs a file's functions: callers, base classes and subclasses."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from torchmemlint.flow.classes import ClassInfo
from torchmemlint.flow.interpret import Start
from torchmemlint.flow.project import Project
from torchmemlint.flow.reach import class_of
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition

_MOST_FILES = 12
_MOST_SUBCLASSES = 2
_RARE_NAME = 8
"""In no more files than this, a method's name is enough to tell which method a call means."""
_KEEPS = re.compile(r"self\.[\w.]+(?:\[[^\n=]*\])*(?:\s*\+=|\.(?:append|extend)\()")


def _nearby_modules(project: Project, home: Module, word: str) -> list[Module]:
    """Nearest first: they are the likeliest to mean the same thing by the word."""

    def distance(path: Path) -> tuple[bool, int]:
        is_test = path.name.startswith("test_") or path.parent.name in ("test", "tests")
        return is_test, -sum(ours == theirs for ours, theirs in zip(path.parts, home.path.parts, strict=False))

    paths = sorted(project.files_mentioning(word), key=distance)[:_MOST_FILES]
    return [module for module in dict.fromkeys([home, project.checked, *map(project.load, paths)]) if module]


def _call_sites(module: Module, pattern: str) -> Iterator[Definition | None]:
    for match in re.finditer(pattern, module.code):
        caller = module.definition_at(match.start())
        if caller is None or not caller.is_class:
            yield caller


def callers_of(project: Project, home: Module, function: Definition) -> list[Start]:
    """Whatever calls something by the function's name. A run from there shows whether it is the one."""
    if function.name.startswith("__"):
        return []
    cls = class_of(project, home, function)
    is_nested = function.parent is not None and cls is None
    modules = [home] if is_nested else _nearby_modules(project, home, function.name)
    aliases = {
        name.alias for module in modules for name in module.outline.imports.values() if name.member == function.name
    } - {function.name}
    for alias in sorted(aliases)[:2]:
        modules += _nearby_modules(project, home, alias)
    names = "|".join([function.name, *sorted(aliases)])
    pattern = rf"\.(?:{names})\(" if cls else rf"(?<!def )\b(?:{names})\("
    found = dict.fromkeys((module, caller) for module in modules for caller in _call_sites(module, pattern))
    return [
        Start(
            module,
            caller,
            sought=(home, function),
            cls=cls if cls and _inherits(project, cls, module, caller) else None,
        )
        for module, caller in found
        if caller is not function
    ]


def _inherits(project: Project, cls: ClassInfo, module: Module, method: Definition | None) -> bool:
    return class_of(project, module, method) in cls.lineage


def with_subclasses(project: Project, module: Module, method: Definition) -> list[Start]:
    """The same method, on the subclasses that fill in what it leaves open."""
    cls = class_of(project, module, method)
    if cls is None:
        return []
    subclasses = [
        project.class_info(other, definition)
        for other in _nearby_modules(project, module, cls.definition.name)
        for definition in other.outline.members.values()
        if any(base.rpartition(".")[2] == cls.definition.name for base in definition.bases)
    ]
    inheriting = [
        found for found in subclasses if cls in found.lineage and found.method(method.name) == (module, method)
    ]
    return [Start(module, method, cls=found) for found in inheriting[:_MOST_SUBCLASSES]]


def outside_loops(project: Project, done: set[Definition]) -> list[Start]:
    """The training loops of other files that reach a method of this one without naming its class.

    That is a base class's loop, or one that is handed callbacks. Checking those files could not find the method.
    """
    module = project.checked
    keeping = dict.fromkeys(module.definition_at(match.start()) for match in _KEEPS.finditer(module.code))
    methods = [method for method in keeping if method and method not in done and not method.name.startswith("__")]
    if not methods:
        return []
    trainers = [other for other in map(project.load, project.files_mentioning("zero_grad")[:_MOST_FILES]) if other]
    loops = {
        (other, caller): other.code_of(caller) if caller else other.code
        for other in trainers
        for caller in _call_sites(other, r"\.backward\(")
    }
    starts = []
    for method in methods:
        cls = class_of(project, module, method)
        for (other, caller), code in loops.items():
            if cls is None or f".{method.name}(" not in code:
                continue
            if _inherits(project, cls, other, caller):
                starts.append(Start(other, caller, cls=cls))
            elif cls.definition.name not in other.code and len(project.files_mentioning(method.name)) <= _RARE_NAME:
                starts.append(Start(other, caller, sought=(module, method), only_if_guessed=True))
    return list(dict.fromkeys(starts))[:_MOST_FILES]
