"""TML404: `del x` while an alias or a container still holds the tensor."""

from __future__ import annotations

import re
from collections.abc import Iterator

from torchmemlint.checks import edits
from torchmemlint.checks.candidates import Candidate, finding, is_here, quoted
from torchmemlint.flow.events import Deletion
from torchmemlint.flow.graph import Link
from torchmemlint.flow.run import Run
from torchmemlint.flow.values import Data, Size
from torchmemlint.model.findings import Fix


def _is_read_later(deletion: Deletion) -> bool:
    place = deletion.place
    module, scope = place.module, place.function
    loop = next((loop.start for loop in place.loops if loop.start and loop.start.function is scope), None)
    mention = re.compile(rf"(?<![\w.]){deletion.holder}\b")
    later = mention.search(module.code, place.statement.end, scope.end if scope else len(module.code))
    first = (
        mention.search(module.code, max(loop.node.end, module.logical_line(loop.node.start)[1]), place.statement.start)
        if loop
        else None
    )
    is_carried = first is not None and not re.match(r"[\w, ]*=(?!=)", module.code[first.end() : first.end() + 80])
    return later is not None or is_carried


def _is_known_well(deletion: Deletion) -> bool:
    """Whether the run saw the memory being made. What came from outside has other holders anyway."""
    value = deletion.value
    if not isinstance(value, Data) or value.is_module:
        return not value.is_foreign
    storage = value.shares or value
    is_derived = storage.node is not None and storage.node.link in (Link.SOURCE, Link.PART, Link.UNKNOWN, Link.SAME)
    return storage.forward is not None or (storage.is_tensor and not is_derived and storage.owner is None)


def _is_held_by_caller(deletion: Deletion) -> bool:
    """The holder is a parameter, so dropping it too may free nothing."""
    module, function = deletion.place.module, deletion.place.function
    return function is not None and any(
        parameter.name == deletion.holder for parameter in module.function(function).parameters
    )


def check(run: Run) -> Iterator[Candidate]:
    for deletion in run.events.deletions:
        place, value = deletion.place, deletion.value
        if not is_here(run, place) or (isinstance(value, Data) and not value.is_module and value.size <= Size.SMALL):
            continue
        is_wanted = _is_read_later(deletion) or not _is_known_well(deletion) or _is_held_by_caller(deletion)
        hopes_for_memory = any(0 < released.time - place.time < 40 for released, _ in run.events.cache_releases)
        is_loop_variable = any(
            loop.start and place.module.code_of(loop.start.node) == place.module.code_of(deletion.target)
            for loop in place.loops
        )
        if is_wanted and not hopes_for_memory and not is_loop_variable:
            continue
        end = place.statement.end
        fix = Fix(
            False, f"Delete `{deletion.holder}` too", (edits.replace(place.module, end, end, f", {deletion.holder}"),)
        )
        yield Candidate(
            deletion.target,
            finding(
                "TML404",
                "note" if is_wanted else "warning",
                place.module,
                place.statement,
                f"Deleting {quoted(place, deletion.target)} frees nothing, because `{deletion.holder}` still "
                "holds its memory.",
                "`del` removes one name; the memory goes only with the last reference to it.",
                f"Drop `{deletion.holder}` as well, or let it hold a copy of just the part that is needed.",
                fixes=[None if is_wanted else fix],
            ),
        )
