"""Work that is handed to a thread, a pool or a table. A thread runs with grad on, whatever the mode before."""

from __future__ import annotations

from torchmemlint.flow.semantics import containers, items
from torchmemlint.flow.state.places import Loop
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    ITEM,
    Arguments,
    Box,
    Data,
    Func,
    Generator,
    Holder,
    Partial,
    Plain,
    Role,
    Value,
    Zipped,
    is_exact,
    items_of,
    options_of,
)
from torchmemlint.syntax import ir

_TABLE_OPTIONS = frozenset({"axis", "batched", "batch_size", "remove_columns", "load_from_cache_file", "desc"})
"""Those that leave the function's arguments and its process as they are."""


def _can_be_run(value: Value | None) -> bool:
    options = options_of(value) if value else ()
    return any(isinstance(each, (Func, Partial)) or (isinstance(each, Holder) and each.is_module) for each in options)


def in_thread(run: Run, function: Value, arguments: Arguments) -> Value:
    outer = run.heap.grad
    run.heap.set_grad(True)
    result = run.call(function, arguments)
    run.heap.set_grad(outer)
    return result


def spread(at: ir.Node, positional: Value | None, keywords: Value | None = None) -> Arguments:
    """The arguments in `args=` and `kwargs=`."""
    arguments = Arguments(at)
    for given in filter(None, (positional, keywords)):
        if not isinstance(given, Box) or not is_exact(given):
            arguments.spread.append(given)
        elif given.kind == "dict":
            arguments.keywords |= {str(key[1]): item for key, item in given.fields.items() if isinstance(key, tuple)}
        else:
            arguments.positional += items_of(given)
    return arguments


def mapped(
    run: Run, function: Value, iterables: list[Value], is_starred: bool = False, is_threaded: bool = False
) -> Generator:
    """`map(function, *iterables)` and its relatives."""

    def produce(at: ir.Node, loop: Loop | None) -> Value:
        elements = [items.any_element(run, iterable, at, loop) for iterable in iterables]
        arguments = spread(at, elements[0]) if is_starred else Arguments(at, elements)
        return in_thread(run, function, arguments) if is_threaded else run.call(function, arguments)

    return Generator(produce, Zipped(iterables, "zip"))


def call_method(run: Run, pool: Data, name: str, arguments: Arguments) -> Value | None:
    """Of an executor, a pool, an event loop or a table; None for any other."""
    at, skipped = arguments.call, name == "run_in_executor"
    function = arguments.get(skipped)
    if (
        function is None
        or not _can_be_run(function)
        or "Process" in pool.origin
        or pool.origin == "multiprocessing.Pool"
    ):
        return None
    rest = arguments.without_first(1 + skipped)
    if name in ("submit", "apply_async"):
        result = in_thread(run, function, rest if name == "submit" else spread(at, rest.get(0, "args")))
        return run.box("future", fields={(ITEM, 0): result}, varies=result.varies)
    if name == "run_in_executor":
        return in_thread(run, function, rest)
    if name in ("map", "imap", "imap_unordered", "starmap") and rest.positional and pool.origin:
        return containers.collect(run, mapped(run, function, rest.positional, name == "starmap", True), at)
    return of_a_table(run, pool, name, arguments)


def of_a_table(run: Run, table: Value, name: str, arguments: Arguments) -> Value | None:
    """pandas keeps what `column.apply(f)` gives, and a Hugging Face data set's `map` writes each result out."""
    at, function = arguments.call, arguments.get(0)
    if function is None or len(arguments.positional) > 1 or not arguments.keywords.keys() <= _TABLE_OPTIONS:
        return None
    # Any other `apply` may be a model's.
    is_applied = name == "progress_apply" or (name == "apply" and isinstance(table, Plain))
    if not (is_applied or name == "map") or not _can_be_run(function):
        return None
    results = mapped(run, function, [run.data(run.place(at), role=Role.LOADER)])
    if name != "map" or isinstance(table, Plain):
        return containers.collect(run, results, at)
    run.iterate(results, at, lambda result: True)
    return run.unknown(at)
