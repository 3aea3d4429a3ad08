"""What the checks of several files each say is said once."""

from __future__ import annotations

from dataclasses import replace

from torchmemlint.model.catalog import UNUSED_SUPPRESSION
from torchmemlint.model.findings import SEVERITY, Finding, FlowStep

SAME_HERE = "the same holds here"


def without_echoes(by_file: dict[str, list[Finding]]) -> dict[str, list[Finding]]:
    """A leak in a layer is found in the layer's file, and again where a loop in another file calls the layer.

    The first has the line to change, and the second knows what it costs.
    """
    findings = [each for found in by_file.values() for each in found]
    originals = {(each.path, each.line, each.code): each for each in findings}
    instead: dict[int, Finding | None] = {}
    for echo in sorted(findings, key=lambda each: SEVERITY[each.level]):
        store = echo.flow[-1] if echo.flow and echo.flow[-1].path != echo.path else None
        original = originals.get((store.path, store.line, echo.code)) if store else None
        if original is not None and (original.level != "note" or echo.level == "note"):
            instead[id(echo)] = None
            if SEVERITY[echo.level] > SEVERITY[original.level]:
                instead[id(original)] = replace(original, level=echo.level, cost=echo.cost, flow=echo.flow)
    return {path: [kept for each in found if (kept := instead.get(id(each), each))] for path, found in by_file.items()}


def with_habits_said_once(findings: list[Finding]) -> list[Finding]:
    """A note that several files would get word for word goes to the first of them, and lists the other places."""
    firsts: dict[tuple[str, str], Finding] = {}
    repeats: dict[int, list[Finding]] = {}
    for note in (each for each in findings if each.level == "note" and each.code != UNUSED_SUPPRESSION):
        first = firsts.setdefault((note.code, note.message), note)
        if first.path != note.path:
            repeats.setdefault(id(first), []).append(note)
    folded = {id(each) for others in repeats.values() for each in others}
    return [_listing(each, repeats.get(id(each), [])) for each in findings if id(each) not in folded]


def _listing(note: Finding, others: list[Finding]) -> Finding:
    steps = (FlowStep(each.path, each.line, SAME_HERE, each.cell) for each in others)
    more = f" The same holds in {len(others)} more place{'s' * (len(others) > 1)}, in other files."
    return replace(note, message=note.message + more, flow=(*note.flow, *steps)) if others else note
