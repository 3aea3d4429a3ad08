"""Running to the reader: what an edit does to the code that comes after the traced steps."""

from __future__ import annotations

import ast
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from torchmemlint.edits.candidates import Candidate, Effect
from torchmemlint.edits.file import called_name, own_nodes
from torchmemlint.edits.program import Program
from torchmemlint.evidence.source import named
from torchmemlint.model.capture import Place
from torchmemlint.proof.agreement import Baseline
from torchmemlint.proof.lab import Lab, Rejected
from torchmemlint.proof.trial import Request, Sources, Trial
from torchmemlint.proof.tripwires import Wire, wired, wires_added, wires_moved
from torchmemlint.reports.wording import counted


class Unproved(Exception):
    """Nothing spoke against the edit, and no run got far enough to vouch for it."""

    def __init__(self, reason: str, lacks_memory: bool = False) -> None:
        super().__init__(reason)
        self.lacks_memory = lacks_memory
        """A further edit may let the run get there."""


@dataclass(frozen=True)
class Doubts:
    """What reading left open about the edits since the last proof."""

    wires: tuple[Wire, ...] = ()
    has_unwired: bool = False
    """Some edit has no tripwire, so only the same results at the program's end can prove it."""
    readers: frozenset[tuple[str, str]] = frozenset()
    """The lines that use an edited value in unknown ways, by path and text."""

    def __bool__(self) -> bool:
        return bool(self.wires) or self.has_unwired


def doubts_about(
    candidates: Sequence[Candidate], program: Program, edited: Sources, earlier: Doubts | None = None
) -> Doubts:
    """`program` is without the candidates' edits, and `edited` has them all."""
    earlier = earlier or Doubts()
    wires, has_unwired, readers = list(earlier.wires), earlier.has_unwired, earlier.readers
    for path in dict.fromkeys(candidate.path for candidate in candidates):
        own = [candidate for candidate in candidates if candidate.path == path]
        edits = [edit for candidate in own for edit in candidate.fix.edits]
        wires = wires_moved(wires, path, edits)
        for candidate in (candidate for candidate in own if not candidate.fix.safe):
            added = wires_added(path, edited[path], edits, candidate.fix.edits)
            wires += added
            has_unwired |= not added or candidate.effect not in (Effect.CUTS_GRAPH, Effect.NONE)
            places = filter(None, (program.statement_at(*place) for place in candidate.readers))
            readers |= {(file.path, file.lines[statement.lineno - 1].strip()) for file, statement in places}
    return Doubts(tuple(wires), has_unwired, readers)


class Readers:
    def __init__(self, lab: Lab) -> None:
        self._lab = lab
        self._baselines: dict[int, Baseline] = {}
        self._too_long: str | None = None

    def prove(self, before: Trial, after: Trial, doubts: Doubts, kinds: Collection[str] | None = None) -> str:
        """`before` and `after` are short runs that agree. Says how far the proof went; raises Rejected or Unproved."""
        watched = self._watch(after.edited, doubts) if doubts.wires else None
        if watched is None and self._too_long:
            raise Unproved(self._too_long)
        edited = self.whole(after, "with the edit, on to the end")
        if edited.crash and not edited.out_of_memory:
            if self.whole(before, "without the edit, on to the end").crash != edited.crash:
                raise Rejected(f"with this edit, {edited.crash} after {counted(edited.work, 'step')}")
            raise Unproved(f"with or without it, {edited.crash} before its end")
        if not edited.ended and (watched is None or edited.out_of_memory):
            raise self._fell_short(edited, "the program's end")
        reference = self.whole(before, "without the edit, on to the end")
        results = self.compare(reference, edited, kinds)
        if watched is not None:
            return f"{results}; {watched}"
        if not reference.ended:
            results = self._compare_with_room(reference, edited, kinds)
        return f"{results}; run to the program's end"

    def go_on(self, before: Trial, after: Trial, kinds: Collection[str] | None = None) -> str:
        """Compares for as long as time allows, for an edit that does not depend on it. Raises Rejected."""
        edited = self.whole(after, "with the edit, on to the end")
        reference = self.whole(before, "without the edit, on to the end")
        if edited.crash and not edited.out_of_memory and edited.crash != reference.crash:
            raise Rejected(f"with this edit, {edited.crash} after {counted(edited.work, 'step')}")
        until = "to the program's end" if edited.ended else f"for {counted(edited.work, 'step')}"
        return f"{self.compare(reference, edited, kinds)}; run {until}"

    def whole(self, trial: Trial, purpose: str) -> Trial:
        return trial if trial.ended else self._lab.run(purpose, replace(trial.request, whole=True))

    def compare(self, reference: Trial, edited: Trial, kinds: Collection[str] | None) -> str:
        baseline = self._baselines.setdefault(id(reference), Baseline(self._lab, reference))
        return baseline.compare(edited) if kinds is None else baseline.compare(edited, kinds)

    def _compare_with_room(self, reference: Trial, edited: Trial, kinds: Collection[str] | None) -> str:
        if reference.out_of_memory and "scale" not in reference.request.observe:
            request = self._lab.weighed(replace(reference.request, whole=True))
            reference = self._lab.run("without the edit, with tensors moved out to make room", request)
        if not reference.ended:
            reason = self._fell_short(reference, "the program's end")
            raise Unproved(f"there is nothing to compare its end with: without the edit, {reason}")
        return self.compare(reference, edited, kinds)

    def _watch(self, edited: Sources, doubts: Doubts) -> str | None:
        """What the tripwires have shown, or None if they cannot vouch for every edit."""
        sources = {path: wired(path, data, doubts.wires) for path, data in edited.items()}
        trial = self._lab.run(
            "with a tripwire in the edit, on to its reader", Request(sources, True, {"tripwires": True})
        )
        seen = [observed.tripwires for observed in trial.observed]
        for wires in seen:
            if wires.tripped is not None:
                where = f" at {named(self._lab.on_disk(trial, wires.tripped[0]))}" if wires.tripped else ""
                raise Rejected(f"the backward pass{where} needs the graph, after {counted(trial.work, 'step')}")
        if trial.crash and not trial.out_of_memory:
            self._explain_crash(trial, edited)
        emptied = all(wires.emptied >= len(doubts.wires) for wires in seen) and not trial.crash
        unreached = None if trial.ended else _unreached(trial, doubts)
        if not trial.ended and (unreached or not emptied):
            goal = named(self._lab.on_disk(trial, unreached)) if unreached else "the store was emptied"
            raise self._fell_short(trial, goal)
        if doubts.has_unwired or any(wires.written or wires.unwatched for wires in seen):
            return None
        only_copies = all(wire.name == "clone" for wire in doubts.wires)
        what = "nothing wrote to the view or its copy" if only_copies else "no backward pass needed the graph"
        until = "the program's end" if trial.ended else "where the store was read and emptied"
        return f"{what} in {counted(trial.work, 'step')}, up to {until}"

    def _explain_crash(self, trial: Trial, edited: Sources) -> None:
        plain = self._lab.run("with the edit, on to the end", Request(edited, whole=True))
        if plain.crash and not plain.out_of_memory:
            raise Rejected(f"with this edit, {plain.crash} after {counted(plain.work, 'step')}")
        raise Unproved(f"with a tripwire in the edit, {trial.crash}")

    def _fell_short(self, trial: Trial, goal: str) -> Unproved:
        steps = counted(trial.work, "step")
        if not trial.timed_out:
            return Unproved(f"{trial.crash or 'it filled the memory'} after {steps}, before {goal}", lacks_memory=True)
        advice = "a longer --timeout, or a shorter job, would let it get there"
        self._too_long = f"time ran out after {steps}, before the program's end; {advice}"
        return Unproved(f"time ran out after {steps}, before {goal}; {advice}")


def _unreached(trial: Trial, doubts: Doubts) -> Place | None:
    """A line that may yet want the graph: one that reading could not clear, or any backward pass."""
    cuts = any(wire.name != "clone" for wire in doubts.wires)
    for file in trial.program.files.values():
        for statement in file.statements:
            is_reader = (file.path, file.lines[statement.lineno - 1].strip()) in doubts.readers
            backpropagates = cuts and any(called_name(node) in ("backward", "grad") for node in own_nodes(statement))
            # A line can run without the statement that follows an `if` on it.
            parent = file.parents[statement]
            is_hidden = isinstance(parent, ast.stmt) and parent.lineno == statement.lineno
            if (is_reader or backpropagates) and (is_hidden or not file.has_run(statement)):
                return file.name, statement.lineno
    return None
