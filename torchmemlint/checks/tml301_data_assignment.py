"""TML301: `tensor.data = ...`."""

from __future__ import annotations

import re
from collections.abc import Iterator

from torchmemlint.checks import edits
from torchmemlint.checks.candidates import Candidate, finding, is_here, quoted
from torchmemlint.flow.events import AttributeWrite
from torchmemlint.flow.run import Run
from torchmemlint.flow.values import Data, Instance, Role, options_of
from torchmemlint.model.findings import Fix
from torchmemlint.syntax import ir

_NO_VALUES = re.compile(r"empty|\(\s*(?:0|\[\s*\])?\s*[,)]")
_CONVERTS = re.compile(
    r"\.(?:to|cpu|cuda|half|float|double|bfloat16|type|type_as|contiguous|pin_memory|view|reshape|t|transpose|narrow)\(|\bcat\(|\["
)


def _is_tensor(write: AttributeWrite) -> bool:
    holder = write.holder
    if not isinstance(holder, Data) or holder.is_module:
        return False
    if holder.is_tensor or holder.role is Role.PARAMETER:
        return True
    # A value computed by torch from the old `.data` shows that it was a tensor's.
    module, target = write.place.module, write.target
    reads_itself = write.source is not None and module.code_of(target) in module.code_of(write.source)
    return (
        reads_itself
        and isinstance(write.value, Data)
        and write.value.is_tensor
        and not isinstance(target.value, ir.Attribute)
    )


def _is_one_off_surgery(run: Run, write: AttributeWrite) -> bool:
    """A library's method that merges or converts a layer's weight once: a passing copy, not worth a note."""
    holder, place = write.holder, write.place
    is_fresh = (
        isinstance(write.value, Data)
        and write.value.is_tensor
        and write.value.node is None
        and write.value.shares is None
        and write.value.made.statement is place.statement
    )
    reads_itself = write.source is not None and place.module.code_of(write.target.value) in place.module.code_of(
        write.source
    )
    is_repeated = any(loop.over_data or loop.is_unwritten or loop.over_parameters for loop in place.loops)
    is_named_layer = any(found.is_module and found in run.parameters.values() for found in holder.lineage())
    return (
        run.root is not None
        and not is_named_layer
        and holder.attribute in ("weight", "bias")
        and not is_repeated
        and (reads_itself or not is_fresh)
    )


def check(run: Run) -> Iterator[Candidate]:
    for write in run.events.attribute_writes:
        place = write.place
        if write.target.name != "data" or not isinstance(place.statement, ir.Assign) or not is_here(run, place):
            continue
        values = [value for value in options_of(write.value) if isinstance(value, Data)]
        is_placeholder = bool(values) and all(value.role is Role.PLACEHOLDER for value in values)
        # A module's own one-element tensor is more likely a value than a stand-in.
        if (
            is_placeholder
            and isinstance(write.holder.owner, Instance)
            and not _NO_VALUES.search(place.module.code_of(place.statement))
        ):
            is_placeholder = False
        # A buffer that starts out as a placeholder itself is for transfers, and is not a model's weight.
        is_placeholder &= not (isinstance(write.holder, Data) and write.holder.role is Role.PLACEHOLDER)
        if not (_is_tensor(write) or (is_placeholder and isinstance(write.holder, Data) and _borrows_type(write))):
            continue
        if not is_placeholder and _is_one_off_surgery(run, write):
            continue
        tensor = quoted(place, write.target.value)
        if is_placeholder:
            found = finding(
                "TML301",
                "warning",
                place.module,
                place.statement,
                f"Assigning a placeholder to the `.data` of {tensor} frees nothing while a graph has saved that "
                "tensor.",
                "A linear layer's graph does, so the memory stays until backward has run or the graph is dropped.",
                "Have the graph save a reference instead, with `torch.autograd.graph.saved_tensors_hooks`.",
            )
        else:
            found = finding(
                "TML301",
                "note",
                place.module,
                place.statement,
                f"Assigning to the `.data` of {tensor} swaps its storage behind autograd's back.",
                "Graphs and views keep the old storage, so both can be there at once.",
                "To change only the values, use `copy_` under `torch.no_grad()`.",
                fixes=[_copy_instead(write)],
            )
        yield Candidate(write.target, found)


def _borrows_type(write: AttributeWrite) -> bool:
    code = write.place.module.code_of
    return write.source is not None and any(
        f"{code(write.target.value)}.{name}" in code(write.source) for name in ("dtype", "device", "new_")
    )


def _copy_instead(write: AttributeWrite) -> Fix | None:
    """Offered for arithmetic on the tensor's own values, which keeps its shape, type and device."""
    module, statement, source = write.place.module, write.place.statement, write.source
    name, margin = edits.no_grad_name(module), edits.indentation(module, statement)
    if (
        source is None
        or name is None
        or margin is None
        or not isinstance(statement, ir.Assign)
        or statement.targets != [write.target]
    ):
        return None
    tensor, code = module.text[write.target.value.start : write.target.value.end], module.code_of(source)
    if tensor not in code or _CONVERTS.search(code):
        return None
    opening = f"with {name}():\n{margin}{edits.indent_unit(module)}{tensor}.copy_("
    changes = (
        edits.replace(module, statement.start, source.start, opening),
        edits.replace(module, source.end, source.end, ")"),
    )
    return Fix(False, "Use `copy_` under `no_grad`", changes)
