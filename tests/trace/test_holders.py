"""The path from a variable to the memory, and the line that stores it."""

import pytest

from tests.trace.running import BATCH

HOLDERS = {
    "stats['eval'].rows": (
        "import types\nstats = {'eval': types.SimpleNamespace(rows=[])}",
        "stats['eval'].rows.append({'out': value})",
    ),
    "box.items": ("class Box:\n    __slots__ = ('items',)\nbox = Box()\nbox.items = set()", "box.items.add(value)"),
    "Registry.seen": ("class Registry:\n    seen = {}", "Registry.seen[f'step {i}'] = value"),
    "remember.__defaults__[0]": ("def remember(x, seen=[]): seen.append(x)", "remember(value)"),
    "keep.args[0]": ("import functools\nkeep = functools.partial(list.append, [])", "keep(value)"),
    "model[2].cache": ("model[2].cache = []", "model[2].cache.append(value)"),
    "arrays": ("arrays = []", "arrays.append(value.numpy()[:])"),
    "inbox.queue": ("import queue\ninbox = queue.Queue()", "inbox.put(value)"),
    "weights": ("weights = []", "weights.append(torch.zeros(1).expand(128, 128)); weights[-1].grad = value"),
    "chain": ("chain = None", "chain = (value, chain)"),
    "calls": ("calls = []", "calls.append(lambda value=value: value)"),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_the_holder_and_its_line(traced, holder):
    setup, store = HOLDERS[holder]
    result = traced(f"{setup}\nfor i in range(20):\n    value = model(batch()).detach()\n    {store}\n")
    (finding,) = result.alone
    assert finding.evidence.holder == holder
    assert finding.evidence.bytes_per_step == pytest.approx(BATCH, rel=0.02)
    assert result.line(finding) in (store, setup)


def test_a_global_of_a_library(traced):
    result = traced("""
        import colorsys
        colorsys.kept = []
        try:
            for i in range(20):
                colorsys.kept.append(model(batch()).detach())
        finally:
            del colorsys.kept
    """)
    assert result.leak.evidence.holder == "colorsys.kept"
    assert result.line(result.leak).startswith("colorsys.kept.append")


def test_two_meters_of_one_class_are_told_apart(traced):
    result = traced("""
        class Meter:
            total = 0
            def add(self, value):
                self.total = self.total + value
        first, second = Meter(), Meter()
        for i in range(20):
            out = model(batch())
            first.add(out.mean().detach())
            second.add(out.mean())
    """)
    assert result.leak.evidence.holder == "second.total"
    assert [place["line"] for place in result.leak.evidence.details["stored_at"][:2]] == [13, 18]


def test_views_of_one_base_count_once(traced):
    result = traced("""
        kept = []
        for i in range(20):
            kept.extend(model(batch()).detach()[:8])
    """)
    assert result.leak.evidence.bytes_per_step == BATCH
    assert result.leak.evidence.details["is_view"]


def test_views_of_the_data_set_are_no_growth(traced):
    result = traced("""
        seen = []
        for x in batch(128 * 20).split(128):
            model(x)
            seen.append(x)
    """)
    assert result.alone == []


def test_a_cycle_waits_for_the_collector(traced):
    result = traced("""
        class Node: pass
        def step():
            node = Node()
            node.parent = node
            node.out = model(batch()).detach()
        for i in range(20):
            step()
    """)
    assert (result.leak.code, result.leak.evidence.holder) == ("TML903", "Node.out")
    assert result.line(result.leak).startswith("node.out =")


def test_no_code_of_the_programs_is_run_by_the_walk(traced):
    body = """
        calls = []
        def spy(name):
            def method(self, *arguments):
                calls.append(name)
                raise AttributeError(name)
            return method
        names = "__repr__ __str__ __len__ __iter__ __getattr__ __getitem__ __bool__ __eq__ items values keys".split()
        table = {**{name: spy(name) for name in names}, "__hash__": object.__hash__}
        table.update({name: property(spy(name)) for name in ("__class__", "size", "grad_fn", "shape", "grad")})
        Key, Store, Row = type("Key", (), table), type("Store", (dict,), table), type("Row", (list,), table)
        odd = torch.Tensor._make_subclass(type("Odd", (torch.Tensor,), table), torch.zeros(3))
        store = Store()
        for i in range(8):
            dict.__setitem__(store, Key(), Row([model(batch()).detach()]))
    """
    result = traced(body, steps=None)
    assert result.variables["calls"] == []
    assert result.leak.evidence.holder == "store"


def test_a_large_data_set_does_not_slow_the_walk(traced):
    result = traced("""
        rows = list(map(dict.fromkeys, ["ab"] * 500_000))
        kept = []
        for i in range(20):
            kept.append(model(batch()).detach())
    """)
    assert result.leak.evidence.holder == "kept"


def test_a_package_installed_to_a_folder_is_not_the_users(traced, write, monkeypatch):
    write("kept = []\ndef log(value):\n    kept.append(value)\n", "vendor/tracker/__init__.py", prelude="")
    monkeypatch.syspath_prepend(write("", "vendor/tracker-1.0.dist-info/RECORD", prelude="").parents[1])
    result = traced("""
        import tracker
        for i in range(20):
            out = model(batch()).detach()
            tracker.log(out)
    """)
    assert (result.leak.evidence.holder, list(result.record.ran)[-1]) == ("tracker.kept", "train.py")
    assert result.line(result.leak) == "out = model(batch()).detach()"


SUSPENDED = {
    "an await": """
        import asyncio
        async def answer():
            await asyncio.sleep(0)
            return model(batch()).detach()
        async def main():
            for key in range(20):
                kept[key] = await answer()  # stores
                key = None
        kept = {}
        asyncio.run(main())
    """,
    "a yield that is sent the value": """
        def collector():
            while True:
                kept.append((yield))  # stores
        kept, sink = [], collector()
        next(sink)
        for _ in range(20):
            sink.send(model(batch()).detach())
    """,
    "a consumer in C": """
        def results():
            for _ in range(20):
                yield model(batch()).detach()
        kept = []
        kept.extend(results())  # stores
    """,
}


@pytest.mark.parametrize("body", SUSPENDED.values(), ids=SUSPENDED)
def test_the_storing_line_where_a_function_is_suspended(traced, body):
    result = traced(body)
    assert (result.leak.evidence.holder, result.line(result.leak).endswith("# stores")) == ("kept", True)
