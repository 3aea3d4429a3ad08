"""The values of expressions."""

from __future__ import annotations

import ast
import builtins
from abc import abstractmethod
from collections.abc import Callable, Collection
from typing import Any

from torchmemlint.edits.file import FUNCTIONS, children_of
from torchmemlint.edits.reading.containers import is_followed, key_of
from torchmemlint.edits.reading.library import Library
from torchmemlint.edits.reading.memory import (
    COMPUTED,
    NONE,
    NOTHING,
    PLAIN,
    TENSORS,
    THE_FOLLOWED,
    UNKNOWN,
    How,
    Kind,
    Part,
    Value,
    Values,
)
from torchmemlint.edits.reading.names import Names
from torchmemlint.edits.reading.tensors import Arguments, one, union

_NUMERIC = (Kind.NONE, Kind.PLAIN, Kind.REPORTER, Kind.UNKNOWN, Kind.IMPORTED, *TENSORS)
_MAYBE_TENSORS = frozenset(_NUMERIC) - {Kind.TENSOR}


class Expressions(Library):
    def __init__(self, names: Names) -> None:
        super().__init__(names)
        self.followed: Collection[ast.AST] = ()
        """The expressions that an edit would change."""

    @abstractmethod
    def binding(self, names: Names, node: ast.AST, is_own: bool) -> Values: ...

    @abstractmethod
    def starred(self, name: str) -> Values:
        """What `from module import *` gives a name."""

    @abstractmethod
    def shared(self, values: Values, node: ast.AST) -> Values:
        """What all users of a definition have in common, such as a class variable or a default."""

    @abstractmethod
    def assign(self, target: ast.expr, values: Values) -> None: ...

    def evaluate(self, expr: ast.expr | None) -> Values:
        if expr is None:
            return NOTHING
        values = _EXPRESSIONS.get(type(expr), Expressions._unmodelled)(self, expr)
        if not self.is_following:
            self.seen[expr] = values
        return values | THE_FOLLOWED if expr in self.followed else values

    def _parts(self, expr: ast.AST) -> Values:
        return union([self.evaluate(part) for part in children_of(expr) if isinstance(part, ast.expr)])

    def _unmodelled(self, expr: ast.expr) -> Values:
        return self.unlisted(expr, self._parts(expr))

    def _text(self, expr: ast.expr) -> Values:
        return self.report(Arguments(expr, [self._parts(expr)]), PLAIN)

    def _constant(self, expr: ast.Constant) -> Values:
        return NONE if expr.value is None else PLAIN

    def variable(self, read: ast.Name) -> Values:
        names = self.task.names
        sources = names.sources(read)
        if sources is None:
            own = one(self.value(Kind.IMPORTED, label=f"builtins.{read.id}")) if hasattr(builtins, read.id) else NOTHING
            return own or self.starred(read.id)
        values = union([self.binding(names, node, is_own) for node, is_own in sources])
        unsure = frozenset([value for value in values if value.kind in _MAYBE_TENSORS])
        if unsure and names.is_backpropagated(read):
            others = frozenset(value for value in unsure if value.kind > Kind.PLAIN)
            return (values - unsure) | (self.view(others, read, Kind.TENSOR) if others else NOTHING)
        return values

    def reflect(self, node: ast.AST) -> Values:
        names = self.task.names
        scopes = set(names.file.ancestors(node))
        bound = (binding for (scope, _), found in names.bindings.items() if scope in scopes for binding in found)
        return union(self.binding(names, binding, False) for binding in bound)

    def _attribute(self, expr: ast.Attribute) -> Values:
        return union([self.attribute(holder, expr.attr, expr) for holder in self.evaluate(expr.value)])

    def _subscript(self, expr: ast.Subscript) -> Values:
        holders, index = self.evaluate(expr.value), self.evaluate(expr.slice)
        return union(self.subscript(holder, index, expr) for holder in holders)

    def subscript(self, holder: Value, index: Values, expr: ast.Subscript) -> Values:
        if holder.kind is Kind.INSTANCE and holder.label != "named tuple":
            return self.method(holder, "__getitem__", Arguments(expr, [index]))
        if holder.kind in TENSORS and self.follows_device:
            self.meet(expr, [one(holder), index] if self.carries([holder]) else [])
        elif holder.kind not in TENSORS and holder.label not in ("list", "tuple") and is_followed(index):
            self.note(How.ESCAPES, expr, "{} uses it as a key")
        if isinstance(expr.slice, ast.Slice) and holder.kind in (Kind.BOX, Kind.LAYER):
            return one(holder if holder.kind is Kind.LAYER else self.box(expr, "list", self.item(holder, None, expr)))
        return self.item(holder, key_of(expr.slice), expr)

    def _call_expression(self, expr: ast.Call) -> Values:
        if isinstance(expr.func, ast.Name) and expr.func.id == "super":
            return self._super(expr)
        is_method = isinstance(expr.func, ast.Attribute)
        callees = self.evaluate(expr.func.value if isinstance(expr.func, ast.Attribute) else expr.func)
        arguments = self._arguments(expr)
        if not callees:
            return self.unreached(arguments)
        if is_method:
            return union(self.method(receiver, getattr(expr.func, "attr", ""), arguments) for receiver in callees)
        return self.call(callees, arguments)

    def _arguments(self, call: ast.Call) -> Arguments:
        arguments, is_loose = Arguments(call), False
        for given in call.args:
            is_loose |= isinstance(given, ast.Starred)
            if is_loose:
                arguments.loose |= self.evaluate(given)
            else:
                arguments.positional.append(self.evaluate(given))
        for keyword in call.keywords:
            values = self.evaluate(keyword.value)
            if keyword.arg is None:
                arguments.loose |= union(self.item(value, None, call) for value in values)
            else:
                arguments.keywords[keyword.arg] = values
        return arguments

    def _super(self, call: ast.Call) -> Values:
        names = self.task.names
        method = names.runs_in(call)
        cls = names.scope[method]
        first = [*method.args.posonlyargs, *method.args.args][:1] if isinstance(method, FUNCTIONS) else []
        if not isinstance(cls, ast.ClassDef) or not first:
            return self._unmodelled(call)
        receivers = self.binding(names, first[0], True)
        return frozenset(
            self.value(Kind.SUPER, cls, of=v) if v.kind in (Kind.INSTANCE, Kind.CLASS) else v for v in receivers
        )

    def _binary(self, expr: ast.BinOp) -> Values:
        left, right = self.evaluate(expr.left), self.evaluate(expr.right)
        is_text = isinstance(expr.left, ast.JoinedStr) or isinstance(getattr(expr.left, "value", None), str)
        if is_text or (isinstance(expr.op, ast.Mod) and right and all(value.kind is Kind.BOX for value in right)):
            return self.report(Arguments(expr, [right]), PLAIN)
        return self.combine(expr, left, right)

    def combine(self, node: ast.AST, left: Values, right: Values) -> Values:
        sides = [frozenset(value for value in side if value.kind in _NUMERIC) for side in (left, right)]
        others = (left | right) - sides[0] - sides[1]
        results = self.arithmetic(node, *sides) if all(sides) or not others else NOTHING
        if not others:
            return results
        if all(value.label in ("list", "tuple") for value in others) and (sides[0] | sides[1]) <= PLAIN | NONE:
            return results | {self.box(node, "list", self.elements(others, node))}
        return results | self.unlisted(node, left | right)

    def _unary(self, expr: ast.UnaryOp) -> Values:
        values = self.evaluate(expr.operand)
        if isinstance(expr.op, ast.UAdd):  # `+tensor` is the tensor itself.
            return values
        return PLAIN if isinstance(expr.op, ast.Not) else self.combine(expr, values, PLAIN)

    def _compare(self, expr: ast.Compare) -> Values:
        sides = [self.evaluate(side) for side in (expr.left, *expr.comparators)]
        for operator, left, right in zip(expr.ops, sides, sides[1:], strict=False):
            if isinstance(operator, ast.Is | ast.IsNot):
                if is_followed(left | right) and not (left <= NONE | PLAIN or right <= NONE | PLAIN):
                    self.note(How.COMPARES_IDENTITY, expr, "{} compares its identity")
            elif isinstance(operator, ast.In | ast.NotIn):
                self.search(self.elements(right, expr), left, expr)
            elif any(value.kind is Kind.BOX for value in left) and is_followed(self.operands(left | right, expr)):
                self.note(How.ESCAPES, expr, "{} may compare its identity")
        everything = union(sides)
        if all(isinstance(operator, ast.Is | ast.IsNot | ast.In | ast.NotIn) for operator in expr.ops):
            return PLAIN
        self.meet(expr, sides)
        if all(value.kind <= Kind.PLAIN for value in everything):
            return PLAIN if all(sides) else NOTHING
        is_tensor = any(side and all(value.kind is Kind.TENSOR for value in side) for side in sides)
        return one(self.computed(Kind.TENSOR if is_tensor else Kind.UNKNOWN, expr, everything, False, COMPUTED))

    def _either(self, expr: ast.IfExp) -> Values:
        self.evaluate(expr.test)
        return self.evaluate(expr.body) | self.evaluate(expr.orelse)

    def _sequence(self, expr: ast.List | ast.Tuple) -> Values:
        items = [self.evaluate(item) for item in expr.elts]
        if isinstance(expr, ast.List) or any(isinstance(item, ast.Starred) for item in expr.elts):
            return one(self.box(expr, "list", union(items)))
        return self.row(expr, items)

    def _dict_display(self, expr: ast.Dict) -> Values:
        made = self.box(expr, "dict")
        for key, item in zip(expr.keys, expr.values, strict=True):
            if key is None:
                self.merge(made, self.evaluate(item), expr)
            else:
                self.add_keys(made, self.evaluate(key), expr)
                self.store_item(made, key_of(key), self.evaluate(item), expr)
        return one(made)

    def _comprehension(self, expr: ast.ListComp | ast.GeneratorExp | ast.SetComp | ast.DictComp) -> Values:
        for clause in expr.generators:
            self.assign(clause.target, self.elements(self.evaluate(clause.iter), clause.iter))
            for condition in clause.ifs:
                self.evaluate(condition)
        if isinstance(expr, ast.SetComp):
            return self.unlisted(expr, self.evaluate(expr.elt))
        if not isinstance(expr, ast.DictComp):
            return one(self.box(expr, "list", self.evaluate(expr.elt)))
        made = self.box(expr, "dict", self.evaluate(expr.value))
        self.add_keys(made, self.evaluate(expr.key), expr)
        return one(made)

    def _starred(self, expr: ast.Starred) -> Values:
        return self.elements(self.evaluate(expr.value), expr)

    def _named(self, expr: ast.NamedExpr) -> Values:
        values = self.evaluate(expr.value)
        self.assign(expr.target, values)
        return values

    def function(self, definition: ast.Lambda | ast.FunctionDef | ast.AsyncFunctionDef) -> Values:
        self.home[definition] = self.task.names
        parameters = definition.args
        ordered = [*parameters.posonlyargs, *parameters.args]
        defaults = zip(reversed(ordered), reversed(parameters.defaults), strict=False)
        for parameter, default in (*defaults, *zip(parameters.kwonlyargs, parameters.kw_defaults, strict=True)):
            self.add((parameter, "default"), self.shared(self.evaluate(default), parameter))
        return one(self.value(Kind.FUNCTION, definition))

    def _yield(self, expr: ast.Yield | ast.YieldFrom) -> Values:
        values = self.evaluate(expr.value)
        yielded = self.elements(values, expr) if isinstance(expr, ast.YieldFrom) else values
        self.put(self.new(Kind.BOX, self.task.names.runs_in(expr), "list"), Part.LOOSE, yielded)
        return UNKNOWN


_EXPRESSIONS: dict[type, Callable[[Expressions, Any], Values]] = {
    ast.Constant: Expressions._constant,
    ast.Name: Expressions.variable,
    ast.Attribute: Expressions._attribute,
    ast.Subscript: Expressions._subscript,
    ast.Call: Expressions._call_expression,
    ast.BinOp: Expressions._binary,
    ast.UnaryOp: Expressions._unary,
    ast.Compare: Expressions._compare,
    ast.IfExp: Expressions._either,
    ast.Dict: Expressions._dict_display,
    ast.Starred: Expressions._starred,
    ast.NamedExpr: Expressions._named,
    ast.Lambda: Expressions.function,
    **dict.fromkeys((ast.BoolOp, ast.Await), Expressions._parts),
    **dict.fromkeys((ast.JoinedStr, ast.FormattedValue, ast.Slice), Expressions._text),
    **dict.fromkeys((ast.List, ast.Tuple), Expressions._sequence),
    **dict.fromkeys((ast.ListComp, ast.GeneratorExp, ast.SetComp, ast.DictComp), Expressions._comprehension),
    **dict.fromkeys((ast.Yield, ast.YieldFrom), Expressions._yield),
}
