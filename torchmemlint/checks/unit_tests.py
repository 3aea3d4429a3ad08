"""Tells a unit test, whose model is small, from code that tests a trained model."""

from __future__ import annotations

from torchmemlint.flow.semantics.reach import packages_of
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition

_TEST_CLASSES = ("test", "tests", "tester", "testcase")


def is_test(module: Module, function: Definition | None) -> bool:
    names = [each.name.lower() for each in (function, function and function.parent) if each]
    return any(name.startswith("test") or name.endswith(_TEST_CLASSES) for name in names) and (
        not packages_of(module).isdisjoint(("unittest", "pytest"))
        or (is_named_for_tests(module) and function is not None and _is_collected(module, function))
    )


def is_named_for_tests(module: Module) -> bool:
    words = module.path.stem.split("_")
    return "test" in (words[0], words[-1]) or module.path.parent.name == "tests"


def _is_collected(module: Module, function: Definition) -> bool:
    """Unlike a script that tests a trained model, it is among tests, in a test's class, or is called by nothing."""
    if "tests" in module.path.parent.parts[-3:]:
        return True
    if (cls := function.parent) is not None:
        return "__init__" not in cls.members and (cls.name.startswith("Test") or cls.name.endswith("Test"))
    return function.name.startswith("test_") and not function.parameters and not module.outline.mentions(function.name)
