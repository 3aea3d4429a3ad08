"""Lists, tuples and dicts, and the built-in functions that pass their items on."""

from __future__ import annotations

import ast
from abc import abstractmethod
from collections.abc import Callable, Hashable

from torchmemlint.edits.reading.memory import (
    FOLLOWED,
    NONE,
    NOTHING,
    OUTPUT,
    PLAIN,
    TENSORS,
    How,
    Kind,
    Part,
    Value,
    Values,
)
from torchmemlint.edits.reading.tensors import Arguments, Tensors, one, union

Key = tuple[str, Hashable] | None
"""A constant key or position, or None for any."""


class Containers(Tensors):
    @abstractmethod
    def call(self, callees: Values, arguments: Arguments) -> Values: ...

    def box(self, node: ast.AST, label: str, items: Values = NOTHING) -> Value:
        made = self.new(Kind.BOX, node, label)
        self.put(made, Part.LOOSE, items)
        return made

    def row(self, node: ast.AST, columns: list[Values], label: str = "tuple") -> Values:
        made = self.new(Kind.BOX, node, label)
        for index, values in enumerate(columns):
            self.put(made, ("[]", index), values)
        return one(made)

    def item(self, holder: Value, key: Key, node: ast.AST) -> Values:
        if holder.kind in TENSORS:
            return self.view(one(holder), node, holder.kind)
        if holder.kind in (Kind.BOX, Kind.LAYER) or holder.label == "named tuple":
            if key is None or holder.label == "list" or holder.kind is Kind.LAYER:
                return self.get((holder, Part.EVERYTHING))
            return self.get((holder, key)) | self.get((holder, Part.LOOSE))
        if holder.kind is Kind.UNKNOWN and holder.label != FOLLOWED:
            part = self.view(one(holder), node, Kind.UNKNOWN) if holder.label == OUTPUT else one(holder)
            return part | self.get((holder, Part.EVERYTHING))
        if holder.kind in (Kind.NONE, Kind.PLAIN, Kind.REPORTER):
            return NOTHING if holder.kind is Kind.NONE else one(holder)
        return self.unlisted(node, one(holder))

    def elements(self, values: Values, node: ast.AST, position: int | None = None) -> Values:
        """What iterating or unpacking gives."""
        key = None if position is None else ("[]", position)
        return union(
            self.get((value, Part.KEYS)) if value.label == "dict" else self.item(value, key, node) for value in values
        )

    def store_item(self, holder: Value, key: Key, values: Values, node: ast.AST) -> None:
        if holder.kind is Kind.BOX:
            self.put(holder, Part.LOOSE if key is None or holder.label == "list" else key, values)
        elif holder.kind in TENSORS:
            self.write(one(holder), node, values)
        elif holder.kind is not Kind.NONE:
            self.write(one(holder), node, NOTHING)
            self.hand_over(holder, Part.LOOSE, values, node)

    def hand_over(self, holder: Value, part: Hashable, values: Values, node: ast.AST) -> None:
        """A store into something whose other users are out of sight."""
        self.escape(values, self.use(How.ESCAPES, node, "{} puts it in an object that was made elsewhere"))
        if holder.kind is Kind.UNKNOWN and (holder.site or holder.label):
            self.put(holder, part, values)
        elif holder.kind is Kind.INSTANCE:
            self.unlisted(node, one(holder))

    def add_keys(self, holder: Value, keys: Values, node: ast.AST) -> None:
        self.escape(keys, self.use(How.ESCAPES, node, "{} uses it as a key"))
        self.add((holder, Part.KEYS), keys)

    def merge(self, into: Value, sources: Values, node: ast.AST) -> None:
        """As `dict.update` does, from a dict or from pairs."""
        for source in sources:
            pairs = NOTHING if source.label == "dict" else self.elements(one(source), node)
            self.add_keys(into, self.get((source, Part.KEYS)) | self.elements(pairs, node, 0), node)
            values = self.item(source, None, node) if source.label == "dict" else self.elements(pairs, node, 1)
            self.put(into, Part.LOOSE, values)

    def search(self, items: Values, sought: Values, node: ast.AST) -> None:
        """`in`, `index` and `remove` try `is` first, so the stored tensor has to be the one that is looked for."""
        if is_followed(items) != is_followed(sought) and any(value.kind > Kind.PLAIN for value in sought):
            self.note_for_now(How.COMPARES_IDENTITY, node, "{} looks for the very tensor")

    def box_method(self, box: Value, name: str, arguments: Arguments) -> Values | None:
        if name in ("clear", "reverse", "set_postfix", "set_description", "close"):
            return NONE
        if name == "copy":
            return one(box)
        return (self._dict_method if box.label == "dict" else self._list_method)(box, name, arguments)

    def _list_method(self, box: Value, name: str, arguments: Arguments) -> Values | None:
        node, items = arguments.node, self.get((box, Part.EVERYTHING)) if name != "append" else NOTHING
        if name in ("append", "appendleft", "insert"):
            self.put(box, Part.LOOSE, arguments.at(name == "insert"))
        elif name == "extend":
            self.put(box, Part.LOOSE, self.elements(arguments.everything, node))
        elif name == "sort":
            self.call(arguments.keywords.get("key", NOTHING), Arguments(node, [items]))
        elif name in ("index", "count", "remove"):
            self.search(items, arguments.at(0), node)
            return PLAIN
        else:
            return items if name in ("pop", "popleft") else None
        return NONE

    def _dict_method(self, box: Value, name: str, arguments: Arguments) -> Values | None:
        node = arguments.node
        if name == "update":
            self._fill(box, arguments)
            return NONE
        if name == "setdefault":
            self.add_keys(box, arguments.at(0), node)
            self.put(box, Part.LOOSE, arguments.at(1) or NONE)
        keys, items = self.get((box, Part.KEYS)), self.get((box, Part.EVERYTHING))
        if name in ("get", "pop", "setdefault"):
            key = key_of(node.args[0]) if isinstance(node, ast.Call) and node.args else None
            return self.item(box, key, node) | (arguments.at(1) if arguments.positional[1:] or name == "pop" else NONE)
        if name in ("keys", "values", "items"):
            shown = keys if name == "keys" else items if name == "values" else self.row(node, [keys, items])
            return one(self.box(node, "list", shown))
        return None

    def _fill(self, box: Value, arguments: Arguments) -> None:
        self.merge(box, union(arguments.positional), arguments.node)
        self.add((box, Part.KEYS), PLAIN)
        self.put(box, Part.LOOSE, arguments.loose)
        for name, values in arguments.keywords.items():
            self.put(box, ("[]", name), values)

    def builtin(self, name: str, arguments: Arguments) -> Values | None:
        handler = _BUILTINS.get(name)
        if arguments.keywords.keys() & {"iterable", "population", "seq", "modules"}:
            return None
        return handler(self, arguments) if handler else None

    def _copied(self, arguments: Arguments) -> Values:
        items = self.elements(arguments.at(0), arguments.node)
        self.call(arguments.keywords.get("key", NOTHING), Arguments(arguments.node, [items]))
        return one(self.box(arguments.node, "list", items))

    def _chained(self, arguments: Arguments) -> Values:
        return one(self.box(arguments.node, "list", self.elements(arguments.everything, arguments.node)))

    def _dict(self, arguments: Arguments) -> Values:
        made = self.box(arguments.node, "dict")
        self._fill(made, arguments)
        return one(made)

    def _defaultdict(self, arguments: Arguments) -> Values:
        made = self.box(arguments.node, "dict", self.call(arguments.at(0), Arguments(arguments.node)))
        self._fill(made, Arguments(arguments.node, arguments.positional[1:], arguments.keywords, arguments.loose))
        return one(made)

    def _zip(self, arguments: Arguments) -> Values:
        node = arguments.node
        rows = self.row(node, [self.elements(values, node) for values in arguments.positional])
        for made in rows:
            self.put(made, Part.LOOSE, self.elements(arguments.loose, node))
        return one(self.box(node, "list", rows))

    def _enumerate(self, arguments: Arguments) -> Values:
        node = arguments.node
        return one(self.box(node, "list", self.row(node, [PLAIN, self.elements(arguments.at(0), node)])))

    def _map(self, arguments: Arguments) -> Values:
        node = arguments.node
        each = Arguments(node, [self.elements(values, node) for values in arguments.positional[1:]])
        each.loose = self.elements(arguments.loose, node)
        return one(self.box(node, "list", self.call(arguments.at(0), each)))

    def _next(self, arguments: Arguments) -> Values:
        return self.elements(arguments.at(0), arguments.node) | arguments.at(1)

    def _extreme(self, arguments: Arguments) -> Values:
        given = union(arguments.positional) | arguments.loose
        items = self.elements(given, arguments.node) if len(arguments.positional) < 2 else given
        items |= arguments.loose
        self.call(arguments.keywords.get("key", NOTHING), Arguments(arguments.node, [items]))
        return items | arguments.keywords.get("default", NOTHING)

    def _sum(self, arguments: Arguments) -> Values:
        """The sum of nothing is a plain 0."""
        node, start = arguments.node, arguments.at(1) | arguments.keywords.get("start", NOTHING)
        items = self.elements(arguments.at(0), node)
        if any(value.kind in (Kind.BOX, Kind.INSTANCE) for value in items | start):
            return self.unlisted(node, items | start)
        return self.arithmetic(node, items, start or PLAIN) | (start or PLAIN)

    def _abs(self, arguments: Arguments) -> Values:
        return self.arithmetic(arguments.node, self.operands(arguments.everything, arguments.node), PLAIN)


_BUILTINS: dict[str, Callable[[Containers, Arguments], Values]] = {
    **dict.fromkeys(
        (
            *(f"builtins.{name}" for name in ("list", "tuple", "sorted", "reversed", "iter")),
            *("collections.deque", "itertools.islice", "itertools.cycle", "random.sample", "torch.nn.ModuleList"),
            *("tqdm.tqdm", "tqdm.auto.tqdm", "tqdm.notebook.tqdm"),
        ),
        Containers._copied,
    ),
    **dict.fromkeys(("builtins.dict", "collections.OrderedDict", "torch.nn.ModuleDict"), Containers._dict),
    "itertools.chain": Containers._chained,
    "collections.defaultdict": Containers._defaultdict,
    "builtins.zip": Containers._zip,
    "builtins.enumerate": Containers._enumerate,
    "builtins.map": Containers._map,
    "builtins.next": Containers._next,
    "random.choice": Containers._next,
    "builtins.max": Containers._extreme,
    "builtins.min": Containers._extreme,
    "builtins.sum": Containers._sum,
    "builtins.abs": Containers._abs,
}


def key_of(expr: ast.expr | None) -> Key:
    return ("[]", expr.value) if isinstance(expr, ast.Constant) else None


def is_followed(values: Values) -> bool:
    return any(value.label == FOLLOWED for value in values)
