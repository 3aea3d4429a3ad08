"""TML103: recurrent state is carried across steps with its graph."""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.checks import edits
from torchmemlint.checks.candidates import Candidate, finding, quoted, span_of
from torchmemlint.checks.carries import attribute_of, carry_groups, is_reset
from torchmemlint.checks.retention import Retention, blame, flow_of, judge
from torchmemlint.flow.events import Carry
from torchmemlint.flow.graph import Certainty, Cost, origin_of
from torchmemlint.flow.places import Place
from torchmemlint.flow.run import Run
from torchmemlint.model.findings import Fix, Level
from torchmemlint.syntax import ir


def _retention(run: Run, carry: Carry) -> Retention | None:
    later = [backward for backward in carry.earlier.backwards if backward.place.time > carry.began]
    if not later and not carry.node.backwards:
        return judge(run, carry.place, carry.node, [carry.loop], carry.holder, attribute_of(carry))
    each_step = [backward for backward in later if backward.place.within(carry.loop)]
    origin = origin_of(carry.node, carry.began)
    if not each_step or origin is None or not carry.loop.is_long or carry.node.certainty < Certainty.LIKELY:
        return None
    # Without retain_graph the second step would raise, so code that runs must cut the graph somewhere unseen.
    level: Level = "error" if any(backward.retains for backward in each_step) else "note"
    return Retention(level, Cost.ACTIVATIONS, carry.loop, origin, carry.node, ask_callers=False)


def check(run: Run) -> Iterator[Candidate]:
    for group in carry_groups(run, through_model=True):
        judged = [(carry, _retention(run, carry)) for carry in group if not is_reset(run, carry)]
        for carry, retention in reversed(judged):
            place = blame(run, carry.place, retention) if retention else None
            if retention is None or place is None:
                continue
            if retention.level is None:
                yield Candidate(carry.place.node, ask_callers=retention.ask_callers)
                continue
            state = quoted(carry.place, carry.target)
            trains = bool(carry.earlier.backwards) or carry.loop.trains
            fixes = _cuts(carry, place) if trains else [edits.under_no_grad(place, carry.loop), *_cuts(carry, place)]
            yield Candidate(
                carry.place.node,
                finding(
                    "TML103",
                    retention.level,
                    place.module,
                    span_of(place),
                    f"{state} goes back into the model with its graph, so one graph spans all iterations.",
                    "The activations of every iteration so far stay, so memory grows until it runs out.",
                    f"Detach {state} between steps." if trains else "Run the loop under `torch.no_grad()`.",
                    flow_of(carry.place, retention, f"{state} carries it to the next iteration"),
                    fixes,
                ),
                retention.ask_callers,
            )
            break


def _cuts(carry: Carry, place: Place) -> list[Fix | None]:
    """Detaches the state at the end of the loop's body or of the step. It may be one tensor or a tuple of them."""
    module, start = place.module, carry.loop.start
    if place is not carry.place:
        return []
    name = module.text[carry.target.start : carry.target.end]
    in_loop = start is not None and start.function is place.function and isinstance(start.statement, ir.For | ir.While)
    last = (
        start.statement.body[-1]
        if in_loop and start and isinstance(start.statement, ir.For | ir.While)
        else place.statement
    )
    lines = [f"{name} = {name}.detach()", f"{name} = tuple(part.detach() for part in {name})"]
    insertions = [(line, edits.insert_after(module, last, line)) for line in lines]
    return [Fix(False, f"Add `{line}`", (edit,)) for line, edit in insertions if edit]
