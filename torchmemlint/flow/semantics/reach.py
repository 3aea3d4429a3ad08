"""What calling a function could lead to, told from the index alone. It errs towards yes.

It chooses which functions are worth entering, so that the code of tokenizers, converters and settings is never parsed.
"""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache

from torchmemlint.flow.semantics import evidence, kinds, operations, pipelines
from torchmemlint.flow.semantics.frameworks import BACKWARD_METHODS, framework_of, has_backward
from torchmemlint.index.classes import ADDING, REMOVING, SETUP_METHODS, ClassInfo, keeps_something, own_path
from torchmemlint.index.project import Index, Site
from torchmemlint.index.symbols import Defined, Outside, Symbol, Variable
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition, Usage, is_under, last_name, steps_of

_BUILTINS = frozenset(dir(builtins))
_PYTHON_METHODS = frozenset(name for kind in (str, list, dict, set) for name in dir(kind)) - {"update", "encode"}
_ORDINARY_METHODS = operations.KNOWN | operations.MODULE_METHODS | _PYTHON_METHODS
_MEMORY_METHODS = (
    operations.MODULE_EVIDENCE
    | REMOVING
    | {*operations.HOOK_KINDS, "zero_grad", "requires_grad_", "load_state_dict", "reset"}
)
_TORCH_ATTRIBUTES = (
    (_MEMORY_METHODS - REMOVING) | operations.ONLY_ON_TENSORS | {"data", "grad", "cuda", "to", "state_dict"}
)
_MODELLED_PACKAGES = operations.TORCH_PACKAGES | {"gc", "matplotlib", "collections", "itertools"}
_COMPUTING = ("torch.nn.functional.", "torch.distributed.", "torch.is_", "torch.device", "torch.cuda.is_")
_VALUE_MAKERS = (
    *(f"torch.{part}." for part in ("nn", "jit", "cuda", "distributed", "distributions", "linalg", "fft", "special")),
    *(f"torch.{part}." for part in ("amp", "backends", "compiler", "testing", "_C", "_dynamo", "_utils")),
    *("torchvision.transforms.", "torchvision.ops.", "collections.", "itertools."),
)
_HANDLING = {
    *BACKWARD_METHODS,
    *operations.HOOK_KINDS,
    "zero_grad",
    "grad",
    "eval",
    "load_state_dict",
    "state_dict",
    "update",
}
_LOADING = frozenset({"load_checkpoint", "_load_checkpoint", "resume_or_load", "load_file"})
_CALLING = frozenset(
    {"map", "starmap", "imap", "imap_unordered", "submit", "apply_async", "run_in_executor", "to_thread", "Thread"}
    | {"progress_apply"}
)
_FOLDING = ("reduce", "functools.reduce")
_IMPLICIT = ("__post_init__", "__iter__", "__next__", "__getitem__", "__missing__", "__init__")
_DRAWING = frozenset({"randn", "randn_like", "multinomial", "Categorical"})
_MOVES = ("to", "cuda")
_CALLS_OF_A_GETTER = 1
"""A function with no more costs next to nothing, and mostly hands on an object that does matter."""
_SIZE_OF_A_STUB = 3
_PASSES = BACKWARD_METHODS | operations.ENCODING_METHODS | {"forward", "generate", *pipelines.ENCODING_TEXT}
_DENOISING = frozenset({"set_timesteps", "retrieve_timesteps", "scale_model_input"})


class Reach:
    def __init__(self, index: Index) -> None:
        self.index = index
        self._runs_model: dict[Definition, bool] = {}
        self._bearing: dict[Definition, bool] = {}
        self._names: dict[Definition, frozenset[str]] = {}
        self._does_more: dict[Definition, bool] = {}
        self._acts: dict[Definition, bool] = {}
        self._trains: dict[Definition, bool] = {}
        self._has_torch: dict[Module, bool] = {}

    def runs_model(self, module: Module, function: Definition) -> bool:
        """Whether a call of it may run a forward or a backward pass, at any depth."""
        site = Site(module, function)
        return _once(
            self._runs_model, function, lambda: self.calls_model(site, function.usage.calls) or self._maps_a_model(site)
        )

    def _maps_a_model(self, site: Site) -> bool:
        """As `map(score, batches)` and `pool.submit(net, x)` do, which run it without a call that names it."""

        def is_model(path: str) -> bool:
            if (callee := self.callee(site, path)) is not None:
                return self.runs_model(*callee)
            return site.scope is not None and evidence.is_model_parameter(self.index, site.module, site.scope, path)

        return _calls_for_it(site) and any(map(is_model, sorted(site.module.outline.usage_of(site.scope).reads)))

    def calls_model(self, site: Site, paths: Iterable[str]) -> bool:
        return any(self._is_model_call(site, path) for path in sorted(paths))

    def trains(self, module: Module, scope: Definition | None) -> bool:
        """Whether it backpropagates, itself or through a function that it calls by name."""

        def answer() -> bool:
            calls = module.outline.usage_of(scope).calls
            callees = (self.callee(Site(module, scope), path) for path in sorted(calls))
            return has_backward(calls) or any(self.trains(*found) for found in callees if found)

        return answer() if scope is None else _once(self._trains, scope, answer)

    def has_bearing(self, module: Module, function: Definition) -> bool:
        """Whether it names anything of torch's, changes its object or builds one of the project's, at any depth."""

        def answer() -> bool:
            usage, site = function.usage, Site(module, function)
            changes = (*usage.writes, *usage.drops, *(path for path in usage.commands if last_name(path) in REMOVING))
            awaits_items = any(last_name(path) == "get" for path in usage.loop_calls & usage.bare_calls)
            if function.children or awaits_items or len(usage.calls) <= _CALLS_OF_A_GETTER:
                return True
            return any(own_path(function, path) or path in usage.declared for path in changes) or any(
                self._has_bearing(site, path) for path in sorted(usage.calls)
            )

        return _once(self._bearing, function, answer)

    def shared_names(self, module: Module, function: Definition) -> frozenset[str]:
        """The attributes and outer variables that it uses, itself or through the functions that it calls by name."""
        if function not in self._names:
            self._names[function] = frozenset()  # Ends recursion.
            usage = function.usage
            own = {*function.parameters, *usage.writes} - usage.declared
            names = {
                name for path in usage.paths() for index, name in enumerate(steps_of(path)) if index or name not in own
            }
            callees = (self.callee(Site(module, function), path) for path in sorted(usage.calls))
            self._names[function] = frozenset(names).union(*(self.shared_names(*found) for found in callees if found))
        return self._names[function]

    def touches_torch(self, site: Site) -> bool:
        """Whether the scope itself may run a model, or names anything that the semantics know of."""
        usage = site.module.outline.usage_of(site.scope)
        cls = self.index.class_of(*site)
        changes_its_object = site.scope is not None and (
            any("." in path for path in usage.writes) or "super().__init__" in usage.calls
        )
        if (
            cls
            and changes_its_object
            and any(base.partition(".")[0] in operations.TORCH_PACKAGES for base in cls.outside_bases)
        ):
            return True
        if not _LOADING.isdisjoint(map(last_name, usage.calls)):
            return True
        if not _TORCH_ATTRIBUTES.isdisjoint(_attributes_in(site)):
            return True
        packages = {
            self.index.symbols.outside_name(site.module, steps_of(path)[0], site.scope).partition(".")[0]
            for path in usage.calls
        }
        return (
            not packages.isdisjoint(_MODELLED_PACKAGES)
            or self.calls_model(site, usage.calls)
            or self._maps_a_model(site)
            or _steps_with_a_closure(self.index, site)
            or self._feeds_a_parameter(site)
        )

    def _feeds_a_parameter(self, site: Site) -> bool:
        """A loop samples or puts something on the device, and calls a method of what the function was given."""
        module, scope = site
        calls = sorted(module.outline.usage_of(scope).loop_calls)
        given = (path for path in calls if scope is not None and steps_of(path)[0] in scope.parameters)
        if not any("." in path and last_name(path) not in _ORDINARY_METHODS for path in given):
            return False
        if draws_samples(module.outline.usage_of(scope)):
            return True
        callees = (self.callee(site, path) for path in calls)
        return any(last_name(path) in _MOVES for path in calls) or any(
            it and only_moves(it.definition) for it in callees
        )

    def only_computes(self, site: Site) -> bool:
        """Whether all that it does is arithmetic and building layers, itself and through this file's functions."""

        def does_more() -> bool:
            return self._acts_itself(site) or any(self._busy_callees(site))

        return not (does_more() if site.scope is None else _once(self._does_more, site.scope, does_more))

    def only_hands_on(self, site: Site) -> bool:
        """It gives settings to one function of its file that loops over no model, as a model zoo's entries do."""
        if site.scope is None or site.scope.receiver or self._acts_itself(site):
            return False
        resolved = (self.index.symbols.resolve(site.module, path, site.scope) for path in site.scope.usage.calls)
        if any(_makes_objects(symbol) for symbol in resolved):
            return False
        busy = list(self._busy_callees(site))
        usage = site.scope.usage
        gives_nothing = (
            len(usage.calls) == 1 and usage.calls == usage.bare_calls & usage.commands and not usage.has_loop
        )
        return len(busy) == 1 and (gives_nothing or not self._loops_over_a_model(Site(*busy[0]), set()))

    def main_of(self, module: Module) -> Definition | None:
        """The one function that a script's own statements leave all their work to."""
        site, usage = Site(module, None), module.outline.usage
        busy = [each.definition for each in self._busy_callees(site)]
        is_looped = self.calls_model(site, usage.loop_calls)
        return busy[0] if len(busy) == 1 and not is_looped and busy[0].name in usage.commands else None

    def _loops_over_a_model(self, site: Site, seen: set[Site]) -> bool:
        seen.add(site)
        inner = (callee for each in self._busy_callees(site) if (callee := Site(*each)) not in seen)
        is_own = self.calls_model(site, site.module.outline.usage_of(site.scope).loop_calls)
        return is_own or any(self._loops_over_a_model(callee, seen) for callee in inner)

    def _acts_itself(self, site: Site) -> bool:
        def answer() -> bool:
            return (
                self._handles_memory(site)
                or self._uses_model(site)
                or _calls_for_it(site)
                or _steps_with_a_closure(self.index, site)
                or self._feeds_a_parameter(site)
            )

        return answer() if site.scope is None else _once(self._acts, site.scope, answer)

    def _busy_callees(self, site: Site) -> Iterator[Defined]:
        """Those of its own file that do more than compute."""
        callees = (self.callee(site, path) for path in sorted(site.module.outline.usage_of(site.scope).calls))
        return (each for each in callees if each and each.module is site.module and not self.only_computes(Site(*each)))

    def _handles_memory(self, site: Site) -> bool:
        module, scope = site
        usage, cls = module.outline.usage_of(scope), self.index.class_of(*site)
        if usage.has_handler or usage.has_del or (cls is not None and kinds.is_autograd_function(cls)):
            return True
        if not _LOADING.isdisjoint(map(last_name, usage.calls)):
            return True
        if not _HANDLING.isdisjoint(_attributes_in(site)):
            return True
        if cls is not None and scope is not None and not kinds.is_model_class(cls) and _takes_in(scope):
            return True
        changes_storage = (
            path.endswith(".data") or (path.endswith("[]") and f"{path}.to" in usage.calls) for path in usage.writes
        )
        if any(changes_storage) or self._hands_on_itself(site):
            return True
        names = (self.index.symbols.outside_name(module, path, scope) for path in usage.calls)
        return any(name.partition(".")[0] in _MODELLED_PACKAGES and not _only_makes_values(name) for name in names)

    def _hands_on_itself(self, site: Site) -> bool:
        """As in `self.act = self.relu` and `self.act = lambda x: self.relu(x)`, which make a cycle."""
        scope, cls = site.scope, self.index.class_of(*site)
        if scope is None or not (
            any("." in path for path in scope.usage.writes) or "super().__init__" in scope.usage.calls
        ):
            return False
        if (
            scope.name == "__init__"
            and scope.receiver in scope.usage.reads
            and "super" not in scope.usage.calls - scope.usage.bare_calls
        ):
            return True
        methods = (cls.method(own_path(scope, path) or "") for path in scope.usage.reads) if cls else ()
        return (
            bool(scope.children)
            or scope.usage.has_lambda
            or "partial" in map(last_name, scope.usage.calls)
            or any(
                not any(name.endswith("property") for name in found.definition.decorators) for found in methods if found
            )
        )

    def _uses_model(self, site: Site) -> bool:
        """A model's own method that calls each layer once and keeps nothing is part of a pass, and no use of one."""
        scope, cls = site.scope, self.index.class_of(*site)
        usage = site.module.outline.usage_of(scope)
        if scope is None or cls is None or not kinds.is_model_class(cls) or framework_of(cls):
            calls = (path for path in usage.calls if path in usage.loop_calls or not self._only_delegates(site, path))
            return self.calls_model(site, calls)
        if scope.name == "__init__":
            return usage.has_open_loop and any(self._is_at_hand(site, path) for path in sorted(usage.loop_calls))
        fresh = self._fresh_variables(site.module, scope)
        commands = [path for path in usage.commands if "." not in path or steps_of(path)[0] not in fresh]
        written = (path for path in (*usage.writes, *usage.updates) if not path.isidentifier())
        changes = any(steps_of(path)[0] not in fresh for path in written) or usage.declared
        keeps = bool(changes) or any(path.endswith("_") or last_name(path) in ADDING for path in commands)
        if scope.name == "forward":
            has_a_teacher = any(f"{path}.eval" in cls.calls for path in usage.calls if path.startswith("self."))
            return bool(keeps or has_a_teacher or any(self.callee(site, path) is None for path in commands))
        if usage.has_open_loop and self.calls_model(site, usage.loop_calls):
            return True
        if f"self.{scope.name}" in cls.calls or "forward" in scope.name:
            return keeps
        unresolved = (path for path in usage.calls - usage.commands if self.callee(site, path) is None)
        return keeps_something(scope) or self.calls_model(site, unresolved)

    def _is_at_hand(self, site: Site, path: str) -> bool:
        """Of a call in a model's constructor: it runs a model that is there already, where most calls build a layer."""
        module, scope = site
        first = steps_of(path)[0]
        if scope is None or path in scope.usage.commands:
            return False
        is_model = first == scope.receiver or evidence.is_model_parameter(self.index, module, scope, first)
        return is_model and self._is_model_call(site, path)

    def _fresh_variables(self, module: Module, method: Definition) -> set[str]:
        """Those whose objects this call made, so that a change to them keeps nothing."""
        usage = method.usage
        own = usage.writes.keys() - usage.aliases - method.parameters.keys() - usage.declared
        if own.isdisjoint(steps_of(path)[0] for path in (*usage.writes, *usage.commands) if not path.isidentifier()):
            return own
        results = (path for path in sorted(usage.calls - usage.commands) if path in usage.bare_calls or "." in path)
        getters = (self.callee(Site(module, method), path) for path in results)
        return own & usage.drops if any(found and not self.runs_model(*found) for found in getters) else own

    def _only_delegates(self, site: Site, path: str) -> bool:
        """Of a call outside loops: it names a function, whose own check covers it unless it is given code to call."""
        callee, scope = self.callee(site, path), site.scope
        if callee is None or scope is None or scope.children or scope.usage.has_lambda:
            return False
        if callee.module is not site.module and callee.definition.receiver is not None:
            return False  # A base class's loop calls back into this file.
        return not any(self.callee(site, handed_on) for handed_on in scope.usage.reads)

    def _has_bearing(self, site: Site, path: str) -> bool:
        if last_name(path) in _MEMORY_METHODS:
            return True
        if (callee := self.callee(site, path)) is not None:
            return self.has_bearing(*callee)
        symbol = self.index.symbols.resolve(site.module, path, site.scope)
        if isinstance(symbol, Outside):
            is_arithmetic = last_name(symbol.name) in operations.KNOWN or symbol.name.startswith(_COMPUTING)
            return symbol.name.partition(".")[0] in _MODELLED_PACKAGES and not is_arithmetic
        return isinstance(symbol, Defined)

    def has_torch(self, module: Module) -> bool:
        """Whether it imports torch or a library built on it, itself or through the project's other files."""
        if module not in self._has_torch:
            reached, found = [module], False
            for each in reached:
                if found := self._has_torch.get(each) or not packages_of(each).isdisjoint(operations.TORCH_PACKAGES):
                    break
                reached += [other for other in dict.fromkeys(self.index.imported_modules(each)) if other not in reached]
            self._has_torch.update(dict.fromkeys([module] if found else reached, found))
        return self._has_torch[module]

    def callee(self, site: Site, path: str) -> Defined | None:
        """The project's function that a call names outright: `helper()`, `utils.helper()`, `self.helper()`."""
        module, scope = site
        first, _, name = path.partition(".")
        is_own = name and scope is not None and first in (scope.receiver, "super()")
        if is_own and (cls := self.index.class_of(module, scope)) is not None:
            found = cls.method(name, cls.definition if first == "super()" else None)
        else:
            symbol = self.index.symbols.resolve(module, path, scope)
            found = symbol if type(symbol) is Defined else None
        return found if found is not None and not found.definition.is_class else None

    def _is_model_call(self, site: Site, path: str) -> bool:
        receiver, _, name = path.rpartition(".")
        if name in _PASSES or name in _DENOISING or pipelines.names_a_model(receiver, name):
            return True
        if receiver and name in _ORDINARY_METHODS and receiver not in ("self", "super()"):
            return name == "train" and self._is_method_that_runs_model(site, name)
        if (callee := self.callee(site, path)) is not None:
            return self.runs_model(*callee) or any(self.runs_model(*each) for each in self._filling_in(callee))
        if (method := _method_around(site.scope, steps_of(path)[0])) is not None:
            return self._is_model_call(Site(site.module, method), path)
        cls = self.index.class_of(*site)
        if cls is not None and site.scope is not None and steps_of(path)[0] == site.scope.receiver:
            return self._is_own_model_call(cls, path)
        first = self.index.symbols.resolve(site.module, steps_of(path)[0], site.scope)
        if isinstance(first, Outside):
            return ".".join([first.name, *steps_of(path)[1:]]) in operations.MODEL_RUNNERS
        if first is not None and not isinstance(first, Variable):
            return self._runs_a_model_unasked(site, first)
        if not receiver:
            return name not in _BUILTINS  # A variable is called.
        is_given = site.scope is not None and evidence.is_model_parameter(self.index, site.module, site.scope, receiver)
        return is_given or receiver in evidence.models_in(*site) or self._is_method_that_runs_model(site, name)

    def _runs_a_model_unasked(self, site: Site, built: Symbol) -> bool:
        """A script builds one of its own classes, which runs a model as it is made, indexed or gone through."""
        if site.scope is not None or not isinstance(built, Defined) or built.module is not site.module:
            return False
        cls = self.index.class_info(*built) if built.definition.is_class else None
        methods = map(cls.method, _IMPLICIT) if cls and not kinds.is_model_class(cls) else ()
        return any(self.runs_model(*method) for method in methods if method)

    def _filling_in(self, method: Defined) -> Iterator[Defined]:
        """What subclasses put in the place of an abstract method."""
        usage, cls = method.definition.usage, self.index.class_of(*method)
        is_abstract = "NotImplementedError" in usage.reads | usage.calls or any(
            name.endswith("abstractmethod") for name in method.definition.decorators
        )
        subclasses = self.index.subclasses(cls) if cls and is_abstract and usage.size <= _SIZE_OF_A_STUB else ()
        return (found for each in subclasses if (found := each.method(method.definition.name)))

    def _is_own_model_call(self, cls: ClassInfo, path: str) -> bool:
        steps = steps_of(path)
        if steps[-1] in operations.MODULE_METHODS:
            return False
        if len(steps) <= 2 or kinds.is_model_class(cls) or framework_of(cls):
            return True
        models = (model for found in cls.lineage for model in evidence.models_in(found.module, found.definition))
        return any(is_under(model, f"self.{steps[1]}") for model in models)

    def _is_method_that_runs_model(self, site: Site, name: str) -> bool:
        """Of one of the classes that the file defines or that the scope builds."""
        module, scope = site
        built = (self.index.symbols.resolve(module, path, scope) for path in module.outline.usage_of(scope).calls)
        own = (Defined(module, found) for found in module.outline.members.values() if name in found.members)
        classes = (found for found in (*own, *built) if isinstance(found, Defined) and found.definition.is_class)
        methods = (self.index.class_info(*found).method(name) for found in classes)
        return any(self.runs_model(*method) for method in methods if method)


@lru_cache(maxsize=1024)
def _attributes_in(site: Site) -> frozenset[str]:
    paths = site.module.outline.usage_of(site.scope).paths()
    return frozenset().union(*[steps_of(path)[1:] for path in paths if "." in path])


def _method_around(scope: Definition | None, name: str) -> Definition | None:
    """For an inner function, the method whose `self` it means by this name."""
    while scope is not None and name not in scope.parameters and (scope := scope.parent) is not None:
        if scope.receiver == name:
            return scope
    return None


def _makes_objects(callee: Symbol | None) -> bool:
    if isinstance(callee, Outside):
        return callee.name.partition(".")[0] in operations.TORCH_PACKAGES
    return isinstance(callee, Defined) and callee.definition.is_class


def _calls_for_it(site: Site) -> bool:
    """It hands a function to something that calls it."""
    calls = site.module.outline.usage_of(site.scope).calls
    names = set(map(last_name, calls))
    is_applied = "apply" in names and any(path.endswith("[].apply") for path in calls)
    return is_applied or not names.isdisjoint(_CALLING) or not calls.isdisjoint(_FOLDING)


def _steps_with_a_closure(index: Index, site: Site) -> bool:
    """`self.optimizer.step(self.closure)`."""
    scope, cls = site.scope, index.class_of(*site)
    if scope is None or cls is None or "step" not in map(last_name, scope.usage.calls - scope.usage.bare_calls):
        return False
    handed_on = (cls.method(own_path(scope, path) or "") for path in scope.usage.reads)
    return any(has_backward(method.definition.usage.calls) for method in handed_on if method)


@lru_cache(maxsize=4096)
def only_moves(function: Definition) -> bool:
    """It puts tensors on the device, and computes nothing from them."""
    names = {last_name(path) for path in function.usage.calls if "." in path}
    computing = (names & operations.KNOWN) - operations.CONVERSIONS - {"from_numpy", "as_tensor", "tensor"}
    return not names.isdisjoint(_MOVES) and "cpu" not in names and not computing


def draws_samples(usage: Usage) -> bool:
    """It has a loop, and draws noise or tokens."""
    return usage.has_loop and not _DRAWING.isdisjoint(map(last_name, usage.calls))


def _takes_in(method: Definition) -> bool:
    """It may add an argument to its object's state, as a meter does."""
    usage = method.usage
    is_rebuilt = any(
        own_path(method, path) and any(is_under(read, path) for read in usage.reads) for path in usage.writes
    )
    has_item = any(path.endswith("[]") for path in usage.writes)
    is_used = len(method.parameters) > 1 and method.name not in SETUP_METHODS
    return is_used and (is_rebuilt or has_item or keeps_something(method))


def _only_makes_values(dotted: str) -> bool:
    function = dotted.partition("()")[0]
    if function in operations.CACHE_RELEASES or last_name(function) in ("load", "cycle", "tee"):
        return False
    return function.startswith(_VALUE_MAKERS) or function.rpartition(".")[0] == "torch"


@lru_cache(maxsize=4096)
def packages_of(module: Module) -> frozenset[str]:
    return frozenset(package for _, usage in module.outline.scopes() for package in usage.packages())


def _once(answers: dict[Definition, bool], function: Definition, answer: Callable[[], bool]) -> bool:
    if function not in answers:
        answers[function] = False  # Ends recursion.
        answers[function] = answer()
    return answers[function]
