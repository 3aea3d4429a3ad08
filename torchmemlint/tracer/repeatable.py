"""Makes a program compute the same in every run, whatever it asks of cuDNN."""

from __future__ import annotations

import os
import random
import sys
import warnings
from typing import Any

import torch
import torch.utils.deterministic

from .tensors import graph_nodes

_MAX_NODES = 100_000


def make_repeatable(seed: int) -> None:
    random.seed(seed)
    torch.manual_seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed)
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    # Benchmarking picks kernels by the clock, so `cudnn.benchmark = True` is made to do nothing.
    torch.backends.cudnn.benchmark = False
    settings: Any = type(torch.backends.cudnn)
    settings.benchmark = property(lambda _: False, lambda *_: None)
    torch.backends.cuda.enable_cudnn_sdp(False)  # It has no deterministic backward pass.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    warnings.filterwarnings("ignore", message=".*(deterministic implementation|non-deterministic algorithm)")
    prefer_deterministic_kernels()


def prefer_deterministic_kernels(*_: object) -> None:
    """Insisting on them would end a program that uses an operation with no such kernel."""
    torch._C._set_deterministic_algorithms(True, warn_only=True)


def _insist(_: object) -> None:
    torch._C._set_deterministic_algorithms(True, warn_only=False)


def steady_attention(nodes: list[Any]) -> None:
    """Fused attention on a GPU takes its deterministic backward pass only while torch insists on one."""
    for node in graph_nodes(nodes, set(), _MAX_NODES):
        if type(node).__name__.startswith("ScaledDotProduct"):
            node.register_prehook(_insist)
            node.register_hook(prefer_deterministic_kernels)
