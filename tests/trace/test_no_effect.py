"""The tracer changes no result and no random state, and keeps no tensor alive."""

import runpy
import sys

import pytest

from tests.trace.running import trace

torch = pytest.importorskip("torch")

TRAINING = """
import random
device = "{device}"
torch.manual_seed(1), random.seed(1)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.conv, self.norm = nn.Embedding(50, 32), nn.Conv1d(32, 32, 3, padding=1), nn.BatchNorm1d(32)
        self.lstm = nn.LSTM(32, 32, batch_first=True)
        self.attend = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
        self.head = nn.Linear(32, 50)
    def forward(self, tokens):
        x = self.norm(self.conv(self.embed(tokens).transpose(1, 2))).transpose(1, 2)
        return self.head(self.attend(self.lstm(x)[0] + x).transpose(0, 1)).transpose(0, 1)
net = Net().to(device)
optimizer = torch.optim.AdamW(net.parameters())
losses = []
for step in range(9):
    tokens = torch.randint(50, (4, 12), device=device)
    net.train(step % 3 != 2)
    with torch.set_grad_enabled(net.training):
        logits = net(tokens)
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())
        loss = loss + logits.sigmoid()[..., :4].prod(-1).mean() + logits.softmax(-1).cumprod(-1).mean()
    if net.training:
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    losses.append(loss.item().hex())
outcome = losses, [p.sum().item().hex() for p in net.parameters()], torch.rand(1, device=device).item(), random.random()
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_losses_weights_and_random_state_are_bit_identical(traced, write, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    body = TRAINING.format(device=device)
    plain = runpy.run_path(str(write(body, "plain.py")))["outcome"]
    result = traced(body, steps=None)
    assert result.trace["steps"] >= 6
    assert result.variables["outcome"] == plain


def test_no_tensor_outlives_its_last_reference(traced):
    body = """
        import gc, weakref
        late = []
        def step(kept):
            x = batch()
            out = model(x)
            loss = out.mean()
            descend(loss)
            kept.append(batch())
            references = [weakref.ref(value) for value in (x, out, loss, x.untyped_storage())]
            del x
            out = loss = None
            late.extend(reference for reference in references if reference() is not None)
        def main():
            kept = []
            for i in range(10):
                previous = weakref.ref(held) if i else lambda: None
                held = batch()
                late.extend([previous] * (previous() is not None))
                step(kept)
                if i % 3 == 2:
                    first = weakref.ref(kept[0])
                    kept = []
                    late.extend([first] * (first() is not None))
        gc.disable()
        try:
            main()
        finally:
            gc.enable()
    """
    assert traced(body, steps=None).variables["late"] == []


def test_a_dict_from_locals_is_left_whole(traced):
    body = """
        def main(rate=3):
            settings = locals()
            for i in range(4):
                model(batch())
            return settings["rate"]
        rate = main()
    """
    assert traced(body, steps=None).variables["rate"] == 3


def test_stopping_a_session_undoes_everything():
    from torch.utils._python_dispatch import _get_current_dispatch_mode

    from torchmemlint.tracer.session import Session
    from torchmemlint.tracer.settings import Settings

    before = sys.gettrace()
    kept = []
    session = Session(Settings(steps=None))
    session.start(explicit_steps=True)
    for _ in range(5):
        kept.append(torch.zeros(1000))
        session.step()
    (loop,) = session.stop()["processes"][0]["loops"]
    assert (sys.gettrace(), _get_current_dispatch_mode()) == (before, None)
    assert [(point["holder"], point["series"]["bytes"]) for point in loop["growth"]] == [
        ("kept", [4000, 8000, 12000, 16000, 20000])
    ]


def test_seeded_runs_have_one_fingerprint_until_an_edit_changes_training(write):
    helper = write("def blend(a, b): return a * b\n", "helper.py", prelude="")
    script = write("""
        from helper import blend
        import random
        for step in range(20):
            out = model(batch())
            descend(blend(out, out).mean() * random.random())
            with torch.no_grad():
                model[0].weight -= model[0].weight.grad
    """)
    same = {str(script): script.read_text() + "\nprint('edited')\n"}
    other = {str(helper): "def blend(a, b): return a * b.detach()\n"}
    records = (trace(script, seed=0, overlay=edits).record for edits in ({}, same, other))
    first, second, third = (record.observed["results"]["series"] for record in records)
    assert (len(first["losses"]), len(first["parameters"])) == (7, 6)
    assert first == second
    assert third["losses"][0] == first["losses"][0]
    assert third["parameters"][0] != first["parameters"][0]
    assert helper.read_text() == "def blend(a, b): return a * b\n"


def test_a_watched_container_is_freed_when_the_program_drops_it(traced):
    body = """
        import weakref
        late = []
        for length in range(1, 9):
            parts = {"inputs": batch(128 * length), "more": [batch() for _ in range(length)], "mask": batch(length)}
            model(parts["inputs"])
            if length > 1:
                late.extend(reference for reference in previous if reference() is not None)
            previous = [weakref.ref(parts["mask"]), weakref.ref(parts["more"][0])]
    """
    assert traced(body, steps=None).variables["late"] == []
