"""Tracing from Python: a block of code, or a step function in a test. docs/adopt.md is the manual."""

from __future__ import annotations

import contextlib
import html
import os
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Literal, Protocol

from msgspec.structs import replace

from torchmemlint.config.configuration import FORMATS
from torchmemlint.evidence.capture import save
from torchmemlint.evidence.cells import complete_with_cells
from torchmemlint.evidence.report import build_report, files_shown, sources_for
from torchmemlint.evidence.retention import Retention, retentions_of
from torchmemlint.evidence.sentences import evidence_of
from torchmemlint.evidence.series import MIN_SAMPLES, is_judged
from torchmemlint.evidence.source import Source, named
from torchmemlint.evidence.units import size
from torchmemlint.model.capture import Capture
from torchmemlint.model.findings import Evidence, Finding, Report
from torchmemlint.model.fit import parse_size
from torchmemlint.reports.escaping import printable
from torchmemlint.reports.formats import render
from torchmemlint.tracer.settings import DEFAULT_STEPS, DEFAULT_WARMUP, Settings

if TYPE_CHECKING:
    from torchmemlint.tracer.session import Session

__all__ = [
    "BudgetAssertion",
    "Evidence",
    "Finding",
    "LeakAssertion",
    "MemoryBudgetError",
    "MemoryLeakError",
    "Trace",
    "assert_fits",
    "assert_no_leak",
    "trace",
]

Format = Literal["text", "concise", "json", "sarif", "github", "html"]

_NOTEBOOK_HEIGHT = 640
_running: list[Session] = []


class Trace:
    """What a traced block showed. It is filled in when the block ends, even by an exception."""

    def __init__(self) -> None:
        self._result: tuple[Capture, Report] | None = None

    def _finish(self, raw: dict[str, Any], budget: int | None) -> None:
        raw["run"] = {"target": "the traced block", "host_available": _available_host_memory(), "budget": budget}
        for record in raw["processes"] if budget is not None else ():
            if record["allocator"] and record["peak"]:  # The allocator's own figure may be from before the block.
                record["allocator"]["max_allocated"] = record["peak"]["bytes"]
        capture = complete_with_cells(raw)
        # The rest of a file that has a traced block in it is none of that block's business.
        capture.static = [finding for finding in capture.static if _ran(finding, capture)]
        self._result = capture, build_report(capture)

    def _finished(self) -> tuple[Capture, Report]:
        if self._result is None:
            raise RuntimeError("the trace has no results until its `with` block ends")
        return self._result

    @property
    def findings(self) -> list[Finding]:
        """As `torchmemlint trace` reports them, with absolute paths."""
        return list(self._finished()[1].findings)

    @property
    def leaks(self) -> list[Finding]:
        """The errors and warnings that the run confirmed."""
        confirmed = (found for found in self.findings if found.evidence and found.evidence.verdict == "confirmed")
        return [finding for finding in confirmed if finding.level != "note"]

    @property
    def errors(self) -> list[str]:
        """Why the results may be incomplete: the block failed, or it never took a step."""
        return [error.message for error in self._finished()[1].errors]

    @property
    def measurements(self) -> dict[str, Any]:
        """The `trace` object of the JSON report: memory by step, the peak's parts, and so on."""
        return dict(self._finished()[1].trace or {})

    def render(self, format: Format = "text") -> str:
        """The report, in any of the command's formats."""
        if format not in FORMATS:
            raise ValueError(f"unknown format {format!r}; choose from {', '.join(FORMATS)}")
        capture, report = self._finished()
        return render(report, format, sources=sources_for(capture))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a capture for `torchmemlint report`."""
        capture, report = self._finished()
        save(capture, os.fspath(path), files_shown(capture, report))

    def __repr__(self) -> str:
        return "<Trace: still running>" if self._result is None else self.render().rstrip("\n")

    def _repr_html_(self) -> str | None:
        """In a frame of its own, so that the notebook's styles and the report's leave each other alone."""
        if self._result is None:
            return None
        style = f"width:100%;height:{_NOTEBOOK_HEIGHT}px;border:0"
        page = html.escape(self.render("html"))
        return f'<iframe sandbox title="torchmemlint" style="{style}" srcdoc="{page}"></iframe>'


class MemoryLeakError(AssertionError):
    """Memory grew from call to call."""

    holders: tuple[str, ...] = ()
    """The paths from the user's variables to what keeps the memory, the costliest first."""
    trace: Trace


class MemoryBudgetError(AssertionError):
    """The peak of live tensors was above the budget."""

    needed: int = 0
    budget: int = 0
    trace: Trace


class BudgetAssertion(Protocol):
    """The type of `assert_fits`, and so of the pytest fixture."""

    def __call__(self, step: Callable[[], object], budget: int | str, *, steps: int = ...) -> Trace: ...


class LeakAssertion(Protocol):
    """The type of `assert_no_leak`, and so of the pytest fixture."""

    def __call__(
        self,
        step: Callable[[], object],
        *,
        steps: int = ...,
        warmup: int = ...,
        tolerance: int = ...,
        budget: int | str | None = ...,
    ) -> Trace: ...


def trace(*, warmup: int = DEFAULT_WARMUP, budget: int | str | None = None) -> contextlib.AbstractContextManager[Trace]:
    """Traces the loops that run in a `with` block, leaving their first `warmup` steps out of the figures.

    The block runs to its end, and an exception leaves it as usual. A peak above `budget` is reported as TML907.
    """
    _require_count("warmup", warmup, 0)
    return _Block(warmup, budget)


def assert_no_leak(
    step: Callable[[], object],
    *,
    steps: int = DEFAULT_STEPS,
    warmup: int = DEFAULT_WARMUP,
    tolerance: int = 0,
    budget: int | str | None = None,
) -> Trace:
    """Calls `step()` `warmup + steps` times, and raises MemoryLeakError if tensors, graphs or hooks pile up.

    `tolerance` is the growth to allow, in bytes a call. What `step` returns is dropped. With a `budget`, it also
    does what `assert_fits` does.
    """
    __tracebackhide__ = True
    _require_count("steps", steps, MIN_SAMPLES)
    _require_count("warmup", warmup, 0)
    _require_count("tolerance", tolerance, 0)
    result = _repeated(step, warmup + steps, _Block(warmup, budget, explicit_steps=True))
    growth = _growth_across_calls(result._finished()[0])
    if growth and sum(retention.bytes + retention.host_bytes for retention in growth) > tolerance:
        lines = [printable(f"{named(r.place) if r.place else 'step'}: {evidence_of(r).summary}") for r in growth]
        error = MemoryLeakError("\n".join(["memory grows with each call", *lines, "", result.render()]))
        error.holders, error.trace = tuple(retention.holder for retention in growth), result
        raise error
    if budget is not None:
        _require_fit(result)
    return result


def assert_fits(step: Callable[[], object], budget: int | str, *, steps: int = MIN_SAMPLES) -> Trace:
    """Calls `step()` `steps` times, and raises MemoryBudgetError if the peak of live tensors is above `budget`.

    `budget` is in bytes, or a size such as "24GiB". It takes a second call to see the optimizer's state at the peak.
    """
    __tracebackhide__ = True
    _require_count("steps", steps, 1)
    result = _repeated(step, steps, _Block(0, _bytes_of(budget), explicit_steps=True))
    _require_fit(result)
    return result


def _repeated(step: Callable[[], object], calls: int, block: _Block) -> Trace:
    __tracebackhide__ = True
    if not callable(step):
        raise TypeError(
            f"step must be a function of no arguments, not {type(step).__name__}; pass it without calling it"
        )
    with block as result:
        for _ in range(calls):
            step()
            _running[0].step()
    return result


def _require_fit(result: Trace) -> None:
    """Straight from the measurements, so that no setting or comment can make the assertion pass unseen."""
    __tracebackhide__ = True
    fit, problems = result.measurements["fit"], result._finished()[0].processes[0].problems
    if problems:
        raise RuntimeError(f"memory could not be measured: {'; '.join(problems)}")
    if fit["needed"] > fit["budget"]:
        error = MemoryBudgetError(
            f"the peak of {size(fit['needed'])} is over the budget of {size(fit['budget'])}\n\n{result.render()}"
        )
        error.needed, error.budget, error.trace = fit["needed"], fit["budget"], result
        raise error


def _bytes_of(budget: int | str) -> int:
    if isinstance(budget, str):
        return parse_size(budget)
    _require_count("budget", budget, 1)
    return budget


class _Block:
    def __init__(self, warmup: int, budget: int | str | None, explicit_steps: bool = False) -> None:
        self._settings = Settings(steps=None, warmup=warmup, budget=None if budget is None else _bytes_of(budget))
        self._explicit_steps = explicit_steps

    def __enter__(self) -> Trace:
        if _running:
            raise RuntimeError("a trace is running already; traces cannot be nested")
        with _needing_torch():
            from torchmemlint.tracer.session import Session
        self._trace, session = Trace(), Session(self._settings)
        session.start(self._explicit_steps)
        _running.append(session)
        return self._trace

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        session = _running.pop()
        try:
            raw = session.stop("finished" if error is None else "crashed", error)
        finally:
            session.abandon()
        try:
            self._trace._finish(raw, self._settings.budget)
        except Exception as failure:
            if error is None:
                raise
            print(
                f"torchmemlint: the trace has no results: {failure}", file=sys.stderr
            )  # The block's error matters more.


@contextlib.contextmanager
def _needing_torch() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ModuleNotFoundError("tracing needs torch: pip install 'torchmemlint[trace]'", name="torch") from None


def _require_count(name: str, value: object, least: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")


def _available_host_memory() -> int:
    import psutil

    return int(psutil.virtual_memory().available)


def _ran(finding: Finding, capture: Capture) -> bool:
    lines = set(range(finding.line, finding.end_line + 1))
    return not lines.isdisjoint(capture.processes[0].ran.get(finding.path, ()))


def _growth_across_calls(capture: Capture) -> list[Retention]:
    """Straight from the measurements, so that no setting or comment can make the assertion pass unseen."""
    record = capture.processes[0]
    calls = [loop for loop in record.loops if loop.parent is None and is_judged(loop)]
    if record.problems or not calls:
        raise RuntimeError(f"memory could not be measured: {'; '.join(record.problems) or 'no step was seen'}")
    # A loop inside the step may gather what it likes, if that is gone by the next call.
    growth = retentions_of(replace(record, loops=calls), Source(capture.sources), capture.run.host_available)
    return [retention for retention in growth if retention.level is not None]
