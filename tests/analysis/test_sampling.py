"""Loops that sample from a model which nothing else shows to be one, each beside a loop that does not sample."""

import pytest

from tests.analysis.test_everyday_shapes import on_the_marked_line
from tests.analysis.test_look_alikes import levels

STEPPING = """
def solve(field, x, times):
    for i in {0[0]}:
        t = {0[1]}
        x = x - field(x, t) * 0.1 + {0[2]}  # here
    return x
"""


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        (("range(len(times))", "times[i]", "0"), []),
        (("range(len(times))", "torch.full((4,), 0.5)", "0"), []),
        (("range(len(times))", "times", "torch.randn_like(x)"), []),
        (("reversed(range(len(times)))", "times[i]", "0"), ["note"]),
        (("range(1000, 0, -1)", "times[i]", "0"), ["note"]),
        (("range(len(times))", "times[i]", "torch.randn_like(x)"), ["note"]),
        (("times", "torch.full((4,), i)", "0"), ["note"]),
    ],
)
def test_a_denoiser_is_told_from_a_solvers_function(workspace, parts, expected):
    found = on_the_marked_line(workspace, "TML102", STEPPING, parts)
    assert [each["level"] for each in found] == expected
    assert all("torch.no_grad()" in each["advice"] for each in found)


SAMPLER = """
import torch
class Sampler:
    def __init__(self, model):
        self.model = model
    def step(self, x, i):
        t = torch.tensor([i] * len(x))
        mean = x - self.model(x, t)
        return mean + torch.randn_like(x), mean
    def sample(self, x, steps):
        for i in list(range(steps))[::-1]:
            noisy, mean = self.step(x, i)
            x = noisy * 0.9
        return x
"""


@pytest.mark.parametrize(
    ("use", "is_reported"),
    [
        ("pass", True),
        ("with torch.no_grad(): Sampler(net).sample(start, 50)", False),
        ("Sampler(net.requires_grad_(False)).sample(torch.randn(4), 50)", False),
        ("Sampler(net).sample(start, 50).sum().backward()", False),
    ],
)
def test_a_sampler_gets_one_note_unless_a_caller_clears_it(workspace, use, is_reported):
    main = f"import torch\nfrom sampler import Sampler\nnet = torch.nn.Bilinear(2, 2, 2)\n{use}\n"
    assert levels(workspace, "TML10", sampler=SAMPLER, main=main) == ["note"] * is_reported


@pytest.mark.parametrize(("mode", "expected"), [("@torch.no_grad()", []), ("", ["note"])])
def test_a_sampler_that_a_trainer_calls_through_its_base_class(workspace, mode, expected):
    base = "import torch\nclass Base(torch.nn.Module):\n    def rank(self, x):\n        raise NotImplementedError\n"
    model = """
    import torch
    from base import Base
    class Diffusion(Base):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Bilinear(2, 2, 2)
        def rank(self, x):
            for i in reversed(range(self.steps)):
                x = self.net(x, torch.full((4,), i))
            return x
    """
    trainer = f"import torch\n{mode}\ndef score(models, name, x):\n    return show(models[name].rank(x))\n"
    assert levels(workspace, "TML103", base=base, model=model, trainer=trainer) == expected


@pytest.mark.parametrize(("body", "expected"), [("self.net(x, t)", ["note"]), ("self.net(x, t).detach().numpy()", [])])
def test_a_denoisers_method_that_several_models_have(workspace, body, expected):
    model = f"""
    import torch
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Bilinear(2, 2, 2)
        def forward(self, x, t):
            return self.net(x, t)
        def predict_noise(self, x, t, text):
            return {body}
    """
    sampler = """
    import torch
    def sample(model, text):
        x = torch.randn(4, 2)
        for t in reversed(range(1000)):
            x = x - model.predict_noise(x, t, text)
        return x
    """
    assert levels(workspace, "TML102", small=model, large=model, sampler=sampler) == expected


DECODING = """
def extend(model, ids, length):
    for _ in range(length):
        scores = model(ids)[:, -1]  # here
        ids = torch.cat([ids, {}], 1)
    return ids
"""


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ("scores.argmax(-1, keepdim=True)", ["note"]),
        ("torch.multinomial(scores.softmax(-1), 1)", ["note"]),
        ("scores.long()", []),
    ],
)
def test_what_gives_the_scores_for_the_next_token(workspace, choice, expected):
    assert [each["level"] for each in on_the_marked_line(workspace, "TML104", DECODING, choice)] == expected


WRAPPER = """
class Wrapper(nn.Module):
    def __init__(self, net, post):
        super().__init__()
        self.net, self.post = net, post
    def forward(self, x):
        return self.net(x)
    def report(self, loader):
        self.eval()
        for x in loader:
            print(self.{}(x).mean().item())  # here
"""


@pytest.mark.parametrize(("part", "expected"), [("net", ["warning"]), ("post", [])])
def test_what_forward_calls_is_a_layer_in_other_methods_too(workspace, part, expected):
    assert [each["level"] for each in on_the_marked_line(workspace, "TML104", WRAPPER, part)] == expected
