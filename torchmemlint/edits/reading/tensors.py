"""What operators, methods and torch's functions do with tensors."""

from __future__ import annotations

import ast
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from torchmemlint.edits.file import is_switched_on, keyword_of
from torchmemlint.edits.reading import operations
from torchmemlint.edits.reading.memory import (
    COMPUTED,
    FOLLOWED,
    NOTHING,
    OUTPUT,
    PARAMETER,
    PLAIN,
    TENSORS,
    VIEW,
    How,
    Kind,
    Memory,
    Part,
    Value,
    Values,
)
from torchmemlint.edits.reading.names import Names

_HOLDERS = (Kind.BOX, Kind.INSTANCE)
UNLISTED = "{} is not known to ignore its graph"


@dataclass
class Arguments:
    node: ast.AST
    """The call."""
    positional: list[Values] = field(default_factory=list)
    keywords: dict[str, Values] = field(default_factory=dict)
    loose: Values = NOTHING
    """What `*items` and `**options` give, and so any parameter may get."""

    @cached_property
    def everything(self) -> Values:
        return self.loose.union(*self.positional, *self.keywords.values())

    def at(self, index: int) -> Values:
        return self.loose.union(*self.positional[index : index + 1])


def one(value: Value) -> Values:
    return frozenset({value})


def union(sets: Iterable[Values]) -> Values:
    return NOTHING.union(*sets)


class Tensors(Memory):
    def __init__(self, names: Names) -> None:
        super().__init__(names)
        self.follows_device = False
        """The mark stands for a tensor's device, and so outlasts the operations that cut its graph."""
        self.writes: dict[ast.AST, set[Value]] = {}
        """The storages that each expression changes in place."""
        self.reshaped: dict[Value, ast.AST] = {}
        self.made_from: dict[Value, Values] = {}

    @abstractmethod
    def unlisted(self, node: ast.AST, values: Values, what: str = UNLISTED) -> Values:
        """The result of code that has no rule here, to which the values escape."""

    def operands(self, values: Values, node: ast.AST) -> Values:
        """With lists taken apart, as by `torch.stack`. An object of the project could do anything, and escapes."""
        found, holders = set(values), [value for value in values if value.kind in _HOLDERS]
        for holder in holders:
            is_box = holder.kind is Kind.BOX
            fresh = (self.get((holder, Part.EVERYTHING)) if is_box else self.unlisted(node, one(holder))) - found
            found |= fresh
            holders += [value for value in fresh if value.kind in _HOLDERS]
        return frozenset(found.difference(holders)) if holders else values

    def computed(
        self, kind: Kind, node: ast.AST, values: Values, keeps_graph: bool = True, label: str = COMPUTED
    ) -> Value:
        operands = self.operands(values, node)
        is_marked = self.carries(operands) and (keeps_graph or self.follows_device)
        result = self.new(kind, node, label, is_marked)
        if keeps_graph and not self.is_following:
            self.made_from[result] = self.made_from.get(result, NOTHING) | operands
        return result

    def view(self, base: Values, node: ast.AST, kind: Kind, keeps_graph: bool = True, more: Values = NOTHING) -> Values:
        result = self.computed(kind, node, base | more, keeps_graph, VIEW)
        self.add((result, Part.SHARES), base)
        return one(result)

    def meet(self, node: ast.AST, operands: Iterable[Values]) -> None:
        """Notes a followed operand beside a tensor that is not, since the two have to be on one device."""
        if self.follows_device:
            groups = [self.operands(values, node) for values in operands]
            others = (values for values in groups if not self.carries(values))
            if any(map(self.carries, groups)) and any(
                value.kind in TENSORS or value.label == OUTPUT for values in others for value in values
            ):
                self.note_for_now(How.MIXES, node, "{} combines it with another tensor")

    def write(self, target: Values, node: ast.AST, sources: Values) -> None:
        """An in-place change, which reaches every tensor that shares the storage."""
        storages = self.storages(target)
        if not self.is_following:
            self.writes.setdefault(node, set()).update(storages)
        if any(storage.label == FOLLOWED for storage in storages):
            self.note(How.WRITES, node, "{} changes it in place")
        operands = self.operands(sources, node)
        if not self.is_following:
            self.made_from.update({storage: self.made_from.get(storage, NOTHING) | operands for storage in storages})
        if self.carries(operands):
            for storage in storages:
                is_foreign = storage == PARAMETER or (storage.kind not in TENSORS and storage.label != COMPUTED)
                if is_foreign:
                    self.note(How.ESCAPES, node, "{} writes it into an object that was made elsewhere")
                if storage.site is not None or (storage.label and storage != PARAMETER):
                    self.taint(storage)

    def arithmetic(self, node: ast.AST, left: Values, right: Values) -> Values:
        """Of numbers, tensors and unknown values. An operand that has no value yet gives no number."""
        self.meet(node, (left, right))
        ranks = [{self._rank(value) for value in side if value.kind is not Kind.NONE} for side in (left, right)]
        pairs = {max(a, b) for a in ranks[0] for b in ranks[1]} or (ranks[0] | ranks[1]) - {0}
        kinds = [(Kind.UNKNOWN, Kind.LIKELY, Kind.TENSOR)[rank - 1] for rank in pairs if rank]
        return frozenset(self.computed(kind, node, left | right) for kind in kinds) | (PLAIN if 0 in pairs else NOTHING)

    @staticmethod
    def _rank(value: Value) -> int:
        """The result is like the operand of the higher rank."""
        if value.label == OUTPUT:
            return 2
        return {Kind.PLAIN: 0, Kind.REPORTER: 0, Kind.LIKELY: 2, Kind.TENSOR: 3}.get(value.kind, 1)

    def tensor_attribute(self, tensor: Value, name: str, node: ast.AST) -> Values | None:
        kind = Kind.TENSOR if tensor.kind is Kind.TENSOR else Kind.UNKNOWN
        if name in operations.PLAIN_ATTRIBUTES:
            return PLAIN if tensor.kind in TENSORS or tensor.is_marked else None
        if name in operations.VIEW_ATTRIBUTES or (name == "data" and (tensor.kind in TENSORS or tensor.is_marked)):
            return self.view(one(tensor), node, kind, keeps_graph=name != "data")
        if name in operations.GRAPH_ATTRIBUTES:
            self.needs_graph(one(tensor), node, name)
            return one(self.new(Kind.UNKNOWN, node))
        return None

    def needs_graph(self, values: Values, node: ast.AST, name: str) -> None:
        if self.carries(values):
            backpropagates = name in operations.BACKWARD_METHODS
            self.note(How.NEEDS_GRAPH, node, "{} backpropagates it" if backpropagates else "{} uses its graph")

    def operation(self, name: str, first: Values, rest: Arguments, kind: Kind) -> Values | None:
        """A method of `first`, or a function of torch. None if it is not listed."""
        node, others = rest.node, rest.everything
        if name.endswith("_") and not name.endswith("__"):
            return self._in_place(name, first, rest)
        if name in operations.CONVERSIONS:
            moves = self.follows_device and name in ("to", "cpu", "cuda", "type_as")
            return one(self.new(kind, node)) if moves else self.view(first, node, kind)
        if name in operations.COMPUTES or name in operations.CUTS or name in operations.PLAIN:
            self.meet(node, [first, *rest.positional, *rest.keywords.values()])
        if name in operations.PLAIN:
            return PLAIN
        if name == "numpy":
            if self.follows_device or not self.carries(first):
                result = self.new(Kind.REPORTER, node)
                self.add((result, Part.SHARES), first)
                return one(result)
            return PLAIN
        if name in operations.COMPUTES or name in operations.CUTS:
            return one(self.computed(kind, node, first | others, name in operations.COMPUTES))
        if name in operations.VIEWS or name in operations.CUTTING_VIEWS:
            return self.view(first, node, kind, name in operations.VIEWS)
        return self._several(name, first, rest, kind)

    def _in_place(self, name: str, target: Values, rest: Arguments) -> Values | None:
        if name in operations.GRAPH_ATTRIBUTES:
            return None
        if name in operations.RESHAPES and not self.is_following:
            self.reshaped.update(dict.fromkeys(target, rest.node))
        self.meet(rest.node, [target, *rest.positional] if name != "copy_" else [])
        self.write(target, rest.node, rest.everything)
        return target if name in operations.WRITES else None

    def _several(self, name: str, first: Values, rest: Arguments, kind: Kind) -> Values | None:
        node, operands = rest.node, first | rest.everything
        results = self.new(Kind.BOX, node, "tuple")
        if name in operations.SPLITS:
            self.put(results, Part.LOOSE, self.view(first, node, kind))
            return one(results)
        if name not in operations.WITH_INDICES and name not in operations.EXTREMES:
            return None
        values = one(self.computed(kind, node, operands))
        is_pairwise = "other" in rest.keywords or {value.kind for value in rest.at(0)} == {Kind.TENSOR}
        if name in operations.EXTREMES and (is_pairwise or not (rest.positional or rest.keywords or rest.loose)):
            return values
        indices = one(self.computed(kind, node, operands, keeps_graph=False, label="indices"))
        for parts, given in ((("values", ("[]", 0)), values), (("indices", ("[]", 1)), indices)):
            for part in parts:
                self.put(results, part, given)
        is_along_dimension = isinstance(node, ast.Call) and (keyword_of(node, "dim", "axis") or rest.at(0) == PLAIN)
        return one(results) if name in operations.WITH_INDICES or is_along_dimension else one(results) | values

    def is_in_place(self, node: ast.AST) -> bool:
        """As in `F.relu(x, inplace=True)` and `nn.ReLU(True)`."""
        if not isinstance(node, ast.Call):
            return False
        is_flagged = any(isinstance(given, ast.Constant) and given.value is True for given in node.args[-1:])
        return is_flagged or is_switched_on(node, "inplace")
