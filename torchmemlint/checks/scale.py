"""Signs of how large a run's model is, for findings that cost one copy of its weights."""

from __future__ import annotations

from collections.abc import Collection

from torchmemlint.flow.state.events import OutsideCall
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import Const
from torchmemlint.syntax.outline import last_name

SPREADS_OVER_DEVICES = ("DistributedDataParallel", "FullyShardedDataParallel", "init_process_group", "Accelerator")
_FOR_LARGE_MODELS = frozenset({*SPREADS_OVER_DEVICES, "fully_shard", "from_pretrained", "autocast", "GradScaler"})
_TINY_DATA_SETS = frozenset({"MNIST", "FashionMNIST", "KMNIST", "EMNIST", "CIFAR10", "CIFAR100", "SVHN", "USPS"})
_WIDE = 1024


def looks_large(run: Run) -> bool:
    """The file uses what people take up for large models, or the run builds one."""
    return file_calls(run, _FOR_LARGE_MODELS) or any(map(_builds_something_large, run.events.outside_calls))


def looks_small(run: Run) -> bool:
    """The file trains on one of the classic sets of tiny images, whose models are nowhere near the size of a card."""
    paths = (path for _, usage in run.index.checked.outline.scopes() for path in (*usage.calls, *usage.reads))
    return any(last_name(path) in _TINY_DATA_SETS for path in paths) and not looks_large(run)


def file_calls(run: Run, names: Collection[str]) -> bool:
    return any(last_name(path) in names for _, usage in run.index.checked.outline.scopes() for path in usage.calls)


def _builds_something_large(call: OutsideCall) -> bool:
    if call.name.startswith(("transformers.", "diffusers.", "torch.nn.Transformer")):
        return True
    # A wide input alone, as after the flattening in a small convolutional network, comes to a few megabytes.
    given = call.arguments.values[1:] if call.name == "torch.nn.Linear" else call.arguments.values
    sizes = (each.value for each in given if isinstance(each, Const))
    return call.name.startswith("torch.nn.") and any(isinstance(size, int) and size >= _WIDE for size in sizes)
