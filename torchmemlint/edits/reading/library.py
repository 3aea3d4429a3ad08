"""What the functions and classes that a file imports from outside the project do with their arguments."""

from __future__ import annotations

import ast
from abc import abstractmethod

from torchmemlint.edits.file import is_switched_on
from torchmemlint.edits.reading import operations
from torchmemlint.edits.reading.calls import Calls
from torchmemlint.edits.reading.memory import NOTHING, PARAMETER, PLAIN, UNKNOWN, How, Kind, Part, Value, Values
from torchmemlint.edits.reading.tensors import Arguments, one, union

_LAYER_CLASSES = operations.LAYERS | operations.CRITERIA | operations.PAIR_LAYERS | {"Sequential"}


class Library(Calls):
    @abstractmethod
    def reflect(self, node: ast.AST) -> Values:
        """`locals()` and its like: the variables that are in sight there."""

    def library_call(self, name: str, arguments: Arguments) -> Values:
        node, (package, _, last) = arguments.node, name.rpartition(".")
        if name.startswith(operations.DIFFERENTIATING) and last != "Variable":
            functions = frozenset(value for value in arguments.everything if value.kind is Kind.FUNCTION)
            self.needs_graph(arguments.everything | self.call(functions, Arguments(node, loose=UNKNOWN)), node, last)
        if package == "builtins" and last in operations.BLIND_BUILTINS:
            return self.report(arguments, PLAIN)
        if self._only_reports(name, arguments):
            return self.report(arguments, one(self.new(Kind.REPORTER, node)))
        found = self.builtin(name, arguments)
        if found is None:
            found = self._torch(package, last, arguments) if name.startswith("torch.") else self._other(name, arguments)
        return self.unlisted(node, arguments.everything) if found is None else found

    def _only_reports(self, name: str, arguments: Arguments) -> bool:
        package, last = name.partition(".")[0], name.rpartition(".")[2]
        if package in operations.NUMERIC_PACKAGES:
            is_listed = last in operations.NUMERIC_FUNCTIONS or name.startswith("sklearn.metrics.")
            return is_listed or not self.carries(arguments.everything)
        return name in operations.REPORTING_FUNCTIONS or package in operations.REPORTING_PACKAGES

    def _other(self, name: str, arguments: Arguments) -> Values | None:
        node = arguments.node
        if name in operations.REFLECTION or (name == "builtins.vars" and not arguments.positional):
            variables = self.reflect(node)
            self.escape(variables, self.use(How.ESCAPES, node, "{} can reach any variable"))
            # `globals()[args.model]` is common, and is not after a stored value.
            is_named = isinstance(getattr(self.task.names.file.parents.get(node), "slice", None), ast.Constant)
            return self.unlisted(node, variables if name == "builtins.locals" or is_named else NOTHING)
        if name == "builtins.id" and self.carries(arguments.everything):
            self.note(How.COMPARES_IDENTITY, node, "{} takes its identity")
        if name == "types.SimpleNamespace" and not arguments.loose and not arguments.positional:
            made = self.new(Kind.INSTANCE, node)
            for field, values in arguments.keywords.items():
                self.put(made, field, values)
            return one(made)
        if name == "dataclasses.field" and "default_factory" in arguments.keywords:
            return self.call(arguments.keywords["default_factory"], Arguments(node))
        key = node.args[1] if name == "builtins.getattr" and isinstance(node, ast.Call) and node.args[1:] else None
        if isinstance(key, ast.Constant) and isinstance(key.value, str):
            return union(self.attribute(holder, key.value, node) for holder in arguments.at(0)) | arguments.at(2)
        return None

    def _torch(self, package: str, name: str, arguments: Arguments) -> Values | None:
        node = arguments.node
        if "out" in arguments.keywords:
            self.write(arguments.keywords["out"], node, arguments.everything)
            return None
        if package == "torch.nn":
            return self._layer(name, arguments)
        if package == "torch" and name in operations.FACTORIES:
            self.report(arguments, NOTHING)
            is_leaf = isinstance(node, ast.Call) and is_switched_on(node, "requires_grad")
            return self.view(one(PARAMETER), node, Kind.TENSOR) if is_leaf else one(self.new(Kind.TENSOR, node))
        if package == "torch" and name in operations.WRAPPERS and arguments.positional:
            shared = frozenset(value for value in arguments.at(0) if value.kind is not Kind.BOX)
            self.report(arguments, NOTHING)
            return self.view(shared, node, Kind.TENSOR)
        rest = Arguments(node, arguments.positional[1:], arguments.keywords, arguments.loose)
        if package in ("torch.nn.functional", "torch.nn.init") and (self.is_in_place(node) or name.endswith("_")):
            self.write(arguments.at(0), node, rest.everything)
            return arguments.at(0) | self.unlisted(node, arguments.everything)
        if package == "torch.nn.functional" and name in operations.FUNCTIONAL:
            self.meet(node, [*arguments.positional, *arguments.keywords.values()])
            return one(self.computed(Kind.TENSOR, node, arguments.everything))
        if package == "torch":
            first = arguments.at(0) if arguments.positional else arguments.everything
            return self.operation(name, first, rest, Kind.TENSOR)
        return None

    def _layer(self, name: str, arguments: Arguments) -> Values | None:
        node = arguments.node
        if name == "Parameter":
            self.unlisted(node, arguments.everything)
            return one(PARAMETER)
        if name not in _LAYER_CLASSES or "return_indices" in arguments.keywords:
            return None
        layer = self.new(Kind.LAYER, node, name)
        if name != "Sequential":
            self.unlisted(node, arguments.everything)
        else:
            parts = (self.get((v, Part.EVERYTHING)) if v.kind is Kind.BOX else one(v) for v in arguments.everything)
            self.put(layer, Part.LOOSE, union(parts))
        return one(layer)

    def layer_call(self, layer: Value, arguments: Arguments, outer: Values = NOTHING) -> Values:
        node, given = arguments.node, arguments.everything
        if layer.label in operations.CRITERIA:
            self.pass_hooks(layer, arguments)
            self.meet(node, arguments.positional)
            return one(self.computed(Kind.TENSOR, node, given))
        if self.carries(given):
            self.note(How.MIXES, node, "{} feeds it to a model")
        if layer.site is not None and layer.label.endswith(("LU", "Dropout")) and self.is_in_place(layer.site):
            self.write(arguments.at(0), node, NOTHING)
            return arguments.at(0)
        if layer.label in ("Identity", "Flatten", "Dropout", "Dropout2d"):
            return self.view(arguments.at(0), node, Kind.TENSOR)
        result = one(self.computed(Kind.TENSOR, node, given | {PARAMETER}))
        if layer.label in operations.PAIR_LAYERS:
            state = self.row(node, [result, result], "pair") if layer.label == "LSTM" else result
            return self.row(node, [result, state])
        return result | self._parts_called(layer, arguments, result, outer | {layer})

    def _parts_called(self, layer: Value, arguments: Arguments, between: Values, outer: Values) -> Values:
        """Those parts of a `Sequential` that are more than a step from one tensor to another."""
        inputs = Arguments(arguments.node, [arguments.at(0) | between])
        found = NOTHING
        for part in self.get((layer, Part.EVERYTHING)) - outer:
            if part.kind is not Kind.LAYER:
                found |= self.call(one(part), inputs)
            elif part.label == "Sequential" or part.label in operations.PAIR_LAYERS:
                found |= self.layer_call(part, inputs, outer)
        return found
