"""One walk from the program's variables to every storage and graph node that they hold."""

from __future__ import annotations

import collections
import re
import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch

from .frames import other_threads, stack_of, variables_of
from .ledger import GRADIENTS, OPTIMIZER, PARAMETERS, Block
from .memory import Memory
from .objects import (
    ATTRIBUTE,
    ITEM,
    LEAF_TYPE_IDS,
    OTHER,
    attributes_of,
    edges_of,
    forget_layouts,
    is_a,
    is_users_module,
    label_of,
    length_of,
    type_name,
)
from .places import USER, owner_of, path_of
from .tensors import gradient_of, graph_nodes, native, saved_by, tensors_in, visible_bytes

Path = tuple[str, ...]
"""A root's scope, its name, and then one label for each edge."""

_MAX_OBJECTS = 400_000
_CROWD = 60_000
_SAMPLED = 64
_MAX_NODES = 300_000
_MAX_ITEMS = 50_000
_LONG_CONTAINER = 500
_MAX_DEPTH = 14
_DISTINCT_ITEMS = 64
_LOADER_QUEUES = ("_task_info", "_data_queue", "_worker_result_queue", "_index_queues", "_pin_memory_thread")
ANY_ITEM = "[...]"
LIBRARY_SCOPE, ORPHAN_SCOPE = "<library>", "<orphan>"
UNDER_WAY_SCOPE = "<another thread's call>"
"""What a library's function was given there. It goes when the call ends, however many threads are in one."""
LAST_ERROR = (LIBRARY_SCOPE, "sys.last_value")
OUTPUTS = ("<main>:<module>", "Out")
_SHOWN_OUTPUT = re.compile(r"_(oh|\d*)")
"""IPython's other names for what is in `Out`."""


class Link:
    """An object and the shortest way to it."""

    __slots__ = ("_path", "key", "kind", "parent", "value")

    def __init__(self, parent: Link | None, kind: str, key: Any, value: Any) -> None:
        self.parent, self.kind, self.key, self.value = parent, kind, key, value
        self._path: Path | None = key if parent is None else None

    @property
    def path(self) -> Path:
        unnamed = []
        link = self
        while link._path is None and link.parent is not None:
            unnamed.append(link)
            link = link.parent
        path = link._path or ()
        for link in reversed(unnamed):
            # Cut short, so that what is remembered of a step stays small however much it holds.
            if len(path) < _MAX_DEPTH and path[-1] != ANY_ITEM:
                crowded = link.kind is ITEM and (length_of(link.parent and link.parent.value) or 0) > _DISTINCT_ITEMS
                path = (*path, ANY_ITEM if crowded else label_of(link.kind, link.key))
            link._path = path
        return path


class Claim(NamedTuple):
    link: Link
    saved: bool
    """Held through a graph."""
    visible: int
    """The bytes that the holding tensor shows, which for a view can be few."""


class Census:
    """Holds the program's objects for as long as it lives, so it must not outlive the pause that it is taken in."""

    def __init__(self, memory: Memory, settled_until: int, barren: set[int]) -> None:
        self._barren = barren
        """The ids of large structures in which a walk found no tensor. It is shared with later walks."""
        self._crowd = _CROWD
        self.memory = memory
        self.settled_until = settled_until
        """What was made later may be on another thread's value stack, where no walk can find it."""
        self.containers: list[tuple[Link, int]] = []
        self.models: list[Link] = []
        self.in_transit: set[Block] = set()
        """Batches that a loader has fetched ahead."""
        self.claims: dict[Block, Claim] = {}
        self.nodes: dict[Link, int] = {}
        self.oldest_node: dict[Link, int] = {}
        self.hooks: dict[Link, int] = {}
        self.complete = True
        self.seen: dict[int, Any] = {}
        self._seen_nodes: set[Any] = set()
        self._graphs: list[tuple[Link, Any]] = []

    def take(
        self,
        frames: Iterable[FrameType],
        optimizers: Iterable[torch.optim.Optimizer],
        loaders: Iterable[object],
        first: list[Link],
        last: set[Path],
    ) -> None:
        """What the roots in `last` claim is held by nothing else."""
        users, selves, libraries = _roots(list(frames), self.seen)
        last = {*last, OUTPUTS}
        self._walk_objects(first + [root for root in users if root.key not in last], None)
        self.walk([root for root in selves if root.key not in last])
        self.walk([queue for loader in loaders for queue in _queues_of(loader)])
        self.walk(libraries)
        self.walk([root for root in users + selves if root.key in last])
        handled = sys.exc_info()[1]
        self.walk([Link(None, OTHER, (LIBRARY_SCOPE, "<the exception being handled>"), handled)])
        for optimizer in optimizers:
            self._mark_optimizer(optimizer)

    def note_lengths(self, roots: Iterable[Link]) -> None:
        """For containers that are not walked."""
        unseen = {id(root.value): root for root in roots if id(root.value) not in self.seen}
        self.containers += [(root, length) for root in unseen.values() if (length := length_of(root.value))]

    def close(self) -> None:
        for ledger in self.memory.ledgers:
            for block in list(ledger.live.values()):
                block.reached = block.reached or block in self.claims
        forget_layouts()

    def walk(self, roots: list[Link]) -> None:
        self._walk_objects(roots, None)
        while self._graphs:
            # Oldest first, so that a carried state answers for the chain behind it, not the loss made from it.
            graphs, self._graphs = sorted(self._graphs, key=lambda graph: _age(graph[1])), []
            for link, root in graphs:
                count, oldest = 0, self.oldest_node.get(link, 1 << 64)
                for node in graph_nodes([root], self._seen_nodes, _MAX_NODES):
                    count, oldest = count + 1, min(oldest, _age(node))
                    kept = saved_by(node, self.memory.hooks_used)
                    if kept:
                        self._walk_objects([Link(link, OTHER, "", value) for value in kept], link)
                if count:
                    self.nodes[link] = self.nodes.get(link, 0) + count
                    self.oldest_node[link] = oldest
        if len(self._seen_nodes) >= _MAX_NODES:
            self.complete = False

    def _walk_objects(self, roots: list[Link], graph_holder: Link | None) -> None:
        seen = self.seen
        pending = collections.deque(roots)
        while pending:
            link = pending.popleft()
            value = link.value
            if id(value) in seen:
                continue
            if len(seen) + len(pending) > self._crowd:
                pending = self._thinned(pending)
            seen[id(value)] = value
            if len(seen) > _MAX_OBJECTS:
                self.complete = False
                return
            try:
                if is_a(value, torch.Tensor):
                    pending.extend(self._visit_tensor(link, graph_holder))
                elif not self._note_container(link) or id(value) in self._barren:
                    continue
                for kind, key, child in edges_of(value, _MAX_ITEMS):
                    if id(type(child)) not in LEAF_TYPE_IDS and id(child) not in seen:
                        pending.append(Link(link, kind, key, child))
            except (RuntimeError, TypeError, ValueError, ReferenceError):
                continue  # Changed by another thread meanwhile, or an extension type that refuses to be read.

    def _thinned(self, pending: collections.deque[Link]) -> collections.deque[Link]:
        """Leaves out the structure that fills the queue, such as a corpus, if none of it leads to a tensor."""
        some = list(pending)[:: len(pending) // _SAMPLED + 1]
        counts = collections.Counter(ancestor for link in some for ancestor in _lineage(link))
        fertile = {ancestor for claim in self.claims.values() for ancestor in _lineage(claim.link)}
        fertile.update(ancestor for link in some if _leads_to_a_tensor(link.value) for ancestor in _lineage(link))
        # Only a long container, since the object that owns a corpus may well come to own a tensor.
        crowds = [
            a for a, n in counts.items() if n * 4 > len(some) and a not in fertile and (length_of(a.value) or 0) > 16
        ]
        self._barren.update(id(crowd.value) for crowd in crowds)
        if crowds:
            pending = collections.deque(link for link in pending if set(crowds).isdisjoint(_lineage(link)))
        self._crowd = len(self.seen) + len(pending) + _CROWD
        return pending

    def _note_container(self, link: Link) -> bool:
        """Counts hooks, and tells whether the object is worth entering."""
        length = length_of(link.value)
        if length is None:
            if is_a(link.value, torch.nn.Module) and not is_a(link.parent and link.parent.value, torch.nn.Module):
                self.models.append(link)
            return True
        if length and not _is_in_a_loader(link):
            self.containers.append((link, length))
        if length and link.kind is ATTRIBUTE and type(link.key) is str and _is_hook_table(link.key):
            self.hooks[link] = length
        return length <= _LONG_CONTAINER or _may_hold_tensors(link.value, length)

    def _visit_tensor(self, link: Link, graph_holder: Link | None) -> list[Link]:
        tensor = link.value
        for block in self.memory.blocks_of(tensor):
            if block not in self.claims:
                self.claims[block] = Claim(graph_holder or link, graph_holder is not None, visible_bytes(tensor))
                block.saved = block.saved or graph_holder is not None
                if _is_in_a_loader(link):
                    self.in_transit.add(block)
        if is_a(tensor, torch.nn.Parameter):
            self._mark_parameter(tensor)
        node = native(tensor, "grad_fn")
        if node is not None:
            self._graphs.append((graph_holder or link, node))
        children = [("grad", gradient_of(tensor)), ("_base", native(tensor, "_base"))]
        children.append(("_backward_hooks", native(tensor, "_backward_hooks")))
        return [Link(link, ATTRIBUTE, name, child) for name, child in children if child is not None]

    def _mark(self, tensor: torch.Tensor | None, role: str, parameter: torch.Tensor) -> None:
        for block in () if tensor is None else self.memory.blocks_of(tensor):
            if block.role is None or (role == PARAMETERS and block.role != role):
                block.role = role
                owners = self.memory.blocks_of(parameter)
                block.owner_born = min((owner.born for owner in owners), default=0)

    def _mark_parameter(self, parameter: torch.Tensor) -> None:
        self._mark(parameter, PARAMETERS, parameter)
        self._mark(gradient_of(parameter), GRADIENTS, parameter)

    def _mark_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        attributes = attributes_of(optimizer)
        for group in attributes.get("param_groups", ()):
            for parameter in group["params"]:
                self._mark_parameter(parameter)
        for key, state in list(attributes.get("state", {}).items()):
            for tensor in tensors_in(state):
                self._mark(tensor, OPTIMIZER, key if is_a(key, torch.Tensor) else tensor)


def _lineage(link: Link | None) -> Iterator[Link]:
    while link is not None:
        yield link
        link = link.parent


def _leads_to_a_tensor(value: Any) -> bool:
    pending = [value]
    for _ in range(_SAMPLED):
        if not pending or is_a(pending[-1], (torch.Tensor, torch.nn.Module)):
            break
        pending += (child for _, _, child in edges_of(pending.pop(), 8))
    return bool(pending) and is_a(pending[-1], (torch.Tensor, torch.nn.Module))


def _queues_of(loader: object) -> list[Link]:
    root = Link(None, OTHER, (LIBRARY_SCOPE, f"<{type_name(loader)}>"), loader)
    return [
        Link(root, ATTRIBUTE, name, value) for name, value in attributes_of(loader).items() if name in _LOADER_QUEUES
    ]


def _is_in_a_loader(link: Link | None) -> bool:
    """Whether it is in the queues of a DataLoader's iterator, as opposed to its data set."""
    while link is not None and link.parent is not None:
        if link.kind is ATTRIBUTE and link.key in _LOADER_QUEUES:
            return is_a(link.parent.value, torch.utils.data.dataloader._BaseDataLoaderIter)
        link = link.parent
    return False


def _is_hook_table(name: str) -> bool:
    return name in ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def _age(node: Any) -> int:
    return int(node._sequence_nr()) if hasattr(node, "_sequence_nr") else 0


def _may_hold_tensors(container: Any, length: int) -> bool:
    """Judges a long container by its ends, which spares the walk a data set or a vocabulary."""
    ends = [child for _, _, child in edges_of(container, 8)]
    if is_a(container, (list, tuple)):
        ends += (list if is_a(container, list) else tuple).__getitem__(container, slice(length - 8, length))
    elif is_a(container, dict):
        ends.append(next(reversed(dict.values(container))))
    return any(is_a(end, torch.nn.Module) or tensors_in(end) for end in ends)


def _roots(frames: list[FrameType], seen: dict[int, Any]) -> list[list[Link]]:
    """The user's variables, then each `self`, then the variables of the library functions that are running."""
    # A loader's worker gives no frames. Its other thread has the batches that it has yet to send.
    elsewhere = dict.fromkeys(frame for top in (other_threads() if frames else ()) for frame in stack_of(top))
    local: list[Link] = []
    selves: list[Link] = []
    libraries: list[Link] = []
    namespaces = {id(vars(m)): vars(m) for m in list(sys.modules.values()) if is_users_module(m)}
    for frame in (*frames, *elsewhere):
        code = frame.f_code
        if frame.f_globals.get("__package__") == __package__:
            continue
        if owner_of(code.co_filename) is USER:
            namespaces[id(frame.f_globals)] = frame.f_globals
            if code.co_name != "<module>":
                scope = f"{path_of(code.co_filename)}:{code.co_name}"
                for name, value in variables_of(frame).items():
                    # Any other name for an object says more than `self`.
                    (selves if name == "self" else local).append(Link(None, OTHER, (scope, name), value))
        elif code.co_name != "<module>":
            for name, value in variables_of(frame).items():
                label = f"<{type_name(value)}>" if name == "self" else f"<{name} in {code.co_name}()>"
                is_passing = frame in elsewhere and (name == "kwargs" or is_a(value, (torch.Tensor, tuple)))
                libraries.append(Link(None, OTHER, (UNDER_WAY_SCOPE if is_passing else LIBRARY_SCOPE, label), value))
    seen.update(namespaces)  # `runpy` has them in its variables, and would seem to hold all that is in them.
    return [_globals(namespaces.values()) + local, selves, libraries + _library_globals()]


def _globals(namespaces: Iterable[dict[str, Any]]) -> list[Link]:
    users = []
    for namespace in namespaces:
        module = namespace.get("__name__")
        scope = f"{path_of(namespace.get('__file__') or '<main>')}:<module>"
        prefix = "" if module in ("__main__", "__mp_main__", None) else f"{module}."
        for name, value in list(namespace.items()):
            if (
                type(name) is str
                and not name.startswith(("__", "@"))
                and not ("_oh" in namespace and _SHOWN_OUTPUT.fullmatch(name))
            ):
                users.append(Link(None, OTHER, (scope, prefix + name), value))
    return users


def _library_globals() -> list[Link]:
    libraries = [Link(None, OTHER, LAST_ERROR, getattr(sys, "last_value", None))]
    for name, table in vars(torch.nn.modules.module).items():
        if name.startswith("_global_") and name.endswith("hooks"):
            libraries.append(Link(None, OTHER, (LIBRARY_SCOPE, f"torch.nn.modules.module.{name}"), table))
    return libraries


def describe(path: Path) -> str:
    """A path as the user would write it."""
    return "".join(path[1:])
