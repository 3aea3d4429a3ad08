"""Prints how much `torch.cuda.memory_allocated()` grows in an iteration of a script's loop, without the tracer."""

import gc
import runpy
import sys

import torch

script, header, first, last = sys.argv[1], *map(int, sys.argv[2:])
readings = []


def read(frame, event, argument):
    if event == "line" and frame.f_lineno == header:
        readings.append(torch.cuda.memory_allocated())
    return read if frame.f_code.co_filename == script else None


gc.disable()
sys.settrace(read)
runpy.run_path(script, run_name="__main__")
print((readings[last] - readings[first]) / (last - first))
