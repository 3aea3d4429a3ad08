"""The pytest plugin. It is loaded whenever pytest starts, so it imports nothing of ours until a test asks."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from torchmemlint.api import BudgetAssertion, LeakAssertion


@pytest.fixture
def assert_no_leak() -> LeakAssertion:
    """`assert_no_leak(step)` calls `step()` repeatedly, and fails, naming the holder, if PyTorch's memory grows."""
    from torchmemlint import api

    return api.assert_no_leak


@pytest.fixture
def assert_fits() -> BudgetAssertion:
    """`assert_fits(step, "2GiB")` calls `step()` repeatedly, and fails if the peak of live tensors is above that."""
    from torchmemlint import api

    return api.assert_fits
