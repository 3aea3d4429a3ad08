"""Rewrites that leave a program's meaning, and the order of its statements, as they were."""

import ast
import builtins
import io
import random
import symtable
import tokenize

import torch

# Methods and attributes with these names may belong to torch or to Python rather than to the program.
FOREIGN = {name for kind in (torch.Tensor, torch.nn.Module, torch.autograd.Function, list, dict) for name in dir(kind)}


def rename(source):
    """Gives every variable, parameter, function, class, method and attribute of the program a meaningless name."""
    tree = ast.parse(source)
    nodes = list(ast.walk(tree))
    # register_buffer("name") and the like spell an attribute as a string.
    fixed = FOREIGN | {node.value for node in nodes if isinstance(node, ast.Constant)}
    members = {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    in_class = [child for node in nodes if isinstance(node, ast.ClassDef) for child in node.body]
    members |= {child.name for child in in_class if isinstance(child, ast.FunctionDef)}
    members |= {child.target.id for child in in_class if isinstance(child, ast.AnnAssign)}
    members -= fixed

    definitions = [node for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.ExceptHandler)]
    variables = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    variables |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    variables |= {node.name for node in definitions if node.name and node not in in_class}
    new = {name: f"q{index}" for index, name in enumerate(sorted(variables | members))}

    for node in nodes:
        if isinstance(node, ast.Name) and node.id in variables:
            node.id = new[node.id]
        elif isinstance(node, ast.arg):
            node.arg = new[node.arg]
        elif isinstance(node, ast.Attribute) and node.attr in members:
            node.attr = new[node.attr]
    for node in definitions:
        if node.name in (members if node in in_class else variables):
            node.name = new[node.name]
    return ast.unparse(tree) + "\n"


def reformat(source):
    """Indents with tabs, spaces out every token, and breaks the line with a comment after each opening bracket."""
    text, depth, at_line_start = [], 0, True
    for token in tokenize.generate_tokens(io.StringIO(ast.unparse(ast.parse(source)) + "\n").readline):
        if token.type in (tokenize.INDENT, tokenize.DEDENT):
            depth += 1 if token.type == tokenize.INDENT else -1
        elif token.type in (tokenize.NEWLINE, tokenize.NL):
            text.append("\n")
            at_line_start = True
        else:
            text.append("\t" * depth * at_line_start + token.string)
            text.append("  # größer\n " if token.string in ("(", "[", "{") else " ")
            at_line_start = False
    return "".join(text)


def alias_imports(source):
    """Imports everything under another name."""
    tree = ast.parse(source)
    new = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.alias):
            node.asname = new.setdefault(node.asname or node.name, f"imported{len(new)}")
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            node.id = new.get(node.id, node.id)
    return ast.unparse(tree) + "\n"


def comment(source):
    """Puts long comments, full of the words that training code has, at the top and before random statements."""
    choose, tree = random.Random(source), ast.parse(ast.unparse(ast.parse(source)))
    words = ["loss.backward()", "torch.no_grad()", ".detach()", "history.clear()", "import keras", "del model", "\\"]
    starts = {node.lineno for node in ast.walk(tree) if isinstance(node, ast.stmt)}
    lines = []
    for number, line in enumerate(ast.unparse(tree).split("\n"), 1):
        count = 300 if number == 1 else choose.choice([0, 0, 3]) * (number in starts)
        lines += [*("# " + " ".join(choose.choices(words, k=12)) for _ in range(count)), line]
    return "\n".join(lines) + "\n"


def statement_at(source, line):
    """The ordinal of the last statement that starts at or before the line."""
    statements = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.stmt)]
    starts = [min(part.lineno for part in [node, *getattr(node, "decorator_list", [])]) for node in statements]
    return sum(start <= line for start in starts)


REWRITES = [rename, reformat, alias_imports, comment]


def move_helpers(source):
    """The program and a module `helpers` with those of its definitions that need only imports; None if it has none."""
    body = ast.parse(source).body
    imports = [node for node in body if isinstance(node, ast.Import | ast.ImportFrom)]
    known = {*dir(builtins), *((alias.asname or alias.name).split(".")[0] for node in imports for alias in node.names)}
    moved = []
    for node in (node for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)):
        tables = [symtable.symtable(ast.unparse(node), "helpers.py", "exec")]
        for table in tables:
            tables += table.get_children()
        needed = {symbol.get_name() for table in tables for symbol in table.get_symbols() if symbol.is_global()}
        if needed <= known | {node.name}:
            moved.append(node)
            known.add(node.name)
    if not moved:
        return None
    rest = [node for node in body if node not in moved and node not in imports]
    taken = ast.parse(f"from helpers import {', '.join(node.name for node in moved)}").body
    return tuple("\n".join(map(ast.unparse, nodes)) + "\n" for nodes in ([*imports, *taken, *rest], [*imports, *moved]))
