"""Runs a script under the real tracer in a forked process, which spares each run the import of torch."""

import contextlib
import json
import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path

from torchmemlint.evidence.capture import complete
from torchmemlint.proof import result
from torchmemlint.proof.search import Search
from torchmemlint.tracer.settings import Settings

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch._dynamo", "torchmemlint.tracer.session", __name__])


def _child(script, overlay, settings, directory, destination):
    from torchmemlint.tracer.overlay import lay_over
    from torchmemlint.tracer.session import Session

    os.chdir(directory)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    sys.argv, sys.path[0] = [""], os.path.dirname(script)
    lay_over(overlay)

    def finish(outcome, error=None):
        capture = session.capture(outcome, error)
        capture["run"] = {"target": script, "outcome": outcome, "steps": settings.steps}
        Path(destination).write_text(json.dumps(capture))
        os._exit(0)

    session = Session(settings, on_enough=lambda: finish("enough"))
    session.start()
    failure = None
    try:
        with contextlib.redirect_stdout(None):
            runpy.run_path(script, run_name="__main__")
    except Exception as error:
        failure = error
    session.conclude()
    finish("finished", failure)


class Forked:
    def __init__(self, script, **settings):
        self._script, self._settings = str(script), Settings(seed=0, **settings)
        self.purposes = []

    def __call__(self, purpose, overlay, environment):
        self.purposes.append(purpose)
        with tempfile.NamedTemporaryFile("r") as file:
            arguments = self._script, dict(overlay), self._settings, os.getcwd(), file.name
            process = _context.Process(target=_child, args=arguments)
            process.start()
            process.join()
            return complete(json.load(file), overlay)


def searched(script, with_notes=False, **settings):
    runner = Forked(script, **settings)
    search = Search(runner("first", {}, {}), runner, with_notes)
    search.run()
    return search


def fixed(script, **options):
    """The report after the proved edits are written."""
    search = searched(script, **options)
    assert result.write(search) == []
    return result.conclusion(search, written=True)[0]
