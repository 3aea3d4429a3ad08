"""TML310: `itertools.cycle`, `list()` or `tee` keeps every batch of a loader."""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.checks.candidates import (
    Candidate,
    Dismissed,
    Verdict,
    assumes_grad,
    finding,
    is_here,
    quoted,
)
from torchmemlint.flow.semantics import items
from torchmemlint.flow.state.events import (
    OutsideCall,
)
from torchmemlint.flow.state.places import Loop
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    NONE,
    Data,
    Value,
    Zipped,
    contents,
    is_computed,
    lineage_of,
    options_of,
)
from torchmemlint.syntax import ir
from torchmemlint.syntax.outline import last_name

_ADVICE = {
    "itertools.cycle": "Start the loader again instead: `itertools.chain.from_iterable(itertools.repeat(loader))`.",
    "itertools.tee": "Iterate over the loader once for each use, or keep the copies in step.",
    "builtins.list": "Iterate over the loader itself; `len(loader)` counts its batches, and `next(iter(loader))` "
    "takes one.",
}


def _is_loader(run: Run, call: OutsideCall, value: Value) -> bool:
    """By its class or, for `cycle`, by its elements' going into a model in a training loop."""
    if isinstance(value, Zipped):
        return any(map(items.is_loader, value.parts))
    if any(map(items.is_loader, options_of(value))):
        return True
    if not isinstance(value, Data) or is_computed(value) or call.name != "itertools.cycle":
        return False
    loops = {
        loop for forward in run.events.forwards for loop in forward.place.loops if loop.trains and loop.feeds_model
    }
    drawing = (each for each in run.events.outside_calls if each.name == "builtins.next" and each.place.iterations)
    sources = [loop.over for loop in loops] + [each.arguments.get(0) for each in drawing if _feeds(run, each, loops)]
    return any(value in (source, *getattr(source, "parts", ())) for source in sources)


def _may_be_a_loader(call: OutsideCall, value: Value, written: ir.Expr | None) -> bool:
    """Something unknown goes round and round under that name. A name alone is worth a note at most."""
    is_unknown = isinstance(value, Data) and not is_computed(value) and not value.origin
    name = last_name(ir.path_of(written)).removesuffix("()") if written else ""
    return call.name == "itertools.cycle" and is_unknown and name.lower().endswith("loader")


def _feeds(run: Run, draw: OutsideCall, training: set[Loop]) -> bool:
    """What `next` gives in a training loop is a batch: something of it is put on the device."""
    moves = (each for each in run.events.outside_calls if each.name in ("to", "cuda") and each.receiver)
    moved = (holder for each in moves for holder in lineage_of(each.receiver or NONE))
    return draw.place.loops[-1] in training and not set(contents(draw.result)).isdisjoint(moved)


def check(run: Run) -> Iterator[Verdict]:
    for call in run.events.outside_calls:
        if call.name not in _ADVICE or (loader := call.arguments.get(0)) is None or not is_here(run, call.place):
            continue
        written = call.arguments.source_of(loader)
        is_sure = _is_loader(run, call, loader)
        if not (is_sure or _may_be_a_loader(call, loader, written)):
            if call.name == "itertools.cycle":
                yield Dismissed("TML310", call.place, "nothing shows that it is given a loader", assumes_grad(run))
        elif written is None or any(ir.called_name(node) in ("islice", "range") for node in ir.walk(written)):
            yield Dismissed("TML310", call.place, "only the first batches are taken")
        else:
            found = finding(
                "TML310",
                "warning" if is_sure and call.name != "itertools.tee" else "note",
                call.place.module,
                call.place.node,
                f"`{last_name(call.name)}` keeps every batch of {quoted(call.place, written)}.",
                "The whole data set ends up in memory as it is loaded, and is never shuffled or augmented again.",
                _ADVICE[call.name],
            )
            yield Candidate(call.place.node, found, ask_callers=not is_sure and assumes_grad(run))
