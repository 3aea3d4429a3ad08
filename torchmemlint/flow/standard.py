"""Calls of built-ins and of the standard library."""

from __future__ import annotations

from dataclasses import replace

from torchmemlint.flow import attributes, calls, conditions, containers, loops, operations, tensors
from torchmemlint.flow.run import Run
from torchmemlint.flow.values import (
    ITEM,
    LOOSE,
    NONE,
    Arguments,
    Box,
    Const,
    Data,
    External,
    Generator,
    Holder,
    Instance,
    Partial,
    Plain,
    Super,
    Value,
    Zipped,
    items_of,
    options_of,
    varying,
)
from torchmemlint.syntax import ir

_NAMED_TUPLE = "collections.namedtuple:"
_UNKNOWN_RESULTS = (
    "pickle.load",
    "importlib.",
    "builtins.eval",
    "builtins.vars",
    "builtins.type",
    "argparse.",
    "json.load",
)
_COMPUTING = (
    *("operator.", "functools.", "itertools.", "heapq.", "bisect.", "statistics.", "threading.", "concurrent."),
    *("collections.", "weakref.", "dataclasses.", "atexit.", "math.prod", "builtins.setattr", "builtins.pow"),
)
"""These may keep their arguments or compute with them. The rest of the standard library is taken not to."""
_SEQUENCES = {"list": "list", "tuple": "tuple", "set": "set", "sorted": "list", "deque": "list", "Queue": "list"}


def record(run: Run, arguments: Arguments, names: list[str] | None = None) -> Box:
    """An object whose attributes are its constructor's arguments."""
    given = {**dict(zip(names or [], arguments.positional, strict=False)), **arguments.keywords}
    box = containers.sequence(run, [*arguments.positional, *arguments.keywords.values()])
    box.fields.update(given.items())
    for index, spread in enumerate(arguments.spread):
        box.is_open = True
        containers.copy_items(run, box, spread, index)
    return box


def call(run: Run, dotted: str, name: str, arguments: Arguments) -> Value:
    at, first = arguments.call, arguments.get(0)
    if dotted.startswith("builtins.list.") and isinstance(first, Box):
        return containers.call_method(
            run, first, name, Arguments(run.hook.place.node if run.hook else at, arguments.positional[1:])
        )
    if dotted.startswith(_NAMED_TUPLE):
        return record(run, arguments, dotted.removeprefix(_NAMED_TUPLE).split())
    if name in _SEQUENCES and dotted.startswith(("builtins.", "collections.", "queue.")):
        return _sequence(run, name, arguments)
    if name in ("dict", "OrderedDict", "defaultdict", "Counter"):
        return _mapping(run, name, arguments)
    if name == "SimpleNamespace":
        return record(run, arguments)
    if name == "super":
        method = run.frame.function
        while method is not None and not (method.parent and method.parent.is_class):
            method = method.parent
        if isinstance(run.frame.receiver, Instance) and method is not None and method.parent is not None:
            return Super(run.frame.receiver, method.parent)
        return run.unknown(at)
    if dotted == "dataclasses.field":
        factory = arguments.keywords.get("default_factory")
        return calls.call(run, factory, Arguments(at)) if factory else run.unknown(at)
    if name in ("range", "count"):
        return Plain(is_range=True, is_short=loops.is_short_range(arguments.positional))
    if name in ("zip", "enumerate"):
        return _zip(run, name, arguments)
    if dotted.startswith(_UNKNOWN_RESULTS):
        return run.unknown(at)
    if first is not None and (result := _call_on(run, dotted, name, first, arguments)) is not None:
        return result
    if dotted.startswith(_COMPUTING):
        return calls.call_unknown(run, arguments)
    return Plain(is_text=name == "str", varies=varying(arguments.values))


def _call_on(run: Run, dotted: str, name: str, first: Value, arguments: Arguments) -> Value | None:
    at, second = arguments.call, arguments.get(1, "field_names")
    if name == "heappush" and isinstance(first, Holder) and second is not None:
        containers.append(run, first, second, at, arguments.source_of(first), arguments.source_of(second))
        return NONE
    if name in ("heappop", "heappushpop", "heapreplace") and isinstance(first, Holder):
        return containers.call_method(run, first, "pop", Arguments(at))
    if name in ("nsmallest", "nlargest"):
        return second
    if name == "namedtuple":
        fields = items_of(second) if isinstance(second, Box) else [second]
        return External(
            _NAMED_TUPLE + " ".join(str(item.value) for item in fields if isinstance(item, Const)).replace(",", " ")
        )
    if name == "isinstance" and second is not None:
        return conditions.instance_test(first, conditions.type_names(second))
    if dotted in ("builtins.sum", "builtins.max", "builtins.min", "builtins.abs"):
        is_iterated = name != "abs" and (name == "sum" or len(arguments.positional) == 1)
        operands = (
            [loops.any_element(run, first, at), *arguments.positional[1:]] if is_iterated else arguments.positional
        )
        if name in ("max", "min"):
            return run.join([Plain(varies=value.varies) if isinstance(value, Const) else value for value in operands])
        total = tensors.arithmetic(run, "Add", operands, at)
        if isinstance(total, Data) and name == "sum":
            total.may_be_other = not (isinstance(first, Box) and containers.is_exact(first))
        return total
    if name == "next":
        element = loops.any_element(run, first, at)
        if isinstance(element, Data) and element.forward is None:
            element.varies |= {iteration.loop for iteration in run.iterations}
        return element
    if name in operations.LOOP_WRAPPERS or dotted in (
        "random.sample",
        "random.choices",
        "typing.cast",
        "builtins.filter",
    ):
        return second if name in ("cast", "filter") else first
    if dotted == "random.choice":
        return loops.any_element(run, first, at)
    if name == "map" and second is not None:
        mapped = run.box("list", is_open=True)
        mapped.fields[LOOSE, at] = calls.call(run, first, Arguments(at, [loops.any_element(run, second, at)]))
        return mapped
    if name in ("partial", "MethodType"):
        return Partial(first, arguments.positional[1:], arguments.keywords)
    if name in ("deepcopy", "copy"):
        return _copy(run, first, at)
    if name == "getattr":
        if isinstance(second, Const) and isinstance(second.value, str):
            return run.join([attributes.read(run, first, second.value, at), *arguments.positional[2:]])
        run.escape([first])
        return (
            containers.read_item(run, first, Plain(), at)
            if isinstance(first, Data) and first.is_module
            else run.unknown(at)
        )
    if name in ("len", "hasattr"):
        return Plain()
    return None


def _copy(run: Run, value: Value, at: ir.Node) -> Value:
    if isinstance(value, Holder) and value.is_module:
        return run.data(run.place(at), is_module=True, frozen=value.frozen)
    if isinstance(value, Box):
        return replace(value, time=run.tick(), born=run.iterations, fields=dict(value.fields), releases=[], owner=None)
    run.escape([value])
    return value if isinstance(value, (Const, Plain)) else run.unknown(at)


def _zip(run: Run, name: str, arguments: Arguments) -> Value:
    if name == "enumerate":
        return Zipped(arguments.positional[:1], name)
    if arguments.spread and not arguments.positional:
        # `zip(*rows)` turns rows into columns.
        row = loops.any_element(run, arguments.spread[0], arguments.call)
        rows = [option for option in options_of(row) if isinstance(option, (Box, Instance)) and items_of(option)]
        if rows and len({len(items_of(option)) for option in rows}) == 1:
            columns = [run.box("tuple", is_open=True) for _ in items_of(rows[0])]
            for position, column in enumerate(columns):
                column.fields[LOOSE, None] = run.join([items_of(option)[position] for option in rows])
            return containers.sequence(run, columns)
        return calls.call_unknown(run, arguments)
    return Zipped(arguments.positional, name)


def _sequence(run: Run, name: str, arguments: Arguments) -> Value:
    first = arguments.get(0) if name != "Queue" else None
    capacity = (
        arguments.get(0, "maxsize") if name == "Queue" else arguments.get(1, "maxlen") if name == "deque" else None
    )
    is_opaque = isinstance(first, Zipped) or (isinstance(first, Data) and not first.forward and not first.is_tensor)
    if first is not None and is_opaque and name != "deque":
        return first
    if isinstance(first, Box) and first.kind != "dict" and name in ("list", "tuple"):
        return replace(
            first,
            kind=name,
            time=run.tick(),
            born=run.iterations,
            fields=dict(first.fields),
            releases=[],
            owner=None,
            attribute=None,
        )
    box = run.box(_SEQUENCES[name], is_open=first is not None)
    box.capacity = None if isinstance(capacity, Const) and capacity.value is None else capacity
    if isinstance(first, Generator):
        first = first.produce(run)
    if isinstance(first, (Const, Plain)):
        box.fields[LOOSE, None] = Plain()
    elif first is not None:
        containers.copy_items(run, box, first, arguments.call)
    return box


def _mapping(run: Run, name: str, arguments: Arguments) -> Value:
    box = run.box("dict")
    sources = list(arguments.positional)
    if name == "defaultdict" and sources:
        box.factory = sources.pop(0)
    for position, source in enumerate([*sources, *arguments.spread]):
        if (
            isinstance(source, Zipped)
            or (isinstance(source, Box) and source.kind != "dict")
            or (isinstance(source, Data) and source.attribute and source.attribute.startswith("named_"))
        ):
            box.is_open = True
            pairs = loops.exact_elements(run, source) or [loops.any_element(run, source, arguments.call)]
            for index, pair in enumerate(pairs):
                key, value = (containers.read_item(run, pair, Const(half), arguments.call) for half in (0, 1))
                box.fields[containers.slot_for(key, index)] = value
        else:
            containers.copy_items(run, box, source, position)
    box.fields.update({(ITEM, keyword): value for keyword, value in arguments.keywords.items()})
    return box
