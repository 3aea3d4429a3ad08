"""`Report.trace`: what the run measured, apart from the findings. docs/reference.md lists the keys."""

from __future__ import annotations

from itertools import islice
from typing import Any

from msgspec.structs import asdict

from torchmemlint.evidence.coverage import failed_by_steering, users_place
from torchmemlint.evidence.retention import WHOLE_TENSORS, Retention
from torchmemlint.evidence.series import Window, is_judged
from torchmemlint.evidence.source import named
from torchmemlint.evidence.units import size
from torchmemlint.model.capture import Capture, Loop, Peak, Process, Sample

_KINDS = ("forward", "backward", "optimizer")
_WORTH_ADVICE = 0.05


def overview(capture: Capture, record: Process | None, retentions: list[Retention]) -> dict[str, Any]:
    """`record` is the process to show in detail, and `retentions` are its own."""
    run, records = capture.run, capture.processes
    trace: dict[str, Any] = {
        "target": run.target,
        "outcome": run.outcome,
        "exit_code": run.exit_code,
        "ranks": sorted({other.rank for other in records}),
        "snapshots": run.snapshots,
        "writes": [asdict(write) for write in run.writes],
        **dict.fromkeys(("rank", "torch", "device", "warmup", "loop", "peak", "allocator", "tracer_seconds")),
        **{"steps": 0, "loops": [], "memory": [], "advice": [], "notes": []},
    }
    if record is None:
        return trace
    loops = _distinct_loops(record)
    telling = [r.loop for r in retentions if r.level in ("error", "warning") and not r.workers]
    main = telling[0] if telling else max(loops, key=_importance, default=None)
    allocator = record.allocator
    return {
        **trace,
        **{name: getattr(record, name) for name in ("rank", "torch", "device", "warmup")},
        "steps": main.steps if main else 0,
        "loop": main and _loop(main, record),
        "loops": [_loop(loop, record) for loop in loops if is_judged(loop)],
        "memory": [_step(sample) for sample in main.samples] if main else [],
        "peak": _peak(record),
        "allocator": allocator
        and {name: v for name, v in asdict(allocator).items() if name not in ("pins", "varying")},
        "advice": _advice(record.peak, record.allocator is not None) if record.peak else [],
        "notes": _notes(capture, record, main, retentions),
        "tracer_seconds": round(record.pause_seconds, 3),
    }


def _distinct_loops(record: Process) -> list[Loop]:
    best: dict[object, Loop] = {}
    for loop in sorted(record.loops, key=lambda loop: -loop.steps):
        best.setdefault((loop.path, loop.line, loop.stack), loop)
    return sorted(best.values(), key=lambda loop: loop.number)


def _importance(loop: Loop) -> tuple[bool, int, int]:
    return is_judged(loop), _KINDS.index(loop.kind), loop.steps


def _kind(work: str) -> str:
    return "evaluation" if work == "forward" else "training"


def _loop(loop: Loop, record: Process) -> dict[str, Any]:
    window = Window(loop, record.warmup)
    stack = loop.stack
    # A library's loop goes by the user's line that started it.
    path, line = (loop.path, loop.line) if loop.path in record.ran or not stack else stack[0]
    return {
        "path": path,
        "line": line,
        "kind": _kind(loop.kind),
        "handler": loop.handler,
        "steps": loop.steps,
        "iterations": loop.iterations,
        "bytes_per_step": round(window.rate([sample.allocated for sample in loop.samples])),
        "nodes_per_step": round(window.rate([sample.nodes for sample in loop.samples])),
        "seconds_per_step": round(window.rate([sample.seconds for sample in loop.samples]), 6),
    }


def _step(sample: Sample) -> dict[str, Any]:
    figures = {name: getattr(sample, name) for name in ("step", "allocated", "reserved", "nodes")}
    return {**figures, "peak": sample.peak.bytes, **sample.peak.parts}


def _peak(record: Process) -> dict[str, Any] | None:
    peak, allocator = record.peak, record.allocator
    if peak is None:
        return None
    total = max(peak.bytes, allocator.max_allocated if allocator else 0)
    lines = [
        {"path": line.place[0], "line": line.place[1], "part": line.part, "bytes": line.bytes} for line in peak.lines
    ]
    during = peak.during and dict(zip(("path", "line"), users_place(peak.during, record), strict=True))
    return {
        "bytes": total,
        "loop": peak.during and {**(during or {}), "kind": _kind(peak.during.kind)},
        "phase": peak.phase,
        "parts": peak.parts,
        "unexplained": total - peak.bytes,
        "lines": lines,
    }


def _advice(peak: Peak, on_gpu: bool) -> list[dict[str, Any]]:
    """Each figure is what the change would take out of this peak; another moment may then be the highest."""
    parts, stale = peak.parts, peak.stale_gradients

    def made_at(part: str) -> str:
        line = next((line for line in peak.lines if line.part == part), None)
        return f", most of them made at {named(line.place)}" if line else ""

    in_optimizer = peak.phase == "optimizer"
    options = [
        ("free-gradients", stale, "call `zero_grad()` before the forward pass, to free the last step's gradients"),
        (
            "optimizer-in-backward",
            parts["gradients"] - stale,
            "step the optimizer in backward, with `register_post_accumulate_grad_hook`, to free each gradient at once",
        ),
        (
            "checkpoint-activations",
            parts["activations"] if peak.trains else 0,
            f"checkpoint {'or offload ' * on_gpu}the activations{made_at('activations')}",
        ),
        (
            "fuse-optimizer",
            parts["temporaries"] if in_optimizer else 0,
            "pass `fused=True` to the optimizer, whose step makes temporary copies",
        ),
        ("drop-last-step", parts["retained"], f"let go of the tensors from earlier steps{made_at('retained')}"),
    ]
    return [
        {"kind": kind, "bytes": count, "text": text}
        for kind, count, text in sorted(options, key=lambda option: -option[1])
        if count and count >= peak.bytes * _WORTH_ADVICE
    ]


def _notes(capture: Capture, record: Process, main: Loop | None, retentions: list[Retention]) -> list[str]:
    run, records = capture.run, capture.processes
    notes = []
    if run.outcome in ("timeout", "interrupted"):
        cause = "the timeout" if run.outcome == "timeout" else "an interruption"
        notes.append(f"The run was cut short by {cause}; this is what it had measured.")
    if record.error is not None and failed_by_steering(record):
        where = f" at {named(record.error.stack[0])}" if record.error.stack else ""
        notes.append(
            f"The program failed{where} after the trace had shortened it, which may be the cause: "
            f"{record.error.message}. Use --steps all to run it as it is."
        )
    elif record.interrupted and run.exit_code:
        notes.append("The program ended on a KeyboardInterrupt; this is what had been measured.")
    if record.counts and (main is None or not is_judged(main)):
        notes.append("No loop ran three steps, so growth could not be judged.")
    elif run.outcome == "enough" and record.may_train and not record.counts.backward:
        notes.append("The trace ended before any training. Use --max-batches or --steps all to reach it.")
    notes += _missing_ranks(records)
    if record.compiled_eagerly:
        notes.append("With this torch, `torch.compile` runs eagerly while it is traced on the CPU.")
    elif record.compiled and record.allocator is None:
        notes.append("On the CPU, temporaries inside compiled code are not seen, so the peak may be higher.")
    for retention in retentions:
        if retention.level is None and retention.rates["slack_bytes"] >= WHOLE_TENSORS:
            notes.append(
                f"Each scalar in `{retention.holder}` pins a buffer that this torch's CPU kernel left behind, "
                f"{size(retention.rates['slack_bytes'])} a step; store `.item()` to free it."
            )
    return notes + list(dict.fromkeys(problem for other in records for problem in other.problems))


def _missing_ranks(records: list[Process]) -> list[str]:
    present = {record.rank for record in records}
    missing = list(islice((rank for rank in range(max(r.world_size for r in records)) if rank not in present), 17))
    listed = ", ".join(map(str, missing[:16])) + "..." * (len(missing) > 16)
    return [f"There is no capture of rank {listed}."] if missing else []
