"""What a traced run measured, for a terminal."""

from __future__ import annotations

from typing import Any

from torchmemlint.evidence.allocator import PART_NAMES
from torchmemlint.evidence.units import size
from torchmemlint.model.findings import Finding, Report
from torchmemlint.reports.escaping import printable
from torchmemlint.reports.fit_text import is_asked, render_fit, render_modules
from torchmemlint.reports.proof_text import render_proof
from torchmemlint.reports.wording import Painter, counted, place

_BAR_WIDTH = 32
_CHART_ROWS = 8
_LOOPS_SHOWN = 6
_UNSEEN_SHOWN = 10
_PATHS_SHOWN = 4
_WRITES = {
    "protected": "Left as they were, though the program changed them",
    "discarded": "Made by the program, and removed again",
    "left": "Made by the program, and left because other code wrote there",
}
_PHASES = {
    "forward": " in the forward pass",
    "backward": " in the backward pass",
    "optimizer": " in the optimizer's step",
}


def render_trace(report: Report, color: bool) -> str:
    trace, paint = report.trace, Painter(color)
    if trace is None:
        return ""
    sections = [[paint(f"note: {printable(note)}", "cyan") for note in trace["notes"]]]
    fit = render_fit(trace, color) if is_asked(trace) else ""
    if "fix" in trace and trace["fix"]["after"] is not None:  # The proof has the chart, before and after.
        return "\n\n".join(
            filter(None, ["\n".join(sections[0]), "\n".join(_writes(trace)), fit, render_proof(trace, color)])
        )
    if trace["loop"] is not None:
        sections.insert(0, [paint(_heading(trace), bold=True), *_chart(trace, paint), *_other_loops(trace)])
    is_quiet = not any(f.level != "note" and f.evidence and f.evidence.bytes_per_step for f in report.findings)
    if is_quiet and trace["peak"] and trace["peak"]["bytes"] and trace["loop"] is not None:
        sections[1:1] = [
            _peak(trace, paint),
            [] if fit else render_modules(trace, paint),
            _advice(trace, paint),
            _cache(trace),
        ]
    sections.append(_writes(trace))
    sections.append([f"Allocator snapshot for pytorch.org/memory_viz: {printable(p)}" for p in trace["snapshots"]])
    sections.append(_coverage(trace["coverage"], paint))
    if trace["loops"] and not report.errors and not any(map(_is_a_problem, report.findings)):
        sections.append([_verdict(trace, paint)])
    sections.append([fit] if fit else [])
    sections.append([render_proof(trace, color)] if "fix" in trace else [])
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _is_a_problem(finding: Finding) -> bool:
    evidence = finding.evidence
    if evidence is None or evidence.verdict != "confirmed" or evidence.details.get("pattern") == "filling":
        return bool(evidence and evidence.verdict == "confirmed" and finding.level != "note")
    return bool(evidence.bytes_per_step or evidence.host_bytes_per_step or finding.code in ("TML904", "TML908"))


def _verdict(trace: dict[str, Any], paint: Painter) -> str:
    steps = counted(sum(loop["steps"] for loop in trace["loops"]), "step")
    if trace["coverage"]["complete"]:
        return paint(f"No leak in the {steps} that were measured.", "green")
    return paint(f"Nothing grew in the {steps} that were measured, but what was not seen may leak.", "yellow")


def _at(entry: dict[str, Any]) -> str:
    return place(entry["path"], entry.get("cell"), entry["line"])


def _coverage(coverage: dict[str, Any], paint: Painter) -> list[str]:
    lines = []
    for cut in coverage["shortened"][:_LOOPS_SHOWN]:
        of = f" of {cut['of']:,}" if cut["of"] else ""
        lines.append(f"Shortened the loop at {_at(cut)} to {cut['iterations']:,}{of} iterations")
    for test in coverage["forced"][:_LOOPS_SHOWN]:
        due = f", which is due every {test['every']:,} steps," if test["every"] else ""
        lines.append(f"Ran the code under {_at(test)}{due} ahead of time")
    unseen = coverage["unseen"]
    lines += [paint("Not seen", "yellow")] * bool(unseen)
    for entry in unseen[:_UNSEEN_SHOWN]:
        remedy = f"; use {entry['flag']}" if entry["flag"] else ""
        lines.append(printable(f"  {_at(entry)}  the {entry['what']}: {entry['why']}{remedy}"))
    return lines + [f"  and {len(unseen) - _UNSEEN_SHOWN:,} more, in the JSON report"] * (len(unseen) > _UNSEEN_SHOWN)


def _writes(trace: dict[str, Any]) -> list[str]:
    lines = []
    for action, words in _WRITES.items():
        paths = [printable(write["path"]) for write in trace["writes"] if write["action"] == action]
        more = f" and {len(paths) - _PATHS_SHOWN:,} more" if len(paths) > _PATHS_SHOWN else ""
        lines += [f"{words}: {', '.join(paths[:_PATHS_SHOWN])}{more}"] * bool(paths)
    return [*lines, "Use --keep-writes to let the program's changes stand."] if lines else []


def _where(loop: dict[str, Any]) -> str:
    name = f"the calls of {printable(loop['handler'])}()" if loop.get("handler") else f"the {loop['kind']} loop"
    return name + (f" at {place(loop['path'], None, loop['line'])}" if loop["line"] else "")


def _heading(trace: dict[str, Any]) -> str:
    device = f"{trace['device']} ({trace['allocator']['name']})" if trace["allocator"] else trace["device"]
    ranks = f", rank {trace['rank']} of {len(trace['ranks'])}" if len(trace["ranks"]) > 1 else ""
    return printable(f"Traced {counted(trace['steps'], 'step')} of {_where(trace['loop'])} on {device}{ranks}")


def _chart(trace: dict[str, Any], paint: Painter) -> list[str]:
    rows = trace["memory"]
    if len(rows) > _CHART_ROWS:
        rows = [rows[round(index * (len(rows) - 1) / (_CHART_ROWS - 1))] for index in range(_CHART_ROWS)]
    top = max(max(row["peak"], row["allocated"]) for row in rows) or 1
    with_nodes = rows[-1]["nodes"] > rows[len(rows) // 2]["nodes"]
    title = f"  {'step':>6}  {'# held after it, - its peak':<{_BAR_WIDTH}} {'held':>10} {'peak':>10}"
    lines = [title + f" {'graph nodes':>12}" * with_nodes]
    for row in rows:
        held = round(row["allocated"] / top * _BAR_WIDTH)
        above = max(round(row["peak"] / top * _BAR_WIDTH) - held, 0)
        bar = paint("#" * held, "blue") + "-" * above + " " * (_BAR_WIDTH - held - above)
        line = f"  {row['step']:>6}  {bar} {size(row['allocated']):>10} {size(row['peak']):>10}"
        lines.append(line + f" {row['nodes']:>12,}" * with_nodes + "  warm-up" * (row["step"] <= trace["warmup"]))
    return lines


def _other_loops(trace: dict[str, Any]) -> list[str]:
    others = [loop for loop in trace["loops"] if (loop["path"], loop["line"], loop["kind"]) != _key(trace["loop"])]
    distinct = {_key(loop): loop for loop in others}
    return [f"  Also {counted(loop['steps'], 'step')} of {_where(loop)}" for loop in distinct.values()][:_LOOPS_SHOWN]


def _key(loop: dict[str, Any]) -> tuple[Any, ...]:
    return loop["path"], loop["line"], loop["kind"]


def _peak(trace: dict[str, Any], paint: Painter) -> list[str]:
    peak = trace["peak"]
    during = f", during {_where(peak['loop'])}" if peak["loop"] else ""
    lines = [paint(f"The peak was {size(peak['bytes'])}{_PHASES.get(peak['phase'], '')}{during}", bold=True)]
    parts = {**peak["parts"], "unexplained": peak["unexplained"]}
    for part, count in sorted(parts.items(), key=lambda item: -item[1]):
        if count * 200 < peak["bytes"]:
            continue
        owners = [line for line in peak["lines"] if line["part"] == part and line["bytes"] * 10 >= count][:2]
        made = ", ".join(f"{place(line['path'], None, line['line'])} ({size(line['bytes'])})" for line in owners)
        row = f"  {PART_NAMES.get(part, part):<24} {size(count):>10} {count / peak['bytes']:>4.0%}  {made}"
        lines.append(row.rstrip())
    return lines


def _advice(trace: dict[str, Any], paint: Painter) -> list[str]:
    lines = [f"  up to {size(item['bytes']):>9}  {printable(item['text'])}" for item in trace["advice"]]
    return [paint("To lower it", bold=True), *lines] if lines else []


def _cache(trace: dict[str, Any]) -> list[str]:
    allocator = trace["allocator"]
    if allocator is None:
        return []
    return [
        f"Tensors use {size(allocator['allocated'])} now (allocated). PyTorch keeps {size(allocator['reserved'])} "
        "(reserved), to reuse freed blocks;",
        f"that cache is not a leak. nvidia-smi shows {size(allocator['capacity'] - allocator['driver_free'])}, "
        "which adds the CUDA context and any other process.",
    ]
