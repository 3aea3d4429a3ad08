"""Steps are found unaided, and growth is told from what only looks like it."""

import pytest

from tests.trace.running import BATCH, warnings

OPTIMIZER = "optimizer = torch.optim.Adam(model.parameters())\nkept = []\n"


def near(count):
    return pytest.approx(count, rel=0.02)


LOOPS = {
    "accumulation in one loop": """
for i in range(200):
    out = model(batch())
    out.mean().backward()
    kept.append(out.detach())
    if i % 4 == 3:
        optimizer.step()
        optimizer.zero_grad()
""",
    "accumulation in an inner loop": """
for i in range(50):
    parts = []
    for _ in range(16):
        out = model(batch())
        out.mean().backward()
        parts.append(out.detach())
    optimizer.step()
    kept.append(out.detach())
""",
    "a while loop with continue": """
i = 0
while True:
    i += 1
    out = model(batch())
    descend(out.mean())
    optimizer.step()
    kept.append(out.detach())
    if i < 50:
        continue
    break
""",
    "an optimizer stepped in backward hooks": """
del optimizer
optimizers = {p: torch.optim.Adam([p]) for p in model.parameters()}
def apply(p):
    optimizers[p].step()
    optimizers[p].zero_grad()
for p in model.parameters():
    p.register_post_accumulate_grad_hook(apply)
for i in range(50):
    out = model(batch())
    out.mean().backward()
    kept.append(out.detach())
""",
    "a closure": """
def closure():
    loss = model(batch()).mean()
    descend(loss)
    return loss
optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2, history_size=1)
for i in range(50):
    optimizer.step(closure)
    kept.append(batch())
""",
    "generators that delegate, as in Ignite": """
def pause():
    yield from ()
def epoch():
    for i in range(50):
        descend(model(batch()).mean())
        optimizer.step()
        kept.append(batch())
        yield from pause()
def epochs():
    for _ in range(2):
        yield from epoch()
next(epochs(), None)
""",
    "a loop over the layers": """
for i in range(50):
    x = batch()
    for layer in model:
        x = layer(x)
    descend(x.mean())
    optimizer.step()
    kept.append(x.detach())
""",
    "training after a long evaluation": """
with torch.no_grad():
    for i in range(40):
        model(batch())
for i in range(50):
    descend(model(batch()).mean())
    optimizer.step()
    kept.append(batch())
""",
    "no loop at all": """
def step(left):
    descend(model(batch()).mean())
    kept.append(batch())
    optimizer.step()
    return left and step(left - 1)
step(50)
""",
}


@pytest.mark.parametrize("shape", LOOPS)
def test_each_shape_of_loop_is_found_and_stopped(traced, shape):
    result = traced(OPTIMIZER + LOOPS[shape])
    assert result.variables is None, "the script ran to its end"
    assert result.trace["steps"] == 7
    assert (result.leak.evidence.holder, result.leak.evidence.bytes_per_step) == ("kept", near(BATCH))
    assert result.line(result.leak).startswith("kept.append")


@pytest.mark.parametrize("handing_out", ["yield out.shape", "yield from out[:3].tolist()"])
def test_a_generator_s_batches_are_steps_whatever_it_hands_out(traced, handing_out):
    result = traced(f"""
        kept = []
        def results():
            for i in range(50):
                out = model(batch())
                descend(out.mean())
                kept.append(out.detach())
                {handing_out}
        for result in results():
            pass
    """)
    assert (result.variables, result.leak.evidence.bytes_per_step) == (None, near(BATCH))


def test_a_leak_in_the_turn_of_a_rarely_stepped_optimizer(traced):
    result = traced("""
        critic = nn.Linear(128, 1)
        critics, generators = torch.optim.Adam(critic.parameters()), torch.optim.Adam(model.parameters())
        samples = []
        for i in range(200):
            critic(batch()).mean().backward()
            critics.step()
            if i % 8 == 7:
                fake = model(batch())
                descend(critic(fake).mean())
                generators.step()
                samples.append(fake.detach())
    """)
    assert result.leak.evidence.bytes_per_step == near(BATCH / 8)


def test_a_closure_that_stores_now_and_then_is_blamed_for_it(traced):
    body = """
        def main():
            probes = []
            def probe():
                probes.append(model(batch()))
            for i in range(60):
                descend(model(batch()).mean())
                if i % 15 == 14:
                    probe()
        main()
    """
    result = traced(body, steps=None)
    assert result.line(result.leak) == "probes.append(model(batch()))"


def test_one_store_just_before_the_end_is_no_leak(traced):
    result = traced("""
        for i in range(50):
            x = batch()
            descend(model(x).mean())
            if i == 5:
                probe = model(model(model(x)))
    """)
    assert warnings(result.alone) == []


def test_the_tracer_can_work_inside_an_operation(traced):
    """That is where a timeout or Ctrl-C most often finds a program on the CPU."""
    result = traced("""
        class Probing(torch.utils._python_dispatch.TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                scratch = torch.ones(1024)
                del scratch
                return func(*args, **(kwargs or {}))
        x = batch()
        with Probing():
            x.tanh()
    """)
    assert [probe.freed for probe in result.record.probes] == [4096]


def test_one_step_is_enough_to_confirm(traced):
    result = traced(OPTIMIZER + LOOPS["a while loop with continue"], steps=1)
    assert result.record.counts.optimizer == 3
    assert result.leak.evidence.bytes_per_step == near(BATCH)
    assert result.line(result.leak) == "kept.append(out.detach())"


def test_warm_up_is_no_leak_even_with_one_step(traced):
    body = """
        lstm = nn.LSTM(128, 128)
        optimizer = torch.optim.Adam([*model.parameters(), *lstm.parameters()])
        cache = {}
        for i in range(20):
            cache.setdefault("mask", batch())
            loss = model(lstm(batch())[0]).mean()
            descend(loss)
            optimizer.step()
    """
    assert traced(body, steps=1, warmup=0).alone == []


@pytest.mark.parametrize("may_have_a_gpu", [False, True])
def test_optimizer_state_that_appears_expert_by_expert_is_no_leak(traced, may_have_a_gpu, monkeypatch):
    if may_have_a_gpu:  # Then the host's storages are followed only from the first model call.
        monkeypatch.setattr("torchmemlint.tracer.memory.Memory.start", lambda _: None)
    result = traced("""
        experts = nn.ModuleList(nn.Linear(128, 128) for _ in range(30))
        optimizer = torch.optim.Adam(experts.parameters())
        for expert in experts:
            expert(batch()).mean().backward()
            optimizer.step()
    """)
    assert result.trace["loop"]["bytes_per_step"] > 2 * BATCH
    assert result.alone == []


def test_batches_sorted_by_length_are_no_leak(traced):
    result = traced("""
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for length in range(1, 30):
            x = batch(128 * length)
            for _ in range(length):
                x = model(x)
            loss = x.mean()
            descend(loss)
            optimizer.step()
    """)
    assert result.trace["loop"]["bytes_per_step"] > 0
    assert result.alone == []


def test_a_long_sequence_that_is_backpropagated_is_one_step(traced):
    result = traced("""
        for i in range(20):
            outputs = [batch()]
            for t in range(30):
                outputs.append(model(outputs[-1]))
            descend(torch.stack(outputs).mean())
    """)
    assert (result.record.counts.backward, result.alone) == (7, [])


def test_all_steps_judges_each_loop_and_a_leak_that_ends_with_its_function(traced):
    body = """
        def evaluate():
            scores = []
            for _ in range(5):
                scores.append(model(batch()).mean())
            return float(sum(scores).detach())
        best = []
        for epoch in range(4):
            for _ in range(10):
                descend(model(batch()).mean())
            evaluate()
            best.append(batch(256))
    """
    result = traced(body, steps=None)
    found = {finding.evidence.holder: finding.evidence.bytes_per_step for finding in warnings(result.alone)}
    assert found == {"scores": near(2 * BATCH), "best": near(2 * BATCH)}
    assert result.variables["epoch"] == 3


def test_a_comprehension_is_a_loop(traced):
    result = traced("scores = [model(batch()).mean() for _ in range(6)]\nmodel.eval()", steps=None)
    assert result.leak.evidence.bytes_per_step == near(2 * BATCH)
    assert result.line(result.leak).startswith("scores = [")


def test_the_tracers_memory_is_bounded_in_a_long_run(traced):
    body = """
        kept = []
        for i in range({}):
            descend(model(batch(1)).mean())
            kept.append(batch(4))
    """
    short, long = (traced(body.format(count), steps=None) for count in (200, 2000))
    assert len(str(long.capture)) < 1.5 * len(str(short.capture))
    assert long.alone[0].evidence.bytes_per_step == near(BATCH / 32)


def test_a_store_that_is_filled_now_and_then(traced):
    body = """
        kept = []
        for i in range(100):
            descend(model(batch()).mean())
            if i % 10 == 0:
                kept.append(batch(1280))
    """
    assert traced(body, steps=60).leak.evidence.bytes_per_step == pytest.approx(BATCH, rel=0.1)


BUFFERS = {
    "import collections\nkept = collections.deque(maxlen={size})": "kept.append(value)",
    "kept = []\nLIMIT = {size}": "kept.append(value)\n    if len(kept) > LIMIT:\n        kept.pop(0)",
    "kept = [None] * {size}": "kept[i % len(kept)] = value",
}


@pytest.mark.parametrize("buffer", BUFFERS)
def test_a_bounded_buffer_gives_its_final_size(traced, buffer):
    body = f"{buffer}\nfor i in range(20):\n    value = model(batch()).detach()\n    {BUFFERS[buffer]}\n"
    (finding,) = traced(body.format(size=100)).alone
    assert (finding.level, finding.evidence.details["final_bytes"]) == ("note", near(100 * BATCH))
    assert traced(body.format(size=3)).alone == []


def test_a_store_that_is_emptied_is_no_leak(traced):
    body = """
        window = []
        for i in range(60):
            window.append(model(batch()).detach())
            if i % 4 == 3:
                window.clear()
    """
    assert traced(body).alone == traced(body, steps=None).alone == []


@pytest.mark.parametrize(
    ("kept", "levels"),
    [("loss.item()", []), ("loss.detach()", []), ("out.detach().cpu()", ["note"]), ("loss", ["warning"])],
)
def test_the_level_follows_the_cost(traced, kept, levels):
    result = traced(f"""
        kept = []
        for i in range(20):
            out = model(batch())
            loss = nn.functional.l1_loss(out, batch())
            {"descend(loss)" if "loss" in kept else "pass"}
            kept.append({kept})
    """)
    assert [finding.level for finding in result.alone] == levels


def test_a_generation_cache_is_only_a_note(traced):
    result = traced("""
        keys = torch.empty(8, 0, 128)
        with torch.no_grad():
            for i in range(20):
                keys = torch.cat([keys, model(batch()).view(8, 16, 128)], dim=1)
    """)
    assert [finding.level for finding in result.alone] == ["note"]


def test_max_batches_reaches_validation(traced):
    body = """
        from torch.utils.data import DataLoader
        loader = DataLoader(torch.zeros(128 * 500, 128), batch_size=128)
        assert len(loader) == 4
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        scores = []
        for epoch in range(1000):
            for x in loader:
                descend(model(x).mean())
                optimizer.step()
            for x in loader:
                scores.append(model(x).mean())
    """
    result = traced(body, max_batches=4)
    assert (result.leak.evidence.holder, result.leak.evidence.bytes_per_step) == ("scores", near(2 * BATCH))
    assert result.record.counts.optimizer == 7 * 4

    from torch.utils.data import DataLoader

    assert len(list(DataLoader(range(9)))) == 9


def test_lines_are_followed_again_after_long_plain_python(traced):
    result = traced("""
        def tokenize(word):
            return word + 1
        def main():
            for word in range(150_000):
                tokenize(word)
            kept = []
            for i in range(20):
                kept.append(model(batch()).detach())
        main()
    """)
    assert result.line(result.leak) == "kept.append(model(batch()).detach())"


def test_evaluation_with_bare_tensors(traced):
    body = """
        import torch
        weight = torch.randn(128, 128, requires_grad=True)
        scores = []
        for i in range(20):
            hidden = (torch.randn(128, 128) @ weight).tanh()
            scores.append(hidden.mean())
    """
    result = traced(body, prelude="")
    assert (result.leak.evidence.holder, result.leak.evidence.bytes_per_step) == ("scores", near(2 * BATCH))


def test_a_graph_too_large_to_walk_is_judged_on_its_first_steps(traced, monkeypatch):
    monkeypatch.setattr("torchmemlint.tracer.census._MAX_NODES", 60)
    result = traced("total = 0\nfor i in range(40):\n    total = total + model(batch()).mean()\n", steps=None)
    assert result.leak.evidence.bytes_per_step == near(2 * BATCH)
    assert len(result.trace["memory"]) < 10


def test_only_outermost_calls_count_even_where_layers_raise_or_threads_overlap(traced):
    result = traced(
        """
        import contextlib, threading
        class Fussy(nn.Module):
            def forward(self, x):
                raise ValueError
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.body, self.fussy = model, nn.Sequential(Fussy())
            def forward(self, x, fail=False):
                with contextlib.suppress(*() if fail else [ValueError]):
                    self.fussy(x)
                helper = threading.Thread(target=lambda: model(x))
                helper.start()
                helper.join()
                return self.body(x)
        net, optimizer = Net(), torch.optim.SGD(model.parameters(), 0.1)
        for i in range(6):
            with contextlib.suppress(ValueError):
                net(batch(), fail=True)
            descend(net(batch()).mean())
            optimizer.step()
        """,
        steps=None,
    )
    counts = result.record.counts
    assert (counts.forward, counts.backward, counts.optimizer) == (3 * 6, 6, 6)
