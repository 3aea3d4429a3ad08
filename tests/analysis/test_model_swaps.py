"""TML308 on a function that loads a model into a variable which outlives the call."""

from textwrap import dedent, indent

import pytest

HEAD = """\
import functools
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
@functools.cache
def cached(name):
    return MusicGen.get_pretrained(name)
def describe(name):
    build(name)
    return "loaded"
def free():
    unload()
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
    "a comparison with a setting": (f"if name != DEFAULT:\n    {LOAD}", None),
    "a comparison about something else": (f"if name != chosen:\n    print(name)\n{LOAD}", None),
    "dropped by a helper's helper": (f"if name != chosen:\n    free()\n    {LOAD}", None),
    "offloaded afterwards": ("if name != chosen:\n    model = build(name)\n    offload(model)", None),
    "from a cache": ("if name != chosen:\n    model = cached(name)", None),
    "into a cache": (f"if name != chosen:\n    {LOAD}\n    CACHE[name] = model", None),
    "a helper that returns no model": ("if name != chosen:\n    model = describe(name)", None),
    "a model's result": ("if name != chosen:\n    model = build(name)(prompt)", None),
    "a tokenizer": ("if name != chosen:\n    model = transformers.AutoTokenizer.from_pretrained(name)", None),
}


def levels(workspace, text):
    workspace.write("app.py", text)
    report = workspace.report("--select", "TML308")
    assert not report["errors"]
    return [each["level"] for each in report["findings"]]


@pytest.mark.parametrize(("body", "level"), BODIES.values(), ids=BODIES)
def test_a_global(workspace, body, level):
    assert levels(workspace, HEAD + indent(body, "    ") + "\n    chosen = name\n") == [level] * bool(level)


@pytest.mark.parametrize(("guard", "found"), [("", ["warning"]), ("if not ready: ", [])])
def test_a_widgets_callback_is_called_again_unless_it_loads_lazily(workspace, guard, found):
    assert levels(workspace, f"{HEAD}    {guard}{LOAD}\ngradio.Dropdown(names).change(switch)\n") == found


@pytest.mark.parametrize(("method", "found"), [("load", ["warning"]), ("__init__", [])])
def test_an_attribute(workspace, method, found):
    text = f"""\
    from transformers import AutoModel
    class Node:
        def {method}(self, name):
            if name != self.name:
                self.model = AutoModel.from_pretrained(name, device_map="auto")
                self.name = name
    """
    assert levels(workspace, dedent(text)) == found
