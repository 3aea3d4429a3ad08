"""Ties the parts of the interpreter together, so that none of them has to import one that imports it."""

from __future__ import annotations

from torchmemlint.flow.interpreter import attributes, calls, expressions, functions, loops, statements
from torchmemlint.flow.interpreter.following import Following
from torchmemlint.flow.semantics.reach import Reach
from torchmemlint.flow.state.budget import Budget
from torchmemlint.flow.state.run import Run, Start
from torchmemlint.flow.state.values import Arguments, Func, Value
from torchmemlint.model.options import AnalysisOptions


class Interpreter(Run):
    def __init__(self, reach: Reach, options: AnalysisOptions, start: Start, budget: Budget) -> None:
        super().__init__(reach.index, options, start, budget)
        self._following = Following(reach)

    evaluate = expressions.evaluate
    execute = statements.execute
    call_method = calls.call_method
    read_attribute = attributes.read
    write_attribute = attributes.write
    iterate = loops.iterate

    def call(self, callee: Value, arguments: Arguments) -> Value:
        return calls.call(self, self._following, callee, arguments)

    def follow(self, function: Func, arguments: Arguments) -> Value | None:
        return functions.follow(self, self._following, function, arguments)
