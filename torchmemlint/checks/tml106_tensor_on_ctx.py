"""TML106: an autograd function keeps a tensor on `ctx` instead of with `save_for_backward`."""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.checks.candidates import (
    Candidate,
    Dismissed,
    Verdict,
    finding,
    quoted,
)
from torchmemlint.checks.wishes import wish
from torchmemlint.flow.interpreter.functions import can_parse
from torchmemlint.flow.semantics import kinds
from torchmemlint.flow.state.events import (
    AttributeWrite,
)
from torchmemlint.flow.state.graph import Link
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    Data,
    Func,
    Instance,
    Size,
    Value,
    contents,
)
from torchmemlint.index.classes import ClassInfo
from torchmemlint.model.findings import Level
from torchmemlint.syntax import ir
from torchmemlint.syntax.outline import Definition

_TEXTS: dict[str, tuple[Level, str]] = {
    "output": (
        "error",
        "The output holds its node and the node holds the output: every call leaves a cycle that is never freed.",
    ),
    "input": ("warning", "Backward does not free it, so it lives as long as anything holds the graph."),
    "tensor": ("note", "Backward does not free it, and checkpointing and offloading hooks do not see it."),
}


def check(run: Run) -> Iterator[Verdict]:
    root = run.start.root
    cls = run.index.class_of(run.start.module, root)
    if root is None or root.name not in ("forward", "setup_context") or run.start.module is not run.index.checked:
        return
    if cls is None or not kinds.is_autograd_function(cls):
        return
    given = list(run.events.parameters.values())
    context = given.pop(0) if "staticmethod" in root.decorators and given else None
    has_note = False
    for write in run.events.attribute_writes:
        is_on_context = write.place.function is root and (write.holder is context or isinstance(write.holder, Instance))
        for value in contents(write.value) if is_on_context and not isinstance(write.value, Instance) else ():
            kind = _kind(run, root, value, given)
            if kind is None:
                yield Dismissed("TML106", write.place, "nothing shows that it is a tensor of any size")
                continue
            if kind == "input" and value in given and _gets_no_gradient(cls, given.index(value)):
                yield Dismissed(
                    "TML106", write.place, "it gets no gradient, so it is indices or a mask, not activations"
                )
                continue
            if kind == "output" and _is_not_differentiable(run, value):
                kind = "tensor"  # It gets no node, so there is no cycle.
            # Where backward lets go of it, only a pass with no backward keeps it.
            level = "note" if cls.clearers(write.target.name) else _TEXTS[kind][0]
            if not (level == "note" and has_note and kind == "tensor" and write.value is not value):
                has_note |= level == "note"
                yield _report(write, kind, level, value is write.value and kind != "tensor")


def _kind(run: Run, method: Definition, value: Data, given: list[Value]) -> str | None:
    is_forward = method.name == "forward"
    outputs = contents(run.events.result) if is_forward else contents(given[-1]) if given else []
    is_input = any(value is other or (not is_forward and value.owner is other) for other in given)
    is_output = any((value.made is output.made and value.node is output.node) or value is output for output in outputs)
    if is_output and not (is_input and is_forward):
        return "output"
    is_tensor = value.is_tensor or (is_input and value is given[0] and _is_computed_with(run, value))
    return ("input" if is_input else "tensor") if is_tensor and value.size > Size.SMALL else None


def _is_not_differentiable(run: Run, value: Data) -> bool:
    marks = (call for call in run.events.outside_calls if call.name == "mark_non_differentiable")
    return value.is_integer or any(value in call.arguments.positional for call in marks)


def _gets_no_gradient(cls: ClassInfo, position: int) -> bool:
    """Every `return` of `backward` has None in that place, as in `(None, None) + gradients` too."""
    backward = cls.method("backward")
    if backward is None or not can_parse(Func(*backward)):
        return False
    body = ir.statements_in(backward.module.body(backward.definition))
    returned = (each.value for each in body if isinstance(each, ir.Return))
    results = [getattr(each.left if isinstance(each, ir.Binary) else each, "items", ()) for each in returned]
    gradients = [result[position] if position < len(result) else None for result in results]
    return bool(gradients) and all(isinstance(each, ir.Literal) and each.value is None for each in gradients)


def _is_computed_with(run: Run, value: Data) -> bool:
    """A first argument is the tensor to differentiate if the function computes with it, and does not count with it."""
    counts = any(
        call.name == "builtins.range" and value in call.arguments.positional for call in run.events.outside_calls
    )
    computed = (node for node in run.heap.nodes if node.link in (Link.SAVING, Link.SUM, Link.LIGHT))
    return not counts and any(value.node in node.parents for node in computed)


def _report(write: AttributeWrite, kind: str, level: Level, can_be_saved: bool) -> Candidate:
    place = write.place
    found = finding(
        "TML106",
        level,
        place.module,
        place.statement,
        f"{quoted(place, write.target)} keeps {'a' if kind == 'tensor' else 'an'} {kind} of the function outside "
        "autograd's care.",
        _TEXTS[kind][1],
        "Pass it to `save_for_backward`, and read it from `saved_tensors`.",
    )
    return Candidate(write.target, found, [wish("save_for_backward", place.statement) if can_be_saved else None])
