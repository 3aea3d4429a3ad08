"""Edits for what only a run finds: dead memory, and stores that a library or an outer loop fills."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from torchmemlint.edits import freeing, graph_fixes
from torchmemlint.edits.candidates import Candidate, Effect, candidate_of
from torchmemlint.edits.file import called_name, is_switched_on, last_name, own_nodes, targets_of
from torchmemlint.edits.judge import Judge, Offer, Verdict
from torchmemlint.edits.program import Program
from torchmemlint.model.findings import Edit, Evidence, Finding

_READS_A_METRIC = {"compute", "state_dict", "plot", "log", "log_dict"}
_FINDS_OPEN_FIGURES = {"show", "get_fignums", "pause", "ion"}
_SAVES = {"save", "dump", "dumps"}


def candidates_from_the_run(finding: Finding, program: Program) -> list[Candidate]:
    evidence = finding.evidence or Evidence("not-run")
    places = [(finding.path, finding.line), *((at["path"], at["line"]) for at in evidence.details.get("stored_at", ()))]
    statements = dict.fromkeys(filter(None, (program.statement_at(*place) for place in places)))
    if evidence.details.get("pattern") == "dead":
        builders = [(_dead, Effect.CUTS_GRAPH if evidence.details["why"] == "graph" else Effect.NONE)]
    elif finding.code == "TML104":
        builders = [(_generator_without_grad, Effect.CUTS_GRAPH)]
    elif "stored_at" in evidence.details and not evidence.details["nodes_per_step"]:
        builders = [(builder, Effect.NONE) for builder in (_metric_reset, _figure_closed, _fields_dropped)]
        builders += [(_cycle_without_a_cache, Effect.RECOMPUTES)]
    else:
        return []
    found = [
        candidate_of(file, offer, effect)
        for file, statement in statements
        for builder, effect in builders
        for offer in builder(program, program.judge(file), statement, evidence)
        if offer is not None
    ]
    if "evaluation_loop()" in (evidence.holder or "") and evidence.device != "cpu":
        for file in program.files.values():
            offers = (
                freeing.gather_evaluation_on_the_host(program.judge(file), c) for c in freeing.training_arguments(file)
            )
            found += [candidate_of(file, offer, Effect.NONE) for offer in offers]
    return found


def _for_a_run(action: str, edits: list[Edit | None], doubt: str) -> Offer | None:
    """An edit that only the same results at the program's end can prove."""
    made = tuple(edit for edit in edits if edit is not None)
    return Offer(action, made, Verdict.UNSEEN, doubt) if made and len(made) == len(edits) else None


def _variable(evidence: Evidence) -> str:
    """The holder without its scope: `logits`, of "logits in main()"."""
    return (evidence.holder or "").partition(" in ")[0]


def _mentioned(program: Program, names: set[str]) -> bool:
    return any(names & file.identifiers for file in program.files.values())


def _dead(program: Program, judge: Judge, statement: ast.stmt, evidence: Evidence) -> Iterator[Offer | None]:
    file, why = judge.file, evidence.details["why"]
    if why == "graph":
        yield graph_fixes.under_no_grad(judge, statement)
        yield from _generator_without_grad(program, judge, statement, evidence)
    elif why == "gradients":
        block = file.block_of(statement)
        yield from (freeing.clear_gradients_after(judge, later) for later in block[block.index(statement) :])
    elif why == "replaced":
        yield _old_value_dropped(judge, statement)
    elif why in ("backward", "unread") and _variable(evidence).isidentifier():
        line = statement.lineno if why == "backward" else len(file.lines)
        yield freeing.delete_dead(judge, _variable(evidence), line, statement)


def _generator_without_grad(
    program: Program, judge: Judge, statement: ast.stmt, evidence: Evidence
) -> Iterator[Offer | None]:
    """A `with` block would leave grad off for the caller while it waits at a `yield`. torch's decorator does not."""
    file, function = judge.file, judge.file.function_around(statement)
    name, margin = file.no_grad_name(), function and file.margin(function)
    if function and name and margin is not None and any(isinstance(node, ast.Yield) for node in ast.walk(statement)):
        edits = file.wrap(function, f"@{name}()\n{margin}", "")
        yield _for_a_run(f"Decorate `{function.name}` with `@{name}()`", [*edits], "its caller may need the graph")


def _old_value_dropped(judge: Judge, statement: ast.stmt) -> Offer | None:
    file, margin = judge.file, judge.file.margin(statement)
    if not isinstance(statement, ast.Assign) or margin is None or len(targets := targets_of(statement)) != 1:
        return None
    target = file.source(targets[0])
    is_guarded = any(isinstance(outer, ast.Try) for outer in file.ancestors(statement))
    if is_guarded or last_name(targets[0]) in map(last_name, ast.walk(statement.value)):
        return None  # The old value is the fallback, or the new one is made from it.
    edits = file.wrap(statement, f"{target} = None\n{margin}", "")
    return _for_a_run(f"Set `{target}` to None first", [*edits], f"`{target}` may be read while its successor is built")


def _metric_reset(program: Program, judge: Judge, statement: ast.stmt, evidence: Evidence) -> Iterator[Offer | None]:
    """Calling a metric gives the batch's value, and also adds to a state that only `compute()` reads."""
    file, holder = judge.file, _variable(evidence)
    if any(imported.partition(".")[0] == "torchmetrics" for imported in _imports(program)):
        calls = (node for node in own_nodes(statement) if isinstance(node, ast.Call))
        for metric in (file.source(call.func) for call in calls if holder.startswith(f"{file.source(call.func)}.")):
            if not _mentioned(program, _READS_A_METRIC):
                edit = file.insert_after(statement, f"{metric}.reset()")
                yield _for_a_run(f"Reset `{metric}` after each batch", [edit], "a library may read its state")


def _imports(program: Program) -> Iterator[str]:
    for node in (node for file in program.files.values() for node in file.statements):
        yield from [node.module or ""] if isinstance(node, ast.ImportFrom) else ()
        yield from (alias.name for alias in node.names) if isinstance(node, ast.Import) else ()


def _figure_closed(program: Program, judge: Judge, statement: ast.stmt, evidence: Evidence) -> Iterator[Offer | None]:
    """After the figure is saved, if nothing in the rest of the block draws."""
    file = judge.file
    call = statement.value if isinstance(statement, ast.Assign | ast.Expr) else None
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Attribute):
        return
    if call.func.attr not in ("figure", "subplots") or _mentioned(program, _FINDS_OPEN_FIGURES):
        return
    pyplot, bound = file.source(call.func.value), [file.source(target) for target in targets_of(statement)]
    block = file.block_of(statement)
    drawing = [s for s in block[block.index(statement) :] if {pyplot, *bound} & set(map(last_name, ast.walk(s)))]
    if isinstance(drawing[-1], ast.Expr) and called_name(drawing[-1].value) == "savefig":
        edit = file.insert_after(drawing[-1], f"{pyplot}.close({''.join(bound[:1])})")
        yield _for_a_run("Close the figure once it is saved", [edit], "later code may draw on the current figure")


def _fields_dropped(program: Program, judge: Judge, statement: ast.stmt, evidence: Evidence) -> Iterator[Offer | None]:
    """For `results.append({"score": score, "model": model})`, where nothing names the key "model" again."""
    file = judge.file
    call = statement.value if isinstance(statement, ast.Expr) else None
    record = call.args[0] if isinstance(call, ast.Call) and called_name(call) == "append" and call.args else None
    if not isinstance(record, ast.Dict) or not all(record.keys) or _mentioned(program, _SAVES):
        return
    constants = [
        node.value for other in program.files.values() for node in other.nodes if isinstance(node, ast.Constant)
    ]
    fields = [(key, value) for key, value in zip(record.keys, record.values, strict=True) if key is not None]
    unread = [
        (key, value)
        for key, value in fields
        if isinstance(key, ast.Constant) and constants.count(key.value) == 1 and isinstance(value, ast.Name)
        if value.id in _made_by_torch(judge, statement)
    ]
    if unread and len(unread) < len(fields) and record.lineno == record.end_lineno:
        kept = ", ".join(
            f"{file.source(key)}: {file.source(value)}" for key, value in fields if (key, value) not in unread
        )
        action = f"Leave {' and '.join(file.quoted(value) for _, value in unread)} out of the record"
        yield _for_a_run(action, [file.replace(record, f"{{{kept}}}")], "the record may be read as a whole")


def _made_by_torch(judge: Judge, statement: ast.stmt) -> set[str]:
    """The names that the statement's function uses as models or optimizers."""
    scope = judge.file.function_around(statement) or judge.file.tree
    methods = (node for node in ast.walk(scope) if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name))
    return {
        ast.unparse(node.value) for node in methods if node.attr in ("parameters", "zero_grad", "step", "eval", "train")
    }


def _cycle_without_a_cache(
    program: Program, judge: Judge, statement: ast.stmt, evidence: Evidence
) -> Iterator[Offer | None]:
    """A loader that shuffles would give other batches on its second pass, where `cycle` repeats the first."""
    file = judge.file
    calls = [node for other in program.files.values() for node in other.nodes if isinstance(node, ast.Call)]
    if any(is_switched_on(call, name) for call in calls for name in ("shuffle", "sampler", "batch_sampler")):
        return
    for call in (node for node in file.nodes if isinstance(node, ast.Call) and len(node.args) == 1):
        owner = file.statement_around(call)
        is_the_holder = owner is statement or _variable(evidence) in map(file.source, targets_of(owner))
        if is_the_holder and isinstance(call.func, ast.Attribute) and call.func.attr == "cycle":
            module, loader = file.source(call.func.value), file.source(call.args[0])
            edit = file.replace(call, f"{module}.chain.from_iterable({module}.repeat({loader}))")
            yield _for_a_run(f"Read `{loader}` anew on each pass", [edit], "a second pass may give other batches")
