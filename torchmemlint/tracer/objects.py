"""What a Python object refers to, read without running any of the program's code."""

from __future__ import annotations

import ast
import collections
import contextlib
import gc
import itertools
import operator
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from .frames import variables_of
from .places import USER, owner_of

Edge = tuple[str, Any, Any]
"""(kind, key, child). The kind is ATTRIBUTE, ITEM or OTHER, whose key is already text."""
ATTRIBUTE, ITEM, OTHER = "attribute", "item", "other"
MISSING = object()

_LEAVES = (
    *(str, bytes, bytearray, int, float, complex, type(None), range, types.CodeType, types.ModuleType),
    *(weakref.ReferenceType, weakref.ProxyType, weakref.CallableProxyType, torch.dtype, torch.device),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.WrapperDescriptorType, property),
)
LEAF_TYPE_IDS = frozenset(id(kind) for kind in (*_LEAVES, bool, torch.Size))
_SEQUENCES = (list, tuple, collections.deque)
_SIZED = (dict, *_SEQUENCES, set, frozenset)
_TOOLING = (
    *("_pytest.", "pluggy.", "execnet.", "IPython.", "ipykernel.", "matplotlib."),
    *("torch.fx.", "torch._inductor.", "sympy.", f"{__package__}."),
)
_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: lambda a, b: a // b if b else MISSING,
    ast.Pow: lambda a, b: a**b if 0 <= b <= 64 and abs(a) <= 1024 else MISSING,
    ast.LShift: lambda a, b: a << b if type(a) is type(b) is int and 0 <= b <= 64 else MISSING,
}
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")
_NATIVE = (types.GetSetDescriptorType, types.MemberDescriptorType)
_TYPE_DICT = type.__dict__["__dict__"]
_TYPE_MRO = type.__dict__["__mro__"]

_layouts: dict[int, tuple[type, Any, list[tuple[str, Any]]]] = {}


def is_a(value: object, kind: type | tuple[type, ...]) -> bool:
    """`isinstance`, which would read a `__class__` property."""
    return issubclass(type(value), kind)


def type_name(value: object) -> str:
    return str(type.__dict__["__name__"].__get__(type(value)))


def lineage_of(value: object) -> list[Any]:
    """The namespaces of its class and that class's bases."""
    return [_TYPE_DICT.__get__(base) for base in _TYPE_MRO.__get__(type(value))]


def _layout(kind: type) -> tuple[type, Any, list[tuple[str, Any]]]:
    layout = _layouts.get(id(kind))
    if layout is None:
        tables = [_TYPE_DICT.__get__(base) for base in _TYPE_MRO.__get__(kind)]
        getter = next((table["__dict__"] for table in tables if type(table.get("__dict__")) in _NATIVE), None)
        slots = [
            (name, member)
            for table in tables
            for name, member in table.items()
            if type(member) is types.MemberDescriptorType and not name.startswith("__")
        ]
        layout = _layouts[id(kind)] = (kind, getter, slots)
    return layout


def forget_layouts() -> None:
    """Lets go of the classes seen in a walk; one made in a function can hold tensors."""
    _layouts.clear()


def attributes_of(value: object) -> dict[str, Any]:
    _, getter, slots = _layout(type(value))
    found: dict[str, Any] = {}
    if getter is not None:
        table = getter.__get__(value)
        found.update(dict.items(table) if is_a(table, dict) else table)
    for name, member in slots:
        with contextlib.suppress(AttributeError):
            found[name] = member.__get__(value)
    if is_a(value, torch.nn.Module):
        for name in _MODULE_TABLES:
            if is_a(found.get(name), dict):
                found.update(dict.items(found.pop(name)))
    return found


def set_attribute(owner: object, name: str, value: object) -> bool:
    """Only for one that the object has in its own `__dict__`."""
    getter = _layout(type(owner))[1]
    table = getter and getter.__get__(owner)
    if type(table) is not dict or name not in table:
        return False
    table[name] = value
    return True


def length_of(value: Any) -> int | None:
    for kind in _SIZED:
        if is_a(value, kind):
            return int(kind.__len__(value))
    return None


def items_of(value: Any) -> Iterable[tuple[Any, Any]]:
    if is_a(value, dict):
        return dict.items(value)
    for kind in _SIZED[1:]:
        if is_a(value, kind):
            return enumerate(kind.__iter__(value))
    return ()


def edges_of(value: Any, limit: int) -> Iterator[Edge]:
    """The object's references, with at most `limit` of a container's items."""
    if is_a(value, _LEAVES) or _is_tooling(type(value)):
        return
    special = _EDGES_BY_TYPE.get(id(type(value))) or (_class_edges if is_a(value, type) else None)
    if special is not None:
        yield from special(value)
        return
    if type_name(value) == "ndarray" and type(value).__module__ == "numpy":
        yield ATTRIBUTE, "base", value.base
        return
    if is_a(value, _SIZED):
        for key, child in list(itertools.islice(items_of(value), limit)):
            yield ITEM, key, child
            if id(type(key)) not in LEAF_TYPE_IDS:
                yield OTHER, ".keys()", key
        if type(value) in _SIZED:
            return
    elif is_a(value, BaseException):
        for name in ("__traceback__", "__context__", "__cause__", "args"):
            yield ATTRIBUTE, name, BaseException.__dict__[name].__get__(value)
    elif type(value) is types.GeneratorType:
        yield OTHER, "", value.gi_frame
    yield from ((ATTRIBUTE, name, child) for name, child in attributes_of(value).items())
    if not is_a(value, (torch.Tensor, torch.nn.Module, *_SIZED)):
        yield from _unnamed_edges(value, limit)


def _class_edges(kind: type) -> Iterator[Edge]:
    if _is_users_class(kind):
        yield from ((ATTRIBUTE, name, child) for name, child in list(_TYPE_DICT.__get__(kind).items()))


def _frame_edges(frame: types.FrameType) -> Iterator[Edge]:
    if frame.f_code.co_name != "<module>" and frame.f_globals.get("__package__") != __package__:
        scope = frame.f_code.co_name
        yield from ((OTHER, f" -> {name} in {scope}()", child) for name, child in variables_of(frame).items())


def _traceback_edges(traceback: types.TracebackType | None) -> Iterator[Edge]:
    while traceback is not None:
        yield OTHER, "", traceback.tb_frame
        traceback = traceback.tb_next


def _is_tooling(kind: type) -> bool:
    """A test runner's objects, the compiler's and the tracer's own lead to much that is not the program's."""
    module = _TYPE_DICT.__get__(kind).get("__module__")
    return type(module) is str and module.startswith(_TOOLING)


def _unnamed_edges(value: object, limit: int) -> Iterator[Edge]:
    """What only the collector can list: the entries of an `lru_cache`, the source of an iterator."""
    getter = _layout(type(value))[1]
    table = None if getter is None else getter.__get__(value)
    for child in gc.get_referents(value)[:limit]:
        if child is not table and not is_a(child, type):
            yield OTHER, "", child


def _function_edges(function: types.FunctionType) -> Iterator[Edge]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=False):
        with contextlib.suppress(ValueError):
            yield OTHER, f" -> {name} in its closure", cell.cell_contents
    yield ATTRIBUTE, "__defaults__", function.__defaults__
    yield ATTRIBUTE, "__kwdefaults__", function.__kwdefaults__
    yield from ((ATTRIBUTE, name, child) for name, child in list(function.__dict__.items()))


_EDGES_BY_TYPE: dict[int, Callable[[Any], Iterable[Edge]]] = {
    id(types.FunctionType): _function_edges,
    id(types.MethodType): lambda method: [
        (ATTRIBUTE, name, getattr(method, name)) for name in ("__self__", "__func__")
    ],
    id(types.FrameType): _frame_edges,
    id(types.TracebackType): _traceback_edges,
    id(torch._C._autograd.SavedTensor): lambda saved: [(OTHER, "", getattr(saved, "data", None))],
}


def _is_users_class(kind: type) -> bool:
    name = _TYPE_DICT.__get__(kind).get("__module__")
    return name == "__main__" or (type(name) is str and is_users_module(sys.modules.get(name)))


def is_users_module(module: object) -> bool:
    if type(module) is not types.ModuleType:
        return False
    filename = module.__dict__.get("__file__")
    return "_oh" in module.__dict__ or (
        type(filename) is str and filename.endswith(".py") and owner_of(filename) is USER
    )


def label_of(kind: str, key: Any) -> str:
    """An edge as it is written in a holder's path."""
    if kind is OTHER:
        return str(key)
    if kind is ATTRIBUTE and type(key) is str:
        return f"[{key}]" if key.isdigit() else f".{key}"
    if type(key) is str:
        return f"[{key[:60]!r}]"
    return f"[{key!r}]" if type(key) in (int, float, bool) else f"[<{type_name(key)}>]"


def value_of(expression: ast.expr, variables: Mapping[str, Any]) -> Any:
    """Evaluates names, attributes, subscripts and sums. Anything that would run code gives MISSING."""
    match expression:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return variables.get(name, MISSING)
        case ast.UnaryOp(ast.USub(), operand):
            return value_of(ast.BinOp(ast.Constant(0), ast.Sub(), operand), variables)
        case ast.BinOp(left, operation, right) if type(operation) in _ARITHMETIC:
            numbers = value_of(left, variables), value_of(right, variables)
            is_sound = all(type(number) in (int, float) for number in numbers)
            return _ARITHMETIC[type(operation)](*numbers) if is_sound else MISSING
        case ast.Call(ast.Name("len"), [container]):
            length = length_of(value_of(container, variables))
            return MISSING if length is None else length
        case ast.Attribute(owner, name):
            return _attribute(value_of(owner, variables), name)
        case ast.Subscript(owner, key):
            return _item(value_of(owner, variables), value_of(key, variables))
    return MISSING


def _attribute(owner: Any, name: str) -> Any:
    if name == "grad" and is_a(owner, torch.Tensor):
        return vars(torch._C._TensorBase)["grad"].__get__(owner)
    tables = (attributes_of(owner), *lineage_of(owner), *([owner] if is_a(owner, dict) else ()))
    return next((table[name] for table in map(_plain, tables) if name in table), MISSING)


def _plain(table: Any) -> Any:
    return dict(dict.items(table)) if is_a(table, dict) and type(table) is not dict else table


def _item(owner: Any, key: Any) -> Any:
    if type(key) not in (int, str):
        return MISSING
    if is_a(owner, torch.nn.Module):
        return attributes_of(owner).get(str(key), MISSING)
    if type(key) is int and key < 0 and is_a(owner, _SEQUENCES):
        key += length_of(owner) or 0
    return next((child for name, child in items_of(owner) if type(name) is type(key) and name == key), MISSING)
