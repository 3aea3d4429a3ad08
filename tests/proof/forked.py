"""Runs a script under the real tracer in a forked process, which spares each run the import of torch."""

import json
import multiprocessing
import os
import runpy
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from torchmemlint.evidence.capture import complete
from torchmemlint.proof import result
from torchmemlint.proof.lab import Lab
from torchmemlint.proof.search import Search
from torchmemlint.proof.trial import Request
from torchmemlint.sources.reading import decode_module
from torchmemlint.tracer.settings import Settings

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch._dynamo", "torchmemlint.tracer.session", __name__])


def _child(command, overlay, settings, patience, directory, destination):
    from torchmemlint.tracer import places
    from torchmemlint.tracer.overlay import lay_over
    from torchmemlint.tracer.session import Session

    os.chdir(directory)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    sys.argv, sys.path[0] = [""], os.path.dirname(command[0])
    lay_over(overlay)
    places._owners[__file__], places._paths[__file__] = places.FOREIGN, __file__  # This file is not the program's.
    sys.argv, sys.stdout = list(command), open(os.devnull, "w")  # noqa: SIM115

    def finish(outcome, error=None):
        capture = session.capture(outcome, error)
        capture["run"] = {"target": command[0], "outcome": outcome, "steps": settings.steps, "budget": settings.budget}
        Path(destination).write_text(json.dumps(capture))
        os._exit(0)

    session = Session(settings, on_enough=lambda: finish("enough"))
    if patience is not None:
        from torch.optim.optimizer import register_optimizer_step_post_hook

        steps = iter(range(patience - 1))
        register_optimizer_step_post_hook(lambda *_: next(steps, None) is None and finish("timeout"))
    session.start()
    failure = None
    try:
        runpy.run_path(command[0], run_name="__main__")
    except Exception as error:
        failure = error
    session.conclude()
    finish("finished", failure)


class Forked:
    def __init__(self, script, *arguments, patience=None, **settings):
        """`patience` stands in for the clock: time runs out after so many optimizer steps."""
        self.command, self._settings = (str(script), *arguments), Settings(seed=0, **settings)
        self._patience = patience
        self.purposes = []

    def __call__(self, purpose, request):
        self.purposes.append(purpose)
        overlay = {path: decode_module(data) for path, data in request.edited.items()}
        settings = replace(self._settings, trial={**request.observe, "whole": request.whole})
        settings = replace(settings, steps=None, max_batches=None) if request.whole else settings
        command = [request.arguments.get(index, word) for index, word in enumerate(self.command)]
        with tempfile.NamedTemporaryFile("r") as file:
            arguments = command, overlay, settings, self._patience, os.getcwd(), file.name
            process = _context.Process(target=_child, args=arguments)
            process.start()
            process.join()
            return complete(json.load(file), overlay)


def lab_for(script, *arguments, **settings):
    runner = Forked(script, *arguments, **settings)
    return Lab(runner("first", Request()), runner, runner.command)


def found_for(script, *arguments, with_notes=False, **settings):
    found = result.Result(Search(lab_for(script, *arguments, **settings), with_notes))
    found.find()
    return found


def searched(script, **options):
    return found_for(script, **options).search


def fixed(script, *arguments, **options):
    """The report after the proved edits are written."""
    found = found_for(script, *arguments, **options)
    assert result.write(found) == []
    return result.conclusion(found, written=True)[0]
