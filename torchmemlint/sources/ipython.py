"""Turning a cell into plain Python, line for line. IPython finds its own syntax; this keeps the positions."""

from __future__ import annotations

import codeop
import re
import warnings
from typing import Any, NamedTuple, cast

_RUN_THEIR_BODY = frozenset({"time", "timeit", "capture", "prun", "memit", "debug", "px"})
_BEFORE_TIMED_CODE = re.compile(r"%?(?:time|timeit|memit|prun)\s+(?:-[nrpvlsTD]\s*[^\s-]\S*\s+|--?[a-z][a-z-]*\s+)*")
_BARE_MAGIC = re.compile(
    r"(\s*)(?:pip3?|uv|conda|mamba|micromamba|cd|ls|ll|cat|cp|mv|rm|mkdir|rmdir|less|more|man|run|load|env|set_env"
    r"|time|timeit|prun|load_ext|reload_ext|matplotlib|autoreload|config|history|reset|store|whos?|tensorboard)\s"
)


class PythonLine(NamedTuple):
    text: str
    shift: int = 0
    """How many characters were taken out ahead of the code."""
    rewritten: bool = False
    """Whether the text differs from the cell's in more than the cell's indentation and prompts."""


def as_python(lines: list[str]) -> list[PythonLine]:
    """As many lines as the cell has, or none if a cell magic gives it to another language."""
    first = next((at for at, line in enumerate(lines) if line.strip() and not line.lstrip().startswith("#")), None)
    if first is None:
        return list(map(PythonLine, lines))
    above = list(map(PythonLine, lines[:first]))
    if magic := re.match(r"\s*%%(\w*)", lines[first]):
        body = as_python(lines[first + 1 :]) if magic[1] in _RUN_THEIR_BODY else []
        return body and [*above, PythonLine("", rewritten=True), *body]
    return above + _transformed(lines[first:])


def _transformed(lines: list[str]) -> list[PythonLine]:
    marked = list(map(_with_percent_sign, lines))
    try:
        cleaned, translated = _run_ipython(marked)
    except Exception:  # IPython refuses the cell too, with errors of any kind. The parser will name the line.
        return list(map(PythonLine, lines))
    python: list[PythonLine] = []
    translations = iter(translated)
    is_continued = False
    for original, with_sign, clean in zip(lines, marked, cleaned, strict=False):
        shift = len(with_sign) - len(clean) if clean else 0
        line = original[shift:] if clean else ""
        if is_continued:  # IPython has joined this line to the command above it.
            python.append(PythonLine(line if python[-1].text.endswith("\\") else "", shift, rewritten=True))
        elif (translation := next(translations, clean)) == clean:
            python.append(PythonLine(line, shift))
        else:
            python.append(_command(line, translation, shift))
        is_continued = python[-1].rewritten and line.endswith("\\")
    return python


def _run_ipython(lines: list[str]) -> tuple[list[str], list[str]]:
    """The lines without prompts and common indentation, and what IPython would run."""
    from IPython.core import inputtransformer2  # Slow to import, and only notebooks need it.

    manager = cast(Any, inputtransformer2).TransformerManager()
    margin = lines[0][: -len(lines[0].lstrip())]  # Notebooks that ran on IPython 8 may indent the first line alone.
    cell = [line.removeprefix(margin) + "\n" for line in lines]
    for clean in manager.cleanup_transforms:
        cell = clean(cell)
    cleaned = "".join(cell).split("\n")
    return cleaned, "".join(manager.do_token_transforms([line + "\n" for line in cleaned])).split("\n")


def _with_percent_sign(line: str) -> str:
    """IPython also runs `pip install torch` or `cd ..`, unless the word is one of the user's variables."""
    if bare := _BARE_MAGIC.match(line):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                codeop.compile_command(line.lstrip())
        except (SyntaxError, ValueError):
            return f"{bare[1]}%{line.lstrip()}"
    return line


def _command(line: str, translation: str, shift: int) -> PythonLine:
    """`y = %time f(x)` is `y = get_ipython().run_line_magic('time', 'f(x)')` to IPython, and `y = f(x)` here."""
    kept, is_command, _ = translation.partition("get_ipython().")
    if not is_command:  # A short form of a call, such as `/print 1`.
        return PythonLine(translation, shift, rewritten=True)
    timed = _BEFORE_TIMED_CODE.match(line, len(kept))
    code = as_python([line[timed.end() :]]) if timed else []
    if timed and code and code[0].text and not code[0].rewritten:
        return PythonLine(kept + code[0].text, shift + len(timed[0]), rewritten=True)
    return PythonLine(kept + ("None" if kept.strip() else "pass"), shift, rewritten=True)
