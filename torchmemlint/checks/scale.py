"""Signs of how large a run's model and its batches are."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import lru_cache
from itertools import islice

from torchmemlint.checks.loading import HUBS, may_have_weights
from torchmemlint.flow.semantics import evidence
from torchmemlint.flow.semantics.reach import packages_of
from torchmemlint.flow.semantics.tensor_calls import device_of
from torchmemlint.flow.state.events import Forward, OutsideCall
from torchmemlint.flow.state.places import Loop, Place
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import Const, Data, Device, External, Holder, Instance, Role, Value
from torchmemlint.syntax import ir
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Outline, last_name

SPREADS_OVER_DEVICES = ("DistributedDataParallel", "FullyShardedDataParallel", "init_process_group", "Accelerator")
_FOR_LARGE_MODELS = frozenset({*SPREADS_OVER_DEVICES, "fully_shard", "from_pretrained", "autocast", "GradScaler"})
_BACKBONES = frozenset({"DataParallel", "create_model", "ResNet", "resnet50", "resnet101", "vgg16", "vgg19"})
_DEEP_RESNETS = ("resnet50", "resnet101", "resnet152")
_LARGE_IN_TORCHVISION = ("convnext_", "resnext", "swin_", "vit_", "maxvit_", "fasterrcnn_resnet", "maskrcnn_resnet")
"""The families whose smallest member has about as many weights as a ResNet-50."""
_MAKERS = (".from_pretrained", "create_model", *_DEEP_RESNETS)
_MOST_FILES = 40
_TINY_DATA_SETS = frozenset({"MNIST", "FashionMNIST", "KMNIST", "EMNIST", "CIFAR10", "CIFAR100", "SVHN", "USPS"})
_FOR_SMALL_MODELS = ("dgl", "torch_geometric", "gym", "gymnasium", "dm_control")
_WIDE = 1024


def looks_large(run: Run) -> bool:
    """The file uses what people take up for large models, or the run builds one."""
    return file_calls(run, _FOR_LARGE_MODELS) or any(map(_builds_something_large, run.events.outside_calls))


def program_looks_large(run: Run) -> bool:
    """The file spreads its model over devices, or it or one of its imports takes a pretrained one."""
    if _names_a_tiny_data_set(run.index.checked.outline):
        return False
    return file_calls(run, SPREADS_OVER_DEVICES) or any(_takes_a_pretrained_model(run, each) for each in _program(run))


def _takes_a_pretrained_model(run: Run, module: Module) -> bool:
    """VGG is left out, since it is mostly there for a loss."""
    for scope, usage in module.outline.scopes():
        paths = (
            path for path in usage.calls if path.endswith(_MAKERS) or last_name(path).startswith(_LARGE_IN_TORCHVISION)
        )
        if any(_makes_a_large_model(run.index.symbols.outside_name(module, path, scope) or path) for path in paths):
            return True
    return False


def _makes_a_large_model(name: str) -> bool:
    maker, _, function = name.rpartition(".")
    if function == "from_pretrained":
        return may_have_weights(maker) and not maker.startswith("torch.nn")
    if function.startswith(_LARGE_IN_TORCHVISION):
        return maker.startswith(("torchvision", "timm"))
    return function.endswith(_DEEP_RESNETS) or name.startswith("timm")


def _program(run: Run) -> Iterator[Module]:
    """The checked file, and the nearest of the project's files that it imports at any depth."""
    reached = [run.index.checked]
    for module in reached:
        yield module
        others = (each for each in run.index.imported_modules(module) if each not in reached)
        reached.extend(islice(others, _MOST_FILES - len(reached)))


def looks_small(run: Run) -> bool:
    """The file trains on one of the classic sets of tiny images, whose models are nowhere near the size of a card."""
    return _names_a_tiny_data_set(run.index.checked.outline) and not looks_large(run)


@lru_cache(maxsize=16)
def _names_a_tiny_data_set(outline: Outline) -> bool:
    paths = (path for _, usage in outline.scopes() for path in (*usage.calls, *usage.reads))
    return not _TINY_DATA_SETS.isdisjoint(map(last_name, paths))


def is_an_application(run: Run) -> bool:
    """The project is scripts and no library, so its own code shows what it is used for."""
    return not run.index.is_installable and not all(map(run.index.is_in_a_package, run.index.scripts()))


def runs_nothing_large(run: Run) -> bool:
    """The project has scripts of its own, and none of its files uses what people take up for large models."""
    is_hinted_at = looks_large(run) or run.index.is_called_anywhere(_FOR_LARGE_MODELS | _BACKBONES)
    return not is_hinted_at and any(run.index.scripts())


def has_few_weights(run: Run) -> bool:
    """A graph network has a few megabytes of them, however large its graphs are, and so has an agent for a game."""
    is_of_that_kind = not packages_of(run.index.checked).isdisjoint(_FOR_SMALL_MODELS) or (
        is_an_application(run) and any(map(run.index.is_named_elsewhere, _FOR_SMALL_MODELS))
    )
    return is_of_that_kind and not looks_large(run)


def acts_on_one_observation(run: Run, loop: Loop) -> bool:
    """The loop has `observation, reward, done, info = env.step(action)`, and the agent is no pretrained model."""
    statements = ir.statements_in([loop.start.statement]) if loop.start else ()
    return any(
        isinstance(statement, ir.Assign)
        and ir.called_name(statement.value) == "step"
        and isinstance(statement.targets[0], ir.Display)
        and len(statement.targets[0].items) in (4, 5)
        for statement in statements
    ) and not file_calls(run, ("from_pretrained",))


def first_move(run: Run, models: Collection[Value | None]) -> Place | None:
    """Where one of them is first put on the device, as opposed to the host or into another type."""
    for call in (each for each in run.events.outside_calls if each.receiver in models and each.receiver):
        target = call.arguments.get(0, "device") if call.name == "to" else None
        is_a_device = target is not None and not isinstance(target, External) and device_of(target) is not Device.HOST
        if call.name == "cuda" or is_a_device:
            return call.place
    return None


def is_from_a_hub(model: Value) -> bool:
    return isinstance(model, Data) and model.origin.startswith(HUBS)


def is_part_of_a_model(model: Holder) -> bool:
    return any(each.is_module for each in model.lineage() if each is not model)


def is_one_layer(model: Value | None) -> bool:
    """As the head on a large model's features is."""
    return isinstance(model, Data) and model.role is Role.LAYER and model.origin != "torch.nn.Sequential"


def is_mostly_frozen(run: Run, forward: Forward) -> bool:
    """A head on a frozen backbone saves little."""
    model = forward.model
    return model.is_partly_frozen or (isinstance(model, Instance) and evidence.freezes_a_part(run.index, model.cls))


def file_calls(run: Run, names: Collection[str]) -> bool:
    return any(last_name(path) in names for _, usage in run.index.checked.outline.scopes() for path in usage.calls)


def _builds_something_large(call: OutsideCall) -> bool:
    if call.name.startswith(("transformers.", "diffusers.", "torch.nn.Transformer")):
        return True
    # A wide input alone, as after the flattening in a small convolutional network, comes to a few megabytes.
    given = call.arguments.values[1:] if call.name == "torch.nn.Linear" else call.arguments.values
    sizes = (each.value for each in given if isinstance(each, Const))
    return call.name.startswith("torch.nn.") and any(isinstance(size, int) and size >= _WIDE for size in sizes)
