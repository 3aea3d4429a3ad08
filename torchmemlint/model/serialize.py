"""Findings as JSON values and back, losing nothing. Internal: the public form is reports/json.py."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from torchmemlint.model.findings import Edit, Evidence, Finding, Fix, FlowStep


def finding_to_data(finding: Finding) -> dict[str, Any]:
    return asdict(finding)


def finding_from_data(data: dict[str, Any]) -> Finding:
    """Raises KeyError, TypeError or ValueError for values of another shape."""
    evidence = data["evidence"]
    nested = {
        "flow": tuple(FlowStep(**step) for step in data["flow"]),
        "fix": data["fix"] and _fix(data["fix"]),
        "alternatives": tuple(map(_fix, data["alternatives"])),
        "evidence": evidence and Evidence(**{**evidence, "ranks": tuple(evidence["ranks"])}),
    }
    return Finding(**{**data, **nested})


def _fix(data: dict[str, Any]) -> Fix:
    return Fix(data["safe"], data["description"], tuple(Edit(**edit) for edit in data["edits"]))
