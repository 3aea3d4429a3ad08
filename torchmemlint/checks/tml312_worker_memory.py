"""TML312: a data set's cache or large Python list is copied into every loader worker."""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.checks.candidates import (
    Candidate,
    Verdict,
    finding,
)
from torchmemlint.flow.semantics import kinds, operations
from torchmemlint.index.classes import ClassInfo, keeps_something, own_path
from torchmemlint.index.project import Index
from torchmemlint.index.symbols import Defined
from torchmemlint.model.findings import Finding, Level
from torchmemlint.syntax import ir
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition, last_name, steps_of

_SAMPLE_READERS = frozenset({"load", "imread", "read_image", "read_video", "read"})
_OPENERS = ("h5py.File", "lmdb.open", "numpy.memmap", "zarr.open", "zipfile.ZipFile", "tarfile.open")
_MEASURES = frozenset({"len", "int", "float", "bool", "str", "shape", "size", "height", "width", "item"})
_WHOLE_FILE_READERS = ("json.load", "pickle.load")
"""A file that is read by lines is mostly a list of file names, of a few megabytes at most."""
_GROWTH = (
    "Host memory grows to the size of the data set for each worker, and is thrown away with them unless they persist."
)


def check_outline(index: Index) -> Iterator[Verdict]:
    module = index.checked
    for definition in module.outline.definitions:
        if not definition.is_class or "__getitem__" not in definition.members:
            continue
        cls = index.class_info(module, definition)
        if not kinds.is_dataset_class(cls):
            continue
        found = [*_caches(index, cls), *_filled_entries(index, cls), *_cached_readers(index, cls), *_lists(index, cls)]
        if found and _has_workers(index):
            yield from found


def _fetching(cls: ClassInfo) -> list[Definition]:
    return _reached_from(cls, cls.definition.members["__getitem__"])


def _reached_from(cls: ClassInfo, first: Definition) -> list[Definition]:
    """A method, and those of its own class that it calls."""
    members = cls.definition.members
    reached = [first]
    for method in reached:
        called = (members.get(own_path(method, path) or "") for path in sorted(method.usage.calls))
        reached += [other for other in called if other is not None and other not in reached]
    return reached


def _own_assignments(module: Module, method: Definition) -> Iterator[tuple[ir.Assign, ir.Expr, str]]:
    for statement in (each for each in ir.statements_in(module.body(method)) if isinstance(each, ir.Assign)):
        for target in statement.targets:
            if path := own_path(method, ir.path_of(target)):
                yield statement, target, path


def _caches(index: Index, cls: ClassInfo) -> Iterator[Candidate]:
    module = cls.module
    for method in _fetching(cls):
        if not keeps_something(method) or len(method.parameters) < 2:
            continue
        for statement, target, path in _own_assignments(module, method):
            attribute = steps_of(path)[0]
            names = (
                {node.id for node in ir.walk(target.indices) if isinstance(node, ir.Name)}
                if isinstance(target, ir.Subscript)
                else set()
            )
            # What comes from a variable or a call may be a sample; a counter or a flag is not.
            is_sample = not isinstance(statement.value, ir.Literal | ir.Binary | ir.Compare)
            is_sample &= not _is_a_tool(index, module, method, statement.value) and not _is_a_measure(statement.value)
            is_sample &= not _replaces_an_entry(module.body(method), statement, target)
            is_sample &= not _is_on_failure(module.body(method), statement, target)
            is_limited = any(
                ir.called_name(node) == "len" and ir.contains(node, getattr(target, "value", target))
                for node in ir.walk(module.body(method))
            )
            if (
                names
                and is_sample
                and not is_limited
                and not cls.clearers(attribute)
                and _is_plain_container(cls, attribute)
                and not _is_filled_beforehand(cls, method, attribute)
            ):
                level: Level = "note" if _is_on_request(module.body(method), statement) else "warning"
                yield Candidate(target, _cache_finding(module, statement, f"`{method.receiver}.{attribute}`", level))


def _is_filled_beforehand(cls: ClassInfo, filler: Definition, attribute: str) -> bool:
    """By the constructor, itself or through the method that fills it. The workers then share it."""
    constructor = cls.definition.members.get("__init__")
    for method in _reached_from(cls, constructor) if constructor else ():
        usage = method.usage
        repeated = {own_path(method, path) for path in (*usage.loop_calls, *usage.reads)}
        ways = (f"{method.receiver}.{attribute}[]" in usage.writes, f"{method.receiver}[]" in usage.reads)
        if filler.name in repeated or (usage.has_loop and any(ways)):
            return True
    return False


def _filled_entries(index: Index, cls: ClassInfo) -> Iterator[Candidate]:
    """`row = self.rows[i]`, then `row["image"] = imread(row["path"])`: each row keeps its sample."""
    for method in _fetching(cls):
        usage = method.usage
        writes_to_an_alias = any(path.endswith("[]") and steps_of(path)[0] in usage.aliases for path in usage.writes)
        if not writes_to_an_alias or not any(map(_reads_a_sample, usage.calls)):
            continue
        body = cls.module.body(method)
        rows: dict[str, str] = {}
        samples: set[str] = set()
        for statement in (each for each in ir.statements_in(body) if isinstance(each, ir.Assign)):
            target, value = statement.targets[0], statement.value
            is_sample = _has_a_sample(value, samples) and not _is_a_tool(index, cls.module, method, value)
            if isinstance(target, ir.Display) and target.items:
                target = target.items[0]  # `samples, rate = load(path)`
            if isinstance(target, ir.Name):
                picked = own_path(method, ir.path_of(value)) or ""
                rows[target.id] = picked.removesuffix("[]") if picked.endswith("[]") else ""
                (samples.add if is_sample else samples.discard)(target.id)
            elif isinstance(target, ir.Subscript) and is_sample:
                row = ir.path_of(target.value)
                attribute = rows.get(row, "")
                if not attribute.isidentifier() or f"{row}[]" in usage.drops or f"{row}.pop" in usage.calls:
                    continue
                if _has_plain_rows(index, cls, attribute) and not _is_filled_beforehand(cls, method, attribute):
                    level: Level = "note" if _is_on_request(body, statement) else "warning"
                    yield Candidate(target, _entry_finding(cls.module, statement, target.value, attribute, level))
                    break


def _reads_a_sample(call: str) -> bool:
    return last_name(call) in _SAMPLE_READERS or call.endswith("Image.open")


def _has_a_sample(value: ir.Expr, samples: set[str]) -> bool:
    """It reads a file, or is made from a variable that has what was read."""
    nodes = list(ir.walk(value))
    reads = any(_reads_a_sample(ir.path_of(node.func)) for node in nodes if isinstance(node, ir.Call))
    is_made_from_one = any(isinstance(node, ir.Name) and node.id in samples for node in nodes)
    names = {ir.called_name(node) or getattr(node, "name", "") for node in nodes}
    is_small = isinstance(value, ir.Attribute) or not names.isdisjoint((*_MEASURES, *operations.REDUCTIONS))
    return (reads or is_made_from_one) and not is_small


def _has_plain_rows(index: Index, cls: ClassInfo, attribute: str) -> bool:
    """Unlike a table, which makes a new row each time that it is asked for one."""
    made = [(module, value) for module, _, value in _set_up_as(cls, attribute) if isinstance(value, ir.Call)]
    is_read = any(index.symbols.outside_name(home, ir.path_of(it.func)) in _WHOLE_FILE_READERS for home, it in made)
    return is_read or any(ir.called_name(it) == "to_dict" for _, it in made) or _is_plain_container(cls, attribute)


def _entry_finding(module: Module, at: ir.Node, row: ir.Expr, attribute: str, level: Level) -> Finding:
    name = module.source_of(row)
    return finding(
        "TML312",
        level,
        module,
        at,
        f"`{name}` is an entry of `self.{attribute}`, so each loader worker keeps every sample that it has read.",
        _GROWTH,
        f"Fill a copy, as from `{name}.copy()`.",
    )


def _cached_readers(index: Index, cls: ClassInfo) -> Iterator[Candidate]:
    """Functions with `functools.cache`, or `lru_cache(maxsize=None)`, that read a sample's file."""
    module, fetching = cls.module, _fetching(cls)
    called = (index.symbols.resolve(module, path, it) for it in fetching for path in sorted(it.usage.calls))
    helpers = [found.definition for found in called if isinstance(found, Defined) and found.module is module]
    for function in dict.fromkeys([*fetching, *helpers]):
        reads_a_file = any(map(_reads_a_sample, function.usage.calls))
        is_keyed = len(function.parameters) > bool(function.receiver)
        for decorator in module.function(function).decorators if function.decorators and reads_a_file else ():
            if is_keyed and _is_an_endless_cache(index, module, decorator):
                yield Candidate(decorator, _cache_finding(module, decorator, f"`{function.name}`", "warning"))


def _is_an_endless_cache(index: Index, module: Module, decorator: ir.Expr) -> bool:
    name = index.symbols.outside_name(module, ir.path_of(decorator).removesuffix("()"))
    size = decorator.arguments[0].value if isinstance(decorator, ir.Call) and decorator.arguments else None
    has_no_limit = isinstance(size, ir.Literal) and size.value is None
    return name == "functools.cache" or (name == "functools.lru_cache" and has_no_limit)


def _cache_finding(module: Module, at: ir.Node, cache: str, level: Level) -> Finding:
    return finding(
        "TML312",
        level,
        module,
        at,
        f"{cache} caches every sample, and each loader worker fills a copy of its own.",
        _GROWTH,
        "Drop the cache, or fill one array or tensor before the workers start, which they then share.",
    )


def _is_on_request(body: list[ir.Stmt], statement: ir.Assign) -> bool:
    """It is under `if self.cache:`, so whoever builds the data set has chosen it."""
    return any(
        isinstance(each, ir.If)
        and isinstance(each.test, ir.Attribute)
        and "cache" in each.test.name
        and statement in ir.statements_in(each.body)
        for each in ir.statements_in(body)
    )


def _is_on_failure(body: list[ir.Stmt], statement: ir.Assign, target: ir.Expr) -> bool:
    """It lists the few samples that could not be read. After a failed look in the same place, it fills a cache."""
    attempts = (each for each in ir.statements_in(body) if isinstance(each, ir.Try))
    others = (it for it in attempts if not any(ir.contains(each, getattr(target, "value", target)) for each in it.body))
    return any(ir.is_inside(statement, handler) for each in others for handler in each.handlers)


def _is_a_tool(index: Index, module: Module, method: Definition, value: ir.Expr) -> bool:
    """`Resample(rate, 16000)`, of which there is one for each setting, or an open file that holds many samples."""
    sources = [each for _, each in module.assigned_to(method, value.id)] if isinstance(value, ir.Name) else [value]
    name = index.symbols.outside_name(module, ir.path_of(value.func), method) if isinstance(value, ir.Call) else ""
    is_mapped = any(getattr(node, "keyword", None) in ("mmap_mode", "mmap") for node in ir.walk(value))
    calls = (each for each in sources[-1:] if isinstance(each, ir.Call))
    is_opened = any(index.symbols.outside_name(module, ir.path_of(each.func), method) in _OPENERS for each in calls)
    is_a_source = is_mapped or is_opened or set(map(ir.path_of, sources)) == {"iter()"}
    return is_a_source or (".transforms." in name and last_name(name)[:1].isupper())


def _is_a_measure(value: ir.Expr) -> bool:
    """A sample's length or size."""
    if ir.called_name(value) in ("tensor", "tuple") and isinstance(value, ir.Call) and value.arguments:
        value = value.arguments[0].value
    return steps_of(ir.path_of(value))[-1] in _MEASURES


def _replaces_an_entry(body: list[ir.Stmt], statement: ir.Assign, target: ir.Expr) -> bool:
    """The method has read the same entry, and has not asked whether it is there."""
    earlier = [each for each in body if isinstance(each, ir.Assign) and each.end <= statement.start]
    asks = any(isinstance(node, ir.Compare) and node.operator in ("Is", "IsNot") for node in ir.walk(body))
    return not asks and any(ir.contains(each.value, target) for each in earlier)


def _set_up_as(cls: ClassInfo, attribute: str) -> Iterator[tuple[Module, ir.Assign, ir.Expr]]:
    for module, method in cls.writers(attribute, in_setup=True):
        yield from ((module, *each) for each in module.assigned_to(method, f"{method.receiver}.{attribute}"))


def _is_plain_container(cls: ClassInfo, attribute: str) -> bool:
    """As opposed to shared memory, a manager's dict or a store on disk."""
    return f"self.{attribute}.share_memory_" not in cls.calls and any(
        isinstance(value, ir.DictDisplay | ir.Display | ir.Comprehension | ir.Binary)
        or ir.path_of(value) in ("dict()", "list()")
        for _, _, value in _set_up_as(cls, attribute)
    )


def _lists(index: Index, cls: ClassInfo) -> Iterator[Candidate]:
    getter = cls.definition.members["__getitem__"]
    indexed = {
        path.partition("[]")[0]
        for each in (*getter.usage.reads, *getter.usage.calls)
        if "[]" in (path := own_path(getter, each) or "")
    }
    for attribute in sorted(indexed):
        for module, statement, value in _set_up_as(cls, attribute):
            call = value.func if isinstance(value, ir.Call) else None
            name = index.symbols.outside_name(module, ir.path_of(call)) if call else ""
            if module is cls.module and name in _WHOLE_FILE_READERS:
                found = finding(
                    "TML312",
                    "note",
                    module,
                    statement,
                    f"`{getter.receiver}.{attribute}` holds a whole file as Python objects, which each loader "
                    "worker copies as it reads them.",
                    "Reading an object changes its reference count, so over an epoch each worker ends up with "
                    "its own copy.",
                    "If it is large, keep it in a NumPy array, a tensor or an Arrow table.",
                )
                yield Candidate(statement, found)


def _has_workers(index: Index) -> bool:
    nodes = (node for module, scope in index.sites_calling("DataLoader") for node in ir.walk(module.body(scope)))
    counts = (count for node in nodes for name, count in _settings_in(node) if name == "num_workers")
    return any(not isinstance(count, ir.Literal) or count.value for count in counts)


def _settings_in(node: ir.Node) -> list[tuple[object, ir.Expr]]:
    """A keyword argument, or the entries of a dict that may be spread into some."""
    if isinstance(node, ir.DictDisplay):
        return [(key.value, value) for key, value in node.items if isinstance(key, ir.Literal)]
    return [(node.keyword, node.value)] if isinstance(node, ir.Argument) else []
