"""Edits that let go of memory which is still bound when the peak comes."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from torchmemlint.edits.file import File, called_name, keyword_of, targets_of
from torchmemlint.edits.gradient_fixes import gradient_user_after
from torchmemlint.edits.judge import Judge, Offer
from torchmemlint.model.findings import Edit


def delete_dead(judge: Judge, name: str, line: int, near: ast.stmt | None = None) -> Offer | None:
    """`del name` after its last use, if it is then unbound while `line` runs. `near` is in the variable's scope."""
    file, running = judge.file, near or judge.file.statement_at(line)
    bindings = [s for s in file.statements if running and _binds(s, name) and file.has_run(s)]
    bindings = [s for s in bindings if running and file.function_around(s) is file.function_around(running)]
    # A value from further down is still bound when the loop comes round.
    binding = max(bindings, key=lambda statement: (statement.lineno < line, statement.lineno), default=None)
    if binding is None:
        return None
    last = binding
    for statement in _following(file, binding):
        if _binds(statement, name) and not _reads(statement, name):
            break
        last = statement if _reads(statement, name) else last
    edit = file.insert_after(last, f"del {name}")
    deletes = (node for node in ast.walk(last) if isinstance(node, ast.Delete | ast.Return))
    if edit is None or any(deletes) or file.end(binding)[0] < line <= file.end(last)[0]:
        return None
    assumption = f"nothing that is out of sight reads `{name}`"
    return judge.offer(f"Add `del {name}` after its last use", [edit], assumption, [judge.later_reader(name, last)])


def _binds(statement: ast.stmt, name: str) -> bool:
    is_assignment = isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value is not None
    return is_assignment and any(getattr(target, "id", None) == name for target in targets_of(statement))


def _reads(statement: ast.stmt, name: str) -> bool:
    nodes = [node for node in ast.walk(statement) if isinstance(node, ast.Name) and node.id == name]
    return any(not isinstance(node.ctx, ast.Store) for node in nodes) or (bool(nodes) and not _binds(statement, name))


def _following(file: File, statement: ast.stmt) -> Iterator[ast.stmt]:
    """The statements that run after it in a straight line, in and out of `with` blocks."""
    block = file.block_of(statement)
    waiting = block[block.index(statement) + 1 :]
    while waiting:
        following = waiting.pop(0)
        if isinstance(following, ast.With) and file.margin(following.body[0]) is not None:
            waiting[:0] = following.body
        else:
            yield following
    parent = file.parents[statement]
    yield from _following(file, parent) if isinstance(parent, ast.With) else ()


def clear_gradients_after(judge: Judge, statement: ast.stmt) -> Offer | None:
    """For `optimizer.step()`, or `scaler.step(optimizer)`."""
    call = statement.value if isinstance(statement, ast.Expr) else None
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Attribute) or call.func.attr != "step":
        return None
    optimizer = judge.file.source(call.args[0] if call.args else call.func.value)
    edit = judge.file.insert_after(statement, f"{optimizer}.zero_grad()")
    action = f"Free the gradients with `{optimizer}.zero_grad()` right after the step"
    assumption = "nothing reads the gradients before they are cleared anyway"
    return judge.offer(action, [edit], assumption, [gradient_user_after(judge, statement)]) if edit else None


def training_arguments(file: File) -> list[ast.Call]:
    """Those that leave Hugging Face's Trainer to keep the logits of a whole evaluation on the GPU."""
    calls = (node for node in file.nodes if isinstance(node, ast.Call))
    settings = (call for call in calls if (called_name(call) or "").endswith("TrainingArguments"))
    ran = (call for call in settings if file.has_run(file.statement_around(call)))
    return [call for call in ran if keyword_of(call, "eval_accumulation_steps") is None]


def gather_evaluation_on_the_host(judge: Judge, call: ast.Call) -> Offer:
    action = "Move the evaluation's outputs to the host after each batch, with `eval_accumulation_steps=1`"
    return judge.offer(action, [judge.file.add_argument(call, "eval_accumulation_steps=1")], "the host has room")


def set_in_environment(file: File, variable: str, value: str) -> Edit | None:
    """Above the imports, since one of them may start CUDA."""
    imports = (node for node in file.tree.body if isinstance(node, ast.Import | ast.ImportFrom))
    first = next((node for node in imports if getattr(node, "module", "") != "__future__"), None)
    text = f'import os\n\nos.environ.setdefault("{variable}", "{value}")\n\n'
    return Edit(first.lineno, 1, first.lineno, 1, text) if first and file.margin(first) == "" else None
