"""A notebook's cells as one program, and the way back from that program's positions to the cells'."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from torchmemlint.model.findings import Edit, Finding, Fix, FlowStep, Remark
from torchmemlint.model.options import UnanalysableSource
from torchmemlint.sources.ipython import PythonLine, as_python
from torchmemlint.sources.notebook import Notebook
from torchmemlint.syntax.module import validate


class _Origin(NamedTuple):
    cell: int
    line: int
    """One past the cell's last line for the blank line that follows each cell."""
    python: PythonLine


class NotebookProgram:
    """Cells that do not parse are left out, and listed in `broken`."""

    def __init__(self, notebook: Notebook) -> None:
        self._cells = notebook.cells
        self._origins: list[_Origin] = []
        self.broken: dict[int, UnanalysableSource] = {}
        for number, cell in notebook.cells.items():
            lines = as_python(cell.lines)
            if not any(line.text.strip() for line in lines):
                continue
            try:
                validate("".join(line.text + "\n" for line in lines))
            except UnanalysableSource as error:
                self.broken[number] = error
                continue
            self._origins += [_Origin(number, at, line) for at, line in enumerate([*lines, PythonLine("")], 1)]
        self.text = "".join(origin.python.text + "\n" for origin in self._origins)

    def in_cells(self, finding: Finding) -> Finding:
        start, end = self._origin(finding.line), self._origin(finding.end_line)
        if end.cell != start.cell:
            end = start
        fixes = [self._fix(fix) for fix in finding.alternatives]
        return replace(
            finding,
            cell=start.cell,
            line=start.line,
            column=finding.column + start.python.shift,
            end_line=end.line,
            end_column=finding.end_column + end.python.shift,
            flow=tuple(self._step(step) if step.path == finding.path else step for step in finding.flow),
            fix=finding.fix and self._fix(finding.fix),
            alternatives=tuple(fix for fix in fixes if fix is not None),
        )

    def remark_in_cell(self, remark: Remark) -> Remark:
        origin = self._origin(remark.line)
        return replace(remark, cell=origin.cell, line=origin.line)

    def locate(self, line: int) -> str:
        origin = self._origin(line)
        return f"cell {origin.cell}, line {origin.line}"

    def _origin(self, line: int) -> _Origin:
        return self._origins[min(line, len(self._origins)) - 1]

    def _step(self, step: FlowStep) -> FlowStep:
        origin = self._origin(step.line)
        return replace(step, cell=origin.cell, line=origin.line)

    def _fix(self, fix: Fix) -> Fix | None:
        edits = [edit for edit in map(self._edit, fix.edits) if edit is not None]
        if len(edits) < len(fix.edits):
            return None
        # A cell that was left out may use the value in ways that the analysis did not see.
        return Fix(fix.safe and not self.broken, fix.description, tuple(edits))

    def _edit(self, edit: Edit) -> Edit | None:
        """None for an edit that would cross cells or disturb a magic."""
        start, end = self._origin(edit.line), self._origin(edit.end_line)
        whole_lines = edit.end_line > edit.line and edit.end_column == 1
        touched = self._origins[edit.line - 1 : edit.end_line - whole_lines]
        within_line = edit.line == edit.end_line and "\n" not in edit.text
        if start.cell != end.cell or any(
            (origin.python.rewritten or origin.python.shift) and not (within_line and self._is_code(origin, edit))
            for origin in touched
        ):
            return None
        lines = self._cells[start.cell].lines
        first = (start.line, edit.column + start.python.shift)
        last = (end.line, edit.end_column + end.python.shift)
        text = edit.text
        if end.line > len(lines):  # The cell has no newline at its end for the edit to end after.
            last, text = (len(lines), len(lines[-1]) + 1), text.removesuffix("\n")
            if start.line > len(lines):
                first, text = last, "\n" + text
            elif not text and first[1] == 1 and start.line > 1:
                first = (start.line - 1, len(lines[start.line - 2]) + 1)
        return Edit(*first, *last, text, start.cell)

    def _is_code(self, origin: _Origin, edit: Edit) -> bool:
        """Whether the cell has the same text as the program from the edit to the end of the line."""
        original = self._cells[origin.cell].lines[origin.line - 1]
        rest = origin.python.text[edit.column - 1 :]
        return bool(origin.python.text) and original[edit.column - 1 + origin.python.shift :] == rest
