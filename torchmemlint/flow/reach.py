"""A summary of each function from its text alone: could calling it run a forward or a backward pass?

It errs towards yes. It only chooses where to start, so that the loops of tokenizers, converters and
configuration code are never parsed.
"""

from __future__ import annotations

import builtins
import re
from collections.abc import Iterator
from functools import cached_property, lru_cache

from torchmemlint.flow import operations, usage
from torchmemlint.flow.classes import ClassInfo, receiver_name
from torchmemlint.flow.project import Project
from torchmemlint.flow.values import ClassRef, Func
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition, ImportedName, parse_import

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
_MODULE_METHODS = (
    (operations.MODULE_EVIDENCE - {"forward"})
    | operations.MODULE_HOUSEKEEPING
    | {
        *(
            "modules",
            "children",
            "buffers",
            "named_buffers",
            "state_dict",
            "load_state_dict",
            "zero_grad",
            "get_submodule",
        ),
        *("register_buffer", "register_parameter", "add_module", "save_pretrained", "log", "log_dict"),
    }
)
_MODEL_WORDS = re.compile(r"\bnn\.|Module|Model|\.(?:to|cuda|eval)\(|_pretrained|torchvision|= *[A-Z]")
_LOCAL_IMPORT = re.compile(r"(?:from [\w.]+ )?import (?:\([^)]*\)|.*)")
_DEEPEST = 4


def class_of(project: Project, module: Module, function: Definition | None) -> ClassInfo | None:
    parent = function and function.parent
    return project.class_info(module, parent) if parent is not None and parent.is_class else None


@lru_cache(maxsize=256)
def _local_imports(module: Module, function: Definition) -> list[ImportedName]:
    if module.code.find("import ", function.body, function.end) < 0:
        return []
    lines = _LOCAL_IMPORT.findall(module.code, function.body, function.end)
    return [name for line in lines for name in parse_import(line)]


@lru_cache(maxsize=2048)
def _callees(module: Module, start: int, end: int) -> list[str] | None:
    """None if the code plainly runs a pass itself."""
    if _PASS.search(module.code, start, end):
        return None
    return [callee for callee in dict.fromkeys(_CALL.findall(module.code, start, end)) if callee not in _NEVER_MODELS]


@lru_cache(maxsize=256)
def _class_names(module: Module, start: int, end: int) -> list[str]:
    return list(dict.fromkeys(_CLASS_NAME.findall(module.code, start, end)))


def _holds_model(cls: ClassInfo, attribute: str, guesses: bool) -> bool:
    """Whether anything in the class's text suggests that the attribute is a model."""
    if any(usage.is_used_as_model(f"self.{attribute}", found.module, found.definition) for found in cls.lineage):
        return True
    for module, method, offset in cls.assignments(attribute, in_setup=True):
        signature = module.code[method.header : method.body] if guesses else ""
        if _MODEL_WORDS.search(signature + module.code[slice(*module.logical_line(offset))]):
            return True
    return False


class Reach:
    def __init__(self, project: Project, guesses: bool = True) -> None:
        self.project = project
        self._guesses = guesses
        """Whether something that is called counts as a model with nothing to show that it is one."""
        self._known: dict[Definition, bool] = {}

    @cached_property
    def evident(self) -> Reach:
        """The same questions, answered without guesses."""
        return Reach(self.project, guesses=False)

    def of_function(self, module: Module, function: Definition, depth: int = 0) -> bool:
        if function not in self._known:
            self._known[function] = False  # Ends recursion.
            self._known[function] = self.of_code(module, function, function.body, function.end, depth + 1)
        return self._known[function]

    def of_code(self, module: Module, function: Definition | None, start: int, end: int, depth: int = 0) -> bool:
        callees = _callees(module, start, end)
        if callees is None:
            return True
        return depth < _DEEPEST and any(self._of_call(module, function, callee, depth) for callee in callees)

    def _of_call(self, module: Module, function: Definition | None, callee: str, depth: int) -> bool:
        receiver, _, name = callee.rpartition(".")
        first = callee.partition(".")[0]
        cls = class_of(self.project, module, function)
        is_own = cls is not None and function is not None and first == receiver_name(module, function)
        if cls is not None and is_own and "." not in receiver:
            method = cls.method(name) if receiver else None
            if method is not None:
                return not method[1].is_class and self.of_function(*method, depth)
            return name not in _MODULE_METHODS and (
                cls.is_module or bool(cls.framework) or _holds_model(cls, name, self._guesses)
            )
        if receiver and (name in _ORDINARY_METHODS or name in _MODULE_METHODS):
            return False
        is_named, named = self._named(module, function, callee)
        if is_named:
            return (
                isinstance(named, Func)
                and isinstance(named.source, Definition)
                and self.of_function(named.module, named.source, depth)
            )
        if not receiver:
            # A variable is called. Further down, only one that the caller passed in can be the caller's model.
            is_given = function is not None and name in module.code[function.header : function.body]
            return (self._guesses and (depth == 0 or is_given)) or usage.is_used_as_model(name, module, function)
        scope = function.parent if is_own and function is not None else function
        if usage.is_used_as_model(receiver, module, scope) or (
            self._guesses and cls is not None and cls.is_module and is_own
        ):
            return True
        return any(self.of_function(*method, depth) for method in self._methods_named(module, function, cls, name))

    def _named(self, module: Module, function: Definition | None, callee: str) -> tuple[bool, object]:
        """Whether the callee is defined or imported rather than held in a variable, and if so what it is."""
        first = callee.partition(".")[0]
        scope = function
        while scope is not None:
            if not scope.is_class and callee in scope.members:
                return True, self.project.defined(module, scope.members[callee])
            scope = scope.parent
        if first in module.outline.imports or first in module.outline.members:
            return True, self.project.resolve(module, callee)
        for imported in _local_imports(module, function) if function else ():
            if imported.alias == first:
                return True, self.project.imported(module, imported)
        return False, None

    def _methods_named(
        self, module: Module, function: Definition | None, cls: ClassInfo | None, name: str
    ) -> Iterator[tuple[Module, Definition]]:
        """Of the classes that the function or its object's constructor mentions."""
        constructor = cls.definition.members.get("__init__") if cls else None
        ranges = [(part.start, part.end) for part in (function, constructor) if part] or module.outline.statements
        mentioned = dict.fromkeys(word for start, end in ranges for word in _class_names(module, start, end))
        own = (found.name for found in module.outline.members.values() if name in found.members)
        for word in (*own, *mentioned):
            resolved = self.project.resolve(module, word)
            method = resolved.cls.method(name) if isinstance(resolved, ClassRef) else None
            if method is not None and not method[1].is_class:
                yield method
