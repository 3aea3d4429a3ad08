"""In a project of scripts all callers and models are in sight, and the levels follow what they show."""

from textwrap import dedent, indent

import pytest

from tests.analysis.test_look_alikes import levels
from tests.analysis.test_sizes import SETUP

SCRIPT = "import argparse\nimport torch\noptions = argparse.ArgumentParser().parse_args()\n"
VALIDATION = """
    import torch
    def validate(model, data):
        model.eval()
        for x in torch.utils.data.DataLoader(data):
            print(model(x))
    def report(model, data):
        validate(model, data)
    """


@pytest.mark.parametrize(
    ("use", "level"),
    [
        ("", "note"),
        ("engine.report(load(), data)", "warning"),
        ("jobs = [engine.validate]", "warning"),
        ("getattr(engine, options.task)(load(), data)", "warning"),
        ("task = getattr(engine, options.task)\ntask(load(), data)", "warning"),
        ("vars(engine)[options.task](load(), data)", "warning"),
        ("engine.__dict__[options.task](load(), data)", "warning"),
        ("METHODS[options.method].report(load(), data)", "warning"),
        ("from engine import report as run", "warning"),
        ("worker.report.remote(load(), data)", "warning"),
        ("hydra.utils.instantiate(options.task)", "warning"),
        ("print(getattr(options, 'seed', 0))", "note"),
    ],
)
def test_a_function_that_no_script_leads_to_drops_a_level(workspace, use, level):
    assert levels(workspace, "TML104", engine=VALIDATION, main=f"{SCRIPT}import engine\n{use}\n") == [level]


def test_an_uncalled_function_keeps_its_level_in_a_library_and_in_a_file_on_its_own(workspace):
    assert levels(workspace, "TML104", engine=VALIDATION, main=SCRIPT) == ["warning"]
    assert levels(workspace, "TML104", main=f"{SCRIPT}import engine\n", setup="") == ["warning"]


def test_an_error_stays_in_a_function_that_nothing_calls_yet(workspace):
    engine = f"{SETUP}def collect():\n    kept = []\n    for x in loader:\n        kept.append(net(x))\n"
    assert levels(workspace, "TML101", engine=engine, main=f"{SCRIPT}import engine\n") == ["error"]


@pytest.mark.parametrize(("base", "level"), [("", "note"), ("(flwr.client.NumPyClient)", "warning")])
def test_a_library_may_call_the_methods_of_its_subclass(workspace, base, level):
    method = "def evaluate(self, model):\n    model.eval()\n    for x in loader:\n        print(model(x))\n"
    client = f"{SETUP}import flwr\nclass Client{base}:\n{indent(method, '    ')}"
    assert levels(workspace, "TML104", client=client, main=f"{SCRIPT}import client\n") == [level]


@pytest.mark.parametrize(
    ("mode", "other", "expected"),
    [("no_grad", "", []), ("no_grad", "draw(model)", ["warning"]), ("autocast", "", ["warning"])],
)
def test_grad_is_turned_off_several_calls_away_on_a_way_that_no_run_takes(workspace, mode, other, expected):
    sampler = "from engine import report\ndef draw(model):\n    slow = False\n    if slow:\n        report(model)\n"
    main = f"import torch\nfrom sampler import draw\nwith torch.{mode}():\n    draw(model)\n{other}\n"
    assert levels(workspace, "TML104", engine=VALIDATION, sampler=sampler, main=main) == expected


def test_a_namesake_that_is_called_with_grad_off_says_nothing_of_a_method(workspace):
    model = """
    import torch
    class Detector(torch.nn.Linear):
        def evaluate(self, data):
            self.eval()
            for x in torch.utils.data.DataLoader(data):
                print(self(x))
    """
    scores = """
    import torch
    class Scores:
        def evaluate(self): ...
    @torch.no_grad()
    def summarise(scores):
        scores.evaluate()
    """
    assert levels(workspace, "TML104", model=model, scores=scores) == ["warning"]


RESUMING = """
    import torch
    from models import build
    model = {wrapper}(build())
    optimizer = torch.optim.SGD(model.parameters())
    saved = torch.load(path, map_location="cpu")
    model.load_state_dict(saved["model"])
    {release}
    for x in torch.utils.data.DataLoader(data):
        model(x).sum().backward()
        optimizer.step()
    """


@pytest.mark.parametrize(
    ("wrapper", "built", "release", "expected"),
    [
        ("", "torch.nn.Linear(2, 2)", "", []),
        ("", "AutoModel.from_pretrained(name)", "", ["warning"]),
        ("", "AutoModel.from_pretrained(name)", "del saved", []),
        ("", "torch.nn.Embedding.from_pretrained(vectors)", "", []),
        ("", "create_model(name)", "", []),
        ("", "AutoTokenizer.from_pretrained(name).embedding", "", ["note"]),
        ("torch.nn.parallel.DistributedDataParallel", "torch.nn.Sequential(*layers)", "", ["warning"]),
        ("torch.nn.parallel.DistributedDataParallel", "torch.nn.Linear(2, 2)", "", ["note"]),
    ],
)
def test_a_checkpoint_in_host_memory_warns_with_several_ranks_or_a_pretrained_model(
    workspace, wrapper, built, release, expected
):
    models = f"import torch\nfrom transformers import AutoModel, AutoTokenizer\ndef build():\n    return {built}\n"
    train = SCRIPT + dedent(RESUMING).format(wrapper=wrapper, release=release)
    assert levels(workspace, "TML305", models=models, train=train) == expected


@pytest.mark.parametrize(("device", "expected"), [('"cpu"', []), ('"cuda"', ["note"])])
def test_the_callers_say_where_a_checkpoint_is_loaded(workspace, device, expected):
    restore = """
    import torch
    def restore(model, path, device):
        saved = torch.load(path, map_location=device)
        model.load_state_dict(saved)
    """
    main = f"{SETUP}from restore import restore\nrestore(net, path, {device})\n"
    assert levels(workspace, "TML305", restore=restore, main=main) == expected


@pytest.mark.parametrize(("use", "expected"), [("self.part.step()", []), ("self.part.step(batch)", ["note"])])
def test_the_state_of_something_that_is_stepped_is_no_copy_of_the_weights(workspace, use, expected):
    trainer = f"""
    import torch
    class Trainer:
        def resume(self, path):
            saved = torch.load(path)
            self.part.load_state_dict(saved)
        def advance(self, batch):
            {use}
    """
    assert levels(workspace, "TML305", trainer=trainer) == expected


@pytest.mark.parametrize(
    ("encoder", "result", "level"),
    [
        ("torchvision.models.resnet50()", "features.detach()", "warning"),
        ("torchvision.models.resnet50()", "features.shape", "note"),
        ("torch.nn.Sequential(*layers)", "features.detach()", "note"),
    ],
)
def test_one_pass_of_a_pretrained_model_whose_result_is_only_detached(workspace, encoder, result, level):
    script = f"""
    import torch, torchvision
    encoder = {encoder}.eval()
    features = encoder(read(path))
    print({result})
    """
    assert levels(workspace, "TML104", script=script) == [level]


@pytest.mark.parametrize(("main", "expected"), [(SCRIPT, []), ("", ["note"])])
def test_only_a_library_is_told_of_a_meter_that_no_loop_is_seen_to_feed(workspace, main, expected):
    meter = "import torch\nclass Meter:\n    def update(self, values):\n        self.total += torch.sum(values)\n"
    assert levels(workspace, "TML102", meter=meter, main=main) == expected


@pytest.mark.parametrize(
    ("over", "main", "expected"),
    [
        ("images.split(4)", SCRIPT, []),
        ("images.split(4)", "", ["note"]),
        ("torch.utils.data.DataLoader(images)", SCRIPT, ["note"]),
    ],
)
def test_a_project_of_scripts_is_spared_the_note_on_the_pieces_of_one_batch(workspace, over, main, expected):
    embed = f"""
    import torch
    class Embedder:
        @torch.no_grad()
        def embed(self, net: torch.nn.Module, images):
            pieces = []
            for piece in {over}:
                pieces.append(net(piece))
            return torch.cat(pieces)
    """
    assert levels(workspace, "TML303", embed=embed, main=main) == expected


@pytest.mark.parametrize(("mode", "expected"), [("no_grad", []), ("autocast", ["note"])])
def test_hooks_that_are_installed_for_decoding(workspace, mode, expected):
    model = """
    import torch
    class Speech(torch.nn.Module):
        def install_cache(self):
            cache = dict()
            def save(layer, given, output):
                cache[layer] = output
            def install(layer):
                layer.register_forward_hook(save)
            self.decoder.apply(install)
    """
    decode = f"import torch\n@torch.{mode}()\ndef decode(task):\n    task.model.install_cache()\n"
    assert levels(workspace, "TML201", model=model, decode=decode) == expected


@pytest.mark.parametrize(("mode", "expected"), [("inference_mode", []), ("autocast", ["note"])])
def test_a_cache_for_decoding_in_a_project_that_turns_grad_off(workspace, mode, expected):
    layer = """
    import torch
    class Cache(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("keys", torch.zeros(8, 512, 64))
        def forward(self, key, position):
            self.keys[:, position] = key
            return self.keys
    """
    generate = f"import torch\n@torch.{mode}()\ndef generate(model):\n    return model.sample()\n"
    assert levels(workspace, "TML101", layer=layer, generate=generate) == expected
