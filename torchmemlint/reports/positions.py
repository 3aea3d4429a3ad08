"""Findings as GitHub sees them: by path in the repository, and by position in the file as it is stored."""

from __future__ import annotations

import os
from typing import NamedTuple

from torchmemlint.config.selection import relative_path
from torchmemlint.sources.document import Document
from torchmemlint.sources.roots import repository_root


class Span(NamedTuple):
    line: int
    column: int
    end_line: int
    end_column: int


def repository_path(path: str) -> str:
    """From the root of the repository, or else of the working directory; absolute for a file outside both."""
    real, here = os.path.realpath(path), os.path.realpath(os.getcwd())
    for root in (repository_root(here), repository_root(os.path.dirname(real)), here):
        if root is not None and real.startswith(os.path.join(root, "")):
            return relative_path(real, root)
    return real


def stored_span(document: Document | None, cell: int | None, span: Span, *, is_edit: bool = False) -> Span:
    """A span in a notebook's cell becomes one in its JSON text, or the file's start if that cell is gone."""
    if cell is None:
        return span
    notebook = document.notebook if document else None
    if notebook is None or cell not in notebook.cells:
        return Span(1, 1, 1, 2)
    start = notebook.cells[cell].offset(span.line, span.column)
    end = notebook.cells[cell].offset(span.end_line, span.end_column, as_end=not is_edit)
    return Span(*notebook.position(start), *notebook.position(max(start, end)))
