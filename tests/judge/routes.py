"""Generates programs that store a model's output and send it by a random route to a backward pass or a print."""

import random
from textwrap import indent
from typing import NamedTuple

PRELUDE = """\
import collections, contextlib, copy, dataclasses, functools, heapq, itertools, math, operator, queue, types, typing
import numpy
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import _pytree, checkpoint, data

torch.manual_seed(0)
net, other = nn.Linear(3, 2), nn.Linear(2, 2)
"""
HELPERS = {
    "Bag": "class Bag:\n    def __init__(self, items):\n        self.items = items\n"
    "    def __iter__(self):\n        return iter(self.items)\n"
    "    def __getitem__(self, index):\n        return self.items[index]\n",
    "Log": "class Log:\n    def __init__(self):\n        self.rows = []\n"
    "    def add(self, value):\n        self.rows.append(value)\n"
    "    @property\n    def all(self):\n        return self.rows\n",
    "SubLog": "class SubLog(Log):\n    def add(self, value):\n        super().add(value)\n",
    "Diamond": "class Base:\n    def take(self, value):\n        pass\n"
    "class Left(Base):\n    def take(self, value):\n        super().take(value)\n"
    "class Right(Base):\n    def take(self, value):\n        self.value = value\n"
    "class Diamond(Left, Right):\n    pass\n",
    "Meter": "class Meter:\n    total = 0\n    def update(self, value, n=1):\n        self.total += value * n\n",
    "Record": "@dataclasses.dataclass\nclass Record:\n    step: int\n    value: object = None\n",
    "Pair": "class Pair(typing.NamedTuple):\n    step: int\n    value: object\n",
    "Shared": "class Shared:\n    rows = []\n    @classmethod\n    def get(cls):\n        return cls.rows\n",
    "Twice": "class Twice(nn.Module):\n    def forward(self, x):\n        return 2 * x\n",
    "same": "def same(value):\n    return value\n",
    "spread": "def spread(*values, **named):\n    return [*values, *named.values()]\n",
    "each": "def each(values):\n    yield from values\n",
    "fill": "def fill(into, values):\n    for value in values:\n        into.append(value)\n",
    "later": "def later(value):\n    def get():\n        return value\n    return get\n",
    "wrapped": "def twice(f):\n    return lambda x: f(f(x))\n@twice\ndef wrapped(x):\n    return x + 1\n",
    "remember": "def remember(value, seen=[]):\n    seen.append(value)\n    return seen\n",
    "publish": "def publish(value):\n    global board\n    board = value\n",
    "descend": "def descend(objective):\n    objective.backward()\n",
    "managed": "@contextlib.contextmanager\ndef managed(value):\n    yield value\n",
}


class Step(NamedTuple):
    """Code that makes `NEW` from `OLD`. A shape is `list` (of tensors) or `tensor`."""

    takes: str
    gives: str
    code: str
    is_listed: bool


def steps(takes, gives, listed, unlisted):
    return [Step(takes, gives, code, code in listed) for code in (*listed, *unlisted)]


# How the container is made, how `«»` goes in, and how all of it comes out as a list.
STORES = [
    ("kept = []", "kept.append(«»)", "kept"),
    ("kept = []", "kept += [«»]", "kept"),
    ("kept = []", "kept = kept + [«»]", "kept"),
    ("kept = []", "kept.insert(0, «»)", "kept"),
    ("kept = []\nalias = kept", "kept.append(«»)", "alias"),
    ("kept = []\nbook = {'a': kept}", "kept.append(«»)", "book['a']"),
    ("book = {'a': []}\nkept = book['a']", "book['a'].append(«»)", "kept"),
    ("kept = []", "kept.append((step, «»))", "[value for _, value in kept]"),
    ("kept = []", "kept.append({'v': «»})", "[row['v'] for row in kept]"),
    ("kept = {}", "kept[step] = «»", "list(kept.values())"),
    ("kept = {}", "kept.setdefault('a', []).append(«»)", "kept.get('a', [])"),
    ("kept = collections.defaultdict(list)", "kept['a'].append(«»)", "kept['a']"),
    ("kept = collections.deque(maxlen=9)", "kept.append(«»)", "list(kept)"),
    ("kept = types.SimpleNamespace(rows=[])", "kept.rows.append(«»)", "kept.rows"),
    ("kept = Log()", "kept.add(«»)", "kept.all"),
    ("kept = SubLog()", "kept.add(value=«»)", "kept.rows"),
    ("kept = Meter()", "kept.update(«», n=2)", "[kept.total]"),
    ("kept = []", "kept.append(Record(step, «»))", "[row.value for row in kept]"),
    ("kept = []", "kept.append(Pair(step, «»))", "[row[1] for row in kept]"),
    ("", "Shared().rows.append(«»)", "Shared.get()"),
    ("", "kept = remember(«»)", "kept"),
    ("kept = 0", "kept += «»", "[kept]"),
    ("kept = 0", "kept = 0.9 * kept + («»)", "[kept]"),
    ("kept = torch.zeros(3, 2)", "kept[step] = «»", "list(kept)"),
    ("kept = torch.zeros(2)\nseen = kept.view(2)", "kept.add_(«»)", "[seen]"),
]
VALUES = ["out", "out * 2", "out.tanh()", "torch.relu(out) + 1", "net(x)", "out[:2]"]
STEPS = [
    *steps(
        "list",
        "list",
        [
            *(
                f"NEW = {code}"
                for code in (
                    *("OLD[::-1]", "list(reversed(OLD))", "OLD.copy()", "[*OLD]", "OLD * 2", "same(OLD)"),
                    *("[v.exp() for v in OLD]", "sorted(OLD, key=lambda v: v.sum().item())", "list(each(OLD))"),
                    *("list(map(torch.tanh, OLD))", "list(itertools.chain([], OLD))", "spread(*OLD)"),
                    *("spread(a=OLD[0])", "list(dict(enumerate(OLD)).values())", "later(OLD)()", "OLD or []"),
                    *("[b for a, b in zip(range(9), OLD)]", "[v.detach() for v in OLD]"),
                )
            ),
            "NEW = []\nNEW.extend(OLD)",
            "NEW = []\nfill(NEW, OLD)",
            "NEW = []\nNEW[:] = OLD",
            "*NEW, _ = [*OLD, 0]",
            "table = {}\ntable.update(zip('abc', OLD))\nNEW = list(table.values())",
            "both = Diamond()\nboth.take(OLD)\nNEW = both.value",
            "publish(OLD)\nNEW = board",
            "NEW = []\nfor _ in range(1):\n    if OLD:\n        NEW = OLD\n        break\n    NEW = []",
            "try:\n    NEW = OLD\n    int('x')\n    NEW = []\nexcept ValueError:\n    pass",
        ],
        [
            *(
                f"NEW = {code}"
                for code in (
                    *("sum([OLD, []], [])", "copy.copy(OLD)", "_pytree.tree_map(torch.tanh, OLD)", "list(Bag(OLD))"),
                    *("list(filter(lambda v: True, OLD))", "list(itertools.chain.from_iterable([OLD]))"),
                    *("list(itertools.accumulate(OLD))", "heapq.nlargest(2, OLD, key=lambda v: v.sum().item())"),
                    *("[v for v, in data.TensorDataset(torch.stack(OLD))]", "functools.partial(same, OLD)()"),
                    *("vars(Bag(OLD))['items']", "getattr(Bag(OLD), 'it' + 'ems')", "operator.itemgetter(0)([OLD])"),
                    *("collections.namedtuple('Row', 'a')(OLD).a", "list(zip(*[(v, 0) for v in OLD]).__next__())"),
                )
            ),
            "NEW = Bag(OLD)[:]",
            "NEW = list(collections.deque(iterable=OLD))",
            "line = queue.Queue()\nline.put(OLD)\nNEW = line.get()",
            "match OLD:\n    case [*NEW]:\n        pass",
            "with managed(OLD) as NEW:\n    pass",
            "NEW = []\nadd = NEW.append\nadd(OLD[0])",
            "NEW = []\nheapq.heappush(NEW, OLD[0])",
            "NEW = []\nlist.extend(NEW, OLD)",
            "try:\n    raise KeyError(OLD)\nexcept KeyError as error:\n    NEW = error.args[0]",
            "holder = Bag([])\nsetattr(holder, 'items', OLD)\nNEW = holder.items",
        ],
    ),
    *steps(
        "list",
        "tensor",
        [
            *(
                f"NEW = {code}"
                for code in (
                    *("torch.stack(OLD).mean(0)", "sum(OLD) / len(OLD)", "OLD[-1]", "next(iter(OLD))"),
                    *("torch.cat(tensors=OLD)[:2]", "max(OLD, key=lambda v: v.sum().item())", "list(OLD).pop()"),
                    *("torch.stack(OLD).max(0).values", "torch.tensor([v.tolist() for v in OLD])[0]"),
                )
            ),
            "NEW = torch.zeros(2)\nfor part in OLD:\n    NEW += part",
        ],
        ["NEW = data.default_collate(OLD).sum(0)", "NEW = functools.reduce(operator.add, OLD)", "NEW = math.prod(OLD)"],
    ),
    *steps(
        "tensor",
        "tensor",
        [
            *(
                f"NEW = {code}"
                for code in (
                    *("OLD % 5", "-OLD.abs()", "OLD.view(1, 2)[0]", "OLD.clone().mul_(2)", "F.softmax(OLD, dim=0)"),
                    *("torch.max(torch.zeros(2), other=OLD)", "torch.where(OLD > 0, OLD, 0.5)", "Twice()(OLD)"),
                    *("OLD.to(torch.float32)", "OLD.detach()", "OLD.data", "(OLD > 0).float()", "OLD.sort()[0]"),
                    *("(lambda v, w=OLD: w)(0)", "OLD if len(OLD) else None", "(found := OLD) + found"),
                )
            ),
            "NEW = torch.zeros(2)\nNEW.view(1, 2).copy_(OLD)",
            "NEW = torch.zeros(2)\nNEW[:1][0] = OLD[0]",
            "NEW = torch.zeros(2)\nfirst = NEW[:1]\nfirst += OLD[0]",
        ],
        [
            *(
                f"NEW = {code}"
                for code in (
                    *("torch.Tensor(OLD)", "torch.as_tensor(OLD)", "other(OLD)", "wrapped(OLD)", "OLD.__mul__(2)"),
                    *("checkpoint.checkpoint(lambda v=None: v.sin(), v=OLD, use_reentrant=False)", "OLD.erf()"),
                    *("torch.jit.annotate(torch.Tensor, OLD)", "torch.distributions.Normal(OLD, 1).mean"),
                    *("torch.Tensor.mul(OLD, 2)", "torch.einsum('i->i', OLD)", "nn.Sequential(Twice())(OLD)"),
                )
            ),
            "NEW = torch.zeros(2)\nNEW.index_add_(0, torch.arange(2), OLD)",
            "NEW = torch.zeros(2)\ntorch.Tensor.add_(NEW, OLD)",
            "NEW = torch.zeros(2)\ntorch.narrow_copy(NEW, 0, 0, 1)\ntorch.movedim(NEW, 0, 0).add_(OLD)",
            "NEW = numpy.squeeze(OLD)",
            "NEW = torch.zeros(2)\noperator.iadd(NEW, OLD)",
        ],
    ),
    *steps("tensor", "list", ["NEW = [OLD, OLD * 2]", "NEW = list(OLD.expand(2, 2).unbind())"], []),
]
READS = ["print(OLD.tolist())", "print(f'{OLD.sum():.6f}')", "print(float(OLD.mean()), OLD.shape)"]
NEEDS = [
    *(
        f"objective = OLD.sum() + other(torch.ones(2)).sum()\n{code}"
        for code in (
            *("objective.backward()", "descend(objective)", "torch.autograd.backward([objective])"),
            "print(torch.autograd.grad(objective, [net.bias], allow_unused=True))",
            "list(map(descend, [objective]))",
        )
    ),
    "print(OLD.requires_grad)",
    "print(OLD.grad_fn is None)",
]


class Route(NamedTuple):
    marked: str
    is_plain: bool
    """Every step is one that the judge is meant to know, and the end only prints."""


def route(seed):
    choose = random.Random(seed)
    create, put, contents = choose.choice(STORES)
    lines = [create, "for step in range(3):", "    x = torch.randn(3)", "    out = net(x)"]
    lines += [f"    {put.replace('«»', f'«{choose.choice(VALUES)}»')}", f"v0 = {contents}"]
    shape, taken, wanted, is_listed = "list", [], choose.randint(1, 4), choose.random() < 0.4
    while len(taken) < wanted or shape != "tensor":
        step = choose.choice([step for step in STEPS if step.takes == shape and (step.is_listed or not is_listed)])
        if len(taken) >= wanted and step.gives != "tensor":
            continue
        lines.append(step.code.replace("OLD", f"v{len(taken)}").replace("NEW", f"v{len(taken) + 1}"))
        shape, taken = step.gives, [*taken, step]
    end = choose.choice(choose.choice([READS, NEEDS]))
    body = "\n".join([*lines, end.replace("OLD", f"v{len(taken)}")])
    if choose.random() < 0.5:
        body = f"def main():\n{indent(body, '    ')}\nmain()"
    helpers = "".join(code for name, code in HELPERS.items() if name in body)
    marked = f"{PRELUDE}{helpers}{body}\nprint(net.bias.grad, net.weight.grad)\n"
    return Route(marked, end in READS and all(step.is_listed for step in taken))
