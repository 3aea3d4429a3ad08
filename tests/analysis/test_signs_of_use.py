"""What the use of an unknown value shows about it, each beside a form that shows nothing."""

from textwrap import dedent

import pytest

from tests.analysis.test_everyday_shapes import on_the_marked_line
from tests.analysis.test_look_alikes import levels

# The code, the program with a gap, then what fills the gap and the level on the marked line.
SIGNS = {
    "the denoiser of a pipeline of unknown class": (
        "TML104",
        """
        def generate(pipe, latents, text):
            pipe.scheduler.set_timesteps(50)
            for t in pipe.scheduler.timesteps:
                given = pipe.scheduler.scale_model_input(latents, t)
                noise = pipe.denoiser(given, t, text)[0]  # here
                latents = {}
            return pipe.finish(latents)
        """,
        ("pipe.solver.advance(noise, t, latents)", None),
        ("pipe.scheduler.step(noise, t, latents).prev_sample", "note"),
    ),
    "what is given a tokenizer's tensors": (
        "TML104",
        """
        def reward(model, tokenizer, texts):
            batch = tokenizer(texts, return_tensors="{}")
            return model(**batch)[0].tolist()  # here
        """,
        ("np", None),
        ("pt", "note"),
    ),
    "what is given token ids by name": (
        "TML104",
        """
        def rate(model, ids, earlier):
            return model(input_ids=ids, {}=earlier)[0].item()  # here
        """,
        ("scores", None),
        ("labels", "note"),
    ),
    "an annotated variable": (
        "TML104",
        """
        from lightning import LightningModule
        def run(registry, data):
            model: {} = registry.build()
            for batch in torch.utils.data.DataLoader(data):
                print(model(batch).sum().item())  # here
        """,
        ("nn.Module", None),
        ("LightningModule", "warning"),
    ),
    "what a checkpoint of Lightning's gives": (
        "TML104",
        """
        def run(registry, data):
            model = registry.find().{}(path)
            for batch in data:
                save(model.predict_step(batch))  # here
        """,
        ("load", None),
        ("load_from_checkpoint", "note"),
    ),
    "the model that a callback is given": (
        "TML104",
        """
        import transformers
        class Scoring(transformers.TrainerCallback):
            def on_evaluate(self, args, state, control, model=None, processing_class=None, **rest):
                for batch in self.batches:
                    print({}(batch)[0].item())  # here
        """,
        ("processing_class", None),
        ("model", "note"),
    ),
    "a teacher beside an optimizer of any make": (
        "TML104",
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.body = nn.Linear(2, 2)
            def forward(self, x):
                return self.body(x)
        student, teacher = Net(), Net().eval()
        solver = make_optimizer([p for name, p in student.named_parameters()] + {})
        for x in loader:
            wanted = teacher(x)  # here
            (student(x) - wanted).sum().backward()
            solver.step()
        """,
        ("list(teacher.parameters())", None),
        ("list(teacher.body.parameters())", None),
        ("weights_of(teacher)", None),
        ("weights_of(teacher.body)", None),
        ("weights_of(dict(parts=[teacher]))", None),
        ("[]", "warning"),
    ),
    "a library's object that is put on the device": (
        "TML101",
        """
        import lpips
        metric = lpips.LPIPS(){}
        kept = []
        for x, y in loader:
            kept.append(metric(x.cuda(), y))  # here
        """,
        ("", None),
        (".cuda()", "note"),
    ),
    "a loss that is summed before its backward pass": (
        "TML102",
        """
        total = 0
        for x in {}:
            total += net(x).sum()  # here
        total.backward()
        """,
        ("crops", None),
        ("loader", "note"),
    ),
    "a plot that opens a figure of its own": (
        "TML311",
        """
        import matplotlib.pyplot as plt
        for x in loader:
            plt.matshow(net(x).tolist(){})  # here
        """,
        (", fignum=1", None),
        ("", "warning"),
    ),
    "a teacher inside a forward pass": (
        "TML104",
        """
        class Distiller(nn.Module):
            def __init__(self, student, teacher):
                super().__init__()
                self.student, self.teacher = student, teacher
                self.teacher.eval()
            def forward(self, x):
                wanted = self.teacher(x)  # here
                return (self.student(x) - {}).square().mean()
        """,
        ("wanted", None),
        ("wanted.detach()", "note"),
    ),
    "an average of the weights with no caller in sight": (
        "TML102",
        """
        class Average:
            def update(self, model):
                for name, weight in model.named_parameters():
                    self.shadow[name] = 0.99 * self.shadow[name] + 0.01 * {}  # here
        """,
        ("weight.data", None),
        ("weight", "note"),
    ),
    "a retained graph from a caller": (
        "TML105",
        """
        def update(loss, optimizer):
            optimizer.zero_grad()
            loss.backward(retain_graph=True)  # here
            {}
        """,
        ("pass", None),
        ("optimizer.step()", "note"),
    ),
    "a file that is read for one of a checkpoint's numbers": (
        "TML305",
        """
        def peek(path):
            return torch.load(path)["{}"]  # here
        """,
        ("images", None),
        ("epoch", "note"),
    ),
    "a cache on an object that puts what it is given on the device": (
        "TML307",
        """
        import functools
        class Encoder:
            def __init__(self, model):
                self.model = {}
            @functools.lru_cache(None)  # here
            def encode(self, text):
                return self.model(text)
        """,
        ("model", None),
        ("model.eval('a + b')", None),
        ("model.cuda()", "warning"),
    ),
    "a method that only models have": (
        "TML104",
        """
        class Service:
            def __init__(self, model):
                self.model = model
            def query(self, tokens):
                return self.model.{}(tokens).detach().cpu().numpy()  # here
        """,
        ("encode", None),
        ("encode_text", None),
        ("encode_image", "note"),
    ),
    "the same name on one of the project's plain classes": (
        "TML104",
        """
        class Client:
            def {}(self, tokens):
                return post(tokens)
        def query(model, tokens):
            return model.encode_image(tokens).detach().cpu().numpy()  # here
        """,
        ("encode_image", None),
        ("send", "note"),
    ),
    "one of a list of models": (
        "TML104",
        """
        def validate(models, batches):
            for model in models:
                {}
            for batch in batches:
                print(models[0](batch).sum().item())  # here
        """,
        ("print(model)", None),
        ("model.eval().requires_grad_(False)", None),
        ("model.eval()", "warning"),
    ),
    "one of a dict of models": (
        "TML104",
        """
        def validate(nets, batches):
            for net in nets.values():
                net.eval()
                for weight in net.parameters():
                    {}
            for batch in batches:
                print(nets["generator"](batch).sum().item())  # here
        """,
        ("weight.requires_grad = False", None),
        ("print(weight.shape)", "warning"),
    ),
    "a grad mode that is made and dropped": (
        "TML104",
        "{}  # here",
        ("torch.set_grad_enabled(False)", None),
        ("torch.no_grad().__enter__()", None),
        ("torch.no_grad()", "note"),
        ("torch.inference_mode()", "note"),
    ),
    "weights that are picked out of a whole checkpoint": (
        "TML305",
        """
        def restore(model, path):
            model.load_state_dict(torch.load(path){})  # here
        """,
        ("", None),
        ("['state_dict']", "note"),
    ),
    "a state that lasts for one sample": (
        "TML103",
        """
        cell = nn.GRUCell(2, 2)
        for patient in patients:
            state = None
            for visit in {}:
                state = cell(visit.cuda(), state)  # here
                state.sum().backward(retain_graph=True)
                optimizer.step()
        """,
        ("patient", "note"),
        ("stream", "error"),
    ),
    "batches that are copied first": (
        "TML101",
        """
        import copy
        def embed(batches):
            net.eval()
            found = []
            for batch in batches:
                found.append(net(copy.deepcopy({}).cuda()))  # here
            print(found)
        """,
        ("probe", None),
        ("batch", "error"),
    ),
    "outputs that are summed over augmentations": (
        "TML303",
        """
        @torch.no_grad()
        def predict(flips):
            found = []
            for x in loader:
                total = 0
                for flip in range(flips):
                    total = total + net(x.cuda().flip(flip))
                found.append(total{})  # here
            return torch.cat(found)
        """,
        (".cpu()", None),
        ("", "note"),
    ),
    "a pickled model's weights that are loaded to the device": (
        "TML305",
        """
        def fill(path):
            torch.distributed.init_process_group("nccl")
            saved = torch.load(path, map_location={})  # here
            copy_matching(net, saved["model"].float())
        """,
        ('"cpu"', None),
        ('"cuda"', "note"),
    ),
    "something that goes round under a loader's name": (
        "TML310",
        """
        import itertools
        def start(task):
            task.batches = itertools.cycle(task.{})  # here
        """,
        ("colours", None),
        ("train_loader", "note"),
    ),
    "figures from pylab": (
        "TML311",
        """
        import matplotlib.pylab as plt
        for x in loader:
            net(x).sum().backward()
            figure = plt.figure()  # here
            {}
        """,
        ("plt.close(figure)", None),
        ("figure.savefig(path)", "warning"),
    ),
    "a figure of which only the pixels are returned": (
        "TML311",
        """
        import matplotlib.pyplot as plt
        def picture(values):
            figure, axes = plt.subplots()  # here
            figure.canvas.draw()
            return {}
        def train():
            net(data).sum().backward()
        """,
        ("figure", None),
        ("bytes(figure.canvas.buffer_rgba())", "note"),
    ),
}
FORMS = {
    f"{name}, {filling or 'bare'}": (code, program, filling, level)
    for name, (code, program, *both) in SIGNS.items()
    for filling, level in both
}


@pytest.mark.parametrize(("code", "program", "filling", "level"), FORMS.values(), ids=FORMS)
def test_the_level_on_the_marked_line(workspace, code, program, filling, level):
    assert [each["level"] for each in on_the_marked_line(workspace, code, program, filling)] == [level] * bool(level)


@pytest.mark.parametrize(
    ("test", "level"),
    [
        ("self.training", "warning"),
        ("self.training and self.tracks", "warning"),
        ("torch.is_grad_enabled()", "warning"),
        ("self.tracks", "note"),
    ],
)
def test_a_layers_state_under_a_setting(workspace, test, level):
    layer = f"""
    import torch
    class Norm(torch.nn.Module):
        def __init__(self, tracks):
            super().__init__()
            self.tracks = tracks
            self.register_buffer("mean", torch.zeros(8))
        def forward(self, x):
            if {test}:
                self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
            return x
    """
    assert levels(workspace, "TML102", layer=layer) == [level]


@pytest.mark.parametrize(
    ("made", "ending", "elsewhere", "expected"),
    [
        ("[]", "pass", "", ["note"]),
        ("[]", "pass", "class Other:\n    def end(self):\n        self.scores.clear()", ["note"]),
        ("[]", "self.scores.clear()", "", []),
        ("[]", "self.scores = []", "", []),
        ("[]", "del self.scores[:]", "", []),
        ("[]", "flush(self.scores)", "def flush(items):\n    items.clear()", []),
        ("[]", "gathered = self.scores; gathered.clear()", "", []),
        ("[]", "pass", "class Child(System):\n    def on_validation_start(self):\n        self.scores = []", []),
        ("[]", "pass", "def reset(system):\n    system.scores.clear()", []),
        ("collections.deque(maxlen=10)", "pass", "", []),
    ],
)
def test_validation_outputs_that_lightning_leaves_to_the_module(workspace, made, ending, elsewhere, expected):
    system = f"""
    import collections, lightning, torch
    class System(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.scores = {made}
        def validation_step(self, batch, number):
            self.scores.append(score(batch).item())
        def on_validation_epoch_end(self):
            self.log("score", sum(self.scores) / len(self.scores))
            {ending}
    """
    assert levels(workspace, "TML303", system=dedent(system) + elsewhere + "\n") == expected


@pytest.mark.parametrize(("family", "expected"), [("convnext_large", ["warning"]), ("mobilenet_v2", [])])
def test_a_checkpoint_in_host_memory_for_one_of_torchvisions_models(workspace, family, expected):
    train = f"""
    import torch, torchvision
    net = torchvision.models.{family}().cuda()
    saved = torch.load(path, map_location="cpu")
    net.load_state_dict(saved)
    for x in torch.utils.data.DataLoader(data):
        net(x).sum().backward()
    """
    assert levels(workspace, "TML305", train=train) == expected


@pytest.mark.parametrize(("given", "expected"), [("torch.nn.Linear(2, 2)", ["warning"]), ("torch.relu", [])])
def test_a_model_that_only_a_caller_in_another_file_shows_to_be_one(workspace, given, expected):
    scoring = """
    import torch
    def score(model, criterion, data):
        for batch in torch.utils.data.DataLoader(data):
            print(criterion(model(*prepare(batch))).item())
    """
    main = f"import torch, scoring\nscoring.score({given}, torch.nn.MSELoss(), data)\n"
    assert levels(workspace, "TML104", scoring=scoring, main=main) == expected
    assert [each["path"] for each in workspace.report("scoring.py")["findings"]] == ["scoring.py"] * len(expected)
