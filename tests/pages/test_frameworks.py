"""The table of frameworks, against the real libraries."""

import gc
import importlib
import weakref
from collections import defaultdict

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from torchmemlint.flow.semantics.frameworks import BACKWARD_METHODS, DETACHING_CALLS, FRAMEWORKS, STEP_CALLBACKS

pytestmark = [pytest.mark.stacks, pytest.mark.filterwarnings("ignore")]

TABLE = {framework.name: framework for framework in FRAMEWORKS}
BATCHES = 6
# Lightning 2, which the tests have, refuses a module with these.
LIGHTNING_1 = {"validation_epoch_end", "test_epoch_end", "validation_step_end", "test_step_end"}


class Spy:
    """Overrides every method that the table lists for a framework, and notes how each one is called."""

    def __init__(self, name):
        self.steps = {method: step for method, step in TABLE[name].steps.items() if method not in LIGHTNING_1}
        self.calls = defaultdict(list)
        self.backpropagated = set()

    def subclass(self, base):
        return type("Spied", (base,), {name: self.wrap(name, base) for name in self.steps if hasattr(base, name)})

    def wrap(self, name, base):
        def method(instance, *args, **kwargs):
            live = tuple(index for index, arg in enumerate(args) if getattr(arg, "grad_fn", None) is not None)
            self.calls[name].append((torch.is_grad_enabled(), live))
            result = getattr(base, name)(instance, *args, **kwargs)
            if getattr(result, "grad_fn", None) is not None:
                result.register_hook(lambda grad: self.backpropagated.add(name))
            return result

        return method

    def assert_matches_table(self, *, except_for=()):
        assert self.calls.keys() == self.steps.keys()
        for name, step in self.steps.items():
            if name not in except_for:
                assert set(self.calls[name]) == {(step.grad, step.live_arguments)}, name
            assert (len(self.calls[name]) >= BATCHES // 2) == step.per_batch, name
            assert (name in self.backpropagated) == step.backpropagates_result, name


def watched_loss(shape=()):
    """A value with a graph, and a weak reference to an object that lives exactly as long as that graph."""

    def marker():
        pass

    value = torch.rand(shape, requires_grad=True) * 0.5
    value.grad_fn.metadata["marker"] = marker
    return value, weakref.ref(marker)


def keeps_graph(call, shape=()):
    value, graph = watched_loss(shape)
    call(value)
    del value
    if graph() is not None:
        gc.collect()
    return graph() is not None


def test_the_probe_sees_a_kept_graph():
    kept = []
    assert keeps_graph(lambda value: kept.append(value + 1))
    assert not keeps_graph(lambda value: kept.append(value.detach()))


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("Lightning", "lightning.pytorch"),
        ("Hugging Face Trainer", "transformers"),
        ("Hugging Face callback", "transformers"),
        ("torchmetrics", "torchmetrics"),
        ("Ignite metric", "ignite.metrics"),
    ],
)
def test_base_classes_exist(name, module):
    assert module.partition(".")[0] in TABLE[name].packages
    for base in TABLE[name].bases:
        assert issubclass(getattr(importlib.import_module(module), base), nn.Module) == TABLE[name].is_module


def test_every_callback_class_of_lightning_is_known():
    from lightning.pytorch import callbacks

    classes = [cls for cls in vars(callbacks).values() if isinstance(cls, type) and issubclass(cls, callbacks.Callback)]
    assert len(classes) > 20
    assert [cls.__name__ for cls in classes if not cls.__name__.endswith(TABLE["Lightning callback"].bases)] == []


def lightning_trainer(**options):
    import lightning

    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(accelerator="cpu", max_epochs=1, num_sanity_val_steps=0, logger=False, **quiet, **options)


def lightning_module():
    import lightning

    class Regressor(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(2, 1)

        def training_step(self, batch, *_):
            return self.layer(batch).mean()

        validation_step = test_step = predict_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    return Regressor


def test_lightning_modules_and_callbacks():
    from lightning.pytorch.callbacks import BasePredictionWriter

    class Writer(BasePredictionWriter):
        def write_on_batch_end(self, *_):
            pass

        write_on_epoch_end = write_on_batch_end

    module_spy, callback_spy = Spy("Lightning"), Spy("Lightning callback")
    module = module_spy.subclass(lightning_module())()
    trainer = lightning_trainer(callbacks=[callback_spy.subclass(Writer)("batch_and_epoch")])
    loader = DataLoader(torch.randn(BATCHES, 2))
    trainer.fit(module, loader, loader)
    trainer.test(module, loader, verbose=False)
    trainer.predict(module, loader)
    module_spy.assert_matches_table()
    callback_spy.assert_matches_table()


def test_lightning_hands_a_callback_each_batchs_predictions():
    import lightning

    position, given = TABLE["Lightning callback"].steps["on_predict_batch_end"].outputs_argument, []

    class Collector(lightning.Callback):
        def on_predict_batch_end(self, *arguments):
            given.append(arguments[position])

    trainer = lightning_trainer(callbacks=[Collector()])
    predictions = trainer.predict(lightning_module()(), DataLoader(torch.randn(BATCHES, 2)))
    assert len(given) == BATCHES and torch.equal(torch.stack(given), torch.stack(predictions))


@pytest.mark.parametrize(("options", "kept"), [({}, BATCHES), ({"return_predictions": False}, 1)])
def test_lightning_keeps_every_prediction_unless_it_is_told_not_to(options, kept):
    import lightning

    given, alive = [], []

    class Counter(lightning.Callback):
        def on_predict_batch_end(self, trainer, module, outputs, *_):
            given.append(weakref.ref(outputs))
            alive.append(sum(each() is not None for each in given))

    trainer = lightning_trainer(callbacks=[Counter()])
    trainer.predict(lightning_module()(), DataLoader(torch.randn(BATCHES, 2)), **options)
    assert max(alive) == kept


def test_lightning_logs_detach_and_manual_backward_backpropagates():
    seen = {}

    class Manual(lightning_module()):
        def training_step(self, batch, *_):
            seen["log"] = keeps_graph(lambda value: self.log("a", value, on_epoch=True))
            seen["log_dict"] = keeps_graph(lambda value: self.log_dict({"b": value}, on_epoch=True))
            self.manual_backward(self.layer(batch).mean())
            seen["manual_backward"] = self.layer.weight.grad is not None

    module = Manual()
    module.automatic_optimization = False
    lightning_trainer().fit(module, DataLoader(torch.randn(1, 2)))
    assert seen == {"log": False, "log_dict": False, "manual_backward": True}
    assert {"log", "log_dict"} <= DETACHING_CALLS and "manual_backward" in BACKWARD_METHODS


def test_fabric(tmp_path):
    from lightning.fabric import Fabric
    from lightning.fabric.loggers import CSVLogger

    fabric = Fabric(accelerator="cpu", loggers=CSVLogger(tmp_path))
    weight = torch.ones(1, requires_grad=True)
    fabric.backward(weight.sum())
    assert weight.grad is not None and "backward" in BACKWARD_METHODS
    assert not keeps_graph(lambda value: fabric.log("a", value))
    assert not keeps_graph(lambda value: fabric.log_dict({"a": value}))


def test_hugging_face_trainer_and_callbacks(tmp_path):
    import transformers

    class Regressor(nn.Linear):
        def forward(self, x, labels):
            output = super().forward(x)
            return {"loss": (output - labels).square().mean(), "logits": output}

    trainer_spy, callback_spy = Spy("Hugging Face Trainer"), Spy("Hugging Face callback")
    rows = [{"x": torch.randn(2), "labels": torch.randn(1)} for _ in range(BATCHES)]
    trainer = trainer_spy.subclass(transformers.Trainer)(
        model=Regressor(2, 1),
        args=transformers.TrainingArguments(
            str(tmp_path),
            use_cpu=True,
            num_train_epochs=1,
            per_device_train_batch_size=1,
            per_device_eval_batch_size=1,
            gradient_accumulation_steps=2,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        ),
        train_dataset=rows,
        callbacks=[callback_spy.subclass(transformers.TrainerCallback)()],
    )
    trainer.train()
    assert {grad for grad, _ in trainer_spy.calls["compute_loss"]} == {trainer_spy.steps["compute_loss"].grad}
    trainer.evaluate(rows)
    trainer.predict(rows)
    trainer_spy.assert_matches_table(except_for=["compute_loss"])
    callback_spy.assert_matches_table()


def test_accelerate(tmp_path):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(True)
    accelerator = Accelerator(cpu=True, log_with="tensorboard", project_dir=tmp_path)
    accelerator.init_trackers("run")
    weight = torch.ones(1, requires_grad=True)
    accelerator.backward(weight.sum())
    assert weight.grad is not None
    assert not keeps_graph(lambda value: accelerator.log({"a": value}, step=0))
    accelerator.end_training()


@pytest.mark.parametrize("full_state_update", [False, True])
def test_torchmetrics(full_state_update):
    import torchmetrics

    class Total(torchmetrics.Metric):
        def __init__(self):
            super().__init__()
            self.add_state("total", torch.zeros(()), dist_reduce_fx="sum")

        def update(self, value):
            self.total += value
            modes.append(torch.is_grad_enabled())

        def compute(self):
            return self.total

    Total.full_state_update = full_state_update
    modes, metric = [], Total()
    assert not keeps_graph(metric.update)
    assert modes == [TABLE["torchmetrics"].steps["update"].grad]
    metric(watched_loss()[0])
    assert metric.total.grad_fn is None


@pytest.mark.parametrize("path", STEP_CALLBACKS)
def test_ignite(path):
    from ignite.metrics import Average

    module, _, name = path.rpartition(".")
    weight, modes = torch.ones(1, requires_grad=True), []

    def step(engine, batch):
        modes.append(torch.is_grad_enabled())
        return weight.sum()

    engine = getattr(importlib.import_module(module), name)(step)
    metric_spy = Spy("Ignite metric")
    metric_spy.subclass(Average)(output_transform=torch.Tensor.detach).attach(engine, "mean")
    engine.run(range(BATCHES))
    assert modes == [STEP_CALLBACKS[path].grad] * BATCHES
    assert (weight.grad is not None) == STEP_CALLBACKS[path].backpropagates_result
    metric_spy.assert_matches_table()


@pytest.mark.parametrize(
    ("method", "shape"),
    [
        ("add_scalar", ()),
        ("add_scalars", ()),
        ("add_histogram", (8,)),
        ("add_image", (3, 4, 4)),
        ("add_images", (2, 3, 4, 4)),
    ],
)
def test_tensorboard(method, shape, tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    assert method in DETACHING_CALLS
    with SummaryWriter(tmp_path) as writer:
        write = getattr(writer, method)
        assert not keeps_graph(lambda value: write("tag", {"a": value} if method == "add_scalars" else value), shape)
