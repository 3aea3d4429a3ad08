"""The outline and the lowering agree with Python's own parser on where things are."""

import ast
import asyncio
import dataclasses
import typing
from pathlib import Path

import pytest

from torchmemlint.model.options import UnanalysableSource
from torchmemlint.syntax import ir, limits, parsing
from torchmemlint.syntax.module import Module

AWKWARD = '''\
import a.b, c as d
from . import (e,  # (
    f as g)
x = "é#" ; y = f(1)  # "
@ decorator ( 1 )
async def h(p: "int" = (1), /, *q, r=lambda s: s(2)) -> t(3):
    """ ( """
    try: u(4)
    except E : v(5)
    with (w(6) as i, w(7)): pass
    match k(8):
        case {"a": [b, *_]} if b: m(9)
    return [n(z) for z in (o(10)) if not z is None], f"{a!r}", j . k (11)
class K(a . B, metaclass=M):
\tdef one(self): return self.two(12)
\x0c
if x:
    def later(): return (yield from i(13))
'''


def nodes_in(part):
    if isinstance(part, list | tuple):
        for item in part:
            yield from nodes_in(item)
    elif isinstance(part, ir.Node | ir.Parameter):
        yield part
        for field in dataclasses.fields(part) if not isinstance(part, ir.Formatted) else ():
            yield from nodes_in(getattr(part, field.name))


def lowered(module):
    functions = [module.function(found) for found in module.outline.definitions if not found.is_class]
    return nodes_in([*functions, *(module.statements(*extent) for extent in module.outline.statements)])


@pytest.mark.parametrize(
    "text",
    [AWKWARD, *(Path(sample.__file__).read_text(encoding="utf-8") for sample in (asyncio.tasks, dataclasses, typing))],
    ids=["awkward", "tasks", "dataclasses", "typing"],
)
def test_definitions_and_calls_are_where_python_has_them(text):
    module, tree = Module(Path("sample.py"), text), ast.parse(text)
    kinds = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
    expected = sorted((node.lineno, node.end_lineno, node.name) for node in ast.walk(tree) if isinstance(node, kinds))
    outlined = module.outline.definitions
    assert [(module.position(d.header)[0], module.position(d.end)[0], d.name) for d in outlined] == expected

    lines = [line.encode() for line in text.split("\n")]

    def position(line, byte):
        return line, len(lines[line - 1][:byte].decode()) + 1

    calls = {
        (position(node.lineno, node.col_offset), position(node.end_lineno, node.end_col_offset))
        for node in ast.walk(tree)
        if isinstance(node, ast.Call)
    }
    ours = [node for node in lowered(module) if isinstance(node, ir.Call) and not node.grouped]
    assert len(ours) > 12
    assert {(module.position(node.start), module.position(node.end)) for node in ours} <= calls


ABRIDGEABLE = """\
def outer(a,  # first
          b="#"):
    'A docstring.'
    f"{runs(a)}"
    "one" "two"
    "text".join(a)
    assert a, describe(a); after(a)
    assert (a and
            b)
    if a: raise Stop(a)
    raised = assertion(a)
    @wrap(a)
    def inner(c):
        class Deeper: pass
        return c
    total = a + \\
        b
    words = ('split \\
        here', '''and
        here''',
        b)
    try:
        raise Stop(
            a) from b
    except Stop:
        raise; unreachable()
    return inner(total)
"""


def shape(part):
    if isinstance(part, list | tuple):
        return [shape(item) for item in part]
    if isinstance(part, ir.Node | ir.Parameter):
        return type(part), {field.name: shape(getattr(part, field.name)) for field in dataclasses.fields(part)}
    return part


@pytest.mark.parametrize(
    "text",
    [ABRIDGEABLE, AWKWARD, Path(asyncio.tasks.__file__).read_text(encoding="utf-8")],
    ids=["abridgeable", "awkward", "tasks"],
)
def test_what_is_kept_from_libcst_changes_nothing_in_the_ir(text, monkeypatch):
    module, verbatim = Module(Path("sample.py"), text), parsing.parse
    monkeypatch.setattr(parsing, "parse", lambda *_: pytest.fail("the abridged text did not parse"))
    abridged = shape(list(lowered(module)))

    module._functions.clear()
    module._statements.clear()
    monkeypatch.setattr(parsing, "parse_abridged", lambda text, _masked, _outline, *extent: verbatim(text, *extent))
    assert shape(list(lowered(module))) == abridged


def test_a_statement_that_libcst_refuses_has_its_line_in_the_file():
    module = Module(
        Path("sample.py"), 'class A:\n    def f(self):\n        """One,\n        two."""\n\n        x = = 1\n'
    )
    with pytest.raises(UnanalysableSource, match="cannot parse") as raised:
        list(lowered(module))
    assert raised.value.line == 6


def test_imports_and_bases_are_read_through_odd_spacing():
    outline = Module(Path("sample.py"), AWKWARD).outline
    imports = {alias: (name.module, name.member) for alias, name in outline.imports.items()}
    assert imports == {"a": ("a", None), "d": ("c", None), "e": (".", "e"), "g": (".", "f")}
    assert outline.members["K"].bases == ("a.B",)
    assert outline.members["h"].decorators == ("decorator",)


def test_syntax_newer_than_the_running_python_is_lowered():
    text = (
        'type Pair[T] = tuple[T, T]\ndef f[T: (int, str)](x: T):\n    print(f"{"(" if x else ""}")\n    return g(x)\n'
    )
    module = Module(Path("sample.py"), text)
    module.check_syntax()
    returned = module.function(module.outline.members["f"]).body[-1]
    assert module.source_of(returned.value) == "g(x)"


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("x = " + "[" * 3000 + "]" * 3000, limits.MAX_NESTING),
        ("x = y" + ".f()" * 4000, limits.MAX_CHAIN),
        ("x = 1" + " + 1" * 8000, limits.MAX_CHAIN),
        ('x = f"{' + "(" * 3000 + "1" + ")" * 3000 + '}"', limits.MAX_NESTING),
        ("if x: pass\n" + "elif x: pass\n" * 9000, limits.MAX_BRANCHES),
        ("x = 1\n" * 400_000, f"{limits.MAX_CHARACTERS:,}"),
    ],
    ids=["nesting", "chain", "sum", "f-string", "branches", "size"],
)
def test_code_beyond_a_limit_is_refused_by_name(text, named):
    with pytest.raises(UnanalysableSource, match=f"limit (of|is) {named}"):
        Module(Path("sample.py"), text)


def test_a_syntax_error_has_its_line():
    with pytest.raises(UnanalysableSource, match="syntax error") as raised:
        Module(Path("sample.py"), "x = 1\ndef f(:\n    pass\n").check_syntax()
    assert raised.value.line == 2
