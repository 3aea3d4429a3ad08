"""`trace.coverage`: what the run did not see and why, and what was done to the program to see the rest."""

from __future__ import annotations

from typing import Any

from torchmemlint.evidence.notebooks import split_cell
from torchmemlint.model.capture import Capture, LoopPlace, Place, Process, Unseen
from torchmemlint.model.findings import Finding
from torchmemlint.tracer.settings import EXPLORING_SECONDS

_WHOLE = "--steps all"
_ENDINGS = {
    "time": f"not reached in {EXPLORING_SECONDS} s",
    "memory": "the trace ended because the machine's memory was filling",
    "uncut": "a loop before it could not be shortened",
    "publishing": "the trace ended before the program could upload a model from a shortened run",
}
_OUTCOMES = {"timeout": "not reached before the timeout", "interrupted": "the run was interrupted"}


def users_place(loop: LoopPlace | Unseen, record: Process) -> Place:
    """A library's loop goes by the user's line that started it."""
    return (loop.path, loop.line) if loop.path in record.ran or not loop.stack else loop.stack[0]


def failed_by_steering(record: Process) -> bool:
    """Whether the failure may be the tracer's doing, as when the program counts on a result for each sample."""
    return record.was_steered and record.error is not None and not (record.failure and record.failure.fatal)


def _reason(capture: Capture, record: Process) -> tuple[str, str | None]:
    """Why some code did not run, and the flag that would reach it."""
    run = capture.run
    if run.outcome in _OUTCOMES:
        return _OUTCOMES[run.outcome], "a longer --timeout" if run.outcome == "timeout" else None
    if failed_by_steering(record):
        return "the program failed after it had been shortened", _WHOLE
    if record.error is not None or run.exit_code:
        return "the program failed first", None
    if run.outcome == "finished":
        is_whole = not record.was_steered and run.max_batches is None
        return ("the program ended without running it", None) if is_whole else ("the shortened run ended first", _WHOLE)
    if not run.explored:
        return "the trace ended after the steps that were asked for", _WHOLE
    return _ENDINGS.get(record.ended_by or "time", "the trace ended first"), _WHOLE


def _at(place: Place) -> dict[str, Any]:
    path, cell = split_cell(place[0])
    return {"path": path, "line": place[1], **({} if cell is None else {"cell": cell})}


def coverage(capture: Capture, record: Process | None, suspects: list[Finding]) -> dict[str, Any]:
    """`suspects` are the static findings whose lines did not run."""
    if record is None:
        return {"complete": False, "unseen": [], "shortened": [], "forced": []}
    why, flag = _reason(capture, record)
    is_whole = why.startswith("the program ended")
    places: dict[Place, dict[str, Any]] = {}
    for unseen in record.unseen or ():
        if unseen.what == "thread":
            reason = "it started before the tracing did, and this Python cannot follow it"
            places[unseen.path, unseen.line] = {"what": "thread", "why": reason, "flag": "--python with 3.12 or later"}
        elif not is_whole:
            what = "third iteration of an outer loop" if unseen.what == "outer loop" else unseen.what
            places[users_place(unseen, record)] = {"what": what, "why": why, "flag": flag}
    for finding in suspects:
        places[finding.path, finding.line] = {"what": f"line that {finding.code} suspects", "why": why, "flag": flag}
    is_cut_short = capture.run.outcome in _OUTCOMES or record.error or record.ended_by in _ENDINGS
    if not places and not is_whole and (is_cut_short or record.unseen is None or not record.loops):
        last = next((loop.stack[0] for loop in reversed(record.loops) if loop.stack), (capture.run.target, 1))
        places[last] = {"what": "rest of the program", "why": why, "flag": flag}
    forced = {test.place: test for loop in record.loops for later in (loop, *loop.later) for test in later.forced}
    return {
        "complete": not places,
        "unseen": [{**_at(place), **entry} for place, entry in sorted(places.items())],
        "shortened": [
            {**_at(users_place(cut, record)), "iterations": cut.iterations, "of": cut.length} for cut in record.cuts
        ],
        "forced": [{**_at(place), "every": test.period} for place, test in sorted(forced.items())],
    }
