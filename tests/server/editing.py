"""An editor's side of the protocol, on pytest-lsp's client."""

import asyncio
import io
import sys

from lsprotocol import types

COMMAND = [sys.executable, "-m", "torchmemlint", "server"]


def at(line, character=0):
    """Lines count from 1 here, as in findings."""
    return types.Position(line - 1, character)


def index(text, position):
    lines = io.StringIO(text, newline="").readlines()
    inside = "".join(lines[position.line : position.line + 1]).encode("utf-16-le")[: 2 * position.character]
    return sum(map(len, lines[: position.line])) + len(inside.decode("utf-16-le"))


def last_first(edits):
    return sorted(edits, key=lambda edit: edit.range.start)[::-1]


def edited(text, edits):
    for edit in last_first(edits):
        text = text[: index(text, edit.range.start)] + edit.new_text + text[index(text, edit.range.end) :]
    return text


class Editor:
    def __init__(self, client):
        self.client = client
        self.texts = {}
        self._version = 0

    def open(self, uri, text):
        self.client.text_document_did_open(types.DidOpenTextDocumentParams(self.item(uri, text)))
        return uri

    def item(self, uri, text, language="python"):
        self.texts[uri] = text
        return types.TextDocumentItem(uri, language, self._version, text)

    def change(self, uri, start, end, text):
        """The document with its new version, and the change."""
        self._version += 1
        where = types.Range(start, end)
        self.texts[uri] = edited(self.texts[uri], [types.TextEdit(where, text)])
        changes = [types.TextDocumentContentChangePartial(range=where, text=text)]
        return types.VersionedTextDocumentIdentifier(self._version, uri), changes

    def type(self, uri, start, text, end=None):
        change = self.change(uri, start, end or start, text)
        self.client.text_document_did_change(types.DidChangeTextDocumentParams(*change))

    def apply(self, action):
        for uri, edits in action.edit.changes.items():
            for edit in last_first(edits):
                self.type(uri, edit.range.start, edit.new_text, edit.range.end)

    def save(self, uri):
        self.client.text_document_did_save(types.DidSaveTextDocumentParams(types.TextDocumentIdentifier(uri)))

    def close(self, uri):
        del self.texts[uri]
        self.client.text_document_did_close(types.DidCloseTextDocumentParams(types.TextDocumentIdentifier(uri)))

    async def hover(self, uri, position):
        request = self.client.text_document_hover_async(types.HoverParams(types.TextDocumentIdentifier(uri), position))
        return await asyncio.wait_for(request, 120)

    async def diagnostics(self, uri):
        """The server answers a hover only once it has published what it finds in the present text."""
        await self.hover(uri, at(1))
        return list(self.client.diagnostics[uri])

    async def found(self, uri):
        return [(found.range.start.line + 1, found.code) for found in await self.diagnostics(uri)]

    async def actions(self, uri, line, only=None):
        document, where = types.TextDocumentIdentifier(uri), types.Range(at(line), at(line))
        request = types.CodeActionParams(document, where, types.CodeActionContext([], only))
        return list(await asyncio.wait_for(self.client.text_document_code_action_async(request), 120))
