"""Lets the CPU stand in for the GPU that a program insists on, so that a machine with none can weigh it.

Functions are replaced because a torch function mode would miss other threads, and blocks that backward recomputes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.jit._builtins import _register_builtin
from torch.utils._device import _device_constructors

_BEFORE_CUDAS_OWN = 19
"""The priority of a deserializer."""
_IDLE = ("set_device", "synchronize", "reset_peak_memory_stats", "set_per_process_memory_fraction")


def _on_the_cpu(device: Any) -> Any:
    is_named = isinstance(device, str | torch.device) and str(device).startswith("cuda")
    return "cpu" if is_named or type(device) is int else device


def _diverted(function: Callable[..., Any], position: int | None = None) -> Callable[..., Any]:
    """The device is a keyword, or at `position`."""

    @functools.wraps(function)
    def diverted(*arguments: Any, **options: Any) -> Any:
        given = [_on_the_cpu(value) if index == position else value for index, value in enumerate(arguments)]
        options.update({name: _on_the_cpu(options[name]) for name in ("device", "device_type") if name in options})
        options.pop("pin_memory", None)
        return function(*given, **options)

    return diverted


def _autocast_as_on_a_gpu(initialise: Callable[..., None]) -> Callable[..., None]:
    def initialised(self: Any, device_type: str, dtype: Any = None, *arguments: Any, **options: Any) -> None:
        dtype = dtype or (torch.float16 if device_type == "cuda" else None)
        initialise(self, _on_the_cpu(device_type), dtype, *arguments, **options)

    return initialised


def stand_in_for_the_gpu() -> None:
    """`torch.cuda.is_available()` stays false, so a library that asks takes its own way."""
    tensor: Any = torch.Tensor
    _device_constructors()  # torch remembers the first answer, which must have the real functions.
    schemas = (schema for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("aten::"))
    for operator in {schema.name for schema in schemas if any(given.name == "device" for given in schema.arguments)}:
        name = operator.removeprefix("aten::")
        if callable(vars(torch).get(name)) and not isinstance(vars(torch)[name], type):
            setattr(torch, name, _diverted(vars(torch)[name]))
            _register_builtin(vars(torch)[name], operator)
        if name.startswith("new_") or name == "to":
            setattr(tensor, name, _diverted(getattr(tensor, name), 1 if name == "to" else None))
    tensor.cuda = lambda self, *_, memory_format=torch.preserve_format, **__: self.to(memory_format=memory_format)
    tensor.pin_memory = lambda self, *_, **__: self
    torch._C._nn._parse_to = _diverted(torch._C._nn._parse_to, 0)
    torch.set_default_device = _diverted(torch.set_default_device, 0)
    contexts: Any = torch.utils._device.DeviceContext, torch.autocast
    contexts[0].__init__ = _diverted(contexts[0].__init__, 1)
    contexts[1].__init__ = _autocast_as_on_a_gpu(contexts[1].__init__)
    torch.serialization.register_package(
        _BEFORE_CUDAS_OWN, lambda _: None, lambda storage, place: storage if place.startswith("cuda") else None
    )
    vars(torch.cuda).update({name: lambda *_, **__: None for name in _IDLE}, current_device=lambda: 0)
    vars(torch.cuda).update(
        {name: vars(torch)[name] for name in vars(torch.cuda) if name.endswith("Tensor") and name in vars(torch)}
    )
