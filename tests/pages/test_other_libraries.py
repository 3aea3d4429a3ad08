"""What `check` says of programs that use peft, diffusers and some smaller libraries, against what they really do."""

import ast
from pathlib import Path

import pytest
import torch

from tests.pages import measure
from tests.pages.checking import check
from torchmemlint.flow.semantics import pipelines

pytestmark = [pytest.mark.stacks, pytest.mark.filterwarnings("ignore")]

STORING = """\
import torch
{setup}
kept = []
for x in {batches}:
    {step}
    kept.append({value})
"""


def loud(source):
    """The code and the line of each error and warning."""
    lines = source.splitlines()
    return [(each["code"], lines[each["line"] - 1].strip()) for each in check(source) if each["level"] != "note"]


def has_graph(value):
    return getattr(value, "grad_fn", None) is not None


def assert_stores(graph, setup, value, step="pass", batches="torch.rand(50, 4, 16, 8)"):
    """The real library and `check` both find that the stored value has a graph, or both that it has none."""
    source = STORING.format(setup=setup, batches=batches, step=step, value=value)
    namespace, _ = measure.run(source.replace("(50,", "(2,"))
    assert has_graph(namespace["kept"][-1]) == graph
    assert loud(source) == [("TML101", f"kept.append({value})")] * graph


LANGUAGE_MODEL = """\
import peft, transformers
settings = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=16, bos_token_id=0, eos_token_id=0)
base = transformers.AutoModelForCausalLM.from_config(settings)
"""
TOKENS = "torch.randint(16, (50, 4, 8))"


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    namespace, _ = measure.run(LANGUAGE_MODEL + "model = peft.get_peft_model(base, peft.LoraConfig())")
    namespace["model"].save_pretrained(folder, save_embedding_layers=False)
    return str(folder)


@pytest.mark.parametrize(
    ("model", "graph"),
    [
        ("peft.PeftModel.from_pretrained(base, folder)", False),
        ("peft.PeftModel.from_pretrained(base, folder, is_trainable=False)", False),
        ("peft.PeftModel.from_pretrained(base, folder, is_trainable=True)", True),
        ("peft.PeftModel.from_pretrained(base, folder, 'default', True)", True),
        ("peft.PeftModel.from_pretrained(model=base, model_id=folder)", False),
        ("peft.PeftModelForCausalLM.from_pretrained(base, folder)", False),
        ("peft.PeftModel.from_pretrained(base, folder).merge_and_unload()", False),
        ("peft.PeftModel.from_pretrained(base, folder).requires_grad_(True)", True),
    ],
)
def test_a_loaded_adapter_is_frozen_unless_it_is_trainable(adapter, model, graph):
    setup = f"{LANGUAGE_MODEL}folder = {adapter!r}\nmodel = {model}"
    assert_stores(graph, setup, "model(x).logits", batches=TOKENS)


@pytest.mark.parametrize(
    ("model", "graph"),
    [
        ("peft.get_peft_model(base, peft.LoraConfig())", True),
        ("peft.get_peft_model(base, peft.LoraConfig(inference_mode=False))", True),
        ("peft.get_peft_model(base, peft.LoraConfig(inference_mode=True))", False),
        ("peft.get_peft_model(base.requires_grad_(False), peft.LoraConfig())", True),
        ("peft.get_peft_model(base, peft.LoraConfig()).requires_grad_(False)", False),
    ],
)
def test_a_new_adapter_is_trainable_even_on_a_frozen_model(model, graph):
    assert_stores(graph, f"{LANGUAGE_MODEL}model = {model}", "model(x).logits", batches=TOKENS)


@pytest.mark.parametrize("cls", ["easydict.EasyDict", "munch.Munch"])
@pytest.mark.parametrize(
    ("step", "value", "graph"),
    [
        ("result = {}(live=out, cut=out.detach())", "result.live", True),
        ("result = {}(live=out, cut=out.detach())", "result.cut", False),
        ("result = {}({{'live': out, 'cut': out.detach()}})", "result.live", True),
        ("result = {}(live=out); result.live = out.detach()", "result['live']", False),
        ("result = {}(cut=out.detach()); result['cut'] = out", "result.cut", True),
    ],
)
def test_an_attribute_dict_s_items_are_its_attributes(cls, step, value, graph):
    setup = "import easydict, munch\nmodel = torch.nn.Linear(8, 8)"
    assert_stores(graph, setup, value, f"out = model(x); {step.format(cls)}")


SIMILARITY = """\
import pytorch_msssim
class Distance(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.similarity = pytorch_msssim.{}(data_range=1.0, win_size=3)
    def forward(self, first, second):
        return 1 - self.similarity(first, second)
model, distance = torch.nn.Conv2d(3, 3, 1), Distance()
"""


@pytest.mark.parametrize("cls", ["SSIM", "MS_SSIM"])
@pytest.mark.parametrize(("image", "graph"), [("model(x)", True), ("model(x).detach()", False), ("x / 2", False)])
def test_structural_similarity_has_a_graph_only_from_its_inputs(cls, image, graph):
    assert_stores(graph, SIMILARITY.format(cls), f"distance({image}, x)", batches="torch.rand(50, 2, 3, 40, 40)")


@pytest.mark.parametrize(("tensor", "graph"), [("model(x)", True), ("model(x).detach()", False)])
@pytest.mark.parametrize(
    "value",
    [
        "einops.rearrange(out, 'b t c -> b (t c)')",
        "einops.rearrange([x, out], 'n b t c -> b t (n c)')",
        "einops.reduce(out, 'b t c -> b c', 'mean')",
        "einops.repeat(out, 'b t c -> b t c n', n=2)",
        "einops.pack([x, out], 'b * c')[0]",
        "einops.unpack(out, [[8], [8]], 'b * c')[1]",
    ],
)
def test_einops_keeps_the_graph_of_its_input(value, tensor, graph):
    assert_stores(graph, "import einops\nmodel = torch.nn.Linear(8, 8)", value, f"out = {tensor}")


def test_the_shapes_that_einops_packed_have_no_graph():
    setup = "import einops\nmodel = torch.nn.Linear(8, 8)"
    assert_stores(False, setup, "shapes", "packed, shapes = einops.pack([x, model(x)], 'b * c')")


@pytest.mark.parametrize(
    "mapper",
    [
        "pytree.tree_map({function}, nest)",
        "pytree.tree_map_only(torch.Tensor, {function}, nest)",
        "apply_to_collection(nest, torch.Tensor, {function})",
    ],
)
@pytest.mark.parametrize(
    ("function", "graph"), [("lambda each: each.cpu()", True), ("lambda each: each.detach()", False)]
)
def test_a_mapper_applies_its_function_to_each_tensor_in_a_nest(mapper, function, graph):
    setup = (
        "from lightning_utilities import apply_to_collection\nfrom torch.utils import _pytree as pytree\n"
        "model = torch.nn.Linear(8, 8)"
    )
    step = f"nest = {{'outputs': [model(x)]}}; mapped = {mapper.format(function=function)}"
    assert_stores(graph, setup, "mapped['outputs'][0]", step)


AUTOENCODER = "import diffusers\nvae = diffusers.AutoencoderKL(block_out_channels=[4], norm_num_groups=2)\n"


@pytest.mark.parametrize(("setup", "graph"), [("", True), ("vae.eval()", True), ("vae.requires_grad_(False)", False)])
@pytest.mark.parametrize(
    "value",
    [
        "vae.encode(x).latent_dist.sample()",
        "vae.encode(x).latent_dist.mode()",
        "vae.decode(torch.rand(2, 4, 8, 8)).sample",
    ],
)
def test_an_autoencoder_keeps_the_graph_unless_it_is_frozen(value, setup, graph):
    assert_stores(graph, AUTOENCODER + setup, value, batches="torch.utils.data.DataLoader(torch.rand(50, 3, 8, 8))")


DENOISER = """\
import diffusers
unet = diffusers.UNet2DModel(
    8, block_out_channels=[8], down_block_types=["DownBlock2D"], up_block_types=["UpBlock2D"], norm_num_groups=2
)
"""


@pytest.mark.parametrize(
    ("value", "graph"),
    [("pipeline(num_inference_steps=2, output_type='pt').images", False), ("unet(x, 1).sample", True)],
)
def test_a_pipeline_turns_grad_off_and_its_model_does_not(value, graph):
    setup = DENOISER + "pipeline = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())"
    assert_stores(graph, setup, value, batches="torch.rand(50, 2, 3, 8, 8)")


@pytest.fixture(scope="module")
def saved_pipeline(tmp_path_factory):
    import diffusers
    import transformers

    blocks = {"block_out_channels": [4], "norm_num_groups": 2}
    ends = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    text = transformers.CLIPTextConfig(
        vocab_size=4, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
    )
    words = {"<|startoftext|>": 0, "<|endoftext|>": 1, "a</w>": 2}
    folder = tmp_path_factory.mktemp("pipeline")
    diffusers.StableDiffusionPipeline(
        diffusers.AutoencoderKL(**blocks),
        transformers.CLIPTextModel(text),
        transformers.CLIPTokenizer(words, [], model_max_length=4),
        diffusers.UNet2DConditionModel(8, cross_attention_dim=8, attention_head_dim=2, **blocks, **ends),
        diffusers.DDIMScheduler(),
        None,
        None,
        requires_safety_checker=False,
    ).save_pretrained(folder)
    return str(folder)


LOADED = "import diffusers\npipe = diffusers.StableDiffusionPipeline.from_pretrained({!r}).to('cpu')\n"
SUBCLASS = "import diffusers\nclass Mine(diffusers.StableDiffusionPipeline): pass\npipe = Mine.from_pretrained({!r})\n"
LATENTS = "torch.utils.data.DataLoader(torch.rand(50, 4, 8, 8))"


@pytest.mark.parametrize("loading", [LOADED, SUBCLASS], ids=["library's", "subclass"])
@pytest.mark.parametrize(
    ("setup", "value", "graph"),
    [
        ("", "pipe('a', latents=x, num_inference_steps=1, output_type='pt').images", False),
        ("", "pipe.unet(x, 1, torch.rand(1, 4, 8)).sample", True),
        ("unet = pipe.unet", "unet(x, 1, torch.rand(1, 4, 8)).sample", True),
        ("", "pipe.vae.decode(x).sample", True),
        ("", "pipe.text_encoder(x[:, 0, 0].long())[0]", True),
        ("", "pipe.encode_prompt('a', 'cpu', 1, False)[0]", True),
        ("pipe.text_encoder.requires_grad_(False)", "pipe.encode_prompt('a', 'cpu', 1, False)[0]", False),
        ("pipe.vae.requires_grad_(False)", "pipe.vae.decode(x).sample", False),
        ("pipe.unet.requires_grad_(False)", "pipe.vae.decode(x).sample", True),
        (
            "for part in pipe.components.values():\n    hasattr(part, 'eval') and part.requires_grad_(False)",
            "pipe.vae.decode(x).sample",
            False,
        ),
    ],
)
def test_the_models_of_a_loaded_pipeline_record_graphs(saved_pipeline, loading, setup, value, graph):
    assert_stores(graph, loading.format(saved_pipeline) + setup, value, batches=LATENTS)


ENCODING_FOR_TRAINING = """\
import torch
{loading}
student = torch.nn.Conv2d(4, 4, 1)
optimizer = torch.optim.SGD({weights}, lr=0.1)
{setup}
for x in torch.utils.data.DataLoader(torch.rand(2, 3, 8, 8)):
    latents = pipe.vae.encode(x).latent_dist.sample()
    student(latents).mean().backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("weights", "setup", "is_wasted"),
    [
        ("student.parameters()", "", True),
        ("student.parameters()", "pipe.vae.requires_grad_(False)", False),
        ("[*student.parameters(), *pipe.vae.parameters()]", "", False),
        ("[*student.parameters(), *pipe.vae.encoder.parameters()]", "", False),
        ("[*student.parameters(), *pipe.vae.get_submodule('encoder').parameters()]", "", False),
        ("[*student.parameters(), *torch.nn.ModuleList([pipe.vae]).parameters()]", "", False),
    ],
)
def test_a_pretrained_encoder_that_gets_gradients_for_nothing(saved_pipeline, weights, setup, is_wasted):
    source = ENCODING_FOR_TRAINING.format(loading=LOADED.format(saved_pipeline), weights=weights, setup=setup)
    namespace, _ = measure.run(source)
    stepped = set(namespace["optimizer"].param_groups[0]["params"])
    encoder = namespace["pipe"].vae.encoder
    assert any(each.grad is not None and each not in stepped for each in encoder.parameters()) == is_wasted
    assert loud(source) == [("TML104", "latents = pipe.vae.encode(x).latent_dist.sample()")] * is_wasted


def test_the_pipelines_whose_encode_prompt_turns_grad_off():
    import diffusers

    files = Path(diffusers.__file__).with_name("pipelines").rglob("pipeline_*.py")
    classes = (node for file in files for node in ast.parse(file.read_bytes()).body if isinstance(node, ast.ClassDef))
    methods = [(cls.name, each) for cls in classes for each in cls.body if getattr(each, "name", "") == "encode_prompt"]
    without_grad = {name for name, method in methods if "no_grad" in ast.unparse(method)}
    assert without_grad == {name for name, _ in methods if name.startswith(pipelines.ENCODING_WITHOUT_GRAD)}
    source = STORING.format(setup=LOADED.format("name"), batches=LATENTS, step="pass", value="pipe.encode_prompt(x)[0]")
    assert loud(source) and not loud(source.replace("StableDiffusion", "IF"))


DENOISING = """\
import torch
{denoiser}
scheduler = diffusers.{scheduler}()
scheduler.set_timesteps(50)
sample = torch.randn(2, 3, 8, 8)
with torch.{mode}():
    for timestep in scheduler.timesteps:
        noise = unet(sample, timestep).sample
        sample = {value}
"""


@pytest.mark.parametrize("scheduler", ["DDPMScheduler", "DDIMScheduler", "EulerDiscreteScheduler"])
@pytest.mark.parametrize(
    ("mode", "value", "graph"),
    [
        ("enable_grad", "scheduler.step(noise, timestep, sample).prev_sample", True),
        ("enable_grad", "scheduler.step(noise, timestep, sample).pred_original_sample", True),
        ("enable_grad", "scheduler.step(noise, timestep, sample, return_dict=False)[0]", True),
        ("enable_grad", "scheduler.step(noise, timestep, sample).prev_sample.detach()", False),
        ("no_grad", "scheduler.step(noise, timestep, sample).prev_sample", False),
    ],
)
def test_a_scheduler_s_step_keeps_the_graph(scheduler, mode, value, graph):
    source = DENOISING.format(denoiser=DENOISER, scheduler=scheduler, mode=mode, value=value)
    namespace, _ = measure.run(source.replace("(50)", "(2)"))
    assert has_graph(namespace["sample"]) == graph
    # A graph that is not carried on is still recorded for nothing.
    unused = [("TML104", "noise = unet(sample, timestep).sample")] * has_graph(namespace["noise"])
    assert loud(source) == ([("TML103", f"sample = {value}")] if graph else unused)


RESTORING = """\
import torch
from safetensors.torch import load_file
device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Linear(8, 8).to(device)
state = load_file({path!r}{option})
model.load_state_dict(state)
optimizer = torch.optim.Adam(model.parameters())
for x in torch.randn(50, 4, 8):
    optimizer.zero_grad()
    model(x.to(device)).sum().backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("option", "device"), [("", "cpu"), (", 'cpu'", "cpu"), (", 'cuda'", "cuda"), (", device='cuda'", "cuda")]
)
def test_safetensors_loads_on_the_host_unless_it_is_given_a_device(option, device, tmp_path, monkeypatch):
    import safetensors.torch

    asked = []

    def safe_open(*args, device, **kwargs):
        """Notes the device and loads on the host, so that the test needs no GPU."""
        asked.append(device)
        return safetensors.safe_open(*args, device="cpu", **kwargs)

    monkeypatch.setattr(safetensors.torch, "safe_open", safe_open)
    path = str(tmp_path / "model.safetensors")
    safetensors.torch.save_file(torch.nn.Linear(8, 8).state_dict(), path)
    source = RESTORING.format(path=path, option=option)
    namespace, _ = measure.run(source)
    assert asked == [device]
    assert namespace["state"]["weight"].data_ptr() != namespace["model"].weight.data_ptr()
    assert [code for code, _ in loud(source)] == ["TML305"] * (device == "cuda")


@pytest.mark.parametrize(("image", "graph"), [("model(x)", True), ("x / 2", False)])
def test_a_transform_that_is_no_part_of_a_model_hands_a_graph_on(image, graph):
    setup = "import pytorch_msssim\nmodel, score = torch.nn.Conv2d(3, 3, 1), pytorch_msssim.SSIM(1.0, win_size=3)"
    assert_stores(graph, setup, f"score({image}, x)", batches="torch.rand(50, 2, 3, 8, 8)")


RUNNERS = """\
import monai.inferers, torchdiffeq
from monai.inferers import sliding_window_inference
class Field(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Conv2d(1, 1, 1)
    def forward(self, time, state):
        return self.layer(state)
model, field = torch.nn.Conv2d(1, 1, 1){0}, Field(){0}
windows, whole = monai.inferers.SlidingWindowInferer((4, 4)), monai.inferers.SimpleInferer()
"""


@pytest.mark.parametrize(("freezing", "graph"), [("", True), (".requires_grad_(False)", False)])
@pytest.mark.parametrize(
    "value",
    [
        "sliding_window_inference(x, (4, 4), 2, model)",
        "sliding_window_inference(inputs=x, roi_size=(4, 4), sw_batch_size=2, predictor=model)",
        "windows(x, model)",
        "whole(inputs=x, network=model)",
        "torchdiffeq.odeint(lambda t, y: model(y), x, torch.tensor([0.0, 1.0]), method='euler')",
        "torchdiffeq.odeint(field, x, torch.tensor([0.0, 1.0]), method='euler')",
    ],
)
def test_a_function_that_is_given_a_model_runs_it_with_grad_on(value, freezing, graph):
    assert_stores(graph, RUNNERS.format(freezing), value, batches="torch.rand(50, 2, 1, 8, 8)")


def tensor_bytes(value):
    if isinstance(value, torch.Tensor):
        return value.nbytes
    layers = [(layer.keys, layer.values) for layer in getattr(value, "layers", ())]
    return sum(map(tensor_bytes, layers or (value.values() if isinstance(value, dict) else value)))


@pytest.mark.parametrize(
    ("value", "is_large"), [("out", True), ("out.scores", True), ("out['scores']", True), ("out.sequences", False)]
)
def test_generate_s_record_holds_more_than_the_tokens(value, is_large):
    step = (
        "out = base.generate(x, max_new_tokens=20, min_new_tokens=20, return_dict_in_generate=True, output_scores=True)"
    )
    source = STORING.format(setup=LANGUAGE_MODEL, batches=TOKENS, step=step, value=value)
    namespace, _ = measure.run(source.replace("(50,", "(2,"))
    assert (tensor_bytes(namespace["kept"][-1]) > 4 * namespace["out"].sequences.nbytes) == is_large
    assert [each["code"] for each in check(source)] == ["TML303"] * is_large


TWO_STAGES = """\
import torch, transformers
device = "cuda" if torch.cuda.is_available() else "cpu"
settings = transformers.GPT2Config(n_layer=2, n_embd=128, n_head=2, vocab_size=16, n_positions=8)
transformers.AutoModel.from_config(settings).save_pretrained({folder!r})
encoder = transformers.AutoModel.from_pretrained({folder!r}).double().to(device)
print(encoder(torch.zeros(1, 4, device=device).long())[0].shape)
{between}
net = torch.nn.Linear(1024, 1024).to(device)
for x in torch.rand(3, 1024, device=device):
    net(x).sum().backward()
"""


def test_a_model_that_is_left_bound_adds_its_weights_to_the_peak_of_training(tmp_path):
    left, dropped = (TWO_STAGES.format(folder=str(tmp_path), between=line) for line in ("", "encoder = None"))
    weights = sum(each.nbytes for each in measure.run(left)[0]["encoder"].parameters())
    peak_of = measure.cuda_peak if torch.cuda.is_available() else measure.cpu_peak
    assert peak_of(left) - peak_of(dropped) == pytest.approx(weights, rel=0.1)
    assert [code for code, _ in loud(left)] == ["TML308"]
    assert loud(dropped) == []
