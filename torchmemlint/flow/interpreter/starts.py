"""Where the analysis of a file starts, and which code elsewhere runs it. A start never limits what a run can follow."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from torchmemlint.flow.semantics import evidence, kinds, operations
from torchmemlint.flow.semantics.frameworks import (
    EVERY_BATCH,
    EVERY_REQUEST,
    has_backward,
    is_handler,
    step_of,
)
from torchmemlint.flow.semantics.reach import Reach, draws_samples, packages_of
from torchmemlint.flow.state.run import Start, Step
from torchmemlint.index.classes import ClassInfo, keeps_something
from torchmemlint.index.project import Index, Site, callers_first
from torchmemlint.index.symbols import Defined
from torchmemlint.model.options import Declarations
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition, last_name


def _has_look_alike(module: Module, scope: Definition | None) -> bool:
    """Among the imports that the scope sees is Paddle or MLX, say, and nothing of torch's."""
    packages = module.outline.top_level_packages
    while scope is not None:
        packages |= scope.usage.packages()
        scope = scope.parent
    return packages.isdisjoint(operations.TORCH_PACKAGES) and not packages.isdisjoint(operations.LOOK_ALIKE_PACKAGES)


def _entry_to(cls: ClassInfo, inherited: Defined) -> Defined:
    """The override that wraps a base's method, as one that only adds `no_grad` does; else the method itself."""
    name = inherited.definition.name
    override = cls.method(name)
    return override if override and f"super().{name}" in override.definition.usage.calls else inherited


class Starts:
    def __init__(self, reach: Reach, declared: Declarations) -> None:
        self._reach, self._declared = reach, declared
        self._index: Index = reach.index

    def own(self) -> Iterator[Start]:
        """The module's statements, then its functions, callers first, so that each is seen with its callers' facts."""
        module = self._index.checked
        if self._is_other_framework(module):
            return
        if module.outline.statements and self._may_matter(Site(module, None)) and not _has_look_alike(module, None):
            yield Start(module, None)
        functions = [definition for definition in module.outline.definitions if not definition.is_class]
        for function in callers_first(functions):
            step = self._step_of(module, function)
            if (step is not None or self._may_matter(Site(module, function))) and not _has_look_alike(module, function):
                yield Start(module, function, step=step)

    def shows_a_model(self, start: Start) -> bool:
        """Whether it plainly trains or loops over a model, so that a first look would be a waste."""
        module, root = start.module, start.root
        if root is None or start.step is not None or has_backward(root.usage.calls):
            return True
        cls = self._index.class_of(module, root)
        if root.name == "forward" and cls is not None and kinds.has_effects(cls):
            return True
        has_model = any(evidence.is_model_parameter(self._index, module, root, name) for name in root.parameters)
        return (has_model or draws_samples(root.usage)) and self.loops_over_a_model(start)

    def loops_over_a_model(self, start: Start) -> bool:
        usage = start.module.outline.usage_of(start.root)
        return self._reach.calls_model(Site(start.module, start.root), usage.loop_calls)

    def callers(self, home: Module, function: Definition, beyond: tuple[Defined, ...] = ()) -> Iterator[Start]:
        """`beyond` has the functions that this one is looked at for."""
        cls = self._index.class_of(home, function)
        for module, caller in self._index.callers(home, function):
            is_inherited = cls is not None and self._index.class_of(module, caller) in cls.lineage
            if cls is not None and caller is not None and is_inherited:
                module, caller = _entry_to(cls, Defined(module, caller))
            step = self._step_of(module, caller) if caller else None
            yield Start(module, caller, cls if is_inherited else None, (Defined(home, function), *beyond), step)

    def subclasses(self, start: Start) -> Iterator[Start]:
        """The same method, on the subclasses that fill in what it leaves open."""
        cls = self._index.class_of(start.module, start.root)
        for subclass in self._index.subclasses(cls) if cls and start.root else ():
            if start.root and subclass.method(start.root.name) == (start.module, start.root):
                yield Start(start.module, start.root, subclass, step=start.step)

    def training_loops(self) -> list[Start]:
        """Those of other files that reach a method which keeps something: a base class's, or one with callbacks."""
        module = self._index.checked
        sought: dict[Start, tuple[Defined, ...]] = {}
        for method in module.outline.definitions:
            for start in self.callers(module, method) if len(method.parameters) > 1 and keeps_something(method) else ():
                if start.module is not module and self._reach.trains(start.module, start.root):
                    loop = replace(start, sought=())
                    sought[loop] = sought.get(loop, ()) + start.sought
        return [replace(loop, sought=methods) for loop, methods in sought.items()]

    def _is_other_framework(self, module: Module) -> bool:
        """It imports NumPy or Keras, say, and neither it nor what imports it has torch."""
        if packages_of(module).isdisjoint(operations.OTHER_ARRAY_PACKAGES) or self._reach.has_torch(module):
            return False
        calls = (last_name(path) for _, usage in module.outline.scopes() for path in usage.calls)
        is_torch_like = any(
            name in ("backward", "zero_grad", "cuda", "detach", *operations.HOOK_KINDS) for name in calls
        )
        return not (is_torch_like or any(map(self._reach.has_torch, self._index.importers(module))))

    def _may_matter(self, site: Site) -> bool:
        """A scope that only computes a result keeps nothing, and neither does one that has nothing to do with torch."""
        reach = self._reach
        return reach.touches_torch(site) and not reach.only_computes(site) and not reach.only_hands_on(site)

    def _step_of(self, module: Module, function: Definition) -> Step | None:
        """How the function is called, where that is on every batch or by a framework."""
        qualified = f"{function.parent.name}.{function.name}" if function.parent else function.name
        for entries, trains in ((self._declared.train_steps, True), (self._declared.eval_steps, False)):
            if any(f".{entry}".endswith(f".{qualified}") or entry == function.name for entry in entries):
                return Step(grad=trains, backpropagates_result=trains)
        cls = self._index.class_of(module, function)
        if cls is None and is_handler(module.outline, function):
            return EVERY_REQUEST if self._reach.has_torch(module) else None
        if cls is not None and (step := step_of(cls, function)) is not None:
            return step
        usage = function.usage
        if not function.parameters or not has_backward(usage.calls - usage.loop_calls):
            return None
        return EVERY_BATCH if any(path.endswith(".step") for path in usage.calls) else None
