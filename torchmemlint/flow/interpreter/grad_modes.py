"""What a decorator or a context manager does to grad mode."""

from __future__ import annotations

from torchmemlint.flow.semantics.operations import GRAD_OFF
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import External, GradMode, Instance, Value, options_of
from torchmemlint.index.classes import ClassInfo
from torchmemlint.index.symbols import Defined, Variable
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


def _is_a_manager_that_turns_it_off(cls: ClassInfo) -> bool:
    if any(last_name(base) in GRAD_OFF for base in cls.outside_bases):
        return True
    return cls.method("__enter__") is not None and any(turns_grad_off(found.definition) for found in cls.lineage)


def _of_alias(run: Run, decorator: ir.Expr) -> GradMode | None:
    """`@quiet()`, after `quiet = torch.inference_mode if is_new else torch.no_grad`."""
    alias = run.evaluate(decorator.func if type(decorator) is ir.Call else decorator)
    is_off = (
        last_name(each.name) in GRAD_OFF if type(each) is External else getattr(each, "enabled", True) is False
        for each in options_of(alias)
    )
    return GradMode(False) if any(is_off) else None


def of_manager(run: Run, value: Value, written: ir.Expr) -> GradMode | None:
    if type(value) is GradMode:
        return value
    if type(value) is Instance and _is_a_manager_that_turns_it_off(value.cls):
        return GradMode(False)
    return GradMode(False) if _is_named_off(run, ir.path_of(written).removesuffix("()")) else None


def of_decorators(run: Run, module: Module, function: ir.Function) -> GradMode | None:
    for decorator in function.decorators:
        name = ir.path_of(decorator).removesuffix("()")
        resolved = run.index.symbols.resolve(module, name)
        if isinstance(resolved, Defined):
            if turns_grad_off(resolved.definition):
                return GradMode(False)
        elif isinstance(resolved, Variable) and (mode := _of_alias(run, decorator)):
            return mode
        elif last_name(name := getattr(resolved, "name", name)) in (*GRAD_OFF, "enable_grad", "set_grad_enabled"):
            value = run.evaluate(decorator)
            return value if type(value) is GradMode else GradMode(last_name(name) not in GRAD_OFF)
        if _is_named_off(run, name):
            return GradMode(False)
    return None
