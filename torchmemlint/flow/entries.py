"""Chooses where the analysis of a file starts. The choice never limits what a run can follow from there."""

from __future__ import annotations

import re

from torchmemlint.flow.classes import ClassInfo, receiver_name
from torchmemlint.flow.frameworks import FRAMEWORKS, Step
from torchmemlint.flow.project import Project
from torchmemlint.options import Declarations
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition

_MEMORY_WORDS = (
    r"backward\(|zero_grad|\.zero_\(|grad(?:\.data)?\.fill_\(|empty_cache|\bcollect\(|register_\w*hook\(|\.data\s*=(?!=)"
    r"|\.eval\(\s*\)|load_state_dict|\bEngine\(|OutOfMemory|\bdel\s+\w+\s*[,\n]"
)
_LOOP = re.compile(r"\b(?:for|while)\b")
_RUNS_MODELS = re.compile(r"\.(?:forward|parameters|train|cuda|to)\(|no_grad|inference_mode")
_WORD = re.compile(r"[^\W\d]\w*")
_ALIASED = frozenset({"empty_cache", "collect", "backward", "Engine"})
_STEP_NAMES = frozenset(name for framework in FRAMEWORKS for name in framework.steps)
FORWARD_METHODS = ("forward", "__call__")


def class_of(project: Project, module: Module, function: Definition) -> ClassInfo | None:
    parent = function.parent
    return project.class_info(module, parent) if parent is not None and parent.is_class else None


def step_of(project: Project, module: Module, function: Definition, declared: Declarations) -> Step | None:
    """How a framework runs the function, if one does."""
    qualified = f"{function.parent.name}.{function.name}" if function.parent else function.name
    for entries, trains in ((declared.train_steps, True), (declared.eval_steps, False)):
        if any(f".{entry}".endswith(f".{qualified}") or entry == function.name for entry in entries):
            return Step(grad=trains, backpropagates_result=trains)
    if function.name not in _STEP_NAMES:
        return None
    cls = class_of(project, module, function)
    return cls.framework.steps.get(function.name) if cls and cls.framework else None


class _Gate:
    def __init__(self, project: Project, module: Module, declared: Declarations) -> None:
        self.project, self.module, self.declared = project, module, declared
        imports = module.outline.imports.values()
        words = [name.alias for name in imports if name.member in _ALIASED]
        words += [call.rpartition(".")[2] for call in declared.backward_calls]
        self.memory_words = re.compile("|".join([_MEMORY_WORDS, *(rf"\b{re.escape(word)}\(" for word in words)]))
        self.uses_torch = "torch" in module.code

    def admits_code(self, start: int, end: int) -> bool:
        code, text = self.module.code, self.module.text
        if self.memory_words.search(code, start, end) or text.find("out of memory", start, end) >= 0:
            return True
        return bool(_LOOP.search(code, start, end)) and (self.uses_torch or bool(_RUNS_MODELS.search(code, start, end)))

    def admits(self, function: Definition) -> bool:
        if step_of(self.project, self.module, function, self.declared):
            return True
        code = self.module.code
        if function.parent and function.parent.is_class:
            receiver = receiver_name(self.module, function)
            if function.name in (*FORWARD_METHODS, "setup_context"):
                keeps = rf"\b{receiver}\.[\w.]+(?:\[[^\n=]*\])*\s*(?:[-+*/]?=(?!=)|\.(?:append|extend|\w+_)\()"
                return bool(
                    re.compile(keeps).search(code, function.body, function.end)
                    or self.memory_words.search(code, function.body, function.end)
                )
            if function.name == "__init__":
                methods = "|".join(name for name, member in function.parent.members.items() if not member.decorators)
                refers_to_itself = rf"\b{receiver}\.(?:{methods})\b(?!\s*[(.=])|\blambda\b[^\n]*\b{receiver}\b"
                return bool(
                    re.compile(refers_to_itself).search(code, function.body, function.end)
                    or self.memory_words.search(code, function.body, function.end)
                )
        return self.admits_code(function.header, function.end)


def choose_roots(project: Project, module: Module, declared: Declarations) -> list[Definition | None]:
    """Callers come before what they call, so that a function is seen with its callers' facts where it has any.

    None stands for the module's own statements.
    """
    gate = _Gate(project, module, declared)
    functions = [definition for definition in module.outline.definitions if not definition.is_class]
    chosen = [function for function in functions if gate.admits(function)]
    words = {function: set(_WORD.findall(module.code, function.body, function.end)) for function in chosen}
    ordered: list[Definition | None] = []
    by_name: dict[str, list[Definition]] = {}
    for function in chosen:
        by_name.setdefault(function.name, []).append(function)
    placed: set[Definition] = set()
    for first in chosen:
        stack = [(first, False)]
        while stack:
            function, is_done = stack.pop()
            if is_done:
                ordered.append(function)
            elif function not in placed:
                placed.add(function)
                stack.append((function, True))
                names = sorted(words[function] & by_name.keys())
                stack += [(callee, False) for name in names for callee in by_name[name] if not name.startswith("__")]
    if _runs_something(gate, module, {function.name for function in chosen}):
        ordered.append(None)
    return ordered[::-1]


def _runs_something(gate: _Gate, module: Module, chosen: set[str]) -> bool:
    for start, end in module.outline.statements:
        if gate.admits_code(start, end):
            return True
        called = set(re.findall(r"(\w+)\(", module.code[start:end]))
        if called & chosen or ("__main__" in module.text[start : start + 40] and chosen):
            return True
    return False
