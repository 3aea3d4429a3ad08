"""Loads the tracer into a Python process that `torchmemlint trace` started, directly or through a launcher."""

import importlib.util
import os
import sys

_TRACER = "_torchmemlint_tracer"


def _load_tracer(here: str, folder: str) -> None:
    # By path and under another name: the environment may lack torchmemlint, or have another version of it.
    package = os.path.join(os.path.dirname(os.path.dirname(here)), "tracer")
    spec = importlib.util.spec_from_file_location(_TRACER, os.path.join(package, "__init__.py"))
    if spec is not None:
        sys.modules[_TRACER] = importlib.util.module_from_spec(spec)
        importlib.import_module(f"{_TRACER}.startup").arm(folder)


def _boot() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    folder = os.environ.get("TORCHMEMLINT_TRACE_FOLDER")
    if folder and sys.version_info[:2] >= (3, 10):
        _load_tracer(here, folder)
    elif folder:
        with open(os.path.join(folder, "failed"), "w") as file:
            file.write("it needs Python 3.10 or later")
    # The environment's own sitecustomize, which this one has hidden, still gets to run.
    this = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__) is None:
        sys.modules[__name__] = this
    else:
        importlib.import_module(__name__)


_boot()
