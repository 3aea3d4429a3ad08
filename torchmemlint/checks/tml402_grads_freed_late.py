"""TML402: old gradients stay through a forward pass or an evaluation."""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.checks.candidates import (
    Candidate,
    Dismissed,
    Verdict,
    by_route,
    finding,
    is_here,
    step,
)
from torchmemlint.checks.scale import looks_large
from torchmemlint.checks.wishes import wish
from torchmemlint.flow.state.events import (
    Forward,
    GradientReset,
)
from torchmemlint.flow.state.places import Place
from torchmemlint.flow.state.run import Run


def _held_through(run: Run, reset: GradientReset, stepped: Place) -> Forward | None:
    """The first pass that runs between the optimizer's step and the next freeing of the gradients.

    Evaluation after the loop is left out: with no graph, it peaks well below the training that came before it.
    """
    iteration = reset.place.iterations[-1]
    frees = [other.place.time for other in run.events.gradient_resets if other.place.time > stepped.time]
    until = min(frees, default=run.events.finished)

    def is_between(place: Place) -> bool:
        return iteration.began < place.time < reset.place.time or stepped.time < place.time < until

    passes = [each for each in run.events.forwards if is_between(each.place) and iteration in each.place.iterations]
    return max(passes, key=lambda forward: forward.grad is not False, default=None)


def _own_step(run: Run, reset: GradientReset) -> Place | None:
    """The last step, in the same iteration, of the optimizer whose gradients these are."""
    steps = [pair for pair in run.events.optimizer_steps if reset.place.iterations[-1] in pair[0].iterations]
    own = [place for place, optimizer in steps if optimizer is reset.target]
    is_of_a_model = (
        not own and len({optimizer for _, optimizer in steps}) == 1 and getattr(reset.target, "is_module", False)
    )
    return own[-1] if own else steps[-1][0] if is_of_a_model else None


def _excuse(run: Run, reset: GradientReset, stepped: Place, held: Forward) -> str | None:
    iteration = reset.place.iterations[-1]
    if reset.to_none is None and (run.options.torch_version or (2, 0)) < (2, 0) and not run.options.is_only_a_floor:
        return "on this torch it frees nothing, wherever it is"
    passes = [backward.place.time for backward in run.events.backwards if iteration in backward.place.iterations]
    if any(not reset.place.time < time < stepped.time for time in passes):
        return "another backward pass may fill these gradients before they are freed"
    if looks_large(run) or (held.grad is not False and _is_of_unknown_size(run, held)):
        return None
    return "nothing shows that the model is large, and with it the gradients"


def _is_of_unknown_size(run: Run, held: Forward) -> bool:
    """Only a caller could tell what the model is."""
    return any(each in run.events.parameters.values() for each in held.model.lineage())


def check(run: Run) -> Iterator[Verdict]:
    reported = set()
    freeing = (reset for reset in run.events.gradient_resets if reset.to_none is not False and not reset.by_hand)
    for group in by_route(run, freeing, lambda reset: reset.place):
        reset, place = group[-1], group[-1].place
        if not place.iterations or not is_here(run, place) or place.iterations[-1].loop in reported:
            continue
        stepped = _own_step(run, reset)
        others = [
            other.place
            for other in run.events.gradient_resets
            if place.iterations[-1] in other.place.iterations and other.target is reset.target
        ]
        if stepped is None or others[0] is not place or others[-1].time > stepped.time:
            continue
        held = _held_through(run, reset, stepped)
        if held is not None and (reason := _excuse(run, reset, stepped, held)) is not None:
            yield Dismissed("TML402", place, reason)
        elif held is not None:
            reported.add(place.iterations[-1].loop)
            work = "evaluation" if held.grad is False else "the forward pass"
            found = finding(
                "TML402",
                "note",
                place.module,
                place.node,
                f"The last step's gradients are freed only here, so they stay through {work}.",
                "That adds up to one copy of the parameters to the memory in use there.",
                "Free them right after the optimizer's step.",
                [step(stepped, "the gradients are last used here"), step(held.place, "they are still held here")],
            )
            yield Candidate(place.node, found, [wish("move_zero_grad", place.node)], not looks_large(run))
