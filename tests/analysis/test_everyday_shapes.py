"""Ways in which people commonly write a leak, each beside the correct form of the same program."""

from textwrap import dedent

import pytest

from tests.analysis.test_sizes import SETUP, findings

# The code, the program with a gap, the correct filling, the leaking one, and its level on the marked line.
SHAPES = {
    "lists that the first batch makes": (
        "TML101",
        """
        def evaluate(model):
            model.eval()
            results = dict()
            for x in loader:
                outputs = model(x)
                if not results:
                    results = dict((key, []) for key in outputs)
                for key in results:
                    results[key].append(outputs[key]{})  # here
            return results
        """,
        ".detach()",
        "",
        "warning",
    ),
    "slots that are emptied, and ones that are only made empty": (
        "TML101",
        """
        slots = dict()
        for step, x in enumerate(loader):
            slots[step] = None
            slots[step] = net(x)  # here
            if step:
                {}
        """,
        "slots[step - 1] = None",
        "pass",
        "error",
    ),
    "a frozen model that a library has given adapters": (
        "TML102",
        """
        import adapters
        net.requires_grad_(False)
        optimizer = torch.optim.Adam(adapters.inject(net))
        total = 0
        for step in range(1000):
            loss = net(torch.rand(8, 2)).sum()
            total += loss{}  # here
            (loss / 4).backward()
            optimizer.step()
        """,
        ".item()",
        "",
        "warning",
    ),
    "a method of a model's part": (
        "TML104",
        """
        {}
        def score(model):
            model.eval()
            for x in loader:
                print(model.decoder.predict(x.cuda()).argmax())  # here
        """,
        "@torch.no_grad()",
        "",
        "note",
    ),
    "a wrapper that is given the whole batch, beside a model that evaluates": (
        "TML104",
        """
        def run(posterior):
            posterior.model.{}()
            for x, y in loader:
                print(posterior(x.cuda(), samples=100))  # here
        """,
        "train",
        "eval",
        "note",
    ),
    "a list that a KeyError starts": (
        "TML101",
        """
        results = dict()
        for x in loader:
            value = net(x){}
            try:
                results["scores"].append(value)  # here
            except KeyError:
                results["scores"] = [value]
        """,
        ".detach()",
        "",
        "error",
    ),
    "a model whose name a comprehension uses too": (
        "TML101",
        """
        def evaluate(others):
            kept = []
            for x in loader:
                kept.append(net(x){})  # here
            print(kept, [net.name for net in others])
        """,
        ".detach()",
        "",
        "error",
    ),
    "a meter from a star import": (
        "TML102",
        """
        from timm.utils import *
        losses = AverageMeter()
        for x in loader:
            loss = net(x).sum()
            loss.backward()
            losses.update(loss{}, 8)  # here
        """,
        ".item()",
        "",
        "warning",
    ),
    "a sampler that counts down by a negative step": (
        "TML102",
        """
        def denoise(x, steps):
            for t in range(steps, 0, -1):
                x = x - 0.1 * net(x){}  # here
            return x
        """,
        ".detach()",
        "",
        "note",
    ),
    "forces from a model that nothing else shows": (
        "TML101",
        """
        def evaluate(potential, batches):
            forces = []
            for positions in batches:
                positions.requires_grad = True
                energy = potential(positions)
                force, = torch.autograd.grad(energy, positions, torch.ones_like(energy), create_graph=True)
                forces.append(force{})  # here
            print(forces)
        """,
        ".detach()",
        "",
        "error",
    ),
    "a library's encoder that is given the batches": (
        "TML104",
        """
        {}
        def accuracy(model, classes, batches):
            correct = 0
            for images, labels in batches:
                features = model.encode_image(images.cuda())  # here
                correct += ((features.softmax(-1) @ classes).argmax(1) == labels).sum().item()
            return correct
        """,
        "@torch.no_grad()",
        "",
        "note",
    ),
    "outputs that are gathered from every rank": (
        "TML303",
        """
        features = []
        for x in loader:
            with torch.no_grad():
                out = net(x)
            parts = [torch.zeros_like(out) for _ in range(ranks)]
            torch.distributed.all_gather(parts, out)
            features.append(torch.cat(parts){})  # here
        """,
        ".cpu()",
        "",
        "note",
    ),
    "what a validation step returns for the epoch's end": (
        "TML303",
        """
        import pytorch_lightning
        class Segmenter(pytorch_lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = nn.Conv2d(3, 3, 1)
            def validation_step(self, batch, index):
                return dict(masks=self.net(batch){})  # here
            def validation_epoch_end(self, outputs):
                print(len(outputs))
        """,
        ".mean()",
        "",
        "note",
    ),
    "a data set that fills its own rows": (
        "TML312",
        """
        import json
        from PIL import Image
        class Photos(torch.utils.data.Dataset):
            def __init__(self, file):
                self.rows = json.load(file)
            def __getitem__(self, index):
                row = self.rows[index]{}
                image = Image.open(row["path"])
                row["image"] = transform(image)  # here
                return row
        photos = torch.utils.data.DataLoader(Photos(file), num_workers=4)
        """,
        ".copy()",
        "",
        "warning",
    ),
    "a sample in a row, and a number": (
        "TML312",
        """
        class Clips(torch.utils.data.Dataset):
            def __init__(self, table):
                self.rows = table.to_dict("records")
            def __getitem__(self, index):
                row = self.rows[index]
                samples, rate = torchaudio.load(row["path"])
                row["value"] = {}  # here
                return row
        clips = torch.utils.data.DataLoader(Clips(table), num_workers=4)
        """,
        "len(samples) / rate",
        "samples / 2",
        "warning",
    ),
    "a step's result that Lightning reduces first": (
        "TML303",
        """
        import pytorch_lightning
        class Segmenter(pytorch_lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = nn.Conv2d(3, 3, 1)
            def test_step(self, batch, index):
                return self.net(batch)  # here
            def {}(self, masks):
                return masks.mean().item()
            def test_epoch_end(self, outputs):
                print(len(outputs))
        """,
        "test_step_end",
        "score",
        "note",
    ),
    "a data set's cache that its constructor may fill": (
        "TML312",
        """
        class Drives(torch.utils.data.Dataset):
            def __init__(self, names):
                self.poses = dict()
                for name in names:
                    {}(name)
            def read(self, name):
                if name not in self.poses:
                    self.poses[name] = torch.load(name)  # here
                return self.poses[name]
            def __getitem__(self, name):
                return self.read(name)
        drives = torch.utils.data.DataLoader(Drives(names), num_workers=4)
        """,
        "self.read",
        "print",
        "warning",
    ),
    "a loop over scales, and one over images": (
        "TML101",
        """
        def at_each(image, items):
            outputs = []
            for item in items:
                outputs.append(net(nn.functional.interpolate({})))  # here
            print(outputs)
        """,
        "image, scale_factor=item",
        "item, scale_factor=2",
        "error",
    ),
    "an array in a file, and one in memory": (
        "TML101",
        """
        import h5py
        results = {}
        for step, x in enumerate(loader):
            results[step, :] = net(x)  # here
        """,
        "h5py.File(path, 'a').create_dataset('results', shape)",
        "torch.empty(shape)",
        "error",
    ),
    "outputs of a model that only the backward pass shows": (
        "TML303",
        """
        def fit(model, criterion, batches):
            outputs = []
            for epoch in range(epochs):
                for x, y in batches:
                    scores = model(x)
                    criterion(scores, y).backward()
                    optimizer.step()
                    outputs.append(scores.{})  # here
        """,
        "sum().item()",
        "detach()",
        "warning",
    ),
    "samples from a method that is out of sight": (
        "TML303",
        """
        @torch.no_grad()
        def sample(diffusion, model):
            model.eval()
            images = []
            for _ in range(count):
                images.append(diffusion.denoise(model){})  # here
            return torch.cat(images).cpu()
        """,
        ".cpu()",
        "",
        "note",
    ),
    "a callback that gathers validation outputs": (
        "TML303",
        """
        import lightning
        class Gallery(lightning.Callback):
            def __init__(self):
                self.images = []
            def on_validation_batch_end(self, trainer, module, outputs, batch, index):
                self.images.append(outputs["recon"]{})  # here
        """,
        ".mean().item()",
        "",
        "warning",
    ),
    "a cache for each client of a server": (
        "TML303",
        """
        from flask import request
        caches = dict()
        @app.post("/")
        def answer():
            with torch.no_grad():
                caches[{}] = net(x)  # here
        """,
        "'last'",
        "request.json['client']",
        "note",
    ),
    "a history of gradients": (
        "TML303",
        """
        history = []
        for x in loader:
            net(x).sum().backward()
            history.append(torch.cat([weight.grad.flatten() for weight in net.parameters()]){})  # here
            optimizer.step()
        """,
        ".norm()",
        "",
        "warning",
    ),
    "an autoencoder that only prepares the batch": (
        "TML104",
        """
        import diffusers
        vae = diffusers.AutoencoderKL.from_pretrained(name).eval().requires_grad_({})
        for x in loader:
            net(vae.encode(x).latent_dist.sample()).sum().backward()  # here
            optimizer.step()
        """,
        "False",
        "True",
        "warning",
    ),
    "a checkpoint beside a server": (
        "TML305",
        """
        saved = torch.load(path)  # here
        net.load_state_dict(saved)
        {}
        demo.launch()
        """,
        "del saved\nparser.parse_args()",
        "pass",
        "warning",
    ),
    "a method that is registered for the exit": (
        "TML307",
        """
        import atexit
        class Engine:
            def __init__(self):
                self.model = nn.Linear(2, 2)
                atexit.register({})  # here
            def close(self):
                pass
        """,
        "print",
        "self.close",
        "note",
    ),
    "a helper that refers back to its trainer": (
        "TML307",
        """
        import weakref
        class Stopper:
            def __init__(self, trainer):
                self.trainer = trainer
        class Trainer:
            def __init__(self):
                self.model = nn.Linear(2, 2)
                self.stopper = Stopper({})  # here
        """,
        "weakref.proxy(self)",
        "self",
        "note",
    ),
    "a cycled loader that is drawn from with next": (
        "TML310",
        """
        from itertools import cycle
        def fit(labelled, unlabelled):
            pairs = iter(zip({}(labelled), unlabelled))  # here
            for _ in range(steps):
                x, other = next(pairs)
                net(x.cuda()).sum().backward()
        """,
        "iter",
        "cycle",
        "warning",
    ),
    "a validation phase": (
        "TML104",
        """
        for phase in ("train", "val"):
            net.train() if phase == "train" else net.eval()
            for x in loader:
                with torch.set_grad_enabled({}):
                    loss = net(x).sum()  # here
                if phase == "train":
                    loss.backward()
        """,
        'phase == "train"',
        "True",
        "warning",
    ),
    "an ensemble in a list": (
        "TML104",
        """
        def predict(models):
            for model in models:
                model.eval()
            for x in loader:
                total = 0
                with torch.{}():
                    for model in models:
                        total += model(x).softmax(1)  # here
                print(total.argmax(1).tolist())
        """,
        "no_grad",
        "enable_grad",
        "warning",
    ),
    "evaluation by train(False)": (
        "TML104",
        """
        def score(model):
            model.train(False)
            for x in loader:
                with torch.{}():
                    print(model(x).tolist())  # here
        """,
        "no_grad",
        "enable_grad",
        "warning",
    ),
    "a Gradio callback": (
        "TML104",
        """
        import gradio
        {}
        def classify(x):
            return net(x).tolist()  # here
        gradio.Button().click(classify)
        """,
        "@torch.no_grad()",
        "",
        "warning",
    ),
    "a model in a web app's state": (
        "TML104",
        """
        @app.post("/embed")
        def embed(request):
            with torch.{}():
                output = request.app.state.model(**request.tokens)  # here
            return output.last_hidden_state.tolist()
        """,
        "no_grad",
        "enable_grad",
        "warning",
    ),
    "a model that runs on ONNX Runtime": (
        "TML104",
        """
        from {} as Classifier
        model = Classifier.from_pretrained(name)
        @app.post("/")
        def classify(tokens):
            return model(**tokens).logits.tolist()  # here
        """,
        "optimum.onnxruntime import ORTModelForSequenceClassification",
        "transformers import AutoModelForSequenceClassification",
        "warning",
    ),
    "a cache of encoded prompts": (
        "TML101",
        """
        cache = {{}}
        for x, text in loader:
            if text not in cache:
                cache[text] = net(x){}  # here
            print(cache[text])
        """,
        ".detach()",
        "",
        "note",
    ),
    "the norm of all weights": (
        "TML101",
        """
        norms = []
        for x in loader:
            net(x).sum().backward()
            optimizer.step()
            norms.append(nn.utils.parameters_to_vector(net.parameters()).norm(){})  # here
        """,
        ".item()",
        "",
        "warning",
    ),
    "a leaf for each frame": (
        "TML101",
        """
        poses = []
        for x in loader:
            pose = torch.zeros(6, requires_grad=True)
            loss = (pose * x).sum()
            loss.backward()
            poses.append({})  # here
        """,
        "pose",
        "loss",
        "warning",
    ),
    "masks by name": (
        "TML303",
        """
        results = {{}}
        with torch.no_grad():
            for x, names in loader:
                results.update(dict(zip(names, net(x.cuda()){})))  # here
        """,
        ".cpu()",
        "",
        "note",
    ),
    "a Lightning module that is given its network": (
        "TML303",
        """
        import lightning
        class Wrapper(lightning.LightningModule):
            def __init__(self, network):
                self.network, self.outputs = network, []
            def validation_step(self, batch, number):
                self.outputs.append(self.network(batch[0]){})  # here
        """,
        ".mean().item()",
        "",
        "warning",
    ),
    "a Trainer's teacher": (
        "TML104",
        """
        from transformers import Trainer
        class Distiller(Trainer):
            def __init__(self, teacher):
                self.teacher = teacher
                self.teacher.eval()
            def compute_loss(self, model, inputs):
                with torch.{}():
                    wanted = self.teacher(**inputs).logits  # here
                return (model(**inputs).logits - wanted).square().mean()
        """,
        "no_grad",
        "enable_grad",
        "note",
    ),
    "a sampler that is given its model": (
        "TML103",
        """
        def sample(model, x):
            for t in range(1000):
                x = model(x, t)  # here
            return x.tolist()
        def main():
            with torch.{}():
                globals()["run"](sample(net, noise))
        """,
        "no_grad",
        "enable_grad",
        "error",
    ),
    "the second result of an unknown model": (
        "TML103",
        """
        def train(model, hidden):
            model.train()
            for x in loader:
                output, hidden = model(x, hidden{})  # here
                output.sum().backward(retain_graph=True)
        """,
        ".detach()",
        "",
        "error",
    ),
    "timm's meter": (
        "TML102",
        """
        from timm.utils import AverageMeter
        losses = AverageMeter()
        for x in loader:
            loss = net(x).sum()
            loss.backward()
            losses.update(loss{}, len(x))  # here
        """,
        ".item()",
        "",
        "warning",
    ),
    "a counter of losses": (
        "TML102",
        """
        import collections
        totals = collections.Counter()
        for x in loader:
            loss = net(x).sum()
            loss.backward()
            totals.update({{"loss": loss{}}})  # here
        """,
        ".item()",
        "",
        "warning",
    ),
    "a method as L-BFGS's closure": (
        "TML101",
        """
        class Solver:
            def __init__(self):
                self.optimizer, self.history = torch.optim.LBFGS(net.parameters()), []
            def closure(self):
                loss = net(points).sum()
                loss.backward()
                self.history.append(loss{})  # here
                return loss
            def solve(self):
                self.optimizer.step(self.closure)
        """,
        ".item()",
        "",
        "warning",
    ),
    "a distance from a leaf": (
        "TML101",
        """
        points, distances = torch.zeros(9, 3, requires_grad=True), []
        for step in range(5000):
            render(points).sum().backward()
            optimizer.step()
            distances.append(torch.cdist(points, target).mean(){})  # here
        """,
        ".item()",
        "",
        "error",
    ),
    "features that fill a tensor": (
        "TML101",
        """
        def extract(model: nn.Module):
            features = torch.empty(100, 2)
            for number, x in enumerate(loader):
                features[number : number + 1] = model(x){}  # here
            return features
        """,
        ".detach()",
        "",
        "note",
    ),
    "detections by id": (
        "TML303",
        """
        results = {{}}
        with torch.no_grad():
            for x, targets in loader:
                outputs = net(x.cuda())
                results.update({{target["id"]: outputs{} for target in targets}})  # here
        """,
        ".cpu()",
        "",
        "note",
    ),
    "latents of a data set": (
        "TML303",
        """
        from diffusers import AutoencoderKL
        vae = AutoencoderKL.from_pretrained(name).cuda()
        with torch.no_grad():
            latents = [vae.encode(x.cuda()).latent_dist.sample(){} for x in loader]  # here
        torch.cat(latents)
        """,
        ".cpu()",
        "",
        "note",
    ),
    "weights that are merged into the model's own": (
        "TML305",
        """
        saved = torch.load(path, map_location={})  # here
        own = net.state_dict()
        own.update(saved)
        net.load_state_dict(own)
        for x in loader:
            net(x).sum().backward()
            optimizer.step()
        """,
        '"cpu"',
        '"cuda"',
        "warning",
    ),
    "the last error, kept for after the retries": (
        "TML306",
        """
        def fit(size):
            while size:
                try:
                    return net(x[:size])
                except torch.cuda.OutOfMemoryError as error:
                    last = {}  # here
                size //= 2
            raise RuntimeError(last)
        """,
        "str(error)",
        "error",
        "warning",
    ),
    "a cache on an object with a pretrained model": (
        "TML307",
        """
        import functools, transformers
        class Scorer:
            def __init__(self, name):
                self.part = transformers.{}.from_pretrained(name)
            @functools.lru_cache  # here
            def embed(self, text):
                return self.part(text)
        """,
        "AutoTokenizer",
        "AutoModel",
        "warning",
    ),
    "one pipeline after another": (
        "TML308",
        """
        from transformers import pipeline
        for name in names:
            generator = pipeline("text-generation", model=name, device=0)  # here
            print(generator(prompt))
            {}
        """,
        "del generator",
        "pass",
        "warning",
    ),
    "a collection of metrics, by way of a local": (
        "TML309",
        """
        import lightning, torchmetrics
        class Classifier(lightning.LightningModule):
            def __init__(self):
                every = torchmetrics.MetricCollection({{"auc": torchmetrics.AUROC("binary")}})
                self.scores = every.clone(prefix="val/")
            def validation_step(self, batch):
                self.scores.update(net(batch[0]), batch[1])  # here
            def on_validation_epoch_end(self):
                getattr(self, name).{}()
        """,
        "reset",
        "compute",
        "warning",
    ),
    "a worker's cache, in a chained assignment": (
        "TML312",
        """
        import h5py, numpy
        class Volumes(torch.utils.data.Dataset):
            def __init__(self, paths):
                self.paths, self.read = paths, {{}}
            def __getitem__(self, number):
                if number not in self.read:
                    volume = self.read[number] = {}(self.paths[number])  # here
                return self.read[number][0]
        torch.utils.data.DataLoader(Volumes(paths), num_workers=8)
        """,
        "h5py.File",
        "numpy.load",
        "warning",
    ),
    "a list that ends up in shared memory": (
        "TML312",
        """
        class Clouds(torch.utils.data.Dataset):
            def __init__(self):
                self.seen = []
                {}
            def __getitem__(self, number):
                self.seen[number] = read(number)  # here
        torch.utils.data.DataLoader(Clouds(), num_workers=8)
        """,
        "self.seen = torch.tensor(self.seen); self.seen.share_memory_()",
        "self.seen += [None] * 1000",
        "warning",
    ),
    "a cached function that reads samples": (
        "TML312",
        """
        import functools, numpy
        @functools.lru_cache(maxsize={})  # here
        def read(path):
            return numpy.load(path)
        class Volumes(torch.utils.data.Dataset):
            def __getitem__(self, number):
                return read(self.paths[number])
        torch.utils.data.DataLoader(Volumes(), num_workers=8)
        """,
        "8",
        "None",
        "warning",
    ),
}


def on_the_marked_line(workspace, code, program, filling):
    text = SETUP + dedent(program).format(filling)
    workspace.write("train.py", text)
    line = text[: text.index("# here")].count("\n") + 1
    return [each for each in findings(workspace, code) if each["line"] == line]


@pytest.mark.parametrize(("code", "program", "correct", "leaking", "level"), SHAPES.values(), ids=SHAPES)
def test_only_the_leaking_form_is_reported(workspace, code, program, correct, leaking, level):
    assert on_the_marked_line(workspace, code, program, correct) == []
    assert [each["level"] for each in on_the_marked_line(workspace, code, program, leaking)] == [level]


def test_a_loop_that_also_trains_is_offered_no_edit(workspace):
    code, program, _, leaking, _ = SHAPES["a validation phase"]
    [found] = on_the_marked_line(workspace, code, program, leaking)
    assert found["fix"] is None
    assert "set_grad_enabled" in found["advice"]


def test_a_checkpoint_that_a_helper_hands_back_is_followed_into_its_caller(workspace):
    restore = "    saved = torch.load(path, map_location=device)\n    model.load_state_dict(saved['model'])\n"
    workspace.write("tools.py", f"import torch\ndef restore(model):\n{restore}    return saved\n")
    train = "for x in loader:\n    net(x).sum().backward()\n"
    workspace.write("main.py", f"{SETUP}from tools import restore\nstate = restore(net)\n{train}")
    assert [(each["path"], each["level"]) for each in findings(workspace, "TML305")] == [("tools.py", "warning")]


def test_a_method_that_its_class_wraps_in_no_grad_gets_no_warning(workspace):
    loop = "        for t in range(1000):\n            x = net(x)\n        return x.tolist()\n"
    for wrapping, levels in [("", ["error"]), ("    sample = torch.no_grad()(unroll)\n", ["note"])]:
        workspace.write("train.py", f"{SETUP}class Sampler:\n    def unroll(self, x):\n{loop}{wrapping}")
        assert [each["level"] for each in findings(workspace, "TML103")] == levels


def test_a_request_may_empty_the_cache(workspace):
    workspace.write("app.py", f'{SETUP}@app.post("/")\ndef serve(x):\n    net(x)\n    torch.cuda.empty_cache()\n')
    assert findings(workspace, "TML403") == []


EMBEDDING = """\
import torch
def embed(encoder, images):
    rows = []
    for start in range(0, len(images), 64):
        rows.append(encoder(images[start : start + 64]).detach().cpu().numpy())
    return rows
"""


@pytest.mark.parametrize(
    ("call", "lines"),
    [
        ("net.eval()\nembed(net, data)", [5]),
        ("net.eval()\nwith torch.no_grad():\n    embed(net, data)", []),
        ("embed(torch.sigmoid, data)", []),
    ],
)
def test_a_caller_in_another_file_shows_what_a_loop_calls(workspace, call, lines):
    workspace.write("tools.py", EMBEDDING)
    workspace.write("main.py", f"{SETUP}from tools import embed\n{call}\n")
    assert [each["line"] for each in findings(workspace, "TML104") if each["path"] == "tools.py"] == lines


def test_a_caller_shows_the_model_that_a_sampler_hands_to_its_step(workspace):
    step = "def step(predict, x):\n    return x - predict(x)\n"
    loop = "def sample(denoiser, x):\n    for t in range(1000):\n        x = step(denoiser, x)\n    return x\n"
    workspace.write("tools.py", f"import torch\n{step}{loop}")
    for mode, lines in [("enable_grad", [6]), ("no_grad", [])]:
        workspace.write("main.py", f"{SETUP}import tools\nwith torch.{mode}():\n    print(tools.sample(net, noise))\n")
        assert [each["line"] for each in findings(workspace, "TML102")] == lines


def test_a_decoder_that_infers_with_grad_on_gets_one_warning(workspace):
    program = """
    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.head = nn.Linear(2, 2), nn.Linear(2, 2)
        def forward(self, x):
            return self.unroll(x)
        def unroll(self, x):
            frames = []
            for step in range(1000):
                x = self.cell(x)
                frames.append(self.head(x))
            return torch.stack(frames)
        def speak(self, x):
            self.eval()
            print(self.unroll(x))
    """
    workspace.write("train.py", SETUP + dedent(program))
    assert [(each["code"], each["level"]) for each in workspace.report()["findings"]] == [("TML104", "warning")]
