"""Ending a running loop reads the interpreter's own stack, so this runs on every Python that CI has, without torch."""

import sys

import pytest

from torchmemlint.tracer.frames import set_variable
from torchmemlint.tracer.hooks import Monitoring, TraceFunction
from torchmemlint.tracer.iterators import end_loop, items_left, iterator_of

pytestmark = pytest.mark.skipif(sys.version_info >= (3, 14), reason="its frames have another layout")


def plain(items, seen):
    for item in items:
        seen.append(item)
    else:
        seen.append("else")


def nested(items, seen):
    def closure():
        return items, seen

    with open(__file__):
        for _ in range(1):
            try:
                for _, item in enumerate(items):
                    if item >= 0:
                        seen.append(item)
            finally:
                seen.append("else")


def one_line(items, seen):
    for item in items: seen.append(item)  # noqa: E701  # fmt: skip
    seen.append("else")


def following(function, arguments, on_line):
    def watch(frame, event, _):
        if event == "line":
            on_line(frame)
        return watch

    def choose(_):
        return {function.__name__: lambda frame: watch}

    hook = Monitoring(choose, lambda: False) if hasattr(sys, "monitoring") else TraceFunction(choose)
    hook.start()
    try:
        return function(*arguments)
    finally:
        hook.stop()


@pytest.mark.parametrize("function", [plain, nested, one_line])
def test_a_loop_ends_as_if_its_items_had_run_out(function):
    items, seen, left = iter(range(1000)), [], []
    references = sys.getrefcount(items)

    def on_line(frame):
        if len(seen) == 300 and not left and iterator_of(frame) is not None:
            left.append(items_left(iterator_of(frame)))
            assert end_loop(frame)

    following(function, (items, seen), on_line)
    assert (seen, left) == ([*range(300), "else"], [700])
    assert (next(items), sys.getrefcount(items)) == (300, references)


def test_a_variable_is_set_and_the_others_stay():
    def function(step, other):
        step += 1
        return step, other

    def on_line(frame):
        if frame.f_lineno == function.__code__.co_firstlineno + 1:
            set_variable(frame, "step", 10)

    assert following(function, (1, "kept"), on_line) == (11, "kept")
