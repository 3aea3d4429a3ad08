"""The one limit on the analysis's work."""

from __future__ import annotations

from dataclasses import dataclass, field

from torchmemlint.flow.state.places import Place

WORK_BUDGET = 20_000
"""Expressions evaluated in the calls made from one starting point. Runs from its callers have as much between them."""


@dataclass(slots=True)
class Budget:
    """A call may spend a share of what its caller has left, so one costly call cannot starve those after it.

    That also bounds the depth of calls, since each level has less than the last.
    """

    limit: float = WORK_BUDGET
    spent: float = 0
    unfollowed: list[Place] = field(default_factory=list)
    """The calls that it did not cover. They count as unseen code."""

    @property
    def is_spent(self) -> bool:
        return self.spent + 1 > self.limit

    def begin_call(self, share: float) -> float:
        """Returns the caller's limit, for `end_call`."""
        outer, self.limit = self.limit, self.spent + max(0, self.limit - self.spent) * share
        return outer

    def end_call(self, outer: float) -> None:
        # A long function runs to its end whatever is left. The excess is not taken from its caller.
        self.spent, self.limit = min(self.spent, self.limit), outer
