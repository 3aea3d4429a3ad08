"""The storages behind a tensor, and what a graph node has saved."""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Iterator
from typing import Any

import torch

from .objects import attributes_of, edges_of, is_a

_C: Any = torch._C
_TENSOR: Any = torch._C._TensorBase
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_SHOWS_PACKED = hasattr(torch._C._autograd.SavedTensor, "data")
_saved_names: dict[type, list[str]] = {}


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Keeps the tracer's own work away from tensor subclasses, modes, the compiler and the collector."""
    collecting = gc.isenabled()
    gc.disable()  # A collection set off by the tracer's garbage would hide the program's cycles.
    frames = torch._C._dynamo.eval_frame
    compiler = frames.set_eval_frame(None)
    recording = _C._get_tracing_state()  # Of `torch.jit.trace`, which crashes on what the tracer asks of tensors.
    if recording is not None:  # Setting it fails inside an operation, where a request to stop may arrive.
        _C._set_tracing_state(None)
    try:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            yield
    finally:
        if recording is not None:
            _C._set_tracing_state(recording)
        frames.set_eval_frame(compiler)
        if collecting:
            gc.enable()


def never_compile(function: Any) -> bool:
    """Keeps `torch.compile` from it and from all that it calls. False on a torch that is too old for that."""
    frames = _C._dynamo.eval_frame
    if not hasattr(frames, "set_code_exec_strategy"):
        return False
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return True


def hide_from_an_old_compiler() -> None:
    """Where `never_compile` cannot work, the compiler is told to pass over every file of the tracer."""
    if not hasattr(_C._dynamo.eval_frame, "set_code_exec_strategy"):
        sys.modules["torch._dynamo.trace_rules"].add(__package__)


def native(tensor: torch.Tensor, name: str) -> Any:
    """Reads a tensor's built-in attribute past any property of a subclass."""
    try:
        return getattr(_TENSOR, name).__get__(tensor)
    except RuntimeError:
        return None


def gradient_of(tensor: torch.Tensor) -> torch.Tensor | None:
    gradient: torch.Tensor | None = native(tensor, "grad") if native(tensor, "is_leaf") else None
    return gradient


def visible_bytes(tensor: torch.Tensor) -> int:
    return int(_TENSOR.numel(tensor) * _TENSOR.element_size(tensor))


def storages_of(tensor: torch.Tensor) -> list[torch.UntypedStorage]:
    if type(tensor) not in _PLAIN and torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):
        # A wrapper such as DTensor has no memory of its own.
        inner = (child for child in attributes_of(tensor).values() if type(child) in _PLAIN)
        return [storage for child in inner for storage in storages_of(child)]
    try:
        return [_TENSOR.untyped_storage(tensor)]
    except RuntimeError:
        if native(tensor, "is_sparse"):
            return storages_of(_TENSOR._indices(tensor)) + storages_of(_TENSOR._values(tensor))
        return []


def tensors_in(value: object, depth: int = 3) -> list[torch.Tensor]:
    """The tensors in a result such as a tuple, a dict or a dataclass."""
    if is_a(value, torch.Tensor):
        return [value]  # type: ignore[list-item]
    if depth == 0 or is_a(value, torch.nn.Module):
        return []
    return [tensor for _, _, child in edges_of(value, 64) for tensor in tensors_in(child, depth - 1)]


def saved_by(node: Any, hooks_used: bool) -> list[Any]:
    """What a node keeps for backward, as it was packed: unpacking would recompute a checkpointed block."""
    kind = type(node)
    names = _saved_names.get(kind)
    if names is None:
        names = _saved_names[kind] = [name for name in dir(kind) if name.startswith("_raw_saved_")]
    kept: list[Any] = []
    is_custom = is_a(node, torch.autograd.function.BackwardCFunction)
    for name in names:
        try:
            if not _SHOWS_PACKED and not hooks_used:  # Then unpacking runs nothing.
                unpacked = getattr(node, "saved_tensors" if is_custom else name.removeprefix("_raw"))
                kept.extend(unpacked if type(unpacked) in (tuple, list) else (unpacked,))
                continue
            slots = getattr(node, name)
            for slot in slots if type(slots) in (tuple, list) else (slots,):
                packed = getattr(slot, "data", None)
                if packed is not None:
                    kept.append(packed)
                    if not is_a(packed, torch.Tensor):
                        kept.append(getattr(slot, "unpack_hook", None))
        except RuntimeError:  # Already freed by backward.
            continue
    if kind.__name__ == "AccumulateGrad":
        kept.append(node.variable)
    elif is_custom:
        kept.extend(node.__dict__.values())
    return kept


def graph_nodes(roots: list[Any], seen: set[Any], limit: int) -> Iterator[Any]:
    """The nodes below `roots` that are not yet in `seen`, until `seen` holds `limit`."""
    pending = list(roots)
    while pending and len(seen) < limit:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        yield node
        with contextlib.suppress(RuntimeError):
            pending.extend(following for following, _ in node.next_functions)
