"""What the job needs, drawn by module, and what would make it fit."""

from __future__ import annotations

from typing import Any

from torchmemlint.evidence.units import size
from torchmemlint.reports import fit_text
from torchmemlint.reports.escaping import printable
from torchmemlint.reports.html import cards
from torchmemlint.reports.html.markup import Element, prose, tag

_PARTS = {"parameters": "parameters", "activations": "saved activations"}
_ROWS = 16
_WIDTH, _HEIGHT = 400, 14


def budget(trace: dict[str, Any]) -> Element | None:
    if not fit_text.is_asked(trace):
        return None
    fit = trace["fit"]
    sentences = filter(None, [fit_text.batch_sentence(fit)])
    return tag(
        "section",
        tag("h2", fit_text.verdict(trace)),
        *(tag("p", sentence) for sentence in sentences),
        *(cards.remedy(remedy, trace) for remedy in fit["remedies"]),
        *(tag("p", *prose(note), class_="muted") for note in fit["notes"]),
        id="fit",
    )


def by_module(trace: dict[str, Any]) -> Element | None:
    modules = fit_text.largest_modules(trace["fit"], _ROWS) if trace.get("fit") else []
    if not modules:
        return None
    top = max(sum(module[part] for part in _PARTS) for module in modules)
    head = tag("tr", tag("th", "module"), *(tag("td", tag("i", class_=part), name) for part, name in _PARTS.items()))
    rows = [
        tag(
            "tr",
            tag("th", tag("code", module["name"]), " ", tag("span", module["type"], class_="muted")),
            *(tag("td", size(module[part])) for part in _PARTS),
            tag("td", _bar(module, top), class_="bar"),
        )
        for module in modules
    ]
    table = tag("div", tag("table", head, *rows), class_="figures parts")
    return tag("section", tag("h2", "Where it goes, by module"), table, id="modules")


def _bar(module: dict[str, Any], top: int) -> Element:
    bar = tag(
        "svg", viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=f"The share of {printable(module['name'])}"
    )
    left = 0.0
    for part, name in _PARTS.items():
        width = _WIDTH * module[part] / top
        bar.append(
            tag("rect", tag("title", f"{size(module[part])} {name}"), x=left, width=width, height=_HEIGHT, class_=part)
        )
        left += width
    return bar
