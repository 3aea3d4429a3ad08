"""What an edit would do to the code that the traced steps did not reach, where no run can vouch for it."""

from __future__ import annotations

import ast
import re
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from torchmemlint.proof.candidates import Candidate, Effect, Statement
from torchmemlint.proof.program import FUNCTIONS, File, Program, called_name, changed_by, container_of, last_name

_ENDS_A_GRAPH = {"item", "detach", "tolist", "numpy", "float", "int", "len", "print", "argmax", "str"}
_BACKPROPAGATES = {"backward", "grad", "manual_backward"}
_RETURNS_A_LOSS = {"training_step", "compute_loss", "closure"}
_CAUTIONS = {
    Effect.FORGETS_TRACEBACK: "the stored exceptions no longer show where they were raised",
    Effect.RECOMPUTES: "an argument that comes again is now computed again, random numbers included",
    Effect.REMOVES_HOOK: "the hook no longer runs; nothing in the files that ran reads what it stored",
}


class Variable(NamedTuple):
    name: str
    scope: ast.AST | None
    """A function for its local; None for a global, an attribute or a function's result, which go by name alone."""


class Unrun:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._statements = [(file, statement) for file in program.files.values() for statement in file.statements]
        self._reads = {place: self._read_by(*place) for place in self._statements}

    def objection(self, candidate: Candidate, holder: str | None) -> str | None:
        if candidate.effect not in (Effect.CUTS_GRAPH, Effect.REMOVES_HOOK):
            return None
        if self._program.unparsed:
            return f"this Python cannot parse {self._program.unparsed[0]}, to see what else uses the value"
        if candidate.effect is Effect.REMOVES_HOOK:
            return self._hook_is_needed(candidate, holder)
        seeds = self._seeds(candidate)
        # Where the value reaches a backward pass that ran, the run is the test; only other uses are in doubt.
        carried, tested = self._follow(seeds, (place for place in self._statements if place[0].has_run(place[1])))
        known = seeds if tested else carried
        for place in self._statements:
            if not place[0].has_run(place[1]) and self._uses(place, known):
                sink = place if _backpropagates(*place) else self._follow(self._spread(place), self._statements)[1]
                if sink is not None:
                    return (
                        f"{_named(place)} did not run, and may take the value to the backward pass"
                        f"{'' if sink == place else f' at {_named(sink)}'}; trace enough steps to reach it"
                    )
        return None

    def caution(self, candidate: Candidate, holder: str | None) -> str | None:
        if candidate.effect is not Effect.MOVES_TO_CPU:
            return _CAUTIONS.get(candidate.effect)
        reader = next((place for place in self._mentions(candidate, holder) if not place[0].has_run(place[1])), None)
        return reader and f"{_named(reader)} did not run, and now gets tensors on the CPU"

    def _hook_is_needed(self, candidate: Candidate, holder: str | None) -> str | None:
        if (reader := next(self._mentions(candidate, holder), None)) is not None:
            return f"{_named(reader)} uses what the hook stores"
        if not candidate.affected or not _does_nothing_else(*candidate.affected[0]):
            return "the hook may do more than store the tensor"
        home, store = candidate.affected[0]
        own_class = next((outer for outer in home.ancestors(store) if isinstance(outer, ast.ClassDef)), None)
        owners = set(_names_in(holder)[:-1])
        for file, statement in self._statements:
            names = owners | ({"self"} if own_class and own_class in file.ancestors(statement) else set())
            if any(last_name(node) in names for node in _used_whole(file, statement)):
                return f"{_named((file, statement))} passes on the object in which the hook stores"
        return None

    def _mentions(self, candidate: Candidate, holder: str | None) -> Iterator[Statement]:
        """The other statements that use the holder, by any name that it has."""
        storing = candidate.affected[:1]
        names = {last_name(store) for _, statement in storing for store in _stores_of(statement)}
        names.update(_names_in(holder)[-1:])
        for place in self._statements:
            nodes = (node for node in _own_nodes(place[1]) if isinstance(node, ast.Name | ast.Attribute))
            if place not in storing and any(last_name(n) in names and isinstance(n.ctx, ast.Load) for n in nodes):
                yield place

    def _seeds(self, candidate: Candidate) -> dict[Variable, list[Statement]]:
        seeds: dict[Variable, list[Statement]] = {}
        for place in candidate.affected:
            made = {Variable("grad", None): [place]} if _backpropagates(*place) else self._spread(place, calls=False)
            for variable in made:
                seeds.setdefault(variable, []).append(place)
        return seeds

    def _follow(
        self, start: dict[Variable, list[Statement]], among: Iterable[Statement]
    ) -> tuple[dict[Variable, list[Statement]], Statement | None]:
        """Every variable that may come to hold the value's graph, and the first backward pass that it reaches."""
        known, waiting = {variable: list(places) for variable, places in start.items()}, list(among)
        while reached := [place for place in waiting if self._uses(place, known)]:
            for place in reached:
                if _backpropagates(*place):
                    return known, place
                waiting.remove(place)
                for variable in self._spread(place):
                    known.setdefault(variable, []).append(place)
        return known, None

    def _uses(self, place: Statement, known: dict[Variable, list[Statement]]) -> bool:
        return any(_may_follow(place, origin, read) for read in self._reads[place] for origin in known.get(read, ()))

    def _spread(self, place: Statement, calls: bool = True) -> dict[Variable, list[Statement]]:
        """The variables that a statement passes what it reads on to."""
        file, statement = place
        found = [_variable(file, changed) for changed in changed_by(statement)]
        nodes = list(_own_nodes(statement))
        function = file.function_around(statement)
        if function and any(isinstance(node, ast.Return | ast.Yield) for node in (statement, *nodes)):
            found.append(Variable(function.name, None))
        for node in nodes if calls else ():
            for _, callee in self._program.functions_named(called_name(node)):
                found += [Variable(name, callee) for name in _parameters(callee) - {"self"}]
        return {variable: [place] for variable in found}

    @staticmethod
    def _read_by(file: File, statement: ast.stmt) -> set[Variable]:
        nodes = _own_nodes(statement, skip=_ENDS_A_GRAPH)
        named = (node for node in nodes if isinstance(node, ast.Name | ast.Attribute))
        return {_variable(file, node) for node in named if isinstance(node.ctx, ast.Load)}


def _own_nodes(node: ast.AST, skip: Container[str | None] = ()) -> Iterator[ast.AST]:
    """Without the statements nested in it, and the calls named in `skip`."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.stmt) and called_name(child) not in skip:
            yield child
            yield from _own_nodes(child, skip)


def _names_in(holder: str | None) -> list[str]:
    return re.findall(r"\w+", re.sub(r"\[.*| in .*", "", holder or ""))


def _used_whole(file: File, statement: ast.stmt) -> Iterator[ast.Name | ast.Attribute]:
    """As in `torch.save(recorder)`, which reads every attribute without naming one."""
    for node in _own_nodes(statement):
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
            parent = file.parents[node]
            if not isinstance(parent, ast.Attribute) or parent.attr == "__dict__":
                yield node


def _does_nothing_else(file: File, store: ast.stmt) -> bool:
    if any(isinstance(node, ast.Lambda) for node in _own_nodes(store)):
        return True
    hook = file.function_around(store)
    others = (
        [node for node in ast.walk(hook) if isinstance(node, ast.stmt) and node not in (hook, store)] if hook else []
    )
    constants = (ast.Expr, ast.Return)
    return hook is not None and all(
        isinstance(node, ast.If | ast.Pass)
        or (isinstance(node, constants) and isinstance(node.value, ast.Constant | None))
        for node in others
    )


def _stores_of(statement: ast.stmt) -> list[ast.Name | ast.Attribute]:
    """A hook that is a lambda stores on the line that registers it."""
    bodies = (container_of(node.body) for node in _own_nodes(statement) if isinstance(node, ast.Lambda))
    return [store for store in bodies if store is not None] or changed_by(statement)


def _parameters(function: ast.FunctionDef | ast.AsyncFunctionDef) -> set[str]:
    return {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}


def _variable(file: File, node: ast.Name | ast.Attribute) -> Variable:
    if isinstance(node, ast.Attribute):
        return Variable(node.attr, None)
    functions = (outer for outer in file.ancestors(node) if isinstance(outer, FUNCTIONS))
    return Variable(node.id, next((function for function in functions if node.id in file.locals_of(function)), None))


def _may_follow(place: Statement, origin: Statement, variable: Variable) -> bool:
    """False only for a line above the origin in the same body, with no loop or later call to bring it round."""
    (file, statement), (home, source) = place, origin
    if file is not home or statement.lineno >= source.lineno:
        return True
    scope = file.function_around(statement)
    if scope is not file.function_around(source) or (scope is not None and variable.scope is not scope):
        return True
    return bool(set(file.loops_around(statement)) & set(file.loops_around(source)))


def _backpropagates(file: File, statement: ast.stmt) -> bool:
    function = file.function_around(statement)
    if isinstance(statement, ast.Return) and function is not None and function.name in _RETURNS_A_LOSS:
        return True
    return any(called_name(node) in _BACKPROPAGATES for node in _own_nodes(statement))


def _named(place: Statement) -> str:
    return f"{place[0].name}:{place[1].lineno}"
