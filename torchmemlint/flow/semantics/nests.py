"""Libraries' functions that apply another to each tensor in a nest of lists, tuples and dicts."""

from __future__ import annotations

from torchmemlint.flow.semantics import items
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import Arguments, Box, Data, Value, is_computed, options_of

MAPPERS = {"tree_map": (0, 1), "tree_map_only": (1, 2), "apply_to_collection": (2, 0)}
"""Each with the positions of the function and of the nest."""


def map_over(run: Run, mapper: str, arguments: Arguments) -> Value | None:
    """None unless the nest is one that the run has seen built."""
    function, nest = (arguments.get(position) for position in MAPPERS[mapper])
    if function is None or type(nest) is not Box or len(arguments.values) > max(MAPPERS[mapper]) + 1:
        return None

    def mapped(value: Value, outer: tuple[Box, ...]) -> Value:
        if type(value) is Box and value not in outer:
            copy = items.copy_of(run, value)
            inner = (*outer, value)
            copy.fields = {
                key: run.join([mapped(each, inner) for each in options_of(item)] or [item])
                for key, item in value.fields.items()
            }
            return copy
        is_a_leaf = type(value) is Data and (mapper == "tree_map" or is_computed(value))
        return run.call(function, Arguments(arguments.call, [value])) if is_a_leaf else value

    return mapped(nest, ())
