"""A copy of what the editor has open, and the way between its positions and ours."""

from __future__ import annotations

import contextlib
import io
import json
import os
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import quote

from lsprotocol import types
from pygls.uris import to_fs_path
from pygls.workspace import PositionCodec, TextDocument, Workspace

from torchmemlint.model.errors import UnreadableSource
from torchmemlint.model.findings import Edit, Finding
from torchmemlint.sources.reading import declared_encoding, is_notebook


def split_lines(text: str) -> list[str]:
    """With their ends. Unlike `str.splitlines`, editors and Python do not end a line at a form feed or U+2028."""
    return io.StringIO(text, newline="").readlines()


class Part(NamedTuple):
    """A module's text or one cell's: a document of its own to the editor."""

    uri: str
    version: int | None
    lines: list[str]
    codec: PositionCodec

    def text_of(self, line: int) -> str:
        return "".join(self.lines[line - 1 : line]).rstrip("\r\n")

    def range_of(self, place: Finding | Edit) -> types.Range:
        return types.Range(self.position(place.line, place.column), self.position(place.end_line, place.end_column))

    def range_of_code(self, line: int) -> types.Range:
        text = self.text_of(line)
        return types.Range(self.position(line, len(text) - len(text.lstrip()) + 1), self.position(line, len(text) + 1))

    def position(self, line: int, column: int) -> types.Position:
        text = self.text_of(line)
        has_bom = line == 1 and text.startswith("\ufeff")
        return types.Position(line - 1, self.codec.client_num_units(text[: column - 1 + has_bom]))

    def text_edit(self, edit: Edit) -> types.TextEdit:
        line_end = "\r\n" if self.lines and self.lines[0].endswith("\r\n") else "\n"
        return types.TextEdit(self.range_of(edit), edit.text.replace("\n", line_end))


class Buffer(NamedTuple):
    """A module or a notebook as `check` would find it on disk if it were saved now."""

    path: str
    data: bytes
    parts: dict[int | None, Part]
    """By cell, or under None for a module."""

    def workspace_edit(self, edits: Iterable[Edit]) -> types.WorkspaceEdit:
        changes: dict[str, list[types.TextEdit]] = {}
        for edit in edits:
            part = self.parts[edit.cell]
            changes.setdefault(part.uri, []).append(part.text_edit(edit))
        return types.WorkspaceEdit(changes=dict(changes))


def open_buffers(workspace: Workspace) -> dict[str, Buffer]:
    """By the URI of the module or the notebook."""
    buffers = {notebook.uri: _notebook(workspace, notebook) for notebook in workspace.notebook_documents.values()}
    for document in workspace.text_documents.values():
        if workspace.get_notebook_document(cell_uri=document.uri) is None and _is_python(document):
            buffers[document.uri] = _module(document)
    return buffers


def _module(document: TextDocument) -> Buffer:
    path, text = path_of(document.uri), document.source
    data = text.encode(errors="replace")
    with contextlib.suppress(UnreadableSource, LookupError):  # The check will report a wrong `# coding:` line.
        data = text.encode(declared_encoding(data), "replace")
    # Jupytext shows a notebook as a script, under the notebook's name.
    return Buffer(path + ".py" if is_notebook(path) else path, data, {None: _part(document)})


def _notebook(workspace: Workspace, notebook: types.NotebookDocument) -> Buffer:
    parts: dict[int | None, Part] = {}
    cells = []
    for number, cell in enumerate(notebook.cells, 1):
        document = workspace.get_text_document(cell.document)
        if cell.kind == types.NotebookCellKind.Code and document.version is not None and _is_python(document):
            parts[number] = _part(document)
            cells.append({"cell_type": "code", "source": document.source})
        else:
            cells.append({"cell_type": "raw"})
    path = path_of(notebook.uri)
    return Buffer(path if is_notebook(path) else path + ".ipynb", json.dumps({"cells": cells}).encode(), parts)


def _part(document: TextDocument) -> Part:
    return Part(document.uri, document.version, split_lines(document.source), document.position_codec)


def _is_python(document: TextDocument) -> bool:
    return "python" in (document.language_id or "python").lower()


def path_of(uri: str) -> str:
    """A buffer that was never saved counts as a file at the top of the project, with a name that none there has."""
    return os.path.abspath(to_fs_path(uri) or quote(uri, safe="")[-200:])
