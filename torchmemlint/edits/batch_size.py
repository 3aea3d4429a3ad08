"""Where a program's batch size is written, so that a trial can run another. These edits are never kept."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from torchmemlint.edits.file import FUNCTIONS, File, called_name, last_name, targets_of

_SHORT_NAMES = ("b", "bs", "bsz")
_NOT_THE_SIZE = ("batches", "eval", "val", "test", "norm")


def names_a_batch_size(name: str) -> bool:
    name = name.lower().lstrip("-")
    return (name in _SHORT_NAMES or "batch" in name) and not any(word in name for word in _NOT_THE_SIZE)


def in_command(command: Sequence[str], size: int) -> dict[int, str]:
    """The words that give this size, by position, each with what comes before the number."""
    found = {}
    for index, word in enumerate(command):
        name, equals, value = word.rpartition("=")
        option = name if equals else command[index - 1] if index else ""
        if value == str(size) and names_a_batch_size(option):
            found[index] = name + equals
    return found


def in_source(file: File, size: int) -> list[ast.Constant]:
    values = (value for node in file.nodes for name, value in _named_values(node) if names_a_batch_size(name))
    numbers = (node for value in values for node in _alternatives(value) if isinstance(node, ast.Constant))
    return list(dict.fromkeys(node for node in numbers if type(node.value) is int and node.value == size))


def _named_values(node: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
        targets = targets_of(node)
        values = node.value.elts if isinstance(node.value, ast.Tuple) else [node.value] * len(targets)
        yield from ((last_name(target) or "", value) for target, value in zip(targets, values, strict=False))
    elif isinstance(node, ast.Dict):
        yield from (
            (str(k.value), v) for k, v in zip(node.keys, node.values, strict=True) if isinstance(k, ast.Constant)
        )
    elif isinstance(node, FUNCTIONS):
        pairs = [*zip(node.args.args[::-1], node.args.defaults[::-1], strict=False)]
        pairs += [
            (name, value) for name, value in zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True) if value
        ]
        yield from ((parameter.arg, value) for parameter, value in pairs)
    elif isinstance(node, ast.Call):
        # As in `add_argument("--batch-size", default=64)` or `config.get("batch_size", 64)`.
        labels = [str(argument.value) for argument in node.args if isinstance(argument, ast.Constant)]
        defaults = [*node.args[1:], *(keyword.value for keyword in node.keywords if keyword.arg == "default")]
        yield from ((label, value) for label in labels for value in defaults)
        yield from ((keyword.arg or "", keyword.value) for keyword in node.keywords)
        yield from (("batch_size", value) for value in node.args[1:2] if called_name(node) == "DataLoader")


def _alternatives(value: ast.expr) -> list[ast.expr]:
    if isinstance(value, ast.IfExp):
        return [*_alternatives(value.body), *_alternatives(value.orelse)]
    return list(value.values) if isinstance(value, ast.BoolOp) else [value]
