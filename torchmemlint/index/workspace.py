"""What the checks of many files share: modules with their outlines, and a listing of each project."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from torchmemlint.index.imports import ImportFinder
from torchmemlint.index.listing import Entry, Listing
from torchmemlint.index.store import Store, digest
from torchmemlint.model.options import UnanalysableSource
from torchmemlint.sources.reading import read_module_text

if TYPE_CHECKING:
    from torchmemlint.syntax.module import Module
    from torchmemlint.syntax.outline import Outline

_REMEMBERED_CHARACTERS = 80_000_000
"""One check may ask about every file, so all the outlines of a large project must fit. transformers has 49 million."""
_LOWERED_CHARACTERS = 4_000_000


class Workspace:
    """Remembers what it has read, so call `forget` when files change. It loads no parser until one is needed."""

    def __init__(self, store: Store | None = None) -> None:
        self.store = store
        self.finder = ImportFinder()
        self.outline_ahead: Callable[[list[str]], None] | None = None
        """Puts the outlines of many files into the store, quicker than one process could."""
        self._unsaved: dict[Path, Module] = {}
        self._modules: OrderedDict[Path, Module] = OrderedDict()
        self._characters = 0
        self._lowered_characters = 0
        self._listings: dict[str, Listing] = {}

    def forget(self, paths: Iterable[str]) -> None:
        for path in paths:
            if (module := self._modules.pop(Path(path), None)) is not None:
                self._characters -= len(module.text)
        self.finder = ImportFinder()
        for listing in self._listings.values():
            listing.forget()

    def make_room(self, text: str) -> None:
        """Before a check of this text. The IR grows as large as the outlines, and most of it serves one check."""
        self._lowered_characters += len(text)
        if self._lowered_characters > _LOWERED_CHARACTERS:
            self._lowered_characters = len(text)
            for module in self._modules.values():
                module.forget_ir()

    def lay_over(self, texts: Mapping[Path, str]) -> None:
        """Imports lead to these texts, and not to the files. One that does not parse stands in for nothing."""
        before, self._unsaved = self._unsaved, {}
        for path, text in texts.items():
            is_known = path in before and before[path].text == text
            with contextlib.suppress(UnanalysableSource):
                self._unsaved[path] = before[path] if is_known else self._module(path, text, is_saved=False)

    def listing(self, root: str) -> Listing:
        if root not in self._listings:
            self._listings[root] = Listing(root, self._summarise)
        self._listings[root].store = self.store
        return self._listings[root]

    def load(self, path: Path) -> Module | None:
        """None for a file that is absent or is not Python. Its own check reports that."""
        return self._unsaved.get(path) or self._saved(path)

    def _saved(self, path: Path) -> Module | None:
        if path in self._modules:
            self._modules.move_to_end(path)
            return self._modules[path]
        text = read_module_text(path) if self.finder.exists(path) else None
        try:
            return None if text is None else self._remember(self._module(path, text))
        except UnanalysableSource:
            return None

    def with_text(self, path: Path, text: str) -> Module:
        """Raises UnanalysableSource. It changes nothing for the files that import this one."""
        known = self._unsaved.get(path) or self._modules.get(path)
        if known is not None and known.text == text:
            return known
        is_saved = known is None and read_module_text(path) == text
        return self._remember(self._module(path, text)) if is_saved else self._module(path, text, is_saved=False)

    def _module(self, path: Path, text: str, is_saved: bool = True) -> Module:
        from torchmemlint.syntax import outline
        from torchmemlint.syntax.module import Module

        if self.store is None or not is_saved:
            return Module(path, text)
        name, state = f"outline {path}", digest(text.encode(errors="replace"))
        stored = self.store.load_bytes(name, state)
        module = Module(path, text, None if stored is None else outline.decode(stored))
        if stored is None:
            self.store.save_bytes(name, outline.encode(module.outline), state)
        return module

    def _remember(self, module: Module) -> Module:
        self._modules[module.path] = module
        self._characters += len(module.text)
        while self._characters > _REMEMBERED_CHARACTERS:
            self._characters -= len(self._modules.popitem(last=False)[1].text)
        return module

    def _summarise(self, paths: list[str]) -> Iterator[Entry]:
        if self.outline_ahead is not None:
            self.outline_ahead(paths)
        for path in paths:
            module = self._saved(Path(path))
            yield Entry() if module is None else _entry(module.outline)


def _entry(outline: Outline) -> Entry:
    """A file is listed under each name that it calls, imports or uses as an attribute, and each that it defines."""
    from torchmemlint.syntax.outline import steps_of

    paths: set[str] = set()
    names: set[str] = set()
    imports: set[str] = set()
    for scope, usage in outline.scopes():
        paths.update(usage.paths())
        names.update(path for path in usage.calls if path.isidentifier())
        for imported in usage.imports:
            member = imported.member or imported.submodule
            imports.add(f"{imported.module.removesuffix('.')}.{member}" if member else imported.module)
            names.update(imported.module.split("."), member.split("."))
        if scope is not None:
            names.update(f"class of {base.rpartition('.')[2]}" for base in scope.bases)
            if scope.parent is not None and scope.parent.is_class:
                names.add(f"def {scope.name}")
    for path in paths:
        if "." in path:
            names.update(steps_of(path)[1:])
    return Entry(names, sorted(imports))
