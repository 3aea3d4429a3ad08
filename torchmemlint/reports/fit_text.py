"""What a job needs and what would make it fit, for a terminal."""

from __future__ import annotations

from typing import Any

from torchmemlint.evidence.fit import PHASES
from torchmemlint.evidence.units import size
from torchmemlint.reports.escaping import printable
from torchmemlint.reports.proof_text import changed_lines
from torchmemlint.reports.wording import Painter

_BAR_WIDTH = 24
_NAME_WIDTH = 44
_MODULE_ROWS = 8


def is_asked(trace: dict[str, Any]) -> bool:
    """Whether the report is about fitting: a budget was set, or the job ran out of memory and was weighed."""
    fit = trace.get("fit")
    return bool(fit and (fit["notes"] or fit["remedies"] or fit["largest_batch"]))


def verdict(trace: dict[str, Any]) -> str:
    fit = trace["fit"]
    who = f"Rank {fit['rank']}, the largest," if len(trace["ranks"]) > 1 else "The job"
    when = f" in {PHASES[fit['phase']]}" if fit["phase"] in PHASES else ""
    needs = f"{who} needs {'at least ' * fit['at_least']}{size(fit['needed'])}{when}"
    if fit["budget"] is None or (fit["at_least"] and fit["needed"] <= fit["budget"]):
        return needs
    spare = fit["budget"] - fit["needed"]
    return f"{needs}: {size(abs(spare))} {'under' if spare >= 0 else 'over'} the budget of {size(fit['budget'])}"


def batch_sentence(fit: dict[str, Any]) -> str | None:
    if fit["largest_batch"] is None:
        return None
    how = "" if fit["largest_batch_ran"] else ", by extrapolation"
    text = f"The largest batch that fits is {fit['largest_batch']:,}{how}; the job uses {fit['batch_size']:,}."
    if fit["accumulation_steps"] is None:
        return text
    parts = f"{fit['accumulation_steps']} accumulation steps of {fit['accumulation_batch']:,}"
    return f"{text} {parts} keep the effective batch."


def remedy_status(remedy: dict[str, Any], trace: dict[str, Any]) -> str:
    if remedy["chosen"]:
        return "written" if trace.get("fix", {}).get("written") else "proved"
    if not remedy["same_results"]:
        return "changes the numbers"
    return "same results, not written" if remedy["measured"] else "not tried"


def remedy_figures(remedy: dict[str, Any], fit: dict[str, Any]) -> str:
    about = "" if remedy["measured"] else "about "
    time = f", a step takes {remedy['slowdown']:.2f}x as long" if remedy["slowdown"] else ""
    return f"peak {about}{size(remedy['peak'])}, {size(fit['needed'] - remedy['peak'])} less{time}"


def largest_modules(fit: dict[str, Any], rows: int) -> list[dict[str, Any]]:
    shown, rest = fit["modules"][:rows], fit["modules"][rows:]
    others = {part: sum(module[part] for module in rest) for part in ("parameters", "activations")}
    return [*shown, *([{"name": f"({len(rest)} more)", "type": "", **others}] if rest else [])]


def render_modules(trace: dict[str, Any], paint: Painter) -> list[str]:
    modules = largest_modules(trace["fit"], _MODULE_ROWS) if trace.get("fit") else []
    if not modules:
        return []
    top = max(module["parameters"] + module["activations"] for module in modules)
    names = [printable(f"{module['name']}  {module['type']}".rstrip()) for module in modules]
    names = [name if len(name) <= _NAME_WIDTH else f"...{name[3 - _NAME_WIDTH :]}" for name in names]
    width = max(*map(len, names), len("By module") - 2)
    lines = [paint(f"{'By module':<{width + 2}}", bold=True) + f" {'parameters':>10} {'activations':>11}"]
    for name, module in zip(names, modules, strict=True):
        weights, saved = (round(module[part] / top * _BAR_WIDTH) for part in ("parameters", "activations"))
        bar = paint("#" * weights, "blue") + paint("=" * saved, "yellow")
        lines.append(
            f"  {name:<{width}} {size(module['parameters']):>10} {size(module['activations']):>11}  {bar}".rstrip()
        )
    return lines


def render_fit(trace: dict[str, Any], color: bool) -> str:
    fit, paint = trace["fit"], Painter(color)
    sections = [[paint(verdict(trace), bold=True), *filter(None, [batch_sentence(fit)])], render_modules(trace, paint)]
    for remedy in fit["remedies"]:
        if remedy["chosen"]:
            status = paint(f"Made to fit ({remedy_status(remedy, trace)}):", "green", bold=True)
            edit = [f"    = edit: {printable(remedy['description'])}", *changed_lines(remedy["change"], paint)]
            sections.append(
                [f"{status} {remedy_figures(remedy, fit)}", f"    = proof: {printable(remedy['proof'])}", *edit]
            )
    sections += [_others(trace, paint), [paint(f"note: {printable(note)}", "cyan") for note in fit["notes"]]]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _others(trace: dict[str, Any], paint: Painter) -> list[str]:
    fit, lines = trace["fit"], []
    titles = {True: "With the same results", False: "With other numbers, so never written"}
    for same, title in titles.items():
        remedies = [remedy for remedy in fit["remedies"] if remedy["same_results"] is same and not remedy["chosen"]]
        untried = " (`trace --fix` tries and proves these)" if same and "fix" not in trace else ""
        lines += [paint(title, bold=True) + untried] if remedies else []
        for remedy in remedies:
            lines.append(f"  {printable(remedy['description'])}: {remedy_figures(remedy, fit)}")
            is_stopped = remedy["proof"] and (not same or remedy["peak"] <= (fit["budget"] or 0))
            lines += [f"    = {printable(remedy['proof'])}"] if is_stopped else []
    return lines
