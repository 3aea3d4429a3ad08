"""A module or a notebook, addressed the way findings address it: by cell, line and column."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torchmemlint.sources.reading import decode_module, is_notebook

if TYPE_CHECKING:
    from torchmemlint.sources.notebook import Notebook


class Document:
    """Raises UnreadableSource. `cells` has the lines of each code cell, or of the whole module under None."""

    def __init__(self, path: str, data: bytes) -> None:
        self.notebook: Notebook | None = None
        self.cells: dict[int | None, list[str]]
        if is_notebook(path):
            from torchmemlint.sources import notebook

            self.notebook = notebook.Notebook(data)
            self.text = self.notebook.document
            self.cells = {number: cell.lines for number, cell in self.notebook.cells.items()}
        else:
            self.text = decode_module(data)
            self.cells = {None: self.text.split("\n")}

    def lines(self, cell: int | None) -> list[str]:
        return self.cells.get(cell, [])
