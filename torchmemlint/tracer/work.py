"""Turns calls into torch into the events that steps are made of: forward, backward, optimizer."""

from __future__ import annotations

import functools
import threading
import time
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from .activity import Activity
from .forwards import Forwards, gradient_bytes, is_model, parameters_of
from .frames import other_threads, stack_of, variables_of
from .hooks import Handler
from .host import COMPILES_UNDER_MODES
from .lines import LineTracer, on_return
from .objects import attributes_of, is_a
from .observer import Observer
from .peak import BACKWARD, FORWARD, OPTIMIZER_STEP
from .places import FOREIGN, owner_of, user_stack
from .runs import Run
from .tensors import hide_from_an_old_compiler, native, tensors_in

End = Callable[[FrameType, Any], None]
"""Gets the frame of a call that is ending, and its result."""


def gradients_held(activity: Activity) -> int:
    if not activity.counts[BACKWARD]:
        return 0
    groups = (
        g for optimizer in list(activity.optimizers.values()) for g in attributes_of(optimizer).get("param_groups", ())
    )
    parameters = [parameter for group in groups for parameter in group["params"]]
    return gradient_bytes(parameters or (p for model in list(activity.models.values()) for p in parameters_of(model)))


def _in_backward() -> bool:
    """True on autograd's device threads too."""
    return torch._C._current_graph_task_id() != -1


class Work:
    def __init__(self, lines: LineTracer, observer: Observer) -> None:
        shared = lines.shared
        self.compiled = False
        self.muted = False
        self.observer = observer
        self.forwards = Forwards(shared.sampler.memory)
        self._lines, self._guard, self._loops, self._sampler = lines, shared.guard, shared.loops, shared.sampler
        self._activity, self._phases = shared.sampler.activity, shared.sampler.phases
        self._created: weakref.WeakKeyDictionary[torch.optim.Optimizer, int] = weakref.WeakKeyDictionary()
        self._backward_runs: list[Run] = []
        self._threads = threading.local()
        shared.on_product = self._on_product

    def handlers(self) -> dict[str, dict[str, Handler]]:
        made: dict[str, Handler] = dict.fromkeys(("__init__", "__setstate__"), self._on_new_module)
        return {
            "nn/modules/module.py": {"_call_impl": self._on_module_call, **made},
            "_dynamo/eval_frame.py": dict.fromkeys(("compile_wrapper", "_fn"), self._on_compiled_call),
            "autograd/__init__.py": {"backward": self._on_backward, "grad": self._on_backward},
            "autograd/graph.py": {"__enter__": self._on_saving_hooks},
            "autograd/profiler.py": {"_start_trace": self._on_profiler},
            "optim/optimizer.py": {"wrapper": self._on_optimizer_step, "__init__": self._on_new_optimizer},
            "utils/data/dataloader.py": {"__next__": self._on_batch},
        }

    def _prepare_thread(self, frame: FrameType) -> bool:
        """Outside the guard, which would undo the dispatch mode's being switched on or off."""
        if not self._guard.active or self.muted:
            return False
        if not self._lines.on_first_thread() and not hasattr(self._threads, "is_known"):
            if all(owner_of(caller.f_code.co_filename) is FOREIGN for caller in stack_of(frame)):
                return False  # `DataParallel` runs a part of one call here.
            self._threads.is_known = True
            self._lines.at_end_of_thread(frame, self._sampler.memory.host.unfollow)
        if not self._phases.running:
            self._sampler.memory.choose_method()
        return True

    def _runs_at(self, frame: FrameType) -> list[Run]:
        if not self._activity.live and not any(self._activity.counts.values()):
            self._sampler.paused_census(frame)  # Enters the storages that are older than the tracing.
            self._sampler.memory.host.predate()
        self._sampler.stores.prune()
        return self._lines.runs_at(frame)

    def _enter(self, phase: str, frame: FrameType, begin: Callable[[FrameType], End | None]) -> Any:
        if self._sampler.scale is not None:
            self._weigh(user_stack(frame))
        end = self._guard.run(begin, frame) if self._prepare_thread(frame) else None
        if end is None:
            return None
        self._activity.counts[phase] += 1
        self._phases.begin(phase, user_stack(frame))
        cuda = self._sampler.memory.cuda
        if cuda.recording and not self._needs_every_stack():
            cuda.spare_stacks()

        def leave(frame: FrameType, result: Any) -> None:
            cuda.resume_stacks()
            self._phases.end(phase)
            self._guard.run(end, frame, result)
            self._weigh(())  # torch's own caches fill for a while with each new shape.

        return on_return(frame, leave)

    def _needs_every_stack(self) -> bool:
        """Growth has to keep its origin even if the history overflows, and another thread has lines of its own."""
        grows = any(run.stretch.paths for run in list(self._activity.live))
        return grows or any(map(user_stack, other_threads()))

    def _weigh(self, stack: Any) -> None:
        if self._sampler.scale is not None:
            self._sampler.scale.book(stack)

    def _on_module_call(self, frame: FrameType) -> Any:
        watch = self._on_model_call(frame)
        if watch is not None and not self.observer.wants_modules:
            self._lines.skip_calls_within(frame)
        return watch

    def _on_model_call(self, frame: FrameType) -> Any:
        running = self._phases.running
        if FORWARD not in running:
            return None if BACKWARD in running or _in_backward() else self._enter(FORWARD, frame, self._begin_forward)
        if self.observer.wants_modules and BACKWARD not in running and self._lines.on_first_thread():
            self._guard.run(self.observer.enter_module, frame)
            return on_return(frame, lambda *_: self.observer.leave_module())
        return None

    def _on_product(self, frame: FrameType) -> None:
        is_bare = not self._activity.models and not self._phases.running and not _in_backward()
        if is_bare and self._prepare_thread(frame):
            for run in self._guard.run(self._runs_at, frame) or ():
                run.note_forward(frame.f_lineno, False)
            self._activity.counts[FORWARD] += 1

    def _on_compiled_call(self, frame: FrameType) -> Any:
        if frame.f_code.co_name == "_fn" and "cleanups" not in frame.f_code.co_varnames:
            return None  # In an old torch, the wrapper that switches the compiler off has the same name.
        if not self.compiled:
            self._guard.run(hide_from_an_old_compiler)
        self.compiled = True
        watch = None if OPTIMIZER_STEP in self._phases.running else self._on_model_call(frame)
        host = self._sampler.memory.host
        if COMPILES_UNDER_MODES or not host.following:
            return watch
        host.unfollow()

        def leave(frame: FrameType, result: Any) -> None:
            host.follow()
            if watch is not None:
                watch(frame, "return", result)

        return on_return(frame, leave)

    def _begin_forward(self, frame: FrameType) -> End | None:
        module = variables_of(frame).get("self")
        training = False
        if isinstance(module, torch.nn.Module):
            if not is_model(module):
                return None
            self._activity.models[id(module)] = module
            self._sampler.dead.on_model_call(module)
            training = bool(module.__dict__.get("training"))
        runs = self._runs_at(frame)
        for run in runs:
            run.note_forward(id(module), training)
            run.records_graphs |= torch.is_grad_enabled()
        self._guard.pause(self.observer.before_forward, module, frame)
        stack = user_stack(frame)
        call = self.forwards.begin(stack)
        gradients = functools.partial(gradients_held, self._activity)
        self.forwards.count_gradients(stack, self._activity.counts[BACKWARD], gradients)

        def end(frame: FrameType, output: Any) -> None:
            self.forwards.end(call, output, runs, self.compiled)
            self._guard.pause(self.observer.after_forward, output)

        return end

    def _on_backward(self, frame: FrameType) -> Any:
        is_nested = BACKWARD in self._phases.running or _in_backward()
        return None if is_nested else self._enter(BACKWARD, frame, self._begin_backward)

    def _begin_backward(self, frame: FrameType) -> End | None:
        if torch._guards.TracingContext.try_get() is not None:  # The compiler is tracing, on fake tensors.
            return None
        self._backward_runs = self._runs_at(frame)
        for run in self._backward_runs:
            run.note_backward()
        memory, variables = self._sampler.memory, variables_of(frame)
        roots = tensors_in(variables.get("tensors", variables.get("outputs")))
        self._guard.pause(self.observer.before_backward, roots, frame, memory.hooks_used)
        self._guard.pause(self._sampler.dead.before_backward, frame)
        nodes = [node for node in (native(root, "grad_fn") for root in roots) if node is not None]
        memory.host.spare(nodes)
        for node in nodes if self._activity.counts[BACKWARD] < 2 else ():
            node.register_prehook(self._lines.follow_this_thread)
        return lambda *_: None

    def _on_saving_hooks(self, frame: FrameType) -> None:
        self._sampler.memory.hooks_used = True

    def _on_profiler(self, frame: FrameType) -> None:
        self._activity.profiled_at = user_stack(frame)

    def _on_batch(self, frame: FrameType) -> None:
        self._guard.run(self._note_batch, frame, self._lines.innermost_run(frame))

    def _note_batch(self, frame: FrameType, run: Run | None) -> None:
        iterator = variables_of(frame)["self"]
        self._activity.loaders[id(iterator)] = iterator
        if run is not None:
            run.note_batch(iterator, user_stack(frame))

    def _on_new_module(self, frame: FrameType) -> None:
        for run in self._activity.live:
            run.note_new_module()
        self._sampler.dead.on_new_module(frame, self._sampler.highest)

    def _on_new_optimizer(self, frame: FrameType) -> None:
        optimizer = self._guard.run(lambda: variables_of(frame).get("self"))
        if is_a(optimizer, torch.optim.Optimizer):
            self._activity.optimizers[id(optimizer)] = optimizer
            self._created[optimizer] = time.time_ns()
            self._activity.unstepped.add(id(optimizer))

    def _on_optimizer_step(self, frame: FrameType) -> Any:
        if OPTIMIZER_STEP in self._phases.running:
            return None
        if _in_backward() and self._guard.active:  # Stepped from a hook.
            self._activity.counts[OPTIMIZER_STEP] += bool(self._guard.run(self._note_step, frame, self._backward_runs))
            return None
        return self._enter(OPTIMIZER_STEP, frame, self._begin_optimizer_step)

    def _begin_optimizer_step(self, frame: FrameType) -> End | None:
        runs = self._runs_at(frame)

        def end(frame: FrameType, _: Any) -> None:
            self._guard.pause(self.observer.after_optimizer_step, variables_of(frame)["args"][0], frame)
            self._loops.after_optimizer_step(runs, frame)

        return end if self._note_step(frame, runs) else None

    def _note_step(self, frame: FrameType, runs: list[Run]) -> bool:
        optimizer = next(iter(variables_of(frame).get("args", ())), None)
        if not isinstance(optimizer, torch.optim.Optimizer):
            return False
        self._activity.optimizers[id(optimizer)] = optimizer
        self._activity.unstepped.discard(id(optimizer))
        self._loops.note_training()
        for run in runs:
            run.note_optimizer(id(optimizer), self._created.get(optimizer, 0))
        return True
