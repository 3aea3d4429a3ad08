"""The level follows the likely size and the evidence: each program comes in a slight form and a costly one."""

from textwrap import dedent

import pytest

SETUP = """\
import torch
from torch import nn
net = nn.Linear(2, 2).cuda()
optimizer = torch.optim.SGD(net.parameters())
loader = torch.utils.data.DataLoader(data)
"""

# The code, the program with a gap, then what fills the gap and the level on the marked line: slight first.
PAIRS = {
    "a rollout whose other results go to a learner": (
        "TML101",
        """
        def learn(learner):
            for update in range(updates):
                latents, actions = [], []
                for step in range(steps):
                    out = net(observe())
                    latents.append(out[:, :-2])  # here
                    actions.append(out[:, -2:]{})
                learner.improve(torch.cat(actions))
        """,
        ("", "note"),
        (".detach()", "error"),
    ),
    "an epoch's outputs in a script": (
        "TML303",
        """
        scores = []
        for epoch in range(epochs):
            {}
            for x in loader:
                out = net(x)
                out.sum().backward()
                optimizer.step()
                scores.append(out.detach())  # here
            print(torch.cat(scores).mean())
        """,
        ("scores = []", "note"),
        ("pass", "warning"),
    ),
    "a holder that only an option binds": (
        "TML404",
        """
        def step(options):
            with torch.no_grad():
                images = net(x)
                {}first = images[:8]
                del images  # here
                torch.cuda.empty_cache()
                print(net(x))
        """,
        ("if options.mixed: ", "note"),
        ("", "warning"),
    ),
    "a decoder's loop that training runs too": (
        "TML101",
        """
        class Decoder(nn.Module):
            def __init__(self):
                super().__init__()
                self.cell = nn.Linear(2, 2)
            def forward(self, x):
                return self.{}(x)
            def unroll(self, x):
                frames = []
                for step in range(1000):
                    frames.append(self.cell(x + step))  # here
                return torch.stack(frames)
            def speak(self, x):
                self.eval()
                print(self.unroll(x))
        """,
        ("unroll", None),
        ("cell", "error"),
    ),
    "a container inside Lightning's trainer": (
        "TML101",
        """
        import lightning
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net, self.losses = nn.Linear(2, 2), []
            def training_step(self, batch, index):
                loss = self.net(batch).sum()
                self.{}.append(loss)  # here
                return loss
        """,
        ("trainer.train_loop.running_loss", "note"),
        ("losses", "warning"),
    ),
    "a padding layer": (
        "TML101",
        """
        def pad_all():
            padded, layer = [], nn.{}
            for x in loader:
                padded.append(layer(x))  # here
            print(padded)
        """,
        ("ConstantPad1d((0, 2), 0)", None),
        ("Linear(2, 2)", "error"),
    ),
    "a class attribute called module": (
        "TML104",
        """
        class Block(nn.Module):
            pass
        class Stack(nn.Module):
            module = {}
            def forward(self, x):
                return self.layers(x)
            def score(self):
                self.eval()
                for x in loader:
                    print(self.module(x))  # here
        """,
        ("Block", None),
        ("nn.Linear(2, 2)", "warning"),
    ),
    "a loss whose model is out of sight": (
        "TML102",
        """
        def update(optimizer):
            total = 0
            for batch in loader:
                loss = (batch[0] - batch[1]).pow(2).mean()
                loss.backward()
                optimizer.step()
                total += loss{}  # here
        """,
        (".item()", None),
        ("", "warning"),
    ),
    "an epoch's outputs": (
        "TML303",
        """
        def train():
            scores = []
            for x in loader:
                out = net(x)
                out.sum().backward()
                optimizer.step()
                scores.append(out.detach())  # here
            print({})
        """,
        ("torch.cat(scores).mean()", "note"),
        ("len(scores)", "warning"),
    ),
    "outputs that are joined as training goes on": (
        "TML303",
        """
        def train():
            scores = []
            {}:
                out = net(x)
                out.sum().backward()
                optimizer.step()
                scores.append(out.detach())  # here
            print(torch.cat(scores))
        """,
        ("for x in loader", "note"),
        ("for step in range(1000000)", "warning"),
    ),
    "a retry with its lengths on the host": (
        "TML306",
        """
        def assign(x, lengths):
            try:
                return net(x, lengths)
            except torch.cuda.OutOfMemoryError:
                return net(x{}, lengths.cpu())  # here
        """,
        (".cpu()", None),
        ("[:4]", "warning"),
    ),
    "a loss through a model in evaluation mode": (
        "TML104",
        """
        def compare(model: nn.Module, image):
            model.eval()
            features = model(image)  # here
            return features{}
        """,
        (".square().mean()", None),
        ("", "note"),
    ),
    "a retry on the host": (
        "TML306",
        """
        def assign(x):
            try:
                out = net(x)
            except torch.cuda.OutOfMemoryError:
                piece = x{}
                out = net(piece)  # here
        """,
        (".cpu()", None),
        ("[:4]", "warning"),
    ),
    "a handler that reads the peak": (
        "TML306",
        """
        def measure(x):
            try:
                net(x)
                peak = {0}(x)
            except torch.cuda.OutOfMemoryError:
                peak = {0}(x)  # here
        """,
        ("torch.cuda.max_memory_allocated", None),
        ("net", "warning"),
    ),
    "a figure for each experiment": (
        "TML311",
        """
        import matplotlib.pyplot as plt
        for seed in seeds:
            model = {}
            model(x).sum().backward()
            plt.figure().savefig("loss.png")  # here
        """,
        ("nn.Linear(2, 2)", "note"),
        ("net", "warning"),
    ),
    "a classifier's scores": (
        "TML308",
        """
        for x, y in loader:
            scores = net(x)
            loss = nn.functional.cross_entropy(scores.view(-1, config.{}), y.view(-1))
            loss.backward()  # here
        """,
        ("num_labels", "note"),
        ("vocab_size", "warning"),
    ),
    "an image's colours": (
        "TML302",
        """
        kept = []
        with torch.no_grad():
            for x in loader:
                kept.append(net(x)[:, :{}])  # here
        """,
        ("3", "note"),
        ("8", "warning"),
    ),
    "the first of a batch, cut to its length": (
        "TML302",
        """
        kept = []
        with torch.no_grad():
            for x, length in loader:
                kept.append(net(x)[{}])  # here
        """,
        ("0, :, :length", "note"),
        (":, 0, :length", "error"),
    ),
    "a function that switches to evaluation": (
        "TML104",
        """
        def accuracy(model: nn.Module, x, judge):
            {}
            scores = model(x)  # here
            return judge(scores), scores
        """,
        ("model.train()", None),
        ("model.eval()", "note"),
    ),
    "an evaluation step out of sight": (
        "TML104",
        """
        def check(model, batch):
            model.eval()
            return model.{}(batch)  # here
        """,
        ("serialize", None),
        ("val_step", "note"),
    ),
    "features that go to the host": (
        "TML104",
        """
        from transformers import AutoModel
        encoder = AutoModel.from_pretrained(name)
        def features(tokens):
            hidden = encoder(tokens).last_hidden_state  # here
            return hidden{}
        """,
        ("", None),
        (".cpu()", "note"),
    ),
    "a sampling loop written by hand": (
        "TML103",
        """
        def unroll(model: nn.Module, x, steps):
            for t in {}:
                x = model(x, t)  # here
            return x
        """,
        ("range(steps)", None),
        ("reversed(range(steps))", "note"),
    ),
    "a model that an inner function runs": (
        "TML104",
        """
        class Experiment:
            def __init__(self):
                self.model = nn.Linear(2, 2)
            def _predict(self, x):
                def run():
                    return self.model(x)
                return run()
            def train(self):
                for x in loader:
                    self._predict(x).sum().backward()
            def test(self):
                self.model.eval()
                with torch.{}():
                    for x in loader:
                        print(self._predict(x).tolist())  # here
        """,
        ("no_grad", None),
        ("enable_grad", "warning"),
    ),
    "checkpoints that are listed for an average": (
        "TML305",
        """
        def average(paths):
            every = []
            for path in paths:
                every.append(torch.load(path{}))  # here
            return mean_of(every, every[0].keys())
        """,
        (', map_location="cpu"', None),
        ("", "note"),
    ),
    "a checkpoint that mmengine loads": (
        "TML305",
        """
        from mmengine.runner.checkpoint import _load_checkpoint
        def convert(path):
            saved = _load_checkpoint(path{})  # here
            rename(saved["state_dict"])
        """,
        (', "cpu"', None),
        ("", "note"),
    ),
    "a helper among torchvision's models": (
        "TML308",
        """
        import torchvision
        for number in range(stages):
            made = torchvision.models.{}(number)  # here
            net(x)
        """,
        ("_utils._make_divisible", None),
        ("get_model", "note"),
    ),
    "an entry of a dict of parameters": (
        "TML308",
        """
        class Table(nn.Module):
            def __init__(self):
                self.parts = nn.{}(parts)
            def forward(self):
                return self.parts["users"]
        class Trainer:
            def train(self):
                table = Table()
                for epoch in range(epochs):
                    self.best = table()  # here
        """,
        ("ParameterDict", None),
        ("ModuleDict", "note"),
    ),
    "a method that hands on what it was given at the start": (
        "TML101",
        """
        class Retriever(nn.Module):
            def __init__(self):
                self.index, self.encode = load_index(), nn.Linear(2, 2)
            def retrieve(self, x):
                return self.encode(x), self.index
        def evaluate(model):
            model.eval(); kept = []
            with torch.{}():
                for x in loader:
                    kept.append(model.retrieve(x))  # here
        """,
        ("no_grad", None),
        ("enable_grad", "error"),
    ),
    "a method that runs no layer": (
        "TML101",
        """
        class Scene(nn.Module):
            def __init__(self):
                self.place = nn.Linear(2, 2)
            def boxes(self, x):
                return {}(x)
        def render(scene):
            scene.eval(); kept = []
            for x in loader:
                kept.append(scene.boxes(x))  # here
        """,
        ("random_boxes", None),
        ("self.place", "error"),
    ),
    "a late entry of a model's results": (
        "TML101",
        """
        model, kept = build().eval(), []
        for x in loader:
            kept.append(model(x)[{}])  # here
        """,
        ("3", "note"),
        ("0", "error"),
    ),
    "a meter that asserts": (
        "TML102",
        """
        total = 0
        for x in loader:
            score = net(x).sum()
            assert {}
            total += score  # here
        """,
        ("not score.requires_grad", None),
        ("score.isfinite()", "error"),
    ),
    "devices that are mapped to the host": (
        "TML305",
        """
        saved = torch.load(path, map_location=dict(cuda0={}))  # here
        net.load_state_dict(saved["model"])
        for x in loader:
            net(x).sum().backward()
        """,
        ('"cpu"', "note"),
        ('"cuda:1"', "warning"),
    ),
    "plots of a few batches in each experiment": (
        "TML311",
        """
        import matplotlib.pyplot as plt
        for seed in range(runs):
            model = nn.Linear(2, 2)
            for x in loader:
                model(x).sum().backward()
            for number, x in enumerate(loader):
                if {}:
                    plt.figure().add_subplot().plot(model(x).tolist())  # here
        """,
        ("number % 20 == 0", None),
        ("True", "warning"),
    ),
    "a graph network's checkpoint": (
        "TML305",
        """
        import {}
        saved = torch.load(path)  # here
        net.load_state_dict(saved)
        for x in loader:
            net(x).sum().backward()
        """,
        ("torch_geometric", "note"),
        ("torchvision", "warning"),
    ),
    "layers that are picked by number": (
        "TML101",
        """
        def encode(parts, pieces):
            print([parts[{}].forward(piece) for number, piece in enumerate(pieces)])  # here
        """,
        ("number", None),
        ("0", "error"),
    ),
    "an epoch's scores": (
        "TML311",
        """
        def train():
            scores = []
            for x in loader:
                out = net(x)
                out.sum().backward()
                optimizer.step()
                scores.append(out.detach().cpu().numpy())  # here
            import numpy
            print({})
        """,
        ("numpy.concatenate(scores).mean()", None),
        ("len(scores)", "warning"),
    ),
    "a diffusion's sampling loop": (
        "TML103",
        """
        def sample(latents, scheduler):
            for t in scheduler.timesteps:
                latents = scheduler.step(net(latents), {}, latents).prev_sample  # here
            return latents
        """,
        ("0.1", None),
        ("t", "note"),
    ),
    "a pretrained model behind a function": (
        "TML104",
        """
        import transformers
        encoder = {}
        def embed(tokens):
            return encoder(tokens).mean(1).tolist()  # here
        """,
        ("nn.Linear(2, 2)", None),
        ("transformers.AutoModel.from_pretrained(name)", "warning"),
    ),
    "a pretrained model's loss, kept for later": (
        "TML104",
        """
        import transformers
        class Model:
            def __init__(self):
                self.net = transformers.AutoModelForCausalLM.from_pretrained(name)
            def compute(self, ids):
                {} = self.net(ids).loss  # here
        """,
        ("self.loss", None),
        ("loss", "warning"),
    ),
    "a step before the model": (
        "TML102",
        """
        def evaluate(model, normalize, batches):
            total = 0
            for x, y in batches:
                out = model(normalize(x.cuda()).float())
                total += torch.nn.functional.{}(out, y)  # here
            print(total)
        """,
        ("mse_loss", "note"),
        ("cross_entropy", "warning"),
    ),
    "a metric that is moved": (
        "TML102",
        """
        def score(measure, batches):
            measure.cuda()
            total = 0
            for a, b in batches:
                total += measure({}).mean()  # here
            print(total)
        """,
        ("a.cuda(), b.cuda()", "note"),
        ("a.cuda()", "warning"),
    ),
    "a scheduler's estimate of the image": (
        "TML104",
        """
        net.eval()
        for t in scheduler.timesteps:
            noise = net(latents)  # here
            {}(scheduler.step(noise, t, latents).pred_original_sample.sum())
        """,
        ("torch.autograd.backward", None),
        ("print", "warning"),
    ),
    "a step that is handed in": (
        "TML104",
        """
        def run(step, batches):
            for x, y in batches:
                print(step({}).item())  # here
        """,
        ("x.cuda(), y.cuda()", None),
        ("x.cuda()", "note"),
    ),
    "a helper that only casts": (
        "TML303",
        """
        def prepare(x):
            return x.to({})
        seen = []
        with torch.no_grad():
            for x in loader:
                x = prepare(x)
                print(net(x).sum().item())
                seen.append(x)  # here
        """,
        ("torch.float32", None),
        ("device", "note"),
    ),
    "a loss over a few crops": (
        "TML102",
        """
        def total_loss(crops):
            loss = 0
            for crop in {}:
                loss = loss + net(crop.cuda()).mean()  # here
            return loss
        """,
        ("crops", None),
        ("loader", "note"),
    ),
    "a helper of a loss that is named for inference": (
        "TML104",
        """
        def predict(x):
            return net(x)  # here
        def compute(x):
            {}(predict(x).mean())
        """,
        ("return ", None),
        ("writer.consume", "note"),
    ),
    "a hook's entry that is taken out": (
        "TML201",
        """
        latest = dict()
        def remember(layer, given, output):
            latest["top"] = output  # here
        net.register_forward_hook(remember)
        for x in loader:
            print(net(x).sum().item())
            {}
        """,
        ("latest.clear()", None),
        ("print(x)", "note"),
    ),
    "a checkpoint between two stages of training": (
        "TML305",
        """
        for x in loader:
            net(x).sum().backward()
        best = torch.load(path)  # here
        net.load_state_dict(best)
        {}
        """,
        ("for x in loader: print(net(x))", None),
        ("import lightning; lightning.Trainer().fit(net)", "warning"),
    ),
    "CLIP's image encoder": (
        "TML101",
        """
        import clip
        class Search:
            def __init__(self):
                self.model, self.prepare = clip.load("ViT-B/32")
            def build(self):
                features = []
                for x in loader:
                    features.append(self.model.encode_image(self.prepare(x)){})  # here
                print(torch.cat(features))
        """,
        (".detach()", None),
        ("", "error"),
    ),
    "one image through a model": (
        "TML104",
        """
        net.eval()
        print(net({}.cuda()))  # here
        """,
        ("torch.randn(1, 2)", None),
        ("read(path)", "note"),
    ),
    "a target network": (
        "TML104",
        """
        target = nn.Linear(2, 2).cuda()
        for x, y in loader:
            goal = target(y){}  # here
            (net(x) - goal.detach()).sum().backward()
            optimizer.step()
        """,
        (".detach()", None),
        ("", "note"),
    ),
    "a result that goes to unseen code": (
        "TML104",
        """
        def export(pieces):
            for x in pieces:
                writer.consume(net({}))  # here
        """,
        ("x", None),
        ("x.cuda()", "note"),
    ),
    "a named function under a caller that trains": (
        "TML104",
        """
        def {}(x):
            writer.consume(net(x))  # here
        def main():
            for x in loader:
                net(x).sum().backward()
            report(example); predict_one(example)
        """,
        ("report", None),
        ("predict_one", "note"),
    ),
    "a method whose layers are out of sight": (
        "TML104",
        """
        class Ranker(nn.Module):
            def rank(self, x):
                return torch.relu(table_of(self).look_up(x))
        ranker = build(); ranker.eval()
        for x in loader:
            scores = ranker.rank(x.cuda())  # here
            with torch.no_grad():
                print(net({}))
        """,
        ("scores", None),
        ("x", "note"),
    ),
    "the second of two models": (
        "TML104",
        """
        def evaluate(first, second):
            first.eval(); second.eval()
            for x in loader:
                features = first(x)
                print(second(x).sum().item(), features.sum().item())  # here
        teacher = nn.Linear(2, 2)
        {}
        def main():
            evaluate(teacher, net)
        """,
        ("print(teacher)", None),
        ("teacher.requires_grad_(False)", "warning"),
    ),
    "a store that the caller switches off": (
        "TML104",
        """
        def evaluate(keep):
            net.eval(); kept = []
            for x in loader:
                out = net(x)  # here
                if keep:
                    kept.append(out)
        evaluate({})
        """,
        ("True", None),
        ("False", "warning"),
    ),
    "batches made by hand": (
        "TML101",
        """
        pending, vectors = [], []
        for text in texts:
            pending.append(text)
            if len(pending) == 32:
                vectors.append(net(tokenize(pending).cuda()))  # here
                {}
        """,
        ("print(pending)", "note"),
        ("pending = []", "error"),
    ),
    "an output with an entry added": (
        "TML101",
        """
        model, kept = build().eval(), []
        for x in loader:
            out = model(x)
            out["loss"] = {}
            kept.append(out)  # here
        """,
        ('out["loss"].detach()', None),
        ("x", "error"),
    ),
    "a hook's entry": (
        "TML201",
        """
        latest = dict()
        def remember(layer, given, output):
            latest["top"] = output{}  # here
        net.register_forward_hook(remember)
        for x in loader:
            print(net(x).sum().item())
        """,
        (".detach()", None),
        ("", "note"),
    ),
    "inputs that are gathered": (
        "TML303",
        """
        seen = []
        with torch.no_grad():
            for x, y in loader:
                x, y = x.cuda(), y.cuda()
                print(net(x).sum().item())
                seen.append({})  # here
        """,
        ("y", None),
        ("x", "note"),
    ),
    "a second result that is gathered": (
        "TML303",
        """
        model, seen = build().eval(), []
        with torch.no_grad():
            for x in loader:
                _, features = model(x.cuda())
                seen.append(features)  # here
        print({}(seen))
        """,
        ("sum", None),
        ("torch.cat", "note"),
    ),
    "a file that no model is restored from": (
        "TML305",
        """
        saved = torch.load(path)  # here
        torch.save(saved[{}], other)
        """,
        ('"class_weights"', None),
        ('"model_state"', "note"),
    ),
    "weights that are picked by name": (
        "TML305",
        """
        saved = torch.load(path{})  # here
        weights = net.state_dict()
        weights.update(pick(saved.items()))
        net.load_state_dict(weights)
        """,
        (', map_location="cpu"', None),
        ("", "note"),
    ),
    "the best weights, for a last test": (
        "TML305",
        """
        for x in loader:
            {}
        best = torch.load(path)  # here
        net.load_state_dict(best)
        with torch.no_grad():
            for x in loader:
                print(net(x))
        """,
        ("net(x).sum().backward()", None),
        ("print(x)", "warning"),
    ),
    "an agent's state": (
        "TML103",
        """
        cell, state = nn.GRUCell(2, 2), None
        for episode in range(episodes):
            {}
            while playing():
                state = cell(observation, state)  # here
                observation, reward, done, info = env.step(state.argmax().item())
        """,
        ("state = torch.zeros(2)", None),
        ("print(episode)", "error"),
    ),
    "a rollout": (
        "TML101",
        """
        critic, values = nn.Linear(2, 1), []
        for update in range(updates):
            scores = []
            for x in rollout():
                scores.append(net(x.cuda()))
                values.append(critic(x))  # here
            torch.stack(scores).sum().backward()
            optimizer.step()
            {}
        """,
        ("values.clear()", "note"),
        ("print(update)", "error"),
    ),
    "a method without tensors": (
        "TML104",
        """
        model = build()
        for epoch in range(epochs):
            model.eval()
            shown = {}  # here
            print(shown.sum().item())
            model.train()
            for x in loader:
                model(x).sum().backward()
        """,
        ("model.init_hidden(32)", None),
        ("model(torch.randn(32, 2))", "warning"),
    ),
    "an output without a gradient": (
        "TML106",
        """
        class Pool(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                counts = torch.exp(x)
                ctx.counts = counts  # here
                {}
                return x * 2, counts
        """,
        ("ctx.mark_non_differentiable(counts)", "note"),
        ("pass", "error"),
    ),
    "a single channel": (
        "TML302",
        """
        kept = []
        with torch.no_grad():
            for x in loader:
                kept.append({})  # here
        """,
        ("net(x)[0, 0, :]", None),
        ("net(x)[0, -1, :]", "error"),
    ),
    "an image or a sequence": (
        "TML302",
        """
        kept = []
        with torch.no_grad():
            for x in loader:
                kept.append({})  # here
        """,
        ("net(x)[:, 0, :, :]", None),
        ("net(x)[:, 0, :]", "error"),
    ),
    "a named sequence": (
        "TML302",
        """
        model, kept = build().eval(), []
        with torch.no_grad():
            for x in loader:
                kept.append({}[0, 0])  # here
        """,
        ("model(x).waveform", None),
        ("model(x).last_hidden_state", "error"),
    ),
    "a model from the hub": (
        "TML302",
        """
        from transformers import AutoModel
        model, kept = {}(name).eval(), []
        with torch.no_grad():
            for x in loader:
                kept.append(model(x)[0][0, 0, :])  # here
        """,
        ("build", None),
        ("AutoModel.from_pretrained", "error"),
    ),
    "an entry that is replaced": (
        "TML303",
        """
        states = [None] * chunks
        for x in loader:
            for i in range(chunks):
                out = net({})
                states[i] = out.detach()  # here
                out.sum().backward()
        """,
        ("x + states[i]", None),
        ("x + i", "warning"),
    ),
    "outputs for one batch": (
        "TML303",
        """
        @torch.no_grad()
        def show():
            results = []
            for x in loader:
                {}
                for style in styles():
                    results.append(net(x + style))  # here
                save(torch.cat(results))
        """,
        ("results = []", None),
        ("pass", "note"),
    ),
    "a sample of the steps": (
        "TML303",
        """
        kept = []
        with torch.no_grad():
            for i, x in enumerate(loader):
                out = net(x)
                if {}:
                    kept.append(out)  # here
        """,
        ("i % 100 == 0", None),
        ("wanted(x)", "note"),
    ),
    "concatenating on the host": (
        "TML304",
        """
        outputs = torch.empty(0)
        with torch.no_grad():
            for x in loader:
                outputs = torch.cat([outputs, {}])  # here
        """,
        ("net(x).cpu()", "note"),
        ("net(x)", "warning"),
    ),
    "labels beside outputs": (
        "TML304",
        """
        outputs = labels = torch.empty(0)
        with torch.no_grad():
            for x, y in loader:
                labels = torch.cat([labels, y])  # here
                {}
        """,
        ("outputs = torch.cat([outputs, net(x)])", None),
        ("print(net(x))", "note"),
    ),
    "a model built again": (
        "TML308",
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = nn.Linear(2, 2)
        {}
        for path in checkpoints():
            model = Net().cuda()  # here
            model.load_state_dict(torch.load(path, map_location="cpu"))
            print(model(x))
        """,
        ("pass", None),
        ("torch.distributed.init_process_group()", "note"),
    ),
    "emptying the cache in evaluation": (
        "TML403",
        """
        for x in loader:
            out = net(x).sum()
            {}
            torch.cuda.empty_cache()  # here
        """,
        ("print(out.item())", "note"),
        ("out.backward()", "warning"),
    ),
    "listed steps": (
        "TML403",
        """
        for step in range(steps):
            net(draw()).sum().backward()
            optimizer.step()
            if step {} chosen:
                torch.cuda.empty_cache()  # here
        """,
        ("in", None),
        ("not in", "warning"),
    ),
    "a frozen metric": (
        "TML101",
        """
        class Features(nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = nn.Linear(2, 2)
                for parameter in self.parameters():
                    parameter.requires_grad = False
        class Distance(nn.Module):
            def __init__(self):
                super().__init__()
                self.features, self.scale = Features(), {}
        distance, kept = Distance(), []
        for x in loader:
            kept.append(distance(x))  # here
        """,
        ("load_scale()", "note"),
        ("nn.Conv2d(256, 256, 3)", "error"),
    ),
    "another part of something unknown": (
        "TML101",
        """
        kept = []
        for x in loader:
            losses = compute(x) / 4
            losses.total.backward()
            kept.append(losses.{})  # here
        """,
        ("for_the_log", None),
        ("total", "warning"),
    ),
    "a setting on the context": (
        "TML106",
        """
        class Convolve(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, stride):
                ctx.kept = {}  # here
                return x * 2
        """,
        ("torch.nn.modules.utils._pair(stride)", None),
        ("torch.exp(x)", "note"),
    ),
    "a single column": (
        "TML302",
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = {}
        model, kept = Net(), []
        with torch.no_grad():
            for x in loader:
                kept.append(model(x).numpy()[:, 0])  # here
        """,
        ("nn.Linear(8, 1)", None),
        ("nn.Embedding(8, 8)", "error"),
    ),
    "a second backward pass": (
        "TML308",
        """
        for x, y in loader:
            logits = net(x)
            loss = nn.functional.cross_entropy(logits.view(-1, 2), y)
            {}
            (loss + penalty()).backward()  # here
        """,
        ("loss.backward(retain_graph=True)", None),
        ("pass", "warning"),
    ),
    "a transform for each setting": (
        "TML312",
        """
        import torchaudio
        class Clips(torch.utils.data.Dataset):
            def __init__(self):
                self.made = dict()
            def __getitem__(self, index):
                key = self.keys[index]
                if key not in self.made:
                    self.made[key] = torchaudio.{}(key)  # here
        torch.utils.data.DataLoader(Clips(), num_workers=4)
        """,
        ("transforms.Resample", None),
        ("load", "warning"),
    ),
    "a sample that is written back": (
        "TML312",
        """
        class Texts(torch.utils.data.Dataset):
            def __init__(self, count):
                self.tokens = [None] * count
            def __getitem__(self, index):
                tokens = self.tokens[index]
                if {}:
                    self.tokens[index] = padded(index)  # here
        torch.utils.data.DataLoader(Texts(8), num_workers=4)
        """,
        ("tokens.shape[0] < 77", None),
        ("tokens is None", "warning"),
    ),
    "a module without weights": (
        "TML104",
        """
        class Smooth(nn.Module):
            def forward(self, x):
                return {}
        smooth = Smooth().eval()
        for x in loader:
            print(smooth(prepare(x)))  # here
        """,
        ("torch.sort(x)[0] * 2", None),
        ("self.layer(x)", "warning"),
    ),
    "a method that was not followed": (
        "TML104",
        """
        class Depth(nn.Module):
            @torch.no_grad()
            def estimate(self, x): ...
        class Normals(nn.Module):
            {}
            def estimate(self, x): ...
        model = build().eval()
        for x in loader:
            print(model.estimate(x))  # here
        """,
        ("@torch.inference_mode()", None),
        ("pass", "note"),
    ),
    "a volatile input": (
        "TML104",
        """
        net.eval()
        for x in loader:
            if use_cuda:
                x = x.cuda()
            print(net(torch.autograd.Variable(x{})))  # here
        """,
        (", volatile=True", None),
        ("", "warning"),
    ),
    "a list of a library's base class": (
        "TML303",
        """
        from library import Logger
        class Log(Logger):
            def __init__(self):
                {}
        log = Log()
        for x in loader:
            out = net(x)
            out.sum().backward()
            log.rows.append(out.detach().cpu())  # here
        """,
        ("super().__init__()", None),
        ("self.rows = []", "warning"),
    ),
    "a loop over optimizers": (
        "TML102",
        """
        for x in loader:
            total = 0
            for i in range(count):
                loss = net(x).sum()
                loss.backward()
                {}.step()
                total += loss  # here
        """,
        ("optimizers[i]", None),
        ("optimizer", "warning"),
    ),
    "a hook for calibration": (
        "TML102",
        """
        def watch(layer):
            total = torch.zeros(2)
            def hook(module, inputs):
                total.add_(inputs[0].sum(dim=0))  # here
            return layer.register_forward_pre_hook(hook)
        def calibrate(jobs):
            torch.set_grad_enabled({})
            jobs.put(watch)
        """,
        ("False", None),
        ("True", "warning"),
    ),
    "a function that nothing calls": (
        "TML101",
        """
        def unused():
            kept = []
            for x in loader:
                kept.append(net(x))  # here
        {}
            main()
        """,
        ("with torch.no_grad():", "note"),
        ("@torch.no_grad()\ndef evaluate():", "error"),
    ),
    "a note in a function that nothing calls": (
        "TML101",
        """
        def unused(xs):
            kept = []
            for i in range(3):
                kept.append(net(xs[i]))  # here
            print(kept)
        with torch.{}():
            main()
        """,
        ("no_grad", None),
        ("autocast", "note"),
    ),
    "a plain class with a forward": (
        "TML104",
        """
        class Blur({}):
            def forward(self, x): ...
        operator = registry.build(name)
        for x in loader:
            print(operator.forward(x))  # here
        """,
        ("", "note"),
        ("nn.Module", "warning"),
    ),
    "the head of a model from the hub": (
        "TML308",
        """
        import transformers
        model = transformers.AutoModelFor{}.from_pretrained(name)
        for batch in loader:
            outputs = model(**batch)
            loss = outputs.loss
            loss.backward()  # here
        """,
        ("SequenceClassification", None),
        ("CausalLM", "note"),
    ),
    "a cache on request": (
        "TML312",
        """
        class Images(torch.utils.data.Dataset):
            def __init__(self):
                self.seen = dict()
            def __getitem__(self, index):
                image = read(index)
                if {}:
                    self.seen[index] = image  # here
        torch.utils.data.DataLoader(Images(), num_workers=4)
        """,
        ("self.use_cache", "note"),
        ("self.is_training", "warning"),
    ),
    "a hook's entry that is replaced": (
        "TML201",
        """
        class Recorder:
            def __init__(self):
                self.model, self.outputs = nn.Linear(2, 2), make_table()
            def watch(self):
                def record(module, inputs, output):
                    self.outputs["block"].append(output)  # here
                self.handle = self.model.register_forward_hook(record)
            def start_again(self):
                for key in self.keys:
                    self.{}[key] = []
        """,
        ("outputs", "note"),
        ("others", "warning"),
    ),
    "a counter with a limit": (
        "TML304",
        """
        recent, stage = torch.empty(0), first_stage()
        with torch.no_grad():
            for x in loader:
                if stage < 3:
                    recent = torch.cat([recent, net(x)])  # here
                    {} = stage + 1
        """,
        ("stage", None),
        ("shown", "warning"),
    ),
    "a model sent to the host": (
        "TML404",
        """
        def score():
            oracle = nn.Linear(2, 2).cuda()
            chosen = oracle
            oracle.to(torch.device("{}"))
            del oracle  # here
            torch.cuda.empty_cache()
            net(x)
        """,
        ("cpu", None),
        ("cuda", "warning"),
    ),
    "a block of a caller": (
        "TML101",
        """
        def work(rank):
            kept = []
            for x in loader:
                kept.append(net(x))  # here
        def main(jobs):
            with torch.no_grad():
                net.weight.zero_()
            {}jobs.put(work)
        """,
        ("    ", "note"),
        ("", "error"),
    ),
    "an agent that sees pixels": (
        "TML103",
        """
        encoder, cell = nn.{}(3, 2, 1), nn.GRUCell(2, 2)
        for episode in range(episodes):
            state = torch.zeros(2)
            while playing():
                state = cell(encoder(observation), state)  # here
                observation, reward, done, info = env.step(state.argmax().item())
        """,
        ("Linear", None),
        ("Conv2d", "error"),
    ),
    "beside an inner function that restores": (
        "TML305",
        """
        def resume(path):
            def restore(weights):
                net.load_state_dict(weights)
            loaded = torch.load(path)  # here
            schedule(restore, {})
        """,
        ("others()", None),
        ("loaded", "note"),
    ),
    "a second pass after a whole output": (
        "TML308",
        """
        import transformers
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
        for batch in loader:
            outputs = model(**batch)
            loss = outputs.loss
            {}
            (loss + penalty()).backward()  # here
        """,
        ("loss.backward(retain_graph=True)", None),
        ("pass", "note"),
    ),
    "predictions on the host": (
        "TML303",
        """
        import lightning
        class Collector(lightning.Callback):
            def __init__(self):
                self.kept = []
            def on_predict_batch_end(self, trainer, module, outputs, batch, index):
                self.kept.append({})  # here
        """,
        ("outputs.cpu()", None),
        ("outputs", "note"),
    ),
    "afresh in both branches": (
        "TML304",
        """
        with torch.no_grad():
            for x in loader:
                if labelled():
                    both = net(x)
                else:
                    {} = net(x * 0)
                both = torch.cat([both, net(x + 1)])  # here
        """,
        ("both", None),
        ("other", "warning"),
    ),
    "doubled for guidance": (
        "TML304",
        """
        mask = torch.ones(8)
        with torch.no_grad():
            for x in loader:
                out = net(x)
                mask = torch.cat([mask, {}])  # here
        """,
        ("mask", None),
        ("out", "warning"),
    ),
    "predictions or features": (
        "TML304",
        """
        kept = torch.empty(0)
        with torch.no_grad():
            for x in loader:
                out = net(x)
                print(torch.{}(out, -1))
                kept = torch.cat([kept, out])  # here
        """,
        ("argmax", "note"),
        ("norm", "warning"),
    ),
    "an option for low memory": (
        "TML403",
        """
        for x in loader:
            net(x).sum().backward()
            optimizer.step()
            if options.{}:
                torch.cuda.empty_cache()  # here
        """,
        ("low_gpu_mem", None),
        ("use_gpu", "warning"),
    ),
    "one figure for good": (
        "TML311",
        """
        import matplotlib.pyplot as plt
        for x in loader:
            net(x).sum().backward()
            if not viewer.image:
                plt.figure()  # here
                viewer.{} = plt.imshow(x)
        """,
        ("image", None),
        ("latest", "warning"),
    ),
    "a constant that is reshaped": (
        "TML104",
        """
        class Normalise(nn.Module):
            def forward(self, x):
                return x - self.mean.{}(x.shape)
        normalise = Normalise().eval()
        for x in loader:
            print(normalise(prepare(x)))  # here
        """,
        ("expand", None),
        ("forward", "warning"),
    ),
    "an optimizer that may be absent": (
        "TML305",
        """
        def restore(path, optimizer):
            saved = torch.load(path, map_location="cuda")  # here
            net.load_state_dict(saved["net"])
            if {}:
                optimizer.load_state_dict(saved["optimizer"])
        """,
        ("'optimizer' in saved", None),
        ("optimizer is not None", "note"),
    ),
    "a figure for each epoch": (
        "TML101",
        """
        model, history = build().train(), []
        for epoch in range(epochs):
            for x in loader:
                model(x).sum().backward()
            score, figures = model(held_out)
            history.append({})  # here
        """,
        ("figures.item()", None),
        ("figures", "note"),
    ),
    "a layer moved to the host": (
        "TML404",
        """
        def prune():
            layer = nn.Linear(2, 2).cuda()
            chosen = layer
            print({})
            del layer  # here
            torch.cuda.empty_cache()
            net(x)
        """,
        ("layer.cpu()", None),
        ("layer.weight", "warning"),
    ),
    "weights that a test picks for training": (
        "TML102",
        """
        def tune(model, chosen):
            total = 0
            for name, weight in model.named_parameters():
                weight.requires_grad = {}
            model.eval()
            for x in loader:
                total += model(x).mean()  # here
            print(total)
        """,
        ("False", None),
        ("name in chosen", "error"),
    ),
    "three tensors that go into one call": (
        "TML104",
        """
        def score(run):
            for tokens, mask, segments in loader:
                result = run(tokens.cuda(), mask.cuda(), segments.cuda())  # here
                print(result.{})
        """,
        ("detach()", None),
        ("argmax(1)", "warning"),
    ),
    "a second pass in a training step": (
        "TML104",
        """
        head = nn.Linear(2, 2)
        for x, y in loader:
            features = net(x)
            other = head({})  # here
            print(other.max().item())
            features.sum().backward()
            optimizer.step()
        """,
        ("features", None),
        ("y", "note"),
    ),
    "a forward that is given nothing": (
        "TML104",
        """
        masks = nn.Module()
        for x, y in loader:
            mask = masks.forward({})  # here
            net(x).sum().backward()
        """,
        ("training=True", None),
        ("y", "note"),
    ),
    "a loss for each sample": (
        "TML303",
        """
        kept = []
        with torch.no_grad():
            for x, y in loader:
                kept.append(nn.functional.{}(net(x.cuda()), y, reduction="none"))  # here
        torch.cat(kept)
        """,
        ("cross_entropy", None),
        ("mse_loss", "note"),
    ),
    "a parameter that was only just made": (
        "TML301",
        """
        for x in loader:
            out = net(x)
            direction = nn.Parameter(torch.randn(2), requires_grad={})
            direction.data = direction.data / 2  # here
        """,
        ("False", None),
        ("True", "note"),
    ),
    "a model that is loaded again": (
        "TML308",
        """
        from transformers import AutoModel
        for path in paths:
            model = AutoModel.from_pretrained(path{})  # here
            model.to(device)
            model(x)
        """,
        ("", None),
        (", device_map='auto'", "warning"),
    ),
    "weights that are restored before the model is moved": (
        "TML305",
        """
        model = nn.Linear(2, 2)
        {}
        model.load_state_dict(torch.load(path, map_location="cuda"))  # here
        model.cuda()
        """,
        ("pass", None),
        ("model.cuda()", "note"),
    ),
    "a number of either type": (
        "TML102",
        """
        total = 0
        for x in loader:
            value = net(x).sum()
            if type(value) == float or {}:
                total += value  # here
        """,
        ("type(value) == int", None),
        ("value > 0", "error"),
    ),
    "a count with a default": (
        "TML102",
        """
        class Meter:
            def update(self, value, count{}):
                self.count += value.detach().sum() * count  # here
        """,
        ("=1", None),
        ("", "note"),
    ),
    "weights that a setting freezes": (
        "TML101",
        """
        kept = []
        for name, weight in net.named_parameters():
            weight.requires_grad = {} == "head"
        for x in loader:
            kept.append(net(x))  # here
        """,
        ("options.mode", None),
        ("name", "error"),
    ),
    "a model that is converted after loading": (
        "TML308",
        """
        from transformers import AutoModel
        for path in paths:
            model = AutoModel.from_pretrained(path)  # here
            model.to({})
            model(x)
        """,
        ("'cuda'", None),
        ("torch.bfloat16", "warning"),
    ),
    "a teacher that is a global": (
        "TML104",
        """
        teacher = nn.Linear(2, 2).eval()
        everything = torch.optim.SGD([*net.parameters(), *teacher.parameters()])
        def train():
            for x in loader:
                target = teacher(x)  # here
                (net(x) - target).sum().backward()
                {}.step()
        """,
        ("everything", None),
        ("optimizer", "warning"),
    ),
    "a copy that the loss goes through": (
        "TML104",
        """
        import copy
        target = copy.deepcopy(net){}
        for x, later in loader:
            goal = target(later)  # here
            (net(x) - goal).sum().backward()
            optimizer.step()
        """,
        (".requires_grad_(False)", None),
        ("", "note"),
    ),
    "CLIP's features": (
        "TML101",
        """
        import clip
        model, prepare = clip.load("ViT-B/32")
        model.requires_grad_({})
        index = dict()
        for path in paths:
            index[path] = model.encode_image(prepare(path)).cpu()  # here
        """,
        ("False", None),
        ("True", "error"),
    ),
    "a record that is summed": (
        "TML102",
        """
        class Totals:
            def __init__(self, loss):
                self.loss = loss
            def __add__(self, other):
                return Totals(self.loss + other.loss)
        totals = Totals(0)
        for x in loader:
            totals += Totals(net(x).sum(){})  # here
        """,
        (".item()", None),
        ("", "error"),
    ),
    "copies of the weights": (
        "TML303",
        """
        import copy
        history = []
        for epoch in range({}):
            for x in loader:
                net(x).sum().backward()
            history.append(copy.deepcopy(net.state_dict()))  # here
        """,
        ("5", None),
        ("200", "note"),
    ),
    "a score that is kept now and then": (
        "TML104",
        """
        net.eval()
        best = dict()
        for name, x in loader:
            with torch.{}():
                score = net(x).mean()  # here
            if name not in best or score > best[name]:
                best[name] = score
        """,
        ("no_grad", None),
        ("enable_grad", "warning"),
    ),
    "a column that a model is applied to": (
        "TML101",
        """
        import pandas
        def embed(text):
            return net(encode(text)){}
        table = pandas.read_csv(path)
        table["vector"] = table["text"].apply(embed)  # here
        """,
        (".tolist()", None),
        (".cpu()", "error"),
    ),
    "a data set that a model is mapped over": (
        "TML104",
        """
        def embed(batch):
            with torch.{}():
                return dict(vector=net(batch["tokens"]).cpu())  # here
        embedded = rows.map(embed, batched=True)
        """,
        ("no_grad", None),
        ("enable_grad", "warning"),
    ),
    "an attribute where a variable would do": (
        "TML101",
        """
        class Attention(nn.Module):
            def __init__(self):
                self.project = nn.Linear(2, 2)
            def forward(self, x):
                self.weights = self.project(x).softmax(-1)  # here
                return self.weights @ x
        layer = Attention()
        for x in loader:
            layer(x).sum().backward()
            {}
        """,
        ("plot(layer.weights)", None),
        ("optimizer.step()", "note"),
    ),
    "a checkpoint whose entries are taken out as they are restored": (
        "TML305",
        """
        saved = torch.load(path)  # here
        net.load_state_dict(saved.{0}("model"))
        optimizer.load_state_dict(saved.{0}("optimizer"))
        for x in loader:
            net(x).sum().backward()
        """,
        ("pop", None),
        ("get", "warning"),
    ),
    "a criterion that is made of other modules": (
        "TML104",
        """
        class Term(nn.Module):
            def __init__(self):
                self.scale = {}
            def forward(self, x):
                return (x * self.scale).mean()
        class Criterion(nn.Module):
            def __init__(self):
                self.term = Term()
            def forward(self, x):
                return self.term(x) + 1
        criterion = Criterion()
        for x in loader:
            with torch.no_grad():
                out = net(x)
            print(criterion(out).item())  # here
        """,
        ("2.0", None),
        ("nn.Parameter(torch.ones(2))", "warning"),
    ),
    "a model from a registry that may need grad for its own result": (
        "TML104",
        """
        class Surface(nn.Module):
            def __init__(self):
                self.distance = nn.Linear(3, 1)
            def forward(self, x):
                x.requires_grad_(True)
                return {}(self.distance(x).sum(), x)
        model = registry[name]()
        model.eval()
        for x in loader:
            print(model(x))  # here
        """,
        ("torch.autograd.grad", "note"),
        ("torch.add", "warning"),
    ),
    "a cheaper way to the same result in the handler": (
        "TML306",
        """
        def in_tiles(x):
            return torch.cat([net(tile) for tile in x.split(4)])
        def blank(x):
            return None
        def decode(x):
            try:
                out = net(x)
            except torch.cuda.OutOfMemoryError:
                out = {}(x)  # here
            return out
        """,
        ("blank", None),
        ("in_tiles", "warning"),
    ),
    "a checkpoint that each of several trainings starts from": (
        "TML305",
        """
        start = torch.load(path)  # here
        net.load_state_dict(start)
        for x in loader:
            net(x).sum().backward()
        for task in tasks:
            {}
            for x in task:
                net(x).sum().backward()
        """,
        ("net.load_state_dict(start)", None),
        ("print(task)", "warning"),
    ),
}
FORMS = {
    f"{name}, {form}": (code, dedent(program).format(filling), level)
    for name, (code, program, *both) in PAIRS.items()
    for form, (filling, level) in zip(("slight", "costly"), both, strict=True)
}


def findings(workspace, code, *flags):
    report = workspace.report("--select", code, *flags)
    assert not report["errors"]
    return report["findings"]


@pytest.mark.parametrize(("code", "program", "level"), FORMS.values(), ids=FORMS)
def test_the_level_on_the_marked_line(workspace, code, program, level):
    text = SETUP + program
    workspace.write("train.py", text)
    line = text[: text.index("# here")].count("\n") + 1
    assert [each["level"] for each in findings(workspace, code) if each["line"] == line] == [level] * bool(level)


def test_a_loop_on_an_old_torch_gets_one_warning_and_all_its_fixes(workspace):
    step = "for x in loader:\n    net(x).sum().backward()\n    optimizer.step()\n"
    path = workspace.write("train.py", f"{SETUP}{step}    optimizer.zero_grad()\n    net.zero_grad()\n")
    assert [each["line"] for each in findings(workspace, "TML401", "--torch-version", "1.13")] == [9]
    workspace.run("check", "--torch-version", "1.13", "--fix", "--unsafe-fixes")
    assert path.read_text().count("set_to_none=True") == 2


@pytest.mark.parametrize(("given", "levels"), [("[pose, shift]", []), ("net.parameters()", ["warning"])])
def test_on_an_old_torch_the_level_follows_what_the_optimizer_is_given(workspace, given, levels):
    step = "for x in loader:\n    optimizer.zero_grad()\n    net(x).sum().backward()\n    optimizer.step()\n"
    workspace.write("train.py", f"{SETUP}pose, shift = start()\noptimizer = torch.optim.Adam({given})\n{step}")
    assert [each["level"] for each in findings(workspace, "TML401", "--torch-version", "1.13")] == levels


@pytest.mark.parametrize(
    ("step", "levels"),
    [
        ("net(x).sum().backward()", ["warning"]),
        ("for piece in range(pieces): net(x).sum().backward()", []),
    ],
)
def test_on_an_old_torch_accumulated_gradients_are_there_anyway(workspace, step, levels):
    workspace.write(
        "train.py", f"{SETUP}for x in loader:\n    {step}\n    optimizer.step()\n    optimizer.zero_grad()\n"
    )
    assert [each["level"] for each in findings(workspace, "TML401", "--torch-version", "1.13")] == levels


def test_a_helper_that_training_shares_is_not_told_to_turn_grad_off(workspace):
    text = f"""{SETUP}
def score(x):
    return net(x).sum()
def validate():
    net.eval()
    for x in loader:
        print(score(x).item())
def train():
    for x in loader:
        score(x).backward()
    validate()
"""
    workspace.write("train.py", text)
    [found] = findings(workspace, "TML104")
    assert "print(score" in text.splitlines()[found["line"] - 1]


def test_a_base_classs_loop_and_the_method_that_fills_it_in_are_both_reported(workspace):
    workspace.write(
        "base.py",
        "import torch\nclass Base:\n    def test(self, data):\n"
        "        for x in torch.utils.data.DataLoader(data):\n            print(self.predict(x))\n",
    )
    workspace.write(
        "ranker.py",
        "import torch\nfrom base import Base\nclass Ranker(Base):\n    def __init__(self):\n"
        "        self.net = torch.nn.Linear(2, 2)\n    def predict(self, x):\n        return self.net(x).tolist()\n",
    )
    assert workspace.found("--select", "TML104") == [("base.py", 5, "TML104"), ("ranker.py", 7, "TML104")]


@pytest.mark.parametrize(("call", "level"), [("print(options)", "note"), ("resume(options.path)", "warning")])
def test_a_function_that_no_script_calls_gets_a_note_on_its_checkpoint(workspace, call, level):
    body = "    saved = torch.load(path)\n    net.load_state_dict(saved)\n    for x in loader: net(x).backward()\n"
    workspace.write("tools.py", f"{SETUP}def resume(path):\n{body}")
    workspace.write("main.py", f"from tools import *\noptions = parser.parse_args()\n{call}\n")
    assert [each["level"] for each in findings(workspace, "TML305")] == [level]


@pytest.mark.parametrize(("before", "after", "count"), [("fit(net)", "", 0), ("", "fit(net)", 1)])
def test_weights_that_are_loaded_after_another_files_training_are_left_alone(workspace, before, after, count):
    padding = "    print(len(str(1 + 2)))\n" * 400
    workspace.write("loop.py", f"def fit(net):\n{padding}    for x in data:\n        net(x).backward()\n")
    test = "best = torch.load(path)\nnet.load_state_dict(best)\nfor x in loader:\n    print(net(x))\n"
    workspace.write("main.py", f"{SETUP}from loop import fit\n{before}\n{test}{after}\n")
    assert len(findings(workspace, "TML305")) == count


def test_a_step_that_trains_only_with_an_optimizer_is_not_told_to_turn_grad_off(workspace):
    text = f"""{SETUP}
def loss_of(x):
    return net(x).sum()
def step(x, optimizer):
    loss = loss_of(x)
    if optimizer is not None:
        loss.backward()
    return loss.item()
def validate():
    net.eval()
    for x in loader:
        print(step(x, None))
"""
    workspace.write("train.py", text)
    [found] = findings(workspace, "TML104")
    assert "print(step" in text.splitlines()[found["line"] - 1]
