"""The messages of the Language Server Protocol that the server answers."""

from __future__ import annotations

import os
import sys
import threading
from typing import Any, NoReturn

from lsprotocol import types
from pygls.lsp.server import LanguageServer
from pygls.uris import to_fs_path
from pygls.workspace import TextDocument

from torchmemlint.config.settings import Overrides
from torchmemlint.server.actions import FIX_ALL, QUICK_FIX, code_actions, has_actions
from torchmemlint.server.buffers import split_lines
from torchmemlint.server.diagnostics import SOURCE, findings_at, rule_pages
from torchmemlint.server.linter import Effort
from torchmemlint.server.session import Session
from torchmemlint.version import __version__

_WATCHED = ("*.py", "*.toml", "setup.cfg", "*requirements*", "*constraints*", "environment.y*ml", "*baseline*")
"""Modules, and where settings, requirements and baselines are kept."""
_STACK_BYTES = 128 * 1024 * 1024
"""The parser and the analysis recurse, and a thread's stack is smaller than the main one's on some systems."""


class Server(LanguageServer):
    session: Session
    overrides = Overrides()
    was_shut_down = False


server = Server(
    SOURCE,
    __version__,
    notebook_document_sync=types.NotebookDocumentSyncOptions(
        [types.NotebookDocumentFilterWithCells([types.NotebookCellLanguage("python")])], save=True
    ),
)


def serve(overrides: Overrides) -> NoReturn:
    """On standard input and output, until the editor says to exit or is gone."""
    # pygls counts a form feed as a line's end, and would apply the editor's changes to the wrong lines.
    TextDocument.lines = property(lambda document: split_lines(document.source))  # type: ignore[assignment, method-assign]
    threading.stack_size(_STACK_BYTES)
    replies, sys.stdout = sys.stdout.buffer, sys.stderr
    server.overrides = overrides
    server.start_io(stdout=replies)
    os._exit(0 if server.was_shut_down else 1)  # Without waiting for an analysis that nobody wants any more.


@server.feature(types.INITIALIZE)
def initialize(params: types.InitializeParams) -> None:
    folders = [to_fs_path(folder.uri) for folder in params.workspace_folders or ()]
    root = next((folder for folder in [server.workspace.root_path, *folders] if folder and os.path.isdir(folder)), None)
    if root is not None:
        os.chdir(root)
    # With no folder open there is no project to keep the cache in.
    server.session = Session(server, server.overrides if root else server.overrides._replace(no_cache=True))


@server.feature(types.INITIALIZED)
def watch_files(_: types.InitializedParams) -> None:
    workspace = server.client_capabilities.workspace
    if workspace and workspace.did_change_watched_files and workspace.did_change_watched_files.dynamic_registration:
        watchers = [types.FileSystemWatcher(f"**/{name}") for name in _WATCHED]
        options = types.DidChangeWatchedFilesRegistrationOptions(watchers)
        watching = types.Registration("files", types.WORKSPACE_DID_CHANGE_WATCHED_FILES, options)
        server.client_register_capability(types.RegistrationParams([watching]))


@server.feature(types.SHUTDOWN)
def shut_down(_: None) -> None:
    server.was_shut_down = True


@server.feature(types.TEXT_DOCUMENT_DID_OPEN)
def module_opened(params: types.DidOpenTextDocumentParams) -> None:
    server.session.edited(params.text_document.uri, Effort.WHOLE_FROM_DISK)


@server.feature(types.TEXT_DOCUMENT_DID_CHANGE)
def module_edited(params: types.DidChangeTextDocumentParams) -> None:
    server.session.edited(params.text_document.uri)


@server.feature(types.TEXT_DOCUMENT_DID_CLOSE)
def module_closed(params: types.DidCloseTextDocumentParams) -> None:
    server.session.closed(params.text_document.uri)


@server.feature(types.NOTEBOOK_DOCUMENT_DID_OPEN)
def notebook_opened(params: types.DidOpenNotebookDocumentParams) -> None:
    server.session.edited(params.notebook_document.uri, Effort.WHOLE_FROM_DISK)


@server.feature(types.NOTEBOOK_DOCUMENT_DID_CHANGE)
def notebook_edited(params: types.DidChangeNotebookDocumentParams) -> None:
    server.session.edited(params.notebook_document.uri)


@server.feature(types.NOTEBOOK_DOCUMENT_DID_CLOSE)
def notebook_closed(params: types.DidCloseNotebookDocumentParams) -> None:
    server.session.closed(params.notebook_document.uri)


@server.feature(types.TEXT_DOCUMENT_DID_SAVE)
@server.feature(types.NOTEBOOK_DOCUMENT_DID_SAVE)
@server.feature(types.WORKSPACE_DID_CHANGE_WATCHED_FILES)
@server.feature(types.WORKSPACE_DID_CHANGE_CONFIGURATION)
def disk_changed(_: Any) -> None:
    server.session.disk_changed()


@server.feature(types.TEXT_DOCUMENT_CODE_ACTION, types.CodeActionOptions([QUICK_FIX, FIX_ALL]))
async def offer_actions(params: types.CodeActionParams) -> list[types.CodeAction]:
    checked = await server.session.current(params.text_document.uri)
    if checked is None or not has_actions(checked, params):
        return []
    checked = await server.session.current(params.text_document.uri, with_fixes=True)
    return await server.session.in_background(lambda: code_actions(checked, params)) if checked else []


@server.feature(types.TEXT_DOCUMENT_HOVER)
async def hover(params: types.HoverParams) -> types.Hover | None:
    uri, at = params.text_document.uri, params.position
    checked = await server.session.current(uri)
    if checked is None:
        return None
    word = server.workspace.get_text_document(uri).word_at_position(at)
    pages = rule_pages(findings_at(checked, uri, types.Range(at, at)), word)
    return types.Hover(types.MarkupContent(types.MarkupKind.Markdown, pages)) if pages else None
