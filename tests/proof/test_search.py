"""Which edits are kept, and why the others are not."""

import pytest

from tests.proof.forked import Forked, fixed, searched
from torchmemlint.proof import result
from torchmemlint.proof.lab import Interrupted, Lab
from torchmemlint.proof.search import Search
from torchmemlint.proof.trial import Request

LEAK = """
history = []
for step in range(20):
    descend(model(batch()).square().mean())
    history.append(model(batch()).mean())
"""


def kept(search):
    return [edit for edit in search.attempts if edit.kept]


def reasons(search):
    return " | ".join(edit.summary for edit in search.attempts if not edit.kept)


def test_a_detach_that_changes_training_is_rejected(script, unread):
    """The first loss and every output match; only the gradients that flow through the history differ."""
    path = script("""
        scale = torch.ones((), requires_grad=True)
        optimizer.add_param_group({"params": [scale]})
        history = []
        for step in range(20):
            history.append((batch() * 2 + scale).tanh().mean())
            optimizer.zero_grad()
            (model(batch()).square().mean() + torch.stack(history).mean()).backward(retain_graph=True)
            optimizer.step()
    """)
    search = searched(path)
    assert search.attempts[0].description == "Add `.detach()` to `(batch() * 2 + scale).tanh().mean()`"
    assert search.attempts[0].summary.startswith("it changes the results: the loss of backward pass 2 changed")
    assert search.best.edited == {}
    assert search.baseline.noise.spread == {}


def test_a_change_that_shows_only_in_the_parameters_is_rejected(script, unread):
    path = script("""
        scale = torch.ones((), requires_grad=True)
        optimizer.add_param_group({"params": [scale]})
        history = []
        for step in range(20):
            history.append((batch() + scale).tanh().mean())
            pull = history[-1] - history[-1].detach()
            descend(model(batch()).square().mean() + pull)
    """)
    search = searched(path)
    assert "the parameters after step 1 changed" in reasons(search)
    assert search.best.edited == {}


@pytest.mark.parametrize(
    "use",
    [
        "descend(torch.stack(history).mean())",
        "extra = sum(history); descend(extra)",
        "loss = loss + penalty(history)",
    ],
)
def test_a_graph_that_a_later_step_backpropagates_is_not_cut(script, use):
    path = script(f"""
        def penalty(values):
            total = sum(values)
            return total
        probe = nn.Linear(64, 64).requires_grad_(True)
        history = []
        for step in range(200):
            loss = model(batch()).square().mean()
            history.append(probe(batch()).tanh().mean())
            if step % 50 == 49:
                {use}
                history = []
            descend(loss + 0)
    """)
    search = searched(path)
    assert "backpropagates it" in reasons(search)
    assert search.best.edited == {}


@pytest.mark.parametrize("use", ["print(history[-1].item())", "loss = torch.stack(history).mean()"])
def test_later_code_that_only_reads_the_values_is_no_obstacle(script, use):
    path = script(
        LEAK.replace("descend(model(batch()).square().mean())", "loss = model(batch()).mean(); descend(loss)") + use
    )
    assert kept(searched(path))


def test_a_hook_whose_store_is_read_stays(script):
    path = script("""
        seen = []
        model[1].register_forward_hook(lambda module, inputs, output: seen.append(output.detach()))
        for step in range(20):
            descend(model(batch()).square().mean())
        torch.save(seen, "activations.pt")
    """)
    search = searched(path)
    assert [(attempt.code, attempt.kept) for attempt in search.attempts][:1] == [("TML201", False)]
    assert search.best.edited == {}


@pytest.mark.parametrize(
    ("in_hook", "later"), [("pass", "torch.save(vars(recorder), 'out.pt')"), ("print(output.mean())", "")]
)
def test_a_hook_that_may_matter_in_other_ways_stays(script, in_hook, later):
    path = script(f"""
        class Recorder:
            def __init__(self): self.seen = []
            def hook(self, module, inputs, output):
                self.seen.append(output.detach())
                {in_hook}
        recorder = Recorder()
        model[1].register_forward_hook(recorder.hook)
        for step in range(20):
            descend(model(batch()).square().mean())
        {later}
    """)
    search = searched(path)
    assert reasons(search)
    assert search.best.edited == {}


def test_a_hook_that_each_step_adds_is_removed_after_the_step(script):
    path = script("""
        for step in range(20):
            x = batch()
            model[1].register_forward_hook(lambda module, inputs, output, x=x: None)
            descend(model(x).square().mean())  # The step.
    """)
    assert [finding for finding in fixed(path).findings if finding.level != "note"] == []
    assert path.read_text().endswith("# The step.\n    hook_handle.remove()\n")


@pytest.mark.parametrize(
    ("value", "edited"),
    [
        ("y.abs().mean()", "y.abs().mean().detach()"),
        ("-y.abs().mean()", "(-y.abs().mean()).detach()"),
        ("{'é': step, 'v': y.abs().mean(), 'rate': rate}", "{'é': step, 'v': y.abs().mean().detach(), 'rate': rate}"),
        ("y.detach()[0]", "y.detach()[0].clone()"),
        ("mixed", "mixed.detach() if torch.is_tensor(mixed) else mixed"),
    ],
)
def test_growth_that_no_rule_predicted_is_fixed_at_its_storing_line(script, workspace, value, edited):
    workspace.configure('select = ["TML9"]')
    path = script(f"""
        rows, rate = [], 0.1
        for step in range(20):
            y = model(batch())
            descend(y.square().mean())
            mixed = y.abs().mean() if step else 0.0
            rows.append({value})
    """)
    report = fixed(path)
    assert [edit["code"] for edit in report.trace["fix"]["edits"] if edit["kept"]] == ["TML901"]
    assert f"rows.append({edited})" in path.read_text()


def test_an_edit_that_only_hides_the_finding_is_rejected(script, workspace):
    """With TML9xx ignored, nothing in the report would say that the store still grows."""
    workspace.configure('ignore = ["TML9"]')
    path = script("""
        history = []
        for step in range(20):
            y = model(batch())
            descend(y.square().mean())
            history.append((y.abs().mean(), eval("y.exp().mean()")))
    """)
    search = searched(path)
    assert "`history` still gains" in reasons(search)
    assert "eval" in "".join(kept(search)[0].change).split("+")[-1]
    assert search.best.trace["loop"]["nodes_per_step"] == 0


def test_a_suppressed_finding_is_left_alone(script):
    search = searched(script(LEAK.replace("mean())\n", "mean())  # noqa: TML101, TML901\n")))
    assert (search.attempts, search.lab.runs) == ([], 1)


def test_edits_build_on_each_other_across_files(script, workspace):
    meter = workspace.write(
        "meter.py",
        b"\xef\xbb\xbfclass Meter:\r\n\ttotal = 0\r\n\tdef add(self, value):\r\n\t\tself.total += value\r\n",
    )
    path = script("from meter import Meter\nmeter = Meter()" + LEAK + "    meter.add(model(batch()).mean())\n")
    report = fixed(path)
    assert report.summary["fixed"] >= 2
    assert report.trace["loop"]["nodes_per_step"] == 0
    assert meter.read_bytes().startswith(b"\xef\xbb\xbfclass Meter:\r\n\ttotal = 0\r\n")


def test_runs_that_differ_widely_prove_nothing(script):
    search = searched(script("import os\ntorch.manual_seed(os.getpid())" + LEAK))
    assert search.best.edited == {}
    assert "Unedited runs with the same seeds differ" in search.lab.notes[0]
    assert "no edit can be proved" in search.lab.notes[0]


def jittered(body):
    """Each run scales its inputs a little differently, as a kernel that is not deterministic might."""
    return (
        "from pathlib import Path\n"
        "count = Path('count'); count.touch(); count.write_text(count.read_text() + 'x')\n"
        "jitter, plain = 1 + 1e-6 * [0, 1, 2, -1][len(count.read_text()) % 4], batch\n"
        "def batch(): return plain() * jitter\n" + body
    )


def test_runs_that_differ_slightly_are_compared_within_their_spread(script):
    search = searched(script(jittered(LEAK)))
    assert "within the spread of unedited runs" in kept(search)[0].summary
    assert "not bit for bit" in search.lab.notes[0]


def test_a_spread_does_not_excuse_a_real_change(script, unread):
    body = """
history = []
for step in range(20):
    y = model(batch())
    history.append(y.abs().mean())
    descend(y.square().mean() + history[-1])
"""
    search = searched(script(jittered(body)))
    assert search.baseline.noise.spread
    assert "it changes the results" in reasons(search)
    assert search.best.edited == {}


def test_a_program_that_cannot_run_twice_is_blamed_instead_of_the_edit(script):
    search = searched(script("import os\nos.mkdir('out')" + LEAK))
    assert search.attempts == []
    assert "run a second time without one, it failed with FileExistsError" in search.lab.notes[0]


def test_a_program_that_fails_is_not_edited(script):
    search = searched(script(LEAK + "    assert step < 4\n"))
    assert (search.lab.runs, search.attempts) == (1, [])
    assert "the unedited program does not run" in search.lab.notes[0]


@pytest.mark.parametrize("room", [1, 4])
def test_a_run_that_ran_out_of_memory_is_compared_as_far_as_it_got(script, room, unread):
    exhaust = f"    torch.empty(2**58 * (sum('Mean' in str(kept) for kept in history) > {room}))\n"
    search = searched(script(LEAK + exhaust))
    assert search.lab.first.out_of_memory
    assert not search.best.failure
    assert "no longer out of memory; losses and parameters identical" in kept(search)[0].summary


def test_an_interruption_is_not_taken_for_a_failed_edit(script):
    runner = Forked(script(LEAK))

    def interrupted(*arguments):
        capture = runner(*arguments)
        capture.run.outcome = "interrupted"
        return capture

    search = Search(Lab(runner("first", Request()), interrupted))
    with pytest.raises(Interrupted):
        search.run()
    assert search.attempts == []


@pytest.mark.parametrize("obstacle", ["changed", "read-only"])
def test_files_are_written_together_or_not_at_all(script, workspace, obstacle):
    helper = workspace.write("helper.py", "kept = []\ndef keep(net, x):\n    kept.append(net(x).mean())\n")
    path = script("import helper" + LEAK + "    helper.keep(model, batch())\n")
    search = searched(path)
    assert set(search.best.edited) == {str(helper), str(path)}
    last = workspace.root / list(search.best.edited)[-1]
    last.chmod(0o444) if obstacle == "read-only" else last.write_text("# Mine.\n" + last.read_text())
    before = helper.read_bytes(), path.read_bytes()
    (error,) = result.write(result.Result(search))
    assert error.path == str(last)
    assert (helper.read_bytes(), path.read_bytes()) == before
