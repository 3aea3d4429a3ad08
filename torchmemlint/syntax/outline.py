"""What a file defines and imports, and what each of its scopes uses. The index is made of these.

Uses are recorded as paths. A path spells a chain of attributes, items and calls without its arguments:
`self.layers[i].to(device).eval` is "self.layers[].to().eval". One that starts at no name starts with "?".
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from functools import cached_property, lru_cache
from itertools import chain, takewhile
from operator import attrgetter
from typing import NamedTuple

import msgspec

_REMEMBERED_PATHS = 16_384


class ImportedName(NamedTuple):
    alias: str
    """The name that is bound; `*` for a star import."""
    module: str
    """With its leading dots."""
    member: str | None = None
    submodule: str = ""
    """The rest of `import a.b.c`, which binds only `a`."""


class Usage(msgspec.Struct, array_like=True):
    """Of one function, class body or module body, with its lambdas but without its inner definitions."""

    calls: set[str] = set()
    reads: set[str] = set()
    """What is used other than by being called."""
    writes: dict[str, list[int]] = {}
    """What is assigned, with the lines."""
    comprehended: set[str] = set()
    """The names among those that only comprehensions bind. Outside them, such a name is still the outer one."""
    updates: set[str] = set()
    """The targets of `+=` and the like."""
    drops: set[str] = set()
    """What is deleted, or assigned None or an empty container."""
    aliases: set[str] = set()
    """The variables that are given something which was there before, as in `cache = self.cache`."""
    switched_off: set[str] = set()
    """What is assigned False or called with it. A loop's variable is spelled out: "net.parameters()[].trainable"."""
    commands: set[str] = set()
    """The calls whose result is not used."""
    bare_calls: set[str] = set()
    """The calls without arguments."""
    loop_calls: set[str] = set()
    """The calls in a loop or a comprehension."""
    imports: list[ImportedName] = []
    import_folders: list[str] = []
    """Of a module that adds to `sys.path`: the folders that it spells out, each relative to some folder above it."""
    declared: set[str] = set()
    """Global and nonlocal names."""
    size: int = 0
    """The number of its calls, statements and operations, which is about what one pass over it costs."""
    has_loop: bool = False
    has_open_loop: bool = False
    """One that is not over layers, whose variable is called, nor over a list that the scope began."""
    has_handler: bool = False
    """One that may catch an out-of-memory error."""
    has_del: bool = False
    """Of a variable or an attribute."""
    has_lambda: bool = False
    is_generator: bool = False

    def paths(self) -> Iterator[str]:
        return chain(self.calls, self.reads, self.writes, self.updates, self.drops)

    def packages(self) -> frozenset[str]:
        return frozenset(name.module.partition(".")[0] for name in self.imports)


@dataclass(slots=True, eq=False)
class Definition:
    """A `def` or a `class`."""

    name: str
    is_class: bool
    first_line: int
    """That of its first decorator."""
    line: int
    last_line: int
    decorators: tuple[str, ...]
    bases: tuple[str, ...]
    metaclass: str
    parameters: dict[str, tuple[str, ...]]
    """Each with the types that its annotation admits. A container of things counts as none."""
    usage: Usage
    parent: Definition | None = None
    children: list[Definition] = field(default_factory=list)
    members: dict[str, Definition] = field(default_factory=dict)
    receiver: str | None = field(init=False)
    """What a method calls its object: `self`, nearly always."""

    def __post_init__(self) -> None:
        is_method = self.parent is not None and self.parent.is_class and "staticmethod" not in self.decorators
        self.receiver = next(iter(self.parameters), None) if is_method else None

    def with_inner(self) -> Iterator[Definition]:
        yield self
        for child in self.children:
            yield from child.with_inner()


class Outline:
    def __init__(self, usage: Usage, statements: list[tuple[int, int]], definitions: list[Definition]) -> None:
        self.usage = usage
        self.statements = statements
        """The first and last lines of the top-level statements other than imports, strings and definitions."""
        self.definitions = definitions
        """At any depth, in the order of the file."""
        self.derived_classes = [definition for definition in definitions if definition.bases]
        self.members: dict[str, Definition] = {}
        self.imports = {name.alias: name for name in reversed(usage.imports) if name.alias != "*"}
        self.star_imports = [name.module for name in usage.imports if name.alias == "*"]
        for definition in definitions:
            parent = definition.parent
            if parent is not None:
                parent.children.append(definition)
            if not any(name.endswith((".setter", ".deleter", "overload")) for name in definition.decorators):
                (parent.members if parent else self.members)[definition.name] = definition

    def scopes(self) -> Iterator[tuple[Definition | None, Usage]]:
        yield None, self.usage
        for definition in self.definitions:
            yield definition, definition.usage

    @cached_property
    def top_level_packages(self) -> frozenset[str]:
        return self.usage.packages()

    @cached_property
    def receivers(self) -> dict[str, dict[Definition | None, set[str]]]:
        """By attribute and scope, the paths on which that attribute is called or read."""
        found: dict[str, dict[Definition | None, set[str]]] = {}
        for scope, usage in self.scopes():
            for path in (*usage.calls, *usage.reads):
                receiver, _, name = path.rpartition(".")
                if receiver:
                    found.setdefault(name, {}).setdefault(scope, set()).add(receiver)
        return found

    def mentions(self, name: str) -> bool:
        return any(is_under(path, name) for _, usage in self.scopes() for path in usage.paths() if name in path)

    def usage_of(self, scope: Definition | None) -> Usage:
        return self.usage if scope is None else scope.usage


_Row = tuple[str, bool, int, int, int, tuple[str, ...], tuple[str, ...], str, dict[str, tuple[str, ...]], Usage, int]
_stored_fields = attrgetter(*takewhile("parent".__ne__, (each.name for each in fields(Definition))))
_DECODER = msgspec.json.Decoder(tuple[Usage, list[tuple[int, int]], list[_Row]])


def encode(outline: Outline) -> bytes:
    numbers = {definition: number for number, definition in enumerate([None, *outline.definitions])}
    rows = [(*_stored_fields(definition), numbers[definition.parent]) for definition in outline.definitions]
    return msgspec.json.encode((outline.usage, outline.statements, rows))


def decode(data: bytes) -> Outline:
    usage, statements, rows = _DECODER.decode(data)
    definitions: list[Definition] = []
    for row in rows:
        definitions.append(Definition(*row[:-1], parent=definitions[row[-1] - 1] if row[-1] else None))
    return Outline(usage, statements, definitions)


@lru_cache(maxsize=_REMEMBERED_PATHS)
def steps_of(path: str) -> tuple[str, ...]:
    """The names along a path: "self.layers[].eval" has self, layers and eval."""
    return tuple(path.replace("[]", "").replace("()", "").split("."))


@lru_cache(maxsize=_REMEMBERED_PATHS)
def last_name(path: str) -> str:
    return path.rpartition(".")[2]


def is_under(path: str, prefix: str) -> bool:
    """Whether the path is the prefix, or goes on from it."""
    return path.startswith(prefix) and path[len(prefix) : len(prefix) + 1] in ("", ".", "[", "(")
