"""Loops that wait to be handed a value: a coroutine's at `yield`, and a consumer's at `queue.get()`."""

from __future__ import annotations

from torchmemlint.flow.state.places import Invocation, Iteration
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import Frame, Waiter
from torchmemlint.syntax import ir


def waiter_in(frame: Frame, iterations: tuple[Iteration, ...], grad: bool | None) -> Waiter | None:
    """The innermost loop, if it is a `while`, and the only one under way in the frame's function."""
    start = iterations[-1].loop.start if iterations else None
    if start is None or frame.function is None or start.function is not frame.function:
        return None
    if any(each.loop.call_depth == len(start.calls) and each.loop.start for each in iterations[:-1]):
        return None  # The loop around it may start it afresh.
    return Waiter(frame, start.statement, grad) if isinstance(start.statement, ir.While) else None


def resume(run: Run, waiter: Waiter, at: ir.Node) -> None:
    """One more iteration, as if whoever hands the value over had called it."""
    stack, frame = run.stack, waiter.frame
    if frame is stack.frame or frame in stack.frames or run.budget.is_spent:
        return
    invocation = Invocation(run.place(at), frame.function)
    saved = stack.frame, stack.calls, stack.junctions, stack.statement
    stack.frames.append(stack.frame)
    stack.frame, stack.calls, stack.junctions, stack.statement = frame, (*stack.calls, invocation), {}, waiter.loop
    outer_grad = run.heap.grad
    run.heap.set_grad(waiter.grad)
    run.evaluate(waiter.loop.test)
    run.execute(waiter.loop.body)
    run.heap.set_grad(outer_grad)
    stack.frames.pop()
    stack.frame, stack.calls, stack.junctions, stack.statement = saved
    invocation.ended = run.heap.tick()
