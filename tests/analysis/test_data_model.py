"""One leak, reached through each part of Python's data model. With `.item()` the same program gets nothing."""

from textwrap import dedent, indent

import pytest

from tests.analysis.test_sizes import SETUP, findings

IMPORTS = "import collections, contextvars, dataclasses, functools, operator, queue, threading, types, typing\n"
LOOP = "for step, x in enumerate(loader):\n    loss = net(x).sum()\n    loss.backward()\n    optimizer.step()\n"
LOG = """
class Log:
    def __init__(self):
        self.rows = []
    def write(self, row):
        self.rows.append(row)
"""
BUS = """
class Bus:
    def __init__(self):
        self.listeners = []
    def listen(self, function):
        self.listeners.append(function)
        return function
    def emit(self, row):
        for listener in self.listeners:
            listener(row)
bus = Bus()
"""
LISTENER = "rows = []\n@bus.listen\ndef remember(row):\n    rows.append(row)\n"

# What comes before the loop, what the loop does with `value`, and any other files.
ROUTES = {
    "a method whose decorator only logs": (
        "def logged(method):\n    def wrapper(self, row):\n        print(row.item())\n"
        "        return method(self, row)\n    return wrapper\n"
        + LOG.replace("    def write", "    @logged\n    def write")
        + "log = Log()",
        "log.write(value)",
    ),
    "a guard against outliers": ("rows = []", "if value > 100:\n    value = float(value)\nrows.append(value)"),
    "an entry of each step's own dict": ("rows = collections.defaultdict(dict)", "rows[step]['loss'] = value"),
    "a union": ("rows = frozenset()", "rows = rows.union({value})"),
    "import_module": (
        "import importlib\nlog = importlib.import_module('book').Log()",
        "log.write(value)",
        {"book.py": LOG},
    ),
    "__setattr__": (
        "class Log:\n    rows = []\n    def __setattr__(self, name, new):\n        self.rows.append(new)\nlog = Log()",
        "log.loss = value",
    ),
    "a function that a context manager yields": (
        "import contextlib\nrows = []\n@contextlib.contextmanager\ndef recording():\n    yield rows.append",
        "with recording() as record:\n    record(value)",
    ),
    "an EasyDict": (
        "import easydict\ntotals = easydict.EasyDict(loss=0)",
        "parts = easydict.EasyDict()\nparts.loss = value\ntotals['loss'] += parts['loss']",
    ),
    "a list that is sorted anew": ("rows = []", "rows = sorted([*rows, value])"),
    "locals": ("rows = []\ndef note(variables):\n    rows.append(variables['value'])", "note(locals())"),
    "tree_map": (
        "from torch.utils._pytree import tree_map\nrows = []",
        "rows.append(tree_map(lambda each: each / 2, {'loss': value}))",
    ),
    "__iter__": (
        LOG + "class Logs:\n    def __init__(self):\n        self.logs = [Log()]\n    def __iter__(self):\n"
        "        return iter(self.logs)\nlogs = Logs()",
        "for log in logs:\n    log.write(value)",
    ),
    "a class attribute": ("class Totals:\n    loss = 0", "Totals.loss += value"),
    "a class method": (
        "class Totals:\n    loss = 0\n    @classmethod\n    def add(cls, more):\n        cls.loss += more",
        "Totals.add(value)",
    ),
    "a module's attribute": ("import totals", "totals.loss += value", {"totals.py": "loss = 0"}),
    "setattr": ("totals = types.SimpleNamespace(loss=0)", "setattr(totals, 'loss', getattr(totals, 'loss') + value)"),
    "the type of self": (
        "class Row:\n    every = []\n    def __init__(self, cell):\n        type(self).every.append(cell)",
        "Row(value)",
    ),
    "a list that each step's object borrows": (
        "class Step:\n    def __init__(self, rows):\n        self.rows = rows\nrows = []",
        "current = Step(rows)\nrows.append(value)",
    ),
    "what __enter__ gives": (
        LOG + "    def __enter__(self):\n        return self.rows\n    def __exit__(self, *error):\n        pass\n"
        "log = Log()",
        "with log as rows:\n    rows.append(value)",
    ),
    "a recursive helper": (
        """
        def on_host(nest):
            if isinstance(nest, dict):
                return {key: on_host(each) for key, each in nest.items()}
            if isinstance(nest, tuple):
                return type(nest)(on_host(each) for each in nest)
            return nest.cpu() if torch.is_tensor(nest) else nest
        rows = []
        """,
        "rows.append(on_host({'pair': (value, step)}))",
    ),
    "a listener in the same file": (BUS + LISTENER, "bus.emit(value)"),
    "a listener in an imported file": (
        "import listeners\nfrom events import bus",
        "bus.emit(value)",
        {"events.py": BUS, "listeners.py": "from events import bus\n" + LISTENER},
    ),
    "a class as a decorator": (
        """
        class Recorded:
            def __init__(self, function):
                self.function, self.results = function, []
            def __call__(self, given):
                self.results.append(self.function(given))
        @Recorded
        def halve(number):
            return number / 2
        """,
        "halve(value)",
    ),
    "a folder on sys.path": (
        "import sys\nsys.path.append('../tools/lib')\nfrom book import Log\nlog = Log()",
        "log.write(value)",
        {"tools/lib/book.py": LOG},
    ),
    "a file that sets sys.path up": (
        "import paths\nfrom book import Log\nlog = Log()",
        "log.write(value)",
        {"lib/book.py": LOG, "paths.py": "import os, sys\nlib = os.path.join(here, 'lib')\nsys.path.insert(0, lib)"},
    ),
    "a named tuple as a dict": (
        "class Result(typing.NamedTuple):\n    loss: float\ntotal = 0",
        "for each in Result(value)._asdict().values():\n    total += each",
    ),
    "a dataclass's fields": (
        "@dataclasses.dataclass\nclass Result:\n    loss: float\nrows = []",
        "result = Result(value)\nfor each in dataclasses.fields(result):\n    rows.append(getattr(result, each.name))",
    ),
    "dataclasses.replace": (
        "@dataclasses.dataclass\nclass State:\n    total: float = 0\nstate = State()",
        "state = dataclasses.replace(state, total=state.total + value)",
    ),
    "vars": ("rows = []", "rows.append(vars(types.SimpleNamespace(loss=value)))"),
    "itemgetter": ("total = 0", "total += operator.itemgetter('loss')({'loss': value})"),
    "attrgetter": ("total = 0", "total += operator.attrgetter('loss')(types.SimpleNamespace(loss=value))"),
    "a sum of counters": ("totals = collections.Counter()", "totals += collections.Counter({'loss': value})"),
    "a cached property": (
        LOG + "class Job:\n    @functools.cached_property\n    def log(self):\n        return Log()\njob = Job()",
        "job.log.write(value)",
    ),
    "a cached getter": (LOG + "@functools.cache\ndef get_log(name):\n    return Log()", "get_log('a').write(value)"),
    "a singleton by metaclass": (
        """
        class One(type):
            made = {}
            def __call__(cls):
                if cls not in cls.made:
                    cls.made[cls] = super().__call__()
                return cls.made[cls]
        """
        + indent(LOG.replace("Log:", "Log(metaclass=One):"), " " * 8),
        "Log().write(value)",
    ),
    "a singleton by __new__": (
        """
        class Log:
            only = None
            def __new__(cls):
                if cls.only is None:
                    cls.only = super().__new__(cls)
                    cls.only.rows = []
                return cls.only
        """,
        "Log().rows.append(value)",
    ),
    "__getattr__": (
        LOG + "class Proxy:\n    inner = Log()\n    def __getattr__(self, name):\n"
        "        return getattr(self.inner, name)\nlog = Proxy()",
        "log.write(value)",
    ),
    "__missing__": (
        LOG
        + "class Logs(dict):\n    def __missing__(self, key):\n        self[key] = log = Log()\n        return log\n"
        "logs = Logs()",
        "logs['loss'].write(value)",
    ),
    "a descriptor": (
        """
        class Logged:
            def __set__(self, owner, new):
                owner.rows.append(new)
        class State:
            loss = Logged()
            def __init__(self):
                self.rows = []
        state = State()
        """,
        "state.loss = value",
    ),
    "UserDict.update": (
        "class Log(collections.UserDict):\n    def __setitem__(self, key, new):\n"
        "        self.data.setdefault(key, []).append(new)\nlog = Log()",
        "log.update(loss=value)",
    ),
    "a method that is added later": (
        LOG + "def note(self, row):\n    self.rows.append(row)\nLog.note = note\nlog = Log()",
        "log.note(value)",
    ),
    "partialmethod": (LOG + "    note = functools.partialmethod(write)\nlog = Log()", "log.note(value)"),
    "singledispatch": (
        """
        @functools.singledispatch
        def record(anything):
            print(anything)
        @record.register
        def _(tensor: torch.Tensor):
            rows.append(tensor)
        rows = []
        """,
        "record(value)",
    ),
    "a context variable": ("rows = contextvars.ContextVar('rows')\nrows.set([])", "rows.get().append(value)"),
    "a coroutine": (
        "def adder():\n    total = 0\n    while True:\n        total += yield total\nsums = adder()\nnext(sums)",
        "sums.send(value)",
    ),
    "a thread that takes from a queue": (
        """
        class Writer(threading.Thread):
            def __init__(self):
                super().__init__()
                self.inbox, self.rows = queue.Queue(maxsize=4), []
            def run(self):
                while True:
                    self.rows.append(self.inbox.get())
        writer = Writer()
        writer.start()
        """,
        "writer.inbox.put(value)",
    ),
}

STEP = "    loss = net(x).sum()\n    loss.backward()\n    optimizer.step()\n"
SCORE = "def score(x):\n    loss = net(x).sum()\n    return {}\n"
JOBS = "class Job:\n    def __init__(self, x):\n        self.x = x\njobs = [Job(x) for x in loader]\n"
# Programs that bring their own loop, with a gap for what is handed on.
PROGRAMS = {
    "an attribute of each element": SCORE + JOBS + "for job in jobs:\n    job.result = score(job.x)\n",
    "objects as keys": SCORE + JOBS + "rows = dict()\nfor job in jobs:\n    rows[job] = score(job.x)\n",
    "a cached function": "import functools\n@functools.cache\n" + SCORE + "for x in loader:\n    print(score(x))\n",
    "a named function for reduce": "import functools\n"
    + SCORE
    + "def add(total, x):\n    return total + score(x)\nprint(functools.reduce(add, loader, 0))\n",
    "a future's callback": SCORE + "rows = []\nfor x in loader:\n"
    "    pool.submit(score, x).add_done_callback(lambda done: rows.append(done.result()))\n",
    "a list of an iterator": SCORE
    + "class Scores:\n    def __iter__(self):\n        for x in loader:\n            yield score(x)\n"
    "rows = list(Scores())\n",
    "an object that is picked by its name": (
        "class Learner:\n    def learn(self, x):\n"
        + indent(STEP, "    ")
        + "        return {}\nlearner, rows = globals()[name](), []\nfor x in loader:\n"
        "    rows.append(learner.learn(x))\n"
    ),
    "a trainer that is built and started at once": (
        "class Base:\n    def train(self):\n        for x in loader:\n            self.step(x)\n"
        "class Trainer(Base):\n    rows = []\n    def step(self, x):\n"
        + indent(STEP, "    ")
        + "        self.rows.append({})\nTrainer().train()\n"
    ),
    "__next__": (
        "class Steps:\n    def __iter__(self):\n        return self\n    def __next__(self):\n"
        + indent("    x = next(batches)\n" + STEP, "    ")
        + "        return {}\ntotal = 0\nfor value in Steps():\n    total += value\n"
    ),
    "yield from": (
        "def epoch():\n    for x in loader:\n"
        + indent(STEP, "    ")
        + "        yield {}\ndef epochs():\n    for _ in range(2):\n        yield from epoch()\nrows = list(epochs())\n"
    ),
    "futures as keys": (
        "def score(x):\n    loss = net(x).sum()\n    return {}\n"
        "futures = {{pool.submit(score, x): number for number, x in enumerate(loader)}}\n"
    ),
}


def growth(workspace):
    return [each for each in findings(workspace, "TML101,TML102") if each["level"] != "note"]


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
@pytest.mark.parametrize(("value", "count"), [("loss", 1), ("loss.item()", 0)])
def test_a_loss_that_is_kept_is_found_by_each_route(workspace, route, value, count):
    before, inside, *others = route
    for name, text in dict(*others).items():
        workspace.write(name, text + "\n")
    body = indent(f"value = {value}\n{inside}\n", "    ")
    workspace.write("train.py", f"{SETUP}{IMPORTS}{dedent(before)}\n{LOOP}{body}")
    assert len(growth(workspace)) == count


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
@pytest.mark.parametrize(("value", "count"), [("loss", 1), ("loss.item()", 0)])
def test_a_loss_that_other_code_computes_is_followed(workspace, program, value, count):
    workspace.write("train.py", SETUP + program.format(value))
    assert len(growth(workspace)) == count


def test_an_overload_that_detaches_keeps_the_general_function_from_being_blamed(workspace):
    overloads = """
        rows = []
        @functools.singledispatch
        def record(anything):
            rows.append(anything)
        @record.register(torch.Tensor)
        def _(tensor):
            rows.append(tensor.item())
    """
    workspace.write("train.py", f"{SETUP}{IMPORTS}{dedent(overloads)}\n{LOOP}    record(loss)\n")
    assert growth(workspace) == []


@pytest.mark.parametrize("afterwards", ["job.result = job.result.item()", "job.result = None", "del job.result"])
def test_a_result_that_an_element_lets_go_of_is_not_kept(workspace, afterwards):
    workspace.write("train.py", SETUP + PROGRAMS["an attribute of each element"].format("loss") + f"    {afterwards}\n")
    assert growth(workspace) == []


def test_a_list_in_another_file_grows_where_nothing_could_backpropagate_it(workspace):
    workspace.write("book.py", "rows = []\ndef write(row):\n    rows.append(row)\n")
    workspace.write("train.py", f"{SETUP}import book\nfor x in loader:\n    book.write(net(x).sum())\n")
    assert [each["level"] for each in growth(workspace)] == ["warning"]


NEW = (
    "class Log:\n    only, count = None, 0\n    def __new__(cls):\n{}    def __init__(self):\n        self.rows = []\n"
)
FRESH_EACH_TIME = {
    "a __new__ that counts": (
        NEW.format("        cls.count = cls.count + 1\n        return super().__new__(cls)\n"),
        "Log().rows.append(loss)",
    ),
    "a singleton that is set up again": (
        NEW.format("        cls.only = cls.only or super().__new__(cls)\n        return cls.only\n"),
        "Log().rows.append(loss)",
    ),
    "a cache that is cleared": (
        "@functools.cache\ndef rows():\n    return []",
        "rows().append(loss)\nrows.cache_clear()",
    ),
    "a class attribute that is reset by name": (
        "class Totals:\n    loss = 0",
        "Totals.loss += loss\nsetattr(Totals, name, 0)",
    ),
    "a coroutine that starts afresh": (
        "def adder():\n    while True:\n        total = 0\n        while more():\n            total += yield\n"
        "sums = adder()",
        "sums.send(loss)",
    ),
}


@pytest.mark.parametrize(("before", "inside"), FRESH_EACH_TIME.values(), ids=FRESH_EACH_TIME)
def test_what_only_looks_lasting_gets_no_warning(workspace, before, inside):
    workspace.write("train.py", f"{SETUP}{IMPORTS}{before}\n{LOOP}{indent(inside, '    ')}\n")
    assert growth(workspace) == []


@pytest.mark.parametrize(("use", "count"), [("backward", 0), ("item", 1)])
def test_a_modules_sum_may_be_for_a_function_that_no_run_reaches(workspace, use, count):
    workspace.write("state.py", f"total = 0\ndef finish():\n    total.{use}()\n")
    workspace.write("train.py", f"{SETUP}import state\nfor x in loader:\n    state.total += net(x).sum()\n")
    assert len(growth(workspace)) == count


def test_a_consumer_keeps_its_own_grad_mode_when_it_is_handed_a_value(workspace):
    program = """
        inbox, rows = queue.Queue(maxsize=2), []
        def serve():
            while True:
                rows.append(net(inbox.get()))
        threading.Thread(target=serve).start()
        with torch.no_grad():
            for x in loader:
                inbox.put(x)
    """
    workspace.write("train.py", SETUP + IMPORTS + dedent(program))
    assert [each["code"] for each in findings(workspace, "TML101,TML303")] == ["TML101"]
