"""The edits worth a run for one finding: those of its rule, then those that the measurements suggest."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

from torchmemlint.edits import gradient_fixes, graph_fixes, hook_fixes, storage_fixes
from torchmemlint.edits.file import FUNCTIONS, File, called_name, last_name
from torchmemlint.edits.judge import Judge, Offer, Verdict
from torchmemlint.edits.origins import Origins, Value, stored_values
from torchmemlint.edits.program import Program
from torchmemlint.edits.reading.memory import How
from torchmemlint.model.findings import Edit, Evidence, Finding, Fix

_MAX_SINGLES = 3
_CACHES = ("cache", "lru_cache")


class Effect(Enum):
    """What an edit means for later code. Those that keep every type and value come first."""

    NONE = auto()
    CUTS_GRAPH = auto()
    MOVES_TO_CPU = auto()
    FORGETS_TRACEBACK = auto()
    RECOMPUTES = auto()
    REMOVES_HOOK = auto()


@dataclass(frozen=True)
class Candidate:
    path: str
    fix: Fix
    """It is safe if every later use was read and none minds, so that a short run settles the rest."""
    effect: Effect
    doubt: str = ""
    """Why reading could not vouch for it."""
    readers: tuple[tuple[str, int], ...] = ()
    """The paths and lines of the uses that the doubt is about."""
    objection: str | None = None
    """What shows it to be wrong, with no run."""


Found = tuple[File, Offer | None, Effect]
_METHODS = {
    "detach()": Effect.CUTS_GRAPH,
    "clone()": Effect.NONE,
    "cpu()": Effect.MOVES_TO_CPU,
    "detach().cpu()": Effect.MOVES_TO_CPU,
}


def candidates(finding: Finding, program: Program) -> list[Candidate]:
    evidence = finding.evidence or Evidence("not-run")
    places = [(place["path"], place["line"]) for place in evidence.details.get("stored_at", ())[:2]]
    at = (program.statement_at(*place) for place in (*places[:1], (finding.path, finding.line), *places[1:]))
    statements = tuple(dict.fromkeys(statement for statement in at if statement is not None))
    home = program.files.get(program.absolute(finding.path))
    found = list(_of_the_rule(finding, program.judge(home))) if home else []
    for file, statement in statements:
        found += _from_measurements(finding, evidence, program, file, statement)
    distinct: dict[object, Candidate] = {}
    empties_cache = finding.code == "TML403" and any(
        called_name(node) == "empty_cache" for _, statement in statements for node in ast.walk(statement)
    )
    for file, offer, effect in found:
        if offer is not None and not ((empties_cache or effect is Effect.MOVES_TO_CPU) and evidence.device == "cpu"):
            distinct.setdefault((file.path, offer.edits), candidate_of(file, offer, effect))
    return sorted(
        distinct.values(),
        key=lambda each: (
            each.objection is not None,
            max(each.effect.value, Effect.CUTS_GRAPH.value),
            not each.fix.safe,
        ),
    )


def candidate_of(file: File, offer: Offer, effect: Effect) -> Candidate:
    fix = Fix(offer.verdict <= Verdict.UNOPPOSED, offer.action, offer.edits)
    if offer.verdict is Verdict.WRONG:
        return Candidate(file.path, fix, effect, objection=offer.reason)
    doubt = "" if fix.safe else offer.uses[0].describe(None) if offer.uses else offer.reason
    return Candidate(file.path, fix, effect, doubt, tuple((use.names.file.path, use.line) for use in offer.uses))


def _of_the_rule(finding: Finding, judge: Judge) -> Iterator[Found]:
    """A finding has only the edits that `check` may make, and only their text, so each is built and judged anew."""
    file = judge.file
    node = file.node_between((finding.line, finding.column), (finding.end_line, finding.end_column))
    fixes = [fix for fix in (finding.fix, *finding.alternatives) if fix is not None]
    yield from (_judged_again(finding, fix, judge, node) for fix in fixes if finding.code not in _REBUILT)
    if isinstance(node, ast.Call) and finding.code in _REBUILT:
        yield file, _REBUILT[finding.code](judge, node), Effect.NONE
        assignment = file.parents[node]
        if finding.code == "TML305" and isinstance(assignment, ast.Assign):
            yield file, storage_fixes.delete_after_last_use(judge, assignment, None), Effect.NONE


_REBUILT = {
    "TML105": graph_fixes.drop_retain_graph,
    "TML305": storage_fixes.load_to_host,
    "TML401": gradient_fixes.set_to_none,
    "TML402": gradient_fixes.move_zero_grad,
}


def _judged_again(finding: Finding, fix: Fix, judge: Judge, node: ast.AST | None) -> Found:
    file, first, last = judge.file, fix.edits[0], fix.edits[-1]
    call = last.text.removeprefix(")").removeprefix(".")
    statement = file.statement_at(first.end_line)
    offer, effect = None, Effect.CUTS_GRAPH if finding.code < "TML106" else Effect.NONE
    if call in _METHODS and (exprs := _given_a_call(file, fix)):
        offer, effect = _method_offer(judge, exprs, call), _METHODS[call]
    elif statement is not None and first.text.startswith("with ") and finding.code != "TML301":
        offer = graph_fixes.under_no_grad(judge, statement)
    elif statement is not None and finding.code == "TML201" and first.text in ("", "pass"):
        offer, effect = hook_fixes.unregister_hook(judge, statement), Effect.REMOVES_HOOK
    elif statement is not None and finding.code == "TML403":
        offer = storage_fixes.remove_call(judge, statement)
    elif isinstance(node, ast.Delete):
        offer = storage_fixes.delete_too(judge, node, first.text.lstrip(", "))
    elif isinstance(node, ast.Assign) and finding.code == "TML106":
        offer = graph_fixes.save_for_backward(judge, node)
    elif isinstance(node, ast.Assign) and finding.code == "TML103":
        targets = (target for target in ast.walk(node.targets[0]) if isinstance(target, ast.Name | ast.Attribute))
        offers = (graph_fixes.cut_state(judge, target, "tuple(" in first.text) for target in targets)
        offer = next((found for found in offers if found and found.edits == fix.edits), None)
    if offer is None or offer.edits != fix.edits:
        action, _, assumption = fix.description.partition(", assuming that ")
        offer = Offer(action, fix.edits, Verdict.UNSEEN, f"it assumes that {assumption}")
    return file, offer, effect


def _given_a_call(file: File, fix: Fix) -> list[ast.expr]:
    """The expressions that a fix appends a call to."""
    found, opening = [], None
    for edit in fix.edits:
        at = edit.line, edit.column
        if edit.text == "(":
            opening = at
            continue
        atoms = (node for node in file.nodes if isinstance(node, ast.Name | ast.Attribute | ast.Subscript | ast.Call))
        ending_here = (node for node in atoms if node.end_lineno == edit.line and file.end(node) == at)
        expr = file.node_between(opening, at) if opening else next(ending_here, None)
        found += [expr] if isinstance(expr, ast.expr) else []
        opening = None
    return found


def _method_offer(judge: Judge, exprs: list[ast.expr], call: str) -> Offer:
    if call == "detach()":
        return graph_fixes.detach(judge, exprs, are_tensors=True)
    return (
        storage_fixes.clone(judge, exprs) if call == "clone()" else storage_fixes.to_cpu(judge, exprs, call != "cpu()")
    )


def _from_measurements(
    finding: Finding, evidence: Evidence, program: Program, file: File, statement: ast.stmt
) -> Iterator[Found]:
    details, judge = evidence.details, program.judge(file)
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        yield file, graph_fixes.drop_create_graph(judge, statement.value), Effect.CUTS_GRAPH
    if "stored_at" not in details:
        return
    yield from _without_cache(program, file, statement, evidence.holder or "")
    values = stored_values(statement)
    if details["hooks_per_step"]:
        yield file, hook_fixes.remove_hook_after_step(judge, statement), Effect.NONE
    elif (error := _stored_exception(file, statement)) is not None:
        action, edits = f"Store `{error.id}` without its traceback", file.append_call(error, "with_traceback(None)")
        unseen = [use for use in judge.reader.follow([error]) if use.how is not How.READS]
        yield file, judge.offer(action, edits, "nothing shows the traceback", unseen=unseen), Effect.FORGETS_TRACEBACK
    elif details["nodes_per_step"]:
        yield from _method_calls(program, file, statement, "detach()")
        if any(isinstance(node, ast.Call) for value in values for node in ast.walk(value)):
            yield file, graph_fixes.under_no_grad(judge, statement), Effect.CUTS_GRAPH
        for name in [value for value in values if isinstance(value, ast.Name)][-1:]:
            yield file, graph_fixes.detach_if_tensor(judge, name), Effect.CUTS_GRAPH
    elif details["is_view"]:
        yield from _method_calls(program, file, statement, "clone()")
    elif evidence.bytes_per_step and finding.code != "TML903" and _adds_to_a_container(statement):
        yield from _method_calls(program, file, statement, "cpu()")


def _adds_to_a_container(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Assign):
        return isinstance(statement.targets[0], ast.Subscript)
    return isinstance(statement, ast.Expr)


def _method_calls(program: Program, file: File, statement: ast.stmt, call: str) -> Iterator[Found]:
    """On all that may be tensors, and then on each alone, since some may be numbers."""
    origins = Origins(program)
    done = {call.removesuffix("()"), "detach_" if call == "detach()" else call}
    values = dict.fromkeys(leaf for expr in stored_values(statement) for leaf in origins.leaves(Value(file, expr)))
    leaves = [
        leaf
        for leaf in values
        if called_name(leaf.expr) not in done and not graph_fixes.is_never_a_tensor(program.judge(leaf.file), leaf.expr)
    ]
    groups = [[leaf for leaf in leaves if leaf.file is home] for home in dict.fromkeys(leaf.file for leaf in leaves)]
    for group in (*groups, *([leaf] for leaf in reversed(leaves[-_MAX_SINGLES:]))):
        home = group[0].file
        yield home, _method_offer(program.judge(home), [leaf.expr for leaf in group], call), _METHODS[call]


def _stored_exception(file: File, statement: ast.stmt) -> ast.Name | None:
    caught = {outer.name for outer in file.ancestors(statement) if isinstance(outer, ast.ExceptHandler)}
    names = (node for value in stored_values(statement) for node in ast.walk(value) if isinstance(node, ast.Name))
    return next((name for name in names if name.id in caught), None)


def _without_cache(program: Program, file: File, statement: ast.stmt, holder: str) -> Iterator[Found]:
    """For growth in the cache of a function that the holder's path names."""
    if any({"cache_clear", "cache_info"} & other.identifiers for other in program.files.values()):
        return
    names = "".join(letter if f"_{letter}".isidentifier() else " " for letter in holder).split()
    functions = [found for name in names for found in program.functions_named(name)]
    for home, function in [(file, statement)] if isinstance(statement, FUNCTIONS) else functions:
        for decorator in function.decorator_list:
            if (called_name(decorator) or last_name(decorator)) in _CACHES:
                edit = Edit(decorator.lineno, 1, (decorator.end_lineno or 0) + 1, 1, "")
                doubt = "an argument that comes again later could give another result"
                yield (
                    home,
                    Offer(f"Remove the cache from `{function.name}`", (edit,), Verdict.UNSEEN, doubt),
                    Effect.RECOMPUTES,
                )
