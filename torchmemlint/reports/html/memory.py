"""The charts: memory by step, and what the peak is made of."""

from __future__ import annotations

import math
from typing import Any

from torchmemlint.evidence.series import MIN_SAMPLES
from torchmemlint.evidence.units import KIB, size
from torchmemlint.reports.html.markup import Element, prose, tag
from torchmemlint.reports.wording import place

Row = dict[str, Any]

_PARTS = {
    "parameters": "parameters",
    "gradients": "gradients",
    "optimizer": "optimizer state",
    "workspace": "workspace",
    "other": "other tensors",
    "temporaries": "temporaries",
    "activations": "activations",
    "retained": "retained",
}
"""From the foot of a bar to its top, so that growth stands on what is steady."""
_HEIGHT, _LEFT, _TOP, _FOOT = 220, 64, 12, 24
_PLOT = _HEIGHT - _TOP - _FOOT
_WIDE, _NARROW = 960, 470
_MAX_BARS = 24
_GRID_LINES = 4


def by_step(trace: dict[str, Any], grows: bool) -> Element | None:
    """Without a holder that `grows`, a rise is only batches of different sizes."""
    fix = trace.get("fix")
    runs: dict[str, dict[str, Any]] = {"": {**trace, "grows": grows}}
    if fix and fix["after"]:
        runs = {"Before": fix["before"], "After": fix["after"]}
    rows = [row for run in runs.values() for row in run["memory"]]
    if not rows:
        return None
    steps = _thinned(sorted({row["step"] for row in rows}))
    top = _round_up(max(max(row["peak"], row["reserved"] or 0) for row in rows))
    width = _WIDE if len(runs) == 1 else _NARROW
    figures = [tag("figure", _caption(name, run), _chart(name, run, steps, top, width)) for name, run in runs.items()]
    parts = [part for part in _PARTS if any(row[part] for row in rows)]
    keys = [(part, _PARTS[part]) for part in parts]
    keys += [("reserved", "reserved by the allocator")] if any(row["reserved"] for row in rows) else []
    tables = [_table(name, run["memory"]) for name, run in runs.items() if run["memory"]]
    return tag(
        "section",
        tag("h2", "Memory at the peak of each step"),
        tag("div", *figures, class_="charts"),
        tag("ul", *(tag("li", tag("i", class_=part), name) for part, name in keys), class_="legend"),
        tag("details", tag("summary", "The figures"), *tables),
        id="memory",
    )


def _thinned(steps: list[int]) -> list[int]:
    if len(steps) <= _MAX_BARS:
        return steps
    return [steps[round(index * (len(steps) - 1) / (_MAX_BARS - 1))] for index in range(_MAX_BARS)]


def _round_up(count: int) -> float:
    """So that every grid line falls on a round figure."""
    least = max(count, _GRID_LINES) / _GRID_LINES
    unit = 1024 ** int(math.log(least, 1024))
    rounds = (digits * power * unit for power in (1, 10, 100) for digits in (1, 1.5, 2, 3, 4, 5, 6, 8))
    return float(next((step for step in rounds if step >= least), 1024 * unit)) * _GRID_LINES


def _caption(name: str, run: dict[str, Any]) -> Element:
    loop, facts = run["loop"], []
    if loop and not name:
        facts.append(
            f"the {loop['kind']} loop" + (f" at {place(loop['path'], None, loop['line'])}" * bool(loop["line"]))
        )
    if loop and run["grows"]:
        facts += [f"grows by {size(loop['bytes_per_step'])} a step"] if loop["bytes_per_step"] >= KIB else []
        facts += [f"{loop['nodes_per_step']:,} more graph nodes a step"] if loop["nodes_per_step"] > 0 else []
    elif loop and abs(loop["bytes_per_step"]) < KIB and len(run["memory"]) >= MIN_SAMPLES:
        facts.append("flat")
    facts += ["ran out of memory"] if run.get("out_of_memory") else []
    return tag("figcaption", tag("b", name) if name else None, " · ".join(facts))


def _chart(name: str, run: dict[str, Any], steps: list[int], top: float, width: int) -> Element:
    label = f"Memory by step {name.lower()}".strip()
    chart = tag("svg", viewBox=f"0 0 {width} {_HEIGHT}", role="img", aria_label=label)
    for index in range(_GRID_LINES + 1):
        y = _TOP + _PLOT * (1 - index / _GRID_LINES)
        chart.append(tag("line", x1=_LEFT, x2=width, y1=y, y2=y, class_="grid"))
        figure = size(top * index / _GRID_LINES).replace(".0 ", " ") if index else "0"
        chart.append(tag("text", figure, x=_LEFT - 8, y=y + 4, text_anchor="end"))
    rows, slot = {row["step"]: row for row in run["memory"]}, (width - _LEFT) / len(steps)
    for index, step in enumerate(steps):
        middle = _LEFT + slot * (index + 0.5)
        if slot >= 30 or index % 2 == 0:
            chart.append(tag("text", f"{step:,}", x=middle, y=_HEIGHT - 6, text_anchor="middle"))
        if step in rows:
            chart.append(_bar(rows[step], middle, min(slot * 0.7, 64.0), top))
    return chart


def _bar(row: Row, middle: float, width: float, top: float) -> Element:
    bar, left = tag("g", class_="step"), middle - width / 2

    def block(part: str, x: float, wide: float, base: int, count: int) -> Element:
        title = tag("title", f"step {row['step']}: {size(count)} {_PARTS.get(part, part)}")
        y = _TOP + _PLOT * (1 - (base + count) / top)
        return tag("rect", title, x=x, y=y, width=wide, height=_PLOT * count / top, class_=part)

    if row["reserved"]:
        bar.append(block("reserved", left + width * 0.78, width * 0.22, 0, row["reserved"]))
        width *= 0.74
    base = 0
    for part in _PARTS:
        if row[part] > 0:
            bar.append(block(part, left, width, base, row[part]))
            base += row[part]
    return bar


def _table(name: str, rows: list[Row]) -> Element:
    columns = {**_PARTS, "peak": "peak", "allocated": "held after", "reserved": "reserved"}
    columns = {key: title for key, title in columns.items() if any(row[key] for row in rows)}
    head = tag("tr", tag("th", "step"), *(tag("th", title) for title in columns.values()), tag("th", "graph nodes"))
    body = [
        tag(
            "tr",
            tag("td", f"{row['step']:,}"),
            *(tag("td", size(row[key] or 0)) for key in columns),
            tag("td", f"{row['nodes']:,}"),
        )
        for row in rows
    ]
    return tag("div", tag("table", tag("caption", name) if name else None, head, *body), class_="figures")


def peak(trace: dict[str, Any]) -> Element | None:
    split = trace["peak"]
    if not split or not split["bytes"]:
        return None
    rows = []
    parts = {**split["parts"], "unexplained": split["unexplained"]}
    for part, count in sorted(parts.items(), key=lambda item: -item[1]):
        if count * 200 >= split["bytes"]:
            owners = [line for line in split["lines"] if line["part"] == part and line["bytes"] * 10 >= count][:2]
            made = ", ".join(f"{place(line['path'], None, line['line'])} ({size(line['bytes'])})" for line in owners)
            cells = (
                tag("td", size(count)),
                tag("td", f"{count / split['bytes']:.0%}"),
                tag("td", made, class_="place"),
            )
            rows.append(tag("tr", tag("th", tag("i", class_=part), _PARTS.get(part, part)), *cells))
    advice = [tag("li", f"Up to {size(item['bytes'])}: ", *prose(item["text"])) for item in trace["advice"]]
    return tag(
        "section",
        tag("h2", f"The peak of {size(split['bytes'])}"),
        tag("div", tag("table", *rows), class_="figures parts"),
        tag("ul", *advice) if advice else None,
        id="peak",
    )
