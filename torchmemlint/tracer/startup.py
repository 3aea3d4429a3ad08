"""Arms a new Python process. Tracing begins only when, and if, the program imports torch."""

from __future__ import annotations

import contextlib
import json
import os
import sys

from .imports import after_import
from .settings import REQUEST_FILE, Settings


def arm(folder: str) -> None:
    try:
        with open(os.path.join(folder, REQUEST_FILE), encoding="utf-8") as file:
            request = json.load(file)
    except OSError:
        return  # A process that has outlived the trace.

    settings = Settings(**request["settings"])

    def leave_word(name: str, text: str) -> None:
        with contextlib.suppress(OSError), open(os.path.join(folder, name), "w", encoding="utf-8") as file:
            file.write(text)

    def begin(torch: object) -> None:
        try:
            from .process import TracedProcess

            TracedProcess(folder, settings, request["launcher"]).start()
        except Exception as error:
            leave_word("failed", f"{error}; this is torch {getattr(torch, '__version__', '?')}")

    if settings.protects:
        from .redirect import protect_files

        protect_files(folder)
    if request["overlay"]:
        from .overlay import lay_over

        lay_over(request["overlay"])
    # Importing torch here would take from the program its chance to set torch's environment variables.
    after_import("torch", begin, lambda: leave_word("no-torch", sys.executable))
