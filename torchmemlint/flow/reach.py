"""A summary of each function from its text alone: could calling it run a forward or a backward pass?

It errs towards yes. It only chooses where to start, so that the loops of tokenizers, converters and
configuration code are never parsed.
"""

from __future__ import annotations

import builtins
import re
from collections.abc import Iterator

from torchmemlint.flow import operations, usage
from torchmemlint.flow.classes import ClassInfo, receiver_name
from torchmemlint.flow.project import Project
from torchmemlint.flow.values import ClassRef, External, Func
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition

_CALL = re.compile(r"(?<![\w.])([^\W\d][\w.]*)(?:\[[^][()]*\])?\(")
_CLASS_NAME = re.compile(r"(?<![\w.])(?:[a-z_][\w]*\.)*[A-Z]\w*")
_PASS = re.compile(r"backward\(|\.forward\(|\.generate\(")
_NEVER_MODELS = frozenset(
    {
        *dir(builtins),
        "if",
        "elif",
        "in",
        "not",
        "and",
        "or",
        "return",
        "for",
        "while",
        "yield",
        "with",
        "assert",
        "else",
    }
)
_ORDINARY_METHODS = operations.KNOWN | {name for kind in (str, list, dict, set) for name in dir(kind)} - {"update"}
_DEEPEST = 4


def class_of(project: Project, module: Module, function: Definition | None) -> ClassInfo | None:
    parent = function and function.parent
    return project.class_info(module, parent) if parent is not None and parent.is_class else None


class Reach:
    def __init__(self, project: Project) -> None:
        self.project = project
        self._known: dict[Definition, bool] = {}

    def of_function(self, module: Module, function: Definition, depth: int = 0) -> bool:
        if function not in self._known:
            self._known[function] = False  # Ends recursion.
            self._known[function] = self.of_code(module, function, function.body, function.end, depth + 1)
        return self._known[function]

    def of_code(self, module: Module, function: Definition | None, start: int, end: int, depth: int = 0) -> bool:
        if _PASS.search(module.code, start, end):
            return True
        callees = dict.fromkeys(_CALL.findall(module.code, start, end))
        return depth < _DEEPEST and any(self._of_call(module, function, callee, depth) for callee in callees)

    def _of_call(self, module: Module, function: Definition | None, callee: str, depth: int) -> bool:
        receiver, _, name = callee.rpartition(".")
        first = callee.partition(".")[0]
        if callee in _NEVER_MODELS or (receiver and name in _ORDINARY_METHODS and receiver != "self"):
            return False
        if function is not None and name in function.members and not receiver:
            return self.of_function(module, function.members[name], depth)
        cls = class_of(self.project, module, function)
        if (
            cls is not None
            and function is not None
            and first == receiver_name(module, function)
            and "." not in receiver
        ):
            method = cls.method(name) if receiver else None
            if method is not None:
                return not method[1].is_class and self.of_function(*method, depth)
            return cls.is_module or bool(cls.assignments(name, in_setup=True) or cls.framework)
        if first in module.outline.imports or first in module.outline.members:
            resolved = self.project.resolve(module, callee)
            if isinstance(resolved, Func) and isinstance(resolved.source, Definition):
                return self.of_function(resolved.module, resolved.source, depth)
            return resolved is None and not receiver and not isinstance(resolved, External)
        if not receiver:
            # A variable is called. Further down, only one that the caller passed in can be the caller's model.
            return (
                depth == 0
                or function is None
                or name in module.code[function.header : function.body]
                or usage.is_used_as_model(name, module, function)
            )
        scope = function.parent if cls is not None and function is not None and first == "self" else function
        if usage.is_used_as_model(receiver, module, scope) or (cls is not None and cls.is_module and first == "self"):
            return True
        return any(self.of_function(*method, depth) for method in self._methods_named(module, function, cls, name))

    def _methods_named(
        self, module: Module, function: Definition | None, cls: ClassInfo | None, name: str
    ) -> Iterator[tuple[Module, Definition]]:
        """Of the classes that the function or its object's constructor mentions."""
        constructor = cls.definition.members.get("__init__") if cls else None
        ranges = [(part.start, part.end) for part in (function, constructor) if part] or module.outline.statements
        mentioned = dict.fromkeys(
            word for start, end in ranges for word in _CLASS_NAME.findall(module.code, start, end)
        )
        own = (found.name for found in module.outline.members.values() if name in found.members)
        for word in (*own, *mentioned):
            resolved = self.project.resolve(module, word)
            method = resolved.cls.method(name) if isinstance(resolved, ClassRef) else None
            if method is not None and not method[1].is_class:
                yield method
