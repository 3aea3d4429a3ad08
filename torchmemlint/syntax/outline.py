"""Where a file's definitions, imports and statements are, found without parsing it.

Parsing is nine tenths of the cost of a check, and most code cannot matter. The outline lets the analysis
hand libcst one function at a time.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from torchmemlint.syntax import limits

_DEFINITION = re.compile(r"(?:async[\s\\]+)?(def|class)[\s\\]+(\w+)")
_IMPORT = re.compile(r"(?:from\b\s*([\w. ]+?)\s*\bimport\b|import\b)(.*)", re.DOTALL)
_ASSIGNMENT = re.compile(r"(\w+)\s*(?::|=(?!=))")
_CONTINUES = re.compile(r"(?:else|elif|except|finally)\b")
_DOTTED = re.compile(r"[\w.]+")
_BLOCK_WORDS = frozenset({"else", "try", "finally", "except", "lambda"})


@dataclass(frozen=True, slots=True)
class ImportedName:
    alias: str
    """The name that is bound; `*` for a star import."""
    module: str
    """With its leading dots."""
    member: str | None


@dataclass(slots=True, eq=False)
class Definition:
    name: str
    is_class: bool
    start: int
    """The start of the line of the first decorator."""
    header: int
    """The `def` or `class` keyword."""
    body: int
    end: int
    parent: Definition | None
    decorators: tuple[str, ...]
    bases: tuple[str, ...] = ()
    members: dict[str, Definition] = field(default_factory=dict)
    fields: dict[str, int] = field(default_factory=dict)
    """For a class, where each name is annotated or assigned in its body."""


@dataclass(slots=True)
class Outline:
    definitions: list[Definition] = field(default_factory=list)
    members: dict[str, Definition] = field(default_factory=dict)
    imports: dict[str, ImportedName] = field(default_factory=dict)
    star_imports: list[str] = field(default_factory=list)
    assignments: dict[str, list[int]] = field(default_factory=dict)
    statements: list[tuple[int, int]] = field(default_factory=list)
    """The top-level statements other than imports, strings and definitions."""
    line_starts: list[int] = field(default_factory=list)
    """Of logical lines."""
    line_ends: list[int] = field(default_factory=list)


def parse_import(code: str) -> list[ImportedName]:
    match = _IMPORT.match(code.replace("\\\n", " "))
    if match is None:
        return []
    source = match[1] and match[1].replace(" ", "")
    names = []
    for item in match[2].replace("(", " ").replace(")", " ").split(","):
        words = item.split()
        if not words:
            continue
        if source:
            names.append(ImportedName(words[-1], source, words[0]))
        elif len(words) == 3:
            names.append(ImportedName(words[2], words[0], None))
        else:
            top = words[0].partition(".")[0]
            names.append(ImportedName(top, top, None))
    return names


def _find_logical_lines(text: str, code: str, outline: Outline) -> None:
    offset = depth = 0
    start = -1
    for line in code.split("\n"):
        end = offset + len(line)
        if line and not line.isspace():
            if start < 0:
                start = offset
            count = line.count
            depth += count("(") + count("[") + count("{") - count(")") - count("]") - count("}")
            if depth <= 0 and line[-1] != "\\":
                if end - start > 200 and limits.may_be_beyond(text, code, start, end):
                    limits.check_statement(text, code, start, end)
                outline.line_starts.append(start)
                outline.line_ends.append(end)
                start, depth = -1, 0
        offset = end + 1
    if start >= 0:
        limits.check_statement(text, code, start, len(code))


def _bases(header: str) -> tuple[str, ...]:
    header = re.sub(r"\[[^][]*\]", "", re.sub(r"\[[^][]*\]", "", header))
    inside = header.partition(":")[0].partition("(")[2]
    found = (_DOTTED.match(base.strip()) for base in inside.split(",") if "=" not in base)
    return tuple(match.group() for match in found if match)


def build_outline(text: str, code: str) -> Outline:
    """`code` is the masked `text`."""
    outline = Outline()
    _find_logical_lines(text, code, outline)
    open_definitions: list[tuple[int, Definition]] = []
    decorators: list[str] = []
    branches: dict[int, int] = {}
    decorated_from = previous_end = 0
    in_statement = False
    for start, end in zip(outline.line_starts, outline.line_ends, strict=True):
        whole = code[start:end]
        line = whole.lstrip(" \t\f\\\n")
        margin = whole[: len(whole) - len(line)]
        indent = len(margin.rpartition("\f")[2].expandtabs())
        while open_definitions and indent <= open_definitions[-1][0]:
            open_definitions.pop()[1].end = previous_end
        previous_end = end
        parent = open_definitions[-1][1] if open_definitions else None
        first = line[:1]
        if first == "e" and line.startswith("elif"):
            branches[indent] = branches.get(indent, 0) + 1
            if sum(branches.values()) > limits.MAX_BRANCHES:
                raise limits.beyond(f"an `if` has more branches than the limit of {limits.MAX_BRANCHES}", text, start)
        elif branches:
            branches = {level: count for level, count in branches.items() if level < indent}
        is_statement = False
        if first == "@":
            decorated_from = decorated_from if decorators else start
            name = _DOTTED.match(line[1:].lstrip())
            decorators.append(name.group() if name else "")
        elif first in "dca" and (match := _DEFINITION.match(line)):
            is_class = match[1] == "class"
            begins = decorated_from if decorators else start
            definition = Definition(
                match[2], is_class, begins, start + len(margin), end, end, parent, tuple(decorators)
            )
            if is_class:
                definition.bases = _bases(line)
            if not any(decorator.endswith((".setter", ".deleter", "overload")) for decorator in decorators):
                (parent.members if parent else outline.members)[definition.name] = definition
            outline.definitions.append(definition)
            open_definitions.append((indent, definition))
            decorators = []
        elif parent is None:
            is_statement = _record_module_line(outline, line, start)
        elif parent.is_class and (match := _ASSIGNMENT.match(line)) and match[1] not in _BLOCK_WORDS:
            parent.fields[match[1]] = start
        if in_statement and (indent or _CONTINUES.match(line)):
            outline.statements[-1] = (outline.statements[-1][0], end)
        elif indent == 0:
            in_statement = is_statement
            if is_statement:
                outline.statements.append((start, end))
    for _, definition in open_definitions:
        definition.end = previous_end
    return outline


def _record_module_line(outline: Outline, line: str, start: int) -> bool:
    """Records what the line binds, and tells whether it does more than import."""
    does_more = False
    for part in line.split(";"):
        names = parse_import(part.strip())
        does_more = does_more or not (names or not part.strip('" '))
        for name in names:
            if name.alias == "*":
                outline.star_imports.append(name.module)
            else:
                outline.imports.setdefault(name.alias, name)
    if (match := _ASSIGNMENT.match(line)) and match[1] not in _BLOCK_WORDS:
        outline.assignments.setdefault(match[1], []).append(start)
    return does_more
