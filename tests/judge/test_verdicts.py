"""Programs that tempt each edit. The real torch shows that a withheld edit is wrong, and an offered one is right."""

from textwrap import dedent

import pytest

from tests.judge.wishing import ADVICE, printed, wish
from torchmemlint.edits.reading import reader

HEAD = """\
import torch
from torch import nn
torch.manual_seed(0)
net, aux = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)), nn.Linear(4, 4)
opt = torch.optim.SGD([*net.parameters(), *aux.parameters()], lr=0.1, momentum=0.9)
batches, kept = torch.randn(4, 3, 4), []
def loss_of(x):
    return (net(x) - x).square().mean()
"""
TAIL = "\nprint([p.sum().item() for p in (*net.parameters(), *aux.parameters())])\n"
STEP = "opt.zero_grad(); loss.backward(); opt.step()"


def loop(*lines, before="", after=""):
    body = "".join(f"    {line}\n" for text in lines for line in dedent(text).split("\n"))
    return f"{HEAD}{dedent(before)}\nfor i, x in enumerate(batches):\n{body}{dedent(after)}{TAIL}"


def keeping(*lines, **around):
    return loop("loss = loss_of(x)", STEP, "kept.append(«loss»)", *lines, **around)


def late(*lines, **around):
    return loop("loss = loss_of(x)", "«opt.zero_grad()»", "loss.backward()", *lines, **around)


def zeroing(*lines, **around):
    return loop("«opt.zero_grad(set_to_none=False)»", *lines, **around)


def slicing(*lines, **around):
    return loop("out = net(x).detach()", "kept.append(«out[:, 0]»)", *lines, **around) + "print(torch.cat(kept))"


def swapping(**around):
    update = "for p in net.parameters():\n    «p.data = p.data - 0.1 * p.grad»"
    return loop("net.zero_grad()", "loss_of(x).backward()", update, **around)


def resuming(*lines, before="", after=""):
    saved = "import io\nfile = io.BytesIO()\ntorch.save(aux.state_dict(), file)\nfile.seek(0)\n"
    restored = "«state = torch.load(file)»\naux.load_state_dict(state)\n"
    return loop("loss = loss_of(x)", STEP, *lines, before=saved + before + restored, after=after)


def function(forward, backward="return grad * ctx.y", use="Exp.apply(aux(x))"):
    before = f"""\
        class Exp(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                y = x.exp()
                {forward}
                return y
            @staticmethod
            def backward(ctx, grad):
                {backward}
    """
    return loop(f"loss = {use}.mean()", STEP, before=before)


def hooking(body, **around):
    before = f"def hook(module, inputs, output):\n    {body}\n«net[0].register_forward_hook(hook)»"
    return loop("loss = loss_of(x)", STEP, before=before, **around)


METER = """\
class Meter:
    def __init__(self):
        self.value = self.sum = self.count = 0
    def update(self, value, n=1):
        self.value = value
        self.sum += value * n
        self.count += n
        self.mean = self.sum / self.count
    def __str__(self):
        return "{value:.3f} ({mean:.3f})".format(**self.__dict__)
"""
SAFE = {
    "printed": keeping(after="print(f'{kept[-1]:.4f}', '%.3f' % kept[0], '{:.2f}'.format(min(kept)))"),
    "averaged": keeping(after="print((sum(kept) / len(kept)).item(), torch.stack(kept).mean().item())"),
    "into NumPy": keeping(after="import numpy as np\nprint(np.mean([v.item() for v in kept[-2:]]))"),
    "saved": keeping(after="import io\ntorch.save({'losses': kept, 'net': net.state_dict()}, io.BytesIO())"),
    "copied into a tensor": keeping(after="print(torch.Tensor(kept).mean(), torch.as_tensor(kept).std())"),
    "into a table": keeping(after="import csv, io\ncsv.writer(io.StringIO()).writerow(kept)"),
    "to a scheduler": keeping(
        "decay.step(kept[-1])", before="decay = torch.optim.lr_scheduler.ReduceLROnPlateau(opt, patience=0)"
    ),
    "logged": keeping("import logging\nlogging.getLogger('job').debug('%s', kept[-1])"),
    "compared": keeping("if kept[-1] <= min(kept):\n    print(kept.index(min(kept)))"),
    "name used again": keeping(after="for loss in kept:\n    print(loss.item())\nloss = loss_of(x)\nloss.backward()"),
    "helper shared with training": keeping(
        "loss = halve(loss_of(x))",
        STEP,
        before="def halve(value):\n    return value / 2",
        after="print(halve(kept[0]).item())",
    ),
    "meter": loop("loss = loss_of(x)", STEP, "meter.update(«loss», 3)\nprint(meter)", before=METER + "meter = Meter()"),
    "unknown criterion": loop(
        "loss = criterion(net(x), x)",
        "kept.append(«loss»)\nopt.zero_grad()\nloss.backward()",
        before="criterion = getattr(nn, 'MSE' + 'Loss')()",
    ),
}
WRONG = {
    "detach": {
        "hooked": loop(
            "out = net(x)", "kept.append(«out»)\nkept[-1].register_hook(torch.sign)", "out.sum().backward()"
        ),
        "retained grad": loop(
            "out = net(x)\nout.retain_grad()\nkept.append(«out»)\nout.sum().backward()\nprint(kept[0].grad)"
        ),
        "identity": keeping("print(kept[-1] is loss)"),
        "id": keeping("print(id(kept[-1]) == id(loss))"),
        "membership": loop("out = net(x)\nkept[:] = [«out»]\nprint(out in kept)"),
        "scaled in place": loop("out = aux(x)\nkept.append(«out»)\nkept[-1][0] *= 3\nloss = out.square().sum()", STEP),
        "relu in place": loop("out = aux(x)\nkept.append(«out»)\nnn.ReLU(True)(kept[-1])\nloss = out.sum()", STEP),
        "original reshaped": loop("out = aux(x)\nkept.append(«out»)\nout.unsqueeze_(0)\nprint(kept[-1].shape)"),
        "original given new data": loop("out = aux(x)\nkept.append(«out»)\nout.data = x\nprint(kept[-1].tolist())"),
        "tangent": loop(
            "with ad.dual_level():\n    kept.append(«net(ad.make_dual(x, x))»)\n    print(ad.unpack_dual(kept[-1])[1])",
            before="from torch.autograd import forward_ad as ad",
        ),
        "function transform": loop(
            "print(torch.func.grad(total)(x))",
            before="def total(x):\n    terms = []\n    terms.append(«x.square().sum()»)\n    return sum(terms)",
        ),
        "closure of an optimizer": loop(
            "kept[:] = [«loss_of(x)»]\nopt.step(closure)", before="def closure():\n    sum(kept).backward()"
        ),
        "thread": loop(
            "kept[:] = [«loss_of(x)»]",
            "worker = threading.Thread(target=lambda losses: print(losses[0].requires_grad), args=(kept,))",
            "worker.start()\nworker.join()",
            before="import threading",
        ),
        "by a variable's name": keeping(after="print(globals()['kept'][0].requires_grad)"),
        "a pair": loop("kept.append(«rnn(x)»)", before="rnn = nn.GRU(4, 4)"),
        "a hook's pair": loop(
            "rnn(x)", before="rnn = nn.GRU(4, 4)\nrnn.register_forward_hook(lambda m, i, out: kept.append(«out»))"
        ),
        "a number": loop("kept.append(«net(x).sum().item() * 2»)"),
        "sometimes a number": loop("kept.append(«2 * (loss_of(x) if i else 0.0)»)"),
    },
    "no_grad": {
        "trained on later": loop("«kept.append(loss_of(x))»", after="loss = sum(kept)\n" + STEP),
        "a callee trains": loop("«train(x)»", before=f"def train(x):\n    loss = loss_of(x)\n    {STEP}"),
        "a callee stores": loop(
            "«act(x)»", before="def act(x):\n    kept.append(loss_of(x))", after="loss = sum(kept)\n" + STEP
        ),
        "a hook stores": loop(
            "«net(x)»",
            before="def hook(module, inputs, output):\n    kept.append(output)\nnet[0].register_forward_hook(hook)",
            after="loss = sum(kept).sum()\n" + STEP,
        ),
        "a callee hooks": loop(
            "«print(cam(x).item())»", before="def cam(x):\n    y = net(x)\n    y.retain_grad()\n    return y.sum()"
        ),
        "saliency": loop("x.requires_grad_()\n«out = net(x).sum()»\nprint(torch.autograd.grad(out, x))"),
    },
    "cut_state": {
        "through time": loop("«h» = cell(x, h)", before="cell, h = nn.GRUCell(4, 4), None", after="h.sum().backward()"),
        "sometimes reset": loop(
            "«h» = cell(x, h)\nif i == 1:\n    h = None", before="cell, h = nn.GRUCell(4, 4), None"
        ),
        "truncation": loop(
            "«h» = cell(x, h)\nh.sum().backward(retain_graph=True)\nprint(cell.bias_hh.grad)",
            before="cell, h = nn.GRUCell(4, 4), None",
        ),
    },
    "drop_retain_graph": {
        "second loss": loop("out = net(x)\n«out.sum().backward(retain_graph=True)»\nout.mean().backward()"),
        "shared encoding": loop("«aux(code * x).sum().backward(retain_graph=True)»", before="code = net(batches[0])"),
        "carried state": loop("h = net(h + x)\n«h.sum().backward(retain_graph=True)»", before="h = 0"),
        "after the loop": loop("loss = loss_of(x)\n«loss.backward(retain_graph=True)»", after="loss.backward()"),
        "growing list": loop("kept.append(loss_of(x))\n«sum(kept).backward(retain_graph=True)»"),
        "state on an attribute": loop(
            "aux.h = net(aux.h + x)\n«aux.h.sum().backward(retain_graph=True)»", before="aux.h = 0"
        ),
        "in a helper": loop(
            "out = net(x)\ndescend(out.sum())\ndescend(out.mean())",
            before="def descend(loss):\n    «loss.backward(retain_graph=True)»",
        ),
    },
    "save_for_backward": {
        "changed in forward": function("«ctx.y = y»", use="Exp.apply(aux(x)).mul_(2)"),
    },
    "clone": {
        "base normalised": slicing("out /= out.norm()"),
        "base zeroed by a helper": slicing("wipe(out)", before="def wipe(values):\n    values[0] = 0"),
        "written through": slicing("kept[-1].zero_()\nprint(out)"),
        "through NumPy": slicing("out.numpy()[:] = 1"),
        "reused buffer": loop(
            "out.copy_(x)\nkept.append(«out[0]»)", before="out = torch.zeros(3, 4)", after="print(kept)"
        ),
    },
    "copy_instead": {
        "snapshot": swapping(before="start = [p.data for p in net.parameters()]", after="print(start)"),
        "kept by a helper": swapping(
            before="def keep(value):\n    kept.append(value)\nkeep(net[0].bias.data)", after="print(kept)"
        ),
        "state dict": swapping(before="best = net.state_dict()", after="print(best)"),
        "graph from before": loop(
            "loss = loss_of(x)\nfor p in net.parameters():\n    «p.data = p.data * 0.9»\nloss.backward()"
        ),
    },
    "delete_after_use": {
        "function defined above": resuming(before="def drift():\n    return len(state)\n", after="print(drift())"),
        "by name": resuming(after="print(len(eval('state')))"),
    },
    "delete_too": {
        "read later": loop("a = b = net(x)\n«del a»\nprint(b.shape)"),
        "next iteration": loop("a = b\n«del a»", before="b = net(batches)"),
    },
    "delete_before": {"read by the statement": loop("b = net(x)\n«print(b.shape)»")},
    "remove_hook": {
        "store is read": hooking("kept.append(output.detach())", after="print(len(kept))"),
        "replaces the output": hooking("return kept.append(output.detach()) or output * 2"),
        "prints": hooking("print(kept.append(output.detach()))"),
        "writes": hooking("kept.append(output.mul_(2))"),
    },
    "set_to_none": {
        "noise is added": zeroing("if i:\n    net[0].bias.grad.add_(1)", "loss_of(x).backward()\nopt.step()"),
        "backward is skipped": zeroing("if i != 2:\n    loss_of(x).backward()\nopt.step()"),
        "layer on some steps": zeroing("out = aux(x) if i % 2 else net(x)\nout.sum().backward()\nopt.step()"),
        "term on some steps": zeroing(
            "loss, extra = loss_of(x), aux(x).mean()\nif i < 2:\n    loss = loss + extra\nloss.backward()\nopt.step()"
        ),
        "one task a step": zeroing(
            "if i % 2:\n    aux(x).sum().backward()\n    opt.step()\nelse:\n    loss_of(x).backward()\n    opt.step()"
        ),
        "frozen halfway": zeroing("net[0].requires_grad_(i < 2)\nloss_of(x).backward()\nopt.step()"),
        "one head a step": zeroing("heads[i % 2](x).sum().backward()\nopt.step()", before="heads = [net, aux]"),
        "read by a helper": zeroing(
            "show()\nloss_of(x).backward()", before="def show():\n    print(net[0].bias.grad is None)"
        ),
        "gradient kept": zeroing(
            "loss_of(x).backward()\nprint(gradient)", before="loss_of(batches).backward()\ngradient = net[0].bias.grad"
        ),
        "by hand, then read": loop(
            "loss_of(x).backward()\nfor p in net.parameters():\n    «p.grad.zero_()»", after="print(net[0].bias.grad)"
        ),
    },
    "move_zero_grad": {
        "another backward first": loop("net(x).sum().backward()\n«opt.zero_grad()»\nloss_of(x).backward()\nopt.step()"),
        "a warm-up pass": late("opt.step()", before="loss_of(batches).backward()"),
        "a step is skipped": late("if i == 1:\n    continue\nopt.step()"),
        "an error is caught": loop(
            "try:\n    loss = loss_of(x)\n    «opt.zero_grad()»\n    loss.backward()\n    1 / (i - 1)\n    opt.step()",
            "except ZeroDivisionError:\n    pass",
        ),
        "read after the loop": late("opt.step()", after="print(net[0].bias.grad)"),
        "read before the clearing": loop(
            "print(net[0].bias.grad)\nloss = loss_of(x)\n«opt.zero_grad()»\nloss.backward()\nopt.step()"
        ),
        "read by the caller": loop(
            "train(x)\nprint(net[0].bias.grad)",
            before="def train(x):\n    loss = loss_of(x)\n    «opt.zero_grad()»\n    loss.backward()\n    opt.step()",
        ),
        "accumulation": loop(
            "loss = loss_of(x)\nif i % 2:\n    «opt.zero_grad()»\n    loss.backward()\n    opt.step()",
            "else:\n    loss.backward()",
        ),
        "one more step": late("opt.step()", after="opt.step()"),
    },
}
RIGHT = {
    "detach": {
        "to unseen code": keeping(after="import copy\nprint(len(copy.copy(kept)))"),
        "number or tensor": loop("value = loss_of(x) if i else 0.0\nkept.append(«value»)"),
    },
    "no_grad": {
        "same helper trains": loop("loss = loss_of(x)", STEP, "«for y in batches:\n    print(loss_of(y).item())»"),
        "string over lines": loop("«print('''a\nb''',\n    loss_of(x).item())»"),
        "inputs are trained on": loop(
            "«for y in x:\n    kept.append((y * 2, net(y).argmax()))»\nloss = loss_of(kept[0][0])", STEP
        ),
    },
    "cut_state": {
        "pair": loop("out, «state» = rnn(x, state)\nprint(out.tolist())", before="rnn, state = nn.LSTM(4, 4), None"),
        "tensor": loop("out, «state» = rnn(x, state)\nprint(out.tolist())", before="rnn, state = nn.GRU(4, 4), None"),
    },
    "drop_retain_graph": {
        "only pass": loop("opt.zero_grad()\n«loss_of(x).backward(retain_graph=True)»\nopt.step()"),
        "last pass": loop(
            "out = net(x)\nout.sum().backward(retain_graph=True)\n«out.mean().backward((None), retain_graph=True)»"
        ),
    },
    "save_for_backward": {"output": function("«ctx.y = y»")},
    "clone": {"written before": loop("out = net(x).detach()\nout /= 2\nkept.append(«out[0]»)", after="print(kept)")},
    "cpu": {"gathered": slicing()},
    "copy_instead": {"descent": swapping()},
    "delete_after_use": {"restored": resuming(), "name used again": resuming(after="def f(state):\n    return state")},
    "delete_too": {"alias": loop("a = b = net(x)\n«del a»")},
    "delete_before": {"dead": loop("b = net(x)\nloss = b.sum()\n«loss.backward()»")},
    "remove_hook": {"only stores": hooking("kept.append(output.detach())")},
    "set_to_none": {
        "plain": zeroing("loss_of(x).backward()\nnn.utils.clip_grad_norm_(net.parameters(), 1)\nopt.step()"),
        "micro-batches": zeroing("for y in x:\n    loss_of(y).backward()\nopt.step()"),
        "by hand": loop(
            "loss_of(x).backward()\nfor p in net.parameters():\n    p.data -= 0.1 * p.grad\n    «p.grad.data.zero_()»"
        ),
    },
    "move_zero_grad": {
        "step in a branch": late("if i % 2:\n    opt.step()"),
        "read after the step": late("opt.step()\nprint(net[0].bias.grad)"),
        "schedulers": late(
            "opt.step()\nif i % 2:\n    decay.step()",
            before="decay = torch.optim.lr_scheduler.ExponentialLR(opt, 0.5)",
            after="decay.step()",
        ),
    },
}
NAMES = {"delete_too": "b", "delete_before": "b"}


def cases(table):
    return [pytest.param(kind, code, id=f"{kind}: {name}") for kind in table for name, code in table[kind].items()]


@pytest.mark.parametrize("program", SAFE.values(), ids=SAFE)
def test_an_ordinary_store_is_safe_to_detach(program):
    outcome = wish("detach", program)
    assert outcome.verdict == "safe", outcome.reason
    assert printed(outcome.edited) == printed(outcome.source)
    assert "raised" not in printed(outcome.source)


@pytest.mark.parametrize(("kind", "program"), cases(WRONG))
def test_an_edit_that_changes_the_program_is_withheld(kind, program):
    outcome = wish(kind, program, name=NAMES.get(kind, ""))
    assert outcome.verdict == "withheld", outcome.reason
    assert "raised" not in printed(outcome.source)
    if outcome.edited is not None:
        assert printed(outcome.edited) != printed(outcome.source)
        assert outcome.finding.advice != ADVICE or kind == "remove_hook"


@pytest.mark.parametrize(("kind", "program"), cases(RIGHT))
def test_an_edit_that_rests_on_an_assumption_names_it(kind, program):
    outcome = wish(kind, program, name=NAMES.get(kind, ""))
    assert outcome.verdict == "unsafe", outcome.reason
    assert ", assuming that " in (outcome.finding.fix or outcome.finding.alternatives[0]).description
    assert printed(outcome.edited) == printed(outcome.source)
    assert "raised" not in printed(outcome.source)


def test_the_advice_names_the_use_that_needs_the_graph():
    outcome = wish("detach", loop("kept.append(«loss_of(x)»)", after="sum(kept).backward()"))
    assert outcome.reason.startswith("The graph is needed, since `sum(kept).backward()` backpropagates it (line 12).")
    assert "detach" not in outcome.reason


@pytest.mark.parametrize(
    "use", ["torch.cat(kept) == labels", "aux(kept[0])", "nn.functional.mse_loss(kept[0], labels)"]
)
def test_tensors_that_meet_others_stay_on_their_device(use):
    program = slicing(before="labels = torch.zeros(12, device='cuda')", after="USE")
    assert wish("cpu", program.replace("USE", use)).verdict == "withheld"
    assert wish("cpu", program.replace("USE", use.replace("kept", "[k.to('cuda') for k in kept]"))).verdict == "unsafe"


@pytest.mark.parametrize(
    ("program", "others", "verdict"),
    [
        (
            keeping("meter.update(kept[-1])", before="from tools import Meter\nmeter = Meter()"),
            {"tools": METER},
            "safe",
        ),
        (keeping(after="import tools\ntools.end(kept)"), {"tools": "def end(x):\n    x[0].backward()"}, "withheld"),
        (
            keeping(after="import tools\ntools.end(kept)"),
            {"tools": "def end(x):\n    ALL.append(x)\nALL = []"},
            "unsafe",
        ),
        (keeping(after="import tools\ntools.A.all += kept"), {"tools": "class A:\n    all = []"}, "unsafe"),
        (keeping(after="import sys\nprint(getattr(sys.modules[__name__], name))"), {}, "unsafe"),
        (keeping(after="import library\nlibrary.end(kept)"), {}, "unsafe"),
        (keeping(), {"later": "import job\nprint(job.kept)"}, "unsafe"),
        (keeping(), {"later": "import job\nprint(job.net)", "unrelated": "kept = 1"}, "safe"),
        (keeping(after="import matplotlib.pyplot as plt\n_, axes = plt.subplots(2)\naxes[0].plot(kept)"), {}, "safe"),
        (keeping(after="print(t'{1}' 'a')"), {}, "withheld"),
    ],
)
def test_other_files(program, others, verdict):
    outcome = wish("detach", program, others)
    assert outcome.verdict == verdict, outcome.reason


def test_a_helper_in_another_file_that_reads_gradients_keeps_zero_grad_in_place():
    program = late("opt.step()", after="import tools\ntools.show(net)")
    tools = "def show(model):\n    print([p.grad for p in model.parameters()])"
    assert "(tools.py:2)" in wish("move_zero_grad", program, {"tools": tools}).finding.advice


def test_code_that_is_too_much_to_read_gets_no_fix(monkeypatch):
    monkeypatch.setattr(reader, "_LEAST_WORK", 20)
    monkeypatch.setattr(reader, "_WORK_PER_NODE", 0)
    outcome = wish("detach", keeping())
    assert outcome.verdict == "withheld"
    assert "too large to follow" in outcome.reason


@pytest.mark.parametrize(
    ("use", "verdict"),
    [
        ("net.load_state_dict(state['net'])\nstart = state['epoch'] + 1", "unsafe"),
        ("net.load_state_dict(state, assign=True)", "withheld"),
        ("print(aux.weight - state['weight'])", "withheld"),
    ],
)
def test_a_checkpoint_whose_tensors_are_used_stays_on_the_device(use, verdict):
    assert wish("load_on_host", f"{HEAD}state = «torch.load('last.pt')»\n{use}").verdict == verdict


def readings(kind, program):
    """Each text is parsed anew, and so has its nodes at other addresses."""
    return [wish(kind, f"{program}\n# {copy}") for copy in range(30)]


def test_a_device_mismatch_counts_whichever_value_of_a_variable_is_read_last():
    after = "rows = torch.cat(kept)\nif len(rows) > 9:\n    rows = torch.zeros(9)\nprint(rows[torch.arange(3)])"
    assert {outcome.verdict for outcome in readings("cpu", slicing(after=after))} == {"withheld"}


def test_the_same_code_gives_the_same_reason():
    loggers = "".join(f"class Log{n}:\n    def add(self, value):\n        value.backward()\n" for n in range(4))
    chosen = "log = [Log0(), Log1(), Log2(), Log3()][len(kept)]"
    program = loop("loss = loss_of(x)", "log.add(«loss»)", before=loggers + chosen)
    assert len({outcome.reason for outcome in readings("detach", program)}) == 1
