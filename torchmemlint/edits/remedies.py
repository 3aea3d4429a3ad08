"""The checks' way in: a check says which edits it wishes for, and gets those that the judge lets pass."""

from __future__ import annotations

import ast
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import accumulate
from pathlib import PurePath
from typing import Any, Protocol

from torchmemlint.edits import gradient_fixes, graph_fixes, hook_fixes, storage_fixes
from torchmemlint.edits.file import File
from torchmemlint.edits.judge import Judge, Offer, Project, Verdict
from torchmemlint.edits.wish import Wish
from torchmemlint.model.findings import Finding

Text = tuple[str, str]
"""A file's path and its text."""


class Others(Protocol):
    """The project's other files."""

    def importers(self, path: str) -> Iterable[Text]:
        """The files that can get at its names, also by way of an `__init__.py` or an `import *`."""

    def imported(self, path: str, module: str) -> Text | None:
        """The project's file that `path` means by a module's name, which starts with dots if it is relative."""


class Remedies:
    """For one file, which is read when the first wish comes."""

    def __init__(self, path: str, text: str, others: Others) -> None:
        self._path, self._text, self._others = path, text, others

    def offer(self, finding: Finding, wishes: Sequence[Wish]) -> Finding:
        """With its fixes, best first, and with advice that does not ask for an edit that would be wrong."""
        built = [(wish, offer) for wish in wishes if (offer := self.judged(wish)) is not None]
        # Wishes of one kind are places for the same edit, such as a store and the call that feeds it.
        best = {
            kind: min((offer for wish, offer in built if wish.kind == kind), key=lambda offer: offer.verdict)
            for kind in dict.fromkeys(wish.kind for wish, _ in built)
        }
        removal = best.pop("remove_hook", None)  # The program may be about to use the hook, so it is only a choice.
        fixes = [offer.fix for offer in best.values() if offer.fix]
        advice = finding.advice if fixes or not best else _advice(finding, *next(iter(best.items())))
        alternatives = (*fixes[1:], *([removal.fix] if removal and removal.fix else []))
        return replace(finding, advice=advice, fix=next(iter(fixes), None), alternatives=alternatives)

    def judged(self, wish: Wish) -> Offer | None:
        """The edit with its verdict, or None if it cannot be written there."""
        if (judge := self._judge) is None:
            return None
        nodes = [judge.file.node_between(*map(self._position, span)) for span in wish.spans]
        if not nodes or nodes[0] is None or judge.file.is_in_string(nodes[0]):
            return None
        if wish.kind in _ON_EXPRESSIONS:
            exprs = [e for e in nodes if isinstance(e, ast.expr) and not graph_fixes.is_never_a_tensor(judge, e)]
            return _ON_EXPRESSIONS[wish.kind](judge, exprs, wish) if exprs else None
        kind, build = _ON_ONE_NODE[wish.kind]
        node = judge.file.statement_around(nodes[0]) if issubclass(kind, ast.stmt) else nodes[0]
        return build(judge, node, wish, nodes[-1] if nodes[1:] else None) if isinstance(node, kind) else None

    @cached_property
    def _judge(self) -> Judge | None:
        """None for a file that this Python cannot parse, since nothing can be said of its uses."""
        file = _parsed(self._path, self._text)
        return Judge(file, Project([file], _Surroundings(self._path, self._others))) if file else None

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *accumulate(len(line) + 1 for line in self._text.split("\n"))]

    def _position(self, offset: int) -> tuple[int, int]:
        line = bisect_right(self._line_starts, offset)
        return line, offset - self._line_starts[line - 1] + 1


class _Surroundings:
    """The other files, for the judge. Apart from `Remedies`, so that the two form no cycle."""

    def __init__(self, path: str, others: Others) -> None:
        self._path, self._others = path, others
        self._imported: dict[tuple[str, str], File | None] = {}

    @cached_property
    def _importers(self) -> dict[str, str]:
        return dict(self._others.importers(self._path))

    def user_of(self, name: str) -> str | None:
        for path, text in self._importers.items():
            if name in text and ((file := _parsed(path, text)) is None or name in file.identifiers):
                return PurePath(path).name
        return None

    def imported(self, importer: File, module: str) -> File | None:
        if (importer.path, module) not in self._imported:
            found = self._others.imported(importer.path, module)
            self._imported[importer.path, module] = _parsed(*found) if found else None
        return self._imported[importer.path, module]


@lru_cache(maxsize=64)
def _parsed(path: str, text: str) -> File | None:
    try:
        return File(path, PurePath(path).name, text)
    except SyntaxError:
        return None


def _advice(finding: Finding, kind: str, opposed: Offer) -> str:
    if kind == "move_zero_grad":
        return f"Free them after their last use as well. This call has to stay, since {opposed.reason}."
    if not opposed.uses or kind not in _IF_THE_GRAPH_IS_NEEDED:
        return f"{finding.advice} There is no automatic fix, since {opposed.reason}."
    verb = "is" if opposed.verdict is Verdict.WRONG else "may be"
    needed = "graph" if opposed.is_needed else "tensor itself"
    return f"The {needed} {verb} needed, since {opposed.reason}. {_IF_THE_GRAPH_IS_NEEDED[kind]}"


_IF_THE_GRAPH_IS_NEEDED = {
    **dict.fromkeys(("detach", "detach_unsure"), "Let go of the value once that has run."),
    "cut_state": "If gradients are not meant to reach earlier steps, detach the state between steps.",
    "no_grad": "Turn grad off only for the calls that do not need it.",
    "drop_retain_graph": "Retain it only until the last backward pass through it.",
}


def _detach(judge: Judge, exprs: list[ast.expr], wish: Wish) -> Offer:
    offer = graph_fixes.detach(judge, exprs, wish.is_tensor)
    if offer.verdict is Verdict.SUSPECT and not offer.uses and isinstance(exprs[0], ast.Name) and not exprs[1:]:
        offer = graph_fixes.detach_if_tensor(judge, exprs[0]) or offer
    if wish.kind == "detach_unsure" and offer.verdict is Verdict.SAFE:
        return replace(offer, verdict=Verdict.UNSEEN, reason="nothing needs its graph")
    return offer


_ON_EXPRESSIONS: dict[str, Callable[[Judge, list[ast.expr], Wish], Offer]] = {
    "detach": _detach,
    "detach_unsure": _detach,
    "clone": lambda judge, exprs, _: storage_fixes.clone(judge, exprs),
    "cpu": lambda judge, exprs, _: storage_fixes.to_cpu(judge, exprs),
    "detach_cpu": lambda judge, exprs, _: storage_fixes.to_cpu(judge, exprs, detaches=True),
}


def _plainly(build: Callable[[Judge, Any], Offer | None]) -> Callable[[Judge, Any, Wish, Any], Offer | None]:
    return lambda judge, node, _wish, _second: build(judge, node)


_ON_ONE_NODE: dict[str, tuple[type[ast.AST], Callable[[Judge, Any, Wish, Any], Offer | None]]] = {
    "no_grad": (ast.stmt, _plainly(graph_fixes.under_no_grad)),
    "cut_state": (
        ast.expr,
        lambda judge, state, wish, _: graph_fixes.cut_state(judge, state, wish.name == "tuple" if wish.name else None),
    ),
    "drop_retain_graph": (ast.Call, _plainly(graph_fixes.drop_retain_graph)),
    "save_for_backward": (ast.Assign, _plainly(graph_fixes.save_for_backward)),
    "copy_instead": (ast.Assign, _plainly(storage_fixes.copy_in_place)),
    "remove_hook": (ast.stmt, _plainly(hook_fixes.unregister_hook)),
    "remove_call": (ast.Expr, _plainly(storage_fixes.remove_call)),
    "load_on_host": (ast.Call, _plainly(storage_fixes.load_to_host)),
    "delete_after_use": (
        ast.Assign,
        lambda judge, assignment, _, training: storage_fixes.delete_after_last_use(judge, assignment, training),
    ),
    "delete_before": (ast.stmt, lambda judge, at, wish, _: storage_fixes.delete_before(judge, at, wish.name)),
    "delete_too": (ast.Delete, lambda judge, at, wish, _: storage_fixes.delete_too(judge, at, wish.name)),
    "set_to_none": (ast.Call, _plainly(gradient_fixes.set_to_none)),
    "move_zero_grad": (ast.Call, _plainly(gradient_fixes.move_zero_grad)),
}
