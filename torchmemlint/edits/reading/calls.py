"""Calls and attributes: the project's functions and classes are followed, and the rest is listed or escapes."""

from __future__ import annotations

import ast
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator

from torchmemlint.edits.file import FUNCTIONS, called_name, last_name
from torchmemlint.edits.reading import operations
from torchmemlint.edits.reading.containers import Containers
from torchmemlint.edits.reading.memory import (
    COMPUTED,
    NONE,
    NOTHING,
    OUTPUT,
    PARAMETER,
    PLAIN,
    TENSORS,
    UNKNOWN,
    How,
    Kind,
    Part,
    Task,
    Use,
    Value,
    Values,
)
from torchmemlint.edits.reading.names import Names
from torchmemlint.edits.reading.tensors import UNLISTED, Arguments, one, union

MODULE = "torch.nn.Module"
_INERT_BASES = {MODULE, "builtins.object", "abc.ABC", "typing.NamedTuple", "torch.autograd.Function"}
"""They do nothing with what a subclass keeps in its attributes."""
_CONSTRUCTORS = ("__init__", "__post_init__")
_CALLED_IN_SIGHT = (*_CONSTRUCTORS, "__call__", "__enter__", "__getitem__", "__setitem__")


def decorators_of(definition: ast.AST | None) -> set[str | None]:
    return {called_name(found) or last_name(found) for found in getattr(definition, "decorator_list", ())}


class Calls(Containers):
    def __init__(self, names: Names) -> None:
        super().__init__(names)
        self.guesses = False
        """Whether unlisted code is taken to hand back what it was given, to see where that would lead."""
        self.home: dict[ast.AST | None, Names] = {names.file.tree: names}
        """The file of each module, class and function."""
        self.callees: dict[ast.AST, dict[ast.AST, None]] = defaultdict(dict)
        self.called: dict[ast.AST, Values] = {}
        self.seen: dict[ast.AST, Values] = {}
        """The values of each expression, before any is followed."""
        self.unlisted_calls: set[ast.AST] = set()

    @abstractmethod
    def imported(self, module: Value, name: str) -> Values: ...

    @abstractmethod
    def library_call(self, name: str, arguments: Arguments) -> Values: ...

    @abstractmethod
    def layer_call(self, layer: Value, arguments: Arguments) -> Values: ...

    @abstractmethod
    def may_be_overridden(self, name: str) -> bool: ...

    def unlisted(self, node: ast.AST, values: Values, what: str = UNLISTED) -> Values:
        self.escape(values, self.use(How.ESCAPES, node, what))
        functions = [value for value in values if value.kind is Kind.FUNCTION]
        given = [value for value in values if value.kind is not Kind.INSTANCE or self._is_taken_apart(value, node)]
        is_marked = self.carries(given) and (self.guesses or any(v.is_marked and v.kind is Kind.UNKNOWN for v in given))
        result = self.new(Kind.UNKNOWN, node, is_marked=is_marked)
        if not self.is_following:
            self.unlisted_calls.add(node)
            self.made_from[result] = self.made_from.get(result, NOTHING) | values
        if is_marked and self.guesses:
            self._guess_effect(node, one(result))
        returned = union(self.invoke(function, Arguments(node, loose=one(result))) for function in functions)
        return one(self.like(result, is_marked=True) if self.carries(returned) and self.guesses else result)

    def _is_taken_apart(self, instance: Value, node: ast.AST) -> bool:
        """As a record or a container is. `DistributedDataParallel(model)` does not hand back what the model stores."""
        if not self.guesses or instance.of is None or called_name(node) in ("getattr", "vars"):
            return self.guesses
        is_record = instance.label == "named tuple" or "dataclass" in decorators_of(instance.of.site)
        return is_record or any(self._defines(instance.of, name) for name in ("__iter__", "__getitem__", "__add__"))

    def _guess_effect(self, node: ast.AST, given: Values) -> None:
        """A call whose result is dropped, as `heappush(heap, x)`, probably changes its object or first argument."""
        if not isinstance(node, ast.Call) or not isinstance(self.task.names.file.parents.get(node), ast.Expr):
            return
        subject = node.func.value if isinstance(node.func, ast.Attribute) else node.func
        unknown = [value for value in self.seen.get(subject, NOTHING) if value.kind is Kind.UNKNOWN]
        changed = union(self.made_from.get(value, NOTHING) for value in unknown)
        changed |= self.seen.get(subject, NOTHING) | (
            self.seen.get(node.args[0], NOTHING) if node.args[1:] else NOTHING
        )
        for value in changed:
            if value.kind is Kind.BOX:
                self.put(value, Part.LOOSE, given)
            elif value.kind is Kind.TENSOR and value != PARAMETER:
                self.write(one(value), node, given)
            elif value.kind is Kind.INSTANCE and called_name(node) == "setattr":
                for name in self._names_of(value.of):
                    self.put(value, name, given)

    def expose(self, value: Value, use: Use) -> None:
        if value.kind is Kind.BOX and value.label != "tuple":
            self.put(value, Part.LOOSE, UNKNOWN)
            self.add((value, Part.KEYS), UNKNOWN)
        elif value.kind in (Kind.FUNCTION, Kind.CLASS, Kind.INSTANCE):
            self.schedule(Task(Exposure(value), self.task.names))

    def use_from_outside(self, value: Value) -> None:
        use, anything = self.escapes[value], Arguments(value.site or self.task.node, loose=UNKNOWN)
        if value.kind is Kind.CLASS:
            self.escape(self.construct(value, anything), use)
        elif value.kind is Kind.INSTANCE and value.of is not None:
            self.escape(self._methods(value) | self._class_variables(value.of), use)
        elif value.kind is Kind.FUNCTION and value.site is not None:
            name = getattr(value.site, "name", "the lambda")
            how, what = How.ESCAPES, f"`{name}` hands it to a caller that is out of sight"
            if name in operations.RETURNS_A_LOSS and not self.follows_device and self.guesses:
                how, what = How.NEEDS_GRAPH, f"the framework backpropagates what `{name}` returns"
            self.escape(self.invoke(value, anything), Use(how, self.home[value.site], value.site, what))

    def family(self, cls: Value | None) -> list[Value]:
        """The class and all its bases."""
        found = [cls] if cls else []
        for member in found:
            found += [base for base in self.get((member, Part.BASES)) if base not in found]
        return found

    def outside(self, cls: Value | None) -> set[str]:
        return {base.label for base in self.family(cls) if base.kind is not Kind.CLASS}

    def _names_of(self, cls: Value | None) -> Iterator[str]:
        for member in self.family(cls):
            if member.kind is Kind.CLASS and member.site is not None:
                yield from sorted(self.home[member.site].members[member.site])

    def _defines(self, cls: Value | None, name: str) -> bool:
        classes = (member.site for member in self.family(cls) if member.kind is Kind.CLASS and member.site)
        return any(name in self.home[site].members[site] for site in classes)

    def _methods(self, instance: Value) -> Values:
        names = (name for name in self._names_of(instance.of) if name not in _CONSTRUCTORS)
        found = union(self._inherited(instance.of, name) for name in names)
        return frozenset(self._bound(value, instance) for value in found if value.kind is Kind.FUNCTION)

    def _class_variables(self, cls: Value) -> Values:
        found = union(self.get((member, Part.EVERYTHING)) for member in self.family(cls))
        return frozenset(value for value in found if value.kind is not Kind.FUNCTION)

    def _inherited(self, cls: Value | None, name: str, skip: bool = False, seen: Values = NOTHING) -> Values:
        if cls is None or cls.kind is not Kind.CLASS or cls in seen:
            return NOTHING
        own = NOTHING if skip else self.get((cls, name))
        if not skip and (cls.site, name) in self.home[cls.site].bindings:
            return own
        return own | union(self._inherited(base, name, False, seen | {cls}) for base in self.get((cls, Part.BASES)))

    def _bound(self, value: Value, receiver: Value) -> Value:
        decorators = decorators_of(value.site)
        if value.kind is not Kind.FUNCTION or "staticmethod" in decorators or value.of is not None:
            return value
        if "classmethod" in decorators:
            return self.like(value, of=receiver.of if receiver.kind is Kind.INSTANCE else receiver)
        return self.like(value, of=receiver) if receiver.kind is Kind.INSTANCE else value

    def member(self, holder: Value, name: str, node: ast.AST) -> Values:
        """What the project's own code gives an instance, a class or `super()` under a name."""
        is_super = holder.kind is Kind.SUPER
        receiver = holder.of if is_super and holder.of else holder
        cls = self.value(Kind.CLASS, holder.site) if holder.kind is not Kind.INSTANCE else holder.of
        found = self.get((holder, name)) if holder.kind is Kind.INSTANCE else NOTHING
        # With several bases, `super()` may lead to any other class of the object.
        owners = [other for other in self.family(receiver.of or receiver) if other != cls] if is_super else []
        siblings = [other for other in owners if cls not in self.family(other)]
        for value in self._inherited(cls, name, skip=is_super) | union(self.get((other, name)) for other in siblings):
            bound = self._bound(value, receiver)
            is_property = bound.of is not None and decorators_of(value.site) & {"property", "cached_property"}
            found |= self.invoke(bound, Arguments(node)) if is_property else one(bound)
        return found

    def attribute(self, holder: Value, name: str, node: ast.AST) -> Values:
        if holder.kind in (Kind.INSTANCE, Kind.CLASS, Kind.SUPER):
            return self._object_attribute(holder, name, node)
        if holder.kind is Kind.IMPORTED:
            return self.imported(holder, name)
        if holder.kind in (Kind.NONE, Kind.PLAIN, Kind.REPORTER):
            return NOTHING if holder.kind is Kind.NONE else one(holder)
        if holder.kind is Kind.BOX and name in ("values", "indices") and holder.label == "tuple":
            return self.get((holder, name))
        if holder.kind in (*TENSORS, Kind.UNKNOWN) and (found := self.tensor_attribute(holder, name, node)) is not None:
            return found
        if holder.kind in (Kind.LAYER, Kind.UNKNOWN) and name in ("weight", "bias") and not holder.is_marked:
            return one(PARAMETER) if holder.kind is Kind.LAYER else one(PARAMETER) | self._foreign(name)
        if holder.kind is Kind.UNKNOWN and not holder.is_marked:
            is_result = holder.label == OUTPUT
            return self._foreign(name) | (self.view(one(holder), node, Kind.UNKNOWN) if is_result else NOTHING)
        return self.unlisted(node, one(holder)) | (self._foreign(name) if holder.kind is Kind.LAYER else NOTHING)

    def _foreign(self, name: str) -> Values:
        """An attribute of an unknown object goes by its name alone."""
        field = self.value(Kind.UNKNOWN, label=f".{name}")
        return one(field) | self.get((field, name))

    def _object_attribute(self, holder: Value, name: str, node: ast.AST) -> Values:
        parent = self.task.names.file.parents.get(node)
        if name == "__dict__" and isinstance(parent, ast.keyword) and parent.arg is None:
            return one(self.box(node, "dict", self.get((holder, Part.EVERYTHING))))
        if name == "__class__" and holder.kind is Kind.INSTANCE and holder.of:
            return one(holder.of)
        if name in ("__name__", "training"):
            return PLAIN
        found = self.member(holder, name, node)
        cls = holder.of if holder.kind is Kind.INSTANCE else self.value(Kind.CLASS, holder.site)
        if self._defines(cls, name):
            return found
        if name.startswith("_") or name in operations.MODULE_PLAIN or self._defines(cls, "__getattr__"):
            return found | self.unlisted(node, one(holder))
        return found | (self._foreign(name) if self.outside(cls) or self.get((holder, Part.ESCAPED)) else NOTHING)

    def store_attribute(self, holder: Value, name: str, values: Values, node: ast.AST) -> None:
        if holder.kind in (Kind.INSTANCE, Kind.CLASS):
            self.put(holder, name, values)
            if self._defines(holder.of, "__setattr__") or any(
                value.kind is Kind.FUNCTION for value in self._inherited(holder.of, name)
            ):
                self.unlisted(node, values | {holder})  # A property's setter runs.
        elif holder.kind is not Kind.NONE:
            if name == "data":
                self.write(one(holder), node, NOTHING)
                self.reshaped.update({} if self.is_following else {holder: node})
            elif name in operations.GRAPH_ATTRIBUTES:
                self.needs_graph(one(holder), node, name)
            if not (name == "data" and holder.kind in TENSORS):
                self.hand_over(self.value(Kind.UNKNOWN, label=f".{name}"), name, values, node)

    def call(self, callees: Values, arguments: Arguments) -> Values:
        if not self.is_following:
            self.called[arguments.node] = self.called.get(arguments.node, NOTHING) | callees
        return union(self._call(callee, arguments) for callee in callees)

    def _call(self, callee: Value, arguments: Arguments) -> Values:
        if callee.kind is Kind.FUNCTION:
            return self.invoke(callee, arguments)
        if callee.kind is Kind.CLASS:
            return self.construct(callee, arguments)
        if callee.kind is Kind.IMPORTED:
            return self.library_call(callee.label, arguments)
        if callee.kind is Kind.LAYER:
            return self.layer_call(callee, arguments)
        if callee.kind is Kind.INSTANCE:
            self.pass_hooks(callee, arguments)
            name = "__call__" if self._defines(callee.of, "__call__") else "forward"
            return self.method(callee, name, arguments)
        if callee.kind is Kind.NONE:
            return NOTHING
        results = self.unlisted(arguments.node, arguments.everything | {callee})
        outputs = frozenset(self.like(result, label=OUTPUT) for result in results)
        if not self.is_following:
            self.made_from.update(dict.fromkeys(outputs, results | {PARAMETER}))
        return outputs

    def pass_hooks(self, module: Value, arguments: Arguments) -> None:
        if self.carries(arguments.everything) and self.get((module, Part.ESCAPED)):
            self.note(How.ESCAPES, arguments.node, "{} may show it to a hook")

    def invoke(self, function: Value, arguments: Arguments) -> Values:
        definition, names = function.site, self.home[function.site]
        assert isinstance(definition, (*FUNCTIONS, ast.Lambda))
        if not self.is_following:
            self.callees[self.task.node][definition] = None
        is_marked = self.carries(arguments.everything)
        given = [one(function.of), *arguments.positional] if function.of else arguments.positional
        self._bind(definition.args, given, arguments, is_marked)
        if self.add((definition, "entered", is_marked), PLAIN):
            for node in [definition] if isinstance(definition, ast.Lambda) else names.statements_in(definition):
                self.schedule(Task(node, names, is_marked))
        if definition in names.generators:
            return one(self.value(Kind.BOX, definition, "list", in_marked_call=is_marked))
        order = names.order(definition)
        falls_off = not isinstance(definition, ast.Lambda) and any(
            not isinstance(point, ast.Return) for point in order.before[order.exit]
        )
        return self.get((definition, "result", is_marked)) | (NONE if falls_off else NOTHING)

    def _bind(self, parameters: ast.arguments, given: list[Values], arguments: Arguments, is_marked: bool) -> None:
        ordered = [*parameters.posonlyargs, *parameters.args]
        for index, parameter in enumerate([*ordered, *parameters.kwonlyargs]):
            if index < min(len(given), len(ordered)):
                values = given[index]
            else:
                values = arguments.keywords.get(parameter.arg) or (arguments.loose | self.get((parameter, "default")))
            self.add((parameter, is_marked), values)
        named = {parameter.arg for parameter in (*ordered, *parameters.kwonlyargs)}
        unnamed = [values for name, values in arguments.keywords.items() if name not in named]
        for rest, label, extra in (
            (parameters.vararg, "list", given[len(ordered) :]),
            (parameters.kwarg, "dict", unnamed),
        ):
            if rest is not None:
                made = self.value(Kind.BOX, rest, label, in_marked_call=is_marked)
                self.put(made, Part.LOOSE, arguments.loose | union(extra))
                self.add((made, Part.KEYS), PLAIN)
                self.add((rest, is_marked), one(made))

    def construct(self, cls: Value, arguments: Arguments) -> Values:
        node, outside = arguments.node, self.outside(cls)
        is_tuple = "typing.NamedTuple" in outside
        instance = self.like(self.new(Kind.INSTANCE, node, "named tuple" if is_tuple else ""), of=cls)
        if is_tuple or "dataclass" in decorators_of(cls.site):
            self._fill_record(instance, arguments)
        elif not self._defines(cls, "__init__"):
            self.unlisted(node, arguments.everything)
        self.call(self.member(instance, "__init__", node), arguments)
        self.call(self.member(instance, "__post_init__", node), Arguments(node))
        if outside - _INERT_BASES or self._defines(cls, "__new__"):
            what = f"a base class of `{getattr(cls.site, 'name', '')}` is out of sight, and could read it"
            self.escape([instance], Use(How.ESCAPES, self.home[cls.site], cls.site or node, what))
        for name in self._names_of(cls):
            if name.startswith("__") and name.endswith("__") and name not in _CALLED_IN_SIGHT:
                self._call_implicitly(instance, name, node)
        return one(instance)

    def _call_implicitly(self, instance: Value, name: str, node: ast.AST) -> None:
        """Python calls such methods as `__str__` and `__exit__` where the code does not show it."""
        for method in self.member(instance, name, node):
            if method.kind is Kind.FUNCTION:
                self.invoke(method, Arguments(node, loose=UNKNOWN))

    def _fill_record(self, instance: Value, arguments: Arguments) -> None:
        classes = [member.site for member in reversed(self.family(instance.of)) if member.kind is Kind.CLASS]
        annotated = (line for site in classes for line in getattr(site, "body", ()) if isinstance(line, ast.AnnAssign))
        fields = dict.fromkeys(last_name(line.target) or "" for line in annotated)
        for index, name in enumerate(fields):
            values = arguments.at(index) | arguments.keywords.get(name, NOTHING)
            values |= NOTHING if arguments.positional[index:] else self._inherited(instance.of, name)
            self.put(instance, name, values)
            self.put(instance, ("[]", index), values)

    def method(self, receiver: Value, name: str, arguments: Arguments) -> Values:
        node, found = arguments.node, None
        if name in operations.FORWARD_HOOKS and not arguments.keywords:
            self._call_hook(receiver, arguments)
        if receiver.kind in (Kind.INSTANCE, Kind.CLASS, Kind.SUPER):
            return self._object_method(receiver, name, arguments)
        if receiver.kind in (Kind.IMPORTED, Kind.NONE):
            return self.call(self.attribute(receiver, name, node), arguments)
        if name in operations.BACKWARD_METHODS or name in operations.GRAPH_ATTRIBUTES:
            self.needs_graph(arguments.everything | {receiver}, node, name)
        if receiver.kind is Kind.BOX:
            found = self.box_method(receiver, name, arguments)
        elif receiver.kind is Kind.LAYER:
            found = self._module_method(receiver, name, arguments)
        elif receiver.kind in TENSORS or receiver.label == COMPUTED:
            kind = Kind.TENSOR if receiver.kind is Kind.TENSOR else Kind.LIKELY
            found = self.operation(name, one(receiver), arguments, kind)
        elif receiver.kind in (Kind.PLAIN, Kind.REPORTER, Kind.UNKNOWN):
            found = self._foreign_method(receiver, name, arguments)
        return self.unlisted(node, arguments.everything | {receiver}) if found is None else found

    def _call_hook(self, module: Value, arguments: Arguments) -> None:
        """With what is known of its arguments: the inputs are a tuple, and so is the output of some layers."""
        node = arguments.node
        outputs = one(self.box(node, "tuple", UNKNOWN)) if module.label in operations.PAIR_LAYERS else NOTHING
        for forward in self.member(module, "forward", node) if module.kind is Kind.INSTANCE else ():
            outputs |= frozenset(value for value in self.get((forward.site, "result", False)) if value.kind is Kind.BOX)
        hooks = frozenset(value for value in arguments.at(0) if value.kind is Kind.FUNCTION)
        self.call(hooks, Arguments(node, [one(module), one(self.box(node, "tuple", UNKNOWN)), outputs]))

    def _foreign_method(self, receiver: Value, name: str, arguments: Arguments) -> Values | None:
        node, given = arguments.node, arguments.everything
        if name in operations.STORING_METHODS and (receiver.kind is not Kind.UNKNOWN or name != "add"):
            self.hand_over(receiver, Part.LOOSE, given, node)
            return self.unlisted(node, given | {receiver})
        if (receiver.kind is not Kind.UNKNOWN and name not in ("get", "pop")) or name in operations.REPORTING_METHODS:
            return self.report(arguments, one(receiver) if receiver.kind is Kind.REPORTER else PLAIN)
        if name in ("parameters", "named_parameters", "state_dict"):
            return self._module_method(receiver, name, arguments)
        self.escape(given, self.use(How.ESCAPES, node, UNLISTED))
        if name in operations.MODULE_ITSELF and receiver.label != OUTPUT and not receiver.is_marked:
            return one(receiver)
        if name.endswith("_") and self.guesses and self.carries(given):
            self.unlisted(node, given)
        return self.operation(name, one(receiver), arguments, Kind.LIKELY)

    def report(self, arguments: Arguments, result: Values) -> Values:
        """A use that reads values at most."""
        callbacks = frozenset(value for value in arguments.everything if value.kind in (Kind.FUNCTION, Kind.CLASS))
        if callbacks and called_name(arguments.node) != "isinstance":
            return self.unlisted(arguments.node, arguments.everything)
        if self.carries(arguments.everything):
            self.note(How.READS, arguments.node, "{} reads it")
        return result

    def _object_method(self, receiver: Value, name: str, arguments: Arguments) -> Values:
        node, is_super = arguments.node, receiver.kind is Kind.SUPER
        found = self.member(receiver, name, node)
        owner = receiver.of if is_super and receiver.of else receiver
        cls = receiver.of if receiver.kind is Kind.INSTANCE else self.value(Kind.CLASS, receiver.site)
        if isinstance(owner.site, ast.ClassDef) and self.carries(arguments.everything) and self.may_be_overridden(name):
            self.note(How.ESCAPES, node, "another file could override the method in {}")
        results = self.call(found, arguments)
        bases = [base for base in self.get((cls, Part.BASES)) if base.kind is Kind.CLASS] if is_super else [cls]
        if any(self._defines(base, name) for base in bases):
            return results if found else self.unreached(arguments)
        return results | self._library_method(owner, self.outside(cls), name, arguments)

    def _library_method(self, owner: Value, bases: set[str], name: str, arguments: Arguments) -> Values:
        """One that the object has from a base class outside the project."""
        node = arguments.node
        if name == "apply" and "torch.autograd.Function" in bases and owner.kind is Kind.CLASS:
            self.unlisted(node, arguments.everything | {owner})
            with_context = Arguments(node, [UNKNOWN, *arguments.positional], arguments.keywords, arguments.loose)
            return self.call(self.member(owner, "forward", node), with_context)
        if name in ("log", "log_dict") and any(base.endswith(".LightningModule") for base in bases):
            return self.report(arguments, NONE)
        if name in operations.BACKWARD_METHODS:
            self.needs_graph(arguments.everything, node, name)
        found = self._module_method(owner, name, arguments) if MODULE in bases or name == "__init__" else None
        return self.unlisted(node, arguments.everything | {owner}) if found is None else found

    def unreached(self, arguments: Arguments) -> Values:
        """A call of something that was given no value. Once all is settled, that is a gap in what was seen."""
        if self.carries(arguments.everything):
            self.note(How.ESCAPES, arguments.node, UNLISTED)
        return NOTHING

    def _module_method(self, module: Value, name: str, arguments: Arguments) -> Values | None:
        node = arguments.node
        if name in operations.MODULE_ITSELF:
            return one(module)
        if name in operations.MODULE_PLAIN:
            self.unlisted(node, arguments.everything)
            return NONE
        if name in ("parameters", "named_parameters"):
            each = one(PARAMETER) if name == "parameters" else self.row(node, [PLAIN, one(PARAMETER)])
            return one(self.box(node, "list", each))
        if name == "state_dict" and "keep_vars" not in arguments.keywords:
            return self.view(one(PARAMETER), node, Kind.UNKNOWN, keeps_graph=False)
        key = node.args[0] if name == "register_buffer" and isinstance(node, ast.Call) and node.args else None
        if isinstance(key, ast.Constant) and module.kind is Kind.INSTANCE:
            self.put(module, key.value, arguments.at(1) | arguments.keywords.get("tensor", NOTHING))
            return NONE
        return None


class Exposure(ast.AST):
    """Stands in a task for the unseen code that has a function, a class or an instance."""

    def __init__(self, value: Value) -> None:
        super().__init__()
        self.exposed = value
