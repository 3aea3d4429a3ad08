"""Ways in which people commonly write a leak, each beside the correct form of the same program."""

from textwrap import dedent

import pytest

from tests.analysis.test_sizes import SETUP, findings

# The code, the program with a gap, the correct filling, the leaking one, and its level on the marked line.
SHAPES = {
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
