"""What is known of a class: its ancestors, its methods, and what they do with its attributes."""

from __future__ import annotations

from functools import cached_property, lru_cache

from torchmemlint.index.symbols import Defined
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition, steps_of

SETUP_METHODS = ("__init__", "__post_init__", "setup")
ADDING = frozenset({"append", "appendleft", "extend", "extendleft", "insert", "put", "put_nowait"})
REMOVING = frozenset({"pop", "popleft", "popitem", "clear", "remove", "discard"})


def own_path(method: Definition, path: str) -> str | None:
    """ "net.eval" for "self.net.eval"; None for a path that does not start at the method's object."""
    first, _, rest = path.partition(".")
    return rest if rest and first == method.receiver else None


def keeps_something(method: Definition) -> bool:
    """Whether the method adds to an attribute of its object."""
    usage = method.usage
    items = (path for path in usage.writes if path.endswith("[]"))
    added_to = (path for path in usage.commands if steps_of(path)[-1] in ADDING)
    return any(own_path(method, path) for path in (*usage.updates, *items, *added_to))


class ClassInfo:
    def __init__(self, module: Module, definition: Definition) -> None:
        self.module = module
        self.definition = definition
        self.lineage: list[ClassInfo] = [self]
        """Itself and its ancestors in the project, nearest first."""
        self.outside_bases: tuple[str, ...] = ()

    def inherit(self, base: ClassInfo) -> None:
        inherited = [ancestor for ancestor in base.lineage if ancestor is not self]
        self.lineage = [ancestor for ancestor in self.lineage if ancestor not in inherited] + inherited
        self.outside_bases += base.outside_bases

    def method(self, name: str, after: Definition | None = None) -> Defined | None:
        if after is None:
            return self._members.by_name.get(name)
        definitions = [ancestor.definition for ancestor in self.lineage]
        for ancestor in self.lineage[definitions.index(after) + 1 :] if after in definitions else ():
            if name in ancestor.definition.members:
                return Defined(ancestor.module, ancestor.definition.members[name])
        return None

    def setter(self, name: str) -> Defined | None:
        """The method that an assignment to a property calls."""
        getter = self.method(name)
        siblings = getter.definition.parent.children if getter and getter.definition.parent else []
        found = next((each for each in siblings if f"{name}.setter" in each.decorators), None)
        return Defined(getter.module, found) if getter and found else None

    def methods(self) -> list[Defined]:
        return self._members.methods

    @cached_property
    def _members(self) -> _Members:
        return _members_of(tuple(Defined(ancestor.module, ancestor.definition) for ancestor in self.lineage))

    @cached_property
    def fields(self) -> list[str]:
        """What the class bodies annotate or assign, in the order in which a dataclass takes them."""
        return list(dict.fromkeys(name for found in reversed(self.lineage) for name in found.definition.usage.writes))

    @cached_property
    def is_dataclass(self) -> bool:
        return any(name.endswith("dataclass") for name in self.definition.decorators)

    def has(self, name: str) -> bool:
        return name in self._members.writers or self.method(name) is not None or name in self.fields

    def writers(self, attribute: str, in_setup: bool | None = None) -> list[Defined]:
        """The methods that assign an attribute: those that set an object up, the others, or all."""
        found = self._members.writers.get(attribute, [])
        return found if in_setup is None else [it for it in found if (it.definition.name in SETUP_METHODS) == in_setup]

    def users(self, attribute: str) -> list[Defined]:
        """The methods that do anything with an attribute."""
        return self._members.users.get(attribute, [])

    def clearers(self, attribute: str) -> list[Defined]:
        """The methods, set-up aside, that delete or empty an attribute or take something out of it."""
        return self._members.clearers.get(attribute, [])

    @property
    def calls(self) -> set[str]:
        """All that its methods call, with their object spelled `self`."""
        return self._members.calls


class _Members:
    """Those of a class and its ancestors. The checks of many files share them, as they rest on no import."""

    def __init__(self, lineage: tuple[Defined, ...]) -> None:
        members = [Defined(module, member) for module, cls in lineage for member in cls.members.values()]
        self.by_name = {member.definition.name: member for member in reversed(members)}
        self.methods = [member for member in members if not member.definition.is_class]

    @cached_property
    def calls(self) -> set[str]:
        return {
            f"self.{own}" if (own := own_path(method, path)) else path
            for _, method in self.methods
            for scope in method.with_inner()
            for path in scope.usage.calls
        }

    @cached_property
    def writers(self) -> dict[str, list[Defined]]:
        found: dict[str, list[Defined]] = {}
        for method in self.methods:
            for path in method.definition.usage.writes:
                if (attribute := own_path(method.definition, path)) and attribute.isidentifier():
                    found.setdefault(attribute, []).append(method)
        return found

    @cached_property
    def users(self) -> dict[str, list[Defined]]:
        found: dict[str, list[Defined]] = {}
        for method in self.methods:
            paths = (path for scope in method.definition.with_inner() for path in scope.usage.paths())
            for attribute in {name for path in paths for name in steps_of(path)[1:]}:
                found.setdefault(attribute, []).append(method)
        return found

    @cached_property
    def clearers(self) -> dict[str, list[Defined]]:
        found: dict[str, list[Defined]] = {}
        for method in self.methods:
            for attribute in _cleared_by(method.definition) if method.definition.name not in SETUP_METHODS else ():
                found.setdefault(attribute, []).append(method)
        return found


_members_of = lru_cache(maxsize=1024)(_Members)


def _cleared_by(method: Definition) -> set[str]:
    removals = (path for path in method.usage.calls if steps_of(path)[-1] in REMOVING)
    return {name for path in (*method.usage.drops, *removals) for name in steps_of(path)[1:]}
