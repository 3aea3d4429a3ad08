"""Calls of code that the analysis cannot see or does not model. Their arguments escape; they never vanish."""

from __future__ import annotations

from torchmemlint.flow.state.graph import Certainty, Link
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import NONE, Arguments, Data, Value, nodes_in, varying
from torchmemlint.syntax import ir


def call_unknown(run: Run, arguments: Arguments, receiver: Value | None = None, is_function: bool = False) -> Data:
    """Unseen code may keep or backpropagate its arguments, and what it returns may or may not have a graph."""
    # A layer, a criterion or a library's function is called for its result.
    is_for_effect = ir.is_discarded(arguments.call, run.stack.statement)
    values = arguments.values
    run.escape(values, is_likely_pure=(is_function or bool(run.stack.models)) and not is_for_effect)
    place = run.place(arguments.call)
    parents = nodes_in([*values, receiver] if type(receiver) is Data and receiver.forward else values)
    varies = varying([*values, receiver or NONE])
    node = run.heap.recorded(Link.UNKNOWN, parents, place, Certainty.MAYBE)
    return Data(time=place.time, born=place.iterations, made=place, node=node, varies=varies)
