"""The user's files as a traced run found them."""

from __future__ import annotations

import ast
import os
from collections.abc import Collection, Mapping

from torchmemlint.edits.file import FUNCTIONS, File, Function


class Program:
    def __init__(self, sources: Mapping[str, str], directory: str, ran: Mapping[str, Collection[int]]) -> None:
        """`sources` and `ran` go by the files' names, which are relative to `directory`."""
        self._directory = directory
        self.files: dict[str, File] = {}
        self.unparsed: list[str] = []
        for name, text in sources.items():
            try:
                self.files[self.absolute(name)] = File(self.absolute(name), name, text, ran.get(name, ()))
            except SyntaxError:
                self.unparsed.append(name)
        self._functions: dict[str | None, list[tuple[File, Function]]] = {}
        for file in self.files.values():
            for node in file.statements:
                if isinstance(node, FUNCTIONS):
                    self._functions.setdefault(node.name, []).append((file, node))

    def absolute(self, name: str) -> str:
        return os.path.normpath(os.path.join(self._directory, name))

    def statement_at(self, path: str, line: int) -> tuple[File, ast.stmt] | None:
        file = self.files.get(self.absolute(path))
        statement = file.statement_at(line) if file else None
        return (file, statement) if file and statement else None

    def functions_named(self, name: str | None) -> list[tuple[File, Function]]:
        return self._functions.get(name, [])
