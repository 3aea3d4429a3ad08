"""The user's files as a traced run found them."""

from __future__ import annotations

import ast
import os
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import PurePath

from torchmemlint.edits.file import FUNCTIONS, File, Function
from torchmemlint.edits.judge import Judge, Project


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
        folders = {folder for path in self.files for folder in PurePath(path).parents}
        self._folders = sorted(folder for folder in folders if str(folder / "__init__.py") not in self.files)
        self._functions: dict[str | None, list[tuple[File, Function]]] = {}
        for file in self.files.values():
            for node in file.statements:
                if isinstance(node, FUNCTIONS):
                    self._functions.setdefault(node.name, []).append((file, node))

    @cached_property
    def _project(self) -> Project:
        return Project(list(self.files.values()), self)

    def judge(self, file: File) -> Judge:
        return Judge(file, self._project)

    def user_of(self, name: str) -> str | None:
        """Every file that ran is read, unless this Python cannot parse it."""
        return next(iter(self.unparsed), None)

    def imported(self, importer: File, module: str) -> File | None:
        relative = module.lstrip(".")
        dots = len(module) - len(relative)
        parents = PurePath(importer.path).parents
        # Which folders were on the path is not recorded, so any that holds a file that ran may have been.
        for root in parents[dots - 1 : dots] if dots else (*parents, *self._folders):
            stem = root.joinpath(*relative.split("."))
            if found := self.files.get(f"{stem}.py") or self.files.get(str(stem / "__init__.py")):
                return found if found is not importer else None
        return None

    def absolute(self, name: str) -> str:
        return os.path.normpath(os.path.join(self._directory, name))

    def statement_at(self, path: str, line: int) -> tuple[File, ast.stmt] | None:
        file = self.files.get(self.absolute(path))
        statement = file.statement_at(line) if file else None
        return (file, statement) if file and statement else None

    def functions_named(self, name: str | None) -> list[tuple[File, Function]]:
        return self._functions.get(name, [])
