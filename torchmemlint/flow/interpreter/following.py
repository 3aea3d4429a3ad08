"""Decides which calls are followed, and how much of the work budget each may spend."""

from __future__ import annotations

from torchmemlint.flow.semantics.reach import Reach
from torchmemlint.flow.state import budget
from torchmemlint.flow.state.graph import Certainty
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    NONE,
    Arguments,
    Const,
    Data,
    Func,
    Holder,
    Instance,
    Plain,
    Role,
    Simple,
    Value,
    contents,
    options_of,
)
from torchmemlint.index.classes import ClassInfo
from torchmemlint.syntax import ir
from torchmemlint.syntax.outline import Definition


def has_results(value: Value) -> bool:
    """Whether it is or holds what a step computed, or a hook's handle."""
    return any(
        data.forward
        or data.hook
        or (data.node and (data.node.proof or (data.node.from_call and data.born and data.is_tensor)))
        for data in contents(value)
    )


def is_work(run: Run, arguments: Arguments) -> bool:
    """Of a call: as opposed to one that sets things up."""
    return any(iteration.loop.is_long for iteration in run.stack.iterations) or any(map(has_results, arguments.values))


def is_of_interest(value: Value) -> bool:
    """Whether a value is, holds or may turn out to be a tensor of a step, a model or a callback."""
    if isinstance(value, Simple):
        return False
    for option in options_of(value):
        if type(option) is Func or (isinstance(option, Holder) and option.is_module):
            return True
        if type(option) is Instance and any(getattr(item, "is_module", False) for item in option.fields.values()):
            return True
    return any(map(_is_notable, contents(value)))


def _is_notable(data: Data) -> bool:
    if data.is_module or data.forward or data.hook or data.role is not Role.NONE:
        return True
    # What an unseen call gave in a loop may prove to have a graph, once a backward pass reaches it.
    node = data.node
    return node is not None and bool(node.proof or node.own >= Certainty.LIKELY or (node.from_call and data.born))


class Following:
    """A call is followed with its caller's facts. One that is given nothing of interest, and did nothing, only once."""

    def __init__(self, reach: Reach) -> None:
        self.reach = reach
        self.inert: dict[Definition, Value | None] = {}
        """What each such function returns; None for something unknown."""

        self.quiet: dict[tuple[ir.Node, object], Value] = {}
        """The calls in a loop that took, gave and changed nothing of a step's, with their results."""

        self.costly: set[ClassInfo] = set()
        """The classes whose constructor was run at length, and ran no model."""

    def kept_for(self, run: Run, function: Func) -> list[Value]:
        """What steps have put where the function may read it, as in `self.log_probs`."""
        keepers = run.events.keepers
        if not keepers or not isinstance(function.source, Definition):
            return []
        names = self.reach.shared_names(function.module, function.source)
        return [value for name, values in keepers.items() if name in names for value in values]

    def is_idle(self, run: Run, function: Func, arguments: Arguments) -> bool:
        source = function.source
        if not isinstance(source, Definition) or (function.closure is not None and function.closure.function):
            return False
        if (
            any(map(is_of_interest, arguments.values))
            or (run.stack.models and function.receiver)
            or self.kept_for(run, function)
        ):
            return False
        return not self.reach.runs_model(function.module, source)

    def is_main(self, run: Run, function: Func) -> bool:
        """A script's last statement calls it, and leaves all to it. It is then run as a root is."""
        stack = run.stack
        is_from_the_top = not stack.frames and stack.frame.function is None and not stack.iterations
        is_the_root = is_from_the_top and run.start.root is None and run.budget.share >= budget.USUAL
        if not is_the_root or function.module is not run.start.module:
            return False
        is_last = function.module.line_of(stack.statement) >= function.module.outline.statements[-1][0]
        return is_last and function.source is self.reach.main_of(function.module)

    def share(self, run: Run, function: Func, arguments: Arguments, is_idle: bool) -> float:
        """Zero where there is nothing to learn from the call."""
        module, source = function.module, function.source
        if not isinstance(source, Definition) or run.start.seeks(source):
            return budget.WORKING_CALL
        if self.is_main(run, function):
            return 1
        if is_idle:
            is_vain = source in self.inert or not self.reach.has_bearing(module, source)
            return 0 if is_vain else budget.SETUP_CALL
        if is_work(run, arguments) or self.kept_for(run, function):
            return budget.WORKING_CALL
        # The loops of another file are for its own check.
        is_ours = module is run.index.checked or module is run.start.module
        return budget.WORKING_CALL if is_ours and self.reach.runs_model(module, source) else budget.SETUP_CALL

    def learn(self, run: Run, function: Definition, arguments: Arguments, result: Value, is_idle: bool) -> None:
        """From a call that had no effect."""
        options = options_of(result)
        if is_of_interest(result) or not all(isinstance(option, (Data, Const, Plain)) for option in options):
            return
        is_plain = all(isinstance(option, Simple) for option in options)
        if is_idle and not any(type(each) is Const for each in arguments.values):
            self.inert[function] = NONE if options == (NONE,) else Plain() if is_plain else None
        elif (
            run.stack.iterations
            and not any(map(has_results, arguments.values))
            and not any(getattr(each, "is_foreign", False) for each in options)
        ):
            self.quiet[arguments.call, function] = (
                NONE if options == (NONE,) else Plain(varies=result.varies) if is_plain else result
            )
