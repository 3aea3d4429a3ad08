"""From a complete capture to a report."""

from __future__ import annotations

import os
from dataclasses import replace

from torchmemlint.engine.checker import Checker
from torchmemlint.engine.suppression import Suppressions
from torchmemlint.evidence.allocator import fragmentation, out_of_memory
from torchmemlint.evidence.coverage import coverage, failed_by_steering
from torchmemlint.evidence.dead import dead_findings
from torchmemlint.evidence.fit import fit_of, over_budget, with_fit
from torchmemlint.evidence.notebooks import as_reported, as_run, split_cell
from torchmemlint.evidence.overview import overview
from torchmemlint.evidence.retention import Retention, retentions_of
from torchmemlint.evidence.source import Source, encoded, named
from torchmemlint.evidence.unexplained import GROWTH_CODES, unexplained
from torchmemlint.evidence.verdicts import ABOUT_GROWTH, NOT_RUN, Judge
from torchmemlint.model.capture import Capture, Process
from torchmemlint.model.findings import SEVERITY, FileError, Finding, Report
from torchmemlint.tracer.settings import TRACER_FAILED

_CODES_OF_AN_INTERRUPTION = (1, 130, -2)
_VERDICT_ORDER = ("not-run", "not-observed", "confirmed")


def build_report(capture: Capture) -> Report:
    """Paths are absolute where the traced directory exists on this machine, and otherwise relative to it."""
    source = Source(capture.sources)
    static = list(map(as_run, capture.static))
    records = capture.processes
    judged: list[list[Finding]] = [[] for _ in static]
    discovered: dict[object, list[Finding]] = {}
    growth = [retentions_of(record, source, capture.run.host_available) for record in records]
    for record, retentions in zip(records, growth, strict=True):
        judge = Judge(record, retentions, source, static)
        for finding, by_rank in zip(static, judged, strict=True):
            evidence, level = judge.judge(finding)
            by_rank.append(replace(finding, evidence=evidence, level=level))
        for found in _discoveries(record, retentions, source, [by_rank[-1] for by_rank in judged]):
            holder = found.evidence and found.code not in ("TML902", "TML904") and found.evidence.holder
            discovered.setdefault((found.code, found.path, found.line, holder), []).append(found)
    findings = [_located(capture, _across_ranks(by_rank)) for by_rank in judged if by_rank]
    fit = fit_of(capture)
    discovered["TML907"] = over_budget(capture, fit, source)
    findings += _admitted(
        capture, [_located(capture, _across_ranks(by_rank)) for by_rank in discovered.values() if by_rank]
    )
    findings.sort(key=lambda finding: (finding.path, finding.line, finding.column, finding.code))
    shown = max(range(len(records)), key=lambda index: _interest(records[index], growth[index]), default=None)
    trace = overview(capture, None, []) if shown is None else overview(capture, records[shown], growth[shown])
    unrun = [by_rank[0] for by_rank in judged if by_rank and all(found.evidence == NOT_RUN for found in by_rank)]
    trace["coverage"] = coverage(capture, None if shown is None else records[shown], unrun)
    with_fit(trace, findings, capture, fit)
    errors = [FileError(_path_here(capture, error.path), error.message) for error in capture.static_errors]
    errors += [FileError(capture.run.target, message) for message in _failures(capture)]
    files = {split_cell(path)[0] for record in records for path in record.ran}
    return Report(findings, errors, {"files_checked": len(files) - len(capture.static_errors)}, trace)


def sources_for(capture: Capture) -> dict[str, bytes]:
    """The text that ran, by the report's paths. It wins over the files on disk, which may have changed since."""
    return {_path_here(capture, path): encoded(text) for path, text in capture.sources.items()}


def files_shown(capture: Capture, report: Report) -> list[str]:
    """The capture's names for the files whose text the report needs."""
    shown = {path for finding in report.findings for path in (finding.path, *(step.path for step in finding.flow))}
    return [path for path in capture.sources if _path_here(capture, path) in shown]


def _discoveries(record: Process, retentions: list[Retention], source: Source, static: list[Finding]) -> list[Finding]:
    failure = out_of_memory(record, retentions, source)
    fragmented = bool(failure and failure.evidence and failure.evidence.details["cause"] == "fragmentation")
    found = [unexplained(retention, source) for retention in retentions if not retention.claimed]
    found += [failure, fragmentation(record, source, fragmented) if fragmented or not failure else None]
    findings = [finding for finding in found if finding is not None]
    return [*findings, *dead_findings(record, source, static + findings)]


def _across_ranks(findings: list[Finding]) -> Finding:
    def weight(finding: Finding) -> tuple[int, ...]:
        evidence = finding.evidence
        if evidence is None:
            return ()
        verdict = _VERDICT_ORDER.index(evidence.verdict)
        return verdict, SEVERITY[finding.level], evidence.bytes_per_step, evidence.bytes_held

    worst = max(findings, key=weight)
    ranks = tuple(sorted({rank for finding in findings if finding.evidence for rank in finding.evidence.ranks}))
    return replace(worst, evidence=worst.evidence and replace(worst.evidence, ranks=ranks))


def _path_here(capture: Capture, path: str) -> str:
    directory = capture.run.directory
    if directory and os.path.isfile(os.path.join(directory, path)):
        return os.path.normpath(os.path.join(directory, path))
    return path


def _located(capture: Capture, finding: Finding) -> Finding:
    finding = as_reported(finding)
    flow = tuple(replace(step, path=_path_here(capture, step.path)) for step in finding.flow)
    evidence, everyone = finding.evidence, {record.rank for record in capture.processes}
    if evidence is not None and evidence.ranks and set(evidence.ranks) != everyone:
        which = ", ".join(map(str, evidence.ranks))
        evidence = replace(evidence, summary=f"{evidence.summary}; on rank {which} only")
    return replace(finding, path=_path_here(capture, finding.path), flow=flow, evidence=evidence)


def _admitted(capture: Capture, findings: list[Finding]) -> list[Finding]:
    if not findings:
        return []
    checker = Checker()
    checker.contents.update({os.path.abspath(path): data for path, data in sources_for(capture).items()})
    return [_note_if_excused(finding, checker) for finding in checker.admit(findings)]


def _note_if_excused(finding: Finding, checker: Checker) -> Finding:
    """A comment that silences a rule about growth on this line says that the growth is meant."""
    document = checker.document(os.path.abspath(finding.path)) if finding.code in GROWTH_CODES else None
    if document is None:
        return finding
    suppressions = Suppressions(document)
    excused = any(suppressions.covers(replace(finding, code=code)) for code in ABOUT_GROWTH)
    return replace(finding, level="note") if excused else finding


def _interest(record: Process, retentions: list[Retention]) -> tuple[bool, int, int]:
    growth = sum(retention.bytes + retention.host_bytes for retention in retentions if retention.level)
    return record.failure is not None, growth, len(record.loops)


def _failures(capture: Capture) -> list[str]:
    run, records = capture.run, capture.processes
    if run.tracer_error:
        return [f"the tracer could not start: {run.tracer_error}"]
    if not records and run.python_without_torch:
        python = run.python_without_torch
        return [
            f"torch is not installed for {python}. Install it with `{python} -m pip install torch`, "
            "or name the Python that has it with --python"
        ]
    crashes = [problem for record in records for problem in record.problems if problem.startswith(TRACER_FAILED)]
    messages = [
        f"{problem.splitlines()[-1]}: a bug in the tracer, so the measurements are incomplete"
        for problem in crashes[:1]
    ]
    for record in records:
        error = record.error
        if error is not None and not failed_by_steering(record) and error.message != "KeyboardInterrupt":
            where = f" at {named(error.stack[0])}" if error.stack else ""
            who = f"rank {record.rank}" if len(records) > 1 else "the program"
            messages.append(f"{who} failed{where}: {error.message.split('. ')[0]}")
    code = run.exit_code
    is_explained = any(failed_by_steering(r) or (r.interrupted and code in _CODES_OF_AN_INTERRUPTION) for r in records)
    if code and not messages and not is_explained:
        messages.append(f"the program was killed by signal {-code}" if code < 0 else f"the program exited with {code}")
    if not messages and not any(record.counts or record.loops for record in records):
        ended = {"timeout": " before the timeout", "interrupted": " before it was interrupted"}.get(run.outcome, "")
        seen = "no model was called, and there was no backward pass or optimizer step"
        messages.append(
            f"the program never took a step{ended}, so nothing was measured: "
            + (seen if records else "no process of it was seen to import torch")
        )
    return messages
