"""Evidence about an unknown value from how the surrounding code declares and uses it. Never from its name."""

from __future__ import annotations

import re
from functools import lru_cache

from torchmemlint.flow.project import Project
from torchmemlint.flow.run import Run
from torchmemlint.flow.usage import learn_from_use
from torchmemlint.flow.values import ClassRef, External, Holder, Instance, Role, Value
from torchmemlint.syntax import ir
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition

_ANNOTATED = re.compile(r"[(,]\s*(\w+)\s*:")
_MODEL_TYPE = re.compile(r"torch\.(nn|jit)\.(?!\w*(Parameter|Loss))|(transformers|peft)\..*Model$|.*\.LightningModule$")


def learn_from_class(holder: Holder, instance: Instance, attribute: str) -> None:
    for ancestor in instance.cls.lineage:
        learn_from_use(holder, f"self.{attribute}", ancestor.module, ancestor.definition, not instance.initialised)


def annotated_types(project: Project, module: Module, function: Definition, parameter: str) -> list[Value]:
    """What a parameter's annotation admits. Containers of things count as nothing."""
    resolved = (project.resolve(module, name) for name in _annotations(module, function).get(parameter, ()))
    return [found for found in resolved if found is not None]


@lru_cache(maxsize=256)
def _annotations(module: Module, function: Definition) -> dict[str, list[str]]:
    """The names in each parameter's annotation."""
    found: dict[str, list[str]] = {}
    for match in _ANNOTATED.finditer(module.code, function.header, function.body):
        depth, end = 0, match.end()
        while end < function.body and (depth or module.code[end] not in ",=)"):
            depth += (module.code[end] in "[(") - (module.code[end] in "])")
            end += 1
        annotation = re.sub(r"(?:\w+\.)?(?:Optional|Union)\[", "", module.text[match.end() : end])
        found.setdefault(match[1], [] if "[" in annotation else re.findall(r"[^\W\d][\w.]*", annotation))
    return found


def is_model_type(annotation: Value) -> bool:
    if isinstance(annotation, ClassRef):
        return annotation.cls.is_module
    return isinstance(annotation, External) and _MODEL_TYPE.match(annotation.name) is not None


def takes_model(project: Project, module: Module, function: Definition) -> bool:
    types = (annotated_types(project, module, function, parameter) for parameter in _annotations(module, function))
    return any(is_model_type(found) for admitted in types for found in admitted)


def unknown_parameter(run: Run, module: Module, function: Definition | None, name: str, at: ir.Node) -> Value:
    types = annotated_types(run.project, module, function, name) if function else []
    if len(types) == 1 and isinstance(types[0], ClassRef) and not types[0].cls.is_module:
        return Instance(time=run.tick(), born=run.iterations, cls=types[0].cls, is_foreign=True)
    data = run.unknown(at, is_foreign=True)
    names = [found.name for found in types if isinstance(found, External)]
    data.is_module = any(is_model_type(found) for found in types)
    data.is_tensor = len(types) == 1 and any(re.match(r"torch\..*(Tensor|Parameter)$", name) for name in names)
    if any(name.endswith("DataLoader") for name in names):
        data.role = Role.LOADER
    if function is not None:
        learn_from_use(data, name, module, function, freezing=False)
    return data
