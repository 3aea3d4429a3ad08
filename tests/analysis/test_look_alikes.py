"""Correct code that real projects write and that looks like a leak, each beside the leak that it resembles."""

from textwrap import dedent

import pytest

from tests.analysis.test_everyday_shapes import on_the_marked_line
from tests.analysis.test_sizes import SETUP, findings

RETRY = """
        from transformers import AutoModel
        done, failed = False, True
        while {}:
            try:
                model = AutoModel.from_pretrained(name, device_map="cuda")  # here
                done = True
                failed = False
            except OSError:
                wait()
        """

FETCHING = """
        class Images(torch.utils.data.Dataset):
            def __init__(self):
                self.known = dict()
            def __getitem__(self, index):
                try:
                    return {}
                except Exception:
                    self.known[index] = describe(index)  # here
        torch.utils.data.DataLoader(Images(), num_workers=4)
        """

# The code, the program with a gap, the correct filling, the leaking one, and its level on the marked line.
LOOK_ALIKES = {
    "a rollout's predictions that its first step starts afresh": (
        "TML102",
        """
        for number, x in enumerate(loader):
            loss = 0
            for t in range(steps):
                out = net(x)
                loss += out.sum()
                if {} == 0:
                    joined = out
                else:
                    joined = torch.cat((joined, out), -1)  # here
            loss.backward()
        """,
        "t",
        "number",
        "note",
    ),
    "a frozen denoiser that is given what unseen code made": (
        "TML102",
        """
        class Denoiser(nn.Module):
            def __init__(self):
                super().__init__()
                self.body = nn.Conv2d(3, 3, 3)
            def forward(self, x):
                return x - self.body(x)
        denoiser, total = Denoiser().eval().requires_grad_({}), 0
        for x in loader:
            total = total + denoiser(solver.step(x))  # here
        print(total)
        """,
        "False",
        "True",
        "error",
    ),
    "a part of an output that is joined and read as an array": (
        "TML101",
        """
        import timm
        inception, features = timm.create_model(name).eval(), []
        for x in loader:
            features.append(inception(x)[0].view(len(x), -1).cpu())  # here
        print(torch.cat(features){}.numpy())
        """,
        "",
        ".detach()",
        "error",
    ),
    "a ranking loss or cross-entropy, by an option": (
        "TML308",
        """
        criterion = nn.MarginRankingLoss() if ranks else nn.CrossEntropyLoss()
        import transformers
        model = transformers.AutoModel.from_pretrained(name)
        for x, y in loader:
            scores = model(x)
            loss = criterion(scores.view(-1, width), {})
            loss.backward()  # here
        """,
        "others, y",
        "y",
        "warning",
    ),
    "a metric for one evaluation of several samples a batch": (
        "TML309",
        """
        import torchmetrics
        metric = torchmetrics.SpearmanCorrCoef()
        for batch in loader:
            for x, y in batch:
                out = net(x)
                metric.update(out, y)  # here
                {}
        for name, each in {{"rank": metric}}.items():
            print(name, each.compute())
        """,
        "pass",
        "out.sum().backward()",
        "warning",
    ),
    "the smaller of two critics, each of either class": (
        "TML104",
        """
        class Deep(nn.Sequential):
            def forward(self, x):
                return self.body(x) if self.is_deep else x.sum(1) * self.head(x)
        first, second = Deep(), Deep() if is_deep else nn.Linear(2, 2)
        for x in loader:
            one = first(x)
            other = second(x)  # here
            torch.min(one, {}).sum().backward()
            optimizer.step()
        """,
        "other",
        "other.detach()",
        "note",
    ),
    "a loss that is scaled by one of several kinds of setting": (
        "TML104",
        """
        weight = [1, 2] if is_layered else 45.0
        other = nn.Linear(2, 2)
        for x in loader:
            extra = other(x){}  # here
            (net(x).sum() + extra * weight).backward()
            optimizer.step()
        """,
        "",
        ".argmax()",
        "note",
    ),
    "a file that a data set opens once for each source": (
        "TML312",
        """
        import h5py
        class Features(torch.utils.data.Dataset):
            def __init__(self):
                self.files = dict()
            def __getitem__(self, index):
                source = self.sources[index]
                kept = h5py.File(source)
                {}
                self.files[source] = kept  # here
        torch.utils.data.DataLoader(Features(), num_workers=4)
        """,
        "pass",
        "kept = kept[index]",
        "warning",
    ),
    "a first state, made after the last epoch's evaluation": (
        "TML104",
        """
        model = build()
        for epoch in range(epochs):
            state = model.first_state({})  # here
            state = state.detach()
            for x in loader:
                net(x).sum().backward()
            model.eval()
        """,
        "options.batch_size",
        "samples[epoch].cuda()",
        "warning",
    ),
    "a pass that is given the last one's key-value cache": (
        "TML104",
        """
        def advance(model: nn.Module, tokens, cache):
            return model(tokens, past_key_values=cache, use_cache={})  # here
        """,
        "False",
        "True",
        "note",
    ),
    "the whole output of a model that is handed in": (
        "TML308",
        """
        from transformers import {}
        def train(model: nn.Module):
            for batch in loader:
                outputs = model(**batch)
                loss = outputs.loss
                loss.backward()  # here
        """,
        "BertForSequenceClassification",
        "LlamaForCausalLM",
        "note",
    ),
    "predictions that Lightning is asked for": (
        "TML303",
        """
        import lightning
        class Runner:
            def __init__(self):
                self.trainer = lightning.Trainer()
            def export(self, module):
                self.trainer.predict(module, loader{})  # here
        """,
        ", return_predictions=False",
        "",
        "note",
    ),
    "a `predict` of a trainer that is not Lightning's": (
        "TML303",
        """
        from {} import Trainer
        def export(trainer: Trainer, module):
            trainer.predict(module)  # here
        """,
        "transformers",
        "pytorch_lightning",
        "note",
    ),
    "a loop that leaves its backward pass to a callback": (
        "TML104",
        """
        def one_epoch(model: nn.Module, backpropagate):
            for x in loader:
                {}
                scores = model(x)  # here
                backpropagate(scores.sum())
        """,
        "optimizer.zero_grad()",
        "pass",
        "note",
    ),
    "a step of optimizers that the model hands out": (
        "TML104",
        """
        model = nn.Sequential(*layers).eval()
        optimizers = {}
        for x in loader:
            optimizers["main"].zero_grad()
            model(x).sum().backward()  # here
            optimizers["main"].step()
        """,
        "model.configure_optimizers()",
        "dict(main=optimizer)",
        "warning",
    ),
    "methods that are picked by name": (
        "TML104",
        """
        def run(model):
            model.eval()
            for x in loader:
                print(getattr(model, name)({}))  # here
        """,
        "",
        "x",
        "warning",
    ),
    "a method that scores the gathered predictions": (
        "TML104",
        """
        model = build().eval()
        for x in loader:
            print(model.summarise({}))  # here
        """,
        "[str(x)]",
        "x",
        "note",
    ),
    "a method's result that nothing treats as a tensor": (
        "TML101",
        """
        model, kept = build().eval(), []
        for x in loader:
            kept.append(model.score(x.cuda(), mask, lengths))  # here
        print({}(kept))
        """,
        "sum",
        "torch.cat",
        "note",
    ),
    "layers that a constructor builds from a class that it is given": (
        "TML101",
        """
        class Stack(nn.Module):
            def __init__(self, part: nn.Module):
                super().__init__()
                parts = []
                for width in widths:
                    parts.append(part({}))  # here
                self.parts = nn.Sequential(*parts)
        """,
        "width",
        "width.cuda()",
        "warning",
    ),
    "state that the loop detaches where it cannot be followed": (
        "TML103",
        """
        cell, state = nn.GRUCell(2, 2), torch.zeros(2)
        for x in loader:
            {}
            state = cell(x, state)  # here
            state.sum().backward()
            optimizer.step()
        """,
        "registry.lookup().detach_()",
        "pass",
        "note",
    ),
    "a module that moves the entries of its own table": (
        "TML303",
        """
        class Pruned(nn.Module):
            def move(self):
                masks = [torch.ones(4) for crop in range(crops)]
                for number in range(len({})):
                    masks[number] = torch.ones(4).cuda()  # here
                self.masks = masks
                self.eval()
        """,
        "masks",
        "data",
        "note",
    ),
    "a figure on a few of many epochs": (
        "TML311",
        """
        import matplotlib.pyplot as plt
        period = {}
        for epoch in range(5000):
            net(x).sum().backward()
            if epoch % period == 0:
                plt.figure()  # here
        """,
        "1000",
        "10",
        "warning",
    ),
    "a load that is retried until it is done": ("TML308", RETRY, "not done", "done", "warning"),
    "a load that is retried a few times": ("TML308", RETRY, "failed and patient()", "failed or asked()", "warning"),
    "a load that is retried while a flag is false": ("TML308", RETRY, "done is False", "failed is False", "warning"),
    "a loss over one batch's patches, in a loop that trains in another mode": (
        "TML102",
        """
        def one_epoch(is_training):
            for x in loader:
                rows, loss = x.size(1), 0
                for row in range(rows):
                    loss += net(x[:, row]).sum()  # here
                if is_training:
                    {}
                print(loss.item())
        net.eval()
        one_epoch(False)
        """,
        "loss.backward()",
        "pass",
        "error",
    ),
    "a split that is not in a list": (
        "TML101",
        """
        kept = []
        def step(x, split):
            out = net(x)
            return out if split in [{}] else out.detach()
        for x in loader:
            kept.append(step(x, "train"))  # here
        """,
        '"val", "test"',
        '"val", "train"',
        "error",
    ),
    "results that are logged as numbers, beside a list that is not": (
        "TML101",
        """
        logged = []
        for x in loader:
            out, results = net(x), dict()
            results["log/%d" % depth] = out.sum()
            results["layers/%d" % depth] = [out]
            for name, value in results.items():
                if "log/" in name:
                    logged.append(value.mean().{}() if torch.is_tensor(value) else value)  # here
        """,
        "item",
        "detach",
        "error",
    ),
    "a transform that is moved to the device": (
        "TML104",
        """
        import torchaudio
        class Features(nn.Module):
            def __init__(self, device):
                super().__init__()
                self.spectrum = {}.to(device)
            def forward(self, wave):
                return self.spectrum(wave).log1p()
        features = Features("cuda")
        for wave in loader:
            print(features(wave))  # here
        """,
        "torchaudio.transforms.MelSpectrogram()",
        "nn.Conv1d(1, 80, 400)",
        "warning",
    ),
    "a pass in an inner loop, on the output of one that is reported": (
        "TML104",
        """
        head = nn.Linear(2, 2).eval()
        net.eval()
        for x in loader:
            features = net(x)
            for row in range(rows):
                print(head({}[row]))  # here
        """,
        "features",
        "x",
        "warning",
    ),
    "a layer's list that its owner reads": (
        "TML101",
        """
        class Encoder(nn.Module):
            def __init__(self):
                super().__init__()
                self.block, self.results = nn.Linear(2, 2), []
            def forward(self, x):
                out = self.block(x)
                self.results.append(out)  # here
                return out
        def features(model):
            return model.encoder.results{}
        """,
        ".pop()",
        "",
        "warning",
    ),
    "a constructor that skips its base's": (
        "TML308",
        """
        from transformers import AutoModel
        class Encoder(nn.Module):
            pass
        class Bert(Encoder):
            def __init__(self, name):
                super().__init__()
                self.model = AutoModel.from_pretrained(name)
        class Mini(Bert):
            def __init__(self, name):
                super({}, self).__init__(name)
                self.model = AutoModel.from_pretrained(name, device_map="cuda")  # here
        """,
        "Encoder",
        "Mini",
        "warning",
    ),
    "figures that are shown through a function's own import": (
        "TML311",
        """
        def plot(out):
            import matplotlib.pyplot
            matplotlib.pyplot.figure()  # here
            matplotlib.pyplot.{}()
        for x in loader:
            plot(net(x))
        """,
        "show",
        "draw",
        "warning",
    ),
    "a function's first argument that gets no gradient": (
        "TML106",
        """
        class Gather(torch.autograd.Function):
            @staticmethod
            def forward(ctx, first, *rest):
                ctx.first = first  # here
                return torch.cat(rest) * first
            @staticmethod
            def backward(ctx, gradient):
                return ({},) + scatter(gradient)
        """,
        "None",
        "gradient",
        "warning",
    ),
    "a flag that keeps a loop going": (
        "TML101",
        """
        running, kept = True, []
        while running:
            try:
                running = False
                kept.append(net(camera.read()))  # here
                {} = camera.is_open()
            except OSError:
                running = True
        """,
        "is_open",
        "running",
        "error",
    ),
    "a layer's list that a getter hands out": (
        "TML101",
        """
        class Router(nn.Module):
            def __init__(self):
                super().__init__()
                self.gate, self.losses = nn.Linear(2, 2), []
            def forward(self, x):
                self.losses.append(self.gate(x).var())  # here
                return x
            def auxiliary(self):
                return {}
        def step(model):
            sum(model.router.losses)
        """,
        "self.losses",
        "0",
        "warning",
    ),
    "a figure that TensorBoard turns into an image": (
        "TML311",
        """
        import matplotlib.pyplot as plt
        import tensorboardX.utils
        for x in loader:
            figure = plt.figure()  # here
            plt.plot(net(x))
            show(tensorboardX.utils.{}(figure))
        """,
        "figure_to_image",
        "make_grid",
        "warning",
    ),
    "a tokenizer that was saved with its model": (
        "TML101",
        """
        tokenizer, samples = torch.load(path)["tokenizer"], []
        for text in loader:
            samples.append(tokenizer(text, {}="pt"))  # here
        """,
        "return_tensors",
        "language",
        "warning",
    ),
    "a ComfyUI node": (
        "TML101",
        """
        class Interpolate:
            RETURN_TYPES = ("IMAGE",)
            FUNCTION = "{}"
            def between(self, frames):
                made = []
                for frame in frames:
                    made.append(net(frame.cuda()))  # here
                print(made)
        """,
        "between",
        "another",
        "error",
    ),
    "a ComfyUI node of the newer kind": (
        "TML101",
        """
        from comfy_api.latest import io
        class Interpolate(io.{}):
            @classmethod
            def execute(cls, frames):
                made = []
                for frame in frames:
                    made.append(net(frame.cuda()))  # here
                print(made)
        """,
        "ComfyNode",
        "Schema",
        "error",
    ),
    "a sum in a backward hook": (
        "TML102",
        """
        sums, inputs = dict(squares=0), dict()
        def remember(layer, given, output):
            inputs["last"] = output
        def add(layer, given, gradient):
            sums["squares"] += inputs["last"].pow(2).sum()  # here
        net.register_forward_hook(remember)
        net.{}(add)
        for x in loader:
            net(x).sum().backward()
        """,
        "register_full_backward_hook",
        "register_forward_hook",
        "error",
    ),
    "samples that could not be read": ("TML312", FETCHING, "fetch(index)", "self.known[index]", "warning"),
    "an iterator for each file": (
        "TML312",
        """
        class Shards(torch.utils.data.Dataset):
            def __init__(self):
                self.open = dict()
            def __getitem__(self, index):
                rows = {}(stream(index))
                self.open[index] = rows  # here
                return rows
        torch.utils.data.DataLoader(Shards(), num_workers=4)
        """,
        "iter",
        "list",
        "warning",
    ),
    "a concatenation that starts afresh inside a block": (
        "TML304",
        """
        out = torch.empty(0)
        for x in loader:
            with torch.no_grad():
                {} = net(x)
                out = torch.cat([out, net(x)])  # here
        """,
        "out",
        "other",
        "warning",
    ),
    "rows that an array picks": (
        "TML302",
        """
        import numpy as np
        kept = []
        with torch.no_grad():
            for x in loader:
                kept.append(net(x)[np.{}(order), ::8])  # here
        """,
        "argsort",
        "argmax",
        "warning",
    ),
    "a criterion that only has class weights": (
        "TML104",
        """
        class Focal(nn.Module):
            def __init__(self):
                super().__init__()
                self.alpha = {}
            def forward(self, scores, target):
                return unseen(scores) * Variable(self.alpha.gather(0, target)).type(self.alpha.type())
        focal = Focal()
        for x, y in loader:
            with torch.no_grad():
                scores = net(x)
            print(focal(scores, y))  # here
        """,
        "torch.Tensor(shares)",
        "nn.Parameter(shares)",
        "warning",
    ),
    "a count under a key that is put together": (
        "TML102",
        """
        total = 0
        for x in loader:
            results = dict(energy_error=net(x).abs().mean(), energy_size=len(x))
            total += results[f"{{target}}_{}"]  # here
        """,
        "size",
        "error",
        "error",
    ),
}


@pytest.mark.parametrize(("code", "program", "correct", "leaking", "level"), LOOK_ALIKES.values(), ids=LOOK_ALIKES)
def test_only_the_leaking_form_is_reported(workspace, code, program, correct, leaking, level):
    assert on_the_marked_line(workspace, code, program, correct) == []
    assert [each["level"] for each in on_the_marked_line(workspace, code, program, leaking)] == [level]


def levels(workspace, code, **files):
    for name, text in files.items():
        workspace.write(f"{name}.py", dedent(text))
    return [each["level"] for each in findings(workspace, code)]


@pytest.mark.parametrize(("axis", "read", "level"), [(1, "keys", "note"), (0, "keys", "warning"), (1, "x", "warning")])
def test_a_layers_cache_for_decoding_gets_a_note(workspace, axis, read, level):
    layer = f"""
    import torch
    class Attention(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.attend, self.cache = torch.nn.Linear(2, 2), torch.empty(0)
        def forward(self, x):
            keys = torch.cat([self.cache, x], dim={axis})
            self.cache = keys[:, -512:].clone()
            return self.attend({read})
    """
    assert levels(workspace, "TML102", layer=layer) == [level]


@pytest.mark.parametrize(("decorator", "expected"), [("@torch.no_grad()", []), ("@logged", ["warning"])])
def test_a_base_class_turns_grad_off_around_its_own_base(workspace, decorator, expected):
    component = """
    class Component:
        def __call__(self, *args):
            return self.predict(*args)
    """
    wrapper = f"""
    import torch
    from component import Component
    class TorchComponent(Component):
        {decorator}
        def __call__(self, *args):
            return super().__call__(*args)
    """
    tagger = """
    import torch
    from wrapper import TorchComponent
    class Tagger(TorchComponent):
        def __init__(self):
            self.net = torch.nn.Linear(2, 2)
        def predict(self, data):
            self.net.eval()
            for x in torch.utils.data.DataLoader(data):
                print(self.net(x))
    """
    assert levels(workspace, "TML104", component=component, wrapper=wrapper, tagger=tagger) == expected


@pytest.mark.parametrize(("name", "level"), [("test_speech", "note"), ("speak", "warning")])
def test_a_test_that_leaves_grad_on_shows_nothing_about_users(workspace, name, level):
    decoder = """
    import torch
    def decode(net: torch.nn.Module, state):
        for step in range(1000):
            frames = net(state + step)
        return frames
    """
    caller = (
        f"{SETUP}import pytest\nfrom decoder import decode\ndef {name}():\n    net.eval()\n    decode(net, start)\n"
    )
    assert levels(workspace, "TML104", decoder=decoder, caller=caller) == [level]


@pytest.mark.parametrize(("call", "level"), [("", "note"), ("test_model()\n", "error")])
def test_growth_in_a_test_gets_a_note(workspace, call, level):
    text = f"{SETUP}def test_model():\n    kept = []\n    for x in loader:\n        kept.append(net(x))\n{call}"
    assert levels(workspace, "TML101", test_model=text) == [level]


def test_a_scaler_that_is_given_the_loss_and_the_optimizer_trains(workspace):
    engine = """
    import torch
    def one_epoch(model: torch.nn.Module, loader: torch.utils.data.DataLoader, optimizer, scaler):
        total = 0
        for x in loader:
            loss = model(x).sum()
            optimizer.zero_grad()
            scaler(loss, optimizer, parameters=model.parameters())
            total += loss
        return total
    """
    workspace.write("engine.py", dedent(engine))
    [found] = findings(workspace, "TML1")
    assert (found["code"], found["level"], found["line"]) == ("TML102", "warning", 9)


def test_a_map_of_devices_is_not_reported_as_a_missing_one(workspace):
    text = SETUP + 'saved = torch.load(path, map_location={"cuda:0": mine})\nnet.load_state_dict(saved)\n'
    workspace.write("train.py", text)
    [found] = findings(workspace, "TML305")
    assert found["message"].startswith("The checkpoint is loaded onto the device")


@pytest.mark.parametrize(("other", "level"), [("score(x).backward()", "note"), ("print(x)", "warning")])
def test_a_pass_in_a_helper_of_training_that_a_loop_with_its_own_steps_shares(workspace, other, level):
    train = f"""
    def score(x):
        return net(x).sum()
    def fit(x):
        {other}
    def adapt():
        net.eval()
        for x in loader:
            print(score(x))
            net(x + 1).sum().backward()
    """
    assert levels(workspace, "TML104", train=SETUP + dedent(train)) == [level]


@pytest.mark.parametrize(("use", "expected"), [("assert scores", ["note"]), ("scores.sum().backward()", [])])
def test_a_unit_test_does_not_take_away_a_functions_note(workspace, use, expected):
    serving = "import torch\ndef predict(model: torch.nn.Module, x):\n    model.eval()\n    return model(x)\n"
    case = f"{SETUP}import pytest\nfrom serving import predict\ndef test_it():\n"
    case += f"    scores = predict(nn.Identity(), x)\n    {use}\n"
    assert levels(workspace, "TML104", serving=serving, test_serving=case) == expected


def test_a_starred_library_does_not_hide_the_projects_own_function(workspace):
    files = {"helpers": "from matplotlib.pylab import *\n", "losses": "def Loss(scores):\n    return scores.sum()\n"}
    loop = "total = 0\nfor x in loader:\n    total += Loss(net(x))\n"
    for first, second in (("helpers", "losses"), ("losses", "helpers")):
        train = f"{SETUP}from {first} import *\nfrom {second} import *\n{loop}"
        assert levels(workspace, "TML102", train=train, **files) == ["error"]


@pytest.mark.parametrize(("mode", "expected"), [("no_grad", []), ("enable_grad", ["error"])])
def test_an_inner_model_that_turns_grad_off_itself(workspace, mode, expected):
    train = f"""
    class Frozen(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Linear(2, 2)
        def forward(self, x):
            with torch.{mode}():
                return self.body(x)
    class Embedder(nn.Module):
        def __init__(self):
            super().__init__()
            self.frozen = Frozen()
        def forward(self, x):
            return self.frozen(x)
    embedder, kept = Embedder(), []
    for x in loader:
        kept.append(embedder(x))
    """
    assert levels(workspace, "TML101", train=SETUP + dedent(train)) == expected


@pytest.mark.parametrize(("added", "level"), [("logged", "note"), ("loss", "warning")])
def test_a_second_result_that_unseen_code_makes_may_be_a_number(workspace, added, level):
    train = f"""
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(2, 2)
        def forward(self, x):
            loss, logged = self.score(self.head(x))
            return loss, logged
    model, total = Classifier(), 0
    for x in loader:
        loss, logged = model(x)
        loss.backward()
        optimizer.step()
        total += {added}
    """
    assert levels(workspace, "TML102", train=SETUP + dedent(train)) == [level]


@pytest.mark.parametrize(
    ("flag", "level"), [(" = wants_forces", "note"), (" = False", "warning"), ("_()", "note"), ("_(False)", "warning")]
)
def test_a_batch_that_is_set_to_require_grad(workspace, flag, level):
    loop = f"""
    def validate(model):
        model.eval()
        for atoms in loader:
            atoms.positions.requires_grad{flag}
            print(model(atoms))
    """
    forces = "import torch\ndef forces(energy, atoms):\n    return torch.autograd.grad(energy, atoms.positions)\n"
    assert levels(workspace, "TML104", train=SETUP + dedent(loop), forces=forces) == [level]
    assert levels(workspace, "TML104", forces="") == ["warning"]


@pytest.mark.parametrize(("taken", "level"), [("torch.autograd.grad(energy, bonds)", "note"), ("bonds", "warning")])
def test_a_model_out_of_sight_may_be_the_one_that_takes_forces(workspace, taken, level):
    potential = f"""
    import torch
    class Potential(torch.nn.Linear):
        def forward(self, atoms):
            bonds = atoms.bonds.requires_grad_()
            energy = super().forward(bonds).sum()
            return {taken}
    """
    loop = "def validate(model):\n    model.eval()\n    for atoms in loader:\n        print(model(atoms))\n"
    assert levels(workspace, "TML104", potential=potential, train=SETUP + loop) == [level]


def test_an_evaluation_that_shares_trainings_unrolled_sequence_is_told_to_turn_grad_off(workspace):
    train = """
    def unroll(frames):
        spikes = []
        for step in range(frames.size(0)):
            spikes.append(net(frames[step]))
        return torch.stack(spikes)
    for frames in loader:
        unroll(frames).sum().backward()
        optimizer.step()
    net.eval()
    for frames in loader:
        print(unroll(frames))
    """
    text = SETUP + dedent(train)
    workspace.write("train.py", text)
    [found] = findings(workspace, "TML1")
    assert (found["code"], found["level"], found["line"]) == ("TML104", "warning", text.count("\n"))


@pytest.mark.parametrize(("method", "level"), [("__init__", "note"), ("describe", "warning")])
def test_a_constructor_that_probes_its_parts_for_their_widths(workspace, method, level):
    unet = f"""
    import torch
    class Unet(torch.nn.Module):
        def {method}(self, x):
            block = torch.nn.Conv2d(3, 3, 1).eval()
            while x.size(-1) < self.side:
                print(block(x).shape)
    """
    assert levels(workspace, "TML104", unet=unet) == [level]


@pytest.mark.parametrize(("exported", "expected"), [("NODE_CLASS_MAPPINGS", []), ("LAYERS", ["warning"])])
def test_the_layers_of_a_pack_of_comfyui_nodes_run_in_inference_mode(workspace, exported, expected):
    layer = """
    import torch
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.drift = torch.zeros(1)
        def forward(self, x):
            self.drift = self.drift + x.abs().mean()
            return x
    """
    assert levels(workspace, "TML102", __init__=f"{exported} = dict()\n", layer=layer) == expected


@pytest.mark.parametrize(
    ("name", "cls", "expected"),
    [("export_test", "ExportTest", []), ("export", "ExportTest", ["warning"]), ("export_test", "Solver", ["warning"])],
)
def test_a_test_case_on_a_base_of_another_library(workspace, name, cls, expected):
    case = f"class {cls}(Case):\n    def test_export(self):\n        net.eval()\n"
    text = f"{SETUP}{case}        for x in loader:\n            print(net(x))\n"
    assert levels(workspace, "TML104", **{name: text}) == expected


def test_a_forecast_that_shares_trainings_rollout_is_growth(workspace):
    train = """
    def roll(state, steps):
        states = []
        for step in range(steps):
            states.append(net(state + step))
        return torch.stack(states)
    for state in loader:
        roll(state, horizon).sum().backward()
        optimizer.step()
    print(roll(start, 10_000))
    """
    assert levels(workspace, "TML101", train=SETUP + dedent(train)) == ["error"]


@pytest.mark.parametrize(("namesake", "level"), [("extract", "note"), ("describe", "warning")])
def test_a_guessed_caller_yields_to_sure_ones_where_another_class_has_the_method(workspace, namesake, level):
    model = f"""
    import torch
    class Encoder(torch.nn.Linear):
        def extract(self, data):
            self.eval()
            for x in torch.utils.data.DataLoader(data):
                print(self(x))
    class Table:
        def {namesake}(self, data):
            return data
    """
    sure = "import torch\nfrom model import Encoder\nwith torch.no_grad():\n    Encoder(2, 2).extract(data)\n"
    guessed = "from model import Encoder\ndef run(source):\n    source.extract(data)\n"
    assert levels(workspace, "TML104", model=model, sure=sure, guessed=guessed) == [level]


@pytest.mark.parametrize("write", ["self.keys[:, position] = key", "self.keys.index_copy_(1, position, key)"])
@pytest.mark.parametrize(("result", "level"), [("self.keys", "note"), ("key", "warning")])
def test_a_buffer_for_decoding_that_a_layer_fills_and_hands_on(workspace, write, result, level):
    layer = f"""
    import torch
    class Cache(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("keys", torch.zeros(8, 512, 64))
        def forward(self, key, position):
            {write}
            return {result}
    """
    assert levels(workspace, "TML101", layer=layer) == [level]


@pytest.mark.parametrize(("target", "level"), [("self.outputs", "note"), ("self.joined", "warning")])
def test_a_hooks_list_that_a_method_replaces(workspace, target, level):
    monitor = f"""
    import torch
    class Monitor:
        def __init__(self, model):
            self.outputs = []
            model.head.register_forward_hook(lambda layer, given, output: self.outputs.append(output))
        def finish(self):
            {target} = torch.cat(self.outputs)
    """
    assert levels(workspace, "TML201", monitor=monitor) == [level]


@pytest.mark.parametrize(
    ("made", "level"), [('self.add_state("features", [])', "note"), ("self.features = []", "warning")]
)
def test_a_metrics_list_that_its_reset_clears(workspace, made, level):
    metric = f"""
    import torch, torchmetrics
    class Score(torchmetrics.Metric):
        features: list
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Linear(2, 2)
            {made}
        def update(self, images):
            self.features.append(self.net(images))
    """
    assert levels(workspace, "TML303", metric=metric) == [level]


@pytest.mark.parametrize(("part", "expected"), [(0, []), (1, ["warning"])])
def test_only_an_outputs_first_part_speaks_for_the_model_as_an_array(workspace, part, expected):
    script = f"""
    import timm, torch
    inception = timm.create_model(name).eval()
    for x in torch.utils.data.DataLoader(data):
        print(inception(x)[{part}].numpy())
    """
    assert levels(workspace, "TML104", script=script) == expected
