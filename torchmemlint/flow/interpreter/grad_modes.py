"""What a decorator or a context manager does to grad mode."""

from __future__ import annotations

from torchmemlint.flow.semantics.operations import GRAD_OFF
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import GradMode, Instance, Value
from torchmemlint.index.symbols import Defined
from torchmemlint.syntax import ir
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition, last_name


def is_declared(run: Run, declared: tuple[str, ...], written: str) -> bool:
    """Whether the configuration lists a name, as it is written or as it was imported."""
    if not declared or not written:
        return False
    first, dot, rest = written.partition(".")
    imported = run.stack.frame.module.outline.imports.get(first)
    full = f"{imported.module}{'.' + imported.member if imported.member else ''}{dot}{rest}" if imported else written
    return any(name == entry or name.endswith(f".{entry}") for entry in declared for name in (written, full))


def turns_grad_off(definition: Definition) -> bool:
    """Anywhere in it, which for a decorator or a context manager means around the code that it wraps."""
    return any(
        any(last_name(path) in GRAD_OFF for path in (*inner.usage.calls, *inner.usage.reads))
        or any(last_name(path) == "set_grad_enabled" for path in inner.usage.switched_off)
        for inner in definition.with_inner()
    )


def _is_named_off(run: Run, name: str) -> bool:
    return any(word in last_name(name) for word in GRAD_OFF) or is_declared(
        run, run.options.declarations.no_grad_contexts, name
    )


def of_manager(run: Run, value: Value, written: ir.Expr) -> GradMode | None:
    if isinstance(value, GradMode):
        return value
    is_own = isinstance(value, Instance) and value.cls.method("__enter__") is not None
    if is_own and isinstance(value, Instance) and any(turns_grad_off(found.definition) for found in value.cls.lineage):
        return GradMode(False)
    return GradMode(False) if _is_named_off(run, ir.path_of(written).removesuffix("()")) else None


def of_decorators(run: Run, module: Module, function: ir.Function) -> GradMode | None:
    for decorator in function.decorators:
        name = ir.path_of(decorator).removesuffix("()")
        resolved = run.index.symbols.resolve(module, name)
        if isinstance(resolved, Defined):
            if turns_grad_off(resolved.definition):
                return GradMode(False)
        elif last_name(name := getattr(resolved, "name", name)) in (*GRAD_OFF, "enable_grad", "set_grad_enabled"):
            value = run.evaluate(decorator)
            return value if isinstance(value, GradMode) else GradMode(last_name(name) not in GRAD_OFF)
        if _is_named_off(run, name):
            return GradMode(False)
    return None
