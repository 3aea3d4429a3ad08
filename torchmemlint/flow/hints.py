"""Evidence about an unknown value from how the surrounding code declares and uses it. Never from its name."""

from __future__ import annotations

import re
from functools import lru_cache

from torchmemlint.flow import operations
from torchmemlint.flow.project import Project
from torchmemlint.flow.run import Run
from torchmemlint.flow.values import ClassRef, External, Holder, Instance, Role, Value
from torchmemlint.syntax import ir
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition

_MODEL_TYPE = re.compile(r"torch\.(nn|jit)\.(?!\w*(Parameter|Loss))|(transformers|peft)\..*Model$|.*\.LightningModule$")
_USED_AS_MODEL = re.compile(
    rf"(?<![\w.])([\w.]+)\.(?:(?:eval|train)\(\s*\)|(?:{'|'.join(sorted(operations.MODULE_EVIDENCE - {'eval', 'train'}))})\()"
)
_FROZEN = re.compile(
    r"(?<![\w.])([\w.]+)\.(?:eval\(\)\.)?(?:requires_grad_\(\s*(?:requires_grad\s*=\s*)?False|freeze\(\)"
    r"|(?:named_)?parameters\(\s*\)\s*:\s*(?:[^\n]*\n\s*){0,2}?\w+\.(?:requires_grad(?:\s*=\s*|_\(\s*)False|detach_\())"
    r"|freeze\w*\(\s*([\w.]+)"
)


@lru_cache(maxsize=256)
def _usage(module: Module, start: int, end: int) -> tuple[frozenset[str], frozenset[str]]:
    """The dotted names that a range of code uses as models, and those that it freezes."""
    code = module.code[start:end]
    models = (
        frozenset(_USED_AS_MODEL.findall(code))
        if re.search(r"parameters\(|\.(eval|train|forward|named_)", code)
        else frozenset()
    )
    may_freeze = "requires_grad" in code or "freeze" in code or "detach_" in code
    return models, frozenset(first or second for first, second in _FROZEN.findall(code)) if may_freeze else frozenset()


def learn_from_use(holder: Holder, name: str, module: Module, scope: Definition | None, freezing: bool) -> None:
    """`freezing` is for a value whose set-up was not run, so that only the text can tell if it was frozen."""
    models, frozen = _usage(module, scope.start, scope.end) if scope else _usage(module, 0, len(module.code))
    holder.is_module |= name in models
    holder.frozen |= freezing and name in frozen


def is_used_as_model(name: str, module: Module, scope: Definition | None) -> bool:
    return name in (_usage(module, scope.start, scope.end) if scope else _usage(module, 0, len(module.code)))[0]


def learn_from_class(holder: Holder, instance: Instance, attribute: str) -> None:
    for ancestor in instance.cls.lineage:
        learn_from_use(holder, f"self.{attribute}", ancestor.module, ancestor.definition, not instance.initialised)


def annotated_types(project: Project, module: Module, function: Definition, parameter: str) -> list[Value]:
    """What a parameter's annotation admits. Containers of things count as nothing."""
    match = re.compile(rf"[(,]\s*{parameter}\s*:").search(module.code, function.header, function.body)
    if match is None:
        return []
    depth, end = 0, match.end()
    while end < function.body and (depth or module.code[end] not in ",=)"):
        depth += (module.code[end] in "[(") - (module.code[end] in "])")
        end += 1
    annotation = re.sub(r"(?:\w+\.)?(?:Optional|Union)\[", "", module.text[match.end() : end])
    if "[" in annotation:
        return []
    resolved = (project.resolve(module, name) for name in re.findall(r"[^\W\d][\w.]*", annotation))
    return [found for found in resolved if found is not None]


def is_model_type(annotation: Value) -> bool:
    if isinstance(annotation, ClassRef):
        return annotation.cls.is_module
    return isinstance(annotation, External) and _MODEL_TYPE.match(annotation.name) is not None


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
