"""Edits that the traced steps cannot fault, held against the code that comes after them."""

import pytest

from tests.proof.forked import found_for
from torchmemlint.proof import result
from torchmemlint.reports.formats import render

STORING = """
probe = nn.Linear(64, 64)
optimizer.add_param_group({"params": probe.parameters()})
kept = []
for step in range(1, 25):
    descend(model(batch()).square().mean())
    kept.append(probe(batch()).tanh().mean())
"""
EMPTYING = STORING + "    if step % 10 == 0:\n        print(sum(kept).item())\n        kept.clear()\n"


pytestmark = pytest.mark.usefixtures("unread")


def only_attempt(path, **options):
    found = found_for(path, steps=3, warmup=1, **options)
    assert bool(found.best.edited) == found.search.attempts[0].kept
    return found.search.attempts[0]


@pytest.mark.parametrize(
    ("later", "reason"),
    [
        ("    if step == 20: descend(0 * kept[-1] + model(batch()).mean())", "the backward pass at train.py:8 needs"),
        ("torch.autograd.grad(kept[-1] + probe.bias.sum(), probe.bias)", "the backward pass at train.py:17 needs"),
        ("kept[-1].register_hook(print)", "with this edit, it failed with RuntimeError"),
        ("print(kept[-1].requires_grad)", "what train.py:17 prints changed"),
    ],
)
def test_a_later_reader_rejects_the_cut(script, later, reason):
    attempt = only_attempt(script(STORING + later))
    assert attempt.status == "rejected"
    assert reason in attempt.summary


def test_printing_a_tensor_a_clock_or_a_memory_figure_is_no_obstacle(script):
    later = "import gc, time\nobjects = len(gc.get_objects())\nprint(objects, time.time())\nprint(kept[-1].mul_(2))"
    attempt = only_attempt(script(STORING + later))
    assert attempt.status == "cured"
    assert "buffers" in attempt.summary
    assert "no backward pass needed the graph in 24 steps, up to the program's end" in attempt.summary


def test_a_run_that_ends_before_the_reader_gives_a_suggestion(script):
    path = script(STORING + "print(sum(kept).item())")
    found = found_for(path, steps=3, warmup=1, patience=15)
    assert result.write(found) == []
    report = result.conclusion(found, written=True)[0]
    text = render(report, "text")
    assert ".detach()" not in path.read_text()
    assert report.summary["fixed"] == 0
    assert "suggested: Add `.detach()`" in text
    assert "not proved, so not written" in text


@pytest.mark.parametrize(("later", "status"), [("", "cured"), ("    if step == 22: kept[-1].backward()", "suggested")])
def test_a_store_that_was_emptied_is_enough_unless_a_backward_pass_is_yet_to_run(script, later, status):
    assert only_attempt(script(EMPTYING + later), patience=15).status == status


def test_a_copy_that_would_miss_a_write_is_rejected(script):
    path = script("""
        rows = []
        for step in range(12):
            with torch.no_grad():
                out = model(batch())
            rows.append(out[0])
            out.mul_(2)
        total = torch.stack(rows).sum().item()
    """)
    assert "the values that train.py:17 reads changed" in only_attempt(path).summary


def test_two_leaks_that_each_end_the_run_are_proved_together(script):
    exhaust = "    torch.empty(2**58 * (sum('Mean' in str(value.grad_fn) for value in kept + more) > 14))\n"
    path = script("more = []" + STORING + "    more.append(probe(batch()).sin().mean())\n" + exhaust)
    found = found_for(path, steps=3, warmup=1)
    assert [attempt.status for attempt in found.search.attempts] == ["cured", "cured"]
    assert "together with the next edit" in found.search.attempts[0].summary


def test_tensors_that_still_pile_up_are_not_called_fixed(script):
    path = script(STORING.replace(".tanh().mean()", ".tanh()"))
    report = result.conclusion(found_for(path, steps=3, warmup=1), written=True)[0]
    assert report.summary["fixed"] == 0
    assert "reduced: 64.0 KiB a step -> 32.0 KiB" in render(report, "text")
