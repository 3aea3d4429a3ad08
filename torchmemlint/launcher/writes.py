"""Clears away what a protected job made, once all of its processes are dead."""

from __future__ import annotations

import contextlib
import os
import tempfile

from torchmemlint.tracer.journal import COPIED, GONE, NEW, Journal


def undo_writes(folder: str) -> list[dict[str, str]]:
    """Returns what became of each path. Only what the job was seen to make is removed."""
    journal = Journal(folder)
    journal.refresh()
    actions = {name: "protected" for name, state in journal.states.items() if state in (COPIED, GONE)}
    made = sorted((name for name, state in journal.states.items() if state == NEW), reverse=True)
    temporary = os.path.realpath(tempfile.gettempdir())
    scratch = tuple(name + os.sep for name in made if os.path.dirname(name) == temporary != os.getcwd())
    for name in filter(os.path.lexists, made):
        if os.path.realpath(os.path.dirname(name)) != os.path.dirname(name):
            continue  # Its folder has since become a link, which may lead to the user's files.
        is_folder = os.path.isdir(name) and not os.path.islink(name)
        with contextlib.suppress(OSError):
            (os.rmdir if is_folder else os.unlink)(name)
        if not (name + os.sep).startswith(scratch) and (os.path.lexists(name) or not is_folder):
            actions[name] = "left" if os.path.lexists(name) else "discarded"
    return [{"path": name, "action": action} for name, action in sorted(actions.items())]
