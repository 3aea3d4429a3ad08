"""TML311: figures that are never closed, a profiler that is never stopped, arrays that are logged on each step."""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.checks.candidates import (
    Candidate,
    Dismissed,
    Verdict,
    assumes_grad,
    by_route,
    calls_towards,
    finding,
    frames_of,
    in_checked_file,
    is_here,
    span_of,
    step,
    tests_around,
)
from torchmemlint.checks.retention import most_iterations
from torchmemlint.checks.stores import graph_free, holder_name, lasts_one_pass, never_cleared, store_groups
from torchmemlint.flow.interpreter.guards import settles_itself
from torchmemlint.flow.semantics.frameworks import SIGNS_OF_BACKWARD
from torchmemlint.flow.state.events import (
    OutsideCall,
)
from torchmemlint.flow.state.places import GuardKind, Loop, LoopKind, Place
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    Const,
    Data,
    Plain,
    Role,
    Size,
)
from torchmemlint.model.findings import Finding, Level
from torchmemlint.syntax import ir
from torchmemlint.syntax.outline import last_name, steps_of

_OPEN_FIGURES = frozenset(f"matplotlib.pyplot.{name}" for name in ("figure", "subplots", "subplot_mosaic", "matshow"))
_CLOSE_FIGURES = frozenset({"close", "show", "pyplot"})
"""`show` closes them in a notebook, and so does Streamlit's `pyplot`."""
_CLOSE_FOR_TENSORBOARD = ("add_figure", "figure_to_image")
_RENDERING = ("canvas.draw", "BytesIO")
_PROFILERS = frozenset({"torch.profiler.profile", "torch.autograd.profiler.profile"})
_FEW = 20
"""Open figures, as Matplotlib itself warns from there on."""


def check(run: Run) -> Iterator[Verdict]:
    calls = (call for call in run.events.outside_calls if call.name in _OPEN_FIGURES or call.name in _PROFILERS)
    for *_, call in by_route(run, calls, lambda call: call.place):
        if is_here(run, call.place):
            yield _figure(run, call) if call.name in _OPEN_FIGURES else _profiler(run, call)
    yield from _arrays(run)


def _closes_figures(place: Place) -> bool:
    module, scope = place.module, place.function
    paths = module.outline.usage_of(scope).calls
    imports = (*module.outline.usage.imports, *module.outline.usage_of(scope).imports)
    imported = {name.alias for name in imports if name.module.startswith(("matplotlib", "pylab", "streamlit"))}
    return any(
        last_name(path) in _CLOSE_FOR_TENSORBOARD
        or (last_name(path) in _CLOSE_FIGURES and steps_of(path)[0] in imported)
        for path in paths
    )


def _is_given_axes(run: Run, place: Place) -> bool:
    """It is under `if ax is None:` or `if not ax:`, to fill in a parameter for which this call passed something."""
    tested = (
        test.left if isinstance(test, ir.Compare) else test.value
        for test in tests_around(place)
        if isinstance(test, (ir.Compare, ir.Unary)) and test.operator in ("Is", "Not")
    )
    function = place.function
    filled_in = function.parameters.keys() & function.usage.writes.keys() if function and place.calls else ()
    return any(
        ir.dotted(each) in filled_in and isinstance(run.events.last_value(each), (Data, Plain)) for each in tested
    )


def _is_seldom(run: Run, place: Place, loops: list[Loop]) -> bool:
    """`if epoch % 1000 == 0:` in a loop of 5,000."""
    tests = (test for frame in frames_of(place) for test in tests_around(frame))
    remainders = (test.left for test in tests if isinstance(test, ir.Compare) and test.operator == "Equal")
    divisors = (each.right for each in remainders if isinstance(each, ir.Binary) and each.operator == "Modulo")
    periods = [each.value for node in divisors if isinstance(each := run.events.last_value(node), Const)]
    count = most_iterations(loops)
    if count is None or place.loops != loops:
        return False
    return any(isinstance(each, int) and count < each * _FEW for each in periods)


def _figure(run: Run, call: OutsideCall) -> Verdict:
    place, arguments = call.place, call.arguments
    if not arguments.keywords.keys().isdisjoint(("num", "fignum")) or (
        call.name.endswith(".figure") and arguments.positional and not arguments.positional[0].varies
    ):
        return Dismissed("TML311", place, "it names a figure, which is used again")
    closings = [other.place for other in run.events.outside_calls if other.name == "matplotlib.pyplot.close"]
    if closings or any(map(_closes_figures, frames_of(place))):
        return Dismissed("TML311", place, "figures are closed or shown")
    branches = (each for each in ir.statements_in(place.module.body(place.function)) if isinstance(each, ir.If))
    if any(settles_itself(each) and place.statement in each.body for each in branches):
        return Dismissed("TML311", place, "it is opened only while there is none")
    loops = [loop for loop in place.loops if loop.is_long and (loop.runs_model or loop.is_unwritten)]
    root = run.start.root
    is_each_epoch = (
        run.start.step is not None
        and root is not None
        and not root.name.endswith(("_train_start", "_train_end", "_train_begin", "_test_end"))
    )
    if not is_each_epoch and (not loops or all(loop.count is not None and loop.count < _FEW for loop in loops)):
        if _is_rendered_for_a_log(run, place):
            return Candidate(place.node, _left_open(place, "note", 0), ask_callers=assumes_grad(run))
        return Dismissed("TML311", place, "nothing shows that it runs again and again in a job", assumes_grad(run))
    if not is_each_epoch and _is_seldom(run, place, loops):
        return Dismissed("TML311", place, "its loop's count and period come to a few figures")
    if _is_given_axes(run, place):
        return Dismissed("TML311", place, "it opens one only when it is given no axes, and its caller gives some")
    is_now_and_then = not is_each_epoch and all(
        loop.builds_model or (not loop.trains and GuardKind.PERIODIC in place.guards_within(loop)) for loop in loops
    )
    if is_now_and_then and not loops[-1].builds_model:
        return Dismissed("TML311", place, "it plots a few batches of one evaluation")
    level: Level = "note" if is_now_and_then else "warning"
    return Candidate(place.node, _left_open(place, level, loops[-1].call_depth if loops else 0))


def _is_rendered_for_a_log(run: Run, place: Place) -> bool:
    """A helper turns the figure into pixels and returns only those, as is done for TensorBoard all through a job."""
    if place.function is None or not any(path.endswith(_RENDERING) for path in place.function.usage.calls):
        return False
    opened = {node.id for node in ir.walk(getattr(place.statement, "targets", [])) if isinstance(node, ir.Name)}
    results = (each.value for each in ir.statements_in(place.module.body(place.function)) if type(each) is ir.Return)
    returned = [item for each in results if each for item in getattr(each, "items", [each])]
    is_only_pixels = bool(returned) and opened.isdisjoint(map(ir.dotted, returned))
    return is_only_pixels and run.index.is_called_anywhere(SIGNS_OF_BACKWARD)


def _left_open(place: Place, level: Level, depth: int) -> Finding:
    return finding(
        "TML311",
        level,
        place.module,
        place.node,
        "This opens another figure each time, and nothing closes it.",
        "pyplot keeps every open figure with its data and its canvas, so host memory grows for the whole run.",
        "Call `plt.close(figure)` once it is saved or logged.",
        [*calls_towards(place, depth), step(place, "the figure is opened here")],
    )


def _profiler(run: Run, call: OutsideCall) -> Verdict:
    place, methods = call.place, {other.name for other in run.events.outside_calls if other.receiver is call.result}
    if "schedule" in call.arguments.keywords or call.arguments.spread or "enabled" in call.arguments.keywords:
        return Dismissed("TML311", place, "it records only some steps, or only on request")
    is_left_on = (
        bool(methods & {"start", "__enter__"})
        and not methods & {"stop", "__exit__"}
        and not getattr(call.result, "escaped", False)
    )
    for backward in run.events.backwards:
        loops = [loop for loop in backward.place.loops if loop.is_long and loop.start and loop.start.time > place.time]
        is_inside = any(
            ir.is_inside(frame.node, place.statement) and frame.module is place.module
            for frame in frames_of(backward.place)
        )
        is_cut_short = any(isinstance(node, ir.Jump) and node.kind == "break" for node in ir.walk(place.statement))
        is_whole_run = len(loops) > 1 or any(loop.kind is LoopKind.LOADER or (loop.count or 0) > 100 for loop in loops)
        if loops and (is_left_on or (is_inside and is_whole_run and not is_cut_short)):
            found = finding(
                "TML311",
                "warning",
                place.module,
                place.node,
                "This profiler records for the whole of training.",
                "It keeps an event for every operation until it is stopped, so host memory grows on every step.",
                "Give it a `schedule` and call its `.step()`, or stop it after a few steps.",
                [step(backward.place, "it is still recording here")],
            )
            return Candidate(place.node, found)
    return Dismissed("TML311", place, "it is stopped, or no long training loop runs under it")


def _arrays(run: Run) -> Iterator[Verdict]:
    for group in store_groups(run, in_hooks=False):
        for store, kept, loops in graph_free(group):
            data = kept.data
            if data.role is not Role.ARRAY or not (data.is_parameter_sized or data.size is Size.BATCH):
                continue
            is_each_step = loops[-1].steps_optimizer and not store.place.guards_within(loops[-1])
            is_for_an_epoch = any(loop.is_long and loop not in loops for loop in store.place.loops)
            is_for_an_epoch |= not data.is_parameter_sized and lasts_one_pass(run, store, loops)
            if not is_each_step or is_for_an_epoch or not never_cleared(run, store, loops):
                yield Dismissed("TML311", store.place, "it is cleared, or does not grow on every training step")
            elif (place := in_checked_file(run, store.place, loops[-1].call_depth)) is not None:
                what = "as large as the model's weights" if data.is_parameter_sized else "of a batch's outputs"
                found = finding(
                    "TML311",
                    "warning",
                    place.module,
                    span_of(place),
                    f"{holder_name(store)} gains an array {what} on every step, and nothing clears it.",
                    "Host memory grows for the whole run.",
                    "Reduce it to the numbers that you need before you keep it.",
                    [step(data.made, "the array is made here"), step(store.place, "it is kept here")],
                )
                yield Candidate(store.place.node, found)
            break
