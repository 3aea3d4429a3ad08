"""Completing, saving, loading and merging captures. docs/reference.md describes the format."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace as changed

from torchmemlint.config.selection import relative_path
from torchmemlint.engine.checker import Checker, static_findings
from torchmemlint.engine.discovery import is_excluded_anywhere
from torchmemlint.evidence.notebooks import as_run, split_cell
from torchmemlint.evidence.source import Source, encoded
from torchmemlint.model.capture import Capture, decode
from torchmemlint.model.catalog import UNUSED_SUPPRESSION
from torchmemlint.model.errors import cause
from torchmemlint.model.findings import FileError, Report
from torchmemlint.sources.reading import read_module_text
from torchmemlint.sources.writing import write_atomically
from torchmemlint.tracer.settings import CAPTURE_FORMAT, CAPTURE_VERSION

_Item = TypeVar("_Item")


class CaptureError(Exception):
    """A capture cannot be read or written. The message names the cause."""


def complete(capture: dict[str, Any], overlay: Mapping[str, str] | None = None) -> Capture:
    """Adds to what the tracer wrote the static findings and the text of the files that ran. Paths become relative."""
    run = {"target": "", "directory": os.getcwd(), "outcome": "finished", **capture.get("run", {})}
    ran = sorted({path for record in capture["processes"] for path in record["ran"]})
    files = _files_behind(ran)
    edited = {os.path.realpath(path): text for path, text in (overlay or {}).items()}
    texts = {path: edited.get(os.path.realpath(path)) for path in files}
    static = _analysed(texts, run["target"])
    findings = static.findings
    mentioned = {step.path for finding in findings for step in finding.flow}
    texts = {path: texts.get(path) or read_module_text(Path(path)) for path in sorted({*files, *mentioned})}
    whole = {
        **capture,
        "run": run,
        "static": msgspec.to_builtins(findings),
        "static_errors": msgspec.to_builtins(static.errors),
        "sources": {path: text for path, text in texts.items() if text is not None},
    }
    run["writes"] = [
        {**write, "path": relative_path(write["path"], run["directory"])} for write in run.get("writes", ())
    ]
    return decode(_with_relative_paths(whole, run["directory"], {*ran, *mentioned}))


def _files_behind(ran: Iterable[str]) -> list[str]:
    files = {split_cell(path)[0] for path in ran}
    return sorted(path for path in files if path.endswith((".py", ".ipynb")) and os.path.isfile(path))


def suspects(ran: list[str]) -> list[tuple[str, int, int]]:
    """The first and last line of each statement that `check` reports in these files, for a run to reach."""
    files = _files_behind(ran)
    source = Source({path: read_module_text(Path(path)) or "" for path in files})
    # TML312 is about code that runs in a loader's workers, where the main process cannot see it run.
    findings = (as_run(found) for found in _analysed(dict.fromkeys(files), "").findings if found.code != "TML312")
    spans = ((found.path, source.statement((found.path, found.line))[0][1], found.end_line) for found in findings)
    return sorted(set(spans))


def _analysed(files: Mapping[str, str | None], target: str) -> Report:
    """`files` has the text of those that ran in an edited form."""
    try:
        if not any(files.values()):
            return static_findings(files) if files else Report()
        checker = Checker()
        checker.contents.update({path: encoded(text) for path, text in files.items() if text})
        report = checker.check(path for path in files if not is_excluded_anywhere(path, checker.settings))
        return replace(report, findings=[found for found in report.findings if found.code != UNUSED_SUPPRESSION])
    except Exception as error:  # The run may have taken hours, and its measurements stand on their own.
        return Report(errors=[FileError(target, f"the static analysis failed: {error}")])


def _with_relative_paths(value: Any, directory: str, users: set[str]) -> Any:
    if isinstance(value, dict):
        return {
            _with_relative_paths(key, directory, users): _with_relative_paths(item, directory, users)
            for key, item in value.items()
        }
    if isinstance(value, (list, tuple)):
        return [_with_relative_paths(item, directory, users) for item in value]
    if (
        not isinstance(value, str)
        or not os.path.isabs(value)
        or not (value in users or split_cell(value)[0].endswith((".py", ".ipynb")))
    ):
        return value
    _, installed, inner = value.replace(os.sep, "/").rpartition("-packages/")
    return inner if installed and value not in users else relative_path(value, directory)


def names_a_folder(name: str) -> bool:
    return name.endswith(("/", os.sep)) or os.path.isdir(name)


def save(capture: Capture, name: str, sources: Iterable[str]) -> None:
    """Keeps the text of only the files in `sources`. A folder gets one file a rank."""
    wanted = set(sources)
    capture = changed(capture, sources={path: text for path, text in capture.sources.items() if path in wanted})
    files = {Path(name): capture}
    if names_a_folder(name):
        files = {
            Path(name, f"rank-{rank}.json"): changed(
                capture, processes=[p for p in capture.processes if p.rank == rank]
            )
            for rank in sorted({record.rank for record in capture.processes})
        }
    for path, content in files.items():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, _as_json(content).encode() + b"\n")
        except OSError as error:
            raise CaptureError(f"cannot write {path}: {cause(error)}") from None


def _as_json(value: object) -> str:
    # msgspec's own JSON refuses the lone surrogates that stand for a file name which is not UTF-8.
    return json.dumps(msgspec.to_builtins(value), separators=(",", ":"))


def load(names: Iterable[str]) -> Capture:
    """Reads files, and the `rank-*.json` in folders, as one capture."""
    paths: list[Path] = []
    for name in names:
        inside = sorted(Path(name).glob("rank-*.json")) if os.path.isdir(name) else [Path(name)]
        if not inside:
            raise CaptureError(f"{name} holds no captures (rank-*.json)")
        paths += inside
    return _merged([_read(path) for path in dict.fromkeys(paths)])


def _read(path: Path) -> Capture:
    try:
        capture = json.loads(path.read_bytes())
    except OSError as error:
        raise CaptureError(f"cannot read {path}: {cause(error)}") from None
    except (ValueError, RecursionError) as error:
        raise CaptureError(f"{path} is not a capture: it is not whole JSON ({error})") from None
    if not isinstance(capture, dict) or capture.get("format") != CAPTURE_FORMAT:
        raise CaptureError(f"{path} is not a capture; make one with `torchmemlint trace --capture FILE`")
    if capture.get("version") != CAPTURE_VERSION:
        raise CaptureError(
            f"{path} has capture version {capture.get('version')!r}, and this torchmemlint reads version "
            f"{CAPTURE_VERSION}; upgrade torchmemlint"
        )
    try:
        return decode(capture) if "static" in capture else complete(capture)
    except (msgspec.ValidationError, LookupError, TypeError, ValueError) as error:
        raise CaptureError(f"{path}: the capture is damaged ({error})") from None


def _merged(captures: list[Capture]) -> Capture:
    def union(items: Iterable[_Item]) -> list[_Item]:
        return list({_as_json(item): item for item in items}.values())

    return changed(
        next((capture for capture in captures if capture.run.exit_code), captures[0]),
        processes=sorted(union(p for capture in captures for p in capture.processes), key=lambda record: record.rank),
        static=union(finding for capture in captures for finding in capture.static),
        static_errors=union(error for capture in captures for error in capture.static_errors),
        sources={path: text for capture in captures for path, text in capture.sources.items()},
    )
