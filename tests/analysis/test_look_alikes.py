"""Correct code that real projects write and that looks like a leak, each beside the leak that it resembles."""

import pytest

from tests.analysis.test_everyday_shapes import on_the_marked_line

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

# The code, the program with a gap, the correct filling, the leaking one, and its level on the marked line.
LOOK_ALIKES = {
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
}


@pytest.mark.parametrize(("code", "program", "correct", "leaking", "level"), LOOK_ALIKES.values(), ids=LOOK_ALIKES)
def test_only_the_leaking_form_is_reported(workspace, code, program, correct, leaking, level):
    assert on_the_marked_line(workspace, code, program, correct) == []
    assert [each["level"] for each in on_the_marked_line(workspace, code, program, leaking)] == [level]
