"""The one limit on the analysis's work, and the shares in which it is spent."""

from __future__ import annotations

from dataclasses import dataclass, field

from torchmemlint.flow.state.places import Place

WORK_BUDGET = 32_000
"""Expressions evaluated in the calls made from one start. Runs from its callers have its usual share between them."""

FIRST_LOOK = 1 / 64
"""For a start that shows no sign of a model."""
USUAL = 1 / 4
"""For one that does. The rest is a reserve for the calls that are given a step's tensors."""
LOAN = 1 / 8
"""What such a call draws from the reserve at a time."""
CALLER = 1 / 48
"""For the way from a caller to the function that it is looked at for."""
SOUGHT = 1 / 8
"""For that function."""
WORKING_CALL = 3 / 4
SETUP_CALL = 1 / 12
"""Of what the caller has left: for a call in a loop or with a step's tensors, and for one that only makes objects."""
_EXPRESSIONS_PER_OPERATION = 2


@dataclass(slots=True)
class Budget:
    """A call may spend a share of what its caller has left, so one costly call cannot starve those after it.

    That also bounds the depth of calls, since each level has less than the last.
    """

    share: float = 1
    spent: float = 0
    limit: float = field(init=False)
    reserve: float = 0
    spent_on_sought: float = 0
    unfollowed: list[Place] = field(default_factory=list)
    """The calls that it did not cover. They count as unseen code."""
    missed_work: list[Place] = field(default_factory=list)
    """Those among them that were in a loop or were given a step's tensors."""

    lost_results: bool = False
    """One of those was given a step's tensors."""

    def __post_init__(self) -> None:
        self.limit = WORK_BUDGET * self.share

    @property
    def is_spent(self) -> bool:
        return self.spent + 1 > self.limit

    def covers(self, share: float, size: int) -> bool:
        """Whether a call's share pays for one pass over its function."""
        return (self.limit - self.spent) * share >= max(size, 1) * _EXPRESSIONS_PER_OPERATION

    def borrow(self) -> bool:
        """Whether there was anything left in the reserve."""
        if self.reserve < LOAN:
            return False
        self.reserve -= LOAN
        self.spent -= WORK_BUDGET * LOAN
        return True

    def begin_call(self, share: float, is_sought: bool) -> tuple[float, float]:
        """Returns what `end_call` needs."""
        outer = self.limit
        self.limit = self.spent + (WORK_BUDGET * SOUGHT if is_sought else max(0, outer - self.spent) * share)
        return outer, self.spent

    def end_call(self, outer: float, before: float, is_sought: bool) -> None:
        if is_sought:
            self.spent_on_sought, self.spent = self.spent_on_sought + self.spent - before, before
        self.limit = outer
