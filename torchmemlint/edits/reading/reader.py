"""Reads a file's statements until nothing changes, and then follows chosen expressions to all their uses."""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, Protocol

from torchmemlint.edits.file import FUNCTIONS, File, Function, own_nodes
from torchmemlint.edits.reading import operations
from torchmemlint.edits.reading.calls import Exposure, decorators_of
from torchmemlint.edits.reading.containers import key_of
from torchmemlint.edits.reading.expressions import Expressions
from torchmemlint.edits.reading.memory import NONE, NOTHING, TENSORS, UNKNOWN, How, Kind, Part, Task, Use, Value, Values
from torchmemlint.edits.reading.names import Names, bound_name
from torchmemlint.edits.reading.tensors import Arguments, one, union

_DEFINITIONS = (*FUNCTIONS, ast.ClassDef)
_INERT_DECORATORS = {"staticmethod", "classmethod", "property", "cached_property", "abstractmethod", "dataclass"}
_INERT_DECORATORS |= {"no_grad", "inference_mode", "enable_grad", "autocast"}
_GRAPH_WORDS = {"autograd", "func", "functorch", "forward_ad", "unpack_dual", *operations.RETURNS_A_LOSS}
_GRAPH_WORDS |= operations.BACKWARD_METHODS | operations.GRAPH_ATTRIBUTES
_NEVER_THE_PROJECTS = sys.stdlib_module_names | {"torch", "numpy"}
_LEAST_WORK, _WORK_PER_NODE = 60_000, 20
"""The values that one reading may look at. A recursive walk over nested data could need any number."""
_LONGEST_NAME = 8
"""`node = node.parent` in a loop would otherwise make dotted names without end."""


class Surroundings(Protocol):
    """What the judge has to know of a file's project."""

    def user_of(self, name: str) -> str | None:
        """A file that is not read, has this name in it, and could import one that is."""

    def imported(self, importer: File, module: str) -> File | None:
        """The project's file for a module's name, which starts with dots if the import is relative."""


class Reader(Expressions):
    def __init__(self, whole: Sequence[Names], surroundings: Surroundings, follows_imports: bool) -> None:
        """Those files are read whole. Of the files that they import, only what they call is."""
        super().__init__(whole[0])
        self.whole, self._surroundings, self._follows_imports = whole, surroundings, follows_imports
        self._files = {names.file.path: names for names in whole}
        self._work = _LEAST_WORK + _WORK_PER_NODE * sum(len(names.file.nodes) for names in whole)
        for names in whole:
            self.home[names.file.tree] = names
            for statement in names.statements_in(names.file.tree):
                self.schedule(Task(statement, names))
        for names in whole:
            self.schedule(Task(names.file.tree, names))
        self.is_complete = self.settle(self._work)

    def follow(
        self, exprs: Collection[ast.AST], guesses: bool = False, device: bool = False, enough: How | None = None
    ) -> list[Use]:
        """The uses of what the expressions give, and of all that holds it or is made from it."""
        self.begin()
        self.enough = enough
        self.followed, self.guesses, self.follows_device = set(exprs), guesses, device
        try:
            for expr in exprs:
                names = self.names_of(expr)
                scope = names.runs_in(expr)
                self.schedule(
                    Task(scope if isinstance(scope, ast.Lambda) else names.file.statement_around(expr), names)
                )
            if not self.is_complete or not self.settle(self._work):
                first = min(exprs, key=lambda expr: getattr(expr, "lineno", 0), default=self.whole[0].file.tree)
                self._record(Use(How.UNREAD, self.names_of(first), first, "its uses are too many to follow"))
            for use in chain.from_iterable(self.provisional_uses.values()):
                self._record(use)
            return sorted(
                self.uses.values(),
                key=lambda use: (use.names not in self.whole, use.names.file.name, use.line, use.what),
            )
        finally:
            self.undo()
            self.followed, self.guesses, self.follows_device = (), False, False

    @property
    def mentions_graphs(self) -> bool:
        """Whether anything that was read could need a graph, wherever a value went."""
        return any(not _GRAPH_WORDS.isdisjoint(names.file.identifiers) for names in self._files.values())

    def names_of(self, node: ast.AST) -> Names:
        return next(names for names in self._files.values() if node in names.scope)

    def may_be_overridden(self, name: str) -> bool:
        return self._surroundings.user_of(name) is not None

    def run(self, task: Task) -> None:
        _STATEMENTS.get(type(task.node), Reader._other_statement)(self, task.node)

    def _module(self, tree: ast.Module) -> None:
        """What unread files use, and what nothing uses, is in unseen hands."""
        names = self.task.names
        is_handed_over = self.get((tree, Part.ESCAPED))
        for (scope, name), bindings in names.bindings.items():
            own = [binding for binding in bindings if scope is tree and not isinstance(binding, ast.alias)]
            user = self._surroundings.user_of(name) if own else None
            if own and (
                user or is_handed_over or (isinstance(own[0], _DEFINITIONS) and not self._is_used(own[0], name))
            ):
                what = f"{user or 'code that is out of sight'} can reach it through `{name}`"
                values = union(self.binding(names, binding, False) for binding in own)
                self.escape(values, self.use(How.ESCAPES, own[0], what))

    def _is_used(self, definition: ast.AST, name: str) -> bool:
        """Its own body does not count, nor does an annotation."""
        names = self.task.names
        return any(name in other.file.identifiers for other in self.whole if other is not names) or any(
            not any(outer is definition or isinstance(outer, ast.arg) for outer in names.file.ancestors(read))
            for read in names.reads.get((names.file.tree, name), ())
        )

    def expose(self, value: Value, use: Use) -> None:
        """Whoever gets a module, as `getattr(models, name)` does, gets all that is in it."""
        definition = value.of.site if value.kind is Kind.INSTANCE and value.of else value.site
        # What an imported class holds has escaped with it, so its methods could add nothing.
        if value.kind not in (Kind.INSTANCE, Kind.CLASS) or self.home.get(definition) in self.whole:
            super().expose(value, use)
        if value.kind is Kind.IMPORTED and (names := self._project_file(value)):
            self.add((names.file.tree, Part.ESCAPED), UNKNOWN)

    def binding(self, names: Names, node: ast.AST, is_own: bool) -> Values:
        if names not in self.whole and self._is_global(names, node):
            # Of another file, only the definitions are read. Its variables have users that were not looked for.
            if not isinstance(node, (*_DEFINITIONS, ast.alias)):
                return one(self.value(Kind.UNKNOWN, node))
            self.schedule_once(Task(names.file.statement_around(node), names))
        if is_own:
            return self.get((node, self.task.in_marked_call))
        return self.get((node, False)) | self.get((node, True))

    @staticmethod
    def _is_global(names: Names, node: ast.AST) -> bool:
        return names.variable(names.scope[node], bound_name(node) or "")[0] is names.file.tree

    def _bind_name(self, node: ast.AST, values: Values) -> None:
        names = self.task.names
        self.add((node, self.task.in_marked_call), values)
        if isinstance(names.scope[node], ast.ClassDef):
            self.put(self.value(Kind.CLASS, names.scope[node]), bound_name(node), self.shared(values, node))
        elif names not in self.whole and isinstance(node, ast.Name) and self._is_global(names, node):
            self.escape(values, self.use(How.ESCAPES, node, "{} is another file's variable"))

    def shared(self, values: Values, node: ast.AST) -> Values:
        if self.task.names not in self.whole:
            held = [value for value in values if value.kind is not Kind.FUNCTION]
            self.escape(held, self.use(How.ESCAPES, node, "whatever else imports that file can reach it"))
        return values

    def assign(self, target: ast.expr, values: Values) -> None:
        if isinstance(target, ast.Name):
            self._bind_name(target, values)
        elif isinstance(target, ast.Tuple | ast.List):
            has_rest = any(isinstance(part, ast.Starred) for part in target.elts)
            for index, part in enumerate(target.elts):
                self.assign(part, self.elements(values, part, None if has_rest else index))
        elif isinstance(target, ast.Starred):
            self.assign(target.value, one(self.box(target, "list", values)))
        elif isinstance(target, ast.Attribute | ast.Subscript):
            holders = self.evaluate(target.value)
            if not holders:
                self.unreached(Arguments(target, [values]))
            for holder in holders:
                if isinstance(target, ast.Attribute):
                    self.store_attribute(holder, target.attr, values, self.task.node)
                else:
                    self._assign_item(holder, target, values)

    def _assign_item(self, holder: Value, target: ast.Subscript, values: Values) -> None:
        node, index = self.task.node, self.evaluate(target.slice)
        if holder.kind is Kind.INSTANCE:
            self.method(holder, "__setitem__", Arguments(node, [index, values]))
            return
        if holder.label == "dict":
            self.add_keys(holder, index, node)
        is_splice = holder.kind is Kind.BOX and isinstance(target.slice, ast.Slice)
        self.store_item(holder, key_of(target.slice), self.elements(values, node) if is_splice else values, node)

    def _assignment(self, statement: ast.Assign | ast.AnnAssign) -> None:
        if statement.value is not None:
            values = self.evaluate(statement.value)
            for target in statement.targets if isinstance(statement, ast.Assign) else [statement.target]:
                self.assign(target, values)

    def _augmented(self, statement: ast.AugAssign) -> None:
        old, added = self.evaluate(statement.target), self.evaluate(statement.value)
        boxes = frozenset(value for value in old if value.kind is Kind.BOX and value.label == "list")
        for box in boxes:
            self.put(box, Part.LOOSE, self.elements(added, statement))
        tensors = frozenset(value for value in old if value.kind in (*TENSORS, Kind.UNKNOWN, Kind.REPORTER))
        self.write(tensors, statement, added)
        rest = old - boxes
        self.assign(statement.target, boxes | tensors | (self.combine(statement, rest, added) if rest else NOTHING))

    def _for(self, statement: ast.For | ast.AsyncFor) -> None:
        self.assign(statement.target, self.elements(self.evaluate(statement.iter), statement.iter))

    def _with(self, statement: ast.With | ast.AsyncWith) -> None:
        for item in statement.items:
            entered = NOTHING
            for manager in self.evaluate(item.context_expr):
                is_own = manager.kind is Kind.INSTANCE
                arguments = Arguments(item.context_expr)
                entered |= self.method(manager, "__enter__", arguments) if is_own else one(manager)
            if item.optional_vars is not None:
                self.assign(item.optional_vars, entered)

    def _return(self, statement: ast.Return | ast.Lambda) -> None:
        is_lambda = isinstance(statement, ast.Lambda)
        function = statement if is_lambda else self.task.names.scope[statement]
        expr = statement.body if isinstance(statement, ast.Lambda) else statement.value
        values = self.evaluate(expr) if expr else NONE
        self.add((function, "result", self.task.in_marked_call), values)
        if function in self.task.names.generators:
            self.unlisted(statement, values)

    def _decorated(self, definition: Function | ast.ClassDef, values: Values) -> Values:
        """Another decorator gets the definition, and what it gives back gets the arguments."""
        if not decorators_of(definition) - _INERT_DECORATORS:
            return values
        decorators = union(self.evaluate(decorator) for decorator in definition.decorator_list)
        wrapped = self.unlisted(definition.decorator_list[0], decorators | values)
        return values | wrapped

    def _function(self, definition: Function) -> None:
        self._bind_name(definition, self._decorated(definition, self.function(definition)))

    def _class(self, definition: ast.ClassDef) -> None:
        cls, names = self.value(Kind.CLASS, definition), self.task.names
        self.home[definition] = names
        bases = union(self.evaluate(base) for base in definition.bases) | (UNKNOWN if definition.keywords else NOTHING)
        self.add((cls, Part.BASES), bases)
        for statement in names.statements_in(definition):
            self.schedule_once(Task(statement, names))
        self._bind_name(definition, self._decorated(definition, one(cls)))

    def _import(self, statement: ast.Import | ast.ImportFrom) -> None:
        tree = self.task.names.file.tree
        for alias in statement.names:
            if isinstance(statement, ast.Import):
                values = one(
                    self.value(Kind.IMPORTED, tree, alias.name if alias.asname else alias.name.partition(".")[0])
                )
            else:
                values = self.imported(self.value(Kind.IMPORTED, tree, _module_name(statement)), alias.name)
            self._bind_name(alias, values)

    def imported(self, module: Value, name: str) -> Values:
        if (module.label, name) == ("sys", "modules"):
            self.add((self.task.names.file.tree, Part.ESCAPED), UNKNOWN)
        names = self._project_file(module)
        bindings = names.bindings.get((names.file.tree, name), []) if names else []
        if names is not None and bindings:
            return union(self.binding(names, binding, False) for binding in bindings)
        if module.label.count(".") >= _LONGEST_NAME:
            return UNKNOWN
        return one(self.like(module, label=f"{module.label}{'' if module.label.endswith('.') else '.'}{name}"))

    def _project_file(self, module: Value) -> Names | None:
        """The files that this one imports are read, through a package's `__init__.py` too, but not theirs."""
        importer = self.home.get(module.site)
        if importer is None or not (importer in self.whole or importer.file.path.endswith("__init__.py")):
            return None
        if not self._follows_imports or module.label.partition(".")[0] in _NEVER_THE_PROJECTS:
            return None
        file = self._surroundings.imported(importer.file, module.label)
        if file is not None and file.path not in self._files:
            self._files[file.path] = self.home[file.tree] = _names_in(file)
        return self._files[file.path] if file else None

    def starred(self, name: str) -> Values:
        names = self.task.names
        for alias in names.bindings.get((names.file.tree, "*"), ()):
            statement = names.file.parents[alias]
            assert isinstance(statement, ast.ImportFrom)
            module = self.value(Kind.IMPORTED, names.file.tree, _module_name(statement))
            if (other := self._project_file(module)) and (other.file.tree, name) in other.bindings:
                return self.imported(module, name)
        return one(self.value(Kind.UNKNOWN, label=name))

    def _delete(self, statement: ast.Delete) -> None:
        for target in statement.targets:
            if isinstance(target, ast.Attribute | ast.Subscript):
                self.evaluate(target.value)

    def _test(self, statement: ast.Expr | ast.If | ast.While | ast.Assert) -> None:
        self._parts(statement)

    def _other_statement(self, statement: ast.stmt) -> None:
        """Such as `match` and `raise`: its values escape, and the names that it binds are unknown."""
        clauses = [statement, *getattr(statement, "cases", ()), *getattr(statement, "handlers", ())]
        values = union(self._parts(clause) for clause in clauses)
        result = self.unlisted(statement, values, "the statement there is not known to ignore its graph")
        if isinstance(statement, ast.Raise):
            self.add("raised", result)
        for node in own_nodes(statement):
            if isinstance(node, ast.pattern | ast.ExceptHandler) and bound_name(node):
                self._bind_name(node, result | self.get("raised") if isinstance(node, ast.ExceptHandler) else result)


_names_in = lru_cache(maxsize=64)(Names)
"""Many of a project's files import the same ones."""


def _module_name(statement: ast.ImportFrom) -> str:
    return "." * statement.level + (statement.module or "")


_STATEMENTS: dict[type, Callable[[Reader, Any], None]] = {
    ast.Module: Reader._module,
    Exposure: lambda reader, exposure: reader.use_from_outside(exposure.exposed),
    ast.AugAssign: Reader._augmented,
    ast.ClassDef: Reader._class,
    ast.Delete: Reader._delete,
    **dict.fromkeys((ast.Assign, ast.AnnAssign), Reader._assignment),
    **dict.fromkeys((ast.For, ast.AsyncFor), Reader._for),
    **dict.fromkeys((ast.With, ast.AsyncWith), Reader._with),
    **dict.fromkeys((ast.Return, ast.Lambda), Reader._return),
    **dict.fromkeys(FUNCTIONS, Reader._function),
    **dict.fromkeys((ast.Import, ast.ImportFrom), Reader._import),
    **dict.fromkeys((ast.Expr, ast.If, ast.While, ast.Assert), Reader._test),
}
