"""Generates small training loops that run, leaking and correct alike."""

from textwrap import indent
from typing import NamedTuple

from hypothesis import strategies as st

PRELUDE = """\
import collections

import torch
from torch import nn

STEPS = 4
torch.manual_seed(0)


def descend(objective):
    objective.backward()
"""


class Store(NamedTuple):
    """Source for a place that values are put in. `{}` stands for the value."""

    create: str
    put: str
    total: str
    clear: str
    definitions: str = ""


STORES = [
    Store("kept = []", "kept.append({})", "sum(each.sum() for each in kept)", "kept.clear()"),
    Store("kept = []", "kept += [{}]", "torch.stack(kept).sum()", "kept = []"),
    Store("kept = []", "kept.append((step, {}))", "sum(each.sum() for _, each in kept)", "del kept[:]"),
    Store("kept = {}", "kept[step] = {}", "sum(kept.values()).sum()", "kept.clear()"),
    Store("kept = {}", "kept['last'] = {}", "kept['last'].sum()", "kept = {}"),
    Store("kept = {'a': []}", "kept['a'].append({})", "sum(kept['a']).sum()", "kept['a'] = []"),
    Store("kept = collections.deque(maxlen=2)", "kept.append({})", "sum(kept).sum()", "kept.clear()"),
    Store("kept = []", "kept.append({})\nkept = kept[-2:]", "sum(kept).sum()", "kept = []"),
    Store("kept = []\nalias = kept", "kept.append({})", "sum(alias).sum()", "alias.clear()"),
    Store("kept = 0", "kept += {}", "kept.sum()", "kept = 0"),
    Store("kept = 0", "kept = 0.9 * kept + 0.1 * ({})", "kept.sum()", "kept = 0"),
    Store(
        "kept = []",
        "remember(kept, {})",
        "sum(kept).sum()",
        "kept.clear()",
        "def remember(where, what):\n    where.append(what)\n",
    ),
    Store(
        "kept = Meter()",
        "kept.record({})",
        "kept.running.sum()",
        "kept.restart()",
        "class Meter:\n"
        "    def __init__(self):\n        self.restart()\n\n"
        "    def restart(self):\n        self.running = 0\n\n"
        "    def record(self, amount):\n        self.running = self.running + amount\n",
    ),
]
SOURCES = ["loss", "output", "output[0]", "(output - x).abs().mean()", "output.mean()", "model(x).square().mean()"]
KEEP_GRAPH = ["{}.clone()", "{}.cpu()", "({} * 2)", "{}.mean()", "{}.exp()", "torch.sum({})", "{}.double()"]
CUT_GRAPH = ["{}.detach()", "{}.data", "{}.argmax().float()", "({} > 0).float()", "torch.tensor({}.tolist())"]

# Ways to backpropagate `{}`, some of them hard to follow.
BACKWARDS = [
    "{}.backward()",
    "torch.autograd.backward([{}])",
    "descend({})",
    "(lambda objective: objective.backward())({})",
    "getattr({}, 'back' + 'ward')()",
    "for objective in [{}]:\n    objective.backward()",
    "list(map(descend, [{}]))",
    "if loss.item() > 0:\n    {}.backward()",
    "(model[0].bias.grad,) = torch.autograd.grad({}, [model[0].bias])",
]
UPDATE = "optimizer.step()\noptimizer.zero_grad()"


@st.composite
def training_loops(draw):
    def one_of(*choices):
        return draw(st.sampled_from(choices))

    store = one_of(*STORES)
    value = one_of(*SOURCES)
    for operation in draw(st.lists(st.sampled_from(KEEP_GRAPH * 2 + CUT_GRAPH), max_size=2)):
        value = operation.format(value)
    put = one_of(store.put.format(value), f"value = {value}\n" + store.put.format("value"))
    if one_of(False, False, False, True):
        put = "with torch.no_grad():\n" + indent(put, "    ")

    setup = [
        "model = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 32))",
        "optimizer = torch.optim.SGD(model.parameters(), lr=0.01)",
        store.create,
    ]
    body = ["x = torch.randn(64, 32)", "output = model(x)", "loss = (output - x).square().mean()"]
    after = []
    backward = one_of("never", "frozen", "before", "after", "retained", "each step", "each pair", "at the end")
    if backward in ("never", "frozen"):
        body.append(put)
        setup += ["model.requires_grad_(False)"] * (backward == "frozen")
    elif backward == "before":
        body += [put, one_of(*BACKWARDS).format("loss"), UPDATE]
    elif backward in ("after", "retained"):
        body += [f"loss.backward({'retain_graph=True' * (backward == 'retained')})", UPDATE, put]
    else:
        # The stored values are trained on, so detaching them would change the parameters.
        objective = f"(loss + 0.001 * {store.total})"
        train = "\n".join([one_of(*BACKWARDS).format(objective), UPDATE, store.clear])
        body.append(put)
        if backward == "each step":
            body.append(train)
        elif backward == "each pair":
            body.append("if step % 2 == 1:\n" + indent(train, "    "))
        else:
            after.append(train)
    if not backward.startswith(("each", "at")):
        cleared = one_of("never", "never", "each step", "each pair")
        if cleared == "never":
            after.append(f"print({store.total}.item())")
        else:
            body.append(store.clear if cleared == "each step" else f"if step % 2 == 1:\n    {store.clear}")

    program = "\n".join([*setup, "for step in range(STEPS):", indent("\n".join(body), "    "), *after])
    if one_of(False, True):
        program = f"def main():\n{indent(program, '    ')}\n\n\nmain()"
    return f"{PRELUDE}\n\n{store.definitions}\n\n{program}\n"
