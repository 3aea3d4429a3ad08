"""One leak, spelled in many ways. The real torch shows that each keeps its graphs, and `check` has to say so."""

import weakref

import pytest
import torch

from tests.pages import measure
from tests.pages.checking import check

HEAD = """\
import asyncio, collections, concurrent.futures, contextlib, dataclasses, functools, heapq, itertools, operator
import queue, threading, types, typing
import torch
from torch import nn

model = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
loader = torch.utils.data.DataLoader(torch.randn(64, 8), batch_size=4)
kept, table = [], {}


def score(x):
    return model(x).square().mean()


"""
EACH = "for i, x in enumerate(loader):\n    "
KEEP = "def keep(value):\n    kept.append(value)\n"
ROUTES = {
    "dict call": EACH + "kept.append(dict(step=i, score=score(x)))",
    "dict update": EACH + "table.update({i: score(x)})",
    "dict update by keyword": EACH + "table.update(**{f'step{i}': score(x)})",
    "dict merged in place": EACH + "table |= {i: score(x)}",
    "dict rebuilt": EACH + "table = {**table, i: score(x)}",
    "dict from pairs": "table = dict((i, score(x)) for i, x in enumerate(loader))",
    "dict from zip": "table = dict(zip(itertools.count(), map(score, loader)))",
    "setdefault": EACH + "table.setdefault(i, score(x))",
    "get and add": EACH + "table['sum'] = table.get('sum', 0) + score(x)",
    "counter": "totals = collections.Counter()\n" + EACH + "totals['a'] += score(x)",
    "nested defaultdict": "book = collections.defaultdict(lambda: collections.defaultdict(list))\n"
    + EACH
    + "book['val']['a'].append(score(x))",
    "list rebuilt": EACH + "kept = [*kept, score(x)]",
    "slice assignment": EACH + "kept[len(kept) :] = [score(x)]",
    "preallocated list": "slots = [None] * len(loader)\n" + EACH + "slots[i] = score(x)",
    "tuple": "rows = ()\n" + EACH + "rows += (score(x),)",
    "linked pairs": "chain = None\n" + EACH + "chain = (score(x), chain)",
    "set": "seen = set()\n" + EACH + "seen.add(score(x))",
    "heap": EACH + "heapq.heappush(kept, (i, score(x)))",
    "deque": "rows = collections.deque()\n" + EACH + "rows.appendleft(score(x))",
    "queue": "line = queue.Queue()\n" + EACH + "line.put(score(x))",
    "bound append": "add = kept.append\n" + EACH + "add(score(x))",
    "unbound append": EACH + "list.append(kept, score(x))",
    "star arguments": "def log(*values):\n    kept.extend(values)\n" + EACH + "log(*[i, score(x)])",
    "keyword arguments": "def log(**values):\n    kept.append(values)\n" + EACH + "log(score=score(x))",
    "starred target": EACH + "_, *rest = i, score(x)\n    kept.append(rest)",
    "walrus": EACH + "if (value := score(x)) > 0:\n        kept.append(value)",
    "conditional expression": EACH + "kept.append(score(x) if i else None)",
    "extend with a generator": "kept.extend(score(x) for x in loader)",
    "sum of a map": "total = sum(map(score, loader))",
    "sorted": "ranked = sorted(map(score, loader))",
    "starmap": "kept = list(itertools.starmap(score, zip(loader)))",
    "reduce": "total = functools.reduce(lambda so_far, x: so_far + score(x), loader, 0)",
    "operator": "total = 0\n" + EACH + "total = operator.add(total, score(x))",
    "yield from": "def inner():\n    for x in loader:\n        yield score(x)\ndef outer():\n    yield from inner()\n"
    "kept = list(outer())",
    "while and next": "rest = iter(loader)\nwhile (x := next(rest, None)) is not None:\n    kept.append(score(x))",
    "match on a dict": EACH
    + "match {'score': score(x)}:\n        case {'score': value}:\n            kept.append(value)",
    "try and finally": EACH + "try:\n        value = score(x)\n    finally:\n        kept.append(value)",
    "recursion": "def walk(batches):\n    x = next(batches, None)\n    if x is not None:\n"
    "        kept.append(score(x))\n        walk(batches)\nwalk(iter(loader))",
    "thread": "def work():\n    for x in loader:\n        kept.append(score(x))\n"
    "thread = threading.Thread(target=work)\nthread.start()\nthread.join()",
    "thread for each": KEEP + EACH + "thread = threading.Thread(target=keep, args=(score(x),))\n"
    "    thread.start()\n    thread.join()",
    "futures": "with concurrent.futures.ThreadPoolExecutor(1) as pool:\n"
    "    futures = [pool.submit(score, x) for x in loader]",
    "pool map": "def answer(i):\n    table[i] = model(batches[i])\nbatches = list(loader)\n"
    "with concurrent.futures.ThreadPoolExecutor(1) as pool:\n    list(pool.map(answer, range(len(batches))))",
    "map of the model": "kept = list(map(model, loader))",
    "map in a function": "def scores():\n    kept.extend(map(score, loader))\nscores()",
    "asyncio": "async def one(x):\n    return score(x)\nasync def run():\n    for x in loader:\n"
    "        kept.append(await one(x))\nasyncio.run(run())",
    "gather": "async def one(x):\n    return score(x)\nasync def run():\n"
    "    return await asyncio.gather(*(one(x) for x in loader))\nkept = asyncio.run(run())",
    "callbacks": KEEP + "callbacks = [keep, float]\n" + EACH + "for call in callbacks:\n        call(score(x))",
    "dispatch table": KEEP + "sinks = {'memory': keep, 'screen': print}\n" + EACH + "sinks['memory'](score(x))",
    "registry": "sinks = []\ndef sink(function):\n    sinks.append(function)\n    return function\n@sink\n"
    + KEEP
    + EACH
    + "for call in sinks:\n        call(score(x))",
    "partial": "def log(into, value):\n    into.append(value)\nlog_it = functools.partial(log, kept)\n"
    + EACH
    + "log_it(score(x))",
    "lambda": "log = lambda value: kept.append(value)\n" + EACH + "log(score(x))",
    "stored closure": EACH + "kept.append(lambda value=score(x): value.item())",
    "nonlocal": "def meter():\n    total = 0\n    def add(value):\n        nonlocal total\n        total += value\n"
    "    return add\nadd = meter()\n" + EACH + "add(score(x))",
    "global": "total = 0\ndef add(value):\n    global total\n    total = total + value\n" + EACH + "add(score(x))",
    "mutable default": "def log(value, rows=[]):\n    rows.append(value)\n" + EACH + "log(score(x))",
    "function attribute": "def log(value):\n    log.rows.append(value)\nlog.rows = []\n" + EACH + "log(score(x))",
    "decorator": "def recorded(function):\n    @functools.wraps(function)\n    def wrapper(*args):\n"
    "        kept.append(function(*args))\n    return wrapper\n@recorded\ndef measure(x):\n    return score(x)\n"
    + EACH
    + "measure(x)",
    "context manager": "@contextlib.contextmanager\ndef row():\n    fields = {}\n    yield fields\n"
    "    kept.append(fields)\n" + EACH + "with row() as fields:\n        fields['score'] = score(x)",
    "record filled later": EACH + "row = {}\n    kept.append(row)\n    row['score'] = score(x)",
    "list filled later": EACH + "kept.append([])\n    kept[-1].append(score(x))",
    "dataclass field": "@dataclasses.dataclass\nclass Log:\n    rows: list = dataclasses.field(default_factory=list)\n"
    "log = Log()\n" + EACH + "log.rows.append(score(x))",
    "named tuple": "Row = collections.namedtuple('Row', 'step score')\n" + EACH + "kept.append(Row(i, score(x)))",
    "namespace": EACH + "kept.append(types.SimpleNamespace(score=score(x)))",
    "setattr": "log = types.SimpleNamespace()\n" + EACH + "setattr(log, f'step{i}', score(x))",
    "getattr": "log = types.SimpleNamespace(rows=[])\n" + EACH + "getattr(log, 'rows').append(score(x))",
    "class attribute": "class Log:\n    rows = []\n    @classmethod\n    def add(cls, value):\n"
    "        cls.rows.append(value)\n" + EACH + "Log.add(score(x))",
    "property setter": "class Log:\n    @property\n    def last(self):\n        return kept[-1]\n    @last.setter\n"
    "    def last(self, value):\n        kept.append(value)\nlog = Log()\n" + EACH + "log.last = score(x)",
    "setitem": "class Log:\n    def __setitem__(self, key, value):\n        table.setdefault(key, []).append(value)\n"
    "log = Log()\n" + EACH + "log['a'] = score(x)",
    "iadd": "class Log:\n    def __iadd__(self, value):\n        kept.append(value)\n        return self\nlog = Log()\n"
    + EACH
    + "log += score(x)",
    "callable object": "class Log:\n    def __call__(self, value):\n        kept.append(value)\nlog = Log()\n"
    + EACH
    + "log(score(x))",
    "list subclass": "class Log(list):\n    def add(self, value):\n        self.append(value)\nlog = Log()\n"
    + EACH
    + "log.add(score(x))",
    "dict subclass": "class Log(dict):\n    pass\nlog = Log()\n" + EACH + "log[i] = score(x)",
    "slice of a buffer": "buffer = torch.zeros(64, 8)\n" + EACH + "buffer[4 * i : 4 * i + 4] = model(x)",
    "copy into a buffer": "buffer = torch.zeros(16)\n" + EACH + "buffer[i].copy_(score(x))",
    "cat on an attribute": "class Bank:\n    def __init__(self):\n        self.rows = torch.empty(0, 8)\n"
    "    def add(self, rows):\n        self.rows = torch.cat([self.rows, rows])\nbank = Bank()\n"
    + EACH
    + "bank.add(model(x))",
    "running maximum": "top = torch.zeros(())\n" + EACH + "top = torch.maximum(top, score(x))",
}


@pytest.mark.filterwarnings("ignore:Converting a tensor")
@pytest.mark.parametrize("name", ROUTES)
def test_the_leak_is_real_and_reported(name):
    route, inputs = ROUTES[name], []

    def note_input(module, given):
        inputs.append(weakref.ref(given[0].untyped_storage()))

    with torch.nn.modules.module.register_module_forward_pre_hook(note_input):
        namespace, _ = measure.run(HEAD + route + "\n")
    assert namespace and sum(each() is not None for each in inputs) >= 15
    found = [each for each in check(HEAD + route + "\n") if each["code"] in ("TML101", "TML102")]
    assert any(each["level"] != "note" for each in found)


@pytest.mark.parametrize("name", ROUTES)
def test_the_leak_is_reported_where_the_batches_are_a_plain_list(name):
    head = HEAD.replace("torch.utils.data.DataLoader(torch.randn(64, 8), batch_size=4)", "list(torch.randn(64, 4, 8))")
    found = [each for each in check(head + ROUTES[name] + "\n") if each["code"] in ("TML101", "TML102")]
    assert any(each["level"] != "note" for each in found)
