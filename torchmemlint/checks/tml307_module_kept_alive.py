"""TML307: a cache or a reference to itself keeps a module after its last use."""

from __future__ import annotations

import re
from collections.abc import Iterator

from torchmemlint.checks.candidates import Candidate, finding, in_checked_file, quoted, span_of
from torchmemlint.flow import hints, usage
from torchmemlint.flow.project import Project
from torchmemlint.flow.reach import class_of
from torchmemlint.flow.run import Run
from torchmemlint.flow.values import External, Func, Instance, Partial, Value
from torchmemlint.syntax import ir
from torchmemlint.syntax.outline import Definition

_CACHES = ("functools.lru_cache", "functools.cache")


def check_outline(project: Project) -> Iterator[Candidate]:
    module = project.checked
    if "functools" not in module.code:
        return
    for function in module.outline.definitions:
        for decorator in function.decorators if not function.is_class else ():
            resolved = project.resolve(module, decorator)
            if (
                isinstance(resolved, External)
                and resolved.name in _CACHES
                and (kept := _cached_model(project, function))
            ):
                start = module.code.rindex("@", 0, module.code.index(decorator, function.start))
                line = ir.Node(
                    start, module.logical_line(start)[0] + len(module.code[slice(*module.logical_line(start))].rstrip())
                )
                found = finding(
                    "TML307",
                    "warning",
                    module,
                    line,
                    f"The cache on `{function.name}` keeps {kept} that it is called with.",
                    "The module's parameters, gradients and buffers stay after every other reference is gone.",
                    "Keep the result on the module, or key the cache on plain values.",
                )
                yield Candidate(line, found)


def _cached_model(project: Project, function: Definition) -> str | None:
    module = project.checked
    cls = class_of(project, module, function)
    if cls and cls.is_module and not {"staticmethod", "classmethod"} & set(function.decorators):
        return f"the `{cls.definition.name}` objects"
    for name in re.findall(r"[(,]\s*(\w+)", module.code[function.header : function.body]):
        is_annotated = any(
            hints.is_model_type(found) for found in hints.annotated_types(project, module, function, name)
        )
        if is_annotated or usage.is_used_as_model(name, module, function):
            return f"the `{name}` arguments"
    return None


def _refers_to(value: Value, instance: Instance) -> bool:
    if isinstance(value, Partial):
        return _refers_to(value.callee, instance) or instance in value.positional
    if not isinstance(value, Func):
        return False
    is_lambda = (
        isinstance(value.source, ir.Function) and value.closure is not None and value.closure.receiver is instance
    )
    return value.receiver is instance or (
        is_lambda and re.search(r"\bself\b", value.module.code_of(value.source)) is not None
    )


def check(run: Run) -> Iterator[Candidate]:
    reported = set()
    for write in run.events.attribute_writes:
        owner = write.holder
        if not isinstance(owner, Instance) or owner.cls in reported or not _refers_to(write.value, owner):
            continue
        holds_tensors = owner.is_module or any(
            base.startswith("torch.distributions.") for base in owner.cls.outside_bases
        )
        place = in_checked_file(run, write.place)
        if (
            holds_tensors
            and place is not None
            and place.function is not None
            and place.function.name == "__init__"
            and write.place.time < run.finished
        ):
            reported.add(owner.cls)
            yield Candidate(
                write.target,
                finding(
                    "TML307",
                    "note",
                    place.module,
                    span_of(place),
                    f"{quoted(write.place, write.target)} refers back to the object that holds it.",
                    "The object and its tensors are freed only when the cycle collector next runs, not when it "
                    "is dropped.",
                    "Look the method up when it is called, or hold it through `weakref.WeakMethod`.",
                ),
            )
