"""Traces a script in a process forked from one that has imported torch, which is most of what a short run costs."""

import json
import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path

from tests.trace.running import Traced
from torchmemlint.evidence.capture import complete, suspects
from torchmemlint.tracer.settings import Settings

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch._dynamo", "torchmemlint.tracer.session", __name__])


def _child(script, flags, settings, environment, directory, destination):
    from torchmemlint.tracer import places
    from torchmemlint.tracer.session import Session

    os.chdir(directory)
    os.environ.update(environment, CUDA_VISIBLE_DEVICES="")
    sys.argv, sys.path[0] = [script, *flags], os.path.dirname(script)
    places._owners[__file__], places._paths[__file__] = places.FOREIGN, __file__  # This file is not the program's.

    def finish(outcome, error=None):
        capture = session.capture(outcome, error)
        capture["run"] = {"target": script, "outcome": outcome, "steps": settings.steps, "explored": settings.explore}
        Path(destination).write_text(json.dumps(capture))
        sys.stdout.flush()
        os._exit(0)

    session = Session(settings, on_enough=lambda: finish("enough"))
    session.loops.explorer.suspects = suspects
    session.start()
    failure = None
    try:
        runpy.run_path(script, run_name="__main__")
    except Exception as error:
        failure = error
    session.conclude()
    finish("finished", failure)


def forked(script, *flags, **settings):
    """As `trace` with no flags, unless `settings` say otherwise."""
    with tempfile.NamedTemporaryFile("r") as file:
        arguments = (
            str(script),
            flags,
            Settings(**{"explore": True, **settings}),
            dict(os.environ),
            os.getcwd(),
            file.name,
        )
        process = _context.Process(target=_child, args=arguments)
        process.start()
        process.join()
        result = Traced(complete(json.load(file)))
    assert result.record.problems == [], result.record.problems
    return result
