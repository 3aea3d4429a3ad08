"""A record of what the program computes, reads out of tensors and prints, by which two runs can be compared."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import linecache
import math
import os
import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch

from .forwards import parameters_of
from .objects import attributes_of
from .places import USER, owner_of, path_of, torch_folder
from .tensors import native, unobserved

Summary = tuple[bytes, float, float]
"""A digest of some values, their sum, and the sum of their magnitudes."""

_ROW = 1024
_SINGLE_ENTRIES = 200
_MAX_PLACES = 200
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_READING_METHODS = ("item", "tolist", "numpy", "__float__", "__int__", "__bool__", "__repr__", "__reduce_ex__")
_READING_FOR_OTHERS = ("_tensor.py", "serialization.py")
_NO_RESULT = re.compile(r",\s*(grad_fn=<.*?>|requires_grad=True|device='[\w:]+')|0x[0-9a-f]{6,}|\s")
"""What a printed tensor or object says about its graph and its whereabouts, and how its lines are wrapped."""


class Series:
    """Entries of [how many values so far, digest, sum, magnitude]. Later entries stand for ever more values."""

    def __init__(self) -> None:
        self.entries: list[list[Any]] = []
        self._count = self._closes_at = 0

    def add(self, digest: bytes, total: float = 0.0, magnitude: float = 0.0) -> None:
        self._count += 1
        if self._count > self._closes_at:
            self._closes_at = self._count + self._count // _SINGLE_ENTRIES * 16
            self.entries.append([0, "", 0.0, 0.0])
        _, earlier, sum_so_far, magnitude_so_far = self.entries[-1]
        combined = hashlib.sha256(earlier.encode() + digest).hexdigest()[:16]
        self.entries[-1] = [self._count, combined, sum_so_far + total, magnitude_so_far + magnitude]


class Fingerprint:
    def __init__(self, fetch: Callable[[torch.Tensor], None]) -> None:
        """`fetch` brings back a tensor whose memory was moved away."""
        self._fetch = fetch
        self._series: dict[str, Series] = {}
        self._counters: dict[tuple[int, str], int] = {}
        self._on_threads: list[str] = []
        self._places: dict[str, dict[str, Any]] = {}
        self._used: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def start(self) -> None:
        for name in _READING_METHODS:
            setattr(torch.Tensor, name, self._noting_reads(getattr(torch.Tensor, name)))
        with contextlib.suppress(AttributeError):  # There may be no standard output.
            sys.stdout.write = self._noting_text(sys.stdout.write)  # type: ignore[method-assign]

    def add(self, kind: str, tensors: Iterable[torch.Tensor]) -> None:
        summary = self._summary(tensors)
        if threading.current_thread() is threading.main_thread():
            self._series.setdefault(kind, Series()).add(*summary)
        elif kind in ("losses", "outputs") and len(self._on_threads) < _SINGLE_ENTRIES * 10:
            self._on_threads.append(summary[0].hex()[:16])  # Threads take turns in no fixed order.

    def note_use(self, owner: object) -> None:
        self._used.pop(id(owner), None)
        self._used[id(owner)] = owner

    def add_state(self, optimizer: torch.optim.Optimizer | None) -> None:
        """Of the optimizer and the models that it trains: which others are alive may be what a fix changes."""
        owners = list(self._used.values())
        if optimizer is None:
            owners = owners[-1:]  # The one that this backward pass is most likely for.
        else:
            trained = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
            models = [model for model in owners if not trained.isdisjoint(map(id, parameters_of(model)))]
            owners = [*(models or owners), optimizer]  # A wrapper may train copies of the model's parameters.
        for owner in owners:
            self._used.pop(id(owner), None)
        parameters: dict[int, torch.Tensor] = {}
        counters: dict[tuple[int, str], int] = {}
        buffers, keys = [], []
        for owner in owners:
            if isinstance(owner, torch.optim.Optimizer):
                parameters.update({id(p): p for group in owner.param_groups for p in group["params"]})
                continue
            for prefix, module in torch.nn.Module.named_modules(owner):
                own_parameters, own_buffers = dict(module._parameters.items()), dict(module._buffers.items())
                parameters.update({id(p): p for p in own_parameters.values() if p is not None})
                buffers += [buffer for buffer in own_buffers.values() if buffer is not None]
                keys += [f"{prefix}.{name}" for name in (*own_parameters, *own_buffers)]
                plain = ((name, value) for name, value in vars(module).items() if type(value) in (int, list))
                counters.update({(id(module), name): len(v) if type(v) is list else v for name, v in plain})
        # A recomputed block counts its calls, or adds to a list, twice.
        moved = [abs(count - self._counters.get(key, count)) for key, count in counters.items()]
        self._counters = counters
        self._series.setdefault("counters", Series()).add(str(sum(moved)).encode(), sum(moved), sum(moved))
        self.add("parameters", parameters.values())
        self.add("buffers", buffers)
        self._series.setdefault("keys", Series()).add(" ".join(keys).encode(), len(keys), len(keys))

    def record(self) -> dict[str, Any]:
        return {
            "series": {kind: series.entries for kind, series in list(self._series.items())},
            "on_threads": self._on_threads,
            "places": [{**place, "entries": place["entries"].entries} for place in list(self._places.values())],
        }

    def _summary(self, tensors: Iterable[torch.Tensor]) -> Summary:
        digest = hashlib.sha256()
        total = magnitude = 0.0
        with torch.no_grad():
            for whole in tensors:
                tensor = attributes_of(whole).get("_local_tensor", whole)
                if _has_plain_values(tensor):
                    self._fetch(tensor)
                    for data, part, size in _pieces(tensor):
                        digest.update(data)
                        total, magnitude = total + part, magnitude + size
        return digest.digest(), total, magnitude

    def _at(self, frame: FrameType, kind: str) -> Series | None:
        """Lines move when a file is edited, so a place goes by its text."""
        path = path_of(frame.f_code.co_filename)
        text = linecache.getline(path, frame.f_lineno).strip()
        key = f"{kind} {path} {text}"
        if key not in self._places and len(self._places) < _MAX_PLACES:
            self._places[key] = {"kind": kind, "path": path, "line": frame.f_lineno, "text": text, "entries": Series()}
        return self._places[key]["entries"] if key in self._places else None

    def _noting_reads(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def read(tensor: torch.Tensor, *arguments: Any, **options: Any) -> Any:
            with contextlib.suppress(Exception), unobserved():  # The program's own call says what is wrong, if any.
                self._note_read(tensor, sys._getframe(1))
            return method(tensor, *arguments, **options)

        _keep_from_compiler(read)
        return read

    def _note_read(self, tensor: torch.Tensor, frame: FrameType) -> None:
        self._fetch(tensor)
        while frame.f_back and frame.f_code.co_filename.removeprefix(torch_folder()) in _READING_FOR_OTHERS:
            frame = frame.f_back
        # A checkpointed block reads again, in the backward pass, what it read in the forward pass.
        in_backward = torch._C._current_graph_task_id() != -1
        if not in_backward and not frame.f_code.co_filename.startswith((torch_folder(), os.path.dirname(__file__))):
            series = self._at(frame, "read")
            if series is not None:
                series.add(*self._summary([tensor]))

    def _noting_text(self, write: Callable[[str], int]) -> Callable[[str], int]:
        def noting(text: str, /) -> int:
            frame = sys._getframe(1)
            if owner_of(frame.f_code.co_filename) is USER and isinstance(text, str) and text.strip():
                series = self._at(frame, "printed")
                if series is not None:
                    series.add(_NO_RESULT.sub("", text).encode(errors="replace"))
            return write(text)

        _keep_from_compiler(noting)
        return noting


def _keep_from_compiler(function: Callable[..., Any]) -> None:
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    else:
        frames.skip_code(function.__code__)


def _has_plain_values(tensor: torch.Tensor) -> bool:
    if native(tensor, "layout") is not torch.strided or tensor.is_meta or tensor.is_quantized or tensor.is_nested:
        return False
    wrapped = torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
    return not wrapped and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def _pieces(tensor: torch.Tensor) -> Iterable[Summary]:
    """A large tensor is summed row by row where it is, bits and values: a copy would be slow, and raise the peak."""
    values = tensor.detach().resolve_conj().resolve_neg()
    values = torch.view_as_real(values) if values.is_complex() else values
    if values.numel() > _ROW:
        values = values.permute(sorted(range(values.dim()), key=lambda axis: -values.stride()[axis]))
    flat = values.contiguous().view(-1)
    in_rows = max(flat.numel() - 1, 0) // _ROW * _ROW
    if in_rows:
        rows, integers = flat[:in_rows].view(-1, _ROW), _INTEGERS[flat.element_size()]
        bits = rows.view(integers).sum(1, dtype=integers).cpu()
        if flat.is_floating_point() and flat.element_size() > 1:
            wide = torch.promote_types(flat.dtype, torch.float32)
            sums, sizes = rows.sum(1, dtype=wide), torch.linalg.vector_norm(rows, 1, 1, dtype=wide)
        else:
            sums = sizes = bits
        yield _bytes_of(bits), _total(sums), _total(sizes.double().abs())
    rest = flat[in_rows:].cpu()
    numbers = [float(number) for number in torch._C._TensorBase.tolist(rest) if math.isfinite(number)]
    yield _bytes_of(rest), sum(numbers), sum(map(abs, numbers))


def _bytes_of(values: torch.Tensor) -> bytes:
    return ctypes.string_at(torch._C._TensorBase.data_ptr(values), values.numel() * values.element_size())


def _total(values: torch.Tensor) -> float:
    return float(torch._C._TensorBase.item(values.double().nan_to_num(0.0, 0.0, 0.0).sum()))
