"""A record of what the program computes, by which two runs can be compared."""

from __future__ import annotations

import ctypes
import hashlib
import random
import sys
from collections.abc import Iterable
from typing import Any

import torch

from .objects import attributes_of
from .tensors import native

_MAX_ENTRIES = 2000
_PIECE = 1 << 17
"""Elements to take at a time, so that the copies stay in the processor's cache."""


def seed_everything(seed: int) -> None:
    random.seed(seed)
    torch.manual_seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed)


class Fingerprint:
    def __init__(self) -> None:
        self.entries: dict[str, list[dict[str, Any]]] = {"losses": [], "outputs": [], "parameters": []}

    def add(self, kind: str, tensors: Iterable[torch.Tensor]) -> None:
        if len(self.entries[kind]) >= _MAX_ENTRIES:
            return
        digest = hashlib.sha256()
        total = magnitude = 0.0
        with torch.no_grad():
            for tensor in tensors:
                tensor = attributes_of(tensor).get("_local_tensor", tensor)
                if native(tensor, "layout") is not torch.strided or tensor.is_meta or tensor.is_quantized:
                    continue
                values = tensor.detach().cpu().resolve_conj().contiguous()
                for piece in (torch.view_as_real(values) if values.is_complex() else values).view(-1).split(_PIECE):
                    digest.update(ctypes.string_at(piece.data_ptr(), piece.numel() * piece.element_size()))
                    real = piece.to(torch.float64, copy=True).nan_to_num_(0.0, 0.0, 0.0)
                    total += real.sum().item()
                    magnitude += real.abs_().sum().item()
        self.entries[kind].append({"digest": digest.hexdigest()[:16], "sum": total, "magnitude": magnitude})
