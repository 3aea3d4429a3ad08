"""Calls of built-ins and of the standard library. One that is not modelled here lets its arguments escape."""

from __future__ import annotations

from collections.abc import Callable

from torchmemlint.flow.semantics import containers, items, kinds, records, reflection, slots, tensors, threads
from torchmemlint.flow.semantics.unseen import call_unknown
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    ITEM,
    LOOSE,
    NONE,
    Arguments,
    Box,
    ClassRef,
    Const,
    Data,
    External,
    Func,
    Generator,
    Holder,
    Instance,
    Partial,
    Plain,
    Role,
    Simple,
    Super,
    Value,
    Zipped,
    contents,
    is_computed,
    is_exact,
    is_none,
    items_of,
    options_of,
    slot_for,
    varying,
)
from torchmemlint.syntax import ir
from torchmemlint.syntax.outline import last_name

_NAMED_TUPLE = "collections.namedtuple:"
_GETTER = "operator.made_by."
_KEEP_NOTHING = (
    *(f"builtins.{name}" for name in ("print", "int", "float", "bool", "str", "repr", "format", "round", "id", "hash")),
    *(f"builtins.{name}" for name in ("hasattr", "callable", "issubclass", "any", "all", "divmod", "open", "input")),
    *(f"builtins.{name}" for name in ("ord", "chr", "hex", "bytes", "slice", "exit", "dir")),
    *("math.", "os.", "sys.", "time.", "datetime.", "logging.", "warnings.", "pathlib.", "shutil.", "glob.", "re."),
    *("json.dump", "pickle.dump", "csv.", "random.", "string.", "textwrap.", "pprint.", "hashlib.", "uuid.", "io."),
    *("subprocess.", "tempfile.", "traceback.", "gc.", "statistics.", "array.", "platform.", "base64.", "inspect."),
)
"""These read their arguments as numbers or text, and return no tensor."""
_ALWAYS_NEW = ("uuid.", "time.time", "time.monotonic", "time.perf_counter", "datetime.datetime.now")
_SHORT_RANGE = 2

_Handler = Callable[[Run, str, Arguments], "Value | None"]


def call(run: Run, dotted: str, arguments: Arguments) -> Value:
    name, first = last_name(dotted), arguments.get(0)
    if dotted.startswith("builtins.list.") and isinstance(first, Holder):
        at = run.stack.hook.place.node if run.stack.hook else arguments.call
        return containers.call_method(
            run, first, name, Arguments(at, arguments.positional[1:], sources=arguments.sources)
        )
    if dotted.startswith(_NAMED_TUPLE):
        return record(run, arguments, dotted.removeprefix(_NAMED_TUPLE).split())
    if dotted.startswith(_GETTER) and arguments.positional[1:]:
        return records.pick(run, name, arguments)
    if dotted in _HANDLERS and (result := _HANDLERS[dotted](run, name, arguments)) is not None:
        return result
    if dotted.startswith(_KEEP_NOTHING) or name.endswith(("Error", "Exception", "Warning")):
        varies = run.stack.loops if dotted.startswith(_ALWAYS_NEW) else varying(arguments.values)
        return Plain(is_text=name == "str", varies=varies)
    if not any(map(contents, arguments.values)):
        run.escape(arguments.values)
        return run.unknown(arguments.call, origin=dotted if name[:1].isupper() and "Pool" in name else "")
    return call_unknown(run, arguments)


def record(run: Run, arguments: Arguments, names: list[str] | None = None) -> Box:
    """An object whose attributes are its constructor's arguments."""
    box = run.sequence([*arguments.positional, *arguments.keywords.values()])
    box.fields.update({**dict(zip(names or [], arguments.positional, strict=False)), **arguments.keywords}.items())
    for index, spread in enumerate(arguments.spread):
        box.is_open = True
        items.copy_items(run, box, spread, index)
    return box


def _sequence(run: Run, name: str, arguments: Arguments) -> Value:
    first = None if name.endswith("Queue") else arguments.get(0, "iterable")
    kind = name if name in ("tuple", "set") else "list"
    capacity = arguments.get(1, "maxlen") if name == "deque" else arguments.get(0, "maxsize") if first is None else None
    if first is not None and containers.is_lazy(first) and capacity is None:
        return containers.collect(run, first, arguments.call, kind)
    if (isinstance(first, Zipped) or (isinstance(first, Data) and not is_computed(first))) and name != "deque":
        return first
    if isinstance(first, Box) and first.kind != "dict" and name in ("list", "tuple"):
        return items.copy_of(run, first, kind)
    box = run.box(kind, is_open=first is not None, capacity=None if capacity is None or is_none(capacity) else capacity)
    if isinstance(first, Simple):
        box.fields[LOOSE, None] = Plain()
    elif first is not None:
        items.copy_items(run, box, first, arguments.call)
    box.count = items.length_of(first)[1] if first is not None else None
    return box


def mapping(run: Run, name: str, arguments: Arguments) -> Box:
    box, at = run.box("dict", is_counter=name == "Counter"), arguments.call
    sources = [*arguments.positional, *arguments.spread]
    if name == "defaultdict" and sources:
        box.factory = sources.pop(0)
    for position, source in enumerate(sources):
        source = containers.collect(run, source, at) if containers.is_lazy(source) else source
        is_named = isinstance(source, Data) and (source.attribute or "").startswith("named_")
        if isinstance(source, Zipped) or (isinstance(source, Box) and source.kind != "dict") or is_named:
            box.is_open = True
            for index, pair in enumerate(items.exact_elements(run, source) or [items.any_element(run, source, at)]):
                key, value = (items.read_item(run, pair, Const(half), at) for half in (0, 1))
                box.fields[slot_for(key, index)] = value
                box.keys = {slot_for(key, index): key} if isinstance(key, Data) else box.keys
        else:
            items.copy_items(run, box, source, position)
    box.fields.update({(ITEM, keyword): value for keyword, value in arguments.keywords.items()})
    box.varies = varying(arguments.values)
    return box


def _named_tuple(run: Run, name: str, arguments: Arguments) -> Value:
    given = arguments.get(1, "field_names")
    fields = items_of(given) if isinstance(given, Box) else [given]
    names = " ".join(str(item.value) for item in fields if isinstance(item, Const))
    return External(_NAMED_TUPLE + names.replace(",", " "))


def _super(run: Run, name: str, arguments: Arguments) -> Value | None:
    method, receiver, named = run.stack.frame.function, run.stack.frame.receiver, arguments.get(0)
    if isinstance(receiver, Instance) and isinstance(named, ClassRef) and named.cls in receiver.cls.lineage:
        return Super(receiver, named.cls.definition)  # `super(Base, self)` skips the base too.
    while method is not None and not (method.parent and method.parent.is_class):
        method = method.parent
    return Super(receiver, method.parent) if isinstance(receiver, Instance) and method and method.parent else None


def _field(run: Run, name: str, arguments: Arguments) -> Value | None:
    factory = arguments.keywords.get("default_factory")
    return factory and run.call(factory, Arguments(arguments.call))


def range_of(run: Run, name: str, arguments: Arguments) -> Value:
    bounds = [_number(value) for value in arguments.positional] if name != "count" else [None]
    numbers = [bound for bound in bounds if bound is not None]
    count = len(range(*numbers)) if 0 < len(numbers) == len(bounds) <= 3 and numbers[2:] != [0] else None
    is_written_out = all(isinstance(value, Const) and not value.is_setting for value in arguments.positional)
    is_over_few = len(bounds) == 1 and any(isinstance(each, Plain) and each.is_short for each in arguments.positional)
    is_short = is_over_few or (is_written_out and count is not None and count <= _SHORT_RANGE)
    sized = getattr(arguments.get(0), "key_of", None) if len(bounds) == 1 else None
    return Plain(is_range=True, count=count, is_short=is_short, key_of=sized)


def _number(value: Value) -> int | None:
    number = value.value if isinstance(value, Const) else value.count if isinstance(value, Plain) else None
    return number if isinstance(number, int) and abs(number) < 2**31 else None


def _length(run: Run, name: str, arguments: Arguments) -> Value:
    sized = arguments.get(0) or NONE
    if isinstance(sized, Box) and not sized.is_fixed and sized.kind != "tuple":
        return Plain(
            key_of=sized,
            count=sized.count,
            varies=frozenset(each.loop for each in run.stack.iterations if each not in sized.born),
        )
    count = len(items_of(sized)) if isinstance(sized, Box) and is_exact(sized) else items.length_of(sized)[1]
    is_layers = isinstance(sized, Holder) and (sized.is_module or any(data.is_module for data in contents(sized)))
    return Plain(count=count, is_short=is_layers, key_of=sized if isinstance(sized, Box) else None)


def _zip(run: Run, name: str, arguments: Arguments) -> Value | None:
    if name == "enumerate":
        return Zipped(arguments.positional[:1], name)
    if not arguments.spread:
        return Zipped(arguments.positional, "chain" if name == "chain" else "zip")
    if name == "chain":
        return Zipped(
            [*arguments.positional, *(items.any_element(run, each, arguments.call) for each in arguments.spread)], name
        )
    # `zip(*rows)` turns rows into columns.
    row = items.any_element(run, arguments.spread[0], arguments.call)
    rows = [items_of(option) for option in options_of(row) if isinstance(option, (Box, Instance)) and items_of(option)]
    if arguments.positional or len(set(map(len, rows))) != 1:
        return None
    columns = zip(*rows, strict=True)
    return run.sequence([run.box("tuple", is_open=True, fields={(LOOSE, None): run.join(each)}) for each in columns])


def _with_first(handler: Callable[[Run, str, Value, Arguments], Value | None]) -> _Handler:
    return lambda run, name, given: handler(run, name, given.positional[0], given) if given.positional else None


def _reduce(run: Run, name: str, first: Value, arguments: Arguments) -> Value:
    at = arguments.call
    if name == "abs" or (name != "sum" and len(arguments.positional) > 1):
        operands = arguments.positional
    else:
        # A running sum keeps every term's graph, as a list of them would.
        terms = containers.collect(run, first, at) if isinstance(first, Generator) and name == "sum" else first
        operands = [items.any_element(run, terms, at), *arguments.positional[1:]]
    if name in ("max", "min"):
        return run.join([Plain(varies=value.varies) if isinstance(value, Const) else value for value in operands])
    lists = [option for value in operands for option in options_of(value) if isinstance(option, Box)]
    return Zipped(list(lists), "chain") if lists else tensors.arithmetic(run, "Add", operands, at)


def _fold(run: Run, name: str, first: Value, arguments: Arguments) -> Value | None:
    if (iterable := arguments.get(1)) is None:
        return None
    call = arguments.call if isinstance(arguments.call, ir.Expr) else None
    so_far = Holder(time=run.heap.tick(), born=run.stack.iterations)

    def take_in(element: Value) -> bool:
        earlier = so_far.fields.get("result") or arguments.get(2) or element
        slots.write_slot(
            run, so_far, "result", run.call(first, Arguments(arguments.call, [earlier, element])), call, None
        )
        return True

    run.iterate(iterable, arguments.call, take_in)
    return so_far.fields.get("result")


def _operator(run: Run, name: str, first: Value, arguments: Arguments) -> Value:
    operator = {"add": "Add", "iadd": "Add", "sub": "Subtract", "mul": "Multiply"}.get(name, "Power")
    return tensors.arithmetic(run, operator, arguments.positional, arguments.call)


def _next(run: Run, name: str, first: Value, arguments: Arguments) -> Value:
    element = items.any_element(run, first, arguments.call)
    for data in contents(element) if isinstance(first, Zipped) else [element]:
        if isinstance(data, Data) and data.forward is None:
            data.varies |= run.stack.loops
    return element


def _iterator(run: Run, name: str, first: Value, arguments: Arguments) -> Value:
    """`iter(function, last)` calls the function again and again."""
    return Generator(lambda at, loop: run.call(first, Arguments(at))) if arguments.get(1) else first


def _push(run: Run, name: str, first: Value, arguments: Arguments) -> Value | None:
    item = arguments.get(1)
    if not isinstance(first, Holder) or item is None:
        return None
    containers.append(run, first, item, arguments.call, arguments.source_of(first), arguments.source_of(item))
    return _pop(run, name, first, arguments) if name in ("heappushpop", "heapreplace") else NONE


def _pop(run: Run, name: str, first: Value, arguments: Arguments) -> Value | None:
    return containers.call_method(run, first, "pop", Arguments(arguments.call)) if isinstance(first, Holder) else None


def _map(run: Run, name: str, first: Value, arguments: Arguments) -> Value | None:
    iterables = arguments.positional[1:]
    if not iterables:
        return None
    lazy = threads.mapped(run, first, iterables, is_starred=name == "starmap")
    known = items.exact_elements(run, iterables[0]) if len(iterables) == 1 and name == "map" else None
    return run.sequence([run.call(first, Arguments(arguments.call, [each])) for each in known]) if known else lazy


def _copy(run: Run, name: str, first: Value, arguments: Arguments) -> Value:
    place = run.place(arguments.call)
    if isinstance(first, Holder) and first.is_module:
        return run.data(place, is_module=True, frozen=first.frozen, origin="copy.deepcopy")
    if isinstance(first, Data) and first.role is Role.WEIGHTS:
        return run.data(place, role=Role.WEIGHTS, origin="copy.deepcopy")
    if isinstance(first, Box):
        return items.copy_of(run, first)
    run.escape([first])
    return first if isinstance(first, Simple) else run.unknown(arguments.call, varies=first.varies)


def _partial(run: Run, name: str, first: Value, arguments: Arguments) -> Value:
    return Partial(first, arguments.positional[1:], arguments.keywords, is_method=name == "partialmethod")


def _thread(run: Run, name: str, arguments: Arguments) -> Value | None:
    """It is taken to start at once."""
    if (target := arguments.keywords.get("target")) is None:
        return None
    given = threads.spread(arguments.call, arguments.keywords.get("args"), arguments.keywords.get("kwargs"))
    threads.in_thread(run, target, given)
    for shared in (*given.values, *(target.captured() if isinstance(target, Func) else ())):
        if isinstance(shared, Box) and (shared.releases or shared.escaped):
            shared.is_foreign = True  # The thread goes on taking from it.
    return Plain()


def _gather(run: Run, name: str, arguments: Arguments) -> Value:
    return record(run, Arguments(arguments.call, arguments.positional, spread=arguments.spread))


def _is_instance(run: Run, name: str, first: Value, arguments: Arguments) -> Value:
    return kinds.instance_test(first, kinds.type_names(arguments.get(1) or NONE))


def _table(*rows: tuple[str, _Handler]) -> dict[str, _Handler]:
    return {name if "." in name else f"builtins.{name}": handler for names, handler in rows for name in names.split()}


_HANDLERS = _table(
    ("list tuple set frozenset sorted collections.deque queue.Queue queue.SimpleQueue asyncio.Queue", _sequence),
    ("dict collections.OrderedDict collections.defaultdict collections.Counter", mapping),
    (
        "types.SimpleNamespace argparse.Namespace",
        lambda run, name, given: record(run, given) if given.keywords else None,
    ),
    ("collections.namedtuple", _named_tuple),
    ("super", _super),
    ("iter", _with_first(_iterator)),
    ("importlib.import_module", _with_first(reflection.import_module)),
    ("locals", reflection.local_variables),
    ("dataclasses.field", _field),
    ("range itertools.count", range_of),
    ("len", _length),
    ("zip enumerate itertools.chain itertools.zip_longest itertools.product", _zip),
    (
        "itertools.chain.from_iterable",
        lambda run, name, given: _zip(run, "chain", Arguments(given.call, spread=given.positional)),
    ),
    ("sum max min abs", _with_first(_reduce)),
    ("functools.reduce", _with_first(_fold)),
    ("pow operator.add operator.iadd operator.sub operator.mul", _with_first(_operator)),
    ("next anext random.choice", _with_first(_next)),
    ("heapq.heappush heapq.heappushpop heapq.heapreplace bisect.insort", _with_first(_push)),
    ("heapq.heappop", _with_first(_pop)),
    ("map itertools.starmap", _with_first(_map)),
    ("copy.copy copy.deepcopy", _with_first(_copy)),
    ("getattr", _with_first(reflection.get_attribute)),
    ("setattr", _with_first(reflection.set_attribute)),
    ("isinstance", _with_first(_is_instance)),
    ("functools.partial functools.partialmethod types.MethodType", _with_first(_partial)),
    (
        "operator.itemgetter operator.attrgetter",
        lambda run, name, given: Partial(External(_GETTER + name), given.positional, {}),
    ),
    (
        "vars",
        _with_first(lambda run, name, first, given: records.as_dict(run, first) if isinstance(first, Box) else None),
    ),
    ("dataclasses.fields", _with_first(lambda run, name, first, given: records.fields_of(run, first))),
    (
        "dataclasses.replace",
        _with_first(lambda run, name, first, given: records.call_method(run, first, "_replace", given)),
    ),
    ("contextvars.ContextVar", lambda run, name, given: run.unknown(given.call, origin="contextvars.ContextVar")),
    ("type", _with_first(reflection.type_of)),
    (
        "staticmethod aiter reversed itertools.islice itertools.cycle random.sample random.choices "
        "functools.update_wrapper asyncio.run asyncio.create_task asyncio.ensure_future asyncio.wait_for "
        "concurrent.futures.as_completed",
        lambda run, name, given: given.get(0),
    ),
    (
        "filter typing.cast heapq.nsmallest heapq.nlargest itertools.takewhile itertools.dropwhile",
        lambda run, name, given: given.get(1),
    ),
    ("itertools.repeat", _with_first(lambda run, name, first, given: run.box("list", fields={(LOOSE, None): first}))),
    ("threading.Thread", _thread),
    (
        "asyncio.to_thread",
        _with_first(lambda run, name, first, given: threads.in_thread(run, first, given.without_first())),
    ),
    ("asyncio.gather", _gather),
    ("pickle.load json.load json.loads", lambda run, name, given: run.unknown(given.call)),
)
