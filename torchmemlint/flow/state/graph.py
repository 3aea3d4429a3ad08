"""A model of the autograd graph: which values descend from a forward pass, and what backward reaches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, IntEnum, auto

from msgspec import Struct

from torchmemlint.flow.state.places import Place
from torchmemlint.syntax import ir

_TELLING_PASSES = 6
"""Further backward passes over one node would teach nothing, and would make long chains quadratic."""


class Certainty(IntEnum):
    """That a value carries a graph."""

    NONE = 0
    MAYBE = 1
    LIKELY = 2
    SURE = 3


class Link(Enum):
    SOURCE = auto()
    """Comes from outside: an argument, a batch, a leaf."""
    FORWARD = auto()
    """The output of a model that was not looked into. It saves activations."""
    OUTPUT = auto()
    """The output of a model that was looked into."""
    SAVING = auto()
    """An operation that saves whole tensors for backward."""
    SUM = auto()
    LIGHT = auto()
    """Any other operation that saves nothing to speak of."""
    SAME = auto()
    """The same value, or any one of the parents."""
    PART = auto()
    FIELD = auto()
    """A part that, by its name in the library's output types, is computed by the model."""
    UNKNOWN = auto()
    """The result of code that cannot be seen, which may well cut the graph."""


class Node(Struct, eq=False):
    link: Link
    parents: tuple[Node, ...]
    place: Place
    own: Certainty = Certainty.NONE
    cap: Certainty = Certainty.SURE
    from_call: bool = False
    """Something in its past could have started a graph."""
    is_method_result: bool = False
    """Of a model's method that is out of sight, such as `encode`. If that gives a tensor, it likely has a graph."""
    is_of_frozen_model: bool = False
    """Then it has a graph only if the model's input has."""
    last_use: int = 0
    proof: Certainty = Certainty.NONE
    """What a backward pass shows about it."""
    backwards: list[Backward] = []
    escapes: bool = False
    """It, or something made from it, is handed to unseen code that may well backpropagate it."""
    returned: bool = False
    """It, or something made from it, goes to an unseen caller."""
    certainty: Certainty = Certainty.NONE
    proven: bool = False
    """Its graph is known from a backward pass, whatever grad mode a caller chose."""

    @property
    def freed(self) -> bool:
        return any(not backward.retains for backward in self.backwards)


@dataclass(eq=False, slots=True)
class Backward:
    place: Place
    roots: list[Node]
    retains: bool
    retain_argument: ir.Argument | None = None
    create_argument: ir.Argument | None = None
    accumulates: bool = True
    """False for `autograd.grad`, which leaves `.grad` alone."""


def ancestors(nodes: Iterable[Node], since: int = 0) -> Iterator[Node]:
    """The nodes and all they were made from, leaving out what is older than `since`."""
    pending = list(nodes)
    seen = set(pending)
    while pending:
        node = pending.pop()
        yield node
        for parent in node.parents:
            if parent not in seen and parent.place.time >= since:
                seen.add(parent)
                pending.append(parent)


def shown_to_have_no_graph(read_as_arrays: Iterable[Node]) -> set[Node]:
    """By a `.numpy()` with no `.detach()` before it.

    A later part of an output that is read as it is may be the labels, and says nothing of the other parts.
    """
    seen: set[tuple[Node, bool]] = set()
    pending = [(node, False) for node in read_as_arrays]
    while pending:
        node, is_computed_with = reached = pending.pop()
        is_passed = node.link in (Link.SAME, Link.LIGHT, Link.SUM, Link.SAVING) or _is_the_first_part(node)
        if reached not in seen and (is_passed or (is_computed_with and node.link in (Link.PART, Link.FIELD))):
            pending += [(parent, is_computed_with or node.link is Link.SAVING) for parent in node.parents]
        seen.add(reached)
    return {node for node, _ in seen}


def _is_the_first_part(node: Node) -> bool:
    """`model(x)[0]`."""
    at = node.place.node
    is_of_a_call = node.link is Link.PART and type(at) is ir.Subscript and type(at.value) is ir.Call
    return is_of_a_call and [getattr(each, "value", None) for each in getattr(at, "indices", ())] == [0]


def backpropagate(nodes: list[Node], backward: Backward) -> None:
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node.backwards and node.backwards[-1] is backward:
            continue
        node.backwards.append(backward)
        if len(node.backwards) <= _TELLING_PASSES:
            pending += node.parents
    for node in nodes:
        _prove(node)
        node.from_call = True


def _prove(root: Node) -> None:
    """A value that is backpropagated has a graph, and so has the only thing that it could have come from."""
    pending = [(root, Certainty.SURE)]
    while pending:
        node, proof = pending.pop()
        if node.proof >= proof:
            continue
        node.proof = proof
        candidates = [parent for parent in node.parents if parent.from_call]
        likely = min(proof, Certainty.LIKELY)
        if node.link in (Link.SAME, Link.PART, Link.FIELD, Link.OUTPUT):
            pending += [(parent, proof) for parent in candidates or node.parents]
        elif node.link is Link.UNKNOWN:
            # The shape of a criterion: a prediction, then a target.
            if len(node.parents) > 1 and candidates == [node.parents[0]]:
                pending.append((candidates[0], likely))
        elif node.link is not Link.FORWARD:
            if len(candidates) == 1 or len(node.parents) == 1:
                pending.append(((candidates or node.parents)[0], proof))
            elif node.link is Link.SUM:
                pending += [(parent, likely) for parent in candidates]


def settle(nodes: list[Node]) -> None:
    """Spreads what is known along the graph. `nodes` has parents before their children."""
    none, maybe, unknown, output, part = Certainty.NONE, Certainty.MAYBE, Link.UNKNOWN, Link.OUTPUT, Link.PART
    for node in nodes:
        inherited, proven, link = none, bool(node.proof), node.link
        for parent in node.parents:
            if parent.certainty > inherited:
                inherited = parent.certainty
            proven |= parent.proven
        if link is unknown:
            inherited = none
        elif link is output and inherited is maybe and node.parents[0].cap is not maybe and not node.is_of_frozen_model:
            inherited = Certainty.LIKELY
        elif link is part and inherited > maybe and _is_unknown_whole(node.parents[0]):
            inherited = maybe
        if inherited or node.own or proven:
            node.certainty = max(node.proof, min(node.cap, max(node.own, inherited)))
        node.proven = proven
    for node in reversed(nodes):
        for parent in node.parents if node.escapes or node.returned else ():
            parent.escapes |= node.escapes
            parent.returned |= node.returned


def _is_unknown_whole(node: Node) -> bool:
    """That one part of it has a graph says nothing about the other parts."""
    while node.link in (Link.PART, Link.SAME, Link.LIGHT) and node.parents:
        node = node.parents[0]
    return node.link in (Link.UNKNOWN, Link.SOURCE) and node.own < Certainty.LIKELY


class Cost(IntEnum):
    NODES = 0
    """Backward has freed the saved tensors; the nodes stay, in host memory."""
    BRANCH = 1
    """The model's graph is freed, but not a side computation on its output."""
    ACTIVATIONS = 2


def cost_of(root: Node, since: int) -> Cost:
    """What keeping a value keeps, counting only what was made from the time `since` on."""
    cost = Cost.NODES
    pending, seen = [root], {root}
    while pending:
        node = pending.pop()
        if node.freed or node.certainty < min(root.certainty, Certainty.LIKELY) or node.place.time < since:
            continue
        if node.link is Link.FORWARD or node.link is Link.UNKNOWN:
            return Cost.ACTIVATIONS
        if node.link is Link.SAVING:
            cost = Cost.BRANCH
        fresh = [parent for parent in node.parents if parent not in seen]
        seen.update(fresh)
        pending += fresh
    return cost


def _saves_with_a_leaf(node: Node) -> bool:
    """As a distance from the points that are being optimized does, with no model in between."""
    return node.link is Link.SAVING and any(it.link is Link.SOURCE and it.own is Certainty.SURE for it in node.parents)


def origin_of(root: Node, since: int = 0) -> Node | None:
    """The forward pass that the value comes from, or else the oldest thing in its past with a graph."""
    floor = min(root.certainty, Certainty.LIKELY)
    past = [node for node in ancestors([root], since) if node.certainty >= floor and node.place.time >= since]
    forwards = [node for node in past if node.link in (Link.FORWARD, Link.OUTPUT)]
    if forwards:
        return max(forwards, key=lambda node: (not node.freed, node.place.time))
    starts = [node for node in past if node.link is Link.UNKNOWN or node.own]
    starts = starts or (past if root.proof else [node for node in past if node.proof or _saves_with_a_leaf(node)])
    return min(starts, key=lambda node: node.place.time, default=None)
