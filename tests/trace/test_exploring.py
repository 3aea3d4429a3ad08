"""With no flags, a trace gets past the first loop, and says what it did and did not see."""

import pytest

from tests.trace.running import BATCH, PRELUDE, trace, warnings
from torchmemlint.reports.formats import render

TRAINER = (
    PRELUDE
    + """\
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
def train():
    descend(model(batch(8)).mean())
    optimizer.step()
kept = []
"""
)


def near(count):
    return pytest.approx(count, rel=0.05)


def text(result):
    return render(result.report, "text")


LOOPS = {
    "range": "for step in range(10**9):",
    "generator": "for step in (i for i in range(10**9)):",
    "enumerate over a loader": "for i, x in enumerate(torch.utils.data.DataLoader(range(10**9))):",
    "a header of two lines": "for a, b in zip(range(10**9),\n        range(10**9)):",
}


@pytest.mark.parametrize("header", LOOPS.values(), ids=LOOPS)
def test_validation_is_reached_behind_an_epoch_that_never_ends(explored, header):
    body = f"""
def epoch():
    with torch.enable_grad():
        {header}
            train()
        else:
            print("as if the items had run out")
def validate():
    total = 0
    for _ in range(10):
        total = total + model(batch()).mean()
for _ in range(10**9):
    epoch()
    validate()
"""
    result = explored(body, TRAINER)
    assert (result.leak.evidence.holder, result.leak.evidence.bytes_per_step) == ("total", near(2 * BATCH))
    coverage = result.trace["coverage"]
    assert (coverage["complete"], [cut["iterations"] for cut in coverage["shortened"]]) == (True, [7])
    assert (result.trace["outcome"], result.trace["peak"]["loop"]["kind"]) == ("enough", "evaluation")


EVERY = {
    "a loop's variable": ("for step in range(1, 10**9):", "if step % 5000 == 0:"),
    "a sum, and more tests": ("for step in range(10**9):", "if step > 0 and (step + 1) % args.every == 0 and args:"),
    "an attribute in a while loop": ("while True:\n        args.done += 1", "if not args.done % args.every:"),
    "a loader that the body restarts": (
        "while True:\n        args.done += 1\n        next(batches)",
        "if not args.done % args.every:",
    ),
    "a loader behind a generator": ("for step, _ in enumerate(batches, 1):", "if step % 5000 == 0:"),
    "a cycled loader": ("for step, _ in enumerate(itertools.cycle(loader), 1):", "if step % 5000 == 0:"),
    "a helper": ("for step in range(1, 10**9):", "if is_due(step):"),
    "a guard": ("for step in range(1, 10**9):", "if step % 5000 != 0:\n            continue\n        if args:"),
}


@pytest.mark.parametrize(("header", "test"), EVERY.values(), ids=EVERY)
def test_code_that_runs_every_nth_step(explored, header, test, capfd):
    body = f"""
import argparse, itertools
args = argparse.Namespace(every=5000, done=0)
loader = torch.utils.data.DataLoader(range(50))
def forever():
    while True:
        yield from loader
batches = forever()
def is_due(step):
    return step % args.every == 0
def main():
    step = 0
    {header}
        train()
        {test}
            kept.append(model(batch(1280)).mean())
            assert max(step, args.done) < 100 and args.every == 5000, "the guarded code sees the true values"
main()
"""
    result = explored(body, TRAINER)
    assert (result.record.error, result.leak.evidence.holder) == (None, "kept")
    assert result.leak.evidence.bytes_per_step == near(20 * BATCH / 5000)
    assert (result.leak.level, [test["every"] for test in result.trace["coverage"]["forced"]]) == ("error", [5000])


@pytest.mark.parametrize("test", ["step >= 10**6", "step in (30, 45, 50, 70, 90)"])
def test_a_suspected_line_behind_another_test(explored, test):
    body = f"""
for step in range(10**9):
    train()
    if {test}:
        kept.append(model(batch()).mean())
"""
    (finding,) = warnings(explored(body, TRAINER).report.findings)
    assert (finding.evidence.verdict, finding.evidence.holder) == ("confirmed", "kept")


def test_a_store_that_is_emptied_every_nth_step_is_no_leak(explored):
    body = """
for step in range(1, 10**9):
    train()
    kept.append(batch())
    if step % 50 == 0:
        kept.clear()
"""
    (finding,) = explored(body, TRAINER).alone
    assert (finding.level, finding.evidence.details["final_bytes"]) == ("note", near(50 * BATCH))


@pytest.mark.parametrize("kept", ["net", "scheduler", "float(loss.detach())"])
def test_folds(explored, kept):
    body = f"""
def fit():
    net = nn.Linear(512, 512)
    optimizer = torch.optim.Adam(net.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10)
    for epoch in range(1000):
        for step in range(1000):
            loss = net(torch.ones(512)).mean()
            loss.backward()
            optimizer.step()
    return {kept}
results = []
for fold in range(50):
    results.append(fit())
"""
    found = {finding.evidence.holder: finding.evidence.bytes_per_step for finding in explored(body).alone}
    copies = {"net": 2, "scheduler": 4}.get(kept)
    assert found == ({"results": near(copies * 513 * 512 * 4)} if copies else {})


@pytest.mark.stacks
def test_ignite_s_epochs_are_shortened(explored):
    body = """
from ignite.engine import Engine, Events
def main():
    scores = []
    def score(engine, rows):
        scores.append(model(batch()).mean())
    trainer = Engine(lambda engine, rows: train())
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: Engine(score).run(range(5)))
    trainer.run(torch.utils.data.DataLoader(range(10**9)), max_epochs=1000)
main()
"""
    result = explored(body, TRAINER)
    assert (result.leak.evidence.bytes_per_step, result.line(result.leak)[:13]) == (near(2 * BATCH), "scores.append")
    assert result.record.counts.optimizer < 100


@pytest.mark.stacks
def test_optuna_trials(explored):
    body = """
import optuna
def objective(trial):
    net = nn.Linear(512, 512)
    optimizer = torch.optim.SGD(net.parameters(), trial.suggest_float("lr", 0.01, 0.1))
    for step in range(10**6):
        net(torch.ones(512)).mean().backward()
        optimizer.step()
    models[trial.number] = net
    return 0.0
models = {}
optuna.create_study().optimize(objective, n_trials=1000)
"""
    result = explored(body)
    assert (result.leak.evidence.holder, result.line(result.leak)) == ("models", "models[trial.number] = net")


SEARCH = """
def search(objective, trials):
    for trial in range(trials):
        objective(trial)
"""
OBJECTIVE = """
import sys
sys.path.insert(0, "site-packages")
from tuning import search
def objective(trial):
    net = nn.Linear(512 * (1 + (trial == 2)), 512)
    optimizer = torch.optim.Adam(net.parameters())
    for step in range(10**6):
        net(torch.ones(net.in_features)).mean().backward()
        optimizer.step()
    models.append(net)
models = []
search(objective, 1000)
"""


def test_every_trial_of_a_librarys_loop_is_a_step(explored, write):
    write(SEARCH, "site-packages/tuning.py", prelude="")
    result = explored(OBJECTIVE)
    outer = next(loop for loop in result.record.loops if loop.parent is None)
    assert ([sample.iteration for sample in outer.samples], result.leak.evidence.holder) == ([1, 2, 3, 4], "models")
    assert result.trace["peak"]["parts"]["optimizer"] == near(2 * 1024 * 512 * 4)


SERVERS = {
    "a pool": "with concurrent.futures.ThreadPoolExecutor(4) as pool:\n    list(pool.map(handle, range(60)))",
    "a thread a request": "for i in range(30):\n    t = threading.Thread(target=handle, args=[i]); t.start(); t.join()",
    "a queue's workers": """
inbox = queue.Queue(2)
def work():
    while (i := inbox.get()) is not None:
        handle(i)
workers = [threading.Thread(target=work) for _ in range(2)]
[worker.start() for worker in workers], [inbox.put(i) for i in [*range(60), None, None]]
[worker.join() for worker in workers]
""",
    "tasks": """
async def serve(i):
    await asyncio.sleep(i / 200)
    handle(i)
    await asyncio.sleep(0)
async def main():
    await asyncio.gather(*map(serve, range(30)))
asyncio.run(main())
""",
    "map": "list(map(handle, range(30)))",
}


@pytest.mark.parametrize("leaks", [True, False])
@pytest.mark.parametrize("server", SERVERS)
def test_every_thread_and_task(explored, server, leaks):
    body = f"""
import asyncio, concurrent.futures, copy, queue, threading
answers = {{}}
def handle(i):
    out = copy.deepcopy(model)(batch()) if i % 2 else model(batch())
    answers[i] = out.mean(){"" if leaks else ".item()"}
{SERVERS[server]}
"""
    result = explored(body)
    assert result.trace["loops"]
    assert [(f.evidence.holder, result.line(f)[:10]) for f in result.alone] == [("answers", "answers[i]")] * leaks


@pytest.mark.parametrize("wait", ["nn.Sequential(Gate())(batch())", "nn.Sequential(Gate())((batch(), 1))"])
def test_requests_that_wait_inside_a_model_are_no_growth(explored, wait):
    body = f"""
import threading
arrived, opened = threading.Semaphore(0), threading.Event()
class Gate(nn.Identity):
    forward = staticmethod(eval(compile("lambda input: (arrived.release(), opened.wait())", "<gate>", "eval")))
def handle():
    {wait}
for step in range(12):
    descend(model(batch()).mean())
    threading.Thread(target=handle, daemon=True).start()
    arrived.acquire()
opened.set()
"""
    result = explored(body)
    assert result.trace["loops"]
    assert [finding.evidence.holder for finding in result.alone] == []


def test_a_store_is_not_blamed_on_the_thread_that_sees_it_first(explored):
    body = """
import queue, threading
answers, inbox = [], queue.SimpleQueue()
def collect():
    answers.extend(iter(inbox.get, None))
threading.Thread(target=collect, daemon=True).start()
for step in range(12):
    inbox.put(model(batch()).mean())
    while len(answers) <= step:
        pass
"""
    result = explored(body)
    assert result.line(result.leak).startswith("answers.extend")


BOUNDED = {
    "a counter": ("if step < limit:\n        kept.append(value)\n    else:\n        kept[step % limit] = value", 1),
    "a byte budget": (
        "kept.append(value)\n    used += value.nbytes\n    while used > limit * 65536:\n        used -= drop()",
        1,
    ),
    "a key by modulo": ("table[step % limit] = value", 1),
    "a key that wraps": ("table[used] = value\n    used = (used + 1) % limit", 1),
    "an early return": ("remember(step, value)", 1),
    "the best, by a slice": ("kept.append(value)\n    kept = sorted(kept, key=id)[:limit]", 1),
    "the best, by a heap": ("kept = __import__('heapq').nlargest(limit, [*kept, value], key=id)", 1),
    "the best, in place": ("kept.insert(0, value)\n    del kept[limit:]", 1),
    "the best of a table": ("table[step] = value\n    table = dict(sorted(table.items())[:limit])", 1),
    "the last, in a new list": ("kept = (kept + [value])[-limit:]", 1),
}


@pytest.mark.parametrize("bound", BOUNDED)
def test_a_buffer_with_a_bound_far_ahead(explored, bound):
    body = f"""
limit, used, table = 5000, 0, {{}}
def drop():
    return kept.pop(0).nbytes
def remember(key, value):
    if len(table) >= limit:
        return
    table[key] = value
for step in range(10**9):
    train()
    value = batch()
    {BOUNDED[bound][0]}
"""
    (finding,) = explored(body, TRAINER).alone
    assert (finding.level, finding.evidence.details["final_bytes"]) == ("note", pytest.approx(5000 * BATCH, rel=0.2))


@pytest.mark.parametrize("cut", ["    kept = kept[: step + 1]", "kept = sorted(kept, key=id)[:50]"])
def test_a_cut_that_moves_or_comes_only_at_the_end_is_no_bound(explored, cut):
    result = explored(f"for step in range(10**9):\n    train()\n    kept.append(batch())\n{cut}\n", TRAINER)
    assert (result.leak.level, result.leak.evidence.details["final_bytes"]) == ("error", None)


def test_a_queue_in_one_tensor_is_bounded_in_rows(explored):
    body = """
class Bank:
    keys = torch.empty(0, 128)
bank = Bank()
for step in range(10**9):
    train()
    bank.keys = torch.cat([bank.keys, batch()])[-12800:]
"""
    (finding,) = explored(body, TRAINER).alone
    assert (finding.level, finding.evidence.details["final_bytes"]) == ("note", near(100 * BATCH))


EPOCHS = """
for epoch in range(10**9):
    for step in range(10**9):
        train()
    with torch.no_grad():
        scores = [model(batch()) for _ in range(9)]
"""


def test_a_clean_program_is_called_clean_and_what_was_shortened_is_said(explored):
    result = explored(EPOCHS, TRAINER)
    assert (warnings(result.report.findings), result.trace["coverage"]["complete"]) == ([], True)
    assert "Shortened the loop at train.py:16 to 7 of 1,000,000,000 iterations" in text(result)


def test_what_was_not_reached_is_named_and_not_called_clean(explored):
    result = explored(EPOCHS.replace("scores = [", "for _ in range(9):\n            ["), TRAINER, explore=False)
    unseen = {(entry["line"], entry["what"], entry["flag"]) for entry in result.trace["coverage"]["unseen"]}
    assert unseen >= {(15, "third iteration of an outer loop", "--steps all"), (19, "validation loop", "--steps all")}
    assert ("No leak" in text(result), "train.py:19  the validation loop" in text(result)) == (False, True)


def test_a_failure_that_shortening_may_have_caused_is_not_the_programs(explored):
    result = explored(EPOCHS + "    assert step > 1000", TRAINER)
    assert (result.report.errors, result.trace["coverage"]["complete"]) == ([], False)
    assert "after the trace had shortened it" in result.trace["notes"][0]


def test_a_shortened_run_ends_before_it_uploads(explored, tmp_path):
    result = explored("def push_to_hub(): open('uploaded', 'w')" + EPOCHS + "    push_to_hub()", TRAINER)
    assert (result.record.ended_by, (tmp_path / "uploaded").exists()) == ("publishing", False)


def test_the_moves_of_a_run_can_be_repeated_on_an_edited_program(explored):
    body = """
for epoch in range(10**9):
    for step in range(1, 10**9):
        train()
        if step in (20, 30, 40, 50):
            kept.append({})
        if step % 1000 == 0:
            model(batch())
"""
    first = explored(body.format("batch()"), TRAINER).record
    plans = {"0": {"moves": first.moves, "work": first.counts.total}}
    # On its own it would not wait for a branch that does nothing.
    again = explored("\n\n" + body.replace("kept.append({})", "pass"), TRAINER, plans=plans).record
    assert (again.counts, again.moves) == (first.counts, first.moves)
    assert first.counts.optimizer > 50


LIGHTNING = """
import lightning
class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = model
    def training_step(self, x, _):
        return model(torch.ones(128)).mean()
    def validation_step(self, x, _):
        kept.append(model(batch(1024)))
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)
kept = []
saver = lightning.pytorch.callbacks.ModelCheckpoint(".", save_last=True, enable_version_counter=False)
trainer = lightning.Trainer(max_epochs=99, callbacks=[saver], check_val_every_n_epoch=10, enable_progress_bar=False)
trainer.fit(Module(), *(torch.utils.data.DataLoader(range(n)) for n in (10**6, 5)))
"""
HUGGING_FACE = """
import transformers
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = model
    def forward(self, x, labels):
        return {"loss": model(x).mean(), "logits": model(x).repeat(1, 64)}
class Rows:
    def __init__(self, count): self.count = count
    def __len__(self): return self.count
    def __getitem__(self, index): return {"x": torch.ones(128), "labels": 0}
arguments = transformers.TrainingArguments(".", eval_strategy="steps", eval_steps=5000, report_to=[], use_cpu=True)
trainer = transformers.Trainer(Model(), arguments, None, Rows(10**5), Rows(80), compute_metrics=lambda _: {})
trainer.train()
"""


@pytest.mark.stacks
@pytest.mark.parametrize(("body", "holder"), [(LIGHTNING, "kept"), (HUGGING_FACE, "all_preds")], ids=["pl", "hf"])
def test_a_frameworks_validation_is_reached_and_its_checkpoint_is_spared(write, body, holder):
    checkpoint = write("weeks of training", "last.ckpt", prelude="")
    result = trace(write(body), explore=True)
    assert (result.report.errors, result.trace["notes"], result.trace["coverage"]["unseen"]) == ([], [], [])
    assert [holder in finding.evidence.holder for finding in result.alone] == [True]
    assert checkpoint.read_text() == "weeks of training"
    assert holder != "kept" or {"path": "last.ckpt", "action": "protected"} in result.trace["writes"]
