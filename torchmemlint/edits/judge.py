"""The one judge of edits: what an edit's verdict can be, and the questions that verdicts rest on."""

from __future__ import annotations

import ast
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

from torchmemlint.edits.file import File, called_name, own_nodes
from torchmemlint.edits.reading import operations
from torchmemlint.edits.reading.memory import NOTHING, PARAMETER, UNKNOWN, How, Kind, Part, Use, Value, Values
from torchmemlint.edits.reading.names import Names
from torchmemlint.edits.reading.reader import Reader, Surroundings
from torchmemlint.edits.reading.timeline import Timeline
from torchmemlint.model.findings import Edit, Fix

_REFLECTS = ("locals", "globals", "eval", "exec", "vars")


class Verdict(IntEnum):
    SAFE = 0
    """Reading shows that it changes no value."""
    UNOPPOSED = 1
    """Every use was seen and none minds, but it rests on something that only a run shows, such as a type."""
    UNSEEN = 2
    """Some use is out of sight."""
    SUSPECT = 3
    """The code suggests that it is wrong. `check` does not offer it, and a run may try it."""
    WRONG = 4


@dataclass(frozen=True)
class Offer:
    action: str
    edits: tuple[Edit, ...]
    verdict: Verdict
    reason: str = ""
    """A clause: what it assumes or, from SUSPECT up, what speaks against it."""
    uses: tuple[Use, ...] = ()
    """Those that the reason is about."""

    @property
    def fix(self) -> Fix | None:
        """As `check` offers it."""
        if self.verdict >= Verdict.SUSPECT:
            return None
        is_safe = self.verdict is Verdict.SAFE
        return Fix(is_safe, self.action if is_safe else f"{self.action}, assuming that {self.reason}", self.edits)

    @property
    def is_needed(self) -> bool:
        """Whether a use is seen to need the graph that the edit would cut."""
        return self.verdict >= Verdict.SUSPECT and any(use.how is How.NEEDS_GRAPH for use in self.uses)


class Project:
    """The reading of some files, made when it is first needed and shared by their judges."""

    def __init__(self, files: Sequence[File], surroundings: Surroundings) -> None:
        self.names, self.surroundings = {file: Names(file) for file in files}, surroundings
        self.is_partly_read = False

    @cached_property
    def reader(self) -> Reader:
        """If the imported files make it too much, their functions are taken for unlisted ones."""
        whole = list(self.names.values())
        reader = Reader(whole, self.surroundings, follows_imports=True)
        if not reader.is_complete and not whole[1:]:
            reader = Reader(whole, self.surroundings, follows_imports=False)
        self.is_partly_read = not reader.is_complete
        return reader

    @cached_property
    def timeline(self) -> Timeline:
        return Timeline(self.reader)


class Judge:
    def __init__(self, file: File, project: Project) -> None:
        self.file, self._project, self._surroundings = file, project, project.surroundings
        self.names = project.names[file]

    @property
    def reader(self) -> Reader:
        """Reading takes time, and some edits need only the names."""
        return self._project.reader

    @property
    def timeline(self) -> Timeline:
        return self._project.timeline

    def offer(
        self,
        action: str,
        edits: Iterable[Edit],
        assumption: str,
        against: Sequence[Use | None] = (),
        unseen: Sequence[Use] = (),
        verdict_against: Verdict = Verdict.WRONG,
    ) -> Offer:
        """An edit that is never safe by reading alone."""
        objections = tuple(use for use in against if use is not None)
        if self._project.is_partly_read or any(use.how is How.UNREAD for use in (*objections, *unseen)):
            return Offer(action, tuple(edits), Verdict.SUSPECT, "the code around it is too large to follow")
        if objections:
            return Offer(action, tuple(edits), verdict_against, objections[0].describe(self.file), objections)
        if unseen:
            return Offer(
                action, tuple(edits), Verdict.UNSEEN, f"{assumption}: {unseen[0].describe(self.file)}", tuple(unseen)
            )
        return Offer(action, tuple(edits), Verdict.UNOPPOSED, assumption)

    def use(self, node: ast.AST, what: str, how: How = How.READS) -> Use:
        return Use(how, self.names if node in self.names.scope else self.reader.names_of(node), node, what)

    def values(self, expr: ast.AST) -> Values:
        return self.reader.seen.get(expr, NOTHING)

    def cut(self, action: str, edits: Iterable[Edit], exprs: Collection[ast.AST], minds: Collection[How]) -> Offer:
        """An edit that takes the graph from what the expressions give. `minds` has the uses that it would change."""
        assumption = "nothing needs its graph"
        uses = self.reader.follow(exprs, enough=How.NEEDS_GRAPH)
        unseen = [
            use for use in uses if use.how in (How.ESCAPES, How.UNREAD) or (use.how is How.MIXES and How.MIXES in minds)
        ]
        unseen += [
            self.use(expr, "no way to {} is seen", How.ESCAPES) for expr in exprs if expr not in self.reader.seen
        ]
        against = [use for use in uses if use.how in minds and use.how is not How.MIXES]
        if against or not unseen or not self.reader.mentions_graphs:
            return self.offer(action, edits, assumption, sorted(against, key=lambda use: use.how.value), unseen)
        suspects = [
            use
            for use in self.reader.follow(exprs, guesses=True, enough=How.NEEDS_GRAPH)
            if use.how in (How.NEEDS_GRAPH, How.UNREAD)
        ]
        suspects = [use._replace(what=f"{use.what}, if unlisted code passes it on") for use in suspects]
        return self.offer(action, edits, assumption, suspects, unseen, Verdict.SUSPECT)

    def later_reader(self, name: str, after: ast.stmt, including: bool = False) -> Use | None:
        """What could still need a variable once the statement has ended."""
        names, scope = self.names, self.names.scope[after]
        if reads := names.reads_after(after, name, including):
            return self.use(reads[0], "{} is used again")
        calls = (
            call for reflects in _REFLECTS for call in self.file.calls_of(reflects) if isinstance(call.func, ast.Name)
        )
        for call in calls:
            if scope in self.file.ancestors(call) and not (called_name(call) == "vars" and call.args):
                return self.use(call, "{} can read any variable")
        if names.variable(scope, name)[0] is self.file.tree:
            others = (file for file in self._project.names if file is not self.file)
            importers = (file.name for file in others if name in file.identifiers and file.may_import(self.file))
            if user := self._surroundings.user_of(name) or next(importers, None):
                return self.use(after, f"{user} can import `{name}`")
        return None

    def ancestors(self, values: Iterable[Value]) -> set[Value]:
        """The values, their items, and all that they are computed from."""
        return set(self._walk_back(values))

    def _walk_back(self, values: Iterable[Value]) -> Iterator[Value]:
        found, waiting = set(), list(values)
        while waiting:
            if (value := waiting.pop()) not in found:
                found.add(value)
                yield value
                waiting += self.reader.made_from.get(value, ())
                waiting += self.reader.cells.get((value, Part.EVERYTHING), ()) if value.kind is Kind.BOX else ()

    def graph_of(self, call: ast.AST) -> set[Value]:
        """All that a backward pass may go through."""
        assert isinstance(call, ast.Call)
        roots = [*call.args[:1], *([call.func.value] if isinstance(call.func, ast.Attribute) else [])]
        return self.ancestors(value for expr in roots for value in self.values(expr))

    def bears_graph(self, values: Iterable[Value]) -> bool:
        for value in values:
            if any(each in self._bearing_graph for each in self._walk_back([value])):
                self._bearing_graph.add(value)
                return True
        return False

    @cached_property
    def _bearing_graph(self) -> set[Value]:
        """What is known so far to come from a parameter, so that a long chain is not walked again for each link."""
        return {PARAMETER}

    def storages(self, expr: ast.AST) -> set[Value]:
        return self.reader.storages(self.values(expr)) - UNKNOWN

    def later_writes(self, storages: set[Value], after: ast.stmt) -> list[Use]:
        """The in-place changes that can reach these storages between the statement and their being made anew."""
        found = []
        for node, written in self.reader.writes.items():
            names = self.reader.names_of(node)
            writer = names.file.statement_around(node)
            for storage in written & storages:
                if self.reader.cells.get((storage, Part.SHARES)):
                    continue  # A view; its base is in the set too.
                maker = self.statement_making(storage)
                if any(point.node is writer is not maker for point in self.timeline.after(after, _is(maker))):
                    found.append(Use(How.WRITES, names, node, "{} changes it in place afterwards"))
        return found

    def statement_making(self, value: Value) -> ast.stmt | None:
        site = value.site
        return self.reader.names_of(site).file.statement_around(site) if isinstance(site, ast.expr | ast.stmt) else None


def _is(statement: ast.stmt | None) -> Callable[[ast.AST], bool]:
    return lambda node: node is statement


def is_backward(node: ast.AST) -> bool:
    return called_name(node) in operations.BACKWARD_METHODS


def differentiates(node: ast.AST) -> bool:
    return is_backward(node) or called_name(node) in ("grad", "jacobian", "hessian", "vjp")


def has(test: Callable[[ast.AST], bool]) -> Callable[[ast.AST], bool]:
    """A test of statements, from one of the nodes in them."""
    return lambda statement: any(map(test, own_nodes(statement)))
