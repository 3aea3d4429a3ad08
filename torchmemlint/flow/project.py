"""Follows imports to the project's other files, noting each file that an answer depends on."""

from __future__ import annotations

import os
import sys
from collections import OrderedDict
from functools import lru_cache
from pathlib import Path

from torchmemlint.flow.classes import ClassInfo
from torchmemlint.flow.values import ClassRef, External, Func, Package, Value
from torchmemlint.model.options import FileResult, UnanalysableSource
from torchmemlint.sources.reading import read_module_text
from torchmemlint.sources.roots import INSTALL_FOLDERS, project_root, search_root
from torchmemlint.sources.search import WordSearch
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition, ImportedName

_REMEMBERED_CHARACTERS = 8_000_000
_NEVER_LOCAL = sys.stdlib_module_names | {"torch", "numpy"}


@lru_cache(maxsize=8192)
def _below(folder: Path, *names: str) -> Path:
    """Making, hashing and comparing paths is slow, and every file's check asks for the same ones."""
    return folder.joinpath(*names)


@lru_cache(maxsize=8192)
def _source_file(stem: Path) -> Path:
    return Path(f"{stem}.py")


class ModuleStore:
    """Outlines and lowered functions, shared by the checks of many files."""

    def __init__(self) -> None:
        self.search = WordSearch()
        self._modules: OrderedDict[Path, Module] = OrderedDict()
        self._characters = 0
        self._exists: dict[Path, bool] = {}

    def exists(self, path: Path) -> bool:
        if path not in self._exists:
            self._exists[path] = os.path.exists(path)
        return self._exists[path]

    def load(self, path: Path) -> Module | None:
        if path in self._modules:
            self._modules.move_to_end(path)
            return self._modules[path]
        text = read_module_text(path) if self.exists(path) else None
        if text is None:
            return None
        try:
            return self._remember(Module(path, text))
        except UnanalysableSource:
            return None

    def _remember(self, module: Module) -> Module:
        self._modules[module.path] = module
        self._characters += len(module.text)
        while self._characters > _REMEMBERED_CHARACTERS:
            self._characters -= len(self._modules.popitem(last=False)[1].text)
        return module

    def with_text(self, path: Path, text: str) -> Module:
        known = self._modules.get(path)
        if known is not None and known.text == text:
            return known
        module = Module(path, text)
        # Files that import this one must see what is on the disk.
        return self._remember(module) if known is None and read_module_text(path) == text else module


class Project:
    """The project as the check of one file sees it."""

    def __init__(self, store: ModuleStore, checked: Module, result: FileResult) -> None:
        self.checked = checked
        self._store = store
        self._result = result
        self._modules: dict[Path, Module | None] = {checked.path: checked}
        self._classes: dict[Definition, ClassInfo] = {}
        self._names: dict[tuple[Module, str], Value | Module | None] = {}
        self._packages: dict[tuple[Module, str], Package | None] = {}
        self._tops: dict[Path, Path] = {}
        self._roots: dict[Path, list[Path]] = {}

    def load(self, path: Path) -> Module | None:
        if path not in self._modules:
            self._result.files.add(path)
            self._modules[path] = self._store.load(path)
        return self._modules[path]

    def files_mentioning(self, word: str) -> list[Path]:
        """The project's other files in which the word appears."""
        root = search_root(self.checked.path)
        self._result.searches.add((root, word))
        return [path for path in self._store.search.files_mentioning(root, word) if path != self.checked.path]

    def class_info(self, module: Module, definition: Definition) -> ClassInfo:
        if definition not in self._classes:
            info = self._classes[definition] = ClassInfo(module, definition)
            for base in definition.bases:
                info.inherit(self.resolve(module, base), base)
        return self._classes[definition]

    def defined(self, module: Module, definition: Definition) -> Value:
        return ClassRef(self.class_info(module, definition)) if definition.is_class else Func(module, definition)

    def resolve(self, module: Module, dotted: str) -> Value | None:
        """The function, class, module or outside name that a dotted name stands for at a module's top level."""
        first, *rest = dotted.split(".")
        found = self.lookup(module, first)
        for name in rest:
            if isinstance(found, Package):
                found = self.member(found, name)
            elif isinstance(found, External):
                found = External(f"{found.name}.{name}")
            else:
                return None
        return None if isinstance(found, Module) else found

    def lookup(self, module: Module, name: str) -> Value | Module | None:
        """A top-level name. For a variable, the module that assigns it."""
        if (module, name) not in self._names:
            self._names[module, name] = None  # Ends import cycles.
            self._names[module, name] = self._lookup(module, name)
        return self._names[module, name]

    def _lookup(self, module: Module, name: str) -> Value | Module | None:
        outline = module.outline
        if name in outline.members:
            return self.defined(module, outline.members[name])
        if name in outline.imports:
            return self.imported(module, outline.imports[name])
        if name in outline.assignments:
            return module
        for source in outline.star_imports[:40]:
            package = self._package(module, source)
            starred = package and self._module_of(package)
            if starred and (found := self.lookup(starred, name)):
                return found
        return None

    def imported(self, module: Module, name: ImportedName) -> Value | Module | None:
        if (module, name.module) not in self._packages:
            self._packages[module, name.module] = self._package(module, name.module)
        package = self._packages[module, name.module]
        if package is not None:
            return self.member(package, name.member) if name.member else package
        if name.module.startswith("."):
            return None
        return External(f"{name.module}.{name.member}" if name.member else name.module)

    def member(self, package: Package, name: str) -> Value | Module | None:
        module = self._module_of(package)
        is_explicit = module and (name in module.outline.members or name in module.outline.imports)
        if module and is_explicit and (found := self.lookup(module, name)):
            return found
        if self._is_importable(stem := _below(package.stem, name)):
            return Package(stem)
        return self.lookup(module, name) if module else None

    def _module_of(self, package: Package) -> Module | None:
        return self.load(_below(package.stem, "__init__.py")) or self.load(_source_file(package.stem))

    def _exists(self, path: Path) -> bool:
        self._result.files.add(path)
        return self._store.exists(path)

    def _is_importable(self, stem: Path) -> bool:
        return self._exists(_source_file(stem)) or self._exists(stem)

    def _package(self, module: Module, dotted: str) -> Package | None:
        parts = [part for part in dotted.split(".") if part]
        dots = len(dotted) - len(dotted.lstrip("."))
        if dots:
            roots = list(module.path.parents[dots - 1 : dots])
        elif parts[0] in _NEVER_LOCAL:
            return None
        else:
            roots = self._import_roots(module.path.parent)
        for root in roots:
            stem = _below(root, *parts)
            if root.name in INSTALL_FOLDERS and not dots and not module.path.is_relative_to(root / parts[0]):
                continue
            if _source_file(stem) != module.path and self._is_importable(stem):
                return Package(stem)
        # A repository that is itself the package may have been cloned under another name.
        top = self._top(module.path.parent) if len(parts) > 2 and not dots else None
        if top is not None and self._exists(_below(top, "__init__.py")):
            stem = _below(top, *parts[1:])
            return Package(stem) if self._exists(_source_file(stem)) else None
        return None

    def _top(self, folder: Path) -> Path:
        if folder not in self._tops:
            self._tops[folder] = project_root(folder / "__init__.py")
        return self._tops[folder]

    def _import_roots(self, folder: Path) -> list[Path]:
        """Scripts put any folder between themselves and the project's root on the path."""
        if folder not in self._roots:
            top = self._top(folder)
            between = [parent for parent in (folder, *folder.parents) if parent.is_relative_to(top)]
            outside_packages = [parent for parent in between if not self._exists(parent / "__init__.py")]
            above = [top.parent] if top not in outside_packages else []
            runs_as_script = folder == top or folder.parent not in between or not self._exists(folder / "__init__.py")
            own = [folder] if runs_as_script else []
            self._roots[folder] = list(dict.fromkeys([*own, *outside_packages, top, top / "src", *above]))
        return self._roots[folder]
