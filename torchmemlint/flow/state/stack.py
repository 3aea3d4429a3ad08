"""Where a run is: the calls under way, and the loops and branches around the present statement."""

from __future__ import annotations

from dataclasses import dataclass, field

from torchmemlint.flow.state.heap import Junction
from torchmemlint.flow.state.places import Guard, GuardKind, Hook, Invocation, Iteration, Loop
from torchmemlint.flow.state.values import Frame, Holder
from torchmemlint.syntax import ir
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition


@dataclass(slots=True)
class Stack:
    frame: Frame
    frames: list[Frame] = field(default_factory=list)
    """Those of the callers."""
    statement: ir.Node = field(default_factory=lambda: ir.Node(0, 0))
    calls: tuple[Invocation, ...] = ()
    own_calls: int = 0
    """So many of the calls count as the root's own work: one in a script's `main`, and else none."""
    iterations: tuple[Iteration, ...] = ()
    guards: tuple[Guard, ...] = ()
    hook: Hook | None = None
    models: tuple[Holder, ...] = ()
    """Those whose forward pass is under way."""
    try_depth: int = 0
    last_jump: str = ""
    junctions: dict[str, Junction] = field(default_factory=dict)
    """Where `return`, `break` and `continue` lead."""
    definitions: list[tuple[Definition | None, Module, str]] = field(default_factory=list)
    """The assignments that are being evaluated out of turn, because what they assign was read."""

    @property
    def is_initialising(self) -> bool:
        """Whether the innermost branch is taken only while something is not there yet, as `except KeyError:` is."""
        return bool(self.guards) and self.guards[-1].kind in (GuardKind.ABSENT, GuardKind.HANDLER)

    @property
    def loops(self) -> frozenset[Loop]:
        return frozenset(iteration.loop for iteration in self.iterations)

    def guarded(self, kind: GuardKind) -> tuple[Guard, ...]:
        """The present guards and one more."""
        return (*self.guards, Guard(kind, len(self.iterations), len(self.calls)))
