"""TML901, TML903, TML905 and TML906: growth that no static finding predicted."""

from __future__ import annotations

from torchmemlint.evidence.retention import FIGURES, NOT_RESULTS, PROFILER, Retention
from torchmemlint.evidence.sentences import evidence_of, origin
from torchmemlint.evidence.source import Source
from torchmemlint.model.findings import Finding, FlowStep

GROWTH_CODES = ("TML901", "TML903", "TML905", "TML906")
_HOST_WORDS = {
    FIGURES: ("pyplot keeps every figure that is made here.", "Call `plt.close(figure)` once it is saved."),
    PROFILER: (
        "The profiler that starts here keeps the events of every step.",
        "Stop it after a few steps, or give it a `schedule` with `repeat=1`.",
    ),
}


def _host_words(retention: Retention) -> tuple[str, str]:
    holder = f"`{retention.holder}`"
    if retention.is_copied:
        return (
            f"Reading {holder} here copies it into every loader worker, since each read writes a reference count.",
            "Keep it as a NumPy array, a tensor or an Arrow table, and not as many Python objects.",
        )
    if retention.workers:
        return (
            f"{holder} grows in every loader worker, and each has its own copy.",
            "Bound it or drop it, or fill one array or shared tensor before the workers start.",
        )
    if retention.holder in NOT_RESULTS:
        return _HOST_WORDS.get(retention.holder) or (
            "Host memory grows at this line, and no Python variable leads to it.",
            "Look for something that this line opens, and that has to be closed or released.",
        )
    return f"{holder} grows in host memory.", "Keep only the figures that you need, bound it, or write it to disk."


def _words(retention: Retention) -> tuple[str, str]:
    """The message and the advice."""
    on_gpu = retention.device != "cpu"
    holder = f"`{retention.holder}`"
    if retention.is_orphan and retention.holder.startswith("ctx."):
        return (
            f"{holder} ties a tensor to its own graph node, so neither is freed when the step ends.",
            "Keep it with `ctx.save_for_backward()`.",
        )
    if retention.is_orphan and retention.holder.endswith(".grad"):
        return (
            f"{holder} has a graph that leads back to its own tensor, so neither is ever freed.",
            "Use `torch.autograd.grad()` rather than `backward(create_graph=True)`, or set `.grad` to `None`.",
        )
    if retention.is_tied_by_a_hook:
        return (
            "Each step's graph outlives its variables. This hook is the likely tie: a cycle through it runs through "
            "C++, where the collector cannot see it.",
            "Let the hook refer to its owner by `weakref`, or call `remove()` on its handle.",
        )
    if retention.is_garbage:
        return (
            f"Tensors in {holder} are part of a reference cycle, so only the cycle collector frees them.",
            "Break the cycle: use `weakref` for the reference that points back, or clear it when the step ends.",
        )
    if retention.rates["hooks"]:
        return (
            f"Hooks pile up in {holder}.",
            "Register the hook once, or call `remove()` on its handle when it has done its work.",
        )
    if retention.is_orphan and retention.holder.startswith("<"):
        return (
            "Memory made here stays alive, and no Python variable leads to it.",
            "Look for a graph that refers to itself, or for an extension that keeps its arguments.",
        )
    if retention.has_graph:
        return (
            f"{holder} keeps the autograd graph of every step.",
            "Store `value.detach()` or `value.item()`, or compute the value under `torch.no_grad()`.",
        )
    if retention.is_view:
        return (
            f"{holder} keeps small views, and each pins its whole base tensor.",
            "Store `view.clone()`, so that the base can be freed.",
        )
    if "in evaluation_loop()" in retention.holder:
        return (
            "The Trainer's evaluation gathers the logits of every batch.",
            "Reduce them in `preprocess_logits_for_metrics`" + ", or set `eval_accumulation_steps`" * on_gpu + ".",
        )
    if retention.keeps_models:
        return (
            f"{holder} keeps the model or the optimizer of every round.",
            "Keep only the scores, and save to disk what you need of each model.",
        )
    if retention.on_host:
        return f"{holder} grows in host memory on every step.", "Clear it, bound it, or write it to disk as you go."
    return (
        f"{holder} keeps more tensors on every step.",
        f"Keep a running result instead, {'move the tensors to the CPU, ' * on_gpu}or clear or bound the store.",
    )


def unexplained(retention: Retention, source: Source) -> Finding | None:
    place, level = retention.place, retention.level
    if place is None or level is None:
        return None
    steps = [FlowStep(*made, "the memory is made here") for made in (origin(retention),) if made]
    for stack in retention.stores:
        steps += [FlowStep(*caller, "called from here") for caller in stack[1:2] if retention.repeats(caller)]
        steps.append(FlowStep(*stack[0], f"stored in `{retention.holder}`"))
    flow = tuple({(step.path, step.line): step for step in steps}.values())
    is_host = retention.workers or retention.is_outside_tensors
    message, advice = (_host_words if is_host else _words)(retention)
    code = "TML906" if retention.workers else "TML905" if is_host else "TML903" if retention.is_garbage else "TML901"
    return source.finding(code, level, place, message, advice=advice, flow=flow, evidence=evidence_of(retention))
