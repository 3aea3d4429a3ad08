"""TML308 on a pretrained model that stays bound after its last use."""

import pytest

HEAD = """\
import torch
from diffusers import DiffusionPipeline
from peft import get_peft_model
from transformers import AutoModel, Trainer
def score(net, rows):
    return [net(row).item() for row in rows]
def remember(net):
    registry.append(net)
def wrap(net):
    return get_peft_model(net, settings)
def fit():
    loss.backward()
"""
FIRST = "first = AutoModel.from_pretrained(a).cuda()\n"
USE = "print(first(x))\n"
SECOND = "second = AutoModel.from_pretrained(b, device_map='auto')\n"

IDLE = {
    "a second load": (FIRST + USE + SECOND, "first"),
    "a load into the same variable": (FIRST + USE + FIRST, "first"),
    "moved in a statement of its own": (
        "first = AutoModel.from_pretrained(a)\nfirst.to(device)\n" + USE + SECOND,
        "first",
    ),
    "a training loop": (FIRST + USE + "for x in batches:\n    net(x).backward()\n", "first"),
    "a helper that trains": (FIRST + USE + "fit()\n", "first"),
    "a helper that only runs it": (FIRST + "scores = score(first, rows)\n" + SECOND + "print(scores)\n", "first"),
    "its graph is still bound": (FIRST + "out = first(x)\ntotal = out.loss * 2\n" + SECOND, "first = out = total"),
    "run with grad off": (FIRST + "with torch.no_grad():\n    out = first(x)\n" + SECOND + "print(out)\n", "first"),
    "only the trainer is left": (
        FIRST + "trainer = Trainer(first)\nstats = trainer.train()\ndel first\n" + SECOND,
        "trainer",
    ),
    "placed by a trainer": (
        "first = AutoModel.from_pretrained(a)\ntrainer = Trainer(model=first)\ntrainer.train()\n" + SECOND,
        "first = trainer",
    ),
    "dropped too late": (FIRST + USE + SECOND + "del first\n", "first"),
    "held by a trainer": (
        FIRST + "tuned = wrap(first)\ntrainer = Trainer(model=tuned)\ntrainer.train()\n" + SECOND,
        "first = tuned = trainer",
    ),
    "its name serves again in the loop": (
        "if samples:\n    pipe = DiffusionPipeline.from_pretrained(a).to(device)\n    images = pipe(prompt).images\n"
        "for x in batches:\n    net(x).backward()\n    if validate:\n        pipe = build()\n        pipe(prompt)\n",
        "pipe",
    ),
}
NOT_IDLE = {
    "deleted": FIRST + USE + "del first\n" + SECOND,
    "set to None": FIRST + USE + "first = None\n" + SECOND,
    "moved to the host": FIRST + USE + "first.to('cpu')\n" + SECOND,
    "never on the device": "first = AutoModel.from_pretrained(a)\n" + USE + SECOND,
    "the second stays on the host": FIRST + USE + "second = AutoModel.from_pretrained(b)\n",
    "replaced before the move": FIRST + USE + "first = AutoModel.from_pretrained(b)\nfirst.cuda()\n",
    "its own backward pass": FIRST + "total = first(x).loss\ntotal.backward()\n",
    "only converted": "first = AutoModel.from_pretrained(a).to(torch.bfloat16)\n" + USE + SECOND,
    "a variable names the host": "cpu = torch.device('cpu')\nfirst = AutoModel.from_pretrained(a).to(cpu)\n"
    + USE
    + SECOND,
    "on another card": (FIRST + USE + FIRST).replace(".cuda()", ".to('cuda:{}')").format(0, 1),
    "moved somewhere": FIRST + USE + "first.to(elsewhere)\n" + SECOND,
    "taken apart": FIRST + USE + "del first.encoder\n" + SECOND,
    "in a chain": FIRST + "chain = prompt | first\n" + SECOND + "chain.invoke(x)\n",
    "in a thread": FIRST + "Thread(target=first.generate).start()\n" + SECOND,
    "used later": FIRST + USE + SECOND + USE,
    "a teacher in the loop": FIRST + "for x in batches:\n    y = first(x)\n    net(y).backward()\n",
    "a part is used later": FIRST + "layer = first.encoder\n" + SECOND + "layer(x)\n",
    "its wrapper trains": FIRST + "tuned = wrap(first)\nfor x in batches:\n    tuned(x).backward()\n",
    "listed": FIRST + "models.append(first)\n" + SECOND,
    "kept by a helper": FIRST + "remember(first)\n" + SECOND,
    "on an attribute": FIRST + "app.model = first\n" + SECOND,
    "a function reads it": FIRST + USE + SECOND + "def answer(x):\n    return first(x)\n",
    "a lambda reads it": FIRST + "answer = lambda x: first(x)\n" + SECOND + "answer(x)\n",
    "the other branch": f"if small:\n    {FIRST}    {USE}else:\n    {SECOND}",
    "two tests": f"if kind == 1:\n    {FIRST}    {USE}if kind == 2:\n    {SECOND}",
    "the branch exits": f"if small:\n    {FIRST}    {USE}    exit()\n{SECOND}",
}


def advice(workspace, body):
    workspace.write("job.py", HEAD + body)
    return [each["advice"].split("`")[1] for each in workspace.report("--select", "TML308")["findings"]]


@pytest.mark.parametrize(("body", "holders"), IDLE.values(), ids=IDLE)
def test_the_advice_names_every_variable_that_holds_it(workspace, body, holders):
    assert advice(workspace, body) == [f"{holders} = None"]


@pytest.mark.parametrize("body", NOT_IDLE.values(), ids=NOT_IDLE)
def test_a_model_that_is_needed_or_gone_gets_nothing(workspace, body):
    assert advice(workspace, body) == []


@pytest.mark.parametrize(("name", "count"), [("compare", 1), ("test_loading", 0)])
def test_a_test_s_models_are_small(workspace, name, count):
    assert len(advice(workspace, f"import pytest\ndef {name}():\n    {FIRST}    {USE}    {SECOND}")) == count


def test_a_model_that_another_file_may_import_gets_nothing(workspace):
    workspace.write("api.py", "from job import first\n")
    assert advice(workspace, FIRST + USE + SECOND) == []


def test_what_a_trainer_returns_does_not_hold_it(workspace):
    body = "trainer = Trainer(first)\nstats = trainer.train()\ndel first\ndel trainer\ntorch.cuda.empty_cache()\n"
    workspace.write("job.py", HEAD + FIRST + body + SECOND + "print(stats)\n")
    assert workspace.report()["findings"] == []
