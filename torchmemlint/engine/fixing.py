"""`--fix` and `--diff`: check and fix in turn until nothing is left to fix."""

from __future__ import annotations

from dataclasses import dataclass, field

from torchmemlint.config.configuration import Configuration
from torchmemlint.edits.apply import FixError, apply_fixes, replace_file
from torchmemlint.engine.checker import Checker
from torchmemlint.engine.tasks import Outcome
from torchmemlint.index.store import digest
from torchmemlint.model.errors import UnreadableSource
from torchmemlint.model.findings import FileError, Fix

MAX_ROUNDS = 30


@dataclass
class Fixing:
    """Fixes files on disk, or with `write` off only in the checker's `contents`, and keeps `outcomes` up to date."""

    checker: Checker
    run: Configuration
    outcomes: dict[str, Outcome]
    unsafe: bool
    write: bool
    count: int = 0
    originals: dict[str, bytes] = field(default_factory=dict)
    errors: list[FileError] = field(default_factory=list)

    def until_stable(self) -> None:
        for _ in range(MAX_ROUNDS):
            touched = {path for path in self._fixable() if self._fix(path)}
            if not touched:
                return
            stale = [path for path in self.outcomes if path in touched or (self.write and self._depends(path, touched))]
            self.outcomes.update(self.checker.examine(stale, self.run))
        self.errors += [FileError(path, f"still has fixes after {MAX_ROUNDS} rounds") for path in self._fixable()]

    def _fixable(self) -> list[str]:
        failed = {error.path for error in self.errors}
        return [path for path in self.outcomes if path not in failed and self._fixes(path)]

    def _fixes(self, path: str) -> list[Fix]:
        findings = self.checker.not_baselined(path, self.checker.selected(path, self.outcomes[path].findings))
        return [found.fix for found in findings if found.fix and found.fix.edits and (found.fix.safe or self.unsafe)]

    def _fix(self, path: str) -> bool:
        """Whether the file now differs from what was analysed."""
        changed_by_others = False
        try:
            before = self.checker.read(path)
            changed_by_others = digest(before) != self.outcomes[path].digest
            if changed_by_others:
                raise FixError("the file changed during the run")
            after, applied = apply_fixes(path, before, self._fixes(path))
            if after == before:
                return False
            if self.write:
                replace_file(path, before, after)
            else:
                self.checker.contents[path] = after
                self.originals.setdefault(path, before)
        except (FixError, UnreadableSource) as error:
            self.errors.append(FileError(path, f"not fixed: {error}"))
            return changed_by_others
        self.count += len(applied)
        return True

    def _depends(self, path: str, touched: set[str]) -> bool:
        return not touched.isdisjoint(self.outcomes[path].files)
