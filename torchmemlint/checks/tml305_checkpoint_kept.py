"""TML305: a loaded checkpoint lands on the device, or stays bound through training."""

from __future__ import annotations

import re
from collections.abc import Iterator

from torchmemlint.checks import edits
from torchmemlint.checks.candidates import Candidate, finding, is_here, step
from torchmemlint.flow.events import Load
from torchmemlint.flow.run import Run
from torchmemlint.flow.values import Device, Instance
from torchmemlint.model.findings import Fix
from torchmemlint.syntax import ir


def check(run: Run) -> Iterator[Candidate]:
    for load in run.events.loads:
        place = load.place
        if not load.restored or not is_here(run, place) or not isinstance(place.node, ir.Call):
            continue
        if _is_loaded_again(load):
            continue
        on_host = load.checkpoint.device is Device.HOST
        if load.training is None:
            _note_attribute(run, load)
        if load.training is not None:
            found = finding(
                "TML305",
                "note" if on_host else "warning",
                place.module,
                place.node,
                f"`{load.bound_as}` still holds the loaded checkpoint after the model is restored from it.",
                "A second copy of the weights stays in "
                f"{'host memory' if on_host else 'memory, on the device if it is loaded there,'} for the whole run.",
                f'Load it with `map_location="cpu"`, and `del {load.bound_as}` once it is restored.',
                [step(place, "the checkpoint is loaded here"), step(load.training, "it is still held here")],
                [_delete(run, load), None if on_host else _to_host(load, place.node)],
            )
            yield Candidate(place.node, found)
        elif load.explicit_device:
            found = finding(
                "TML305",
                "note",
                place.module,
                place.node,
                "The checkpoint is loaded onto the device, next to the model that it restores.",
                "Until it is dropped, the device holds the weights twice.",
                'Load it with `map_location="cpu"`; `load_state_dict` copies to the device itself.',
                fixes=[_to_host(load, place.node)],
            )
            yield Candidate(place.node, found)


def _is_loaded_again(load: Load) -> bool:
    """The same statement, repeated further down, takes over its name; that one is reported instead."""
    code_of, first = load.place.module.code_of, load.place.statement
    return any(
        found.module is load.place.module
        and found.statement is not first
        and code_of(found.statement) == code_of(first)
        for found in load.checkpoint.releases
    )


def _note_attribute(run: Run, load: Load) -> None:
    """An attribute that nothing assigns again or deletes holds it for as long as its object lives."""
    for write in run.events.attribute_writes:
        owner, name = write.holder, write.target.name
        if write.value is load.checkpoint and isinstance(owner, Instance) and owner.is_foreign:
            writers = [*owner.cls.assignments(name, in_setup=True), *owner.cls.assignments(name, in_setup=False)]
            if len(writers) == 1 and not owner.cls.mentions(rf"del\s+self\.{name}\b"):
                load.bound_as, load.training = write.place.module.source_of(write.target), write.place


def _to_host(load: Load, call: ir.Call) -> Fix:
    module = load.place.module
    given = [
        argument
        for index, argument in enumerate(call.arguments)
        if argument.keyword in ("map_location", "device") or (index == 1 and not argument.keyword)
    ]
    edit = (
        edits.replace(module, given[0].value.start, given[0].end, '"cpu"')
        if given
        else edits.add_argument(module, call, 'map_location="cpu"')
    )
    return Fix(False, "Load it into host memory", (edit,))


def _delete(run: Run, load: Load) -> Fix | None:
    """After the last statement that mentions it, if that is in the same block as the load."""
    module, statement, name = load.place.module, load.place.statement, load.bound_as
    if (
        not isinstance(statement, ir.Assign)
        or ir.dotted(statement.targets[0]) != name
        or "." in (name or "")
        or load.training is None
    ):
        return None
    scope = load.place.function
    mentions = list(
        re.compile(rf"(?<![\w.]){name}\b").finditer(
            module.code, statement.start, scope.end if scope else len(module.code)
        )
    )
    start, end = module.logical_line(mentions[-1].start())
    margin = edits.indentation(module, statement)
    line = module.code[start:end]
    if margin is None or line[: len(line) - len(line.lstrip())] != margin or line.rstrip().endswith(":"):
        return None
    return Fix(
        False, f"Add `del {name}` after its last use", (edits.replace(module, end, end, f"\n{margin}del {name}"),)
    )
