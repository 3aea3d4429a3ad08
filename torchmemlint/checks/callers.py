"""What the names in a project show about how a function is reached, where no run has followed the way to it."""

from __future__ import annotations

from torchmemlint.checks.unit_tests import is_test
from torchmemlint.flow.semantics.evidence import is_no_grad_block
from torchmemlint.flow.semantics.operations import GRAD_OFF
from torchmemlint.index.project import Index, Site
from torchmemlint.model.options import UnanalysableSource
from torchmemlint.syntax import ir
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition, last_name

_MOST_FUNCTIONS = 24
"""A name with more ways to it is too common to say anything of one function."""
_BASES_THAT_CALL_NOTHING = frozenset({"torch.nn.Module", "abc.ABC"})
_PLAIN_DECORATORS = frozenset({*GRAD_OFF, "staticmethod", "classmethod"})
_LOOKING_UP = ("globals", "locals", "eval", "Fire", "import_module", "instantiate")
_BY_A_COMPUTED_NAME = ("getattr()", "vars()[]", ".__dict__[]")


def is_unused(index: Index, module: Module, function: Definition) -> bool:
    """Nothing names it, but for functions that nothing names, and the project looks no function up by a string."""
    reached = [Site(module, function)]
    for home, scope in reached:
        if scope is None or len(reached) > _MOST_FUNCTIONS or _may_be_called_unnamed(index, home, scope):
            return False
        reached += [site for site in index.sites_naming(scope.name, home) if site not in reached]
    names = (*_LOOKING_UP, "getattr", "vars", "__dict__")
    return not any(_looks_a_name_up(*site) for name in names for site in index.sites_naming(name, module))


def _may_be_called_unnamed(index: Index, module: Module, function: Definition) -> bool:
    """By Python, a framework or a registry."""
    if function.is_class or not _PLAIN_DECORATORS.issuperset(map(last_name, function.decorators)):
        return True
    cls = index.class_of(module, function)
    return cls is not None and (
        function.name == "forward"
        or function.name.startswith("__")
        or bool(cls.definition.decorators)
        or not _BASES_THAT_CALL_NOTHING.issuperset(cls.outside_bases)
    )


def _looks_a_name_up(module: Module, scope: Definition | None) -> bool:
    """`getattr` mostly reads a setting. It counts where its result is called, or a module or `self` is handed on."""
    usage = module.outline.usage_of(scope)
    subjects = {*module.outline.imports, scope and scope.receiver}
    if "getattr" in usage.calls and not subjects.isdisjoint(usage.reads):
        return True
    functions = (path for path in usage.calls if path == "eval" or last_name(path) != "eval")
    return any(last_name(path) in _LOOKING_UP or path.endswith(_BY_A_COMPUTED_NAME) for path in functions)


def grad_on_the_ways_to(index: Index, module: Module, function: Definition) -> set[bool]:
    """Has False if a chain of callers turns grad off, and True if one may leave it on. Tests do not count."""
    reached = [Site(module, function)]
    modes: set[bool] = set()
    for home, scope in reached:
        if len(reached) > _MOST_FUNCTIONS:
            return {*modes, True}
        if scope is None or scope.name == "forward":
            modes.add(True)
            continue
        users = [site for site in index.callers(home, scope) if not is_test(*site)]
        if not users:
            modes.add(True)
        for site in users:
            if scope.name not in map(last_name, site.module.outline.usage_of(site.scope).calls):
                modes.add(True)  # What is handed on runs later, in any mode.
                continue
            around = _grad_around(*site, scope.name)
            modes |= around - {True}
            if True in around and site not in reached:
                reached.append(site)
    return modes


def fills_in_for_an_evaluator(index: Index, home: Module, method: Definition | None, here_too: bool = False) -> bool:
    """It overrides a method, such as `predict`, that a file which turns grad off calls without knowing the class."""
    cls = index.class_of(home, method)
    if method is None or cls is None or cls.method(method.name, after=cls.definition) is None:
        return False
    users = (module for module, _ in index.attribute_users(method.name, index.checked))
    return any((here_too or module is not index.checked) and _turns_grad_off(module) for module in users)


def _turns_grad_off(module: Module) -> bool:
    return any(_names_grad_off(module, scope) for scope, _ in module.outline.scopes())


def callers_turn_grad_off(index: Index, module: Module, function: Definition) -> list[bool]:
    """For each possible caller, whether it does so around the call. With none, the file's own statements stand in."""
    sites = list(index.callers(module, function))
    # A class body may wrap its method, as in `sample = torch.no_grad()(_sample)`.
    wrapper = function.parent if function.parent and function.name in function.parent.usage.reads else None
    # `getattr(self, f"{mode}_epoch")()` may call any method.
    siblings = function.parent.children if function.parent else []
    dispatchers = (each.usage.calls for each in siblings if "getattr()" in each.usage.calls)
    is_dispatched = any(last_name(path) in (*GRAD_OFF, "set_grad_enabled") for calls in dispatchers for path in calls)
    return [False in _grad_around(*site, function.name) for site in sites] or [
        is_dispatched or _names_grad_off(module, wrapper)
    ]


def _grad_around(module: Module, scope: Definition | None, name: str) -> set[bool]:
    """Has False if the scope turns grad off around a mention of the name, and True if it leaves one as it is."""
    if not _names_grad_off(module, scope):
        return {True}
    try:
        statements = list(ir.statements_in(module.body(scope)))
    except UnanalysableSource:
        return {True}
    blocks = list(filter(is_no_grad_block, statements))
    if not blocks:
        return {False}  # It is a decorator or `set_grad_enabled(False)`, which hold for all of the caller.
    mentions = (node for node in ir.walk(module.body(scope)) if getattr(node, "id", getattr(node, "name", "")) == name)
    return {not any(ir.is_inside(node, block) for block in blocks) for node in mentions} or {True}


def _names_grad_off(module: Module, scope: Definition | None) -> bool:
    """Around its own code: the decorators of the functions in it are for those."""
    usage, inner = module.outline.usage_of(scope), scope.children if scope else module.outline.definitions
    paths = usage.calls.difference(*(each.decorators for each in inner)).union(scope.decorators if scope else ())
    is_switched_off = "set_grad_enabled" in map(last_name, usage.switched_off)
    return is_switched_off or any(last_name(path) in GRAD_OFF for path in paths)
