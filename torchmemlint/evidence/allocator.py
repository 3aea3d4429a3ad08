"""TML904 and TML902: why an allocation failed, and reserved memory that cannot be used."""

from __future__ import annotations

from typing import Any

from torchmemlint.evidence.retention import Retention
from torchmemlint.evidence.source import Source, named
from torchmemlint.evidence.units import MIB, size
from torchmemlint.model.capture import Failure, Pin, Place, Process, Stack, Varying
from torchmemlint.model.findings import Evidence, Finding, FlowStep, Level

PART_NAMES = {"optimizer": "optimizer state", "other": "other tensors", "retained": "kept from earlier steps"}
EXPANDABLE = "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
_LEAK_SHARE = 0.1
_WASTE_SHARE = 0.2
_WORTH_REPORTING = 256 * MIB


def parts_in_words(parts: dict[str, int]) -> str:
    largest = sorted(parts.items(), key=lambda part: -part[1])
    shown = [(name, count) for name, count in largest if count and count * 50 >= sum(parts.values())]
    return ", ".join(f"{size(count)} {PART_NAMES.get(name, name)}" for name, count in shown)


def _is_fragmentation(failure: Failure) -> bool:
    """The request would have fitted if the free pieces inside the allocator's segments had been one."""
    allocator = failure.allocator
    if allocator is None:
        return False
    fits = allocator.allocated + failure.requested <= allocator.usable
    return fits and allocator.stranded >= allocator.usable * _LEAK_SHARE


def _first_place(record: Process, *stacks: Stack) -> Place | None:
    found = (*stacks, *(loop.stack for loop in record.loops))
    return next((stack[0] for stack in found if stack), None)


def out_of_memory(record: Process, retentions: list[Retention], source: Source) -> Finding | None:
    failure = record.failure
    place = failure and _first_place(record, failure.stack)
    if failure is None or not place:
        return None
    total, parts = failure.split.bytes, failure.split.parts
    growing = next((r for r in retentions if r.level not in (None, "note") and r.held >= total * _LEAK_SHARE), None)
    largest = max(failure.held, key=lambda entry: entry.bytes - entry.model_bytes, default=None)
    holder = largest.holder if largest else None
    flow: list[FlowStep] = []
    # A leak can be so large that too few steps finish for growth to show.
    if growing is not None or (_kept_over_steps(record) and parts["retained"] * 2 >= total):
        cause, holder = "leak", growing.holder if growing else holder
        kept = growing.held if growing else parts["retained"]
        why = f"the cause is a leak: `{holder}` holds {size(kept)} from earlier steps"
        advice = "Fix the leak; a smaller batch would only put the failure off."
        flow = [FlowStep(*growing.place, f"stored in `{holder}`")] if growing and growing.place else []
    elif failure.allocator and _is_fragmentation(failure):
        cause, holder = "fragmentation", None
        why = f"the cause is fragmentation: {size(failure.allocator.stranded)} is reserved but in pieces"
        advice = f"Set {EXPANDABLE}."
    else:
        cause, holder = "peak", None
        why, advice = _peak_in_words(failure)
        lines = [line for line in failure.split.lines[:3] if line.bytes * 10 >= total]
        flow = [
            FlowStep(*line.place, f"{size(line.bytes)} made here ({PART_NAMES.get(line.part, line.part)})")
            for line in lines
        ]
    summary = (
        f"{size(failure.requested)} more did not fit on {failure.device} beside {size(total)} "
        f"({parts_in_words(parts) or 'nothing'}); {why}"
    )
    survived = failure.recovered and not failure.fatal
    details = {
        "cause": cause,
        "requested": failure.requested,
        "parts": parts,
        "phase": failure.split.phase,
        "failures": failure.count,
        "recovered": survived,
        "holders": [{"holder": entry.holder, "bytes": entry.bytes} for entry in failure.held[:5]],
    }
    evidence = Evidence("confirmed", holder, failure.device, 0, 0, total, (record.rank,), summary, details)
    message = "The program ran out of memory here" + (", and carried on." if survived else ".")
    level: Level = "note" if survived else "error"
    return source.finding("TML904", level, place, message, advice=advice, flow=tuple(flow), evidence=evidence)


def _kept_over_steps(record: Process) -> bool:
    """Whether steps had finished, as opposed to the time steps of a first batch."""
    return any(loop.kind != "forward" or not (record.may_train and loop.in_training_mode) for loop in record.loops)


def held_by_the_exception(failure: Failure | None) -> int:
    """What an earlier failure's traceback held when a retry inside its handler failed too."""
    if failure is None or not failure.in_handler:
        return 0
    return sum(entry.bytes for entry in failure.held if "__traceback__" in entry.holder)


def _peak_in_words(failure: Failure) -> tuple[str, str]:
    parts, total = failure.split.parts, failure.split.bytes
    stuck = held_by_the_exception(failure)
    if stuck and stuck * 10 >= total:
        return (
            f"the retry ran inside the handler, whose exception still holds {size(stuck)} of the failed attempt",
            "Set a flag in the `except` block and retry after it, when the exception and its frames are gone.",
        )
    late = parts["optimizer"] + parts["gradients"]
    if failure.optimizer_steps == 1 and failure.split.phase != "optimizer" and late * 20 >= total:
        return (
            f"the cause is the peak: step one fitted only because {size(late)} of gradients and optimizer state "
            "did not exist yet",
            "Use a smaller batch, free the gradients before the forward pass, or use an optimizer with less state.",
        )
    if parts["parameters"] + late > total / 2 and failure.requested < total:
        advice = "Shard the model, use lower precision or an optimizer with less state, or train fewer parameters."
    else:
        advice = "Use a smaller batch with gradient accumulation, mixed precision, or activation checkpointing."
    return "the cause is the peak: one step needs more than there is", advice


def fragmentation(record: Process, source: Source, failed_by_it: bool) -> Finding | None:
    allocator = record.failure.allocator if failed_by_it and record.failure else record.allocator
    if allocator is None:
        return None
    if failed_by_it:
        wasted = allocator.stranded
        summary = f"{size(wasted)} of the {size(allocator.reserved)} reserved on {record.device} cannot be used"
    else:
        wasted = allocator.max_reserved - allocator.max_allocated
        if wasted < max(_WORTH_REPORTING, allocator.max_reserved * _WASTE_SHARE) or allocator.expandable:
            return None
        summary = (
            f"{size(allocator.max_reserved)} was reserved on {record.device} for a peak of "
            f"{size(allocator.max_allocated)}, so {size(wasted)} went unused"
        )
    pins = [pin for pin in allocator.pins if pin.stack and pin.pinned * 10 >= wasted]
    varying = allocator.varying
    pinning, asking = [pin.stack for pin in pins], [line.stack for line in varying]
    place = _first_place(record, *(pinning + asking if failed_by_it else asking + pinning))
    if place is None:
        return None
    summary += f"; the largest free block is {size(allocator.largest_free)}"
    remedies = [] if allocator.expandable else [f"Set {EXPANDABLE}."]
    flow = []
    for pin in pins:
        text = f"{pin.tensors} live tensors ({size(pin.bytes)}) pin {size(pin.pinned)} of free space"
        flow.append(_step(pin.stack, text))
    if pins:
        summary += f"; tensors made at {named(pins[0].stack[0])} pin {size(pins[0].pinned)}"
        remedies.append("Allocate the long-lived tensors once, before the short-lived ones, and reuse them.")
    for line in varying[:3]:
        flow.append(_step(line.stack, f"sizes vary from {size(line.smallest)} to {size(line.largest)}"))
    if varying:
        remedies.append("Pad or bucket lengths to a few sizes, and run the largest batch first.")
    if allocator.releasable * 4 >= wasted:
        remedies.append(f"One `empty_cache()` would return {size(allocator.releasable)} to other programs.")
    else:
        remedies.append("`empty_cache()` cannot help, since it returns only wholly free segments.")
    details = {
        "unusable": wasted,
        **{
            name: getattr(allocator, name)
            for name in ("reserved", "allocated", "largest_free", "releasable", "expandable")
        },
        "pins": [{**_line(pin), "tensors": pin.tensors, "pinned": pin.pinned} for pin in pins],
        "varying": [{**_line(line), "smallest": line.smallest, "largest": line.largest} for line in varying],
    }
    evidence = Evidence("confirmed", None, record.device, 0, 0, wasted, (record.rank,), summary, details)
    level: Level = "error" if failed_by_it else "warning" if allocator.retries and not record.failure else "note"
    message = "The allocator's reserved memory is split into pieces that it cannot use."
    return source.finding(
        "TML902", level, place, message, advice=" ".join(remedies), flow=tuple(flow), evidence=evidence
    )


def _step(stack: Stack, message: str) -> FlowStep:
    return FlowStep(*stack[0], message)


def _line(entry: Pin | Varying) -> dict[str, Any]:
    path, line = entry.stack[0]
    return {"path": path, "line": line}
