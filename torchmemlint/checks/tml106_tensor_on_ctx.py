"""TML106: an autograd function keeps a tensor on `ctx` instead of with `save_for_backward`."""

from __future__ import annotations

import re
from collections.abc import Iterator

from torchmemlint.checks import edits
from torchmemlint.checks.candidates import Candidate, finding, quoted
from torchmemlint.flow.events import AttributeWrite
from torchmemlint.flow.graph import Link
from torchmemlint.flow.reach import class_of
from torchmemlint.flow.run import Run
from torchmemlint.flow.values import Data, Instance, Size, Value, contents
from torchmemlint.model.findings import Fix, Level
from torchmemlint.syntax.outline import Definition

_TEXTS: dict[str, tuple[Level, str]] = {
    "output": (
        "error",
        "The output holds its node and the node holds the output: every call leaves a cycle that is never freed.",
    ),
    "input": ("warning", "Backward does not free it, so it lives as long as anything holds the graph."),
    "tensor": ("note", "Backward does not free it, and checkpointing and offloading hooks do not see it."),
}


def _origin(value: Value) -> object:
    return value.made if isinstance(value, Data) else value


def check(run: Run) -> Iterator[Candidate]:
    root = run.root
    if root is None or root.name not in ("forward", "setup_context") or run.root_module is not run.project.checked:
        return
    cls = class_of(run.project, run.root_module, root)
    if cls is None or not cls.is_autograd_function:
        return
    given = list(run.parameters.values())
    context = given.pop(0) if "staticmethod" in root.decorators and given else None
    outputs = contents(run.result) if root.name == "forward" else contents(given[-1]) if given else []
    writes = [
        write
        for write in run.events.attribute_writes
        if write.place.function is root and (write.holder is context or isinstance(write.holder, Instance))
    ]
    has_note = False
    for write in writes:
        for value in contents(write.value) if not isinstance(write.value, Instance) else ():
            is_input = any(value is other or (root.name != "forward" and value.owner is other) for other in given)
            is_output = any(
                (_origin(value) is _origin(output) and value.node is output.node) or value is output
                for output in outputs
            )
            kind = (
                "output"
                if is_output and not (is_input and root.name == "forward")
                else "input"
                if is_input
                else "tensor"
            )
            is_tensor = value.is_tensor or (is_input and value is given[0] and _is_computed_with(run, value))
            if kind == "output" or (is_tensor and value.size > Size.SMALL):
                level, cost = _TEXTS[kind]
                attribute = write.target.name
                if cls.mentions(rf"del\s+\w+\.{attribute}\b|\.{attribute}(?:\.pop\(|\s*=\s*None)"):
                    level = "note"  # Backward lets go of it, so only a pass with no backward keeps it.
                if level == "note" and has_note and kind == "tensor" and write.value is not value:
                    continue
                has_note |= level == "note"
                name = quoted(write.place, write.target)
                yield Candidate(
                    write.target,
                    finding(
                        "TML106",
                        level,
                        write.place.module,
                        write.place.statement,
                        f"{name} keeps {'a' if kind == 'tensor' else 'an'} {kind} of the function outside "
                        "autograd's care.",
                        cost,
                        "Pass it to `save_for_backward`, and read it from `saved_tensors`.",
                        fixes=[_save_for_backward(write, root) if value is write.value and kind != "tensor" else None],
                    ),
                )


def _is_computed_with(run: Run, value: Data) -> bool:
    """A first argument is the tensor to differentiate if the function computes with it."""
    return any(value.node in node.parents for node in run.nodes if node.link in (Link.SAVING, Link.SUM, Link.LIGHT))


def _save_for_backward(write: AttributeWrite, forward: Definition) -> Fix | None:
    module, cls = write.place.module, forward.parent
    if (
        cls is None
        or write.source is None
        or "save_for_backward" in module.code_of(cls)
        or "backward" not in cls.members
    ):
        return None
    backward, statement = cls.members["backward"], write.place.statement
    uses = list(re.compile(rf"\.{write.target.name}\b").finditer(module.masked, backward.body, backward.end))
    context, value = module.code_of(write.target.value), module.text[write.source.start : write.source.end]
    changes = [edits.replace(module, statement.start, statement.end, f"{context}.save_for_backward({value})")]
    changes += [edits.replace(module, use.start(), use.end(), ".saved_tensors[0]") for use in uses]
    return Fix(False, "Use `save_for_backward`", tuple(changes))
