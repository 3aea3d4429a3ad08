"""The linter for PyTorch memory.

The Python API is loaded on first use, so that neither the command nor the pytest plugin pays for it.
"""

TYPE_CHECKING = False  # Type checkers know this name; importing `typing` for it would slow every start.
if TYPE_CHECKING:
    from torchmemlint.api import (
        BudgetAssertion,
        LeakAssertion,
        MemoryBudgetError,
        MemoryLeakError,
        Trace,
        assert_fits,
        assert_no_leak,
        trace,
    )
    from torchmemlint.model.findings import Evidence, Finding
    from torchmemlint.version import __version__ as __version__

__all__ = [
    "BudgetAssertion",
    "Evidence",
    "Finding",
    "LeakAssertion",
    "MemoryBudgetError",
    "MemoryLeakError",
    "Trace",
    "assert_fits",
    "assert_no_leak",
    "trace",
]

if not TYPE_CHECKING:

    def __getattr__(name):
        from importlib import import_module

        if name == "__version__":
            return import_module("torchmemlint.version").__version__
        if name not in __all__:
            raise AttributeError(f"module 'torchmemlint' has no attribute {name!r}")
        return getattr(import_module("torchmemlint.api"), name)

    def __dir__():
        return sorted({*globals(), *__all__})
