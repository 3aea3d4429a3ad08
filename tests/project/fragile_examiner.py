"""Runs in workers: dies or hangs on request, and otherwise says which task it had."""

import os
import time

from torchmemlint.engine.tasks import Outcome


def make():
    def examine(task):
        if task.path == "dies":
            os._exit(139)
        if task.path == "hangs":
            time.sleep(60)
        print("stray output must not reach the parent's pipe")
        return Outcome(files=(task.path,))

    return examine
