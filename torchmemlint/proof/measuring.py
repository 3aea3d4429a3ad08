"""Which lines print a clock or a memory figure. An edit may change what these print, and is meant to."""

from __future__ import annotations

import ast

from torchmemlint.edits.file import File, called_name, changed_by, last_name, own_nodes
from torchmemlint.edits.program import Program

_GAUGES = {
    *("time", "time_ns", "perf_counter", "perf_counter_ns", "monotonic", "process_time", "default_timer"),
    *("now", "utcnow", "strftime", "ctime", "elapsed_time", "getpid", "mkdtemp"),
    *("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved", "memory_cached"),
    *("memory_stats", "memory_summary", "mem_get_info", "memory_info", "memory_full_info", "virtual_memory"),
    *("getrusage", "get_traced_memory", "get_objects", "collect", "key_averages", "nvmlDeviceGetMemoryInfo"),
}


def measuring_lines(program: Program) -> set[tuple[str, int]]:
    """Follows the figures by name alone, through assignments, arguments and results."""
    figures: set[str | None] = set()
    waiting = [(file, statement) for file in program.files.values() for statement in file.statements]
    lines: set[tuple[str, int]] = set()
    while reached := [place for place in waiting if _uses_a_figure(place[1], figures)]:
        for file, statement in reached:
            waiting.remove((file, statement))
            figures |= _passed_on(program, file, statement)
            last = max(getattr(node, "end_lineno", 0) for node in own_nodes(statement))
            lines.update((file.name, line) for line in range(statement.lineno, last + 1))
    return lines


def _uses_a_figure(statement: ast.stmt, figures: set[str | None]) -> bool:
    return any(
        called_name(node) in _GAUGES or (isinstance(node, ast.Name | ast.Attribute) and last_name(node) in figures)
        for node in own_nodes(statement)
    )


def _passed_on(program: Program, file: File, statement: ast.stmt) -> set[str | None]:
    names = {last_name(changed) for changed in changed_by(statement)} - {"print", "torch", "self"}
    function = file.function_around(statement)
    if function is not None and isinstance(statement, ast.Return):
        names.add(function.name)
    for node in own_nodes(statement):
        for _, callee in program.functions_named(called_name(node)):
            names.update(parameter.arg for parameter in callee.args.args if parameter.arg != "self")
    return names
