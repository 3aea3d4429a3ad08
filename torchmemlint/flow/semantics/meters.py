"""Libraries' objects whose `update` adds a value to a running sum, graph and all."""

from __future__ import annotations

from collections.abc import Hashable

from torchmemlint.flow.semantics import items, slots, tensors
from torchmemlint.flow.state.graph import Link
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import LOOSE, NONE, PLAIN, Arguments, Box, Data, Holder, Value
from torchmemlint.syntax import ir

AVERAGE_METERS = frozenset(
    f"{module}.AverageMeter"
    for module in ("timm.utils", "timm.utils.metrics", "fairseq.meters", "fairseq.logging.meters")
)


def call_method(run: Run, meter: Data, name: str, arguments: Arguments) -> Value:
    if name == "update":
        value = arguments.get(0, "val") or PLAIN
        _add(run, meter, "sum", value, arguments.receiver, arguments.source_of(value))
        meter.fields["avg"] = meter.fields["sum"]
    elif name == "reset":
        meter.releases.append(run.place(arguments.call))
        run.heap.write(meter, "sum", PLAIN)
    return NONE


def count(run: Run, counter: Box, added: Value, target: ir.Expr | None, source: ir.Expr | None) -> None:
    """`Counter.update` and `+=` add each value of a mapping to the one that it has under that key."""
    _add(run, counter, (LOOSE, None), items.read_item(run, added, PLAIN, source or run.stack.statement), target, source)


def _add(run: Run, holder: Holder, key: Hashable, value: Value, target: ir.Expr | None, source: ir.Expr | None) -> None:
    total = tensors.derive(run, [holder.fields.get(key, PLAIN), value], Link.SUM, run.stack.statement)
    slots.write_slot(run, holder, key, total, target, source)
