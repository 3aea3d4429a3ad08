"""What is known of a class from its outline: its ancestors, its methods, and where attributes are set."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property, lru_cache

from torchmemlint.flow.frameworks import FRAMEWORKS, Framework
from torchmemlint.flow.values import ClassRef, External, Value
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition

_MODEL_BASES = re.compile(
    r"torch\.(nn|jit)\.|(transformers|diffusers|timm|torchvision|torch_geometric)\..*(Model|Net|Passing)"
)
_STORES = re.compile(r"self\.\w+(?:\[[^\n=]*\])*(?:\s*[-+*/]?=(?!=)|\.(?:append|extend|\w+_)\()|_hook\(")
_SETUP_METHODS = ("__init__", "__post_init__", "setup")


@lru_cache(maxsize=256)
def receiver_name(module: Module, method: Definition) -> str:
    match = re.search(r"\(\s*(\w+)", module.code[method.header : method.body])
    return match[1] if match else "self"


@lru_cache(maxsize=2048)
def _assigned_attributes(module: Module, method: Definition) -> list[tuple[str, int]]:
    pattern = re.compile(rf"{receiver_name(module, method)}\.(\w+)(?=\s*(?::[^=\n]+|(?:,\s*[\w.]+\s*)+)?=(?!=))")
    return [(match[1], match.start()) for match in pattern.finditer(module.code, method.body, method.end)]


class ClassInfo:
    def __init__(self, module: Module, definition: Definition) -> None:
        self.module = module
        self.definition = definition
        self.lineage: list[ClassInfo] = [self]
        """Itself and its ancestors in the project, nearest first."""
        self.outside_bases: list[str] = []

    def inherit(self, base: Value | None, written: str) -> None:
        if isinstance(base, ClassRef):
            inherited = [ancestor for ancestor in base.cls.lineage if ancestor is not self]
            self.lineage = [ancestor for ancestor in self.lineage if ancestor not in inherited] + inherited
            self.outside_bases += base.cls.outside_bases
        else:
            self.outside_bases.append(base.name if isinstance(base, External) else written)

    @cached_property
    def framework(self) -> Framework | None:
        for base in self.outside_bases:
            for framework in FRAMEWORKS:
                if base.partition(".")[0] in framework.packages and base.rpartition(".")[2] in framework.bases:
                    return framework
        return None

    @cached_property
    def is_module(self) -> bool:
        if self.framework is not None:
            return self.framework.is_module
        return any(_MODEL_BASES.match(base) and not base.endswith("Parameter") for base in self.outside_bases)

    @property
    def is_autograd_function(self) -> bool:
        return any(base.startswith("torch.autograd.") and base.endswith("Function") for base in self.outside_bases)

    def method(self, name: str, after: Definition | None = None) -> tuple[Module, Definition] | None:
        ancestors = self.lineage
        if after is not None:
            definitions = [ancestor.definition for ancestor in ancestors]
            ancestors = ancestors[definitions.index(after) + 1 :] if after in definitions else []
        for ancestor in ancestors:
            if name in ancestor.definition.members:
                return ancestor.module, ancestor.definition.members[name]
        return None

    def methods(self) -> Iterator[tuple[Module, Definition]]:
        for ancestor in self.lineage:
            for member in ancestor.definition.members.values():
                if not member.is_class:
                    yield ancestor.module, member

    @cached_property
    def _assignments(self) -> dict[str, list[tuple[Module, Definition, int]]]:
        found: dict[str, list[tuple[Module, Definition, int]]] = {}
        for module, method in self.methods():
            for attribute, offset in _assigned_attributes(module, method):
                found.setdefault(attribute, []).append((module, method, offset))
        return found

    @cached_property
    def keeps_state(self) -> bool:
        """Whether a method other than its set-up stores something on the object, or registers a hook."""
        methods = ((module, method) for module, method in self.methods() if method.name not in _SETUP_METHODS)
        return any(
            _STORES.search(module.code, method.body, method.end) for module, method in methods if module is self.module
        )

    @cached_property
    def removes_something(self) -> bool:
        return self.mentions(r"\.remove\(\)")

    def assignments(self, attribute: str, in_setup: bool) -> list[tuple[Module, Definition, int]]:
        """Where the attribute is assigned, either in the methods that set an object up or in the others."""
        return [
            found for found in self._assignments.get(attribute, ()) if (found[1].name in _SETUP_METHODS) == in_setup
        ]

    def mentions(self, pattern: str) -> bool:
        expression = re.compile(pattern)
        return any(
            expression.search(ancestor.module.code, ancestor.definition.start, ancestor.definition.end)
            for ancestor in self.lineage
        )
