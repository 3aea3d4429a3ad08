"""The outline and the lowering agree with Python's own parser on where things are."""

import ast
import asyncio
import contextlib
import dataclasses
import typing
from pathlib import Path

import libcst
import pytest

from torchmemlint.engine.analysis import Analyzer
from torchmemlint.model.options import AnalysisOptions, UnanalysableSource
from torchmemlint.syntax import ir, limits
from torchmemlint.syntax.module import Module

DEPTH = f"limit of {limits.MAX_DEPTH:,} levels"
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


TANGLED = """\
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
    print(f"{width(a):#>{pad(b)}} # {{ {more(a)}", one(a), two(b), three(a))  # def(
    return inner(total)
"""


def lowered(module):
    return ir.walk([*map(module.function, module.outline.definitions), *module.body(None)])


@pytest.mark.parametrize(
    "text",
    [
        AWKWARD,
        TANGLED,
        *(Path(sample.__file__).read_text(encoding="utf-8") for sample in (asyncio.tasks, dataclasses, typing)),
    ],
    ids=["awkward", "tangled", "tasks", "dataclasses", "typing"],
)
def test_definitions_and_calls_are_where_python_has_them(text):
    module, tree = Module(Path("sample.py"), text), ast.parse(text)
    kinds = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
    expected = sorted((node.lineno, node.end_lineno, node.name) for node in ast.walk(tree) if isinstance(node, kinds))
    outlined = module.outline.definitions
    assert [(d.line, d.last_line, d.name) for d in outlined] == expected

    lines = [line.encode() for line in text.split("\n")]

    def position(line, byte):
        return line, len(lines[line - 1][:byte].decode()) + 1

    calls = {
        (position(node.lineno, node.col_offset), position(node.end_lineno, node.end_col_offset))
        for node in ast.walk(tree)
        if isinstance(node, ast.Call)
    }
    patterns = {node for case in lowered(module) if isinstance(case, ir.Case) for node in ir.walk(case.pattern)}
    ours = [node for node in lowered(module) if isinstance(node, ir.Call) and not node.grouped and node not in patterns]
    assert len(ours) >= 12
    assert {(module.position(node.start), module.position(node.end)) for node in ours} <= calls


def test_a_statement_that_only_libcst_refuses_has_its_line_in_the_file():
    module = Module(
        Path("sample.py"), 'class A:\n    def f(self):\n        """One,\n        two."""\n\n        (x): int = 1\n'
    )
    with pytest.raises(UnanalysableSource, match="cannot parse") as raised:
        list(lowered(module))
    assert raised.value.line in (6, 7)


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
    returned = module.function(module.outline.members["f"]).body[-1]
    assert module.source_of(returned.value) == "g(x)"


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("x = " + "[" * 3000 + "]" * 3000, "Python's own limit"),
        ("x = y" + ".f()" * 4000, DEPTH),
        ("x = 1" + " + 1" * 8000, DEPTH),
        ('x = f"{' + "(" * 3000 + "1" + ")" * 3000 + '}"', "limit"),
        ("if x: pass\n" + "elif x: pass\n" * 9000, DEPTH),
        ("x = 1\n" * 800_000, f"limit is {limits.MAX_CHARACTERS:,}"),
    ],
    ids=["nesting", "chain", "sum", "f-string", "branches", "size"],
)
def test_code_beyond_a_limit_is_refused_by_name(text, named):
    with pytest.raises(UnanalysableSource, match=named):
        Module(Path("sample.py"), text)


def test_a_syntax_error_has_its_line():
    with pytest.raises(UnanalysableSource, match="syntax error") as raised:
        Module(Path("sample.py"), "x = 1\ndef f(:\n    pass\n")
    assert raised.value.line == 2


def test_long_formulas_and_chains_are_analysed():
    terms = " + ".join(f"a[{n}] * b[{n}] * x ** {n}" for n in range(900))
    branches = "".join(f"    elif x == {n}: y = {n}\n" for n in range(900))
    text = f"import torch\ndef solve(a, b, x):\n    if x: y = 0\n{branches}    return torch.abs({terms}) + y\n"
    assert Analyzer(AnalysisOptions()).check(Path("sample.py").absolute(), text).gave_up == []


@pytest.mark.parametrize("body", ["return x", "(x): int = 1"])
def test_libcst_is_left_as_it_was_for_its_other_users(body):
    with contextlib.suppress(UnanalysableSource):
        list(lowered(Module(Path("sample.py"), f"def f():\n    {body}\n")))
    assert libcst.parse_module("x = ( 1 )  # one\n").code == "x = ( 1 )  # one\n"
