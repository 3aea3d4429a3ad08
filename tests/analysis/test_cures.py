"""The many ways in which people cure a fault, each beside the same program without the cure."""

from textwrap import dedent

import pytest

from tests.analysis.test_sizes import SETUP, findings

SUM = "total = 0\nfor x in loader:\n    total += net(x).sum()\nprint(total.item())\n"
TRAIN = "for x in loader:\n    net(x).sum().backward()\n    optimizer.step()\n"
LOAD = "saved = torch.load(path, 'cuda')\nnet.load_state_dict(saved['model'])\n"
STEP = "for x in loader:\n    loss = net(x).sum()\n    loss.backward()\n    optimizer.step()\n"
DATA_SET = """
class Clips(torch.utils.data.Dataset):
    def __init__(self):
        self.known = {{}}
    def __getitem__(self, number):
        self.known[number] = {}
        return number
torch.utils.data.DataLoader(Clips(), **{{"num_workers": 4}})
"""
SWITCH = """
import gradio, transformers
model = current = None
def switch(name):
    global model, current
    if name != current:
        if model is not None:
            {}
        model = transformers.AutoModel.from_pretrained(name).cuda()
        current = name
gradio.Interface(switch)
"""

# The code, the program with a gap, the cure, and what stands in the gap without it.
CURES = {
    **{
        f"a conversion under `{test}`": (
            "TML101",
            f"def plain(value):\n    return value.{{}}() if {test} else value\nrows = []\n"
            f"{STEP}    rows.append(plain(loss / 2))\n",
            "item",
            "cpu",
        )
        for test in ("value.grad_fn is not None", "callable(getattr(value, 'item', None))", "not numpy.isscalar(value)")
    },
    "a conversion in a match": (
        "TML101",
        "def plain(value):\n    match value:\n        case torch.Tensor():\n            return value.{}()\n"
        "    return value\nrows = []\n" + STEP + "    rows.append(plain(loss))\n",
        "item",
        "cpu",
    ),
    "a conversion in place, under any test": (
        "TML102",
        "total = 0\n" + STEP + "    if has_a_graph(loss):\n        loss = loss.{}()\n    total += loss\n",
        "detach",
        "cpu",
    ),
    "a decorator that detaches": (
        "TML102",
        """
        def cut(function):
            return lambda x: function(x).{}()
        @cut
        def score(x):
            return net(x).sum()
        total = 0
        for x in loader:
            total += score(x)
        print(total.item())
        """,
        "detach",
        "cpu",
    ),
    "a __setattr__ that detaches": (
        "TML102",
        "class State:\n    total = 0\n    def __setattr__(self, name, value):\n"
        "        self.__dict__[name] = value.{}()\nstate = State()\n" + STEP + "    state.total = state.total + loss\n",
        "detach",
        "cpu",
    ),
    "a list that is converted by index": (
        "TML101",
        "rows = []\n" + STEP + "    row = [loss, loss / 2]\n    for i in range(len(row)):\n"
        "        row[i] = row[i].{}()\n    rows.append(row)\n",
        "item",
        "cpu",
    ),
    "an entry that is converted at once": (
        "TML101",
        "rows = dict()\n" + STEP.replace("x in loader", "step, x in enumerate(loader)") + "    rows[step] = loss\n"
        "    rows[{0}] = rows[{0}].item()\n",
        "step",
        "0",
    ),
    "a norm without weights": ("TML102", "net = nn.InstanceNorm2d(3{})\n" + SUM, "", ", affine=True"),
    "a fixed kernel": ("TML102", "net.weight = nn.Parameter(kernel, requires_grad={})\n" + SUM, "False", "True"),
    "a model around a transform": (
        "TML102",
        """
        import torchaudio
        class Features(nn.Module):
            def __init__(self):
                self.layer = {}
            def forward(self, x):
                return self.layer(x).log()
        net, total = Features(), 0
        for x in loader:
            total += net(x).sum()
        """,
        "torchaudio.transforms.MelSpectrogram()",
        "nn.Conv1d(1, 1, 1)",
    ),
    "state that a walk over the layers resets": (
        "TML103",
        """
        class Cell(nn.Module):
            def __init__(self):
                self.cell, self.state = nn.GRUCell(2, 2), None
            def forget(self):
                self.state = None
            def forward(self, x):
                self.state = self.cell(x, self.state)
                return self.state
        net = nn.Sequential(Cell())
        for x in loader:
            net(x).sum().backward()
            for layer in net.modules():
                layer.{}()
        """,
        "forget",
        "zero_grad",
    ),
    "a path that exits with the checkpoint": (
        "TML305",
        "import sys\nsaved = torch.load(path, 'cuda')\ntry:\n    net.load_state_dict(saved)\n    del saved\n"
        "except KeyError:\n    {}(1)\n" + TRAIN,
        "sys.exit",
        "print",
    ),
    "a metric for one evaluation": (
        "TML309",
        """
        import torchmetrics
        shared = torchmetrics.AUROC(task="binary")
        for epoch in range(epochs):
            metric = {}
            for x, y in loader:
                metric.update(net(x), y)
            print(metric.compute())
        """,
        "torchmetrics.AUROC(task='binary')",
        "shared",
    ),
    "a collection that waits for its time": (
        "TML403",
        "import gc\n" + TRAIN + "    if {}:\n        continue\n    gc.collect()\n",
        "waited() < 600",
        "is_skipped",
    ),
    "freezing through apply": (
        "TML102",
        "def freeze(layer):\n    for weight in layer.parameters():\n        weight.requires_grad = False\n{}\n" + SUM,
        "net.apply(freeze)",
        "net.apply(print)",
    ),
    "freezing through a lambda": ("TML102", "net.apply(lambda it: it.{})\n" + SUM, "requires_grad_(False)", "cuda()"),
    "freezing child by child": (
        "TML102",
        "for number, child in enumerate(net.children()):\n    if {}:\n        for weight in child.parameters():\n"
        "            weight.requires_grad = False\n" + SUM,
        "True",
        "number < 2",
    ),
    "detaching the parameters": (
        "TML102",
        "for weight in net.parameters():\n    weight.{}()\n" + SUM,
        "detach_",
        "abs",
    ),
    "timm's freeze": ("TML102", "import timm\ntimm.utils.freeze(net{})\n" + SUM, "", ", ['stem']"),
    "an adapter that is loaded for inference": (
        "TML102",
        "import peft\nnet = peft.PeftModel.from_pretrained(net, path{})\n" + SUM,
        "",
        ", is_trainable=True",
    ),
    "a pretrained embedding": (
        "TML102",
        "table = nn.Embedding.from_pretrained(vectors{})\ntotal = 0\n" + STEP + "    total += table(x).sum()\n",
        "",
        ", freeze=False",
    ),
    "a chain of transforms": (
        "TML102",
        "from torchvision import transforms\nnet = nn.Sequential(transforms.Resize(8), {})\n" + SUM,
        "transforms.CenterCrop(4)",
        "nn.Conv2d(3, 3, 1)",
    ),
    "a TensorFlow model": (
        "TML102",
        "import transformers\nnet = transformers.{}.from_pretrained(name)\n" + SUM,
        "TFAutoModel",
        "AutoModel",
    ),
    "an alias of no_grad as a decorator": (
        "TML102",
        """
        quiet = torch.{0} if is_new else torch.{0}
        @quiet()
        def score():
            total = 0
            for x in loader:
                total += net(x).sum()
            return total.item()
        score()
        """,
        "no_grad",
        "autocast",
    ),
    "a subclass of no_grad": (
        "TML102",
        "class Quiet(torch.{}):\n    pass\ntotal = 0\nwith Quiet():\n    for x in loader:\n"
        "        total += net(x).sum()\n",
        "no_grad",
        "autocast",
    ),
    "a generator that yields with grad off": (
        "TML102",
        "def batches():\n    with torch.{}():\n        for x in loader:\n            yield x\n"
        + SUM.replace("loader", "batches()"),
        "no_grad",
        "autocast",
    ),
    "a sum outside training": (
        "TML102",
        """
        import lightning
        class Model(lightning.LightningModule):
            def training_step(self, x):
                loss = net(x).sum()
                if {}self.training:
                    self.total += loss
                return loss
        """,
        "not ",
        "",
    ),
    "a conversion that is tried": (
        "TML101",
        "def plain(value):\n    try:\n        return {}\n    except AttributeError:\n        return value\nrows = []\n"
        + STEP
        + "    rows.append(plain(loss))\n",
        "value.item()",
        "value.item() / count()[0] + value",
    ),
    "a dict that is detached in place": (
        "TML101",
        """
        def cut(logs):
            for key, value in logs.items():
                if isinstance(value, torch.Tensor):
                    logs[key] = value.{}()
        model, rows = torch.hub.load("repo", "net"), []
        for x in loader:
            logs = dict(loss=model(x).softmax(1).max(1).values.mean())
            logs["loss"].backward()
            cut(logs)
            rows.append(logs)
        """,
        "detach",
        "cpu",
    ),
    "a pydantic record": (
        "TML101",
        "import pydantic, typing\nclass Row({}):\n    loss: float\nrows = []\n"
        + STEP
        + "    rows.append(Row(loss=loss))\n",
        "pydantic.BaseModel",
        "typing.NamedTuple",
    ),
    "an array of floats": (
        "TML101",
        "import array\nrows = {}\n" + STEP + "    rows.append(loss)\n",
        "array.array('f')",
        "[]",
    ),
    "a hook that an exit stack removes": (
        "TML202",
        "for x in loader:\n    handle = net.register_forward_hook(print)\n    {}\n    net(x).sum().backward()\n",
        "stack.callback(handle.remove)",
        "pass",
    ),
    "hooks that are cleared by hand": (
        "TML202",
        "for x in loader:\n    {}\n    net.register_forward_hook(print)\n    net(x).sum().backward()\n",
        "net._forward_hooks.clear()",
        "pass",
    ),
    "decoding with a cache": (
        "TML302",
        "scores = []\nwith torch.no_grad():\n    for x in loader:\n        scores.append(net(x{})[:, -1])\n",
        ", past_key_values=past",
        "",
    ),
    "a slice that is replaced at once": (
        "TML302",
        "rows = []\nwith torch.no_grad():\n    for x in loader:\n        rows.append(net(x)[:, 0])\n        {}\n",
        "rows[-1] = rows[-1] / 2",
        "pass",
    ),
    "the best few of a concatenation": (
        "TML304",
        "best = torch.empty(0)\nwith torch.no_grad():\n    for x in loader:\n"
        "        best = torch.cat([best, net(x)])\n        {}\n",
        "best = best.topk(5, dim=0).values",
        "pass",
    ),
    "an entry that is deleted": ("TML305", LOAD + "del saved[{!r}]\n" + TRAIN, "model", "epoch"),
    "an entry that is set to None": ("TML305", LOAD + "saved[{!r}] = None\n" + TRAIN, "model", "epoch"),
    "an entry that is not put back": (
        "TML305",
        LOAD + "saved['model'] = {}\n" + TRAIN,
        "None",
        "dict(half=saved['model'])",
    ),
    "a checkpoint that is cleared": ("TML305", LOAD + "saved.{}\n" + TRAIN, "clear()", "pop(key)"),
    "a checkpoint that is restored again": ("TML305", LOAD + TRAIN + "{}(saved)\n", "net.load_state_dict", "print"),
    "a checkpoint that a penalty reads": (
        "TML305",
        LOAD + "def penalty():\n    return (net.weight - {}).sum()\n" + TRAIN.replace("sum()", "sum().add(penalty())"),
        "saved['anchor']",
        "1",
    ),
    "a traceback that is cleared": (
        "TML306",
        "import traceback\ntry:\n    out = net(x)\nexcept torch.OutOfMemoryError as error:\n    {}\n"
        "    out = net(x[:1])\n",
        "traceback.clear_frames(error.__traceback__)",
        "print(error)",
    ),
    "an old model that is dropped if it is there": ("TML308", SWITCH, "model = None", "print(model)"),
    "an old model that is moved away": ("TML308", SWITCH, "model.to('cpu')", "print(model)"),
    "a tagger's few scores": (
        "TML308",
        """
        class Tagger(nn.Module):
            def __init__(self, tags):
                self.head = nn.Linear(64, tags)
            def forward(self, x):
                return self.head(x)
        model = Tagger({})
        for x, y in loader:
            scores = model(x)
            loss = nn.functional.cross_entropy(scores.view(-1, scores.size(-1)), y)
            loss.backward()
        """,
        "9",
        "32000",
    ),
    "a cache of lengths": ("TML312", DATA_SET, "len(read(number))", "read(number)"),
    "a cache of mapped files": ("TML312", DATA_SET, "numpy.load(number, mmap_mode='r')", "numpy.load(number)"),
    "gradients that a CUDA graph refers to": (
        "TML401",
        "{}\n" + TRAIN + "    optimizer.zero_grad(set_to_none=False)\n",
        "graph = torch.cuda.CUDAGraph()",
        "pass",
    ),
    "a cache that is emptied under pressure": (
        "TML403",
        "def relieve():\n    if {}:\n        return\n    torch.cuda.empty_cache()\n" + TRAIN + "    relieve()\n",
        "free_share() > 0.1",
        "not torch.cuda.is_available()",
    ),
    "a young collection": ("TML403", "import gc\n" + TRAIN + "    gc.collect({})\n", "0", ""),
}


def warnings(workspace, code, program, filling):
    workspace.write("train.py", SETUP + dedent(program).format(filling))
    return [each for each in findings(workspace, code) if each["level"] != "note"]


@pytest.mark.parametrize(("code", "program", "cure", "fault"), CURES.values(), ids=CURES)
def test_only_the_program_without_the_cure_gets_a_warning(workspace, code, program, cure, fault):
    assert warnings(workspace, code, program, cure) == []
    assert len(warnings(workspace, code, program, fault)) == 1


def test_an_attribute_that_is_computed_with_grad_off_is_not_blamed_where_it_is_read(workspace):
    tracker = """
        class Tracker:
            def __init__(self, model):
                self.model = model
                self.model.eval()
            def start(self, image):
                with torch.no_grad():
                    self.template = self.model(image)
            def track(self, image):
                print(self.model.match(self.template, image).tolist())
    """
    text = SETUP + dedent(tracker)
    workspace.write("train.py", text)
    assert not any("self.template =" in text.splitlines()[each["line"] - 1] for each in findings(workspace, "TML104"))
