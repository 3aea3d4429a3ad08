"""Edits that trade time for memory, with torch's own checkpointing and offloading."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterable, Sequence

from torchmemlint.edits.file import FUNCTIONS, File, arguments_of, targets_of
from torchmemlint.model.findings import Edit

_ADDING = ("add_module", "append", "extend", "insert")

_HELPERS = '''@contextlib.contextmanager
def {restored}(module):
    """Undoes what the block does to the module's buffers, such as BatchNorm's running statistics."""
    saved = [buffer.clone() for buffer in module.buffers()]
    try:
        yield
    finally:
        for buffer, value in zip(module.buffers(), saved):
            buffer.data.copy_(value)


def {checkpointed}(module, *args, **kwargs):
    """Recomputes the module's activations in backward, without updating its buffers a second time."""

    def contexts():
        return contextlib.nullcontext(), {restored}(module)

    return {checkpoint}({forward}, *args, use_reentrant=False, context_fn=contexts, **kwargs)'''

_IN_SEGMENTS = """def {in_segments}(layers, segments, x):
    length = len(layers) // segments
    for start in range(0, len(layers), length):
        x = {checkpointed}(layers[start : start + length], x)
    return x"""


class Checkpointing:
    """Builds one edit. Each method gives None where the file has no place for it."""

    def __init__(self, file: File, keeps_buffers: bool) -> None:
        """Plain checkpointing runs a block twice, so one with statistics needs a helper that `keeps_buffers`."""
        self._file, self._keeps_buffers = file, keeps_buffers
        self._standard: list[str] = []
        self._imports: list[str] = []
        self._definitions: list[str] = []

    def of_call(self, call: ast.Call, segments: int | None = None) -> list[Edit] | None:
        """`block(x)` becomes `checkpoint(block, x, use_reentrant=False)`."""
        file, arguments = self._file, arguments_of(call)
        plain = len(call.args) == 1 and not call.keywords
        if not arguments or file.is_in_string(call) or (segments is not None and not plain):
            return None
        function = self._function(segments, "module")
        line, column = file.end(call.func)
        if file.lines[line - 1][column - 1 : column] != "(":
            return None
        comma = ("," if segments is None else f", {segments},") + " " * (arguments[0].lineno == line)
        edits = [*file.wrap(call.func, f"{function}(", ""), Edit(line, column, line, column + 1, comma)]
        edits += [] if self._keeps_buffers else [file.add_argument(call, "use_reentrant=False")]
        return self._with_imports(edits)

    def of_blocks(self, after: ast.stmt, blocks: str) -> list[Edit] | None:
        """For blocks that a library calls. Replacing `forward` leaves the keys of `state_dict` as they are."""
        block = fresh_name(self._file, "block", "layer", "checkpointed_block")
        function = self._function(None, "type(module).forward, module")
        bound = block if self._keeps_buffers else f"{block}.forward, use_reentrant=False"
        body = f"{self._file.indent_unit()}{block}.forward = functools.partial({function}, {bound})"
        self._standard.append("functools")
        return self._with_imports(inserted_after(self._file, after, [f"for {block} in {blocks}:", body]))

    def of_chain(self, after: ast.stmt, chain: str, segments: int) -> list[Edit] | None:
        function = self._function(segments, "module")
        options = "" if self._keeps_buffers else ", use_reentrant=False"
        line = f"{chain}.forward = functools.partial({function}, {chain}, {segments}{options})"
        self._standard.append("functools")
        return self._with_imports(inserted_after(self._file, after, [line]))

    def _function(self, segments: int | None, forward: str) -> str:
        if not self._keeps_buffers:
            return self._from_torch("checkpoint" if segments is None else "checkpoint_sequential")
        names = {
            "restored": fresh_name(self._file, "buffers_restored"),
            "checkpointed": fresh_name(self._file, "checkpointed"),
            "in_segments": fresh_name(self._file, "checkpointed_in_segments"),
            "checkpoint": self._from_torch("checkpoint"),
            "forward": forward,
        }
        self._standard.append("contextlib")
        self._definitions += [
            text.format(**names) for text in ([_HELPERS] if segments is None else [_HELPERS, _IN_SEGMENTS])
        ]
        return names["checkpointed" if segments is None else "in_segments"]

    def _from_torch(self, function: str) -> str:
        """`checkpoint` is also a common name for a loaded file."""
        name = fresh_name(self._file, function, f"activation_{function}")
        self._imports.append(f"from torch.utils.checkpoint import {function}" + f" as {name}" * (name != function))
        return name

    def _with_imports(self, edits: list[Edit] | None) -> list[Edit] | None:
        file = self._file
        first_edited = min((edit.line for edit in edits or ()), default=0)
        imports = [
            node
            for node in file.tree.body
            if isinstance(node, ast.Import | ast.ImportFrom) and getattr(node, "module", "") != "__future__"
            if node.lineno < first_edited
        ]
        if edits is None or not imports or file.margin(imports[0]) is None or file.margin(imports[-1]) is None:
            return None
        present = {a.name for node in imports if isinstance(node, ast.Import) for a in node.names if not a.asname}
        standard = "".join(f"import {name}\n" for name in sorted({*self._standard} - present))
        below = "\n".join(self._imports)
        below += "".join(f"\n\n\n{text}" for text in self._definitions).replace("    ", file.indent_unit())
        last = imports[-1].end_lineno or 0
        below += "\n" * (bool(self._definitions) and any(map(str.strip, file.lines[last : last + 2])))
        added = [Edit(imports[0].lineno, 1, imports[0].lineno, 1, standard), file.insert_after(imports[-1], below)]
        return [*(edit for edit in added if edit and edit.text), *edits]


def fresh_name(file: File, *wishes: str) -> str:
    """A name that no variable, function or import of the file has."""
    fields = ("id", "arg", "name", "asname")
    taken = {getattr(node, field, None) for node in file.nodes for field in fields}
    numbered = (f"{wishes[-1]}_{number}" for number in itertools.count(2))
    return next(name for name in itertools.chain(wishes, numbered) if name not in taken)


def inserted_after(file: File, statement: ast.stmt, lines: Iterable[str]) -> list[Edit] | None:
    edit = file.insert_after(statement, f"\n{file.margin(statement)}".join(lines))
    return None if edit is None else [edit]


def binding_of(file: File, name: str, line: int) -> ast.stmt | None:
    """The statement after which a model such as `model` or `self.net` is complete, as seen from a line."""
    user = file.statement_at(line)
    if user is None:
        return None
    found = [
        statement
        for statement in file.statements
        if isinstance(statement, ast.Assign | ast.AnnAssign) and file.has_run(statement)
        if name in map(ast.unparse, targets_of(statement))
        if _share_an_owner(file, statement, user, "." in name)
    ]
    if not found:
        return None
    binding = max(found, key=lambda statement: statement.lineno)
    later = (other for other in file.block_of(binding) if other.lineno > binding.lineno)
    before_use = (other for other in later if not binding.lineno < line <= (other.end_lineno or 0))
    return [binding, *(other for other in before_use if _adds_modules(other, name))][-1]


def _adds_modules(statement: ast.stmt, name: str) -> bool:
    """As `model.append(block)` and `model.head = nn.Linear(8, 2)` do."""
    nodes = [node for node in ast.walk(statement) if isinstance(node, ast.Attribute | ast.Subscript)]
    changes = (node for node in nodes if isinstance(node.ctx, ast.Store) or getattr(node, "attr", "") in _ADDING)
    return not isinstance(statement, (*FUNCTIONS, ast.ClassDef)) and any(
        ast.unparse(inner) == name for node in changes for inner in ast.walk(node.value) if isinstance(inner, ast.expr)
    )


def _share_an_owner(file: File, statement: ast.stmt, user: ast.stmt, is_attribute: bool) -> bool:
    if not is_attribute:
        return file.function_around(statement) is file.function_around(user) and statement.lineno < user.lineno
    classes = [
        [outer for outer in file.ancestors(node) if isinstance(outer, ast.ClassDef)] for node in (statement, user)
    ]
    return classes[0] == classes[1]


def path_to(variable: str, inside: Sequence[str]) -> str:
    """The expression for a submodule, from the parts of its name."""
    for part in inside:
        variable += (
            f"[{part}]" if part.isdecimal() else f".{part}" if part.isidentifier() else f".get_submodule({part!r})"
        )
    return variable


def offloaded(file: File, statement: ast.stmt) -> list[Edit] | None:
    torch = file.torch_name()
    suspends = any(isinstance(node, ast.Yield | ast.YieldFrom | ast.Await) for node in ast.walk(statement))
    if torch is None or suspends or hasattr(statement, "body"):
        return None
    return file.put_under(statement, f"{torch}.autograd.graph.save_on_cpu()")
