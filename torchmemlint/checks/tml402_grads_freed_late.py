"""TML402: old gradients stay through a forward pass or an evaluation."""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.checks import edits
from torchmemlint.checks.candidates import Candidate, by_route, finding, is_here, step
from torchmemlint.flow.events import GradientReset
from torchmemlint.flow.places import Place
from torchmemlint.flow.run import Run
from torchmemlint.model.findings import Fix
from torchmemlint.syntax import ir


def _held_through(run: Run, reset: GradientReset, stepped: Place) -> tuple[Place, str] | None:
    """The work that runs between the optimizer's step and the next freeing of the gradients.

    Evaluation after the loop is left out: with no graph, it peaks well below the training that came before it.
    """
    iteration = reset.place.iterations[-1]
    frees = [other.place.time for other in run.events.gradient_resets if other.place.time > stepped.time]
    until = min(frees, default=run.finished)

    def is_between(place: Place) -> bool:
        return iteration.began < place.time < reset.place.time or stepped.time < place.time < until

    for forward in run.events.forwards:
        if is_between(forward.place) and iteration in forward.place.iterations:
            return forward.place, "the forward pass" if forward.grad and not forward.evaluating else "evaluation"
    later = (load.place for load in run.events.loads if is_between(load.place))
    return next(((place, "the loading of another model") for place in later), None)


def check(run: Run) -> Iterator[Candidate]:
    reported = set()
    freeing = (reset for reset in run.events.gradient_resets if reset.to_none is not False and not reset.by_hand)
    for group in by_route(run, freeing, lambda reset: reset.place):
        reset = group[-1]
        place = reset.place
        if not place.iterations or not is_here(run, place) or place.iterations[-1].loop in reported:
            continue
        iteration = place.iterations[-1]
        steps = [found for found, _ in run.events.optimizer_steps if iteration in found.iterations]
        others = [
            other.place
            for other in run.events.gradient_resets
            if iteration in other.place.iterations and other.target is reset.target
        ]
        if (
            not steps
            or steps[-1].time < place.time
            or any(other.time > steps[-1].time for other in others)
            or others[0] is not place
        ):
            continue
        held = _held_through(run, reset, steps[-1])
        if held is not None:
            reported.add(iteration.loop)
            yield Candidate(
                place.node,
                finding(
                    "TML402",
                    "note",
                    place.module,
                    place.node,
                    f"The last step's gradients are freed only here, so they stay through {held[1]}.",
                    "That adds up to one copy of the parameters to the memory in use there.",
                    "Free them right after the optimizer's step.",
                    [step(steps[-1], "the gradients are last used here"), step(held[0], "they are still held here")],
                    [_move(place, steps[-1])],
                ),
            )


def _move(reset: Place, stepped: Place) -> Fix | None:
    module, statement = reset.module, reset.statement
    if stepped.function is not reset.function or stepped.module is not module or not isinstance(statement, ir.Evaluate):
        return None
    insertion = edits.insert_after(module, stepped.statement, module.text[statement.start : statement.end])
    if insertion is None:
        return None
    return Fix(False, "Move it after the optimizer's step", (edits.remove_statement(module, statement), insertion))
