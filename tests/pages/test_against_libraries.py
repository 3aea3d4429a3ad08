"""What `check` says of a line, against what the real library does with it."""

import gc
import inspect
import weakref

import pytest
import torch
from torch import nn

from tests.pages import measure
from tests.pages.checking import check
from torchmemlint.flow.semantics import metrics

pytestmark = pytest.mark.filterwarnings("ignore")

STORING = """\
import torch
from torch import nn
from torch.nn import functional as F
{imports}
model = nn.Linear(8, 8)
kept = []
for x in torch.randn(50, 4, 16, 8):
    out = model(x)
    labels = x.long()
    kept.append({value})
"""


def loud(source, code):
    return [each["line"] for each in check(source) if each["code"] == code and each["level"] != "note"]


def stored(value, imports=""):
    """The program, and what it holds after two iterations: the last output, and the last stored value."""
    source = STORING.format(value=value, imports=imports)
    namespace, _ = measure.run(source.replace("randn(50,", "randn(2,"))
    return source, namespace["out"], namespace["kept"][-1]


def has_graph(value):
    parts = value if isinstance(value, tuple | list) else [value]
    return any(isinstance(part, torch.autograd.graph.Node) or getattr(part, "grad_fn", None) for part in parts)


def test_no_member_of_a_tensor_that_gives_no_graph_is_reported():
    """Every public attribute, and every method that takes no argument, a dimension or another tensor."""
    without, x = [], torch.rand(4, 4)
    for name in (name for name in dir(torch.Tensor) if not name.startswith("_") and not name.endswith("_")):
        is_method = callable(getattr(torch.Tensor, name))
        for code in (f"out.{name}({given})" for given in ("", "0", "x")) if is_method else [f"out.{name}"]:
            try:
                result = eval(code, {"out": torch.rand(4, 4, requires_grad=True) + 1, "x": x})
            except Exception:
                continue
            without += [] if has_graph(result) else [code]
            break
    assert len(without) > 80
    head = "import torch\nmodel = torch.nn.Linear(4, 4)\n"
    loops = [f"def f{n}():\n    kept = []\n    for x in torch.rand(50, 4, 4):\n" for n in range(len(without) + 1)]
    stores = [f"        out = model(x)\n        kept.append({code})\n" for code in (*without, "out.exp()")]
    source = head + "".join(map(str.__add__, loops, stores))
    assert " ".join(source.split("\n")[line - 1].strip() for line in loud(source, "TML101")) == "kept.append(out.exp())"


@pytest.mark.parametrize(
    "value",
    [
        *("torch.as_tensor([out.sum(), out.mean()])", "out.new(4).zero_()", "out.type('torch.LongTensor')"),
        *("out.to(torch.short)", "out.round().type_as(labels)", "out.to(labels.dtype)", "torch.cummax(out, 1)[1]"),
        *("F.max_pool1d(out[0], 2, return_indices=True)[1]", "torch.linalg.matrix_rank(out)"),
        *("out.to(torch.half)", "torch.cummax(out, 1)[0]", "torch.Tensor(out)", "out % 2", "torch.as_tensor(out)"),
    ],
)
def test_a_graph_is_reported_exactly_where_there_is_one(value):
    source, _, last = stored(value)
    assert bool(loud(source, "TML101")) == has_graph(last)


@pytest.mark.parametrize(
    "value",
    [
        *(f"out[:, -1].detach().{call}" for call in ("half()", "to(torch.float16)", "bfloat16()", "type(torch.half)")),
        *(f"out[:, -1].detach().{call}" for call in ("to(copy=True)", "flatten()", "reshape(-1)", "moveaxis(0, 1)")),
        *(f"out.detach().{call}" for call in ("unbind(1)[-1]", "split(1, 1)[0]", "chunk(16, 1)[0]")),
        "out[:, -1].detach().numpy()",
    ],
)
def test_a_slice_is_reported_exactly_where_it_keeps_its_base(value):
    source, out, last = stored(value)
    start, address = out.data_ptr(), torch.as_tensor(last).data_ptr()
    assert bool(loud(source, "TML302")) == (start <= address < start + out.nbytes)


@pytest.mark.parametrize(
    ("imports", "value"),
    [
        ("import torchmetrics\nscore = torchmetrics.MeanAbsoluteError()", "score(out, x)"),
        ("from torchmetrics.functional import image", "image.peak_signal_noise_ratio(out, x, 1.0)"),
        ("import torchmetrics\nscore = torchmetrics.Accuracy('binary')", "score(out, x > 0)"),
        ("ema = torch.optim.swa_utils.AveragedModel(nn.Linear(8, 8))", "ema(x)"),
    ],
)
def test_a_library_s_result_is_reported_exactly_where_it_has_a_graph(imports, value):
    if "torchmetrics" in imports:
        pytest.importorskip("torchmetrics")
    source, _, last = stored(value, imports)
    assert bool(loud(source, "TML101")) == has_graph(last)


@pytest.mark.parametrize("value", ["out.sum()", "out.sum().detach()"])
def test_a_counter_is_reported_exactly_where_its_total_has_a_graph(value):
    source, _, _ = stored(f"totals.update({{'loss': {value}}})", "import collections\ntotals = collections.Counter()")
    namespace, _ = measure.run(source)
    assert bool(loud(source, "TML102")) == has_graph(namespace["totals"]["loss"])


def metric_classes():
    torchmetrics = pytest.importorskip("torchmetrics")
    from torchmetrics import aggregation, audio, classification, clustering, image, regression, retrieval, text

    modules = aggregation, audio, classification, clustering, image, regression, retrieval, text
    found = {cls for module in modules for _, cls in inspect.getmembers(module, inspect.isclass)}
    return sorted((cls for cls in found if issubclass(cls, torchmetrics.Metric)), key=lambda cls: cls.__name__)


def test_metrics_that_are_listed_as_differentiable_say_so_themselves():
    listed = [cls for cls in metric_classes() if metrics.is_differentiable(cls.__name__)]
    assert len(listed) > 20
    assert [cls.__name__ for cls in listed if cls.is_differentiable is False] == []


def test_metrics_that_are_listed_as_keeping_their_inputs_have_list_state():
    built = []
    for cls in (cls for cls in metric_classes() if metrics.keeps_its_inputs(cls.__name__)):
        for options in ({}, {"num_classes": 3}, {"num_labels": 3}, {"task": "binary"}):
            try:
                built.append(cls(**options))
                break
            except (TypeError, ModuleNotFoundError):  # Those that score images with a network need its weights.
                continue
    assert len(built) > 30
    assert [type(each).__name__ for each in built if list not in map(type, each.metric_state.values())] == []


@pytest.mark.parametrize(("value", "options"), [("output", True), ("kwargs", True), ("kwargs", False)])
def test_a_hook_s_parameters_follow_with_kwargs(value, options):
    parameters = "module, args, kwargs, output" if options else "module, args, kwargs"
    source = (
        f"import torch\nmodel = torch.nn.Linear(8, 8)\nseen = []\ndef hook({parameters}):\n    seen.append({value})\n"
        f"model.register_forward_hook(hook, with_kwargs={options})\n"
        "for x in torch.randn(50, 4, 8):\n    model(x).sum().backward()\n"
    )
    assert bool(loud(source, "TML201")) == has_graph(measure.run(source)[0]["seen"][-1])


@pytest.mark.parametrize("restored", ["model", "optimizer"])
def test_a_checkpoint_is_a_second_copy_only_where_loading_copies_it(restored, tmp_path):
    model = nn.Linear(8, 8)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(8)).sum().backward()
    optimizer.step()
    torch.save({"model": model, "optimizer": optimizer}[restored].state_dict(), tmp_path / "last.pt")
    source = (
        "import torch\ndevice = 'cuda' if torch.cuda.is_available() else 'cpu'\n"
        "model = torch.nn.Linear(8, 8).to(device)\noptimizer = torch.optim.Adam(model.parameters())\n"
        f"state = torch.load({str(tmp_path / 'last.pt')!r}, map_location=device)\n{restored}.load_state_dict(state)\n"
        "for x in torch.randn(50, 4, 8):\n"
        "    optimizer.zero_grad()\n    model(x.to(device)).sum().backward()\n    optimizer.step()\n"
    )
    found, _ = measure.run(source)
    weight = found["model"].weight
    live = weight if restored == "model" else found["optimizer"].state[weight]["exp_avg"]
    loaded = found["state"]["weight"] if restored == "model" else found["state"]["state"][0]["exp_avg"]
    assert bool(loud(source, "TML305")) == (loaded.data_ptr() != live.data_ptr())


@pytest.mark.parametrize("layer", ["Linear(8, 8)", "Conv2d(8, 8, 3)", "LayerNorm(8)"])
def test_a_placeholder_is_reported_exactly_where_it_frees_nothing(layer):
    head = f"import torch\nlayer = torch.nn.{layer}\nout = layer(torch.randn(1, 8, 8, 8, requires_grad=True))\n"
    found, _ = measure.run(head)
    storage = weakref.ref(found["layer"].weight.untyped_storage())
    found["layer"].weight.data = torch.empty(0)
    assert bool(loud(head + "layer.weight.data = torch.empty(0)\n", "TML301")) == (storage() is not None)


FINE_TUNING = """\
import torch
import transformers
settings = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=4000, bos_token_id=0, eos_token_id=0)
model = transformers.AutoModelForCausalLM.from_config(settings)
for tokens in torch.randint(4000, (3, 4, 64)):
    outputs = model(tokens, labels=tokens)
    loss = outputs.loss
    {}
    loss.backward()
"""


def test_a_language_models_output_holds_its_logits_through_the_backward_pass():
    pytest.importorskip("transformers")
    kept, dropped = FINE_TUNING.format("pass"), FINE_TUNING.format("del outputs")
    assert [[each["code"] for each in check(source)] for source in (kept, dropped)] == [["TML308"], []]
    logits = 4 * 64 * 4000 * 4
    assert measure.cpu_peak(kept) - measure.cpu_peak(dropped) == pytest.approx(logits, rel=0.1)


ATTENDING = """\
import torch
class Attention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.project = torch.nn.Linear(8, 8)
    def forward(self, x):
        {0} = (self.project(x) @ x.T).softmax(-1)
        return {0} @ x
layer = Attention()
for x in torch.randn(2, 512, 8):
    layer(x).sum().backward()
with torch.no_grad():
    torch.nn.Sequential(*(Attention() for _ in range(7)))(x)
"""


def test_layers_that_put_an_activation_on_an_attribute_each_keep_one():
    kept, local = ATTENDING.format("self.weights"), ATTENDING.format("weights")
    assert [[each["code"] for each in check(source)] for source in (kept, local)] == [["TML101"], []]
    assert measure.cpu_peak(kept) - measure.cpu_peak(local) > 5 * 512 * 512 * 4


@pytest.mark.parametrize(
    "setup",
    [
        "layer = nn.InstanceNorm1d(16)",
        "layer = nn.InstanceNorm1d(16, affine=True)",
        "layer = nn.LayerNorm(8, elementwise_affine=False)",
        "layer = nn.GroupNorm(2, 16, affine=False)",
        "layer = nn.Linear(8, 8)\nfor weight in layer.parameters():\n    weight.detach_()",
        "layer = nn.Linear(8, 8)\nlayer.apply(lambda each: each.requires_grad_(False))",
        "layer = nn.Linear(8, 8, bias=False)\nlayer.weight = nn.Parameter(torch.eye(8), requires_grad=False)",
        "layer = nn.Linear(8, 8, bias=False)\nlayer.weight = nn.Parameter(torch.eye(8))",
        "layer = torch.jit.freeze(torch.jit.script(nn.Linear(8, 8).eval()))",
    ],
)
def test_a_layer_s_output_is_reported_exactly_where_it_has_a_graph(setup):
    source, _, value = stored("layer(x)", setup)
    assert bool(loud(source, "TML101")) == has_graph(value)


@pytest.mark.parametrize("mode", ["no_grad", "enable_grad"])
def test_a_generator_that_yields_with_grad_off_turns_it_off_for_its_consumer(mode):
    source = f"""\
import torch
model, kept = torch.nn.Linear(8, 8), []
def batches():
    with torch.{mode}():
        for x in torch.utils.data.DataLoader(torch.randn(4, 8)):
            yield x
for x in batches():
    kept.append(model(x))
"""
    namespace, _ = measure.run(source)
    assert bool(loud(source, "TML101")) == has_graph(namespace["kept"][-1])


@pytest.mark.parametrize(
    "line",
    [
        "self.helper = Helper(self)",
        "self.helper = Helper(weakref.proxy(self))",
        "self.ending = weakref.finalize(self, self.close)",
        "self.ending = weakref.finalize(self, int)",
        "atexit.register(self.close)",
    ],
)
def test_an_object_gets_a_note_exactly_where_dropping_it_does_not_free_it(line):
    source = f"""\
import atexit, weakref
import torch
class Helper:
    def __init__(self, engine):
        self.engine = engine
class Engine:
    def __init__(self):
        self.model = torch.nn.Linear(8, 8)
        {line}
    def close(self):
        pass
"""
    namespace = {}
    exec(source, namespace)
    gc.disable()
    try:
        is_kept = weakref.ref(namespace["Engine"]())() is not None
    finally:
        gc.enable()
    assert any(each["code"] == "TML307" for each in check(source)) == is_kept


GATHERING = """\
import torch
model = torch.nn.Linear(8, 8)
kept = []
for x in torch.randn(50, 4, 8):
    out = model(x)
    parts = [torch.zeros_like(out)]
    torch.distributed.all_gather(parts, out)
    kept.append({})
"""


@pytest.mark.parametrize("value", ["parts[0]", "out"])
def test_what_is_gathered_from_the_ranks_has_no_graph(value):
    source = GATHERING.format(value)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        namespace, _ = measure.run(source)
    finally:
        torch.distributed.destroy_process_group()
    assert bool(loud(source, "TML101")) == has_graph(namespace["kept"][-1])
