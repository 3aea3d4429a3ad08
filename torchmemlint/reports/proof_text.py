"""What `trace --fix` tried and proved, for a terminal."""

from __future__ import annotations

from typing import Any

from torchmemlint.evidence.units import size
from torchmemlint.reports.escaping import printable
from torchmemlint.reports.wording import Painter, counted, place

_BAR_WIDTH = 20
_CHART_ROWS = 8
_CHANGED_LINES = 48


def status_of(edit: dict[str, Any], fix: dict[str, Any]) -> str:
    words = {"cured": "fixed" if fix["written"] else "proved", "no edit": "left as it is"}
    status: str = edit["status"]
    return words.get(status, status)


def closing(fix: dict[str, Any]) -> str:
    kept = counted(sum(edit["kept"] for edit in fix["edits"]) + fix["edits_to_fit"], "proved edit")
    runs, files = counted(fix["runs"], "run"), ", ".join(fix["files"])
    if fix["written"]:
        return f"Wrote {kept} to {files}, after {runs}."
    return (
        f"Found {kept} for {files} in {runs}; no file was changed." if files else f"No file was changed, after {runs}."
    )


def outline(fix: dict[str, Any]) -> list[str]:
    """A line for each thing tried, for when the report goes to a file or has no room for them."""
    lines = [f"{e['path']}:{e['line']} {e['code']} {status_of(e, fix)}: {e['summary']}" for e in fix["edits"]]
    lines += [f"check: {edit['caution']}" for edit in fix["edits"] if edit["caution"]]
    lines += [f"{fix['allocator']['setting']}: {fix['allocator']['summary']}"] if fix["allocator"] else []
    return [*lines, *(f"note: {note}" for note in fix["notes"]), closing(fix)]


def render_proof(trace: dict[str, Any], color: bool) -> str:
    fix, paint = trace["fix"], Painter(color)
    sections = [_edit(edit, fix, paint) for edit in fix["edits"]]
    if fix["after"] is not None:
        sections.append(_chart(fix["before"], fix["after"], paint))
    if fix["allocator"] is not None:
        tried = fix["allocator"]
        status = paint("helps:", "green", bold=True) if tried["helps"] else paint("does not help:", "yellow", bold=True)
        sections.append([f"{printable(tried['setting'])} {status} {printable(tried['summary'])}"])
        sections[-1] += ["    Set it in the job's environment; it needs no edit."] if tried["helps"] else []
    sections.append([*(paint(f"note: {printable(note)}", "cyan") for note in fix["notes"]), printable(closing(fix))])
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _edit(edit: dict[str, Any], fix: dict[str, Any], paint: Painter) -> list[str]:
    status = paint(f"{edit['code']} {status_of(edit, fix)}:", "green" if edit["kept"] else "yellow", bold=True)
    where = paint(place(edit["path"], None, edit["line"]), bold=True)
    if edit["status"] == "suggested":
        reason = f"    = not proved, so not written: {printable(edit['summary'])}"
        return [f"{where} {status} {printable(edit['description'])}", *changed_lines(edit["change"], paint), reason]
    if not edit["kept"]:
        tried = [f"{where} {status} {printable(edit['description'] or edit['summary'])}"]
        return tried + ([f"    = reason: {printable(edit['summary'])}"] if edit["description"] else [])
    lines = [f"{where} {status} {printable(edit['summary'])}", f"    = was: {printable(edit['measured'])}"]
    elsewhere = f" in {edit['edited_path']}" if edit["edited_path"] != edit["path"] else ""
    lines.append(f"    = edit: {printable(edit['description'] + elsewhere)}")
    lines += changed_lines(edit["change"], paint)
    return lines + ([f"    = {paint('check:', bold=True)} {printable(edit['caution'])}"] if edit["caution"] else [])


def changed_lines(hunks: list[str], paint: Painter) -> list[str]:
    changed = [(line[0], line[1:].replace("\t", "    ")) for line in hunks if line[:1] in ("-", "+")]
    lines = [paint(f"    {sign} {printable(text)}", "red" if sign == "-" else "green") for sign, text in changed]
    return lines[:_CHANGED_LINES] + ["    :"] * (len(lines) > _CHANGED_LINES)


def _chart(before: dict[str, Any], after: dict[str, Any], paint: Painter) -> list[str]:
    runs = [{row["step"]: row for row in run["memory"]} for run in (before, after)]
    steps = sorted({*runs[0], *runs[1]})
    if not steps:
        return []
    if len(steps) > _CHART_ROWS:
        steps = [steps[round(index * (len(steps) - 1) / (_CHART_ROWS - 1))] for index in range(_CHART_ROWS)]
    top = max(max(row["peak"], row["allocated"]) for run in runs for row in run.values()) or 1
    failed_at = next((step for step in steps if step > before["steps"]), None) if before["out_of_memory"] else None

    def cell(row: dict[str, Any] | None, color: str) -> str:
        if row is None:
            return " " * (_BAR_WIDTH + 11)
        held = round(row["allocated"] / top * _BAR_WIDTH)
        above = max(round(row["peak"] / top * _BAR_WIDTH) - held, 0)
        return (
            f"{paint('#' * held, color)}{'-' * above}{' ' * (_BAR_WIDTH - held - above)} {size(row['allocated']):>10}"
        )

    lines = [paint("Memory by step: # held after it, - its peak", bold=True)]
    lines.append(f"  {'step':>6}  {'before':<{_BAR_WIDTH}} {'held':>10}   {'after':<{_BAR_WIDTH}} {'held':>10}")
    for step in steps:
        failure = paint(f"{'out of memory':<{_BAR_WIDTH + 11}}", "red")
        left = failure if step == failed_at else cell(runs[0].get(step), "red")
        lines.append(f"  {step:>6}  {left}   {cell(runs[1].get(step), 'green')}".rstrip())
    if before["out_of_memory"]:
        return [*lines, f"  It ran out of memory at {size(before['peak'])}; its peak is now {size(after['peak'])}."]
    return [*lines, f"  The peak went from {size(before['peak'])} to {size(after['peak'])}."]
