"""The questions about a whole project, as the check of one file asks them."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from functools import cached_property, lru_cache
from itertools import chain, tee
from pathlib import Path
from typing import NamedTuple

from torchmemlint.config.toml import parse_toml
from torchmemlint.index.classes import ClassInfo, own_path
from torchmemlint.index.listing import MAX_MODULES
from torchmemlint.index.symbols import Defined, Outside, Symbols
from torchmemlint.index.workspace import Workspace
from torchmemlint.model.options import FileResult, UnanalysableSource
from torchmemlint.sources.reading import read_optional
from torchmemlint.sources.roots import search_root
from torchmemlint.syntax import ir
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition, last_name, steps_of

READS_A_COMMAND_LINE = ("parse_args", "parse_known_args", "parse_args_into_dataclasses", "Fire")


class Site(NamedTuple):
    """A function or, with a scope of None, a module's own statements."""

    module: Module
    scope: Definition | None


class Index:
    """Notes in `result` all that its answers depend on, so that the cache knows when they no longer hold."""

    def __init__(self, workspace: Workspace, checked: Module, result: FileResult) -> None:
        self.checked = checked
        self.symbols = Symbols(workspace, checked, result.files)
        self._workspace, self._result = workspace, result
        self._classes: dict[Definition, ClassInfo] = {}
        self._files: dict[str, list[str]] = {}
        self._fitting: dict[tuple[str, frozenset[str]], Iterator[ClassInfo]] = {}

    def class_info(self, module: Module, definition: Definition) -> ClassInfo:
        if definition not in self._classes:
            info = self._classes[definition] = ClassInfo(module, definition)
            for written in definition.bases:
                base = self.symbols.resolve(module, written, definition.parent)
                if isinstance(base, Defined) and base.definition.is_class:
                    info.inherit(self.class_info(*base))
                elif written != "object":
                    info.outside_bases += (base.name if isinstance(base, Outside) else written,)
        return self._classes[definition]

    def class_of(self, module: Module, function: Definition | None) -> ClassInfo | None:
        parent = function and function.parent
        if parent is None or not parent.is_class:
            return None
        return self._classes.get(parent) or self.class_info(module, parent)

    def is_singleton(self, cls: ClassInfo) -> bool:
        """Its `__new__`, its metaclass or a decorator remembers the object that it makes."""
        definition, makers = cls.definition, [cls.method("__new__")]
        for name in (definition.metaclass, *definition.decorators):
            found = self.symbols.resolve(cls.module, name, definition.parent) if name else None
            if isinstance(found, Defined):
                module, maker = found
                wrappers = (each for each in maker.children if not each.usage.calls.isdisjoint(maker.parameters))
                makers += [Defined(module, each) for each in wrappers]
                makers += [self.class_info(*found).method("__call__")] if name == definition.metaclass else []
        return any(_remembers(*maker) for maker in makers if maker)

    def subclasses(self, cls: ClassInfo) -> Iterator[ClassInfo]:
        """At any depth, the direct ones first."""
        found, seen = [cls], {cls}
        for base in found:
            for module in self._modules_with(f"class of {base.definition.name}", base.module):
                for definition in module.outline.derived_classes:
                    other = self.class_info(module, definition)
                    if other not in seen and base in other.lineage:
                        seen.add(other)
                        found.append(other)
                        yield other

    def classes_fitting(self, method: str, asked: Collection[str]) -> Iterator[ClassInfo]:
        """What an object of unknown class may be: the classes that define the method and have all else asked of it.

        Files are read only as far as the answer is, since thousands may define a `forward`.
        """
        key = method, frozenset(asked)
        self._fitting[key], found = tee(self._fitting.get(key) or self._classes_fitting(*key))
        return found

    def _classes_fitting(self, method: str, asked: Collection[str]) -> Iterator[ClassInfo]:
        for module in self._modules_with(f"def {method}", self.checked):
            for definition in module.outline.definitions:
                if definition.is_class and method in definition.members:
                    cls = self.class_info(module, definition)
                    if all(map(cls.has, asked)):
                        yield cls

    def classes_assigning(self, attribute: str) -> Iterator[ClassInfo]:
        for module in self._modules_with(attribute, self.checked):
            for method in module.outline.definitions:
                if f"{method.receiver}.{attribute}" in method.usage.writes and (cls := self.class_of(module, method)):
                    yield cls

    def sites_calling(self, name: str) -> Iterator[Site]:
        """Whatever calls a function or a method of this name."""
        for module in self._modules_with(name, self.checked):
            names = {name, *(alias for alias, imported in module.outline.imports.items() if imported.member == name)}
            for scope, usage in module.outline.scopes():
                if any(last_name(path) in names for path in usage.calls):
                    yield Site(module, scope)

    def sites_naming(self, name: str, home: Module) -> Iterator[Site]:
        """Whatever uses a variable or an attribute of this name, or imports the name as another."""
        for module in self._modules_with(name, home):
            for scope, usage in module.outline.scopes():
                is_renamed = any(each.member == name != each.alias for each in usage.imports)
                if is_renamed or any(name in steps_of(path) for path in usage.paths() if name in path):
                    yield Site(module, scope)

    def is_called_anywhere(self, names: Collection[str]) -> bool:
        return any(next(self.sites_calling(name), None) for name in sorted(names))

    def callers(self, home: Module, function: Definition) -> Iterator[Site]:
        """What calls the function or hands it on, as to a thread or a partial. The nearest come first.

        For a method these are only possible callers: a run from there shows whether it is reached.
        """
        cls = self.class_of(home, function)
        if cls is not None and not function.name.startswith("__"):
            yield from self._method_callers(cls, function)
        elif cls is None or function.name == "__init__":
            yield from self._function_callers(Defined(home, cls.definition if cls else function))

    def attribute_users(self, attribute: str, home: Module) -> Iterator[Site]:
        """What uses an attribute of this name on something other than its own object."""
        for module in self._modules_with(attribute, home):
            for scope, usage in module.outline.scopes():
                paths = (path for path in usage.paths() if attribute in path)
                if any(attribute in steps_of(path)[1 + bool(scope and own_path(scope, path)) :] for path in paths):
                    yield Site(module, scope)

    def scripts(self) -> Iterator[Module]:
        """The files that read a command line, once for each scope that does."""
        return (module for module, _ in chain.from_iterable(map(self.sites_calling, READS_A_COMMAND_LINE)))

    def is_in_a_package(self, module: Module) -> bool:
        return self.symbols.load(module.path.with_name("__init__.py")) is not None

    @cached_property
    def is_installable(self) -> bool:
        """It has a `setup.py`, or a `pyproject.toml` that does more than set up tools."""
        script, settings = Path(self._root, "setup.py"), Path(self._root, "pyproject.toml")
        self._result.files.add(settings)
        try:
            declared = parse_toml((read_optional(settings) or b"").decode("utf-8-sig"))
        except ValueError:
            declared = {}
        return "build-system" in declared or self.symbols.load(script) is not None

    @cached_property
    def is_a_pack_of_nodes(self) -> bool:
        """ComfyUI imports its root, and runs all of it in inference mode."""
        root = self.symbols.load(Path(self._root, "__init__.py"))
        return root is not None and "NODE_CLASS_MAPPINGS" in (*root.outline.usage.writes, *root.outline.imports)

    def is_named_elsewhere(self, name: str) -> bool:
        """Whether another file imports or calls this name, or uses an attribute of this name."""
        return bool(self._files_with(name))

    def importers(self, home: Module) -> Iterator[Module]:
        name = home.path.parent.name if home.path.stem == "__init__" else home.path.stem
        for module in self._modules_with(name, home):
            if module is not home and home in self.imported_modules(module, name):
                yield module

    def imported_modules(self, module: Module, called: str = "") -> Iterator[Module]:
        """`called` leaves out the imports that cannot lead to a module of that name."""
        for _, usage in module.outline.scopes():
            for name in usage.imports:
                inner = f"{name.module.removesuffix('.')}.{name.member or name.submodule}"
                for dotted in (name.module, inner):
                    if dotted.endswith((called, ".")) and (found := self.symbols.module_imported(module, dotted)):
                        yield found

    def _function_callers(self, function: Defined) -> Iterator[Site]:
        is_nested = function.definition.parent is not None
        names, seen = [function.definition.name], set()
        for name in names:
            for module in [function.module] if is_nested else self._modules_with(name, function.module):
                aliases = (each for _, usage in module.outline.scopes() for each in usage.imports)
                names += sorted({each.alias for each in aliases if each.member == name} - set(names))
                for scope, usage in module.outline.scopes():
                    paths = (path for path in (*usage.calls, *usage.reads) if path.endswith(name))
                    site = Site(module, scope)
                    if (
                        _can_start(scope, function.definition)
                        and site not in seen
                        and any(self.symbols.resolve(module, path, scope) == function for path in paths)
                    ):
                        seen.add(site)
                        yield site

    def _method_callers(self, cls: ClassInfo, method: Definition) -> Iterator[Site]:
        files = set(self._files_with(method.name))
        family = {os.fspath(ancestor.module.path) for ancestor in cls.lineage}
        if not family.issuperset(self._files_with(f"def {method.name}")):
            # Other classes have such a method too, so the caller has to know of this class or of a base.
            files &= family.union(*(self._files_with(ancestor.definition.name) for ancestor in cls.lineage))
        for module in self._load(files, cls.module):
            for scope, receivers in module.outline.receivers.get(method.name, {}).items():
                if _can_start(scope, method) and any(self._may_be(cls, Site(module, scope), it) for it in receivers):
                    yield Site(module, scope)

    def _may_be(self, cls: ClassInfo, site: Site, receiver: str) -> bool:
        """Whether what a path leads to may be an object of the class."""
        own = self.class_of(*site)
        if own is not None and site.scope is not None and receiver in (site.scope.receiver, "super()"):
            return own in cls.lineage or cls in own.lineage
        return not isinstance(self.symbols.resolve(site.module, receiver, site.scope), Outside)

    def _files_with(self, name: str) -> list[str]:
        if name not in self._files:
            self._result.searches.add((self._root, name))
            self._files[name] = self._workspace.listing(self._root).files_with(name, os.fspath(self.checked.path))
        return self._files[name]

    @cached_property
    def _root(self) -> str:
        return os.fspath(search_root(self.checked.path))

    def _modules_with(self, name: str, home: Module) -> Iterator[Module]:
        """The home and the checked file come first, and the project is listed only if they are not enough."""
        near = dict.fromkeys([home, self.checked])
        yield from near
        yield from (module for module in self._load(self._files_with(name), home) if module not in near)

    def _load(self, files: Collection[str], home: Module) -> Iterator[Module]:
        paths = dict.fromkeys([home.path, self.checked.path, *_nearest_first(files, home.path)])
        return filter(None, map(self.symbols.load, paths))


def _nearest_first(files: Collection[str], home: Path) -> list[Path]:
    """Tests come last: the near files are the likeliest to mean the same thing by a name."""

    def distance(path: Path) -> tuple[bool, int, tuple[str, ...]]:
        parts, shared = path.parts, 0
        for ours, theirs in zip(parts[:-1], home.parts, strict=False):
            if ours != theirs:
                break
            shared += 1
        return parts[-1].startswith("test_") or not {"test", "tests"}.isdisjoint(parts[shared:]), -shared, parts

    return sorted(map(_as_path, files), key=distance)


_as_path = lru_cache(maxsize=MAX_MODULES)(Path)


def _remembers(module: Module, maker: Definition) -> bool:
    """It returns something that it assigns, and that outlives the call."""
    usage = maker.usage
    own = {path for path in usage.writes if path.isidentifier()} - usage.declared
    lasting = [path for path in usage.writes if path in usage.reads and steps_of(path)[0] not in own]
    try:
        statements = ir.statements_in(module.body(maker) if lasting else [])
    except UnanalysableSource:
        return False
    return any(isinstance(each, ir.Return) and each.value and ir.path_of(each.value) in lasting for each in statements)


def _can_start(scope: Definition | None, callee: Definition) -> bool:
    return scope is None or not (scope.is_class or scope is callee)


def names_asked_of(path: str, paths: Collection[str]) -> set[str]:
    """The attributes that follow a path among others: `add` and `total` for "meter" in "meter.add", "meter.total"."""
    prefix = f"{path}."
    return {steps_of(other[len(prefix) :])[0] for other in paths if other.startswith(prefix)}


def callers_first(functions: list[Definition]) -> list[Definition]:
    """Where execution starts in a file: the functions that no other one there calls, and then what they call."""
    by_name: dict[str, list[Definition]] = {}
    for function in functions:
        by_name.setdefault(function.name, []).append(function)
    ordered: list[Definition] = []
    placed: set[Definition] = set()
    stack = [(function, False) for function in functions]
    while stack:
        function, is_done = stack.pop()
        if is_done:
            ordered.append(function)
        elif function not in placed:
            placed.add(function)
            stack.append((function, True))
            names = sorted(by_name.keys() & map(last_name, chain(function.usage.calls, function.usage.reads)))
            stack += [(callee, False) for name in names for callee in by_name[name] if not name.startswith("__")]
    return ordered[::-1]
