"""TML304: `x = torch.cat([x, new])` over a data set."""

from __future__ import annotations

import re
from collections.abc import Iterator

from torchmemlint.checks.candidates import Candidate, by_route, finding, in_checked_file, quoted, span_of
from torchmemlint.flow.places import GuardKind, LoopKind
from torchmemlint.flow.run import Run
from torchmemlint.flow.values import Size, contents


def check(run: Run) -> Iterator[Candidate]:
    inputs = {data.made.node for forward in run.events.forwards for value in forward.inputs for data in contents(value)}
    for group in by_route(run, run.events.concatenations, lambda event: event.place):
        event = group[-1]
        result = event.result
        loop = next(
            (
                loop
                for loop in reversed(event.place.loops_outlived_by(event.holder.born))
                if loop.is_long and loop.runs_model
            ),
            None,
        )
        if loop is None or GuardKind.LIMIT in event.place.guards_within(loop):
            continue
        place = in_checked_file(run, event.place, loop.call_depth)
        # What is fed back into the model is a context that has to grow; what is backpropagated is needed whole.
        if (
            place is None
            or result.made.node in inputs
            or any(other.result.node and other.result.node.backwards for other in group)
        ):
            continue
        # A loop inside the batch loop is over the few items of one batch.
        around = event.place.loops[: event.place.loops.index(loop)]
        name, module = re.escape(event.place.module.code_of(event.target)), event.place.module
        if re.search(
            rf"{name}\s*=\s*{name}\[[^]]*:",
            module.code_of(event.place.function) if event.place.function else module.code,
        ):
            continue  # A window that is cut back to its length.
        is_whole_pass = loop.kind is LoopKind.LOADER or not any(
            outer.feeds_model and not outer.trains for outer in around
        )
        is_large = any(data.size is Size.BATCH for part in result.joins for data in contents(part))
        yield Candidate(
            event.place.node,
            finding(
                "TML304",
                "warning" if is_large and is_whole_pass else "note",
                place.module,
                span_of(place),
                f"{quoted(event.place, event.target)} is copied whole on every batch to add one more piece.",
                "Each copy needs the old and the new tensor at once, and its ever larger sizes fragment the "
                "allocator's cache.",
                "Append the pieces to a list and concatenate once after the loop, or fill a preallocated tensor.",
            ),
        )
