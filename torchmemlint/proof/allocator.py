"""Trying expandable segments, which is a setting rather than an edit."""

from __future__ import annotations

import os
from typing import Any

from torchmemlint.evidence.allocator import EXPANDABLE
from torchmemlint.evidence.units import size
from torchmemlint.proof.trial import Trial

_NEWER_VARIABLE = "PYTORCH_ALLOC_CONF"
_WORTH_SETTING = 0.05


def is_worth_trying(trial: Trial) -> bool:
    found = (finding.evidence for finding in trial.report.findings if finding.code == "TML902")
    return any(evidence is not None and not evidence.details["expandable"] for evidence in found)


def setting() -> tuple[str, str]:
    """The variable and its value, with the options that the user has set already."""
    variable, option = EXPANDABLE.split("=")
    if not os.environ.get(variable) and os.environ.get(_NEWER_VARIABLE):
        variable = _NEWER_VARIABLE
    others = [old for old in os.environ.get(variable, "").split(",") if old and "expandable_segments" not in old]
    return variable, ",".join([*others, option])


def _figures(trial: Trial) -> dict[str, Any]:
    allocators = [record.allocator for record in trial.records if record.allocator]
    most = {
        name: max((getattr(found, name) for found in allocators), default=0)
        for name in ("max_reserved", "max_allocated")
    }
    return {**most, "out_of_memory": trial.out_of_memory}


def outcome(before: Trial, after: Trial) -> dict[str, Any]:
    old, new = _figures(before), _figures(after)
    saved = old["max_reserved"] - new["max_reserved"]
    reserved = f"reserved memory {size(old['max_reserved'])} -> {size(new['max_reserved'])}"
    in_effect = any(record.allocator and record.allocator.expandable for record in after.records)
    helps = False
    if after.failure and not after.out_of_memory:
        summary = f"with it, {after.failure}"
    elif before.out_of_memory and not after.out_of_memory:
        figures = f"; {reserved} for {size(new['max_allocated'])} of tensors" if new["max_reserved"] else ""
        helps, summary = True, f"no longer out of memory{figures}"
    elif not in_effect:
        summary = "the setting had no effect: the program sets its own, or this platform lacks it"
    elif after.out_of_memory:
        summary = "it still runs out of memory" if before.out_of_memory else "with it, it ran out of memory"
    else:
        helps = saved >= old["max_reserved"] * _WORTH_SETTING
        summary = f"{reserved}, which saves {size(saved) if helps else 'too little to matter'}"
    return {
        "setting": "=".join(setting()),
        "helps": helps,
        "summary": summary,
        "bytes_saved": saved if in_effect and not after.failure else 0,
        "before": old,
        "after": new,
    }
