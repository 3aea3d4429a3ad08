"""The edits worth a run for one finding: those of its rule, then those that the measurements suggest."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

from torchmemlint.model.findings import Edit, Evidence, Finding, Fix
from torchmemlint.proof.origins import Origins, Value, stored_values
from torchmemlint.proof.program import FUNCTIONS, File, Program, called_name, last_name

Statement = tuple[File, ast.stmt]

_MAX_SINGLES = 3
_CACHES = ("cache", "lru_cache")
_FORGETS = {"detach", "detach_"}


class Effect(Enum):
    """What an edit means for code that did not run. Those that keep every type and value come first."""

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
    effect: Effect
    affected: tuple[Statement, ...] = ()
    """The statements whose variables hold something else after the edit."""
    doubt: str = ""
    readers: tuple[tuple[str, int], ...] = ()
    objection: str | None = None


def candidates(finding: Finding, program: Program) -> list[Candidate]:
    evidence = finding.evidence or Evidence("not-run")
    places = [(place["path"], place["line"]) for place in evidence.details.get("stored_at", ())[:2]]
    found = (program.statement_at(*place) for place in (*places[:1], (finding.path, finding.line), *places[1:]))
    statements = tuple(dict.fromkeys(statement for statement in found if statement is not None))
    offered = [
        Candidate(finding.path, fix, _effect_of(finding, fix), statements)
        for fix in (finding.fix, *finding.alternatives)
        if fix is not None
    ]
    for file, statement in statements:
        offered += _from_measurements(finding, evidence, program, file, statement, statements)
    distinct: dict[object, Candidate] = {}
    empties_cache = finding.code == "TML403" and any("empty_cache" in file.source(node) for file, node in statements)
    for candidate in offered:
        needs_a_gpu = empties_cache or candidate.effect is Effect.MOVES_TO_CPU
        if not needs_a_gpu or evidence.device != "cpu":
            distinct.setdefault((candidate.path, candidate.fix.edits), candidate)
    return sorted(distinct.values(), key=lambda candidate: max(candidate.effect.value, Effect.CUTS_GRAPH.value))


def _effect_of(finding: Finding, fix: Fix) -> Effect:
    added = " ".join(edit.text for edit in fix.edits)
    if re.search(r"\bcpu\b", added):
        return Effect.MOVES_TO_CPU
    if finding.code == "TML201" and added.strip() in ("", "pass"):
        return Effect.REMOVES_HOOK
    return Effect.CUTS_GRAPH if not fix.safe and re.search(r"detach|no_grad|inference_mode", added) else Effect.NONE


def _from_measurements(
    finding: Finding,
    evidence: Evidence,
    program: Program,
    file: File,
    statement: ast.stmt,
    affected: tuple[Statement, ...],
) -> Iterator[Candidate]:
    details = evidence.details

    def offer(effect: Effect, *fixes: Fix | None) -> Iterator[Candidate]:
        return (Candidate(file.path, fix, effect, affected) for fix in fixes if fix is not None)

    yield from offer(Effect.CUTS_GRAPH, _without_create_graph(file, statement))
    if "stored_at" not in details:
        return
    yield from _without_cache(program, file, statement, evidence.holder or "")
    if details["hooks_per_step"]:
        yield from offer(Effect.NONE, _with_hook_removed(file, statement))
    elif (error := _stored_exception(file, statement)) is not None:
        edits = tuple(file.append_call(error, "with_traceback(None)"))
        yield from offer(Effect.FORGETS_TRACEBACK, Fix(False, f"Store `{error.id}` without its traceback", edits))
    elif details["nodes_per_step"]:
        yield from _method_calls(program, file, statement, "detach()", Effect.CUTS_GRAPH, affected)
        yield from offer(Effect.CUTS_GRAPH, _under_no_grad(file, statement), _detaching_tensors(file, statement))
    elif details["is_view"]:
        yield from _method_calls(program, file, statement, "clone()", Effect.NONE, affected)
    elif evidence.bytes_per_step and finding.code != "TML903" and _adds_to_a_container(statement):
        yield from _method_calls(program, file, statement, "cpu()", Effect.MOVES_TO_CPU, affected)


def _adds_to_a_container(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Assign):
        return isinstance(statement.targets[0], ast.Subscript)
    return isinstance(statement, ast.Expr)


def _method_calls(
    program: Program, file: File, statement: ast.stmt, call: str, effect: Effect, affected: tuple[Statement, ...]
) -> Iterator[Candidate]:
    """On all that may be tensors, and then on each alone, since some may be numbers."""
    origins = Origins(program)
    done = {call.removesuffix("()")} | (_FORGETS if effect is Effect.CUTS_GRAPH else set())
    values = (leaf for expr in stored_values(statement) for leaf in origins.leaves(Value(file, expr)))
    leaves = [leaf for leaf in dict.fromkeys(values) if called_name(leaf.expr) not in done]
    groups = [[leaf for leaf in leaves if leaf.file is home] for home in dict.fromkeys(leaf.file for leaf in leaves)]
    for group in (*groups, *([leaf] for leaf in reversed(leaves[-_MAX_SINGLES:]))):
        home = group[0].file
        edits = tuple(edit for leaf in group for edit in home.append_call(leaf.expr, call))
        fix = Fix(False, f"Add `.{call}` to {', '.join(home.quoted(leaf.expr) for leaf in group[:3])}", edits)
        yield Candidate(home.path, fix, effect, (*affected, *origins.passed_through))


def _detaching_tensors(file: File, statement: ast.stmt) -> Fix | None:
    """For a variable that holds a tensor one time and a number the next."""
    names = [value for value in stored_values(statement) if isinstance(value, ast.Name)]
    torch = file.torch_name()
    if not names or torch is None:
        return None
    name = names[-1].id
    edits = file.wrap(names[-1], "", f".detach() if {torch}.is_tensor({name}) else {name}")
    return Fix(False, f"Detach `{name}` when it is a tensor", tuple(edits))


def _under_no_grad(file: File, statement: ast.stmt) -> Fix | None:
    torch, margin = file.torch_name(), file.margin(statement)
    nodes = [node for value in stored_values(statement) for node in ast.walk(value)]
    computes = any(isinstance(node, ast.Call) for node in nodes)
    # Indenting would change a string that spans lines, and a generator would leave grad mode off for its caller.
    fragile = any(
        isinstance(node, ast.Yield | ast.YieldFrom | ast.Await)
        or (isinstance(node, ast.Constant | ast.JoinedStr) and node.lineno != node.end_lineno)
        for node in nodes
    )
    if torch is None or margin is None or not computes or fragile:
        return None
    unit = "\t" if "\t" in margin else "    "
    edits = file.wrap(statement, f"with {torch}.no_grad():\n{margin}{unit}", "")
    continued = range(statement.lineno + 1, (statement.end_lineno or 0) + 1)
    edits += [Edit(line, 1, line, 1, unit) for line in continued if file.lines[line - 1].strip()]
    return Fix(False, f"Run it under `{torch}.no_grad()`", tuple(edits))


def _without_create_graph(file: File, statement: ast.stmt) -> Fix | None:
    call = statement.value if isinstance(statement, ast.Expr) else None
    if not isinstance(call, ast.Call) or called_name(call) != "backward":
        return None
    arguments: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
    for index, argument in enumerate(arguments):
        if isinstance(argument, ast.keyword) and argument.arg == "create_graph":
            line, column = file.end(call)
            end = file.start(arguments[index + 1]) if arguments[index + 1 :] else (line, column - 1)
            return Fix(False, f"Remove {file.quoted(argument)}", (Edit(*file.start(argument), *end, ""),))
    return None


def _stored_exception(file: File, statement: ast.stmt) -> ast.Name | None:
    caught = {outer.name for outer in file.ancestors(statement) if isinstance(outer, ast.ExceptHandler)}
    names = (node for value in stored_values(statement) for node in ast.walk(value) if isinstance(node, ast.Name))
    return next((name for name in names if name.id in caught), None)


def _with_hook_removed(file: File, statement: ast.stmt) -> Fix | None:
    """Removes, at the end of a loop's body, a hook that the body registers."""
    loop = file.parents[statement]
    registers = isinstance(statement, ast.Expr) and re.fullmatch(
        r"register_\w*hook", called_name(statement.value) or ""
    )
    if not registers or not isinstance(loop, ast.For | ast.While) or statement not in loop.body:
        return None
    margin, last = file.margin(statement), loop.body[-1].end_lineno or 0
    if margin is None or any(isinstance(node, ast.Continue | ast.Break) for node in ast.walk(loop)):
        return None
    handle = next(name for n in range(len(file.text)) if (name := f"hook_handle{n or ''}") not in file.text)
    end = last, len(file.lines[last - 1]) + 1
    edits = (*file.wrap(statement, f"{handle} = ", ""), Edit(*end, *end, f"\n{margin}{handle}.remove()"))
    return Fix(False, "Remove the hook at the end of the step", edits)


def _without_cache(program: Program, file: File, statement: ast.stmt, holder: str) -> Iterator[Candidate]:
    """For growth in the cache of a function that the holder's path names."""
    if any(re.search(r"\bcache_(clear|info)\b", other.text) for other in program.files.values()):
        return
    functions = [found for name in re.findall(r"\w+", holder) for found in program.functions_named(name)]
    for home, function in [(file, statement)] if isinstance(statement, FUNCTIONS) else functions:
        for decorator in function.decorator_list:
            if (called_name(decorator) or last_name(decorator)) in _CACHES:
                edit = Edit(decorator.lineno, 1, (decorator.end_lineno or 0) + 1, 1, "")
                fix = Fix(False, f"Remove the cache from `{function.name}`", (edit,))
                yield Candidate(home.path, fix, Effect.RECOMPUTES)
