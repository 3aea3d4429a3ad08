"""For TML303: every batch's result under Lightning, kept by `predict` for nobody or by a list that is not cleared."""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.checks.candidates import Candidate, discarded_calls, finding
from torchmemlint.flow.semantics.evidence import annotated_types, scope_of
from torchmemlint.flow.semantics.frameworks import LIGHTNING, framework_of
from torchmemlint.index.classes import REMOVING, SETUP_METHODS, ClassInfo, own_path
from torchmemlint.index.project import Index
from torchmemlint.index.symbols import Defined, Outside, Symbol
from torchmemlint.syntax import ir
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition, last_name, steps_of


def dropped_predictions(index: Index) -> Iterator[Candidate]:
    module = index.checked
    for scope, usage in module.outline.scopes():
        paths = (path for path in sorted(usage.commands) if path.endswith(".predict"))
        of_trainers = {path for path in paths if _is_a_trainer(index, scope, path.removesuffix(".predict"))}
        for call in discarded_calls(module, scope, of_trainers):
            is_chosen = any(each.star or each.keyword == "return_predictions" for each in call.arguments)
            if not is_chosen and all(each.keyword for each in call.arguments[3:]):
                message = "Lightning keeps what `predict_step` gives for every batch, and this call drops it."
                cost = "Host memory grows with the amount of data rather than with the batch size."
                advice = "Pass `return_predictions=False`."
                yield Candidate(call, finding("TML303", "note", module, call, message, cost, advice))


def uncleared_outputs(index: Index) -> Iterator[Candidate]:
    """Lightning 2 leaves it to the module to gather `validation_step`'s outputs, and so to clear them."""
    module = index.checked
    for method in (each for each in module.outline.definitions if each.name == "validation_step"):
        cls = index.class_of(module, method)
        reader = cls.method("on_validation_epoch_end") if cls and framework_of(cls) else None
        if cls is None or reader is None:
            continue
        read = {name for path in reader.definition.usage.paths() for name in steps_of(path)[1:2]}
        statements = (each.value for each in module.body(method) if isinstance(each, ir.Evaluate))
        for call in (each for each in statements if isinstance(each, ir.Call)):
            name, _, action = (own_path(method, ir.path_of(call.func)) or "").partition(".")
            if action == "append" and name in read and _is_a_list(cls, name) and not _may_be_emptied(index, cls, name):
                message = f"`{method.receiver}.{name}` gains an item on every batch, and nothing clears it."
                cost = "It grows with every validation, and each epoch's result takes in the epochs before."
                advice = "Clear it at the end of `on_validation_epoch_end`."
                yield Candidate(call, finding("TML303", "note", module, call, message, cost, advice))
                read.remove(name)


def _is_a_list(cls: ClassInfo, name: str) -> bool:
    """Unlike a meter or a `deque` with a limit."""
    made = (module.assigned_to(method, f"{method.receiver}.{name}") for module, method in cls.writers(name))
    return any(isinstance(value, ir.Display) for each in made for _, value in each)


def _may_be_emptied(index: Index, cls: ClassInfo, name: str) -> bool:
    own = (user for each in (cls, *index.subclasses(cls)) for user in each.users(name))
    for module, scope in (*own, *index.attribute_users(name, index.checked)):
        usage = module.outline.usage_of(scope)
        removals = [*usage.drops, *(path for path in usage.calls if last_name(path) in REMOVING)]
        is_changed = any(name in steps_of(path) for path in (*usage.writes, *removals))
        is_changed |= any(steps_of(path)[0] in usage.aliases for path in removals)
        if getattr(scope, "name", "") not in SETUP_METHODS and (is_changed or _hands_it_on(index, module, scope, name)):
            return True
    return "setattr" in cls.calls


def _hands_it_on(index: Index, module: Module, scope: Definition | None, name: str) -> bool:
    """To a method or one of the project's functions."""
    for call in (node for node in ir.walk(module.body(scope)) if isinstance(node, ir.Call)):
        path = ir.path_of(call.func)
        if all(getattr(each.value, "name", "") != name for each in call.arguments):
            continue
        if (scope and own_path(scope, path)) or isinstance(index.symbols.resolve(module, path, scope), Defined):
            return True
    return False


def _is_a_trainer(index: Index, scope: Definition | None, path: str) -> bool:
    module = index.checked
    home = scope_of(index, module, scope, path)
    scopes = home.children if home is not None and home.is_class else [home]
    made = (value for each in scopes for _, value in module.assigned_to(each, path) if isinstance(value, ir.Call))
    classes = [index.symbols.resolve(module, ir.path_of(call.func), scope) for call in made]
    classes += annotated_types(index, module, scope, path) if scope else []
    return any(_is_lightnings(index, each) for each in classes)


def _is_lightnings(index: Index, cls: Symbol | None) -> bool:
    """Lightning's own class, or one that inherits its `predict`."""
    names: tuple[str, ...] = (cls.name,) if isinstance(cls, Outside) else ()
    if isinstance(cls, Defined) and cls.definition.is_class and not index.class_info(*cls).method("predict"):
        names = index.class_info(*cls).outside_bases
    return any(name.partition(".")[0] in LIGHTNING and name.endswith(".Trainer") for name in names)
