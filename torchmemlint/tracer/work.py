"""Turns calls into torch into the events that steps are made of: forward, backward, optimizer."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Iterable
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch

from .forwards import Forwards, gradient_bytes, is_model, parameters_of
from .frames import variables_of
from .hooks import Handler
from .lines import on_return
from .objects import attributes_of, is_a
from .peak import BACKWARD, FORWARD, OPTIMIZER_STEP
from .places import user_stack
from .tensors import native, tensors_in

if TYPE_CHECKING:
    from .session import Session


class Work:
    def __init__(self, session: Session) -> None:
        self.counts = {FORWARD: 0, BACKWARD: 0, OPTIMIZER_STEP: 0}
        self.compiled = False
        self.forwards = Forwards(session.memory)
        self.unstepped: set[int] = set()
        self._session = session
        self._running = session.phases.running
        self._optimizers: weakref.WeakValueDictionary[int, torch.optim.Optimizer] = weakref.WeakValueDictionary()
        self._models: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()
        self._created: weakref.WeakKeyDictionary[torch.optim.Optimizer, int] = weakref.WeakKeyDictionary()

    def handlers(self) -> dict[str, dict[str, Handler]]:
        return {
            "nn/modules/module.py": {"_call_impl": self._on_module_call, "__init__": self._on_new_module},
            "_dynamo/eval_frame.py": {"compile_wrapper": self._on_compiled_call},
            "autograd/__init__.py": {"backward": self._on_backward, "grad": self._on_backward},
            "autograd/graph.py": {"__enter__": self._on_saving_hooks},
            "optim/optimizer.py": {"wrapper": self._on_optimizer_step, "__init__": self._on_new_optimizer},
            "utils/data/_utils/worker.py": {"_worker_loop": lambda _: self._session.abandon()},
        }

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        return list(self._optimizers.values())

    @property
    def has_idle_optimizer(self) -> bool:
        return any(key in self._optimizers for key in self.unstepped)

    def gradient_bytes(self) -> int:
        if not self.counts[BACKWARD]:
            return 0
        return gradient_bytes(self._parameters(list(self._optimizers) or list(self._models)))

    def _parameters(self, owners: Iterable[int]) -> list[torch.Tensor]:
        found = []
        for key in owners:
            model, optimizer = self._models.get(key), self._optimizers.get(key)
            if model is not None:
                found += parameters_of(model)
            elif optimizer is not None:
                found += [p for group in attributes_of(optimizer).get("param_groups", ()) for p in group["params"]]
        return list({id(parameter): parameter for parameter in found}.values())

    def _enter(self, phase: str, frame: FrameType, begin: Callable[[FrameType], bool], end: Callable[..., None]) -> Any:
        session = self._session
        if not session.active or not session.lines.on_own_thread():
            return None
        session.before_work()
        if not session.guarded(begin, frame):
            return None
        self.counts[phase] += 1
        session.phases.begin(phase, user_stack(frame) if phase == BACKWARD else ())

        def leave(frame: FrameType, result: Any) -> None:
            session.phases.end(phase)
            session.guarded(end, frame, result)

        return on_return(frame, leave)

    def _on_module_call(self, frame: FrameType) -> Any:
        session = self._session
        if BACKWARD in self._running:
            return None
        if FORWARD not in self._running:
            return self._enter(FORWARD, frame, self._begin_forward, self._end_forward)
        if session.observer.wants_modules and session.lines.on_own_thread():
            session.guarded(session.observer.enter_module, frame)
            return on_return(frame, lambda *_: session.observer.leave_module())
        return None

    def on_product(self, frame: FrameType) -> None:
        session = self._session
        if not self._models and not self._optimizers and not self._running and session.lines.on_own_thread():
            session.before_work()
            for run in session.guarded(session.enter_loops, frame) or ():
                run.note_forward(frame.f_lineno, False)
            self.counts[FORWARD] += 1

    def _on_compiled_call(self, frame: FrameType) -> Any:
        self.compiled = True
        return None if OPTIMIZER_STEP in self._running else self._on_module_call(frame)

    def _begin_forward(self, frame: FrameType) -> bool:
        module = variables_of(frame).get("self")
        training = False
        if isinstance(module, torch.nn.Module):
            if not is_model(module):
                return False
            self._models[id(module)] = module
            training = bool(module.__dict__.get("training"))
        for run in self._session.enter_loops(frame):
            run.note_forward(id(module), training)
        self._session.paused(self._session.observer.before_forward, module, frame)
        stack = user_stack(frame)
        if self.forwards.wants(stack):
            self.forwards.begin(stack)
        self.forwards.count_gradients(stack, self.counts[BACKWARD], self.gradient_bytes)
        return True

    def _end_forward(self, frame: FrameType, output: Any) -> None:
        self.forwards.end(output, self._session.runs, self.compiled)
        self._session.paused(self._session.observer.after_forward, output)

    def _on_backward(self, frame: FrameType) -> Any:
        if BACKWARD in self._running:
            return None
        return self._enter(BACKWARD, frame, self._begin_backward, lambda *_: None)

    def _begin_backward(self, frame: FrameType) -> bool:
        if torch._guards.TracingContext.try_get() is not None:  # The compiler is tracing, on fake tensors.
            return False
        for run in self._session.enter_loops(frame):
            run.note_backward()
        variables = variables_of(frame)
        roots = tensors_in(variables.get("tensors", variables.get("outputs")))
        self._session.paused(self._session.observer.before_backward, roots, frame, self._session.memory.hooks_used)
        nodes = [node for node in (native(root, "grad_fn") for root in roots) if node is not None]
        self._session.memory.host.spare(nodes)
        for node in nodes if self.counts[BACKWARD] < 2 else ():
            node.register_prehook(self._session.lines.follow_this_thread)
        return True

    def _on_saving_hooks(self, frame: FrameType) -> None:
        self._session.memory.hooks_used = True

    def _on_new_module(self, frame: FrameType) -> None:
        for run in self._session.runs:
            run.note_new_module()

    def _on_new_optimizer(self, frame: FrameType) -> None:
        optimizer = self._session.guarded(lambda: variables_of(frame).get("self"))
        if is_a(optimizer, torch.optim.Optimizer):
            self._optimizers[id(optimizer)] = optimizer
            self._created[optimizer] = time.time_ns()
            self.unstepped.add(id(optimizer))

    def _on_optimizer_step(self, frame: FrameType) -> Any:
        if OPTIMIZER_STEP in self._running:
            return None
        if (
            BACKWARD in self._running and self._session.active
        ):  # Stepped from a hook, perhaps on one of autograd's threads.
            self.counts[OPTIMIZER_STEP] += bool(self._session.guarded(self._note_step, frame))
            return None
        return self._enter(OPTIMIZER_STEP, frame, self._begin_optimizer_step, self._end_optimizer_step)

    def _begin_optimizer_step(self, frame: FrameType) -> bool:
        self._session.enter_loops(frame)
        return self._note_step(frame)

    def _note_step(self, frame: FrameType) -> bool:
        optimizer = next(iter(variables_of(frame).get("args", ())), None)
        if not isinstance(optimizer, torch.optim.Optimizer):
            return False
        self._optimizers[id(optimizer)] = optimizer
        self.unstepped.discard(id(optimizer))
        self._session.note_training()
        for run in self._session.runs:
            run.note_optimizer(id(optimizer), self._created.get(optimizer, 0))
        return True

    def _end_optimizer_step(self, frame: FrameType, _: Any) -> None:
        optimizer = variables_of(frame)["args"][0]
        self._session.paused(self._session.observer.after_optimizer_step, optimizer, frame)
        self._session.after_optimizer_step(frame)
