"""TML308 on a function that loads a model into a variable which outlives the call."""

from textwrap import dedent, indent

import pytest

HEAD = """\
import gradio
import transformers
from audiocraft.models import MusicGen
from diffusers import DiffusionPipeline
model = chosen = None
def unload():
    global model
    model = None
def build(path):
    net = Net().cuda()
    net.load_state_dict(read(path))
    return net
def switch(name):
    global model, chosen
"""
LOAD = "model = DiffusionPipeline.from_pretrained(name).to(device)"

BODIES = {
    "another name": (f"if name != chosen:\n    {LOAD}", "warning"),
    "none, or another name": (f"if model is None or model.name != name:\n    {LOAD}", "warning"),
    "an early return": (f"if name == chosen:\n    return\n{LOAD}", "warning"),
    "another library": ("if name != chosen:\n    model = MusicGen.get_pretrained(name)", "note"),
    "the project's loader": ("if name != chosen:\n    model = build(name)", "note"),
    "nothing shows a second call": (LOAD, None),
    "only while there is none": (f"if model is None and name != chosen:\n    {LOAD}", None),
    "dropped first": (f"if name != chosen:\n    model = None\n    {LOAD}", None),
    "dropped by a helper": (f"if name != chosen:\n    unload()\n    {LOAD}", None),
    "moved away first": (f"if name != chosen:\n    model.cpu()\n    {LOAD}", None),
    "moved there afterwards": ("if name != chosen:\n    model = build(name)\n    model.to(device)", None),
    "made from the old one": ("if name != chosen:\n    model = MusicGen.from_pretrained(model, name)", None),
    "a tokenizer": ("if name != chosen:\n    model = transformers.AutoTokenizer.from_pretrained(name)", None),
}


def levels(workspace, text):
    workspace.write("app.py", text)
    report = workspace.report("--select", "TML308")
    assert not report["errors"]
    return [each["level"] for each in report["findings"]]


@pytest.mark.parametrize(("body", "level"), BODIES.values(), ids=BODIES)
def test_a_global(workspace, body, level):
    assert levels(workspace, HEAD + indent(body, "    ") + "\n") == [level] * bool(level)


def test_a_widgets_callback_is_called_again(workspace):
    assert levels(workspace, f"{HEAD}    {LOAD}\ngradio.Dropdown(names).change(switch)\n") == ["warning"]


@pytest.mark.parametrize(("method", "found"), [("load", ["warning"]), ("__init__", [])])
def test_an_attribute(workspace, method, found):
    text = f"""\
    from transformers import AutoModel
    class Node:
        def {method}(self, name):
            if name != self.name:
                self.model = AutoModel.from_pretrained(name, device_map="auto")
    """
    assert levels(workspace, dedent(text)) == found
