"""Keeping the editor's diagnostics up to date, with the analysis on a thread of its own."""

from __future__ import annotations

import asyncio
import time
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from lsprotocol import types
from pygls.lsp.server import LanguageServer

from torchmemlint.config.settings import Overrides
from torchmemlint.server.buffers import open_buffers, path_of
from torchmemlint.server.diagnostics import diagnostics
from torchmemlint.server.linter import Checked, Effort, Linter

_Result = TypeVar("_Result")

_PAUSE_SECONDS = 0.05
"""Keys that are pressed within this time of each other cost one analysis."""
_TYPING_SECONDS = 1.0


class Session:
    """Buffers go by the URI of their module or notebook. Only `in_background` leaves the event loop's thread."""

    def __init__(self, server: LanguageServer, overrides: Overrides) -> None:
        self._server = server
        self._linter = Linter(overrides)
        self._thread = ThreadPoolExecutor(1)
        self._checked: dict[str, Checked] = {}
        self._stale: dict[str, Effort] = {}
        """The buffers that wait for a check, the most urgent last."""
        self._last_edit = 0.0
        self._in_hand: str | None = None
        self._progress = asyncio.Condition()
        self._work: asyncio.Task[None] | None = None
        self._last_complaint: str | None = None

    def edited(self, uri: str, effort: Effort = Effort.DRAFT) -> None:
        """Checks this buffer, and then the open ones whose findings depend on it."""
        path = path_of(uri)
        dependents = [other for other, checked in self._checked.items() if other != uri and path in checked.read]
        self._last_edit = time.monotonic()
        self._schedule(dependents, Effort.WHOLE_IN_A_PAUSE)
        self._schedule([uri], effort)

    def disk_changed(self) -> None:
        self._schedule(open_buffers(self._server.workspace), Effort.WHOLE_FROM_DISK)

    def closed(self, uri: str) -> None:
        self.edited(uri)
        self._withdraw(self._checked.pop(uri, None), keep=())

    async def current(self, document_uri: str, with_fixes: bool = False) -> Checked | None:
        """The findings for the present text of a module, or of the notebook that a cell is in."""
        notebook = self._server.workspace.get_notebook_document(cell_uri=document_uri)
        uri = notebook.uri if notebook else document_uri
        while True:
            async with self._progress:
                await self._progress.wait_for(lambda: uri not in self._stale and uri != self._in_hand)
            checked = self._checked.get(uri)
            if not (with_fixes and checked and checked.is_draft):
                return checked
            self._schedule([uri], Effort.WHOLE)

    async def in_background(self, work: Callable[[], _Result]) -> _Result:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    def _schedule(self, uris: Iterable[str], effort: Effort) -> None:
        for uri in uris:
            self._stale[uri] = max(self._stale.pop(uri, effort), effort)
        if self._work is None or self._work.done():
            self._work = asyncio.create_task(self._check_stale())

    async def _check_stale(self) -> None:
        while self._stale:
            await asyncio.sleep(_PAUSE_SECONDS)
            is_typing = time.monotonic() < self._last_edit + _TYPING_SECONDS
            due = [uri for uri, effort in self._stale.items() if not (is_typing and effort is Effort.WHOLE_IN_A_PAUSE)]
            if not due:
                continue
            self._in_hand, effort = due[-1], self._stale.pop(due[-1])
            try:
                await self._check(self._in_hand, effort)
            except Exception:
                self._withdraw(self._checked.pop(self._in_hand, None), keep=())
                self._complain(f"a bug, please report it: {traceback.format_exc()}")
            self._in_hand = None
            async with self._progress:
                self._progress.notify_all()

    async def _check(self, uri: str, effort: Effort) -> None:
        buffers = open_buffers(self._server.workspace)
        if uri not in buffers:
            self._checked.pop(uri, None)
            return
        before = self._checked.get(uri)
        checked = await self.in_background(lambda: self._linter.lint(buffers[uri], buffers.values(), effort))
        if uri in self._stale:  # It was edited or closed meanwhile, so these positions may be wrong already.
            return
        if before and checked.is_draft:  # The runs that it skipped still depend on what they read.
            checked = checked._replace(read=checked.read | before.read)
        self._checked[uri] = checked
        self._complain(checked.wrong_configuration)
        self._withdraw(before, keep=[part.uri for part in checked.buffer.parts.values()])
        for cell, found in diagnostics(checked).items():
            part = checked.buffer.parts[cell]
            self._server.text_document_publish_diagnostics(
                types.PublishDiagnosticsParams(part.uri, found, part.version)
            )

    def _withdraw(self, checked: Checked | None, keep: Iterable[str]) -> None:
        for uri in {part.uri for part in checked.buffer.parts.values()}.difference(keep) if checked else ():
            self._server.text_document_publish_diagnostics(types.PublishDiagnosticsParams(uri, []))

    def _complain(self, problem: str | None) -> None:
        """Once, rather than at every key."""
        if problem is not None and problem != self._last_complaint:
            self._server.window_show_message(
                types.ShowMessageParams(types.MessageType.Error, f"torchmemlint: {problem}")
            )
        self._last_complaint = problem
