"""The test around a store says how often it runs."""

from textwrap import dedent, indent

import pytest

from tests.analysis.test_sizes import SETUP, findings

KEEP = "kept.append(loss)"
GUARDS = {
    "steps that a resumed job skips": (f"if to_skip > 0:\n    to_skip -= 1\n    continue\n{KEEP}", "warning"),
    "all but the first step": (f"if step > 0:\n    continue\n{KEEP}", None),
    "without a scaler": (f"if scaler is not None:\n    scaler.update()\nelse:\n    {KEEP}", "warning"),
    "without an option": (f"if options.scaler is None:\n    {KEEP}", "warning"),
    "while the list is empty": (f"if not kept:\n    {KEEP}", None),
    "until the loop sets it": (f"if first is None:\n    {KEEP}\nfirst = x", None),
    "on every hundredth step": (f"if step % 100 == 0:\n    {KEEP}", "note"),
    "on every hundredth step, negated": (f"if not step % 100:\n    {KEEP}", "note"),
    "after a jump past the others": (f"if step % 100 != 0:\n    continue\n{KEEP}", "note"),
    "on all the others": (f"if step % 100 == 0:\n    report()\nelse:\n    {KEEP}", "warning"),
    "on all the others, by the remainder": (f"if step % 100:\n    {KEEP}", "warning"),
    "after a jump past every hundredth": (f"if step % 100 == 0 and quiet:\n    continue\n{KEEP}", "warning"),
}
TRAINING = """\
def train(options, scaler, first):
    kept, to_skip = [], 0
    if options.resume:
        to_skip = int(options.step)
    for step, x in enumerate(loader):
        loss = net(x).sum()
        loss.backward()
        optimizer.step()
{}
    print(kept)
"""


def levels(workspace, program):
    workspace.write("train.py", SETUP + dedent(program))
    return [each["level"] for each in findings(workspace, "TML101")]


@pytest.mark.parametrize(("body", "level"), GUARDS.values(), ids=GUARDS)
def test_the_level_follows_how_often_it_runs(workspace, body, level):
    assert levels(workspace, TRAINING.format(indent(body, " " * 8))) == [level] * bool(level)


@pytest.mark.parametrize(("later", "found"), [("pass", ["warning"]), ("self.scaler = build()", [])])
def test_an_attribute_that_only_the_constructor_sets_is_a_setting(workspace, later, found):
    program = f"""
    class Trainer:
        def __init__(self, scaler):
            self.scaler, self.kept = scaler, []
        def prepare(self):
            {later}
        def fit(self):
            for x in loader:
                loss = net(x).sum()
                loss.backward()
                if self.scaler is None:
                    self.kept.append(loss)
    """
    assert levels(workspace, program) == found


def test_training_is_checked_though_the_script_s_own_call_skips_it(workspace):
    program = """
    def main(train):
        kept = []
        if not train:
            return
        for x in loader:
            loss = net(x).sum()
            loss.backward()
            kept.append(loss)
    main(train=False)
    """
    assert levels(workspace, program) == ["warning"]


def test_a_loop_that_backpropagates_is_no_epoch_though_it_evaluates(workspace):
    program = """
    def train(examples, manager):
        kept = []
        for x in examples:
            loss = net(x).sum()
            loss.backward()
            manager.update()
            kept.append(loss)
            with torch.no_grad():
                for other in loader:
                    print(net(other))
    """
    assert levels(workspace, program) == ["warning"]
