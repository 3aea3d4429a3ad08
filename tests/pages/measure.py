"""Runs a script in this process and measures it with torch's own tools, never with the product's tracer."""

import contextlib
import gc
import io
import itertools
from dataclasses import dataclass
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile


def run(source):
    """Runs the source as `python` would, and returns its globals and what it printed."""
    namespace = {"__name__": "__main__"}
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(compile(source, "<script>", "exec"), namespace)
    return namespace, printed.getvalue()


@contextlib.contextmanager
def collector_paused():
    """Cycles then last for the whole run, so that figures do not depend on when a collection falls."""
    gc.collect(1)
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def cpu_peak(source):
    """The most tensor bytes that the script held at once, from the profiler's allocation events."""
    with (
        collector_paused(),
        mock.patch("torch.cuda.is_available", return_value=False),
        profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler,
    ):
        run(source)
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def cuda_peak(source):
    """The same from the CUDA allocator. A first run pays for the libraries' workspaces."""
    run(source)
    gc.collect()
    with collector_paused():
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        run(source)
        return torch.cuda.max_memory_allocated() - before


@dataclass
class Outcome:
    printed: str
    losses: list
    parameters: list


def outcome(source):
    """What the script computed: its output, every value that it backpropagated, and every parameter at the end."""
    losses, parameters = [], []
    backward, new_parameter = torch.Tensor.backward, torch.nn.Parameter.__new__

    def recording_backward(loss, *args, **kwargs):
        losses.append(loss.tolist())
        return backward(loss, *args, **kwargs)

    def recording_new(cls, *args, **kwargs):
        parameters.append(new_parameter(cls, *args, **kwargs))
        return parameters[-1]

    with (
        mock.patch.object(torch.Tensor, "backward", recording_backward),
        mock.patch.object(torch.nn.Parameter, "__new__", staticmethod(recording_new)),
    ):
        _, printed = run(source)
    return Outcome(printed, losses, [parameter.detach().cpu().numpy().tobytes() for parameter in parameters])
