"""Chooses where the analysis of a file starts. The choice never limits what a run can follow from there."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterator

from torchmemlint.flow import hints, operations
from torchmemlint.flow.classes import receiver_name
from torchmemlint.flow.frameworks import EVERY_BATCH, FRAMEWORKS, Step
from torchmemlint.flow.project import Project
from torchmemlint.flow.reach import Reach, class_of
from torchmemlint.model.options import AnalysisOptions, Declarations
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition

_BACKWARD = (".backward(", "manual_backward(", " backward(")
_ALWAYS = (
    *(
        "backward(",
        "zero_grad",
        "grad.zero_(",
        "grad.data.zero_(",
        "grad.fill_(",
        "grad.data.fill_(",
        "grad.detach().zero_(",
    ),
    *("OutOfMemory", *operations.HOOK_KINDS),
)
"""A function with one of these in it is always looked at."""
_ENGINE = re.compile(r"Engine\((?<!\wEngine\()")
"""Ignite's `Engine`, as a whole word."""
_DATA_ASSIGNMENT = re.compile(r"\.data\s*=(?!=)")
_ZERO_GRAD = {True: re.compile(r"zero_grad\("), False: re.compile(r"zero_grad\(\s*(?:set_to_none\s*=\s*)?False")}
"""By whether the project admits a torch whose bare `zero_grad()` keeps the gradients."""
_RELEASE = re.compile(r"empty_cache\(|gc\.collect\(")
_DELETION = re.compile(r"del\s+\w+\s*(?:[,;\n]|$)")
_LOOP = re.compile(r"for\s([^:\n]*?)\bin\b([^:\n]*)|while\b")
_SHORT_ITERABLE = re.compile(r"\.(?:items|keys|values|(?:named_)?(?:parameters|modules|children|buffers))\(")
_INFERENCE = re.compile(r"_*(?:inference|infer|predict|evaluate|validate)(?:_batch|_model|_one)?")
_WORD = re.compile(r"[^\W\d]\w*")
_ALIASED = frozenset({"empty_cache", "collect", "backward", "Engine", "gc", "OutOfMemoryError"})
_STEP_NAMES = frozenset(name for framework in FRAMEWORKS for name in framework.steps)
FULL_EFFORT = 8_000
TRIAL_EFFORT = 1_000
"""For a root that is only guessed to run a model. The first forward or backward pass earns it the full effort."""
_SOME_EFFORT = 600
FORWARD_METHODS = ("forward", "__call__")


def is_named_for_inference(function: Definition) -> bool:
    """A name alone is worth a note at most."""
    return _INFERENCE.fullmatch(function.name) is not None


def step_of(project: Project, module: Module, function: Definition, declared: Declarations) -> Step | None:
    """How a framework runs the function, if one does."""
    qualified = f"{function.parent.name}.{function.name}" if function.parent else function.name
    for entries, trains in ((declared.train_steps, True), (declared.eval_steps, False)):
        if any(f".{entry}".endswith(f".{qualified}") or entry == function.name for entry in entries):
            return Step(grad=trains, backpropagates_result=trains)
    if function.parent is None and any(
        name.endswith((".route", ".post", ".get", ".put")) for name in function.decorators
    ):
        return EVERY_BATCH if "torch" in module.code else None  # A web service's handler, once a request.
    if function.name not in _STEP_NAMES:
        return None
    cls = class_of(project, module, function)
    return cls.framework.steps.get(function.name) if cls and cls.framework else None


def _occurrences(text: str, word: str) -> Iterator[int]:
    offset = text.find(word)
    while offset >= 0:
        yield offset
        offset = text.find(word, offset + 1)


class _Gate:
    def __init__(self, project: Project, module: Module, options: AnalysisOptions, reach: Reach) -> None:
        declared = options.declarations
        self.project, self.module, self.declared, self.reach = project, module, declared, reach
        imports = module.outline.imports.values()
        words = [
            name.alias
            for name in imports
            if (name.member or name.module) in _ALIASED and name.alias != (name.member or name.module)
        ]
        words += [call.rpartition(".")[2] for call in declared.backward_calls]
        words += re.findall(r"(?m)^(\w+) *=.*OutOfMemory", module.code) if "OutOfMemory" in module.code else []
        offsets = [offset for word in (*_ALWAYS, *words) for offset in _occurrences(module.code, word)]
        offsets += _occurrences(module.text, "out of memory")
        offsets += [match.start() for match in _ENGINE.finditer(module.code)]
        is_old = options.torch_version is not None and options.torch_version < (2, 0)
        offsets += [match.start() for match in _ZERO_GRAD[is_old].finditer(module.code)]
        self._marks = sorted([*offsets, *(match.start() for match in _DATA_ASSIGNMENT.finditer(module.code))])
        self._in_forward: dict[Definition, list[Definition]] = {}

    def _is_marked(self, start: int, end: int) -> bool:
        index = bisect_right(self._marks, start - 1)
        return index < len(self._marks) and self._marks[index] < end

    def admits_code(self, function: Definition | None, start: int, end: int) -> bool:
        if self._is_marked(start, end):
            return True
        code = self.module.code[start:end]
        if "load_state_dict" in code and (
            "load_file(" in code or self.reach.of_code(self.module, function, start, end)
        ):
            return True
        if "load(" in code and ("load_state_dict" in code or ("torch" in code and "for " in code)):
            return True
        is_deleting = "del " in code and _DELETION.search(code) is not None
        if is_deleting and ("torch." in code or function is None):
            return True
        may_infer = (
            function is not None
            and is_named_for_inference(function)
            and not any("grad" in name or "inference" in name for name in function.decorators)
        )
        if (is_deleting or may_infer or ".eval(" in code) and self.reach.of_code(self.module, function, start, end):
            return True
        if (
            "self." in code
            and "for " in code
            and re.search(r"self\.\w+\[[^\n=]*\]\s*=(?!=)", code)
            and re.search(r"\.(?:to|cuda)\(", code)
        ):
            return True
        return self._loops_over_model(self.reach, function, start, end)

    def _loops_over_model(self, reach: Reach, function: Definition | None, start: int, end: int) -> bool:
        return any(
            reach.of_code(self.module, function, *body) or _RELEASE.search(self.module.code, *body)
            for body in self._long_loops(start, end)
        )

    def effort(self, function: Definition) -> int:
        """How far its calls are worth following. Some functions can have a finding only on a line of their own."""
        code = self.module.code_of(function)
        has_loop = "for " in code or "while " in code
        if (
            function.name in FORWARD_METHODS
            or any(word in code for word in _BACKWARD)
            or _ENGINE.search(code)
            or step_of(self.project, self.module, function, self.declared) is not None
        ):
            return FULL_EFFORT
        if has_loop and self._loops_over_model(self.reach, function, function.header, function.end):
            is_evident = self._loops_over_model(self.reach.evident, function, function.header, function.end)
            return FULL_EFFORT if is_evident or hints.takes_model(self.project, self.module, function) else TRIAL_EFFORT
        return (
            _SOME_EFFORT
            if is_named_for_inference(function) or any(word in code for word in ("_hook", ".eval(", "load_state_dict"))
            else 0
        )

    def _long_loops(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        """The range of each loop that is not plainly over layers, parameters or the entries of a dict."""
        code, outline = self.module.code, self.module.outline
        for match in _LOOP.finditer(code, start, end):
            if code[match.start() - 1 : match.start()].isidentifier() or _SHORT_ITERABLE.search(match[2] or ""):
                continue
            first = last = bisect_right(outline.line_starts, match.start()) - 1
            line_start = outline.line_starts[first]
            is_statement = code[line_start : match.start()].strip() in ("", "async")
            inside = code[line_start : match.start()].removesuffix("async ")
            while is_statement and last + 1 < len(outline.line_starts):
                following = outline.line_starts[last + 1]
                if not code[following : following + len(inside) + 1].isspace():
                    break
                last += 1
            body = code[line_start : outline.line_ends[last]]
            targets = _WORD.findall(match[1] or "")
            if not any(f"{target}(" in body and re.search(rf"(?<![\w.]){target}\(", body) for target in targets):
                yield line_start, outline.line_ends[last]

    def _run_by_forward(self, cls: Definition) -> list[Definition]:
        """A class's `forward` and the methods of its own that it calls."""
        if cls not in self._in_forward:
            reached = self._in_forward[cls] = [cls.members[name] for name in FORWARD_METHODS if name in cls.members]
            for method in reached:
                code = self.module.code[method.body : method.end]
                reached += [
                    other for name, other in cls.members.items() if f".{name}(" in code and other not in reached
                ]
        return self._in_forward[cls]

    def _changes_its_object(self, method: Definition) -> bool:
        receiver = receiver_name(self.module, method)
        if _RELEASE.search(self.module.code, method.body, method.end):
            return True
        keeps = rf"{receiver}\.[\w.]+\s*(?:\[[^\n=]*\]\s*)*(?:[-+*/]?=(?!=)|\.(?:append|extend|\w+_)\()"
        return re.compile(keeps).search(self.module.code, method.body, method.end) is not None

    def _refers_to_itself(self, constructor: Definition, cls: Definition) -> bool:
        receiver, code = receiver_name(self.module, constructor), self.module.code[constructor.body : constructor.end]
        for name, member in cls.members.items():
            if (
                f"{receiver}.{name}" in code
                and not member.decorators
                and re.search(rf"\b{receiver}\.{name}\b(?!\s*[(.=])", code)
            ):
                return True
        return "lambda" in code and re.search(rf"\blambda\b[^\n]*\b{receiver}\b", code) is not None

    def admits(self, function: Definition) -> bool:
        if step_of(self.project, self.module, function, self.declared):
            return True
        start = function.body if function.body < function.end else function.header
        parent = function.parent
        if parent is not None and parent.is_class and parent.bases:
            is_marked = self._is_marked(start, function.end)
            if function.name == "setup_context":
                return True
            if function.name == "__init__":
                return (
                    is_marked
                    or self._refers_to_itself(function, parent)
                    or "torch.load(" in self.module.code_of(function)
                )
            in_forward = self._run_by_forward(parent)
            if function in in_forward:
                cls = self.project.class_info(self.module, parent)
                if cls.is_module or cls.is_autograd_function:
                    return is_marked or (
                        function.name in FORWARD_METHODS and any(map(self._changes_its_object, in_forward))
                    )
        return self.admits_code(function, start, function.end)


def choose_roots(
    project: Project, module: Module, options: AnalysisOptions, reach: Reach
) -> list[tuple[Definition | None, int]]:
    """Callers come before what they call, so that a function is seen with its callers' facts where it has any.

    None stands for the module's own statements. With each root comes how much work its run may take.
    """
    gate = _Gate(project, module, options, reach)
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
    roots = [(root, FULL_EFFORT if root is None else gate.effort(root)) for root in reversed(ordered)]
    return sorted(roots, key=lambda root: -(FULL_EFFORT if root[1] == TRIAL_EFFORT else root[1]))


def _runs_something(gate: _Gate, module: Module, chosen: set[str]) -> bool:
    own = {definition.name for definition in module.outline.definitions} if chosen or "torch" in module.code else set()
    for start, end in module.outline.statements:
        if gate.admits_code(None, start, end):
            return True
        code = module.code[start:end]
        called = set(re.findall(r"(\w+)\(", code)) if own else set()
        if called & chosen or (called & own and not re.match(r"\w+\s*[:=]", code)):
            return True
    return False
