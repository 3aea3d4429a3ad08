"""`trace.fit` and TML907: how much a job needs, against what it may have."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import msgspec

from torchmemlint.evidence.modules import Modules
from torchmemlint.evidence.source import Source
from torchmemlint.evidence.units import size
from torchmemlint.model.capture import Capture, Process
from torchmemlint.model.findings import Evidence, Finding
from torchmemlint.model.fit import Fit, Remedy
from torchmemlint.model.observed import Observed, observed_in

PHASES = {
    "forward": "the forward pass",
    "backward": "the backward pass",
    "optimizer": "the optimizer's step",
    "evaluation": "evaluation",
}
_WORTH_OTHER_NUMBERS = 0.1
_LEFT_OUT = (
    "These figures count live tensors. A GPU also needs room for its CUDA context (about 0.5 GiB), the libraries' "
    "workspaces and fragmentation, so keep a tenth of it spare."
)
_LEFT_OUT_ON_THE_CPU = (
    "They were measured on the CPU, whose kernels save other tensors than a GPU's, and count data that a GPU job "
    "would leave in host memory."
)
_STOOD_IN = "The program asks for a GPU and this machine has none, so what it put on `cuda` was kept on the CPU."
_SHARDS = 8


def needed_by(record: Process, observed: Observed) -> int:
    """Of a run that failed, this is the least that it needs."""
    if observed.scale is not None:
        return observed.scale.bytes
    failure = record.failure
    return max(
        record.peak.bytes if record.peak else 0,
        record.allocator.max_allocated if record.allocator else 0,
        failure.split.bytes + failure.requested if failure and failure.fatal else 0,
    )


def fit_of(capture: Capture) -> Fit | None:
    """What further runs found, if there were any, or else what this run alone shows."""
    if capture.run.fit is not None:
        return msgspec.convert(capture.run.fit, Fit)
    ranks = [(record, observed_in(record)) for record in capture.processes]
    if not ranks:
        return None
    record, observed = max(ranks, key=lambda rank: needed_by(*rank))
    needed, budget = needed_by(record, observed), capture.run.budget
    notes = [] if budget is None else [_LEFT_OUT] + [_LEFT_OUT_ON_THE_CPU] * (record.device == "cpu")
    notes += [_STOOD_IN] * capture.run.stand_in
    limits = [other.allocator.usable for other in capture.processes if other.allocator]
    split = record.failure.split if record.failure and record.failure.fatal else record.peak
    stacks = [observed.scale.stack] if observed.scale else []
    stacks += [tuple(line.place for line in split.lines[:1])] if split else []
    stacks += [forward.stack for forward in record.forwards] + [loop.stack for loop in record.loops]
    return Fit(
        budget=budget or min(limits, default=None) or capture.run.host_available,
        needed=needed,
        peak=needed,
        at_least=bool(record.error or capture.run.exit_code or (record.failure and record.failure.fatal)),
        device=record.device,
        rank=record.rank,
        phase=observed.scale.phase if observed.scale else split.phase if split else None,
        place=next((stack[0] for stack in stacks if stack), None),
        batch_size=next(iter(observed.anatomy.input_shape), None),
        modules=Modules(observed.anatomy).shares(),
        notes=notes,
    )


def with_further_runs(capture: Capture, fit: Fit) -> Capture:
    return msgspec.structs.replace(capture, run=msgspec.structs.replace(capture.run, fit=msgspec.to_builtins(fit)))


def changing_remedies(fit: Fit, modules: Modules, world_size: int) -> Iterator[Remedy]:
    """Those that change the numbers, and would be enough or take a real share out of this peak."""
    anatomy, trained = modules.anatomy, modules.trained
    in_the_step = fit.phase in ("forward", "backward")
    # Autocast halves what the modules save, and keeps a half-size copy of the weights.
    halved = min((anatomy.full_precision - trained) // 2, fit.needed - modules.state) if in_the_step else 0
    shards = world_size if world_size > 1 else _SHARDS
    savings = [
        ("mixed-precision", "Run the forward pass under `torch.autocast` with bfloat16", halved),
        ("8-bit-optimizer", "Use an optimizer with 8-bit state", anatomy.optimizer_state * 3 // 4),
        (
            "sharding",
            f"Shard the model and optimizer over {shards} GPUs (FSDP)",
            modules.state * (shards - 1) // shards,
        ),
    ]
    for kind, description, saving in savings:
        if saving >= min(
            fit.needed * _WORTH_OTHER_NUMBERS, fit.excess if fit.excess and not fit.at_least else fit.needed
        ):
            yield Remedy(kind, description, max(fit.needed - saving, 0), same_results=False)


def over_budget(capture: Capture, fit: Fit | None, source: Source) -> list[Finding]:
    """Only against a budget that the user set: the device's own limit is TML904's."""
    if fit is None or capture.run.budget is None or not fit.excess:
        return []
    place = fit.place or (capture.run.target, 1)
    when = f" in {PHASES[fit.phase]}" if fit.phase in PHASES else ""
    summary = (
        f"the peak is {'at least ' * fit.at_least}{size(fit.peak)}{when}, "
        f"{size(fit.excess)} over the budget of {size(capture.run.budget)}"
    )
    details = {"budget": capture.run.budget, "needed": fit.peak, "phase": fit.phase}
    evidence = Evidence("confirmed", None, fit.device, 0, 0, fit.peak, (fit.rank,), summary, details)
    advice = advice_of(fit) or "`torchmemlint trace --fix` with this budget looks for edits that make it fit."
    message = "The job needs more memory than its budget."
    return [source.finding("TML907", "error", place, message, advice=advice, evidence=evidence)]


def advice_of(fit: Fit) -> str:
    """The remedies that are enough, or else those that save the most."""
    enough = [remedy for remedy in fit.remedies if fit.budget is not None and remedy.peak <= fit.budget]
    best = enough[:2] or sorted(fit.remedies, key=lambda remedy: remedy.peak)[:2]
    return " ".join(f"{r.description} (peak {'' if r.measured else 'about '}{size(r.peak)})." for r in best)


def with_fit(trace: dict[str, Any], findings: list[Finding], capture: Capture, fit: Fit | None) -> None:
    """Adds `fit` to the trace. Where further runs found what helps, that takes the place of the general advice."""
    trace["fit"] = fit and {**msgspec.to_builtins(fit), "place": fit.place and list(fit.place)}
    if fit is None or capture.run.fit is None:
        return
    trace["advice"] = []
    for index, finding in enumerate(findings):
        if (
            finding.code == "TML904"
            and fit.remedies
            and finding.evidence
            and finding.evidence.details["cause"] == "peak"
        ):
            findings[index] = replace(finding, advice=advice_of(fit))
