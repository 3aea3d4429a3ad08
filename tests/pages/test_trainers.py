"""What `check` says of the memory that Hugging Face's and Lightning's trainers keep, against what they really do."""

import pytest
import torch

from tests.pages import measure
from tests.pages.checking import check

pytestmark = [pytest.mark.stacks, pytest.mark.filterwarnings("ignore")]

EVALUATION = """\
import torch, transformers
settings = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=500, bos_token_id=0, eos_token_id=0)
settings.pad_token_id = 1
model = transformers.{kind}.from_config(settings)
ids = torch.arange(2, 18)
rows = [dict(input_ids=ids, labels={labels})] * 12
sizes = []
def score(result, compute_result=True):
    sizes.append(result.predictions.nbytes)
    return dict()
options = transformers.TrainingArguments({folder!r}, per_device_eval_batch_size=2, report_to=[], {option})
transformers.Trainer(model=model, args=options, eval_dataset=rows, {given}).evaluate()
"""
ALL_LOGITS = 12 * 16 * 500 * 4
METRICS = "compute_metrics=score"


@pytest.mark.parametrize(
    ("kind", "option", "given", "level"),
    [
        ("AutoModelForCausalLM", "", METRICS, "warning"),
        ("AutoModelForCausalLM", "eval_accumulation_steps=1", METRICS, "note"),
        ("AutoModelForCausalLM", "batch_eval_metrics=True", METRICS, None),
        ("AutoModelForCausalLM", "prediction_loss_only=True", METRICS, None),
        ("AutoModelForCausalLM", "", f"{METRICS}, preprocess_logits_for_metrics=lambda x, y: x.argmax(-1)", None),
        ("AutoModelForCausalLM", "", "compute_metrics=None", None),
        ("AutoModelForSequenceClassification", "", METRICS, None),
    ],
)
def test_the_trainer_gathers_every_logit_for_its_metrics(tmp_path, kind, option, given, level):
    labels = "ids" if kind.endswith("LM") else "0"
    source = EVALUATION.format(kind=kind, labels=labels, folder=str(tmp_path), option=option, given=given)
    assert (ALL_LOGITS in measure.run(source)[0]["sizes"]) == bool(level)
    assert [(each["code"], each["level"]) for each in check(source)] == [("TML303", level)] * bool(level)


DISTILLING = """\
import lightning, torch, transformers
settings = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=16, bos_token_id=0, eos_token_id=0)
class Probe(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = transformers.AutoModel.from_config(settings)
        self.head = torch.nn.Linear(8, 1)
        {setup}
    def training_step(self, batch, number):
        return self.head(self.encoder(batch)[0]).mean()
    def configure_optimizers(self):
        return torch.optim.SGD({weights}, lr=0.1)
probe = Probe()
before = probe.state_dict()["encoder.wte.weight"].clone()
trainer = lightning.Trainer(max_steps=2, logger=False, enable_checkpointing=False, enable_progress_bar=False)
trainer.fit(probe, torch.utils.data.DataLoader(torch.randint(16, (4, 8))))
"""


@pytest.mark.parametrize(
    ("setup", "weights", "is_wasted"),
    [
        ("", "self.head.parameters()", True),
        ("", "self.parameters()", False),
        ("", "[*self.head.parameters(), *self.encoder.parameters()]", False),
        ("self.both = torch.nn.ModuleList([self.encoder, self.head])", "self.both.parameters()", False),
        ("", "self.trainer.model.parameters()", False),
        ("self.top = self.encoder.wte", "self.top.parameters()", False),
        (
            "self.requires_grad_(False).head.requires_grad_()",
            "self.head.parameters()",
            False,
        ),
        ("self.encoder.requires_grad_(False)", "self.head.parameters()", False),
    ],
)
def test_a_model_that_lightnings_optimizer_leaves_out_gets_gradients_for_nothing(setup, weights, is_wasted):
    source = DISTILLING.format(setup=setup, weights=weights)
    namespace, _ = measure.run(source)
    weight = namespace["probe"].encoder.wte.weight
    assert (weight.grad is not None and torch.equal(weight.cpu(), namespace["before"])) == is_wasted
    assert [(each["code"], each["level"]) for each in check(source)] == [("TML104", "warning")] * is_wasted
