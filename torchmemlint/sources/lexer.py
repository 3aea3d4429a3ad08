"""Just enough of Python's lexical structure to find comments and where statements begin.

`tokenize` would stop at IPython's syntax and at syntax newer than the interpreter.
"""

from __future__ import annotations

import re

_TOKEN = re.compile(r"""\\.?|'''|\"\"\"|['"#()\[\]{}]""")


class LineScanner:
    """Takes a program one line at a time."""

    def __init__(self) -> None:
        self._quote = ""
        self._depth = 0
        self._continued = False

    @property
    def between_statements(self) -> bool:
        return not (self._quote or self._depth or self._continued)

    def scan(self, line: str) -> int | None:
        """Returns the index at which the line's comment begins."""
        self._continued = False
        position = 0
        while match := _TOKEN.search(line, position):
            token, position = match[0], match.end()
            if token == "\\":
                self._continued = True
            elif self._quote:
                if token.startswith(self._quote):
                    position = match.start() + len(self._quote)
                    self._quote = ""
            elif token == "#":
                return match.start()
            elif token[0] in "'\"":
                self._quote = token
            elif token in "([{":
                self._depth += 1
            elif token in ")]}":
                self._depth = max(0, self._depth - 1)
        if len(self._quote) == 1 and not self._continued:
            self._quote = ""
        return None
