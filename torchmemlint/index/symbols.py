"""What a name refers to, through scopes, imports and re-exports."""

from __future__ import annotations

import builtins
import re
from pathlib import Path
from typing import NamedTuple

from torchmemlint.index.imports import below, source_file
from torchmemlint.index.workspace import Workspace
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition, ImportedName


class Defined(NamedTuple):
    """A function or a class of the project."""

    module: Module
    definition: Definition


class Variable(NamedTuple):
    """A name that a module of the project assigns."""

    module: Module
    name: str


class Package(NamedTuple):
    """A module or a package of the project."""

    stem: Path


class Outside(NamedTuple):
    """Something from outside the project, by its dotted name."""

    name: str


Symbol = Defined | Variable | Package | Outside
_PYLAB = re.compile(r"^(matplotlib\.)?pylab\b")
"""It hands on all of pyplot's functions."""


class Symbols:
    """As the check of one file sees them. `files` gathers every path that an answer depends on."""

    def __init__(self, workspace: Workspace, checked: Module, files: set[Path]) -> None:
        self._workspace, self._files = workspace, files
        self._finder = workspace.finder
        self._modules: dict[Path, Module | None] = {checked.path: checked}
        self._checked = checked
        self._extenders: dict[Module, list[Module]] = {}
        self._stems: dict[tuple[Module, str], Path | None] = {}
        self._packages: dict[Package, Module | None] = {}
        self._names: dict[tuple[Module, str], Symbol | None] = {}
        self._paths: dict[tuple[Module, str, Definition | None], Symbol | None] = {}

    def load(self, path: Path) -> Module | None:
        if path not in self._modules:
            self._files.add(path)
            self._modules[path] = self._workspace.load(path)
        return self._modules[path]

    def resolve(self, module: Module, dotted: str, scope: Definition | None = None) -> Symbol | None:
        """None for a local variable, and for an attribute of anything but a module."""
        first, dot, rest = dotted.partition(".")
        if scope is not None and first == scope.receiver:
            return None
        key = module, dotted, scope
        if key not in self._paths:
            found = self._in_scope(module, first, scope)
            self._paths[key] = self._within(found, rest.split(".")) if found and dot else found
        return self._paths[key]

    def _within(self, found: Symbol | None, names: list[str]) -> Symbol | None:
        for name in names:
            if isinstance(found, Package):
                found = self.member(found, name)
            elif isinstance(found, Outside):
                found = Outside(f"{found.name}.{name}")
            elif isinstance(found, Defined) and found.definition.is_class and name in found.definition.members:
                found = Defined(found.module, found.definition.members[name])
            else:
                return None
        return found

    def outside_name(self, module: Module, dotted: str, scope: Definition | None = None) -> str:
        """ "torch.nn.Linear" for `nn.Linear`; empty for what is not from outside the project."""
        found = self.resolve(module, dotted, scope)
        return found.name if isinstance(found, Outside) else ""

    def lookup(self, module: Module, name: str) -> Symbol | None:
        """A top-level name."""
        key = module, name
        if key not in self._names:
            self._names[key] = None  # Ends import cycles.
            self._names[key] = self._lookup(module, name)
        return self._names[key]

    def imported(self, module: Module, name: ImportedName) -> Symbol | None:
        stem = self._stem(module, name.module)
        if stem is not None:
            return self.member(Package(stem), name.member) if name.member else Package(stem)
        if name.module.startswith("."):
            return None
        return Outside(_PYLAB.sub("matplotlib.pyplot", f"{name.module}.{name.member}" if name.member else name.module))

    def member(self, package: Package, name: str) -> Symbol | None:
        module = self.module_of(package)
        is_explicit = module and (name in module.outline.members or name in module.outline.imports)
        if module and is_explicit and (found := self.lookup(module, name)):
            return found
        if self._finder.is_importable(stem := below(package.stem, name), self._files):
            return Package(stem)
        return self.lookup(module, name) if module else None

    def module_of(self, package: Package) -> Module | None:
        if package not in self._packages:
            found = self.load(below(package.stem, "__init__.py")) or self.load(source_file(package.stem))
            self._packages[package] = found
        return self._packages[package]

    def module_imported(self, module: Module, dotted: str) -> Module | None:
        stem = self._stem(module, dotted)
        return None if stem is None else self.module_of(Package(stem))

    def _stem(self, module: Module, dotted: str) -> Path | None:
        key = module, dotted
        if key not in self._stems:
            self._stems[key] = self._find_stem(module, dotted)
        return self._stems[key]

    def _find_stem(self, module: Module, dotted: str) -> Path | None:
        stem = self._finder.stem(module.path, dotted, self._files)
        if stem is not None or dotted.startswith("."):
            return stem
        extenders = dict.fromkeys([*self._path_extenders(module), *self._path_extenders(self._checked)])
        stems = (
            self._finder.in_added_folders(each.path, each.outline.usage.import_folders, dotted, self._files)
            for each in extenders
        )
        return next(filter(None, stems), None)

    def _path_extenders(self, module: Module) -> list[Module]:
        """Those that add to `sys.path`: itself, and one that it imports only for that, such as `_init_paths`."""
        if module not in self._extenders:
            whole = [name for name in module.outline.usage.imports if name.member is None and not name.submodule]
            stems = [(name, self._finder.stem(module.path, name.module, self._files)) for name in whole]
            unused = (stem for name, stem in stems if stem and not module.outline.mentions(name.alias))
            found = (module, *(self.module_of(Package(stem)) for stem in unused))
            self._extenders[module] = [each for each in found if each and each.outline.usage.import_folders]
        return self._extenders[module]

    def _in_scope(self, module: Module, name: str, scope: Definition | None) -> Symbol | None:
        while scope is not None:
            if not scope.is_class and name not in scope.usage.declared:
                if name in scope.members:
                    return Defined(module, scope.members[name])
                for imported in scope.usage.imports:
                    if imported.alias == name:
                        return self.imported(module, imported)
                if name in scope.parameters or name in scope.usage.writes:
                    return None
            scope = scope.parent
        return self.lookup(module, name)

    def _lookup(self, module: Module, name: str) -> Symbol | None:
        outline = module.outline
        if name in outline.members:
            return Defined(module, outline.members[name])
        if name in outline.imports:
            return self.imported(module, outline.imports[name])
        if name in outline.usage.writes:
            return Variable(module, name)
        outside: Symbol | None = None
        for source in reversed(outline.star_imports):
            starred = self.module_imported(module, source)
            found = self.lookup(starred, name) if starred else None
            # A library's name may be only a guess, so the project's own definition goes before it.
            if found and not isinstance(found, Outside):
                return found
            outside = outside or found
        return outside or self._from_a_starred_library(module, name)

    def _from_a_starred_library(self, module: Module, name: str) -> Outside | None:
        """A class that only one `from library import *` can have brought."""
        libraries = [source for source in module.outline.star_imports if self._stem(module, source) is None]
        is_a_class = name[:1].isupper() and not name.isupper() and not hasattr(builtins, name)
        return Outside(f"{libraries[0]}.{name}") if is_a_class and len(libraries) == 1 else None
