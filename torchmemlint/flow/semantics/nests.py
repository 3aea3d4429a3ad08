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

    copies: dict[Value, Box] = {}

    def mapped(value: Value) -> Value:
        if type(value) is not Box:
            is_a_leaf = type(value) is Data and (mapper == "tree_map" or is_computed(value))
            return run.call(function, Arguments(arguments.call, [value])) if is_a_leaf else value
        if value not in copies:
            copies[value] = copy = items.copy_of(run, value)
            for key, item in list(value.fields.items()):
                copy.fields[key] = run.join(list(map(mapped, options_of(item))) or [item])
        return copies[value]

    return mapped(nest)
